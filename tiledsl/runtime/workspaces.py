"""The memory that a launch has to itself: `tile.scratch`, and the counter of a queue of iterations."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator

from tiledsl.diagnostics import Code, error
from tiledsl.ir.launch import TICKETS, Workspace
from tiledsl.runtime import driver

POOL_KEPT_BYTES = 256 << 20
"""What the pool keeps between calls. It keeps none by default, so every call would map new pages."""
COUNTERS = 1 << 15
"""Each stream and each captured launch keeps one for good, since the driver does not say when those end. Once all are
taken, a counter is lent like any other workspace, which costs a launch about 3 µs."""
_COUNTER_BYTES = 32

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
        self._gpu = gpu
        self._counters: dict[int, int] = {}

    def lend(self, workspace: Workspace, size: int, stream: int, returns: list[Callable[[], object]]) -> int:
        """An address for the next launch on `stream`. After that launch, call whatever this adds to `returns`."""
        if workspace.name == TICKETS and (address := self._counter(stream)):
            return address
        if size >= 1 << 63:
            raise error(Code.LIMIT, f"it asks for {size} bytes of scratch memory")
        address = int(driver.call("cuMemAllocFromPoolAsync", max(size, 1), self._pool, stream))
        returns.append(functools.partial(driver.api().cuMemFreeAsync, address, stream))
        if workspace.zero and size:
            _clear(address, size, stream)
        return address

    def _counter(self, stream: int) -> int | None:
        """A launch leaves its counter at zero, so launches that never overlap can share one.

        A graph may be replayed on any stream, so it does not use its stream's. Handles are reused, but ids are not.
        """
        answer, handle = ctypes.c_uint64(), _pointer(stream)
        out = ctypes.byref(answer)
        if driver.entry("cuStreamIsCapturing")(handle, out):
            return None
        if answer:
            return next(self._unused, None)
        if driver.entry("cuStreamGetId")(handle, out):
            return None
        if answer.value not in self._counters and (address := next(self._unused, None)):
            self._counters[answer.value] = address
        return self._counters.get(answer.value)

    @functools.cached_property
    def _unused(self) -> Iterator[int]:
        """Clearing them on a stream of their own neither waits for the caller's work nor joins its capture."""
        size = COUNTERS * _COUNTER_BYTES
        with self._gpu.outside_capture():
            first = int(driver.call("cuMemAlloc", size))
            stream = driver.call("cuStreamCreate", int(driver.api().CUstream_flags.CU_STREAM_NON_BLOCKING))
            try:
                _clear(first, size, int(stream))
                driver.call("cuStreamSynchronize", stream)
            finally:
                driver.api().cuStreamDestroy(stream)
        return iter(range(first, first + size, _COUNTER_BYTES))


def _clear(address: int, size: int, stream: int) -> None:
    if status := driver.entry("cuMemsetD8Async")(_pointer(address), 0, _pointer(size), _pointer(stream)):
        raise driver.failure("clearing a workspace", status)


workspaces_of = functools.cache(Workspaces)
