"""Asserts and printing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from tiledsl.diagnostics import Code
from tiledsl.frontend.context import constant, current, effect, emit, fail
from tiledsl.frontend.operands import converted
from tiledsl.frontend.ranges import Span
from tiledsl.frontend.tiles import FORMATTED, Tile
from tiledsl.ir.dtypes import bool_
from tiledsl.ir.nodes import Value


def assertion(test: object, message: Callable[[], object] | None, text: str) -> None:
    """An `assert` statement, whose condition has the source `text`. A tile must be true everywhere."""
    trace = current()
    condition = converted(test, bool_) if isinstance(test, Tile) else constant(bool(test), bool_)
    if trace.known(condition):
        return
    text = readable(str(message())) if message else text
    enclosing = [scope for scope in trace.scopes[trace.entered :] if scope.kind in ("loop", "branch", "combiner")]
    decided_at_launch = all(scope.condition and trace.at_launch(scope.condition[0]) for scope in enclosing)
    for part in _conjuncts(condition):
        if decided_at_launch and trace.at_launch(part):
            require(part, text)
        else:
            effect("assert", part, message=text)


def require(condition: Value, message: str) -> None:
    """Have the launcher check a condition, except when an enclosing launch-time branch is not taken."""
    trace = current()
    for scope in trace.scopes:
        if scope.condition and trace.at_launch(scope.condition[0]):
            test, outcome = scope.condition
            condition = emit("or", emit("not", test) if outcome else test, condition)
    known = trace.known(condition)
    if known is None:
        effect("require", condition, message=message)
    elif not known:
        raise fail(Code.ASSERTION, failure(message))


def failure(message: str) -> str:
    return f"assertion failed: {message}"


def _conjuncts(condition: Value) -> Iterator[Value]:
    pending = [condition]
    while pending:
        top = pending.pop()
        if top.is_scalar and (both := top.made_by("and")):
            pending += reversed(both.operands)
        else:
            yield top


def readable(text: str) -> str:
    """`text` with the tiles that were formatted into it shown by name."""
    return FORMATTED.sub(r"\2", text)


def print(*values: Any, sep: str | None = " ", end: str | None = "\n", flush: bool = False) -> None:
    """Print a line when the kernel runs. Tiles may be given directly, in f-strings, or for each `{}` of a format."""
    first, texts = values[0] if values else None, [_text(value) for value in values]
    if isinstance(first, str) and first.count("{}") == len(values) - 1 > 0:
        line = "".join(part + text for part, text in zip(first.split("{}"), [*texts[1:], ""], strict=True))
    else:
        line = (" " if sep is None else sep).join(texts)
    line += (end or "").removesuffix("\n")
    operands = [current().formatted[int(number)] for number, _ in FORMATTED.findall(line)]
    effect("print", *operands, format=FORMATTED.sub("{}", line.replace("{", "{{").replace("}", "}}")))


def _text(value: object) -> str:
    return f"{value.start}:{value.stop}" if isinstance(value, Span) else str(value)
