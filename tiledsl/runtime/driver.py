"""The CUDA driver: finding it, reporting its failures, and the state kept for each GPU."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tiledsl.diagnostics import Code, Error, error
from tiledsl.targets import TARGETS, Target, find_target

POOL_KEPT_BYTES = 256 << 20
"""Workspace memory that a GPU keeps between calls. A pool keeps none by default, so every call would map new pages."""

_WITHOUT_GPU = "pass NumPy arrays to run on the CPU; `kernel.compile` and `tiledsl compile` need no GPU either"
_lock = threading.RLock()


@dataclass(frozen=True)
class Device:
    """The card that holds an array."""

    name: str
    arch: str
    sm_count: int
    ordinal: int


@functools.cache
def api() -> Any:
    """The module `cuda.bindings.driver`, initialised."""
    try:
        from cuda.bindings import driver

        (status,) = driver.cuInit(0)
    except (ImportError, OSError, RuntimeError):
        raise error(Code.NO_DRIVER, "no NVIDIA driver was found", help=_WITHOUT_GPU) from None
    if status == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        raise error(Code.NO_DRIVER, "the NVIDIA driver found no GPU", help=_WITHOUT_GPU)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise error(Code.NO_DRIVER, f"the NVIDIA driver could not start: {status.name}", help=_WITHOUT_GPU)
    return driver


def describe_status(status: Any) -> str:
    _, text = api().cuGetErrorString(status)
    return f"{text.decode()} ({status.name})" if text else str(status.name)


def failure(action: str, status: Any) -> Error:
    too_old = status.name in ("CUDA_ERROR_INVALID_IMAGE", "CUDA_ERROR_NO_BINARY_FOR_GPU")
    advice = "the driver may be older than the assembler; CUDA 13 needs driver 580 or later" if too_old else None
    return error(Code.DRIVER, f"{action} failed: {describe_status(status)}", help=advice)


def call(function: str, *arguments: Any) -> Any:
    """Call the driver, and give the function's one result if it has any."""
    status, *results = getattr(api(), function)(*arguments)
    if int(status):
        raise failure(f"`{function}`", status)
    return results[0] if results else None


class Gpu:
    """One card, used through its primary context, which torch and CuPy use too."""

    def __init__(self, ordinal: int) -> None:
        count = call("cuDeviceGetCount")
        if not 0 <= ordinal < count:
            raise error(Code.DEVICE, f"there is no GPU {ordinal}: the driver found {count}")
        handle, attributes = call("cuDeviceGet", ordinal), api().CUdevice_attribute
        major, minor, sm_count = (
            call("cuDeviceGetAttribute", getattr(attributes, f"CU_DEVICE_ATTRIBUTE_{name}"), handle)
            for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
        )
        name = call("cuDeviceGetName", 256, handle).split(b"\0")[0].decode().strip()
        self.device = Device(name, f"sm_{major}{minor}", sm_count, ordinal)
        self.capability = (major, minor)
        self.context = call("cuDevicePrimaryCtxRetain", handle)
        self._functions: dict[tuple[bytes, str, int], Any] = {}

    def target(self, arch: str | None = None) -> Target:
        """What to compile for so that the result runs here."""
        candidates = [find_target(arch)] if arch else list(TARGETS.values())
        for target in candidates:
            if target.compute_capability == self.capability:
                return target
        card, names = self.device, ", ".join(target.name for target in candidates)
        message = f"GPU {card.ordinal} ({card.name}) is {card.arch}, which cannot run code for {names}"
        raise error(Code.ARCHITECTURE, message, help=_WITHOUT_GPU)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this the thread's GPU, and afterwards put back whichever was."""
        call("cuCtxPushCurrent", self.context)
        try:
            yield
        finally:
            api().cuCtxPopCurrent()

    @contextmanager
    def outside_capture(self) -> Iterator[None]:
        """Like `current`, for allocating and loading, which would otherwise break a graph capture in progress."""
        with self.current():
            relaxed = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            previous = call("cuThreadExchangeStreamCaptureMode", relaxed)
            try:
                yield
            finally:
                api().cuThreadExchangeStreamCaptureMode(previous)

    def function(self, cubin: bytes, symbol: str, shared_bytes: int) -> Any:
        """A kernel of a cubin, loaded once. It is never unloaded, because a captured graph may still use it."""
        key = (cubin, symbol, shared_bytes)
        with _lock:
            if key not in self._functions:
                with self.outside_capture():
                    function = call("cuModuleGetFunction", call("cuModuleLoadData", cubin), symbol.encode())
                    limit = api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                    call("cuFuncSetAttribute", function, limit, shared_bytes)
                self._functions[key] = function
            return self._functions[key]

    @functools.cached_property
    def pool(self) -> Any:
        """The stream-ordered allocator of workspaces."""
        cu = api()
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.device.ordinal
        with self.outside_capture():
            pool = call("cuMemPoolCreate", properties)
            threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            call("cuMemPoolSetAttribute", pool, threshold, cu.cuuint64_t(POOL_KEPT_BYTES))
        return pool

    @functools.cached_property
    def placeholder(self) -> int:
        """A real address for the tensor map of an array that has none."""
        with self.outside_capture():
            return int(call("cuMemAlloc", 256))

    def order(self, earlier: int, later: int) -> None:
        """Make what is next put on the stream `later` wait for what is now on `earlier`."""
        with self.current():
            event = call("cuEventCreate", int(api().CUevent_flags.CU_EVENT_DISABLE_TIMING))
            try:
                call("cuEventRecord", event, earlier)
                call("cuStreamWaitEvent", later, event, 0)
            finally:
                api().cuEventDestroy(event)

    def synchronize(self) -> None:
        with self.current():
            call("cuCtxSynchronize")


_gpus: dict[int, Gpu] = {}


def gpu(ordinal: int) -> Gpu:
    with _lock:
        if ordinal not in _gpus:
            _gpus[ordinal] = Gpu(ordinal)
        return _gpus[ordinal]


@functools.cache
def _get_pointer_attribute() -> Any:
    """The driver's own function, because the wrapper in cuda-bindings 13.3 reports every pointer as being on GPU 0."""
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint64)
    return prototype(int(call("cuGetProcAddress", b"cuPointerGetAttribute", 12000, 0)))


def ordinal_of(address: int) -> int:
    """The GPU that an address belongs to."""
    ordinal, attribute = ctypes.c_int(), api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    if _get_pointer_attribute()(ctypes.byref(ordinal), int(attribute), address):
        raise error(Code.DEVICE, f"has the address {address:#x}, which is not on any GPU")
    return ordinal.value
