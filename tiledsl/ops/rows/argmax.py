"""The position of the greatest element along an axis."""

from __future__ import annotations

import math

import tiledsl as tile
from tiledsl.integrations.arrays import (
    Tensor,
    detached,
    empty,
    reshape,
)
from tiledsl.integrations.autograd import Differentiable
from tiledsl.integrations.checks import FLOATS, check_array, check_axis, shape_error
from tiledsl.integrations.launching import launch
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import Launches, Wanted, leading, primitive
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


@primitive("out")
def argmax_forward(wanted: Wanted, x: Tensor, axis: int, keepdim: bool) -> Launches:
    axis %= len(x.shape)
    (out,) = yield (empty(x, (*x.shape[:axis], *(1,) * keepdim, *x.shape[axis + 1 :]), tile.int64),)
    stack, tiles = tiling.along(x, axis), tiling.chunk_tiles(x.shape[axis], tiling.least_rows(x, axis))
    launch(argmax_chunked, stack, reshape(out, *stack.shape[:2]), **tiles)


_argmax = Differentiable(argmax_forward, splits=lambda rank, axis: leading(rank + axis, "x", "out"))


@operation
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The first position of the greatest element, or of NaN, along `dim`, or else in the flattened array."""
    check_array("input", input, FLOATS)
    x = reshape(input, math.prod(input.shape)) if dim is None else input
    axis = -1 if dim is None else check_axis("dim", dim, input.ndim) - input.ndim
    if x.shape[axis] == 0:
        raise shape_error(f"`input` must have an element to choose, found shape {tuple(input.shape)}")
    out = _argmax(detached(x), axis, bool(keepdim))
    return reshape(out, *(1,) * input.ndim) if dim is None and keepdim else out
