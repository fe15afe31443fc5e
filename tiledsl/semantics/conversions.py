"""Conversions between element types, each of which rounds once.

NumPy and ml_dtypes reach the small floats through float32, which rounds twice: 1 + 2**-8 + 2**-40 becomes the tie
1 + 2**-8, and then the bfloat16 below it. So every step but the last rounds to odd: it truncates, and sets the last
bit if anything was lost, which keeps a value that was not a tie from becoming one.

e2m1 has no infinity or NaN: it saturates, and NaN gives 0. e8m0 is converted as in torch: it has no sign, 0 gives the
least power of two, a tie goes up, and what is too large gives NaN.
"""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tiledsl.ir import dtypes
from tiledsl.ir.dtypes import DType
from tiledsl.ir.nodes import Number

Array = NDArray[Any]

_NUMPY = {dtype.name: np.dtype(getattr(ml_dtypes, dtype.name, dtype.name)) for dtype in dtypes.BY_SHORT_NAME.values()}
_FROM_NUMPY = {_NUMPY[dtype.name]: dtype for dtype in dtypes.BY_SHORT_NAME.values()}


def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    return _NUMPY[dtype.name]


def as_array(value: Number, dtype: DType) -> Array:
    """A Python number as an array of shape `()`. An integer that does not fit an integer type wraps."""
    if dtype.kind == "bool":
        return np.asarray(bool(value))
    if isinstance(value, int) and dtype.is_integer:
        low, _ = dtype.limits
        return np.asarray((value - low) % (1 << dtype.bits) + low, numpy_dtype(dtype))
    if isinstance(value, int):
        value = _python_float(value, to_odd=dtype.bits < 64)
    return convert(np.asarray(value), dtype)


def convert(x: Array, dtype: DType, saturate: bool = False) -> Array:
    """`x` as `dtype`. With `saturate`, what lies beyond the type's finite range becomes that range's end."""
    source = _FROM_NUMPY[x.dtype]
    if source == dtype and not saturate:
        return x
    with np.errstate(all="ignore"):
        if source.is_float and source.bits < 32:
            x = x.astype(np.float32)
        if dtype.kind == "bool":
            return np.asarray(x != 0)
        if dtype.is_float:
            return _to_float(x, source, dtype, saturate)
        if source.is_float:
            return _truncate(x, dtype)
        if saturate and source.is_integer:
            low, high = max(source.limits[0], dtype.limits[0]), min(source.limits[1], dtype.limits[1])
            x = np.clip(x, low, high)
        return np.asarray(x).astype(numpy_dtype(dtype))


def _to_float(x: Array, source: DType, dtype: DType, saturate: bool) -> Array:
    target = numpy_dtype(dtype)
    if not source.is_float:
        x = _wide_integer_to_odd(x) if source.bits == 64 and dtype.bits < 64 else x.astype(np.float64)
    if saturate:
        greatest = float(ml_dtypes.finfo(target).max)
        x = np.clip(x.astype(np.float64), -greatest, greatest)
    if x.dtype == np.float64 and dtype.bits < 32:
        narrow = x.astype(np.float32)
        x = round_to_odd(narrow, x - narrow)
    if dtype == dtypes.float8_e8m0fnu:
        size = np.asarray(np.abs(x), np.float32).view(np.uint32)
        exponent = np.where(size == 1 << 22, 0, np.minimum((size + (1 << 22)) >> 23, 255))
        return np.asarray(exponent, np.uint8).view(target)
    return np.asarray(np.where(np.isnan(x), 0, x) if dtype == dtypes.float4_e2m1fn else x).astype(target)


def round_to_odd(nearest: Array, error: Array) -> Array:
    """The value `nearest + error` rounded to odd. An error that is NaN counts as none."""
    inexact = (error > 0) | (error < 0)
    overshot = inexact & (np.signbit(error) != np.signbit(nearest))
    bits = np.asarray(nearest).view(f"u{nearest.itemsize}")
    return np.asarray((bits - overshot) | inexact).view(nearest.dtype)


def _wide_integer_to_odd(x: Array) -> Array:
    # Both halves are exact in float64, and the high one is the larger, so the sum's error is exact too.
    low = x & 0xFFFF_FFFF
    high, low = (x - low).astype(np.float64), low.astype(np.float64)
    nearest = high + low
    return round_to_odd(nearest, low - (nearest - high))


def _python_float(value: int, to_odd: bool) -> float:
    try:
        nearest = float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf
    return float(round_to_odd(np.asarray(nearest), np.asarray(float(value - int(nearest))))) if to_odd else nearest


def _truncate(x: Array, dtype: DType) -> Array:
    (low, high), target = dtype.limits, numpy_dtype(dtype)
    x = x.astype(np.float64)
    above = x >= float(high + 1)
    inside = np.where(above | np.isnan(x), 0.0, np.maximum(x, float(low))).astype(target)
    return np.where(above, np.asarray(high, target), inside)
