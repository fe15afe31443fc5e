"""Def-use analysis: who uses a value, what holds an operation, and what flows into what."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from typing import TypeVar

from tiledsl.ir.control_flow import controls, joins
from tiledsl.ir.nodes import Block, KernelIR, Op, Value
from tiledsl.ir.table import is_atomic, is_control_flow, is_loop, is_serial_loop

T = TypeVar("T")
ASSUMED_TRIP_COUNT = 32
"""For a loop whose bounds are not known."""


class Uses:
    def __init__(self, kernel: KernelIR) -> None:
        self.users: dict[Value, list[Op]] = defaultdict(list)
        """Once for each use. What a region yields is used by the operation that holds the region."""
        self.parent: dict[Op, Op | None] = {}
        self.block: dict[Op | Value, Block] = {}
        self.position: dict[Op, int] = {}
        """In source order."""
        self.owner: dict[Block, Op | None] = {}
        self.inputs: dict[Value, list[Value]] = {}
        """What each value is computed from, conditions and trip counts included."""
        self._record(kernel.body, None)

    def _record(self, block: Block, owner: Op | None) -> None:
        self.owner[block] = owner
        self.block.update(dict.fromkeys(block.args, block))
        for op in block.ops:
            self.parent[op], self.block[op], self.position[op] = owner, block, len(self.position)
            self.block.update(dict.fromkeys(op.results, block))
            for value in (*op.operands, *(value for region in op.regions for value in region.yields)):
                self.users[value].append(op)
            for region in op.regions:
                self._record(region, op)
            if is_control_flow(op):
                self.inputs.update({arg: controls(op) for region in op.regions for arg in region.args})
                for sources, targets in joins(op):
                    self.inputs.update(dict.fromkeys(targets, sources + controls(op)))
            else:
                self.inputs.update({result: list(op.uses()) if op.regions else op.operands for result in op.results})

    def ancestors(self, op: Op) -> Iterator[Op]:
        """The operations that hold `op`, innermost first."""
        parent = self.parent[op]
        while parent:
            yield parent
            parent = self.parent[parent]

    def loop_of(self, item: Op | Value) -> Op | None:
        """The innermost loop in which an operation runs or a value is defined."""
        owner = self.owner[self.block[item]] if item in self.block else None
        return next((op for op in (owner, *self.ancestors(owner)) if is_loop(op)), None) if owner else None

    def frequency(self, op: Op) -> int:
        """An estimate of how often `op` runs in one iteration of the grid."""
        return int(ASSUMED_TRIP_COUNT ** sum(map(is_serial_loop, self.ancestors(op))))

    def within(self, item: Op | Value, outer: Op) -> bool:
        owner = self.owner[self.block[item]] if item in self.block else None
        return owner is not None and (owner is outer or outer in self.ancestors(owner))

    def lift(self, op: Op, block: Block) -> Op | None:
        """The operation of `block` that is or holds `op`."""
        return next((outer for outer in (op, *self.ancestors(op)) if self.block[outer] is block), None)

    def sources(self, values: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False) -> set[Value]:
        """`values`, and all that they are computed from."""
        return reachable(values, lambda value: [] if stop(value) else self.inputs.get(value, []))

    def dependents(self, values: Iterable[Value], sparing: Container[Value] = ()) -> set[Value]:
        """`values`, and all that is computed from them other than through `sparing`."""
        outputs: dict[Value, list[Value]] = defaultdict(list)
        for value, inputs in self.inputs.items():
            for source in () if value in sparing else inputs:
                outputs[source].append(value)
        return reachable(values, outputs.__getitem__)


def varying_along(kernel: KernelIR, uses: Uses, axes: Iterable[int]) -> set[Value]:
    """What may differ between grid iterations that lie along `axes`."""
    ops = list(kernel.body.walk())
    indices = [op.regions[0].args[axis] for axis in axes for op in ops if op.name == "grid"]
    return uses.dependents(indices + [result for op in ops if is_atomic(op) for result in op.results])


def position_sources(ref: Value, uses: Uses) -> set[Value]:
    """What decides where a reference starts, trip counts aside."""

    def inputs(value: Value) -> list[Value]:
        if value.op:
            return value.op.operands[:1] if value.op.name == "span" else value.op.operands
        owner = uses.owner[uses.block[value]] if value in uses.block else None
        if not owner or owner.name == "grid":
            return []
        return owner.operands[:1] if value is owner.regions[0].args[0] and owner.name == "for" else uses.inputs[value]

    return reachable([ref], inputs)


def reachable(values: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    found: set[T] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value not in found:
            found.add(value)
            pending += neighbours(value)
    return found
