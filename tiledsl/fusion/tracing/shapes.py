"""Views, indexing and joining. None of them moves data: each substitutes for the axes of an expression."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from tiledsl.diagnostics import Code
from tiledsl.frontend.context import fail
from tiledsl.frontend.operands import as_axes, as_axis, as_ints
from tiledsl.fusion.graph.nodes import (
    Expr,
    apply,
    axis,
    cast,
    const,
    flipped,
    merged,
    product_of,
    substitute,
    unravelled,
    where,
    working,
)
from tiledsl.fusion.graph.scalars import quotient
from tiledsl.fusion.graph.shaped import Dim, Shaped, new_dim, regrouped, shaped, size_of
from tiledsl.fusion.tracing.values import (
    Value,
    as_size,
    as_sizes,
    as_value,
    broadcast,
    common_dtype,
    describe,
    function,
    guards,
    shape_text,
)
from tiledsl.ir.dtypes import int64


def viewed(value: Value, dims: Sequence[Dim], expr: Expr | None = None) -> Value:
    return Value(shaped(expr or value.expr, dims), value.dtype, value.weak)


def _dimensions(sizes: Sequence[Expr]) -> list[Expr]:
    if not all(guards().decide(size >= 0) for size in sizes):
        raise fail(Code.SHAPE, f"no size may be negative, found {shape_text(sizes)}")
    return list(map(guards().dimension, sizes))


@function()
def reshape(x: Any, shape: Any) -> Value:
    value, sizes = as_value(x), as_sizes(shape)
    total, unknown = size_of(tuple(value.shaped.axes)), [at for at, size in enumerate(sizes) if size.number == -1]
    wanted = list(sizes)
    if len(unknown) == 1:
        sizes[unknown[0]] = quotient(total, product_of(size for size in sizes if size.number != -1))
    if len(unknown) > 1 or not guards().equal(product_of(sizes := _dimensions(sizes)), total):
        raise fail(Code.SHAPE, f"shape {shape_text(value.sizes)} cannot be reshaped to {shape_text(wanted)}")
    expr, dims = regrouped(guards(), value.expr, value.shaped.axes, sizes)
    return viewed(value, dims, expr)


@function()
def ravel(x: Any) -> Value:
    value = as_value(x)
    return viewed(value, [tuple(value.shaped.axes)])


@function("transpose", "permute_dims")
def transpose(x: Any, axes: Any = None) -> Value:
    value = as_value(x)
    order = range(value.ndim)[::-1] if axes is None else as_axes(axes, value.ndim)
    if len(order) != value.ndim:
        raise fail(Code.SHAPE, f"{axes} does not permute {value.ndim} axes")
    return viewed(value, [value.shaped.dims[at] for at in order])


@function()
def swapaxes(x: Any, axis1: Any, axis2: Any) -> Any:
    order = list(range(rank := as_value(x).ndim))
    first, second = as_axis(axis1, rank), as_axis(axis2, rank)
    order[first], order[second] = second, first
    return transpose(x, order)


@function()
def matrix_transpose(x: Any) -> Any:
    return swapaxes(x, -2, -1)


@function()
def moveaxis(x: Any, source: Any, destination: Any) -> Any:
    rank = as_value(x).ndim
    moved, places = as_axes(source, rank), as_axes(destination, rank)
    if len(moved) != len(places):
        raise fail(Code.SHAPE, "`source` and `destination` must name equally many axes")
    others = (at for at in range(rank) if at not in moved)
    return transpose(x, [moved[places.index(at)] if at in places else next(others) for at in range(rank)])


@function()
def expand_dims(x: Any, axis: Any) -> Value:
    value = as_value(x)
    rank, dims = value.ndim + len(as_ints(axis, "an axis")), iter(value.shaped.dims)
    return viewed(value, [() if at in as_axes(axis, rank) else next(dims) for at in range(rank)])


@function()
def squeeze(x: Any, axis: Any = None) -> Value:
    value = as_value(x)
    dims, chosen = value.shaped.dims, as_axes(axis, value.ndim)
    if axis is not None and any(dims[at] for at in chosen):
        raise fail(Code.SHAPE, f"only an axis of size 1 can be squeezed, found shape {shape_text(value.sizes)}")
    return viewed(value, [dim for at, dim in enumerate(dims) if dim or at not in chosen])


@function()
def broadcast_to(x: Any, shape: Any) -> Value:
    value, sizes = as_value(x), _dimensions(as_sizes(shape))
    pairs = list(zip([()] * (len(sizes) - value.ndim) + list(value.shaped.dims), sizes, strict=False))
    if value.ndim > len(sizes) or any(dim and not guards().equal(size_of(dim), size) for dim, size in pairs):
        raise fail(Code.SHAPE, f"shape {shape_text(value.sizes)} does not broadcast to {shape_text(sizes)}")
    return Value(shaped(value.expr, [dim or new_dim(size) for dim, size in pairs]), value.dtype)


@function()
def repeat(x: Any, repeats: Any, axis: Any = None) -> Value:
    value = ravel(x) if axis is None else as_value(x)
    dims, (count,) = list(value.shaped.dims), _dimensions([as_size(repeats, "`repeats`")])
    dims[as_axis(axis or 0, value.ndim)] += new_dim(count)
    return viewed(value, dims)


def _at(expr: Expr, dim: Dim, index: Expr, start: Expr | int = 0) -> Expr:
    return substitute(expr, unravelled(apply("slice", index, start), dim))


def _sliced(expr: Expr, dim: Dim, item: slice) -> tuple[Expr, Dim]:
    decide, size = guards().decide, guards().simplest(size_of(dim))
    step = const(1) if item.step is None else as_size(item.step, "a slice's step")
    if guards().equal(step, 0):
        raise fail(Code.INDEX, "a slice's step must not be zero")
    is_forward = decide(step > 0)
    low, high = (const(0), size) if is_forward else (const(-1), size - 1)

    def bound(given: Any, default: Expr) -> Expr:
        if given is None:
            return default
        at = as_size(given, "a slice's bound")
        at = at + size if decide(at < 0) else at
        return low if decide(at < low) else high if decide(at > high) else at

    start, stop = bound(item.start, low if is_forward else high), bound(item.stop, high if is_forward else low)
    if step.number == 1 and start is low and stop is high:
        return expr, dim
    if step.number == -1 and start is high and stop is low and len(dim) == 1:
        return substitute(expr, {dim[0]: flipped(dim[0])}), dim
    count = stop - start if step.number == 1 else apply("cdiv", stop - start, step)
    new = new_dim(guards().dimension(count if decide(count > 0) else const(0)))
    return _at(expr, dim, merged(new) * step, start), new


def gathered(expr: Expr, dim: Dim, index: Expr) -> Expr:
    """A negative index counts from the end, and one that is outside gives 0."""
    size, index = size_of(dim), cast(index, int64)
    is_position = index.op == "axis"
    if is_position and guards().simplest(index.size) is guards().simplest(size):
        return substitute(expr, unravelled(index, dim))
    index = index if is_position else where(index < 0, index + size, index)
    element = expr.args[0] if expr.op == "cast" else expr
    is_direct = element.op == "ref" and len(dim) == 1 and dim[0] in element.args and element.attr.kind == "input"
    return _at(expr, dim, index) if is_direct else where((index >= 0) & (index < size), _at(expr, dim, index), 0)


def _as_index(item: Any) -> Value:
    index = as_value(item) if isinstance(item, Value | int) or hasattr(item, "dtype") else None
    if index is None or not index.dtype.is_integer:
        help = "a result's shape cannot depend on values, so use `tile.where`" if index is not None else None
        raise fail(Code.INDEX, f"an index must be an integer, a slice or None, found {describe(item)}", help)
    return index


@function()
def subscript(x: Any, index: Any) -> Value:
    value, items = as_value(x), list(index) if isinstance(index, tuple) else [index]
    named, dots = sum(item is not None and item is not ... for item in items), sum(item is ... for item in items)
    if named > value.ndim or dots > 1:
        raise fail(Code.INDEX, f"too many indices for shape {shape_text(value.sizes)}")
    places = [at for at, item in enumerate(items) if not (item is None or item is ... or isinstance(item, slice))]
    indices = [_as_index(items[at]) for at in places]
    exprs, common = broadcast(indices) if indices else ([], ())
    names = {each: axis(each.size) for dim in common for each in dim}
    positions = dict(zip(places, (substitute(each, names) for each in exprs), strict=True))
    block = [tuple(names[each] for each in dim) for dim in common]
    # As in NumPy, the indices' axes go first unless the indices are neighbours.
    is_adjacent = not places or places[-1] - places[0] < len(places)
    expr, old, dims = value.expr, list(value.shaped.dims), [] if is_adjacent else block
    for at, item in enumerate(items):
        if item is None:
            dims.append(())
        elif item is ...:
            dims += [old.pop(0) for _ in range(value.ndim - named)]
        elif isinstance(item, slice):
            expr, dim = _sliced(expr, old.pop(0), item)
            dims.append(dim)
        else:
            expr = _picked(expr, old.pop(0), positions[at])
            dims += block if is_adjacent and at == places[0] else []
    return viewed(value, [*dims, *old], expr)


def _picked(expr: Expr, dim: Dim, index: Expr) -> Expr:
    if index.op != "const":
        return gathered(expr, dim, index)
    size, index = size_of(dim), cast(index, int64)
    if not guards().decide(index < size if index.attr >= 0 else -index <= size):
        raise fail(Code.INDEX, f"index {index.attr} is outside an axis of size {guards().hint(size)}")
    return _at(expr, dim, index + size if index.attr < 0 else index)


@function()
def take_along_axis(x: Any, indices: Any, axis: Any = -1) -> Value:
    value, index = ravel(x) if axis is None else as_value(x), _as_index(indices)
    at, dims = as_axis(axis or 0, value.ndim), list(value.shaped.dims)
    if index.ndim != value.ndim:
        raise fail(Code.SHAPE, f"`indices` must have {value.ndim} axes, found {describe(index)}")
    along = tuple(new_dim(each.size)[0] for each in dims[at])
    expr, dims[at] = substitute(value.expr, dict(zip(dims[at], along, strict=True))), ()
    (expr, position), common = broadcast([viewed(value, dims, expr), index])
    return Value(Shaped(gathered(expr, along, position), common), value.dtype)


@function()
def flip(x: Any, axis: Any = None) -> Any:
    chosen = as_axes(axis, rank := as_value(x).ndim)
    return subscript(x, tuple(slice(None, None, -1 if at in chosen else None) for at in range(rank)))


@function()
def roll(x: Any, shift: Any, axis: Any = None) -> Any:
    value = as_value(x)
    if axis is None:
        return reshape(roll(ravel(value), shift, 0), value.shape)
    for by, at in zip(itertools.cycle(as_sizes(shift)), as_axes(axis, value.ndim)):
        dims = list(value.shaped.dims)
        old, dims[at] = dims[at], new_dim(size := value.sizes[at])
        value = viewed(value, dims, _at(value.expr, old, (merged(dims[at]) - by) % size))
    return value


@function()
def split(x: Any, indices_or_sections: Any, axis: Any = 0) -> list[Value]:
    value = as_value(x)
    at = as_axis(axis, value.ndim)
    bounds, size = indices_or_sections, value.shape[at]
    if not isinstance(bounds, tuple | list):
        if (count := as_ints(bounds, "the number of parts")[0]) < 1 or size % count:
            raise fail(Code.SHAPE, f"an axis of size {guards().hint(value.sizes[at])} does not divide into {count}")
        bounds = [size // count * part for part in range(1, count)]
    cuts = itertools.pairwise([None, *bounds, None])
    return [subscript(value, (*[slice(None)] * at, slice(*cut))) for cut in cuts]


@function("concatenate", "concat")
def concatenate(tiles: Sequence[Any], axis: Any = 0) -> Value:
    values = list(map(as_value, tiles))
    if not values:
        raise fail(Code.OPERANDS, "at least one array is needed")
    first, dtype = values[0], common_dtype(values)
    at = as_axis(axis, first.ndim)
    for each in values:
        pairs = [pair for n, pair in enumerate(zip(first.sizes, each.sizes, strict=False)) if n != at]
        if each.ndim != first.ndim or not all(itertools.starmap(guards().equal, pairs)):
            shapes = f"{shape_text(first.sizes)} and {shape_text(each.sizes)}"
            raise fail(Code.SHAPE, f"shapes {shapes} cannot be joined along axis {at}")
    values = [each for each in values if each.sizes[at].number != 0] or values[:1]
    starts = list(itertools.accumulate((each.sizes[at] for each in values), initial=const(0)))
    along, parts = new_dim(guards().dimension(starts[-1])), []
    for each, start in zip(values, starts, strict=False):
        dims = list(each.shaped.dims)
        expr, dims[at] = _at(cast(each.expr, working(dtype)), dims[at], merged(along), -start), ()
        parts.append(viewed(each, dims, expr))
    exprs, common = broadcast(parts)
    earlier = reversed(list(zip(starts[1:-1], exprs, strict=False)))
    expr = functools.reduce(lambda rest, part: where(merged(along) < part[0], part[1], rest), earlier, exprs[-1])
    return Value(shaped(expr, [*common[:at], along, *common[at + 1 :]]), dtype)


@function()
def stack(tiles: Sequence[Any], axis: Any = 0) -> Any:
    return concatenate([expand_dims(each, axis) for each in tiles], axis)
