"""Reductions, running sums and matmuls: the functions that define tensors."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

from tiledsl.diagnostics import Code
from tiledsl.frontend.context import fail
from tiledsl.frontend.operands import as_axes, as_axis, as_dtype
from tiledsl.fusion.graph.nodes import Expr, apply, cast, merged, ref, substitute, tensor, unravelled, working
from tiledsl.fusion.graph.reductions import POSITIONS, Operands, Scan, reduced
from tiledsl.fusion.graph.shaped import Dim, new_dim, shaped, size_of
from tiledsl.fusion.tracing.arithmetic import astype, retyped
from tiledsl.fusion.tracing.shapes import flip, ravel, viewed
from tiledsl.fusion.tracing.values import (
    FUNCTIONS,
    Value,
    as_value,
    broadcast,
    call,
    common_dtype,
    function,
    guards,
    located,
    scalar,
    shape_text,
)
from tiledsl.ir.dtypes import DType, accumulator, bfloat16, bool_, float32, int64, uint64


def _single_axis(value: Value, places: Sequence[int]) -> Value:
    """With one axis for all of these dimensions, in the first of them."""
    dims = list(value.shaped.dims)
    old = tuple(each for at in places for each in dims[at])
    if len(old) < 2:
        return value
    new = new_dim(size_of(old))
    dims = [new if at == places[0] else () if at in places else dim for at, dim in enumerate(dims)]
    return viewed(value, dims, substitute(value.expr, unravelled(new[0], old)))


def _reduce(kind: str, x: Any, axis: Any = None, keepdims: bool = False, attr: Any = None) -> Value:
    value = as_value(x)
    places = sorted(as_axes(axis, value.ndim))
    value = _single_axis(value, places) if kind in POSITIONS else value
    over = [each for at in places for each in value.shaped.dims[at]]
    if kind not in ("sum", "dot", "prod") and value.dtype != bool_ and any(each.size.number == 0 for each in over):
        raise fail(Code.SHAPE, f"`{kind}` needs at least one element, found shape {shape_text(value.sizes)}")
    dims = [() if at in places else dim for at, dim in enumerate(value.shaped.dims) if keepdims or at not in places]
    expr = located(reduced(kind, value.expr, over, attr, value.shaped.axes))
    return Value(shaped(expr, dims), int64 if kind in POSITIONS else value.dtype)


def _accumulating(x: Any, dtype: Any) -> Value:
    value = as_value(x)
    if dtype is None and (value.dtype.is_narrow or not value.dtype.is_float):
        dtype = float32 if value.dtype.is_float else uint64 if value.dtype.kind == "uint" else int64
    return value if dtype is None else astype(value, as_dtype(dtype))


def _total(kind: str, x: Any, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Value:
    value = _accumulating(x, dtype)
    wide = value if value.dtype.is_float else retyped(value, accumulator(value.dtype))
    return retyped(_reduce(kind, wide, axis, keepdims), value.dtype)


def _truth(kind: str, x: Any, axis: Any = None, keepdims: bool = False) -> Value:
    return _reduce(kind, astype(x, bool_), axis, keepdims)


def _position(kind: str, x: Any, axis: Any = None, keepdims: bool = False) -> Value:
    return _reduce(kind, astype(x, int64) if as_value(x).dtype == bool_ else x, axis, keepdims)


FUNCTIONS.update(
    {kind: functools.partial(_total, kind) for kind in ("sum", "prod")},
    **{name: functools.partial(_reduce, name[-3:]) for name in ("max", "min", "amax", "amin")},
    **{kind: functools.partial(_position, kind) for kind in POSITIONS},
    any=functools.partial(_truth, "max"),
    all=functools.partial(_truth, "min"),
)


def _count(value: Value, axis: Any) -> Value:
    return scalar(
        size_of(tuple(x for at in sorted(as_axes(axis, value.ndim)) for x in value.shaped.dims[at])), weak=True
    )


@function()
def mean(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    value = as_value(x)
    value = value if value.dtype.is_float else astype(value, float32)
    return _total("sum", value, axis, keepdims=keepdims) / _count(value, axis)


@function()
def var(x: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    """The variance, whose divisor is the number of elements less `ddof`."""
    value = as_value(x)
    centered = value - mean(value, axis, keepdims=True)
    count = _count(value, axis) if type(ddof) is int and not ddof else call("maximum", _count(value, axis) - ddof, 0)
    return _total("sum", centered * centered, axis, keepdims=keepdims) / count


@function()
def std(x: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    """The square root of `var`."""
    return call("sqrt", var(x, axis, ddof=ddof, keepdims=keepdims))


@function()
def cumsum(x: Any, axis: Any = None, dtype: Any = None, reverse: bool = False) -> Any:
    value = _accumulating(ravel(x) if axis is None else x, dtype)
    at = as_axis(axis or 0, value.ndim)
    if reverse:
        return flip(cumsum(flip(value, at), at, dtype), at)
    value = _single_axis(value, [at])
    if not (dim := value.shaped.dims[at]):
        return value
    axes = [each for each in value.shaped.axes if each in value.expr.axes or each in dim]
    body = cast(value.expr, accumulator(value.dtype))
    sums = located(ref(tensor("cumsum", axes, (), body, body.dtype, Scan(axes.index(dim[0]))), axes))
    return viewed(value, value.shaped.dims, cast(sums, working(value.dtype)))


def _unrounded(x: Expr, dtype: DType) -> Expr:
    """The dot rounds its operands anyway, and the algebra cannot see through a conversion."""
    inner = x.args[0] if x.op == "cast" else x
    return cast(inner.args[0], x.dtype) if inner.op == "cast" and inner.dtype == dtype and dtype.bits < 32 else x


def _arranged(value: Value, labels: Sequence[str], order: Sequence[str]) -> Value:
    """With a dimension for each label of `order`. A label that is repeated takes a diagonal."""
    dims: dict[str, Dim] = {}
    expr = value.expr
    for label, dim in zip(labels, value.shaped.dims, strict=True):
        if label in dims:
            if not guards().equal(size_of(dim), size_of(dims[label])):
                raise fail(Code.SHAPE, f"the axes `{label}` of shape {shape_text(value.sizes)} differ in size")
            expr = substitute(expr, unravelled(merged(dims[label]), dim))
        dims.setdefault(label, dim)
    return viewed(value, [dims.get(label, ()) for label in order], expr)


def _contract(a: Value, left: Sequence[str], b: Value, right: Sequence[str], kept: Sequence[str]) -> Value:
    dtype = common_dtype([a, b]) if not (a.dtype.is_fp8 and b.dtype.is_fp8) else float32
    order = list(dict.fromkeys([*kept, *left, *right]))
    for label, size in zip(left, a.sizes, strict=True):
        other = b.sizes[right.index(label)] if label in right and label.isalpha() else size
        if 1 not in (size.number, other.number) and not guards().equal(size, other):
            raise fail(Code.SHAPE, f"shapes {shape_text(a.sizes)} and {shape_text(b.sizes)} differ along `{label}`")
    exprs, dims = broadcast([_arranged(a, left, order), _arranged(b, right, order)])
    summed = tuple(range(len(kept), len(order)))
    if not dtype.is_float:
        x, y = (cast(each, accumulator(dtype)) for each in exprs)
        return _reduce("sum", Value(shaped(x * y, dims), x.dtype), summed)
    rounded = bfloat16 if a.dtype.is_fp8 else dtype
    body = apply("product", *(_unrounded(cast(each, working(dtype)), rounded) for each in exprs))
    return _reduce("dot", Value(shaped(body, dims), dtype), summed, attr=Operands(rounded, dtype))


@function("matmul", "dot")
def matmul(a: Any, b: Any, acc: Any = None) -> Any:
    x, y = as_value(a), as_value(b)
    if not (x.ndim and y.ndim and guards().equal(x.sizes[-1], y.sizes[-2 if y.ndim > 1 else 0])):
        raise fail(Code.SHAPE, f"shapes {shape_text(x.sizes)} and {shape_text(y.sizes)} cannot be multiplied")
    batch = [str(at) for at in range(max(x.ndim, y.ndim) - 2)]
    left, right = [*batch, "m", "k"][-x.ndim :], [*batch, "k", "n"][-y.ndim :] if y.ndim > 1 else ["k"]
    product = _contract(x, left, y, right, [*batch, *["m"][: x.ndim - 1], *["n"][: y.ndim - 1]])
    return product if acc is None else product + acc


def _labels(text: str, rank: int) -> list[str]:
    """The axes of an ellipsis are numbered from its right."""
    before, dots, after = text.partition("...")
    spare = rank - len(before) - len(after)
    if not re.fullmatch("[a-zA-Z]*", before + after) or spare < 0 or (spare and not dots):
        raise fail(Code.SHAPE, f"the subscripts `{text}` do not describe an array with {rank} axes")
    return [*before, *map(str, range(spare, 0, -1)), *after]


@function()
def einsum(subscripts: str, /, *operands: Any) -> Value:
    """As in NumPy. The operands are multiplied in pairs, from the left."""
    values = list(map(as_value, operands))
    given, arrow, wanted = subscripts.replace(" ", "").partition("->") if isinstance(subscripts, str) else ("", "", "")
    if not values or not isinstance(subscripts, str) or given.count(",") != len(values) - 1:
        raise fail(Code.OPERANDS, "`einsum` takes a string of subscripts, and then an array for each of its terms")
    terms = [_labels(text, each.ndim) for text, each in zip(given.split(","), values, strict=True)]
    every = [label for term in terms for label in term]
    if not arrow:
        wanted = "..." + "".join(sorted(label for label in every if label.isalpha() and every.count(label) == 1))
    spare = len({label for label in every if label.isdigit()}) if "..." in wanted else 0
    result = _labels(wanted, len(wanted.replace("...", "")) + spare)
    if len(set(result)) < len(result) or not set(result) <= set(every):
        raise fail(Code.SHAPE, f"the result `{wanted}` must name axes of the operands, each once")
    value, labels = values[0], terms[0]
    for at in range(1, len(values)):
        later = [*result, *(label for term in terms[at + 1 :] for label in term)]
        kept = [label for label in dict.fromkeys(later) if label in (*labels, *terms[at])]
        value, labels = _contract(value, labels, values[at], terms[at], kept), kept
    order = list(dict.fromkeys([*result, *labels]))
    value = _arranged(value, labels, order)
    return _total("sum", value, tuple(range(len(result), len(order)))) if len(order) > len(result) else value
