"""A launch description as JSON: `{"format": "tiledsl launch", "version": 1, "description": {...}}`.

A record is an object with its `kind` and those of its fields that differ from their defaults, so a field with a default
can be added without a new version; an older tiledsl then refuses just the files that use it. A step of an expression
is a list: `["size", "i64", "a", 0]`.
"""

from __future__ import annotations

import dataclasses
import json
import math
import types
import typing
from typing import Any

from tiledsl.diagnostics import Code, Error, Location, error
from tiledsl.export.consistency import Malformed, check_description, need
from tiledsl.ir import launch
from tiledsl.ir.dtypes import BY_SHORT_NAME, DType
from tiledsl.ir.launch import LaunchDescription, Step
from tiledsl.ir.types import ArrayType, TileType

FORMAT, VERSION = "tiledsl launch", 1
_KINDS: dict[Any, str] = {
    LaunchDescription: "description",
    launch.Interface: "interface",
    launch.Argument: "argument",
    launch.Check: "check",
    launch.Workspace: "workspace",
    launch.Launch: "launch",
    launch.Repeat: "repeat",
    launch.ScalarParameter: "scalar",
    launch.AddressParameter: "address",
    launch.TensorMapParameter: "tensor map",
    ArrayType: "array",
    TileType: "number",
    Location: "location",
}
_NOT_FINITE = ("inf", "-inf", "nan", "-nan")


def dumps(description: LaunchDescription) -> str:
    document = {"format": FORMAT, "version": VERSION, "description": _written(description)}
    return json.dumps(document, allow_nan=False, separators=(",", ":"))


def _written(value: Any) -> Any:
    if isinstance(value, DType):
        return value.short
    if isinstance(value, Step):
        return [value.name, value.dtype.short, *map(_written, value.inputs)]
    if isinstance(value, tuple):
        return list(map(_written, value))
    if isinstance(value, float) and not math.isfinite(value):
        return "-" * (math.copysign(1, value) < 0) + repr(abs(value))
    if not dataclasses.is_dataclass(value):
        return value
    fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
    return {"kind": _KINDS[type(value)]} | {f.name: _written(item) for f, item in fields if item != f.default}


def loads(text: str | bytes, file: str) -> LaunchDescription:
    try:
        document = json.loads(text)
        need(isinstance(document, dict) and document.get("format") == FORMAT, f'its `format` is not "{FORMAT}"')
        version = document.get("version")
        need(type(version) is int and version >= 1, "its `version` is not an integer from 1")
        if version > VERSION:
            raise _too_new(f"`{file}` is in version {version} of the format, and this tiledsl reads version {VERSION}")
        need(document.keys() == {"format", "version", "description"}, "it has other keys than it should")
        description: LaunchDescription = _read(document["description"], LaunchDescription, "description", file)
        check_description(description)
    except (Malformed, ValueError, RecursionError) as fault:
        raise error(Code.SYNTAX, f"the launch description of `{file}` is wrong: {fault}") from None
    return description


def _too_new(message: str) -> Error:
    return error(Code.FORMAT_VERSION, message, help="upgrade tiledsl, or compile the kernel again")


def _read(value: Any, hint: Any, path: str, file: str) -> Any:
    if typing.get_origin(hint) is tuple and isinstance(value, list):
        return tuple(_read(item, hint.__args__[0], f"{path}[{number}]", file) for number, item in enumerate(value))
    for option in typing.get_args(hint) if typing.get_origin(hint) in (types.UnionType, typing.Union) else [hint]:
        if type(value) is option:
            return value
        if option is DType and isinstance(value, str) and value in BY_SHORT_NAME:
            return BY_SHORT_NAME[value]
        if option is Step and isinstance(value, list) and len(value) > 1:
            name, dtype, inputs = _read(value[0], str, path, file), _read(value[1], DType, path, file), value[2:]
            is_float = name == "constant" and dtype.is_float
            return Step(name, dtype, tuple(float(x) if is_float and x in _NOT_FINITE else x for x in inputs))
        if option in _KINDS and isinstance(value, dict) and value.get("kind") == _KINDS[option]:
            return _record(value, option, path, file)
    raise Malformed(f"`{path}` cannot be {json.dumps(value)[:40]}")


def _record(members: dict[str, Any], kind: Any, path: str, file: str) -> Any:
    hints = typing.get_type_hints(kind)
    for name in members.keys() - {"kind", *hints}:
        raise _too_new(f"`{file}` uses `{path}.{name[:40]}`, which this tiledsl does not know")
    for field in dataclasses.fields(kind):
        need(field.name in members or field.default is not dataclasses.MISSING, f"`{path}` lacks `{field.name}`")
    return kind(
        **{name: _read(members[name], hints[name], f"{path}.{name}", file) for name in hints if name in members}
    )
