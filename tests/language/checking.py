"""Checking many expressions in one kernel: each is run on tiles with `tile`, and on arrays with `numpy`."""

import ml_dtypes
import numpy as np

import tiledsl as tile

bfloat16, e4m3, e5m2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "float16": 2e-3, "bfloat16": 2e-2}


def is_float(dtype):
    return "float" in np.dtype(dtype).name


def sample(shape, dtype, seed=0, low=-4, high=4):
    """Floats between `low` and `high`; integers over their whole range."""
    generator = np.random.default_rng(seed)
    if is_float(dtype):
        return generator.uniform(low, high, shape).astype(dtype)
    if dtype is np.bool_:
        return generator.random(shape) < 0.5
    return generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def assert_close(actual, expected, exact=False, label=""):
    tolerance = 0 if exact else TOLERANCES.get(actual.dtype.name, 0)
    if is_float(actual.dtype):
        actual, expected = actual.astype(np.float64), np.asarray(expected).astype(np.float64)
        np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=label)
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=label)


@tile.kernel
def _evaluate(inputs, outputs, expressions: tile.Const[tuple], types: tile.Const[tuple]):
    for _ in tile.grid(1):
        tiles = [x[...] for x in inputs]
        for out, expression, (dtype, shape) in zip(outputs, expressions, types, strict=True):
            result = expression(tile, *tiles)
            assert result.dtype == dtype and result.shape == shape, f"{result!r} at line {_line(expression)}"
            out[...] = result


def _line(function):
    return function.__code__.co_firstlineno


def check(backend, inputs, *cases, exact=False):
    """A case is `lambda xp, *inputs`, or a pair of that and NumPy's side. Values, dtypes and shapes must all match."""
    pairs = [case if isinstance(case, tuple) else (case, case) for case in cases]
    with np.errstate(all="ignore"):
        expected = [np.asarray(reference(np, *inputs)) for _, reference in pairs]
    outputs = tuple(np.full(array.shape, 7).astype(array.dtype) for array in expected)
    types = tuple((array.dtype.name, array.shape) for array in expected)
    backend.run(_evaluate, tuple(inputs), outputs, expressions=tuple(ours for ours, _ in pairs), types=types)
    for (ours, _), actual, wanted in zip(pairs, outputs, expected, strict=True):
        assert_close(actual, wanted, exact, f"the case at line {_line(ours)}")
