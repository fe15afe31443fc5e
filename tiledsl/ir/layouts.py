"""Where the elements of a tile live: in which register of which thread, or at which byte of shared memory.

A register layout maps (register, lane, warp) to a tile's coordinates, like a thread-value layout in CuTe. As there, it
is made of modes, each a size and a stride, and an index is split over its modes with the first varying fastest. CuTe's
strides step through one flat index; here a mode names the dimension that it steps along. A mode with no dimension is
CuTe's stride 0: the threads along it hold the same elements. A 64x16 wgmma accumulator is

    registers  (2, dim 1, stride 1) (2, dim 0, stride 8) (2, dim 1, stride 8)
    lanes      (4, dim 1, stride 2) (8, dim 0, stride 1)
    warps      (4, dim 0, stride 16)

Register 3 splits into (1, 1, 0), lane 5 into (1, 1) and warp 2 into (2). Multiplied by their strides, these give row
8 + 1 + 32 and column 1 + 2.

The modes of one dimension, sorted by stride, cover each of its positions exactly once. They may reach past the tile's
size; those positions are padding, and hold anything.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tiledsl.integers import cdiv, round_up

LEVELS = ("registers", "lanes", "warps")


class Mode(NamedTuple):
    """`size` steps of `stride` along dimension `dim`, or `size` copies if `dim` is None."""

    size: int
    dim: int | None = None
    stride: int = 0


def _canonical(modes: Iterable[Mode]) -> tuple[Mode, ...]:
    merged: list[Mode] = []
    for mode in modes:
        if mode.size == 1:
            continue
        last = merged[-1] if merged else None
        if last and last.dim == mode.dim and last.stride * last.size == mode.stride:
            merged[-1] = last._replace(size=last.size * mode.size)
        else:
            merged.append(mode)
    return tuple(merged)


def weights(modes: Sequence[Mode]) -> list[tuple[Mode, int]]:
    """Each mode, with what one step along it adds to the register, lane or warp number."""
    return [(mode, math.prod(faster.size for faster in modes[:place])) for place, mode in enumerate(modes)]


def position(modes: Sequence[Mode], number: int, rank: int) -> tuple[int, ...]:
    """What register, lane or warp `number` adds to an element's coordinates."""
    coordinates = [0] * rank
    for size, dim, stride in modes:
        number, value = divmod(number, size)
        if dim is not None:
            coordinates[dim] += value * stride
    return tuple(coordinates)


@dataclass(frozen=True)
class Layout:
    """Canonical by construction: adjacent modes that continue each other are merged, as by CuTe's `coalesce`."""

    registers: tuple[Mode, ...]
    lanes: tuple[Mode, ...]
    warps: tuple[Mode, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "registers", _canonical(mode for mode in self.registers if mode.dim is not None))
        object.__setattr__(self, "lanes", _canonical(self.lanes))
        object.__setattr__(self, "warps", _canonical(self.warps))

    @staticmethod
    def replicated(warps: int) -> Layout:
        """One element that every thread holds."""
        return Layout((), (Mode(32),), (Mode(warps),))

    @cached_property
    def register_count(self) -> int:
        return math.prod(mode.size for mode in self.registers)

    @property
    def warp_count(self) -> int:
        return math.prod(mode.size for mode in self.warps)

    def modes(self) -> tuple[Mode, ...]:
        return self.registers + self.lanes + self.warps

    def extent(self, dim: int) -> int:
        """How many positions the layout counts along `dim`, padding included."""
        return math.prod(mode.size for mode in self.modes() if mode.dim == dim)

    def last_corner(self, rank: int) -> tuple[int, ...]:
        """The coordinates of the last thread's first register, which are the greatest of any thread."""
        return position(self.lanes + self.warps, 32 * self.warp_count - 1, rank)

    def offsets(self, rank: int) -> list[tuple[int, ...]]:
        """Each register's coordinates, relative to those of its thread's first register."""
        return [position(self.registers, number, rank) for number in range(self.register_count)]

    def run_length(self, dim: int) -> int:
        """How many consecutive positions along `dim` a thread holds."""
        return next((mode.size for mode in self.registers if mode.dim == dim and mode.stride == 1), 1)

    def map(self, change: Callable[[Mode], Iterable[Mode]]) -> Layout:
        registers, lanes, warps = (
            tuple(new for mode in level for new in ([mode] if mode.dim is None else change(mode)))
            for level in (self.registers, self.lanes, self.warps)
        )
        return Layout(registers, lanes, warps)

    def collapse(self, dims: Iterable[int]) -> Layout:
        """The layout left by reducing `dims` to size 1, which is also the one to broadcast along them from."""
        gone = set(dims)
        return self.map(lambda mode: [Mode(mode.size) if mode.dim in gone else mode])

    def transpose(self, axes: Sequence[int]) -> Layout:
        """The layout of the same registers, read as a tile whose dimension `i` is this one's `axes[i]`."""
        return self.map(lambda mode: [mode._replace(dim=list(axes).index(mode.dim or 0))])

    def reshape(self, old: Sequence[int], new: Sequence[int]) -> Layout | None:
        """The layout of the same registers after a row-major reshape, if modes can express it."""
        old_dims = [dim for dim, size in enumerate(old) if size > 1]
        new_dims = [dim for dim, size in enumerate(new) if size > 1]
        if any(self.extent(dim) > 1 for dim, size in enumerate(old) if size == 1):
            return None
        if [old[dim] for dim in old_dims] == [new[dim] for dim in new_dims]:
            return self.map(lambda mode: [mode._replace(dim=new_dims[old_dims.index(mode.dim or 0)])])
        if any(self.extent(dim) != old[dim] for dim in old_dims):
            return None
        pieces = {
            mode: _split(mode.size, mode.stride * math.prod(old[mode.dim + 1 :]), new)
            for mode in self.modes()
            if mode.dim is not None
        }
        return self.map(pieces.__getitem__) if all(pieces.values()) else None

    def fault(self, shape: Sequence[int], warps: int) -> str | None:
        """Why this cannot be the layout of a tile of `shape` on `warps` warps, if it cannot."""
        if any(mode.size < 1 for mode in self.modes()):
            return "a mode's size must be positive"
        if math.prod(mode.size for mode in self.lanes) != 32:
            return "its lane modes must count 32 lanes"
        if self.warp_count != warps:
            return f"it spreads over {self.warp_count} warps, but the role has {warps}"
        if any(mode.dim is not None and not 0 <= mode.dim < len(shape) for mode in self.modes()):
            return f"it names a dimension that a tile of rank {len(shape)} does not have"
        for dim, size in enumerate(shape):
            counted = 1
            for mode in sorted((mode for mode in self.modes() if mode.dim == dim), key=lambda mode: mode.stride):
                if mode.stride != counted:
                    return f"the modes of dimension {dim} skip or repeat positions"
                counted *= mode.size
            if counted < size:
                return f"it holds {counted} of the {size} positions of dimension {dim}"
        return None


def _split(size: int, stride: int, shape: Sequence[int]) -> list[Mode]:
    """A mode of the flat index as modes of `shape`, or nothing where it straddles two dimensions unevenly."""
    modes, below = [], 1
    for dim in reversed(range(len(shape))):
        above = below * shape[dim]
        if size > 1 and stride < above:
            taken = min(size, above // stride)
            if stride % below or above % (stride * taken) or size % taken:
                return []
            modes.append(Mode(taken, dim, stride // below))
            size, stride = size // taken, stride * taken
        below = above
    return modes


@dataclass(frozen=True)
class SharedLayout:
    """How a buffer lies in shared memory.

    The contiguous `axis` is cut into panels of `panel` elements. A panel holds every row (all other axes, in
    row-major order, with the row count rounded up to a multiple of `row_multiple`), and panels follow each other.
    With a swizzle, a panel's row is that many bytes, and its 16-byte chunks are permuted by the row number as TMA and
    wgmma expect, which avoids bank conflicts. The axis is padded to a multiple of `column_multiple`. Padding is zero
    and stays zero. Each block of a pair holds only its half of the axis `halved`.
    """

    axis: int
    panel: int
    swizzle: int = 0
    row_multiple: int = 1
    column_multiple: int = 1
    halved: int = -1

    def held(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of what one block holds."""
        return tuple(size // 2 if dim == self.halved else size for dim, size in enumerate(shape))

    def rows(self, shape: Sequence[int]) -> int:
        count = math.prod(size for dim, size in enumerate(self.held(shape)) if dim != self.axis)
        return round_up(count, self.row_multiple)

    def panels(self, shape: Sequence[int]) -> int:
        columns = round_up(self.held(shape)[self.axis], self.column_multiple)
        return cdiv(columns, self.panel)

    def elements(self, shape: Sequence[int]) -> int:
        """The buffer's size, padding included."""
        return self.rows(shape) * self.panels(shape) * self.panel

    def fault(self, shape: Sequence[int], itemsize: int) -> str | None:
        """Why this cannot be the layout of a buffer of `shape`, if it cannot."""
        if not 0 <= self.axis < len(shape):
            return f"a buffer of rank {len(shape)} has no axis {self.axis}"
        if self.halved != -1 and (not 0 <= self.halved < len(shape) or shape[self.halved] % 2):
            return "`halved` must be an axis of even size"
        if min(self.panel, self.row_multiple, self.column_multiple) < 1:
            return "its panel and multiples must be positive"
        if self.swizzle not in (0, 32, 64, 128):
            return "the swizzle must be 0, 32, 64 or 128 bytes"
        if self.swizzle and (self.panel * itemsize != self.swizzle or self.rows(shape) % 8):
            return f"a swizzle of {self.swizzle} needs panels of {self.swizzle} bytes and a multiple of 8 rows"
        return None
