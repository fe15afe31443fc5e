"""From a launch description and a call's arguments to what a launch is given, on a GPU or in the emulator."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tiledsl.ir.launch import AddressParameter, Launch, Parameter, ScalarParameter, TensorMapParameter, Workspace
from tiledsl.runtime.arrays import MAX_MAP_STRIDE_BYTES, Arguments, Array
from tiledsl.runtime.formulas import bit_pattern, evaluate, reads_scalars, specialise
from tiledsl.targets import VECTOR_BYTES

MAX_BLOCKS = (1 << 31) - 1


class MapLayout(NamedTuple):
    """All of a tensor map but its address. Everything goes innermost first."""

    element: str
    """The short name of a dtype: unsigned, unless floats are to be added. Integers add alike with or without a sign."""
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, for every dimension but the first."""
    box: tuple[int, ...]
    swizzle: int


Addresses = Mapping[str, int]
"""Where each array and workspace is, for the machine that runs the launch."""

MapEncoder = Callable[[int, MapLayout], object]
"""Makes a tensor map. An address of 0 stands for an array without elements."""


def parameter_bytes(parameter: ScalarParameter | AddressParameter) -> int:
    return parameter.value[-1].dtype.itemsize if isinstance(parameter, ScalarParameter) else 8


def workspace_bytes(workspace: Workspace, arguments: Arguments) -> int:
    return math.prod(max(evaluate(size, arguments), 0) for size in workspace.sizes) * workspace.dtype.itemsize


def map_layout(parameter: TensorMapParameter, arguments: Arguments) -> MapLayout:
    array: Array = arguments[parameter.array]
    extents = tuple(max(evaluate(extent, arguments), 1) for extent in parameter.extents)
    strides = [array.dtype.itemsize]
    for axis, inner_extent in zip(parameter.axes[1:], extents, strict=False):
        if array.shape[axis] > 1:
            strides.append(array.strides[axis] * array.dtype.itemsize)
        else:
            # No step is ever taken along this axis, but the driver checks its stride like any other.
            packed = -(-strides[-1] * inner_extent // VECTOR_BYTES) * VECTOR_BYTES
            strides.append(min(packed, MAX_MAP_STRIDE_BYTES - VECTOR_BYTES))
    element = array.dtype.short if parameter.adds and array.dtype.is_float else f"u{8 * array.dtype.itemsize}"
    return MapLayout(element, extents, tuple(strides[1:]), parameter.box, parameter.swizzle)


def _getter(parameter: Parameter, first: Arguments, encode: MapEncoder) -> Callable[[Arguments, Addresses], object]:
    if isinstance(parameter, ScalarParameter):
        dtype, value = parameter.value[-1].dtype, specialise(parameter.value, first)
        if reads_scalars(parameter.value):
            return lambda arguments, _: bit_pattern(value(arguments), dtype)
        bits = bit_pattern(value(first), dtype)
        return lambda _, __: bits
    name = parameter.array
    if isinstance(parameter, AddressParameter):
        return lambda _, addresses: addresses[name]
    empty = first[name].is_empty
    if any(map(reads_scalars, parameter.extents)):
        return lambda arguments, addresses: encode(0 if empty else addresses[name], map_layout(parameter, arguments))
    layout = map_layout(parameter, first)
    return lambda _, addresses: encode(0 if empty else addresses[name], layout)


class BoundLaunch:
    """One launch, with everything worked out that depends only on the shapes and strides of a call's arrays."""

    def __init__(self, launch: Launch, arguments: Arguments, sm_count: int, encode: MapEncoder) -> None:
        self.launch = launch
        most = min(launch.resident * sm_count or MAX_BLOCKS, MAX_BLOCKS)
        self._limit = max(most // launch.cluster, 1) * launch.cluster
        self._counts = [specialise(count, arguments) for count in launch.grid]
        self._blocks = None if any(map(reads_scalars, launch.grid)) else self._count_blocks(arguments)
        self._getters = [_getter(parameter, arguments, encode) for parameter in launch.parameters]

    def _count_blocks(self, arguments: Arguments) -> int:
        return int(min(math.prod(max(count(arguments), 0) for count in self._counts), self._limit))

    def blocks(self, arguments: Arguments) -> int:
        return self._count_blocks(arguments) if self._blocks is None else self._blocks

    def values(self, arguments: Arguments, addresses: Addresses) -> list[object]:
        """For each parameter, a tensor map, or its bytes as an unsigned integer."""
        return [get(arguments, addresses) for get in self._getters]
