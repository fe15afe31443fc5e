"""The position of the greatest element along an axis."""

from __future__ import annotations

import math

import tiledsl as tile
from tiledsl.diagnostics import Code, error
from tiledsl.integrations.arrays import Tensor, empty, reshape
from tiledsl.integrations.checks import FLOATS, check_array, check_axis
from tiledsl.integrations.launching import launch
from tiledsl.integrations.operation import operation
from tiledsl.ops.rows import tiling
from tiledsl.ops.rows.tiling import wide, working


@tile.kernel
def argmax_pieces(x: Tensor, out: Tensor, ROWS: tile.Const[int], COLUMNS: tile.Const[int]) -> None:
    assert out.shape == x.shape[:2] and x.shape[2] > 0
    for b, r in tile.grid(x.shape[0], tile.tiles(x.shape[1], ROWS)):
        best, place = tile.full(ROWS, -math.inf, working(x.dtype)), tile.zeros(ROWS, tile.int64)
        for n in tile.tiles(x.shape[2], COLUMNS):
            piece = wide(tile.load(x, (b, r, n), fill=-math.inf))
            peak = piece.max(axis=1)
            better = (peak > best) | (tile.isnan(peak) & ~tile.isnan(best))
            best, place = tile.maximum(best, peak), tile.where(better, n.start + piece.argmax(axis=1), place)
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
        raise error(Code.SHAPE, f"`input` must have an element to choose, found shape {tuple(input.shape)}")
    stack, out = tiling.along(x, axis), empty(x, shape, tile.int64)
    tiles = tiling.pieces(x.shape[axis], tiling.least_rows(x, axis))
    launch(argmax_pieces, stack, reshape(out, *stack.shape[:2]), **tiles)
    return out
