"""Making a tensor of each value that might be worth storing, so that the search decides about all of them alike.

Those are the operands of dots, which must be rounded, and costly values that are broadcast.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from tiledsl.fusion.algebra.factors import is_total_weight, is_weight
from tiledsl.fusion.graph.nodes import (
    RANDOM,
    Expr,
    Tensor,
    apply,
    cast,
    const,
    is_uniform,
    postorder,
    ref,
    substitute,
    tensor,
    upstream,
    walk,
    where,
)
from tiledsl.fusion.graph.reductions import CUT, Operands, Result, define, sides
from tiledsl.fusion.graph.rewriting import Notes, transformed
from tiledsl.fusion.planning.setting import Setting
from tiledsl.ir.dtypes import float32
from tiledsl.ir.table import MATHS

LOG2_E = math.log2(math.e)


def _is_costly(x: Expr) -> bool:
    return bool(x.axes) and (x.op in (*MATHS, *RANDOM, "pow", "arctan2") or (x.op == "div" and bool(x.args[1].axes)))


def _is_modest(x: Expr) -> bool:
    """Whether it is a count or a constant whose reciprocal is far from overflow and underflow."""
    is_count = x.op == "cast" and x.args[0].dtype.is_integer and is_uniform(x)
    return is_count or 2.0**-32 < abs(x.number or 0) < 2.0**32


def _is_blurred(x: Expr) -> bool:
    """Whether it is rounded already. A quotient of exact values may be floored or compared, and a mean repaired."""
    return any(each.op in MATHS or (each.op == "ref" and each.attr.kind == "dot") for each in walk(x))


def _half_input(x: Expr) -> Expr | None:
    element = x.args[0] if x.op == "cast" else x
    return element if element.op == "ref" and element.dtype.is_float and element.dtype.bits == 16 else None


def _approximate_log1p(x: Expr) -> Expr:
    """The hardware's logarithm has an absolute error, so a series takes over near 0. Both are good to 1e-5."""
    return where(apply("abs", x) < 2.0**-5, x * (1 + x * (x * (1 / 3) - 0.5)), apply("log", 1 + x, attr=True))


class _Lowering:
    def __init__(
        self, roots: Sequence[Tensor], given: Collection[Tensor], wide: Collection[Tensor], setting: Setting
    ) -> None:
        tensors = upstream(roots, given.__contains__)
        self._given, self._wide, self._setting = given, wide, setting
        self._has_dots = any(each.kind == "dot" and each not in given for each in tensors)
        floats = [each.dtype for each in roots if isinstance(each.attr, Result) and each.dtype.is_float]
        self._is_half = all(each.bits <= 16 for each in floats or [x.dtype for x in given if x.dtype.is_float])
        self._is_narrow = any(each.kind == "dot" and each.attr.dtype.bits == 16 for each in tensors)

    def folded(self, x: Expr) -> Expr | None:
        """Beside dots, a weight's divisor joins its exponent, if an earlier pass has summed that."""
        if not (self._has_dots and x.op == "div" and x.args[0].attr and is_weight(x.args[0])):
            return None
        (exponent,), total = x.args[0].args, x.args[1]
        if not (is_total_weight(total) and total.attr in self._given):
            return None
        gap, rate = exponent.args if exponent.op == "scale" else (exponent, const(1, x.dtype))
        return apply("exp2", apply("scale", gap, rate * LOG2_E) - apply("log2", total))

    def on_expr(self, x: Expr) -> Expr | None:
        if x.op == "detach":
            return x.args[0]
        if x.op == "log1p" and x.attr and x.dtype == float32:
            return _approximate_log1p(x.args[0])
        if x.op not in ("div", "mul") or not x.dtype.is_float:
            return None
        left, right = x.args
        if x.op == "div" and len(right.axes) < len(left.axes) and (is_total_weight(right) or right.op == "sqrt"):
            return left * (1 / right)  # Neither can be so small that its reciprocal overflows.
        if x.op == "div" and left.axes and self._is_half and _is_modest(right) and _is_blurred(left):
            return self.on_expr(product := left * (1 / right)) or product
        inner = left.args[0] if left.op in ("mul", "scale") and is_uniform(left.args[1]) else left
        if self._is_narrow and is_uniform(right) and inner.op == "ref" and inner.attr.kind == "dot":
            return inner * apply(x.op, const(1, x.dtype) if inner is left else left.args[1], right)
        return None

    def on_tensor(self, old: Tensor, body: Expr) -> Expr:
        kind, attr = old.kind, old.attr
        if kind == "scatter" and self._setting.machine.is_deterministic:
            kind, (body, *indices) = "sum", body.args
            for position, index in zip(old.axes, indices, strict=True):
                body = where(apply("eq", position, index), body, 0)
        halves = [_half_input(each) for each in body.args] if (kind, body.op) == ("sum", "mul") else []
        if halves and halves[0] and halves[1] and halves[0].dtype == halves[1].dtype and all(sides(body, old.over)):
            kind, attr = "dot", Operands(halves[0].dtype, old.dtype)
        if kind == "dot":
            attr = attr._replace(stored=old.dtype) if old in self._wide else attr
            body = apply("product", *(self._operand(each, attr) for each in body.args), dtype=old.dtype)
        else:
            body = self._hoisted(body)
        return ref(tensor(kind, old.axes, old.over, body, old.dtype, attr), old.axes)

    def _operand(self, x: Expr, attr: Operands) -> Expr:
        x = cast(self._hoisted(x), attr.dtype)
        if x.op != "ref":
            return define("map", x)
        # TMA needs a contiguous dimension, which the gradient of a sum does not have.
        return define("map", x, attr=CUT) if self._setting.layout_of(x.attr).unit is None else x

    def _hoisted(self, body: Expr) -> Expr:
        costly: dict[Expr, bool] = {}
        for x in walk(body):
            costly[x] = _is_costly(x) or any(costly[each] for each in x.args)
        found: dict[Expr, Expr] = {}

        def inner(x: Expr) -> list[Expr]:
            for each in x.args if x.op != "ref" else ():
                is_broadcast = 2 - self._has_dots <= len(each.axes) < len(x.axes)
                if is_broadcast and costly[each] and each.dtype.is_float:
                    found[each] = define("map", self._hoisted(each))
            return [each for each in x.args if each not in found]

        postorder([body], inner)
        return substitute(body, found)


def lower(
    roots: Sequence[Tensor], given: Collection[Tensor], wide: Collection[Tensor], setting: Setting, notes: Notes
) -> list[Tensor]:
    """A tensor for each of `roots`, with the same axes. `given` are in memory already, and `wide` are never rounded."""
    lowering = _Lowering(roots, given, wide, setting)
    done = transformed(roots, notes, lowering.folded, fixed=given)
    folded = [done[each].attr for each in roots]
    done = transformed(folded, notes, lowering.on_expr, lowering.on_tensor, given)
    return [done[each].attr for each in folded]
