"""Where the elements of a tile live: in which register of which thread, or at which byte of shared memory.

A register layout writes the register number, the lane and the warp each as mixed-radix digits, least significant
first. Every digit moves along one dimension of the tile by its stride, or along none, which is replication. A
64x16 wgmma accumulator is

    registers  (2, dim 1, stride 1) (2, dim 0, stride 8) (2, dim 1, stride 8)
    lanes      (4, dim 1, stride 2) (8, dim 0, stride 1)
    warps      (4, dim 0, stride 16)

so register 3 (digits 1, 1, 0) of lane 5 (digits 1, 1) in warp 2 holds row 8 + 1 + 32 and column 1 + 2. The digits of
one dimension, sorted by stride, count its positions exactly once. They may count past the tile's size; those
positions are padding, and hold anything.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tiledsl.integers import cdiv, round_up

LEVELS = ("registers", "lanes", "warps")


class Digit(NamedTuple):
    size: int
    dim: int | None = None
    stride: int = 0


def _canonical(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    merged: list[Digit] = []
    for digit in digits:
        if digit.size == 1:
            continue
        last = merged[-1] if merged else None
        if last and last.dim == digit.dim and last.stride * last.size == digit.stride:
            merged[-1] = last._replace(size=last.size * digit.size)
        else:
            merged.append(digit)
    return tuple(merged)


def position(digits: Sequence[Digit], number: int, rank: int) -> tuple[int, ...]:
    """What register, lane or warp `number` adds to an element's coordinates."""
    coordinates = [0] * rank
    for size, dim, stride in digits:
        number, value = divmod(number, size)
        if dim is not None:
            coordinates[dim] += value * stride
    return tuple(coordinates)


@dataclass(frozen=True)
class Layout:
    """Canonical by construction: neighbouring digits that count on from each other are merged."""

    registers: tuple[Digit, ...]
    lanes: tuple[Digit, ...]
    warps: tuple[Digit, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "registers", _canonical(d for d in self.registers if d.dim is not None))
        object.__setattr__(self, "lanes", _canonical(self.lanes))
        object.__setattr__(self, "warps", _canonical(self.warps))

    @staticmethod
    def replicated(warps: int) -> Layout:
        """One element that every thread holds."""
        return Layout((), (Digit(32),), (Digit(warps),))

    @cached_property
    def register_count(self) -> int:
        return math.prod(digit.size for digit in self.registers)

    @property
    def warp_count(self) -> int:
        return math.prod(digit.size for digit in self.warps)

    def digits(self) -> Iterator[Digit]:
        yield from self.registers
        yield from self.lanes
        yield from self.warps

    def extent(self, dim: int) -> int:
        """How many positions the layout counts along `dim`, padding included."""
        return math.prod(digit.size for digit in self.digits() if digit.dim == dim)

    def offsets(self, rank: int) -> list[tuple[int, ...]]:
        """Each register's coordinates, relative to those of its thread's first register."""
        return [position(self.registers, number, rank) for number in range(self.register_count)]

    def run_length(self, dim: int) -> int:
        """How many consecutive positions along `dim` a thread holds."""
        return next((d.size for d in self.registers if d.dim == dim and d.stride == 1), 1)

    def map(self, change: Callable[[Digit], Iterable[Digit]]) -> Layout:
        registers, lanes, warps = (
            tuple(new for digit in level for new in ([digit] if digit.dim is None else change(digit)))
            for level in (self.registers, self.lanes, self.warps)
        )
        return Layout(registers, lanes, warps)

    def collapse(self, dims: Iterable[int]) -> Layout:
        """The layout left by reducing `dims` to size 1, which is also the one to broadcast along them from."""
        gone = set(dims)
        return self.map(lambda digit: [Digit(digit.size) if digit.dim in gone else digit])

    def transpose(self, axes: Sequence[int]) -> Layout:
        """The layout of the same registers, read as a tile whose dimension `i` is this one's `axes[i]`."""
        return self.map(lambda digit: [digit._replace(dim=list(axes).index(digit.dim or 0))])

    def reshape(self, old: Sequence[int], new: Sequence[int]) -> Layout | None:
        """The layout of the same registers after a row-major reshape, if digits can express it."""
        old_dims = [dim for dim, size in enumerate(old) if size > 1]
        new_dims = [dim for dim, size in enumerate(new) if size > 1]
        if any(self.extent(dim) > 1 for dim, size in enumerate(old) if size == 1):
            return None
        if [old[dim] for dim in old_dims] == [new[dim] for dim in new_dims]:
            return self.map(lambda digit: [digit._replace(dim=new_dims[old_dims.index(digit.dim or 0)])])
        if any(self.extent(dim) != old[dim] for dim in old_dims):
            return None
        pieces = {
            digit: _split(digit.size, digit.stride * math.prod(old[digit.dim + 1 :]), new)
            for digit in self.digits()
            if digit.dim is not None
        }
        return self.map(pieces.__getitem__) if all(pieces.values()) else None

    def fault(self, shape: Sequence[int], warps: int) -> str | None:
        """Why this cannot be the layout of a tile of `shape` on `warps` warps, if it cannot."""
        if any(digit.size < 1 for digit in self.digits()):
            return "a digit's size must be positive"
        if math.prod(digit.size for digit in self.lanes) != 32:
            return "its lane digits must count 32 lanes"
        if self.warp_count != warps:
            return f"it spreads over {self.warp_count} warps, but the role has {warps}"
        if any(digit.dim is not None and not 0 <= digit.dim < len(shape) for digit in self.digits()):
            return f"it names a dimension that a tile of rank {len(shape)} does not have"
        for dim, size in enumerate(shape):
            counted = 1
            for digit in sorted((d for d in self.digits() if d.dim == dim), key=lambda d: d.stride):
                if digit.stride != counted:
                    return f"the digits of dimension {dim} skip or repeat positions"
                counted *= digit.size
            if counted < size:
                return f"it holds {counted} of the {size} positions of dimension {dim}"
        return None


def _split(size: int, stride: int, shape: Sequence[int]) -> list[Digit]:
    """A digit of the flat index as digits of `shape`, or nothing where it straddles two dimensions unevenly."""
    digits, below = [], 1
    for dim in reversed(range(len(shape))):
        above = below * shape[dim]
        if size > 1 and stride < above:
            taken = min(size, above // stride)
            if stride % below or above % (stride * taken) or size % taken:
                return []
            digits.append(Digit(taken, dim, stride // below))
            size, stride = size // taken, stride * taken
        below = above
    return digits


@dataclass(frozen=True)
class SharedLayout:
    """How a buffer lies in shared memory.

    The contiguous `axis` is cut into panels of `panel` elements. A panel holds every row (all other axes, in
    row-major order, with the row count rounded up to a multiple of `row_multiple`), and panels follow each other.
    With a swizzle, a panel's row is that many bytes, and its 16-byte chunks are permuted by the row number as TMA and
    wgmma expect. The axis is padded to a multiple of `column_multiple`. Padding is zero and stays zero.
    """

    axis: int
    panel: int
    swizzle: int = 0
    row_multiple: int = 1
    column_multiple: int = 1

    def rows(self, shape: Sequence[int]) -> int:
        count = math.prod(size for dim, size in enumerate(shape) if dim != self.axis)
        return round_up(count, self.row_multiple)

    def panels(self, shape: Sequence[int]) -> int:
        columns = round_up(shape[self.axis], self.column_multiple)
        return cdiv(columns, self.panel)

    def elements(self, shape: Sequence[int]) -> int:
        """The buffer's size, padding included."""
        return self.rows(shape) * self.panels(shape) * self.panel

    def fault(self, shape: Sequence[int], itemsize: int) -> str | None:
        """Why this cannot be the layout of a buffer of `shape`, if it cannot."""
        if not 0 <= self.axis < len(shape):
            return f"a buffer of rank {len(shape)} has no axis {self.axis}"
        if min(self.panel, self.row_multiple, self.column_multiple) < 1:
            return "its panel and multiples must be positive"
        if self.swizzle not in (0, 32, 64, 128):
            return "the swizzle must be 0, 32, 64 or 128 bytes"
        if self.swizzle and (self.panel * itemsize != self.swizzle or self.rows(shape) % 8):
            return f"a swizzle of {self.swizzle} needs panels of {self.swizzle} bytes and a multiple of 8 rows"
        return None
