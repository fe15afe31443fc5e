"""Scalar obligations for z3, over the reals. They say nothing of overflow, which each rule must argue for itself.

`exp` is uninterpreted, with the instances of its law that a rule supplies. An equation is claimed only where no divisor
is zero, and `scale`'s factor is positive by construction. Whatever else is not arithmetic is an unknown function.
"""

from __future__ import annotations

import functools
import math
from fractions import Fraction
from typing import Any

from tiledsl.fusion.graph.nodes import Expr, node, postorder
from tiledsl.ir.dtypes import DType

_BUDGET = 2_000_000
"""In z3's own units, so that every process proves the same."""
_ARITHMETIC: dict[str, Any] = {
    **dict.fromkeys(("mul", "scale", "product"), lambda x, y: x * y),
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "neg": lambda x: -x,
    "div": lambda x, y: x / y,
    "fma": lambda x, y, z: x * y + z,
    "where": lambda condition, x, y: _if(condition != 0, x, y),
    "maximum": lambda x, y: _if(x > y, x, y),
    "minimum": lambda x, y: _if(x < y, x, y),
    "cast": lambda x: x,
}


def _if(condition: Any, x: Any, y: Any) -> Any:
    import z3

    return z3.If(condition, x, y)


def unknown(name: str, dtype: DType) -> Expr:
    return node("symbol", (), dtype, name)


def _is_transparent(x: Expr) -> bool:
    return x.dtype.is_float and (x.op in (*_ARITHMETIC, "exp") and x.args[-1].dtype.is_float)


@functools.lru_cache(4096)
def proves(
    claims: tuple[tuple[Expr, Expr], ...], atoms: frozenset[Expr], sums: tuple[tuple[Expr, Expr], ...] = ()
) -> bool:
    """Whether both sides of each claim are equal. `atoms` are unknowns. For `sums`, `exp(a + b) = exp(a) * exp(b)`."""
    import z3  # It is slow to load.

    context = z3.Context()
    real, solver = z3.RealSort(context), z3.Solver(ctx=context)
    exp, terms = z3.Function("exp", real, real), dict[Expr, Any]()
    roots = [side for pair in (*claims, *sums) for side in pair]
    for x in postorder(roots, lambda x: x.args if _is_transparent(x) and x not in atoms else ()):
        if x.op == "const" and math.isfinite(x.attr):
            terms[x] = z3.RealVal(Fraction(x.attr), context)
        elif x in atoms or not _is_transparent(x):
            terms[x] = z3.Const(f"x{len(terms)}", real)
        else:
            operands = [terms[each] for each in x.args]
            terms[x] = (exp if x.op == "exp" else _ARITHMETIC[x.op])(*operands)
            solver.add(*[operands[1] != 0] if x.op == "div" else [operands[1] > 0] if x.op == "scale" else [])
    solver.add(*(exp(terms[a] + terms[b]) == exp(terms[a]) * exp(terms[b]) for a, b in sums))
    solver.add(z3.Or([terms[left] != terms[right] for left, right in claims]))
    solver.set(rlimit=_BUDGET)
    return bool(solver.check() == z3.unsat)
