"""Finding the modules of a model that can be patched."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from typing import Any

from tiledsl.ops.huggingface import NAME
from tiledsl.ops.huggingface.layers import MLP, Attention, GemmaNorm, Norm
from tiledsl.ops.huggingface.loss import CausalLM
from tiledsl.ops.huggingface.support import is_known_config, is_known_module
from tiledsl.ops.huggingface.swapping import Patched, subclass

Outcome = tuple[str, str, str | None]
"""A module's name, the operations for it, and why it does not run them."""


def _is_decoder(module: Any) -> bool:
    """Sharding gives a model a subclass."""
    config = getattr(module, "config", None)
    is_model = any(kind.__module__.startswith("transformers.models.") for kind in type(module).__mro__)
    return is_model and is_known_config(config) and hasattr(module, "layers") and hasattr(module, "rotary_emb")


def _is_foreign(function: Any, home: str) -> bool:
    """Other libraries patch the classes and functions of `transformers`."""
    return inspect.isfunction(function := inspect.unwrap(function)) and function.__globals__["__name__"] != home


def _stranger(module: Any, suffix: str) -> str | None:
    """Why the module may compute something other than the class of `transformers` whose name ends so."""
    kind: Any = type(module)
    kind = kind.__mro__[kind.__mro__.index(Patched) + 1] if isinstance(module, Patched) else kind
    if not is_known_module(module) or not kind.__name__.endswith(suffix):
        return f"is a {kind.__module__}.{kind.__name__}"
    if "forward" in vars(module) or _is_foreign(kind.forward, kind.__module__):
        return "has a replaced `forward`"
    return None


def _rope_obstacle(decoder: Any, attention: Any) -> str | None:
    if stranger := _stranger(decoder.rotary_emb, "RotaryEmbedding"):
        return f"`rotary_emb` {stranger}"
    home = type(attention).__module__
    is_replaced = _is_foreign(getattr(sys.modules[home], "apply_rotary_pos_emb", None), home)
    return "`apply_rotary_pos_emb` is replaced" if is_replaced else None


def _swap(module: Any, patched: type, suffix: str, obstacle: str | None = None) -> str | None:
    if stranger := _stranger(module, suffix):
        return f"it {stranger}"
    if obstacle:
        return obstacle
    if not isinstance(module, Patched):
        module.__class__ = subclass(patched, module.__class__)
    found: str | None = module.obstacle()
    return found


def _patch_decoder(decoder: Any, prefix: str) -> Iterator[Outcome]:
    config = decoder.config
    attentions = [module for name, module in decoder.named_modules() if name.endswith(".self_attn")]
    takes_masks = not any(_stranger(module, "Attention") for module in attentions)
    # These make a causal mask all the same, which eager attention always applies and sdpa only beside padding.
    is_ambiguous = config.model_type in ("gemma", "gemma2") and getattr(config, "use_bidirectional_attention", False)
    # Flash attention reads packed batches differently, and only eager attention gives weights at every call.
    is_replaceable = config._attn_implementation in ("sdpa", "eager") and not config.output_attentions
    if takes_masks and is_replaceable and not is_ambiguous:
        decoder.set_attn_implementation(NAME)
    norm = GemmaNorm if config.model_type.startswith("gemma") else Norm
    for name, module in decoder.named_modules(prefix=prefix):
        role = name.rpartition(".")[2]
        if role.endswith("norm"):
            yield name, "rms_norm", _swap(module, norm, "RMSNorm")
        elif role == "mlp":
            yield name, "gated_mlp", _swap(module, MLP, "MLP")
        elif role == "self_attn":
            yield name, "rope and attention", _swap(module, Attention, "Attention", _rope_obstacle(decoder, module))


def patch_modules(module: Any, fused_loss: bool, name: str = "") -> Iterator[Outcome]:
    if _is_decoder(module):
        yield from _patch_decoder(module, name)
    elif not any(map(_is_decoder, module.modules())):
        yield name, "", f"{type(module).__name__} is not a Llama, Mistral, Qwen or Gemma text model"
    else:
        for child_name, child in module.named_children():
            if child_name != "lm_head":
                yield from patch_modules(child, fused_loss, f"{name}.{child_name}".lstrip("."))
            else:
                if is_known_module(module):
                    module._fuses_loss = fused_loss
                yield name, "linear_cross_entropy", _swap(module, CausalLM, "ForCausalLM")
