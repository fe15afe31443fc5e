"""The gradients of attention, in three kernels: `prepare`, `differentiate` and `finish`.

`redo` has a flag for each batch and head of keys, after one for whether any is set.
"""

from __future__ import annotations

from typing import Any

import tiledsl as tile
from tiledsl.ops.attention.masking import Rules
from tiledsl.ops.attention.offsets import sequence

LARGE = 256.0
"""A head that has a log-sum-exp beyond this, in base 2, is left to `careful.py`."""


@tile.kernel
def prepare(
    out: tile.Array,
    d_out: tile.Array,
    delta: tile.Array,
    dq_sum: tile.Array,
    redo: tile.Array,
    BM: tile.Const[int] = 32,
) -> None:
    """Take the dot product of each row of `out` with its gradient, and clear `dq_sum` and `redo`."""
    B, H, L, _ = out.shape
    for b, h, m in tile.grid(B, H, tile.tiles(L, BM)):
        delta[b, h, m] = tile.sum(out[b, h, m, :].astype(tile.float32) * d_out[b, h, m, :], axis=1)
        dq_sum[b, h, m, :] = 0.0
        if m.start == 0:
            redo[1 + b * H + h] = 0
            redo[0] = 0


@tile.kernel(overlap=False)  # five products in flight leave no registers for a second iteration
def differentiate(
    q: tile.Array,
    k: tile.Array,
    v: tile.Array,
    mask: Any,
    extras: Any,
    q_offsets: Any,
    k_offsets: Any,
    longest: Any,
    d_out: tile.Array,
    lse: tile.Array,
    delta: tile.Array,
    dq_sum: tile.Array,
    dk: tile.Array,
    dv: tile.Array,
    rules: tile.Const[Rules],
    group: tile.Const[int] = 1,
    BM: tile.Const[int] = 64,
    BN: tile.Const[int] = 128,
) -> None:
    """Each iteration owns some keys and their gradients, and all add to the gradients of the queries."""
    B, G, S, D = k.shape
    packed = k_offsets is not None
    for b, g, n in tile.grid(k_offsets.shape[0] - 1 if packed else B, G, tile.tiles(longest if packed else S, BN)):
        qs, d_outs, lses, deltas, dq_sums = sequence(q_offsets, b, q, d_out, lse, delta, dq_sum)
        ks, vs, dks, dvs = sequence(k_offsets, b, k, v, dk, dv)
        row, shift, length = b, 0, qs.shape[2]
        if packed:
            row, shift, length = 0, ks.shape[2] - length, length if n.start < ks.shape[2] else 0
        keys, values = ks[row, g, n, :], vs[row, g, n, :]
        d_keys, d_values = tile.zeros((BN, D), tile.float32), tile.zeros((BN, v.shape[3]), tile.float32)
        for h in range(g * group, (g + 1) * group) if group > 1 else (g,):
            for m in rules.queries(n, shift, length, BM):
                queries, upstream = qs[row, h, m, :], d_outs[row, h, m, :]
                keep = rules.sees(m, n, shift) & (True if rules.hides_end else n.index[None, :] < ks.shape[2])
                if rules.score_mod:  # Otherwise a query past the end has finite weights, and a gradient of zero.
                    keep = keep & m.valid[:, None]
                products = queries @ keys.T
                scores, factor = rules.scores(products, mask, extras, b, h, m, n)
                weights = tile.where(keep, tile.exp2(scores * factor - lses[row, h, m][:, None]), 0.0)
                d_weights = upstream @ values.T - deltas[row, h, m][:, None]
                d_scores = rules.gradients(weights, d_weights, products, extras, b, h, m, n).astype(q.dtype)
                d_values += weights.astype(q.dtype).T @ upstream
                tile.atomic_add(dq_sums.at[row, h, m, :], d_scores @ keys)
                d_keys += d_scores.T @ queries
        dks[row, g, n, :] = d_keys * rules.scale
        dvs[row, g, n, :] = d_values


@tile.kernel
def finish(
    dq_sum: tile.Array,
    scale: float,
    lse: tile.Array,
    dq: tile.Array,
    redo: tile.Array,
    group: tile.Const[int] = 1,
    BM: tile.Const[int] = 32,
) -> None:
    """Scale the sums, round them to the type of `dq`, and mark the heads whose scores are too large for all this."""
    B, H, L, _ = dq.shape
    for b, h, m in tile.grid(B, H, tile.tiles(L, BM)):
        is_large = abs(lse[b, h, m]) > LARGE
        dq[b, h, m, :] = dq_sum[b, h, m, :] * scale
        for flag in 0, 1 + b * (H // group) + h // group:
            tile.store(redo, tile.full(BM, flag), 1, mask=is_large)
