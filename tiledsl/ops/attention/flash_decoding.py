"""Attention for one new token of each sequence. Its keys are split over blocks, and a second kernel joins the parts.

Queries are (batch, heads of keys, group, depth), so that the heads which share their keys make the rows of one tile.
"""

from __future__ import annotations

import math
from typing import Any

import tiledsl as tile
from tiledsl.ops.attention.online_softmax import LOG2_E, LOWEST, Softmax, divisor, rebase

_ENTRIES = 512


def _cached(cache: tile.Array, table: Any, b: Any, g: Any, n: tile.Span) -> Any:
    """A cache is (pages, tokens, heads, depth). Without a table, each sequence has one page."""
    if table is None:
        return cache[b, n, g, :]
    # What lies past the end of a sequence may be NaN, which a weight of zero would not hide, so spans stop there.
    page = int(cache.shape[1])
    size = min(page, n.size)
    starts = [n.start + offset for offset in range(0, n.size, size)]
    parts = [(table[b, start // page], start % page if size < page else 0, n.stop - start) for start in starts]
    return tile.concatenate([cache[p, tile.span(first, size, first + left), g, :] for p, first, left in parts])


@tile.function
def _pages_exist(cache: tile.Array, table: tile.Array, b: Any, start: Any, stop: Any) -> Any:
    """Those that hold the tokens from `start` to `stop`."""
    page, missing = int(cache.shape[1]), tile.zeros(_ENTRIES, tile.bool_)
    for n in tile.tiles(start // page, tile.cdiv(stop, page), _ENTRIES):
        pages = table[b, n]
        missing = missing | (n.valid & ((pages < 0) | (pages >= cache.shape[0])))
    return ~missing.any()


@tile.kernel(overlap=False, replicas=1)
def decode(
    q: tile.Array,
    k: tile.Array,
    v: tile.Array,
    table: Any,
    lengths: Any,
    parts: tile.Array,
    sums: Any,
    scale: tile.Const[float],
    BN: tile.Const[int] = 128,
) -> None:
    """`parts` is (batch, splits, heads of keys, group, depth).

    `sums` is (2, batch, splits, heads of keys, group), for each part's peak and total, or None if there is one part.
    """
    B, splits, G, R, D = parts.shape
    for b, s, g in tile.grid(B, splits, G):
        length = k.shape[1] if table is None else tile.clip(lengths[b], 0, table.shape[1] * k.shape[1])
        share = tile.cdiv(length, splits * BN) * BN
        start, stop, is_right = s * share, min((s + 1) * share, length), True
        if table is not None:
            fits, exist = lengths[b] == length, _pages_exist(k, table, b, start, stop)
            assert fits, "one of `lengths` is negative, or more than a row of `block_table` holds"
            assert exist, "`block_table` names a page that the caches do not have"
            is_right = fits & exist
        queries, softmax = q[b, g, :, :], Softmax.start(R, D)
        for n in tile.tiles(start, stop, BN):
            scores = queries @ _cached(k, table, b, g, n).T * scale
            softmax = softmax.add(scores, LOG2_E, n.valid[None, :], _cached(v, table, b, g, n))
        parts[b, s, g, :, :] = tile.where(is_right, softmax.result(), math.nan)
        if sums is not None:
            sums[0, b, s, g, :], sums[1, b, s, g, :] = softmax.peak[:, 0], softmax.total[:, 0]


@tile.kernel
def combine(parts: tile.Array, sums: tile.Array, out: tile.Array, SPLITS: tile.Const[int]) -> None:
    """`parts` is (batch, splits, heads, depth), with at most `SPLITS` splits."""
    B, splits, H, _ = parts.shape
    assert splits <= SPLITS
    for b, h in tile.grid(B, H):
        each = tile.span(0, SPLITS)
        peaks = tile.load(sums, (0, b, each, h), fill=LOWEST)[:, None]
        weights = sums[1, b, each, h][:, None] * rebase(peaks, peaks.max(), LOG2_E)[2]
        out[b, h, :] = (weights * parts[b, each, h, :]).sum(axis=0) / divisor(weights.sum())
