"""Pytrees: nested tuples, lists, dicts and dataclasses, whose leaves run-time control flow carries one by one."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tiledsl.frontend.ranges import Span
from tiledsl.frontend.tiles import Symbol, Tile
from tiledsl.ir.dtypes import DType
from tiledsl.ir.nodes import Number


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
        return a._is_same(b) and not (isinstance(a, Tile) and isinstance(b, Tile) and a.weak != b.weak)
    plain = type(a) is type(b) and isinstance(a, Number | str | bytes | range | np.generic)
    return a is b or (plain and repr(a) == repr(b))
