"""Whether strided arrays share memory, exactly.

Bounds alone would refuse `x[:, :64]` beside `x[:, 64:]`, whose rows interleave. The exact question is a bounded
Diophantine equation, which NumPy solves from the layouts without touching memory.
"""

from __future__ import annotations

import functools

import numpy as np

from tiledsl.runtime.arrays import HOST, Array

MAX_WORK = 10_000_000
"""The problem is NP-hard. Layouts made by slicing take a handful of steps; others are given up on after this many."""

_ORIGIN = 1 << 62


def _layout(array: Array, address: int) -> Array:
    return Array(address, array.dtype, tuple(array.shape), tuple(array.strides), HOST)


@functools.lru_cache(maxsize=1024)
def _solve(first: Array, second: Array) -> bool | None:
    try:
        return bool(np.shares_memory(first.as_numpy(), second.as_numpy(), max_work=MAX_WORK))  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return None


def overlaps(first: Array, second: Array) -> bool | None:
    """Whether two arrays have a byte in common, or None if that is too hard to tell."""
    if first.is_empty or second.is_empty:
        return False
    return _solve(_layout(first, _ORIGIN), _layout(second, _ORIGIN + second.address - first.address))


def overlaps_itself(array: Array) -> bool | None:
    """Whether two positions of an array are the same element, or None if that is too hard to tell."""
    axes = sorted([(abs(array.strides[axis]), size) for axis, size in enumerate(array.shape) if size > 1])
    if array.is_empty:
        return False
    # Of the axes on which two such positions differ, take the one with the largest stride. Shifting both along it
    # puts one at index 0, and the other among the rest.
    reach = 0
    for count, (stride, size) in enumerate(axes):
        if stride <= reach:
            strides, shape = tuple(s for s, _ in axes[:count]), tuple(n for _, n in axes[:count])
            head = Array(0, array.dtype, shape, strides, HOST)
            rest = Array(stride * array.dtype.itemsize, array.dtype, (size - 1, *shape), (stride, *strides), HOST)
            if (found := overlaps(head, rest)) is not False:
                return found
        reach += stride * (size - 1)
    return False
