"""IR text in one style. Only white space changes, so names, comments, shorthand and line breaks are the author's.

`y=add( x,-1 )# why` becomes `y = add(x, -1)  # why`, indented by two spaces for each open block or broken bracket.
"""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass

from tiledsl.diagnostics import Code, Location, error
from tiledsl.ir.text import spelling
from tiledsl.ir.text.outline import Mistakes, outline

_NUMBER = r"0x\w*|\.?[0-9](?:[\w.]|(?<=[eE])[+-])*"
_TOKEN = re.compile(rf"#.*|{spelling.STRING}|{spelling.QUOTED_NAME}|{_NUMBER}|\w+|[<>=!]=|<<|>>|//|\*\*|\S")
_INDENT = "  "
_OPENING, _CLOSING = ("(", "["), (")", "]")
_BEFORE_A_TARGET = ("", ",", "(", "carry", "do", "with")


@dataclass(frozen=True)
class _Line:
    code: str
    comment: str


def format_text(text: str, file: str = "<text>") -> str:
    """Raises an `Error` unless the syntax is right. Names and types are not looked at."""
    mistakes = Mistakes()
    outline(text, file, mistakes)
    if mistakes.found:
        raise mistakes.as_error()
    rows = _tokens(text)
    formatted = "".join(f"{line}\n" for line in _with_comments(_laid_out(rows)))
    if list(filter(None, _tokens(formatted))) != list(filter(None, rows)):
        raise error(Code.INTERNAL, "formatting would change more than white space", Location(file, 1))
    return formatted


def _tokens(text: str) -> list[list[str]]:
    return [_TOKEN.findall(line.rstrip()) for line in re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff"))]


def _ends_value(token: str) -> bool:
    return token in _CLOSING or (bool(re.match(r'[\w"`]|\.[0-9]', token)) and token not in spelling.KEYWORDS)


def _spaced(earlier: str, last: str, token: str, bracketed: bool) -> bool:
    """Whether a space goes between `last` and `token`."""
    if token == ".":
        return bool(re.fullmatch(_NUMBER, last))
    if token in (*_CLOSING, ",") or last in (*_OPENING, ".", "@", "~") or (last == "-" and not _ends_value(earlier)):
        return False
    if token in _OPENING and _ends_value(last):
        return False
    if token == ":":
        return last in _CLOSING or earlier not in _BEFORE_A_TARGET
    return not (bracketed and "=" in (last, token))


def _laid_out(rows: list[list[str]]) -> list[_Line]:
    lines: list[_Line] = []
    blocks, earlier, last = 0, "", ""
    brackets: list[int] = []
    """The row on which each open bracket stands."""
    for number, row in enumerate(rows):
        comment = row[-1] if row and row[-1][0] == "#" else ""
        tokens = row[: len(row) - bool(comment)]
        if not row:
            if lines and lines[-1] != _Line("", "") and not lines[-1].code.endswith("{") and not brackets:
                lines.append(_Line("", ""))
            continue
        if tokens[:1] == ["}"]:
            blocks -= 1
            lines = lines[: len(lines) - (lines[-1] == _Line("", ""))]
        if not brackets:
            earlier = last = ""
        closed = len(list(itertools.takewhile(_CLOSING.__contains__, tokens)))
        code = _INDENT * (blocks + len(set(brackets[: len(brackets) - closed])))
        for position, token in enumerate(tokens):
            code += " " * bool(position and _spaced(earlier, last, token, bool(brackets))) + token
            brackets = brackets[:-1] if token in _CLOSING else brackets + [number] * (token in _OPENING)
            earlier, last = last, token
        blocks += tokens[-1:] == ["{"]
        lines.append(_Line(code, comment))
    return lines[: len(lines) - (lines[-1] == _Line("", ""))]


def _with_comments(lines: list[_Line]) -> list[str]:
    """The comments that end neighbouring lines start in one column."""
    joined = []
    for trailing, group in itertools.groupby(lines, lambda line: bool(line.code.strip() and line.comment)):
        run = list(group)
        column = trailing * (max(len(line.code) for line in run) + 2)
        joined += [line.code.ljust(column) + line.comment for line in run]
    return joined
