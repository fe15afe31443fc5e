"""Preserving the position of a written view through torch's compiler.

torch records a written view by its offset in the storage, which is wrong once an input starts elsewhere in its own. So
the twin of `aliasing.py` gets the view's base, and the view's place in that:

    op(x[1])   ->   twin(x, views=[1, x.stride(0), x.size(1), x.stride(1)])
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from tiledsl.jit.torch_op.aliasing import base_of, flattened, is_input, replaced
from tiledsl.runtime.torch_state import tensors_in

VIEWS = "tiledsl_views"
"""A parameter of the twin: for each tensor `_WHOLE`, or the rank, offset, sizes and strides of a view of it."""
_WHOLE = -1


@functools.cache
def opaque_clone() -> Any:
    """A clone that inductor cannot remove. A graph from torch's cache may call it, so it is defined with the twins."""
    torch = sys.modules["torch"]
    clone = torch.library.custom_op("tiledsl::clone", torch.clone, mutates_args=(), schema="(Tensor x) -> Tensor")
    clone.register_fake(lambda x: torch.empty_like(x))
    return clone


def _offset(view: Any, base: Any) -> Any:
    """The position of a view in its base, or None if the compiled graph might get it wrong."""
    from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true

    # If inductor has to copy a base that does not start its storage, it adds that offset twice.
    if not statically_known_true(base.storage_offset() == 0):
        return None
    if is_concrete_int(offset := view.storage_offset()):
        return offset
    # The graph would read a symbolic offset from the view, with the base's in it, so it is made anew from a stride.
    for stride in base.stride():
        is_multiple = statically_known_true(stride > 0) and statically_known_true(offset % stride == 0)
        if is_multiple and is_concrete_int(steps := offset // stride):
            return int(steps) * stride
    return None


@contextlib.contextmanager
def record_views(args: Sequence[Any], mutated: Sequence[int]) -> Iterator[tuple[tuple[Any, ...], list[Any]]]:
    """The twin's arguments and `VIEWS`. Where a view's place is unsure, the twin writes a copy, to be copied back."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    tensors, written = flattened(args, mutated)
    inputs = [base_of(tensors[number]) for number in written if is_input(tensors[number])]
    views, copies = [[_WHOLE] for _ in tensors], []
    for number in written:
        view, base = tensors[number], base_of(tensors[number])
        if (offset := _offset(view, base)) is None or base.dtype != view.dtype:
            tensors[number] = opaque_clone()(view)
            copies.append((view, tensors[number]))
        elif base is not view:
            tensors[number], views[number] = base, [view.ndim, offset, *view.shape, *view.stride()]
    yield replaced(args, tensors), [*itertools.chain(*views)]
    for view, copy in copies:
        view.copy_(copy)
    # An input's new value passes for a buffer of the graph's own, which a backward pass would be free to overwrite.
    placeholders = get_proxy_mode().tracer.graph.find_nodes(op="placeholder") if inputs else ()
    if any(node.name.startswith("tangents") for node in placeholders):
        for base in inputs:
            base.copy_(opaque_clone()(base))


def restore_views(args: tuple[Any, ...], views: Sequence[Any]) -> tuple[Any, ...]:
    numbers = iter(views)

    def restored(base: Any) -> Any:
        if (rank := next(numbers)) == _WHOLE:
            return base
        offset, *rest = itertools.islice(numbers, 1 + 2 * rank)
        return base.as_strided(rest[:rank], rest[rank:], base.storage_offset() + offset)

    return replaced(args, map(restored, tensors_in(args)))
