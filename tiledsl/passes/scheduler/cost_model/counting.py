"""How much of each kind of work one iteration of the grid does."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tiledsl import semantics
from tiledsl.ir.control_flow import controls
from tiledsl.ir.dtypes import DType
from tiledsl.ir.nodes import Block, KernelIR, Op, Value, root_array
from tiledsl.ir.table import (
    is_atomic,
    is_control_flow,
    is_elementwise,
    is_mma,
    is_serial_loop,
    product_of,
    writes_global,
)
from tiledsl.ir.types import ArrayType
from tiledsl.passes.analysis.def_use import ASSUMED_TRIP_COUNT, Uses, position_sources
from tiledsl.passes.analysis.references import Reference, access_target, array_facts
from tiledsl.passes.analysis.rematerialization import rematerializable
from tiledsl.targets import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, Target

NOMINAL_SIZE = 4096
"""Stands for a size or integer argument that is not given."""
_STAGED_BYTES = 48 << 10
"""About this much of a tile's TMA stores drains in the background. The epilogue waits for the rest."""
_L1_BYTES = 96 << 10
"""An array up to this size, if every iteration's threads load the same of it, stays in L1."""
_HALF_RATE = ("maximum", "minimum", "where", "eq", "ne", "lt", "le", "gt", "ge")
"""Compares and selects, and reductions by them, run on half of an SM's lanes."""

Counts = Any
"""A number or an array. An array's last axis runs over sampled iterations of the grid."""


@dataclass(frozen=True)
class Call:
    """What the model knows of a launch."""

    sizes: Mapping[str, Any] = field(default_factory=dict)
    """They may also hold, by its name, the contents of an array from which loops read their bounds."""
    pitches: Mapping[str, int] = field(default_factory=dict)
    """The part of a cache line, in bytes, to which an array's rows are aligned. Other arrays are taken to be dense."""
    sms: Sequence[int] = ()
    """The SMs that clusters of 1, 2, ... blocks can fill, if they are not the target's."""


class Cycles(NamedTuple):
    """Of one warpgroup."""

    tensor: Counts = 0
    alu: Counts = 0
    special: Counts = 0
    shared: Counts = 0
    stalls: Counts = 0

    def plus(self, other: Cycles) -> Cycles:
        return Cycles(*(x + y for x, y in zip(self, other, strict=True)))

    @property
    def own(self) -> Counts:
        """What its arithmetic takes when nothing else hides its latencies."""
        return np.maximum(self.alu, self.special) + self.alu + self.stalls


class LoopTiming(NamedTuple):
    """Cycles for one iteration of a loop."""

    interval: Counts
    """The resource bound (ResMII) on the initiation interval."""
    alone: Counts
    """If one warpgroup had the SM to itself."""
    waiting: Counts = 0
    """What the solved interval adds to that. The solver assumes the worst of latencies and of drift."""


class Transfer(NamedTuple):
    """How a tile moves between global memory and an SM."""

    run: Counts
    """The contiguous bytes of one request: a row of a TMA box, or of the tile."""
    by_tma: bool = False
    sharers: Counts = 1
    """The blocks that one multicast serves."""
    depth: Counts = None
    """Of the pipeline that it fills, if any."""


class Traffic(NamedTuple):
    """One access, in the mean iteration of the grid."""

    array: Value
    writes: bool
    bytes: Counts
    lines: Counts
    """The bytes of the whole cache lines that it asks L2 for."""
    axes: Collection[int]
    """The grid axes along which it moves."""
    repeats: bool = False
    """Whether a loop moves it along an axis that the grid does too."""


def mean(amounts: Counts) -> Counts:
    return np.mean(amounts, axis=-1, keepdims=True) if np.shape(amounts)[-1:] > (1,) else amounts


def row_bytes(reference: Reference, shape: Sequence[Counts], is_gather: bool = True) -> Counts:
    """The bytes of a tile that are neighbours in memory. Without `is_gather`, a tile of indices counts up by one."""
    unit, itemsize = reference.unit, reference.array.dtype.itemsize
    if not unit or not unit.dims or (is_gather and not unit.span):
        return itemsize * reference.run
    return shape[unit.dims[-1]] * itemsize


def _number(value: Counts, dtype: DType) -> Counts:
    return semantics.convert(value, dtype) if isinstance(value, np.ndarray) else semantics.as_array(value, dtype)


class WorkCount(ABC):
    """A subclass says what each operation costs, and calls `count`."""

    groups: Counts
    """The warpgroups that run the operations."""
    replicas = 1
    """Of a role that the IR already replicates, each of which goes through the whole grid."""
    parts: Counts = 1
    """How many ways the loops are split, where the IR does not show that yet."""

    def __init__(self, kernel: KernelIR, uses: Uses, target: Target, call: Call, samples: int) -> None:
        self.kernel, self.uses, self.target, self.call, self._samples = kernel, uses, target, call, samples
        named = {**kernel.sizes, **{str(param.name): param for param in kernel.params if param.is_scalar}}
        self.known: dict[Value, Counts] = {
            value: _number(call.sizes.get(name, min(NOMINAL_SIZE, value.dtype.limits[1])), value.dtype)
            for name, value in named.items()
        }
        ops = list(kernel.body.walk())
        steering = [value for op in ops if is_control_flow(op) for value in controls(op)]
        steering += [size for op in ops if op.name == "restride" for size in op.operands[1:]]
        self._needed = uses.sources(steering + [op.operands[-1] for op in ops if op.name in ("span", "require")])
        self.remat, self.has_dots = rematerializable(kernel.body), any(map(is_mma, ops))
        self._indices: Sequence[Value] = ()
        self.work: dict[str, Counts] = defaultdict(float, tile=1.0)
        self.edges: list[tuple[Counts, Counts]] = []
        """The rows of TMA boxes that lie outside their array, and the share of the iterations that have them."""
        self.traffic: list[Traffic] = []
        self.counts: list[Counts] = []
        self.may_skip = False
        """Whether data decides which iterations have work, so that the last wave may be of any size."""
        self.flop: Counts = 0.0
        self.phases: list[Counts] = [0.0]
        """Cycles of a grid iteration: before its first loop, in that loop, before the next, and so on to the end."""
        self.load: Counts = 0.0
        """The length of each sampled iteration. All else is of the mean one."""

    def shape(self, value: Value) -> Sequence[Counts]:
        return value.shape

    def operands(self, op: Op) -> list[Counts]:
        """None for each that is not known."""
        return [self.known.get(value) for value in op.operands]

    @abstractmethod
    def cycles(self, op: Op) -> Cycles: ...

    @abstractmethod
    def transfer(self, op: Op, reference: Reference, shape: Sequence[Counts]) -> Transfer: ...

    def timing(self, loop: Op, cycles: Cycles) -> LoopTiming:
        """As if the loop reached its resource bound."""
        busiest = np.maximum(np.maximum(cycles.tensor, cycles.alu), np.maximum(cycles.special, cycles.shared))
        bound = np.maximum(busiest * self.groups, np.where(cycles.tensor, 0, busiest + cycles.stalls))
        return LoopTiming(bound, np.maximum(cycles.tensor, cycles.own) + cycles.own / 2)

    def extent(self, array: Value, axis: int) -> Counts:
        if op := array.made_by("restride"):
            return math.inf if (known := self.operands(op)[1 + axis]) is None else known
        size = array_facts(array).shape[axis]
        return self.known[self.kernel.sizes[size]] if isinstance(size, str) else math.inf if size is None else size

    def evaluate(self, op: Op) -> None:
        if not op.results or op.results[0] not in self._needed or not op.results[0].is_scalar:
            return
        operands = self.operands(op)
        if op.name == "constant":
            self.known[op.result] = semantics.as_array(op.attrs["value"], op.result.dtype)
        elif is_elementwise(op) and op.name != "inline_ptx" and all(each is not None for each in operands):
            self.known[op.result] = semantics.evaluate(op.name, operands, op.attrs, op.result.dtype)
        elif op.name == "load" and (at := op.operands[0].op):
            table = self.call.sizes.get(str(at.operands[0].name)) if at.operands[0] in self.kernel.params else None
            indices = self.operands(at)[1:]
            if isinstance(table, np.ndarray) and table.size and all(index is not None for index in indices):
                places = (np.clip(index, 0, size - 1) for index, size in zip(indices, table.shape, strict=True))
                self.known[op.result] = np.asarray(table[tuple(places)])

    def count(self, block: Block, times: Counts) -> Cycles:
        """Count a block that runs `times` in an iteration, and give the cost of what stands directly in it."""
        total = Cycles()
        for op in block.ops:
            self.evaluate(op)
            if op.name == "grid":
                self._grid(op)
            elif op.name == "if":
                taken = 1.0 * (self._likelihood(op) if (known := self.operands(op)[0]) is None else known)
                for region, share in zip(op.regions, (taken, 1 - taken), strict=True):
                    self._straight(region, times * share)
            elif is_serial_loop(op):
                is_outermost = not any(map(is_serial_loop, self.uses.ancestors(op)))
                self.phases += [0.0] * is_outermost
                self._loop(op, times)
                self.phases += [0.0] * is_outermost
            elif np.any(times):
                total = total.plus(cycles := self.cycles(op))
                if not any(map(is_serial_loop, self.uses.ancestors(op))):
                    busy = np.maximum(cycles.tensor, cycles.alu + cycles.special + cycles.shared)
                    self.phases[-1] = self.phases[-1] + mean(times) * (busy * self.groups + cycles.stalls)
                if is_mma(op):
                    self._count_dot(op, times, not np.any(cycles.tensor))
                if self.has_dots and np.any(cycles.alu) and op.attrs.get("kind", op.name) in _HALF_RATE:
                    elements = math.prod(self.shape(op.operands[0] if op.name == "reduce" else op.result))
                    self.add("half_rate", times, elements / self.target.rates.alu_lanes)
                if ref := access_target(op):
                    self._access(op, ref, times)
        self.add("tensor", times, total.tensor * self.groups)
        self.add("vector", times, (total.alu + total.special / 4) * self.groups)
        self.add("alu", times, total.alu * self.groups)
        self.add("special", times, total.special * self.groups)
        self.load = self.load + times * (total.tensor + total.alu)
        return total

    def add(self, name: str, times: Counts, amount: Counts) -> None:
        self.work[name] = self.work[name] + mean(times) * amount

    def _count_dot(self, dot: Op, times: Counts, is_by_fma: bool) -> None:
        """Without the tensor cores, each thread reads the sides of its own square of the result from shared memory."""
        elements, k = math.prod(self.shape(product_of(dot))), self.shape(dot.operands[0])[1]
        self.flop = self.flop + mean(times) * 2.0 * elements * k
        if is_by_fma:
            self.add("fma_read", times, np.sqrt(elements * self.groups) * k)

    def _likelihood(self, branch: Op) -> float:
        """A branch on data is taken to skip idle iterations if it holds dots, and otherwise to handle a rare case."""
        has_dots = any(map(is_mma, branch.walk()))
        self.may_skip |= has_dots
        return 0.5 if branch.regions[1].ops else 1.0 if has_dots else 0.1

    def _straight(self, block: Block, times: Counts) -> None:
        cycles = self.count(block, times)
        self.add("straight", times, (cycles.alu + cycles.special + cycles.shared) * self.groups)
        self.add("stall", times, cycles.stalls)
        self.add("interval", times, cycles.tensor * self.groups)

    def _grid(self, op: Op) -> None:
        self._indices = op.regions[0].args[: len(controls(op))]
        self.counts = [
            1 if count is None else np.maximum(count, 0) for count in self.operands(op)[: len(self._indices)]
        ]
        spread = np.tile(np.arange(0.5, self._samples) / self._samples, (len(self.counts), 1))
        spread = np.random.default_rng(0).permuted(spread, axis=1)
        steering = self.uses.sources(value for op in op.walk() if is_control_flow(op) for value in controls(op))
        for index, count, places in zip(self._indices, self.counts, spread, strict=True):
            if index in steering:
                self.known[index] = (places * count).astype(np.int64)
        self._straight(op.regions[0], 1.0 * self.replicas)
        if self.has_dots:
            self.add("lookup", 1.0 * self.replicas, self._lookups(op.regions[0]))

    def _lookups(self, body: Block) -> int:
        """The longest chain of scalar loads that must end before an iteration's loops can start."""
        depths: dict[Value, int] = {}
        deciding = self.uses.sources(value for op in body.walk() if is_control_flow(op) for value in controls(op))
        for op in body.ops:
            before = max((depths.get(value, 0) for value in op.operands), default=0)
            depths |= {value: before + (op.name == "load" and value.is_scalar) for value in op.results}
        return max((depth for value, depth in depths.items() if value in deciding), default=0)

    def _trip_count(self, loop: Op) -> Counts:
        start, stop, step = self.operands(loop)[:3] if loop.name == "for" else (None, None, None)
        if start is None or stop is None or step is None:
            return ASSUMED_TRIP_COUNT if step is None else self._guessed_trip_count(loop, step)
        count = np.maximum(np.ceil((stop - start) / np.where(step == 0, np.inf, step)), 0)
        if (index := loop.regions[0].args[0]) in self._needed:
            self.known[index] = start + (count // 2).astype(np.int64) * step
        return count

    def _guessed_trip_count(self, loop: Op, step: Counts) -> Counts:
        """Bounds from memory are taken to be offsets, which divide an axis among the iterations that read them."""
        deciding, step = self.uses.sources(controls(loop)), np.maximum(np.abs(step), 1)
        reading = self.uses.sources(value for value in deciding if value.made_by("load"))
        for reference in (Reference.of(ref) for op in loop.walk() if (ref := access_target(op))):
            starts, array = [index.start for index in reference.indices], root_array(reference.array)
            if (index := loop.regions[0].args[0]) not in starts or array_facts(array).rank != len(starts) or array.op:
                continue
            others = self.uses.sources(start for start in starts if start is not index)
            pairs = list(zip(self._indices, self.counts, strict=True))
            ways = [count for axis, count in pairs if axis in reading and axis not in others]
            is_ramp = any(axis in deciding and axis not in reading for axis, _ in pairs)
            tiles = self.extent(array, starts.index(index)) / (np.maximum(math.prod(ways), 1) * step * (1 + is_ramp))
            if is_ramp and (dot := next(filter(is_mma, loop.walk()), None)):  # It ends with the grid's own tile.
                return tiles + np.maximum(math.prod(self.shape(product_of(dot))) / step**2, 1) / 2
            # A length from memory may end anywhere in a tile.
            return tiles + 0.5 if reading or is_ramp else np.ceil(tiles)
        return np.where(step > 1, NOMINAL_SIZE / step, ASSUMED_TRIP_COUNT)

    def _loop(self, op: Op, times: Counts) -> None:
        trip_count, body = self._trip_count(op), op.regions[-1]
        trip_count = np.where(self.parts > 1, np.ceil(trip_count / self.parts), trip_count)
        cycles, runs = self.count(body, runs := times * trip_count), mean(runs)
        dots = sum(map(is_mma, body.ops))
        timing = self.timing(op, cycles)
        self.phases[-1] = self.phases[-1] + runs * timing.interval
        for name, amount in (*timing._asdict().items(), ("own", cycles.own)):
            self.add(name if dots else f"plain_{name}", runs, amount)
        self.add("dot", runs, dots * self.groups)
        self.add("chained_dot", runs, dots * (dots > 1))
        self.add("exposed", runs, np.maximum(timing.alone - cycles.tensor, 0) * (self.groups * (dots > 0)))
        self.add("shared", runs, cycles.shared * self.groups)
        for mask in (inner.operands[0] for inner in body.ops if inner.name == "where" and dots):
            if mask in self.remat and len(shape := self.shape(mask)) == 2 and min(mask.shape) > 1:
                # The loop is split, so only the tiles that a diagonal crosses pay for it.
                self.add("mask", times * (trip_count > 0), np.maximum(*shape) ** 2)
        # The first and last iterations have no others to overlap with.
        self.add("drain", times * (trip_count > 0), np.minimum(cycles.own, cycles.tensor))
        self.add("ramp", times * (trip_count > 0), (dots > 1) * (cycles.tensor + cycles.own))
        self.add("loop", times * (trip_count > 0), dots)
        loads = [(inner, ref) for inner in body.ops if (ref := access_target(inner)) and not writes_global(inner)]
        moves = [(self.transfer(inner, Reference.of(ref), self.shape(ref)), ref) for inner, ref in loads]
        if pipelined := [(move, ref) for move, ref in moves if move.depth is not None]:
            # One slot is being read, so only the others hide the latency of a load.
            ahead = np.maximum(np.max(np.broadcast_arrays(*(move.depth for move, _ in pipelined)), axis=0) - 1, 0.7)
            is_multicast = sum(move.sharers > 1 for move, _ in pipelined) > 0
            self.add("latency", runs, 1 / ahead)
            self.add("multicast_latency", runs, is_multicast / ahead)
            self.add("byte_latency", runs, sum(self.bytes(ref) for _, ref in pipelined) / ahead)

    def bytes(self, value: Value) -> Counts:
        return math.prod(self.shape(value)) * value.dtype.itemsize

    def _pitch(self, reference: Reference) -> Counts:
        array, axis = root_array(reference.array), reference.type.unit_axis
        if (known := self.call.pitches.get(str(array.name))) or axis is None or reference.type.rank == 1:
            return known or LINE_BYTES
        size = self.extent(reference.array, axis)
        return np.gcd(size * array.dtype.itemsize, LINE_BYTES) if np.all(np.isfinite(size)) else LINE_BYTES

    def _access(self, op: Op, ref: Value, times: Counts) -> None:
        """A request costs a whole cache line, or two if it straddles them."""
        reference, shape, writes = Reference.of(ref), self.shape(ref), writes_global(op)
        move, size, position = self.transfer(op, reference, shape), self.bytes(ref), position_sources(ref, self.uses)
        axes = [axis for axis, index in enumerate(self._indices) if index in position]
        array, moved = root_array(reference.array), mean(times) * self._share_inside(op, ref, move, times) * size
        alignment = np.gcd(self._pitch(reference), move.run)
        lines = (move.run + LINE_BYTES - alignment) / move.run / move.sharers
        self.add("copy", times, size / move.sharers)
        if move.by_tma:
            self.add("tma_copy", times, size * lines)
            self.add("misaligned", times, size * (alignment < SECTOR_BYTES) / move.sharers)
            self.add("unstaged_byte", times, writes * np.maximum(size - _STAGED_BYTES, 0) * lines)
        else:
            misses = 1 if axes or writes or move.depth is not None else self.array_bytes(array) > _L1_BYTES
            lines = lines * misses
            self.add("thread_copy", times, size * lines)
            self.add("unvectorized", times, size * misses * (alignment < VECTOR_BYTES))
        if move.depth is not None:  # In a loop, a single slot's load at least overlaps the work on other slots.
            in_loop = is_serial_loop(self.uses.loop_of(op) or op)
            self.add("awaited_byte", times, size * (move.depth == 1) / (1 + in_loop))
        sectors = np.maximum(SECTOR_BYTES / move.run, 1) if reference.gathers else 1
        loops = [loop.regions[0].args[0] for loop in self.uses.ancestors(op) if loop.name == "for"]
        starts = (position_sources(index.start, self.uses) for index in reference.indices)
        repeats = any(not each.isdisjoint(loops) and not each.isdisjoint(self._indices) for each in starts)
        repeats |= bool(reference.subsample)
        self.traffic.append(Traffic(array, writes, moved * sectors, moved * lines, axes, repeats))
        if is_atomic(op) or op.attrs.get("add"):  # L2 must first read what it adds to.
            self.traffic.append(Traffic(array, False, moved * sectors, 0, axes))

    def _share_inside(self, op: Op, ref: Value, move: Transfer, times: Counts) -> Counts:
        """Of an access, within its array. It also counts the slow rows, which TMA cuts or fills with zeros."""
        reference, shape, size = Reference.of(ref), self.shape(ref), self.bytes(ref)
        inside: Counts = 1.0
        cut: Counts = 0.0
        for axis, index in enumerate(reference.indices):
            stop = self.operands(index.span)[1] if index.span and index.stop else self.extent(reference.array, axis)
            if not index.span or stop is None or np.shape(stop)[-1:] > (1,) or not np.all(np.isfinite(stop)):
                continue
            side = shape[index.dims[0]]
            tiles = np.maximum(-(-stop // side), 1)
            beyond = np.maximum(tiles * side - stop, 0)
            inside = inside * (1 - beyond / (tiles * side))
            if index is reference.unit:
                cut = (beyond > 0) / tiles
            elif move.by_tma and not writes_global(op):
                rows = mean(times) * np.minimum(beyond, side / move.sharers) * (size / (side * move.run))
                moves_with_grid = not self.uses.sources([index.start]).isdisjoint(self._indices)
                self.edges.append((rows, 1 / tiles) if moves_with_grid else (rows / tiles, 1))
        if move.by_tma:
            width = row_bytes(reference, shape, is_gather=False)
            self.add("cut_row", times, np.where(width % move.run, 1, cut) * size / (width * move.sharers))
        return inside

    def array_bytes(self, array: Value) -> Counts:
        assert isinstance(array.type, ArrayType)
        return (
            math.prod((self.extent(array, axis) for axis in range(array.type.rank)), start=1.0) * array.dtype.itemsize
        )
