"""Arrays with chosen strides, each surrounded by guard bands: bytes that a kernel must not change."""

from __future__ import annotations

import numpy as np

from tiledsl.runtime import DeviceArray, to_device
from tiledsl.runtime.arrays import ALLOCATION_ALIGNMENT, aligned_bytes
from tiledsl.semantics import Array
from tiledsl.targets import VECTOR_BYTES

LAYOUTS = ("aligned", "dense", "transposed", "stepped", "offset", "reversed")
"""`aligned` is what a signature's type implies, with a guard band after each row. `dense` has no gaps at all."""
TIMED = "row-major"
"""The layout for timing: aligned, without guard bands between rows, which would change how memory is fetched."""


class Guarded:
    def __init__(self, values: Array, layout: str) -> None:
        self.shape, self.dtype = values.shape, values.dtype
        self.strides, size = _strides(values.shape, values.itemsize, layout)
        guard = ALLOCATION_ALIGNMENT * (1 + max(sorted(self.strides)[:2], default=0) // ALLOCATION_ALIGNMENT)
        self.offset = guard + values.itemsize * (layout == "offset")
        if layout == "reversed" and values.ndim and values.size:
            self.offset += self.strides[0] * (self.shape[0] - 1)
            self.strides[0] *= -1
        # These bytes are NaN in every float type, so reading a guard shows too.
        self.buffer = aligned_bytes(size + 2 * guard, 1 if values.dtype == bool else 0xFF)
        self.view(self.buffer)[...] = values
        self._before = self.buffer.copy()
        self._on_gpu: DeviceArray | None = None

    def view(self, buffer: Array | None = None) -> Array:
        return np.ndarray(self.shape, self.dtype, self.buffer if buffer is None else buffer, self.offset, self.strides)

    def upload(self) -> DeviceArray:
        self._on_gpu = to_device(self.buffer)
        return self._on_gpu.as_strided(self.shape, self.strides, self.offset, self.dtype)

    def download(self) -> None:
        assert self._on_gpu
        self.buffer[...] = self._on_gpu.numpy()

    def stray_bytes(self) -> int:
        """How many bytes of the guard bands have changed."""
        after = self.buffer.copy()
        bits = f"u{self.dtype.itemsize}"
        self.view(after).view(bits)[...] = self.view(self._before).view(bits)
        return int(np.count_nonzero(after != self._before))

    def changed(self) -> Array:
        """A mask of the elements that have changed."""
        bits = f"u{self.dtype.itemsize}"
        return np.asarray(self.view().view(bits) != self.view(self._before).view(bits))


def _strides(shape: tuple[int, ...], itemsize: int, layout: str) -> tuple[list[int], int]:
    """The strides in bytes, and the size of the whole array."""
    axes = list(reversed(range(len(shape))))
    if layout == "transposed":
        axes[:2] = reversed(axes[:2])
    strides, step = [0] * len(shape), itemsize * (1 + (layout == "stepped"))
    for axis in axes:
        strides[axis] = step
        step *= max(shape[axis], 1)
        if axis == axes[0] and layout in ("aligned", "transposed", TIMED):
            step += -step % VECTOR_BYTES + VECTOR_BYTES * (layout != TIMED)
    return strides, step
