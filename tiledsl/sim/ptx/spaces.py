"""The state spaces: their bounds, and what each records about an access.

A generic address has its space in its top bits, and a global address is its own generic address. As on the
hardware, a shared address has the block's rank in its cluster from bit 24 up, so a matrix descriptor must mask it off.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from .errors import EmulationError
from .host_memory import Memory, views_by_size
from .lanes import Array
from .program import Program
from .ranks import ClusterView
from .shadow import Shadow
from .vector_clocks import Accessor, Clocks, site_of

WINDOW_SHIFT = 60
WINDOWS = {"global": 0, "const": 0, "shared": 1, "local": 2, "param": 3}
RANK_SHIFT = 24
OFFSET_MASK = (1 << RANK_SHIFT) - 1
SHARED_START = 1024  # the hardware keeps the first kilobyte for itself
_PAGE_SHIFT = 8


def check_alignment(addresses: Array, size: int, space: str) -> None:
    if size > 1 and np.bitwise_or.reduce(addresses) & size - 1:
        address = int(addresses[addresses % size != 0][0]) % 2**64
        raise EmulationError("alignment", f"the {space} address {address:#x} is not aligned to {size} bytes")


class Space(ABC):
    """Values are arrays of opaque elements of the size of the access, one for each address."""

    @abstractmethod
    def locate(self, addresses: Array, size: int, writing: bool) -> tuple[Array, Array]:
        """Checks alignment and bounds. Gives an array of `size`-byte elements, and the indices in it."""

    def load(self, addresses: Array, size: int, who: Accessor) -> Array:
        data, index = self.locate(addresses, size, False)
        values: Array = data[index]
        return values

    def load_padded(self, addresses: Array, counts: Array, size: int, who: Callable[[Array], Accessor]) -> Array:
        """Reads only the first `counts` bytes of each element, and the rest are zero. `who` takes the elements read."""
        values, whole = np.zeros(len(counts), f"V{size}"), counts == size
        if whole.any():
            values[whole] = self.load(addresses[whole], size, who(whole))
        if (ragged := counts % size).any():
            rows, offsets = np.nonzero(np.arange(size) < ragged[:, None])
            values.view("V1")[rows * size + offsets] = self.load(addresses[rows] + offsets, 1, who(rows))
        return values

    def store(self, addresses: Array, values: Array, who: Accessor) -> None:
        data, index = self.locate(addresses, values.itemsize, True)
        data[index] = values

    def atomic(
        self, addresses: Array, size: int, who: Accessor, writing: bool = True, scope: str = "gpu"
    ) -> tuple[Array, Array]:
        """As `locate`, for an access that the caller makes atomically."""
        return self.locate(addresses, size, writing)


class Buffer(Space):
    """Plain bytes, of which those from `start` to `end` are in bounds."""

    def __init__(self, name: str, start: int, end: int, writable: bool = True) -> None:
        self.name, self.start, self.end, self.writable = name, start, end, writable
        self.bytes = np.full(-(-end // 16) * 16, 0xCD, np.uint8)
        self._views = views_by_size(self.bytes)

    def locate(self, addresses: Array, size: int, writing: bool) -> tuple[Array, Array]:
        if addresses.min() < self.start or addresses.max() > self.end - size:
            offset = int(addresses[(addresses < self.start) | (addresses > self.end - size)][0]) - self.start
            raise EmulationError(
                "bounds",
                f"a {size}-byte {'write' if writing else 'read'} at byte {offset} of {self.name} memory, "
                f"which has {self.end - self.start} bytes",
            )
        if writing and not self.writable:
            raise EmulationError("bounds", f"a write to {self.name} memory, which is read-only")
        check_alignment(addresses, size, self.name)
        return self._views[size], addresses >> size.bit_length() - 1


class SharedMemory(Buffer):
    def __init__(self, end: int, clocks: Clocks, program: Program) -> None:
        super().__init__("shared", SHARED_START, end)
        self.shadow = Shadow("shared", end, clocks, program, lambda at: f"byte {at - SHARED_START} of shared memory")

    def load(self, addresses: Array, size: int, who: Accessor) -> Array:
        values = super().load(addresses, size, who)
        cells = self.shadow.cells(addresses, size)
        # The warps of a wgmma each read every address.
        self.shadow.read(cells.reshape(1, -1) if who.is_async else cells, who)
        return values

    def store(self, addresses: Array, values: Array, who: Accessor) -> None:
        """Warps that hold copies of a value may all store it, with the same instruction."""
        data, index = self.locate(addresses, values.itemsize, True)
        cells = self.shadow.cells(addresses, values.itemsize)

        def differs() -> Array:
            different: Array = data[index] != values
            return different[:, None]

        self.shadow.write(
            cells, who, None if who.is_async else lambda sites: (sites == site_of(who.stamp)) & ~differs()
        )
        data[index] = values
        self.shadow.check_duplicates(cells, who, differs)

    def atomic(
        self, addresses: Array, size: int, who: Accessor, writing: bool = True, scope: str = "gpu"
    ) -> tuple[Array, Array]:
        located = self.locate(addresses, size, writing)
        self.shadow.update(self.shadow.cells(addresses, size), who)
        return located


class GlobalMemory(Space):
    """Global memory as one block sees it. Its shadow holds only the pages that the block has touched."""

    def __init__(self, memory: Memory, clocks: Clocks, program: Program, ranks: ClusterView | None) -> None:
        self._memory, self._program, self.ranks = memory, program, ranks
        self._pages = np.array([np.iinfo(np.int64).max])  # sorted, and ended by a sentinel
        self._slots = np.array([-1])
        self._shadow = Shadow("global", 0, clocks, program, self._place)

    def locate(self, addresses: Array, size: int, writing: bool) -> tuple[Array, Array]:
        located = self._memory.locate(addresses, size, writing)
        check_alignment(addresses, size, "global")
        return located

    def load(self, addresses: Array, size: int, who: Accessor) -> Array:
        values = super().load(addresses, size, who)
        if self._memory.may_change(addresses):
            self._shadow.read(self._cells(addresses, size), who)
        if self.ranks:
            self.ranks.access(addresses, size, who, "read")
        return values

    def atomic(
        self, addresses: Array, size: int, who: Accessor, writing: bool = True, scope: str = "gpu"
    ) -> tuple[Array, Array]:
        if self.ranks:
            self.ranks.access(addresses, size, who, "write" if writing else "read", scope)
        return self.locate(addresses, size, writing)

    def check_unchanged(self, addresses: Array, size: int) -> None:
        """`ld.global.nc` reads through a cache that stores do not update."""
        if self._memory.may_change(addresses) and self._shadow.writers(self._cells(addresses, size)).any():
            raise EmulationError("race", "a non-coherent load of global memory that this block has written")

    def store(self, addresses: Array, values: Array, who: Accessor) -> None:
        """The stores of one source position are one scatter, which may name a place twice."""
        data, index = self.locate(addresses, values.itemsize, True)
        origins = self._program.origins
        cells = self._cells(addresses, values.itemsize)
        self._shadow.write(cells, who, lambda sites: np.equal(origins[sites], origins[site_of(who.stamp)]))
        if self.ranks:
            self.ranks.access(addresses, values.itemsize, who, "write")
        data[index] = values

    def _cells(self, addresses: Array, size: int) -> Array:
        pages = addresses >> _PAGE_SHIFT
        found = self._pages.searchsorted(pages)
        missing = self._pages[found] != pages
        if missing.any():
            new = np.unique(pages[missing])
            merged = np.concatenate([self._pages, new])
            order = merged.argsort(kind="stable")
            self._slots = np.concatenate([self._slots, len(self._slots) - 1 + np.arange(len(new))])[order]
            self._pages = merged[order]
            self._shadow.reserve(len(self._slots) << _PAGE_SHIFT)
            found = self._pages.searchsorted(pages)
        return self._shadow.cells(self._slots[found] << _PAGE_SHIFT | addresses & (1 << _PAGE_SHIFT) - 1, size)

    def _place(self, compact: int) -> str:
        slot, offset = divmod(compact, 1 << _PAGE_SHIFT)
        return f"global memory at {(int(self._pages[self._slots == slot][0]) << _PAGE_SHIFT) + offset:#x}"
