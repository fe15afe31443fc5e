"""What the code offers, one line each; which of them belong in `surface.txt`; and how the code differs from it."""

import dataclasses
import functools
import inspect
import itertools
import re
import typing
from pathlib import Path

import typer

import tiledsl as tile
from tests.docs.pages import ROOT, code
from tests.surface import answers, python_names
from tiledsl.cli.commands import app
from tiledsl.constraints import Constraints
from tiledsl.diagnostics import Code
from tiledsl.export import c
from tiledsl.ir.dtypes import BY_SHORT_NAME, SCALARS
from tiledsl.ir.table import OPERATIONS, REQUIRED
from tiledsl.jit.options import BACKENDS, Options
from tiledsl.targets import TARGETS

FILE = Path(__file__).with_name("surface.txt")
HEADER = "# What every later release keeps. `python -m tests.surface list` adds to it; see CONTRIBUTING.md.\n"
MANUAL = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("tiledsl/cli/*.md")]
PLAN_FILE_FIELD = re.compile(r"(plan|\w*Plan|Structure)\.")
PROMISE = """\
A program that follows the manual must keep working, so put these back: a new parameter needs a default and must not
move the others. Take a line out of surface.txt only if users gain from the break, and give the upgrade step in
CHANGELOG.md."""


def options():
    for field in (*dataclasses.fields(Options), *dataclasses.fields(Constraints)):
        if field.name != "constraints":
            yield f"{field.name}={field.default!r}"
    yield from (f"backend {name}" for name in BACKENDS)
    yield from (f"arch {name}" for name in TARGETS)


def commands():
    root = typer.main.get_command(app)
    for prefix, command in [("tiledsl", root), *((f"tiledsl {name}", each) for name, each in root.commands.items())]:
        yield prefix
        hints = typing.get_type_hints(inspect.unwrap(command.callback))
        for parameter in command.params:
            is_flag, value = parameter.param_type_name == "option", not getattr(parameter, "is_flag", False)
            default = parameter.default
            notes = ["required"] * parameter.required + ["repeatable"] * bool(parameter.multiple)
            notes += [f"default {default}"] * (value and default is not None and not parameter.required)
            names = parameter.opts if is_flag else [parameter.name.upper()]
            yield from (", ".join([f"{prefix} {name}" + " VALUE" * (is_flag and value), *notes]) for name in names)
            for hint in hints[parameter.name], *typing.get_args(hints[parameter.name]):
                if typing.get_origin(hint) is typing.Literal:
                    yield from (f"{prefix} {names[0]}={choice}" for choice in typing.get_args(hint))


def variables():
    sources = (path.read_text(encoding="utf-8") for path in Path(tile.__file__).parent.rglob("*.py"))
    return sorted({name for source in sources for name in re.findall(r'"(TILEDSL_[A-Z_]+)"', source)})


def c_launcher():
    scalars = ", ".join(f"{dtype.short}_value: {dtype.short}" for dtype in SCALARS)
    compiled = tile.parse(f"tile 1\nkernel NAME(x: f32[N], y: f32[M, N], {scalars}) {{\n}}").compile()
    header, _ = c.generate(compiled._description, compiled.cubin, None)
    code = re.sub(r"/\*.*?\*/|^#.*?$|^extern .*?$|^}$", "", header, flags=re.DOTALL | re.MULTILINE)
    yield from (" ".join(declaration.split()) + ";" for declaration in code.strip().removesuffix(";").split(";\n"))
    yield from sorted(set(re.findall(r"CUDA_ERROR_\w+", header)))


def ir_operations():
    yield from (f"dtype {name}" for name in BY_SHORT_NAME)
    for name, declared in sorted(OPERATIONS.items()):
        operands = [
            f"*{each.name}" if each.count == "many" else each.name + f"={each.default}" * _may_be_left_out(each)
            for each in declared.operands
        ]
        written = [each for each in declared.attributes if each.kind != "python"]
        attributes = [each.name + f"={each.default!r}" * (each.default is not REQUIRED) for each in written]
        star = ["*"] if attributes and not any(each[0] == "*" for each in operands) else []
        yield f"{name}({', '.join([*operands, *star, *attributes])})"
        yield from (f"{name} {each.name}={choice}" for each in written for choice in each.choices)


def _may_be_left_out(operand):
    return operand.count == "optional" or operand.default is not None


SECTIONS = {
    "Python": python_names.lines,
    "Options": options,
    "Commands": commands,
    "JSON": answers.lines,
    "Environment variables": variables,
    "Diagnostic codes": lambda: (f"{code.value} {code.name}" for code in Code),
    "C launchers": c_launcher,
    "IR text": ir_operations,
}


def stored():
    parts = re.split(r"^\[(.+)\]$", FILE.read_text(encoding="utf-8"), flags=re.MULTILINE)
    return {title: body.strip().split("\n") for title, body in zip(parts[1::2], parts[2::2], strict=True)}


def store(sections):
    blocks = ("\n".join([f"\n[{title}]", *lines, ""]) for title, lines in sections.items())
    FILE.write_text(HEADER + "".join(blocks), encoding="utf-8")


def _call(line):
    name, _, rest = line.partition("(")
    return name, re.findall(r"(?:\([^)]*\)|'[^']*'|[^, ])+", rest[:-1])


def keeps(new, old):
    """Whether the line `new` serves every use of `old`: it may have more parameters, if no call needs to give them."""
    if new == old or not (new.endswith(")") and old.endswith(")")):
        return new == old
    (name, now), (old_name, before) = _call(new), _call(old)
    by_position = [[*itertools.takewhile(lambda each: each[0] != "*", given)] for given in (now, before)]
    takes_any_number = any(re.match(r"\*\w", each) for each in before)
    return (
        name == old_name
        and by_position[0][: None if takes_any_number else len(by_position[1])] == by_position[1]
        and set(before) <= set(now)
        and all("=" in each or each[0] == "*" for each in set(now) - set(before))
    )


def broken(promised, current):
    return [old for old in promised if old not in current and not any(keeps(new, old) for new in current)]


@functools.cache
def shown_words():
    """The words that the manual writes as code. The page on the architecture is about private names."""
    return set(
        re.findall(r"\w+", " ".join(text for page in MANUAL if page.stem != "architecture" for text in code(page)))
    )


def to_list(title, current, promised, shown):
    """The lines of `current` that belong in `surface.txt`: those that are there already, and what the manual shows.

    An attribute, a JSON field or a keyword-only parameter is left out if its name is not in `shown`. The names in
    `__all__`, operators, the fields of a plan file and the other sections are always listed.
    """
    if title not in ("Python", "JSON"):
        return current
    before, lines = {_call(line)[0]: line for line in promised}, []
    for line in current:
        name = _call(line)[0]
        owner, *path = re.findall(r"\w+", name)
        is_exported = title == "Python" and owner in python_names.MODULES
        is_shown = all(word in shown or word.startswith("__") for word in path)
        if is_shown or is_exported or name in before or PLAN_FILE_FIELD.match(name):
            lines.append(_without_other_keywords(line, shown | set(re.findall(r"\w+", before.get(name, "")))))
    return lines


def _without_other_keywords(line, words):
    name, parameters = _call(line)
    keywords = itertools.dropwhile(lambda each: each[0] != "*", parameters)
    if not (others := [each for each in keywords if "=" in each and each.partition("=")[0] not in words]):
        return line
    return f"{name}({', '.join(each for each in parameters if each not in others).removesuffix('*').rstrip(', ')})"
