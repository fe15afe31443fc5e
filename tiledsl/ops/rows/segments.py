"""A deterministic segmented sum: rows that have the same index are added in a fixed order, unlike with atomics.

A row's key holds its index above its position. Sorted keys are distinct, and make a segment of each index:

    ids        7  2  7  2  5
    index      2  2  5  7  7
    position   1  3  4  0  2       out[2] = rows[1] + rows[3], out[5] = rows[4], out[7] = rows[0] + rows[2]
"""

from __future__ import annotations

from typing import Any

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, clear, empty
from tiledsl.integrations.launching import launch
from tiledsl.ops.rows.tiling import upcast

_RUN = 512
_LAST = 2**63 - 1


@tile.kernel
def segment_sort_runs(ids: Tensor, count: int, skipped: int, shift: int, keys: Tensor, B: tile.Const[int]) -> None:
    """Sorts each `B` keys. An index that is `skipped` or not below `count` becomes -1."""
    assert keys.shape == ids.shape
    for r in tile.grid(tile.tiles(ids.shape[0], B)):
        index = ids[r].astype(tile.int64)
        index = tile.where((index >= 0) & (index < count) & (index != skipped), index, -1)
        keys[r] = tile.sort(tile.where(r.valid, index << shift | r.index, _LAST))


@tile.kernel
def segment_merge_runs(keys: Tensor, shift: int, out: Tensor, B: tile.Const[int] = 128) -> None:
    """Merges pairs of sorted runs of `1 << shift` keys. A binary search counts the lesser keys of the other run."""
    assert out.shape == keys.shape
    for r in tile.grid(tile.tiles(keys.shape[0], B)):
        key, length = keys[r], 1 << shift
        other, lesser = (r.index >> shift ^ 1) << shift, tile.zeros(B, tile.int64)
        for level in range(shift + 1):
            more = tile.minimum(lesser + (length >> level), length)
            lesser = tile.where(tile.load(keys, other + more - 1, fill=_LAST) < key, more, lesser)
        tile.store(out, (r.index & ~length) + lesser, key, mask=r.valid)


def _within_segment(earlier: tuple[Any, Any], later: tuple[Any, Any]) -> tuple[Any, Any]:
    return later[0], tile.where(earlier[0] == later[0], earlier[1] + later[1], later[1])


@tile.kernel
def segment_sum(
    keys: Tensor, shift: int, rows: Tensor, out: Tensor, ROWS: tile.Const[int] = 16, COLUMNS: tile.Const[int] = 256
) -> None:
    """A segment belongs to the tile in which it starts, which follows it to its end."""
    assert rows.shape == (keys.shape[0], out.shape[1])

    def index_at(places: Any) -> Any:
        return tile.load(keys, places, fill=-1) >> shift

    def rows_at(span: Any, n: Any) -> Any:
        return upcast(rows[keys[span] & (1 << shift) - 1, n])

    for r, n in tile.grid(tile.tiles(keys.shape[0], ROWS), tile.tiles(out.shape[1], COLUMNS)):
        index, before, last = index_at(r), index_at(r.start - 1), index_at(r.start + ROWS - 1)
        values, start = rows_at(r, n), r.start + ROWS
        rest = tile.zeros_like(values)
        while last >= 0 and last != before and index_at(start) == last:
            following = tile.span(start, ROWS)
            rest += tile.where(index_at(following)[:, None] == last, rows_at(following, n), 0)
            start += ROWS
        values += tile.where(tile.arange(ROWS)[:, None] == ROWS - 1, rest.sum(axis=0, keepdims=True), 0)
        _, sums = tile.scan(_within_segment, (tile.broadcast_to(index[:, None], values.shape), values), axis=0)
        ends = (index != index_at(r.index + 1)) | (tile.arange(ROWS) == ROWS - 1)
        out[tile.where(ends & (index != before), index, -1), n] = sums


def sorted_keys(ids: Tensor, count: int, skipped: int = -1) -> tuple[Tensor, int]:
    """With the number of bits that their positions take."""
    keys, shift = empty(ids, dtype=tile.int64), max(ids.shape[0] - 1, 0).bit_length()
    launch(segment_sort_runs, ids, count, skipped, shift, keys, _RUN)
    for level in range(_RUN.bit_length() - 1, shift):
        runs, keys = keys, empty(keys)
        launch(segment_merge_runs, runs, level, keys)
    return keys, shift


def sum_by_index(ids: Tensor, rows: Tensor, out: Tensor, skipped: int = -1) -> None:
    """Row `i` of `out` becomes the sum of `rows[ids == i]`, or zeros if `skipped`."""
    launch(segment_sum, *sorted_keys(ids, clear(out).shape[0], skipped), rows, out)
