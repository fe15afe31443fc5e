"""The offsets of packed (varlen) sequences. They are checked on the GPU, so that the other kernels can trust them."""

from __future__ import annotations

import math
from typing import Any

import tiledsl as tile

_OFFSETS, _ROWS, _BLOCKS = 1024, 32, 128


def sequence(offsets: tile.Array | None, b: Any, *arrays: Any) -> tuple[Any, ...]:
    """With `offsets`, the arrays hold a batch of one, in which sequence `b` is `offsets[b] : offsets[b + 1]`."""
    if offsets is None:
        return arrays
    # Knowing that they are not negative, the loader needs fewer registers and does not spill.
    start, stop = tile.maximum(offsets[b], 0), tile.maximum(offsets[b + 1], 0)
    return tuple(x if x is None else x.window(start, stop, axis=2) for x in arrays)


def _faults(offsets: tile.Array, n: tile.Span, tokens: Any, max_len: Any) -> tuple[Any, Any]:
    """Which of the offsets `n` are out of place, and which end a sequence that is too long."""
    stop = offsets[n].astype(tile.int64)
    start = offsets[tile.maximum(n.index - 1, 0)].astype(tile.int64)
    return n.valid & ((stop < 0) | (stop < start) | (stop > tokens)), n.valid & (stop - start > max_len)


@tile.kernel
def varlen_check_and_pad(offsets: Any, tokens: Any, max_len: Any, checked: Any, by_query: Any, by_key: Any) -> None:
    """Write zeros to the rows outside every sequence, or NaN to all rows if any offset is wrong.

    The first three are pairs, for queries and keys. The arrays of `by_query` and `by_key` are (1, heads, tokens, ...).
    `checked`, if given, is a pair that gets the offsets. Wrong ones all become -1, which leaves every sequence empty.
    """
    count, blocks = offsets[0].shape[0], min(tile.cdiv(max(tokens), _ROWS) + 1, _BLOCKS)
    for block in tile.grid(blocks):
        faults = tile.zeros(_OFFSETS, tile.bool_)
        for n in tile.tiles(count, _OFFSETS):
            (wild_q, long_q), (wild_k, long_k) = (_faults(offsets[i], n, tokens[i], max_len[i]) for i in (0, 1))
            assert ~wild_q, "the offsets `cu_seq_q` decrease, or leave `query`"
            assert ~wild_k, "the offsets `cu_seq_k` decrease, or leave `key`"
            assert ~long_q, "a sequence has more than `max_q` queries"
            assert ~long_k, "a sequence has more than `max_k` keys"
            faults = faults | wild_q | wild_k | long_q | long_k
        is_wrong = faults.any()
        for side, arrays in (0, by_query), (1, by_key):
            if checked is not None:
                for start in range(block * _OFFSETS, count, blocks * _OFFSETS):
                    n = tile.span(start, _OFFSETS)
                    checked[side][n] = tile.where(is_wrong, -1, offsets[side][n])
            first, last = (tile.where(is_wrong, 0, offsets[side][i].astype(tile.int64)) for i in (0, count - 1))
            for x in arrays:
                for begin, end in (0, first), (last, tokens[side]):
                    for start in range(begin + block * _ROWS, end, blocks * _ROWS):
                        for h in range(x.shape[1]):
                            x[0, h, tile.span(start, _ROWS, end)] = tile.where(is_wrong, math.nan, 0.0)
