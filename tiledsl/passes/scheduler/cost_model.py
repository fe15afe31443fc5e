"""The launch cost model: how long a whole launch takes, for given sizes.

The solver sees one loop on one SM. This counts how often each operation runs in each iteration of the grid, deals the
iterations to the SMs, and weighs the work of the busiest with rates that `benchmarks/calibrate.py` measures. Global
memory gives a second limit.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tiledsl import semantics
from tiledsl.ir.control_flow import controls
from tiledsl.ir.nodes import Block, KernelIR, Op, Traversal, Value, root_array, tile_bytes
from tiledsl.ir.table import is_elementwise, is_serial_loop, writes_global
from tiledsl.ir.types import ArrayType
from tiledsl.passes.analysis import tma
from tiledsl.passes.analysis.def_use import ASSUMED_TRIP_COUNT, Uses
from tiledsl.passes.analysis.producers import filled_pipeline
from tiledsl.passes.analysis.references import Reference, Storage, View, access_target, shared_layouts
from tiledsl.passes.scheduler.op_costs import ALU, SHARED, SPECIAL, TENSOR, Cost, Costs
from tiledsl.targets import WARP, WARPGROUP, Target
from tiledsl.targets.costs import Coefficients

NOMINAL_SIZE = 4096
"""Stands for a size or integer argument that is not given."""
_SAMPLES = 2048
_THREADS_PER_SM = 2048
_KINDS = ("interval", "waiting", "alone", "dot", "own", "tensor", "vector", "copy", "copy_limit", "straight", "ragged")
_DOT_INSTRUCTIONS = 80
"""The instructions that a warp spends on a dot's descriptors and barriers."""
_LINE_BYTES = 128
_SOFTNESS = 8
"""Two limits that are close slow each other down, so they combine as this norm rather than as a maximum."""

Counts = Any
"""A number, or an array of one for each sampled iteration of the grid."""


@dataclass(frozen=True)
class Estimate:
    seconds: float
    bottleneck: str
    flop: float
    bytes: float
    """The traffic to and from global memory."""
    work: Mapping[str, float]
    """What the busiest SM does, by the names of `Target.coefficients`."""
    worst: float
    """Seconds if loops wait as long as the solver assumed. Plans are chosen by this, to favour those with slack."""


def estimate_seconds(work: Mapping[str, float], coefficients: Coefficients) -> tuple[float, str]:
    """The seconds that some work takes, and what most of them go to."""
    times = {name: amount * getattr(coefficients, name) for name, amount in work.items()}
    steady = {
        "the loop's interval": times["interval"] + times["waiting"],
        "arithmetic": sum(times[name] for name in ("alone", "own", "dot")),
        TENSOR: times["tensor"] + times["vector"] + times["copy"],
    }
    overhead = sum(times[name] for name in ("straight", "ragged", "tile", "block"))
    memory = {"L2": times["copy_limit"], "global memory": times["memory_byte"]}
    nanoseconds = times["launch"] + _smooth_max(_smooth_max(*steady.values()) + overhead, *memory.values())
    if not work["tensor"]:
        steady["arithmetic"] += steady.pop(TENSOR)
    limits = steady | memory | {"starting and ending tiles": overhead, "the launch": times["launch"]}
    return 1e-9 * nanoseconds, max(limits, key=limits.__getitem__)


def _smooth_max(*times: float) -> float:
    return float(sum(time**_SOFTNESS for time in times) ** (1 / _SOFTNESS))


class LoopTiming(NamedTuple):
    """Cycles for one iteration of a loop."""

    interval: float
    """The resource bound (ResMII) on the initiation interval."""
    alone: float
    """If one warpgroup had the SM to itself."""
    waiting: float = 0
    """What the solved interval adds to that. The solver assumes the worst of latencies and of drift."""


@dataclass(frozen=True)
class CostModel:
    kernel: KernelIR
    """With roles and layouts."""
    target: Target
    traversal: Traversal
    intervals: Mapping[Op, LoopTiming]
    """For the loops that have been solved. Others are taken to reach their resource bound."""
    replicas: int = 1
    multicast: Mapping[Storage, int] = field(default_factory=dict)
    shared_bytes: int = 0

    def predict(self, sizes: Mapping[str, Any], sm_count: int | None = None) -> Estimate:
        """`sizes` may also hold, by its name, the contents of an array from which loops read their bounds."""
        count = _WorkCount(self, sizes)
        sms = self.target.sms_for(self.traversal.cluster, sm_count)
        work = {name: self._busiest(amounts, count, sms) for name, amounts in count.work.items()}
        together = self._blocks_per_sm(count.iterations / sms)
        # Blocks that share an SM, and replicas, hide each other's latencies.
        for name in "straight", "tile":
            work[name] /= together * self.replicas
        for name in "own", "dot", "alone", "waiting":
            work[name] /= together
        work["interval"] = max(work["interval"] / together, work["tensor"])
        work["block"] = (1 if self.traversal.resident else math.ceil(count.iterations / sms)) / together
        # A cluster's blocks must all be scheduled together and synchronise, which costs about two more launches.
        reduces = any(op.name == "cluster_reduce" for op in self.kernel.body.walk())
        work["launch"] = 1.0 + 2 * reduces
        work["memory_byte"] = sum(min(moved, count.array_bytes(array)) for array, moved in count.traffic.items())
        coefficients = self.target.coefficients
        worst, _ = estimate_seconds(work, replace(coefficients, waiting=coefficients.interval))
        return Estimate(*estimate_seconds(work, coefficients), count.flop, work["memory_byte"], work, worst)

    def iterations(self, sizes: Mapping[str, Any]) -> int:
        return _WorkCount(self, sizes).iterations

    def _blocks_per_sm(self, available: float) -> int:
        warps = sum(role.attrs["warps"] * role.attrs["replicas"] for role in self.kernel.roles)
        if self.traversal.resident or any(op.name == "dot_async" for op in self.kernel.body.walk()):
            most = self.traversal.resident or 1
        else:
            most = min(_THREADS_PER_SM // (2 * WARP * warps), self.target.shared.bytes // max(self.shared_bytes, 1), 32)
        return max(min(most, math.ceil(available)), 1)

    def _busiest(self, amounts: Counts, count: _WorkCount, sms: int) -> float:
        """Equal iterations suffer wave quantization. Unequal ones even out, unless a long one is in the last wave."""
        mean, most = float(np.mean(amounts)), float(np.max(amounts))
        if most <= mean * 1.01:
            return mean * math.ceil(count.iterations / sms)
        run = self.traversal.band * count.counts[self.traversal.order[-1]] if self.traversal.reverse else 1
        return max(mean * (count.iterations / sms + 0.1) + (most - mean) * min(sms / max(run, 1), 1), most)


class _WorkCount:
    """How much of each kind of work one iteration of the grid does."""

    def __init__(self, model: CostModel, sizes: Mapping[str, Any]) -> None:
        self.model, self.sizes, kernel = model, sizes, model.kernel
        named = {**kernel.sizes, **{str(param.name): param for param in kernel.params if param.is_scalar}}
        self.known: dict[Value, Counts] = {
            value: semantics.as_array(sizes.get(name, min(NOMINAL_SIZE, value.dtype.limits[1])), value.dtype)
            for name, value in named.items()
        }
        self.work: dict[str, Counts] = dict.fromkeys(_KINDS, 0.0) | {"tile": 1.0}
        self.traffic: dict[Value, float] = defaultdict(float)
        self.counts: list[int] = []
        self.layouts, self.copy = shared_layouts(kernel), model.target.copy
        self.iterations, self.flop, self.uses = 0, 0.0, Uses(kernel)
        for op in kernel.body.ops:
            if op.name == "role":
                self.costs = Costs(op, self.uses, model.target)
                self.replicas = op.attrs["replicas"]
                self.groups = op.attrs["warps"] * self.replicas / WARPGROUP
                self._block(op.regions[0], 0.0)
            else:
                self._evaluate(op)

    def array_bytes(self, array: Value) -> float:
        assert isinstance(array.type, ArrayType)
        sizes = self.model.kernel.sizes
        shape = (
            int(self.known[sizes[n]]) if isinstance(n, str) else math.inf if n is None else n for n in array.type.shape
        )
        return math.prod(shape) * array.dtype.itemsize * (1 + (array in self.updated))

    @property
    def updated(self) -> set[Value]:
        """Arrays that are both read and written."""
        ops = [(op, ref) for op in self.model.kernel.body.walk() if (ref := access_target(op))]
        read = {
            root_array(ref)
            for op, ref in ops
            if not writes_global(op) or (op.name != "store" and op.attrs.get("add", True))
        }
        return read & {root_array(ref) for op, ref in ops if writes_global(op)}

    def _evaluate(self, op: Op) -> None:
        if op.name == "constant":
            self.known[op.result] = semantics.as_array(op.attrs["value"], op.result.dtype)
        elif is_elementwise(op) and op.name != "inline_ptx" and all(v in self.known for v in op.operands):
            operands = [self.known[value] for value in op.operands]
            self.known[op.result] = semantics.evaluate(op.name, operands, op.attrs, op.result.dtype)
        elif op.name == "load" and op.result.is_scalar and op.operands[0].op:
            array, *indices = op.operands[0].op.operands
            table = self.sizes.get(str(array.name)) if array in self.model.kernel.params else None
            if isinstance(table, np.ndarray) and table.size and all(index in self.known for index in indices):
                places = (
                    np.clip(self.known[index], 0, size - 1) for index, size in zip(indices, table.shape, strict=True)
                )
                self.known[op.result] = np.asarray(table[tuple(places)])

    def _block(self, block: Block, times: Counts) -> Cost:
        """Count a block that runs `times` in an iteration, and give the cost of what stands directly in it."""
        total = Cost()
        for op in block.ops:
            self._evaluate(op)
            if op.name == "grid":
                self._grid(op)
            elif op.name == "if":
                taken = self.known.get(op.operands[0], 0.5) * 1.0
                for region, share in zip(op.regions, (taken, 1 - taken), strict=True):
                    self._straight(region, times * share)
            elif is_serial_loop(op):
                self._loop(op, times)
            else:
                # A rescale is skipped whenever no row max has moved, which is usual after the first iterations.
                total += Cost() if op.attrs.get("skip_ones") else self.costs.of(op)
                self._traffic(op, times)
        self.work["tensor"] += times * total.units[TENSOR] * self.groups
        self.work["vector"] += times * (total.units[ALU] + total.units[SPECIAL] / 4) * self.groups
        return total

    def _straight(self, block: Block, times: Counts) -> None:
        cost = self._block(block, times)
        self.work["straight"] += times * (
            cost.stalls + sum(cost.units[u] for u in (ALU, SPECIAL, SHARED)) * self.groups
        )
        self.work["interval"] += times * cost.units[TENSOR] * self.groups

    def _grid(self, op: Op) -> None:
        counts = [max(int(self.known.get(count, 1)), 0) for count in controls(op)]
        self.counts, self.iterations = counts, math.prod(counts)
        spread = (
            np.random.default_rng(0).permuted(np.tile(np.arange(0.5, _SAMPLES), (len(counts), 1)), axis=1) / _SAMPLES
        )
        for index, count, places in zip(op.regions[0].args, counts, spread, strict=False):
            self.known[index] = (places * count).astype(np.int64)
        self._straight(op.regions[0], 1.0)

    def _loop(self, op: Op, times: Counts) -> None:
        trip_count: Counts = ASSUMED_TRIP_COUNT
        if op.name == "for" and all(bound in self.known for bound in op.operands[:3]):
            start, stop, step = (self.known[bound] for bound in op.operands[:3])
            trip_count = np.maximum(np.ceil((stop - start) / np.where(step == 0, np.inf, step)), 0)
            self.known[op.regions[0].args[0]] = start + (trip_count // 2).astype(np.int64) * step
        cost = self._block(op.regions[-1], times * trip_count)
        bound = max(max(cost.units.values(), default=0) * self.groups, 0 if cost.units[TENSOR] else cost.cycles)
        own = max(cost.units[ALU], cost.units[SPECIAL]) + cost.units[ALU] + cost.stalls
        dots = sum(inner.name == "dot_async" for inner in op.regions[-1].ops)
        timing = self.model.intervals.get(op) or LoopTiming(bound, max(cost.units[TENSOR], own) + own / 2)
        for name, amount in (*timing._asdict().items(), ("own", own), ("dot", dots)):
            self.work[name] += times * trip_count * amount
        self.work["vector"] += times * trip_count * dots * _DOT_INSTRUCTIONS * self.groups
        # The first and last iterations have no others to overlap with.
        self.work["straight"] += times * (trip_count > 0) * own * (dots > 0)
        for copy in (inner for inner in op.regions[-1].ops if inner.name == "copy_async" and not writes_global(inner)):
            self.work["ragged"] += times * self._raggedness(copy, op) * tile_bytes(copy.operands[0])

    def _raggedness(self, copy: Op, loop: Op) -> Counts:
        """Whether a loop's last tile is cut short by a bound that a tensor map cannot hold."""
        cut: Counts = False
        reference = Reference.of(copy.operands[0])
        for index in (
            reference.indices if len(reference.shape) + 2 > self.copy.max_rank else filter(None, [reference.unit])
        ):
            stop, start = self.known.get(index.stop) if index.stop else None, self.known.get(loop.operands[0])
            if index.span and stop is not None and np.ndim(stop) and start is not None:
                cut = cut | ((stop - start) % index.span.attrs["size"] != 0)
        return cut

    def _traffic(self, op: Op, times: Counts) -> None:
        mean = float(np.mean(times)) * self.iterations * self.replicas
        if op.name == "dot_async":
            self.flop += mean * 2 * math.prod(op.result.shape) * op.operands[0].shape[1]
        if ref := access_target(op):
            shared = op.attrs.get("multicast") or (
                filled_pipeline(op) and View.of(op.operands[1]).storage in self.model.multicast
            )
            moved = times * tile_bytes(ref) / (self.model.traversal.cluster if shared else 1)
            self.work["copy"] += moved
            self.work["copy_limit"] += moved * self._narrowness(op)
            self.traffic[root_array(ref)] += mean * tile_bytes(ref)

    def _narrowness(self, op: Op) -> float:
        """TMA fetches each row of a box with a request of its own, which costs as much as a whole cache line.

        On an H100, 256x144 tiles, whose boxes have rows of 32 bytes, take 1.6 times as long as 144x256 ones.
        """
        if op.name != "copy_async" or writes_global(op) or tma.array_obstacle(Reference.of(op.operands[0]), self.copy):
            return 1
        layout = self.layouts.get(View.of(op.operands[1]).storage)
        return _LINE_BYTES / layout.swizzle if layout and layout.swizzle else 1
