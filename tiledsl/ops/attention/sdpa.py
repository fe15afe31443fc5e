"""Flash attention over whole sequences: its checks, and which kernels it launches."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, dtype_of, empty, reshape, sliced, strides_of, swapaxes
from tiledsl.integrations.autograd import differentiable, is_deterministic
from tiledsl.integrations.checks import (
    HALVES,
    INDICES,
    argument_error,
    check_array,
    check_broadcast,
    check_choice,
    check_integer,
    check_number,
    mutation_error,
    shape_error,
)
from tiledsl.integrations.hardware import count_sms, has_wgmma
from tiledsl.integrations.launching import constrained, launch
from tiledsl.integrations.operation import operation
from tiledsl.ops.attention.flash_bwd import (
    balancing_parts,
    flash_bwd,
    flash_bwd_dq,
    flash_bwd_postprocess,
    flash_bwd_preprocess,
    flash_bwd_sum_parts,
)
from tiledsl.ops.attention.flash_bwd_exact import exact_tiles, flash_bwd_exact_dkdv, flash_bwd_exact_dq
from tiledsl.ops.attention.flash_fwd import flash_fwd
from tiledsl.ops.attention.heads import DTYPES, check_heads, check_scale
from tiledsl.ops.attention.key_masks import prepared
from tiledsl.ops.attention.masking import MaskAndScoreMod, score_mod_probe
from tiledsl.ops.attention.offsets import varlen_check_and_pad
from tiledsl.ops.attention.paged import DECODE_ROWS, decode

_FEW_TOKENS, _FEW_HEADS = 256, 32
"""Up to these, a backward pass costs little more than its launches."""
_ATOMIC_KEYS = {64: 3072, 128: 768}
"""By head dim, the keys that a query must see for atomic additions to `dq` to cost less than two more dots.

Other head dims pad the tile that is added, or leave registers for so few keys that the atomics saturate L2.
"""


class _Call(NamedTuple):
    """All of a call but its queries, keys and values."""

    mods: MaskAndScoreMod
    mask: Tensor | None = None
    extras: tuple[Any, ...] = ()
    offsets: tuple[Tensor | None, Tensor | None] = (None, None)
    max_len: tuple[int | None, int | None] = (None, None)

    @property
    def is_plain(self) -> bool:
        """Whether every query sees every key of its batch, with unchanged scores."""
        return self.mods == MaskAndScoreMod(self.mods.scale) and self.mask is None and self.offsets[0] is None

    def by_head(self, *arrays: Tensor) -> list[Tensor]:
        """Views of shape (batch, heads, sequence, head dim)."""
        if self.offsets[0] is not None:
            return [sliced(swapaxes(x, 0, 1), None) for x in arrays]
        return [_four_axes(x) for x in arrays]


def _four_axes(x: Tensor) -> Tensor:
    return reshape(x, math.prod(x.shape[:-3]), *(1, *x.shape)[-3:])


def _leaves(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _leaves(item)] if isinstance(value, tuple) else [value]


def _is_exact_only(q: Tensor, k: Tensor, group: int) -> bool:
    """Whether the exact kernels do all of a backward pass, and not only its heads with large scores."""
    is_small = max(q.shape[2] * group, k.shape[2]) <= _FEW_TOKENS and q.shape[0] * q.shape[1] <= _FEW_HEADS
    return is_small or dtype_of(q) not in HALVES or not (q.shape[2] and k.shape[2])


def _adds_to_dq(k: Tensor, v: Tensor, call: _Call) -> bool:
    keys = k.shape[2] if call.max_len[1] is None else call.max_len[1]
    seen = min(keys, 2 * (call.mods.window or keys)) // (1 + call.mods.causal)
    return v.shape[3] <= k.shape[3] and seen >= _ATOMIC_KEYS.get(k.shape[3], math.inf) and not is_deterministic()


def _empty_like(x: Tensor, head_dim: int) -> Tensor:
    """Stored as (batch, sequence, heads, head dim) if `x` is, so that a model can merge the heads without a copy."""
    if len(x.shape) != 4 or not 0 < strides_of(x)[1] < strides_of(x)[2]:
        return empty(x, (*x.shape[:-1], head_dim))
    view = swapaxes(empty(x, (x.shape[0], x.shape[2], x.shape[1], head_dim)), 1, 2)
    return view.detach() if hasattr(view, "detach") else view


def _forward(training: bool, query: Tensor, key: Tensor, value: Tensor, call: _Call) -> tuple[Tensor, tuple[Any, ...]]:
    if training and call.mods.score_mod and not call.mods.score_grad:
        raise argument_error("a gradient through `score_mod` needs its derivative, `score_grad`")
    result = _empty_like(query, value.shape[-1])
    q, k, v, out = call.by_head(query, key, value, result)
    # Rows of whole 16-byte units let the backward pass load them by TMA.
    lse = empty(q, (*q.shape[:2], tile.cdiv(q.shape[2], 4) * 4), tile.float32) if training else None
    group = max(q.shape[1] // k.shape[1], 1)
    if call.offsets[0] is not None:
        # Kernels are faster if queries and keys have one array of offsets.
        first = empty(call.offsets[0])
        checked = first, first if call.offsets[1] is call.offsets[0] else empty(call.offsets[1])
        tokens, outputs = (q.shape[2], k.shape[2]), (out, lse)[: 1 + training]
        launch(varlen_check_and_pad, call.offsets, tokens, call.max_len, checked, outputs, ())
        call = call._replace(offsets=checked)
    mask = prepared(call.mask)
    if call.is_plain and not training and (q.shape[2] == 1 or 0 < q.shape[2] * group <= DECODE_ROWS):
        decode(q, swapaxes(k, 1, 2), swapaxes(v, 1, 2), None, None, call.mods.scale, out)
    else:
        inputs = q, k, v, mask, call.extras, *call.offsets, call.max_len[0]
        launch(flash_fwd, *inputs, out, lse, call.mods, group)
    # Autograd watches for changes only in what is saved at the top level.
    return result, (
        query,
        key,
        value,
        result,
        lse,
        call.mask,
        *call.offsets,
        call._replace(mask=mask),
        *_leaves(call.extras),
    )


def _backward(wanted: tuple[bool, ...], saved: tuple[Any, ...], upstream: Tensor) -> tuple[Any, ...]:
    query, key, value, result, lse, _, q_offsets, k_offsets, call, *_ = saved
    gradients = [_empty_like(x, x.shape[-1]) for x in (query, key, value)]
    if strides_of(upstream)[-1] != 1:  # as is the gradient of a sum, which TMA cannot read
        upstream = upstream.contiguous()
    q, k, v, out, d_out, dq, dk, dv = call.by_head(query, key, value, result, upstream, *gradients)
    mask, sm_count = call.mask, count_sms(q)
    inputs, group = (q, k, v, mask, call.extras, q_offsets, k_offsets), max(q.shape[1] // k.shape[1], 1)
    stats, redo = (empty(lse), empty(lse), delta := empty(lse)), None
    if not _is_exact_only(q, k, group):
        dq_sum = empty(q, dtype=tile.float32) if _adds_to_dq(k, v, call) else None
        redo = empty(q, (1 + q.shape[0] * q.shape[1],), tile.int32)
        launch(flash_bwd_preprocess, out, d_out, delta, dq_sum, redo)
        sizes = k.shape[0] * k.shape[1], group, q.shape[2], k.shape[2]
        parts = balancing_parts(*sizes, call.mods.causal, sm_count) if q_offsets is None else (1, 1)
        heads = k.shape[1] * math.prod(parts)
        is_shared = heads > k.shape[1]
        wide = tile.bfloat16 if dtype_of(q) == tile.bfloat16 else tile.float32  # A part may leave float16's range.
        partials = tuple(empty(x, (x.shape[0], heads, *x.shape[2:]), wide) if is_shared else x for x in (dk, dv))
        rows = d_out, lse, delta
        launch(flash_bwd, *inputs, call.max_len[1], *rows, dq_sum, *partials, call.mods, group, parts)
        if dq_sum is None:
            launch(flash_bwd_dq, *inputs, call.max_len[0], *rows, dq, redo, call.mods, group)
        else:
            launch(flash_bwd_postprocess, dq_sum, call.mods.scale, lse, dq, redo, group)
        if is_shared:
            launch(flash_bwd_sum_parts, partials, (dk, dv))
    common, tiles = (d_out, redo, sm_count, stats), exact_tiles(q, v)
    # Without a loader, the verifier takes a minute to give up on deep pipelines over packed sequences.
    exact_dq = flash_bwd_exact_dq if q_offsets is None or has_wgmma(q) else constrained(flash_bwd_exact_dq, stages=1)
    launch(exact_dq, *inputs, call.max_len[0], *common, dq, call.mods, group, *tiles)
    launch(flash_bwd_exact_dkdv, *inputs, call.max_len[1], *common, dk, dv, call.mods, group, *tiles)
    if q_offsets is not None:
        tokens = q.shape[2], k.shape[2]
        launch(varlen_check_and_pad, (q_offsets, k_offsets), tokens, call.max_len, None, (dq,), (dk, dv))
    return *gradients, None


_differentiable = differentiable("flash_attention", _forward, _backward)


def _attention(query: Tensor, key: Tensor, value: Tensor, call: _Call) -> Tensor:
    result = _differentiable(query, key, value, call)
    if call.mods.score_mod and getattr(result, "grad_fn", None):
        traced = functools.partial(score_mod_probe.trace, "f32[B,H,L,S]", call.extras, call.mods)
        result.grad_fn.register_prehook(functools.partial(_check_unchanged, traced, traced()))
    return result


def _check_unchanged(traced: Callable[[], str], before: str, _: Any) -> None:
    """The backward pass computes the scores again, with whatever a loop over layers has since put in a closure."""
    if traced() != before:
        message = "a Python value that `score_mod` or `score_grad` reads has changed since the forward pass"
        raise mutation_error(message, help="pass that value in `score_args`")


def _mods(
    query: Tensor, span: int, is_causal: Any, scale: Any, window: Any, score_mod: Any, score_grad: Any
) -> MaskAndScoreMod:
    """Every query is less than `span` from every key, so a window of that size is dropped."""
    check_choice("is_causal", is_causal, (False, True))
    if window is not None and (window := check_integer("window", window)) < 1:
        raise argument_error(f"`window` must be at least 1, found {window}")
    for name, function in {"score_mod": score_mod, "score_grad": score_grad}.items():
        if function is not None and not callable(function):
            raise argument_error(f"`{name}` must be a function, found {type(function).__name__}")
    if score_grad and not score_mod:
        raise argument_error("`score_grad` is the derivative of `score_mod`, which was not given")
    window = window if window and window < span else None
    return MaskAndScoreMod(check_scale(scale, query), is_causal, window, score_mod=score_mod, score_grad=score_grad)


def _constant(name: str, value: Any) -> Any:
    if getattr(value, "requires_grad", False):
        raise argument_error(f"no gradient is computed for `{name}`", help="pass it with `.detach()`")
    return value


def _extras(score_args: Any) -> tuple[Any, ...]:
    if not isinstance(score_args, tuple):
        raise argument_error(f"`score_args` must be a tuple, found {type(score_args).__name__}")
    for value in _leaves(score_args):
        _constant("score_args", value)
    return tuple(score_args)


def _max_len(name: str, most: Any, packed: Tensor) -> int:
    if (number := check_integer(name, most)) < 0:
        raise argument_error(f"`{name}` must be at least 0, found {number}")
    return min(number, int(packed.shape[0]))


def _mask(mask: Tensor, query: Tensor, key: Tensor) -> Tensor:
    check_array("attn_mask", _constant("attn_mask", mask), (tile.bool_, *DTYPES), beside=query)
    return _four_axes(check_broadcast("attn_mask", mask, (*query.shape[:-1], key.shape[-2])))


@operation
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    window: int | None = None,
    score_mod: Callable[..., Any] | None = None,
    score_grad: Callable[..., Any] | None = None,
    score_args: tuple[Any, ...] = (),
) -> Tensor:
    """`softmax(query @ key.mT * scale) @ value`, for arrays of shape (..., heads, sequence, head dim).

    With `is_causal`, query `i` sees the keys up to `i`; with `window`, those less than that far from `i`. `attn_mask`
    holds whether to see each key, or what to add to its score. A query that sees no key gives zeros.

    `score_mod(score, batch, head, query_index, key_index, *score_args)` is tile code that changes a tile of scores.
    `score_grad` takes the same arguments and gives the derivative, which only a backward pass needs. Arrays in
    `score_args` are indexed as in a kernel: a position that is negative or past the end gives 0.
    """
    dtype = check_array("query", query, DTYPES, min_ndim=2)
    *outer, queries, head_dim = query.shape
    check_array("key", key, dtype, (*outer[:-1], *["heads"][: len(outer)], "keys", head_dim), beside=query)
    *key_outer, keys, _ = key.shape
    check_array("value", value, dtype, (*key_outer, keys, "head_dim"), beside=query)
    check_choice("enable_gqa", enable_gqa, (False, True))
    heads, kv_heads = (outer[-1], key_outer[-1]) if outer else (1, 1)
    if kv_heads not in (1, heads) and not enable_gqa:
        message = f"`key` must have 1 head or the {heads} of `query`, found {kv_heads}"
        raise shape_error(message, help="`enable_gqa=True` shares each among a group of heads")
    check_heads(heads, kv_heads, query, value)
    if check_number("dropout_p", dropout_p) != 0:
        raise argument_error(f"`dropout_p` must be 0, found {dropout_p}")
    mods = _mods(query, max(queries, keys), is_causal, scale, window, score_mod, score_grad)
    if is_causal and queries > keys:
        mods = dataclasses.replace(mods, overhang=True)
    mask = None if attn_mask is None else _mask(attn_mask, query, key)
    return _attention(query, key, value, _Call(mods, mask, _extras(score_args)))


@operation
def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    max_q: int,
    max_k: int,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    score_mod: Callable[..., Any] | None = None,
    score_grad: Callable[..., Any] | None = None,
    score_args: tuple[Any, ...] = (),
) -> Tensor:
    """Attention within each of several sequences, which lie end to end in arrays of shape (tokens, heads, head dim).

    Sequence `b` has the queries `cu_seq_q[b] : cu_seq_q[b + 1]`, at most `max_q` of them, and its keys likewise.
    Rows outside every sequence give zeros. For `is_causal` and `window`, a sequence's last query is level with its last
    key; `score_mod` gets indices from the start of each. `key` and `value` may have fewer heads. The rest is as in
    `scaled_dot_product_attention`.
    """
    dtype = check_array("query", query, DTYPES, ("tokens", "heads", "head_dim"))
    check_array("key", key, dtype, ("tokens", "heads", query.shape[2]), beside=query)
    check_array("value", value, dtype, (*key.shape[:2], "head_dim"), beside=query)
    check_heads(query.shape[1], key.shape[1], query, value)
    check_array("cu_seq_q", cu_seq_q, INDICES, ("sequences + 1",), beside=query)
    check_array("cu_seq_k", cu_seq_k, INDICES, cu_seq_q.shape, beside=query)
    if not cu_seq_q.shape[0]:
        raise shape_error("`cu_seq_q` must hold at least one offset")
    max_len = _max_len("max_q", max_q, query), _max_len("max_k", max_k, key)
    mods = _mods(query, max(query.shape[0], key.shape[0]), is_causal, scale, window, score_mod, score_grad)
    return _attention(query, key, value, _Call(mods, None, _extras(score_args), (cu_seq_q, cu_seq_k), max_len))
