"""Whole arrays as an expression with the axes of each dimension, so that every view only renames axes.

A dimension has no axis if its size is 1, and several if a reshape has merged them. Flattening `x[b, l, k]` gives the
dimensions `(b, l), (k,)`, and leaves the expression alone.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tiledsl.fusion.graph.nodes import (
    Expr,
    Tensor,
    axis,
    cast,
    const,
    merged,
    product_of,
    substitute,
    tensor,
    unravelled,
)
from tiledsl.fusion.graph.reductions import Result
from tiledsl.fusion.graph.scalars import Guards, quotient
from tiledsl.ir.dtypes import DType

Dim = tuple[Expr, ...]


class Shaped(NamedTuple):
    expr: Expr
    dims: tuple[Dim, ...]

    @property
    def axes(self) -> list[Expr]:
        return [each for dim in self.dims for each in dim]

    def as_result(self, number: int, dtype: DType) -> Tensor:
        return tensor("map", self.axes, (), cast(self.expr, dtype), dtype, Result(number, tuple(map(len, self.dims))))


def size_of(dim: Dim) -> Expr:
    return product_of(each.size for each in dim)


def new_dim(size: Expr) -> Dim:
    return () if size.number == 1 else (axis(size),)


def shaped(expr: Expr, dims: Iterable[Sequence[Expr]]) -> Shaped:
    """Axes are named by their place from the right, so that arrays of one shape already have the same."""
    old = list(dims)
    new = tuple(tuple(axis(x.size, (len(old) - at, n)) for n, x in enumerate(dim)) for at, dim in enumerate(old))
    names = {x: y for before, after in zip(old, new, strict=True) for x, y in zip(before, after, strict=True)}
    return Shaped(substitute(expr, names), new)


def _refine(guards: Guards, old: Sequence[Expr], new: Sequence[Expr]) -> tuple[list[list[Expr]], ...] | None:
    """For two lists of sizes with one product, the axes that make each size, if one list of axes can make both."""
    groups: tuple[list[list[Expr]], ...] = [[] for _ in old], [[] for _ in new]
    rests = [[(at, size) for at, size in enumerate(sizes) if size.number != 1] for sizes in (old, new)]
    while all(rests):
        x, y = (rest[0][1] for rest in rests)
        larger = None if guards.equal(x, y) else int(guards.hint(x) < guards.hint(y))
        piece = axis(guards.simplest(y if larger == 0 else x))
        for side, rest in enumerate(rests):
            at, size = rest.pop(0)
            groups[side][at].append(piece)
            if side == larger:
                left = quotient(size, piece.size)
                if left.op == "floordiv" and not guards.equal(size % piece.size, 0):
                    return None
                rest.insert(0, (at, guards.dimension(left)))
    return None if any(rests) else groups


def regrouped(guards: Guards, expr: Expr, old: Sequence[Expr], sizes: Sequence[Expr]) -> tuple[Expr, list[Dim]]:
    """`expr` with dimensions of these `sizes` in place of the axes `old`, in row-major order."""
    is_empty = any(size.number == 0 for size in sizes)
    if not is_empty and (groups := _refine(guards, [each.size for each in old], sizes)):
        return substitute(expr, dict(zip(old, map(merged, groups[0]), strict=True))), list(map(tuple, groups[1]))
    dims = list(map(new_dim, sizes))
    position = const(0) if is_empty else merged([each for dim in dims for each in dim])
    return substitute(expr, unravelled(position, old)), dims


def aligned(guards: Guards, arrays: Sequence[Shaped]) -> tuple[list[Expr], tuple[Dim, ...]]:
    """Their expressions over common axes. The caller has checked that they broadcast."""
    rank, exprs = max(len(each.dims) for each in arrays), [each.expr for each in arrays]
    dims: list[Dim] = []
    for at in range(-rank, 0):
        owners = [(n, each.dims[at]) for n, each in enumerate(arrays) if -at <= len(each.dims) and each.dims[at]]
        dim = owners[0][1] if owners else ()
        for count, (n, own) in enumerate(owners):
            if own != dim:
                groups = _refine(guards, *([each.size for each in side] for side in (dim, own)))
                joint = tuple(each for group in groups[0] for each in group) if groups else (axis(size_of(dim)),)
                for side, (axes, members) in enumerate([(dim, owners[:count]), (own, [(n, own)])]):
                    names = dict(zip(axes, map(merged, groups[side]), strict=True)) if groups else None
                    for m, _ in members:
                        exprs[m] = substitute(exprs[m], names or unravelled(joint[0], axes))
                dim = joint
        dims.append(dim)
    named = [shaped(each, dims) for each in exprs]
    return [each.expr for each in named], named[0].dims
