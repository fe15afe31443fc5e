"""Loops, branches and the grid. Every thread of a role takes the same path through them.

The grid is lowered to the tile scheduler: a loop in which each block takes iteration numbers, at a fixed stride or from
`dynamic_tile_scheduler`, and rasterizes each into one index for each axis.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from tiledsl.codegen_ptx import elements
from tiledsl.codegen_ptx.context import Context, lowers
from tiledsl.codegen_ptx.dynamic_tile_scheduler import DynamicTileScheduler
from tiledsl.codegen_ptx.emitter import Emitter, Reg, Variable, assign
from tiledsl.codegen_ptx.reductions import finish_accumulations
from tiledsl.ir.control_flow import joins
from tiledsl.ir.nodes import Block, Op, Traversal, Value, carried, carried_args
from tiledsl.ir.table import is_mma
from tiledsl.ir.types import SlotType, TileType, TokenType


def _gather(context: Context, values: Sequence[Value]) -> list[Reg]:
    tiles = (elements.compact(context[v], v.dtype) if isinstance(v.type, TileType) else context[v] for v in values)
    return [register for tile in tiles for register in tile]


def _scatter(context: Context, values: Sequence[Value], words: list[Reg]) -> None:
    first = 0
    for value in values:
        count = value.layout.register_count if value.layout else int(not isinstance(value.type, TokenType))
        packed = not isinstance(value.type, SlotType | TokenType) and elements.is_paired(count, value.dtype)
        mine = words[first : first + count // (1 + packed)]
        context[value] = elements.expand(mine, count, value.dtype) if packed else mine
        first += len(mine)


def _run(context: Context, region: Block) -> list[Reg]:
    context.lower(region)
    return _gather(context, region.yields)


def _uniform(context: Context, op: Op, value: Reg) -> Reg:
    """Show ptxas that a condition around dots is warp-uniform, so that wgmma descriptors get uniform registers."""
    dots = any(map(is_mma, op.walk()))
    return elements.shuffle("idx", value, 0) if dots and value.number is None else value


class _Carry:
    def __init__(self, context: Context, op: Op) -> None:
        self.context, self.op = context, op
        assert all(len({v.layout for v in (*sources, *targets)}) == 1 for sources, targets in joins(op))
        self.variables = [Variable(register) for register in _gather(context, carried(op))]

    def bind(self, values: Sequence[Value]) -> None:
        _scatter(self.context, values, [variable.get() for variable in self.variables])

    def iterate(self, region: Block) -> None:
        self.bind(carried_args(self.op, region))
        assign(self.variables, _run(self.context, region))


@lowers("if")
def _if(context: Context, op: Op) -> None:
    arms = [partial(_run, context, region) for region in op.regions]
    _scatter(context, op.results, context.code.choose(_uniform(context, op, context.scalar(op.operands[0])), *arms))


@lowers("while")
def _while(context: Context, op: Op) -> None:
    carry, (condition, body) = _Carry(context, op), op.regions

    def holds() -> Reg:
        carry.bind(condition.args)
        return _uniform(context, op, _run(context, condition)[0])

    with context.code.repeat(holds):
        carry.iterate(body)
    carry.bind(op.results)
    finish_accumulations(context, op)


@lowers("for")
def _for(context: Context, op: Op) -> None:
    code, (body,), carry = context.code, op.regions, _Carry(context, op)
    start, stop, step = map(context.scalar, op.operands[:3])
    down = step < 0
    runs = code.select(down, start > stop, (start < stop) & step.differs(0))
    distance, stride = code.select(down, start - stop, stop - start), code.select(down, 0 - step, step)
    trip_count = code.select(runs, (distance - 1) // code.select(step.equals(0), 1, stride) + 1, 0)
    first, last = (context.ranges.of(bound) for bound in op.operands[:2])
    ty = "i32" if (last + -first).inside(-(2**32) + 1, 2**32 - 1) else "i64"
    with code.loop(code.integer(0, ty), _uniform(context, op, trip_count.resize(ty))) as iteration:
        context[body.args[0]] = [start + iteration.resize("i64") * step]
        carry.iterate(body)
    carry.bind(op.results)
    finish_accumulations(context, op)


@lowers("grid")
def _grid(context: Context, op: Op) -> None:
    code, (body,), carry, traversal = context.code, op.regions, _Carry(context, op), context.kernel.traversal
    assert traversal
    counts, cluster = [context.scalar(count) for count in op.operands[: len(traversal.order)]], traversal.cluster
    shape = traversal.cluster_shape
    sizes = [(count + shape[axis] - 1) // shape[axis] if axis in shape else count for axis, count in enumerate(counts)]
    first, step = ((code.special(name) // cluster).resize("i64") for name in ("ctaid.x", "nctaid.x"))
    first = context.role.state.get("first", first)
    total, scheduler = math.prod(sizes[1:], start=sizes[0]), DynamicTileScheduler(context)
    current, place = Variable(first), _GridIndices(code, sizes, traversal)
    with code.repeat(lambda: current.get() < total):
        number = current.get()
        indices = place.take(number)
        if traversal.resident and not traversal.dynamic and (dot := _first_dot(body)):
            context.after[dot].append(partial(place.prepare, number + step))
        context.role.is_real = code.true
        for axis, index in indices.items():
            if axis in shape:
                index = index * shape[axis] + context.place_in_cluster(axis)[0].resize("i64")
                context.role.is_real &= index < counts[axis]
                index = index.at_most(counts[axis] - 1)
            index = counts[axis] - 1 - index if axis in traversal.reverse else index
            small = context.ranges.of(body.args[axis]).inside(0, 2**31 - 1)
            context[body.args[axis]] = [index & (2**31 - 1) if small else index]
        carry.iterate(body)
        current.set(scheduler.next(total) if traversal.dynamic else number + step)
    context.role.is_real = code.true
    carry.bind(op.results)


class _GridIndices:
    """A grid iteration's indices. Their divisions take hundreds of cycles, so they are done ahead while a dot runs."""

    def __init__(self, code: Emitter, sizes: list[Reg], traversal: Traversal) -> None:
        self.code, self.sizes, self.traversal = code, sizes, traversal
        self.indices = {axis: Variable(code.integer(0, "i64")) for axis in traversal.order}
        self.is_ready = Variable(code.false)

    def prepare(self, number: Reg) -> None:
        for axis, index in _indices(number, self.sizes, self.traversal).items():
            self.indices[axis].set(index)
        self.is_ready.set(self.code.true)

    def take(self, number: Reg) -> dict[int, Reg]:
        self.code.branch(~self.is_ready.get(), partial(self.prepare, number))
        self.is_ready.set(self.code.false)
        return {axis: index.get() for axis, index in self.indices.items()}


def _first_dot(block: Block) -> Op | None:
    """The first dot that is not inside a loop."""
    found = (
        op if op.name == "dot_async" else _first_dot(op.regions[0])
        for op in block.ops
        if op.name in ("dot_async", "if")
    )
    return next(filter(None, found), None)


def _indices(number: Reg, sizes: list[Reg], traversal: Traversal) -> dict[int, Reg]:
    """Rasterization: the index along each axis of grid iteration `number`."""
    found, order = {}, list(traversal.order)
    if traversal.fastest != order[-1]:
        across, along = order.pop(), order.pop()
        band = max(traversal.band // traversal.sharers(along), 1)
        plane = sizes[along] * sizes[across]
        number, within = (number // plane, number % plane) if order else (number, number)
        first = within // sizes[across] // band * band
        height = (sizes[along] - first).at_most(band).at_least(1)  # `prepare` also runs past the last iteration.
        within -= first * sizes[across]
        found[along], found[across] = first + within % height, within // height
    for axis in reversed(order):
        number, found[axis] = (number, number) if axis == order[0] else (number // sizes[axis], number % sizes[axis])
    return found


@lowers("replica")
def _replica(context: Context, op: Op) -> None:
    context[op.result] = [context.role.replica.resize("i64")]
