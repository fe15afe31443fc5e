"""Which releases need a proxy fence, lest the next load by TMA overtake a read of the slot that is still in flight.

Any such fence covers all of the thread's earlier reads, and each one stalls it, so a release shares an earlier one.
"""

from __future__ import annotations

from collections.abc import Container

from tiledsl.codegen_ptx.dataflow import Dataflow
from tiledsl.ir.nodes import Op
from tiledsl.ir.types import SharedType
from tiledsl.passes.analysis.producers import pipeline_of
from tiledsl.passes.analysis.references import View


class ProxyFences(Dataflow[str]):
    """The state holds the pipelines that may have been read since the last fence."""

    def __init__(self, loaded: Container[str], reads: Container[Op], fenced: set[Op]) -> None:
        """It adds to `fenced`, the operations that a fence precedes."""
        super().__init__()
        self._loaded, self._reads, self._fenced = loaded, reads, fenced

    def step(self, op: Op, state: frozenset[str]) -> frozenset[str]:
        if op.name == "release" and pipeline_of(op) in state:
            self._fenced.add(op)
        if op in self._fenced:
            return frozenset()
        views = [View.of(value) for value in op.operands if op in self._reads and isinstance(value.type, SharedType)]
        return state | {v.storage[0] for v in views if isinstance(v.storage, tuple) and v.storage[0] in self._loaded}
