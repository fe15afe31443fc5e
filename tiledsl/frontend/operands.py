"""Converting what users pass to an operation: numbers, dtypes, shapes and axes, promotion and broadcasting."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tiledsl.diagnostics import Code
from tiledsl.frontend.context import constant, emit, fail
from tiledsl.frontend.tiles import Symbol, Tile
from tiledsl.ir import dtypes
from tiledsl.ir.dtypes import DType
from tiledsl.ir.nodes import Number, Value
from tiledsl.ir.types import ArrayType, Shape

Operand = Tile | Number

_KINDS = {"bool": 0, "int": 1, "uint": 1, "float": 2}
_DEFAULTS = (dtypes.bool_, dtypes.int64, dtypes.float32)
_PYTHON_TYPES: dict[object, DType] = dict(zip((bool, int, float), _DEFAULTS, strict=True))


def find_dtype(spelling: object) -> DType | None:
    """The dtype that one of ours, NumPy's, ml_dtypes' or torch's, a Python type or a name stands for."""
    if isinstance(spelling, DType):
        return spelling
    if isinstance(spelling, type):
        return _PYTHON_TYPES.get(spelling) or (
            find_dtype(np.dtype(spelling)) if issubclass(spelling, np.generic) else None
        )
    if isinstance(spelling, str) or type(spelling).__name__ == "dtype" or isinstance(spelling, np.dtype):
        name = str(spelling).removeprefix("torch.").removesuffix("_")
        return next((each for each in dtypes.BY_SHORT_NAME.values() if name in (each.name, each.short)), None)
    return None


def as_dtype(spelling: object) -> DType:
    if dtype := find_dtype(spelling):
        return dtype
    raise fail(Code.DTYPE, f"{spelling!r} is not a dtype", f"the dtypes are {', '.join(dtypes.BY_NAME)}")


def describe(thing: object) -> str:
    if isinstance(thing, Tile):
        return f"{thing.dtype} of shape {thing.shape}" if thing.shape else f"{thing.dtype}"
    if isinstance(thing, Symbol):
        if isinstance(thing.ir.type, ArrayType):
            return f"the array `{thing.ir.name}`" if thing.ir.name else "an array"
        return str(thing.ir.type)
    if thing is None or isinstance(thing, Number | str | DType):
        return repr(thing)
    return f"a {type(thing).__name__.lower()}"


def as_int(thing: Any, what: str) -> int:
    """A constant integer, for which the kernel may be specialized on sizes. `what` names it in errors."""
    if (isinstance(thing, Tile) and thing.dtype.is_float) or not hasattr(thing, "__index__"):
        raise fail(Code.OPERANDS, f"{what} must be an integer, found {describe(thing)}")
    return operator.index(thing)


def as_ints(things: Any, what: str) -> tuple[int, ...]:
    return tuple(as_int(thing, what) for thing in (things if isinstance(things, tuple | list | range) else (things,)))


def as_shape(sizes: Any) -> Shape:
    shape = as_ints(sizes, "a size")
    if min(shape, default=1) < 1:
        raise fail(Code.SHAPE, f"every size of a tile must be positive, found {shape}")
    return shape


def as_axis(axis: Any, rank: int) -> int:
    number = as_int(axis, "an axis")
    if not -rank <= number < rank:
        raise fail(Code.SHAPE, f"axis {number} is out of range for {rank} {'axis' if rank == 1 else 'axes'}")
    return number % rank


def as_axes(axes: Any, rank: int) -> tuple[int, ...]:
    """None stands for every axis."""
    found = tuple(range(rank)) if axes is None else tuple(as_axis(axis, rank) for axis in as_ints(axes, "an axis"))
    if len(set(found)) < len(found):
        raise fail(Code.SHAPE, f"an axis is repeated in {axes}")
    return found


def as_operand(thing: object) -> Operand:
    """A tile, or a Python number, which has no dtype of its own."""
    if isinstance(thing, Tile):
        return thing
    if isinstance(thing, np.generic | np.ndarray) and (dtype := find_dtype(thing.dtype)):
        # NumPy's own functions give float64 for Python floats, so `np.sqrt(2)` is treated like `math.sqrt(2)`.
        if isinstance(thing, float):
            return float(thing)
        if isinstance(thing, np.ndarray) and thing.ndim:
            return _stacked([Tile(converted(as_operand(row), dtype)) for row in thing])
        return Tile(constant(thing.item(), dtype))
    if isinstance(thing, Number):
        return thing
    if isinstance(thing, list | tuple) and thing:
        return _stacked([as_operand(element) for element in thing])
    help = getattr(thing, "AS_TILE", None)
    raise fail(Code.OPERANDS, f"expected a tile or a number, found {describe(thing)}", help)


def _stacked(rows: Sequence[Operand]) -> Tile:
    dtype = common_dtype(rows)
    values = [converted(row, dtype) for row in rows]
    return Tile(emit("concatenate", *(reshaped(value, (1, *value.shape)) for value in values), axis=0))


def as_tile(thing: object) -> Tile:
    operand = as_operand(thing)
    if isinstance(operand, Tile):
        return operand
    double = converted(operand, dtypes.float64) if isinstance(operand, float) else None
    return Tile(converted(operand, dtype_of(operand)), weak=True, double=double)


def as_index(thing: object, what: str) -> Value:
    """A 64-bit scalar."""
    operand = as_operand(thing)
    if not dtype_of(operand).is_integer or shape_of(operand):
        raise fail(Code.INDEX, f"{what} must be an integer scalar, found {describe(operand)}")
    return converted(operand, dtypes.int64)


# Promotion


def is_weak(operand: Operand) -> bool:
    return not isinstance(operand, Tile) or operand.weak


def has_double(operand: Operand) -> bool:
    """Whether it is a scalar that has lost no bits to float32: a Python number, an integer, or one with a `_double`."""
    return not isinstance(operand, Tile) or bool(operand._double) or not (operand.shape or operand.dtype.is_float)


def kind_of(dtype: DType) -> int:
    """Its rank in promotion: bool, then integer, then float."""
    return _KINDS[dtype.kind]


def dtype_of(operand: Operand) -> DType:
    if isinstance(operand, Tile):
        return operand.dtype
    return _DEFAULTS[0 if isinstance(operand, bool) else 1 if isinstance(operand, int) else 2]


def shape_of(operand: Operand) -> Shape:
    return operand.shape if isinstance(operand, Tile) else ()


def common_dtype(operands: Sequence[Operand]) -> DType:
    kind = max(kind_of(dtype_of(operand)) for operand in operands)
    found = list(dict.fromkeys(dtype_of(x) for x in operands if not is_weak(x) and kind_of(dtype_of(x)) == kind))
    if len(found) < 2:
        return found[0] if found else _DEFAULTS[kind]
    names, widest = " and ".join(map(str, found)), max(found, key=lambda dtype: dtype.bits)
    if any(dtype.is_narrow for dtype in found):
        raise fail(Code.DTYPE, f"cannot mix {names}: fp8 is for storage and matmuls", "convert it with `.astype`")
    if any(dtype.kind != widest.kind or (dtype.bits == widest.bits and dtype != widest) for dtype in found):
        raise fail(Code.DTYPE, f"cannot mix {names}", "convert one of them with `.astype`")
    return widest


def holds(dtype: DType, number: Number) -> bool:
    if dtype.is_float:
        return dtype != dtypes.float8_e4m3fn or not (isinstance(number, float) and math.isinf(number))
    return dtype.limits[0] <= number <= dtype.limits[1]


def converted(operand: Operand, dtype: DType) -> Value:
    if isinstance(operand, Tile):
        if operand._double and dtype == dtypes.float64:
            return operand._double
        return operand.ir if operand.dtype == dtype else emit("cast", operand.ir, dtype=dtype)
    if not holds(dtype, operand):
        raise fail(Code.DTYPE, f"{operand} is not a value of {dtype}")
    return constant(operand, dtype)


def assigned(thing: object, dtype: DType, what: str) -> Value:
    """Convert a value for a store, within its kind or upward: from bool to integer to float."""
    operand = as_operand(thing)
    if kind_of(dtype_of(operand)) > kind_of(dtype):
        whole = not isinstance(operand, Tile) and holds(dtype, operand) and operand == int(operand)
        if not whole:
            help = f"convert it with `.astype(tile.{dtype})`" if isinstance(operand, Tile) else None
            raise fail(Code.DTYPE, f"{what} is {describe(operand)}, which does not convert to {dtype}", help)
    return converted(operand, dtype)


# Broadcasting


def common_shape(shapes: Sequence[Shape]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        shown = " and ".join(str(shape) for shape in shapes if shape)
        raise fail(Code.SHAPE, f"shapes {shown} do not broadcast") from None


def reshaped(value: Value, shape: Shape) -> Value:
    if value.shape == shape:
        return value
    return emit("reshape", value, shape=shape)


def aligned(values: Sequence[Value]) -> list[Value]:
    """The operands of an elementwise operation: each a scalar, or of the result's rank."""
    shapes = [value.shape for value in values]
    if len(set(shapes) - {()}) < 2:
        return list(values)
    rank = len(common_shape(shapes))
    return [reshaped(v, (1,) * (rank - len(v.shape)) + v.shape) if v.shape else v for v in values]


def fitted(value: Value, shape: Shape, what: str) -> Value:
    """`value` as a scalar or with the rank of `shape`, to which it must broadcast."""
    if not value.shape:
        return value
    padded = (1,) * len(shape) + value.shape
    spare, own = padded[: len(padded) - len(shape)], padded[len(padded) - len(shape) :]
    if math.prod(spare) > 1 or any(size not in (1, full) for size, full in zip(own, shape, strict=True)):
        crossed = any(len(sizes) == 4 and sizes[1:3] == (1, 1) for sizes in (value.shape, shape))
        help = "in `x[rows[:, None], columns[None, :]]` each index keeps both its axes; write `x[rows, columns]`"
        message = f"{what} has shape {value.shape}, which does not broadcast to {shape}"
        raise fail(Code.SHAPE, message, help if crossed else None)
    return reshaped(value, own)


def expanded(value: Value, shape: Shape, what: str = "the tile") -> Value:
    value = fitted(value, shape, what)
    return value if value.shape == shape else emit("broadcast", value, shape=shape)
