"""Load an epilogue's operands before the main loop, as far as the registers allow, which hides their latency.

for k in ...:                            row = load(bias[n])
    acc = dot(a, b, acc)       =>        for k in ...:
store(c, acc + load(bias[n]))                acc = dot(a, b, acc)
                                         store(c, acc + row)
"""

from __future__ import annotations

from tiledsl.ir.nodes import KernelIR, Op, registers, root_array
from tiledsl.ir.table import is_mma, is_reduction
from tiledsl.passes.allocation.warps import even_share
from tiledsl.passes.analysis.alias import can_move_up
from tiledsl.passes.analysis.liveness import is_pure
from tiledsl.passes.plan import Structure
from tiledsl.passes.rewrite import Rewriter
from tiledsl.targets import Target

_KEPT_FREE = 56
"""Of a thread's even share of registers: for a loader, for addresses, and for the epilogue's temporaries."""


def load_ahead(kernel: KernelIR, structure: Structure, target: Target) -> KernelIR:
    rewriter = _LoadAhead(kernel, even_share(structure.warps * structure.replicas, 1, target) - _KEPT_FREE)
    return rewriter.run() if rewriter.moved and target.mma.is_async else kernel


def _only_accumulates(loop: Op) -> bool:
    """Such a loop holds nothing but its accumulators."""
    ops = list(loop.regions[0].walk()) if loop.name == "for" else []
    computed = (result for op in ops if not is_mma(op) for result in op.results)
    return any(map(is_mma, ops)) and not any(map(is_reduction, ops)) and not any(map(registers, computed))


class _LoadAhead(Rewriter):
    def __init__(self, kernel: KernelIR, budget: int) -> None:
        super().__init__(kernel)
        self.moved: dict[Op, Op] = {}
        """The loop that each operation moves above."""
        for loop in filter(_only_accumulates, kernel.body.walk()):
            ops, room = self.uses.block[loop].ops, budget - sum(map(registers, loop.results))
            before = {v for op in ops[: ops.index(loop)] for v in op.results if v.made_by("load")}
            room -= sum(map(registers, before))
            after = ops[ops.index(loop) + 1 :]
            loads = [op for op in after if op.name == "load" and not any(map(_only_accumulates, after))]
            for load in sorted(loads, key=lambda op: registers(op.result)):
                needs = self._needs(load, {loop, *after})
                cost = sum(registers(op.result) for op in needs or () if op.name == "load" and op not in self.moved)
                if needs and cost <= room:
                    self.moved |= dict.fromkeys(needs, loop)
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
