"""An array argument as the launcher sees it, whichever library made it, and the facts that kernels specialise on."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiledsl.ir.dtypes import DType
from tiledsl.ir.types import ArrayType
from tiledsl.semantics import numpy_dtype
from tiledsl.targets import VECTOR_BYTES

HOST = -1
MAX_MAP_STRIDE_BYTES = 1 << 40
MAX_MAP_SIZE = (1 << 31) - 1024
"""A kernel clamps a coordinate that is too large to just below 2^31, which must lie outside every map."""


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
    """A stream on which its producer may still be writing it."""

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def bounds(self) -> tuple[int, int]:
        """The offsets from `address` of its first byte and of the byte after its last."""
        if self.is_empty:
            return 0, 0
        size = self.dtype.itemsize
        reaches = [(count - 1) * stride * size for count, stride in zip(self.shape, self.strides, strict=True)]
        return sum(reach for reach in reaches if reach < 0), sum(reach for reach in reaches if reach > 0) + size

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


def find_unit_axis(array: Array) -> int | None:
    axes = range(len(array.shape) - 1, -1, -1)
    dense = (axis for axis in axes if array.shape[axis] > 1 and array.strides[axis] == 1)
    return next(dense, next((axis for axis in axes if array.shape[axis] <= 1), None))


def facts_along(array: Array, unit_axis: int | None) -> ArrayType:
    """The type of an array, with every fact that holds when `unit_axis` is taken as its unit axis."""
    shape, size = tuple(array.shape), array.dtype.itemsize
    if unit_axis is None or (shape[unit_axis] > 1 and array.strides[unit_axis] != 1):
        return ArrayType(array.dtype, shape)
    pitches = [stride * size for axis, stride in enumerate(array.strides) if axis != unit_axis and shape[axis] > 1]
    aligned = all(offset % VECTOR_BYTES == 0 for offset in (array.address, *pitches))
    in_range = all(0 < pitch < MAX_MAP_STRIDE_BYTES for pitch in pitches) and max(shape) < MAX_MAP_SIZE
    whole = shape[unit_axis] * size % VECTOR_BYTES == 0
    return ArrayType(array.dtype, shape, unit_axis, aligned, whole, mappable=aligned and in_range)


def facts_of(array: Array) -> ArrayType:
    return facts_along(array, find_unit_axis(array))


def first_identical(name: str, arguments: Arguments) -> str | None:
    """The first argument before `name` that is the same array."""
    array = arguments[name]
    for earlier, other in arguments.items():
        if earlier == name or array.is_empty:
            break
        if isinstance(other, Array) and array.is_identical(other):
            return earlier
    return None
