"""How far a rearrangement of a tile must move its elements: between registers, between lanes, or between warps.

`convert`, `reshape`, `transpose`, `slice` and `concatenate` all say which element of an operand each element of the
result is. The arithmetic here is written once for NumPy arrays, which classify a move by trying every thread, and for
the code generator's registers, which carry it out.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal

from tiledsl.ir.layouts import Layout, Mode, position
from tiledsl.ir.nodes import Op, Value
from tiledsl.ir.types import Shape
from tiledsl.targets import WARP

if TYPE_CHECKING:
    import numpy as np


def flatten(coordinates: Sequence[Any], shape: Shape) -> Any:
    return sum(c * math.prod(shape[dim + 1 :]) for dim, c in enumerate(coordinates))


@dataclass(frozen=True)
class Move:
    """Element `i` of the result is `source[starts + steps * i[dims]]`; with no `dims`, it is a reshape."""

    source: Layout
    source_shape: Shape
    result: Layout
    result_shape: Shape
    dims: tuple[int, ...] | None
    starts: Shape = ()
    steps: Shape = ()

    def origin(self, coordinates: Sequence[Any]) -> list[Any]:
        """Where an element of the result is in the source. It may be outside, in a concatenation."""
        if self.dims is None:
            flat, shape = flatten(coordinates, self.result_shape), self.source_shape
            return [flat // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape)]
        return [
            coordinates[d] * step + start for d, start, step in zip(self.dims, self.starts, self.steps, strict=True)
        ]


def layout_of(value: Value, warps: int) -> Layout:
    return value.layout or Layout.replicated(warps)


def moves_of(op: Op, warps: int) -> list[Move]:
    """One for each operand."""
    return moves_between(op, [layout_of(operand, warps) for operand in op.operands], layout_of(op.result, warps))


def conversion(shape: Shape, source: Layout, result: Layout) -> Move:
    return Move(source, shape, result, shape, tuple(range(len(shape))), (0,) * len(shape), (1,) * len(shape))


def moves_between(op: Op, sources: Sequence[Layout], result: Layout) -> list[Move]:
    moves, along = [], 0
    for operand, source in zip(op.operands, sources, strict=True):
        rank = len(operand.shape)
        dims: tuple[int, ...] | None = tuple(range(rank))
        starts, steps = op.attrs.get("starts", (0,) * rank), op.attrs.get("steps", (1,) * rank)
        if op.name == "reshape":
            dims = None
        elif op.name == "transpose":
            dims = tuple(op.attrs["axes"].index(dim) for dim in range(rank))
        elif op.name == "concatenate":
            starts = tuple(-along * (dim == op.attrs["axis"]) for dim in range(rank))
            along += operand.shape[op.attrs["axis"]]
        moves.append(Move(source, operand.shape, result, op.result.shape, dims, starts, steps))
    return moves


def holder(modes: Sequence[Mode], coordinates: Sequence[Any], own: Any) -> Any:
    """The register, lane or warp that holds an element. Among replicas, it is the one nearest to `own`."""
    number, weight = 0, 1
    for size, dim, stride in modes:
        number = (own // weight if dim is None else coordinates[dim] // stride) % size * weight + number
        weight *= size
    return number


@lru_cache(maxsize=256)
def coordinates_of(layout: Layout, rank: int) -> tuple[np.ndarray[Any, Any], ...]:
    """For each dimension, the coordinate of every element by warp, lane and register."""
    import numpy as np  # `tiledsl check` loads this module, and seldom needs NumPy.

    levels = (layout.warps, layout.warp_count), (layout.lanes, WARP), (layout.registers, layout.register_count)
    warps, lanes, registers = (
        np.array([position(modes, n, rank) for n in range(count)], np.int64).reshape(count, rank)
        for modes, count in levels
    )
    return tuple(warps[:, None, None, d] + lanes[None, :, None, d] + registers[None, None, :, d] for d in range(rank))


@dataclass(frozen=True)
class Route:
    reach: Literal["registers", "lanes", "warps"]
    registers: tuple[int | None, ...]
    """For each register of the result, the source's that it comes from, or None where it takes nothing."""


@lru_cache(maxsize=1024)
def route(move: Move) -> Route:
    import numpy as np

    full = (move.result.warp_count, WARP, move.result.register_count)
    coordinates = coordinates_of(move.result, len(move.result_shape))
    origin = move.origin(coordinates)
    wanted = np.ones(full, bool)
    for values, size in zip((*coordinates, *origin), (*move.result_shape, *move.source_shape), strict=True):
        wanted &= (values >= 0) & (values < size)
    warp, lane = np.arange(full[0])[:, None, None], np.arange(WARP)[None, :, None]
    register = np.broadcast_to(holder(move.source.registers, origin, 0), full)
    highest = np.where(wanted, register, -1).max(axis=(0, 1))
    registers = tuple(int(number) if number >= 0 else None for number in highest)
    if (wanted & ((register != highest) | (holder(move.source.warps, origin, warp) != warp))).any():
        return Route("warps", registers)
    return Route(
        "lanes" if (wanted & (holder(move.source.lanes, origin, lane) != lane)).any() else "registers", registers
    )
