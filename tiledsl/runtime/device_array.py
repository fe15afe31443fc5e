"""A minimal array on a GPU, so that kernels can run there with nothing but NumPy."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tiledsl.diagnostics import Code, Error, error
from tiledsl.ir import dtypes
from tiledsl.runtime import dlpack, driver
from tiledsl.runtime.arrays import HOST, Array, row_major_strides
from tiledsl.runtime.lending import Loan
from tiledsl.semantics import numpy_dtype


class Allocation:
    """GPU memory, aligned to `ALLOCATION_ALIGNMENT`, that is freed with its last view."""

    def __init__(self, gpu: driver.Gpu, size: int) -> None:
        with gpu.outside_capture():
            self.address = int(driver.call("cuMemAlloc", max(size, 1)))
        self.size = size
        self.stream_owner: object = None
        """What keeps the stream of its views alive."""
        weakref.finalize(self, _free, gpu, self.address).atexit = False


def _free(gpu: driver.Gpu, address: int) -> None:
    if gpu.context < 0:  # The memory belongs to the process that this one was forked from.
        return
    # A failure is dropped: after a kernel has faulted every call fails, and that fault has its own report.
    with contextlib.suppress(Error), gpu.outside_capture():
        driver.call("cuMemFree", address)


def _element_type(dtype: DTypeLike) -> dtypes.DType:
    dtype = np.dtype(dtype)
    if dtype.name not in dtypes.BY_NAME or not dtype.isnative:
        raise error(Code.DTYPE, f"arrays of {dtype} are not supported", help=f"use {', '.join(dtypes.BY_NAME)}")
    return dtypes.BY_NAME[dtype.name]


class DeviceArray:
    """An array on a GPU, made by `tile.to_device`. Other libraries can share it through DLPack."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self._array.device})"

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    @property
    def ndim(self) -> int:
        return len(self._array.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self._array.dtype)

    @property
    def T(self) -> DeviceArray:
        return DeviceArray(self._array._replace(shape=self.shape[::-1], strides=self._array.strides[::-1]))

    def __getitem__(self, index: Any) -> DeviceArray:
        """A view, by integers, slices, None and `...`."""
        items = index if isinstance(index, tuple) else (index,)
        if not all(item is None or item is ... or type(item) in (int, slice) for item in items):
            raise error(Code.INDEX, "a DeviceArray takes only integers, slices, None and `...` as indices")
        return self._viewed(lambda layout: layout[items if ... in items else (*items, ...)])

    def _viewed(self, change: Callable[[Any], Any]) -> DeviceArray:
        """NumPy works out the layout. `change` must never read an element, since the addresses are the GPU's."""
        after = change(before := self._array.as_numpy())
        strides = tuple(stride // after.itemsize for stride in after.strides)
        address = self._array.address + after.ctypes.data - before.ctypes.data
        dtype = _element_type(after.dtype)
        return DeviceArray(self._array._replace(address=address, dtype=dtype, shape=after.shape, strides=strides))

    __iter__ = None  # Python would otherwise iterate by way of `__getitem__`.

    def as_strided(
        self, shape: Sequence[int], strides: Sequence[int], offset: int = 0, dtype: DTypeLike | None = None
    ) -> DeviceArray:
        """Another view of the same allocation. As in NumPy, `strides` and `offset` count bytes."""
        element = self._array.dtype if dtype is None else _element_type(dtype)
        address, size = self._array.address + offset, element.itemsize
        if len(shape) != len(strides) or any(n < 0 for n in shape) or any(n % size for n in (address, *strides)):
            message = f"shape {tuple(shape)}, strides {tuple(strides)} and offset {offset} make no view of {element}"
            raise error(Code.ARGUMENTS, message)
        view = self._array._replace(
            address=address, dtype=element, shape=tuple(shape), strides=tuple(stride // size for stride in strides)
        )
        (low, high), start = view.bounds, address - view.owner.address
        if not view.is_empty and (start + low < 0 or start + high > view.owner.size):
            raise error(Code.OUT_OF_BOUNDS, f"the view reaches outside its allocation of {view.owner.size} bytes")
        return DeviceArray(view)

    def numpy(self) -> NDArray[Any]:
        """A copy on the host, taken once all work on the GPU has finished."""
        gpu, (low, high) = driver.gpu(self._array.device), self._array.bounds
        gpu.synchronize()
        buffer = np.empty(high - low, np.uint8)
        if buffer.size:
            with gpu.current():
                driver.call("cuMemcpyDtoH", buffer.ctypes.data, self._array.address + low, buffer.size)
        return self._array._replace(address=buffer.ctypes.data - low, device=HOST, owner=buffer).as_numpy()

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._array.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a DeviceArray can only be shared in place; `numpy()` makes a copy")
        # The `stream` option may have put its writers on any stream, and -1 asks for no ordering.
        if stream != -1:
            driver.gpu(self._array.device).synchronize()
        return dlpack.export(self._array, max_version)


def allocate(shape: tuple[int, ...], dtype: dtypes.DType, device: int) -> DeviceArray:
    """A row-major array whose elements are not set."""
    memory = Allocation(driver.gpu(device), math.prod(shape) * dtype.itemsize)
    return DeviceArray(Array(memory.address, dtype, shape, row_major_strides(shape), device, True, memory))


def allocate_beside(other: Array, shape: tuple[int, ...], dtype: dtypes.DType) -> DeviceArray:
    """As `allocate`, on the GPU and the stream of `other`.

    The legacy stream stands in for the per-thread one, which differs between threads, and is ordered with them all.
    """
    if isinstance(other.owner, Loan):
        return DeviceArray(other.owner.lender.empty(shape, dtype))
    if (other.stream or 0) <= driver.PER_THREAD_STREAM:
        return allocate(shape, dtype, other.device)
    # The CUDA array interface promises a stream only for the life of its array. Numba's arrays name theirs.
    owner = other.owner
    stream_owner = owner.stream_owner if isinstance(owner, Allocation) else getattr(owner, "stream", None)
    array = allocate(shape, dtype, other.device)._array
    array.owner.stream_owner = owner if stream_owner is None or isinstance(stream_owner, int) else stream_owner
    return DeviceArray(array._replace(stream=other.stream))


def to_device(array: Any, device: int = 0) -> DeviceArray:
    """A row-major copy of a host array on the GPU with the ordinal `device`."""
    try:
        host = np.asarray(array, order="C")
    except (TypeError, ValueError, RuntimeError) as fault:
        raise error(Code.ARGUMENTS, f"`to_device` takes an array that NumPy can read: {fault}") from None
    copy = allocate(host.shape, _element_type(host.dtype), device)
    if host.nbytes:
        with driver.gpu(device).current():
            driver.call("cuMemcpyHtoD", copy._array.address, host.ctypes.data, host.nbytes)
            # A copy from pageable memory may return before it lands, and other streams do not wait for it.
            driver.call("cuStreamSynchronize", 0)
    return copy
