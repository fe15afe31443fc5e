"""The recurrence itself, token by token in float32, for the heads that have a fragile token."""

from __future__ import annotations

from typing import Any

import tiledsl as tile
from tiledsl.ops.linear_attention.chunks import CHUNK, MAX_SIMILARITY


@tile.function
def _is_fragile(fragile: tile.Array, b: Any, h: Any) -> Any:
    marks = tile.zeros((128, CHUNK), tile.bool_)
    for c in tile.tiles(fragile.shape[2], 128):
        marks = marks | (fragile[b, h, c] > MAX_SIMILARITY)
    return marks.any()


def _state(given: Any, b: Any, h: Any, d: tile.Span, K: Any) -> Any:
    return tile.zeros((d.size, K), tile.float32) if given is None else given[b, h, :, d].T.astype(tile.float32)


@tile.kernel
def linear_attention_recurrent(
    q: tile.Array, k: tile.Array, v: tile.Array, g: tile.Array, beta: tile.Array, skip: Any, scale: float,
    fragile: tile.Array, initial: Any, out: tile.Array, final: Any, delta: tile.Const[bool], BV: tile.Const[int] = 32,
) -> None:  # fmt: skip
    B, T, H, V = v.shape
    for b, h, d in tile.grid(B, H, tile.tiles(V, BV)):
        if not _is_fragile(fragile, b, h):
            continue
        state, shared = _state(initial, b, h, d, q.shape[3]), h // (H // q.shape[2])
        for t in range(T):
            key, value = k[b, t, shared, :].astype(tile.float32), v[b, t, h, d].astype(tile.float32)
            state *= tile.exp(g[b, t, h].astype(tile.float32))
            state += (beta[b, t, h] * (value - tile.sum(state * key, axis=1) if delta else value))[:, None] * key
            read = tile.sum(state * q[b, t, shared, :], axis=1) * scale
            out[b, t, h, d] = read if skip is None else read + value * skip[h]
        if final is not None:
            final[b, h, :, d] = state.T


@tile.kernel(warps=8)
def delta_rule_recurrent_bwd(
    q: tile.Array, k: tile.Array, v: tile.Array, g: tile.Array, beta: tile.Array, scale: float, fragile: tile.Array,
    initial: Any, d_out: tile.Array, d_final: Any, gradients: Any, d_initial: Any, notes: Any, BV: tile.Const[int],
) -> None:  # fmt: skip
    """Three sweeps need no state but their own: one finds the updates, one their adjoints, and one the rest.

    `notes` has two arrays of float32 for the sweeps to pass on, like `v` and like `g`.
    """
    (B, T, H, V), K, (dq, dk, dv, dg, dbeta) = v.shape, q.shape[3], gradients

    def token(b: Any, t: Any, h: Any) -> tuple[Any, ...]:
        given = *(x[b, t, h // (H // q.shape[2])] for x in (q, k)), g[b, t, h], beta[b, t, h]
        query, key, gate, rate = (x.astype(tile.float32) for x in given)
        return query, key, tile.exp(gate), rate

    def by_gate(x: Any) -> Any:
        return x if g.ndim == 4 else x.sum()

    for b, h in tile.grid(B, H):
        if not _is_fragile(fragile, b, h):
            continue
        for d in tile.tiles(V, BV):
            state = _state(initial, b, h, d, K)
            for t in range(T):
                _, key, kept, rate = token(b, t, h)
                state *= kept
                notes[0][b, t, h, d] = update = rate * (v[b, t, h, d] - tile.sum(state * key, axis=1))
                state += update[:, None] * key
            d_state = _state(d_final, b, h, d, K)
            for t in reversed(range(T)):
                query, key, kept, rate = token(b, t, h)
                d_state += d_out[b, t, h, d][:, None] * (query * scale)
                writes, adjoint = tile.sum(d_state * notes[0][b, t, h, d][:, None], 0), tile.sum(d_state * key, 1)
                dk[b, t, h] = writes + tile.where(d.start > 0, dk[b, t, h], 0)
                dv[b, t, h, d], notes[0][b, t, h, d], notes[1][b, t, h] = rate * adjoint, adjoint, by_gate(key * writes)
                d_state = (d_state - (rate * adjoint)[:, None] * key) * kept
            if d_initial is not None:
                d_initial[b, h, :, d] = d_state.T
            state = _state(initial, b, h, d, K)
            d_gate = by_gate(tile.sum(state * d_state, axis=0))
            for t in range(T):
                (query, key, kept, rate), adjoint = token(b, t, h), notes[0][b, t, h, d]
                state *= kept
                error, reads = v[b, t, h, d] - tile.sum(state * key, 1), tile.sum(state * adjoint[:, None], 0) * -rate
                state += (rate * error)[:, None] * key
                d_query = tile.sum(state * d_out[b, t, h, d][:, None], axis=0) * scale
                for x, term in (dq, d_query), (dg, d_gate), (dbeta, tile.sum(adjoint * error)):
                    x[b, t, h] = term + tile.where(d.start > 0, x[b, t, h], 0)
                dk[b, t, h] += reads
                d_gate -= by_gate(query * d_query + key * reads) - notes[1][b, t, h]
