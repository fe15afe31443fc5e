"""Flash attention's backward pass: a main kernel between a preprocess and a postprocess.

`redo` marks the heads to recompute: element 0 says whether there is any, and a flag for each batch and KV head follows.
"""

from __future__ import annotations

from typing import Any

import tiledsl as tile
from tiledsl.ops.attention.masking import MaskAndScoreMod
from tiledsl.ops.attention.offsets import sequence

LARGE = 256.0
"""A head that has a log-sum-exp beyond this, in base 2, is left to `flash_bwd_exact.py`."""


@tile.kernel
def flash_bwd_preprocess(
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
    dq_sum: tile.Array,
    dk: tile.Array,
    dv: tile.Array,
    mods: tile.Const[MaskAndScoreMod],
    group: tile.Const[int] = 1,
    BM: tile.Const[int] = 64,
    BN: tile.Const[int] = 128,
) -> None:
    """A grid iteration owns a tile of keys with its `dk` and `dv`, and adds to `dq_sum` atomically.

    The dots' reads of shared memory bound it, so a deeper pipeline gains nothing.
    """
    B, G, S, D = k.shape
    packed = k_offsets is not None
    for b, g, n in tile.grid(k_offsets.shape[0] - 1 if packed else B, G, tile.tiles(max_len if packed else S, BN)):
        qs, d_outs, lses, deltas, dq_sums = sequence(q_offsets, b, q, d_out, lse, delta, dq_sum)
        ks, vs, dks, dvs = sequence(k_offsets, b, k, v, dk, dv)
        row, shift, length = b, 0, qs.shape[2]
        if packed:
            row, shift, length = 0, ks.shape[2] - length, length if n.start < ks.shape[2] else 0
        keys, values = ks[row, g, n, :], vs[row, g, n, :]
        d_keys, d_values = tile.zeros((BN, D), tile.float32), tile.zeros((BN, v.shape[3]), tile.float32)
        for h in range(g * group, (g + 1) * group) if group > 1 else (g,):
            for m in mods.query_tiles(n, shift, length, BM):
                queries, upstream = qs[row, h, m, :], d_outs[row, h, m, :]
                keep = mods.sees(m, n, shift) & (True if mods.hides_end else n.index[None, :] < ks.shape[2])
                if mods.score_mod:  # Otherwise a query past the end has finite weights, and a gradient of zero.
                    keep = keep & m.valid[:, None]
                qk = queries @ keys.T
                scores, factor = mods.scores(qk, mask, extras, b, h, m, n)
                weights = tile.where(keep, tile.exp2(scores * factor - lses[row, h, m][:, None]), 0.0)
                d_weights = upstream @ values.T - deltas[row, h, m][:, None]
                d_scores = mods.gradients(weights, d_weights, qk, extras, b, h, m, n).astype(q.dtype)
                d_values += weights.astype(q.dtype).T @ upstream
                tile.atomic_add(dq_sums.at[row, h, m, :], d_scores @ keys)
                d_keys += d_scores.T @ queries
        dks[row, g, n, :] = d_keys * mods.scale
        dvs[row, g, n, :] = d_values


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
        is_large = abs(lse[b, h, m]) > LARGE
        dq[b, h, m, :] = dq_sum[b, h, m, :] * scale
        for flag in 0, 1 + b * (H // group) + h // group:
            tile.store(redo, tile.full(BM, flag), 1, mask=is_large)
