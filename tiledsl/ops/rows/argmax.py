"""The position of the greatest element along an axis."""

from __future__ import annotations

import math

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, empty, reshape
from tiledsl.integrations.checks import FLOATS, check_array, check_axis, shape_error
from tiledsl.integrations.launching import launch
from tiledsl.integrations.operation import operation
from tiledsl.ops.rows import tiling
from tiledsl.ops.rows.tiling import acc_dtype, upcast


@tile.kernel
def argmax_chunked(x: Tensor, out: Tensor, ROWS: tile.Const[int], COLUMNS: tile.Const[int]) -> None:
    assert out.shape == x.shape[:2] and x.shape[2] > 0
    for b, r in tile.grid(x.shape[0], tile.tiles(x.shape[1], ROWS)):
        best, place = tile.full(ROWS, -math.inf, acc_dtype(x.dtype)), tile.zeros(ROWS, tile.int64)
        for n in tile.tiles(x.shape[2], COLUMNS):
            chunk = upcast(tile.load(x, (b, r, n), fill=-math.inf))
            chunk_max = chunk.max(axis=1)
            better = (chunk_max > best) | (tile.isnan(chunk_max) & ~tile.isnan(best))
            best, place = tile.maximum(best, chunk_max), tile.where(better, n.start + chunk.argmax(axis=1), place)
        out[b, r] = place


@operation
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The first position of the greatest element, or of NaN, along `dim`, or else in the flattened array."""
    check_array("input", input, FLOATS)
    if dim is None:
        x, axis, shape = reshape(input, math.prod(input.shape)), 0, (1,) * input.ndim if keepdim else ()
    else:
        x, axis = input, check_axis("dim", dim, input.ndim)
        shape = (*x.shape[:axis], *((1,) if keepdim else ()), *x.shape[axis + 1 :])
    if not x.shape[axis]:
        raise shape_error(f"`input` must have an element to choose, found shape {tuple(input.shape)}")
    stack, out = tiling.along(x, axis), empty(x, shape, tile.int64)
    tiles = tiling.chunk_tiles(x.shape[axis], tiling.least_rows(x, axis))
    launch(argmax_chunked, stack, reshape(out, *stack.shape[:2]), **tiles)
    return out
