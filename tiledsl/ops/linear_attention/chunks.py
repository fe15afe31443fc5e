"""What each chunk of tokens can compute without the state, and so in parallel. Arrays are (batch, tokens, heads, ...).

Under the delta rule, each update `u = beta * (v - k @ S)` depends on the earlier ones of its chunk through a triangular
system that does not involve the state. These kernels invert it, which leaves the scan a few dots for each chunk.

Where keys are alike, those dots sum many terms that nearly cancel and are all rounded alike. Where `beta` is near 2,
nothing damps an error. Such tokens are marked as fragile, and `recurrent.py` recomputes their heads.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import tiledsl as tile
from tiledsl.ops.attention.online_softmax import LOG2_E

CHUNK, LEVELS = 64, 6
FORGET_ALL = -88.0
"""A gate whose `exp` is zero already. A lower one would only cost the sums their precision."""
MAX_SIMILARITY = 6.0
"""The greatest sum over a chunk of a key's squared, decayed dot products with earlier keys, times its `beta`."""
MAX_BETA, MIN_FORGETTING = 1.5, -0.25
"""A `beta` above the first is safe only in a chunk whose gates sum to less than the second."""


class Chunks(NamedTuple):
    """Each is (batch, heads, chunks, ...). Decays are logarithms in base 2."""

    rates: Any
    """`beta`, in float32."""
    decays: Any
    """The running sum of the gates within a chunk. With a gate for each channel, the chunk's sum for each channel."""
    scores: Any
    """The decayed products of queries and keys."""
    inverse: Any
    """None without the delta rule."""
    fragile: Any
    decayed: Any
    """With a gate for each channel: queries and keys decayed from the chunk's start, and keys decayed to its end."""


def places() -> tuple[Any, Any]:
    return tile.arange(CHUNK, dtype=tile.int32)[:, None], tile.arange(CHUNK, dtype=tile.int32)[None, :]


def narrow(dtype: tile.DType) -> tile.DType:
    """For values of a small range, where float16 has more bits than bfloat16."""
    return dtype if dtype.bits > 16 else tile.float16


def in_base_2(gates: Any) -> Any:
    return tile.maximum(gates.astype(tile.float32), FORGET_ALL) * LOG2_E


def corners(level: Any) -> Any:
    """The pairs of a later and an earlier token that lie in the two halves of a block of `2 << level`."""
    row, column = places()
    return (row > column) & ((row ^ column) >> level == 1)


def kept_over(tokens: Any, gates: Any) -> Any:
    """For each row of the mask `tokens`, what each channel keeps over those. Sums of one sign do not cancel."""
    return tile.exp2(tokens.astype(gates.dtype) @ gates)


@tile.kernel
def level_masks(masks: tile.Array) -> None:
    """For each level, the tokens between each one and the middle of its block, and then the `corners`.

    A pair's decay is the product of what its two tokens keep to that middle. Each factor is at most 1, whereas
    `exp(G[t]) * exp(-G[s])` overflows where a channel forgets quickly.
    """
    for number in tile.grid(LEVELS):
        (row, column), level = places(), number.astype(tile.int32)
        masks[number, 0] = ((row ^ column) >> level == 0) & ((row >> level & 1 == 1) == (column <= row))
        masks[number, 1] = corners(level)


def _solve(chunks: Chunks, at: tuple[Any, ...], gram: Any, rate: Any, least_decay: Any) -> None:
    """Inverts the identity plus the part of `rate * gram` that is below the diagonal.

    Each step joins the inverses of neighbouring diagonal blocks. A power series would need as many dots, and would
    cancel badly when keys are alike.
    """
    is_undamped = (rate > MAX_BETA) & (least_decay > MIN_FORGETTING * LOG2_E)
    similarity = tile.sum(gram * gram, axis=1, keepdims=True) * rate
    chunks.fragile[at] = tile.where(is_undamped, math.inf, similarity)[:, 0]
    (row, column), below, dtype = places(), -gram * rate, narrow(chunks.inverse.dtype)
    inverse = tile.where(row == column, 1.0, tile.where(corners(0), below, 0.0))
    for level in tile.unroll(range(1, LEVELS)):
        blocks = inverse.astype(dtype)
        inverse += (blocks @ tile.where(corners(level), below, 0.0).astype(dtype)).astype(dtype) @ blocks
    chunks.inverse[at] = inverse


@tile.kernel(persistent=True)
def chunk_prepare(q: tile.Array, k: tile.Array, g: tile.Array, beta: tile.Array, scale: float, chunks: Chunks) -> None:
    B, T, H = beta.shape
    assert chunks.rates.shape[2] == tile.cdiv(T, CHUNK)
    for b, t, h in tile.grid(B, tile.tiles(T, CHUNK), H):
        at, shared = (b, h, t.number), h // (H // q.shape[2])
        keys, rate = k[b, t, shared, :], beta[b, t, h].astype(tile.float32)
        decay = tile.cumsum(in_base_2(g[b, t, h]), axis=0)
        between = tile.tril(tile.exp2(decay[:, None] - decay[None, :]))
        chunks.rates[at], chunks.decays[at] = rate, decay
        chunks.scores[at] = q[b, t, shared, :] @ keys.T * between * scale
        if chunks.inverse is None:
            chunks.fragile[at] = tile.zeros(CHUNK)
        else:
            _solve(chunks, at, keys @ keys.T * between, rate[:, None], decay[None, :][:, -1:])


@tile.kernel(warps=4, roles=1, stages=1, overlap=False)
def chunk_prepare_channels(
    q: tile.Array, k: tile.Array, g: tile.Array, beta: tile.Array, scale: float, chunks: Chunks,
    masks: tile.Array, BK: tile.Const[int] = 64,
) -> None:  # fmt: skip
    """For the delta rule with a gate for each channel."""
    B, T, H, K = g.shape
    assert chunks.rates.shape[2] == tile.cdiv(T, CHUNK)
    for b, t, h in tile.grid(B, tile.tiles(T, CHUNK), H):
        at, shared, (row, column) = (b, h, t.number), h // (H // q.shape[2]), places()
        scores, gram, least_decay = tile.zeros((CHUNK, CHUNK)), tile.zeros((CHUNK, CHUNK)), tile.full(BK, -math.inf)
        for c in tile.tiles(K, BK):
            queries, keys, exact = q[b, t, shared, c], k[b, t, shared, c], in_base_2(g[b, t, h, c])
            gates, total = exact.astype(narrow(q.dtype)), exact.sum(axis=0)
            chunks.decays[*at, c], least_decay = total, tile.maximum(least_decay, tile.where(c.valid, total, -math.inf))
            kept = kept_over(column <= row, gates)
            chunks.decayed[0][*at, :, c], chunks.decayed[1][*at, :, c] = queries * kept, keys * kept
            chunks.decayed[2][*at, :, c] = keys * kept_over(column > row, gates)
            scores += tile.where(row == column, queries @ keys.T, 0.0)
            gram += tile.where(row == column, keys @ keys.T, 0.0)
            for level in range(LEVELS):
                kept, is_own = kept_over(masks[level, 0], gates).astype(q.dtype), masks[level, 1].astype(tile.float32)
                near_keys = keys * kept
                scores, gram = scores + (queries * kept) @ near_keys.T * is_own, gram + near_keys @ near_keys.T * is_own
        chunks.rates[at] = rate = beta[b, t, h].astype(tile.float32)
        chunks.scores[at] = scores * scale
        _solve(chunks, at, gram, rate[:, None], least_decay.max())
