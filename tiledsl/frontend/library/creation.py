"""Making tiles."""

from __future__ import annotations

from typing import Any

from tiledsl.diagnostics import Code
from tiledsl.frontend.context import emit, fail
from tiledsl.frontend.operands import (
    as_dtype,
    as_int,
    as_operand,
    as_shape,
    as_tile,
    converted,
    dtype_of,
    expanded,
)
from tiledsl.frontend.tiles import Tile
from tiledsl.ir import dtypes


def full(shape: Any, fill_value: Any, dtype: Any = None) -> Tile:
    """Without `dtype`, a Python float gives float32 and a Python integer int64."""
    operand = as_operand(fill_value)
    element = dtype_of(operand) if dtype is None else as_dtype(dtype)
    if element == dtypes.bool_ and not isinstance(operand, Tile):
        operand = bool(operand)
    return Tile(expanded(converted(operand, element), as_shape(shape), "the value"))


def zeros(shape: Any, dtype: Any = None) -> Tile:
    return full(shape, 0.0, dtype)


def ones(shape: Any, dtype: Any = None) -> Tile:
    return full(shape, 1.0, dtype)


def full_like(like: Any, fill_value: Any, dtype: Any = None, shape: Any = None) -> Tile:
    tile = as_tile(like)
    return full(tile.shape if shape is None else shape, fill_value, tile.dtype if dtype is None else dtype)


def zeros_like(like: Any, dtype: Any = None, shape: Any = None) -> Tile:
    return full_like(like, 0, dtype, shape)


def ones_like(like: Any, dtype: Any = None, shape: Any = None) -> Tile:
    return full_like(like, 1, dtype, shape)


def asarray(values: Any, dtype: Any = None) -> Tile:
    """A tile from a number, or from nested lists of numbers and tiles."""
    if dtype is not None and isinstance(values, list | tuple):
        return as_tile([asarray(value, dtype) for value in values])
    operand = as_operand(values)
    return Tile(converted(operand, dtype_of(operand) if dtype is None else as_dtype(dtype)))


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Tile:
    """Evenly spaced numbers between constant bounds: int64, or float32 if a bound is a float."""
    if not isinstance(step, Tile | int | float) and not hasattr(step, "item"):
        raise fail(Code.OPERANDS, "the third argument of `arange` is the step", "pass the dtype as `dtype=`")
    help = "for a run-time start, write `start + tile.arange(size)`"
    operands = [as_operand(bound) for bound in ((0, start, step) if stop is None else (start, stop, step))]
    first, last, stride = (x.number(help) if isinstance(x, Tile) else x for x in operands)
    count = int(-((first - last) // stride)) if stride else 0
    if count < 1:
        raise fail(Code.SHAPE, f"`arange({first}, {last}, {stride})` is empty, and a tile cannot be")
    exact = not any(isinstance(bound, float) for bound in (first, last, stride))
    element = as_dtype(dtype) if dtype is not None else dtypes.int64 if exact else dtypes.float32
    direct = exact and element.is_integer and element.bits >= 32 and stride > 0
    tile = Tile(emit("iota", size=count, dtype=element if direct else dtypes.int64))
    if not exact:
        tile = Tile(converted(tile, dtypes.float64 if element == dtypes.float64 else dtypes.float32))
    tile = tile if stride == 1 else tile * stride
    return Tile(converted(tile if first == 0 else tile + first, element))


def diagonals(rows: int, columns: int) -> tuple[Tile, Tile]:
    """The row indices, with shape `(rows, 1)`, and the column indices, with shape `(1, columns)`."""
    return arange(rows)[:, None], arange(columns)[None, :]


def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Tile:
    """Ones on diagonal `k`, and zeros elsewhere."""
    row, column = diagonals(as_int(N, "a size"), as_int(N if M is None else M, "a size"))
    return Tile(converted(column == row + k, dtypes.float32 if dtype is None else as_dtype(dtype)))
