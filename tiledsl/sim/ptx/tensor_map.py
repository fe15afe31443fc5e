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
    """The innermost dimension is first; `strides` are in bytes, for dimensions 1 and up.

    With `corners`, the lower and then the upper, it is an im2col map, and `box` is its channels and its pixels.
    """

    address: int
    dtype: str
    shape: Sequence[int]
    strides: Sequence[int]
    box: Sequence[int]
    swizzle: int
    steps: Sequence[int] = ()
    corners: Sequence[int] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "steps", self.steps or (1,) * len(self.shape))
        for name in ("shape", "strides", "box", "steps", "corners"):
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
        if len(self.box) != (2 if self.corners else rank) or len(self.strides) != rank - 1:
            yield f"rank {rank} needs {rank} box sizes and {rank - 1} strides"
        if self.address % 16 or self.address <= 0:
            yield f"its address {self.address:#x} is null or no multiple of 16"
        if not all(1 <= extent <= 1 << 32 for extent in self.shape):
            yield f"each extent of {self.shape} must be from 1 to 2^32"
        if not all(0 <= stride < 1 << 40 and stride % 16 == 0 for stride in self.strides):
            yield f"each stride of {self.strides} must be a multiple of 16, from 0 to below 2^40"
        if not all(1 <= size <= 256 for size in self.box):
            yield f"each size of the box {self.box} must be from 1 to 256"
        if len(self.steps) != rank or self.steps[0] != 1 or not all(1 <= step <= 8 for step in self.steps):
            yield f"each of the traversal strides {self.steps} must be from 1 to 8, and the first 1"
        if self.corners and (len(self.corners) != 2 * rank - 4 or self.steps[-1] != 1):
            yield f"im2col mode needs {rank - 2} offsets for each corner, and takes every image"
        if not all(-self._reach <= corner < self._reach for corner in self.corners):
            yield f"each offset of the corners {self.corners} must be from {-self._reach} to {self._reach - 1}"
        if not all(self._bounding_box):
            yield "its bounding box is empty"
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
        return prod(self._sides) * self.element_bytes

    @property
    def _sides(self) -> Sequence[int]:
        return self.box if self.corners else [-(-size // step) for size, step in zip(self.box, self.steps, strict=True)]

    @property
    def _reach(self) -> int:
        return 1 << 16 // (len(self.shape) - 2) - 1

    @property
    def _bounding_box(self) -> list[range]:
        lower, upper = self.corners[: len(self.corners) // 2], self.corners[len(self.corners) // 2 :]
        axes = zip(lower, upper, self.shape[1:], self.steps[1:], strict=False)
        return [range(low, extent + high, step) for low, high, extent, step in axes]

    def _pixels(self, corner: Sequence[int], offsets: Sequence[int]) -> list[Array]:
        """For each outer dimension, the coordinate of each row of the box."""
        if len(offsets) != len(self._bounding_box) or not all(0 <= offset < 2 * self._reach for offset in offsets):
            raise EmulationError("invalid", f"the im2col offsets {offsets} do not suit the tensor map")
        if not self.corners:
            axes = zip(corner[1:], self._sides[1:], self.steps[1:], strict=True)
            grids = np.meshgrid(*[start + step * np.arange(side) for start, side, step in axes][::-1], indexing="ij")
            return [grid.ravel() for grid in reversed(grids)]
        found, carry = [], np.arange(self.box[1])
        for start, positions, offset in zip(corner[1:], self._bounding_box, offsets, strict=False):
            if start not in positions:
                raise EmulationError("bounds", f"an im2col copy starts at {start}, off its bounding box {positions}")
            carry, place = np.divmod(carry + positions.index(start), len(positions))
            found.append(positions.start + positions.step * place + offset)
        return [*found, corner[-1] + carry]

    def chunks(self, corner: Sequence[int], shared: int, shifts: Sequence[int] = ()) -> tuple[Array, Array, Array]:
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
        for index, extent, stride in zip(self._pixels(corner, shifts), self.shape[1:], self.strides, strict=True):
            offsets = index[:, None] * stride + offsets
            valid = ((index >= 0) & (index < extent))[:, None] * valid
        # Rows narrower than the swizzle still take its whole span.
        rows = np.arange(prod(self._sides[1:]))[:, None] * (self.swizzle or self.row_bytes)
        return self.address + offsets.ravel(), swizzled((shared + rows + within).ravel(), self.swizzle), valid.ravel()
