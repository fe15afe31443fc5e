"""Help for type errors, in the words of IR text. The type rules also serve Python, so they give none of their own."""

from __future__ import annotations

from collections.abc import Sequence

from tiledsl.diagnostics import Code
from tiledsl.ir.nodes import Value
from tiledsl.ir.table import Declaration, is_elementwise
from tiledsl.ir.text.reference import call_form
from tiledsl.ir.types import RefType, SharedType, TileType, Type

_ONE_ELEMENT = "`reshape(x, shape=[])` makes a scalar of one element"


def for_operation(declaration: Declaration, operands: Sequence[Value], code: Code) -> str | None:
    first = operands[0].type if operands else None
    tiles = [value.type for value in operands if isinstance(value.type, TileType)]
    if declaration.name == "at" and isinstance(first, TileType):
        return f"only arrays are indexed; `slice` takes a part of a tile, and {_ONE_ELEMENT}"
    if declaration.name == "at" and isinstance(first, SharedType):
        return "only arrays are indexed; `view(buffer, starts=[...], shape=[...])` is a part of a buffer"
    if code == Code.OPERANDS:
        for kind, noun, access in (RefType, "global memory", "load"), (SharedType, "a buffer", "read"):
            computes = declaration.name in is_elementwise or declaration.name in ("dot", "reduce", "reshape")
            if computes and any(isinstance(value.type, kind) for value in operands):
                return f"`{access}(...)` gives the tile that {noun} holds"
        return f"it is written `{call_form(declaration)}`" if not declaration.regions else None
    if code == Code.DTYPE and (declaration.name in is_elementwise or declaration.name == "dot"):
        compared = tiles[declaration.name == "where" : 2 if declaration.name == "dot" else None]
        if len(dtypes := dict.fromkeys(tile.dtype for tile in compared)) > 1:
            widest = max(dtypes, key=lambda dtype: (dtype.is_float, dtype.bits))
            return f"IR text does not promote; convert with `cast(x, dtype={widest.short})`"
    if code == Code.SHAPE and (declaration.name in is_elementwise or isinstance(first, RefType)):
        shapes = [tile.shape for tile in tiles if tile.shape] + ([first.shape] if isinstance(first, RefType) else [])
        if len({*map(len, shapes)}) > 1:
            shortest, longest = min(shapes, key=len), max(shapes, key=len)
            padding = [1] * (len(longest) - len(shortest))
            leads = longest[: len(shortest)] == shortest != longest[len(padding) :]
            shape = [*shortest, *padding] if leads else [*padding, *shortest]
            return f"ranks must match; add axes of size 1, as in `reshape(x, shape={shape})`"
        if isinstance(first, RefType):
            return "the indices decide the shape; a part of the span `m` is `span(m.start + offset, size=...)`"
    return None


def for_yield(wanted: Sequence[Type], found: Sequence[Type]) -> str | None:
    if len(wanted) != len(found):
        return "end the block with `yield`, and a value for each of those types" if wanted else None
    due, given = next(pair for pair in zip(wanted, found, strict=True) if pair[0] != pair[1])
    if not (isinstance(due, TileType) and isinstance(given, TileType)):
        return None
    if due.dtype != given.dtype:
        return f"convert with `cast(x, dtype={due.dtype.short})`"
    if due.size == given.size:
        return f"write `reshape(x, shape={list(due.shape)})`"
    return f"a carried tile keeps the shape that it starts with, as in `full(0) : {given}`" if given.shape else None
