"""Rearranging, cutting and joining tiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from tiledsl.diagnostics import Code
from tiledsl.frontend.arrays import slice_bound, spelled_out
from tiledsl.frontend.context import emit, fail
from tiledsl.frontend.library.arithmetic import where
from tiledsl.frontend.library.creation import diagonals, zeros
from tiledsl.frontend.operands import (
    as_axes,
    as_axis,
    as_int,
    as_ints,
    as_operand,
    as_shape,
    as_tile,
    common_dtype,
    common_shape,
    converted,
    describe,
    expanded,
    reshaped,
)
from tiledsl.frontend.ranges import Span
from tiledsl.frontend.tiles import Tile
from tiledsl.ir.types import Shape


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with any number of axes in place of one."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def reshape(x: Any, shape: Any) -> Tile:
    """The same elements, in row-major order, in another shape. One size may be -1."""
    tile, sizes = as_tile(x), as_ints(shape, "a size")
    known = math.prod(size for size in sizes if size != -1)
    filled = tuple(tile.size // known if size == -1 and known else size for size in sizes)
    if sizes.count(-1) > 1 or min(filled, default=1) < 1 or math.prod(filled) != tile.size:
        raise fail(Code.SHAPE, f"cannot reshape a tile of shape {tile.shape} to {sizes}")
    return Tile(reshaped(tile.ir, filled))


def ravel(x: Any) -> Tile:
    return reshape(x, -1)


def along(x: Any, axis: Any) -> tuple[Tile, int]:
    """A tile and one of its axes. As in NumPy, the axis None stands for the only axis of the flattened tile."""
    tile = ravel(x) if axis is None else as_tile(x)
    return tile, as_axis(0 if axis is None else axis, tile.ndim)


def expand_dims(x: Any, axis: Any) -> Tile:
    tile = as_tile(x)
    rank = tile.ndim + len(as_ints(axis, "an axis"))
    added, sizes = as_axes(axis, rank), iter(tile.shape)
    return reshape(tile, [1 if position in added else next(sizes) for position in range(rank)])


def squeeze(x: Any, axis: Any = None) -> Tile:
    tile = as_tile(x)
    dropped = [a for a in as_axes(axis, tile.ndim) if axis is not None or tile.shape[a] == 1]
    if any(tile.shape[a] != 1 for a in dropped):
        raise fail(Code.SHAPE, f"only an axis of size 1 can be squeezed, and the shape is {tile.shape}")
    return reshape(tile, [size for a, size in enumerate(tile.shape) if a not in dropped])


def broadcast_to(x: Any, shape: Any) -> Tile:
    return Tile(expanded(as_tile(x).ir, as_shape(shape)))


def transpose(x: Any, axes: Any = None) -> Tile:
    """Permute the axes; by default, reverse them."""
    tile = as_tile(x)
    order = tuple(reversed(range(tile.ndim))) if axes is None else as_axes(axes, tile.ndim)
    return tile if order == tuple(range(tile.ndim)) else Tile(emit("transpose", tile.ir, axes=order))


def swapaxes(x: Any, axis1: Any, axis2: Any) -> Tile:
    tile = as_tile(x)
    order, a, b = list(range(tile.ndim)), as_axis(axis1, tile.ndim), as_axis(axis2, tile.ndim)
    order[a], order[b] = b, a
    return transpose(tile, order)


def moveaxis(x: Any, source: Any, destination: Any) -> Tile:
    tile = as_tile(x)
    sources, destinations = as_axes(source, tile.ndim), as_axes(destination, tile.ndim)
    order = [axis for axis in range(tile.ndim) if axis not in sources]
    for place, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(place, axis)
    return transpose(tile, order)


def matrix_transpose(x: Any) -> Tile:
    """Swap the last two axes."""
    return swapaxes(x, -1, -2)


def sliced(tile: Tile, positions: dict[int, range]) -> Tile:
    """The given positions of some axes, and all of the others."""
    ranges = [positions.get(axis, range(size)) for axis, size in enumerate(tile.shape)]
    if not all(ranges):
        raise fail(Code.SHAPE, "this slice is empty, and a tile cannot be")
    if ranges == [range(size) for size in tile.shape]:
        return tile
    starts, steps = tuple(r.start for r in ranges), tuple(r.step if len(r) > 1 else 1 for r in ranges)
    return Tile(emit("slice", tile.ir, starts=starts, steps=steps, shape=tuple(map(len, ranges))))


def subscript(tile: Tile, index: Any) -> Tile:
    """`tile[index]`. As with arrays, an integer drops its axis and an integer tile adds its own."""
    positions: dict[int, range] = {}
    picks: dict[int, Tile] = {}
    shape: list[int] = []
    axes = itertools.count()
    for part in spelled_out(index, tile.ndim, "the tile"):
        if part is None:
            shape.append(1)
            continue
        axis = next(axes)
        size = tile.shape[axis]
        if isinstance(part, slice):
            positions[axis] = range(size)[slice(*map(slice_bound, (part.start, part.stop, part.step)))]
            shape.append(len(positions[axis]))
            continue
        pick = part.index if isinstance(part, Span) else as_tile(part)
        if not pick.dtype.is_integer:
            raise fail(
                Code.INDEX, f"an index must be an integer or a slice, found {describe(pick)}", "use `tile.where`"
            )
        if (number := pick.ir.constant) is None:
            picks[axis] = pick
            shape += pick.shape
        elif -size <= number < size:
            positions[axis] = range(int(number) % size, int(number) % size + 1)
        else:
            raise fail(Code.INDEX, f"the index {number} is outside axis {axis}, whose size is {size}")
    if sum(bool(pick.shape) for pick in picks.values()) > 1:
        raise fail(Code.INDEX, "a tile can be indexed by only one integer tile at a time", "use `tile.take_along_axis`")
    tile = sliced(tile, positions)
    for axis, pick in picks.items():
        tile = take_along_axis(tile, reshape(pick, resized((1,) * tile.ndim, axis, pick.size)), axis)
    return reshape(tile, shape)


def take_along_axis(x: Any, indices: Any, axis: Any = -1) -> Tile:
    """Gather along an axis. Negative indices count from the end, and those out of bounds give 0."""
    tile, axis = along(x, axis)
    picks = as_tile(indices)
    if picks.ndim != tile.ndim:
        raise fail(Code.SHAPE, f"the indices need as many axes as the tile, found {picks.shape} and {tile.shape}")
    others = common_shape([resized(tile.shape, axis, 1), resized(picks.shape, axis, 1)])
    values = (expanded(each.ir, resized(others, axis, each.shape[axis])) for each in (tile, picks))
    return Tile(emit("take", *values, axis=axis))


def _same_dtype(things: Any) -> list[Tile]:
    operands = [as_operand(thing) for thing in things]
    if not operands:
        raise fail(Code.OPERANDS, "at least one tile is needed")
    dtype = common_dtype(operands)
    return [Tile(converted(operand, dtype)) for operand in operands]


def concatenate(tiles: Sequence[Any], axis: Any = 0) -> Tile:
    parts = _same_dtype(tiles)
    if axis is None:
        parts, axis = [ravel(part) for part in parts], 0
    axis = as_axis(axis, parts[0].ndim)
    return parts[0] if len(parts) == 1 else Tile(emit("concatenate", *(part.ir for part in parts), axis=axis))


def stack(tiles: Sequence[Any], axis: Any = 0) -> Tile:
    parts = _same_dtype(tiles)
    if len(shapes := dict.fromkeys(part.shape for part in parts)) > 1:
        raise fail(Code.SHAPE, f"stacked tiles must have one shape, found {' and '.join(map(str, shapes))}")
    return concatenate([expand_dims(part, axis) for part in parts], axis)


def split(x: Any, indices_or_sections: Any, axis: Any = 0) -> list[Tile]:
    """Split into a number of equal parts, or before each of a list of positions."""
    tile = as_tile(x)
    axis = as_axis(axis, tile.ndim)
    size = tile.shape[axis]
    if isinstance(indices_or_sections, tuple | list | range):
        cuts = as_ints(indices_or_sections, "a position")
    else:
        count = as_int(indices_or_sections, "the number of parts")
        if count < 1 or size % count:
            raise fail(Code.SHAPE, f"an axis of size {size} does not split into {count} equal parts")
        cuts = tuple(range(size // count, size, size // count))
    return [sliced(tile, {axis: range(size)[a:b]}) for a, b in itertools.pairwise((0, *cuts, size))]


def flip(x: Any, axis: Any = None) -> Tile:
    tile = as_tile(x)
    return sliced(tile, {a: range(tile.shape[a])[::-1] for a in as_axes(axis, tile.ndim)})


def roll(x: Any, shift: Any, axis: Any = None) -> Tile:
    tile = as_tile(x)
    if axis is None:
        return reshape(roll(ravel(tile), shift, 0), tile.shape)
    cut = -as_int(shift, "the shift") % tile.shape[as_axis(axis, tile.ndim)]
    return concatenate(split(tile, [cut], axis)[::-1], axis) if cut else tile


def repeat(x: Any, repeats: Any, axis: Any = None) -> Tile:
    """Repeat each element a constant number of times."""
    tile, axis = along(x, axis)
    count = as_int(repeats, "the number of repeats")
    copies = broadcast_to(expand_dims(tile, axis + 1), resized(tile.shape, axis, tile.shape[axis], count))
    return reshape(copies, resized(tile.shape, axis, -1))


def _triangle(x: Any, k: Any, lower: bool) -> Tile:
    tile = as_tile(x)
    if not tile.shape:
        raise fail(Code.SHAPE, "a scalar has no triangle")
    row, column = diagonals(*(tile.shape * 2)[-2:])
    return where(column <= row + k if lower else column >= row + k, tile, zeros((), tile.dtype))


def tril(x: Any, k: Any = 0) -> Tile:
    """Zero what lies above diagonal `k`, which may be a run-time value."""
    return _triangle(x, k, lower=True)


def triu(x: Any, k: Any = 0) -> Tile:
    """Zero what lies below diagonal `k`, which may be a run-time value."""
    return _triangle(x, k, lower=False)
