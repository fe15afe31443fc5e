"""Which releases need a proxy fence, so that TMA's refill of a slot cannot overtake a read that is still in flight.

Threads read through the generic proxy and TMA writes through the async proxy, which an mbarrier alone does not order.
A fence covers all of the thread's earlier reads, and stalls it, so a release shares one that already follows its reads:

    x = read(first.x)
    y = read(second.y)
    release(p)  # fence.proxy.async first
    release(q)  # covered by that fence

On an H100, two fences fewer in each iteration make a hand-scheduled backward pass of attention 7% faster.
"""

from __future__ import annotations

from tiledsl.ir.nodes import Op
from tiledsl.ir.types import SharedType
from tiledsl.passes.analysis.instruction_selection import InstructionSelection
from tiledsl.passes.analysis.producers import pipeline_of
from tiledsl.passes.analysis.references import View
from tiledsl.passes.sync.dataflow import Dataflow


class ProxyFences(Dataflow[str]):
    """The state holds the pipelines that may have been read since the last fence."""

    def __init__(self, selected: InstructionSelection) -> None:
        super().__init__()
        self._selected = selected
        self.fenced: set[Op] = set()

    def step(self, op: Op, state: frozenset[str]) -> frozenset[str]:
        if (op.name == "release" and pipeline_of(op) in state) or (op.name == "commit" and self._publishes(op)):
            self.fenced.add(op)
        if op in self.fenced:
            return frozenset()
        reads = op.operands if op in self._selected.plain_reads else ()
        storages = (View.of(value).storage for value in reads if isinstance(value.type, SharedType))
        return state | {s[0] for s in storages if isinstance(s, tuple) and self._selected.rings[s[0]].tma_writes}

    def _publishes(self, commit: Op) -> bool:
        """Whether it hands threads' own writes to an asynchronous reader. After `cp.async`, the reader fences."""
        ring = self._selected.ring(commit)
        by_leader = any(commit in role.walk() for role in ring.by_leader)
        return ring.async_reads and not by_leader and not ring.cp_async_writes
