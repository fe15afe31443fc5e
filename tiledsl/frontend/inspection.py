"""`is`, type tests and strings on run-time scalars, refused where a `Tile` would not act like a Python number."""

from __future__ import annotations

import dis
import itertools
from collections.abc import Iterable
from types import CodeType
from typing import Any

import numpy as np

from tiledsl.diagnostics import Code, Error
from tiledsl.frontend.context import ACTIVE, fail
from tiledsl.frontend.operands import find_dtype
from tiledsl.frontend.pytrees import leaves
from tiledsl.frontend.source import nested_code
from tiledsl.frontend.tiles import FORMATTED, Tile
from tiledsl.ir import dtypes
from tiledsl.semantics import as_array

_PYTHON_NUMBERS = {dtypes.bool_: False, dtypes.int64: 0, dtypes.float32: 0.0, dtypes.float64: 0.0}
_ASK_THE_TILE = "test its `.dtype`, or `isinstance(value, tile.Tile)`"


def _python_numbers(value: object) -> list[object]:
    """One of each Python type that `value` might have if the kernel ran as plain Python."""
    trace = ACTIVE.get()
    if not (trace and isinstance(value, Tile)) or value.shape or value.ir.made_by("load"):
        return []
    if value.weak:
        numbers: list[object] = [False, 0, 0.0]
        return numbers[: 3 if value.dtype.is_float else 2 if value.dtype.is_integer else 1]
    return [_PYTHON_NUMBERS[value.dtype]] if value.dtype in _PYTHON_NUMBERS else []


def _is_bool(value: object) -> bool:
    return isinstance(value, Tile) and not value.shape and value.dtype == dtypes.bool_


def _unanswerable(question: str, value: Tile, help: str) -> Error:
    name = value.ir.name
    message = f"{question} cannot be decided for {f'`{name}`' if name else 'a value'}, which is known only at run time"
    is_argument = name and value.ir.op is None and (trace := ACTIVE.get()) and trace.at_launch(value.ir)
    return fail(Code.NOT_CONSTANT, message, help + "; or make it a `tile.Const` parameter" * bool(is_argument))


def identical(a: object, b: object) -> bool:
    if a is b:
        return True
    for value, other in (a, b), (b, a):
        if isinstance(value, dtypes.DType) and not isinstance(other, str):
            return value is find_dtype(other)
        numbers = [False] if _is_bool(value) else _python_numbers(value)
        if type(other) in map(type, numbers) or (_is_bool(value) and _is_bool(other)):
            assert isinstance(value, Tile)
            raise _unanswerable("`is`", value, "use `==` or plain `if value:`, or `isinstance(value, tile.Tile)`")
    return False


def is_instance(value: object, classes: Any) -> bool:
    if isinstance(value, classes):
        return True
    if isinstance(value, Tile) and not value.shape and ACTIVE.get():
        numbers = [*_python_numbers(value), as_array(0, value.dtype)[()]]
        if any(isinstance(number, classes) for number in numbers):
            raise _unanswerable("a test of the Python type", value, _ASK_THE_TILE)
    return False


def check_type(value: object) -> None:
    if isinstance(value, Tile) and _python_numbers(value):
        raise _unanswerable("`type`", value, _ASK_THE_TILE)


def is_scalar(element: Any) -> bool:
    return not element.shape if isinstance(element, Tile) else bool(np.isscalar(element))


def check_match(subject: object, patterns: Iterable[object]) -> None:
    """`patterns` are the classes, `True` and `False` that any case names, at any depth."""
    for leaf in leaves(subject):
        parts = [leaf, *getattr(leaf, "__dict__", {}).values()]
        for part in (part for part in parts if isinstance(part, Tile)):
            for pattern in patterns:
                (is_instance if isinstance(pattern, type) else identical)(part, pattern)


def may_inspect(code: CodeType) -> bool:
    """Whether code that cannot be instrumented has `is True`, `is False`, or a test for a type of number."""
    steps = [step for inner in nested_code(code) for step in dis.get_instructions(inner)]
    names = {step.argval for step in steps if step.opname.startswith("LOAD") and isinstance(step.argval, str)}
    if names & {"isinstance", "type", "__class__"} and names & {"bool", "int", "float", "numbers"}:
        return True
    return any(type(a.argval) is bool and b.opname == "IS_OP" for a, b in itertools.pairwise(steps))


def call_unseen(function: Any, /, *args: Any, **options: Any) -> Any:
    for value in leaves((args, options)):
        if isinstance(value, Tile) and (_is_bool(value) or _python_numbers(value)):
            question = f"`is` or a test of the type in `{function.__name__}`, whose source is missing or edited,"
            raise _unanswerable(question, value, "define the helper in a file")
    return function(*args, **options)


def check_text(value: object) -> None:
    """Refuse to use as data a string in which a run-time value is only a placeholder."""
    if isinstance(value, str) and (found := FORMATTED.search(value)):
        message = f"this string holds `{found[2]}`, which is known only at run time, so it can only be printed"
        help = "compute with the value itself; `int(size)` makes a size a constant, and `tile.Const` an argument"
        raise fail(Code.NOT_CONSTANT, message, help)
