"""Sets of threads of one warpgroup.

A register is an array of 128 values. A set of threads is a 128-bit integer, because the scheduler mostly intersects
and compares them; `Lanes` holds the same set in the forms that NumPy wants.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

WIDTH = 128
EVERY_LANE = (1 << WIDTH) - 1
WARP_BITS = tuple(0xFFFFFFFF << 32 * warp for warp in range(4))
THREAD = np.arange(WIDTH)
LANE = THREAD % 32


@dataclass(frozen=True, slots=True)
class Lanes:
    bits: int
    mask: Array
    index: Array
    warps: tuple[int, ...]
    warp_column: Array  # each thread's warp, shaped (threads, 1)


@lru_cache(maxsize=4096)
def lanes_of(bits: int) -> Lanes:
    mask = np.unpackbits(np.frombuffer(bits.to_bytes(WIDTH // 8, "little"), np.uint8), bitorder="little").view(bool)
    index = mask.nonzero()[0]
    return Lanes(bits, mask, index, tuple(w for w in range(4) if bits & WARP_BITS[w]), index[:, None] >> 5)


def bits_of(mask: Array) -> int:
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


def whole_warps(bits: int) -> int:
    """Every thread of each warp that has a thread in `bits`."""
    return sum(warp for warp in WARP_BITS if bits & warp)


def interleaved(parts: Sequence[Array]) -> Array:
    """From registers of one type to a flat array in which each thread's values are adjacent."""
    return np.array(parts).T.ravel()


def deinterleaved(values: Array) -> Array:
    """The inverse of `interleaved`, with a row for each register."""
    return values.reshape(WIDTH, -1).T.copy()
