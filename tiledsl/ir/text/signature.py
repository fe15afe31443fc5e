"""Signatures: the types of a kernel's arguments, as in `"bf16[M,K], bf16[B,H,S,128], i64, f32"`."""

from __future__ import annotations

import re

from tiledsl.diagnostics import Code, Error, error
from tiledsl.ir import dtypes
from tiledsl.ir.limits import MAX_TILE_RANK
from tiledsl.ir.text.spelling import DTYPE_NAMES, NAME, suggestion
from tiledsl.ir.types import ArrayType, TileType, described_array

_DTYPES = DTYPE_NAMES | {"int": dtypes.int64, "float": dtypes.float32, "bool_": dtypes.bool_}
_ITEM = re.compile(r"(\w+)\s*(?:\[([^\[\]]*)\]\s*)?(?:,\s*|\Z)")
_EXAMPLE = 'a signature looks like "bf16[M,K], f32[K,128], i64"'


def parse_signature(text: str) -> list[ArrayType | TileType]:
    """One type for each item: an array as `described_array` means it, or a scalar."""
    types: list[ArrayType | TileType] = []
    text, position = text.strip(), 0
    while position < len(text):
        item = _ITEM.match(text, position)
        if not item:
            raise _fault(len(types), f"expected a type and then a comma, found {text[position : position + 40]!r}")
        name, sizes = item.groups()
        if name not in _DTYPES:
            raise _fault(len(types), f"there is no dtype `{name}`", suggestion(name, _DTYPES))
        dtype = _DTYPES[name]
        types.append(TileType(dtype) if sizes is None else described_array(dtype, _shape(len(types), sizes)))
        position = item.end()
    return types


def _shape(number: int, text: str) -> tuple[int | str, ...]:
    shape: list[int | str] = []
    for size in map(str.strip, text.split(",")) if text.strip() else ():
        if re.fullmatch("[0-9]{1,18}", size):
            shape.append(int(size))
        elif re.fullmatch(NAME, size):
            shape.append(size)
        else:
            raise _fault(number, f"a size is a name or a whole number of at most 18 digits, found {size[:40]!r}")
    if len(shape) > MAX_TILE_RANK:
        raise _fault(number, f"the array has {len(shape)} axes, and the limit is {MAX_TILE_RANK}")
    return tuple(shape)


def _fault(number: int, message: str, help: str | None = None) -> Error:
    return error(Code.SIGNATURE, f"item {number + 1} of the signature: {message}", help=help or _EXAMPLE)
