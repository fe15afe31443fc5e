"""The elementwise operations of the table."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from tiledsl.ir.dtypes import DType
from tiledsl.semantics.conversions import Array, convert, numpy_dtype, round_to_odd


def identity(kind: str, dtype: DType) -> bool | int | float:
    """The value that a reduction of this kind ignores."""
    low, high = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    return {"add": -0.0 if dtype.is_float else 0, "mul": 1, "minimum": high, "maximum": low}[kind]


def evaluate(name: str, operands: Sequence[Array], attrs: Mapping[str, Any], dtype: DType) -> Array:
    """Apply an elementwise operation whose result has `dtype`. Attributes that have defaults may be left out.

    The twin of an `inline_ptx` is called once, with the operands broadcast against each other.
    """
    target = numpy_dtype(dtype)
    match name:
        case "cast":
            return convert(np.asarray(operands[0]), dtype, attrs.get("saturate", False))
        case "bitcast":
            bits = np.asarray(operands[0])
            return np.asarray(bits.view(np.uint8) & 15 if target.name == "float4_e2m1fn" else bits).view(target)
        case "where":
            return np.where(operands[0], operands[1], operands[2])
    with np.errstate(all="ignore"):
        if name == "inline_ptx":
            inputs = np.broadcast_arrays(*operands)
            shape = inputs[0].shape if inputs else ()
            return np.broadcast_to(np.asarray(attrs["twin"](*inputs)).astype(target), shape)
        if name == "fma":
            return convert(_fma(*operands), dtype)
        if operands[0].itemsize == 2 and operands[0].dtype.kind not in "iu":
            operands = [operand.astype(np.float32) for operand in operands]
        if name in _MATHS and dtype.is_float:
            # Computed in float64, so that the result does not depend on which vector library NumPy was built with.
            wide = _MATHS[name](*(operand.astype(np.float64) for operand in operands))
            return np.asarray(wide, operands[0].dtype).astype(target, copy=False)
        return np.asarray(_EXACT[name](*operands)).astype(target, copy=False)


def _cdiv(x: Array, y: Array) -> Any:
    quotient, remainder = np.divmod(x, y)
    return quotient + (remainder != 0)


def _integer_power(x: Array, y: Array) -> Array:
    negative = y < 0
    power = np.power(x, np.where(negative, y & 1, y))
    return np.where(negative & (np.abs(x) != 1), 0, power)


def _extreme(pick: np.ufunc, negative_zero_wins: bool) -> Callable[[Array, Array], Any]:
    """NumPy leaves the choice between 0.0 and -0.0 to the processor. The GPU orders -0.0 below 0.0."""

    def function(x: Array, y: Array) -> Any:
        if x.dtype.kind != "f":
            return pick(x, y)
        return np.where(x == y, np.where(np.signbit(x) == negative_zero_wins, x, y), pick(x, y))

    return function


def _ignoring_nan(extreme: Callable[[Array, Array], Any]) -> Callable[[Array, Array], Any]:
    # np.fmin and np.fmax do not ignore a signalling NaN.
    return lambda x, y: np.where(np.isnan(x), y, np.where(np.isnan(y), x, extreme(x, y)))


def _fma(*operands: Array) -> Array:
    """`x * y + z` in float64: to nearest for float64 operands, and to odd for those that are still to be narrowed."""
    if operands[0].itemsize == 8:
        return np.asarray(np.frompyfunc(_rational_fma, 3, 1)(*operands), np.float64)
    x, y, z = (operand.astype(np.float64) for operand in operands)
    product = x * y
    total = product + z
    # Knuth's two-sum gives the addition's exact error; the product of two float32 values has none.
    part = total - product
    return round_to_odd(total, (product - (total - part)) + (z - part))


def _rational_fma(x: float, y: float, z: float) -> float:
    if not (math.isfinite(x) and math.isfinite(y)):
        return x * y + z
    if not math.isfinite(z):
        return z
    exact = Fraction(x) * Fraction(y) + Fraction(z)
    try:
        # A fraction has no negative zero, and a sum that is exactly zero has an exact product.
        return float(exact) if exact else x * y + z
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _sigmoid(x: Array) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1.0) / (1.0 + small)


_minimum, _maximum = _extreme(np.minimum, True), _extreme(np.maximum, False)

_EXACT: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "cdiv": _cdiv,
    "pow": _integer_power,
    "neg": np.negative,
    "abs": np.abs,
    "minimum": _minimum,
    "maximum": _maximum,
    "fmin": _ignoring_nan(_minimum),
    "fmax": _ignoring_nan(_maximum),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "rint": np.rint,
    "sqrt": np.sqrt,
}

_MATHS: dict[str, Callable[..., Any]] = {
    # On one-element operands np.power takes shortcuts, such as a square root for 0.5, that differ at -0.0 and -inf.
    "pow": np.float_power,
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log": np.log,
    "log2": np.log2,
    "log1p": np.log1p,
    "rsqrt": lambda x: 1.0 / np.sqrt(x),
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
    "erf": np.frompyfunc(math.erf, 1, 1),
    "arctan2": np.arctan2,
}
