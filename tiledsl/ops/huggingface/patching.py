"""`patch`, and its report."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tiledsl.integrations.checks import argument_error, check_choice
from tiledsl.ops.huggingface import register


def _grouped(names: Iterable[str]) -> str:
    """Names that differ only in their layer become one."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(re.sub(r"\b\d+\b", "*", name), []).append(name or "the model")
    return ", ".join(f"{pattern} ({len(each)})" if each[1:] else each[0] for pattern, each in groups.items())


@dataclass(frozen=True)
class PatchReport:
    """By the names of `model.named_modules()`."""

    patched: dict[str, str] = field(default_factory=dict)
    """The operations that each module now runs."""
    left_alone: dict[str, str] = field(default_factory=dict)
    """Why each other norm, MLP, attention or loss runs its own code, in whole or in part."""

    def __str__(self) -> str:
        return "\n".join(
            f"{verb} {_grouped(name for name in entries if entries[name] == text)}: {text}"
            for verb, entries in (("patched", self.patched), ("left alone", self.left_alone))
            for text in dict.fromkeys(entries.values())
        )


def patch(model: Any, *, fused_loss: bool = True) -> PatchReport:
    """Makes a Llama, Mistral, Qwen or Gemma model of `transformers` run on these operations, in place.

    With `fused_loss`, a training step that is given `labels` returns no logits.
    """
    check_choice("fused_loss", fused_loss, (False, True))
    if not hasattr(model, "named_modules"):
        raise argument_error(f"`model` must be a torch module, found {type(model).__name__}")
    if not importlib.util.find_spec("transformers"):
        raise argument_error("`patch` is for models of `transformers`, which is not installed")
    from tiledsl.ops.huggingface.walking import patch_modules

    register()
    report = PatchReport()
    for name, operations, obstacle in patch_modules(model, fused_loss):
        (report.left_alone if obstacle else report.patched)[name] = obstacle or operations
    return report
