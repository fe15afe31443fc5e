"""Operations under JAX's transforms: each primitive is one custom call of XLA's, and a pair is a `custom_vjp`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import jax
import numpy as np

from tiledsl.integrations.autograd import Differentiable, no_second_derivative
from tiledsl.integrations.primitive import Primitive, Results, holders, put_arrays, take_arrays
from tiledsl.jit.arguments import constant_key
from tiledsl.jit.call_site import errors_at_call_site
from tiledsl.jit.jax_op import ffi_call


def _is_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray)


@dataclass(frozen=True)
class _Run:
    """What XLA calls. Equal ones share what it has compiled."""

    primitive: Primitive
    key: tuple[Any, ...]
    holed: tuple[Any, ...] = field(compare=False)

    @property
    def __name__(self) -> str:
        return self.primitive.name

    def __call__(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self.primitive.run(*put_arrays(self.holed, inputs), place=lambda results: _filled(results, outputs))


def _filled(results: Results, arrays: Sequence[Any]) -> Results:
    supply = iter(arrays)
    return tuple([None if each is None else next(supply) for each in results])


def _launch(primitive: Primitive, *args: Any) -> Results:
    holed, arrays = take_arrays(args, _is_array)
    described = jax.eval_shape(lambda *given: primitive.describe(*put_arrays(holed, given)), *arrays)
    run, results = _Run(primitive, constant_key(holed, primitive.name), holed), [x for x in described if x is not None]
    launch = jax.custom_jvp(lambda *given: ffi_call(run, results, *given))

    @launch.defjvp  # type: ignore[untyped-decorator]
    @errors_at_call_site
    def _(*_: object) -> NoReturn:
        raise no_second_derivative(primitive)

    return _filled(described, launch(*arrays))


def _instantiated(gradient: Any) -> Any:
    if gradient is None or gradient.dtype == jax.dtypes.float0:  # that of an integer
        return None
    is_zero = isinstance(gradient, jax.custom_derivatives.SymbolicZero)
    return jax.numpy.zeros(gradient.shape, gradient.dtype) if is_zero else gradient


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Saved:
    holed: tuple[Any, ...]
    needed: tuple[str | None, ...]
    """For each array, its parameter if that is being differentiated."""


def _typed_alike(arrays: Sequence[Any]) -> list[Any]:
    """Whole on each device, and varying along the same axes of a `shard_map`, as the gradients of the call will be.

    JAX transposes these two steps into the slice and the sum that each gradient then needs.
    """
    varying = frozenset().union(*(jax.typeof(each).manual_axis_type.varying for each in arrays))

    def retyped(array: Any) -> Any:
        known = jax.typeof(array)
        if any(known.sharding.spec):
            array = jax.sharding.reshard(array, jax.NamedSharding(known.sharding.mesh, jax.P()))
        missing = tuple(varying - known.manual_axis_type.varying)
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    return list(map(retyped, arrays))


def call(pair: Differentiable, args: tuple[Any, ...]) -> Any:
    holed, arrays = take_arrays(args, _is_array)
    names = holders(pair.parameters, holed)

    @jax.custom_vjp  # type: ignore[untyped-decorator]
    def function(*given: Any) -> Results:
        return _launch(pair.forward, pair.unwanted, *put_arrays(holed, given))[: pair.count]

    @errors_at_call_site
    def forward(*primals: Any) -> tuple[Results, Any]:
        needed = tuple([name if each.perturbed else None for name, each in zip(names, primals, strict=True)])
        pair.refuse(needed)
        given = put_arrays(holed, (each.value for each in primals))
        results = _launch(pair.forward, pair.wanted_for(needed), *given)
        rest, saved = take_arrays(pair.to_save(given, results), _is_array)
        return results[: pair.count], (_Saved(rest, needed), saved)

    def backward(residuals: tuple[_Saved, Any], cotangents: Results) -> Results:
        (kept, saved), upstream = residuals, list(map(_instantiated, cotangents))
        given = pair.wanted_for(kept.needed), *upstream, *put_arrays(kept.holed, saved)
        gradients = pair.gradients(_launch(pair.backward, *given) if pair.backward else (), upstream[0])
        return tuple([name and gradients.get(name) for name in kept.needed])

    function.defvjp(forward, backward, symbolic_zeros=True)
    return pair.public(function(*_typed_alike(arrays)))
