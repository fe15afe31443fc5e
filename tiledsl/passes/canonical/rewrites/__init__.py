"""The canonicalizer's rewrites, as tables of rules. All but `FAST_MATH` keep the documented numerics.

A rule looks at one operation of the old kernel. If it applies, it emits a replacement and gives the new results. What
the old operation needed is left to DCE.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

from tiledsl.ir.nodes import KernelIR, Op, Value
from tiledsl.ir.table import MATHS
from tiledsl.passes.canonical.canonicalize import clean_up
from tiledsl.passes.canonical.dce import dce
from tiledsl.passes.canonical.rewrites import accumulators, arithmetic, loops, precision, slices
from tiledsl.passes.rewrite import Rewriter

Rule = Callable[[Rewriter, Op], Value | list[Value] | None]

RESTRUCTURING: dict[str, Sequence[Rule]] = {
    "for": [accumulators.factor_out, loops.coalesce, loops.unswitch, loops.narrow_bounds],
    "while": [loops.count_while],
    "slice": [slices.push_slice],
    "store": [slices.unstack_store],
}
"""These change what a kernel loads and carries, whatever its tile sizes."""

PRECISION: dict[str, Sequence[Rule]] = {
    "exp": [precision.cheap_exp],
    "sigmoid": [precision.cheap_sigmoid],
    "mul": [precision.merge_factors],
    "div": [precision.merge_factors],
}
FAST_MATH: dict[str, Sequence[Rule]] = {
    **{name: [precision.approximate] for name in MATHS},
    "mul": [precision.merge_any_factors],
    "div": [precision.merge_any_factors, precision.approximate],
    "for": [functools.partial(accumulators.factor_out, may_overflow=True)],
}
SPLITTING: dict[str, Sequence[Rule]] = {"for": [accumulators.halve]}

ALGEBRA: dict[str, Sequence[Rule]] = {
    "add": [arithmetic.accumulate],
    "cast": [arithmetic.narrow_arithmetic],
    "dot": [arithmetic.from_zero],
    "div": [arithmetic.reciprocal],
    "take": [slices.take_constant],
    "span": [arithmetic.loosen_span],
}

_MAX_SWEEPS = 6
"""A sweep rewrites one of the values that a loop carries, or one level of a loop nest."""


def restructure(kernel: KernelIR) -> KernelIR:
    return _repeatedly(kernel, RESTRUCTURING)


def trim_precision(kernel: KernelIR) -> KernelIR:
    return _repeatedly(kernel, PRECISION)


def fast_math(kernel: KernelIR) -> KernelIR:
    return _repeatedly(kernel, FAST_MATH)


def unroll_loops(kernel: KernelIR) -> KernelIR:
    unrolled = _repeatedly(kernel, {"for": [loops.unroll]})
    return kernel if unrolled is kernel else clean_up(unrolled)


def halve_accumulators(kernel: KernelIR) -> KernelIR:
    return _repeatedly(kernel, SPLITTING)


def simplify_algebra(kernel: KernelIR) -> KernelIR:
    return clean_up(_Sweep(kernel, ALGEBRA).run())


def _repeatedly(kernel: KernelIR, rules: Mapping[str, Sequence[Rule]]) -> KernelIR:
    for _ in range(_MAX_SWEEPS if any(op.name in rules for op in kernel.body.walk()) else 0):
        rewritten = (sweep := _Sweep(kernel, rules)).run()
        if not sweep.changed:
            break
        kernel = dce(rewritten)
    return kernel


class _Sweep(Rewriter):
    def __init__(self, kernel: KernelIR, rules: Mapping[str, Sequence[Rule]]) -> None:
        super().__init__(kernel)
        self.rules, self.changed = rules, False

    def visit(self, op: Op) -> None:
        for rule in self.rules.get(op.name, ()):
            if (found := rule(self, op)) is not None:
                for old, new in zip(op.results, found if isinstance(found, list) else [found], strict=True):
                    self.substitute(old, new)
                self.changed = True
                return
        self.copy(op)
