"""Where a role's threads must wait for each other, so that its memory operations take effect in source order."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tiledsl.codegen_ptx.dataflow import Dataflow
from tiledsl.ir.layouts import Layout
from tiledsl.ir.nodes import Op, Value, root_array
from tiledsl.ir.table import is_await, is_shared_access
from tiledsl.ir.types import PipelineType, SharedType, TokenType
from tiledsl.passes.analysis.alias import writes_global
from tiledsl.passes.analysis.references import Reference, Storage, View, access_target


@dataclass(frozen=True)
class Barrier:
    warp_only: bool
    fence: str | None
    """The suffix of the proxy fence that shows earlier writes to TMA and the tensor cores, if one is needed."""


class Touch(NamedTuple):
    """An access that other threads may not have finished, or seen."""

    kind: Literal["read", "write", "unfenced", "dot", "copy", "acquire"]
    place: View | Value | None
    pattern: tuple[Value, Layout] | None = None
    """Accesses with one pattern touch each element from the same single thread."""
    pending: Value | None = None
    """The future or token of a dot or copy."""


def _meet(first: View | Value | None, second: View | Value | None) -> bool:
    return first.overlaps(second) if isinstance(first, View) and isinstance(second, View) else first is second


class Hazards(Dataflow[Touch]):
    def __init__(
        self, written: set[Value], unordered: set[Op], asynchronous: set[Op], banded: Collection[Storage]
    ) -> None:
        super().__init__()
        self.written, self.unordered, self.asynchronous, self.banded = written, unordered, asynchronous, banded
        self.barriers: dict[Op, Barrier] = {}

    def _touches(self, op: Op) -> Iterator[Touch]:
        if is_shared_access(op):
            for number, operand in enumerate(op.operands):
                if isinstance(operand.type, SharedType):
                    view, writes = View.of(operand), op.name == "write" or (op.name, number) == ("copy_async", 1)
                    if writes or not view.slot:
                        yield Touch("write" if writes else "read", view)
        ref = access_target(op)
        if ref and root_array(ref) in self.written and op not in self.unordered:
            tile = op.results[0] if op.name == "load" else op.operands[1]
            layout = tile.layout if op.name in ("load", "store") and tile.shape == ref.shape else None
            alone = layout and all(d.dim is not None for d in layout.modes()) and not Reference.of(ref).gathers
            yield Touch(
                "write" if writes_global(op) else "read", root_array(ref), (ref, layout) if layout and alone else None
            )

    def _is_banded(self, touch: Touch) -> bool:
        return isinstance(touch.place, View) and touch.place.storage in self.banded

    def step(self, op: Op, state: frozenset[Touch]) -> frozenset[Touch]:
        if op.name == "at":  # On another trip it names other elements.
            return frozenset(t._replace(pattern=None) if t.pattern and t.pattern[0] is op.result else t for t in state)
        if is_await(op):  # This thread's share has finished; the others' may not have.
            kind = "copy" if isinstance(op.operands[0].type, TokenType) else "dot"
            done = {Touch("read" if isinstance(t.place, View) else "write", t.place) for t in state if t.kind == kind}
            return frozenset(t for t in state if t.pending is not op.operands[0]) | done
        if op.name == "commit" and isinstance(pipeline := op.operands[0].type, PipelineType):
            fields = {(pipeline.name, name) for name, _ in pipeline.fields}
            return frozenset(t for t in state if not (isinstance(t.place, View) and t.place.storage in fields))
        touches, order = list(self._touches(op)), op.attrs.get("order", "relaxed")
        conflicts = [old for old in state if any(self._conflict(old, new, op) for new in touches)]
        if conflicts or order in ("release", "acq_rel"):
            self._insert(op, conflicts)
        if barrier := self.barriers.get(op):
            lasting = ("dot", "copy", "unfenced") if barrier.fence is None else ("dot", "copy")
            state = frozenset(t for t in state if t.kind in lasting or (barrier.warp_only and not self._is_banded(t)))
        added = set(touches)
        for touch in touches:
            in_slot = isinstance(touch.place, View) and touch.place.slot
            if op in self.asynchronous and not in_slot:
                added.add(Touch("dot" if op.name == "dot_async" else "copy", touch.place, pending=op.result))
            if touch.kind == "write" and isinstance(touch.place, View) and not in_slot:
                added.add(Touch("unfenced", touch.place))
        return state | added | ({Touch("acquire", None)} if order in ("acquire", "acq_rel") else set())

    def _conflict(self, old: Touch, new: Touch, op: Op) -> bool:
        if old.kind == "acquire":
            return isinstance(new.place, Value)
        if not _meet(old.place, new.place) or (old.pattern and old.pattern == new.pattern):
            return False
        if old.kind == "unfenced":
            return op in self.asynchronous
        return old.kind in ("read", "write") and "write" in (old.kind, new.kind)

    def _insert(self, op: Op, conflicts: list[Touch]) -> None:
        earlier = self.barriers.get(op, Barrier(True, None))
        fence = ".shared::cta" if any(touch.kind == "unfenced" for touch in conflicts) else None
        if op in self.asynchronous and writes_global(op) and op not in self.unordered:
            fence = ""
        warp_only = earlier.warp_only and bool(conflicts) and all(map(self._is_banded, conflicts))
        self.barriers[op] = Barrier(warp_only, earlier.fence if fence is None else fence)

    def next_trip(self, loop: Op, state: frozenset[Touch]) -> frozenset[Touch]:
        """Iterations of the grid are not ordered in global memory."""
        return frozenset(t for t in state if isinstance(t.place, View)) if loop.name == "grid" else state
