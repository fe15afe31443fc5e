"""Embedding: rows of a table, by index."""

from __future__ import annotations

import math

import tiledsl as tile
from tiledsl.integrations.arrays import (
    Tensor,
    as_rows,
    clear,
    dtype_of,
    empty,
    reshape,
)
from tiledsl.integrations.autograd import Differentiable, is_deterministic
from tiledsl.integrations.checks import FLOATS, INDICES, check_array, check_axis
from tiledsl.integrations.launching import launch
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import Launches, Wanted, leading, primitive
from tiledsl.ops.rows import elementwise, tiling
from tiledsl.ops.rows.segments import sum_by_index


@tile.kernel
def embedding_fwd(ids: Tensor, table: Tensor, out: Tensor, ROWS: tile.Const[int], COLUMNS: tile.Const[int]) -> None:
    assert out.shape == (ids.shape[0], table.shape[1])
    for r, n in tile.grid(tile.tiles(out.shape[0], ROWS), tile.tiles(out.shape[1], COLUMNS)):
        out[r, n] = tile.load(table, (ids[r], n), fill=math.nan)


@tile.kernel
def embedding_bwd(
    ids: Tensor, rows: Tensor, table: Tensor, skipped: int, ROWS: tile.Const[int], COLUMNS: tile.Const[int]
) -> None:
    assert rows.shape == (ids.shape[0], table.shape[1])
    for r, n in tile.grid(tile.tiles(rows.shape[0], ROWS), tile.tiles(rows.shape[1], COLUMNS)):
        chosen = tile.where(r.valid & (ids[r] != skipped), ids[r], -1)
        tile.atomic_add(table, (chosen, n), rows[r, n].astype(table.dtype))


@primitive("out")
def embedding_forward(wanted: Wanted, ids: Tensor, table: Tensor, rows: int, skipped: int) -> Launches:
    (out,) = yield (empty(table, (*ids.shape, table.shape[1])),)
    launch(embedding_fwd, reshape(ids, math.prod(ids.shape)), table, as_rows(out), **tiling.even_tiles(table.shape[1]))


@primitive("dtable")
def embedding_backward(wanted: Wanted, dout: Tensor, ids: Tensor, rows: int, skipped: int) -> Launches:
    (dtable,) = yield (empty(dout, (rows, dout.shape[-1])),)
    ids, acc_dtype = reshape(ids, math.prod(ids.shape)), tiling.acc_dtype(dtype_of(dout))
    if is_deterministic():
        return sum_by_index(ids, as_rows(dout), dtable, skipped)
    # In 16 bits, a common token's sum would soon be too large for another term to change it.
    sums = clear(dtable if acc_dtype == dtype_of(dout) else empty(dtable, dtype=acc_dtype))
    launch(embedding_bwd, ids, as_rows(dout), sums, skipped, **tiling.even_tiles(dout.shape[-1]))
    if sums is not dtable:
        elementwise.copy(sums, dtable)


_embedding = Differentiable(
    embedding_forward,
    embedding_backward,
    splits=lambda ids: [*leading(len(ids.shape), "ids", "out"), {"table": 1, "out": -1}],
)


@operation
def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """`weight[input]`. A number that is no row gives NaN, and the row `padding_idx` gets no gradient."""
    check_array("input", input, INDICES)
    check_array("weight", weight, FLOATS, ("rows", "size"), input)
    skipped = -1 if padding_idx is None else check_axis("padding_idx", padding_idx, weight.shape[0])
    return _embedding(input, weight, weight.shape[0], skipped)
