"""Tensor maps, and the swizzle that TMA and wgmma apply to addresses in shared memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from .errors import EmulationError
from .lanes import Array

ELEMENT_BYTES = {"u8": 1, "u16": 2, "u32": 4, "u64": 8, "s32": 4, "s64": 8, "f16": 2, "bf16": 2, "f32": 4, "f64": 8}


def swizzled(addresses: Array, swizzle: int) -> Array:
    """The number of the 128-byte line is XORed into the number of the 16-byte chunk, within a span of `swizzle`."""
    return addresses ^ (addresses >> 3 & swizzle - 16) if swizzle else addresses


@dataclass(frozen=True)
class TensorMap:
    """A tiled tensor map. The innermost dimension is first; `strides` are in bytes, for dimensions 1 and up."""

    address: int
    dtype: str
    shape: Sequence[int]
    strides: Sequence[int]
    box: Sequence[int]
    swizzle: int

    def __post_init__(self) -> None:
        for name in ("shape", "strides", "box"):
            object.__setattr__(self, name, tuple(int(number) for number in getattr(self, name)))
        problem = next(self._problems(), None)
        if problem:
            raise EmulationError("invalid", f"the driver would refuse this tensor map: {problem}")

    def _problems(self) -> Iterator[str]:
        rank = len(self.shape)
        if self.dtype not in ELEMENT_BYTES:
            yield f"there is no element type {self.dtype!r}"
        if not 1 <= rank <= 5:
            yield f"its rank is {rank}, not 1 to 5"
        if len(self.box) != rank or len(self.strides) != rank - 1:
            yield f"rank {rank} needs {rank} box sizes and {rank - 1} strides"
        if self.address % 16 or self.address <= 0:
            yield f"its address {self.address:#x} is null or no multiple of 16"
        if not all(1 <= extent <= 1 << 32 for extent in self.shape):
            yield f"each extent of {self.shape} must be from 1 to 2^32"
        if not all(0 <= stride < 1 << 40 and stride % 16 == 0 for stride in self.strides):
            yield f"each stride of {self.strides} must be a multiple of 16, from 0 to below 2^40"
        if not all(1 <= size <= 256 for size in self.box):
            yield f"each size of the box {self.box} must be from 1 to 256"
        if self.row_bytes % 16:
            yield f"a row of the box has {self.row_bytes} bytes, which is no multiple of 16"
        if self.swizzle not in (0, 32, 64, 128):
            yield f"the swizzle is {self.swizzle}, not 0, 32, 64 or 128"
        if self.swizzle and self.row_bytes > self.swizzle:
            yield f"a row of the box has {self.row_bytes} bytes, more than the swizzle's {self.swizzle}"
        if self.box_bytes > 228 * 1024:
            yield f"the box has {self.box_bytes} bytes, more than shared memory"

    @property
    def element_bytes(self) -> int:
        return ELEMENT_BYTES[self.dtype]

    @property
    def row_bytes(self) -> int:
        return self.box[0] * self.element_bytes

    @property
    def box_bytes(self) -> int:
        return prod(self.box) * self.element_bytes

    def chunks(self, corner: Sequence[int], shared: int) -> tuple[Array, Array, Array]:
        """The box at `corner` in 16-byte chunks: their global and shared addresses, and their bytes within extents."""
        if len(corner) != len(self.shape):
            raise EmulationError("invalid", f"{len(corner)} coordinates for a tensor map of rank {len(self.shape)}")
        if corner[0] * self.element_bytes % 16:
            raise EmulationError("alignment", f"a box starts at element {corner[0]} of a row, not on 16 bytes")
        if shared % 128:
            raise EmulationError("alignment", f"a box at {shared:#x} in shared memory is not aligned to 128 bytes")
        within = np.arange(0, self.row_bytes, 16)
        offsets = corner[0] * self.element_bytes + within
        valid = np.where(offsets < 0, 0, (self.shape[0] * self.element_bytes - offsets).clip(0, 16))
        for start, size, extent, stride in zip(corner[1:], self.box[1:], self.shape[1:], self.strides, strict=True):
            index = np.arange(start, start + size)[:, None]
            offsets = (index * stride + offsets).ravel()
            valid = (((index >= 0) & (index < extent)) * valid).ravel()
        # Rows narrower than the swizzle still take its whole span.
        rows = np.arange(prod(self.box[1:]))[:, None] * (self.swizzle or self.row_bytes)
        return self.address + offsets, swizzled((shared + rows + within).ravel(), self.swizzle), valid
