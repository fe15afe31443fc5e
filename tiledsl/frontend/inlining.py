"""A kernel that calls a kernel. The callee's grids, scratch arrays and asserts become the caller's."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

from tiledsl.diagnostics import Code
from tiledsl.frontend.arrays import Array
from tiledsl.frontend.checks import require
from tiledsl.frontend.context import ACTIVE, constant, current, fail
from tiledsl.frontend.operands import converted, describe
from tiledsl.frontend.pytrees import leaves, with_leaves
from tiledsl.frontend.rewrite import rewritten
from tiledsl.frontend.tiles import Symbol, Tile
from tiledsl.ir.dtypes import bool_, float32, float64, int64
from tiledsl.ir.types import ArrayType, TileType

Declared = Mapping[str, ArrayType | TileType]


def is_traced_call(args: object) -> bool:
    return ACTIVE.get() is not None and any(isinstance(leaf, Symbol) for leaf in leaves(args))


def symbolic(values: Mapping[str, Any], constants: Collection[str], declared: Declared) -> dict[str, Any]:
    """The arguments as the callee would get them from a launch: constants as numbers, and other numbers as scalars."""
    sizes: dict[str, Tile] = {}
    found = {}
    for name, value in values.items():
        convert: Callable[[Any], Any] = _constant if name in constants else _argument
        found[name] = value = with_leaves(value, list(map(convert, leaves(value))))
        if isinstance(wanted := declared.get(name), TileType) and isinstance(value, Tile):
            found[name] = Tile(converted(value, wanted.dtype))
        elif wanted:
            if not isinstance(value, Array) or (value.dtype, value.ndim) != (wanted.dtype, wanted.rank):
                raise fail(Code.ARGUMENTS, f"`{name}` must be {wanted}, found {describe(value)}")
            for size, given in zip(wanted.shape, value.shape, strict=True):
                due = sizes.setdefault(size, given) if isinstance(size, str) else size
                require((given == due).ir, f"`{name}` is {wanted}")
    return found


def _constant(value: Any) -> Any:
    return operator.index(value) if isinstance(value, Tile) else value


def _argument(value: Any) -> Any:
    if type(value) is float:
        return Tile(constant(value, float32), double=constant(value, float64))
    return Tile(constant(value, bool_ if type(value) is bool else int64)) if type(value) in (bool, int) else value


def inline(function: Any, values: Mapping[str, Any]) -> None:
    trace = current()
    if trace.within("grid", "role"):
        help = "mark a helper `@tile.function`, not `@tile.kernel`"
        raise fail(Code.STRUCTURE, "a kernel can be called only outside the caller's grids", help)
    call = inspect.signature(function).bind_partial()
    call.arguments.update(values)
    outer, trace.entered = trace.entered, len(trace.scopes)
    try:
        if rewritten(inspect.unwrap(function))(*call.args, **call.kwargs) is not None:
            raise fail(Code.STRUCTURE, "a kernel returns nothing", "write the result to an array argument")
    finally:
        trace.entered = outer
