"""Schemas from annotations. Arguments that no schema can hold travel together, as the four lists of `packing.py`."""

from __future__ import annotations

import inspect
import json

PACKED = "Tensor[] tensors", "SymInt[] integers", "float[] floats", "str[] layout"
_TYPES = {"Tensor": "Tensor", "int": "SymInt", "float": "float", "bool": "bool", "str": "str"}
_TYPES |= {"int | Sequence[int]": "SymInt[]"}


def type_of(annotation: str) -> str | None:
    plain = annotation.removesuffix(" | None")
    return _TYPES[plain] + "?" * (plain != annotation) if plain in _TYPES else None


def spelled(parameter: inspect.Parameter) -> str | None:
    if not (kind := type_of(parameter.annotation)):
        return None
    if parameter.default is None:
        return f"{kind.removesuffix('?')}? {parameter.name}=None"
    default = json.dumps(parameter.default) if isinstance(parameter.default, str) else parameter.default
    return f"{kind} {parameter.name}" + ("" if default is parameter.empty else f"={default}")
