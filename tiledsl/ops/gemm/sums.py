"""Summing a matrix's columns, as the gradient of a bias does, in a deterministic order."""

from __future__ import annotations

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, dtype_of, empty, sliced
from tiledsl.integrations.launching import launch
from tiledsl.ops.rows.tiling import acc_dtype

_BAND = 256


@tile.kernel
def bias_grad(x: tile.Array, height: int, out: tile.Array, BM: tile.Const[int] = 32, BN: tile.Const[int] = 128) -> None:
    """Row `i` of `out` is the sum of `x[i * height : (i + 1) * height]`."""
    M, N = x.shape
    assert out.shape[1] == N
    for i, n in tile.grid(out.shape[0], tile.tiles(N, BN)):
        total = tile.zeros((BM, BN), acc_dtype(x.dtype))
        for m in tile.tiles(i * height, min((i + 1) * height, M), BM):
            total += x[m, n]
        out[i, n] = total.sum(axis=0)


def sum_columns(x: Tensor, out: Tensor) -> None:
    rows, columns = x.shape
    if rows > _BAND:
        partial = empty(x, (tile.cdiv(rows, _BAND), columns), acc_dtype(dtype_of(x)))
        launch(bias_grad, x, _BAND, partial)
        x = partial
    launch(bias_grad, x, x.shape[0], sliced(out, None))
