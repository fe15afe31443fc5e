"""`tile.dot`: `np.matmul` on tiles, lowered to the two-dimensional `dot` of the IR."""

from __future__ import annotations

import itertools
from typing import Any

from tiledsl.diagnostics import Code
from tiledsl.frontend.context import emit, fail
from tiledsl.frontend.library.shapes import reshape, stack
from tiledsl.frontend.operands import as_operand, as_tile, common_shape, converted, expanded, is_weak
from tiledsl.frontend.tiles import Tile
from tiledsl.ir import dtypes


def dot(a: Any, b: Any, acc: Any = None, precision: str | None = None) -> Tile:
    """`acc + a @ b`, accumulated in at least 32 bits. `precision` may be "tf32" for float32, or "fast" for fp8."""
    x, y = as_tile(a), as_tile(b)
    if not (x.shape and y.shape):
        raise fail(Code.SHAPE, "a scalar cannot be an operand of a matmul", "use `*`")
    if x.dtype != y.dtype and not (x.dtype.is_fp8 and y.dtype.is_fp8):
        message = f"the dtypes of a matmul must match, found {x.dtype} and {y.dtype}"
        raise fail(Code.DTYPE, message, "convert one of them with `.astype`")
    if x.shape[-1] != y.shape[-2:][0]:
        raise fail(Code.SHAPE, f"cannot multiply shapes {x.shape} and {y.shape}: the inner sizes differ")
    if precision not in (None, "full", "tf32", "fast"):
        raise fail(Code.OPERANDS, f'`precision` must be None, "tf32" or "fast", found {precision!r}')
    # A precision only permits less accuracy, so it is ignored for other dtypes and one kernel can serve them all.
    applies = x.dtype == dtypes.float32 if precision == "tf32" else x.dtype.is_fp8
    precision = precision if precision and applies else "full"
    batch = common_shape([x.shape[:-2], y.shape[:-2]])
    shape = (*batch, *x.shape[-2:-1], *y.shape[1:][-1:])
    x, y = x if x.ndim > 1 else x[None, :], y if y.ndim > 1 else y[:, None]
    accs = []
    if acc is not None:
        start = as_operand(acc)
        value = converted(start, dtypes.accumulator(x.dtype)) if is_weak(start) else as_tile(start).ir
        accs.append(reshape(Tile(expanded(value, shape, "the accumulator")), (*batch, x.shape[-2], y.shape[-1])))
    if y.ndim == 2:
        # Every matrix in the batch is multiplied by the same `b`, so the batch folds into the rows of one dot.
        rows = [reshape(tile, (-1, tile.shape[-1])) for tile in (x, *accs)]
        return reshape(_dot_2d([rows[0], y, *rows[1:]], precision), shape)
    places = itertools.product(*map(range, batch))
    results = [_dot_2d([_matrix(tile, place) for tile in (x, y, *accs)], precision) for place in places]
    return reshape(stack(results), shape)


def _matrix(tile: Tile, place: tuple[int, ...]) -> Tile:
    own = place[len(place) + 2 - tile.ndim :]
    matrix: Tile = tile[tuple(at % size for at, size in zip(own, tile.shape, strict=False))]
    return matrix


def _dot_2d(operands: list[Tile], precision: str) -> Tile:
    return Tile(emit("dot", *(operand.ir for operand in operands), precision=precision))
