"""`while` loops that spin: they would go round for ever unless another role or iteration changed memory.

A trip is summed up by the values that decide whether the loop ends, so a count of attempts or a backoff does not hide a
spin. Nothing else runs during such a loop, so trips that have repeated once will always repeat.
"""

from __future__ import annotations

from collections.abc import Container, Mapping

from tiledsl.ir.nodes import KernelIR, Op, Value
from tiledsl.ir.types import SharedType, TileType
from tiledsl.passes.analysis.alias import writes_global
from tiledsl.passes.analysis.def_use import Uses, controls
from tiledsl.semantics import Array

_SYNCHRONISING = ("acquire", "commit", "wait", "release", "skip", "take_turn", "pass_turn", "cluster_reduce")


def deciding_values(kernel: KernelIR, memories: Mapping[Op, Value]) -> dict[Op, set[Value]]:
    """For each loop whose end rests only on registers and global memory, the values within it that it rests on."""
    loops = [op for op in kernel.body.walk() if op.name == "while"]
    if not loops:
        return {}
    uses = Uses(kernel)
    found = {loop: _deciding(loop, uses, memories) for loop in loops}
    return {
        loop: values
        for loop, values in found.items()
        if not any(isinstance(value.type, SharedType) for value in values)
        and not any(op.name in _SYNCHRONISING for op in loop.walk())
    }


def _deciding(loop: Op, uses: Uses, memories: Mapping[Op, Value]) -> set[Value]:
    """What the loop itself writes to the arrays that it polls decides too."""
    writes = [op for op in loop.walk() if writes_global(op)]
    values = set(controls(loop))
    while True:
        values = uses.sources(values, lambda value: not uses.within(value, loop))
        polled = {memories.get(value.op) for value in values if value.op and uses.within(value, loop)}
        if not (feeding := [op for op in writes if memories[op] in polled]):
            return values
        for op in feeding:
            writes.remove(op)
            values.update(op.operands, *(controls(outer) for outer in uses.ancestors(op) if uses.within(outer, loop)))


class Spin:
    """One run of a loop."""

    def __init__(self, deciding: Container[Value]) -> None:
        self._deciding, self._trip = deciding, 0
        self._trips: list[int] = []
        self._earlier: set[int] = set()

    def note(self, value: Value, data: Array) -> None:
        """A value that the loop carries, or has read from memory."""
        if value in self._deciding and isinstance(value.type, TileType):
            self._trip = hash((self._trip, data.tobytes()))

    def end_trip(self) -> bool:
        """Whether the latest trips repeat those before them. It looks only when their number has doubled."""
        self._trips.append(self._trip)
        trips, self._trip = self._trips, 0
        periods = range(1, len(trips) // 2 + 1) if len(trips).bit_count() == 1 else ()
        return any(trips[-1] == trips[-1 - n] and trips[-n:] == trips[-2 * n : -n] for n in periods)

    def pause(self) -> bool:
        """Others are about to run. Gives whether any trip since the last pause was of a new kind."""
        trips, self._trips = set(self._trips), []
        is_new = not trips <= self._earlier
        self._earlier |= trips
        return is_new
