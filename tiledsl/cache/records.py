"""The compiler's own records (IR, plans, diagnostics) as JSON, exactly, for one version of the compiler.

A list is a tag and then items: `("a", Location("f.py", 3))` is `["tuple", "a", ["tiledsl...:Location", "f.py", 3...]]`.
Records that compare by identity are numbered as they are met, and `["same", n]` names one again. Reading calls no
constructor, and makes only the dataclasses, named tuples and enumerations of the packages listed here.
"""

from __future__ import annotations

import base64
import dataclasses
import enum
import functools
import importlib
import math
import struct
from collections.abc import Sequence
from typing import Any

from tiledsl.ir.dtypes import BY_SHORT_NAME, DType

_PACKAGES = tuple(
    f"tiledsl.{name}." for name in ("ir", "diagnostics", "targets", "constraints", "passes", "codegen_ptx", "compiler")
)
_PLAIN = (type(None), bool, int, str)
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, list, set, frozenset)}


class Unstorable(Exception):
    """A value that has no form in JSON."""


def _is_record(kind: object) -> bool:
    if not isinstance(kind, type) or not f"{kind.__module__}.".startswith(_PACKAGES):
        return False
    return dataclasses.is_dataclass(kind) or issubclass(kind, enum.Enum | tuple)


@functools.cache
def _layout(kind: Any) -> tuple[str, tuple[str, ...], bool]:
    """A record's tag, its fields, and whether it compares by identity."""
    if not _is_record(kind):
        raise Unstorable(kind)
    names = getattr(kind, "_fields", None) or (
        ["value"] if issubclass(kind, enum.Enum) else [field.name for field in dataclasses.fields(kind)]
    )
    has_identity = dataclasses.is_dataclass(kind) and not kind.__dataclass_params__.eq  # type: ignore[union-attr]
    return f"{kind.__module__}:{kind.__name__}", tuple(names), has_identity


@functools.cache
def _record_called(tag: str) -> Any:
    module, _, name = tag.partition(":")
    if not f"{module}.".startswith(_PACKAGES) or not _is_record(kind := vars(importlib.import_module(module))[name]):
        raise Unstorable(tag)
    return kind


def encode(root: object, outside: Sequence[object] = ()) -> Any:
    """`outside` lists objects, such as functions, which are only referred to. `decode` needs the same list."""
    known: dict[int, Any] = {id(value): ["same", number] for number, value in enumerate(outside)}
    count = len(outside)

    def visit(value: Any) -> Any:
        nonlocal count
        kind: Any = type(value)
        if kind in _PLAIN:
            return value
        if found := known.get(id(value)):
            return found
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else ["float", struct.pack("<d", value).hex()]
        if kind is DType:
            return ["dtype", value.short]
        if kind is bytes:
            return ["bytes", base64.b64encode(value).decode()]
        if kind is range:
            return ["range", value.start, value.stop, value.step]
        if kind is dict:
            return ["dict", *(visit(part) for pair in value.items() for part in pair)]
        if kind in _COLLECTIONS.values():
            items = map(visit, value)
            return [kind.__name__, *(sorted(items, key=repr) if _is_plain_set(value) else items)]
        tag, names, has_identity = _layout(kind)
        if has_identity:
            known[id(value)], count = ["same", count], count + 1
        return [tag, *(visit(getattr(value, name)) for name in names)]

    try:
        return visit(root)
    except RecursionError:
        raise Unstorable(type(root)) from None


def _is_plain_set(value: object) -> bool:
    """A set is sorted, since its order differs between processes. Records are numbered as met, so cannot be."""
    return isinstance(value, set | frozenset) and all(type(item) in _PLAIN for item in value)


def decode(root: Any, outside: Sequence[object] = ()) -> Any:
    numbered = list(outside)

    def visit(data: Any) -> Any:
        if type(data) is not list:
            return data
        tag, *items = data
        match tag:
            case "same":
                return numbered[items[0]]
            case "float":
                return struct.unpack("<d", bytes.fromhex(items[0]))[0]
            case "dtype":
                return BY_SHORT_NAME[items[0]]
            case "bytes":
                return base64.b64decode(items[0])
            case "range":
                return range(*items)
            case "dict":
                parts = map(visit, items)
                return dict(zip(parts, parts, strict=True))
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](map(visit, items))
        kind = _record_called(tag)
        if issubclass(kind, enum.Enum):
            return kind(visit(items[0]))
        if issubclass(kind, tuple):
            return tuple.__new__(kind, map(visit, items))
        record, (_, names, has_identity) = object.__new__(kind), _layout(kind)
        if has_identity:
            numbered.append(record)
        for name, item in zip(names, items, strict=True):
            object.__setattr__(record, name, visit(item))
        return record

    return visit(root)
