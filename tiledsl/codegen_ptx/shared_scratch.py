"""Passing values between the warps of a role, through its scratch area in shared memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from tiledsl.codegen_ptx import elements
from tiledsl.codegen_ptx.context import Context, runs
from tiledsl.codegen_ptx.emitter import Reg
from tiledsl.ir.dtypes import DType
from tiledsl.ir.layouts import Layout
from tiledsl.ir.nodes import Value
from tiledsl.passes.allocation.shared_memory import SCRATCH_SKEW
from tiledsl.passes.analysis.layout_conversion import flatten
from tiledsl.targets import VECTOR_BYTES, WARP


def from_warps(context: Context, values: Sequence[tuple[Reg, DType]], warps: Sequence[Reg]) -> list[list[Reg]]:
    """For each value, what the same lane of each of `warps` holds."""
    (area, room), role = context.scratch_area(), context.role
    width = max(4, *(dtype.itemsize for _, dtype in values))
    row, found = role.warps * WARP * width, []
    for first in range(0, len(values), room // row):
        batch = list(enumerate(values[first : first + room // row]))
        mine = area + role.lane * width
        context.synchronise()
        for number, (value, dtype) in batch:
            elements.store("shared", mine + role.warp * (WARP * width) + number * row, [value], dtype)
        context.synchronise()
        for number, (_, dtype) in batch:
            places = (mine + warp * (WARP * width) + number * row for warp in warps)
            found.append([elements.load("shared", place, 1, dtype)[0] for place in places])
    return found


def along_axis(
    context: Context, values: Sequence[Reg], dtype: DType, layout: Layout, axis: int
) -> list[list[Reg]] | None:
    """A faster `from_warps` over all warps along `axis`, for values on which the lanes along it agree; or None.

    One of those lanes stores each value, beside the other warps', so that few wide loads fetch them all. That needs
    elements of at least 32 bits, and room for all of them at once.
    """
    (area, room), code = context.scratch_area(), context.code
    modes, mine = context.mode_values(layout), code.true
    place, sizes = code.integer(0), 1
    across = [(mode, value) for mode, value in modes[len(layout.lanes) :] if mode.dim == axis]
    for mode, value in across:
        place, sizes = place + value * sizes, sizes * mode.size
    count, group = sizes, code.integer(0)
    for number, (mode, value) in enumerate(modes):
        if mode.dim not in (axis, None):
            group, sizes = group + value * sizes, sizes * mode.size
        elif number < len(layout.lanes) or mode.dim is None:
            mine &= value.equals(0)
    if dtype.bits < 32 or len(values) * sizes * dtype.itemsize > room:
        return None
    rows = [area + (group + number * sizes) * dtype.itemsize for number in range(len(values))]
    context.synchronise()
    for row, value in zip(rows, values, strict=True):
        elements.store("shared", row + place * dtype.itemsize, [value], dtype, mine)
    context.synchronise()
    run = math.gcd(count, VECTOR_BYTES // dtype.itemsize)
    starts = range(0, count * dtype.itemsize, run * dtype.itemsize)
    return [[value for start in starts for value in elements.load("shared", row + start, run, dtype)] for row in rows]


Place = Callable[[Reg], tuple[Reg, Reg]]
"""From an element's row-major position to its address, and whether this round holds it."""


def staged_in_scratch(context: Context, tile: Value, wanted: range | None = None) -> Iterator[tuple[range, Place]]:
    """Put a tile's `wanted` positions in the scratch area, in as many rounds as it takes. Yields each round's."""
    (area, room), code = context.scratch_area(), context.code
    layout, shape, dtype, registers = context.layout(tile), tile.shape, tile.dtype, context[tile]
    per_round = room // (SCRATCH_SKEW + VECTOR_BYTES) * SCRATCH_SKEW // dtype.itemsize
    count = math.gcd(VECTOR_BYTES // dtype.itemsize, layout.run_length(len(shape) - 1), shape[-1])
    corner, size = flatten(context.corner(layout, len(shape)), shape), math.prod(shape)
    reach = flatten(layout.last_corner(len(shape)), shape)
    inside, owns = context.inside(layout, shape), context.owns(layout)
    wanted = range(size) if wanted is None else wanted
    for first in range(wanted.start // per_round * per_round, wanted.stop, per_round):
        low, high = max(first, wanted.start // count * count), min(first + per_round, wanted.stop)

        def place(position: Reg, first: int = first) -> tuple[Reg, Reg]:
            held = code.true if per_round >= size else (position >= first) & (position < first + per_round)
            offset = (position - first) * dtype.itemsize
            # The skew spreads a column over the banks, which avoids bank conflicts.
            return area + offset + offset // SCRATCH_SKEW * VECTOR_BYTES, held

        context.synchronise()
        for offset, numbers in runs(layout, len(shape), len(shape) - 1, count):
            if low - reach <= flatten(offset, shape) < high:
                address, held = place(corner + flatten(offset, shape))
                elements.store(
                    "shared", address, [registers[n] for n in numbers], dtype, held & owns & inside[numbers[0]]
                )
        context.synchronise()
        yield range(first, min(first + per_round, size)), place
