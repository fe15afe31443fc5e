"""Correctly rounded arithmetic in every floating-point format and rounding mode.

An exact result is carried as the nearest float64 and an error, of which only the sign matters. To narrow it, an inexact
float64 first takes whichever neighbour has an odd last bit. That value is never a tie or a member of a narrower format,
so rounding it gives what rounding the exact result would have given.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import ml_dtypes
import numpy as np

from .lanes import Array


@dataclass(frozen=True)
class Format:
    dtype: np.dtype[Any]
    fraction_bits: int
    min_exponent: int
    largest: float
    nan: int  # the bits of the NaN that instructions produce


FORMATS = {
    "f64": Format(np.dtype(np.float64), 52, -1022, float(np.finfo(np.float64).max), 0xFFF8 << 48),
    "f32": Format(np.dtype(np.float32), 23, -126, (2 - 2.0**-23) * 2.0**127, 0x7FFFFFFF),
    "tf32": Format(np.dtype(np.float32), 10, -126, (2 - 2.0**-10) * 2.0**127, 0x7FFFE000),
    "f16": Format(np.dtype(np.float16), 10, -14, 65504.0, 0x7FFF),
    "bf16": Format(np.dtype(ml_dtypes.bfloat16), 7, -126, (2 - 2.0**-7) * 2.0**127, 0x7FFF),
    "e4m3": Format(np.dtype(ml_dtypes.float8_e4m3fn), 3, -6, 448.0, 0x7F),
    "e5m2": Format(np.dtype(ml_dtypes.float8_e5m2), 2, -14, 57344.0, 0x7F),
}
F64, F32 = FORMATS["f64"], FORMATS["f32"]

TO_INTEGER: dict[str, Callable[[Array], Array]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
}


def wide(x: Array) -> Array:
    return x.astype(np.float64, copy=False)


def canonical(x: Array, format: Format) -> Array:
    """Gives every NaN the bits that the hardware gives it."""
    nan = x != x
    return np.where(nan, np.array(format.nan, f"u{x.itemsize}").view(x.dtype), x) if nan.any() else x


def flushed(x: Array, format: Format) -> Array:
    return np.where(np.abs(x) < 2.0**format.min_exponent, np.copysign(np.zeros_like(x), x), x)


def rounded(value: Array, format: Format, mode: str, error: Array | None = None) -> Array:
    """`value + error` in the format, where `value` is the nearest float64."""
    if format is F64:
        return value if error is None or mode == "rn" else _directed(value, error, mode)
    if error is not None:
        value = _to_odd(value, error)
    if mode == "rn" and (format is F32 or format is FORMATS["f16"]):
        return value.astype(format.dtype)
    exponent = np.maximum(np.frexp(value)[1] - 1, format.min_exponent) - format.fraction_bits
    result = np.ldexp(TO_INTEGER[mode](np.ldexp(value, -exponent)), exponent)
    too_large = np.abs(result) > format.largest
    if too_large.any():
        stays_finite = np.isfinite(value) & _towards_zero(value, mode)
        result = np.where(too_large, np.copysign(np.where(stays_finite, format.largest, np.inf), value), result)
    narrow: Array = result.astype(np.float32).astype(format.dtype)
    return narrow


def _towards_zero(value: Array, mode: str) -> Array:
    return value > 0 if mode == "rm" else value < 0 if mode == "rp" else np.full(value.shape, mode == "rz")


def _directed(value: Array, error: Array, mode: str) -> Array:
    direction = -np.sign(value) if mode == "rz" else -1.0 if mode == "rm" else 1.0
    return np.where(error * direction > 0, np.nextafter(value, direction * np.inf), value)


def _to_odd(value: Array, error: Array) -> Array:
    move = (np.abs(error) > 0) & (value.view(np.int64) & 1 == 0)
    return np.where(move, np.nextafter(value, np.copysign(np.inf, error)), value)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The nearest float64 to a + b, and exactly what it lacks (Knuth)."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _two_product(a: Array, b: Array) -> tuple[Array, Array]:
    """The same for a * b, if nothing overflows or underflows (Dekker)."""

    def halves(x: Array) -> tuple[Array, Array]:
        scaled = x * (2.0**27 + 1)
        high = scaled - (scaled - x)
        return high, x - high

    (a_high, a_low), (b_high, b_low), product = halves(a), halves(b), a * b
    return product, a_low * b_low - (product - a_high * b_high - a_low * b_high - a_high * b_low)


def add(a: Array, b: Array, format: Format, mode: str) -> Array:
    a, b = wide(a), wide(b)
    total, error = two_sum(a, b)
    if mode == "rm":  # the one mode in which x - x is negative zero
        total = np.where(total == 0, -(-a - b), total)
    if format is F64:
        error = np.where(np.isinf(total) & np.isfinite(a) & np.isfinite(b), -total, error)
    return rounded(total, format, mode, error)


def multiply(a: Array, b: Array, format: Format, mode: str) -> Array:
    if format is F64:
        return _by_fractions(lambda x, y: x * y, a * b, np.isfinite(a) & np.isfinite(b), mode, a, b)
    return rounded(wide(a) * wide(b), format, mode)


def divide(a: Array, b: Array, format: Format, mode: str) -> Array:
    if format is F64:
        return _by_fractions(lambda x, y: x / y, a / b, np.isfinite(a) & np.isfinite(b) & (b != 0), mode, a, b)
    return rounded(wide(a) / wide(b), format, mode)


def square_root(a: Array, format: Format, mode: str) -> Array:
    root = np.sqrt(wide(a))
    if format is not F64 or mode == "rn":
        return rounded(root, format, mode)
    error = np.zeros_like(root)
    for lane in np.flatnonzero(np.isfinite(root)):
        excess = Fraction(a[lane]) - Fraction(root[lane]) ** 2
        error[lane] = (excess > 0) - (excess < 0)
    return _directed(root, error, mode)


def fused_multiply_add(a: Array, b: Array, c: Array, format: Format, mode: str) -> Array:
    if format is not F64:
        product = wide(a) * wide(b)  # exact
        if format is F32 and mode == "rn":
            total: Array = product + c
            # Rounding twice is safe unless the first rounding lands on a tie of the second.
            if (total.view(np.int64) & (1 << 28) - 1).all():
                return total.astype(np.float32)
        return add(product, c, format, mode)
    # Boldo and Melquiond's emulation, where the exponents leave it room; fractions elsewhere.
    product, product_error = _two_product(a, b)
    total, total_error = two_sum(c, product)
    result: Array = total + _to_odd(*two_sum(total_error, product_error))
    finite = np.isfinite(a) & np.isfinite(b)
    roomy = np.isfinite(result) & (np.abs(product) > 2.0**-900) & (result != 0) & (mode == "rn")
    if roomy.all():
        return result
    plain = np.where(finite & np.isinf(c), c, -(-product - c) if mode == "rm" else product + c)
    hard = ~roomy & finite & np.isfinite(c) & (a != 0) & (b != 0)
    return _by_fractions(lambda x, y, z: x * y + z, np.where(roomy, result, plain), hard, mode, a, b, c)


def _by_fractions(exact: Callable[..., Fraction], value: Array, where: Array, mode: str, *operands: Array) -> Array:
    """`value`, with the chosen lanes computed exactly and rounded to float64."""
    value, error = value.copy(), np.zeros_like(value)
    for lane in np.flatnonzero(where):
        result = exact(*(Fraction(operand[lane]) for operand in operands))
        if result:
            try:
                value[lane] = nearest = float(result)
            except OverflowError:
                value[lane] = nearest = math.inf if result > 0 else -math.inf
            error[lane] = (result > nearest) - (result < nearest)
    return rounded(value, F64, mode, error)
