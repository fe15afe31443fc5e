"""Kernels to profile, and arrays for them."""

import ml_dtypes
import numpy as np

import tiledsl as tile


@tile.kernel
def accumulate(x, total, scale):
    for n in tile.grid(tile.tiles(x.shape[0], 256)):
        total[n] = total[n] + x[n] * scale


def small_integers(*shape):
    """Sums of their products are exact, so results can be compared for equality."""
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(ml_dtypes.bfloat16)


def matmul_arrays(m, n, k):
    return small_integers(m, k), small_integers(k, n), np.zeros((m, n), np.float32)


def exact_matmul(a, b):
    return a.astype(np.float32) @ b.astype(np.float32)


def rows_of(role, kind):
    return [row for row in role.rows if row.kind == kind]
