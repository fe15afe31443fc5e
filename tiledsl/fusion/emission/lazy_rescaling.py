"""Lazy rescaling: beside a dot of 16 bits, weights are measured from a base that lags the running max.

Most trips then leave the accumulators unscaled, and each weight takes one `fma` and one `exp2`. After the loop one
factor brings the sums to the true max, which also cancels the rounding of `base * factor`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tiledsl.fusion.graph.nodes import Expr, Tensor, apply, substitute, walk, where
from tiledsl.fusion.planning.groups import Group, Member
from tiledsl.fusion.planning.loops import Repair
from tiledsl.fusion.planning.lowering import LOG2_E
from tiledsl.ir.dtypes import bfloat16, float32

_SLACK = 8.0
"""How far the base may lag, as an exponent of 2."""
_HUGE = 2.0**28
"""Beyond this exponent, rounding could take a weight out of float16's range. Only the greatest scores then count."""


class Lag(NamedTuple):
    weights: Expr
    usual: Expr
    """The factor of the scores in the exponent."""
    exact: Expr
    """That of huge scores: a power of two, which rounds nothing, and overflows only where the formula's scale does."""

    @property
    def start(self) -> Expr:
        return float(np.finfo(np.float32).min) / self.exact

    def moved(self, base: Expr, greatest: Expr) -> Expr:
        return where(base <= greatest - _SLACK / self.usual, greatest, base)

    def factor(self, base: Expr) -> Expr:
        return where(apply("abs", base) < _HUGE / self.usual, self.usual, self.exact)


def scaled(base: Expr, factor: Expr) -> Expr:
    """An `fma` is never fused into a subtraction, so an unmoved base rescales by exactly 1."""
    return apply("fma", base, factor, 0.0)


def lag_of(extreme: Member, group: Group, repairs: Mapping[Tensor, Sequence[Repair]]) -> Lag | None:
    following = {key: each for key, each in repairs.items() if any(x.source.tensor is extreme.tensor for x in each)}
    rates, followers = [x.rate for each in following.values() for x in each], [group.members[x] for x in following]
    dots = [each for each in followers if each.kind == "dot"]
    if not dots or extreme.kind != "max" or extreme.body.dtype != float32 or len(set(rates)) > 1 or not rates[0]:
        return None
    weights = apply("exp", apply("scale", extreme.body - extreme.ref, rate := rates[0]), attr=True)
    lag = Lag(weights, rate * LOG2_E, apply("exp2", apply("floor", apply("log2", apply("maximum", rate, 1.0)))))
    readers = [x for each in followers for x in (each, *group.needs(each))]
    if any(extreme.ref in walk(substitute(each.body, {lag.weights: extreme.body})) for each in readers):
        return None
    operands = [x for dot in dots for x in group.term(dot).args if extreme.ref in walk(x)]
    is_in_range = all(x.dtype == bfloat16 or (x.dtype.bits == 16 and x.args[0].op == "exp") for x in operands)
    return lag if is_in_range and len(rates) == len(followers) else None
