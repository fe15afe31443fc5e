"""Packing any arguments into four lists that a schema can hold. Dynamo traces `pack`, so that is plain Python.

    (cap, (slopes, 30.0))   ->   [slopes], [], [30.0], ["tuple:2", "object:model:cap", "tuple:2", "tensor", "float"]

Saved programs of `torch.export` hold these words, so they must keep their meaning.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import MethodType
from typing import Any

import numpy as np

from tiledsl.jit.handles import object_of
from tiledsl.jit.torch_op.constants import guarded_handle

_SINGLETONS = {"None": None, "True": True, "False": False}


def pack(value: Any) -> tuple[list[Any], list[int], list[float], list[str]]:
    lists: tuple[list[Any], ...] = [], [], [], []
    _pack(value, *lists)
    return lists  # type: ignore[return-value]


def _pack(value: Any, tensors: list[Any], integers: list[Any], floats: list[Any], layout: list[str]) -> None:
    import torch

    if value is None or isinstance(value, bool):
        layout.append("None" if value is None else "True" if value else "False")
    elif isinstance(value, torch.Tensor):
        layout.append("tensor")
        tensors.append(value)
    elif isinstance(value, np.generic):
        layout.append(f"numpy:{value.dtype.name}")
        _pack(value.item(), tensors, integers, floats, layout)
    elif isinstance(value, (int, torch.SymInt)):
        layout.append("int")
        integers.append(value)
    elif isinstance(value, (float, torch.SymFloat)):
        layout.append("float")
        floats.append(value)
    elif isinstance(value, str):
        layout.append(f"str:{value}")
    elif isinstance(value, torch.dtype):
        layout.append(f"object:torch:{str(value)[6:]}")
    elif isinstance(value, MethodType):  # Each lookup makes a new one.
        layout.append(f"method:{guarded_handle(value.__func__)}")
        _pack(value.__self__, tensors, integers, floats, layout)
    elif isinstance(value, (tuple, list)):
        layout.append(f"tuple:{len(value)}" + (f":{guarded_handle(type(value))}" if hasattr(value, "_fields") else ""))
        for item in value:
            _pack(item, tensors, integers, floats, layout)
    else:
        layout.append(f"object:{guarded_handle(value)}")


def unpack(tensors: Sequence[Any], integers: Sequence[int], floats: Sequence[float], layout: Sequence[str]) -> Any:
    return _take(iter(layout), {"tensor": iter(tensors), "int": iter(integers), "float": iter(floats)})


def _take(words: Iterator[str], supplies: dict[str, Iterator[Any]]) -> Any:
    kind, _, rest = next(words).partition(":")
    if kind == "tuple":
        count, _, handle = rest.partition(":")
        items = [_take(words, supplies) for _ in range(int(count))]
        return object_of(handle)._make(items) if handle else tuple(items)
    if kind == "method":
        return MethodType(object_of(rest), _take(words, supplies))
    if kind == "numpy":
        return np.dtype(rest).type(_take(words, supplies))
    if kind in supplies:
        return next(supplies[kind])
    return object_of(rest) if kind == "object" else rest if kind == "str" else _SINGLETONS[kind]
