"""An array argument as the launcher sees it, whichever library made it, and the facts that kernels specialize on."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiledsl.ir.dtypes import DType
from tiledsl.ir.launch import MAX_MAP_SIZE, MAX_MAP_STRIDE_BYTES
from tiledsl.ir.types import ArrayType
from tiledsl.semantics import numpy_dtype
from tiledsl.targets import VECTOR_BYTES

HOST = -1
ALLOCATION_ALIGNMENT = 256
"""Of all memory that the driver allocates."""


class Array(NamedTuple):
    address: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    device: int
    """The ordinal of its GPU, or `HOST`."""
    writable: bool = True
    owner: Any = None
    """What keeps the memory alive."""
    stream: int | None = None
    """A stream on which its own library may still be writing it."""

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def layout(self) -> tuple[object, ...]:
        """All but its address that a launcher is prepared for."""
        return self.dtype.name, self.shape, self.strides, self.device, self.writable, self.stream is None

    def disowned(self) -> Array:
        """A copy that can be kept without keeping the memory."""
        return tuple.__new__(Array, (*self[:6], None, self.stream))

    @property
    def bounds(self) -> tuple[int, int]:
        """The offsets from `address` of its first byte and of the byte after its last."""
        return _bounds(self.shape, self.strides, self.dtype.itemsize)

    def is_identical(self, other: Array) -> bool:
        if (self.address, self.dtype, self.shape) != (other.address, other.dtype, other.shape):
            return False
        return all(n <= 1 or s == t for n, s, t in zip(self.shape, self.strides, other.strides, strict=True))

    def as_numpy(self) -> NDArray[Any]:
        """A NumPy view of the same addresses. For memory on a GPU, it is good only for asking about its layout."""
        dtype = numpy_dtype(self.dtype)
        if self.is_empty:
            return np.empty(self.shape, dtype)
        return np.asarray(_Exported(self)).view(dtype)


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements a layout spans, if it is not empty and has no negative stride."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


@functools.lru_cache
def _bounds(shape: tuple[int, ...], strides: tuple[int, ...], size: int) -> tuple[int, int]:
    low = high = 0
    for count, stride in zip(shape, strides, strict=True):
        if stride < 0:
            low += (count - 1) * stride
        else:
            high += (count - 1) * stride
    return (0, 0) if 0 in shape else (low * size, (high + 1) * size)


Arguments = Mapping[str, Any]
"""An `Array` or a Python number for each parameter of the IR, by name."""


class _Exported:
    """NumPy's array interface cannot name the small floats, so elements cross it as unsigned integers."""

    def __init__(self, array: Array) -> None:
        size = array.dtype.itemsize
        self.owner = array.owner
        self.__array_interface__ = {
            "version": 3,
            "data": (array.address, not array.writable),
            "typestr": f"<u{size}",
            "shape": tuple(array.shape),
            "strides": tuple(stride * size for stride in array.strides),
        }


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


def aligned_bytes(size: int, fill: int) -> NDArray[np.uint8]:
    """Host memory that is aligned as a GPU's is."""
    buffer = np.full(size + ALLOCATION_ALIGNMENT, fill, np.uint8)
    return buffer[-buffer.ctypes.data % ALLOCATION_ALIGNMENT :][:size]


def find_unit_axis(array: Array) -> int | None:
    """The last axis with a stride of 1, or else the last that has no second element."""
    short = None
    for axis in range(len(array.shape) - 1, -1, -1):
        if array.shape[axis] <= 1:
            short = axis if short is None else short
        elif array.strides[axis] == 1:
            return axis
    return short


class ArrayFacts(NamedTuple):
    """As in `ArrayType`."""

    unit_axis: int | None
    aligned: bool
    whole: bool
    mappable: bool
    even: bool


def facts_along(array: Array, unit_axis: int | None, is_all: bool = False) -> ArrayFacts:
    """Those that hold if `unit_axis` is the unit axis. Without `is_all`, an aligned array is not also called even."""
    shape, size = array.shape, array.dtype.itemsize
    if unit_axis is None or (shape[unit_axis] > 1 and array.strides[unit_axis] != 1):
        return ArrayFacts(None, False, False, False, False)
    offsets, in_range = array.address, all(count < MAX_MAP_SIZE for count in shape)
    for axis, stride in enumerate(array.strides):
        if axis != unit_axis and shape[axis] > 1:
            offsets |= stride * size
            in_range = in_range and 0 < stride * size < MAX_MAP_STRIDE_BYTES
    aligned = offsets % VECTOR_BYTES == 0
    row = shape[unit_axis] * size
    even = (is_all or not aligned) and (offsets | row) % (2 * size) == 0
    return ArrayFacts(unit_axis, aligned, row % VECTOR_BYTES == 0, aligned and in_range, even)


def facts_of(array: Array) -> ArrayType:
    return ArrayType(array.dtype, tuple(array.shape), **facts_along(array, find_unit_axis(array))._asdict())


def first_identical(name: str, arguments: Arguments) -> str | None:
    """The first argument before `name` that is the same array."""
    array = arguments[name]
    for earlier, other in arguments.items():
        if earlier == name or array.is_empty:
            break
        if isinstance(other, Array) and array.is_identical(other):
            return earlier
    return None
