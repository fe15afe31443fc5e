"""Exchanging a sum with the dot that only it reads, when that leaves no GEMM.

sum over n of (dot over k of x[m, k] * w[n, k]) + b[n]    =>    sum over k of x[m, k] * (sum over n of w[n, k]) + ...
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence

from tiledsl.fusion.algebra.factors import MOST_TERMS, stripped, terms, with_factors
from tiledsl.fusion.algebra.proofs import proves, unknown
from tiledsl.fusion.graph.nodes import Expr, Tensor, apply, axis, reads, substitute, upstream, walk
from tiledsl.fusion.graph.reductions import reduced, sides
from tiledsl.fusion.graph.rewriting import Notes, transformed


def _exchanged(term: Expr, over: Sequence[Expr]) -> Expr | None:
    dot, factors = stripped(term, lambda factor: not any(each in factor.axes for each in over))
    if dot.op != "ref" or dot.attr.kind != "dot" or len(dot.axes) != len(dot.args) or {*dot.axes} != {*dot.args}:
        return None
    inner = [axis(each.size) for each in dot.attr.over]
    body = substitute(dot.attr.body, dict(zip((*dot.attr.axes, *dot.attr.over), (*dot.args, *inner), strict=True)))
    rows, columns, _ = sides(body, inner)
    if not any(all(each in over for each in side) for side in (rows, columns)):
        return None
    a, b, c = (unknown(name, body.dtype) for name in "abc")
    if not proves(
        ((with_factors(a * b, factors) + with_factors(a * c, factors), with_factors(a * (b + c), factors)),),
        frozenset(x.operand for x in factors if x.operand),
    ):
        return None
    left, right = (
        reduced("sum", x, [y for y in side if y in over]) for x, side in zip(body.args, (rows, columns), strict=True)
    )
    return with_factors(
        reduced("sum", left * right, [*(x for x in over if x not in (*rows, *columns)), *inner]), factors
    )


def exchange_sums(results: Sequence[Tensor], notes: Notes) -> list[Tensor]:
    readers = Counter(source for each in upstream(results) for source in reads(each.body))

    def on_tensor(old: Tensor, body: Expr) -> Expr | None:
        dots = [x.attr for x in walk(old.body) if x.op == "ref" and x.attr.kind == "dot"] if old.kind == "sum" else []
        if not dots or any(readers[each] > 1 for each in dots):
            return None
        found = [_exchanged(each, old.over) for each in terms(body)]
        if len(found) > MOST_TERMS or sum(map(bool, found)) < len(dots):
            return None
        notes.note(old, "this sum is taken of a dot's operand, which leaves no GEMM")
        sums = (new or reduced("sum", each, old.over) for each, new in zip(terms(body), found, strict=True))
        return functools.reduce(functools.partial(apply, "add"), sums)

    done = transformed(results, notes, on_tensor=on_tensor)
    return [done[each].attr for each in results]
