"""The memory that a launch has to itself: `tile.scratch`, and the counter of a queue of iterations."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

from tiledsl.diagnostics import Code, error
from tiledsl.runtime import driver

POOL_KEPT_BYTES = 256 << 20
"""What the pool keeps between calls. It keeps none by default, so every call would map new pages."""
PIECE_BYTES = 256
"""A cleared workspace up to this size stays with its stream, since allocating costs the host more than launching."""
MAX_STREAMS = 256
"""That keep such pieces. The driver does not say when a stream ends, so they are never freed."""

_pointer = ctypes.c_void_p.from_param


class Workspaces:
    """Of one GPU, which must be current."""

    def __init__(self, gpu: driver.Gpu) -> None:
        cu = driver.api()
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = gpu.device.ordinal
        with gpu.outside_capture():
            self._pool = driver.call("cuMemPoolCreate", properties)
            threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            driver.call("cuMemPoolSetAttribute", self._pool, threshold, cu.cuuint64_t(POOL_KEPT_BYTES))
        self._pieces: dict[int, list[int]] = {}

    def lend(self, size: int, zero: bool, stream: int, returns: list[Callable[[], object]]) -> int:
        """An address for the next launch on `stream`. After that launch, call whatever this adds to `returns`."""
        if size >= 1 << 63:
            raise error(Code.LIMIT, f"it asks for {size} bytes of scratch memory")
        if zero and 0 < size <= PIECE_BYTES and (idle := self._idle_pieces(stream)) is not None:
            try:
                address = idle.pop()
            except IndexError:
                address = self._allocate(PIECE_BYTES, stream)
            returns.append(functools.partial(idle.append, address))
        else:
            address = self._allocate(max(size, 1), stream)
            returns.append(functools.partial(driver.api().cuMemFreeAsync, address, stream))
        clear = driver.entry("cuMemsetD8Async")
        if zero and size and (status := clear(_pointer(address), 0, _pointer(size), _pointer(stream))):
            raise driver.failure("clearing a workspace", status)
        return address

    def _allocate(self, size: int, stream: int) -> int:
        return int(driver.call("cuMemAllocFromPoolAsync", size, self._pool, stream))

    def _idle_pieces(self, stream: int) -> list[int] | None:
        """A graph gets none, since it may be replayed on any stream. A handle may be reused, but an id never is."""
        answer, handle = ctypes.c_uint64(), _pointer(stream)
        out = ctypes.byref(answer)
        if driver.entry("cuStreamIsCapturing")(handle, out) or answer or driver.entry("cuStreamGetId")(handle, out):
            return None
        if len(self._pieces) >= MAX_STREAMS:
            return self._pieces.get(answer.value)
        return self._pieces.setdefault(answer.value, [])


workspaces_of = functools.cache(Workspaces)
