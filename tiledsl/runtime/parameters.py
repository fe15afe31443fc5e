"""From a launch description and a call's arguments to what a launch is given, on a GPU or in the emulator."""

from __future__ import annotations

import math
from typing import NamedTuple

from tiledsl.ir.launch import MAX_MAP_STRIDE_BYTES, OFFSET_EXTENT, OFFSET_STRIDES, Launch, TensorMapParameter, Workspace
from tiledsl.runtime.arrays import Arguments, Array
from tiledsl.runtime.driver import Device
from tiledsl.runtime.expressions import evaluate
from tiledsl.runtime.occupancy import clusters_at_once
from tiledsl.targets import VECTOR_BYTES

MAX_BLOCKS = (1 << 31) - 1
BACKED_BYTES, BACKED_FLAG = 128 << 10, 1 << 21


class MapLayout(NamedTuple):
    """All of a tensor map but its address. Everything goes innermost first."""

    element: str
    """The short name of a dtype: unsigned, unless floats are to be added. Integers add alike with or without a sign."""
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, for every dimension but the first."""
    box: tuple[int, ...]
    swizzle: int
    steps: tuple[int, ...]
    corners: tuple[int, ...]


def workspace_bytes(workspace: Workspace, arguments: Arguments) -> int:
    return math.prod(max(evaluate(size, arguments), 0) for size in workspace.sizes) * workspace.dtype.itemsize


def map_layout(parameter: TensorMapParameter, arguments: Arguments) -> MapLayout:
    array: Array = arguments[parameter.array]
    extents = tuple(max(evaluate(extent, arguments), 1) for extent in parameter.extents)
    dtype = parameter.view or array.dtype
    strides = [dtype.itemsize, *(evaluate(stride, arguments) for stride in parameter.strides)]
    for axis, inner_extent in zip(parameter.axes[len(strides) :], extents, strict=False):
        if array.shape[axis] > 1:
            strides.append(array.strides[axis] * array.dtype.itemsize)
        elif parameter.offset:
            strides.append(OFFSET_STRIDES[0])
        else:
            # No step is ever taken along this axis, but the driver checks its stride like any other.
            packed = -(-strides[-1] * inner_extent // VECTOR_BYTES) * VECTOR_BYTES
            strides.append(min(packed, MAX_MAP_STRIDE_BYTES - VECTOR_BYTES))
    element = dtype.short if parameter.adds and dtype.is_float else f"u{8 * dtype.itemsize}"
    box = parameter.box
    if parameter.offset:
        extents, strides, box = (*extents, OFFSET_EXTENT, OFFSET_EXTENT), [*strides, *OFFSET_STRIDES], (*box, 1, 1)
    steps, corners = parameter.steps or (1,) * len(extents), tuple(evaluate(n, arguments) for n in parameter.corners)
    return MapLayout(element, extents, tuple(strides[1:]), box, parameter.swizzle, steps, corners)


def misjudges_maps(capability: tuple[int, int]) -> bool:
    """Whether the driver may promise TMA `BACKED_BYTES` of memory from a map's start, where there is less.

    On Blackwell it does so for maps that are not dense, and a copy then faults now and then. NVIDIA's remedy, in the
    notes of driver 595.71.05, is to clear `BACKED_FLAG` in the map's second 64-bit word.
    """
    return 10 <= capability[0] <= 12


def most_blocks(launch: Launch, device: Device) -> int:
    """A persistent cluster that cannot start with the others would run alone after them."""
    at_once = clusters_at_once(device, launch.cluster, launch.resident) * launch.cluster if launch.resident else 0
    most = min(at_once or MAX_BLOCKS, MAX_BLOCKS)
    return max(most // launch.cluster, 1) * launch.cluster


def block_count(launch: Launch, arguments: Arguments, device: Device) -> int:
    return int(
        min(math.prod([max(evaluate(count, arguments), 0) for count in launch.grid]), most_blocks(launch, device))
    )
