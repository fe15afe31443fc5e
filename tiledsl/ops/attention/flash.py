"""Flash attention's forward and backward primitives: which kernels they launch."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import tiledsl as tile
from tiledsl.integrations.arrays import (
    Tensor,
    broadcast_to,
    clear,
    dtype_of,
    empty,
    empty_swapped,
    reshape,
    sliced,
    strides_of,
    swapaxes,
)
from tiledsl.integrations.autograd import Differentiable, is_deterministic, no_gradient
from tiledsl.integrations.checks import (
    HALVES,
    mutation_error,
)
from tiledsl.integrations.hardware import count_sms, has_wgmma
from tiledsl.integrations.launching import constrained, launch
from tiledsl.integrations.primitive import STACK, Launches, Split, Wanted, map_leaves, primitive
from tiledsl.ops.attention.block_masks import listed
from tiledsl.ops.attention.dropout import drawn
from tiledsl.ops.attention.flash_bwd import (
    balancing_parts,
    flash_bwd,
    flash_bwd_dq,
    flash_bwd_postprocess,
    flash_bwd_preprocess,
    flash_bwd_sum_parts,
)
from tiledsl.ops.attention.flash_bwd_exact import exact_tiles, flash_bwd_exact_dkdv, flash_bwd_exact_dq
from tiledsl.ops.attention.flash_bwd_extras import flash_bwd_dmask, flash_bwd_dsinks
from tiledsl.ops.attention.flash_fwd import flash_fwd
from tiledsl.ops.attention.key_masks import prepared
from tiledsl.ops.attention.masking import MaskAndScoreMod, score_mod_probe
from tiledsl.ops.attention.offsets import varlen_check_and_pad
from tiledsl.ops.attention.paged import DECODE_ROWS, decode
from tiledsl.ops.gemm.alignment import strided_copy, unrepeated

_FEW_TOKENS, _FEW_HEADS = 256, 32
"""Up to these, a backward pass costs little more than its launches."""
_SPARSITY = 4
"""A block mask is taken to keep one block in so many. Only the device knows."""
_ATOMIC_KEYS = {64: 3072, 128: 768}
"""By head dim, the keys that a query must see for atomic additions to `dq` to cost less than two more dots.

Other head dims pad the tile that is added, or leave registers for so few keys that the atomics saturate L2.
"""


class Scoring(NamedTuple):
    """A score function, with its derivative and the arguments of both."""

    score_mod: Callable[..., Any]
    score_grad: Callable[..., Any] | None
    extras: tuple[Any, ...]
    fingerprint: str | None = None
    """Of the Python values that the functions read when the forward pass was recorded."""

    def current_fingerprint(self) -> str:
        mods = MaskAndScoreMod(1.0, score_mod=self.score_mod, score_grad=self.score_grad)
        names = (f"N{number}" for number in itertools.count())
        try:
            text = score_mod_probe.trace("f32[B,H,L,S]", _described(self.extras, lambda _: next(names)), mods)
        except tile.Error:  # They may need an array's sizes as numbers.
            text = score_mod_probe.trace("f32[B,H,L,S]", _described(self.extras, int), mods)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def check_unchanged(self) -> None:
        """The backward pass computes the scores again, with whatever a loop over layers has since put in a closure."""
        if self.fingerprint and self.fingerprint != self.current_fingerprint():
            message = "a Python value that `score_mod` or `score_grad` reads has changed since the forward pass"
            raise mutation_error(f"{message} was recorded", help="pass that value in `score_args`")


def _described(extras: tuple[Any, ...], size: Callable[[Any], object]) -> Any:
    def described(x: Any) -> Any:
        if not hasattr(x, "shape") or isinstance(x, np.generic):
            return x if isinstance(x, bool | np.generic) or x is None else 0.0 if "loat" in type(x).__name__ else 0
        return f"{dtype_of(x).short}[{','.join(str(size(each)) for each in x.shape)}]"

    return map_leaves(described, extras)


def _four_axes(x: Tensor) -> Tensor:
    return reshape(x, math.prod(x.shape[:-3]), *(1, *x.shape)[-3:])


def _by_head(is_packed: bool, *arrays: Tensor) -> list[Tensor]:
    """Views of shape (batch, heads, sequence, head dim)."""
    return [sliced(swapaxes(x, 0, 1), None) if is_packed else _four_axes(x) for x in arrays]


def _mods(
    q: Tensor, k: Tensor, is_packed: bool, causal: bool, scale: float, window: int | None, dropout_p: float, block: int,
    scoring: Any,
) -> MaskAndScoreMod:  # fmt: skip
    """A window that is as long as every sequence is dropped."""
    window = int(window) if window and window < max(q.shape[2], k.shape[2]) else None
    overhang = causal and not is_packed and bool(q.shape[2] > k.shape[2])
    if scoring:
        scoring.check_unchanged()
    score_mod, score_grad = scoring[:2] if scoring else (None, None)
    return MaskAndScoreMod(scale, causal, window, overhang, score_mod, score_grad, dropout_p, int(block))


def _spread(mask: Tensor, query: Tensor, key: Tensor, block: int = 1) -> Tensor:
    """With four axes, and an element for each block."""
    if mask is None:
        return None
    return _four_axes(broadcast_to(mask, *query.shape[:-2], *(tile.cdiv(x.shape[-2], block) for x in (query, key))))


def _prepared(mask: Tensor, query: Tensor, key: Tensor, block_mask: Tensor) -> Any:
    spread = _spread(mask, query, key)
    found = prepared(spread) if block_mask is None else spread
    return unrepeated(found) if found is spread and found is not None else found


def _checked(
    offsets: tuple[Tensor, Tensor], q: Tensor, k: Tensor, max_q: int, max_k: int, *to_pad: Tensor
) -> tuple[Any, Any]:
    """Offsets that the other kernels can trust, and the longest sequences."""
    if offsets[0] is None:
        return offsets, (None, None)
    first, tokens = empty(offsets[0]), (q.shape[2], k.shape[2])
    # Kernels are faster if queries and keys have one array of offsets.
    checked = first, first if offsets[1] is offsets[0] else empty(offsets[1])
    max_len = min(max_q, tokens[0]), min(max_k, tokens[1])
    launch(varlen_check_and_pad, offsets, tokens, max_len, checked, to_pad, ())
    return checked, max_len


def _is_exact_only(q: Tensor, k: Tensor, group: int) -> bool:
    """Whether the exact kernels do all of a backward pass, and not only its heads with large scores."""
    is_small = max(q.shape[2] * group, k.shape[2]) <= _FEW_TOKENS and q.shape[0] * q.shape[1] <= _FEW_HEADS
    return is_small or dtype_of(q) not in HALVES or not (q.shape[2] and k.shape[2])


def _adds_to_dq(k: Tensor, v: Tensor, max_k: int | None, mods: MaskAndScoreMod) -> bool:
    keys = k.shape[2] if max_k is None else max_k
    seen = min(keys, 2 * (mods.window or keys)) // (1 + mods.causal) // (_SPARSITY if mods.block else 1)
    return v.shape[3] <= k.shape[3] and seen >= _ATOMIC_KEYS.get(k.shape[3], math.inf) and not is_deterministic()


def _empty_like(x: Tensor, head_dim: int) -> Tensor:
    """Stored as (batch, sequence, heads, head dim) if `x` is, so that a model can merge the heads without a copy."""
    is_by_token = len(x.shape) == 4 and 0 < strides_of(x)[1] < strides_of(x)[2]
    return empty_swapped(x, (*x.shape[:-1], head_dim), 1, 2) if is_by_token else empty(x, (*x.shape[:-1], head_dim))


@primitive("out", "natural_lse", "lse")
def attention_forward(
    wanted: Wanted, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, sinks: Tensor, block_mask: Tensor,
    seed: Tensor, q_offsets: Tensor, k_offsets: Tensor, max_q: int, max_k: int, causal: bool, scale: float,
    window: int | None, dropout_p: float, block: int, return_lse: bool, scoring: Scoring | None,
) -> Launches:  # fmt: skip
    """With offsets the arrays are (tokens, heads, head dim), and otherwise (..., heads, sequence, head dim)."""
    *outer, rows = query.shape[1::-1] if (is_packed := q_offsets is not None) else query.shape[:-1]
    # Rows of whole 16-byte units let the backward pass load them by TMA.
    lse = empty(query, (*outer, (rows + 3) // 4 * 4), tile.float32) if any(wanted) else None
    natural = empty(query, (*outer, rows), tile.float32) if return_lse else None
    result, natural, lse = yield _empty_like(query, value.shape[-1]), natural, lse
    q, k, v, out = _by_head(is_packed, query, key, value, result)
    mods = _mods(q, k, is_packed, causal, scale, window, dropout_p, block, scoring)
    group, natural = max(q.shape[1] // k.shape[1], 1), None if natural is None else reshape(natural, *q.shape[:3])
    if lse is not None:  # torch's checks compare a whole result, its padding included.
        lse = reshape(clear(lse) if rows % 4 else lse, *q.shape[:2], lse.shape[-1])
    to_pad = [x for x in (out, lse, natural) if x is not None]
    offsets, max_len = _checked((q_offsets, k_offsets), q, k, max_q, max_k, *to_pad)
    is_plain = mods == MaskAndScoreMod(scale) and mask is None and not is_packed
    if is_plain and len(to_pad) == 1 and (q.shape[2] == 1 or 0 < q.shape[2] * group <= DECODE_ROWS):
        decode(q, swapaxes(k, 1, 2), swapaxes(v, 1, 2), None, None, scale, out, sinks)
    else:
        inputs = q, k, v, _prepared(mask, query, key, block_mask), scoring.extras if scoring else (), *offsets
        blocks, _ = listed(_spread(block_mask, query, key, block), k.shape[2], mods, by_key=False)
        others = {"sinks": sinks, "words": drawn(seed, q, k), "blocks": blocks, "natural_lse": natural}
        launch(flash_fwd, *inputs, max_len[0], out, lse, mods, group, **others)


@primitive("dquery", "dkey", "dvalue", "dmask", "dsinks")
def attention_backward(
    wanted: Wanted, dout: Tensor, dnatural_lse: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor,
    lse: Tensor, mask: Tensor, sinks: Tensor, block_mask: Tensor, seed: Tensor, q_offsets: Tensor, k_offsets: Tensor,
    max_q: int, max_k: int, causal: bool, scale: float, window: int | None, dropout_p: float, block: int,
    scoring: Scoring | None,
) -> Launches:  # fmt: skip
    *gradients, dmask, dsinks = yield (
        *(_empty_like(x, x.shape[-1]) for x in (query, key, value)),
        empty(mask) if wanted[3] else None,
        empty(sinks) if wanted[4] else None,
    )
    q, k, v, out, d_out, dq, dk, dv = _by_head(
        is_packed := q_offsets is not None, query, key, value, out, dout, *gradients
    )
    if strides_of(d_out)[-1] != 1:  # as is the gradient of a sum, which TMA cannot read
        launch(strided_copy, d_out, d_out := empty(d_out), BM=64, BN=64)
    mods = _mods(q, k, is_packed, causal, scale, window, dropout_p, block, scoring)
    group, d_lse = max(q.shape[1] // k.shape[1], 1), dnatural_lse
    d_lse = None if d_lse is None else reshape(d_lse, *q.shape[:3])
    offsets, max_len = _checked((q_offsets, k_offsets), q, k, max_q, max_k)
    inputs = q, k, v, _prepared(mask, query, key, block_mask), scoring.extras if scoring else (), *offsets
    words, block_mask = drawn(seed, q, k), _spread(block_mask, query, key, block)
    by_query, by_key = ({"words": words, "blocks": each} for each in listed(block_mask, k.shape[2], mods, by_key=True))
    lse, sm_count = reshape(lse, *q.shape[:2], lse.shape[-1]), count_sms(q)
    stacked, redo = empty(lse, (3, *lse.shape)), None
    stats = sliced(stacked, 0), sliced(stacked, 1), (delta := sliced(stacked, 2))
    if not _is_exact_only(q, k, group):
        dq_sum = empty(q, dtype=tile.float32) if _adds_to_dq(k, v, max_len[1], mods) else None
        redo = empty(q, (1 + q.shape[0] * q.shape[1],), tile.int32)
        launch(flash_bwd_preprocess, out, d_out, delta, dq_sum, redo, d_lse=d_lse)
        sizes = k.shape[0] * k.shape[1], group, q.shape[2], k.shape[2]
        parts = balancing_parts(*sizes, mods.causal, sm_count) if q_offsets is None else (1, 1)
        heads = k.shape[1] * math.prod(parts := (parts[0], 1) if block else parts)
        is_shared = heads > k.shape[1]
        wide = tile.bfloat16 if dtype_of(q) == tile.bfloat16 else tile.float32  # A part may leave float16's range.
        partials = tuple(empty(x, (x.shape[0], heads, *x.shape[2:]), wide) if is_shared else x for x in (dk, dv))
        rows = d_out, lse, delta
        launch(flash_bwd, *inputs, max_len[1], *rows, dq_sum, *partials, mods, group, parts, **by_key)
        if dq_sum is None:
            launch(flash_bwd_dq, *inputs, max_len[0], *rows, dq, redo, mods, group, **by_query)
        else:
            launch(flash_bwd_postprocess, dq_sum, mods.scale, lse, dq, redo, group)
        if is_shared:
            launch(flash_bwd_sum_parts, partials, (dk, dv))
    common, tiles = (d_out, redo, sm_count, stats), exact_tiles(q, v)
    # Without a loader, the verifier takes a minute to give up on deep pipelines over packed sequences.
    exact_dq = flash_bwd_exact_dq if q_offsets is None or has_wgmma(q) else constrained(flash_bwd_exact_dq, stages=1)
    launch(exact_dq, *inputs, max_len[0], *common, dq, mods, group, *tiles, **by_query, sinks=sinks, d_lse=d_lse)
    launch(flash_bwd_exact_dkdv, *inputs, max_len[1], *common, dk, dv, mods, group, *tiles, **by_key)
    if q_offsets is not None:
        tokens = q.shape[2], k.shape[2]
        launch(varlen_check_and_pad, offsets, tokens, max_len, None, (dq, delta)[: 1 + wanted[4]], (dk, dv))
    if dmask is not None:
        mask, dmask = (reshape(x, math.prod(x.shape[:-3]), *(1, 1, 1, *x.shape)[-3:]) for x in (mask, dmask))
        summed = bool(mask.shape[2] != q.shape[2]), bool(mask.shape[3] != k.shape[2])
        given = q, k, v, mask, inputs[4], d_out, lse, redo, stats, words, block_mask
        launch(flash_bwd_dmask, *given, dmask, mods, group, summed, *(() if dtype_of(q) in HALVES else tiles))
    if dsinks is not None:
        launch(flash_bwd_dsinks, sinks, lse, delta, q.shape[2], dsinks)


def _splits(
    query: Tensor, key: Tensor, mask: Tensor, sinks: Tensor, block_mask: Tensor, seed: Tensor, q_offsets: Tensor,
    scoring: Any, parts: int,
) -> list[Split]:  # fmt: skip
    """A score function and dropout see the batch and the head, so they allow none."""
    rank, arrays, rows = len(query.shape), ("query", "key", "value", "out"), ("lse", "natural_lse")
    if scoring or seed is not None:
        return []
    if q_offsets is not None:
        return [] if key.shape[1] % parts else [dict.fromkeys(arrays, 1) | dict.fromkeys((*rows, "sinks"), 0)]
    # A mask's gradient needs its batch axes to be all or none of the query's, and sinks need the heads to stay heads.
    stacks = (mask is None or rank < 4 or math.prod(mask.shape[:-3]) == 1) and (sinks is None or rank > 2)
    splits: list[Split] = [dict.fromkeys((*arrays, *rows), STACK)] * stacks
    for axis in range(rank - 2):
        split = dict.fromkeys(("query", "out", *rows), axis) | ({"sinks": 0} if axis == rank - 3 else {})
        for name, x in {"mask": mask, "block_mask": block_mask}.items():
            if x is not None and len(x.shape) >= rank - axis and x.shape[axis - rank] != 1:
                split[name] = axis - rank
        if key.shape[axis] == query.shape[axis] or key.shape[axis] % parts == 0:
            splits.append(split | {"key": axis, "value": axis})
        elif key.shape[axis] == 1:
            splits.append(split)
    return splits


attention = Differentiable(
    attention_forward, attention_backward, splits=_splits, refusal=lambda _: no_gradient("score_args")
)
