"""The table of numbers against Python's integers and exact fractions."""

import itertools
import math
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tiledsl.ir import dtypes
from tiledsl.ir.table import COMPARISONS, OPERATIONS, is_elementwise
from tiledsl.semantics import as_array, convert, evaluate, numpy_dtype

pytestmark = pytest.mark.filterwarnings("error")

INTEGERS = [dtype for dtype in dtypes.DTYPES if dtype.is_integer]
FLOATS = [dtype for dtype in dtypes.SCALARS if dtype.is_float]


def nearest(exact, dtype):
    """A fraction rounded to nearest even, as if the type's exponent had no upper limit."""
    if not exact:
        return 0.0
    info = ml_dtypes.finfo(numpy_dtype(dtype))
    exponent = abs(exact).numerator.bit_length() - exact.denominator.bit_length()
    exponent -= Fraction(2) ** exponent > abs(exact)
    ulp = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    return float(round(exact / ulp) * ulp)


def edges(dtype):
    low, high = dtype.limits
    return [x for x in (low, low + 1, -7, -2, -1, 0, 1, 2, 7, dtype.bits, high - 1, high) if low <= x <= high]


def wrap(value, dtype):
    value %= 2**dtype.bits
    return value if value <= dtype.limits[1] else value - 2**dtype.bits


PYTHON = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": lambda x, y: x // y if y else 0,
    "mod": lambda x, y: x % y if y else 0,
    "cdiv": lambda x, y: -(-x // y) if y else 0,
    "pow": lambda x, y: pow(x, y, 2**64) if y >= 0 else x ** (y % 2) * (abs(x) == 1),
    "shl": lambda x, y: x << (y if 0 <= y < 64 else 64),
    "shr": lambda x, y: x >> (y if 0 <= y < 64 else 64),
    "minimum": min,
    "maximum": max,
}


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_arithmetic_is_pythons_wrapped(dtype):
    pairs = list(itertools.product(edges(dtype), repeat=2))
    columns = list(np.array(pairs, numpy_dtype(dtype)).T.copy())
    for name, function in PYTHON.items():
        expected = [wrap(function(x, y), dtype) for x, y in pairs]
        assert evaluate(name, columns, {}, dtype).tolist() == expected, name
        scalars = [evaluate(name, [as_array(x, dtype) for x in pair], {}, dtype).item() for pair in pairs]
        assert scalars == expected, name


@pytest.mark.parametrize(
    "name", [name for name, declaration in OPERATIONS.items() if declaration.name in is_elementwise]
)
@pytest.mark.parametrize("shape", [(), (3,)])
def test_every_operation_gives_an_array_of_its_type(name, shape):
    on_integers = name in ("cdiv", "and", "or", "xor", "not", "shl", "shr")
    for dtype in INTEGERS if on_integers else FLOATS[:4]:
        operands = [np.zeros(shape, numpy_dtype(dtype)) for _ in OPERATIONS[name].operands]
        result_dtype = dtypes.bool_ if name in COMPARISONS else dtype
        result = evaluate(name, operands, {"twin": np.negative}, result_dtype)
        assert (type(result), result.dtype, result.shape) == (np.ndarray, numpy_dtype(result_dtype), shape)


@pytest.mark.parametrize("dtype", [dtype for dtype in FLOATS if dtype.bits < 64], ids=str)
def test_values_beside_a_tie_round_once(dtype):
    info = ml_dtypes.finfo(numpy_dtype(dtype))
    ties = [1 + odd * 2.0 ** -(info.nmant + 1) for odd in (1, 3)]
    ties += [odd * float(info.smallest_subnormal) / 2 for odd in (1, 3)]
    values = [sign * tie * (1 + nudge) for tie in ties for nudge in (-(2.0**-50), 0, 2.0**-50) for sign in (1, -1)]
    expected = [nearest(Fraction(x), dtype) for x in values]
    assert convert(np.array(values), dtype).astype(float).tolist() == expected
    assert [float(as_array(x, dtype)) for x in values] == expected


@pytest.mark.parametrize("dtype", [dtypes.bfloat16, dtypes.float32, dtypes.float64], ids=str)
@pytest.mark.parametrize(("source", "top"), [("int32", 30), ("int64", 62), ("uint64", 63), (object, 100)])
def test_wide_integers_round_once(dtype, source, top):
    half = 2 ** max(top - ml_dtypes.finfo(numpy_dtype(dtype)).nmant - 1, 0)
    signs = (1,) if source == "uint64" else (1, -1)
    values = [sign * (2**top + odd * half + nudge) for odd in (1, 3) for nudge in (-1, 0, 1) for sign in signs]
    expected = [nearest(Fraction(x), dtype) for x in values]
    assert [float(as_array(x, dtype)) for x in values] == expected
    if source is not object:
        assert convert(np.array(values, source), dtype).astype(float).tolist() == expected


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_floats_truncate_and_saturate(dtype):
    low, high = dtype.limits
    values = np.array([math.nan, math.inf, -math.inf, 1e30, 2.9, -2.9, float(high + 1)], np.float32)
    assert convert(values, dtype).tolist() == [0, high, low, high, 2, max(-2, low), high]


def test_overflow_with_and_without_saturation():
    values = np.array([1e300, -math.inf, math.nan])
    np.testing.assert_array_equal(convert(values, dtypes.bfloat16).astype(float), [math.inf, -math.inf, math.nan])
    np.testing.assert_array_equal(convert(values, dtypes.float8_e4m3fn).astype(float), [math.nan] * 3)
    np.testing.assert_array_equal(convert(values, dtypes.float8_e4m3fn, True).astype(float), [448, -448, math.nan])
    assert convert(np.array([-5, 300]), dtypes.uint8).tolist() == [251, 44]
    assert convert(np.array([-5, 300]), dtypes.uint8, True).tolist() == [0, 255]


@pytest.mark.parametrize("dtype", FLOATS[:4], ids=str)
def test_fma_rounds_once(dtype):
    random = np.random.default_rng(0)
    x, y, z = random.normal(size=(3, 300)).astype(numpy_dtype(dtype))
    z[:100] = -(x * y)[:100]
    # These products are ties, which the addend breaks from far below the last place of a float64.
    tie = 1 + 2.0 ** -ml_dtypes.finfo(x.dtype).nmant
    x[-2:], y[-2:], z[-2:] = tie, 1.5, np.array([1, -1]) * float(ml_dtypes.finfo(x.dtype).smallest_subnormal)
    exact = [Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c)) for a, b, c in zip(x, y, z, strict=True)]
    assert evaluate("fma", [x, y, z], {}, dtype).astype(float).tolist() == [nearest(e, dtype) for e in exact]


def test_nan_and_signed_zero_in_extremes():
    x, y = np.array([math.nan, 1, 0.0, -0.0], np.float32), np.array([1, math.nan, -0.0, 0.0], np.float32)
    found = {name: str(evaluate(name, [x, y], {}, dtypes.float32).tolist()) for name in ("minimum", "fmax")}
    assert found == {"minimum": "[nan, nan, -0.0, -0.0]", "fmax": "[1.0, 1.0, 0.0, 0.0]"}
