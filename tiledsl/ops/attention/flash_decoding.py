"""Flash decoding: attention for a few new tokens of each sequence, with split-KV and a kernel that combines the splits.

Queries are (batch, KV heads, group, tokens, head dim), so that all which share a KV head make the rows of one tile.
"""

from __future__ import annotations

import math
from typing import Any

import tiledsl as tile
from tiledsl.ops.attention.online_softmax import LOG2_E, LOWEST, OnlineSoftmax, divisor, rebase

_ENTRIES = 512


def _cached(cache: tile.Array, table: Any, b: Any, g: Any, n: tile.Span, columns: slice = slice(None)) -> Any:
    """A KV cache is (pages, tokens, heads, head dim). Without a table, each sequence has one page."""
    if table is None:
        return cache[b, n, g, columns]
    # What lies past the end of a sequence may be NaN, which a weight of zero would not hide, so spans stop there.
    page = int(cache.shape[1])
    size = min(page, n.size)
    starts = [n.start + offset for offset in range(0, n.size, size)]
    runs = [(table[b, start // page], start % page if size < page else 0, n.stop - start) for start in starts]
    return tile.concatenate([cache[p, tile.span(first, size, first + left), g, columns] for p, first, left in runs])


def _for_fp8(queries: Any) -> tuple[Any, Any]:
    """Rows in float16, to which fp8 converts in one instruction, and the power of two that each was divided by."""
    if queries.dtype != tile.bfloat16:
        return queries, 1.0
    wide = queries.astype(tile.float32)
    unit = (tile.maximum(abs(wide).max(axis=1, keepdims=True) * 2.0**-14, 2.0**-126).view(tile.int32) >> 23) << 23
    return (wide / unit.view(tile.float32)).astype(tile.float16), unit.view(tile.float32)


@tile.function
def _pages_exist(cache: tile.Array, table: tile.Array, b: Any, start: Any, stop: Any) -> Any:
    """Whether the cache has every page that holds a token from `start` to `stop`."""
    page, missing = int(cache.shape[1]), tile.zeros(_ENTRIES, tile.bool_)
    for n in tile.tiles(start // page, tile.cdiv(stop, page), _ENTRIES):
        pages = table[b, n]
        missing = missing | (n.valid & ((pages < 0) | (pages >= cache.shape[0])))
    return ~missing.any()


@tile.kernel
def flash_decode(
    q: tile.Array,
    k: tile.Array,
    v: tile.Array | None,
    table: Any,
    lengths: Any,
    partials: tile.Array,
    stats: Any,
    splits: int,
    scale: tile.Const[float],
    BN: tile.Const[int] = 128,
    BH: tile.Const[int | None] = None,
    sinks: Any = None,
    scales: Any = None,
) -> None:
    """`partials` is like `q`, with `splits` neighbours for each sequence. A tile has `BH` heads of a group, or all.

    `stats` is (2, batch * splits, KV heads, group * tokens), for the row max and row sum, or None with only one split.
    With a table, the tokens are the last of their sequence, and each sees those before it. Without `v`, the values are
    the first columns of the keys. `scales` are those of fp8 keys and values, for each KV head.
    """
    (B, G, R, L, _), D = q.shape, int(partials.shape[4])
    heads, tokens = BH or int(R), int(L)
    rows = heads * tokens
    for b, s, g, r in tile.grid(B, splits, G, tile.tiles(R, heads)):
        length = k.shape[1] if table is None else tile.clip(lengths[b], 0, table.shape[1] * k.shape[1])
        split_len = tile.cdiv(length, splits * BN) * BN
        start, stop, is_valid = s * split_len, min((s + 1) * split_len, length), True
        if table is not None:
            fits, exist = lengths[b] == length, _pages_exist(k, table, b, start, stop)
            assert fits, "one of `lengths` is negative, or more than a row of `block_table` holds"
            assert exist, "`block_table` names a page that the caches do not have"
            is_valid = fits & exist
        row, sink, factor = tile.arange(rows)[:, None], None, scale
        if sinks is not None:
            sink = tile.where(s == 0, sinks[g * R + r.start + row // tokens].astype(tile.float32), -math.inf), LOG2_E
        parts = [slice(None)] if v is not None or int(k.shape[3]) == D else [slice(D), slice(D, int(k.shape[3]))]
        queries = [q[b, g, r, :, columns].reshape(rows, -1) for columns in parts]
        if scales is not None:
            queries[0], unit = _for_fp8(queries[0])
            factor = unit * (scale * scales[0][g])
        softmax, last = OnlineSoftmax.start(rows, D, sink), length - tokens + row % tokens
        for n in tile.tiles(start, stop, BN):
            keys = [_cached(k, table, b, g, n, columns).astype(queries[0].dtype) for columns in parts]
            scores = queries[0] @ keys[0].T
            scores = scores if len(parts) == 1 else scores + queries[1] @ keys[1].T
            keep = n.valid[None, :] if table is None or tokens == 1 else n.index[None, :] <= last
            values = keys[0] if v is None else _cached(v, table, b, g, n).astype(queries[0].dtype)
            softmax = softmax.add(scores * factor, LOG2_E, keep, values)
        at, result = b * splits + s, softmax.result() if scales is None else softmax.result() * scales[1][g]
        partials[at, g, r, :, :] = tile.where(is_valid, result, math.nan).reshape(heads, tokens, D)
        if stats is not None:
            own = tile.span(r.start * tokens, rows)
            stats[0, at, g, own], stats[1, at, g, own] = softmax.row_max[:, 0], softmax.row_sum[:, 0]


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
