"""Recognises consecutive loops that partition one range, as loop splitting makes them.

    for n in range(0, cut, 64) { ... }
    for n in range(cdiv(max(cut, 0), 64) * 64, stop, 64) { ... }        where cut <= stop

A role whose loop is not split runs the same iterations. So the two are modelled as one loop over `range(0, stop, 64)`,
which may switch to the second body at any iteration. That covers every `cut`, and needs no reasoning about it.
"""

from __future__ import annotations

from collections.abc import Sequence

from tiledsl.ir.dtypes import int64
from tiledsl.ir.nodes import Op, Value
from tiledsl.ir.types import TileType
from tiledsl.verifier.symbolic_values import SymbolicValues, rounded_up
from tiledsl.verifier.terms import ZERO, Term, term_of

_MOST_PARTS = 3


def parts_of_range(ops: Sequence[Op], symbolic: SymbolicValues) -> Sequence[Op]:
    """The first few of `ops` that partition one range; at least the first."""
    for count in range(min(len(ops), _MOST_PARTS), 1, -1):
        loops = ops[:count]
        alike = all(op.name == "for" and op.operands[2].constant == ops[0].operands[2].constant for op in loops)
        if alike and ops[0].operands[2].constant and _Range(loops, symbolic).is_partitioned():
            return loops
    return ops[:1]


class _Range:
    """Terms here are multiplied by the step's sign, so that indices rise."""

    def __init__(self, loops: Sequence[Op], symbolic: SymbolicValues) -> None:
        self._loops, self._symbolic, step = loops, symbolic, int(loops[0].operands[2].constant or 0)
        self._sign, self._step = 1 if step > 0 else -1, abs(step)
        self._start, self._stop = self._rising(loops[0].operands[0]), self._rising(loops[-1].operands[1])

    def _rising(self, value: Value) -> Term:
        return self._symbolic.of(value) * self._sign

    def is_partitioned(self) -> bool:
        return all(map(self._continues, self._loops, self._loops[1:]))

    def _continues(self, earlier: Op, later: Op) -> bool:
        start, end, following = (self._rising(v) for v in (*earlier.operands[:2], later.operands[0]))
        cuts = [end] if end != following else [cut for term in self._ingredients(earlier) for cut in (term, -term)]
        return any(self._is_inside(cut) and following in self._first_from(start, cut) for cut in cuts)

    def _ingredients(self, loop: Op) -> list[Term]:
        values, found = [loop.operands[1]], list[Term]()
        for _ in range(8):
            values = [value for value in dict.fromkeys(values) if value.type == TileType(int64)]
            found += map(self._symbolic.of, values)
            values = [operand for value in values if value.op for operand in value.op.operands]
        return found

    def _first_from(self, start: Term, cut: Term) -> list[Term]:
        """Ways to write the first index at or past `cut`."""
        algebra, step = self._symbolic.algebra, self._step
        counts = (
            rounded_up(algebra, algebra.maximum(cut - start, ZERO), step),
            algebra.maximum(rounded_up(algebra, cut - start, step), ZERO),
        )
        return [start + count * step for count in counts]

    def _is_inside(self, cut: Term) -> bool:
        """Whether no index below `cut` lies outside the whole range."""
        if (self._stop - cut).bounds()[0] >= 0 or (self._start - cut).bounds()[0] >= 0:
            return True
        for atom, factor in cut.form:
            rest = cut - term_of(atom) * factor
            if atom.kind in ("minimum", "choice"):
                arms = (self._is_inside(rest + arg * factor) for arg in atom.args[-2:])
                return any(arms) if atom.kind == "minimum" and factor > 0 else all(arms)
        return False
