"""The CUDA driver: finding it, reporting its failures, and the state kept for each GPU."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from tiledsl.diagnostics import Code, Error, error
from tiledsl.ir.launch import LaunchDescription
from tiledsl.targets import TARGETS, Target, find_target, target_for_gpu

LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
"""Handles of the default streams. To us 0 is the first, but `cuda.bindings` may take it for the second."""
PORTABLE_CLUSTER = 8
_WITHOUT_GPU = "pass NumPy arrays to run on the CPU; `kernel.compile` and `tiledsl compile` need no GPU either"
_AFTER_FORK = 'start workers with the "spawn" method, or give them host arrays'
_ADVICE = {
    ("INVALID_IMAGE", "NO_BINARY_FOR_GPU", "UNSUPPORTED_PTX_VERSION"): (
        "the driver may be older than the code; with one before 580, install tiledsl's extra `cu12` and compile again"
    ),
    ("ASSERT", "ILLEGAL_ADDRESS", "ILLEGAL_INSTRUCTION", "MISALIGNED_ADDRESS", "LAUNCH_FAILED"): (
        "the fault may be that of an earlier kernel; with `debug=True`, each launch reports its own"
    ),
}
_lock = threading.RLock()
_is_forked = False
"""Whether this process was forked from one that had started the driver, which does not survive that."""


@dataclass(frozen=True)
class Device:
    """The GPU that holds an array, or the part of it that a green context has."""

    name: str
    arch: str
    sm_count: int
    ordinal: int
    _green: int = field(default=0, repr=False)
    """The green context's handle."""


@functools.cache
def api() -> Any:
    """The module `cuda.bindings.driver`, initialised."""
    if _is_forked:
        raise error(Code.DRIVER, "a process that was forked after CUDA started cannot use a GPU", help=_AFTER_FORK)
    try:
        from cuda.bindings import driver

        (status,) = driver.cuInit(0)
    except (ImportError, OSError, RuntimeError):
        raise error(Code.NO_DRIVER, "no NVIDIA driver was found", help=_WITHOUT_GPU) from None
    if status == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        raise error(Code.NO_DRIVER, "the NVIDIA driver found no GPU", help=_WITHOUT_GPU)
    if status != driver.CUresult.CUDA_SUCCESS:
        # This is the answer in a forked process whose parent started the driver through another library.
        advice = _AFTER_FORK if status == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED else _WITHOUT_GPU
        raise error(Code.NO_DRIVER, f"the NVIDIA driver could not start: {status.name}", help=advice)
    return driver


def describe_status(status: Any) -> str:
    _, text = api().cuGetErrorString(status)
    return f"{text.decode()} ({status.name})" if text else str(status.name)


def failure(action: str, status: Any) -> Error:
    try:
        status = api().CUresult(status)
    except ValueError:
        return error(Code.DRIVER, f"{action} failed with the driver's error {status}")
    advice = next((text for names, text in _ADVICE.items() if status.name.removeprefix("CUDA_ERROR_") in names), None)
    return error(Code.DRIVER, f"{action} failed: {describe_status(status)}", help=advice)


def call(function: str, *arguments: Any) -> Any:
    """Call the driver, and give the function's one result if it has any."""
    status, *results = getattr(api(), function)(*arguments)
    if int(status):
        raise failure(f"`{function}`", status)
    return results[0] if results else None


@functools.cache
def entry(function: str, blocks: bool = True) -> Any:
    """The driver's own function, as CUDA 12.0 declares it. Give it pointers as ctypes objects: an `int` has 32 bits.

    One that never `blocks` keeps the GIL, which is quicker.
    """
    address = int(call("cuGetProcAddress", function.encode(), 12000, 0))
    if not address:
        raise error(Code.DRIVER, f"the driver has no `{function}`", help="install driver 525 or later")
    return (ctypes.CFUNCTYPE if blocks else ctypes.PYFUNCTYPE)(ctypes.c_int)(address)


def is_capturing(stream: int) -> bool:
    capture = ctypes.c_int()
    return not entry("cuStreamIsCapturing")(ctypes.c_void_p(stream), ctypes.byref(capture)) and bool(capture)


@contextmanager
def pushed(context: int) -> Iterator[None]:
    call("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        api().cuCtxPopCurrent()


def load_function(module: Any, symbol: str, shared_bytes: int, wide_clusters: bool) -> int:
    function, attributes = call("cuModuleGetFunction", module, symbol.encode()), api().CUfunction_attribute
    call("cuFuncSetAttribute", function, attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
    if wide_clusters:
        call("cuFuncSetAttribute", function, attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
    return int(function)


class Gpu:
    """One GPU, used through its primary context, which torch and CuPy use too.

    A green context shares the primary one's modules and memory, but has its own default stream and only some SMs.
    """

    def __init__(self, ordinal: int) -> None:
        count = call("cuDeviceGetCount")
        if not 0 <= ordinal < count:
            raise error(Code.DEVICE, f"there is no GPU {ordinal}: the driver found {count}")
        handle, attributes = call("cuDeviceGet", ordinal), api().CUdevice_attribute
        major, minor, sm_count, self.shared_bytes = (
            call("cuDeviceGetAttribute", getattr(attributes, f"CU_DEVICE_ATTRIBUTE_{name}"), handle)
            for name in (
                "COMPUTE_CAPABILITY_MAJOR",
                "COMPUTE_CAPABILITY_MINOR",
                "MULTIPROCESSOR_COUNT",
                "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
            )
        )
        name = call("cuDeviceGetName", 256, handle).split(b"\0")[0].decode().strip()
        self.device = Device(name, f"sm_{major}{minor}", sm_count, ordinal)
        self.capability = (major, minor)
        self._has_green_contexts = call("cuDriverGetVersion") >= 12040
        self.context = int(call("cuDevicePrimaryCtxRetain", handle))
        self._functions: dict[bytes, list[int]] = {}
        self._green_devices: dict[Device, Device] = {}
        """Interned, so that devices can be compared by identity."""

    def target(self, arch: str | None = None) -> Target:
        """What to compile for so that the result runs here: `arch`, or else the newest target that does."""
        target = find_target(arch) if arch else target_for_gpu(self.device.arch)
        if target and target.runs_as_ptx(self.capability):
            return target
        raise self._cannot_run(f"code for {target.name if target else ', '.join(TARGETS)}", _WITHOUT_GPU)

    def _cannot_run(self, what: str, advice: str) -> Error:
        device = self.device
        message = f"GPU {device.ordinal} ({device.name}) is {device.arch}, which cannot run {what}"
        return error(Code.ARCHITECTURE, message, help=advice)

    def current(self) -> AbstractContextManager[None]:
        """Make the primary context the thread's, and afterwards put back whichever was."""
        return pushed(self.context)

    def entered(self) -> AbstractContextManager[None]:
        """Like `current`, but a green context of this GPU stays, so the default streams are the caller's."""
        return self.current() if self.device_for(0) is self.device else nullcontext()

    def device_for(self, stream: int) -> Device:
        """`device`, unless the stream belongs to a green context. The default streams belong to the current one."""
        context, ordinal = ctypes.c_uint64(), ctypes.c_int(self.device.ordinal)
        entry("cuStreamGetCtx", False)(ctypes.c_void_p(stream), ctypes.byref(context))
        if context.value in (0, self.context) or not self._has_green_contexts:
            return self.device
        if stream <= PER_THREAD_STREAM:
            entry("cuCtxGetDevice", False)(ctypes.byref(ordinal))
        if ordinal.value != self.device.ordinal or not int(call("cuStreamGetGreenCtx", stream or LEGACY_STREAM)):
            return self.device
        # A handle is used again once its context is destroyed, so it does not tell the SMs.
        resource = call("cuCtxGetDevResource", context.value, api().CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
        device = replace(self.device, sm_count=resource.sm.smCount, _green=context.value)
        return self._green_devices.setdefault(device, device)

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

    def functions(self, image: bytes, description: LaunchDescription) -> list[int]:
        """The kernel of each launch, from a cubin or PTX. It is never unloaded: a captured graph may still use it."""
        if (found := self._functions.get(image)) is not None:
            return found
        target, own = self.target(description.arch), f"compile it for {self.device.arch}"
        if image.startswith(b"\x7fELF") and not target.runs_as_cubin(self.capability):
            raise self._cannot_run(f"a cubin for {target.name}", own)
        with _lock, self.outside_capture():
            if image in self._functions:
                return self._functions[image]
            module, found = call("cuModuleLoadData", image), []
            for launch in description.launches:
                if launch.shared_bytes > self.shared_bytes:
                    raise self._cannot_run(f"a block with {launch.shared_bytes} bytes of shared memory", own)
                found.append(
                    load_function(module, launch.symbol, launch.shared_bytes, launch.cluster > PORTABLE_CLUSTER)
                )
            self._functions[image] = found
            return found

    @functools.cached_property
    def placeholder(self) -> int:
        """A real address for the tensor map of an array that has none."""
        with self.outside_capture():
            return int(call("cuMemAlloc", 256))

    def order(self, earlier: int, later: int) -> None:
        """Make what is next put on the stream `later` wait for what is now on `earlier`."""
        with self.entered():
            # A graph runs when it is replayed, so no order between it and other work can be set while capturing it.
            if is_capturing(earlier) != is_capturing(later):
                return
            event = call("cuEventCreate", int(api().CUevent_flags.CU_EVENT_DISABLE_TIMING))
            try:
                call("cuEventRecord", event, earlier or LEGACY_STREAM)
                call("cuStreamWaitEvent", later or LEGACY_STREAM, event, 0)
            finally:
                api().cuEventDestroy(event)

    def synchronize(self) -> None:
        """This waits for the green contexts too."""
        with self.current():
            call("cuCtxSynchronize")


_gpus: dict[int, Gpu] = {}


def gpu(ordinal: int) -> Gpu:
    if ordinal not in _gpus:
        with _lock:
            if ordinal not in _gpus:
                _gpus[ordinal] = Gpu(ordinal)
    return _gpus[ordinal]


def _forget_driver() -> None:
    """In a forked process, make every way to the driver an error. Launchers notice that no context is theirs."""
    global _is_forked, _lock
    _is_forked, _lock = _is_forked or bool(api.cache_info().currsize), threading.RLock()
    api.cache_clear()
    entry.cache_clear()
    for each in _gpus.values():
        each.context = -1
    _gpus.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_driver)


def ordinal_of(address: int) -> int:
    """The GPU that an address belongs to."""
    ordinal, attribute = ctypes.c_int(), api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    # The wrapper in cuda-bindings 13.3 reports every pointer as being on GPU 0.
    if entry("cuPointerGetAttribute")(ctypes.byref(ordinal), int(attribute), ctypes.c_uint64(address)):
        raise error(Code.DEVICE, f"has the address {address:#x}, which is not on any GPU")
    return ordinal.value
