"""The rule for `torch.vmap`: one call if the batch can join an axis that the primitive splits, or else a loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tiledsl.integrations.primitive import STACK, SUM, Primitive, Results, holders, put_arrays, take_arrays
from tiledsl.runtime.interop import is_tensor


def batched(
    primitive: Primitive,
    call: Callable[[tuple[Any, ...]], Results],
    args: tuple[Any, ...],
    axes: Sequence[int | None],
    size: int,
) -> list[tuple[Any, int | None]]:
    """Each result with its batch axis. `axes` has that of each tensor in `args`."""
    holed, tensors = take_arrays(args, is_tensor)
    names = holders(primitive.parameters, holed)
    stacks = [x.expand(size, *x.shape) if at is None else x.movedim(at, 0) for x, at in zip(tensors, axes, strict=True)]
    one = put_arrays(holed, (torch.empty(x.shape[1:], dtype=x.dtype, device="meta") for x in stacks))
    described = primitive.describe(*one)
    if not size:
        return [(None, None) if x is None else (stacks[0].new_empty(0, *x.shape, dtype=x.dtype), 0) for x in described]
    varying = [name for name, axis in zip(names, axes, strict=True) if axis is not None]
    varying += [name for name, x in zip(primitive.results, described, strict=True) if x is not None]
    for split in primitive.splits_of(one, 1):
        if all(split.get(name, SUM) != SUM for name in varying) and SUM not in map(split.get, names):
            parts = zip(names, tensors, stacks, strict=True)
            results = call(put_arrays(holed, (_joined(stack, split[n]) if n in split else x for n, x, stack in parts)))
            return [_parted(x, split.get(name), size) for name, x in zip(primitive.results, results, strict=True)]
    calls = [call(put_arrays(holed, (x[number] for x in stacks))) for number in range(size)]
    return [(None, None) if each[0] is None else (torch.stack(each), 0) for each in zip(*calls, strict=True)]


def _joined(stack: Any, axis: Any) -> Any:
    return stack if axis == STACK else stack.movedim(0, at := axis % (stack.ndim - 1)).flatten(at, at + 1)


def _parted(x: Any, axis: Any, size: int) -> tuple[Any, int | None]:
    if x is None or axis == STACK:
        return x, None if x is None else 0
    return x.unflatten(axis, (size, x.shape[axis] // size)), axis % x.ndim
