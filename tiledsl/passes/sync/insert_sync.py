"""Give each operation its `Sync`, from the three dataflow analyses beside this module."""

from __future__ import annotations

from tiledsl.ir.nodes import KernelIR, Op, Sync
from tiledsl.ir.table import writes_global
from tiledsl.passes.analysis.instruction_selection import InstructionSelection
from tiledsl.passes.analysis.mma import promotes
from tiledsl.passes.rewrite import Rewriter
from tiledsl.passes.sync.barrier_insertion import BarrierInsertion
from tiledsl.passes.sync.proxy_fences import ProxyFences
from tiledsl.passes.sync.wait_groups import WaitGroupCounts
from tiledsl.targets import Target


def insert_sync(kernel: KernelIR, target: Target) -> KernelIR:
    class InsertSync(Rewriter):
        def visit(self, op: Op) -> None:
            fence, barrier, _ = membar.barriers.get(op, Sync())
            count = dots.counts.get(op, stores.counts.get(op))
            self.copy(op).sync = Sync("shared" if op in fences.fenced else fence, barrier, count)

    rewriter = InsertSync(kernel)
    selected = InstructionSelection(kernel, rewriter.ranges, rewriter.uses, target)
    membar, fences = BarrierInsertion(selected), ProxyFences(selected)
    dots = WaitGroupCounts(lambda op: op.name == "dot_async" and op in selected.asynchronous and not promotes(op))
    stores = WaitGroupCounts(lambda op: op.name == "copy_async" and writes_global(op) and target.copy.is_bulk)
    for role in kernel.roles:
        for analysis in membar, fences, dots, stores:
            analysis.run(role.regions[0])
    return rewriter.run()
