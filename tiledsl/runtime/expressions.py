"""Evaluating the expressions of a launch description.

Each becomes a Python function when it is first used. Integer steps run on Python's integers, many times quicker than
through NumPy; the rest go through `semantics`.
"""

from __future__ import annotations

import ctypes
import functools
import operator
import struct
from collections.abc import Callable, Mapping
from typing import Any

from tiledsl import semantics
from tiledsl.integers import cdiv
from tiledsl.ir import dtypes
from tiledsl.ir.launch import Expression, Step
from tiledsl.ir.nodes import Number
from tiledsl.ir.table import COMPARISONS, OPERATIONS
from tiledsl.runtime.arrays import Arguments
from tiledsl.runtime.generated_python import FunctionWriter
from tiledsl.runtime.memo import by_identity

_AS_IN_PYTHON = ("add", "sub", "mul", "neg", "abs", "and", "or", "xor", *COMPARISONS)
INTEGER_STEPS: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, f"__{name}__") for name in _AS_IN_PYTHON},
    "floordiv": lambda x, y: x // y if y else 0,
    "mod": lambda x, y: x % y if y else 0,
    "cdiv": lambda x, y: cdiv(x, y) if y else 0,
    "minimum": min,
    "maximum": max,
    "not": lambda x: not x if isinstance(x, bool) else ~x,
    "where": lambda condition, x, y: x if condition else y,
    "cast": lambda x: x,
}


_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_IN_LINE = {name: f"{{0}} {sign} {{1}}" for name, sign in _OPERATORS.items()} | {
    "minimum": "{0} if {0} < {1} else {1}",
    "maximum": "{0} if {0} > {1} else {1}",
    "cdiv": "-(-{0} // {1}) if {1} else 0",
}
_LEAVES = {"size": "arguments[{}].shape[{}]", "stride": "arguments[{}].strides[{}]", "argument": "arguments[{}]"}


def _wrap(value: int, dtype: dtypes.DType) -> int:
    low = dtype.limits[0]
    return int((value - low) % (1 << dtype.bits) + low)


def _through_semantics(step: Step, expression: Expression, *values: Any) -> Any:
    operands = [semantics.as_array(value, expression[n].dtype) for n, value in zip(step.inputs, values, strict=True)]
    attrs = {a.name: step.dtype if a.name == "dtype" else a.default for a in OPERATIONS[step.name].attributes}
    return semantics.evaluate(step.name, operands, attrs, step.dtype).item()


def write_expression(writer: FunctionWriter, expression: Expression, leaf: Callable[[Step], str]) -> str:
    """Lines that compute an expression, and the name of its value. `leaf` spells a size, a stride or an argument."""
    k, values = writer.constant, list[str]()
    for step in expression:
        name, dtype, inputs = step
        if name == "constant" or name in _LEAVES:
            values.append(k(inputs[0]) if name == "constant" else leaf(step))
            continue
        operands = [values[number] for number in inputs]
        if name not in INTEGER_STEPS or dtype.is_float or any(expression[number].dtype.is_float for number in inputs):
            values.append(writer.assign(writer.call(functools.partial(_through_semantics, step, expression), operands)))
            continue
        found = _IN_LINE[name].format(*operands) if name in _IN_LINE else writer.call(INTEGER_STEPS[name], operands)
        values.append(
            value := writer.assign(f"True if ({found}) else False" if dtype.kind == "bool" else f"+({found})")
        )
        if dtype.kind != "bool" and name not in ("minimum", "maximum"):
            low, high = dtype.limits
            writer.lines.append(f"if not {low} <= {value} <= {high}: {value} = {k(_wrap)}({value}, {k(dtype)})")
    return values[-1]


@by_identity
def evaluator(expression: Expression) -> Callable[[Arguments], Any]:
    writer = FunctionWriter()

    def leaf(step: Step) -> str:
        return _LEAVES[step.name].format(writer.constant(step.inputs[0]), *map(int, step.inputs[1:]))

    writer.lines.append(f"return {write_expression(writer, expression, leaf)}")
    return writer.function("expression(arguments)")


def evaluate(expression: Expression, arguments: Arguments) -> Any:
    """The value of an expression, as a Python number."""
    return evaluator(expression)(arguments)


@by_identity
def scalars_read(expression: Expression) -> Mapping[str, dtypes.DType]:
    """Without any, it has one value for all calls whose arrays have the same shapes and strides."""
    return {step.inputs[0]: step.dtype for step in expression if step.name == "argument"}


def bit_pattern(value: Number, dtype: dtypes.DType) -> int:
    """The bytes of a scalar, as an unsigned integer."""
    if not dtype.is_float:
        return int(value) & ((1 << dtype.bits) - 1)
    if dtype is dtypes.float32:
        return int.from_bytes(ctypes.c_float(value), "little")
    data = struct.pack("<d", value) if dtype.bits == 64 else semantics.as_array(value, dtype).tobytes()
    return int.from_bytes(data, "little")
