"""Flash attention over whole sequences: its arguments."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Annotated, Any

import tiledsl as tile
from tiledsl.integrations import autocast
from tiledsl.integrations.arrays import Tensor, broadcast_to, is_abstract
from tiledsl.integrations.autograd import needs_gradient, no_gradient
from tiledsl.integrations.checks import (
    INDICES,
    argument_error,
    check_array,
    check_broadcast,
    check_choice,
    check_integer,
    check_number,
    is_negative,
    shape_error,
)
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import map_leaves
from tiledsl.integrations.seeds import seed_for
from tiledsl.ops.attention.flash import Scoring, attention
from tiledsl.ops.attention.heads import DTYPES, check_heads, check_scale, check_sinks


def _masking(query: Tensor, is_causal: Any, scale: Any, window: Any) -> tuple[bool, float, int | None]:
    check_choice("is_causal", is_causal, (False, True))
    if window is not None and (window := check_integer("window", window)) < 1:
        raise argument_error(f"`window` must be at least 1, found {window}")
    return is_causal, check_scale(scale, query), window


def _scoring(arrays: tuple[Tensor, ...], score_mod: Any, score_grad: Any, score_args: Any) -> Scoring | None:
    for name, function in {"score_mod": score_mod, "score_grad": score_grad}.items():
        if function is not None and not callable(function):
            raise argument_error(f"`{name}` must be a function, found {type(function).__name__}")
    if score_grad and not score_mod:
        raise argument_error("`score_grad` is the derivative of `score_mod`, which was not given")
    if not isinstance(score_args, tuple):
        raise argument_error(f"`score_args` must be a tuple, found {type(score_args).__name__}")
    if not score_mod:
        return None
    scoring = Scoring(score_mod, score_grad, map_leaves(lambda x: _constant("score_args", x), tuple(score_args)))
    # JAX runs a call some time after tracing it, and only then would the functions read their values.
    if any(is_abstract(x) or needs_gradient(x) for x in arrays):
        return scoring._replace(fingerprint=scoring.current_fingerprint())
    return scoring


def _constant(name: str, value: Any) -> Any:
    if getattr(value, "requires_grad", False):
        raise no_gradient(name)
    return value


def _max_len(name: str, most: Any) -> int:
    if is_negative(number := check_integer(name, most)):
        raise argument_error(f"`{name}` must be at least 0, found {number}")
    return number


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
    sinks: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_size: int = 128,
    seed: Tensor | None = None,
    return_lse: bool = False,
) -> Annotated[Tensor, tuple[Tensor, Tensor]]:
    """`softmax(query @ key.mT * scale) @ value`, for arrays of shape (..., heads, sequence, head dim).

    With `is_causal`, query `i` sees the keys up to `i`; with `window`, those less than that far from `i`. `attn_mask`
    holds whether to see each key, or what to add to its score. A query that sees no key gives zeros. `block_mask` holds
    whether to see each square block of `block_size` queries and keys, a multiple of 64. `sinks` has a score for each
    head, of one more key whose value is zero. `return_lse` also gives each query's log-sum-exp, in float32.

    `score_mod(score, batch, head, query_index, key_index, *score_args)` is tile code that changes a tile of scores.
    The backward pass differentiates it, unless `score_grad` gives the derivative from the same arguments. Arrays in
    `score_args` are indexed as in a kernel: a position that is negative or past the end gives 0.
    """
    query, key, value = autocast.lowered(query, key, value)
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
    if not 0 <= (dropout_p := check_number("dropout_p", dropout_p)) <= 1:
        raise argument_error(f"`dropout_p` must be from 0 to 1, found {dropout_p}")
    check_sinks(sinks, heads, query)
    check_choice("return_lse", return_lse, (False, True))
    if (block := check_integer("block_size", block_size)) < 1 or block % 64:
        raise argument_error(f"`block_size` must be a positive multiple of 64, found {block}")
    if block_mask is not None:
        check_array("block_mask", block_mask, tile.bool_, beside=query, min_ndim=2)
        blocks = (queries + block - 1) // block, (keys + block - 1) // block
        check_array("block_mask", block_mask, shape=(*block_mask.shape[:-2], *blocks))
        check_broadcast("block_mask", block_mask, (*outer, *blocks))
    if attn_mask is not None:
        check_array("attn_mask", attn_mask, (tile.bool_, *DTYPES), beside=query)
        check_broadcast("attn_mask", attn_mask, (*outer, queries, keys))
        if len(outer) > 2 and math.prod(attn_mask.shape[:-3]) != 1:  # The kernels have one batch axis.
            attn_mask = broadcast_to(attn_mask, *outer[:-1], *attn_mask.shape[-3:])
    masking, arrays = _masking(query, is_causal, scale, window), (query, key, value, attn_mask, sinks)
    scoring = _scoring(arrays, score_mod, score_grad, score_args)
    seed, block = seed_for(seed, query) if dropout_p else None, 0 if block_mask is None else block
    return attention(*arrays, block_mask, seed, None, None, 0, 0, *masking, dropout_p, block, return_lse, scoring)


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
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Annotated[Tensor, tuple[Tensor, Tensor]]:
    """Attention within each of several sequences, which lie end to end in arrays of shape (tokens, heads, head dim).

    Sequence `b` has the queries `cu_seq_q[b] : cu_seq_q[b + 1]`, at most `max_q` of them, and its keys likewise.
    Rows outside every sequence give zeros. For `is_causal` and `window`, a sequence's last query is level with its last
    key; `score_mod` gets indices from the start of each. `key` and `value` may have fewer heads. The log-sum-exp is
    (heads, tokens). The rest is as in `scaled_dot_product_attention`.
    """
    query, key, value = autocast.lowered(query, key, value)
    dtype = check_array("query", query, DTYPES, ("tokens", "heads", "head_dim"))
    check_array("key", key, dtype, ("tokens", "heads", query.shape[2]), beside=query)
    check_array("value", value, dtype, (*key.shape[:2], "head_dim"), beside=query)
    check_heads(query.shape[1], key.shape[1], query, value)
    check_array("cu_seq_q", cu_seq_q, INDICES, ("sequences + 1",), beside=query)
    check_array("cu_seq_k", cu_seq_k, INDICES, cu_seq_q.shape, beside=query)
    if not cu_seq_q.shape[0]:
        raise shape_error("`cu_seq_q` must hold at least one offset")
    check_sinks(sinks, query.shape[1], query)
    check_choice("return_lse", return_lse, (False, True))
    sequences = cu_seq_q, cu_seq_k, _max_len("max_q", max_q), _max_len("max_k", max_k)
    masking, arrays = _masking(query, is_causal, scale, window), (query, key, value, None, sinks)
    scoring = _scoring(arrays, score_mod, score_grad, score_args)
    return attention(*arrays, None, None, *sequences, *masking, 0.0, 0, return_lse, scoring)
