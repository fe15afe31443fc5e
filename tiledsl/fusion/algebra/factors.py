"""Moving factors: out of sums, out of a max, and in front of a difference.

    sum over n of exp(s[n] - max) / total * v[n]    =>    (sum over n of exp(s[n] - max) * v[n]) / total
    exp(s * c - max(s * c))                         =>    exp(scale(s - max(s), c))

The first frees the sum from `total`, so that the two can share a loop. The second saves a multiplication for each
element, and cancels exactly at the max however large that is.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from tiledsl.fusion.algebra.proofs import proves, unknown
from tiledsl.fusion.algebra.repair import sums_to_zero
from tiledsl.fusion.graph.nodes import Expr, Tensor, apply, canonical, const, is_uniform, reads, walk, where
from tiledsl.fusion.graph.reductions import EXTREMES, POSITIONS, SUMS, Operands, reduced
from tiledsl.fusion.graph.rewriting import Notes, transformed
from tiledsl.ir.dtypes import float16, float32

MOST_TERMS = 16


class _Factor(NamedTuple):
    op: str
    operand: Expr | None = None

    def applied(self, x: Expr) -> Expr:
        return apply(self.op, x, *[self.operand] if self.operand else [])


def with_factors(x: Expr, factors: Sequence[_Factor]) -> Expr:
    for factor in sorted(factors, key=lambda each: each.op == "neg"):
        x = factor.applied(x)
    return x


def terms(x: Expr) -> list[Expr]:
    """Of a sum, with their signs. It stops at one more than `MOST_TERMS`."""
    pending, found = [(x, False)], list[Expr]()
    while pending and len(found) <= MOST_TERMS:
        x, is_negated = pending.pop()
        if x.op in ("add", "sub"):
            pending += (x.args[1], is_negated != (x.op == "sub")), (x.args[0], is_negated)
        elif x.op == "neg":
            pending.append((x.args[0], not is_negated))
        else:
            found.append(-x if is_negated else x)
    return found


def stripped(x: Expr, is_movable: Callable[[Expr], bool]) -> tuple[Expr, list[_Factor]]:
    """What is left of a product, in its own order, and the factors that were taken from it."""
    if x.op == "neg":
        rest, factors = stripped(x.args[0], is_movable)
        return rest, [*factors, _Factor("neg")]
    if x.op in ("mul", "div", "scale"):
        for kept, other in [x.args, x.args[::-1]][: 1 + (x.op == "mul")]:
            if is_movable(other):
                rest, factors = stripped(kept, is_movable)
                return rest, [*factors, _Factor(x.op, other)]
        left, factors = stripped(x.args[0], is_movable)
        right, others = stripped(x.args[1], is_movable) if x.op == "mul" else (x.args[1], [])
        return apply(x.op, left, right), factors + others
    if x.op == "where" and x.args[2].number == 0 and x.args[1].op == "scale" and is_movable(x.args[1].args[1]):
        # Any other factor might be NaN, which the `where` would have hidden.
        return where(x.args[0], x.args[1].args[0], 0), [_Factor("scale", x.args[1].args[1])]
    return x, []


def extreme_of(x: Expr) -> Expr | None:
    """For `b - max(b)` or `min(b) - b`, the extreme. Then `x` is at most 0."""
    for side, kind in (1, "max"), (0, "min"):
        if x.op == "sub" and (extreme := x.args[side]).op == "ref" and extreme.attr.kind == kind:
            return extreme if canonical(x.args[1 - side]) is canonical(extreme.attr.body) else None
    return None


def is_weight(x: Expr) -> bool:
    """Whether it is the exponential of a difference from an extreme."""
    exponent = x.args[0] if x.op == "exp" else x
    return x.op == "exp" and bool(extreme_of(exponent.args[0] if exponent.op == "scale" else exponent))


def is_total_weight(x: Expr) -> bool:
    """Then it is at least 1."""
    return x.op == "ref" and x.attr.kind == "sum" and is_weight(x.attr.body)


def _is_element(x: Expr) -> bool:
    return (x.args[0] if x.op == "cast" else x).op == "ref"


def _divided(x: Expr) -> tuple[Expr, Expr] | None:
    return (x.args[0], x.args[1]) if x.op == "div" and len(x.args[1].axes) < len(x.axes) else None


class Factors:
    """`is_positive` decides for a uniform scalar. A gradient's graph has none, and is rewritten more freely."""

    def __init__(self, notes: Notes, is_positive: Callable[[Expr], bool] | None) -> None:
        self._notes, self._is_positive = notes, is_positive

    def run(self, roots: Sequence[Tensor], fixed: Collection[Tensor] = ()) -> list[Tensor]:
        self._fixed = fixed
        done = transformed(roots, self._notes, self._on_expr, self._on_tensor, fixed)
        return [done[each].attr for each in roots]

    def _unscaled(self, x: Expr) -> tuple[Expr, Expr] | None:
        """`x` as something times a positive scalar."""
        if x.op == "where":
            for arm, fill in (1, 2), (2, 1):
                if math.isinf(x.args[fill].number or 0) and (found := self._unscaled(x.args[arm])):
                    return where(x.args[0], *(found[0], x.args[fill])[:: fill - arm]), found[1]
        if x.op not in ("mul", "div", "scale") or not (x.dtype.is_float and self._is_positive):
            return None
        for kept, other in [x.args, x.args[::-1]][: 1 + (x.op == "mul")]:
            if is_uniform(other) and not is_uniform(kept) and self._is_positive(other):
                rest, inner = self._unscaled(kept) or (kept, const(1, x.dtype))
                return rest, inner / other if x.op == "div" else inner * other
        return None

    def _on_expr(self, x: Expr) -> Expr | None:
        if x.op == "sub":
            for side in 0, 1:
                extreme, other = x.args[side], x.args[1 - side]
                inner = extreme.args[0] if extreme.op == "scale" else extreme
                if inner.op != "ref" or inner.attr.kind not in EXTREMES or len(inner.axes) >= len(other.axes):
                    continue
                rest, factor = (inner is not extreme and self._unscaled(other)) or (other, None)
                if inner is extreme or factor is extreme.args[1]:
                    difference = inner - _rounded(rest) if side == 0 else _rounded(rest) - inner
                    return apply("scale", difference, factor) if factor else difference
        return None if self._is_positive else _common_divisor(x)

    def _on_tensor(self, old: Tensor, body: Expr) -> Expr | None:
        if old.kind in SUMS and body.dtype.is_float:
            return self._distributed(old, body) or self._pull(old, body)
        if old.kind not in (*EXTREMES, *POSITIONS) or not body.dtype.is_float:
            return None
        rest, factor = self._unscaled(body) or (body, None)
        if factor:
            pair, op = [unknown(name, body.dtype) for name in "xy"], f"{old.kind[-3:]}imum"
            claim = apply(op, *(apply("scale", x, factor) for x in pair)), apply("scale", apply(op, *pair), factor)
            if not proves((claim,), frozenset([factor] * bool(factor.args))):
                return None
            self._notes.note(old, f"a positive scale is applied after the {old.kind}")
        if old.kind in POSITIONS:
            return reduced(old.kind, rest, old.over, order=old.axes)
        extreme = reduced(old.kind, _rounded(rest), old.over, old.attr, old.axes)
        return apply("scale", extreme, factor) if factor else extreme

    def _distributed(self, old: Tensor, body: Expr) -> Expr | None:
        """A gradient's sum is taken term by term if it then need not wait for another along the same axes."""

        def awaited(x: Expr) -> list[Tensor]:
            refs = [y for y in walk(x) if y.op == "ref" and y.attr.kind == "sum" and y.attr not in self._fixed]
            return [y.attr for y in refs if [each.size for each in y.attr.over] == [each.size for each in old.over]]

        if (
            self._is_positive
            or old.kind != "sum"
            or not awaited(body)
            or not 1 < len(parts := terms(body)) <= MOST_TERMS
        ):
            return None
        rests = [stripped(x, lambda factor: not any(each in factor.axes for each in old.over))[0] for x in parts]
        if any(map(awaited, rests)) or not proves(((body, functools.reduce(operator.add, parts)),), frozenset(rests)):
            return None
        left = [x for x, rest in zip(parts, rests, strict=True) if not sums_to_zero(rest, old.over)]
        return sum((self._pull(old, each) for each in left), const(0, body.dtype))

    def _pull(self, old: Tensor, body: Expr) -> Expr:
        def is_movable(part: Expr, factor: Expr) -> bool:
            # Dividing by a max is how a user keeps a sum from overflowing.
            is_guard = any(each.kind in EXTREMES for each in reads(factor))
            # A gradient's dots share their normalized weights.
            is_weighted = not self._is_positive and old.kind == "dot" and any(map(is_weight, walk(part)))
            is_shared = is_weighted and is_total_weight(factor)
            return not (is_guard or is_shared) and not any(each in factor.axes for each in old.over)

        parts, rests, factors = body.args if body.op == "product" else (body,), [], []
        is_half = old.kind == "dot" and old.attr.dtype == float16
        for part in parts:
            rest, found = stripped(part, functools.partial(is_movable, part))
            has_weight = any(map(is_weight, walk(rest)))
            if is_half:  # The operand must stay within float16's range.
                is_safe = is_weight(rest) or (
                    _is_element(rest) and (not self._is_positive or all(is_uniform(x.operand or rest) for x in found))
                )
            else:
                is_safe = old.kind == "dot" or has_weight or not self._is_positive
            rests.append(rest if is_safe else part)
            factors += found if is_safe else []
        new = apply("product", *_regrouped(*rests)) if body.op == "product" else rests[0]
        leaves = frozenset(each for each in walk(body) if each.op not in ("mul", "div", "neg", "scale", "product"))
        if new is not body and not proves(((body, with_factors(new, factors)),), frozenset(filter(_is_atom, leaves))):
            new, factors = body, []
        if any(each.operand for each in factors):
            self._notes.note(old, f"a factor that is constant along the {old.kind} is applied after it")
        attr = Operands(float16, float32) if is_half and factors else old.attr
        return with_factors(reduced(old.kind, new, old.over, attr, old.axes), factors)


def _is_atom(x: Expr) -> bool:
    return x.op != "const" and not (x.op == "where" and x.args[2].number == 0 and x.args[1].op == "scale")


def _regrouped(left: Expr, right: Expr) -> tuple[Expr, Expr]:
    """A divisor joins the operand that is computed anyway, so that the other is loaded as it is."""
    for flip in 1, -1:
        weights, other = (left, right)[::flip]
        found = _divided(other) if is_weight(weights) else None
        if found and _is_element(found[0]) and all(each in weights.axes for each in found[1].axes):
            pair = weights / found[1], found[0]
            return pair if flip == 1 else pair[::-1]
    return left, right


def _common_divisor(x: Expr) -> Expr | None:
    """`(a / c - b / c) * weight` is `(a - b) * (weight / c)`, whose second factor other gradients have too."""
    new = None
    if x.op in ("add", "sub") and x.args[0].op == x.args[1].op == "div" and x.args[0].args[1] is x.args[1].args[1]:
        new = apply(x.op, x.args[0].args[0], x.args[1].args[0]) / x.args[0].args[1]
    if x.op == "mul" and is_weight(x.args[1]) and (found := _divided(x.args[0])):
        new = found[0] * (x.args[1] / found[1])
    if not new:
        return None
    atoms = frozenset(leaf for each in x.args for leaf in (each.args if each.op == "div" else (each,)))
    return new if proves(((x, new),), atoms) else None


def _rounded(x: Expr) -> Expr:
    """A product that is never fused into a subtraction, which would then miss the max that was taken of it."""
    if x.op == "where":
        return where(x.args[0], *map(_rounded, x.args[1:]))
    return apply("fma", *x.args, 0.0) if x.op in ("mul", "scale") and x.dtype.is_float else x
