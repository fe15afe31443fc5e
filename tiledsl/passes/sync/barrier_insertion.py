"""Barrier insertion, as in Triton's Membar: where a role's threads must wait for each other.

A role's memory operations take effect in source order, but the thread that reads an element need not be the one that
wrote it. A dataflow analysis tracks the accesses since the last barrier, and puts one before any access that conflicts:

    write(buffer, x)
    y = read(buffer)            # bar.sync first: read after write
    write(buffer, z)            # bar.sync first: write after read
    copy_async(buffer, out[m])  # fence.proxy.async and bar.sync first: TMA reads what threads wrote

Global memory that the kernel writes is tracked too. Between roles, a pipeline's mbarriers give the order.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

from tiledsl.ir.layouts import Layout
from tiledsl.ir.nodes import Op, Sync, Value, root_array
from tiledsl.ir.table import is_await, is_shared_access, writes_global, written_buffer
from tiledsl.ir.types import PipelineType, SharedType, TokenType
from tiledsl.passes.analysis.instruction_selection import InstructionSelection
from tiledsl.passes.analysis.references import Reference, View, access_target
from tiledsl.passes.sync.dataflow import Dataflow


class Hazard(NamedTuple):
    """An access that other threads may not have finished, or seen.

    `unfenced` is a write to shared memory that no proxy fence has followed. `dot` and `copy` are asynchronous accesses
    that have not been awaited. `acquire` is an acquiring atomic, which every later global access must follow.
    """

    kind: Literal["read", "write", "unfenced", "dot", "copy", "acquire"]
    place: View | Value | None
    pattern: tuple[Value, Layout] | None = None
    """Two accesses with the same reference and layout need no barrier: one and the same thread has each element."""
    pending: Value | None = None
    """The future or token of a dot or copy."""


def _overlap(first: View | Value | None, second: View | Value | None) -> bool:
    return first.overlaps(second) if isinstance(first, View) and isinstance(second, View) else first is second


class BarrierInsertion(Dataflow[Hazard]):
    def __init__(self, selected: InstructionSelection) -> None:
        super().__init__()
        self.written, self.unordered, self.asynchronous = selected.written, selected.unordered, selected.asynchronous
        self.per_warp = selected.warp_boxes
        self.barriers: dict[Op, Sync] = {}

    def _hazards(self, op: Op) -> Iterator[Hazard]:
        if is_shared_access(op) and op.name != "dot_into":
            for operand in op.operands:
                if isinstance(operand.type, SharedType):
                    view, writes = View.of(operand), operand is written_buffer(op)
                    if writes or not view.slot or operand.in_tensor_memory:
                        yield Hazard("write" if writes else "read", view)
        ref = access_target(op)
        if ref and root_array(ref) in self.written and op not in self.unordered:
            tile = op.results[0] if op.name == "load" else op.operands[1]
            layout = tile.layout if op.name in ("load", "store") and tile.shape == ref.shape else None
            alone = layout and all(mode.dim is not None for mode in layout.modes()) and not Reference.of(ref).gathers
            # Neighbouring lanes may trade the pairs of an accumulator, to access whole sectors.
            alone = (
                alone
                and layout
                and not (ref.dtype.bits == 16 and layout.lanes[0].size == 4 and layout.lanes[0].stride == 2)
            )
            yield Hazard(
                "write" if writes_global(op) else "read", root_array(ref), (ref, layout) if layout and alone else None
            )

    def _is_per_warp(self, hazard: Hazard) -> bool:
        return isinstance(hazard.place, View) and hazard.place.storage in self.per_warp

    def step(self, op: Op, state: frozenset[Hazard]) -> frozenset[Hazard]:
        if op.name == "at":  # In the next iteration the same reference names other elements.
            return frozenset(t._replace(pattern=None) if t.pattern and t.pattern[0] is op.result else t for t in state)
        if is_await(op):  # This thread's share has finished; the others' may not have.
            kind = "copy" if isinstance(op.operands[0].type, TokenType) else "dot"
            done = {Hazard("read" if isinstance(t.place, View) else "write", t.place) for t in state if t.kind == kind}
            return frozenset(t for t in state if t.pending is not op.operands[0]) | done
        if op.name in ("commit", "release") and isinstance(pipeline := op.operands[0].type, PipelineType):
            fields = {
                (pipeline.name, name) for name, each in pipeline.fields if op.name == "commit" or each.space == "tensor"
            }
            return frozenset(t for t in state if not (isinstance(t.place, View) and t.place.storage in fields))
        hazards, order = list(self._hazards(op)), op.attrs.get("order", "relaxed")
        conflicts = [old for old in state if any(self._conflict(old, new, op) for new in hazards)]
        if conflicts or order in ("release", "acq_rel"):
            self._insert(op, conflicts)
        if sync := self.barriers.get(op):
            lasting, warp_only = ("dot", "copy", None if sync.proxy_fence else "unfenced"), sync.barrier == "warp"
            state = frozenset(t for t in state if t.kind in lasting or (warp_only and not self._is_per_warp(t)))
        added = set(hazards)
        for hazard in hazards:
            in_slot = isinstance(hazard.place, View) and hazard.place.slot
            if op in self.asynchronous and not in_slot:
                added.add(Hazard("dot" if op.name == "dot_async" else "copy", hazard.place, pending=op.result))
            if hazard.kind == "write" and isinstance(hazard.place, View) and not in_slot:
                added.add(Hazard("unfenced", hazard.place))
        return state | added | ({Hazard("acquire", None)} if order in ("acquire", "acq_rel") else set())

    def _conflict(self, old: Hazard, new: Hazard, op: Op) -> bool:
        if old.kind == "acquire":
            return isinstance(new.place, Value)
        if not _overlap(old.place, new.place) or (old.pattern and old.pattern == new.pattern):
            return False
        if old.kind == "unfenced":
            return op in self.asynchronous
        return old.kind in ("read", "write") and "write" in (old.kind, new.kind)

    def _insert(self, op: Op, conflicts: list[Hazard]) -> None:
        fence, earlier, _ = self.barriers.get(op, Sync(barrier="warp"))
        if op in self.asynchronous and writes_global(op) and op not in self.unordered:
            fence = "all"
        elif any(hazard.kind == "unfenced" for hazard in conflicts):
            fence = "shared"
        warp_only = earlier == "warp" and conflicts and all(map(self._is_per_warp, conflicts))
        self.barriers[op] = Sync(fence, "warp" if warp_only else "role")

    def next_iteration(self, loop: Op, state: frozenset[Hazard]) -> frozenset[Hazard]:
        """Grid iterations are unordered in global memory, so only hazards in shared memory reach the next."""
        return frozenset(t for t in state if isinstance(t.place, View)) if loop.name == "grid" else state
