"""Shadow memory for race detection: for each cell, its last write and every agent's last read since.

Cells start at 16 bytes and are split when a smaller access comes, so a kernel pays only for the detail that it uses.
"""

from collections.abc import Callable

import numpy as np

from .errors import EmulationError
from .lanes import Array
from .program import Program
from .vector_clocks import NEVER, NOBODY, Accessor, Clocks, site_of

# Given the steps of earlier, unordered writes: which of them may be overwritten without a race.
Excuse = Callable[[Array], Array]
_UNORDERED, _UNFENCED = "is not ordered after", "has no fence.proxy.async between it and"


class _History:
    """A stamp for each cell and agent, with columns only for the agents that have come."""

    def __init__(self, cells: int, clocks: Clocks) -> None:
        self.stamps = np.zeros((cells, 0), np.int64)
        self.agents = np.zeros(0, np.int64)
        self._used = 0
        self._batch = clocks.warps_per_block
        self._column = np.full(clocks.table.shape[1], -1)

    def record(self, cells: Array, who: Accessor) -> None:
        columns = self._column[who.agent]
        if columns.min() < 0:
            for agent in np.unique(who.agent[columns < 0]):
                if self._used == len(self.agents):
                    self.stamps = _extended(self.stamps, len(self.stamps), self._used + self._batch)
                    self.agents = _extended(self.agents, self._used + self._batch)
                self._column[agent], self.agents[self._used] = self._used, agent
                self._used += 1
            columns = self._column[who.agent]
        self.stamps[cells, columns] = who.stamp


def _extended(array: Array, *shape: int) -> Array:
    larger = np.zeros(shape, array.dtype)
    larger[tuple(map(slice, array.shape))] = array
    return larger


class Shadow:
    def __init__(self, space: str, size: int, clocks: Clocks, program: Program, place: Callable[[int], str]) -> None:
        self._space, self._clocks, self._program, self._place = space, clocks, program, place
        self.fences_reads = space == "shared"
        """Whether the async proxy may overwrite what was read only after a proxy fence."""
        self._shift = 4
        cells = -(-size // 16)
        self._writer = np.zeros(cells, np.int64)
        self._stamp = np.zeros(cells, np.int64)
        self._reads, self._updates = _History(cells, clocks), _History(cells, clocks)

    def reserve(self, size: int) -> None:
        if size >> self._shift > len(self._writer):
            cells = 2 * size >> self._shift
            self._reshape(lambda array: _extended(array, cells, *array.shape[1:]))

    def _reshape(self, change: Callable[[Array], Array]) -> None:
        self._writer, self._stamp = change(self._writer), change(self._stamp)
        for history in self._reads, self._updates:
            history.stamps = change(history.stamps)

    def cells(self, addresses: Array, size: int) -> Array:
        """One row of cells for each address."""
        shift = size.bit_length() - 1
        if shift < self._shift:
            parts = 1 << self._shift - shift
            self._reshape(lambda array: array.repeat(parts, axis=0))
            self._shift = shift
        first = addresses[:, None] >> self._shift
        return first if shift == self._shift else first + np.arange(size >> self._shift)

    def read(self, cells: Array, who: Accessor, recorded: bool = True) -> None:
        self._after_write(cells, who, "read")
        self._after_all(self._updates, cells, who, "read", "atomic access")
        if recorded:
            self._reads.record(cells, who)

    def update(self, cells: Array, who: Accessor) -> None:
        """An atomic access, which conflicts with all but other atomic accesses."""
        self._after_write(cells, who, "atomic access")
        self._after_all(self._reads, cells, who, "atomic access", "read")
        self._updates.record(cells, who)

    def write(self, cells: Array, who: Accessor, excuse: Excuse | None = None) -> None:
        writer, stamp = self._writer[cells], self._stamp[cells]
        unordered = stamp > who.clocks[who.warp, writer]
        if excuse and unordered.any():
            unordered &= ~excuse(site_of(stamp))
        if unordered.any():
            raise self._race(unordered, cells, who, "write", "write", writer, stamp)
        for history, kind in (self._reads, "read"), (self._updates, "atomic access"):
            if len(history.agents):
                self._after_all(history, cells, who, "write", kind)
                if who.is_async and self.fences_reads:
                    self._after_all(history, cells, who, "write", kind, fenced=True)
                history.stamps[cells] = 0
        self.mark(cells, who.agent, who.stamp)

    def mark(self, cells: Array, agent: Array | int, stamp: Array | int) -> None:
        self._writer[cells], self._stamp[cells] = agent, stamp

    def last_write(self, address: int) -> tuple[int, int]:
        """The agent and the stamp."""
        return self._writer.item(address >> self._shift), self._stamp.item(address >> self._shift)

    def writers(self, cells: Array) -> Array:
        return self._writer[cells]

    def check_duplicates(self, cells: Array, who: Accessor, lost: Callable[[], Array]) -> None:
        """After a write: did two of its warps put different values in one place?"""
        writer = self._writer[cells]
        clash = writer != who.agent
        if clash.any() and (clash := clash & lost()).any():
            raise self._race(clash, cells, who, "write", "write", writer, self._stamp[cells])

    def _after_write(self, cells: Array, who: Accessor, access: str) -> None:
        writer, stamp = self._writer[cells], self._stamp[cells]
        if self._space != "global" and not writer.all():
            place = self._place(int(cells[writer == NOBODY][0]) << self._shift)
            raise EmulationError("unwritten", f"{access} of {place}, which nothing has written")
        unordered = stamp > who.clocks[who.warp, writer]
        if unordered.any():
            raise self._race(unordered, cells, who, access, "write", writer, stamp)
        if who.is_async:
            unfenced = stamp > who.clocks[who.warp, self._clocks.through_proxy[self._space][writer]]
            if unfenced.any():
                raise self._race(unfenced, cells, who, access, "write", writer, stamp, _UNFENCED)

    def _after_all(
        self, history: _History, cells: Array, who: Accessor, access: str, earlier: str, fenced: bool = False
    ) -> None:
        if len(history.agents):
            stamps = history.stamps[cells]
            entries = self._clocks.through_proxy[self._space][history.agents] if fenced else history.agents
            unordered = stamps > who.clocks[:, entries][who.warp]
            if unordered.any():
                column = np.argwhere(unordered)[0, -1]
                agent, reason = history.agents[column], _UNFENCED if fenced else _UNORDERED
                found = unordered[..., column]
                raise self._race(found, cells, who, access, earlier, agent, stamps[..., column], reason)

    def _race(
        self,
        found: Array,
        cells: Array,
        who: Accessor,
        access: str,
        earlier: str,
        agents: Array,
        stamps: Array,
        reason: str = _UNORDERED,
    ) -> EmulationError:
        cell, mine, other, stamp = (
            np.broadcast_to(x, found.shape)[found][0] for x in (cells, who.agent, agents, stamps)
        )
        return EmulationError(
            "race",
            f"this {access} of {self._place(int(cell) << self._shift)} by {self._clocks.name(int(mine))} {reason} "
            f"the {earlier} by {self._clocks.name(int(other))} at {self._program.describe(int(site_of(stamp)))}"
            + (", which is still in flight" if stamp > NEVER // 2 else ""),
        )
