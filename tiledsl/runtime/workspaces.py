"""The memory that a launch has to itself: `tile.scratch`, and the counters of the tile scheduler and of phases."""

from __future__ import annotations

import ctypes
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tiledsl.diagnostics import Code, error
from tiledsl.ir.launch import PHASE_COUNTERS, TILE_COUNTER, Workspace
from tiledsl.runtime import driver

POOL_KEPT_BYTES = 256 << 20
"""What our own pool keeps between calls. It keeps none by default, so every call would map new pages."""
COUNTERS = 1 << 15
"""Each stream and each captured launch keeps a counter for good, since the driver does not say when those end. Once
all are taken, a counter is lent like any other workspace, which costs a launch about 3 µs."""
_COUNTER_BYTES = 32

_pointer = ctypes.c_void_p.from_param

GiveBack = Callable[[], object]
Allocator = Callable[[int, int, int], tuple[int, GiveBack] | None]
"""From a size, a GPU's ordinal and a stream to a library's memory, or to None if it cannot safely lend any."""


def from_torch(size: int, ordinal: int, stream: int) -> tuple[int, GiveBack] | None:
    """In a capture of its own, torch lends from the graph's private pool. It knows nothing of other captures."""
    torch = sys.modules["torch"]
    if not hasattr(torch._C, "_cuda_cudaCachingAllocator_raw_alloc"):
        return None
    if not driver.is_capturing(stream):
        return _torch_block(torch, size, ordinal, stream)
    if torch.cuda.get_allocator_backend() != "native":  # The others have no private pools.
        return None
    with driver.gpu(ordinal).outside_capture():
        address, give_back = _torch_block(torch, size, ordinal, stream)
    for segment in torch.cuda.memory_snapshot():
        if 0 <= address - segment["address"] < segment["total_size"] and any(segment["segment_pool_id"]):
            return address, give_back
    give_back()
    return None


def _torch_block(torch: Any, size: int, ordinal: int, stream: int) -> tuple[int, GiveBack]:
    """The public function takes microseconds to make the GPU current."""
    if torch._C._cuda_getDevice() == ordinal:
        address = torch._C._cuda_cudaCachingAllocator_raw_alloc(size, stream)
    else:
        address = torch.cuda.caching_allocator_alloc(size, ordinal, stream)
    return address, functools.partial(torch._C._cuda_cudaCachingAllocator_raw_delete, address)


def from_cupy(size: int, ordinal: int, stream: int) -> tuple[int, GiveBack] | None:
    """CuPy's pool would give the memory to another array while a captured graph still used it."""
    if driver.is_capturing(stream):
        return None
    held = [sys.modules["cupy"].cuda.alloc(size)]
    return held[0].ptr, held.clear


class Workspaces:
    """The memory pool and the counters of one GPU, which must be current."""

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
        self._counters: dict[tuple[int, int], int] = {}

    def lend(
        self, workspace: Workspace, size: int, stream: int, allocator: Allocator | None, returns: list[GiveBack]
    ) -> int:
        """An address for the next launch on `stream`. After that launch, call whatever this adds to `returns`."""
        if workspace.name in (TILE_COUNTER, PHASE_COUNTERS) and (address := self.counter(stream, size)):
            return address
        if size >= 1 << 63:
            raise error(Code.LIMIT, f"it asks for {size} bytes of scratch memory")
        try:
            lent = allocator(max(size, 1), self._gpu.device.ordinal, stream) if allocator else None
        except (MemoryError, RuntimeError) as fault:
            raise error(Code.DRIVER, f"allocating {size} bytes of scratch memory failed: {fault}") from None
        address, give_back = lent or self._from_pool(max(size, 1), stream or driver.LEGACY_STREAM)
        returns.append(give_back)
        if workspace.zero and size:
            _clear(address, size, stream)
        return address

    def _from_pool(self, size: int, stream: int) -> tuple[int, GiveBack]:
        """In a capture, the graph itself allocates and frees."""
        address = int(driver.call("cuMemAllocFromPoolAsync", size, self._pool, stream))
        return address, functools.partial(driver.api().cuMemFreeAsync, address, stream)

    def counter(self, stream: int, size: int = _COUNTER_BYTES) -> int | None:
        """A launch leaves its counter at zero, so launches that never overlap can share one.

        A graph may be replayed on any stream, so it does not use its stream's. Handles are reused, but ids are not.
        """
        answer, handle = ctypes.c_uint64(), _pointer(stream)
        out = ctypes.byref(answer)
        if driver.entry("cuStreamIsCapturing")(handle, out):
            return None
        if answer:
            return self._take(size)
        if driver.entry("cuStreamGetId")(handle, out):
            return None
        if (key := (answer.value, max(size, _COUNTER_BYTES))) not in self._counters and (address := self._take(size)):
            self._counters[key] = address
        return self._counters.get(key)

    def _take(self, size: int) -> int | None:
        """`islice` holds the GIL throughout, so the cells are neighbours whatever other threads take."""
        wanted = -(-size // _COUNTER_BYTES)
        cells = list(itertools.islice(self._unused, wanted))
        return cells[0] if len(cells) == wanted else None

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
