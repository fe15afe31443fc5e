"""The attention function of `attn_implementation="tiledsl"`."""

from __future__ import annotations

import sys
import warnings
from typing import Any

import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tiledsl.integrations.checks import argument_error
from tiledsl.ops import scaled_dot_product_attention, varlen_attn
from tiledsl.ops.huggingface.masks import CausalMask
from tiledsl.ops.huggingface.score_mods import scoring
from tiledsl.ops.huggingface.support import are_plain, is_known_config, is_known_module

MAX_HEAD_DIM = 256


def _eager(module: Any, query: Any, key: Any, value: Any, mask: Any, kwargs: dict[str, Any]) -> Any:
    """The model's own definition of attention."""
    if isinstance(mask, CausalMask):
        mask = mask.dense(query, key.shape[2])
    if mask is not None and mask.dtype == torch.bool and is_known_config(getattr(module, "config", None)):
        mask = torch.where(mask, query.new_zeros(()), torch.finfo(query.dtype).min)
    for kind in type(module).__mro__:
        if function := getattr(sys.modules.get(kind.__module__), "eager_attention_forward", None):
            return function(module, query, key, value, mask, **kwargs)
    raise argument_error(f"tiledsl has no attention for {type(module).__name__}", help='use "sdpa" or "eager"')


def _fall_back(module: Any, query: Any, key: Any, value: Any, mask: Any, kwargs: dict[str, Any]) -> Any:
    if kwargs.get("softcap") is not None or kwargs.get("output_attentions"):
        return _eager(module, query, key, value, mask, kwargs)
    dense = mask.dense(query, key.shape[2]) if isinstance(mask, CausalMask) else mask
    return sdpa_attention_forward(module, query, key, value, dense, **kwargs)


def _described(module: Any, query: Any, mask: Any, kwargs: dict[str, Any]) -> Any:
    """The mask, with what the model's keywords add to it."""
    is_causal = module.is_causal if kwargs.get("is_causal") is None else kwargs["is_causal"]
    if mask is None and is_causal and query.shape[2] > 1:
        mask = CausalMask()
    if not isinstance(mask, CausalMask):
        return mask
    offsets = kwargs.get("cu_seq_lens_q")
    if offsets is not None and mask.padding is None:
        longest = kwargs.get("max_length_q")
        longest = longest if isinstance(longest, int) else query.shape[0] * query.shape[2]
        return CausalMask(mask.window, offsets=offsets.to(query.device), longest=longest)
    return CausalMask(mask.window) if mask.starts is not None and kwargs.get("is_unpacked") else mask


def _causal(query: Any, key: Any, value: Any, mask: CausalMask, scale: float | None, cap: float | None) -> Any:
    batch, _, length, _ = query.shape
    if key.shape[2] > length:  # the empty part of a static cache
        key, value = key[:, :, :length], value[:, :, :length]
    options = {"is_causal": True, "scale": scale, "window": mask.window, **scoring(cap, mask.starts)}
    if mask.offsets is None:
        return scaled_dot_product_attention(query, key, value, mask.padding, enable_gqa=True, **options).transpose(1, 2)
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    out = varlen_attn(q, k, v, mask.offsets, mask.offsets, mask.longest, mask.longest, **options)
    return out.unflatten(0, (batch, length))


def _masked(query: Any, key: Any, value: Any, mask: Any, scale: float | None, cap: float | None) -> Any:
    batch, heads, length, size = query.shape
    if length == 1 and (mask is None or mask.shape[1] == 1):
        # As rows of one tile, the heads of a group read their keys once.
        query = query.reshape(batch, key.shape[1], heads // key.shape[1], size)
    out = scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True, **scoring(cap))
    return out.reshape(batch, 1, heads, size) if length == 1 else out.transpose(1, 2)


def attention_forward(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **kwargs: Any) -> Any:
    """Takes (batch, heads, tokens, head dim). Gives (batch, tokens, heads, head dim), and the weights or None."""
    mask = attention_mask
    if is_known_config(getattr(module, "config", None)):
        mask = _described(module, query, mask, kwargs)
    if not is_known_module(module):
        # Other models have sinks, biases and the like, which only their own code is sure to apply.
        if not torch.compiler.is_compiling():
            warnings.warn(f"tiledsl has no attention for {type(module).__name__}, which runs eagerly", stacklevel=2)
        return _eager(module, query, key, value, mask, kwargs)
    if (
        kwargs.get("dropout")
        or kwargs.get("output_attentions")
        or query.dtype == torch.float64
        or query.shape[3] > MAX_HEAD_DIM
        or not are_plain(query, key, value)
        or (isinstance(mask, torch.Tensor) and mask.requires_grad)
    ):
        return _fall_back(module, query, key, value, mask, kwargs)
    attend = _causal if isinstance(mask, CausalMask) else _masked
    return attend(query, key, value, mask, kwargs.get("scaling"), kwargs.get("softcap")), None
