"""Variables as tracing sees them, and the leaves of the tuples, lists, dicts and dataclasses that they hold."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CellType
from typing import Any

import numpy as np

from tiledsl.diagnostics import Code, Diagnostic
from tiledsl.frontend.context import current
from tiledsl.frontend.ranges import Span
from tiledsl.frontend.tiles import Symbol, Tile
from tiledsl.ir.dtypes import DType
from tiledsl.ir.nodes import Number


@dataclass(frozen=True)
class Unassigned:
    """What a variable without a value holds, with the error for reading it if tracing is what took the value away."""

    reason: Diagnostic | None = None


def unreadable(code: Code, message: str, help: str | None = None) -> Unassigned:
    return Unassigned(Diagnostic(code, message, current().locator.here(), help))


class Variable:
    """A Python variable, reached through its cell. The flags that stand for jumps are variables too."""

    __slots__ = ("_absent", "cell", "name")

    def __init__(self, name: str, cell: CellType) -> None:
        self.name = name
        self.cell = cell
        self._absent = Unassigned()

    def get(self) -> Any:
        try:
            return self.cell.cell_contents
        except ValueError:
            return self._absent

    def set(self, value: object) -> None:
        if not isinstance(value, Unassigned):
            self.cell.cell_contents = value
            return
        del self.cell.cell_contents
        self._absent = value
        current().unassigned[self.name] = value.reason

    def label(self) -> None:
        """Give its name to the value that it holds, unless that has one."""
        held = self.get()
        symbol = held.start if isinstance(held, Span) else held
        if isinstance(symbol, Symbol) and self.name.isidentifier() and symbol.ir.constant is None:
            symbol.ir.name = symbol.ir.name or self.name


def hidden_variables() -> list[Variable]:
    """The variables, of all functions being traced, that a nested function or `:=` may assign."""
    found = {id(variable.cell): variable for frame in current().frames for variable in frame.hidden}
    return list(found.values())


def _children(node: Any) -> list[Any] | None:
    if isinstance(node, tuple | list):
        return list(node)
    if isinstance(node, dict):
        return list(node.values())
    if dataclasses.is_dataclass(node) and not isinstance(node, type | DType):
        return [getattr(node, name) for name in _fields(node)]
    return None


def _fields(node: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(node) if not (isinstance(node, Span) and field.name == "size")]


def leaves(tree: object) -> list[Any]:
    children = _children(tree)
    return [tree] if children is None else [leaf for child in children for leaf in leaves(child)]


def same_structure(a: Any, b: Any) -> bool:
    ours, theirs = _children(a), _children(b)
    if ours is None or theirs is None:
        return ours is theirs
    if type(a) is not type(b) or len(ours) != len(theirs) or (isinstance(a, dict) and list(a) != list(b)):
        return False
    if isinstance(a, Span) and a.size != b.size:
        return False
    return all(map(same_structure, ours, theirs))


def with_leaves(tree: Any, replacements: Sequence[object]) -> Any:
    """A tree like `tree` that has other leaves. Parts whose leaves are the same objects are shared."""
    return _rebuilt(tree, iter(replacements))


def _rebuilt(tree: Any, replacements: Iterator[object]) -> Any:
    old = _children(tree)
    if old is None:
        return next(replacements)
    new = [_rebuilt(child, replacements) for child in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return tree
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))(new)
    result = copy.copy(tree)
    if isinstance(tree, dict):
        result.update(zip(tree, new, strict=True))
    else:
        for name, child in zip(_fields(tree), new, strict=True):
            object.__setattr__(result, name, child)
    return result


def same_leaf(a: object, b: object) -> bool:
    if isinstance(a, Symbol) and isinstance(b, Symbol):
        return a.ir is b.ir and not (isinstance(a, Tile) and isinstance(b, Tile) and a.weak != b.weak)
    plain = type(a) is type(b) and isinstance(a, Number | str | bytes | range | np.generic)
    return a is b or (plain and repr(a) == repr(b))
