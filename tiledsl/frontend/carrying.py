"""The types and names of the values that variables carry out of a run-time branch or around a run-time loop."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tiledsl.frontend.context import Unassigned, Variable, constant, current
from tiledsl.frontend.operands import (
    as_operand,
    common_dtype,
    converted,
    dtype_of,
    expanded,
    has_double,
    holds,
    is_weak,
    kind_of,
)
from tiledsl.frontend.pytrees import leaves
from tiledsl.frontend.ranges import Span
from tiledsl.frontend.schedules import Future, Slot, Token
from tiledsl.frontend.tiles import Symbol, Tile
from tiledsl.ir import dtypes
from tiledsl.ir.nodes import Number, Value
from tiledsl.ir.types import CARRIABLE, FutureType, SlotType, TileType, TokenType, Type

_SYMBOLS: dict[type, type[Symbol]] = {FutureType: Future, SlotType: Slot, TokenType: Token}


@dataclass(frozen=True)
class Form:
    """The IR type in which one leaf of a variable crosses a branch or a loop, and how to wrap it again."""

    type: Type
    weak: bool = False
    double: bool = False
    """Whether it is a float32 scalar that is carried as its `Tile._double`."""

    def wrap(self, value: Value) -> Symbol:
        if self.double:
            return Tile(converted(Tile(value), dtypes.float32), self.weak, value)
        return Tile(value, self.weak) if isinstance(self.type, TileType) else _SYMBOLS[type(self.type)](value)

    def value_of(self, leaf: Any) -> Value:
        if isinstance(self.type, TileType):
            leaf = Tile(expanded(converted(as_operand(leaf), self.type.dtype), self.type.shape))
        return current().check_visible(leaf.ir)

    def placeholder(self) -> Value:
        """A value for a path on which nothing will read it."""
        assert isinstance(self.type, TileType)
        return expanded(constant(0, self.type.dtype), self.type.shape)


def form_of(leaf: object) -> Form | None:
    return _keeping_double(_plain_form(leaf), leaf)


def _keeping_double(form: Form | None, *leaves: object) -> Form | None:
    if form and form.type == TileType(dtypes.float32) and all(has_double(as_operand(leaf)) for leaf in leaves):
        return Form(TileType(dtypes.float64), form.weak, double=True)
    return form


def _plain_form(leaf: object) -> Form | None:
    if isinstance(leaf, Symbol):
        carriable = isinstance(leaf.ir.type, CARRIABLE)
        return Form(leaf.ir.type, isinstance(leaf, Tile) and leaf.weak) if carriable else None
    if isinstance(leaf, Number | np.number | np.bool_):
        operand = as_operand(leaf)
        return Form(TileType(dtype_of(operand)), is_weak(operand))
    return None


def common_form(a: object, b: object, promote: bool = False) -> Form | None:
    """None if two leaves cannot share a variable. With `promote`, the wider of two dtypes of one kind serves both."""
    first, second = _plain_form(a), _plain_form(b)
    if not (first and second):
        return None
    if not (isinstance(first.type, TileType) and isinstance(second.type, TileType)):
        return first if first == second else None
    found = _common_tile(first.type, first.weak, second.type, second.weak)
    if not found and promote and first.type.shape == second.type.shape:
        found = Form(TileType(common_dtype([as_operand(a), as_operand(b)]), first.type.shape))
    if found and isinstance(found.type, TileType):
        dtype = found.type.dtype
        fits = all(holds(dtype, leaf) for leaf in (a, b) if isinstance(leaf, Number))
        return _keeping_double(found, a, b) if fits else None
    return None


def _common_tile(a: TileType, a_weak: bool, b: TileType, b_weak: bool) -> Form | None:
    if a_weak and b_weak:
        return Form(max(a, b, key=lambda tile: kind_of(tile.dtype)), weak=True)
    if not (a_weak or b_weak):
        return Form(a) if a == b else None
    weak, strong = (a, b) if a_weak else (b, a)
    if kind_of(weak.dtype) <= kind_of(strong.dtype):
        return Form(strong)
    return Form(weak, weak=True) if strong == TileType(dtypes.bool_) else None


def escaping_forms(tree: object) -> list[Form | None] | None:
    """For each leaf, the form in which it leaves the ended region that made it, or None if it is still visible.

    The result is None if `tree` is unassigned, or if such a leaf is not a tile.
    """
    local = [x if isinstance(x, Symbol) and not current().sees(x.ir) else None for x in leaves(tree)]
    if isinstance(tree, Unassigned) or not all(isinstance(leaf, Tile | None) for leaf in local):
        return None
    return list(map(form_of, local))


def label(variable: Variable) -> None:
    """Name the IR value that a variable holds after the variable, unless it has a name."""
    held = variable.get()
    symbol = held.start if isinstance(held, Span) else held
    if isinstance(symbol, Symbol) and variable.name.isidentifier() and symbol.ir.constant is None:
        symbol.ir.name = symbol.ir.name or variable.name
