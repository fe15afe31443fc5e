"""Linear attention with a gated delta rule, a chunk of tokens at a time.

For each token, a head's state `S` of shape (key head dim, value head dim) changes and is read:

    S = exp(g) * S;    S += outer(k, beta * (v - k @ S));    out = scale * q @ S

Within a chunk, each correction `u = beta * (v - k @ S)` depends on the earlier ones through a triangular system that
does not involve the state. So `delta_rule_chunk_solve` inverts all those systems in parallel, and leaves
`delta_rule_chunk_scan` a few dots for each chunk. Arrays are (batch, tokens, heads, ...).

Where keys are alike, those dots sum many terms that nearly cancel and are all rounded alike. Where `beta` is near 2,
nothing damps an error. The first kernel marks such tokens, and `delta_rule_recurrent` recomputes their heads.
"""

from __future__ import annotations

import math
from typing import Any

import tiledsl as tile
from tiledsl.ops.attention.online_softmax import LOG2_E

CHUNK = 64
FORGET_ALL = -88.0
"""A gate whose `exp` is zero already. A lower one would only cost the sums their precision."""
MAX_SIMILARITY = 6.0
"""The greatest sum over a chunk of a key's squared, decayed dot products with earlier keys, times its `beta`."""
MAX_BETA, MIN_FORGETTING = 1.5, -0.25
"""A `beta` above the first is safe only in a chunk whose gates sum to less than the second."""


def _inverse(below: tile.Tile, dtype: tile.DType) -> Any:
    """Of the identity plus the part of `below` that is below the diagonal.

    Each step joins the inverses of neighbouring diagonal blocks. A power series would need as many dots, and would
    cancel badly when keys are alike.
    """
    row, column = tile.arange(CHUNK, dtype=tile.int32)[:, None], tile.arange(CHUNK, dtype=tile.int32)[None, :]

    def corners(size: int) -> Any:
        return tile.where((row > column) & ((row ^ column) // size == 1), -below, 0.0)

    inverse = tile.where(row == column, 1.0, corners(1))
    for size in (2, 4, 8, 16, 32):
        blocks = inverse.astype(dtype)
        inverse += (blocks @ corners(size).astype(dtype)).astype(dtype) @ blocks
    return inverse


@tile.kernel(persistent=True)
def delta_rule_chunk_solve(
    q: tile.Array,
    k: tile.Array,
    g: tile.Array,
    beta: tile.Array,
    scale: float,
    decays: tile.Array,
    solved: tile.Array,
    scores: tile.Array,
    fragile: tile.Array,
) -> None:
    """The outputs are (batch, heads, chunks, CHUNK, ...). `decays` is the sum of `g` within each chunk.

    `fragile` is over `MAX_SIMILARITY` for the tokens that `delta_rule_chunk_scan` would get wrong.
    """
    B, T, H, _ = q.shape
    assert decays.shape[2] == tile.cdiv(T, CHUNK)
    for b, t, h in tile.grid(B, tile.tiles(T, CHUNK), H):
        keys, rate = k[b, t, h, :], beta[b, t, h].astype(tile.float32)
        decay = tile.cumsum(tile.maximum(g[b, t, h].astype(tile.float32), FORGET_ALL) * LOG2_E, axis=0)
        between = tile.tril(tile.exp2(decay[:, None] - decay[None, :]))
        decays[b, h, t.number] = decay * (1 / LOG2_E)
        scores[b, h, t.number] = q[b, t, h, :] @ keys.T * between * scale
        gram = keys @ keys.T * between
        is_undamped = (rate[:, None] > MAX_BETA) & (decay[None, :][:, -1:] > MIN_FORGETTING * LOG2_E)
        similarity = tile.sum(gram * gram, axis=1, keepdims=True) * rate[:, None]
        fragile[b, h, t.number] = tile.where(is_undamped, math.inf, similarity)[:, 0]
        # The inverse's elements are about 1 at most, so float16 has the range, and more bits than bfloat16.
        inverse = _inverse(gram * rate[:, None], q.dtype if q.dtype.bits > 16 else tile.float16)
        solved[b, h, t.number] = inverse * rate[None, :]


@tile.kernel
def delta_rule_chunk_scan(
    q: tile.Array,
    k: tile.Array,
    v: tile.Array,
    scale: float,
    decays: tile.Array,
    solved: tile.Array,
    scores: tile.Array,
    fragile: tile.Array,
    initial: Any,
    out: tile.Array,
    final: Any,
    BV: tile.Const[int] = 64,
) -> None:
    """A grid iteration owns some columns of a state. Held transposed, they are always a left operand, in registers."""
    B, T, H, K = q.shape
    assert decays.shape[2] == tile.cdiv(T, CHUNK)
    for b, h, d in tile.grid(B, H, tile.tiles(v.shape[3], BV)):
        state = tile.zeros((BV, K), tile.float32) if initial is None else initial[b, h, :, d].T.astype(tile.float32)
        for t in tile.tiles(T, CHUNK):
            keys, old_state = k[b, t, h, :], state.astype(q.dtype)
            decay = decays[b, h, t.number][None, :]
            kept, last = tile.exp(decay, approx=True), decay[0, -1]
            errors = v[b, t, h, d].T - old_state @ keys.T * kept
            read = old_state @ q[b, t, h, :].T
            updates = errors.astype(q.dtype) @ solved[b, h, t.number].T
            lasting = updates * tile.exp(last - decay, approx=True)
            state = state * tile.exp(last) + lasting.astype(q.dtype) @ keys
            out[b, t, h, d] = (read * (kept * scale) + updates.astype(q.dtype) @ scores[b, h, t.number].T).T
        # A NaN has then reached the earlier tokens of its chunk, or the state has outgrown `q`'s dtype.
        is_spoilt = ~tile.isfinite(state.sum(axis=1, keepdims=True))
        tile.store(fragile.at[b, h, 0, tile.zeros((BV, 1), tile.int32)], math.inf, mask=is_spoilt)
        if final is not None:
            final[b, h, :, d] = state.T


@tile.kernel
def delta_rule_recurrent(
    q: tile.Array,
    k: tile.Array,
    v: tile.Array,
    g: tile.Array,
    beta: tile.Array,
    scale: float,
    fragile: tile.Array,
    initial: Any,
    out: tile.Array,
    final: Any,
    BV: tile.Const[int] = 32,
) -> None:
    """The recurrence itself, in float32, for the heads that have a `fragile` token."""
    B, T, H, K = q.shape
    for b, h, d in tile.grid(B, H, tile.tiles(v.shape[3], BV)):
        marks = tile.zeros((128, CHUNK), tile.bool_)
        for c in tile.tiles(fragile.shape[2], 128):
            marks = marks | (fragile[b, h, c] > MAX_SIMILARITY)
        if not marks.any():
            continue
        state = tile.zeros((BV, K), tile.float32) if initial is None else initial[b, h, :, d].T.astype(tile.float32)
        for t in range(T):
            key = k[b, t, h, :].astype(tile.float32)
            state *= tile.exp(g[b, t, h].astype(tile.float32))
            state += (beta[b, t, h] * (v[b, t, h, d] - tile.sum(state * key, axis=1)))[:, None] * key
            out[b, t, h, d] = tile.sum(state * q[b, t, h, :], axis=1) * scale
        if final is not None:
            final[b, h, :, d] = state.T
