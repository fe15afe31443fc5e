"""Elementwise functions and new arrays, with the names and the promotion that tiles have."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

from tiledsl.diagnostics import Code
from tiledsl.frontend.context import fail
from tiledsl.frontend.library.conversions import finfo
from tiledsl.frontend.operands import as_dtype, holds
from tiledsl.fusion.graph.nodes import RANDOM, apply, cast, const, merged, ref, tensor, widened, working
from tiledsl.fusion.graph.reductions import CUT, DETACHED, EXTREMES, define
from tiledsl.fusion.graph.shaped import Shaped, new_dim, shaped
from tiledsl.fusion.tracing.values import (
    FUNCTIONS,
    Value,
    as_size,
    as_value,
    broadcast,
    call,
    common_dtype,
    function,
    guards,
    located,
    scalar,
    state,
)
from tiledsl.ir.dtypes import DType, bool_, float32, int64, uint32
from tiledsl.ir.table import COMPARISONS

_PLAIN = {
    **{"add": "add", "subtract": "sub", "multiply": "mul", "floor_divide": "floordiv", "remainder": "mod"},
    **{"mod": "mod", "negative": "neg", "minimum": "minimum", "maximum": "maximum", "fma": "fma", "cdiv": "cdiv"},
    **{"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor", "invert": "not"},
    **{"left_shift": "shl", "right_shift": "shr", "equal": "eq", "not_equal": "ne"},
    **{"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"},
}
_MATHS = "exp exp2 expm1 log log2 log1p sqrt rsqrt sin cos tan tanh sigmoid erf"
_APPROXIMATE = ("exp", "log1p", "tanh")
"""Their approximations are hundreds of times finer than a float of 16 bits."""
_FLOAT = 2
_ON_BOOLS = {"add": "or", "mul": "and", "maximum": "or", "minimum": "and"}
_NOT_ON_FLOATS = ("and", "or", "xor", "not", "shl", "shr", "cdiv")


def elementwise(op: str, *things: Any, least_kind: int = 0, attr: Any = None) -> Value:
    values = list(map(as_value, things))
    dtype, is_weak = common_dtype(values, least_kind), all(each.weak for each in values)
    if dtype == bool_ and op in ("add", "sub", "mul", "neg") and is_weak:
        dtype = int64
    if dtype == bool_:
        op = _ON_BOOLS.get(op, op)
    is_for_bools = op in ("and", "or", "xor", "not", *COMPARISONS)
    if dtype.is_narrow or (dtype.is_float and op in _NOT_ON_FLOATS) or (dtype == bool_ and not is_for_bools):
        raise fail(Code.DTYPE, f"`{op}` does not take {dtype}", "convert it with `.astype`")
    if any(each.weak and each.expr.op == "const" and not holds(dtype, each.expr.attr) for each in values):
        if op not in COMPARISONS:
            raise fail(Code.DTYPE, f"a number here is not a value of {dtype}")
        dtype = int64
    exprs, dims = broadcast(values)
    # As in torch, `x == 0.1` compares with the nearest number of the array's own dtype.
    exprs = [cast(x, dtype) if each.weak and op in COMPARISONS else x for x, each in zip(exprs, values, strict=True)]
    args = [cast(each, working(dtype)) for each in exprs]
    result = args[0] * args[1] + args[2] if op == "fma" and not dtype.is_float else apply(op, *args, attr=attr)
    return Value(Shaped(result, dims), bool_ if op in COMPARISONS else dtype, is_weak and op not in COMPARISONS)


def _maths(op: str, x: Any, /, approx: bool = False) -> Value:
    is_approximate = approx or (op in _APPROXIMATE and common_dtype([as_value(x)], _FLOAT).bits == 16)
    return elementwise(op, x, least_kind=_FLOAT, attr=True if is_approximate else None)


def _for_floats(op: str, x: Any, /) -> Value:
    return elementwise(op, x) if as_value(x).dtype.is_float else as_value(x)


def _ignoring_nan(op: str, x: Any, y: Any, /) -> Value:
    return elementwise(f"f{op}" if common_dtype([as_value(x), as_value(y)]).is_float else f"{op}imum", x, y)


def _logical(op: str, *things: Any) -> Value:
    return elementwise(op, *(astype(each, bool_) for each in things))


def _random(op: str, seed: Any, counter: Any) -> Value:
    values = [as_value(seed), as_value(counter)]
    if not all(each.dtype.is_integer for each in values):
        raise fail(Code.DTYPE, "a seed and a counter are integers")
    (exprs, dims), dtype = broadcast(values), uint32 if op == "bits" else float32
    return Value(Shaped(apply(op, *exprs, dtype=dtype), dims), dtype)


FUNCTIONS.update(
    {name: functools.partial(elementwise, op) for name, op in _PLAIN.items()},
    **{op: functools.partial(_maths, op) for op in _MATHS.split()},
    **{op: functools.partial(_for_floats, op) for op in ("floor", "ceil", "trunc", "rint")},
    **{f"f{op}": functools.partial(_ignoring_nan, op) for op in EXTREMES},
    **{f"logical_{op}": functools.partial(_logical, op) for op in ("and", "or", "xor", "not")},
    **{op: functools.partial(_random, op) for op in RANDOM},
    divide=functools.partial(elementwise, "div", least_kind=_FLOAT),
    arctan2=functools.partial(elementwise, "arctan2", least_kind=_FLOAT),
    divmod=lambda x, y: (as_value(x) // y, as_value(x) % y),
    positive=as_value,
    square=lambda x: elementwise("mul", x, x),
    isnan=lambda x: elementwise("ne", x, x),
    isinf=lambda x: abs(astype(x, working(common_dtype([as_value(x)], _FLOAT)))) == math.inf,
    isfinite=lambda x: abs(astype(x, working(common_dtype([as_value(x)], _FLOAT)))) < math.inf,
)


@function("abs", "absolute")
def absolute(x: Any, /) -> Value:
    return as_value(x) if as_value(x).dtype.kind in ("bool", "uint") else elementwise("abs", x)


@function()
def power(x: Any, y: Any, /) -> Any:
    base, exponent = as_value(x), as_value(y)
    dtype, number = common_dtype([base, exponent]), exponent.expr.number if not exponent.ndim else None
    if number in (1, 2, 3, 4):
        base = Value(retyped(base, dtype).shaped, dtype, base.weak and exponent.weak)
        return functools.reduce(operator.mul, [base] * int(number))
    if not dtype.is_float:
        if number is None or number < 0:
            help = "make the base a float, as in `2.0 ** n`"
            raise fail(Code.DTYPE, "the exponent of an integer must be a constant that is not negative", help)
    elif number in (0.5, -0.5) and base.ndim:
        return _maths("sqrt" if number > 0 else "rsqrt", base)
    return elementwise("pow", base, exponent)


@function()
def where(condition: Any, x: Any, y: Any, /) -> Value:
    values = [astype(condition, bool_), as_value(x), as_value(y)]
    dtype, ((test, *arms), dims) = common_dtype(values[1:]), broadcast(values)
    result = apply("where", test, *(cast(each, working(dtype)) for each in arms))
    return Value(Shaped(result, dims), dtype, values[1].weak and values[2].weak)


@function()
def clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Value:
    """At a bound the gradient passes, as in torch. That is what `attr` says."""
    value = as_value(x)
    for op, bound in ("maximum", min if a_min is None else a_min), ("minimum", max if a_max is None else a_max):
        if type(bound) is int and value.dtype.is_integer:
            bound = sorted([bound, *value.dtype.limits])[1]
        value = value if bound is None else elementwise(op, value, bound, attr="first")
    return value


@function()
def sign(x: Any, /) -> Any:
    value = as_value(x)
    if value.dtype.is_float:
        return stop_gradient(where(value > 0, 1, where(value < 0, -1, value)))
    return clip(value, -1, 1) if value.dtype.is_integer else value


def retyped(value: Value, dtype: DType) -> Value:
    """With no rounding below float32."""
    return Value(Shaped(cast(value.expr, working(dtype)), value.shaped.dims), dtype)


@function()
def astype(x: Any, dtype: Any, saturate: bool = False) -> Value:
    value, dtype = as_value(x), as_dtype(dtype)
    if saturate and dtype != bool_:
        limit = float(finfo(dtype).max) if dtype.is_float else 0
        value = clip(retyped(value, working(value.dtype)), *((-limit, limit) if limit else dtype.limits))
    expr = value.expr if dtype == value.dtype else widened(cast(value.expr, dtype))
    return Value(Shaped(expr, value.shaped.dims), dtype)


@function()
def asarray(values: Any, dtype: Any = None) -> Value:
    value = call("stack", list(map(asarray, values))) if isinstance(values, list | tuple) else as_value(values)
    return astype(value, value.dtype if dtype is None else dtype)  # type: ignore[no-any-return]


@function()
def full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    return call("broadcast_to", asarray(fill_value, dtype), shape)


@function()
def full_like(like: Any, fill_value: Any, dtype: Any = None, shape: Any = None) -> Any:
    value = as_value(like)
    return full(value.shape if shape is None else shape, fill_value, value.dtype if dtype is None else dtype)


FUNCTIONS.update(
    zeros=lambda shape, dtype=None: full(shape, 0.0, dtype),
    ones=lambda shape, dtype=None: full(shape, 1.0, dtype),
    zeros_like=lambda like, dtype=None, shape=None: full_like(like, 0, dtype, shape),
    ones_like=lambda like, dtype=None, shape=None: full_like(like, 1, dtype, shape),
)


@function()
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    first, last, stride = map(as_value, (0, start, step) if stop is None else (start, stop, step))
    if not stride:
        raise fail(Code.SHAPE, "the step of `arange` must not be zero")
    if any(each.dtype.is_float for each in (first, last, stride)):
        count = as_size(astype(call("ceil", (last - first) / stride), int64), "the length of `arange`")
    else:
        span, by = as_size(last - first, "a bound of `arange`"), as_size(stride, "the step of `arange`")
        count = span if by.number == 1 else apply("cdiv", span, by)
    dim = new_dim(guards().dimension(count if guards().decide(count > 0) else const(0)))
    positions = Value(shaped(merged(dim), [dim]), int64) * stride + first
    return astype(positions, positions.dtype if dtype is None else dtype)


@function()
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Any:
    return astype(arange(N if M is None else M) == arange(N)[:, None] + k, float32 if dtype is None else dtype)


def _triangle(op: str, x: Any, k: Any = 0) -> Any:
    value = as_value(x)
    if value.ndim < 2:
        raise fail(Code.SHAPE, "a triangle is taken of a matrix, or of a stack of them")
    rows, columns = map(arange, value.shape[-2:])
    return where(elementwise(op, columns, rows[:, None] + k), value, scalar(const(0, value.dtype)))


FUNCTIONS.update(tril=functools.partial(_triangle, "le"), triu=functools.partial(_triangle, "ge"))


@function()
def stop_gradient(x: Any, /) -> Value:
    """`x`, as a constant for differentiation."""
    value = as_value(x)
    expr, source = value.expr, value.expr.attr
    if expr.op == "ref" and source.kind in EXTREMES:
        flagged = tensor(source.kind, source.axes, source.over, source.body, source.dtype, DETACHED)
        expr = located(ref(flagged, expr.args))
    elif value.dtype.is_float:
        expr = apply("detach", expr)
    return Value(Shaped(expr, value.shaped.dims), value.dtype, value.weak)


@function()
def materialize(x: Any, /) -> Value:
    """`x`, which is stored in its dtype by one kernel and loaded by the next."""
    value, _ = as_value(x), state()
    stored = located(define("map", cast(value.expr, value.dtype), attr=CUT, order=value.shaped.axes))
    return Value(Shaped(widened(stored), value.shaped.dims), value.dtype)
