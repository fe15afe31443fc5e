"""The two scans over a head's chunks: of its state, and backwards of the state's gradient.

A grid iteration owns some columns of a state. Held transposed, they are always a left operand, in registers. What the
scans leave for `chunk_gradients` is transposed too: (batch, heads, chunks, value head dim, key head dim or CHUNK).
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import tiledsl as tile
from tiledsl.ops.linear_attention.chunks import CHUNK, Chunks


class _Chunk(NamedTuple):
    queries: Any
    reading_keys: Any
    writing_keys: Any
    kept: Any
    """What is still to be applied of the decay from the chunk's start to each token."""
    lasting: Any
    """The same, from each token to the chunk's end."""
    carried: Any
    """The decay over the whole chunk."""
    rate: Any


def _chunk(q: tile.Array, k: tile.Array, chunks: Chunks, b: Any, h: Any, t: tile.Span) -> _Chunk:
    at, shared = (b, h, t.number), h // (chunks.rates.shape[1] // q.shape[2])
    decay, rate = chunks.decays[at][None, :], chunks.rates[at][None, :]
    if chunks.decayed is not None:
        queries, reading, writing = (x[at] for x in chunks.decayed)
        return _Chunk(queries, reading, writing, 1.0, 1.0, tile.exp2(decay), rate)
    keys, last = k[b, t, shared, :], decay[0, -1]
    return _Chunk(q[b, t, shared, :], keys, keys, tile.exp2(decay), tile.exp2(last - decay), tile.exp2(last), rate)


@tile.kernel
def chunk_scan(
    q: tile.Array, k: tile.Array, v: tile.Array, skip: Any, scale: float, chunks: Chunks, initial: Any,
    out: tile.Array, final: Any, states: Any, all_updates: Any, BV: tile.Const[int] = 64,
) -> None:  # fmt: skip
    (B, T, H, V), K = v.shape, q.shape[3]
    assert chunks.rates.shape[2] == tile.cdiv(T, CHUNK)
    for b, h, d in tile.grid(B, H, tile.tiles(V, BV)):
        state = tile.zeros((BV, K), tile.float32) if initial is None else initial[b, h, :, d].T.astype(tile.float32)
        for t in tile.tiles(T, CHUNK):
            at, chunk = (b, h, t.number), _chunk(q, k, chunks, b, h, t)
            old_state, values = state.astype(q.dtype), v[b, t, h, d].T
            if chunks.inverse is None:
                updates = values * chunk.rate
                if q.dtype == tile.float16:  # The delta rule's own dots carry an overflow into the state.
                    state = tile.where(tile.isfinite(old_state), state, math.nan)
            else:
                errors = values - old_state @ chunk.reading_keys.T * chunk.kept
                updates = (errors * chunk.rate).astype(q.dtype) @ chunks.inverse[at].T
            read = old_state @ chunk.queries.T * (chunk.kept * scale)
            state = state * chunk.carried + (updates * chunk.lasting).astype(q.dtype) @ chunk.writing_keys
            if skip is not None:
                read += values * skip[h].astype(tile.float32)
            out[b, t, h, d] = (read + updates.astype(q.dtype) @ chunks.scores[at].T).T
            if states is not None:
                states[*at, d, :] = old_state
            if all_updates is not None:
                all_updates[*at, d, :] = updates
        # A NaN has then reached the earlier tokens of its chunk, or the state has outgrown `q`'s dtype.
        is_spoilt = ~tile.isfinite(state.sum(axis=1, keepdims=True))
        tile.store(chunks.fragile.at[b, h, 0, tile.zeros((BV, 1), tile.int32)], math.inf, mask=is_spoilt)
        if final is not None:
            final[b, h, :, d] = state.T


@tile.kernel(warps=4, overlap=False)
def chunk_scan_bwd(
    q: tile.Array, k: tile.Array, v: tile.Array, skip: Any, scale: float, chunks: Chunks, d_out: tile.Array,
    d_final: Any, dv: tile.Array, d_initial: Any, d_states: tile.Array, adjoints: Any, d_rates: tile.Array,
    d_skips: Any, BV: tile.Const[int] = 64,
) -> None:  # fmt: skip
    """An adjoint is the gradient of `beta * v`. `d_rates` and `d_skips` get partial sums."""
    (B, T, H, V), K = v.shape, q.shape[3]
    assert chunks.rates.shape[2] == tile.cdiv(T, CHUNK)
    for b, h, d in tile.grid(B, H, tile.tiles(V, BV)):
        d_state = tile.zeros((BV, K), tile.float32) if d_final is None else d_final[b, h, :, d].T.astype(tile.float32)
        d_skip = tile.zeros(BV)
        for t in reversed(tile.tiles(T, CHUNK)):
            at, chunk = (b, h, t.number), _chunk(q, k, chunks, b, h, t)
            later, upstream, values = d_state.astype(q.dtype), d_out[b, t, h, d].T, v[b, t, h, d].T
            adjoint = later @ chunk.writing_keys.T * chunk.lasting + upstream @ chunks.scores[at]
            d_state = d_state * chunk.carried + (upstream * (chunk.kept * scale)).astype(q.dtype) @ chunk.queries
            if chunks.inverse is not None:
                adjoint = adjoint.astype(q.dtype) @ chunks.inverse[at]
                d_state += (adjoint * (chunk.rate * -chunk.kept)).astype(q.dtype) @ chunk.reading_keys
                adjoints[*at, d, :] = adjoint
            d_values = adjoint * chunk.rate
            if skip is not None:
                d_values += upstream * skip[h].astype(tile.float32)
                d_skip += tile.sum(upstream.astype(tile.float32) * values, axis=1)
            d_states[*at, d, :], dv[b, t, h, d] = later, d_values.T
            d_rates[*at, d.number] = tile.sum(adjoint * values, axis=0)
        if d_skips is not None:
            d_skips[b, h, d] = d_skip
        if d_initial is not None:
            d_initial[b, h, :, d] = d_state.T
