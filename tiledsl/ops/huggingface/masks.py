"""The mask function of `attn_implementation="tiledsl"`, which describes a causal mask instead of filling one in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import masking_utils

from tiledsl.ops.huggingface.support import is_known_config


class CausalMask(NamedTuple):
    """Query `i` sees the keys up to `i`. At most one of `padding`, `offsets` and `starts` is given."""

    window: int | None = None
    padding: torch.Tensor | None = None
    """(batch, 1, 1, queries): whether each key is a token."""
    offsets: torch.Tensor | None = None
    """Where each packed sequence starts in the flattened batch, and where the last one ends."""
    longest: int = 0
    """The longest sequence in `offsets`."""
    starts: torch.Tensor | None = None
    """(batch, queries): where each query's packed sequence starts in its row."""
    ndim: int = 4
    """For a static cache, `generate` makes the mask and gives it to the model, which asks for this."""

    def dense(self, query: torch.Tensor, keys: int) -> torch.Tensor:
        """The same mask as bools, which broadcast to (batch, heads, queries, keys)."""
        batch, _, length, _ = query.shape
        own, key = torch.arange(length, device=query.device)[:, None], torch.arange(keys, device=query.device)
        seen = (key <= own) if self.window is None else (key <= own) & (key > own - self.window)
        if self.padding is not None:
            return seen & torch.nn.functional.pad(self.padding, (0, keys - length))
        if self.starts is not None:
            return seen & (key >= self.starts[:, None, :, None])
        if self.offsets is not None:
            flat = torch.arange(batch * length, device=query.device).view(batch, 1, length, 1)
            return seen & (key >= own - flat + self.offsets[torch.searchsorted(self.offsets, flat, right=True) - 1])
        return seen[None, None]


def _packed(sees: Callable[..., Any], batch: int, length: int, window: int | None, device: Any) -> CausalMask | None:
    """A sequence starts at each token that does not see the one before. None if a token sees the one after."""
    rows, tokens = torch.arange(batch, device=device)[:, None], torch.arange(length, device=device)
    head, earlier, later = rows.new_zeros(()), tokens[None, :-1], tokens[None, 1:]
    continues = sees(rows, head, later, earlier).expand(batch, -1)
    is_first = torch.nn.functional.pad(~continues, (1, 0), value=True)
    looks_ahead = sees(rows, head, earlier, later).any()
    if torch.compiler.is_compiling():
        # A graph cannot count the sequences, nor pick another kernel for the tokens of an image.
        torch._assert_async(~looks_ahead, "compiled tiledsl attention needs an `attention_mask` beside images")
        return CausalMask(window, starts=torch.where(is_first, tokens, 0).cummax(1).values.int())
    # `transformers` has just waited for the device, to learn that the batch is packed, so these waits cost little.
    if looks_ahead:
        return None
    offsets = torch.nn.functional.pad(is_first.flatten().nonzero()[:, 0], (0, 1), value=batch * length)
    return CausalMask(window, offsets=offsets.int(), longest=int(offsets.diff().max()))


def create_mask(**given: Any) -> CausalMask | torch.Tensor | None:
    """Takes the arguments of `masking_utils.sdpa_mask`, and gives its result for all that is not a `CausalMask`."""
    config, padding, length = given.get("config"), given.get("attention_mask"), given["q_length"]
    if isinstance(padding, CausalMask):
        return padding
    if not is_known_config(config):
        return masking_utils.eager_mask(**given)
    # A static cache counts its tokens on the device.
    is_aligned = not isinstance(given["q_offset"], torch.Tensor) and given["q_offset"] == given["kv_offset"] == 0
    is_causal = "allow_is_bidirectional_skip" not in given and not getattr(config, "use_bidirectional_attention", False)
    # The mask of a single query is already a padding mask.
    if is_causal and is_aligned and 1 < length <= given["kv_length"]:
        window, sees = given.get("local_size"), given["mask_function"]
        if given["allow_is_causal_skip"]:
            if padding is None:
                return CausalMask(window)
            return CausalMask(window, masking_utils.prepare_padding_mask(padding, length, 0)[:, None, None, :length])
        # Overlays by a model's own functions set `use_vmap`.
        if padding is None and length == given["kv_length"] and not given["use_vmap"] and sees.__name__ == "and_mask":
            mask = _packed(sees, given["batch_size"], length, window, given["device"])
            if mask is not None:
                return mask
    return masking_utils.sdpa_mask(**given)
