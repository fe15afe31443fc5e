"""The count of each `wgmma.wait_group` and `cp.async.bulk.wait_group`: how many later groups it may leave running.

Dots finish in the order they were issued, and so do TMA stores. A wait names no dot: it says how many of the latest may
still run. So its count is the fewest that can have been issued since the one that it wants, on any path:

    first = dot_async(a, b)
    second = dot_async(c, d)
    await(first)   # wait_group 1
    await(second)  # wait_group 0
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tiledsl.ir.nodes import Op, Value
from tiledsl.ir.table import is_await
from tiledsl.passes.sync.dataflow import Dataflow

Running = tuple[Value, int]
"""A future or token that may be unfinished, and how many have been issued since."""
_OLDEST = 7


class WaitGroupCounts(Dataflow[Running]):
    def __init__(self, issues: Callable[[Op], bool]) -> None:
        super().__init__()
        self.issues = issues
        self.counts: dict[Op, int] = {}
        """An operation is absent when what it waits for has certainly finished."""

    def step(self, op: Op, state: frozenset[Running]) -> frozenset[Running]:
        if self.issues(op):
            older = {(value, min(age + 1, _OLDEST)) for value, age in state if value is not op.result}
            return frozenset({(op.result, 0), *older})
        if is_await(op) or op.name == "dot_async":
            if ages := [age for value, age in state if value in op.operands]:
                self.counts[op] = min(*ages, self.counts.get(op, _OLDEST))
            if op in self.counts:
                return frozenset((value, age) for value, age in state if age < self.counts[op])
        return state

    def rename(self, state: frozenset[Running], old: Sequence[Value], new: Sequence[Value]) -> frozenset[Running]:
        moved = {
            (after, age) for value, age in state for before, after in zip(old, new, strict=True) if value is before
        }
        return frozenset(moved | {(value, age) for value, age in state if value not in new})
