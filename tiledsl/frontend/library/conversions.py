"""Changing a tile's dtype, by value or by bits."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import ml_dtypes

from tiledsl.diagnostics import Code
from tiledsl.frontend.context import emit, fail
from tiledsl.frontend.library.creation import arange
from tiledsl.frontend.library.shapes import expand_dims, reshape, resized
from tiledsl.frontend.operands import as_axis, as_dtype, as_int, as_operand, as_tile, converted
from tiledsl.frontend.tiles import Tile
from tiledsl.ir import dtypes
from tiledsl.ir.dtypes import DType
from tiledsl.semantics import numpy_dtype


def astype(x: Any, dtype: Any, saturate: bool = False) -> Tile:
    """Convert each element. With `saturate`, values outside the dtype's finite range are clamped to it."""
    if saturate:
        tile = as_tile(x)
        return Tile(emit("cast", tile._double or tile.ir, dtype=as_dtype(dtype), saturate=True))
    return Tile(converted(as_operand(x), as_dtype(dtype)))


def finfo(dtype: Any) -> Any:
    """The limits of a float dtype, as `np.finfo` gives them. Those of fp8 are Python floats, to allow arithmetic."""
    dtype = as_dtype(dtype)
    limits = ml_dtypes.finfo(numpy_dtype(dtype))
    if not dtype.is_narrow:
        return limits
    fields = {name: getattr(limits, name) for name in dir(limits) if name[0] != "_"}
    return SimpleNamespace(**{name: float(x) if isinstance(x, limits.dtype.type) else x for name, x in fields.items()})


def iinfo(dtype: Any) -> Any:
    """The limits of an integer dtype, as `np.iinfo` gives them."""
    return ml_dtypes.iinfo(numpy_dtype(as_dtype(dtype)))


def integer(bits: int, signed: bool = False) -> DType:
    return dtypes.BY_NAME[f"{'int' if signed else 'uint'}{bits}"]


def view(x: Any, dtype: Any) -> Tile:
    """The same bits as another dtype. If the widths differ, the last axis grows or shrinks, as in NumPy."""
    tile, target = as_tile(x), as_dtype(dtype)
    if tile.dtype == target:
        return Tile(tile.ir)
    if tile.dtype == dtypes.bool_:
        return view(astype(tile, dtypes.uint8), target)
    if target == dtypes.bool_:
        return astype(view(tile, dtypes.uint8), target)
    old, new = tile.dtype.bits, target.bits
    if old == new:
        return Tile(emit("bitcast", tile.ir, dtype=target))
    if not tile.shape or tile.shape[-1] * old % new:
        raise fail(
            Code.SHAPE, f"the last axis of a {tile.dtype} tile of shape {tile.shape} does not divide into {target}"
        )
    words = view(tile, integer(old))
    return view(unpack(words, new, dtype=integer(new)) if new < old else pack(words, old, dtype=integer(new)), target)


def _fields(word: DType, bits: Any) -> int:
    width = as_int(bits, "`bits`")
    if not word.is_integer:
        raise fail(Code.DTYPE, f"only integers hold packed fields, found {word}")
    if width < 1 or word.bits % width:
        raise fail(Code.DTYPE, f"{word} does not divide into fields of {width} bits")
    return word.bits // width


def _shifts(word: DType, count: int, rank: int, axis: int) -> Tile:
    """Where each field starts, along a new axis after `axis`."""
    return reshape(arange(0, word.bits, word.bits // count, dtype=word), resized((1,) * rank, axis, 1, count))


def unpack(x: Any, bits: Any, signed: bool = False, axis: Any = -1, dtype: Any = dtypes.int32) -> Tile:
    """Unpack each integer into fields of `bits` bits, low bits first, which lengthens `axis`.

    As `float4_e2m1fn`, fields of 4 bits keep their bits. For any other dtype they keep their values.
    """
    if as_dtype(dtype) == dtypes.float4_e2m1fn and as_int(bits, "`bits`") == 4:
        return view(unpack(x, 4, axis=axis, dtype=dtypes.uint8), dtype)
    tile = as_tile(x)
    tile = tile if tile.shape else reshape(tile, 1)
    count, axis = _fields(tile.dtype, bits), as_axis(axis, tile.ndim)
    word, width = integer(tile.dtype.bits, bool(signed)), tile.dtype.bits // count
    words, shifts = expand_dims(view(tile, word), axis + 1), _shifts(word, count, tile.ndim, axis)
    # Shifting a field up to the top and back down extends its sign.
    spare = word.bits - width
    fields = (words << (spare - shifts)) >> spare if signed else (words >> shifts) & ((1 << width) - 1)
    return astype(reshape(fields, resized(tile.shape, axis, -1)), dtype)


def pack(x: Any, bits: Any, axis: Any = -1, dtype: Any = dtypes.uint8) -> Tile:
    """Pack the low `bits` bits of adjacent elements along `axis` into integers of `dtype`, low bits first."""
    tile, target = as_tile(x), as_dtype(dtype)
    count, axis = _fields(target, bits), as_axis(axis, tile.ndim)
    tile = view(tile, dtypes.uint8) if tile.dtype == dtypes.float4_e2m1fn else tile
    if tile.dtype.is_float:
        raise fail(Code.DTYPE, f"only integers, bools and float4_e2m1fn can be packed, found {tile.dtype}")
    if tile.shape[axis] % count:
        raise fail(Code.SHAPE, f"an axis of size {tile.shape[axis]} does not divide into groups of {count}")
    word = integer(target.bits)
    fields = reshape(astype(tile, word) & ((1 << target.bits // count) - 1), resized(tile.shape, axis, -1, count))
    # The fields do not overlap, so their sum is their union.
    words = emit("reduce", (fields << _shifts(word, count, tile.ndim, axis)).ir, kind="add", axis=axis + 1)
    return view(reshape(Tile(words), resized(tile.shape, axis, -1)), target)
