"""Launching a compiled kernel on a GPU."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from tiledsl.diagnostics import Code, Diagnostic, Error, Related, error
from tiledsl.ir.dtypes import BY_SHORT_NAME
from tiledsl.ir.launch import LaunchDescription, TensorMapParameter
from tiledsl.runtime import driver
from tiledsl.runtime.arrays import Arguments, Array
from tiledsl.runtime.dlpack import LEGACY_STREAM
from tiledsl.runtime.parameters import BoundLaunch, MapLayout, workspace_bytes
from tiledsl.runtime.producers import is_tensor, torch_stream_getter

_TRAPS = ("CUDA_ERROR_ASSERT", "CUDA_ERROR_LAUNCH_FAILED", "CUDA_ERROR_ILLEGAL_INSTRUCTION")
"""How the driver reports `__assertfail` and, depending on the card, `trap`."""


@functools.lru_cache(maxsize=4096)
def encode_tensor_map(gpu: driver.Gpu, address: int, layout: MapLayout) -> Any:
    """A map describes addresses and not their contents, so it stays right when the memory is freed and used again."""
    cu = driver.api()
    return driver.call(
        "cuTensorMapEncodeTiled",
        getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{BY_SHORT_NAME[layout.element].name.upper()}"),
        len(layout.extents),
        address or gpu.placeholder,
        [cu.cuuint64_t(extent) for extent in layout.extents],
        # A map of rank 1 has no strides, but the driver refuses a null pointer to them.
        [cu.cuuint64_t(stride) for stride in layout.strides or (0,)],
        [cu.cuuint32_t(size) for size in layout.box],
        [cu.cuuint32_t(1) for _ in layout.box],
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{f'{layout.swizzle}B' if layout.swizzle else 'NONE'}"),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


class GpuLauncher:
    """Launches one cubin for calls whose arrays are laid out as those of `arguments` are.

    With `asserts`, which locates the kernel's assertions, it waits for each launch and reports how it ended.
    """

    def __init__(
        self,
        description: LaunchDescription,
        cubin: bytes,
        gpu: driver.Gpu,
        arguments: Arguments,
        stream: int | None = None,
        asserts: tuple[Related, ...] | None = None,
    ) -> None:
        gpu.target(description.arch)
        self._cu, self._gpu, self._context = driver.api(), gpu, int(gpu.context)
        self._interface, self._stream, self._asserts = description.interface, stream, asserts
        arrays = {name: value for name, value in arguments.items() if isinstance(value, Array)}
        self._arrays = list(arrays)
        self._foreign = [name for name, array in arrays.items() if array.stream is not None]
        self._torch_stream = torch_stream_getter() if any(is_tensor(a.owner) for a in arrays.values()) else None
        encode = functools.partial(encode_tensor_map, gpu)
        # The driver copies as many bytes as a parameter has, so a little-endian 64-bit word serves every scalar.
        self._launches = [
            (
                BoundLaunch(launch, arguments, gpu.device.sm_count, encode),
                gpu.function(cubin, launch.symbol, launch.shared_bytes),
                tuple(None if isinstance(p, TensorMapParameter) else ctypes.c_void_p for p in launch.parameters),
            )
            for launch in description.launches
        ]

    def __call__(self, arguments: Arguments) -> None:
        if int(self._cu.cuCtxGetCurrent()[1] or 0) == self._context:
            self._run(arguments)
        else:
            with self._gpu.current():
                self._run(arguments)

    def _choose_stream(self, arguments: Arguments) -> int:
        if self._stream is not None:
            return self._stream
        if self._torch_stream:
            return self._torch_stream(self._gpu.device.ordinal)
        return int(arguments[self._foreign[0]].stream) if self._foreign else 0

    def _run(self, arguments: Arguments) -> None:
        stream = self._choose_stream(arguments)
        others = {arguments[name].stream for name in self._foreign} - {stream or LEGACY_STREAM} if self._foreign else ()
        for other in others:
            self._gpu.order(other, stream)
        addresses = {name: arguments[name].address for name in self._arrays}
        allocated = []
        try:
            for workspace in self._interface.workspaces:
                size = workspace_bytes(workspace, arguments)
                address = addresses[workspace.name] = self._allocate(size, stream)
                allocated.append(address)
                if workspace.zero and size:
                    driver.call("cuMemsetD8Async", address, 0, size, stream)
            for bound, function, types in self._launches:
                if blocks := bound.blocks(arguments):
                    launch, values = bound.launch, (tuple(bound.values(arguments, addresses)), types) if types else 0
                    (status,) = self._cu.cuLaunchKernel(
                        function, blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes, stream, values, 0
                    )
                    if int(status):
                        raise driver.failure(f"launching `{self._interface.name}`", status)
        finally:
            for address in allocated:
                self._cu.cuMemFreeAsync(address, stream)
        for other in others:
            self._gpu.order(stream, other)
        if self._asserts is not None:
            self._wait(stream, self._asserts)

    def _allocate(self, size: int, stream: int) -> int:
        if size >= 1 << 63:
            raise error(Code.LIMIT, f"`{self._interface.name}` asks for {size} bytes of scratch memory")
        return int(driver.call("cuMemAllocFromPoolAsync", max(size, 1), self._gpu.pool, stream))

    def _wait(self, stream: int, asserts: tuple[Related, ...]) -> None:
        (status, capture) = self._cu.cuStreamIsCapturing(stream)
        if not int(status) and int(capture):
            return
        (status,) = self._cu.cuStreamSynchronize(stream)
        if not int(status):
            return
        name, location = self._interface.name, self._interface.location
        advice = "host arrays run in the interpreter, which names the line; this process cannot use the GPU again"
        if not (asserts and status.name in _TRAPS):
            raise error(Code.DRIVER, f"`{name}` failed on the GPU: {driver.describe_status(status)}", location, advice)
        message = f"an assertion of `{name}` failed on the GPU"
        if len(asserts) == 1:
            raise error(Code.ASSERTION, f"{message}: {asserts[0].message}", asserts[0].location, advice)
        raise Error([Diagnostic(Code.ASSERTION, message, location, advice, asserts)])
