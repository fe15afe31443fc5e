"""Layout conversion and other rearrangements of a tile: by renaming registers, by shuffles, or in shared scratch."""

from __future__ import annotations

import math

import numpy as np

from tiledsl.codegen_ptx import elements
from tiledsl.codegen_ptx.context import Context, lowers, runs, shifted
from tiledsl.codegen_ptx.emitter import Reg
from tiledsl.codegen_ptx.shared_scratch import staged_in_scratch
from tiledsl.ir.nodes import Op, Value
from tiledsl.ir.table import is_rearrangement
from tiledsl.ir.types import Shape, SharedType
from tiledsl.passes.analysis.layout_conversion import Move, coordinates_of, flatten, holder, moves_of, route
from tiledsl.targets import VECTOR_BYTES


@lowers(*is_rearrangement)
def _move(context: Context, op: Op) -> None:
    if isinstance(op.result.type, SharedType):
        return
    if not op.operands[0].shape:
        context[op.result] = context[op.operands[0]] * (op.result.layout.register_count if op.result.layout else 1)
        return
    moves = moves_of(op, context.role.warps)
    result: list[Reg | None] = [None] * moves[0].result.register_count
    for source, move in zip(op.operands, moves, strict=True):
        corner = context.corner(move.result, len(move.result_shape))
        offsets = move.result.offsets(len(move.result_shape))
        way = route(move)
        if way.reach == "warps":
            moved = _through_shared(context, source, move)
        else:
            moved = {n: context[source][register] for n, register in enumerate(way.registers) if register is not None}
        for number, element in moved.items():
            if way.reach == "lanes":
                lane = holder(move.source.lanes, _origin(context, move, corner, offsets[number]), context.role.lane)
                element = elements.shuffle("idx", element, lane)
            if (earlier := result[number]) is not None:  # Of the operands of a concatenation, the last to start wins.
                position = _origin(context, move, corner, offsets[number])[op.attrs["axis"]]
                element = context.code.select(position >= 0, element, earlier)
            result[number] = element
    padding = elements.constant(context.code, 0, op.result.dtype)
    context[op.result] = [padding if element is None else element for element in result]


def _origin(context: Context, move: Move, corner: list[Reg], offset: Shape) -> list[Reg]:
    """The coordinates in the source of this thread's element of the result at `offset`."""
    return [context.code.integer(each) for each in move.origin(shifted(corner, offset))]


def _through_shared(context: Context, source: Value, move: Move) -> dict[int, Reg]:
    rank, dtype = len(move.result_shape), source.dtype
    every = coordinates_of(move.result, rank)
    origins = move.origin(every)
    full = (move.result.warp_count, 32, move.result.register_count)
    positions = np.broadcast_to(flatten(origins, source.shape), full)
    outside = [np.broadcast_to((c < 0) | (c >= size), full) for c, size in zip(origins, source.shape, strict=True)]
    dim, count = _vector(move, dtype.itemsize)
    corner, inside = context.corner(move.result, rank), context.inside(move.result, move.result_shape)
    groups = [
        (offset, numbers)
        for offset, numbers in runs(move.result, rank, dim, count)
        if route(move).registers[numbers[0]] is not None
    ]
    found: dict[int, Reg] = {}
    needed = range(max(int(positions.min()), 0), min(int(positions.max()) + 1, math.prod(source.shape)))
    for held, place in staged_in_scratch(context, source, needed):
        for offset, numbers in groups:
            wanted = positions[:, :, numbers[0]]
            if not ((wanted >= held.start) & (wanted < held.stop)).any():
                continue
            origin = _origin(context, move, corner, offset)
            address, valid = place(flatten(origin, source.shape))
            for coordinate, size, beyond in zip(origin, source.shape, outside, strict=True):
                if beyond[:, :, numbers[0]].any():
                    valid &= (coordinate >= 0) & (coordinate < size)
            earlier = [found[number] for number in numbers if number in found]
            run = elements.load("shared", address, count, dtype, valid & inside[numbers[0]], earlier)
            found.update(zip(numbers, run, strict=True))
    return found


def _vector(move: Move, itemsize: int) -> tuple[int | None, int]:
    """The result's dimension along which elements are neighbours in the source, and how many one load can take."""
    if not move.result_shape or (move.dims is not None and move.steps[-1] != 1):
        return None, 1
    dim = len(move.result_shape) - 1 if move.dims is None else move.dims[-1]
    sizes = (move.result.run_length(dim), move.result_shape[dim], move.source_shape[-1], *move.starts[-1:])
    return dim, math.gcd(VECTOR_BYTES // itemsize, *sizes)


@lowers("take")
def _take(context: Context, op: Op) -> None:
    (source, indices), axis, code = op.operands, op.attrs["axis"], context.code
    layout, shape, size = context.layout(op.result), op.result.shape, source.shape[op.attrs["axis"]]
    corner, wanted = context.corner(layout, len(shape)), []
    for offset, index, inside in zip(
        layout.offsets(len(shape)), context[indices], context.inside(layout, shape), strict=True
    ):
        index = index.resize("i64", signed=indices.dtype.kind == "int")
        if indices.dtype.kind == "int":
            index = code.select(index < 0, index + size, index)
        origin = shifted(corner, offset)
        origin[axis] = index.resize("i32")
        wanted.append((flatten(origin, source.shape), inside & (index >= 0) & (index < size)))
    result = [elements.constant(code, 0, source.dtype)] * layout.register_count
    for _, place in staged_in_scratch(context, source):
        for number, (position, valid) in enumerate(wanted):
            address, held = place(position)
            (result[number],) = elements.load("shared", address, 1, source.dtype, held & valid, [result[number]])
    context[op.result] = result
