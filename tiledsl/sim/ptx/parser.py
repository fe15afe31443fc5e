"""PTX text to statements. Operands stay as text, since their meaning depends on the instruction and the scope."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from .errors import EmulationError, Position


class Statement(NamedTuple):
    guard: str | None
    opcode: str
    operands: list[str]
    line: int
    position: Position | None


@dataclass(frozen=True)
class Declaration:
    space: str
    type: str
    name: str
    line: int
    alignment: int | None = None
    length: int = 1  # 0 for `name[]`
    numbered: int | None = None  # `%r<10>` declares %r0 to %r9
    initial: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Label:
    name: str
    targets: tuple[str, ...] = ()  # of the jump table that it names


@dataclass(frozen=True)
class Scope:
    items: "list[Statement | Declaration | Label | Scope]" = field(default_factory=list)


@dataclass(frozen=True)
class Function:
    is_entry: bool
    results: list[Declaration]
    parameters: list[Declaration]
    directives: dict[str, list[int]]
    body: Scope


@dataclass(frozen=True)
class Module:
    variables: list[Declaration]
    functions: dict[str, Function]
    target: str


_STRING = r'"(?:[^"\\\n]|\\.)*"'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?\*/", re.DOTALL)
_FILE = re.compile(rf"\.file\s+(\d+)\s+({_STRING})(?:\s+({_STRING}))?")
_ITEM = re.compile(
    r"""\s*(?:
        (?P<label>(?P<label_name>[\w$%]+)\s*:(?!:)(?:\s*\.branchtargets(?P<targets>[^;]*);)?)
      | (?P<statement>(?:@\s*(?P<guard>!?[%\w$]+)\s+)?(?P<opcode>[a-z][\w.:]*)\s*(?P<operands>[^;]*);)
      | (?P<open>\{) | (?P<close>\})
      | \.loc\s(?P<loc>[^\n]*)
      | (?P<ignored>\.(?:version|target|address_size|file)\b[^\n]* | \.pragma[^;]*; | \.section[^{]*\{[^}]*\})
      | (?:\.(?:visible|extern|weak|common)\s+)*
        (?: (?P<function>\.(?P<kind>entry|func)\s*(?:\((?P<results>[^)]*)\))?\s*(?P<name>[\w$]+)\s*
                         (?:\((?P<parameters>[^)]*)\))?(?P<directives>[^{;]*)(?P<end>[{;]))
          | (?P<declaration>\.(?:reg|param|local|shared|global|const)\b[^;]*); )
      | (?P<unknown>\S[^\n]*)
    )""",
    re.VERBOSE,
)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,]+")
_DECLARATION = re.compile(r"\s*\.(\w+)((?:\s*\.(?:align\s+\d+|\w+))+)\s*([^=]+)(?:=(.*))?", re.DOTALL)
_NAME = re.compile(r"([%\w$]+)(?:<(\d+)>|\[(\d*)\])?")


def split_operands(text: str) -> list[str]:
    """`"a, {b, c}, [d + 4]"` gives `["a", "{b,c}", "[d+4]"]`."""
    return _OPERAND.findall("".join(text.split()))


def parse(text: str) -> Module:
    text = _COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text)
    files = {number: "/".join(_unquoted(part) for part in path if part) for number, *path in _FILE.findall(text)}
    target = re.search(r"\.target\s+(sm_\d+[af]?)", text)
    module = Module([], {}, target[1] if target else "sm_90a")
    scopes: list[Scope] = []
    call_sites: dict[tuple[str, ...], Position | None] = {}
    position: Position | None = None
    line, counted = 1, 0
    for match in _ITEM.finditer(text.rstrip()):
        kind = match.lastgroup or "unknown"
        start = match.start(kind)
        line += text.count("\n", counted, start)
        counted = start
        if kind == "statement" and scopes:
            operands = split_operands(match["operands"])
            scopes[-1].items.append(Statement(match["guard"], match["opcode"], operands, line, position))
        elif kind == "loc":
            position = _position(match["loc"], files, call_sites, line)
        elif kind == "label" and scopes:
            scopes[-1].items.append(Label(match["label_name"], tuple(split_operands(match["targets"] or ""))))
        elif kind == "open" and scopes:
            scope = Scope()
            scopes[-1].items.append(scope)
            scopes.append(scope)
        elif kind == "close" and scopes:
            scopes.pop()
        elif kind == "declaration":
            (scopes[-1].items if scopes else module.variables).extend(_declarations(match[kind], line))
        elif kind == "function" and not scopes:
            if match["end"] == "{":
                function = module.functions[match["name"]] = _function(match, line)
                scopes.append(function.body)
                position = None
        elif kind != "ignored":
            raise EmulationError("invalid", f"cannot parse `{match[0].strip()[:80]}`").at(line)
    if scopes:
        raise EmulationError("invalid", "a `{` is never closed").at(line)
    return module


def _unquoted(string: str) -> str:
    """LLVM writes the bytes of a name that is not ASCII as octal escapes."""
    return string[1:-1].encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")


def _position(
    text: str, files: dict[str, str], call_sites: dict[tuple[str, ...], Position | None], line: int
) -> Position | None:
    """`inlined_at` names an earlier `.loc`, which may itself be inlined: follow them to the outermost call."""
    here, _, caller = text.partition("inlined_at")
    place = tuple(here.replace(",", " ").split()[:3])
    outer = tuple(caller.split()[:3]) or place
    if len(outer) != 3 or not all(word.isdigit() for word in outer):
        raise EmulationError("invalid", f"cannot parse `.loc {text.strip()}`").at(line)
    position = Position(files.get(outer[0]), int(outer[1]), int(outer[2])) if int(outer[1]) else None
    call_sites[place] = call_sites.get(outer, position) if caller else position
    return call_sites[place]


def _function(match: re.Match[str], line: int) -> Function:
    def declared(text: str | None) -> list[Declaration]:
        return [item for part in (text or "").split(",") if part.strip() for item in _declarations(part, line)]

    directives = {
        name: [int(number) for number in re.findall(r"\d+", numbers)]
        for name, numbers in re.findall(r"\.(\w+)([\d\s,]*)", match["directives"])
    }
    results, parameters = declared(match["results"]), declared(match["parameters"])
    return Function(match["kind"] == "entry", results, parameters, directives, Scope())


def _declarations(text: str, line: int) -> list[Declaration]:
    match = _DECLARATION.fullmatch(text)
    names = [_NAME.fullmatch(name) for name in split_operands(match[3])] if match else []
    if not match or not all(names):
        raise EmulationError("invalid", f"cannot parse `{text.strip()[:80]}`").at(line)
    # What follows `.ptr` describes the memory pointed at, not the parameter.
    attributes = match[2].partition(".ptr")[0]
    aligned = re.search(r"\.align\s+(\d+)", attributes)
    type_name = ".".join(re.findall(r"\.(?!align)(\w+)", attributes))
    initial = tuple(split_operands(re.sub(r"[{}]", "", match[4] or "")))
    return [
        Declaration(
            space=match[1],
            type=type_name,
            name=name[1],
            line=line,
            alignment=int(aligned[1]) if aligned else None,
            length=1 if name[3] is None else int(name[3] or len(initial)),
            numbered=int(name[2]) if name[2] else None,
            initial=initial,
        )
        for name in names
        if name
    ]
