"""Joining a forward and a backward primitive into one function that torch and JAX can differentiate.

    @primitive("out", "rstd")
    def norm_forward(wanted: Wanted, x: Tensor, weight: Tensor, eps: float) -> Launches: ...

    @primitive("dx", "dweight")
    def norm_backward(wanted: Wanted, dout: Tensor, x: Tensor, weight: Tensor, rstd: Tensor) -> Launches: ...

    _norm = Differentiable(norm_forward, norm_backward)  # `_norm(x, weight, 1e-5)` gives `out`

Names connect the two. The backward takes the gradients of the results that the caller gets, and then the forward's
arguments and results that are to be saved. It gives the gradient of each argument that has one.

A result should be an array from `empty` and not a view of one, since torch forbids changing such a view.
Differentiating a gradient is an error, which torch meets only on a path from the gradient to what it depends on. So a
backward takes the forward's result, or else each argument that the gradients depend on.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from tiledsl.diagnostics import Error
from tiledsl.integrations.checks import argument_error
from tiledsl.integrations.primitive import SUM, Primitive, Split, Wanted, by_name
from tiledsl.integrations.symbolic_tensors import SymbolicTensor
from tiledsl.runtime.interop import is_jax, is_tensor
from tiledsl.runtime.torch_state import is_transformed as is_transformed


def needs_gradient(value: Any) -> bool:
    """In torch, at any level of `torch.func`'s transforms."""
    if not is_tensor(value) or not (torch := sys.modules["torch"]).is_grad_enabled():
        return False
    if value.requires_grad or not is_transformed():
        return bool(value.requires_grad)
    return (inner := torch.func.debug_unwrap(value, recurse=False)) is not value and needs_gradient(inner)


def is_deterministic() -> bool:
    """Whether a backward must be bitwise reproducible, and so cannot sum floats by atomics."""
    return "torch" in sys.modules and bool(sys.modules["torch"].are_deterministic_algorithms_enabled())


def no_gradient(name: str) -> Error:
    return argument_error(f"no gradient is computed for `{name}`", help="pass it with `.detach()`")


def no_second_derivative(primitive: Primitive) -> Error:
    message = f"no second derivative is computed through a formula or an operation of `tiledsl.ops` ({primitive.name})"
    return argument_error(message, help="use the framework's own operation where a gradient is differentiated")


def _gradients_split(split: Split, forward: Primitive) -> Split:
    """Each part contributes to the gradient of an argument that all parts share, and the other way round."""
    names = (name for name in (*forward.parameters, *forward.results) if split.get(name) != SUM)
    return {**split, **{f"d{name}": split.get(name, SUM) for name in names}}


class Differentiable:
    """A function of the forward's arguments after `wanted`. Without a backward, differentiating it is an error."""

    def __init__(
        self,
        forward: Primitive,
        backward: Primitive | None = None,
        *,
        splits: Callable[..., list[Split]] = lambda: [],
        unsaved: Callable[..., tuple[str, ...]] = lambda: (),
        consumed: Collection[str] = (),
        identity: Collection[str] = (),
        refusal: Callable[[str], Error] = no_gradient,
    ) -> None:
        """`splits` takes, by name, `rank`, `parts` and arguments of both primitives. `unsaved` takes the forward's.

        The backward gets None for what is `unsaved`. It may overwrite the `consumed` results, and then gets None for
        them if it runs again. An argument in `identity` gets the result's own gradient unless the backward gives one.
        `refusal` words the error for an argument that has no gradient.
        """
        self.forward, self.backward, self.consumed, self.refusal = forward, backward, consumed, refusal
        self.parameters = list(forward.parameters)[1:]
        self.varying = [name[1:] for name in backward.results] if backward else list(identity)
        """The arguments that have gradients, in the order of `wanted`."""
        self.identity, self._unsaved = identity, by_name(unsaved)
        self.unwanted = (False,) * len(self.varying)
        self.count = sum(not backward or f"d{name}" in backward.parameters for name in forward.results)
        """Of the results that the caller gets, which come first."""
        self.saved = list(backward.parameters)[1 + self.count :] if backward else []
        forward.splits = by_name(splits)
        if backward:
            backward.splits = lambda values: [_gradients_split(each, forward) for each in forward.splits(values)]
        DIFFERENTIABLES.append(self)

    def refuse(self, needed: Iterable[str | None]) -> None:
        """`needed` names the arguments whose gradients are asked for."""
        for name in needed:
            if name and name not in self.varying:
                raise self.refusal(name)

    def wanted_for(self, needed: Collection[str | None]) -> Wanted:
        return tuple([name in needed for name in self.varying])

    def unsaved(self, args: tuple[Any, ...]) -> tuple[str, ...]:
        return self._unsaved(dict(zip(self.parameters, args, strict=True)))  # type: ignore[no-any-return]

    def to_save(self, args: tuple[Any, ...], results: tuple[Any, ...]) -> tuple[Any, ...]:
        """The backward's arguments after the gradients, from the forward's after `wanted`."""
        values = dict(zip((*self.parameters, *self.forward.results), (*args, *results), strict=True))
        unsaved = self.unsaved(args)
        return tuple([None if name in unsaved else values[name] for name in self.saved])

    def gradients(self, results: tuple[Any, ...], upstream: Any) -> Mapping[str, Any]:
        """By argument, from the results of the backward."""
        given = {name: each for name, each in zip(self.varying, results, strict=False) if each is not None}
        return dict.fromkeys(self.identity, upstream) | given

    def public(self, results: tuple[Any, ...]) -> Any:
        """Those that are None are left out, and the backward gets None for their gradients."""
        if self.count == 1:
            return results[0]
        given = tuple([each for each in results[: self.count] if each is not None])
        return given if len(given) > 1 else given[0]

    @functools.cached_property
    def for_torch(self) -> Callable[[tuple[Any, ...]], Any]:
        return importlib.import_module("tiledsl.integrations.pytorch.eager").Eager(self)  # type: ignore[no-any-return]

    def __call__(self, *args: Any) -> Any:
        if is_tensor(args[0]) or isinstance(args[0], SymbolicTensor):
            return self.for_torch(args)
        if is_jax(args[0]):
            return importlib.import_module("tiledsl.integrations.jax_calls").call(self, args)
        return self.public(self.forward.run(self.unwanted, *args))


DIFFERENTIABLES: list[Differentiable] = []
