"""A stable counting sort of rows by their expert, on the device. Rows whose id is no expert come last."""

from __future__ import annotations

from typing import Any, NamedTuple

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, empty
from tiledsl.integrations.launching import launch
from tiledsl.ops.rows.tiling import next_power_of_2

MAX_EXPERTS = 1024
_MAX_PARTS, _FEW_ROWS = 128, 256


class Sorted(NamedTuple):
    offs: Any
    """The running sums of the experts' rows."""
    places: Any
    """Where each row goes."""
    tokens: Any
    """For each place, its row over the number of rows that a token has."""


def _experts(ids: tile.Array, r: tile.Span, E: Any) -> Any:
    given = ids[r]
    return tile.where(r.valid, tile.where((given >= 0) & (given < E), given, E), -1).astype(tile.int32)


def _histogram(experts: Any, BE: int) -> Any:
    return (experts[None, :] == tile.arange(BE, dtype=tile.int32)[:, None]).astype(tile.int32).sum(axis=1)


@tile.kernel
def expert_counts(
    ids: tile.Array, E: int, share: int, counts: tile.Array, BE: tile.Const[int], BR: tile.Const[int]
) -> None:
    """Each row of `counts` is for `share` of the ids."""
    for part in tile.grid(counts.shape[0]):
        total = tile.zeros(BE, tile.int32)
        for r in tile.tiles(part * share, min((part + 1) * share, ids.shape[0]), BR):
            total += _histogram(_experts(ids, r, E), BE)
        counts[part, :BE] = total


@tile.kernel
def expert_sort(
    ids: tile.Array, share: int, counts: Any, each: int, out: Sorted, BE: tile.Const[int], BR: tile.Const[int]
) -> None:
    """Without `counts`, every iteration counts all the ids for itself."""
    (R,), (E,), row = ids.shape, out.offs.shape, tile.arange(BR, dtype=tile.int32)
    for part in tile.grid(tile.maximum(tile.cdiv(R, share), 1)):
        total, before = tile.zeros(BE, tile.int32), tile.zeros(BE, tile.int32)
        if counts is None:
            for r in tile.tiles(R, BR):
                found = _histogram(_experts(ids, r, E), BE)
                total, before = total + found, before + tile.where(r.start < part * share, found, 0)
        else:
            for p in tile.tiles(counts.shape[0], max(8192 // BE, 1)):
                found = counts[p, :BE]
                total, before = total + found.sum(0), before + tile.where(p.index[:, None] < part, found, 0).sum(0)
        stops = total.cumsum()
        if part == 0:
            out.offs[:BE] = stops
        starts = stops - total + before
        for r in tile.tiles(part * share, min((part + 1) * share, R), BR):
            experts = _experts(ids, r, E)
            is_ahead = (experts[:, None] == experts[None, :]) & (row[None, :] < row[:, None])
            out.places[r] = places = starts[experts] + is_ahead.astype(tile.int32).sum(axis=1)
            tile.store(out.tokens, places, r.index // each, mask=r.valid)
            starts += _histogram(experts, BE)


def empty_sorted(like: Tensor, rows: int, experts: int) -> Sorted:
    return Sorted(*(empty(like, (size,), tile.int32) for size in (experts, rows, rows)))


def sort_by_expert(ids: Tensor, each: int, out: Sorted) -> None:
    """`ids` is flat, and has `each` for a token."""
    rows, experts = ids.shape[0], int(out.offs.shape[0])
    width = max(tile.cdiv(experts + 1, 32) * 32, 32)
    height = min(2**14 // next_power_of_2(width - 31), 64)
    share, counts = height * max(tile.cdiv(rows, height * _MAX_PARTS), 1), None
    if rows > _FEW_ROWS:
        counts = empty(ids, (tile.cdiv(rows, share), width), tile.int32)
        launch(expert_counts, ids, experts, share, counts, width, height)
    launch(expert_sort, ids, share, counts, each, out, width, height)
