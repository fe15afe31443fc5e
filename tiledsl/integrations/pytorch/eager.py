"""The short path of eager calls on plain tensors, which skips the dispatcher and its cost in Python kernels."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tiledsl.integrations import shortcuts
from tiledsl.integrations.autograd import Differentiable
from tiledsl.integrations.primitive import Primitive, Results, take_arrays
from tiledsl.integrations.pytorch.primitives import CustomOp, custom_op
from tiledsl.integrations.replay import Replayed
from tiledsl.integrations.symbolic_tensors import SymbolicTensor
from tiledsl.jit.torch_op.constants import never_trace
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


def _picker(places: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    return operator.itemgetter(*places) if len(places) > 1 else lambda values: tuple([values[at] for at in places])


class Eager:
    def __init__(self, pair: Differentiable) -> None:
        self.pair, self._op = pair, custom_op(pair.forward, pair)
        self._forward = Replayed(pair.forward.run)
        if backward := pair.backward:
            self.backward_op = custom_op(backward, pair)
            # One for each answer of `is_deterministic`.
            self.backwards = [Replayed(functools.partial(_run, backward, self.backward_op)) for _ in range(2)]
        kind: Any = type(pair.forward.name.removesuffix("_forward").title().replace("_", ""), (_Function,), {})
        # torch's wrapper costs as much as a launch, and matters only under `torch.func`.
        self.apply = super(torch.autograd.Function, kind).apply  # type: ignore[misc]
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
        if not (node := self._nodes.get(key := (places, unsaved := pair.unsaved(args)))):
            node = self._nodes[key] = _Node(self, places, unsaved)
        values = args + self._forward(node.wanted, *args)
        result = node.results(values) if is_symbolic else node(values)
        if state:
            state.calls.append(shortcuts.Recorded(node, values, result))
        return result


class _Node:
    """How to record a call, and to run its backward, when the arguments at `places` require gradients.

    The forward has run by then. Each step picks from one tuple, which is the quickest that Python has.
    """

    def __init__(self, eager: Eager, places: tuple[int, ...], unsaved: tuple[str, ...]) -> None:
        self.eager, self.pair, self._apply = eager, (pair := eager.pair), eager.apply
        self.names = [pair.parameters[at] for at in places]
        self.wanted = pair.wanted_for(self.names)
        known, kinds = [*pair.parameters, *pair.forward.results], pair.backward.parameters if pair.backward else {}
        saved = [name for name in pair.saved if name not in unsaved]
        tensors = [name for name in saved if kinds[name] == "Tensor" and name not in pair.consumed]
        others = [name for name in saved if name not in tensors]
        self.tensors, self.others = (_picker([known.index(name) for name in each]) for each in (tensors, others))
        self.consumed = [at for at, name in enumerate(others) if name in pair.consumed]
        self._inputs, first = _picker(places), len(pair.parameters)
        self.results = operator.itemgetter(first if pair.count == 1 else slice(first, first + pair.count))
        # The backward's arguments, from `(wanted, None, *gradients, *tensors, *others)`.
        held = [*tensors, *others]
        order = [2 + pair.count + held.index(name) if name in held else 1 for name in pair.saved]
        self.arguments = _picker([0, *range(2, 2 + pair.count), *order])
        # The gradients of `_Function`'s inputs, from `(*results, None)`.
        self.gradients = _picker([-1, -1, *(pair.varying.index(n) for n in self.names if n in pair.varying)])
        is_special = pair.consumed or any(name not in pair.varying or name in pair.identity for name in self.names)
        self.is_simple = not is_special

    def __call__(self, values: tuple[Any, ...]) -> Any:
        """Records a call. `values` are the forward's arguments after `wanted`, and its results."""
        return self._apply(self, values, *self._inputs(values))

    def general_backward(self, context: Any, upstream: tuple[Any, ...]) -> tuple[Any, ...]:
        self.pair.refuse(self.names)
        results: Results = ()
        if self.pair.backward:
            args = self.arguments((self.wanted, None, *upstream, *context.saved_tensors, *context.others))
            context.others = [None if at in self.consumed else each for at, each in enumerate(context.others)]
            is_watched = _is_grad_enabled() or _FORWARD_AD._current_level >= 0
            results = (self.eager.backward_op if is_watched else self.eager.backwards[_is_deterministic()])(*args)
        gradients = self.pair.gradients(results, upstream[0])
        return None, None, *[gradients.get(name) for name in self.names]


class _Function(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, node: _Node, values: tuple[Any, ...], *inputs: Any) -> Any:
        context.node, context.others = node, node.others(values)
        context.save_for_backward(*node.tensors(values))
        return node.results(values)

    @staticmethod
    @never_trace
    def backward(context: Any, *upstream: Any) -> tuple[Any, ...]:
        node: _Node = context.node
        if not node.is_simple or _is_grad_enabled() or _FORWARD_AD._current_level >= 0:
            return node.general_backward(context, upstream)
        args = node.arguments((node.wanted, None, *upstream, *context.saved_tensors, *context.others))
        return node.gradients((*node.eager.backwards[_is_deterministic()](*args), None))
