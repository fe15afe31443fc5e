"""A formula's graph for one form of call, with the guards under which it serves others."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tiledsl.fusion.tracing.composites  # noqa: F401  It registers every function.
from tiledsl import frontend
from tiledsl.diagnostics import Code, Error
from tiledsl.frontend import hooks
from tiledsl.frontend.context import ACTIVE, FORMULA, Trace, fail
from tiledsl.frontend.locations import Locator, location_of
from tiledsl.frontend.tracing import as_error
from tiledsl.frontend.watching import followed
from tiledsl.fusion.algebra.exchange import exchange_sums
from tiledsl.fusion.algebra.factors import Factors
from tiledsl.fusion.algebra.indexing import index_operands
from tiledsl.fusion.algebra.invariance import detach_idle_extremes
from tiledsl.fusion.graph.nodes import Expr, Tensor, const, given, merged, ref, upstream, walk, widened
from tiledsl.fusion.graph.rewriting import Notes
from tiledsl.fusion.graph.scalars import Guards, symbol
from tiledsl.fusion.graph.shaped import new_dim, shaped
from tiledsl.fusion.tracing.values import STATE, State, Value, call, describe, scalar
from tiledsl.ir.dtypes import DType, float32, int64

_MOST_TRACES = 4
_MODEST = 2.0**32
"""A scale within this factor of 1 is moved out of a max."""


class Described(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: list[Tensor]
    scalars: list[Expr]
    written: list[Tensor]
    """The results, as the function computes them."""
    results: list[Tensor]
    """The same, after the algebra."""
    is_tuple: bool
    guards: Guards
    python_guards: frontend.Guards
    notes: Notes


def scalar_symbols(numbers: Sequence[Any]) -> list[Expr]:
    return [symbol(at, None, float32 if isinstance(each, float) else int64) for at, each in enumerate(numbers)]


def values_of(arrays: Sequence[Any], symbols: Sequence[Expr], numbers: Sequence[Any]) -> dict[Expr, Any]:
    sizes = {symbol(at, dim): size for at, x in enumerate(arrays) for dim, size in enumerate(x.shape)}
    return sizes | dict(zip(symbols, numbers, strict=True))


def fingerprint(results: Sequence[Tensor]) -> str:
    """Text that is equal only for equal graphs."""
    numbers: dict[object, int] = {}
    lines = []
    for source in upstream(results):
        for x in walk(source.body, *source.axes, *source.over):
            attr = numbers[x.attr] if x.op == "ref" else x.attr
            lines += [repr((x.op, x.dtype, attr, [numbers[each] for each in x.args]))] * (x not in numbers)
            numbers.setdefault(x, len(numbers))
        lines.append(repr((source.kind, source.dtype, source.attr, source.shape, numbers[source.body])))
        numbers[source] = len(numbers)
    return "\n".join(lines)


def _input(number: int, array: Described, guards: Guards) -> tuple[Tensor, Value]:
    sizes = [guards.dimension(symbol(number, dim)) for dim in range(len(array.shape))]
    source, dims = given(sizes, array.dtype, number), list(map(new_dim, sizes))
    is_empty = any(size.number == 0 for size in sizes)
    element = widened(const(0, array.dtype) if is_empty else ref(source, map(merged, dims)))
    # As in torch, an array without axes does not widen the others.
    return source, Value(shaped(element, dims), array.dtype, weak=not sizes and array.dtype.is_float)


def _results(returned: Any) -> list[Tensor]:
    items = returned if isinstance(returned, tuple | list) and returned else [returned]
    for each in items:
        if not isinstance(each, Value):
            raise fail(Code.STRUCTURE, f"a formula returns an array or a tuple of arrays, found {describe(each)}")
    return [each.shaped.as_result(at, each.dtype) for at, each in enumerate(items)]


def trace(
    function: Callable[..., Any],
    arrange: Callable[[list[Value], list[Value]], inspect.BoundArguments],
    arrays: Sequence[Described],
    numbers: Sequence[int | float],
    constants: Sequence[object],
) -> Graph:
    """`arrange` puts the symbolic arrays and scalars in their places among the arguments."""
    symbols, location = scalar_symbols(numbers), location_of(inspect.unwrap(function).__code__)
    guards = Guards(values_of(arrays, symbols, numbers))

    def run() -> tuple[list[Tensor], list[Tensor], bool, Notes]:
        """Sizes that one run finds to be equal are one symbol in the next."""
        state = Trace(Locator(sys._getframe(), location))
        tokens: tuple[Any, ...] = ACTIVE.set(state), FORMULA.set(call), STATE.set(None)
        try:
            for _ in range(_MOST_TRACES):
                known = len(guards.equals)
                STATE.set(State(guards, notes := Notes()))
                inputs, values = zip(*(_input(at, each, guards) for at, each in enumerate(arrays)), strict=True)
                bound = arrange(list(values), [scalar(guards.simplest(each), weak=True) for each in symbols])
                results = _results(returned := function(*bound.args, **bound.kwargs))
                if len(guards.equals) == known:
                    break
            return list(inputs), results, isinstance(returned, tuple | list), notes
        except Exception as fault:
            raise as_error(state, fault, location) from (None if isinstance(fault, Error | NameError) else fault)
        finally:
            for token in tokens:
                token.var.reset(token)

    found, python_guards = followed(run, [function, *constants], hooks, lambda each: fingerprint(each[1]), location)
    inputs, written, is_tuple, notes = found
    is_positive = functools.cache(lambda x: guards.decide(x > 1 / _MODEST) and guards.decide(x < _MODEST))
    results = exchange_sums(index_operands(detach_idle_extremes(written, notes), notes), notes)
    results = Factors(notes, is_positive).run(results)
    return Graph(inputs, symbols, written, results, is_tuple, guards, python_guards, notes)
