"""A patched causal language model, whose training loss never holds all of the logits."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutputWithPast

from tiledsl.integrations.autograd import is_transformed
from tiledsl.ops import cross_entropy, linear_cross_entropy
from tiledsl.ops.huggingface import NAME
from tiledsl.ops.huggingface.support import are_plain, linear_obstacle
from tiledsl.ops.huggingface.swapping import Patched

_CHUNK_ROWS, _MAX_CHUNKS = 1024, 8


def _capped_chunk(x: torch.Tensor, weight: torch.Tensor, target: torch.Tensor, cap: float, ignored: int) -> Any:
    logits = torch.tanh(torch.nn.functional.linear(x, weight) / cap) * cap
    return cross_entropy(logits.float(), target, ignore_index=ignored, reduction="sum")


def _capped_sum(x: torch.Tensor, weight: torch.Tensor, target: torch.Tensor, cap: float, ignored: int) -> Any:
    """`linear_cross_entropy` has no soft-capping, so the backward pass computes each chunk's logits again."""
    if is_transformed():  # `torch.func` takes no checkpoints.
        return _capped_chunk(x, weight, target, cap, ignored)
    count = min(x.shape[0] // _CHUNK_ROWS + 1, _MAX_CHUNKS)
    return sum(
        checkpoint(_capped_chunk, rows, weight, labels, cap, ignored, use_reentrant=False)
        for rows, labels in zip(x.chunk(count), target.chunk(count), strict=True)
    )


def _loss(model: Any, hidden: torch.Tensor, labels: torch.Tensor, kwargs: dict[str, Any]) -> Any:
    ignored, target = kwargs.get("ignore_index", -100), kwargs.get("shift_labels")
    items = kwargs.get("num_items_in_batch")
    if target is None:
        target = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignored)
    x, weight, target = hidden.flatten(0, -2), model.lm_head.weight, target.flatten().to(hidden.device)
    cap = model.config.final_logit_softcapping if model.config.model_type in ("gemma2", "gemma3_text") else None
    if cap is not None:
        total = _capped_sum(x, weight, target, cap, ignored)
        items = (target != ignored).sum() if items is None else items
    else:
        reduction = "mean" if items is None else "sum"
        total = linear_cross_entropy(x, weight, target, ignore_index=ignored, reduction=reduction).float()
    return total if items is None else total / (items.to(total.device) if torch.is_tensor(items) else items)


class CausalLM(Patched):
    _fuses_loss = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if CausalLM not in cls.__bases__:  # such as the subclass that sharding adds
            return
        original = super().forward  # type: ignore[misc]
        names = list(inspect.signature(original).parameters)[1:-1]

        # `generate` and `Trainer` read the signature to learn what to pass.
        @functools.wraps(original)
        def forward(self: CausalLM, *args: Any, **kwargs: Any) -> Any:
            if len(args) > len(names):
                return original(self, *args, **kwargs)
            return self._forward(original, **dict(zip(names, args, strict=False)), **kwargs)

        cls.forward = forward  # type: ignore[attr-defined]

    def obstacle(self: Any) -> str | None:
        if not self._fuses_loss:
            return "`fused_loss` is off"
        if self.loss_function is not ForCausalLMLoss:
            return "it has its own `loss_function`"
        return linear_obstacle(self, "lm_head")

    def _forward(self: Any, original: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and self.config._attn_implementation == NAME:
            # In a graph, `transformers` masks every batch as if it were packed.
            kwargs["is_unpacked"] = kwargs.get("position_ids") is None
        kept, wants_dict = kwargs.get("logits_to_keep", 0), kwargs.get("return_dict")
        if (
            kwargs.get("labels") is None
            or not (self.training and torch.is_grad_enabled())
            or not (isinstance(kept, int) and kept == 0)
            or not (self.config.return_dict and wants_dict in (None, True))
            or self.obstacle()
            or not are_plain(self.lm_head.weight)
        ):
            return original(self, **kwargs)
        inputs = {name: x for name, x in kwargs.items() if name not in ("labels", "logits_to_keep", "return_dict")}
        outputs = self.model(**inputs)
        rest = {name: x for name, x in outputs.items() if name != "last_hidden_state"}
        return CausalLMOutputWithPast(loss=_loss(self, outputs.last_hidden_state, kwargs["labels"], inputs), **rest)
