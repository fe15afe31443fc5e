import functools
import itertools

import numpy as np
import pytest

import tiledsl as tile
from tests.language.checking import bfloat16, check, e4m3, e5m2, is_float, sample


def accumulator(dtype):
    if np.dtype(dtype).itemsize >= 4:
        return dtype
    return np.float32 if is_float(dtype) else np.uint32 if np.dtype(dtype).kind == "u" else np.int32


def accumulated(*functions):
    """NumPy's side, in the dtype that sums are documented to have."""

    def reference(function):
        def run(xp, *inputs):
            dtype = accumulator(inputs[0].dtype)
            return np.asarray(function(xp, *(x.astype(dtype) for x in inputs))).astype(dtype)

        return run

    return [(function, reference(function)) for function in functions]


@pytest.mark.parametrize(
    "dtype", [np.bool_, np.int8, np.uint16, np.int64, np.float16, bfloat16, np.float32, np.float64]
)
def test_reductions_and_running_sums(backend, dtype):
    x = sample((3, 5, 6), dtype, low=-2, high=2)
    x[1, 2], x[0, 0, :3] = x[1, 1], 0
    check(
        backend,
        [x],
        *accumulated(
            lambda xp, x: xp.sum(x),
            lambda xp, x: x.sum(axis=1),
            lambda xp, x: xp.sum(x, (0, -1), keepdims=True),
            lambda xp, x: xp.prod(x, axis=0),
            lambda xp, x: xp.cumsum(x, axis=-1),
            lambda xp, x: x[0].cumsum(),
            lambda xp, x: xp.cumprod(x, 0),
        ),
        (lambda xp, x: xp.cumsum(x, 1, reverse=True), accumulated(lambda xp, x: x[:, ::-1].cumsum(1)[:, ::-1])[0][1]),
        (lambda xp, x: xp.cumprod(x, 0, reverse=True), accumulated(lambda xp, x: x[::-1].cumprod(0)[::-1])[0][1]),
        lambda xp, x: xp.max(x, axis=-1),
        lambda xp, x: x.min(axis=(0, 1), keepdims=True),
        lambda xp, x: x.max(),
        lambda xp, x: xp.argmax(x, axis=1),
        lambda xp, x: x.argmin(-1, keepdims=True),
        lambda xp, x: xp.argmax(x),
        lambda xp, x: xp.any(x > 1, axis=0),
        lambda xp, x: x.all(axis=2),
    )


def test_nan_wins_reductions(backend):
    x = np.array([[1, np.nan, np.inf, np.nan], [np.inf, 2, np.nan, 0], [3, 3, -np.inf, -np.inf]], np.float32)
    check(
        backend,
        [x],
        lambda xp, x: x.max(1),
        lambda xp, x: x.min(0),
        lambda xp, x: x.argmax(1),
        lambda xp, x: x.argmin(1),
        lambda xp, x: x[2, :2].mean(),
    )


def compose(earlier, later):
    """Of maps `h -> a * h + b`, which is associative but does not commute."""
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


@tile.function
def last_positive(earlier, later):
    if later > 0:
        return later
    return earlier


def serial_scan(a, b):
    return [np.stack(part, 1) for part in zip(*itertools.accumulate(zip(a.T, b.T, strict=True), compose), strict=True)]


def test_custom_reductions_and_scans(backend):
    check(
        backend,
        [sample((3, 37), np.int32) | 1, sample((3, 37), np.int32, 1)],
        (lambda xp, a, b: xp.scan(compose, (a, b), 1)[1], lambda xp, a, b: serial_scan(a, b)[1]),
        (lambda xp, a, b: xp.reduce(compose, (a, b), -1)[1], lambda xp, a, b: serial_scan(a, b)[1][:, -1]),
        (
            lambda xp, a, b: xp.scan(compose, (a, b), axis=1, reverse=True)[1],
            lambda xp, a, b: serial_scan(a[:, ::-1], b[:, ::-1])[1][:, ::-1],
        ),
        (lambda xp, a, b: xp.reduce(last_positive, b, None), lambda xp, a, b: functools.reduce(last_positive, b.flat)),
        (lambda xp, a, b: xp.reduce(lambda p, q: p ^ q, b, 0), lambda xp, a, b: np.bitwise_xor.reduce(b, 0)),
        (lambda xp, a, b: xp.scan(xp.maximum, a, 0), lambda xp, a, b: np.maximum.accumulate(a, 0)),
    )


@pytest.mark.parametrize(
    "dtype", [np.bool_, np.int8, np.uint32, np.int64, np.float16, bfloat16, np.float32, np.float64]
)
def test_sorting(backend, dtype):
    x = sample((3, 11), dtype)
    x[:, 7:] = x[:, :4]
    if is_float(dtype):
        x[0, :7] = [0.0, np.nan, -0.0, np.inf, -np.nan, -np.inf, 0.0]
    wide = x.astype(np.float64) if is_float(dtype) else x
    order = np.argsort(wide, kind="stable")
    # Reversing a stable order of the reversed row puts the greatest first, and keeps ties in place.
    top = (10 - np.argsort(wide[:, ::-1], kind="stable"))[:, ::-1][:, :4]
    check(
        backend,
        [x],
        (lambda xp, x: xp.argsort(x), lambda xp, x: order),
        (lambda xp, x: xp.sort(x[:2], axis=0), lambda xp, x: np.sort(wide[:2], 0).astype(dtype)),
        (lambda xp, x: xp.sort(x[:, :1]), lambda xp, x: x[:, :1]),
        (lambda xp, x: xp.topk(x, 4)[1], lambda xp, x: top),
        (lambda xp, x: xp.topk(x[1, :4], 2)[0], lambda xp, x: np.sort(wide[1, :4])[:1:-1].astype(dtype)),
        exact=True,
    )


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int32, np.uint32, bfloat16, np.float32])
def test_the_top_few_of_long_rows_with_ties_at_the_least_value(backend, dtype):
    x = sample((4, 200), dtype)
    x[:2] = -np.inf if is_float(dtype) else 0 if dtype is np.bool_ else np.iinfo(dtype).min
    x[1, 150] = np.nan if is_float(dtype) else 1
    top = (199 - np.argsort(x.astype(np.float64)[:, ::-1], kind="stable"))[:, ::-1][:, :6]
    check(
        backend,
        [x],
        (lambda xp, x: xp.topk(x, 6)[1], lambda xp, x: top),
        (lambda xp, x: xp.topk(x.T, 6, axis=0)[0], lambda xp, x: np.take_along_axis(x, top, 1).T),
        exact=True,
    )


@pytest.mark.parametrize("dtype", [np.int8, np.int16, e4m3, np.float16])
@pytest.mark.parametrize(("size", "count"), [(3, 3), (256, 36), (1000, 25)])
def test_the_top_of_narrow_types_with_many_ties(backend, dtype, size, count):
    x = np.round(sample((3, size), np.float32)).astype(dtype)
    x[0, ::2] = np.nan if is_float(dtype) else np.iinfo(dtype).max
    top = (size - 1 - np.argsort(x.astype(np.float64)[:, ::-1], kind="stable"))[:, ::-1][:, :count]
    check(backend, [x], (lambda xp, x: xp.topk(x, count)[1], lambda xp, x: top), exact=True)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, e4m3, np.float16, bfloat16, np.float32, np.float64])
def test_dots(backend, dtype):
    a, b = (np.random.default_rng(n).integers(0, 5, s).astype(dtype) for n, s in enumerate([(2, 5, 7), (2, 7, 3)]))
    check(
        backend,
        [a, b],
        *accumulated(
            lambda xp, a, b: a[0] @ b[1],
            lambda xp, a, b: a @ b,
            lambda xp, a, b: a @ b[0],
            lambda xp, a, b: a[0, 0] @ b,
            lambda xp, a, b: a[1] @ b[0, :, 0],
            lambda xp, a, b: xp.dot(a[0, 1], a[1, 2]),
            lambda xp, a, b: xp.matmul(a[:1, None], b[None]),
        ),
        (lambda xp, a, b: xp.dot(a, b, acc=a @ b), accumulated(lambda xp, a, b: 2 * (a @ b))[0][1]),
    )


def test_precisions_and_mixed_fp8(backend):
    a, b = (np.random.default_rng(n).integers(-4, 5, (16, 32)).astype(np.float32) for n in range(2))

    def matmul(xp, a, b):
        return a @ b.T

    check(
        backend,
        [a, b],
        (lambda xp, a, b: xp.dot(a, b.T, precision="tf32"), matmul),
        (lambda xp, a, b: a.astype(e4m3) @ b.astype(e5m2).T, matmul),
        (lambda xp, a, b: xp.dot(a.astype(e5m2), b.astype(e5m2).T, 0.0, precision="fast"), matmul),
        exact=True,
    )


@tile.kernel
def _extremes(x, low, high):
    for m in tile.grid(x.shape[0]):
        low[m], high[m] = x[m, :].min(), x[m, :].max()


@pytest.mark.parametrize("width", [32, 256])
def test_a_whole_warp_orders_signs_zeros_infinities_and_nans(backend, width):
    x = np.abs(sample((9, width), np.float32)) * np.float32([1, -1, 0, -0.0, 1e-42, 1, 1, 1, -1])[:, None]
    x[2, 5], x[3, 7], x[5, 3], x[6, 30], x[7, 1], x[8, 0] = -0.0, 0.0, np.nan, -np.nan, -np.inf, np.inf
    low, high = np.zeros((2, 9), np.float32)
    backend.run(_extremes, x, low, high)
    np.testing.assert_array_equal([low, high], [x.min(axis=1), x.max(axis=1)])
