"""Host arrays as global memory, in place and at their real addresses.

Only the bytes of elements are in bounds. `x[:, :3]` of a 4 x 8 array of float32 is four runs of 12 bytes, 32 bytes
apart: an offset is inside if what remains of it, after taking out up to three strides of 32, is under 12.
"""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from .errors import EmulationError
from .lanes import Array

ACCESS_SIZES = (1, 2, 4, 8, 16)


def views_by_size(data: Array) -> dict[int, Array]:
    """The same bytes as arrays of opaque elements, one for each size of access."""
    return {size: data.view(f"V{size}") for size in ACCESS_SIZES}


# The address space of this process as one array, which is indexed only by addresses that passed the bounds check.
# NumPy refuses a null pointer, so it starts a little later.
_ORIGIN = 16
_INTERFACE = {"data": (_ORIGIN, False), "shape": (1 << 57,), "typestr": "|u1", "version": 3}
_HOST = views_by_size(np.asarray(SimpleNamespace(__array_interface__=_INTERFACE)))


@dataclass(frozen=True)
class _Region:
    array: Array  # keeps the memory alive
    writable: bool
    low: int
    high: int
    run: int  # contiguous bytes
    steps: tuple[tuple[int, int], ...]  # (stride, count), the largest first; each stride spans all that follow it
    starts: Array | None  # the offsets of the runs, for dimensions that interleave

    def contains(self, addresses: Array, size: int) -> Array:
        offsets = addresses - self.low
        inside: Array = offsets >= 0
        for stride, count in self.steps:
            offsets = offsets - np.minimum(offsets // stride, count - 1) * stride
        if self.starts is not None:
            offsets = offsets - self.starts[np.searchsorted(self.starts, offsets, "right") - 1]
        inside &= offsets <= self.run - size
        return inside


def _region(array: Array, address: int, writable: bool) -> _Region:
    dimensions = list(zip(array.strides, array.shape, strict=True))
    low = address + sum(stride * (count - 1) for stride, count in dimensions if stride < 0)
    run = span = array.itemsize
    steps: list[tuple[int, int]] = []
    interleaved = 0
    for stride, count in sorted((abs(stride), count) for stride, count in dimensions if stride and count > 1):
        if stride <= run and not steps:
            run += stride * (count - 1)
        else:
            steps.append((stride, count))
            if stride < span:
                interleaved = len(steps)
        span += stride * (count - 1)
    starts = np.zeros(1, np.int64)
    for stride, count in steps[:interleaved]:
        starts = np.unique(starts[:, None] + stride * np.arange(count))
    nested = tuple(reversed(steps[interleaved:]))
    return _Region(array, writable, low, low + span, run, nested, starts if interleaved else None)


class Memory:
    """The global memory that a kernel may touch."""

    def __init__(self) -> None:
        self._regions: list[_Region] = []

    def map(self, array: Array, writable: bool = True) -> int:
        """Makes the array's elements visible to kernels, and returns the address of its first."""
        address: int = array.__array_interface__["data"][0]
        if array.dtype.hasobject:
            raise EmulationError("invalid", "an array of Python objects cannot be global memory")
        if array.size:
            self._regions.append(_region(array, address, writable and array.flags.writeable))
        return address

    def copy(self) -> "Memory":
        """The same arrays, in a memory to which more can be added."""
        other = Memory()
        other._regions = list(self._regions)
        return other

    def may_change(self, addresses: Array) -> bool:
        """Whether a writable array lies in the span of these addresses."""
        low, high = int(addresses.min()), int(addresses.max())
        return any(region.writable and low < region.high and region.low < high + 16 for region in self._regions)

    def locate(self, addresses: Array, size: int, writing: bool) -> tuple[Array, Array]:
        """An array of `size`-byte elements and the indices in it of these addresses, if they are in bounds."""
        first = int(addresses[0])
        for region in self._regions:
            usable = region.low <= first < region.high and (region.writable or not writing)
            if usable and region.contains(addresses, size).all():
                break
        else:
            self._check_each_byte(addresses, size, writing)
        return _HOST[size], (addresses - _ORIGIN) >> size.bit_length() - 1

    def _check_each_byte(self, addresses: Array, size: int, writing: bool) -> None:
        each = addresses[:, None] + np.arange(size)
        readable, writable = np.zeros(each.shape, bool), np.zeros(each.shape, bool)
        for region in self._regions:
            inside = region.contains(each, 1)
            readable |= inside
            writable |= inside & region.writable
        allowed = writable if writing else readable
        if allowed.all():
            return
        row, column = np.argwhere(~allowed)[0]
        where = "is in a read-only array" if readable[row, column] else self._whereabouts(int(each[row, column]))
        access = f"a {size}-byte {'write' if writing else 'read'} of global memory"
        raise EmulationError("bounds", f"{access} at {int(addresses[row]) % 2**64:#x} {where}")

    def _whereabouts(self, address: int) -> str:
        if not self._regions:
            return "is outside every array"
        region = min(self._regions, key=lambda region: max(region.low - address, address - region.high + 1))
        name = f"the {region.array.dtype} array of shape {region.array.shape}"
        if address < region.low:
            return f"starts {region.low - address} bytes before {name}"
        if address >= region.high:
            return f"reaches byte {address - region.high} after the end of {name}"
        return f"falls between the elements of {name}"
