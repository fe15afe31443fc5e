"""The graph of a formula's backward pass, and what the forward pass saves for it.

Whatever is no larger than an argument is saved. A larger tensor is recomputed if its reduction is short, as that of
attention's scores is, or if it is very large, as a language model's logits are.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Sequence

from tiledsl.fusion.algebra.factors import Factors
from tiledsl.fusion.gradients import differentiate
from tiledsl.fusion.graph.nodes import (
    Expr,
    Tensor,
    canonical,
    cast,
    const,
    factors_of,
    given,
    merged,
    reads,
    ref,
    upstream,
    widened,
)
from tiledsl.fusion.graph.reductions import CUT, array_shape
from tiledsl.fusion.graph.rewriting import transformed
from tiledsl.fusion.graph.scalars import Values, value_of
from tiledsl.fusion.graph.shaped import new_dim, shaped
from tiledsl.fusion.planning.chunks import HUGE
from tiledsl.fusion.tracing.trace import Graph
from tiledsl.ir.dtypes import float16

_SHORT = 256
"""In elements."""


def _factors(source: Tensor) -> Counter[Expr]:
    return Counter(each for size in source.shape for each in factors_of(size))


def _count(sizes: Sequence[Expr], values: Values) -> int:
    return math.prod(value_of(each, values) for each in sizes)


class Backward:
    def __init__(self, graph: Graph) -> None:
        self.notes, self._graph = graph.notes.copy(), graph
        self.notes.rewrites.clear()
        self._forward = set(upstream(graph.results))
        self.varying = [each for each in graph.inputs if each.dtype.is_float]
        self.upstreams = [given(array_shape(x), x.dtype, ("gradient", at)) for at, x in enumerate(graph.results)]
        self.seeds = [self._seed(*pair) for pair in zip(graph.results, self.upstreams, strict=True)]
        found = differentiate(graph.results, self.seeds, self.varying, self.notes)
        first = len(graph.results)
        gradients = [x.as_result(first + at, self.varying[at].dtype) for at, x in enumerate(found)]
        self.gradients = Factors(self.notes, None).run(self._from_results(gradients), self._forward)
        needed = upstream(self.gradients, lambda each: each in self._forward and self._is_small(each))
        self.candidates = [x for x in needed if x in self._forward and x.kind != "input" and x not in graph.results]
        """What the forward pass may have to save."""
        self.results = [each for each in graph.results if each in needed]
        """Those of its results that the gradients read."""

    def _seed(self, result: Tensor, gradient: Tensor) -> Expr:
        axes = iter(result.axes)
        return widened(ref(gradient, [merged([next(axes) for _ in range(count)]) for count in result.attr.factors]))

    def _from_results(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        """Read a result wherever recomputing it would need another tensor of its size."""
        forms: dict[Expr, tuple[Tensor, Expr]] = {}
        for result in self._graph.results:
            value = result.body.args[0] if result.body.op == "cast" else result.body
            is_costly = any(x.kind != "input" and len(x.axes) >= len(result.axes) for x in reads(value))
            if value.dtype.is_float and result.dtype.bits >= 16 and {*value.axes} == {*result.axes} and is_costly:
                forms[canonical(value)] = result, value
        depths = {each.depth for each in forms}

        def on_expr(x: Expr) -> Expr | None:
            if x.depth not in depths or not (found := forms.get(canonical(x))):
                return None
            names = dict(zip(found[1].axes, x.axes, strict=True))
            return widened(ref(found[0], [names[each] for each in found[0].axes]))

        done = transformed(gradients, self.notes, on_expr, fixed=self._forward)
        return [done[each].attr for each in gradients]

    def _is_small(self, source: Tensor) -> bool:
        arguments = (*self._graph.inputs, *self._graph.results)
        return source.attr == CUT or any(_factors(source) <= _factors(each) for each in arguments)

    def _is_saved(self, source: Tensor, values: Values) -> bool:
        count = functools.partial(_count, values=values)
        if self._is_small(source):
            return True
        if count([each.size for each in source.over]) > _SHORT and count(source.shape) < HUGE:
            return True
        largest = max(count(x.shape) for x in (*self._graph.inputs, *self._graph.results))
        return count(source.shape) <= largest and count(source.shape) < HUGE

    @functools.cached_property
    def has_one_scale(self) -> bool:
        """Whether one number scales all gradients. In float16 they would vanish before a scaled loss lifted them."""
        (first, *others), dtypes = self._graph.results, [each.dtype for each in self.varying]
        return (
            not others and not first.axes and first.dtype.is_float and float16 not in dtypes and bool(self.candidates)
        )

    def is_early(self, wanted: Sequence[bool], values: Values) -> bool:
        """Whether the forward pass computes the gradients, which spares a long dot that is too large to save."""
        again = self.recomputed(wanted, self.saved(wanted, values)) if self.has_one_scale and any(wanted) else []
        return any(x.kind == "dot" and _count([each.size for each in x.over], values) > _SHORT for x in again)

    @functools.cached_property
    def unscaled(self) -> list[Tensor]:
        """The gradients when that of the result is 1."""
        one = const(1, self.upstreams[0].dtype)
        done = transformed(
            self.gradients, self.notes, lambda x: one if x.attr is self.upstreams[0] else None, fixed=self._forward
        )
        return [done[each].attr for each in self.gradients]

    def scaled(self, unscaled: Tensor) -> tuple[Tensor, Tensor]:
        """A buffer for one of those, and the gradient that follows from it."""
        buffer = given(array_shape(unscaled), unscaled.dtype, ("unscaled", unscaled.attr.number))
        dims = list(map(new_dim, buffer.shape))
        value = widened(ref(buffer, map(merged, dims)))
        value *= cast(ref(self.upstreams[0], [const(0) for _ in self.upstreams[0].shape]), value.dtype)
        return buffer, shaped(value, dims).as_result(unscaled.attr.number, unscaled.dtype)

    def selected(self, wanted: Sequence[bool]) -> list[Tensor]:
        return [each for each, is_wanted in zip(self.gradients, wanted, strict=True) if is_wanted]

    def saved(self, wanted: Sequence[bool], values: Values) -> list[Tensor]:
        found = []

        def stop(each: Tensor) -> bool:
            is_saved = each in self.candidates and bool(self._is_saved(each, values))
            found.extend([each] * is_saved)
            return is_saved or each in self.results

        upstream(self.selected(wanted), stop)
        return [each for each in self.candidates if each in found]

    def recomputed(self, wanted: Sequence[bool], saved: Sequence[Tensor]) -> list[Tensor]:
        needed = upstream(self.selected(wanted), lambda each: each in saved or each in self.results)
        return [each for each in needed if each in self.candidates and each not in saved]
