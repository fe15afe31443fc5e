"""Flash attention's backward pass for scores of any size, in two kernels without atomics: `dq`, then `dk` and `dv`.

`flash_bwd` rebuilds weights from the log-sum-exp, which loses the logarithm of the row sum beside a large row max.
It also takes `delta` from the rounded result, so a weight near 1 is left a gradient that large keys magnify. These
kernels use neither. They take twice the dots, and must have the same tiles, so that they get the same scores.

`redo`, if given, limits them to the heads that the usual kernels have marked. They have no replicas, since the
verifier takes half a minute to give up on those in this nest of loops.
"""

from __future__ import annotations

import math
from typing import Any

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, dtype_of
from tiledsl.integrations.hardware import has_wgmma, shared_bytes
from tiledsl.ops.attention.block_masks import visit
from tiledsl.ops.attention.heads import row_bytes
from tiledsl.ops.attention.masking import MaskAndScoreMod
from tiledsl.ops.attention.offsets import sequence
from tiledsl.ops.attention.online_softmax import LOWEST, divisor


def exact_weights(scores: Any, row_max: Any, factor: float) -> Any:
    """An `fma` cannot be fused with a multiplication that made the scores, so the row max cancels exactly."""
    return tile.exp2(tile.minimum(tile.fma(scores, 0.5, row_max * -0.5) * (2 * factor), 0.0))


def _blocks(count: Any, redo: Any, sm_count: Any) -> Any:
    """There is seldom anything to redo, and a small grid finds that out soonest."""
    return count if redo is None else tile.minimum(count, sm_count)


def _stop(count: Any, redo: Any) -> Any:
    return count if redo is None else tile.where(redo[0] != 0, count, 0)


@tile.kernel(overlap=False, replicas=1)
def flash_bwd_exact_dq(
    q: tile.Array,
    k: tile.Array,
    v: tile.Array,
    mask: Any,
    extras: Any,
    q_offsets: Any,
    k_offsets: Any,
    max_len: Any,
    d_out: tile.Array,
    redo: Any,
    sm_count: int,
    stats: Any,
    dq: tile.Array,
    mods: tile.Const[MaskAndScoreMod],
    group: tile.Const[int] = 1,
    BM: tile.Const[int] = 64,
    BN: tile.Const[int] = 64,
    words: Any = None,
    blocks: Any = None,
    sinks: Any = None,
    d_lse: Any = None,
) -> None:
    """`stats` gets the row max, the reciprocal of the row sum, and `delta`: the weighted mean of `d_weights`."""
    B, H, L, D = q.shape
    packed = q_offsets is not None
    tiles = tile.cdiv(max_len if packed else L, BM)
    count = (q_offsets.shape[0] - 1 if packed else B) * H * tiles
    ctas = _blocks(count, redo, sm_count)
    for cta in tile.grid(ctas):
        for i in range(cta, _stop(count, redo), ctas):
            b, h, start = i // tiles // H, i // tiles % H, (tiles - 1 - i % tiles) * BM
            qs, d_outs, dqs, d_lses, maxes, inv_sums, deltas = sequence(q_offsets, b, q, d_out, dq, d_lse, *stats)
            ks, vs = sequence(k_offsets, b, k, v)
            row, shift = (0, ks.shape[2] - qs.shape[2]) if packed else (b, 0)
            if start >= qs.shape[2] or (redo is not None and redo[1 + (row * H + h) // group] == 0):
                continue
            m = tile.span(start, BM, qs.shape[2])
            queries, upstream = qs[row, h, m, :], d_outs[row, h, m, :]
            row_max, row_sum, delta = tile.full((BM, 1), LOWEST), tile.zeros((BM, 1)), tile.zeros((BM, 1))
            if sink := mods.sink(sinks, h, mask):
                row_max = tile.maximum(row_max, sink[0])
                row_sum = exact_weights(sink[0], row_max, sink[1])
            spans = tile.tiles(*mods.key_range(m, shift, ks.shape[2], BN), BN)
            steps, at = visit(blocks, spans, mods.block, b, h, m, BN, ks.shape[2])
            for step in steps:
                n, _ = at(step)
                scores, factor = mods.scores(queries @ ks[row, h // group, n, :].T, mask, extras, b, h, m, n)
                scores = tile.where(n.valid[None, :] & mods.sees(m, n, shift), scores, -math.inf)
                old_max, row_max = row_max, tile.maximum(row_max, tile.max(scores, axis=1, keepdims=True))
                weights, rescale = exact_weights(scores, row_max, factor), exact_weights(old_max, row_max, factor)
                d_weights = mods.undropped(words, b, h, m, n, upstream @ vs[row, h // group, n, :].T)
                row_sum = row_sum * rescale + tile.sum(weights, axis=1, keepdims=True)
                delta = delta * rescale + tile.sum(weights * d_weights, axis=1, keepdims=True)
            inv_sum, delta = 1 / divisor(row_sum), delta / divisor(row_sum)
            if d_lse is not None:
                delta -= d_lses[row, h, m][:, None]
            maxes[row, h, m], inv_sums[row, h, m], deltas[row, h, m] = row_max[:, 0], inv_sum[:, 0], delta[:, 0]
            d_queries = tile.zeros((BM, D), tile.float32)
            for step in steps:
                n, _ = at(step)
                keys = ks[row, h // group, n, :]
                qk = queries @ keys.T
                scores, factor = mods.scores(qk, mask, extras, b, h, m, n)
                weights = tile.where(
                    n.valid[None, :] & mods.sees(m, n, shift), exact_weights(scores, row_max, factor), 0.0
                )
                d_weights = mods.undropped(words, b, h, m, n, upstream @ vs[row, h // group, n, :].T) - delta
                d_scores = mods.gradients(weights * inv_sum, d_weights, qk, extras, b, h, m, n)
                narrow = d_scores.astype(q.dtype)
                d_queries += narrow @ keys
                if q.dtype.bits < 32:  # A row sums to zero, and must still cancel what large keys have in common.
                    d_queries += (d_scores - narrow).astype(q.dtype) @ keys
            dqs[row, h, m, :] = d_queries * mods.scale


@tile.kernel(overlap=False, replicas=1)
def flash_bwd_exact_dkdv(
    q: tile.Array,
    k: tile.Array,
    v: tile.Array,
    mask: Any,
    extras: Any,
    q_offsets: Any,
    k_offsets: Any,
    max_len: Any,
    d_out: tile.Array,
    redo: Any,
    sm_count: int,
    stats: Any,
    dk: tile.Array,
    dv: tile.Array,
    mods: tile.Const[MaskAndScoreMod],
    group: tile.Const[int] = 1,
    BM: tile.Const[int] = 64,
    BN: tile.Const[int] = 64,
    words: Any = None,
    blocks: Any = None,
) -> None:
    B, G, S, D = k.shape
    packed = k_offsets is not None
    tiles = tile.cdiv(max_len if packed else S, BN)
    count = (k_offsets.shape[0] - 1 if packed else B) * G * tiles
    ctas = _blocks(count, redo, sm_count)
    for cta in tile.grid(ctas):
        for i in range(cta, _stop(count, redo), ctas):
            b, g, start = i // tiles // G, i // tiles % G, i % tiles * BN
            qs, d_outs, *rows = sequence(q_offsets, b, q, d_out, *stats)
            ks, vs, dks, dvs = sequence(k_offsets, b, k, v, dk, dv)
            row, shift = (0, ks.shape[2] - qs.shape[2]) if packed else (b, 0)
            if start >= ks.shape[2] or (redo is not None and redo[1 + row * G + g] == 0):
                continue
            n = tile.span(start, BN, ks.shape[2])
            keys, values = ks[row, g, n, :], vs[row, g, n, :]
            d_keys, d_values = tile.zeros((BN, D), tile.float32), tile.zeros((BN, v.shape[3]), tile.float32)
            for h in range(g * group, (g + 1) * group) if group > 1 else (g,):
                spans = mods.query_tiles(n, shift, qs.shape[2], BM)
                steps, at = visit(blocks, spans, mods.block, b, h, n, BM, qs.shape[2])
                for step in steps:
                    m, _ = at(step)
                    queries, upstream = qs[row, h, m, :], d_outs[row, h, m, :]
                    row_max, inv_sum, delta = (x[row, h, m][:, None] for x in rows)
                    qk = queries @ keys.T
                    scores, factor = mods.scores(qk, mask, extras, b, h, m, n)
                    keep = m.valid[:, None] & mods.sees(m, n, shift)
                    weights = tile.where(keep, exact_weights(scores, row_max, factor) * inv_sum, 0.0)
                    d_weights = mods.undropped(words, b, h, m, n, upstream @ values.T) - delta
                    d_scores = mods.gradients(weights, d_weights, qk, extras, b, h, m, n)
                    d_values += mods.dropped(words, b, h, m, n, weights).astype(q.dtype).T @ upstream
                    d_keys += d_scores.astype(q.dtype).T @ queries
            dks[row, g, n, :] = d_keys * mods.scale
            dvs[row, g, n, :] = d_values if words is None else d_values * mods.boost


def exact_tiles(q: Tensor, v: Tensor) -> tuple[int, int]:
    """Halves the larger tile until shared memory holds Q, dO, K and V, and P and dS, with some room for barriers."""
    side = 64 if has_wgmma(q) else 32  # `mma.sync` needs registers for its operands too.
    BM, BN = (side, side) if dtype_of(q).bits == 16 else (16, 32)
    while 2 * (BM + BN) * row_bytes(q, v) + 2 * BM * BN * dtype_of(q).itemsize + 1024 > shared_bytes(q):
        BM, BN = (BM, BN // 2) if BN > BM else (BM // 2, BN)
    return BM, BN
