"""Clusters: `cluster_reduce`, and multicast. Each block copies for itself, and all must name the same source."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Hashable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import zip_longest

import numpy as np

from tiledsl.diagnostics import Code
from tiledsl.ir.nodes import KernelIR, Op
from tiledsl.semantics import Array, evaluate
from tiledsl.sim.interpreter.buffers import fault
from tiledsl.sim.interpreter.global_memory import Reference, Span
from tiledsl.sim.interpreter.happens_before import Actor, Signal
from tiledsl.sim.interpreter.pipelines import Blocked

_ALIKE = "no loop or branch around a `cluster_reduce` may depend on the grid axis that clusters lie along"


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
    def __init__(self, kernel: KernelIR) -> None:
        self._traversal = traversal = kernel.traversal
        self._seen: dict[Hashable, tuple[Sequence[int], list[Multicast]]] = {}
        reduces = traversal and any(op.name == "cluster_reduce" for op in kernel.body.walk())
        self.together: int = traversal.cluster if traversal and reduces else 1
        """How many blocks must run at once."""
        self.axis: int | None = traversal.fastest if traversal and reduces else None
        """The grid axis that those blocks lie along."""
        self._rounds: Counter[int] = Counter()
        self._arrivals: dict[tuple[int, int], dict[int, tuple[Op, Array, Signal]]] = {}

    def reduce(self, op: Op, actor: Actor, tile: Array) -> Generator[Blocked, None, Array]:
        block = actor.block
        cluster, rank = divmod(block, self.together)
        key, self._rounds[block] = (cluster, self._rounds[block]), self._rounds[block] + 1
        arrived = self._arrivals.setdefault(key, {})
        for other, _, _ in arrived.values():
            if other is not op:
                message = "the blocks of a cluster wait for each other at different places"
                raise fault(Code.DEADLOCK, message, op, (other, "another block is here"), help=_ALIKE)
        arrived[rank] = op, tile, actor.release()
        if len(arrived) == self.together:
            del self._arrivals[key]
        yield Blocked(op, lambda: len(arrived) == self.together, lambda: "waits for the other blocks of its cluster")
        actor.acquire(signal for _, _, signal in arrived.values())
        tiles = (arrived[number][1] for number in range(self.together))
        total = reduce(lambda x, y: evaluate(op.attrs["kind"], [x, y], {}, op.result.dtype), tiles)
        parts: list[Array] = np.split(total, op.attrs["parts"], op.attrs["axis"])
        return parts[rank % len(parts)]

    def compare(self, role: str, counts: Sequence[int], indices: Sequence[int], copies: list[Multicast]) -> None:
        """Check what a role multicast in one iteration against the other iterations of that cluster."""
        for axis in self._traversal.cluster_shape if self._traversal else ():
            # Those that are shared along another axis must still be made equally often.
            alike = [c if c.op.attrs["along"] in (axis, -1) else Multicast(c.op, None) for c in copies]
            self._compare_along(axis, role, counts, indices, alike)

    def _compare_along(
        self, axis: int, role: str, counts: Sequence[int], indices: Sequence[int], copies: list[Multicast]
    ) -> None:
        assert self._traversal
        cluster = list(indices)
        place = counts[axis] - 1 - indices[axis] if axis in self._traversal.reverse else indices[axis]
        cluster[axis] = place // self._traversal.sharers(axis)
        other, expected = self._seen.setdefault((role, axis, *cluster), (indices, copies))
        for ours, theirs in zip_longest(copies, expected):
            if ours != theirs:
                first, second = sorted(map(tuple, (indices, other)))
                how = "different memory" if ours and theirs else "different numbers of times"
                message = f"iterations {first} and {second} are in one cluster, but multicast {how}"
                help = f"clusters lie along axis {axis} of the grid, so multicast only what is the same along it"
                raise fault(Code.PROTOCOL, message, (ours or theirs).op, help=help)
