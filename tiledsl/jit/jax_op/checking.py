"""Checking a kernel's call while JAX traces it, when its arrays have only shapes and dtypes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tiledsl.diagnostics import Code, Error, error
from tiledsl.frontend.arguments import map_elements
from tiledsl.ir.dtypes import DType
from tiledsl.jit.choices import Choices
from tiledsl.jit.specialization import Request, Specialization, Specializations
from tiledsl.runtime.arrays import HOST, Array, row_major_strides
from tiledsl.runtime.device_array import DeviceArray
from tiledsl.semantics import numpy_dtype

_SPACING = 1 << 48
"""Between the made-up addresses, so that the arrays are aligned and apart."""


@dataclass(frozen=True)
class Abstract:
    """Stands for an array among a call's values."""

    shape: tuple[int, ...]
    dtype: DType
    is_input: bool


def check_call(specializations: Specializations, values: Mapping[str, Any]) -> Specialization:
    """A specialization that takes the call. Which one will run is settled later, on the device."""
    try:
        return _check(specializations, values, None)
    except Error as fault:
        scalars: list[str] = []
        try:
            _check(specializations, values, scalars)
        except Error:
            raise fault from fault.__cause__
    message = f"`{scalars[0]}` is a JAX array, but the kernel takes it as a number, which would mean waiting for it"
    advice = f"pass a Python number, as `static_argnums` keeps it, or have the kernel load it with `{scalars[0]}[()]`"
    raise error(Code.ARGUMENTS, message, help=advice)


def _check(specializations: Specializations, values: Mapping[str, Any], scalars: list[str] | None) -> Specialization:
    """With `scalars`, each 0-d input is taken for a number, and its name is added there."""
    addresses, source = itertools.count(_SPACING, _SPACING), specializations.source

    def stand_in(value: Any, name: str) -> object:
        if not isinstance(value, Abstract):
            return value
        if scalars is not None and value.is_input and not value.shape:
            scalars.append(name)
            return numpy_dtype(value.dtype).type(1).item()
        return DeviceArray(Array(next(addresses), value.dtype, value.shape, row_major_strides(value.shape), HOST))

    values = {n: x if n in source.binder.constants else map_elements(x, n, stand_in) for n, x in values.items()}
    request = Request(source, values)
    arguments, choices = request.arguments, Choices(specializations, values, request.arguments)
    accepted = (each.specialization for each in choices.combinations() if each.specialization.accepts(arguments))
    found = (choices.options and (choices.any_accepted() or next(accepted, None))) or specializations.get(request)
    found.checker(arguments)(arguments)
    return found
