"""Defining tensors: reductions, dots and stored values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tiledsl.fusion.graph.nodes import Expr, Tensor, apply, cast, const, product_of, ref, tensor
from tiledsl.ir.dtypes import DType, int64

SUMS = ("sum", "dot")
EXTREMES = ("max", "min")
POSITIONS = ("argmax", "argmin")
DETACHED = "detached"
"""The `attr` of a max or min that has no gradient."""
CUT = "cut"
"""The `attr` of a map that is stored whatever that costs."""


class Operands(NamedTuple):
    """The `attr` of a dot."""

    dtype: DType
    """What its operands are rounded to."""
    stored: DType
    """What its result is rounded to if it passes through memory."""


class Scan(NamedTuple):
    """The `attr` of a cumsum."""

    at: int
    is_reversed: bool = False


class Result(NamedTuple):
    """The `attr` of a map that the caller gets."""

    number: int
    factors: tuple[int, ...]
    """How many of its axes make each dimension of the array."""


def identity(kind: str, dtype: DType) -> Expr:
    low, high = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    return const({"max": low, "argmax": low, "min": high, "argmin": high, "prod": 1}.get(kind, 0), dtype)


def stored_dtype(source: Tensor) -> DType:
    dtype: DType = source.attr.stored if source.kind == "dot" else source.dtype
    return dtype


def array_shape(source: Tensor) -> tuple[Expr, ...]:
    if not isinstance(source.attr, Result):
        return source.shape
    sizes = iter(source.shape)
    return tuple(product_of([next(sizes) for _ in range(count)]) for count in source.attr.factors)


def sides(product: Expr, over: Sequence[Expr]) -> tuple[list[Expr], ...]:
    """The axes that could be a dot's M, N and K."""
    left, right = product.args
    return (
        [each for each in left.axes if each not in right.axes and each not in over],
        [each for each in right.axes if each not in left.axes and each not in over],
        [each for each in left.axes if each in right.axes and each in over],
    )


def define(kind: str, body: Expr, over: Sequence[Expr] = (), attr: Any = None, order: Sequence[Expr] = ()) -> Expr:
    """An element of a new tensor, whose axes are the others of `body`. It is stored with those of `order` in order."""
    axes = [each for each in dict.fromkeys([*order, *body.axes]) if each in body.axes and each not in over]
    return ref(tensor(kind, axes, over, body, int64 if kind in POSITIONS else body.dtype, attr), axes)


def reduced(kind: str, body: Expr, over: Sequence[Expr], attr: Any = None, order: Sequence[Expr] = ()) -> Expr:
    """As `define`, for axes that may be empty, or that `body` does not vary along."""
    if any(each.size.number == 0 for each in over):
        return identity(kind, body.dtype)
    used = [each for each in over if each in body.axes]
    if kind == "dot" and not all(sides(body, used)):
        kind, attr, body = "sum", None, body.args[0] * body.args[1]
    value = define(kind, body, used, attr, order) if used else const(0) if kind in POSITIONS else body
    repeats = cast(product_of(each.size for each in over if each not in used), value.dtype)
    if repeats.number == 1 or kind not in (*SUMS, "prod"):
        return value
    return value * repeats if kind in SUMS else apply("pow", value, repeats)
