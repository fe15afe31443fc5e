import math

import numpy as np
import pytest

import tiledsl as tile
from tests.language.checking import assert_close, bfloat16, check, sample

FLOATS = [np.float16, bfloat16, np.float32, np.float64]
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
COMPARISONS = [
    lambda xp, a, b: a == b,
    lambda xp, a, b: a != b,
    lambda xp, a, b: a < b,
    lambda xp, a, b: a <= b,
    lambda xp, a, b: a > b,
    lambda xp, a, b: a >= b,
]


def widely(function):
    """NumPy's side, computed in float64 and rounded to the first input's dtype."""
    return lambda xp, *inputs: np.asarray(function(xp, *(x.astype(np.float64) for x in inputs))).astype(inputs[0].dtype)


def rounded(*functions):
    return [(function, widely(function)) for function in functions]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers(backend, dtype):
    a, b = sample((3, 8), dtype), sample((3, 8), dtype, 1)
    b[0], b[1, :2] = a[0], 0
    b[2] = b[2] % 7 - 3 * (np.iinfo(dtype).min < 0)
    check(
        backend,
        [a, b],
        *COMPARISONS,
        lambda xp, a, b: a + b - 3 * a * b,
        lambda xp, a, b: a // b,
        lambda xp, a, b: a % b,
        lambda xp, a, b: divmod(a, 7)[0] + divmod(a, 7)[1] + 100 // (b | 1),
        lambda xp, a, b: -a + abs(b) + xp.abs(+a),
        lambda xp, a, b: (a & b) ^ (a | 5) ^ ~b,
        lambda xp, a, b: (a << (b & 7)) + (a >> (b & 7)) + (1 << (b & 3)),
        lambda xp, a, b: a ** (b & 3) + a**2 + a**3 + a**4 + a**5 + a**1 + a**0,
        lambda xp, a, b: xp.minimum(a, b) + xp.maximum(a, 9) + xp.fmin(a, b) + xp.fmax(a, b),
        lambda xp, a, b: xp.clip(a, 3, 100) + a.clip(None, 50) + xp.clip(a, -1000, 2**70),
        lambda xp, a, b: xp.sign(b),
        lambda xp, a, b: xp.where(a > b, a, 1),
        lambda xp, a, b: xp.floor(a) + xp.ceil(a) + xp.trunc(a),
        lambda xp, a, b: xp.isnan(a) | xp.isinf(a) | (a < 2**64) ^ (a > -(2**63) - 1),
        (lambda xp, a, b: xp.cdiv(a, 5), lambda xp, a, b: a // 5 + (a % 5 != 0)),
        (lambda xp, a, b: xp.fma(a, b, a), lambda xp, a, b: a * b + a),
        (lambda xp, a, b: a / (b | 1), lambda xp, a, b: np.float32(a) / np.float32(b | 1)),
    )


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats(backend, dtype):
    a, b = sample((4, 8), dtype), sample((4, 8), dtype, 1)
    a[0], b[0] = [np.nan, 1, np.inf, -np.inf, 0.5, 1.5, -2.5, 0], [1, np.nan, 2, 2, 0.5, -1, 3, 2]
    check(
        backend,
        [a, b],
        *COMPARISONS,
        lambda xp, a, b: xp.isnan(a),
        lambda xp, a, b: xp.isinf(a),
        lambda xp, a, b: xp.isfinite(a),
        *rounded(
            lambda xp, a, b: a + b,
            lambda xp, a, b: 2 - a,
            lambda xp, a, b: a * b,
            lambda xp, a, b: a / b,
            lambda xp, a, b: a[1:] // b[1:],
            lambda xp, a, b: a[1:] % b[1:],
            lambda xp, a, b: abs(a[1:]) ** b[1:],
            lambda xp, a, b: a**2,
            lambda xp, a, b: a**3,
            lambda xp, a, b: abs(a) ** 0.5,
            lambda xp, a, b: 2**b,
            lambda xp, a, b: -a,
            lambda xp, a, b: xp.minimum(a, b),
            lambda xp, a, b: xp.maximum(a, b),
            lambda xp, a, b: xp.fmin(a, b),
            lambda xp, a, b: xp.fmax(a, b),
            lambda xp, a, b: xp.clip(a, -1, 1.5),
            lambda xp, a, b: xp.where(a > 0, a, -math.inf),
            lambda xp, a, b: xp.sign(a),
            lambda xp, a, b: xp.floor(a),
            lambda xp, a, b: xp.ceil(a),
            lambda xp, a, b: xp.trunc(a),
            lambda xp, a, b: xp.rint(a),
        ),
        (lambda xp, a, b: xp.fma(a, b, 0.25), widely(lambda xp, a, b: a * b + 0.25)),
    )


@pytest.mark.parametrize("dtype", FLOATS)
def test_maths(backend, dtype):
    check(
        backend,
        [sample((2, 16), dtype, low=-1.4, high=1.4), sample((2, 16), dtype, 1, low=0.1, high=9)],
        *rounded(
            lambda xp, a, b: xp.exp(a),
            lambda xp, a, b: xp.exp2(a),
            lambda xp, a, b: xp.expm1(a),
            lambda xp, a, b: xp.log(b),
            lambda xp, a, b: xp.log2(b),
            lambda xp, a, b: xp.log1p(b),
            lambda xp, a, b: xp.sqrt(b),
            lambda xp, a, b: xp.sin(b),
            lambda xp, a, b: xp.cos(b),
            lambda xp, a, b: xp.tan(a),
            lambda xp, a, b: xp.tanh(a),
            lambda xp, a, b: xp.arctan2(a, -b),
        ),
        (lambda xp, a, b: xp.rsqrt(b), widely(lambda xp, a, b: b**-0.5)),
        (lambda xp, a, b: xp.sigmoid(a), widely(lambda xp, a, b: 1 / (1 + np.exp(-a)))),
        (lambda xp, a, b: xp.erf(a), widely(lambda xp, a, b: np.vectorize(math.erf)(a))),
    )


def test_approximate_maths(backend):
    @tile.kernel
    def kernel(x, out):
        for _ in tile.grid(1):
            for row, function in enumerate((tile.exp2, tile.log2, tile.tanh, tile.rsqrt, tile.sin)):
                out[row] = function(x[:], approx=True)

    x, out = sample(16, np.float32, low=0.5, high=3), np.zeros((5, 16), np.float32)
    backend.run(kernel, x, out)
    np.testing.assert_allclose(out, [np.exp2(x), np.log2(x), np.tanh(x), x**-0.5, np.sin(x)], 2e-3, 1e-5)


def test_bools(backend):
    check(
        backend,
        [sample((3, 8), np.bool_), sample((3, 8), np.bool_, 1)],
        *COMPARISONS,
        lambda xp, a, b: (a & b) | (~a ^ b),
        lambda xp, a, b: a + b,
        lambda xp, a, b: a * b,
        lambda xp, a, b: a + 1,
        lambda xp, a, b: xp.where(a, b, True),
        lambda xp, a, b: xp.where(a, 3, 4),
        lambda xp, a, b: xp.minimum(a, b) ^ xp.maximum(a, b),
        lambda xp, a, b: xp.logical_and(a, b) ^ xp.logical_or(a, 0) ^ xp.logical_xor(a, xp.logical_not(b)),
    )


def test_promotion_and_broadcasting(backend):
    f32 = np.float32
    inputs = [sample((4, 1), np.float16), sample(8, f32), sample((2, 1, 8), np.int8), np.array(3, np.int64)]
    check(
        backend,
        inputs,
        lambda xp, h, f, i, n: h * f,
        lambda xp, h, f, i, n: h * 0.1 + 2,
        lambda xp, h, f, i, n: h + i,
        lambda xp, h, f, i, n: i + n,
        lambda xp, h, f, i, n: i + True,
        lambda xp, h, f, i, n: (f > 0) * h,
        lambda xp, h, f, i, n: f32(0.5) * h,
        lambda xp, h, f, i, n: np.int16(300) + i,
        lambda xp, h, f, i, n: np.exp(f) + np.sum(f) + np.where(f > 0, f, 0),
        lambda xp, h, f, i, n: f * np.arange(8, dtype=f32),
        lambda xp, h, f, i, n: xp.where(i > 0, h, f),
        (lambda xp, h, f, i, n: f / n, lambda xp, h, f, i, n: f / 3),
        (lambda xp, h, f, i, n: h * n, lambda xp, h, f, i, n: h * 3),
        (lambda xp, h, f, i, n: i * 0.5, lambda xp, h, f, i, n: f32(i) * 0.5),
        (lambda xp, h, f, i, n: xp.sqrt(n), lambda xp, h, f, i, n: np.sqrt(f32(3))),
    )


def test_scalar_arguments(backend):
    @tile.kernel
    def kernel(x, out, count, scale, negate, small):
        assert (count.dtype, scale.dtype, negate.dtype, small.dtype) == (tile.int64, tile.float32, tile.bool_, "int8")
        for _ in tile.grid(1):
            out[:] = tile.where(negate, -x[:], x[:]) * scale + count // 2**31 + small + math.ceil(x.shape[0] / 3)

    x, out = sample(8, np.float32), np.zeros(8, np.float32)
    backend.run(kernel, x, out, 2**33, 0.5, True, np.int8(-3))
    assert_close(out, -x * 0.5 + 4 - 3 + 3)


def test_inline_ptx(backend):
    def ours(xp, a, b):
        return xp.inline_ptx("mul.hi.u32 $0, $1, $2;", a, b, dtype=xp.uint32, twin=high_product)

    def high_product(a, b):
        return (a.astype(np.uint64) * b >> 32).astype(np.uint32)

    check(backend, [sample((2, 8), np.uint32), sample(8, np.uint32, 1)], (ours, lambda xp, a, b: high_product(a, b)))


@tile.kernel
def _greatest_and_where(x, best, which):
    for n in tile.grid(tile.tiles(x.shape[1], 512)):
        best_here, which_here = x[0, n], tile.full((512,), -1, tile.int8)
        for row in 1, 2, 3:
            is_better = x[row, n] > best_here
            best_here, which_here = (
                tile.where(is_better, x[row, n], best_here),
                tile.where(is_better, -row * 40, which_here),
            )
        best[n], which[n] = best_here, which_here


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_pairs_are_selected_by_their_comparison(backend, dtype):
    x = sample((4, 1000), dtype)
    x[1, ::7] = np.nan
    best, which = np.zeros(1000, dtype), np.zeros(1000, np.int8)
    backend.run(_greatest_and_where, x, best, which)
    rows = np.nanargmax(x.astype(np.float32), axis=0)
    assert_close(best, x[rows, np.arange(1000)], exact=True)
    np.testing.assert_array_equal(which, np.where(rows, -40 * rows, -1))
