"""Hoist the layout conversion of a gather's indices out of its loop, since it may cost shuffles or a barrier.

for k in ...:                              converted = convert(rows)
    load(x[convert(rows), k])      =>      for k in ...:
                                               load(x[converted, k])
"""

from __future__ import annotations

from tiledsl.ir.nodes import KernelIR, Op
from tiledsl.ir.table import is_reference
from tiledsl.passes.rewrite import Rewriter


def hoist_index_conversions(kernel: KernelIR) -> KernelIR:
    return _HoistIndexConversions(kernel).run() if any(op.name == "convert" for op in kernel.body.walk()) else kernel


class _HoistIndexConversions(Rewriter):
    def _can_hoist(self, op: Op) -> bool:
        """Other tiles stay, since they are large enough that a second layout would cost registers."""
        loop = self.uses.parent[op]
        if op.name != "convert" or not loop or loop.name != "for" or self.uses.within(op.operands[0], loop):
            return False
        return all(is_reference(user) for user in self.uses.users[op.result])

    def visit(self, op: Op) -> None:
        for inner in filter(self._can_hoist, op.regions[0].ops) if op.name == "for" else ():
            self.copy(inner)
        if not self._can_hoist(op):
            self.copy(op)
