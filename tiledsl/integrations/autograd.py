"""Joining a forward and a backward into one function that torch can differentiate.

    def _forward(training, x, scale):
        out = empty(x)
        launch(scaled, as_rows(x), scale, as_rows(out))
        return out, (scale,)

    def _backward(wanted, saved, dout):
        return _forward(False, dout, *saved)[0], None

    _scale = differentiable("scale", _forward, _backward)  # `_scale(x, 2.0)` gives `out`, from a `ScaleBackward` node

`training` says whether a backward may follow. The forward returns its result (an array or a tuple of them), and a tuple
of what to save, which may hold anything. `wanted` has a flag for each argument, and the backward returns a gradient or
None for each. A result should be an array from `empty` and not a view of one, since torch forbids changing such a view.

Differentiating a gradient is an error, which torch meets only on a path from the gradient to what it depends on. So a
forward saves its result, or else each argument that the gradients depend on: the argument itself, not a view of it.

Both get a warm launcher (`replayed`), so they must do nothing but allocate, take views and launch. Views are best taken
inside them, where they cost a warm call nothing, and give autograd nothing to record.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, cast

from tiledsl.integrations.checks import argument_error
from tiledsl.integrations.replay import replayed

Forward = Callable[..., tuple[Any, tuple[Any, ...]]]
Backward = Callable[..., tuple[Any, ...]]
_USE_TORCH = "use torch's own operation where a gradient is differentiated"


def needs_gradient(value: Any) -> bool:
    return bool(getattr(value, "requires_grad", False) and sys.modules["torch"].is_grad_enabled())


def is_deterministic() -> bool:
    """Whether a backward must be bitwise reproducible, and so cannot sum floats by atomics."""
    return bool(sys.modules["torch"].are_deterministic_algorithms_enabled())


def differentiable(name: str, forward: Forward, backward: Backward) -> Callable[..., Any]:
    forward, backwards = replayed(forward), (replayed(backward), replayed(backward))

    @functools.cache
    def recorded() -> Callable[..., Any]:
        return _torch_function(name.title().replace("_", ""), forward, backwards)

    def call(*args: Any) -> Any:
        for value in args:
            if needs_gradient(value):
                return recorded()(args)
        return forward(False, *args)[0]

    return call


@functools.cache
def _final_gradients() -> Callable[..., Any]:
    """`(name, compute, *sources)` gives `compute()`, as gradients that depend on `sources` but have no derivative.

    torch's `once_differentiable` ignores the saved tensors, and hangs its error on new leaves, which `grad` prunes.
    """

    def forward(context: Any, name: str, compute: Callable[[], tuple[Any, ...]], *sources: Any) -> tuple[Any, ...]:
        context.node = name
        return tuple(None if gradient is None else gradient.detach() for gradient in compute())

    def backward(context: Any, *_: Any) -> None:
        message = f"no second derivative is computed through an operation of `tiledsl.ops` ({context.node}Backward)"
        raise argument_error(message, help=_USE_TORCH)

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    kind: Any = type("NoSecondDerivative", (sys.modules["torch"].autograd.Function,), members)
    return cast(Callable[..., Any], kind.apply)


def _torch_function(name: str, forward: Forward, backwards: tuple[Backward, Backward]) -> Callable[..., Any]:
    """`backwards` has a separate warm launcher for each answer of `is_deterministic`."""
    torch = sys.modules["torch"]
    forward_ad = torch.autograd.forward_ad
    is_tensor: Callable[[type], bool] = functools.cache(lambda kind: issubclass(kind, torch.Tensor))

    def run_forward(context: Any, *args: Any) -> Any:
        result, saved = forward(True, *args)
        tensors, others = [], []
        for place, item in enumerate(saved):
            if item is None or is_tensor(type(item)):
                tensors.append(item)
            else:
                tensors.append(None)
                others.append((place, item))
        context.others = others
        context.save_for_backward(*tensors)
        return result

    def run_backward(context: Any, *gradients: Any) -> Any:
        saved = list(context.saved_tensors)
        for place, item in context.others:
            saved[place] = item
        if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(g).tangent is not None for g in gradients):
            message = f"no forward-mode derivative is computed through a gradient of `tiledsl.ops` ({name}Backward)"
            raise argument_error(message, help=_USE_TORCH)
        backward, args = backwards[is_deterministic()], (context.needs_input_grad, tuple(saved), *gradients)
        if not torch.is_grad_enabled():
            return backward(*args)
        return _final_gradients()(name, lambda: backward(*args), *saved, *gradients)

    members = {"forward": staticmethod(run_forward), "backward": staticmethod(run_backward)}
    kind: Any = type(name, (torch.autograd.Function,), members)
    # torch's wrapper costs as much as a launch, and matters only under `torch.func`, where it raises an error.
    unwrapped = super(torch.autograd.Function, kind).apply
    is_transformed = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)
    return lambda args: kind.apply(*args) if is_transformed() else unwrapped(*args)
