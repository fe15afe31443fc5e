"""Evaluating the formulas of a launch description.

Integer steps run on Python's integers, many times quicker than through NumPy; the rest go through `semantics`.
"""

from __future__ import annotations

import ctypes
import operator
import struct
from collections.abc import Callable
from typing import Any

from tiledsl import semantics
from tiledsl.ir import dtypes
from tiledsl.ir.launch import Formula, Step
from tiledsl.ir.nodes import Number
from tiledsl.ir.table import OPERATIONS
from tiledsl.runtime.arrays import Arguments

INTEGER_STEPS: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": lambda x, y: x // y if y else 0,
    "mod": lambda x, y: x % y if y else 0,
    "cdiv": lambda x, y: -(-x // y) if y else 0,
    "neg": operator.neg,
    "abs": abs,
    "minimum": min,
    "maximum": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "not": lambda x: not x if isinstance(x, bool) else ~x,
    "where": lambda condition, x, y: x if condition else y,
    "cast": lambda x: x,
}


def _wrap(value: Any, dtype: dtypes.DType) -> int:
    if dtype.kind == "bool":
        return bool(value)
    low, high = dtype.limits
    return int(value if low <= value <= high else (value - low) % (1 << dtype.bits) + low)


def _through_semantics(step: Step, formula: Formula, values: list[Any]) -> Any:
    operands = [semantics.as_array(values[number], formula[number].dtype) for number in step.inputs]
    attrs = {a.name: step.dtype if a.name == "dtype" else a.default for a in OPERATIONS[step.name].attributes}
    return semantics.evaluate(step.name, operands, attrs, step.dtype).item()


def evaluate(formula: Formula, arguments: Arguments) -> Any:
    """The value of a formula, as a Python number."""
    values: list[Any] = []
    for step in formula:
        name, dtype, inputs = step
        if name == "size":
            value = arguments[inputs[0]].shape[inputs[1]]
        elif name == "stride":
            value = arguments[inputs[0]].strides[inputs[1]]
        elif name == "argument":
            value = arguments[inputs[0]]
        elif name == "constant":
            value = inputs[0]
        elif name in INTEGER_STEPS and not dtype.is_float and not any(formula[i].dtype.is_float for i in inputs):
            value = _wrap(INTEGER_STEPS[name](*[values[number] for number in inputs]), dtype)
        else:
            value = _through_semantics(step, formula, values)
        values.append(value)
    return values[-1]


def reads_scalars(formula: Formula) -> bool:
    """Whether its value can differ between two calls whose arrays have the same shapes and strides."""
    return any(step.name == "argument" for step in formula)


def specialise(formula: Formula, arguments: Arguments) -> Callable[[Arguments], Any]:
    """A quick way to evaluate a formula for calls whose arrays are laid out as these are."""
    if not reads_scalars(formula):
        value = evaluate(formula, arguments)
        return lambda _: value
    if len(formula) == 1:
        return operator.itemgetter(formula[0].inputs[0])
    return lambda later: evaluate(formula, later)


def bit_pattern(value: Number, dtype: dtypes.DType) -> int:
    """The bytes of a scalar, as an unsigned integer."""
    if not dtype.is_float:
        return int(value) & ((1 << dtype.bits) - 1)
    if dtype is dtypes.float32:
        return int.from_bytes(ctypes.c_float(value), "little")
    data = struct.pack("<d", value) if dtype.bits == 64 else semantics.as_array(value, dtype).tobytes()
    return int.from_bytes(data, "little")
