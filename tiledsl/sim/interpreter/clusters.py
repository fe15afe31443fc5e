"""Clusters. The interpreter's blocks each copy for themselves, and it checks that they could have shared the copies."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from tiledsl.diagnostics import Code
from tiledsl.ir.nodes import Op, Traversal
from tiledsl.sim.interpreter.buffers import fault
from tiledsl.sim.interpreter.memory import Reference, Span


@dataclass(frozen=True)
class Multicast:
    op: Op
    source: Hashable

    @staticmethod
    def of(op: Op, source: Reference) -> Multicast:
        data = source.array.data
        indices = (index if isinstance(index, Span) else index.tobytes() for index in source.indices)
        return Multicast(op, (data.ctypes.data, data.shape, source.array.origin, *indices))


class Clusters:
    def __init__(self, traversal: Traversal | None) -> None:
        self._traversal = traversal
        self._seen: dict[Hashable, tuple[Sequence[int], list[Multicast]]] = {}

    def compare(self, role: str, counts: Sequence[int], indices: Sequence[int], copies: list[Multicast]) -> None:
        """Check what a role multicast in one iteration against the other iterations of that cluster."""
        if not self._traversal or self._traversal.cluster == 1:
            return
        axis, cluster = self._traversal.fastest, list(indices)
        place = counts[axis] - 1 - indices[axis] if axis in self._traversal.reverse else indices[axis]
        cluster[axis] = place // self._traversal.cluster
        other, expected = self._seen.setdefault((role, *cluster), (indices, copies))
        for ours, theirs in zip_longest(copies, expected):
            if ours != theirs:
                first, second = sorted(map(tuple, (indices, other)))
                how = "different memory" if ours and theirs else "different numbers of times"
                message = f"iterations {first} and {second} are in one cluster, but multicast {how}"
                help = f"clusters lie along axis {axis} of the grid, so multicast only what is the same along it"
                raise fault(Code.PROTOCOL, message, (ours or theirs).op, help=help)
