"""Online reductions: a sum that reads another reduction along its own axis uses the running value, and is repaired.

    sum of exp(x - max) * v       when the max moves, what was summed is scaled by exp(old - new)
    sum of (x - mean) ** 2        when the mean moves, what was summed grows by count * (new - old) ** 2

The same repair joins the parts of an axis that is split.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence

from tiledsl.fusion.algebra.proofs import proves, unknown
from tiledsl.fusion.graph.nodes import Expr, apply, const, factors_of, product_of, substitute, walk
from tiledsl.ir.dtypes import DType


def correction(kind: str, old: Expr, new: Expr, rate: Expr) -> Expr:
    return apply("exp", apply("scale", old - new if kind == "max" else new - old, rate))


@functools.lru_cache(4096)
def decay_rate(term: Expr, extreme: Expr, operand: Expr, kind: str) -> Expr | None:
    """The `k` for which `term` is proportional to `exp(k * (operand - extreme))`, for the max or min of `operand`.

    Nothing else is repaired. Such a factor is at most 1 whatever the running value is, so it cannot overflow.
    """
    gap = operand - extreme if kind == "max" else extreme - operand
    rates: dict[Expr, Expr | None] = {}
    """For each subexpression that reads the extreme: its rate, or None if it does not simply decay."""
    for x in walk(term):
        found = [rates[each] for each in x.args if each in rates]
        if x is extreme or found:
            rates[x] = _rate(x, gap, found, rates)
    if not (rate := rates.get(term)):
        return None
    old, new = unknown("old", gap.dtype), unknown("new", gap.dtype)
    before, after = (substitute(term, {extreme: each}) for each in (old, new))
    shifts = {x: correction(kind, old, new, k).args[0] for x, k in rates.items() if k}
    sums = [(substitute(x.args[0], {extreme: old}), shifts[x]) for x in shifts if x.op == "exp"]
    sums += [
        (shifts[x.args[0]], shifts[x.args[1]])
        for x in shifts
        if len(x.args) == 2 and x.args[1] in shifts and x.args[0] in shifts
    ]
    atoms = frozenset(each for x in rates for each in x.args if each not in rates and each.args)
    return rate if proves(((after, before * correction(kind, old, new, rate)),), atoms, tuple(sums)) else None


def _rate(x: Expr, gap: Expr, found: list[Expr | None], rates: dict[Expr, Expr | None]) -> Expr | None:
    if x.op == "exp":
        exponent, rate = x.args[0].args if x.args[0].op == "scale" else (x.args[0], const(1, x.dtype))
        return rate if exponent is gap else None
    if not found or not all(found) or not x.dtype.is_float:
        return None
    first, last = found[0], found[-1]
    assert first and last
    if x.op in ("mul", "product", "scale"):
        return first + last if len(found) == 2 else first
    if x.op in ("neg", "cast") or (x.op == "div" and x.args[1] not in rates):
        return first
    arms = x.args[1:] if x.op == "where" and x.args[0] not in rates else x.args if x.op in ("add", "sub") else None
    return first if arms and all(each.number == 0 or rates.get(each) is first for each in arms) else None


def running_mean(term: Expr, total: Expr, operand: Expr, sizes: Sequence[Expr]) -> Expr | None:
    """The mean within `term`, if that is `(operand - mean) ** 2`, and `total` sums `operand` over axes of `sizes`."""
    mean = next((x for x in walk(term) if x.op == "div" and x.args[0] is total), None)
    if not mean or term.op != "mul" or term.args != (operand - mean,) * 2:
        return None
    return mean if _counts(mean.args[1], sizes) and _recenters(term.dtype) else None


def _counts(divisor: Expr, sizes: Sequence[Expr]) -> bool:
    if divisor.op == "const":
        return bool(divisor.attr == product_of(sizes).number)
    return _factored(divisor.args[0] if divisor.op == "cast" else divisor) == _factored(product_of(sizes))


def sums_to_zero(term: Expr, over: Sequence[Expr]) -> bool:
    """Whether it is a deviation from the mean along these axes."""
    if term.op != "sub" or (mean := term.args[1]).op != "div" or (total := mean.args[0]).op != "ref":
        return False
    source, sizes = total.attr, [each.size for each in over]
    if source.kind != "sum" or [each.size for each in source.over] != sizes or not {*over}.isdisjoint(mean.axes):
        return False
    operand = substitute(source.body, dict(zip((*source.axes, *source.over), (*total.args, *over), strict=True)))
    whole, count = unknown("total", term.dtype), unknown("count", term.dtype)
    claim = whole - count * (whole / count), const(0, term.dtype)
    is_mean = all(each.op == "axis" for each in total.args) and _counts(mean.args[1], sizes)
    return is_mean and operand is term.args[0] and proves((claim,), frozenset())


def _factored(size: Expr) -> tuple[Counter[Expr], Expr]:
    factors = factors_of(size)
    numbers = functools.reduce(lambda x, y: x * y, (x for x in factors if x.op == "const"), const(1))
    return Counter(x for x in factors if x.op != "const"), numbers


def recentered(squares: Expr, count: Expr, old: Expr, new: Expr) -> Expr:
    """The sum of squares about `new`, from that of `count` elements about their own mean `old`."""
    return squares + count * (new - old) * (new - old)


@functools.cache
def _recenters(dtype: DType) -> bool:
    """Expanding the square makes the sum one of moments, where the first is `count * old`."""
    x, second, count, old, new = (unknown(name, dtype) for name in ("x", "second", "count", "old", "new"))

    def summed(center: Expr, moments: tuple[Expr, Expr, Expr]) -> Expr:
        return moments[2] - 2 * center * moments[1] + center * center * moments[0]

    moments = count, count * old, second
    expansion = (x - new) * (x - new), summed(new, (const(1, dtype), x, x * x))
    return proves((expansion, (summed(new, moments), recentered(summed(old, moments), count, old, new))), frozenset())
