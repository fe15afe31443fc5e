"""Stable sorting, by a bitonic network, and selection of a few by repeated reductions.

Each element becomes an unsigned key that orders as NumPy does (-0.0 equal to 0.0, and NaN last), with its position in
the low bits. No two keys are then equal, so the order is stable, and a comparator is one `minimum` and one `maximum`.
A 64-bit element leaves no room for its position, which is then kept in a second tile.

A step pairs element `i` with element `i ^ distance`: reshape the axis to `(groups, 2, distance)` and flip the 2.
"""

from __future__ import annotations

from typing import Any

from tiledsl.diagnostics import Code
from tiledsl.frontend.context import fail
from tiledsl.frontend.library.arithmetic import isnan, maximum, minimum, where
from tiledsl.frontend.library.conversions import astype, integer, view
from tiledsl.frontend.library.creation import arange, full
from tiledsl.frontend.library.shapes import (
    along,
    broadcast_to,
    concatenate,
    flip,
    reshape,
    resized,
    sliced,
    take_along_axis,
)
from tiledsl.frontend.operands import as_int
from tiledsl.frontend.tiles import Tile
from tiledsl.ir import dtypes

_SELECTION_COST, _PACKED_COST = 4, 2
"""Of a round of selection, and of one whose keys hold their positions, in half steps of the network."""


def _ordered_bits(tile: Tile) -> Tile:
    if tile.dtype == dtypes.bool_ or tile.dtype.is_narrow:
        tile = astype(
            tile, dtypes.float16 if tile.dtype.is_fp8 else dtypes.bfloat16 if tile.dtype.is_narrow else dtypes.uint8
        )
    word = integer(tile.dtype.bits)
    bits, sign = view(tile, word), 1 << word.bits - 1
    if not tile.dtype.is_float:
        return bits ^ sign if tile.dtype.kind == "int" else bits
    return where(isnan(tile), word.limits[1], where(tile < 0, ~bits, bits | sign))


def _order(tile: Tile, axis: int, descending: bool) -> Tile:
    """The positions that sort `tile` along `axis`."""
    size, keys = tile.shape[axis], _ordered_bits(tile)
    keys = ~keys if descending else keys
    levels = (size - 1).bit_length()
    length = 1 << levels
    if length > size:
        # Padding has the greatest key and the last positions, so it stays at the end.
        keys = concatenate(
            [keys, full(resized(tile.shape, axis, length - size), keys.dtype.limits[1], keys.dtype)], axis
        )
    shape = resized((1,) * tile.ndim, axis, length)
    positions = reshape(arange(length, dtype=dtypes.uint32), shape)
    if keys.dtype.bits + levels <= 64:
        word = dtypes.uint32 if keys.dtype.bits + levels <= 32 else dtypes.uint64
        state = [astype(keys, word) << levels | positions]
    else:
        state = [keys, broadcast_to(positions, keys.shape)]
    for level in range(1, levels + 1):
        for step in reversed(range(level)):
            # Runs of 2**level alternate in direction, and the lower of a pair keeps the lesser key where they ascend.
            keeps_lesser = (positions >> level ^ positions >> step) & 1 == 0
            state = _compared(state, axis, 1 << step, keeps_lesser)
    return sliced(astype(state[-1] & length - 1, dtypes.int64), {axis: range(size)})


def _compared(state: list[Tile], axis: int, distance: int, keeps_lesser: Tile) -> list[Tile]:
    shape = state[0].shape
    others = [reshape(flip(reshape(tile, resized(shape, axis, -1, 2, distance)), axis + 1), shape) for tile in state]
    if len(state) == 1:
        return [where(keeps_lesser, minimum(state[0], others[0]), maximum(state[0], others[0]))]
    is_lesser = (state[0] < others[0]) | ((state[0] == others[0]) & (state[1] < others[1]))
    stays = is_lesser == keeps_lesser
    return [where(stays, own, other) for own, other in zip(state, others, strict=True)]


def _greatest(tile: Tile, axis: int, count: int) -> Tile:
    """The positions of the `count` greatest. Each round finds the greatest key, and then clears its first holder."""
    keys, size = astype(_ordered_bits(tile), dtypes.uint32), tile.shape[axis]
    own, found = reshape(arange(size, dtype=dtypes.int32), resized((1,) * tile.ndim, axis, size)), []
    for _ in range(count):
        found.append(where(keys == keys.max(axis, keepdims=True), own, size).min(axis, keepdims=True))
        keys = where(own == found[-1], 0, keys)
        if not tile.dtype.is_float:  # No float has the key 0, but an integer's least value does.
            own = where(own == found[-1], size, own)
    return astype(concatenate(found, axis), dtypes.int64)


def _greatest_packed(tile: Tile, axis: int, count: int, levels: int) -> Tile:
    """With its position in a key's low bits, no key need be cleared: less the last one found, all greater ones wrap."""
    last, size = (1 << levels) - 1, tile.shape[axis]
    own = reshape(arange(size, dtype=dtypes.uint32), resized((1,) * tile.ndim, axis, size))
    keys = astype(_ordered_bits(tile), dtypes.uint32) << levels | own ^ last
    found = [keys.max(axis, keepdims=True)]
    for _ in range(1, count):
        found.append((keys - found[-1]).max(axis, keepdims=True) + found[-1])
    return astype(concatenate(found, axis) & last ^ last, dtypes.int64)


def argsort(x: Any, axis: Any = -1, *, descending: bool = False, stable: Any = True, kind: Any = None) -> Tile:
    """The positions that sort the tile. NaN counts as greatest. The sort is always stable."""
    return _order(*along(x, axis), bool(descending))


def sort(x: Any, axis: Any = -1, *, descending: bool = False, stable: Any = True, kind: Any = None) -> Tile:
    """The sorted tile. NaN counts as greatest. The sort is always stable."""
    tile, axis = along(x, axis)
    return take_along_axis(tile, _order(tile, axis, bool(descending)), axis)


def topk(x: Any, k: Any, axis: Any = -1) -> tuple[Tile, Tile]:
    """The `k` greatest elements and their positions, greatest first. NaN is greatest, and ties go to the first."""
    (tile, axis), count = along(x, axis), as_int(k, "`k`")
    if not 0 < count <= tile.shape[axis]:
        raise fail(Code.SHAPE, f"`k` must be between 1 and {tile.shape[axis]}, the size of the axis, found {count}")
    levels = (tile.shape[axis] - 1).bit_length()
    if _PACKED_COST * count <= levels * (levels + 1) and _ordered_bits(tile).dtype.bits + levels <= 32:
        positions = _greatest_packed(tile, axis, count, levels)
    elif _SELECTION_COST * count <= levels * (levels + 1) and tile.dtype.bits <= 32:
        positions = _greatest(tile, axis, count)
    else:
        positions = sliced(_order(tile, axis, descending=True), {axis: range(count)})
    return take_along_axis(tile, positions, axis), positions
