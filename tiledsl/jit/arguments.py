"""Sorting the values of a call into arrays, scalars and constants.

The result is a key that is equal for two calls only if one prepared launcher serves both:
they differ at most in the addresses of their arrays and the values of their scalars.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Hashable, Mapping, Set
from typing import Any, NamedTuple

import numpy as np

from tiledsl.diagnostics import Code, Error, error
from tiledsl.frontend import Choice, element_name
from tiledsl.ir import dtypes
from tiledsl.ir.types import ArrayType, TileType
from tiledsl.jit import options
from tiledsl.runtime.arrays import Array
from tiledsl.runtime.interop import read_array, reader_for
from tiledsl.semantics import as_array
from tiledsl.targets import VECTOR_BYTES

Declared = ArrayType | TileType
SCALARS = (int, float, np.generic)
PLAIN = frozenset((int, bool, str, bytes, type(None)))


def constant_key(value: Any, name: str) -> tuple[Any, ...]:
    """Tells constants apart as a kernel can: 1, 1.0 and True differ, as do 0.0 and -0.0, and a NaN equals itself."""
    kind = type(value)
    if kind in PLAIN:
        return kind, value
    if isinstance(value, np.generic):
        return kind, value.tobytes()
    if isinstance(value, float | complex):
        return kind, repr(value)
    if isinstance(value, tuple):
        return kind, *[constant_key(item, name) for item in value]
    if isinstance(value, frozenset):
        return kind, frozenset(constant_key(item, name) for item in value)
    if reader_for(value):
        raise error(Code.ARGUMENTS, f"`{name}` is a constant, but was given an array")
    if dataclasses.is_dataclass(kind):
        if kind.__dataclass_params__.frozen:  # type: ignore[attr-defined]
            return kind, *[constant_key(getattr(value, field.name), name) for field in dataclasses.fields(value)]
    elif isinstance(value, Hashable):
        return kind, value
    advice = "use a number, string, dtype, tuple, frozen dataclass or function"
    raise error(Code.ARGUMENTS, f"`{name}` is a constant, but holds a {kind.__name__}, which can change", help=advice)


def first_option(value: Any) -> Any:
    """Stands for a `tile.choice` where any option will do, as in the interpreter, which has no schedule."""
    return value.options[0] if isinstance(value, Choice) else value


def read_scalar(value: object, name: str, declared: Declared | None) -> tuple[Any, dtypes.DType] | None:
    """The number and dtype of a scalar argument. A Python number adopts a declared type of its kind or higher.

    Without one, a Python float is a float32 that is not rounded yet, since the kernel may take all its bits.
    """
    if isinstance(value, np.generic):
        dtype = dtypes.BY_NAME.get(value.dtype.name)
        return (value.item(), dtype) if dtype else None
    wanted = declared.dtype if isinstance(declared, TileType) else None
    if wanted and wanted.is_float and isinstance(value, int | float):
        return as_array(value, wanted).item(), wanted
    if isinstance(value, float):
        return float(value), dtypes.float32
    if isinstance(value, bool) and not (wanted and wanted.is_integer):
        return value, dtypes.bool_
    if not isinstance(value, int):
        return None
    dtype = wanted if wanted and wanted.is_integer else dtypes.int64
    low, high = dtype.limits
    if not low <= value <= high:
        shown = value if value.bit_length() < 256 else "too large"
        raise error(Code.ARGUMENTS, f"`{name}` is {shown}, which does not fit {dtype}")
    return int(value), dtype


def not_an_argument(value: object, name: str) -> Error:
    if isinstance(value, list):
        advice = "pass a tuple, or make it an array"
    elif isinstance(value, str) and "[" in value:
        advice = "a description stands for an array only in `kernel.compile`"
    else:
        advice = f"to pass it at compile time, annotate the parameter with `tile.Const[{type(value).__name__}]`"
    message = f"`{name}` must be an array, a number, a tuple of them or None, found {type(value).__name__}"
    return error(Code.ARGUMENTS, message, help=advice)


class _Slot(NamedTuple):
    name: str
    position: int
    """Among the call's positional values, then its keyword values, then the defaults."""
    constant: bool


class Binder:
    """Matches calls to a kernel's parameters. The matching depends only on the form of a call, so it is kept."""

    def __init__(
        self, name: str, signature: inspect.Signature, constants: Set[str], declared: Mapping[str, Declared]
    ) -> None:
        self.name, self.signature, self.constants, self.declared = name, signature, constants, declared
        self.parameters = dict(signature.parameters)
        self.defaults = {p.name: p.default for p in self.parameters.values() if p.default is not p.empty}
        self._default_values = tuple(self.defaults.values())
        self._forms: dict[tuple[object, ...], list[_Slot]] = {}

    def bind(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], fallback: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """A value for every parameter, in order."""
        parameters = self.parameters
        usage = f"the kernel is `{self.name}({', '.join(parameters)})`"
        try:
            given = self.signature.bind_partial(*args, **kwargs).arguments
        except TypeError as fault:
            most = sum(p.kind is not p.KEYWORD_ONLY for p in parameters.values())
            reason = (
                f"takes at most {most} arguments, found {len(args)}" if len(args) > most else f"was misused: {fault}"
            )
            if unknown := [keyword for keyword in kwargs if keyword not in parameters]:
                reason = f"has no parameter `{unknown[0]}`"
                if (option := unknown[0].removeprefix("num_")) in options.NAMES:
                    usage += f"; `{option}` is an option, as in `{self.name}.with_options({option}=...)`"
            raise error(Code.ARGUMENTS, f"`{self.name}` {reason}", help=usage) from None
        values = {**self.defaults, **(fallback or {}), **given}
        if missing := [f"`{name}`" for name in parameters if name not in values]:
            raise error(Code.ARGUMENTS, f"`{self.name}` was given nothing for {', '.join(missing)}", help=usage)
        return {name: values[name] for name in parameters}

    def slots(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[_Slot]:
        """Where each parameter is among `values`. Constants that are left to their defaults have none."""
        form = (len(args), *kwargs)
        if form not in self._forms:
            self._forms[form] = self._slots(len(args), tuple(kwargs))
        return self._forms[form]

    def values(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        return (*args, *kwargs.values(), *self._default_values)

    def _slots(self, count: int, keywords: tuple[str, ...]) -> list[_Slot]:
        given = count + len(keywords)
        defaults = {name: given + number for number, name in enumerate(self.defaults)}
        positions = self.bind(tuple(range(count)), {name: count + n for n, name in enumerate(keywords)}, defaults)
        slots = (_Slot(name, position, name in self.constants) for name, position in positions.items())
        return [slot for slot in slots if slot.position < given or not slot.constant]

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Hashable, Hashable], dict[str, Any]]:
        """The key of a call, with its layouts as its second half, and an `Array` or number for each IR parameter."""
        values = self.values(args, kwargs)
        key: list[object] = [len(args), *kwargs]
        arguments: dict[str, Any] = {}
        arrays: list[Array] = []
        for name, position, constant in self.slots(args, kwargs):
            value = values[position]
            key.append(constant_key(value, name) if constant else self._read(value, name, arguments, arrays))
        addresses = [array.address for array in arrays]
        if len(set(addresses)) < len(addresses):
            key.append(tuple(map(addresses.index, addresses)))
        return (tuple(key), tuple([(a.shape, a.strides, a.address % VECTOR_BYTES) for a in arrays])), arguments

    def _read(self, value: Any, name: str, arguments: dict[str, Any], arrays: list[Array]) -> object:
        if value is None:
            return None
        if isinstance(value, SCALARS):
            if scalar := read_scalar(value, name, self.declared.get(name)):
                arguments[name] = scalar[0]
                return scalar[1].name, isinstance(value, np.generic)
        elif isinstance(value, tuple):
            items = [self._read(item, element_name(name, n), arguments, arrays) for n, item in enumerate(value)]
            return type(value), tuple(items)
        elif array := read_array(value, name):
            arguments[name] = array
            arrays.append(array)
            return type(value), type(array.owner), array.dtype, array.device, array.writable, array.stream is None
        raise not_an_argument(value, name)
