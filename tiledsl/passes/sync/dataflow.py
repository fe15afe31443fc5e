"""Forward dataflow analysis over structured control flow. The state is a set of facts that hold on some path."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

from tiledsl.ir.nodes import Block, Op, Value, carried, carried_args
from tiledsl.ir.table import is_loop

Fact = TypeVar("Fact", bound=Hashable)


class Dataflow(Generic[Fact]):
    def __init__(self) -> None:
        self._loops: dict[Op, tuple[frozenset[Fact], frozenset[Fact]]] = {}

    def step(self, op: Op, state: frozenset[Fact]) -> frozenset[Fact]:
        raise NotImplementedError

    def rename(self, state: frozenset[Fact], old: Sequence[Value], new: Sequence[Value]) -> frozenset[Fact]:
        """The state once `new` take the values of `old`."""
        return state

    def next_iteration(self, loop: Op, state: frozenset[Fact]) -> frozenset[Fact]:
        return state

    def run(self, block: Block, state: frozenset[Fact] = frozenset()) -> frozenset[Fact]:
        for op in block.ops:
            if op.name == "if":
                first, second = (self.rename(self.run(arm, state), arm.yields, op.results) for arm in op.regions)
                state = first | second
            else:
                state = self._loop(op, state) if is_loop(op) else self.step(op, state)
        return state

    def _loop(self, op: Op, state: frozenset[Fact]) -> frozenset[Fact]:
        """Iterate to a fixed point. The state at the head is kept, so inner loops are not solved anew each time."""
        first, body = op.regions[0], op.regions[-1]
        args, entering = carried_args(op, first), self.rename(state, carried(op), carried_args(op, first))
        while op not in self._loops or not entering <= self._loops[op][0]:
            head = entering | (self._loops[op][0] if op in self._loops else frozenset())
            leaving = head if first is body else self.run(first, head)
            end = self.run(body, leaving if first is body else self.rename(leaving, args, body.args))
            self._loops[op] = head, self.rename(leaving, args, op.results)
            entering = self.next_iteration(op, self.rename(end, body.yields, args))
        return self._loops[op][1]
