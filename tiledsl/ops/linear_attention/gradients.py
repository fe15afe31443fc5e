"""The gradients of queries, keys and gates. After the two scans, each chunk and each slice of channels is independent.

A key has two gradients: as what `writes` the state, and under the delta rule as what `reads` it, times `beta`.
The running sum of the gates scales what reads the state, and divides what writes it. So its gradient is
`q * dq + k * (beta * reads - writes)`, and that of a gate is the sum of this from its token to the chunk's end.
"""

from __future__ import annotations

from typing import Any

import tiledsl as tile
from tiledsl.ops.linear_attention.chunks import (
    CHUNK,
    FORGET_ALL,
    LEVELS,
    Chunks,
    in_base_2,
    kept_over,
    narrow,
    places,
)


def _unless_forgotten(gates: Any, gradient: Any) -> Any:
    """Where a gate forgets everything, the sum leaves only rounding, which a huge step would magnify."""
    return tile.where(gates <= FORGET_ALL, 0.0, gradient)


@tile.kernel(warps=4, overlap=False)
def chunk_gradients(
    q: tile.Array, k: tile.Array, v: tile.Array, g: tile.Array, scale: float, chunks: Chunks, d_out: tile.Array,
    states: tile.Array, d_states: tile.Array, all_updates: Any, adjoints: Any, dq: tile.Array, dk: tile.Array,
    d_gates: tile.Array, d_rates: Any, d_pairs: Any, heads: tile.Const[int],
    BK: tile.Const[int] = 64, BV: tile.Const[int] = 64,
) -> None:  # fmt: skip
    """A head of `dq` and `dk` sums so many `heads`. `d_rates` gets partial sums, and so does `d_gates`.

    With a gate for each channel, it sums no channels, and leaves the gradients of the pairs' products in `d_pairs`.
    """
    (B, T, H, V), K, dtype, is_delta = v.shape, q.shape[3], q.dtype, adjoints is not None
    assert chunks.rates.shape[2] == tile.cdiv(T, CHUNK)
    for b, t, part, c in tile.grid(B, tile.tiles(T, CHUNK), dq.shape[2], tile.tiles(K, BK)):
        shared, (row, column) = part * heads // (H // q.shape[2]), places()
        all_dq, all_dk = tile.zeros((CHUNK, BK)), tile.zeros((CHUNK, BK))
        for h in range(part * heads, (part + 1) * heads) if heads > 1 else (part,):
            at = b, h, t.number
            d_scores, d_gram = tile.zeros((CHUNK, CHUNK)), tile.zeros((CHUNK, CHUNK))
            d_queries, writes, reads = tile.zeros((CHUNK, BK)), tile.zeros((CHUNK, BK)), tile.zeros((CHUNK, BK))
            d_carried = tile.zeros(BK)
            for d in tile.tiles(V, BV) if int(V) > BV else (tile.span(0, BV),):
                upstream, state, d_state = d_out[b, t, h, d], states[*at, d, c], d_states[*at, d, c]
                updates = all_updates[*at, d, :].T if is_delta else v[b, t, h, d]
                d_scores, d_queries = d_scores + upstream @ updates.T, d_queries + upstream @ state
                writes += updates @ d_state
                if is_delta:
                    adjoint = adjoints[*at, d, :].T
                    d_gram, reads = d_gram + adjoint @ updates.T, reads + adjoint @ state
                d_carried += tile.sum(state.astype(tile.float32) * d_state, axis=0)
            if d_pairs is not None:
                d_pairs[0][tile.where(c.start == 0, b, -1), h, t.number] = d_scores * scale
                d_pairs[1][tile.where(c.start == 0, b, -1), h, t.number] = d_gram
            queries, keys, rate = q[b, t, shared, c], k[b, t, shared, c], chunks.rates[at]
            if not is_delta:
                d_scores, writes = d_scores * rate[None, :], writes * rate[:, None]
            if g.ndim == 3:
                decay = chunks.decays[at]
                last, between = chunks.decays[*at, CHUNK - 1], tile.exp2(decay[:, None] - decay[None, :])
                kept, writes = tile.exp2(decay)[:, None], writes * tile.exp2(last - decay)[:, None]
                d_last = tile.sum(writes * keys) + tile.sum(d_carried) * tile.exp2(last)
                # One rounding serves both dots, so that the diagonal cancels in the gates' gradient.
                pairs = tile.tril(d_scores * between * scale).astype(dtype)
                d_queries, writes = d_queries * (kept * scale) + pairs @ keys, writes + pairs.T @ queries
                if is_delta:
                    d_gram = tile.tril(d_gram * between, -1)
                    reads = reads * kept + d_gram.astype(dtype) @ keys
                    writes += (d_gram * -rate[:, None]).astype(dtype).T @ keys
                d_sums = tile.sum(
                    queries * d_queries - keys * (writes + rate[:, None] * reads if is_delta else writes), 1
                )
                d_gates[*at, c.number] = tile.where(row[:, 0] == CHUNK - 1, d_sums + d_last, d_sums)
            else:
                gates = in_base_2(g[b, t, h, c]).astype(narrow(dtype))
                writes *= kept_over(column > row, gates)
                d_last = tile.sum(writes * keys, axis=0) + d_carried * tile.exp2(chunks.decays[*at, c])
                kept = kept_over(column <= row, gates)
                d_queries, reads = d_queries * kept * scale, reads * kept
                d_sums = queries * d_queries - keys * (writes + rate[:, None] * reads)
                d_gates[*at, :, c] = tile.where(row == CHUNK - 1, d_sums + d_last, d_sums)
            if is_delta:
                d_rates[*at, c.number] = -tile.sum(reads * keys, axis=1)
                writes -= rate[:, None] * reads
            all_dq, all_dk = (all_dq + d_queries, all_dk + writes) if heads > 1 else (d_queries, writes)
        dq[b, t, part, c], dk[b, t, part, c] = all_dq, all_dk


@tile.kernel(warps=4, roles=1, stages=1, overlap=False)
def chunk_pair_gradients(
    q: tile.Array, k: tile.Array, g: tile.Array, rates: tile.Array, d_pairs: Any, masks: tile.Array, d_sums: tile.Array,
    dq: tile.Array, dk: tile.Array, dg: tile.Array, d_rates: tile.Array, BK: tile.Const[int] = 64,
) -> None:  # fmt: skip
    """With a gate for each channel, this adds what the pairs within a chunk give, and finishes `dg` from `d_sums`."""
    (B, T, H, K), dtype = g.shape, q.dtype
    for b, t, h, c in tile.grid(B, tile.tiles(T, CHUNK), H, tile.tiles(K, BK)):
        at, shared, (row, column) = (b, h, t.number), h // (H // q.shape[2]), places()
        gates, rate = in_base_2(g[b, t, h, c]).astype(masks.dtype), rates[at][:, None]
        queries, keys, d_scores, d_gram = q[b, t, shared, c], k[b, t, shared, c], d_pairs[0][at], d_pairs[1][at]
        d_queries, reads, writes = tile.zeros((CHUNK, BK)), tile.zeros((CHUNK, BK)), tile.zeros((CHUNK, BK))
        for level in range(LEVELS):
            kept, is_own = kept_over(masks[level, 0], gates), masks[level, 1].astype(dtype)
            near_keys = keys * kept.astype(dtype)
            d_queries, reads = (
                d_queries + (d_scores * is_own) @ near_keys * kept,
                reads + (d_gram * is_own) @ near_keys * kept,
            )
        own = tile.sum(tile.where(row == column, d_scores, 0), axis=1, keepdims=True)
        dq[b, t, h, c] += d_queries + own * keys
        d_rates[*at, c.number] -= tile.sum(reads * keys, axis=1)
        d_keys, sums = (own * queries - rate * reads).astype(dk.dtype), queries * d_queries - keys * (rate * reads)
        d_scores, d_gram = d_pairs[0][at].T, (d_pairs[1][at].T * -rate.T).astype(dtype)
        for level in range(LEVELS):
            kept, is_own = kept_over(masks[level, 0], gates), masks[level, 1].T.astype(dtype)
            near = kept.astype(dtype)
            writes += ((d_scores * is_own) @ (queries * near) + (d_gram * is_own) @ (keys * near)) * kept
        dk[b, t, h, c] += d_keys + writes
        total = tile.cumsum(d_sums[b, h, t.number, :, c] + sums - keys * writes, axis=0, reverse=True)
        dg[b, t, h, c] = _unless_forgotten(g[b, t, h, c], total)


@tile.kernel
def chunk_sum_gates(
    g: tile.Array, d_sums: Any, d_rates: tile.Array, dg: tile.Array, dbeta: tile.Array, BH: tile.Const[int] = 8
) -> None:
    """The partial sums are (batch, heads, chunks, parts, CHUNK)."""
    B, T, H = dbeta.shape
    for b, t, h in tile.grid(B, tile.tiles(T, CHUNK), tile.tiles(H, BH)):
        dbeta[b, t, h] = d_rates[b, h, t.number, :, :].sum(axis=1).T
        if d_sums is not None:
            total = tile.cumsum(d_sums[b, h, t.number, :, :].sum(axis=1), axis=1, reverse=True).T
            dg[b, t, h] = _unless_forgotten(g[b, t, h], total)


@tile.kernel
def sum_shared_heads(partials: Any, sums: Any, BT: tile.Const[int] = 16) -> None:
    """For `dq` and `dk`, each head of `sums` gets the sum of as many neighbouring heads of `partials`."""
    B, T, G, K = sums[0].shape
    parts = partials[0].shape[2] // max(G, 1)
    for b, t, group in tile.grid(B, tile.tiles(T, BT), G):
        dq, dk = tile.zeros((BT, K)), tile.zeros((BT, K))
        for part in range(group * parts, (group + 1) * parts):
            dq, dk = dq + partials[0][b, t, part, :], dk + partials[1][b, t, part, :]
        sums[0][b, t, group, :], sums[1][b, t, group, :] = dq, dk
