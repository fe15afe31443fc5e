"""Flash attention's backward pass. After a preprocess, `dq` comes in one of two ways:

- `flash_bwd` adds to it atomically in float32, and a postprocess rounds the sums. That takes five dots.
- `flash_bwd_dq` owns it, and computes the scores again. That takes seven dots, but no atomics and half the bytes.

`redo` marks the heads to recompute: element 0 says whether there is any, and a flag for each batch and KV head follows.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import tiledsl as tile
from tiledsl.ops.attention.block_masks import visit
from tiledsl.ops.attention.key_masks import KeyMask
from tiledsl.ops.attention.masking import MaskAndScoreMod
from tiledsl.ops.attention.offsets import sequence

LARGE = 256.0
"""A head that has a log-sum-exp beyond this, in base 2, is left to `flash_bwd_exact.py`."""
_TILE_COST, _SUM_COST, _PARTIAL_COST = 190, 60, 0.011
"""In the time that a block takes over one query: a tile's prologue and epilogue, the launch that sums the parts, and
one key's partial gradients."""


@tile.kernel
def flash_bwd_preprocess(
    out: tile.Array,
    d_out: tile.Array,
    delta: tile.Array,
    dq_sum: tile.Array | None,
    redo: tile.Array,
    BM: tile.Const[int] = 32,
    d_lse: Any = None,
) -> None:
    """Take the dot product of each row of `out` with its gradient, less `d_lse`, and clear `dq_sum` and `redo`."""
    B, H, L, _ = out.shape
    for b, h, m in tile.grid(B, H, tile.tiles(L, BM)):
        product = tile.sum(out[b, h, m, :].astype(tile.float32) * d_out[b, h, m, :], axis=1)
        delta[b, h, m] = product if d_lse is None else product - d_lse[b, h, m]
        if dq_sum is not None:
            dq_sum[b, h, m, :] = 0.0
        if m.start == 0:
            redo[1 + b * H + h] = 0
            redo[0] = 0


@tile.kernel(overlap=False)  # five dots in flight leave no registers for a second loop iteration
def flash_bwd(
    q: tile.Array,
    k: tile.Array,
    v: tile.Array,
    mask: Any,
    extras: Any,
    q_offsets: Any,
    k_offsets: Any,
    max_len: Any,
    d_out: tile.Array,
    lse: tile.Array,
    delta: tile.Array,
    dq_sum: tile.Array | None,
    dk: tile.Array,
    dv: tile.Array,
    mods: tile.Const[MaskAndScoreMod],
    group: tile.Const[int] = 1,
    parts: tile.Const[tuple[int, int]] = (1, 1),
    BM: tile.Const[int] = tile.auto,
    BN: tile.Const[int] = tile.auto,
    words: Any = None,
    blocks: Any = None,
) -> None:
    """A grid iteration owns a tile of keys with its `dk` and `dv`, and adds to `dq_sum`, if given, atomically.

    By `parts`, so many iterations share a tile's heads, and so many each head's queries. `dk` and `dv` then have
    a head for each part, and `flash_bwd_sum_parts` adds those up.

    The dots' reads of shared memory bound it, so a deeper pipeline gains nothing.
    """
    B, G, S, D = k.shape
    packed = k_offsets is not None
    by_heads, by_queries = parts
    batch = k_offsets.shape[0] - 1 if packed else B
    for b, part, n in tile.grid(batch, G * by_heads * by_queries, tile.tiles(max_len if packed else S, BN)):
        g, first, heads = part // (by_heads * by_queries), part // by_queries * (group // by_heads), group // by_heads
        qs, d_outs, lses, deltas, dq_sums = sequence(q_offsets, b, q, d_out, lse, delta, dq_sum)
        ks, vs, dks, dvs = sequence(k_offsets, b, k, v, dk, dv)
        row, shift, length = b, 0, qs.shape[2]
        if packed:
            row, shift, length = 0, ks.shape[2] - length, length if n.start < ks.shape[2] else 0
        keys, values = ks[row, g, n, :], vs[row, g, n, :]
        d_keys, d_values = tile.zeros((BN, D), tile.float32), tile.zeros((BN, v.shape[3]), tile.float32)
        for h in range(first, first + heads) if heads > 1 else (first,):
            stop, own_mask = length, mask
            if isinstance(mask, KeyMask):
                low, high = mask.span(b, h)
                stop, own_mask = tile.where((low < n.stop) & (n.start < high), length, 0), mask.row(b, h, n)
            tiles = mods.query_tiles(n, shift, stop, BM, (part % by_queries, by_queries) if by_queries > 1 else None)
            steps, at = visit(blocks, tiles, mods.block, b, h, n, BM, length)
            for step in steps:
                m, is_whole = at(step)
                queries, upstream = qs[row, h, m, :], d_outs[row, h, m, :]
                keep = is_whole | mods.sees(m, n, shift) & (True if mods.hides_end else n.index[None, :] < ks.shape[2])
                if mods.score_mod:  # Otherwise a query past the end has finite weights, and a gradient of zero.
                    keep = keep & m.valid[:, None]
                qk = queries @ keys.T
                scores, factor = mods.scores(qk, own_mask, extras, b, h, m, n)
                weights = tile.where(keep, tile.exp2(scores * factor - lses[row, h, m][:, None]), 0.0)
                d_weights = mods.undropped(words, b, h, m, n, upstream @ values.T) - deltas[row, h, m][:, None]
                d_scores = mods.gradients(weights, d_weights, qk, extras, b, h, m, n).astype(q.dtype)
                d_values += mods.dropped(words, b, h, m, n, weights).astype(q.dtype).T @ upstream
                if dq_sum is not None:
                    tile.atomic_add(dq_sums.at[row, h, m, :], d_scores @ keys)
                d_keys += d_scores.T @ queries
        dks[row, part, n, :] = d_keys * mods.scale
        dvs[row, part, n, :] = d_values if words is None else d_values * mods.boost


def _mark_large(redo: tile.Array, head: Any, lse: Any) -> None:
    for flag in 0, 1 + head:
        tile.store(redo, tile.full(lse.shape, flag), 1, mask=abs(lse) > LARGE)


@tile.kernel
def flash_bwd_dq(
    q: tile.Array,
    k: tile.Array,
    v: tile.Array,
    mask: Any,
    extras: Any,
    q_offsets: Any,
    k_offsets: Any,
    max_len: Any,
    d_out: tile.Array,
    lse: tile.Array,
    delta: tile.Array,
    dq: tile.Array,
    redo: tile.Array,
    mods: tile.Const[MaskAndScoreMod],
    group: tile.Const[int] = 1,
    BM: tile.Const[int] = tile.auto,
    BN: tile.Const[int] = tile.auto,
    words: Any = None,
    blocks: Any = None,
) -> None:
    """A grid iteration owns a tile of queries with its `dq`. It marks the heads whose scores are too large."""
    B, H, L, D = q.shape
    packed = q_offsets is not None
    for b, h, m in tile.grid(q_offsets.shape[0] - 1 if packed else B, H, tile.tiles(max_len if packed else L, BM)):
        qs, d_outs, lses, deltas, dqs = sequence(q_offsets, b, q, d_out, lse, delta, dq)
        ks, vs = sequence(k_offsets, b, k, v)
        row, shift = (0, ks.shape[2] - qs.shape[2]) if packed else (b, 0)
        start, stop, dense = mods.visited_keys(mask, b, h, m, shift, qs.shape[2] if packed else None, ks.shape[2], BN)
        queries, upstream, row_lse, row_delta = (
            qs[row, h, m, :],
            d_outs[row, h, m, :],
            lses[row, h, m],
            deltas[row, h, m],
        )
        d_queries = tile.zeros((BM, D), tile.float32)
        steps, at = visit(blocks, tile.tiles(start, stop, BN), mods.block, b, h, m, BN, ks.shape[2])
        for step in steps:
            n, is_whole = at(step)
            keys = ks[row, h // group, n, :]
            qk = queries @ keys.T
            scores, factor = mods.scores(qk, mask, extras, b, h, m, n, dense)
            keep = is_whole | mods.exists(n, ks.shape[2], dense)[None, :] & mods.sees(m, n, shift)
            weights = tile.where(keep, tile.exp2(scores * factor - row_lse[:, None]), 0.0)
            d_weights = mods.undropped(words, b, h, m, n, upstream @ vs[row, h // group, n, :].T) - row_delta[:, None]
            d_queries += mods.gradients(weights, d_weights, qk, extras, b, h, m, n).astype(q.dtype) @ keys
        dqs[row, h, m, :] = d_queries * mods.scale
        _mark_large(redo, (row * H + h) // group, row_lse)


@tile.kernel
def flash_bwd_postprocess(
    dq_sum: tile.Array,
    scale: float,
    lse: tile.Array,
    dq: tile.Array,
    redo: tile.Array,
    group: tile.Const[int] = 1,
    BM: tile.Const[int] = 32,
) -> None:
    """Scale the sums, round them to the type of `dq`, and mark the heads whose scores are too large for `flash_bwd`."""
    B, H, L, _ = dq.shape
    for b, h, m in tile.grid(B, H, tile.tiles(L, BM)):
        rows = lse[b, h, m]
        dq[b, h, m, :] = dq_sum[b, h, m, :] * scale
        _mark_large(redo, b * (H // group) + h // group, rows)


@tile.kernel
def flash_bwd_sum_parts(
    partials: tuple[tile.Array, ...], sums: tuple[tile.Array, ...], BN: tile.Const[int] = 16
) -> None:
    """For `dk` and `dv`, each head of `sums` gets the sum of as many neighbouring heads of `partials`."""
    B, G, S, _ = sums[0].shape
    parts = partials[0].shape[1] // max(G, 1)
    for b, g, n in tile.grid(B, G, tile.tiles(S, BN)):
        dk, dv = (tile.zeros((BN, each.shape[3]), tile.float32) for each in sums)
        for part in range(g * parts, (g + 1) * parts):
            dk, dv = dk + partials[0][b, part, n, :], dv + partials[1][b, part, n, :]
        sums[0][b, g, n, :], sums[1][b, g, n, :] = dk, dv


@functools.lru_cache(1024)
def balancing_parts(heads: int, group: int, queries: int, keys: int, causal: bool, sm_count: int) -> tuple[int, int]:
    """The `parts` of `flash_bwd` that finish soonest, for `heads` KV heads in all. Costs are counted in queries."""

    def cost(parts: tuple[int, int]) -> float:
        count = math.prod(parts)
        waves, longest = heads * count * math.ceil(keys / 128) / sm_count, group * queries / count + _TILE_COST
        busiest = (
            max(waves * (longest + _TILE_COST) / 2 + longest / 8, longest) if causal else math.ceil(waves) * longest
        )
        return busiest + (count > 1) * (_SUM_COST + _PARTIAL_COST * heads * count * keys)

    options = [(count, 1) for count in range(1, group + 1) if group % count == 0]
    return min([*options, *((group, count) for count in (2, 4, 8))], key=cost)
