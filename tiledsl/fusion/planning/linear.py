"""Comparisons of positions, as linear forms."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from tiledsl.fusion.graph.nodes import Expr, const
from tiledsl.ir.dtypes import int64

OPPOSITE = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}
Linear = dict[Expr, int]
"""A sum of multiples of expressions, among which may be the constant 1."""
ONE = const(1)


def combined(*terms: tuple[int, Linear]) -> Linear:
    total: Linear = {}
    for factor, form in terms:
        for x, count in form.items():
            total[x] = total.get(x, 0) + factor * count
    return {x: count for x, count in total.items() if count}


def _linear(x: Expr) -> Linear:
    if x.op == "const":
        return {ONE: x.attr}
    if x.axes and x.op in ("add", "slice", "sub", "neg"):
        signs = [-1] if x.op == "neg" else [1, -1 if x.op == "sub" else 1]
        return combined(*zip(signs, map(_linear, x.args), strict=True))
    for factor, other in (x.args, x.args[::-1]) if x.op == "mul" else ():
        if factor.op == "const":
            return combined((factor.attr, _linear(other)))
    return {x: 1}


def spelled(form: Linear) -> Expr:
    total = const(0)
    for x, count in sorted(form.items(), key=lambda each: (each[1] < 0, each[0] is ONE)):
        total = total + x * count if count > 0 else total - x * -count
    return total


def nonnegative(test: Expr) -> Iterator[Linear]:
    """Forms that are at least 0 wherever it holds."""
    compared = test.args[0] if test.op == "not" else test
    if compared.op not in OPPOSITE or compared.args[0].dtype != int64:
        return
    op, (x, y) = OPPOSITE[compared.op] if test.op == "not" else compared.op, compared.args
    for small, large in {"lt": [(x, y)], "le": [(x, y)], "gt": [(y, x)], "ge": [(y, x)], "eq": [(x, y), (y, x)]}.get(
        op, []
    ):
        for form in (small.args[0], -small.args[0]) if small.op == "abs" else (small,):
            yield combined((1, _linear(large)), (-1, _linear(form)), (-(op in ("lt", "gt")), {ONE: 1}))


def fails_past_the_end(test: Expr, along: Expr, within: Collection[Expr]) -> bool:
    """Whether it is false in the padding of `along`, wherever the axes `within` are not padding too."""

    def greatest(x: Expr, count: int) -> Linear:
        if x is along and count < 0:
            return _linear(x.size)
        if x in within:
            return combined((1, _linear(x.size)), (-1, {ONE: 1})) if count > 0 else {}
        return {x: 1}

    bounds = (combined(*((n, greatest(x, n)) for x, n in form.items())) for form in nonnegative(test))
    return any(each.keys() == {ONE} and each[ONE] < 0 for each in bounds)
