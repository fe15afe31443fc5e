"""Flash decoding: attention for a few new tokens of each sequence, with split-KV and a kernel that combines the splits.

Queries are (batch, KV heads, group, tokens, head dim), so that all which share a KV head make the rows of one tile.
"""

from __future__ import annotations

import math
from typing import Any

import tiledsl as tile
from tiledsl.ops.attention.online_softmax import LOG2_E, LOWEST, OnlineSoftmax, divisor, rebase

_ENTRIES = 512


def _cached(cache: tile.Array, table: Any, b: Any, g: Any, n: tile.Span) -> Any:
    """A KV cache is (pages, tokens, heads, head dim). Without a table, each sequence has one page."""
    if table is None:
        return cache[b, n, g, :]
    # What lies past the end of a sequence may be NaN, which a weight of zero would not hide, so spans stop there.
    page = int(cache.shape[1])
    size = min(page, n.size)
    starts = [n.start + offset for offset in range(0, n.size, size)]
    runs = [(table[b, start // page], start % page if size < page else 0, n.stop - start) for start in starts]
    return tile.concatenate([cache[p, tile.span(first, size, first + left), g, :] for p, first, left in runs])


@tile.function
def _pages_exist(cache: tile.Array, table: tile.Array, b: Any, start: Any, stop: Any) -> Any:
    """Whether the cache has every page that holds a token from `start` to `stop`."""
    page, missing = int(cache.shape[1]), tile.zeros(_ENTRIES, tile.bool_)
    for n in tile.tiles(start // page, tile.cdiv(stop, page), _ENTRIES):
        pages = table[b, n]
        missing = missing | (n.valid & ((pages < 0) | (pages >= cache.shape[0])))
    return ~missing.any()


@tile.kernel(overlap=False, replicas=1, warps=4)
def flash_decode(
    q: tile.Array,
    k: tile.Array,
    v: tile.Array,
    table: Any,
    lengths: Any,
    partials: tile.Array,
    stats: Any,
    splits: int,
    scale: tile.Const[float],
    BN: tile.Const[int] = 128,
) -> None:
    """`partials` is like `q`, with `splits` neighbours for each sequence.

    `stats` is (2, batch * splits, KV heads, group * tokens), for the row max and row sum, or None with only one split.
    """
    (B, G, R, L, _), D = q.shape, partials.shape[4]
    rows = int(R) * int(L)
    for b, s, g in tile.grid(B, splits, G):
        length = k.shape[1] if table is None else tile.clip(lengths[b], 0, table.shape[1] * k.shape[1])
        split_len = tile.cdiv(length, splits * BN) * BN
        start, stop, is_valid = s * split_len, min((s + 1) * split_len, length), True
        if table is not None:
            fits, exist = lengths[b] == length, _pages_exist(k, table, b, start, stop)
            assert fits, "one of `lengths` is negative, or more than a row of `block_table` holds"
            assert exist, "`block_table` names a page that the caches do not have"
            is_valid = fits & exist
        queries, softmax = q[b, g, :, :, :].reshape(rows, -1), OnlineSoftmax.start(rows, D)
        for n in tile.tiles(start, stop, BN):
            scores = queries @ _cached(k, table, b, g, n).T * scale
            softmax = softmax.add(scores, LOG2_E, n.valid[None, :], _cached(v, table, b, g, n))
        at = b * splits + s
        partials[at, g, :, :, :] = tile.where(is_valid, softmax.result(), math.nan).reshape(R, L, D)
        if stats is not None:
            stats[0, at, g, :], stats[1, at, g, :] = softmax.row_max[:, 0], softmax.row_sum[:, 0]


@tile.kernel
def flash_decode_combine(partials: tile.Array, stats: tile.Array, out: tile.Array, SPLITS: tile.Const[int]) -> None:
    """`partials` is (batch, splits, heads * tokens, head dim), with at most `SPLITS` splits."""
    splits, (B, H, L, _) = partials.shape[1], out.shape
    assert splits <= SPLITS
    for b, head, token in tile.grid(B, H, L):
        each, h = tile.span(0, SPLITS), head * L + token
        maxes = tile.load(stats, (0, b, each, h), fill=LOWEST)[:, None]
        weights = stats[1, b, each, h][:, None] * rebase(maxes, maxes.max(), LOG2_E)[2]
        out[b, head, token, :] = (weights * partials[b, each, h, :]).sum(axis=0) / divisor(weights.sum())
