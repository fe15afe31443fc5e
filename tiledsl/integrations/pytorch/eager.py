"""The short path of eager calls on plain tensors, which skips the dispatcher and its cost in Python kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from tiledsl.integrations import shortcuts
from tiledsl.integrations.autograd import Differentiable
from tiledsl.integrations.primitive import Primitive, Results, take_arrays
from tiledsl.integrations.pytorch.primitives import CustomOp, custom_op
from tiledsl.integrations.replay import Replayed
from tiledsl.integrations.symbolic_tensors import SymbolicTensor
from tiledsl.jit.torch_op.constants import never_trace
from tiledsl.runtime.generated_python import FunctionWriter, function_from, tuple_of
from tiledsl.runtime.interop import is_tensor, is_wrapper
from tiledsl.runtime.torch_state import is_intercepted, is_transformed

_FORWARD_AD = torch.autograd.forward_ad
_is_grad_enabled = torch.is_grad_enabled
_is_deterministic = getattr(torch._C, "_get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled)
_PLAIN = torch.Tensor, torch.nn.Parameter
_is_batched = getattr(torch._C._functorch, "is_legacy_batchedtensor", lambda tensor: False)


def _is_plain(args: Sequence[Any]) -> bool:
    """Whether nothing watches the call, and each tensor has memory of its own."""
    if is_intercepted() or is_transformed():
        return False
    for x in args:
        if (type(x) in _PLAIN or is_tensor(x)) and (
            x.is_meta or _is_batched(x) or (type(x) not in _PLAIN and is_wrapper(x))
        ):
            return False
    return True


def _run(primitive: Primitive, op: CustomOp, *args: Any) -> Results:
    return primitive.run(*args) if _is_plain(args) else op(*args)


class Eager:
    def __init__(self, pair: Differentiable) -> None:
        self.pair, self._op = pair, custom_op(pair.forward, pair)
        self.names = [*pair.parameters, *pair.forward.results]
        self._forward = Replayed(pair.forward.run)
        if backward := pair.backward:
            self.backward_op = custom_op(backward, pair)
            # One for each answer of `is_deterministic`.
            self.backwards = [Replayed(functools.partial(_run, backward, self.backward_op)) for _ in range(2)]
        self._nodes: dict[tuple[Any, ...], _Node] = {}

    def __call__(self, args: tuple[Any, ...]) -> Any:
        pair, state, is_symbolic = self.pair, shortcuts.running.get(None), isinstance(args[0], SymbolicTensor)
        records = state.is_grad_enabled if state and is_symbolic else _is_grad_enabled()
        nested = take_arrays(args[-1:], is_tensor)[1] if isinstance(args[-1], tuple) else ()
        places = tuple([at for at, x in enumerate(args) if getattr(x, "requires_grad", False)]) if records else ()
        if not _is_plain((*args, *nested)) or (nested and places):
            return pair.public(self._op(self._op.wanted_by(args), *args))
        if not places:
            return pair.public(self._forward(pair.unwanted, *args))
        wanted = pair.wanted_for([pair.parameters[at] for at in places])
        values = args + self._forward.call_with((wanted, *args))
        absent = frozenset([name for name, x in zip(self.names, values, strict=True) if x is None])
        if not (node := self._nodes.get(key := (places, absent, pair.unsaved(args)))):
            node = self._nodes[key] = _Node(self, *key)
        result = pair.public(values[len(args) :]) if is_symbolic else node.record(values)
        if state:
            state.calls.append(shortcuts.Recorded(node.record, values, result))
        return result


class _Node:
    """An `autograd.Function` for calls whose arguments at `places` require gradients. The forward has run by then.

    Each line costs a warm call, so the methods are generated. For `rms_norm` they read, simplified:

        def forward(context, values, *inputs):
            context.others = (values[3],)
            context.save_for_backward(values[0], values[1], values[8])
            return values[6]

        def backward(context, dout):
            x, weight, rstd = context.saved_tensors
            results = replayed.call_with((wanted, dout, x, weight, None, None, rstd, *context.others))
            return None, results[0], results[1]
    """

    def __init__(self, eager: Eager, places: tuple[int, ...], absent: frozenset[str], unsaved: tuple[str, ...]) -> None:
        """The backward gets None for what is `absent` or `unsaved`."""
        self._eager, self._pair = eager, (pair := eager.pair)
        self._names = [pair.parameters[at] for at in places]
        self._wanted, kinds = pair.wanted_for(self._names), pair.backward.parameters if pair.backward else {}
        self._public = [name for name in pair.forward.results[: pair.count] if name not in absent]
        saved = [name for name in pair.saved if name not in absent and name not in unsaved]
        self._tensors = [name for name in saved if kinds[name] == "Tensor" and name not in pair.consumed]
        self._others = [name for name in saved if name not in self._tensors]
        is_special = pair.consumed or any(name not in pair.varying or name in pair.identity for name in self._names)
        methods = {
            "forward": self._write_forward(),
            "backward": self._backward if is_special else self._write_backward(),
        }
        title = pair.forward.name.removesuffix("_forward").title().replace("_", "")
        never_trace(methods["backward"])
        kind = type(title, (torch.autograd.Function,), {name: staticmethod(each) for name, each in methods.items()})
        # torch's wrapper costs as much as a launch, and matters only under `torch.func`.
        scope = {"apply": super(torch.autograd.Function, kind).apply}  # type: ignore[misc]
        self.record = function_from(
            "record(values)", [f"return apply(values, {self._picked(self._names)[1:-1]})"], scope
        )
        """Takes the forward's arguments after `wanted`, and its results."""

    def _picked(self, names: Iterable[str]) -> str:
        return tuple_of(f"values[{self._eager.names.index(name)}]" for name in names)

    def _spread(self, upstream: Sequence[Any], missing: Any) -> list[Any]:
        given = dict(zip(self._public, upstream, strict=True))
        return [given.get(name, missing) for name in self._pair.forward.results[: self._pair.count]]

    def _write_forward(self) -> Callable[..., Any]:
        results = self._public
        lines = [
            f"context.others = {self._picked(self._others)}",
            f"context.save_for_backward{self._picked(self._tensors)}",
            f"return {self._picked(results)}{'[0]' * (len(results) == 1)}",
        ]
        return function_from("forward(context, values, *inputs)", lines, {})

    def _write_backward(self) -> Callable[..., Any]:
        writer, pair = FunctionWriter(), self._pair
        k, upstream = writer.constant, [writer.local() for _ in self._public]
        held = {name: writer.local() for name in (*self._tensors, *self._others)}
        args = tuple_of(
            [k(self._wanted), *self._spread(upstream, "None"), *(held.get(name, "None") for name in pair.saved)]
        )
        writer.lines += [
            f"if {k(_is_grad_enabled)}() or {k(_FORWARD_AD)}._current_level >= 0:",
            f"  return {k(self._backward)}(context, {', '.join(upstream)})",
            f"{tuple_of(held[name] for name in self._tensors)} = context.saved_tensors",
            f"{tuple_of(held[name] for name in self._others)} = context.others",
            f"results = {k(self._eager.backwards)}[{k(_is_deterministic)}()].call_with({args})",
            f"return None, {', '.join(f'results[{pair.varying.index(name)}]' for name in self._names)}",
        ]
        return writer.function(f"backward(context, {', '.join(upstream)})")

    def _backward(self, context: Any, *upstream: Any) -> tuple[Any, ...]:
        pair, eager = self._pair, self._eager
        pair.refuse(self._names)
        results: Results = ()
        if pair.backward:
            held = dict(zip((*self._tensors, *self._others), (*context.saved_tensors, *context.others), strict=True))
            context.others = [None if name in pair.consumed else held[name] for name in self._others]
            is_watched = _is_grad_enabled() or _FORWARD_AD._current_level >= 0
            backward = eager.backward_op if is_watched else eager.backwards[_is_deterministic()]
            results = backward(self._wanted, *self._spread(upstream, None), *map(held.get, pair.saved))
        gradients = pair.gradients(results, upstream[0])
        return None, *[gradients.get(name) for name in self._names]
