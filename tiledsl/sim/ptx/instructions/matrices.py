"""The operands of the tensor cores: their number formats, and matrices in shared memory.

A descriptor names a matrix by a start, a leading and a stride offset, and a swizzle. With `span` the swizzle's width in
bytes, the 16-byte chunks of an operand lie at these offsets, before the swizzle:

    K-major, row r, chunk c along K     swizzled:  r // 8 * stride + r % 8 * span + c * 16
                                        plain:     r // 8 * stride + r % 8 * 16 + c * leading
    MN-major, chunk c along M or N, k   swizzled:  c * 16 // span * leading + c * 16 % span + k // 8 * stride
                                                   + k % 8 * span
                                        plain:     c * stride + k // 8 * leading + k % 8 * 16
"""

from functools import lru_cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ..errors import EmulationError
from ..lanes import Array
from ..operands import TYPES, U32, DType
from ..rounding import FORMATS
from ..spaces import SharedMemory
from ..tensor_map import swizzled
from ..vector_clocks import Accessor

INPUTS: dict[str, DType] = {name: FORMATS[name].dtype for name in ("f16", "bf16", "tf32", "e4m3", "e5m2")}
INPUTS |= {name: TYPES[name] for name in ("s8", "u8")}
_E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float64)
K_BYTES = 32
"""Of every MMA instruction."""


def numbers(raw: Array, name: str) -> Array:
    """The tensor core ignores the low 13 bits of a tf32 operand. A byte has two e2m1 numbers, the low one first."""
    if name == "e2m1":
        pairs = raw.view(np.uint8)
        values: Array = _E2M1[np.stack([pairs & 15, pairs >> 4], axis=-1)]
        return values.reshape(*pairs.shape[:-1], -1)
    if name == "tf32":
        raw = raw.view(U32) & 0xFFFFE000
    return raw.view(INPUTS[name]).astype(np.float32).astype(np.float64)


def scale_factors(words: Array, first: int, count: int, name: str) -> Array:
    """`count` bytes of each word, as a new last axis. Scales have no sign."""
    if first % count:
        raise EmulationError("invalid", f"{count} scales cannot start at byte {first} of their word")
    raw = (words[..., None] >> 8 * np.arange(first, first + count)).astype(np.uint8)
    return raw.view(ml_dtypes.float8_e8m0fnu).astype(np.float64) if name == "e8m0" else numbers(raw & 127, name)


class Matrix(NamedTuple):
    start: int
    leading: int
    stride: int
    span: int

    @classmethod
    def of(cls, descriptor: int, span: int) -> "Matrix":
        start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
        return cls(start, leading, stride, span)

    @lru_cache(maxsize=1024)  # noqa: B019  It keeps only these four numbers alive.
    def chunks(self, rows: int, mn_itemsize: int, k_bytes: int = K_BYTES) -> Array:
        """`mn_itemsize` is an element's if the matrix is MN-major, and otherwise 0."""
        start, leading, stride, span = self
        if mn_itemsize:
            k, c = np.ogrid[: k_bytes // mn_itemsize, : rows * mn_itemsize // 16]
            if span:
                offsets = c * 16 // span * leading + c * 16 % span + k // 8 * stride + k % 8 * span
            else:
                offsets = c * stride + k // 8 * leading + k % 8 * 16
        else:
            r, c = np.ogrid[:rows, : k_bytes // 16]
            offsets = r // 8 * stride + (r % 8 * span + c * 16 if span else r % 8 * 16 + c * leading)
        return swizzled(start + offsets.ravel(), span)

    def load(
        self, memory: SharedMemory, rows: int, name: str, is_mn_major: bool, who: Accessor, k_bytes: int = K_BYTES
    ) -> Array:
        """As rows x K."""
        values = numbers(
            memory.load(self.chunks(rows, INPUTS[name].itemsize if is_mn_major else 0, k_bytes), 16, who), name
        )
        return values.reshape(-1, rows).T if is_mn_major else values.reshape(rows, -1)
