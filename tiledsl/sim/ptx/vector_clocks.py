"""Vector clocks, which track happens-before for each warp.

An *agent* is anything whose work completes in order: a warp; its wgmma, cp.async, bulk copies, or tcgen05
instructions of one kind; the copies that complete on one mbarrier.

Every access is stamped with its agent's time, and a warp is ordered after the access once its
own clock has reached that time for that agent. Barriers pass clocks between warps. A `wait_group` raises a warp's entry
for its own asynchronous agent. So a wgmma can be computed when it is issued, and still count as reading its operands
until it has been waited for.

Proxy fences use entries that are no agents. `fence.proxy.async` copies what the warp knows of generic accesses into the
FENCED entries, which travel through barriers like the rest, and which are the ones that the async proxy is held to.
"""

from enum import IntEnum
from typing import NamedTuple, TypeVar

import numpy as np

from .errors import EmulationError
from .lanes import WARP_BITS, WIDTH, Array, Lanes, bits_of

# Times are multiples of TICK. A stamp is a time less the index of the step, so that a report can name both sides.
TICK = 1 << 24
NEVER = 1 << 62
NOBODY = 0
_BARRIERS_PER_BLOCK = 128


class Entry(IntEnum):
    WARP = 0
    COPY = 1
    WGMMA = 2
    BULK_READ = 3
    BULK_WRITE = 4
    FENCED_SHARED_WARP = 5
    FENCED_SHARED_COPY = 6
    FENCED_GLOBAL_WARP = 7
    TENSOR_MMA = 8
    TENSOR_COPY = 9
    TENSOR_LOAD = 10
    TENSOR_STORE = 11


Stamps = TypeVar("Stamps", int, Array)


def site_of(stamps: Stamps) -> Stamps:
    return -stamps & TICK - 1


class Accessor(NamedTuple):
    """Who makes an access. The arrays are columns, with one row for each address or a single row for all."""

    clocks: Array
    warp: Array  # rows of `clocks`
    agent: Array
    stamp: Array
    is_async: bool = False


class Clocks:
    """The clocks of all the warps of a cluster."""

    def __init__(self, blocks: int, warps_per_block: int) -> None:
        self.warps_per_block = warps_per_block
        self.warps = blocks * warps_per_block
        self._first_barrier = 1 + len(Entry) * self.warps
        self._barriers: dict[tuple[int, int], int] = {}
        self.table = np.zeros((self.warps, self._first_barrier + _BARRIERS_PER_BLOCK * blocks), np.int64)
        self.table[np.arange(self.warps), 1 + np.arange(self.warps)] = TICK
        self._fences = {
            "shared": [(Entry.WARP, Entry.FENCED_SHARED_WARP), (Entry.COPY, Entry.FENCED_SHARED_COPY)],
            "global": [(Entry.WARP, Entry.FENCED_GLOBAL_WARP)],
        }
        # For each agent, the entry that an access through the async proxy must have reached.
        self.through_proxy = {space: np.arange(self.table.shape[1]) for space in self._fences}
        for space, pairs in self._fences.items():
            for entry, fenced in pairs:
                self.through_proxy[space][self._span(entry)] += (fenced - entry) * self.warps

    def _span(self, entry: Entry) -> slice:
        return slice(self.first(entry), self.first(entry) + self.warps)

    def first(self, entry: Entry) -> int:
        """This entry for warp 0; the other warps' follow it."""
        return 1 + entry * self.warps

    def barrier_agent(self, rank: int, address: int) -> int:
        agent = self._barriers.setdefault((rank, address), self._first_barrier + len(self._barriers))
        if agent >= self.table.shape[1]:
            raise EmulationError("unsupported", f"copies on more than {_BARRIERS_PER_BLOCK} mbarriers of a block")
        return agent

    def blank(self) -> Array:
        return np.zeros(self.table.shape[1], np.int64)

    def release(self, warp: int, into: Array) -> None:
        np.maximum(into, self.table[warp], out=into)
        self.table[warp, 1 + warp] += TICK

    def acquire(self, warp: int, clock: Array) -> None:
        mine = self.table[warp]
        np.maximum(mine, clock, out=mine)

    def advance(self, warp: int, entry: Entry, time: int) -> None:
        agent = self.first(entry) + warp
        self.table[warp, agent] = max(self.table[warp, agent], time)

    def proxy_fence(self, warp: int, space: str) -> None:
        for entry, fenced in self._fences[space]:
            self.table[warp, self._span(fenced)] = self.table[warp, self._span(entry)]
        self.table[warp, 1 + warp] += TICK

    def name(self, agent: int) -> str:
        if agent >= self._first_barrier:
            return f"a copy on the mbarrier at {list(self._barriers)[agent - self._first_barrier][1]:#x}"
        entry, warp = divmod(agent - 1, self.warps)
        rank, within = divmod(warp, self.warps_per_block)
        name = f"warp {within}" + (f" of block rank {rank}" if self.warps > self.warps_per_block else "")
        return name if entry == Entry.WARP else f"asynchronous work of {name}"


class CommitGroups:
    """A warpgroup's copies of one kind. Each thread commits and waits for its own; time counts instructions."""

    def __init__(self) -> None:
        self._time = 0
        self._committed = np.zeros(WIDTH, np.int64)
        self._open: list[tuple[int, int, Array]] = []  # time, the threads yet to wait for it, each thread's group

    def issue(self, bits: int) -> int:
        self._time += TICK
        self._open.append((self._time, bits, self._committed))
        return self._time

    def commit(self, lanes: Lanes) -> None:
        self._committed = self._committed + lanes.mask

    def wait(self, lanes: Lanes, pending: int) -> None:
        limit = self._committed - pending
        waited = [(time, bits & ~(lanes.bits & bits_of(group < limit)), group) for time, bits, group in self._open]
        self._open = [copy for copy in waited if copy[1]]

    def complete_until(self, warp: int, excluding: int = 0) -> int:
        """The time up to which the warp's copies are complete, taking those of the threads `excluding` as done."""
        threads = WARP_BITS[warp] & ~excluding
        copies = self._open if threads else []
        return next((time - TICK for time, bits, _ in copies if bits & threads), self._time)
