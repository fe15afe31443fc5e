"""Global memory: arrays, the references that name parts of them, and loads, stores and atomics."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tiledsl.diagnostics import Code, error
from tiledsl.ir.dtypes import DType
from tiledsl.ir.nodes import Op
from tiledsl.ir.types import Shape
from tiledsl.semantics import Array, as_array, evaluate, numpy_dtype

UNMASKED = np.asarray(True)


@dataclass(frozen=True)
class GlobalArray:
    """`data` holds the elements in bounds. The first is at index `origin`, above 0 if a window starts outside."""

    data: Array
    origin: tuple[int, ...]

    @staticmethod
    def of(data: Array) -> GlobalArray:
        return GlobalArray(data, (0,) * data.ndim)

    def clip(self, axis: int, start: int, stop: int) -> tuple[slice, slice]:
        """The positions from `start` up to `stop` that exist, counted from `start`, and counted within `data`."""
        origin = self.origin[axis]
        low, high = max(start, origin), min(stop, origin + self.data.shape[axis])
        if low >= high:
            return slice(0, 0), slice(0, 0)
        return slice(low - start, high - start), slice(low - origin, high - origin)


class Stack(NamedTuple):
    members: tuple[GlobalArray, ...]

    def member(self, position: int) -> GlobalArray:
        """One without elements, outside."""
        if 0 <= position < len(self.members):
            return self.members[position]
        return GlobalArray.of(self.members[0].data[None][:0])


class Span(NamedTuple):
    start: int
    stop: int
    size: int


@dataclass(frozen=True)
class Reference:
    array: GlobalArray
    indices: tuple[Span | Array, ...]
    shape: Shape
    outer: bool
    """Whether each index adds its own axes, rather than broadcasting against the others."""

    def select(self, mask: Array) -> tuple[Any, Any]:
        """Two NumPy indices, into a tile of this shape and into `array.data`, of the elements that take part."""
        if mask.ndim or not mask or any(not isinstance(index, Span) and index.ndim for index in self.indices):
            return self.enumerate(mask)
        in_tile: list[slice] = []
        in_array: list[slice | int] = []
        for axis, index in enumerate(self.indices):
            if isinstance(index, Span):
                tile_part, array_part = self.array.clip(axis, index.start, index.stop)
                in_tile.append(tile_part)
                in_array.append(array_part)
            elif 0 <= (position := int(index) - self.array.origin[axis]) < self.array.data.shape[axis]:
                in_array.append(position)
            else:
                return self.enumerate(mask)
        return tuple(in_tile), tuple(in_array)

    def enumerate(self, mask: Array) -> tuple[Array, tuple[Array, ...]]:
        """Like `select`, but always a mask of the tile, and the coordinates of each element that it keeps."""
        keep, coordinates, axes_left = np.broadcast_to(mask, self.shape), [], len(self.shape)
        for axis, index in enumerate(self.indices):
            if isinstance(index, Span):
                tile_part, array_part = self.array.clip(axis, index.start, index.stop)
                position = np.full(index.size, -1)
                position[tile_part] = np.arange(array_part.start, array_part.stop)
            else:
                origin = self.array.origin[axis]
                inside = (index >= origin) & (index < origin + self.array.data.shape[axis])
                position = np.where(inside, index.astype(np.int64) - origin, -1)
            if self.outer:
                axes_left -= position.ndim
                position = position.reshape(position.shape + (1,) * axes_left)
            keep = keep & (position >= 0)
            coordinates.append(np.broadcast_to(position, self.shape))
        if not coordinates:
            # An array without axes has no coordinates, but a mask of shape () selects its element or nothing.
            return keep, (keep,)
        return keep, tuple(position[keep] for position in coordinates)

    def load(self, mask: Array = UNMASKED, fill: Array | int = 0) -> Array:
        tile = np.full(self.shape, fill, self.array.data.dtype)
        in_tile, in_array = self.select(mask)
        tile[in_tile] = self.array.data[in_array]
        return tile

    def store(self, value: Array, mask: Array = UNMASKED) -> None:
        in_tile, in_array = self.select(mask)
        self.array.data[in_array] = np.broadcast_to(value, self.shape)[in_tile]

    def saved(self) -> Callable[[], None]:
        """A function that puts back what this memory holds now."""
        data, (_, index) = self.array.data, self.select(UNMASKED)
        return partial(data.__setitem__, index, data[index].copy())

    def update(self, change: Callable[..., Array], values: Sequence[Array], mask: Array = UNMASKED) -> Array:
        """Replace each element by `change(old, *values)`, duplicates in turn, and give the old ones."""
        data = self.array.data
        keep, coordinates = self.enumerate(mask)
        values = [np.broadcast_to(value, self.shape)[keep] for value in values]
        if not data.ndim:
            data, coordinates = data[None], (np.zeros(len(values[0]), np.int64),)
        old = np.zeros(len(values[0]), data.dtype)
        for turn in _turns(sum(position * stride for position, stride in zip(coordinates, data.strides, strict=True))):
            place = tuple(position[turn] for position in coordinates)
            old[turn] = data[place]
            data[place] = change(old[turn], *(value[turn] for value in values))
        result = np.zeros(self.shape, data.dtype)
        result[keep] = old
        return result


def atomic_change(kind: str, dtype: DType) -> Callable[[Array, Array], Array]:
    return lambda old, value: value if kind == "exchange" else evaluate(kind, [old, value], {}, dtype)


def _atomic(op: Op, target: Reference, value: Array, mask: Array) -> Array:
    return target.update(atomic_change(op.attrs["kind"], op.result.dtype), [value], mask)


def _atomic_cas(op: Op, target: Reference, expected: Array, value: Array, mask: Array) -> Array:
    def swap(old: Array, wanted: Array, new: Array) -> Array:
        return np.where(old == wanted, new, old)

    return target.update(swap, [expected, value], mask)


def _turns(addresses: Any) -> list[Array]:
    """Groups of elements in which no address repeats: the first to name each address, then the second, and so on."""
    order = np.argsort(addresses, kind="stable")
    earlier = np.arange(len(order)) - np.searchsorted(addresses[order], addresses[order])
    return np.split(order[np.argsort(earlier, kind="stable")], np.cumsum(np.bincount(earlier))[:-1])


def _span(op: Op, start: Array, stop: Array | None = None) -> Span:
    end = int(start) + op.attrs["size"]
    return Span(int(start), end if stop is None else min(end, int(stop)), op.attrs["size"])


class _Im2col(NamedTuple):
    array: GlobalArray
    counts: list[int]

    def picked(self, rows: Span | Array, columns: Span | Array, shape: Shape) -> Reference:
        """Python's integers hold every position, and those that do not exist become -1."""
        row, column = (
            [at if at < index.stop else -1 for at in range(index.start, index.start + index.size)]
            if isinstance(index, Span)
            else [int(index)]
            for index in (rows, columns)
        )
        digits = []
        for count in reversed(self.counts):
            digits.append([at % count if count > 0 else -1 for at in row])
            row = [at // count if count > 0 else -1 for at in row]
        down = (shape[:1] if isinstance(rows, Span) else ()) + (1,) * isinstance(columns, Span)
        indices = [np.reshape(each, down) for each in (row, *reversed(digits))]
        last = np.reshape(column, shape[-1:] if isinstance(columns, Span) else ())
        return Reference(self.array, (*indices, last), shape, outer=False)


def _subsample(op: Op, array: GlobalArray, *starts: Array) -> GlobalArray:
    pairs = list(zip(map(int, starts), op.attrs["steps"], strict=True))
    origin = [max(-(start // step), 0) for start, step in pairs]
    cuts = (slice(start + first * step, None, step) for (start, step), first in zip(pairs, origin, strict=True))
    return GlobalArray(array.data[tuple(cuts)], (*origin, 0))


def _reference(op: Op, array: GlobalArray | Stack | _Im2col, *indices: Span | Array) -> Reference:
    if isinstance(array, Stack):
        assert not isinstance(indices[0], Span)
        is_inside = 0 <= int(indices[0]) < len(array.members)
        array, indices = array.member(int(indices[0])), indices[is_inside:]
    if isinstance(array, _Im2col):
        return array.picked(indices[0], indices[1], op.result.shape)
    return Reference(array, indices, op.result.shape, outer=op.name == "at")


def _stack(op: Op, *members: GlobalArray) -> Stack:
    if not (size := op.attrs["chunk"]):
        return Stack(members)
    starts = ((each, start) for each in members for start in range(0, len(each.data), size))
    return Stack(tuple(GlobalArray.of(each.data[start : start + size]) for each, start in starts) or members[:1])


def _window(op: Op, array: GlobalArray | Stack, start: Array, stop: Array) -> GlobalArray | Stack:
    if isinstance(array, Stack):
        return Stack(tuple(_part(each, op.attrs["axis"] - 1, start, stop) for each in array.members))
    return _part(array, op.attrs["axis"], start, stop)


def _part(array: GlobalArray, axis: int, start: Array, stop: Array) -> GlobalArray:
    in_window, in_array = array.clip(axis, int(start), int(stop))
    origin = (*array.origin[:axis], in_window.start, *array.origin[axis + 1 :])
    return GlobalArray(array.data[(slice(None),) * axis + (in_array,)], origin)


def _restride(op: Op, array: GlobalArray, *sizes_then_strides: Array) -> GlobalArray:
    dtype, rank = numpy_dtype(op.attrs["dtype"]), len(sizes_then_strides) // 2
    interface = {
        "version": 3,
        "data": array.data.__array_interface__["data"],
        "typestr": np.dtype(f"u{dtype.itemsize}").str,
        "shape": tuple(max(int(size), 0) for size in sizes_then_strides[:rank]),
        "strides": tuple(int(stride) * dtype.itemsize for stride in sizes_then_strides[rank:]),
    }
    try:
        bits = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array.data))
    except (ValueError, OverflowError):
        message = f"an array of shape {interface['shape']} is larger than the interpreter can address"
        raise error(Code.LIMIT, message, op.location) from None
    (low, high), (first, last) = byte_bounds(array.data.view(f"u{array.data.itemsize}")), byte_bounds(bits)
    if bits.size and not (array.data.size and low <= first and last <= high):
        raise error(Code.OUT_OF_BOUNDS, f"an array of shape {bits.shape} reaches outside the one it views", op.location)
    return GlobalArray.of(bits.view(dtype))


def scratch(op: Op, *sizes: Array) -> GlobalArray:
    """Unless it is zeroed it holds poison, which shows in the result of a kernel that reads it before writing."""
    dtype = op.attrs["dtype"]
    poison = float("nan") if dtype.is_float else 0x5A5A_5A5A_5A5A_5A5A
    fill = as_array(0 if op.attrs["zero"] else poison, dtype)
    return GlobalArray.of(np.full([max(int(size), 0) for size in sizes], fill))


RULES: dict[str, Callable[..., Any]] = {
    "span": _span,
    "at": _reference,
    "pick": _reference,
    "window": _window,
    "stack": _stack,
    "stride": lambda op, array: np.asarray(array.data.strides[op.attrs["axis"]] // array.data.itemsize),
    "restride": _restride,
    "subsample": _subsample,
    "im2col": lambda op, array, *counts: _Im2col(array, list(map(int, counts))),
    "load": lambda op, source, mask, fill: source.load(mask, fill),
    "store": lambda op, target, value, mask: target.store(value, mask),
    "atomic": _atomic,
    "atomic_cas": _atomic_cas,
}
