"""Primitives: the forward and backward passes of operations, in the one form that every framework can run.

    @primitive("out")
    def scale_forward(wanted: Wanted, x: Tensor, by: float) -> Launches:
        (out,) = yield (empty(x),)
        launch(scaled, as_rows(x), by, as_rows(out))

Up to its `yield`, a primitive only allocates its results. That part is also torch's fake implementation and JAX's
shape rule, so it must decide as little as it can by sizes, which may be symbolic. It then fills the arrays that are
sent back. Those are its own, except that XLA sends its buffers, and torch's custom op replaces a view of an argument.

A primitive gets a warm launcher (`replay.py`), so it may only allocate, take views and launch. Views are best
taken inside it, where they cost a warm call nothing, and give autograd and DTensor nothing to record.

Its annotations are its schema. Only the last parameter may hold anything else, such as functions or tuples of arrays.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any

from tiledsl.integrations.arrays import Tensor

Results = tuple[Tensor, ...]
Launches = Generator[Results, Results, None]
Wanted = tuple[bool, ...]
"""Every primitive's first parameter: for each result of the backward pass, whether it may be asked for."""

SUM, STACK = "sum", "stack"
Split = Mapping[str, int | str]
"""One way to cut a call into independent calls, which DTensor's sharding rules and `vmap`'s batching rule follow from.

It names the axis along which each argument and result is cut, or says that its parts `SUM` to it. Any other is whole.
`STACK` stands for a new leading axis, which the primitive takes as it does the others.
"""


def leading(count: int, *names: str) -> list[Split]:
    """For arrays that share `count` leading axes, and could have more."""
    return [dict.fromkeys(names, axis) for axis in (STACK, *range(count))]


class Primitive:
    def __init__(self, function: Callable[..., Launches], results: tuple[str, ...]) -> None:
        self.function, self.name, self.results = function, function.__name__, results
        self.parameters = {name: str(each.annotation) for name, each in inspect.signature(function).parameters.items()}
        """With their annotations."""
        self.splits: Callable[[Mapping[str, Any]], list[Split]] = lambda values: []
        """From the arguments by name, with the `rank` of the first array and the number of `parts`."""

    def describe(self, *args: Any) -> Results:
        """Its results, unwritten."""
        return next(self.function(*args))

    def run(self, *args: Any, place: Callable[[Results], Results] | None = None) -> Results:
        """`place` may replace the results before they are written."""
        steps = self.function(*args)
        results = place(next(steps)) if place else next(steps)
        try:
            steps.send(results)
        except StopIteration:
            return results
        raise AssertionError(f"`{self.name}` yields twice")

    def splits_of(self, args: tuple[Any, ...], parts: int) -> list[Split]:
        rank = next(len(value.shape) for value in args if hasattr(value, "shape"))
        return self.splits(dict(zip(self.parameters, args, strict=True), rank=rank, parts=parts))


def primitive(*results: str) -> Callable[[Callable[..., Launches]], Primitive]:
    return lambda function: Primitive(function, results)


def by_name(function: Callable[..., Any]) -> Callable[[Mapping[str, Any]], Any]:
    """`function`, given a mapping that has a value for each of its parameters."""
    names = list(inspect.signature(function).parameters)
    return lambda values: function(*[values[name] for name in names])


class Hole:
    """Where an array was."""


def take_arrays(values: Iterable[Any], is_array: Callable[[Any], bool]) -> tuple[tuple[Any, ...], list[Tensor]]:
    """`values` with a `Hole` for each array, also within tuples, and those arrays."""
    arrays = []

    def take(value: Any) -> Any:
        if not is_array(value):
            return value
        arrays.append(value)
        return Hole

    return map_leaves(take, tuple(values)), arrays


def put_arrays(holed: tuple[Any, ...], arrays: Iterable[Tensor]) -> tuple[Any, ...]:
    supply = iter(arrays)
    return tuple(map_leaves(lambda value: next(supply) if value is Hole else value, holed))


def holders(parameters: Iterable[str], holed: tuple[Any, ...]) -> list[str]:
    """For each hole, the parameter that it is in."""
    pairs = zip(parameters, holed, strict=True)
    return [name for name, value in pairs for _ in take_arrays([value], lambda leaf: leaf is Hole)[1]]


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)([map_leaves(change, item) for item in value])
    return change(value)
