"""Text as nested statements, with its version checked and its syntax errors recorded."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from tiledsl.diagnostics import Code, Diagnostic, Error, Location, error
from tiledsl.diagnostics.render import remember_source
from tiledsl.ir.limits import MAX_NESTING, MAX_OPERATIONS
from tiledsl.ir.text import spelling
from tiledsl.ir.text.grammar import Node, parse_statement

MAX_CHARACTERS = 200 * MAX_OPERATIONS
MAX_STATEMENTS = 3 * MAX_OPERATIONS
MAX_STATEMENT_CHARACTERS = 100_000
MAX_ERRORS = 100

# The closing quotes are optional, so that no line is scanned twice.
_NOT_CODE = re.compile(rf"{spelling.STRING}?|{spelling.QUOTED_NAME}?|#.*")
_OPENING = re.compile(r"(?:[^=]*=\s*)?(?:for|grid|if|while|role)\b(?!\s*=)|kernel\s+\w|\}\s*(?:else|do)\b")
_BLOCKS = ("kernel", "grid", "for", "while", "if", "role", "regions", "else", "do")


@dataclass
class Statement:
    node: Node | None
    """None after a syntax error."""
    code: str
    """Its text, without comments and with nothing between quotes."""
    location: Location
    body: list[Statement] | None = None
    sequels: list[Statement] = field(default_factory=list)
    """Each `} else {` or `} do {` that goes on from its block."""


class Mistakes:
    """The errors found so far."""

    def __init__(self) -> None:
        self.found: list[Diagnostic] = []

    @property
    def full(self) -> bool:
        return len(self.found) >= MAX_ERRORS

    def add(self, fault: Error) -> None:
        self.found += fault.diagnostics

    def as_error(self) -> Error:
        return Error(sorted(dict.fromkeys(self.found), key=lambda found: (found.line or 0, found.column or 0)))


def outline(text: str, file: str, mistakes: Mistakes) -> list[Statement]:
    """The statements after the version line. Where braces do not match they would mislead, so that raises."""
    if len(text) > MAX_CHARACTERS:
        raise error(Code.LIMIT, f"the text is longer than {MAX_CHARACTERS} characters", Location(file, 1))
    lines = re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff"))
    remember_source(file, lines)
    pieces = list(_pieces(lines, file))
    if len(pieces) > MAX_STATEMENTS:
        raise error(Code.LIMIT, f"the text has more than {MAX_STATEMENTS} statements", pieces[MAX_STATEMENTS][2])
    if pieces and re.match(r"tile(?![^\W\d])", pieces[0][1]):
        _check_version(*pieces.pop(0)[1:])
    else:
        location = pieces[0][2] if pieces else Location(file, 1)
        mistakes.add(error(Code.FORMAT_VERSION, f"the text must begin with `tile {spelling.VERSION}`", location))
    try:
        return _nest(pieces, mistakes)
    except Error as fault:
        mistakes.add(fault)
        raise mistakes.as_error() from None


def _check_version(code: str, location: Location) -> None:
    found = re.fullmatch(r"tile\s+([0-9]{1,9})", code)
    if found and int(found[1]) > spelling.VERSION:
        message = f"the text is in version {found[1]} of the format, and this tiledsl reads version {spelling.VERSION}"
        raise error(Code.FORMAT_VERSION, message, location, "upgrade tiledsl")
    if not found or int(found[1]) != spelling.VERSION:
        raise error(Code.FORMAT_VERSION, f"the version line must be `tile {spelling.VERSION}`", location)


def _pieces(lines: list[str], file: str) -> Iterator[tuple[str, str, Location]]:
    """The text, the code and the location of each statement.

    Within brackets a statement goes on after a comma or an opening bracket, and before a closing one. So a forgotten
    bracket spoils one line rather than all that follow.
    """
    numbered = ((number, _blank_out(line).strip()) for number, line in enumerate(lines) if line)
    codes = [(number, code) for number, code in numbered if code]
    start = depth = 0
    for position, (number, code) in enumerate(codes):
        depth += code.count("(") + code.count("[") - code.count(")") - code.count("]")
        if depth > 0 and position + 1 < len(codes) and (code[-1] in ",([" or codes[position + 1][1][0] in ")]"):
            continue
        first, opening = codes[start]
        column = len(lines[first]) - len(lines[first].lstrip()) + 1
        location = Location(file, first + 1, column, column + len(opening))
        text = "\n".join(lines[first : number + 1])
        if len(text) > MAX_STATEMENT_CHARACTERS:
            raise error(Code.LIMIT, f"this statement is longer than {MAX_STATEMENT_CHARACTERS} characters", location)
        yield text, " ".join(code for _, code in codes[start : position + 1]), location
        start, depth = position + 1, 0


def _blank_out(line: str) -> str:
    return _NOT_CODE.sub(lambda found: "" if found[0][0] == "#" else '"' * len(found[0]), line)


def _opens(statement: Statement) -> bool:
    if node := statement.node:
        return (node.parts[1] if node.kind == "assign" else node).kind in _BLOCKS
    if "{" in statement.code:
        return statement.code.rfind("{") > statement.code.rfind("}")
    return bool(_OPENING.match(statement.code))


def _nest(pieces: list[tuple[str, str, Location]], mistakes: Mistakes) -> list[Statement]:
    top: list[Statement] = []
    stack: list[tuple[Statement, list[Statement]]] = []
    misaligned: Statement | None = None
    for text, code, location in pieces:
        if mistakes.full:
            raise mistakes.as_error()
        if not stack and top and top[-1].body is not None:
            help = "a text holds one kernel, with its layouts above it; look for a `}` too many"
            raise error(Code.SYNTAX, "this comes after the end of the kernel", location, help)
        statement = Statement(None, code, location)
        try:
            statement.node = parse_statement(text, "statement" if stack else "header", location.file, location.line)
        except Error as fault:
            mistakes.add(fault)
        owner, opens = statement, _opens(statement)
        if stack and code[0] == "}":
            owner, _ = stack.pop()
            if owner.location.column != location.column:
                misaligned = misaligned or owner
            if opens:
                owner.sequels.append(statement)
        else:
            (stack[-1][1] if stack else top).append(statement)
            if stack and code.count("}") > code.count("{") and code[-1] == "}":
                stack.pop()
        if opens:
            statement.body = []
            stack.append((owner, statement.body))
            if len(stack) > MAX_NESTING + 1:
                raise error(Code.LIMIT, f"blocks are nested more than {MAX_NESTING} deep", location)
    if stack:
        # Indentation is the best evidence of which block lost its brace.
        raise error(Code.SYNTAX, "this block has no closing `}`", (misaligned or stack[-1][0]).location)
    return top
