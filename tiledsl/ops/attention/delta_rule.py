"""Linear attention with a gated delta rule, a chunk of tokens at a time.

For each token, a head's state `S` of shape (key depth, value depth) changes and is read:

    S = exp(g) * S;    S += outer(k, beta * (v - k @ S));    out = scale * q @ S

Within a chunk, each correction `u = beta * (v - k @ S)` depends on the earlier ones through a triangular system that
does not involve the state. So `solve_chunks` inverts all those systems in parallel, and leaves `carry_state` a few
products for each chunk. Arrays are (batch, tokens, heads, ...).

Where keys are alike, those products sum many terms that nearly cancel and are all rounded alike. Where `beta` is near
2, nothing damps an error. `solve_chunks` marks such tokens, and `step_tokens` does their heads again by the recurrence.
"""

from __future__ import annotations

import math
from typing import Any

import tiledsl as tile
from tiledsl.ops.attention.online_softmax import LOG2_E

CHUNK = 64
FORGET_ALL = -88.0
"""A gate whose `exp` is zero already. A lower one would only cost the sums their precision."""
MOST_ALIKE = 6.0
"""The greatest sum over a chunk of a key's squared, decayed products with earlier ones, times its `beta`."""
MOST_BETA, LEAST_FORGETTING = 1.5, -0.25
"""A greater `beta` needs a chunk whose gates sum to less than that."""


def _inverse(below: tile.Tile, dtype: tile.DType) -> Any:
    """Of the identity plus the part of `below` that is below the diagonal.

    Each step joins the inverses of neighbouring diagonal blocks. A power series would need as many products, and would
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
def solve_chunks(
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

    `fragile` is over `MOST_ALIKE` for the tokens that `carry_state` would get wrong.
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
        is_undamped = (rate[:, None] > MOST_BETA) & (decay[None, :][:, -1:] > LEAST_FORGETTING * LOG2_E)
        alike = tile.sum(gram * gram, axis=1, keepdims=True) * rate[:, None]
        fragile[b, h, t.number] = tile.where(is_undamped, math.inf, alike)[:, 0]
        # The inverse's elements are about 1 at most, so float16 has the range, and more bits than bfloat16.
        inverse = _inverse(gram * rate[:, None], q.dtype if q.dtype.bits > 16 else tile.float16)
        solved[b, h, t.number] = inverse * rate[None, :]


@tile.kernel
def carry_state(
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
    """Each iteration owns some columns of a state. Held transposed, they stay on the left of every product."""
    B, T, H, K = q.shape
    assert decays.shape[2] == tile.cdiv(T, CHUNK)
    for b, h, d in tile.grid(B, H, tile.tiles(v.shape[3], BV)):
        state = tile.zeros((BV, K), tile.float32) if initial is None else initial[b, h, :, d].T.astype(tile.float32)
        for t in tile.tiles(T, CHUNK):
            keys, before = k[b, t, h, :], state.astype(q.dtype)
            decay = decays[b, h, t.number][None, :]
            kept, last = tile.exp(decay, approx=True), decay[0, -1]
            errors = v[b, t, h, d].T - before @ keys.T * kept
            read = before @ q[b, t, h, :].T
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
def step_tokens(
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
            marks = marks | (fragile[b, h, c] > MOST_ALIKE)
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
