"""The values of arguments. Each distribution exposes a kind of mistake that the others can hide."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from tiledsl.ir.dtypes import DType
from tiledsl.ir.types import Shape
from tiledsl.semantics import Array, numpy_dtype
from tiledsl.testing.survey import Positions


def _reach(dtype: DType) -> float:
    """A scale at which `exp` overflows, but the square of a value still fits the type."""
    return min(float(ml_dtypes.finfo(numpy_dtype(dtype)).max) ** 0.25, 256.0)


def _rising(rng: np.random.Generator, shape: Shape, dtype: DType) -> Array:
    ramps = np.meshgrid(*(np.linspace(0, 1, size) for size in shape), indexing="ij", sparse=True)
    return rng.standard_normal(shape) * 4.0 ** (sum(ramps, np.zeros(())) * 2 / max(len(shape), 1) - 1)


def _offset(rng: np.random.Generator, shape: Shape, dtype: DType) -> Array:
    return rng.standard_normal(shape) + min(float(ml_dtypes.finfo(numpy_dtype(dtype)).eps) ** -0.5, 4096.0)


def _uneven(rng: np.random.Generator, shape: Shape, dtype: DType) -> Array:
    return rng.standard_normal(shape) * _reach(dtype) ** rng.uniform(-0.5, 0.5, shape[:-1] + (1,) * bool(shape))


DISTRIBUTIONS: dict[str, Callable[[np.random.Generator, Shape, DType], Array]] = {
    "normal": lambda rng, shape, dtype: rng.standard_normal(shape),
    # Sums that never cancel show a narrow accumulator, and a minimum that padding has reached.
    "positive": lambda rng, shape, dtype: rng.uniform(0.25, 1.25, shape),
    # Zero padding that reaches a maximum changes it.
    "negative": lambda rng, shape, dtype: rng.uniform(-1.25, -0.25, shape),
    # Ties, and exact zeros.
    "integers": lambda rng, shape, dtype: rng.integers(-3, 4, shape).astype(np.float64),
    # A running maximum keeps moving.
    "rising": _rising,
    # An epsilon matters, and a narrow exponent underflows.
    "small": lambda rng, shape, dtype: rng.standard_normal(shape) / _reach(dtype) ** 1.25,
    # An exponential overflows, unless its maximum was subtracted.
    "large": lambda rng, shape, dtype: rng.standard_normal(shape) * _reach(dtype),
    # A difference of large sums cancels.
    "offset": _offset,
    # A row that takes another's scale stands out.
    "uneven": _uneven,
}
EXTREME = ("large", "offset", "uneven", "mixed")
"""Distributions on which a naive reference may overflow. In `mixed`, each array has a distribution of its own."""


def draw(rng: np.random.Generator, shape: Shape, dtype: DType, distribution: str) -> Array:
    if distribution == "mixed":
        distribution = rng.choice(list(DISTRIBUTIONS))
    values: Any
    if dtype.is_float:
        values = DISTRIBUTIONS[distribution](rng, shape, dtype)
    else:
        # Wide integers stay small enough that their sums and products do not depend on where they wrap.
        reach = {"integers": 3, "small": 3, "large": 1 << 15}.get(distribution, 255)
        low, high = {"positive": (1, reach), "negative": (-reach, -1)}.get(distribution, (-reach, reach))
        low, high = max(low, dtype.limits[0]), min(max(high, dtype.limits[0]), dtype.limits[1])
        values = rng.integers(low, high, shape, endpoint=True)
    return np.asarray(values).astype(numpy_dtype(dtype))


def draw_positions(rng: np.random.Generator, shape: Shape, dtype: DType, use: Positions, limit: int) -> Array | None:
    """Integers that address an axis of size `limit`. None if there are too few positions to choose from."""
    count, limit = math.prod(shape), min(limit, dtype.limits[1])
    if use.bounds:
        values = np.sort(rng.integers(0, limit, count, endpoint=True))
        if count > 1:
            values[[0, -1]] = 0, limit
    elif count > limit if use.scatter else count and not limit:
        return None
    else:
        values = rng.choice(limit, count, replace=not use.scatter)
    return values.reshape(shape).astype(numpy_dtype(dtype))


def poison(rng: np.random.Generator, shape: Shape, dtype: DType, nan: bool) -> Array:
    """What an output holds beforehand. NaN spreads if it is read; numbers show where NaN is written or ignored."""
    if dtype.is_float:
        junk = np.full(shape, np.nan) if nan else rng.uniform(16, 32, shape) * _reach(dtype)
    else:
        junk = rng.integers(dtype.limits[1] // 2, dtype.limits[1], shape, numpy_dtype(dtype), endpoint=True)
    return np.asarray(junk).astype(numpy_dtype(dtype))
