"""Embedding: rows of a table, by index."""

from __future__ import annotations

import math
from typing import Any

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, as_rows, dtype_of, empty, reshape, zeros
from tiledsl.integrations.autograd import differentiable, is_deterministic
from tiledsl.integrations.checks import FLOATS, INDICES, check_array, check_axis
from tiledsl.integrations.launching import launch
from tiledsl.integrations.operation import operation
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


def _forward(training: bool, ids: Tensor, table: Tensor, skipped: int) -> tuple[Tensor, tuple[Any, ...]]:
    flat, out = reshape(ids, math.prod(ids.shape)), empty(table, (*ids.shape, table.shape[1]))
    launch(embedding_fwd, flat, table, as_rows(out), **tiling.even_tiles(table.shape[1]))
    return out, (flat, tuple(table.shape), skipped)


def _backward(wanted: tuple[bool, ...], saved: tuple[Any, ...], dy: Tensor) -> tuple[Any, ...]:
    ids, shape, skipped = saved
    if is_deterministic():
        return None, sum_by_index(ids, as_rows(dy), dy, shape[0], skipped), None
    # In 16 bits, a common token's sum would soon be too large for another term to change it.
    gradient = sums = zeros(dy, shape, tiling.acc_dtype(dtype_of(dy)))
    launch(embedding_bwd, ids, as_rows(dy), sums, skipped, **tiling.even_tiles(shape[1]))
    if sums.dtype != dy.dtype:
        gradient = empty(dy, shape)
        elementwise.apply(elementwise.same, (sums,), (gradient,))
    return None, gradient, None


_embedding = differentiable("embedding", _forward, _backward)


@operation
def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """`weight[input]`. A number that is no row gives NaN, and the row `padding_idx` gets no gradient."""
    check_array("input", input, INDICES)
    check_array("weight", weight, FLOATS, ("rows", "size"), input)
    skipped = -1 if padding_idx is None else check_axis("padding_idx", padding_idx, weight.shape[0])
    return _embedding(input, weight, skipped)
