import ml_dtypes
import numpy as np
import pytest

from tests.language.checking import bfloat16, check, e4m3, e5m2, sample

DTYPES = [np.bool_, np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
DTYPES += [np.float16, bfloat16, np.float32, np.float64, e4m3, e5m2]


def conversion(target):
    return lambda xp, x: x.astype(target), lambda xp, x: x.astype(np.float64).astype(target)


@pytest.mark.parametrize("source", DTYPES)
def test_every_pair_of_dtypes(backend, source):
    x = np.array([0, 0.4, 1, 2.5, 3.5, 17.2, 23, 100]).astype(source)
    check(backend, [x], *map(conversion, DTYPES), exact=True)


def test_overflow_and_saturation(backend):
    x = np.array([np.nan, np.inf, -np.inf, 1e10, -1e10, 465, -2.7, 70000], np.float32)

    def saturated(dtype):
        limit = float(ml_dtypes.finfo(dtype).max)
        return lambda xp, x: x.astype(dtype, saturate=True), lambda xp, x: np.clip(x, -limit, limit).astype(dtype)

    def truncated(dtype):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return lambda xp, x: x.astype(dtype), lambda xp, x: np.nan_to_num(np.float64(x)).clip(low, high).astype(dtype)

    floats, integers = (np.float16, e4m3, e5m2), (np.int8, np.uint8, np.int32, np.uint32)
    narrowed = (
        lambda xp, x: x.astype("int32").astype(np.int8, saturate=True),
        lambda xp, x: np.nan_to_num(x).clip(-128, 127).astype(np.int8),
    )
    cases = [*map(conversion, floats), *map(saturated, floats), *map(truncated, integers), narrowed]
    check(backend, [x], *cases, exact=True)


def test_views(backend):
    check(
        backend,
        [sample((3, 8), np.float32), sample((3, 8), np.uint8), sample((3, 8), np.bool_)],
        lambda xp, f, u, b: f.view(np.int32),
        lambda xp, f, u, b: f.view(np.uint8),
        lambda xp, f, u, b: f.view(np.int16),
        lambda xp, f, u, b: f.view(np.int64),
        lambda xp, f, u, b: f.view(np.uint16).view(np.float32),
        lambda xp, f, u, b: u.view(np.int32),
        lambda xp, f, u, b: (u & 0x77).view(e4m3),
        lambda xp, f, u, b: b.view(np.uint16),
        lambda xp, f, u, b: (u & 1).view(np.bool_),
        exact=True,
    )


def fields(x, bits, signed, axis=-1):
    """By way of NumPy's own unpacking into single bits."""
    moved = np.ascontiguousarray(np.moveaxis(x, axis, -1))
    digits = np.unpackbits(moved.view(np.uint8), axis=-1, bitorder="little").reshape(*moved.shape[:-1], -1, bits)
    weights = 2 ** np.arange(bits)
    weights[-1] *= -1 if signed else 1
    return np.moveaxis(digits @ weights, -1, axis).astype(np.int32)


def test_packing(backend):
    check(
        backend,
        [sample((4, 6), np.uint8), sample((2, 3), np.int32)],
        (lambda xp, u, i: xp.unpack(u, 4, False), lambda xp, u, i: fields(u, 4, False)),
        (lambda xp, u, i: xp.unpack(u, 4, True, axis=0), lambda xp, u, i: fields(u, 4, True, 0)),
        (lambda xp, u, i: xp.unpack(u, 1, False), lambda xp, u, i: fields(u, 1, False)),
        (lambda xp, u, i: xp.unpack(i, 2, True, dtype=xp.float16), lambda xp, u, i: np.float16(fields(i, 2, True))),
        (lambda xp, u, i: xp.unpack(i, 8, False), lambda xp, u, i: fields(i, 8, False)),
        (lambda xp, u, i: xp.pack(u, 4), lambda xp, u, i: u[:, ::2] & 15 | u[:, 1::2] << 4),
        (lambda xp, u, i: xp.pack(xp.unpack(u, 2, True, axis=0), 2, axis=0), lambda xp, u, i: u),
        (lambda xp, u, i: xp.pack(xp.unpack(i, 4, True), 4, dtype=xp.int32), lambda xp, u, i: i),
        (
            lambda xp, u, i: xp.pack(u.reshape(3, 8) > 99, 1),
            lambda xp, u, i: np.packbits(u.reshape(3, 8) > 99, 1, "little"),
        ),
        exact=True,
    )
