"""What stands for a torch tensor while a function is traced: a layout within a buffer, whose numbers may be `SymInt`s.

It has the methods of torch's that `arrays.py` uses. It has no memory, and no kernel takes it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from tiledsl.jit.launcher import Buffer
from tiledsl.runtime.arrays import row_major_strides


class UntraceableError(Exception):
    pass


@dataclass(frozen=True, eq=False)
class Context:
    beside: Any
    """One of the call's real tensors. All are on its device."""
    allocate: Callable[[tuple[int, ...], Any], Buffer]


@dataclass(frozen=True, eq=False)
class SymbolicTensor:
    context: Context
    buffer: Buffer
    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    """From the buffer's address, in elements."""
    misalignment: int = 0
    """Of the buffer's address, in bytes."""
    requires_grad: bool = False

    @property
    def low_address(self) -> int:
        """Aligned as its address is."""
        return cast(int, self.misalignment + self.offset * self.dtype.itemsize)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def stride(self) -> tuple[int, ...]:
        return self.strides

    def is_dense(self, count: int) -> bool:
        """Whether it holds each of `count` consecutive elements once."""
        extent = 1
        for size, stride in sorted((axis for axis in self._axes if axis[0] != 1), key=lambda axis: axis[1]):
            if stride != extent:
                return False
            extent *= size
        return extent == count

    def new_empty(self, shape: tuple[int, ...], dtype: Any = None) -> SymbolicTensor:
        buffer = self.context.allocate(shape, dtype := dtype or self.dtype)
        return SymbolicTensor(self.context, buffer, dtype, shape, row_major_strides(shape))

    def _view(self, axes: Sequence[tuple[int, int]], skipped: int = 0) -> SymbolicTensor:
        """`axes` has a size and a stride for each."""
        shape, strides = (tuple(axis[part] for axis in axes) for part in (0, 1))
        return replace(self, shape=shape, strides=strides, offset=self.offset + skipped)

    @property
    def _axes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides, strict=True))

    def swapaxes(self, first: int, second: int) -> SymbolicTensor:
        axes = self._axes
        axes[first], axes[second] = axes[second], axes[first]
        return self._view(axes)

    def expand(self, shape: Sequence[int]) -> SymbolicTensor:
        axes = [(1, 0)] * (len(shape) - len(self.shape)) + self._axes
        if not all(size == wanted or size == 1 for (size, _), wanted in zip(axes, shape, strict=True)):
            raise UntraceableError
        return self._view([(n, stride if size == n else 0) for (size, stride), n in zip(axes, shape, strict=True)])

    def reshape(self, shape: Sequence[int]) -> SymbolicTensor:
        """Only where it is a view: each new axis is cut from a run of old ones that step through memory as one."""
        if 0 in shape or math.prod(shape) != math.prod(self.shape):
            raise UntraceableError
        old = [(size, stride) for size, stride in self._axes if size != 1]
        axes, taken, run, step = [], 1, 1, 1
        for size in reversed(shape):
            if size != 1 and taken == run:
                (run, step), taken = old.pop(), 1
            axes.append((size, step * taken))
            taken *= size
            while taken != run and run % taken:
                more, stride = old.pop()
                if stride != step * run:
                    raise UntraceableError
                run *= more
        return self._view(axes[::-1])

    def __getitem__(self, index: Any) -> SymbolicTensor:
        """An ellipsis may only end the index."""
        old, axes, skipped = self._axes, [], 0
        for item in (each for each in (index if isinstance(index, tuple) else [index]) if each is not ...):
            if item is None:
                axes.append((1, old[0][0] * old[0][1] if old else 1))
                continue
            size, stride = old.pop(0)
            if isinstance(item, slice):
                if (step := item.step or 1) < 0:
                    raise UntraceableError
                start, stop = _clamped(item.start, 0, size), _clamped(item.stop, size, size)
                count = max(stop - start, 0)
                axes.append((count if step == 1 else -(-count // step), stride * step))
            elif -size <= item < size:
                start = item + size if item < 0 else item
            else:
                raise UntraceableError
            skipped += start * stride
        return self._view(axes + old, skipped)


def _clamped(bound: int | None, default: int, size: int) -> int:
    return default if bound is None else max(bound + size, 0) if bound < 0 else min(bound, size)
