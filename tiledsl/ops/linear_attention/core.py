"""The recurrence that all kinds of linear attention here share, as a pair of primitives. For each token and head:

    S = exp(g) * S;    S += outer(k, beta * (v - k @ S if delta else v));    out = scale * q @ S + skip * v

A state `S` is (key head dim, value head dim). Neighbouring heads may share their queries and keys.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, dtype_of, empty, reshape, sliced, strides_of
from tiledsl.integrations.autograd import Differentiable
from tiledsl.integrations.checks import HALVES
from tiledsl.integrations.hardware import count_sms
from tiledsl.integrations.launching import constrained, launch, launch_formula
from tiledsl.integrations.primitive import Launches, Split, Wanted, primitive
from tiledsl.ops.gemm.alignment import strided_copy
from tiledsl.ops.linear_attention.chunks import (
    CHUNK,
    LEVELS,
    Chunks,
    chunk_prepare,
    chunk_prepare_channels,
    level_masks,
    narrow,
)
from tiledsl.ops.linear_attention.gradients import (
    chunk_gradients,
    chunk_pair_gradients,
    chunk_sum_gates,
    sum_shared_heads,
)
from tiledsl.ops.linear_attention.recurrent import delta_rule_recurrent_bwd, linear_attention_recurrent
from tiledsl.ops.linear_attention.scans import chunk_scan, chunk_scan_bwd

_RECURRENT_STATE = 2**14
"""The elements of a state that `delta_rule_recurrent_bwd` holds at once."""


@tile.formula
def skip_gradient(partials: Tensor, skip: Tensor) -> Tensor:
    return partials.sum(axis=(0, 2)).astype(skip.dtype)


def _width(q: Tensor) -> int:
    """Of a tile of channels. float32 does not use the tensor cores."""
    return 64 if dtype_of(q) in HALVES else 16


def _kept_shapes(q: Tensor, v: Tensor, g: Tensor) -> list[tuple[int, ...]]:
    """Of `_KEPT`."""
    (batch, tokens, heads, values), keys = v.shape, q.shape[3]
    count, square = (tokens + CHUNK - 1) // CHUNK, (CHUNK, CHUNK)
    each = (values, keys), (values, CHUNK), (CHUNK,), (keys if len(g.shape) == 4 else CHUNK,), square, square, (CHUNK,)
    return [*((batch, heads, count, *shape) for shape in each), (batch, heads, 3, count, CHUNK, keys)]


def _unflattened(kept: Sequence[Tensor], shapes: list[tuple[int, ...]]) -> tuple[Tensor, Tensor, Chunks]:
    states, updates, *others, decayed = (
        x if x is None else reshape(x, *to) for x, to in zip(kept, shapes, strict=True)
    )
    parts = None if decayed is None else tuple(sliced(decayed, slice(None), slice(None), n) for n in range(3))
    return states, updates, Chunks._make([*others, parts])


def _masks(q: Tensor) -> Tensor:
    launch(level_masks, masks := empty(q, (LEVELS, 2, CHUNK, CHUNK), narrow(dtype_of(q))))
    return masks


_KEPT = "states", "updates", "rates", "decays", "scores", "inverse", "fragile", "decayed"


@primitive("out", "final", *_KEPT)
def linear_attention_forward(
    wanted: Wanted, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, skip: Tensor, initial: Tensor,
    scale: float, delta: bool, keep_state: bool,
) -> Launches:  # fmt: skip
    shapes, by_channel, trains = _kept_shapes(q, v, g), len(g.shape) == 4, any(wanted)

    def workspaces() -> list[Tensor]:
        """They are flat within a head, since torch would compile again for an axis of one chunk."""
        needed = trains, trains and delta, True, True, True, delta, True, by_channel
        dtypes = (tile.float32 if name in ("rates", "decays", "fragile") else None for name in _KEPT)
        each = zip(shapes, dtypes, needed, strict=True)
        return [empty(q, (*shape[:2], math.prod(shape[2:])), dtype) if need else None for shape, dtype, need in each]

    out, final, *kept = yield (
        empty(v),
        empty(q, (v.shape[0], v.shape[2], q.shape[3], v.shape[3]), tile.float32) if keep_state else None,
        *(workspaces() if trains else [None] * len(_KEPT)),
    )
    states, updates, chunks = _unflattened(kept if trains else workspaces(), shapes)
    if by_channel:
        launch(chunk_prepare_channels, q, k, g, beta, scale, chunks, _masks(q), _width(q))
    else:
        launch(chunk_prepare, q, k, g, beta, scale, chunks)
    launch(chunk_scan, q, k, v, skip, scale, chunks, initial, out, final, states, updates, _width(q))
    launch(linear_attention_recurrent, q, k, v, g, beta, skip, scale, chunks.fragile, initial, out, final, delta)


def _heads_to_sum(q: Tensor, group: int, iterations: int) -> int:
    """The most that an iteration of `chunk_gradients` can take while every SM still gets several."""
    return next(n for n in (8, 6, 4, 3, 2, 1) if n == 1 or (group % n == 0 and iterations >= 4 * n * count_sms(q)))


@primitive("dq", "dk", "dv", "dg", "dbeta", "dskip", "dinitial")
def linear_attention_backward(
    wanted: Wanted, dout: Tensor, dfinal: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor,
    skip: Tensor, initial: Tensor, states: Tensor, updates: Tensor, rates: Tensor, decays: Tensor, scores: Tensor,
    inverse: Tensor, fragile: Tensor, decayed: Tensor, scale: float, delta: bool,
) -> Launches:  # fmt: skip
    dq, dk, dv, dg, dbeta, dskip, dinitial = yield (
        *(empty(x) for x in (q, k, v, g, beta)),
        empty(skip) if wanted[5] else None,
        empty(initial) if wanted[6] else None,
    )
    if strides_of(dout)[-1] != 1:  # as is the gradient of a sum, which TMA cannot read
        launch(strided_copy, dout, dout := empty(dout), BM=8, BN=128)
    kept = states, updates, rates, decays, scores, inverse, fragile, decayed
    states, updates, chunks = _unflattened(kept, _kept_shapes(q, v, g))
    (batch, tokens, heads, values), (*_, groups, keys), each, width = v.shape, q.shape, states.shape[:3], _width(q)
    slices, columns = tile.cdiv(keys, width), tile.cdiv(values, width)
    d_rates = empty(q, (*each, columns + slices * delta, CHUNK), tile.float32)
    d_sums = empty(q, (*each, *((slices, CHUNK) if decayed is None else (CHUNK, keys))), tile.float32)
    d_skips = None if dskip is None else empty(q, (batch, heads, values), tile.float32)
    left: tuple[Any, ...] = empty(states), empty(updates) if delta else None
    launch(chunk_scan_bwd, q, k, v, skip, scale, chunks, dout, dfinal, dv, dinitial, *left, d_rates, d_skips, width)
    summed = 1 if delta else _heads_to_sum(q, heads // groups, batch * heads * each[2] * slices)
    wide = tile.bfloat16 if dtype_of(q) == tile.bfloat16 else tile.float32  # A part may leave float16's range.
    is_shared = heads > summed * groups
    partials = tuple(empty(q, (batch, tokens, heads // summed, keys), wide) if is_shared else x for x in (dq, dk))
    own_rates = sliced(d_rates, *[slice(None)] * 3, slice(columns, None)) if delta else None
    given = q, k, v, g, scale, chunks, dout, states, left[0], updates, left[1]
    d_pairs = None if decayed is None else (empty(chunks.scores), empty(chunks.scores))
    kernel = chunk_gradients if d_pairs is None else constrained(chunk_gradients, roles=1, stages=1)
    launch(kernel, *given, *partials, d_sums, own_rates, d_pairs, summed, width, width)
    if d_pairs is not None:
        launch(chunk_pair_gradients, q, k, g, chunks.rates, d_pairs, _masks(q), d_sums, *partials, dg, own_rates, width)
    launch(chunk_sum_gates, g, d_sums if d_pairs is None else None, d_rates, dg, dbeta)
    if delta:
        notes = empty(v, dtype=tile.float32), empty(g, dtype=tile.float32)
        inputs = q, k, v, g, beta, scale, chunks.fragile, initial, dout, dfinal
        held = min(int(values), _RECURRENT_STATE // max(int(keys), 128))
        launch(delta_rule_recurrent_bwd, *inputs, (*partials, dv, dg, dbeta), dinitial, notes, held)
    if is_shared:
        launch(sum_shared_heads, partials, (dq, dk))
    if dskip is not None:
        launch_formula(skip_gradient, [dskip], d_skips, skip)


def _splits(q: Tensor, parts: int) -> list[Split]:
    by_token, by_head = ("v", "g", "beta", "out"), ("initial", "final", *_KEPT)
    heads = dict.fromkeys(by_token, 2) | dict.fromkeys(by_head, 1) | {"skip": 0}
    shared = [heads | {"q": 2, "k": 2}] if q.shape[2] % parts == 0 else [heads] if q.shape[2] == 1 else []
    return [dict.fromkeys(("q", "k", *by_token, *by_head), 0), *shared]


linear_attention = Differentiable(linear_attention_forward, linear_attention_backward, splits=_splits)
