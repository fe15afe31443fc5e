"""Reductions and scans."""

from __future__ import annotations

import builtins
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

from tiledsl.diagnostics import Code
from tiledsl.frontend.context import Scope, current, emit, fail
from tiledsl.frontend.library.arithmetic import isnan, where
from tiledsl.frontend.library.conversions import astype
from tiledsl.frontend.library.creation import arange
from tiledsl.frontend.library.shapes import broadcast_to, flip, moveaxis, ravel, reshape, resized
from tiledsl.frontend.mutation import forbid_mutation
from tiledsl.frontend.operands import (
    as_axes,
    as_axis,
    as_operand,
    as_tile,
    common_dtype,
    common_shape,
    converted,
    describe,
    is_weak,
    shape_of,
)
from tiledsl.frontend.pytrees import leaves, same_structure, with_leaves
from tiledsl.frontend.tiles import Tile
from tiledsl.ir import dtypes
from tiledsl.ir.nodes import Value
from tiledsl.ir.table import OPERATIONS, Effect
from tiledsl.ir.types import Shape, TileType


def _remaining(shape: Shape, axes: tuple[int, ...], keepdims: bool) -> list[int]:
    return [1 if axis in axes else size for axis, size in enumerate(shape) if keepdims or axis not in axes]


def _reduced(kind: str, tile: Tile, axis: Any, keepdims: bool) -> Tile:
    axes, value = as_axes(axis, tile.ndim), tile.ir
    for each in sorted(axes, reverse=True):
        value = emit("reduce", value, kind=kind, axis=each)
    return reshape(Tile(value), _remaining(tile.shape, axes, keepdims))


def _accumulating(x: Any, dtype: Any) -> Tile:
    tile = as_tile(x) if dtype is None else astype(x, dtype)
    return astype(tile, dtypes.accumulator(tile.dtype))


def _as_asked(tile: Tile, dtype: Any) -> Tile:
    return tile if dtype is None else astype(tile, dtype)


def sum(x: Any, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Tile:
    """The sum, accumulated in at least 32 bits, in an order that is unspecified but deterministic."""
    return _as_asked(_reduced("add", _accumulating(x, dtype), axis, keepdims), dtype)


def prod(x: Any, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Tile:
    """The product, accumulated in at least 32 bits."""
    return _as_asked(_reduced("mul", _accumulating(x, dtype), axis, keepdims), dtype)


def mean(x: Any, axis: Any = None, keepdims: bool = False) -> Tile:
    """The mean over the whole of each axis, padding included."""
    tile = as_tile(x)
    total = sum(tile if tile.dtype.is_float else astype(tile, dtypes.float32), axis, keepdims=keepdims)
    average: Tile = total / (tile.size // total.size)
    return average


def max(x: Any, axis: Any = None, keepdims: bool = False) -> Tile:
    """The greatest element, or NaN if there is one."""
    return _reduced("maximum", as_tile(x), axis, keepdims)


def min(x: Any, axis: Any = None, keepdims: bool = False) -> Tile:
    """The least element, or NaN if there is one."""
    return _reduced("minimum", as_tile(x), axis, keepdims)


def any(x: Any, axis: Any = None, keepdims: bool = False) -> Tile:
    return max(astype(as_tile(x), dtypes.bool_), axis, keepdims)


def all(x: Any, axis: Any = None, keepdims: bool = False) -> Tile:
    return min(astype(as_tile(x), dtypes.bool_), axis, keepdims)


def _position_of(kind: str, x: Any, axis: Any, keepdims: bool) -> Tile:
    tile = as_tile(x)
    if axis is None:
        return reshape(_position_of(kind, ravel(tile), 0, False), (1,) * tile.ndim if keepdims else ())
    axis = as_axis(axis, tile.ndim)
    size = tile.shape[axis]
    # If there is a NaN then the extreme is NaN too, and equals nothing.
    found = tile == _reduced(kind, tile, axis, keepdims=True)
    found = found | isnan(tile) if tile.dtype.is_float else found
    positions = reshape(arange(size, dtype=dtypes.int32), resized((1,) * tile.ndim, axis, size))
    return astype(min(where(found, positions, size), axis, keepdims), dtypes.int64)


def argmax(x: Any, axis: Any = None, keepdims: bool = False) -> Tile:
    """The position of the first NaN, or else of the first greatest element."""
    return _position_of("maximum", x, axis, keepdims)


def argmin(x: Any, axis: Any = None, keepdims: bool = False) -> Tile:
    """The position of the first NaN, or else of the first least element."""
    return _position_of("minimum", x, axis, keepdims)


def _operands(fn: object, tiles: Any) -> list[Tile]:
    if not callable(fn):
        message = f"the first argument must be the combining function, found {describe(fn)}"
        raise fail(Code.OPERANDS, message, "the order is `fn, tiles, axis`")
    try:
        inspect.signature(fn).bind(None, None)
    except TypeError:
        help = "for a tuple of tiles, each is a tuple"
        raise fail(
            Code.OPERANDS, "the combining function must take two arguments, `earlier` and `later`", help
        ) from None
    except ValueError:
        pass  # Builtins such as `max` have no signature.
    found = [as_tile(leaf) for leaf in leaves(tiles)]
    if not found:
        raise fail(Code.OPERANDS, "at least one tile is needed")
    shape = common_shape([tile.shape for tile in found])
    return [broadcast_to(tile, shape) for tile in found]


def _combined(name: str, fn: Callable[[Any, Any], Any], structure: Any, tiles: list[Tile], axis: int) -> list[Tile]:
    trace = current()
    with trace.inside(Scope("combiner")) as block, forbid_mutation([fn], ()):
        earlier, later = ([Tile(trace.argument(Value(TileType(t.dtype)))) for t in tiles] for _ in range(2))
        result = fn(with_leaves(structure, earlier), with_leaves(structure, later))
        if isinstance(result, tuple | list) and isinstance(structure, tuple | list):
            result, structure = tuple(result), tuple(structure)
        if not same_structure(result, structure):
            raise fail(Code.OPERANDS, f"the combining function must return what it takes, found {describe(result)}")
        for leaf, tile in zip(map(as_operand, leaves(result)), tiles, strict=True):
            dtype = common_dtype([leaf, tile]) if is_weak(leaf) else as_tile(leaf).dtype
            if dtype != tile.dtype or shape_of(leaf):
                message = f"the combining function takes {tile.dtype} scalars, but returns {describe(leaf)}"
                raise fail(Code.DTYPE, message, "convert the tiles beforehand, or the result with `.astype`")
            block.yields.append(trace.check_visible(converted(leaf, dtype)))
    if builtins.any(OPERATIONS[op.name].effect is not Effect.NONE for op in block.walk()):
        raise fail(Code.STRUCTURE, "the combining function cannot touch memory, assert or print")
    return [Tile(value) for value in trace.op(name, [tile.ir for tile in tiles], {"axis": axis}, [block]).results]


def reduce(fn: Callable[[Any, Any], Any], tiles: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """Combine along an axis with `fn(earlier, later)`, which must be associative. `tiles` is a tile or a tuple."""
    operands = _operands(fn, tiles)
    shape = operands[0].shape
    axes = tuple(sorted(as_axes(axis, len(shape))))
    if len(axes) == 1:
        results = _combined("fold", fn, tiles, operands, axes[0])
    else:
        count, last = math.prod(shape[each] for each in axes), range(-len(axes), 0)
        merged = [reshape(moveaxis(t, axes, last), (*_remaining(shape, axes, False), count)) for t in operands]
        results = _combined("fold", fn, tiles, merged, merged[0].ndim - 1)
    return with_leaves(tiles, [reshape(result, _remaining(shape, axes, keepdims)) for result in results])


def scan(fn: Callable[[Any, Any], Any], tiles: Any, axis: Any = None, reverse: bool = False) -> Any:
    """An inclusive scan, with `fn` as in `reduce`. With `reverse` it starts at the end, which counts as `earlier`."""
    operands = _operands(fn, tiles)
    if axis is None:
        operands, axis = [ravel(tile) for tile in operands], 0
    axis = as_axis(axis, operands[0].ndim)
    flipped = (axis,) if reverse else ()
    results = _combined("scan", fn, tiles, [flip(tile, flipped) for tile in operands], axis)
    return with_leaves(tiles, [flip(result, flipped) for result in results])


def cumsum(x: Any, axis: Any = None, dtype: Any = None, reverse: bool = False) -> Tile:
    """Running sums, in at least 32 bits."""
    return _as_asked(scan(operator.add, _accumulating(x, dtype), axis, reverse), dtype)


def cumprod(x: Any, axis: Any = None, dtype: Any = None, reverse: bool = False) -> Tile:
    """Running products, in at least 32 bits."""
    return _as_asked(scan(operator.mul, _accumulating(x, dtype), axis, reverse), dtype)
