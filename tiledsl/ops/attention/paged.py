"""Decoding from a paged KV cache: its checks, and the split-KV heuristic."""

from __future__ import annotations

import functools
import math

import tiledsl as tile
from tiledsl.integrations import autocast
from tiledsl.integrations.arrays import (
    Tensor,
    broadcast_to,
    empty,
    reshape,
    sliced,
    swapaxes,
)
from tiledsl.integrations.autograd import Differentiable
from tiledsl.integrations.checks import (
    FP8,
    HALVES,
    INDICES,
    argument_error,
    check_array,
    check_broadcast,
    check_integer,
    shape_error,
)
from tiledsl.integrations.hardware import count_sms, shared_bytes
from tiledsl.integrations.launching import constrained, launch
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import Launches, Split, Wanted, primitive
from tiledsl.ops.attention.flash_decoding import flash_decode, flash_decode_combine
from tiledsl.ops.attention.heads import DTYPES, check_heads, check_scale, check_sinks, no_backward, row_bytes

DECODE_ROWS = 64
"""The most queries of one KV head for which split-KV beats the forward kernel."""
_MAX_SPLITS = 64
_MAX_LATENT, _MAX_ROTARY = 512, 128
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


def decode(
    q: Tensor, k: Tensor, v: Tensor | None, table: Tensor | None, lengths: Tensor, scale: float, out: Tensor,
    sinks: Tensor | None, scales: tuple[Tensor, Tensor] | None = None,
) -> None:  # fmt: skip
    """`q` and `out` are (batch, heads, tokens, head dim)."""
    (batch, heads, tokens, head_dim), (_, page, kv_heads, _) = out.shape, k.shape
    width, group, pair = row_bytes(q, out), heads // kv_heads, 2.0
    options, most = {"overlap": False, "replicas": 1, "warps": 4}, 128 if width <= 256 else 64 if width <= 512 else 32
    rows = DECODE_ROWS
    if v is None:
        room = shared_bytes(q) // width  # for the queries and two tiles of keys
        rows, most = (64, 64) if room >= 200 else (32, 32) if room >= 100 else (16, 16)
        # With more than a few rows, two warpgroups share the accumulator's columns, and each dot has 64 rows anyway.
        options |= {"warps": 8} if min(group * tokens, rows) * head_dim > 2**13 else {}
    elif scales is not None or (table is None and width <= 256):
        # Small, shallow pipelines leave room for a second block, which hides the latency of a narrow head's softmax.
        options, most, pair = options | {"stages": 2}, min(most, 64), 1.5 if width <= 128 or scales else 2.0
    tiles = tile.cdiv(group, max(rows // max(tokens, 1), 1))
    size, max_len = (most, page) if table is None else (_keys_in_tile(page, most), page * table.shape[1])
    splits = _splits(batch * kv_heads * tiles, tile.cdiv(max_len, size), size, count_sms(q), pair)
    grouped, rows = (kv_heads, group, tokens), heads * tokens
    partials = empty(q, (batch, splits, rows, head_dim), tile.float32) if splits > 1 else out
    stats = empty(q, (2, batch, splits, rows), tile.float32) if splits > 1 else None
    inputs = reshape(q, batch, *grouped, q.shape[3]), k, v, table, lengths
    by_head = None if stats is None else reshape(stats, 2, batch * splits, kv_heads, rows // kv_heads)
    results = reshape(partials, batch * splits, *grouped, head_dim), by_head
    sizes = size, int(tile.cdiv(group, tiles))
    launch(constrained(flash_decode, **options), *inputs, *results, splits, scale, *sizes, sinks, scales)
    if splits > 1:
        most = 16 if splits <= 16 else _MAX_SPLITS
        # Its few blocks are all latency, so each thread gets no more than 32 values to load.
        warps = next((count for count in (1, 2, 4) if most * head_dim <= 1024 * count), 8)
        launch(constrained(flash_decode_combine, warps=warps), partials, stats, out, SPLITS=most)


@primitive("out")
def paged_attention_forward(
    wanted: Wanted, q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, sinks: Tensor, k_scale: Tensor,
    v_scale: Tensor, scale: float, head_dim: int,
) -> Launches:  # fmt: skip
    (out,) = yield (empty(q, (*q.shape[:-1], head_dim)),)
    q, out = (swapaxes(x, 1, 2) if len(x.shape) == 4 else sliced(x, slice(None), slice(None), None) for x in (q, out))
    scales = None if k_scale is None else tuple(broadcast_to(x, k.shape[2]) for x in (k_scale, v_scale))
    if q.shape[2]:
        decode(q, k, v, table, lengths, scale, out, sinks, scales)


def _paged_splits(k: Tensor, k_scale: Tensor, v_scale: Tensor, parts: int) -> list[Split]:
    scales = {name: 0 for name, x in {"k_scale": k_scale, "v_scale": v_scale}.items() if x is not None and x.shape}
    is_even = k.shape[2] % parts == 0 and all(x is None or x.shape in ((), k.shape[2:3]) for x in (k_scale, v_scale))
    heads = {"q": -2, "out": -2, "sinks": 0}
    shared = [heads] if k.shape[2] == 1 else []
    return [dict.fromkeys(("q", "table", "lengths", "out"), 0), *[heads | {"k": 2, "v": 2} | scales] * is_even, *shared]


_paged = Differentiable(paged_attention_forward, splits=_paged_splits, refusal=no_backward("paged_attention"))


def _check_sequences(query: Tensor, name: str, cache: Tensor, block_table: Tensor, lengths: Tensor) -> None:
    check_array("block_table", block_table, INDICES, (query.shape[0], "pages"), beside=query)
    check_array("lengths", lengths, INDICES, query.shape[:1], beside=query)
    if not cache.shape[1]:
        raise shape_error(f"a page of `{name}` must hold at least one token")
    if len(query.shape) == 4 and query.shape[1] > DECODE_ROWS:
        raise shape_error(f"`query` must have at most {DECODE_ROWS} tokens for each sequence, found {query.shape[1]}")


def _check_query(query: Tensor) -> tile.DType:
    tokens = ("tokens",) * (getattr(query, "ndim", 3) > 3)
    return check_array("query", query, DTYPES, ("batch", *tokens, "heads", "head_dim"))


@operation
def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    *,
    scale: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> Tensor:
    """Attention of `query`, (batch, [tokens,] heads, head dim), to KV caches, (pages, tokens, heads, head dim).

    Sequence `b` is the first `lengths[b]` tokens of the pages `block_table[b]`. What follows them, in the table and in
    the last page, has no effect. Up to 64 queries are the last tokens of their sequence, and are causal. The caches may
    have fewer heads than the query. Caches of fp8 need the factors `k_scale` and `v_scale`, which hold one float32 or
    one for each KV head. There is no backward pass.
    """
    query, key_cache, value_cache = autocast.lowered(query, key_cache, value_cache)
    dtype, (*_, heads, head_dim) = _check_query(query), query.shape
    stored = check_array("key_cache", key_cache, (dtype, *FP8), ("pages", "tokens", "heads", head_dim), beside=query)
    check_array("value_cache", value_cache, stored, (*key_cache.shape[:3], "head_dim"), beside=query)
    _check_sequences(query, "key_cache", key_cache, block_table, lengths)
    check_heads(heads, key_cache.shape[2], query, value_cache)
    check_sinks(sinks, heads, query)
    for name, factor in {"k_scale": k_scale, "v_scale": v_scale}.items():
        if stored in FP8 and factor is None:
            raise argument_error(f"`{name}` must be given for caches of fp8")
        if stored in FP8:
            check_array(name, factor, tile.float32, beside=query)
            check_broadcast(name, factor, (key_cache.shape[2],))
        elif factor is not None:
            raise argument_error(f"`{name}` is for caches of fp8, and these are {stored}")
    arrays = query, key_cache, value_cache, block_table, lengths, sinks, k_scale, v_scale
    return _paged(*arrays, check_scale(scale, query), value_cache.shape[3])


@operation
def mla_decode(
    query: Tensor, kv_cache: Tensor, block_table: Tensor, lengths: Tensor, head_dim_v: int = 512, *,
    scale: float | None = None,
) -> Tensor:  # fmt: skip
    """Multi-head latent attention: `paged_attention` whose values are the first `head_dim_v` columns of its keys.

    `kv_cache` is (pages, tokens, 1, head dim), as in FlashMLA. It holds a latent vector of up to 512 elements and then
    a rotary key of up to 128, and `query` has absorbed the projection of the keys. Both have 16 bits.
    """
    query, kv_cache = autocast.lowered(query, kv_cache)
    _check_query(query)
    dtype, head_dim = check_array("query", query, HALVES), query.shape[-1]
    check_array("kv_cache", kv_cache, dtype, ("pages", "tokens", 1, head_dim), beside=query)
    _check_sequences(query, "kv_cache", kv_cache, block_table, lengths)
    low, high = max(head_dim - _MAX_ROTARY, 1), min(head_dim, _MAX_LATENT)
    if not low <= (latent := check_integer("head_dim_v", head_dim_v)) <= high:
        message = (
            f"`head_dim_v` must be from 1 to {_MAX_LATENT}, and leave 0 to {_MAX_ROTARY} of the {head_dim} columns"
        )
        raise shape_error(f"{message}, found {latent}")
    if not query.shape[-2]:
        raise shape_error("`query` must have at least one head")
    return _paged(query, kv_cache, None, block_table, lengths, None, None, None, check_scale(scale, query), latent)
