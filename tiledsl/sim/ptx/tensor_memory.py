"""Blackwell's tensor memory (TMEM), and the order of the `tcgen05` instructions that access it.

A block has 128 lanes by 512 columns of 32 bits, and an address is `lane << 16 | column`. Each instruction takes effect
when it is issued, and counts as running until a `tcgen05.wait` or the mbarrier of a `tcgen05.commit` shows it complete.
"""

from collections import Counter
from collections.abc import Hashable

import numpy as np

from .errors import EmulationError
from .lanes import Array
from .program import Program
from .shadow import Shadow
from .vector_clocks import NOBODY, TICK, Accessor, Clocks, Entry
from .waivers import Waiver

LANES, COLUMNS = 128, 512
_CELL_LANES, _CELL_BYTES = 16, 16
"""No instruction accesses fewer lanes of a column. The shadow's cells count as so many bytes."""
_LEAST_COLUMNS = 32


def _cell_name(byte: int) -> str:
    band, column = divmod(byte // _CELL_BYTES, COLUMNS)
    return f"column {column}, from lane {band * _CELL_LANES}, of tensor memory"


class TensorMemory:
    """`salt` picks among the free places, so that no kernel can rely on column 0. A pair's blocks share it."""

    def __init__(self, clocks: Clocks, program: Program, salt: int) -> None:
        self._words = np.full((LANES, COLUMNS), 0xCDCDCDCD, np.uint32)
        self._shadow = Shadow("tensor", LANES // _CELL_LANES * COLUMNS * _CELL_BYTES, clocks, program, _cell_name)
        self._is_allocated, self._salt, self._last_count = np.zeros(COLUMNS, bool), salt, COLUMNS
        self.allocations: dict[tuple[int, int], int] = {}
        """By first column and count, the step that made each."""
        self.may_allocate = True

    def allocate(self, count: int, site: int) -> int | None:
        """The address, or None while there is no room."""
        if count.bit_count() != 1 or not _LEAST_COLUMNS <= count <= COLUMNS:
            raise EmulationError("invalid", f"an allocation is a power of two from 32 to 512 columns, not {count}")
        if not self.may_allocate:
            raise EmulationError("invalid", "this block has relinquished its permit to allocate")
        if count > self._last_count:
            raise EmulationError("invalid", f"an allocation of {count} columns follows one of {self._last_count}")
        free = np.flatnonzero(~self._is_allocated.reshape(-1, count).any(axis=1))
        if not len(free):
            return None
        first, self._last_count = int(free[self._salt % len(free)]) * count, count
        self._is_allocated[first : first + count], self.allocations[first, count] = True, site
        return first

    def free(self, first: int, count: int, who: Accessor) -> None:
        """Another block may get the columns at once, so this conflicts with all that still runs on them."""
        if self.allocations.pop((first, count), None) is None:
            raise EmulationError("invalid", f"there is no allocation of {count} columns at {first:#x}")
        cells = self._cells(*np.ogrid[:LANES:_CELL_LANES, first : first + count])
        self._shadow.write(cells, who)
        self._shadow.mark(cells, NOBODY, 0)
        self._is_allocated[first : first + count] = False

    def _cells(self, lanes: Array, columns: Array) -> Array:
        if lanes.max() >= LANES or columns.max() >= COLUMNS or not self._is_allocated[columns].all():
            place = f"columns {columns.min()} to {columns.max()}, and lanes {lanes.min()} to {lanes.max()}"
            raise EmulationError("bounds", f"an access to tensor memory that is not allocated, within {place}")
        return np.unique(lanes // _CELL_LANES * COLUMNS + columns)[None]

    def read(self, address: int, lanes: Array, columns: Array, who: Accessor, recorded: bool = True) -> Array:
        """Lanes and columns count from the address. A read is not `recorded` if its instruction writes them next."""
        place = lanes + (address >> 16), columns + (address & 0xFFFF)
        self._shadow.read(self._cells(*place), who, recorded)
        words: Array = self._words[place]
        return words

    def write(self, address: int, lanes: Array, columns: Array, words: Array, who: Accessor) -> None:
        place = lanes + (address >> 16), columns + (address & 0xFFFF)
        self._shadow.write(self._cells(*place), who)
        self._words[place] = words


class TensorOrder:
    """What one warp's `tcgen05` instructions are ordered after.

    They have a clock of their own. `fence::after_thread_sync` gives it all that the warp has acquired, and
    `fence::before_thread_sync` gives the warp, for its next release, the loads and stores that it has waited for.
    Without a wait, the manual orders only a product after its thread's copies, and after its products of one
    accumulator, shape and kind.
    """

    def __init__(self, clocks: Clocks, warp: int, waivers: Waiver) -> None:
        self._clocks, self._warp, self._waivers = clocks, warp, waivers
        self._known, self._time = clocks.blank(), 0
        self._latest = Counter[Hashable]()
        """The time of the last instruction: by entry, by thread and entry, and by thread and a product's key."""

    def _agent(self, entry: Entry) -> int:
        return self._clocks.first(entry) + self._warp

    def after_sync(self) -> None:
        np.maximum(self._known, self._clocks.table[self._warp], out=self._known)

    def before_sync(self) -> None:
        self._clocks.acquire(self._warp, self._known)

    def wait(self, entry: Entry) -> None:
        self._known[self._agent(entry)] = self._latest[entry]
        if Waiver.TCGEN05_FENCES in self._waivers:
            self.before_sync()

    def issue(self, entry: Entry, site: int, thread: int = 0, key: Hashable = None) -> tuple[Accessor, Accessor]:
        """Who it is in tensor memory, and in shared memory."""
        if Waiver.TCGEN05_FENCES in self._waivers:
            self.after_sync()
        follows: dict[Entry, Hashable] = {}
        if entry is Entry.TENSOR_MMA:
            follows = {Entry.TENSOR_COPY: Entry.TENSOR_COPY, entry: key}
        elif entry is Entry.TENSOR_COPY and Waiver.SCALES_IN_USE in self._waivers:
            follows = {each: each for each in (Entry.TENSOR_COPY, Entry.TENSOR_MMA)}
        known = self._known.copy()
        for earlier, name in follows.items():
            known[self._agent(earlier)] = max(known[self._agent(earlier)], self._latest[thread, name])
        self._time += TICK
        self._latest[entry] = self._latest[thread, entry] = self._latest[thread, key] = self._time
        first, own, agent, stamp = np.array([0, self._warp, self._agent(entry), self._time - site]).reshape(4, 1, 1)
        return Accessor(known[None], first, agent, stamp), Accessor(self._clocks.table, own, agent, stamp, True)

    def commit(self, thread: int) -> Array:
        """The clock that its arrival releases. It implies a `fence::before_thread_sync`."""
        self.before_sync()
        self._clocks.release(self._warp, clock := self._clocks.blank())
        for entry in Entry.TENSOR_MMA, Entry.TENSOR_COPY:
            clock[self._agent(entry)] = max(clock[self._agent(entry)], self._latest[thread, entry])
        return clock
