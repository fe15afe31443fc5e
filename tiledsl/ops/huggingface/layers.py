"""The patched modules of a decoder layer."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from transformers import activations

from tiledsl.ops import gated_mlp, rms_norm, rope, swiglu
from tiledsl.ops.huggingface import NAME
from tiledsl.ops.huggingface.attention import MAX_HEAD_DIM, attention_forward
from tiledsl.ops.huggingface.support import are_plain, call_obstacle, linear_obstacle, weight_obstacle
from tiledsl.ops.huggingface.swapping import Patched

_ACTIVATIONS = (
    (activations.SiLUActivation, "silu"),
    (torch.nn.SiLU, "silu"),
    (activations.GELUTanh, "gelu_tanh"),
    (activations.NewGELUActivation, "gelu_tanh"),
    (activations.GELUActivation, "gelu"),
    (torch.nn.ReLU, "relu"),
)


def _rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """In the dtype of `x`: autocast leaves the models' norms alone, as they are written in elementwise functions."""
    if not torch.is_autocast_enabled(x.device.type):
        return rms_norm(x, weight.shape[0], weight, eps)
    with torch.autocast(x.device.type, enabled=False):
        return rms_norm(x, weight.shape[0], weight, eps)


class Norm(Patched):
    def obstacle(self) -> str | None:
        obstacle = weight_obstacle(self)
        return obstacle and f"it {obstacle}"

    def forward(self: Any, hidden_states: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        if not are_plain(hidden_states, weight):
            return super().forward(hidden_states)  # type: ignore[misc]
        out = _rms_norm(hidden_states, weight, self.variance_epsilon)
        return out if out.dtype == weight.dtype else out.to(torch.promote_types(out.dtype, weight.dtype))


class GemmaNorm(Norm):
    def forward(self: Any, x: torch.Tensor) -> torch.Tensor:
        if not are_plain(x, self.weight):
            return super(Norm, self).forward(x)  # type: ignore[misc]
        return _rms_norm(x, 1.0 + self.weight.float(), self.eps)


class MLP(Patched):
    def _activation(self: Any) -> str | None:
        function = self.act_fn
        for kind, name in _ACTIVATIONS:
            if type(function) is kind and not call_obstacle(function):
                return name
        return None

    def obstacle(self: Any) -> str | None:
        if not (activation := self._activation()):
            return f"`act_fn` {call_obstacle(self.act_fn) or f'is a {type(self.act_fn).__name__}'}"
        obstacle = linear_obstacle(self, "gate_proj") or linear_obstacle(self, "up_proj")
        return f"{obstacle}, so only the activation is fused" if obstacle and activation == "silu" else obstacle

    def forward(self: Any, x: torch.Tensor) -> torch.Tensor:
        activation = self._activation()
        if not activation or not are_plain(x):
            return super().forward(x)  # type: ignore[misc]
        if not (linear_obstacle(self, "gate_proj") or linear_obstacle(self, "up_proj")):
            return self.down_proj(gated_mlp(x, self.gate_proj.weight.T, self.up_proj.weight.T, activation=activation))
        gate, up = self.gate_proj(x), self.up_proj(x)
        is_fused = activation == "silu" and are_plain(gate, up) and gate.dtype == up.dtype
        return self.down_proj(swiglu(gate, up) if is_fused else self.act_fn(gate) * up)


class Attention(Patched):
    """Calls its projections and norms as modules, so they may be adapters, or have hooks."""

    _cache_keyword: str

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        parameters = inspect.signature(super().forward).parameters  # type: ignore[misc]
        cls._cache_keyword = "cache" if "cache" in parameters else "past_key_values"

    def obstacle(self: Any) -> str | None:
        if self.config._attn_implementation != NAME:
            return f'`attn_implementation` is "{self.config._attn_implementation}"'
        if self.head_dim > MAX_HEAD_DIM:
            return f"the head dim is over {MAX_HEAD_DIM}, so only the rotary embedding is swapped"
        if self.attention_dropout:
            return "it has dropout, so in training only the rotary embedding is swapped"
        return None

    def forward(self: Any, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        cos, sin = kwargs.get("position_embeddings", (None, None))
        if (
            args
            or self.config._attn_implementation != NAME
            or ("past_key_values" in kwargs and self._cache_keyword == "cache")
            or not are_plain(hidden_states, cos, sin)
            or (cos.ndim, cos.shape[-1]) != (3, self.head_dim)
            or cos.requires_grad
        ):
            return super().forward(hidden_states, *args, **kwargs)  # type: ignore[misc]
        del kwargs["position_embeddings"]
        mask, cache = kwargs.pop("attention_mask", None), kwargs.pop(self._cache_keyword, None)
        shape = (*hidden_states.shape[:-1], -1, self.head_dim)
        query, key = self.q_proj(hidden_states).view(shape), self.k_proj(hidden_states).view(shape)
        value = self.v_proj(hidden_states).view(shape).transpose(1, 2)
        if hasattr(self, "q_norm"):
            query, key = self._normed(self.q_norm, query), self._normed(self.k_norm, key)
        # The tables hold each angle twice, and may have one row for the whole batch.
        cos, sin = (table[..., : self.head_dim // 2].expand(shape[0], -1, -1) for table in (cos, sin))
        query, key = rope(query, cos, sin).transpose(1, 2), rope(key, cos, sin).transpose(1, 2)
        if cache is not None:
            extras = {"kwargs": kwargs} if self._cache_keyword == "cache" else {}
            key, value = cache.update(key, value, self.layer_idx, **extras)
        kwargs.update(dropout=self.attention_dropout if self.training else 0.0, scaling=self.scaling)
        # Gemma 3 stores a cap too, and does not apply it.
        if self.config.model_type == "gemma2":
            kwargs["softcap"] = self.attn_logit_softcapping
        out, weights = attention_forward(self, query, key, value, mask, **kwargs)
        return self.o_proj(out.reshape(*shape[:-2], -1)), weights

    def _normed(self: Any, norm: Any, x: torch.Tensor) -> torch.Tensor:
        """Gemma 3 shows its norms the heads before the tokens, which only a hook or another module could tell."""
        if self.config.model_type == "gemma3_text" and (not isinstance(norm, Norm) or call_obstacle(norm)):
            return norm(x.transpose(1, 2)).transpose(1, 2)
        return norm(x)
