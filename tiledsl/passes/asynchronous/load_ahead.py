"""Make loads earlier, as far as the registers allow, which hides their latency.

    for k in ...:                            row = load(bias[n])
        acc = dot(a, b, acc)       =>        for k in ...:
    store(c, acc + load(bias[n]))                acc = dot(a, b, acc)
                                             store(c, acc + row)

Without dots, small loads move above any loop, and above stores, which ptxas must assume to alias them.
"""

from __future__ import annotations

from tiledsl.ir.nodes import KernelIR, Op, registers, root_array
from tiledsl.ir.table import is_mma, is_reduction, is_serial_loop
from tiledsl.passes.allocation.warps import even_share
from tiledsl.passes.analysis.alias import can_move_up
from tiledsl.passes.analysis.liveness import is_pure
from tiledsl.passes.plan import Structure
from tiledsl.passes.rewrite import Rewriter
from tiledsl.targets import Target

_KEPT_FREE = 56
"""Of a thread's even share of registers: for a loader, for addresses, and for the epilogue's temporaries."""
_WITHOUT_DOTS = 16
"""Registers. More would cost the occupancy that hides the other loads."""


def load_ahead(kernel: KernelIR, structure: Structure, target: Target) -> KernelIR:
    rewriter, ops = _LoadAhead(kernel), list(kernel.body.walk())
    if not any(map(is_mma, ops)):
        for block in (block for op in ops for block in op.regions):
            if first := next((op for op in block.ops if is_serial_loop(op) or op.name == "store"), None):
                rewriter.move_above(first, _WITHOUT_DOTS)
    budget = even_share(structure.warps * structure.replicas, 1, target) - _KEPT_FREE
    for loop in filter(only_accumulates, ops) if target.mma.is_async else ():
        ops = rewriter.uses.block[loop].ops
        held = [*loop.results, *(v for op in ops[: ops.index(loop)] for v in op.results if v.made_by("load"))]
        if not any(map(only_accumulates, ops[ops.index(loop) + 1 :])):
            rewriter.move_above(loop, budget - sum(map(registers, held)))
    return rewriter.run() if rewriter.moved else kernel


def only_accumulates(loop: Op) -> bool:
    """Such a loop holds nothing but its accumulators."""
    ops = list(loop.regions[0].walk()) if loop.name == "for" else []
    computed = (result for op in ops if not is_mma(op) for result in op.results)
    return any(map(is_mma, ops)) and not any(map(is_reduction, ops)) and not any(map(registers, computed))


class _LoadAhead(Rewriter):
    def __init__(self, kernel: KernelIR) -> None:
        super().__init__(kernel)
        self.moved: dict[Op, Op] = {}
        """The loop or store that each operation moves above."""

    def move_above(self, first: Op, room: int) -> None:
        ops = self.uses.block[first].ops
        later = ops[ops.index(first) :]
        for load in sorted((op for op in later if op.name == "load"), key=lambda op: registers(op.result)):
            needs = self._needs(load, set(later))
            cost = sum(registers(op.result) or 1 for op in needs or () if op.name == "load" and op not in self.moved)
            if needs and cost <= room:
                self.moved |= dict.fromkeys(needs, first)
                room -= cost

    def _needs(self, load: Op, later: set[Op]) -> set[Op] | None:
        """The operations from the loop on that must move with a load, or None if one cannot."""
        needs = {v.op for v in self.uses.sources([load.result], stop=lambda v: v.op not in later) if v.op in later}
        constant = (op for op in needs if op and op.name == "load" and self._is_unchanged(op))
        movable = {*constant, *(op for op in needs if op and is_pure(op))}
        return movable if movable == needs else None

    def _is_unchanged(self, load: Op) -> bool:
        scope = self.uses.parent[load] or load
        return root_array(load.operands[0]) not in self.written or can_move_up(load, scope, self.ranges, self.uses)

    def visit(self, op: Op) -> None:
        for moved in sorted(
            (each for each, loop in self.moved.items() if loop is op), key=self.uses.position.__getitem__
        ):
            self.copy(moved)
        if op not in self.moved:
            self.copy(op)
