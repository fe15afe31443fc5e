"""The tile scheduler's rasterization: an order of the grid in which blocks that run together share data in L2."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

from tiledsl.diagnostics import Code, error
from tiledsl.integers import round_up
from tiledsl.ir.control_flow import controls
from tiledsl.ir.nodes import KernelIR, Traversal, Value, tile_bytes
from tiledsl.ir.table import is_atomic, is_mma, is_serial_loop, writes_global
from tiledsl.passes.analysis.def_use import Uses, position_sources
from tiledsl.passes.analysis.references import Reference, access_target
from tiledsl.targets import Target

_UNEVEN_BAND = 8
_NEGLIGIBLE = 32
_WAVES = 4
_BYTES_IN_A_START = 4096
"""What memory moves in the time that the GPU takes to start a block."""
_RISING = ("add", "minimum", "maximum", "cast")


def choose_traversal(kernel: KernelIR, target: Target) -> tuple[Traversal, bool] | None:
    """The traversal, with the longest iterations first, and whether all iterations take equally long."""
    grids = [op for op in kernel.body.walk() if op.name == "grid"]
    if not grids:
        return None
    uses, count = Uses(kernel), len(controls(grids[0]))
    moving = [uses.dependents(grid.regions[0].args[axis] for grid in grids) for axis in range(count)]
    reused: Counter[int] = Counter()
    """For each axis, the bytes that an iteration reads which its neighbour along that axis reads too."""
    looked_up: Counter[int] = Counter()
    """The same for matrices that a table picks, as it does an expert's. Neighbours are likely to pick the same."""
    uneven: dict[int, int] = {}
    read = 0
    for op in kernel.body.walk():
        if (ref := access_target(op)) and not writes_global(op):
            own, read = position_sources(ref, uses), read + tile_bytes(ref) * uses.frequency(op)
            for axis in range(count):
                if all(grid.regions[0].args[axis] not in own for grid in grids):
                    reused[axis] += tile_bytes(ref) * uses.frequency(op)
                elif count == 2 and _is_looked_up(ref, {grid.regions[0].args[axis] for grid in grids}, uses):
                    looked_up[axis] += tile_bytes(ref) * uses.frequency(op)
        elif (is_serial_loop(op) or op.name == "if") and any(map(is_mma, op.walk())):
            bounds = controls(op)[:2]
            for axis in (axis for axis in range(count) if moving[axis].intersection(bounds)):
                start, stop = (_trend(bound, moving[axis]) for bound in bounds) if op.name == "for" else (None, None)
                direction = int(math.copysign(1, op.operands[2].constant or 1)) if op.name == "for" else 0
                uneven[axis] = 0 if start is None or stop is None else (stop - start) * direction
    # A small table of bounds that all batches and heads share must not part neighbours, whose ranges overlap by more.
    is_by_last_axis = count > 2 and count - 1 in uneven and reused.keys() == {*range(count - 1)}
    if is_by_last_axis and _NEGLIGIBLE * max(reused.values()) < read:
        reused.clear()
    order = sorted(range(count), key=lambda axis: (reused[axis] * 4 > max(reused.values(), default=0), axis))
    band = 1
    if count == 2 and reused[order[-1]]:
        reused[order[-2]] += looked_up[order[-2]]
    if count > 1 and uneven.get(order[-1]):
        band = _UNEVEN_BAND
    elif count > 1 and reused[order[-2]] * 4 > reused[order[-1]] > 0:
        # The blocks that run together read the least when they cover a square, measured in bytes.
        band = 1 << round(math.log2(target.sm_count * reused[order[-2]] / reused[order[-1]]) / 2)
    return Traversal(tuple(order), band, tuple(axis for axis, trend in uneven.items() if trend > 0)), not uneven


def _is_looked_up(ref: Value, axis: set[Value], uses: Uses) -> bool:
    """Whether it is a matrix that moves with these grid indices only by scalars which come from memory."""
    moved = [(x, sources) for x in Reference.of(ref).indices if axis & (sources := position_sources(x.value, uses))]
    is_loaded = (not x.dims and any(each.made_by("load") for each in sources) for x, sources in moved)
    return len(ref.shape) == 2 and bool(moved) and all(is_loaded)


def clustered(traversal: Traversal, cluster: int | tuple[int, int], kernel: KernelIR) -> Traversal:
    """`cluster` is as in `Constraints`."""
    if cluster == 1:
        return traversal
    count = len(traversal.order)
    shape = dict(enumerate(cluster, count - 2)) if isinstance(cluster, tuple) else {traversal.fastest: cluster}
    if any(blocks > 1 and axis not in traversal.order[-2:] for axis, blocks in shape.items()):
        message = f"cluster={cluster} cannot be met: clusters lie along axes {list(traversal.order[-2:])} of this grid"
        raise error(Code.CONSTRAINTS, message, kernel.location)
    along, blocks = shape.get(traversal.fastest, 1), math.prod(shape.values())
    band = round_up(traversal.band, along) if traversal.band > 1 else 1
    return replace(traversal, band=band, cluster=blocks, across=blocks // along)


def most_blocks_per_sm(kernel: KernelIR, target: Target) -> int:
    """For a kernel that is not persistent, how many blocks to share a large grid among; 0 for one each.

    An H100 starts less than a block in a nanosecond, which bounds short iterations, and each block's start adds to a
    gather's chain of latencies. A few waves still even out. Blocks that stream are faster in their own order, though.
    One that may spin could wait for an iteration whose block has not started.
    """
    ops, traversal, uses = list(kernel.body.walk()), kernel.traversal, Uses(kernel)
    may_spin = any(is_atomic(inner) for op in ops if op.name == "while" for inner in op.walk())
    if not traversal or traversal.resident or traversal.cluster > 1 or may_spin or any(map(is_mma, ops)):
        return 0
    refs = {op: ref for op in ops if (ref := access_target(op))}
    is_short = sum(tile_bytes(ref) * uses.frequency(op) for op, ref in refs.items()) < _BYTES_IN_A_START
    if not (is_short or any(each.made_by("load") for ref in refs.values() for each in position_sources(ref, uses))):
        return 0
    return _WAVES * 2 * target.max_warps // max(sum(role.attrs["warps"] for role in kernel.roles), 2)


def _trend(value: Value, moving: set[Value]) -> int | None:
    """Whether a scalar rises (1), stays (0) or falls (-1) along a grid axis, if that is plain."""
    op = value.op
    if value not in moving or op is None:
        return int(value in moving)
    if op.name not in (*_RISING, "where", "sub", "mul", "floordiv", "cdiv"):
        return None
    trends = [_trend(operand, moving) for operand in op.operands[op.name == "where" :]]
    if None in trends:
        return None
    signs = {"sub": (1, -1)}.get(op.name, (1, 1))
    if op.name in ("mul", "floordiv", "cdiv"):
        factor = next((operand.constant for operand in op.operands if operand.constant), None)
        if factor is None:
            return None
        signs = (1, 1) if factor > 0 else (-1, -1)
    moves = {sign * (trend or 0) for sign, trend in zip(signs, trends, strict=False)} - {0}
    return None if len(moves) > 1 else sum(moves)
