"""Detects `while` loops that spin: they would run for ever unless another role or grid iteration changed memory.

A loop iteration is hashed by the values that decide whether the loop ends, so a count of attempts or a backoff does not
hide a spin. Nothing else runs during such a loop, so iterations that have repeated once will always repeat.
"""

from __future__ import annotations

from collections.abc import Container, Mapping

from tiledsl.ir.control_flow import controls
from tiledsl.ir.nodes import KernelIR, Op, Value
from tiledsl.ir.table import is_pipeline_step, is_turn, writes_global
from tiledsl.ir.types import SharedType, TileType
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.semantics import Array

_SYNCHRONISING = (*is_pipeline_step, "skip", *is_turn, "cluster_reduce")


def deciding_values(kernel: KernelIR, memories: Mapping[Op, Value]) -> dict[Op, set[Value]]:
    """For each loop whose exit depends only on registers and global memory, the values in it that it depends on."""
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
    """The backward slice of a loop's condition, including what the loop itself writes to the arrays that it polls."""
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
        self._deciding, self._hash = deciding, 0
        self._hashes: list[int] = []
        self._earlier: set[int] = set()

    def note(self, value: Value, data: Array) -> None:
        """A value that the loop carries, or has read from memory."""
        if value in self._deciding and isinstance(value.type, TileType):
            self._hash = hash((self._hash, data.tobytes()))

    def end_iteration(self) -> bool:
        """Whether the latest iterations repeat those before them. It checks only when their number has doubled."""
        self._hashes.append(self._hash)
        hashes, self._hash = self._hashes, 0
        periods = range(1, len(hashes) // 2 + 1) if len(hashes).bit_count() == 1 else ()
        return any(hashes[-1] == hashes[-1 - n] and hashes[-n:] == hashes[-2 * n : -n] for n in periods)

    def pause(self) -> bool:
        """Call before other roles run. Gives whether any iteration since the last pause was new."""
        hashes, self._hashes = set(self._hashes), []
        is_new = not hashes <= self._earlier
        self._earlier |= hashes
        return is_new
