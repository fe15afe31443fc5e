"""Decoding from a paged KV cache: its checks, and the split-KV heuristic."""

from __future__ import annotations

import functools
import math

import tiledsl as tile
from tiledsl.integrations import autocast
from tiledsl.integrations.arrays import (
    Tensor,
    empty,
    reshape,
    sliced,
)
from tiledsl.integrations.autograd import Differentiable
from tiledsl.integrations.checks import INDICES, check_array, shape_error
from tiledsl.integrations.hardware import count_sms
from tiledsl.integrations.launching import constrained, launch
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import Launches, Split, Wanted, primitive
from tiledsl.ops.attention.flash_decoding import flash_decode, flash_decode_combine
from tiledsl.ops.attention.heads import DTYPES, check_heads, check_scale, no_backward, row_bytes

DECODE_ROWS = 64
"""The most queries of one KV head for which split-KV beats the forward kernel."""
_MAX_SPLITS = 64
_SPLIT_COST = 256
"""The cost of a split's prologue and epilogue, in keys."""


@functools.lru_cache(1024)
def _splits(heads: int, tiles: int, size: int, sm_count: int, pair: float) -> int:
    """The number of splits that finishes soonest, for `heads` that each have `tiles` of `size` keys.

    Two blocks on one SM take `pair` times as long as one.
    """

    def cost(splits: int) -> float:
        pairs, single = divmod(math.ceil(heads * splits / sm_count), 2)
        return (pairs * pair + single) * (math.ceil(tiles / splits) * size + _SPLIT_COST) + (splits > 1) * _SPLIT_COST

    return min(range(1, _MAX_SPLITS + 1), key=cost)


def _keys_in_tile(page: int, most: int) -> int:
    """Whole pages, or an even part of one."""
    return most // page * page if page <= most else math.gcd(page, most)


def decode(q: Tensor, k: Tensor, v: Tensor, table: Tensor | None, lengths: Tensor, scale: float, out: Tensor) -> None:
    """`q` and `out` are (batch, heads, tokens, head dim)."""
    (batch, heads, tokens, head_dim), (_, page, kv_heads, _) = out.shape, k.shape
    width = row_bytes(q, v)
    kernel, most, pair = flash_decode, 128 if width <= 256 else 64 if width <= 512 else 32, 2.0
    if table is None and width <= 256:
        # Small, shallow pipelines leave room for a second block, which hides the latency of a narrow head's softmax.
        kernel, most, pair = constrained(flash_decode, stages=2), 64, 1.5 if width <= 128 else 2.0
    size, max_len = (most, page) if table is None else (_keys_in_tile(page, most), page * table.shape[1])
    splits = _splits(batch * kv_heads, tile.cdiv(max_len, size), size, count_sms(q), pair)
    grouped, rows = (kv_heads, heads // kv_heads, tokens), heads * tokens
    partials = empty(q, (batch, splits, rows, head_dim), tile.float32) if splits > 1 else out
    stats = empty(q, (2, batch, splits, rows), tile.float32) if splits > 1 else None
    inputs = reshape(q, batch, *grouped, q.shape[3]), k, v, table, lengths
    by_head = None if stats is None else reshape(stats, 2, batch * splits, kv_heads, rows // kv_heads)
    launch(kernel, *inputs, reshape(partials, batch * splits, *grouped, head_dim), by_head, splits, scale, size)
    if splits > 1:
        most = 16 if splits <= 16 else _MAX_SPLITS
        # Its few blocks are all latency, so each thread gets no more than 32 values to load.
        warps = next((count for count in (1, 2, 4) if most * head_dim <= 1024 * count), 8)
        launch(constrained(flash_decode_combine, warps=warps), partials, stats, out, SPLITS=most)


@primitive("out")
def paged_attention_forward(
    wanted: Wanted, q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, scale: float
) -> Launches:
    (out,) = yield (empty(q, (*q.shape[:2], v.shape[3])),)
    one_token = slice(None), slice(None), None
    decode(sliced(q, *one_token), k, v, table, lengths, scale, sliced(out, *one_token))


def _paged_splits(k: Tensor, parts: int) -> list[Split]:
    heads = [] if k.shape[2] % parts else [{"q": 1, "k": 2, "v": 2, "out": 1}]
    return [dict.fromkeys(("q", "table", "lengths", "out"), 0), *heads]


_paged = Differentiable(paged_attention_forward, splits=_paged_splits, refusal=no_backward("paged_attention"))


@operation
def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    *,
    scale: float | None = None,
) -> Tensor:
    """Attention of one query per sequence, (batch, heads, head dim), to KV caches, (pages, tokens, heads, head dim).

    Sequence `b` is the first `lengths[b]` tokens of the pages `block_table[b]`. What follows them, in the table and in
    the last page, has no effect. The caches may have fewer heads than the query. There is no backward pass.
    """
    query, key_cache, value_cache = autocast.lowered(query, key_cache, value_cache)
    dtype = check_array("query", query, DTYPES, ("batch", "heads", "head_dim"))
    batch, heads, head_dim = query.shape
    check_array("key_cache", key_cache, dtype, ("pages", "tokens", "heads", head_dim), beside=query)
    check_array("value_cache", value_cache, dtype, (*key_cache.shape[:3], "head_dim"), beside=query)
    check_array("block_table", block_table, INDICES, (batch, "pages"), beside=query)
    check_array("lengths", lengths, INDICES, (batch,), beside=query)
    check_heads(heads, key_cache.shape[2], query, value_cache)
    if not key_cache.shape[1]:
        raise shape_error("a page of `key_cache` must hold at least one token")
    return _paged(query, key_cache, value_cache, block_table, lengths, check_scale(scale, query))
