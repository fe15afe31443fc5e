"""Arrays without memory, for which a formula can be planned and compiled but never run."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from tiledsl.integrations.arrays import dtype_of, strides_of
from tiledsl.integrations.checks import argument_error, check_array
from tiledsl.ir.dtypes import DType
from tiledsl.ir.text import parse_signature
from tiledsl.ir.types import ArrayType
from tiledsl.runtime.arrays import HOST, Array, row_major_strides
from tiledsl.runtime.device_array import DeviceArray
from tiledsl.runtime.interop import is_jax_tracer, is_tensor, is_wrapper, read_array

NAMED_SIZE = 4096
"""What a name in a description stands for."""
_SPACING = 2**48
_numbers = itertools.count()


def at_new_address(dtype: DType, shape: Sequence[int], strides: Sequence[int], device: int) -> DeviceArray:
    """So that it overlaps no other."""
    return DeviceArray(Array((1 + next(_numbers) % 4096) * _SPACING, dtype, tuple(shape), tuple(strides), device))


def stand_in(shape: Sequence[int], dtype: DType, beside: DeviceArray | None = None) -> DeviceArray:
    return at_new_address(dtype, shape, row_major_strides(shape), beside._array.device if beside else HOST)


def is_description(value: object) -> bool:
    return isinstance(value, ArrayType) or (isinstance(value, str) and value.endswith("]") and "[" in value)


def shape_for(described: ArrayType, sizes: Mapping[str, int]) -> list[int]:
    return [size if isinstance(size, int) else sizes.get(size or "", NAMED_SIZE) for size in described.shape]


def stand_in_for(value: Any, name: str) -> DeviceArray:
    """For an array of any kind, a traced one included, or for a description such as "bf16[8,128]"."""
    if is_description(value):
        found = parse_signature(value) if isinstance(value, str) else [value]
        if len(found) != 1 or not isinstance(described := found[0], ArrayType):
            raise argument_error(f"`{name}` must describe one array, found {value!r}")
        return stand_in(shape_for(described, {}), described.dtype)
    check_array(name, value)
    if is_jax_tracer(value) or (is_tensor(value) and (is_wrapper(value) or value.is_meta)):
        device = value.device.index or 0 if getattr(value, "is_cuda", False) else HOST
        return at_new_address(dtype_of(value), value.shape, strides_of(value), device)
    array = read_array(value, name)
    assert array
    return DeviceArray(array)
