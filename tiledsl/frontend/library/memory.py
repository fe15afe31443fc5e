"""Loads and stores with masks and fills, gathers and scatters, and atomics.

Each takes an array and an index, or `x.at[...]` in place of the two.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tiledsl.diagnostics import Code
from tiledsl.frontend.arrays import Array, Ref, picked
from tiledsl.frontend.context import constant, current, emit, fail
from tiledsl.frontend.operands import as_int, describe
from tiledsl.frontend.tiles import Tile
from tiledsl.ir.dtypes import bool_, int64

_ABSENT: Any = object()


def _addressed(function: Callable[..., Any], name: Callable[[Array, Any], Ref] | None = None) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(x: Any, *args: Any, index: Any = _ABSENT, **options: Any) -> Any:
        if isinstance(x, Ref) and index is _ABSENT:
            return function(x, *args, **options)
        if not isinstance(x, Array):
            help = "write `x.at[...]`, since `x[...]` loads a tile" if isinstance(x, Tile) else None
            if help and function.__name__ == "gather":
                help = "to pick from a tile, use `tile.take_along_axis`"
            raise fail(Code.OPERANDS, f"expected an array and an index, or `x.at[...]`, found {describe(x)}", help)
        if index is _ABSENT:
            if not args:
                raise fail(Code.OPERANDS, f"{describe(x)} must be followed by an index")
            index, *args = args  # type: ignore[assignment]
        return function(name(x, index) if name else x.at[index], *args, **options)

    return call


def _fill_first(function: Callable[..., Tile]) -> Callable[..., Tile]:
    """Refuse a bool tile as a positional `fill`. Triton takes the mask there, and here it would mask nothing."""

    @functools.wraps(function)
    def call(place: Ref, *args: Any, **options: Any) -> Tile:
        if args and isinstance(args[0], Tile) and args[0].dtype == bool_:
            message = f"the argument after the index is `fill`, but {describe(args[0])} looks like a mask"
            raise fail(Code.OPERANDS, message, "name it: `mask=...`, or `fill=...`")
        return function(place, *args, **options)

    return call


@_addressed
@_fill_first
def load(place: Ref, fill: Any = 0, mask: Any = None) -> Tile:
    """`x[index]`, with `fill` for every element that is out of bounds, past a span's stop, or masked off."""
    return place.load(fill, mask)


@_addressed
def store(place: Ref, value: Any, mask: Any = None) -> None:
    """`x[index] = value`, for the elements where `mask` holds."""
    place.store(value, mask)


@functools.partial(_addressed, name=picked)
@_fill_first
def gather(place: Ref, fill: Any = 0, mask: Any = None) -> Tile:
    """Like `load`, but the index tiles broadcast against each other."""
    return place.load(fill, mask)


@functools.partial(_addressed, name=picked)
def scatter(place: Ref, value: Any, mask: Any = None) -> None:
    """Like `store`, but the index tiles broadcast against each other."""
    place.store(value, mask)


def _atomic(name: str, kind: str) -> Callable[..., Tile]:
    def function(place: Ref, value: Any, mask: Any = None, order: str = "relaxed", scope: str = "gpu") -> Tile:
        place.check_writable()
        operands = place.ir, place.operand(value, "the value"), place.write_mask(mask)
        return place.tile(emit("atomic", *operands, kind=kind, order=order, scope=scope))

    function.__name__ = function.__qualname__ = f"atomic_{name}"
    function.__doc__ = f"Apply `{name}` to each element atomically. Gives the old values, and 0 for skipped elements."
    return _addressed(function)


atomic_add, atomic_max, atomic_min = _atomic("add", "add"), _atomic("max", "maximum"), _atomic("min", "minimum")
atomic_and, atomic_or, atomic_xor, atomic_exchange = (_atomic(name, name) for name in ("and", "or", "xor", "exchange"))


@_addressed
def atomic_cas(
    place: Ref, expected: Any, value: Any, mask: Any = None, order: str = "relaxed", scope: str = "gpu"
) -> Tile:
    """Atomically replace each element that equals `expected`. Gives the old values."""
    place.check_writable()
    operands = place.operand(expected, "`expected`"), place.operand(value, "the value"), place.write_mask(mask)
    return place.tile(emit("atomic_cas", place.ir, *operands, order=order, scope=scope))


def chunks(arrays: Any, size: Any) -> Array:
    """A tuple of contiguous vectors of any lengths, as a matrix whose rows are `size` elements of one of them.

    Only a scalar can pick a row. What a vector's last row lacks reads as zero, and is never written.
    """
    if current().scope.kind != "kernel":
        raise fail(Code.STRUCTURE, "`tile.chunks` belongs outside the grid")
    if not (isinstance(arrays, tuple | list) and arrays and all(isinstance(x, Array) and not x.fixed for x in arrays)):
        raise fail(Code.OPERANDS, f"`tile.chunks` needs a tuple of one or more arrays, found {describe(arrays)}")
    if any((each.dtype, each.ndim) != (arrays[0].dtype, 1) for each in arrays):
        raise fail(Code.OPERANDS, "`tile.chunks` needs arrays of one dtype, each with one axis")
    if (width := as_int(size, "the size of a chunk")) < 1:
        raise fail(Code.SHAPE, f"a chunk must have at least one element, found {width}")
    array = emit("stack", *(each.ir for each in arrays), chunk=width)
    counts = [Tile(emit("cdiv", each.shape[0].ir, constant(width, int64))) for each in arrays]
    return Array(array, [_total(counts).ir, constant(width, int64)])


def _total(terms: Sequence[Tile]) -> Any:
    """Pairwise, so that no analysis meets a long chain."""
    return terms[0] if len(terms) == 1 else _total(terms[: len(terms) // 2]) + _total(terms[len(terms) // 2 :])
