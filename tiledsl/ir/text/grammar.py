"""The grammar of one statement, and its syntax errors in plain words.

Statements are parsed one at a time, so a mistake in one hides nothing in the next. `outline` nests them.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import lark

from tiledsl.diagnostics import Code, Error, Location, error
from tiledsl.ir.limits import MAX_NESTING
from tiledsl.ir.text import spelling

_RULES = r"""
header: _TILE NUMBER -> version
    | _LAYOUT NAME arguments -> layout
    | _KERNEL NAME parameters "{" -> kernel
parameters: "(" (parameter ("," parameter)* ","?)? ")"
parameter: NAME ":" NAME [sizes] [_FACTS arguments]

?statement: targets "=" (typed | construct) -> assign
    | expression
    | construct
    | _YIELD (typed ("," typed)*)? -> yield
    | "}" -> end
    | "}" _ELSE "{" -> else
    | "}" _DO [targets] "{" -> do
construct: _GRID axes [carries] "{" -> grid
    | _FOR axis [carries] "{" -> for
    | _WHILE [expression] [carries] "{" -> while
    | _IF expression "{" -> if
    | _ROLE NAME arguments "{" -> role
    | call [_WITH targets] "{" -> regions
    | _PIPELINE NAME "[" expression "]" arguments -> pipeline
axes: axis ("," axis)*
axis: NAME _IN expression
carries: _CARRY carry ("," carry)*
carry: target "=" typed
targets: target ("," target)*
target: NAME [":" type] ["@" NAME]

type: NAME [NAME] [sizes]
    | _PIPELINE NAME -> pipeline_type
sizes: "[" (_size ("," _size)*)? "]"
_size: NAME | NUMBER | UNKNOWN

?typed: expression
    | expression ":" type ["@" NAME]
?expression: either | either COMPARISON either -> infix
?either: differ | either OR differ -> infix
?differ: both | differ XOR both -> infix
?both: shift | both AND shift -> infix
?shift: sum | shift SHIFT sum -> infix
?sum: product | sum (PLUS | MINUS) product -> infix
?product: unary | product PRODUCT unary -> infix
?unary: power | (MINUS | NOT) unary -> prefix
?power: atom | atom POWER unary -> infix
?atom: NAME | NUMBER | STRING | call | list
    | "(" typed ")"
    | atom list -> index
    | atom "." NAME -> member
call: NAME arguments
list: "[" (typed ("," typed)* ","?)? "]"
arguments: "(" (_argument ("," _argument)* ","?)? ")"
_argument: typed | keyword
keyword: NAME "=" typed

COMPARISON: /[<>=!]=|<(?!<)|>(?!>)/
SHIFT: /<<|>>/
PRODUCT: /\/\/?|%|\*(?!\*)/
POWER: "**"
PLUS: "+"
MINUS: "-"
NOT: "~"
AND: "&"
OR: "|"
XOR: "^"
UNKNOWN: "?"
%ignore /\s+|#[^\n]*/
"""
_WORDS = (*spelling.KEYWORDS, "tile", "layout", "kernel", "facts")
_RESERVED = rf"{spelling.WORD_NUMBER}|(?:{'|'.join(spelling.KEYWORDS)})\b"
_TERMINALS = {
    "NAME": rf"(?!{_RESERVED}){spelling.NAME}|{spelling.QUOTED_NAME}",
    # This takes more than is valid, so that `1.5.2` is reported as one bad number.
    "NUMBER": rf"0x\w*|\.?[0-9](?:[\w.]|(?<=[eE])[+-])*|{spelling.WORD_NUMBER}",
    "STRING": spelling.STRING,
} | {f"_{word.upper()}": rf"{word}\b" for word in _WORDS}
GRAMMAR = _RULES + "".join(f"{name}: /{pattern}/\n" for name, pattern in _TERMINALS.items())

_OPERATORS = {"COMPARISON", "SHIFT", "PRODUCT", "POWER", "PLUS", "MINUS", "AND", "OR", "XOR"}
_VALUE_STARTS = {"NAME", "NUMBER", "STRING", "LPAR", "LSQB", "MINUS", "NOT"}
_NOUNS = {"NAME": "a name", "NUMBER": "a number", "$END": "the end of the line"}
_PYTHON_HABITS = {
    r"(?:\[[^\]]*,|\[)\s*(?::|\w+:\w+)\Z": "an index is a scalar, a tile or `span(start, size=64)`; "
    "`slice` takes a part of a tile, and `reshape` adds an axis",
    r"\.\w+\(\Z": "operations are functions without a prefix, as in `wait(queue)` and `exp(x)`",
    r"[-+*/]=\Z": "values never change; to change one in a loop, `carry` it and `yield` the new one",
    r"\]\s*=\Z": "memory is written by `store(x[i], value)` or `write(buffer, value)`",
    r"\b(?:and|or|not\s+\w+)\Z": "the logical operators are `&`, `|` and `~`",
    r"^\s*(?:for|if|while|grid|role)\b.*:\Z": "a block stands between `{` and `}`",
}
"""By what a statement looks like, up to the token that is unexpected."""
_MAX_DEPTH = 2 * MAX_NESTING


@dataclass(frozen=True, slots=True)
class Node:
    """A rule of the grammar with its parts, or a token with its text. An optional part that is left out is false."""

    kind: str
    location: Location
    parts: tuple[Node, ...] = ()
    text: str = ""
    """Without quotes or escapes."""

    def __bool__(self) -> bool:
        return self.kind != "absent"


@functools.cache
def _parser() -> lark.Lark:
    return lark.Lark(GRAMMAR, parser="lalr", start=["header", "statement"], propagate_positions=True, cache=_tables())


def _tables() -> str | bool:
    """Where lark keeps its tables, which take longer to build than a kernel does to parse. It rebuilds stale ones.

    They are a pickle, so they go in the user's own cache and never in lark's default, the shared temporary folder.
    """
    try:
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folder = Path(os.environ.get("TILEDSL_CACHE_DIR") or Path(home, "tiledsl"))
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return False
    return str(folder / "parser-tables")


def parse_statement(text: str, start: Literal["header", "statement"], file: str, first_line: int) -> Node:
    """Parse `text`, which begins at the first column of `first_line`."""
    lines = text.split("\n")

    def locate(line: int, column: int, end_line: int, end_column: int) -> Location:
        end = end_column if end_line == line else len(lines[line - 1].rstrip()) + 1
        return Location(file, first_line + line - 1, column, end)

    def locate_token(token: lark.Token) -> Location:
        assert token.line and token.column and token.end_line and token.end_column
        return locate(token.line, token.column, token.end_line, token.end_column)

    def convert(tree: lark.Tree[lark.Token] | lark.Token, depth: int) -> Node:
        if isinstance(tree, lark.Token):
            return _leaf(tree, locate_token(tree))
        location = locate(tree.meta.line, tree.meta.column, tree.meta.end_line, tree.meta.end_column)
        if depth > _MAX_DEPTH:
            raise error(Code.LIMIT, "this expression is nested too deeply", location, "give its parts names")
        parts = [Node("absent", location) if part is None else convert(part, depth + 1) for part in tree.children]
        return Node(str(tree.data), location, tuple(parts))

    try:
        return convert(_parser().parse(text, start=start), 0)
    except lark.UnexpectedCharacters as fault:
        location = locate(fault.line, fault.column, fault.line, fault.column + 1)
        if fault.char in '"`':
            raise error(Code.SYNTAX, "this quote is not closed on its line", location) from None
        raise error(Code.SYNTAX, f"the character {fault.char!r} has no meaning here", location) from None
    except lark.UnexpectedToken as fault:
        raise _unexpected(fault.token, fault.accepts or fault.expected, locate_token(fault.token), text) from None


def _leaf(token: lark.Token, location: Location) -> Node:
    try:
        return Node(token.type, location, text=spelling.read_quoted(token) if token[0] in '"`' else str(token))
    except ValueError:
        raise error(Code.SYNTAX, "this text has a bad escape", location, "escapes are those of JSON") from None


def _unexpected(token: lark.Token, accepted: Collection[str], location: Location, text: str) -> Error:
    found, help = f"`{token[:40]}`", None
    if token.type == "$END":
        found, column = _NOUNS["$END"], location.end_column or location.column
        location = Location(location.file, location.line, column, column + 1)
        if "RPAR" in accepted or "RSQB" in accepted:
            help = "a statement goes on to the next line only after a comma or an opening bracket"
    elif token in spelling.KEYWORDS and "NAME" in accepted:
        help = f"`{token}` is a keyword, so it cannot be a name"
    elif token == "@":
        help = "`@` attaches a layout to a name or a type; a matmul is `dot(a, b)`"
    elif "$END" in accepted:
        help = "each statement, and each `}`, takes a line of its own"
    help = _python_habit(text, token) or help
    return error(Code.SYNTAX, f"expected {_expectation(set(accepted))}, found {found}", location, help)


def _python_habit(text: str, token: lark.Token) -> str | None:
    """Help for a syntax error that would be right in Python."""
    before = text[: token.end_pos].rstrip()[-200:]
    return next((help for pattern, help in _PYTHON_HABITS.items() if re.search(pattern, before)), None)


def _expectation(accepted: set[str]) -> str:
    if "_YIELD" in accepted:
        return "a statement"
    choices = []
    if accepted >= _VALUE_STARTS:
        choices.append("a value")
        accepted -= _VALUE_STARTS | {"_GRID", "_FOR", "_WHILE", "_IF", "_ROLE", "_PIPELINE"}
    elif accepted >= _OPERATORS - {"COMPARISON"}:
        # A value can always go on, which is seldom what is missing.
        accepted -= _OPERATORS | {"LPAR", "LSQB", "DOT", "COLON", "AT"}
    elif "NAME" in accepted:
        accepted.discard("_PIPELINE")
    for name in sorted(accepted, reverse=True):
        word = name[1:].lower() if name[0] == "_" else None
        choices.append(_NOUNS.get(name) or f"`{word or _parser().get_terminal(name).pattern.value}`")
    return " or ".join(filter(None, [", ".join(choices[:-1]), *choices[-1:]]))
