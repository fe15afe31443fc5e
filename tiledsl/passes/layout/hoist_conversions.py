"""Move a gather's indices to the threads that need them before its loop, rather than on every trip."""

from __future__ import annotations

from tiledsl.ir.nodes import KernelIR, Op
from tiledsl.ir.table import is_reference
from tiledsl.passes.rewrite import Rewriter


def hoist_index_conversions(kernel: KernelIR) -> KernelIR:
    return _Hoist(kernel).run() if any(op.name == "convert" for op in kernel.body.walk()) else kernel


class _Hoist(Rewriter):
    def _can_leave(self, op: Op) -> bool:
        """Other tiles stay, since they are large enough that a second layout would cost registers."""
        loop = self.uses.parent[op]
        if op.name != "convert" or not loop or loop.name != "for" or self.uses.within(op.operands[0], loop):
            return False
        return all(is_reference(user) for user in self.uses.users[op.result])

    def visit(self, op: Op) -> None:
        for inner in filter(self._can_leave, op.regions[0].ops) if op.name == "for" else ():
            self.copy(inner)
        if not self._can_leave(op):
            self.copy(op)
