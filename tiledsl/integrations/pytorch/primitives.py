"""Each primitive as a custom op, such as `tiledsl::ops_norm_forward`, with autograd and a batching rule.

Its second argument is `wanted`, as a bit mask. DTensor takes the mesh from the first, and its cache of rules ignores
every constant before the first `int`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from tiledsl.integrations.arrays import empty
from tiledsl.integrations.autograd import Differentiable, is_deterministic, needs_gradient, no_second_derivative
from tiledsl.integrations.primitive import Primitive, Results, Wanted, holders, map_leaves, put_arrays, take_arrays
from tiledsl.integrations.pytorch import schemas
from tiledsl.integrations.pytorch.batching import batched
from tiledsl.integrations.replay import Replayed
from tiledsl.integrations.symbolic_tensors import SymbolicTensor
from tiledsl.jit.torch_op.constants import never_trace
from tiledsl.jit.torch_op.packing import pack, unpack
from tiledsl.runtime.interop import is_tensor
from tiledsl.runtime.torch_state import is_transformed, no_tangent, refuse_tangent

LIBRARY = torch.library.Library("tiledsl", "FRAGMENT")
PREFIX = "ops_"
"""`kernel.torch_op` puts users' operations in the same namespace."""


def _is_alias(first: Any, second: Any) -> bool:
    if isinstance(first, SymbolicTensor):
        return first.buffer is second.buffer
    return bool(torch._C._is_alias_of(first, second))


def _unaliased(args: tuple[Any, ...], results: Results) -> Results:
    given = [value for value in args if hasattr(value, "shape")]
    return tuple([empty(x) if x is not None and any(_is_alias(x, y) for y in given) else x for x in results])


class CustomOp:
    """`pair` is what the primitive is the forward or the backward of."""

    def __init__(self, primitive: Primitive, pair: Differentiable) -> None:
        self.primitive, self.pair, name = primitive, pair, PREFIX + primitive.name
        _, *types = ((schemas.type_of(annotation), each) for each, annotation in primitive.parameters.items())
        self._is_packed = types[-1][0] is None
        parameters = [f"{'Tensor?' if kind == 'Tensor' else kind} {each}" for kind, each in types if kind]
        parameters = [parameters[0], "int wanted", *parameters[1:], *schemas.PACKED * self._is_packed]
        LIBRARY.define(f"{name}({', '.join(parameters)}) -> ({', '.join(['Tensor'] * len(primitive.results))})")
        self.overload = getattr(torch.ops.tiledsl, name).default
        self._runs = Replayed(self._run), Replayed(self._run)
        self._function: Any = type(primitive.name.title().replace("_", ""), (_Function,), {})
        LIBRARY.impl(name, self._taking_schema(self._kernel), "CompositeExplicitAutograd")
        LIBRARY.impl(name, self._taking_schema(self._autograd), "Autograd")
        torch.library.register_fake(self.overload, self._taking_schema(self.describe), lib=LIBRARY)
        torch.library.register_vmap(self.overload, self._batched, lib=LIBRARY)

    def to_schema(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        wanted, first, *rest = args
        mask = sum(flag << place for place, flag in enumerate(wanted))
        return (first, mask, *rest[:-1], *pack(rest[-1])) if self._is_packed else (first, mask, *rest)

    def from_schema(self, args: Sequence[Any]) -> tuple[Any, ...]:
        first, mask, *rest = args
        wanted = tuple([bool(mask >> place & 1) for place in range(len(self.pair.varying))])
        return (wanted, first, *rest[:-4], unpack(*rest[-4:])) if self._is_packed else (wanted, first, *rest)

    def _taking_schema(self, function: Callable[[tuple[Any, ...]], Results]) -> Callable[..., Any]:
        def kernel(*args: Any) -> Any:
            results = function(self.from_schema(args))
            return results if len(results) > 1 else results[0]

        return never_trace(kernel)

    def describe(self, args: tuple[Any, ...]) -> Results:
        return _unaliased(args, self.primitive.describe(*args))

    def _run(self, *args: Any) -> Results:
        return self.primitive.run(*args, place=functools.partial(_unaliased, args))

    def _kernel(self, args: tuple[Any, ...]) -> Results:
        return self._runs[is_deterministic()](*args)

    def _batched(self, info: Any, axes: tuple[Any, ...], *args: Any) -> tuple[Any, Any]:
        batch_axes = [axis for each, axis in zip(args, axes, strict=True) if is_tensor(each)]
        batch_axes += axes[-4] if self._is_packed else []
        results = batched(self.primitive, self.dispatch, self.from_schema(args), batch_axes, info.batch_size)
        return tuple(zip(*results, strict=True)) if len(results) > 1 else results[0]

    def dispatch(self, args: tuple[Any, ...]) -> Results:
        results = self.overload(*self.to_schema(args))
        return results if isinstance(results, tuple) else (results,)

    def below_autograd(self, args: tuple[Any, ...]) -> Results:
        with torch._C._AutoDispatchBelowAutograd():
            return self.dispatch(args)

    def wanted_by(self, args: tuple[Any, ...]) -> Wanted:
        """What a forward must prepare for. Its arguments are those after `wanted`."""
        values = dict(zip(self.pair.parameters, args, strict=True))
        return tuple([needs_gradient(values[name]) for name in self.pair.varying])

    def _autograd(self, args: tuple[Any, ...]) -> Results:
        if torch.autograd.forward_ad._current_level >= 0:
            for name, value in zip(self.primitive.parameters, args, strict=True):
                map_leaves(functools.partial(refuse_tangent, name), value)
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in take_arrays(args, is_tensor)[1])):
            return self.below_autograd(args)
        if self.primitive is not self.pair.forward:
            return self.record(args)
        # A graph that was traced without gradients may be run with them.
        wanted = tuple(map(max, args[0], self.wanted_by(args[1:])))
        return self.record((wanted, *args[1:]))

    def record(self, args: tuple[Any, ...]) -> Results:
        holed, tensors = take_arrays(args, is_tensor)
        return self._function.apply(_Call(self, holed), *tensors)  # type: ignore[no-any-return]

    def __call__(self, *args: Any) -> Results:
        """`torch.func` differentiates only an `autograd.Function` that is applied above the dispatcher."""
        is_differentiated = is_transformed() and any(map(needs_gradient, take_arrays(args, is_tensor)[1]))
        return self.record(args) if is_differentiated else self.dispatch(args)


class _Call:
    """All of a call but its tensors, in a form that `torch.func` does not look into."""

    def __init__(self, op: CustomOp, holed: tuple[Any, ...]) -> None:
        self.op, self.holed = op, holed


class _Function(torch.autograd.Function):  # type: ignore[misc]
    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *tensors: Any) -> Results:
        return call.op.below_autograd(put_arrays(call.holed, tensors))

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], results: Results) -> None:
        (call, *tensors), pair = inputs, inputs[0].op.pair
        context.call = call
        if call.op.primitive is pair.forward:
            context.holed, saved = take_arrays(pair.to_save(put_arrays(call.holed, tensors)[1:], results), is_tensor)
            context.save_for_backward(*saved)
            context.mark_non_differentiable(*(x for x in results[pair.count :] if x is not None))
            context.set_materialize_grads(False)
            context.shapes = [x if x is None else (x.shape, x.dtype) for x in results[: pair.count]]

    @staticmethod
    def jvp(context: Any, *tangents: Any) -> NoReturn:
        raise no_tangent(context.call.op.primitive.name)

    @staticmethod
    @never_trace
    def backward(context: Any, *upstream: Any) -> tuple[Any, ...]:
        call, pair = context.call, context.call.op.pair
        if call.op.primitive is not pair.forward:
            raise no_second_derivative(call.op.primitive)
        names = holders(pair.forward.parameters, call.holed)
        pair.refuse(
            needed := [name if flag else None for name, flag in zip(names, context.needs_input_grad[1:], strict=True)]
        )
        if (some := next((each for each in upstream if each is not None), None)) is None:
            return (None,) * (1 + len(needed))
        pairs = zip(upstream, context.shapes, strict=False)
        given = [some.new_zeros(like[0], dtype=like[1]) if like and x is None else x for x, like in pairs]
        args = pair.wanted_for(needed), *given, *put_arrays(context.holed, context.saved_tensors)
        gradients = pair.gradients(custom_op(pair.backward, pair)(*args) if pair.backward else (), given[0])
        return None, *[name and gradients.get(name) for name in needed]


@functools.cache
def custom_op(primitive: Primitive, pair: Differentiable) -> CustomOp:
    return CustomOp(primitive, pair)
