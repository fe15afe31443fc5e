"""Reverse-mode differentiation of a graph. The result is another graph, which reads the first one's tensors.

Gradients are gathered by expression, whatever its axes are called, so that `exp(s - max)` gets one gradient from all
the sums that inline it. A `where` stays outermost in a gradient, so the arm that was not chosen can never make it NaN.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import operator
from collections.abc import Mapping, Sequence

from tiledsl.frontend.library.derivatives import RULES
from tiledsl.fusion.graph.nodes import (
    Expr,
    Tensor,
    apply,
    axis,
    canonical,
    cast,
    const,
    is_uniform,
    merged,
    product_of,
    ref,
    substitute,
    tensor,
    unravelled,
    upstream,
    walk,
    where,
    working,
)
from tiledsl.fusion.graph.reductions import DETACHED, EXTREMES, Operands, Scan, reduced
from tiledsl.fusion.graph.rewriting import Notes
from tiledsl.fusion.graph.shaped import Dim, Shaped, new_dim, shaped
from tiledsl.ir.dtypes import bool_

Mask = Expr | None


def _unmasked(gradient: Expr) -> tuple[Expr, Mask]:
    is_masked = gradient.op == "where" and gradient.args[2].number == 0
    return (gradient.args[1], gradient.args[0]) if is_masked else (gradient, None)


def _masked(gradient: Expr, mask: Mask) -> Expr:
    return where(mask, gradient, 0) if mask else gradient


def _added(x: Expr, y: Expr) -> Expr:
    (first, mask), (second, other) = _unmasked(x), _unmasked(y)
    if mask is other:
        return _masked(first + second, mask)
    if not (mask and other):
        return x + y
    for (wide, term), (narrow, rest) in itertools.permutations([(mask, first), (other, second)]):
        if {*_conjuncts(wide)} <= {*_conjuncts(narrow)}:
            extra = [each for each in _conjuncts(narrow) if each not in _conjuncts(wide)]
            return where(wide, term + where(functools.reduce(operator.and_, extra, const(True, bool_)), rest, 0), 0)
    return where(mask | other, x + y, 0)


def _conjuncts(mask: Expr) -> list[Expr]:
    return [x for each in mask.args for x in _conjuncts(each)] if mask.op == "and" else [mask]


def _summed(gradient: Expr, over: Sequence[Expr], order: Sequence[Expr]) -> Expr:
    inner, mask = _unmasked(gradient)
    if mask and not any(each in mask.axes for each in over):
        return where(mask, reduced("sum", inner, over, order=order), 0)
    return reduced("sum", gradient, over, order=order)


def _common(x: Shaped, y: Shaped) -> tuple[Expr, Expr, tuple[Dim, ...]]:
    """Where two gradients split a dimension differently, it is flattened."""
    exprs, dims = [x.expr, y.expr], []
    for pair in zip(x.dims, y.dims, strict=True):
        split = [dim for dim in pair if len(dim) > 1]
        is_flattened = len(split) == 2 and pair[0] != pair[1]
        dims.append(new_dim(product_of(each.size for each in pair[0])) if is_flattened else (split or pair)[0])
        for side, dim in enumerate(pair):
            exprs[side] = exprs[side] if dim == dims[-1] else substitute(exprs[side], unravelled(merged(dims[-1]), dim))
    return exprs[0], exprs[1], tuple(dims)


def _leaves(index: Expr) -> Dim | None:
    """The axes of an index that covers its dimension."""
    if index.op == "axis":
        return (index,)
    parts = [_leaves(each) for each in index.args] if index.op == "merge" else [None]
    return None if None in parts else tuple(each for part in parts for each in part or ())


def _inverse(index: Expr, position: Expr) -> tuple[Expr, Expr, Expr] | None:
    """For a slice along one axis: that axis, its value where the slice is at `position`, and whether it ever is."""
    if index.op != "slice" or index.args[1].axes:
        return None
    along, offset = index.args[0], position - index.args[1]
    along, step = along.args if along.op == "mul" and is_uniform(along.args[1]) else (along, const(1))
    if along.op != "axis" or step.op != "const" or not step.attr:
        return None
    value = -offset if step.attr == -1 else offset // step
    is_inside = (value >= 0) & (value < along.size)
    return (
        along,
        apply("slice", value, 0),
        is_inside if abs(step.attr) == 1 else is_inside & apply("eq", offset % step, 0),
    )


class _Differentiation:
    def __init__(self, results: Sequence[Tensor], inputs: Sequence[Tensor], notes: Notes) -> None:
        self._notes, self._active = notes, set(inputs)
        self._is_active: dict[Expr, bool] = {}
        for each in upstream(results):
            if each.dtype.is_float and each.attr != DETACHED and self._varies(each.body):
                self._active.add(each)
        self.gradients: dict[Expr | Tensor, Shaped] = {}
        """With a dimension for each axis of the key."""
        self._queue: list[tuple[int, int, Expr | Tensor, Tensor]] = []
        self._order = itertools.count()

    def _varies(self, root: Expr) -> bool:
        for x in walk(root) if root not in self._is_active else ():
            reads = x.attr in self._active if x.op == "ref" else any(self._is_active[each] for each in x.args)
            has_rule = x.op in RULES or x.op in ("ref", "cast", "scale", "product", "at")
            self._is_active[x] = reads and has_rule and x.dtype.is_float
        return self._is_active[root]

    def add(self, target: Expr | Tensor, gradient: Expr, dims: Sequence[Dim], owner: Tensor) -> None:
        new = shaped(gradient, dims)
        self._notes.derive(gradient, owner)
        if target in self.gradients:
            first, second, common = _common(self.gradients[target], new)
            self.gradients[target] = shaped(_added(first, second), common)
        else:
            self.gradients[target] = new
            heapq.heappush(self._queue, (-target.depth, next(self._order), target, owner))

    def _send(
        self,
        target: Expr,
        gradient: Expr,
        dims: Mapping[Expr, Dim],
        owner: Tensor,
        dot: tuple[Expr, Operands] | None = None,
    ) -> None:
        """`gradient` is over all of `dims`, and is summed over those that `target` is broadcast along."""
        if not self._varies(target):
            return
        over = [each for key, dim in dims.items() if key not in target.axes for each in dim]
        order = [each for key in target.axes for each in dims[key]]
        if dot:
            gradient = reduced("dot", apply("product", gradient, dot[0]), over, dot[1], order)
        else:
            gradient = _summed(gradient, over, order)
        self.add(canonical(target), gradient, [dims[key] for key in target.axes], owner)

    def run(self) -> None:
        while self._queue:
            *_, target, owner = heapq.heappop(self._queue)
            gradient, own = self.gradients[target]
            dims = dict(zip(target.axes, own, strict=True))
            if isinstance(target, Tensor):
                if target.kind != "input":
                    self._through_tensor(target, gradient, dims | {each: (axis(each.size),) for each in target.over})
            elif target.op == "ref":
                self._through_index(target, gradient, dims, owner)
            else:
                self._through_operation(target, gradient, dims, owner)

    def _through_operation(self, x: Expr, gradient: Expr, dims: dict[Expr, Dim], owner: Tensor) -> None:
        (inner, mask), result = _unmasked(gradient), _named(x, dims)
        args = [_named(each, dims) for each in x.args]
        if x.op == "cast":
            found = [cast(inner, working(x.args[0].dtype)), None]
        elif x.op == "scale":
            found = [apply("scale", inner, args[1]), None]
        elif x.op == "mul" and args[0] is args[1]:
            found = [inner * 2.0 * args[0], None]
        elif x.attr == "first":
            passes = apply("ge" if x.op == "maximum" else "le", *args)
            found = [where(passes, inner, 0), where(~passes, inner, 0)]
        else:
            found = list(RULES[x.op](apply, inner, result, *args))
        for operand, each in zip(x.args, found, strict=False):
            if each is not None:
                self._send(operand, _masked(each, mask), dims, owner)

    def _through_tensor(self, source: Tensor, gradient: Expr, dims: dict[Expr, Dim]) -> None:
        body, over = source.body, [each for key in source.over for each in dims[key]]
        if source.kind == "dot":
            for target, other in body.args, body.args[::-1]:
                self._send(target, gradient, dims, source, (_named(other, dims), source.attr))
            return
        term = _named(body, dims)
        if source.kind in EXTREMES:
            # The position is found once. Matching values would fail wherever they are recomputed with other rounding.
            flat = axis(product_of(each.size for each in over))
            first = reduced(f"arg{source.kind}", substitute(term, unravelled(flat, over)), [flat])
            gradient = where(apply("eq", merged(over), first), gradient, 0)
        elif source.kind == "prod":
            is_zero = apply("eq", term, 0)
            zeros = reduced("sum", cast(is_zero, term.dtype), over)
            others = reduced("prod", where(is_zero, 1, term), over) / where(is_zero, 1, term)
            gradient = where(apply("eq", zeros, cast(is_zero, term.dtype)), gradient * others, 0)
        elif source.kind == "cumsum":
            gradient, dims = _reversed_sums(gradient, dims, source)
        self._send(body, gradient, dims, source)

    def _through_index(self, x: Expr, gradient: Expr, dims: dict[Expr, Dim], owner: Tensor) -> None:
        """The transpose of a gather is a scatter, unless each index can be solved for an axis, or compared."""
        source, indices = x.attr, [_named(each, dims) for each in x.args]
        free, solved, tests, new = [each for dim in dims.values() for each in dim], dict[Expr, Expr](), [], []
        for index, size in zip(indices, source.shape, strict=True):
            own, position = _leaves(index), new_dim(size)
            if own and all(each in free for each in own) and len(set(own)) == len(own):
                position, free = own, [each for each in free if each not in own]
            elif (found := _inverse(index, merged(position))) and found[0] in free:
                free.remove(found[0])
                solved[found[0]] = found[1]
                tests.append(found[2])
            else:
                tests.append(apply("eq", merged(position), index))
            new.append(position)
        if free:
            targets = [axis(size) for size in source.shape]
            over = [each for dim in dims.values() for each in dim]
            sums = tensor("scatter", targets, over, apply("at", gradient, *indices), gradient.dtype)
            self.add(source, ref(sums, targets), [(each,) for each in targets], owner)
            return
        for test in tests:
            gradient = where(test, gradient, 0)
        self.add(source, substitute(gradient, solved), new, owner)


def _named(x: Expr, dims: Mapping[Expr, Dim]) -> Expr:
    return substitute(x, {key: merged(dim) for key, dim in dims.items()})


def _reversed_sums(gradient: Expr, dims: dict[Expr, Dim], source: Tensor) -> tuple[Expr, dict[Expr, Dim]]:
    along = axis((key := source.axes[source.attr.at]).size)
    axes = [each for name, dim in dims.items() for each in ((along,) if name is key else dim)]
    body = substitute(gradient, unravelled(along, dims[key]))
    sums = tensor("cumsum", axes, (), body, body.dtype, Scan(axes.index(along), not source.attr.is_reversed))
    return ref(sums, axes), dims | {key: (along,)}


def differentiate(
    results: Sequence[Tensor], upstreams: Sequence[Expr | None], inputs: Sequence[Tensor], notes: Notes
) -> list[Shaped]:
    """The gradient of each of `inputs`. `upstreams` has those of the results, in terms of their axes."""
    state = _Differentiation(results, inputs, notes)
    for result, given in zip(results, upstreams, strict=True):
        if given is not None and result.dtype.is_float:
            state.add(result, given, [(each,) for each in result.axes], result)
    state.run()
    zeros = {each: shaped(const(0, working(each.dtype)), map(new_dim, each.shape)) for each in inputs}
    return [state.gradients.get(each, zeros[each]) for each in inputs]
