"""The gradients of attention for scores of any size, in two kernels without atomics: `by_queries` and then `by_keys`.

`backward.py` rebuilds weights from the log-sum-exp, which loses the logarithm of the row's sum beside a large row max.
It also takes `delta` from the rounded result, so a weight near 1 is left a gradient that large keys magnify. These
kernels use neither. They take twice the products, and must have the same tiles, so that they get the same scores.

`redo`, if given, limits them to the heads that `backward.finish` has marked. They have no replicas, since the
verifier takes half a minute to give up on those in this nest of loops.
"""

from __future__ import annotations

import math
from typing import Any

import tiledsl as tile
from tiledsl.ops.attention.masking import Rules
from tiledsl.ops.attention.offsets import sequence
from tiledsl.ops.attention.online_softmax import LOWEST, divisor


def _weights(scores: Any, peak: Any, factor: float) -> Any:
    """An `fma` cannot be fused with a product that made the scores, so the row max cancels exactly."""
    return tile.exp2(tile.minimum(tile.fma(scores, 0.5, peak * -0.5) * (2 * factor), 0.0))


def _blocks(count: Any, redo: Any, sm_count: Any) -> Any:
    """There is seldom anything to redo, which few blocks find out soonest."""
    return count if redo is None else tile.minimum(count, sm_count)


def _stop(count: Any, redo: Any) -> Any:
    return count if redo is None else tile.where(redo[0] != 0, count, 0)


@tile.kernel(overlap=False, replicas=1)
def by_queries(
    q: tile.Array,
    k: tile.Array,
    v: tile.Array,
    mask: Any,
    extras: Any,
    q_offsets: Any,
    k_offsets: Any,
    longest: Any,
    d_out: tile.Array,
    redo: Any,
    sm_count: int,
    stats: Any,
    dq: tile.Array,
    rules: tile.Const[Rules],
    group: tile.Const[int] = 1,
    BM: tile.Const[int] = 64,
    BN: tile.Const[int] = 64,
) -> None:
    """`stats` gets each row's max, the reciprocal of its sum of weights, and `delta`: the mean gradient of those."""
    B, H, L, D = q.shape
    packed = q_offsets is not None
    tiles = tile.cdiv(longest if packed else L, BM)
    count = (q_offsets.shape[0] - 1 if packed else B) * H * tiles
    blocks = _blocks(count, redo, sm_count)
    for block in tile.grid(blocks):
        for i in range(block, _stop(count, redo), blocks):
            b, h, start = i // tiles // H, i // tiles % H, (tiles - 1 - i % tiles) * BM
            qs, d_outs, dqs, peaks, inverses, deltas = sequence(q_offsets, b, q, d_out, dq, *stats)
            ks, vs = sequence(k_offsets, b, k, v)
            row, shift = (0, ks.shape[2] - qs.shape[2]) if packed else (b, 0)
            if start >= qs.shape[2] or (redo is not None and redo[1 + (row * H + h) // group] == 0):
                continue
            m = tile.span(start, BM, qs.shape[2])
            queries, upstream = qs[row, h, m, :], d_outs[row, h, m, :]
            peak, total, delta = tile.full((BM, 1), LOWEST), tile.zeros((BM, 1)), tile.zeros((BM, 1))
            for n in rules.keys(m, shift, ks.shape[2], BN):
                scores, factor = rules.scores(queries @ ks[row, h // group, n, :].T, mask, extras, b, h, m, n)
                scores = tile.where(n.valid[None, :] & rules.sees(m, n, shift), scores, -math.inf)
                before, peak = peak, tile.maximum(peak, tile.max(scores, axis=1, keepdims=True))
                weights, rescale = _weights(scores, peak, factor), _weights(before, peak, factor)
                d_weights = upstream @ vs[row, h // group, n, :].T
                total = total * rescale + tile.sum(weights, axis=1, keepdims=True)
                delta = delta * rescale + tile.sum(weights * d_weights, axis=1, keepdims=True)
            inverse, delta = 1 / divisor(total), delta / divisor(total)
            peaks[row, h, m], inverses[row, h, m], deltas[row, h, m] = peak[:, 0], inverse[:, 0], delta[:, 0]
            d_queries = tile.zeros((BM, D), tile.float32)
            for n in rules.keys(m, shift, ks.shape[2], BN):
                keys = ks[row, h // group, n, :]
                products = queries @ keys.T
                scores, factor = rules.scores(products, mask, extras, b, h, m, n)
                weights = tile.where(n.valid[None, :] & rules.sees(m, n, shift), _weights(scores, peak, factor), 0.0)
                d_weights = upstream @ vs[row, h // group, n, :].T - delta
                d_scores = rules.gradients(weights * inverse, d_weights, products, extras, b, h, m, n)
                narrow = d_scores.astype(q.dtype)
                d_queries += narrow @ keys
                if q.dtype.bits < 32:  # A row sums to zero, and must still cancel what large keys have in common.
                    d_queries += (d_scores - narrow).astype(q.dtype) @ keys
            dqs[row, h, m, :] = d_queries * rules.scale


@tile.kernel(overlap=False, replicas=1)
def by_keys(
    q: tile.Array,
    k: tile.Array,
    v: tile.Array,
    mask: Any,
    extras: Any,
    q_offsets: Any,
    k_offsets: Any,
    longest: Any,
    d_out: tile.Array,
    redo: Any,
    sm_count: int,
    stats: Any,
    dk: tile.Array,
    dv: tile.Array,
    rules: tile.Const[Rules],
    group: tile.Const[int] = 1,
    BM: tile.Const[int] = 64,
    BN: tile.Const[int] = 64,
) -> None:
    B, G, S, D = k.shape
    packed = k_offsets is not None
    tiles = tile.cdiv(longest if packed else S, BN)
    count = (k_offsets.shape[0] - 1 if packed else B) * G * tiles
    blocks = _blocks(count, redo, sm_count)
    for block in tile.grid(blocks):
        for i in range(block, _stop(count, redo), blocks):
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
                for m in rules.queries(n, shift, qs.shape[2], BM):
                    queries, upstream = qs[row, h, m, :], d_outs[row, h, m, :]
                    peak, inverse, delta = (x[row, h, m][:, None] for x in rows)
                    products = queries @ keys.T
                    scores, factor = rules.scores(products, mask, extras, b, h, m, n)
                    keep = m.valid[:, None] & rules.sees(m, n, shift)
                    weights = tile.where(keep, _weights(scores, peak, factor) * inverse, 0.0)
                    d_scores = rules.gradients(weights, upstream @ values.T - delta, products, extras, b, h, m, n)
                    d_values += weights.astype(q.dtype).T @ upstream
                    d_keys += d_scores.astype(q.dtype).T @ queries
            dks[row, g, n, :] = d_keys * rules.scale
            dvs[row, g, n, :] = d_values
