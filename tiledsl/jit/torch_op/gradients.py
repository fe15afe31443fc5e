"""Refusing the derivatives of a custom operation that torch would silently get wrong."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tiledsl.diagnostics import Code, error
from tiledsl.runtime.torch_state import FORWARD_AD, refuse_tangent, stale_gradient, tensors_in, unrecorded_inputs


def guard_autograd(operation: Any, names: Sequence[str], mutated: Mapping[int, str]) -> None:
    """torch drops tangents, and keeps the history of a written tensor. Neither shows below its autograd kernel."""
    torch, forward_ad = sys.modules["torch"], sys.modules[FORWARD_AD]
    kernel = torch._library.autograd.make_autograd_impl(operation._opoverload, operation)
    core, redispatch = torch._C, operation._opoverload.redispatch

    def guarded(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if forward_ad._current_level >= 0:
            for name, value in zip(names, args, strict=False):
                for tensor in tensors_in([value]):
                    refuse_tangent(name, tensor)
        if not (core.is_grad_enabled() and core._any_requires_grad(*args)):
            # torch's kernel would do the same, more slowly.
            with core._AutoDispatchBelowAutograd():
                return redispatch(keys & core._after_autograd_keyset, *args, **kwargs)
        for place, name in mutated.items():
            if place < len(args) and core._any_requires_grad(args[place]):
                raise stale_gradient(name)
        return kernel(keys, *args, **kwargs)

    for key in ("AutogradCPU", "AutogradCUDA"):
        operation._lib.impl(operation._name, guarded, key, with_keyset=True)


@functools.cache
def _undifferentiable() -> Any:
    def forward(context: Any, name: str, gradient: Any, *inputs: Any) -> Any:
        context.operation = name
        return gradient.clone()

    def backward(context: Any, _: Any) -> None:
        message = f"`{context.operation}` has no second derivative: its `backward` calls a kernel directly"
        raise error(Code.ARGUMENTS, message, help="call an operation that has a `backward` of its own there")

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Undifferentiable", (sys.modules["torch"].autograd.Function,), members)


def checked_backward(name: str, backward: Callable[..., Any]) -> Callable[..., Any]:
    """Under `create_graph`, gradients that a direct call helped to compute are an error to differentiate."""
    torch = sys.modules["torch"]

    def padded(context: Any, *gradients: Any) -> tuple[Any, ...]:
        """torch wants a gradient for every input, including the constants that trail the arrays."""
        found = backward(context, *gradients)
        found = found if isinstance(found, tuple) else (found,)
        return found + (None,) * (len(context.needs_input_grad) - len(found))

    def tied(gradient: Any, inputs: list[Any]) -> Any:
        if isinstance(gradient, list | tuple):
            return type(gradient)(tied(each, inputs) for each in gradient)
        return None if gradient is None else _undifferentiable().apply(name, gradient, *inputs)

    def checked(context: Any, *gradients: Any) -> Any:
        if not torch.is_grad_enabled():
            return padded(context, *gradients)
        with unrecorded_inputs() as inputs:
            found = padded(context, *gradients)
        return tied(found, inputs) if inputs else found

    return checked
