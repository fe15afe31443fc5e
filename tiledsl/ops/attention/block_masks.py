"""Block masks: a flag for each block of queries and keys.

A small kernel lists the blocks that each row, or each column, of blocks visits. Those that `is_causal`, `window` and
the end of the keys leave whole are adjacent in a list, so the compiler splits a loop there and drops their masks.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, empty
from tiledsl.integrations.launching import launch
from tiledsl.ops.attention.masking import MaskAndScoreMod
from tiledsl.ops.gemm.alignment import unrepeated

_BLOCKS = 128


class BlockLists(NamedTuple):
    """The leading axes are (batch, heads, blocks). An axis of size 1 serves every position."""

    entries: Any
    bounds: Any
    """The number of entries, the first that needs no mask, and the one after the last such."""


@tile.function
def visit(
    lists: BlockLists | None, tiles: Any, block: int, b: Any, h: Any, own: tile.Span, size: int, length: Any
) -> tuple[Any, Callable[[Any], tuple[tile.Span, Any]]]:
    """A loop's range, and a function from its index to a span and to whether that needs no mask.

    Without `lists` the spans are `tiles`. Otherwise they are those of the blocks that the block of `own` visits.
    """
    if lists is None:
        return tiles, lambda span: (span, False)
    assert block % own.size == 0 and block % size == 0
    row = tile.minimum(b, lists.bounds.shape[0] - 1), tile.minimum(h, lists.bounds.shape[1] - 1), own.start // block
    count, first, stop = (lists.bounds[*row, column].astype(tile.int64) * block for column in range(3))

    def at(step: tile.Span) -> tuple[tile.Span, Any]:
        start = lists.entries[*row, step.start // block].astype(tile.int64) * block + step.start % block
        return tile.span(start, size, length), (step.start >= first) & (step.start < stop)

    return tile.tiles(count, size), at


@tile.kernel(warps=1)
def block_mask_lists(
    mask: tile.Array, keys: int, by_query: BlockLists, by_key: BlockLists | None, mods: tile.Const[MaskAndScoreMod]
) -> None:
    B, H, M, N = mask.shape
    size, ahead, behind = mods.block, 1 if mods.causal else mods.window, mods.window

    @tile.function
    def fill(lists: BlockLists, b: Any, h: Any, own: Any, is_by_key: bool) -> None:
        count, first, stop = tile.astype(0, tile.int64), tile.astype(M + N, tile.int64), tile.astype(0, tile.int64)
        for others in tile.tiles(M if is_by_key else N, _BLOCKS):
            i, j = (others.index, own) if is_by_key else (own, others.index)
            is_seen, distance = mask[b, h, others, own] if is_by_key else mask[b, h, own, others], (j - i) * size
            is_whole = is_seen & ((j + 1) * size <= keys)
            for reach, signed in (ahead, distance), (behind, -distance):
                if reach:
                    is_seen, is_whole = is_seen & (signed - (size - 1) < reach), is_whole & (signed + size <= reach)
            places = count + is_seen.cumsum() - 1
            tile.store(lists.entries.at[b, h, own, places], others.index, mask=is_seen)
            first = tile.minimum(first, tile.where(is_whole, places, first).min())
            stop, count = tile.maximum(stop, tile.where(is_whole, places + 1, 0).max()), count + is_seen.sum()
        lists.bounds[b, h, own, 0], lists.bounds[b, h, own, 1] = count, tile.minimum(first, stop)
        lists.bounds[b, h, own, 2] = stop

    for b, h, own in tile.grid(B, H, M if by_key is None else tile.maximum(M, N)):
        fill(by_query, b, h, own, False)
        if by_key is not None:
            fill(by_key, b, h, own, True)


def listed(mask: Tensor | None, keys: int, mods: MaskAndScoreMod, by_key: bool) -> tuple[Any, Any]:
    """The lists of the rows of a mask of four axes, and if `by_key`, those of its columns."""
    if mask is None:
        return None, None
    *outer, rows, columns = (mask := unrepeated(mask)).shape

    def lists(own: int, others: int) -> BlockLists:
        return BlockLists(empty(mask, (*outer, own, others), tile.int32), empty(mask, (*outer, own, 3), tile.int32))

    both = lists(rows, columns), lists(columns, rows) if by_key else None
    launch(block_mask_lists, mask, keys, *both, mods)
    return both
