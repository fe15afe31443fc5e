"""Which models, modules and tensors the operations can stand in for.

Patched modules ask at every call, since hooks and adapters may come after `patch`, and its report gives the answers.
"""

from __future__ import annotations

from typing import Any

import torch

from tiledsl.ops.huggingface.swapping import Patched

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3")
_MODELING = tuple(f"transformers.models.{name}.modeling_{name}" for name in _FAMILIES)
_CONFIGURATION = tuple(f"transformers.models.{name}.configuration_{name}" for name in _FAMILIES)
_PLAIN_TENSORS = ("Tensor", "Parameter", "FakeTensor", "FunctionalTensor")
"""The last two stand for the first two in a trace."""


def is_known_module(module: Any) -> bool:
    return isinstance(module, Patched) or type(module).__module__ in _MODELING


def is_known_config(config: Any) -> bool:
    """Gemma 3's own configuration holds a text model's and a vision model's."""
    return type(config).__module__ in _CONFIGURATION and config.model_type != "gemma3"


def are_plain(*tensors: torch.Tensor) -> bool:
    """Whether they are neither sharded nor quantized, and on a device that has the operations."""
    return all(type(x).__name__ in _PLAIN_TENSORS and (x.is_cuda or x.is_cpu) for x in tensors)


def weight_obstacle(module: Any) -> str | None:
    kind = type(module.weight).__name__
    return None if kind in _PLAIN_TENSORS else f"has a weight of type {kind}"


def call_obstacle(module: Any) -> str | None:
    """What would be lost if the module were not called."""
    if "forward" in module.__dict__:
        return "has a replaced `forward`"
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return "has hooks"
    shared = torch.nn.modules.module
    if shared._global_forward_hooks or shared._global_forward_pre_hooks:
        return "has global hooks"
    return "has global hooks" if shared._global_backward_hooks or shared._global_backward_pre_hooks else None


def linear_obstacle(parent: Any, name: str) -> str | None:
    """Why a fused GEMM cannot take the weight of this child in place of calling it."""
    linear = getattr(parent, name)
    if type(linear) is not torch.nn.Linear:
        return f"`{name}` is a {type(linear).__module__}.{type(linear).__name__}"
    obstacle = call_obstacle(linear) or weight_obstacle(linear) or (None if linear.bias is None else "has a bias")
    return obstacle and f"`{name}` {obstacle}"
