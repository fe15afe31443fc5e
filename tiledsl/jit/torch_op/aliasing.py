"""Preserving the aliasing between arguments through torch's compiler.

Functionalization gives each written argument a copy, which separates it from an equal view that the kernel reads.
Inductor then removes copies, the user's own `clone()` among them, which can alias arguments that were separate. So
during functionalization an operation is replaced by its twin, which is also told which of its tensors are one array:

    op(x[:], x.view(-1))   ->   twin(empty, x.view(-1), same_as=[1, 1])
    op(x.clone(), x)       ->   twin(x, x, same_as=[0, _INPUT]), which clones again
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from tiledsl.runtime.aliasing import overlaps
from tiledsl.runtime.interop import is_tensor, read_array
from tiledsl.runtime.torch_state import tensors_in

SAME_AS = "tiledsl_same_as"
"""The twin's extra parameter: for each tensor of the call, the number of the one that stands for it."""
_INPUT = -1
"""Marks a graph input in `SAME_AS`. If two inputs share memory, that is the caller's doing and not inductor's."""


def flattened(args: Sequence[Any], mutated: Sequence[int]) -> tuple[list[Any], list[int]]:
    """The tensors of a call, and the numbers of the written ones."""
    tensors: list[Any] = []
    written: list[int] = []
    for place, value in enumerate(args):
        first = len(tensors)
        tensors += tensors_in([value])
        if place in mutated:
            written += range(first, len(tensors))
    return tensors, written


def replaced(args: Sequence[Any], tensors: Iterable[Any]) -> tuple[Any, ...]:
    supply = iter(tensors)

    def replace(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [replace(item) for item in value]
        return next(supply) if is_tensor(value) else value

    return tuple(map(replace, args))


def _is_identical(first: Any, second: Any) -> bool:
    """Compares functional tensors, which have no addresses."""
    if not sys.modules["torch"]._C._is_alias_of(getattr(first, "elem", first), getattr(second, "elem", second)):
        return False
    if (first.dtype, first.ndim, first.shape) != (second.dtype, second.ndim, second.shape):
        return False
    strides = zip(first.shape, first.stride(), second.stride(), strict=True)
    return bool(first.storage_offset() == second.storage_offset()) and all(s == t or n == 1 for n, s, t in strides)


def base_of(tensor: Any) -> Any:
    base = tensor._inference_mode_base if sys.modules["torch"].is_inference_mode_enabled() else tensor._base
    return tensor if base is None else base


def is_input(tensor: Any) -> bool:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    base, mode = base_of(tensor), get_proxy_mode()
    if not (mode and hasattr(base, "elem")):
        return False
    traced = get_proxy_slot(sys.modules["torch"]._from_functional_tensor(base.elem), mode.tracer, None)
    return bool(traced and traced.proxy.node.op == "placeholder")


def record_aliases(args: Sequence[Any], mutated: Sequence[int]) -> tuple[tuple[Any, ...], list[int]]:
    """The twin's arguments, in which one written tensor stands for all that are identical to it, and its `SAME_AS`."""
    tensors, written = flattened(args, mutated)
    same_as = [next((w for w in written if _is_identical(tensors[w], t)), n) for n, t in enumerate(tensors)]
    kept = [t if same_as[n] == n else t.new_empty(0) for n, t in enumerate(tensors)]
    return replaced(args, kept), [_INPUT if m == n and is_input(kept[n]) else m for n, m in enumerate(same_as)]


def restore_aliases(
    args: tuple[Any, ...], mutated: Sequence[int], same_as: Sequence[int], is_real: bool
) -> tuple[Any, ...]:
    """The kernel's arguments, from the twin's."""
    (tensors, written), is_alias = flattened(args, mutated), sys.modules["torch"]._C._is_alias_of
    is_changed = False
    for number, tensor in enumerate(tensors):
        if same_as[number] not in (number, _INPUT):
            tensors[number], is_changed = tensors[same_as[number]], True
        elif is_real and number not in written:
            for other in written:
                is_given = same_as[number] == same_as[other] == _INPUT
                if not is_given and is_alias(tensor, tensors[other]) and _may_overlap(tensor, tensors[other]):
                    tensors[number], is_changed = tensor.clone(), True
                    break
    return replaced(args, tensors) if is_changed else args


def _may_overlap(first: Any, second: Any) -> bool:
    one, other = read_array(first, "an argument"), read_array(second, "an argument")
    assert one and other
    return overlaps(one, other) is not False
