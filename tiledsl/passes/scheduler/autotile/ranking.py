"""The cost model, on the serial kernel and for all of a family's variants at once.

Amounts are arrays with three axes: variants, sizes of the problem, and sampled iterations of the grid.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tiledsl import semantics
from tiledsl.ir.nodes import Op, Value, root_array
from tiledsl.ir.table import is_elementwise, is_global_access, is_reduction, writes_global
from tiledsl.passes.analysis.instructions import elementwise_cycles
from tiledsl.passes.analysis.mma import promotes
from tiledsl.passes.analysis.references import Reference
from tiledsl.passes.layout.shared import WIDE_ROW_BYTES
from tiledsl.passes.scheduler.autotile.resources import Resources
from tiledsl.passes.scheduler.cost_model import formula
from tiledsl.passes.scheduler.cost_model.counting import (
    Call,
    Counts,
    Cycles,
    LoopTiming,
    Transfer,
    WorkCount,
    row_bytes,
)
from tiledsl.passes.scheduler.cost_model.waves import Blocks, launch_work
from tiledsl.passes.scheduler.op_costs import SHUFFLE_CYCLES
from tiledsl.targets import LINE_BYTES, WARP, WARPGROUP

SAMPLES = 16


def work_of(resources: Resources, call: Call) -> dict[str, Counts]:
    """With `allowed`, for whether a variant passes the kernel's asserts."""
    count, table, traversal = _SerialCount(resources, call), resources.table, resources.facts.traversal
    axes = len(count.counts)
    run = traversal.band * count.counts[traversal.order[-1]] if traversal and traversal.reverse else 0
    cluster = {axes - 2: table.rows, axes - 1: table.columns}
    occupancy = resources.per_sm, resources.is_persistent, resources.shared_bytes
    blocks = Blocks(cluster, *occupancy, table.replicas, table.blocks, table.slices, run)
    partials = sum(map(resources.bytes, resources.facts.accumulators))
    count.work["reduction"], count.work["remote_byte"] = table.blocks > 1, partials * (1 - 1 / table.blocks)
    count.work["workspace_byte"] = (table.slices > 1) * partials * (1 + table.slices) / table.blocks
    work = launch_work(count, blocks)
    work["multicast"], work["workspace"] = table.rows * table.columns > 1, table.slices > 1
    conditions = (count.operands(op)[0] for op in resources.facts.kernel.body.ops if op.name == "require")
    work["allowed"] = math.prod(each for each in conditions if np.shape(each)[:1] == table.warps.shape[:1])
    return work


def seconds(resources: Resources, call: Call) -> Counts:
    work = work_of(resources, call)
    return np.where(work["allowed"], formula.seconds(work, resources.target.coefficients), np.inf)


class _SerialCount(WorkCount):
    def __init__(self, resources: Resources, call: Call) -> None:
        facts, table = resources.facts, resources.table
        super().__init__(facts.kernel, facts.uses, facts.target, call, SAMPLES)
        self.resources, self.facts, self.table = resources, facts, table
        self.groups, self.parts = table.warps / WARPGROUP, table.blocks * table.slices
        self.count(facts.kernel.body, 0.0)

    def shape(self, value: Value) -> Sequence[Counts]:
        return self.resources.shape(value)

    def operands(self, op: Op) -> list[Counts]:
        found = super().operands(op)
        for number, value in enumerate(op.operands):
            if (each := self.facts.family.fits.get((op, number))) and each.terms:
                found[number] = semantics.convert(self.resources.value(each), value.dtype)
        return found

    def _shared_cycles(self, value: Value) -> Counts:
        return self.resources.per_thread(value) * (
            value.dtype.itemsize * WARP * WARPGROUP / self.target.rates.shared_bytes
        )

    def cycles(self, op: Op) -> Cycles:
        """As `Costs.of`, for what the operation would be lowered to."""
        tiles = [value for value in (*op.results, *op.operands) if value.is_tile]
        if not tiles or (op.results and op.results[0] in self.facts.remat):
            return Cycles(stalls=self.target.latencies.load * (op.name == "load" and not self.facts.dots))
        found = self._dot(op) if op.name == "dot" else self._cycles(op, tiles)
        is_epilogue = self.facts.accumulators and not self.facts.in_a_dot_loop(op)
        return (
            Cycles(*(each / self.table.blocks for each in found))._replace(stalls=found.stalls)
            if is_epilogue
            else found
        )

    def _cycles(self, op: Op, tiles: list[Value]) -> Cycles:
        facts, latencies, count = self.facts, self.target.latencies, self.resources.per_thread(tiles[0])
        if is_elementwise(op):
            if op.name == "add" and any(value.made_by("dot") for value in op.operands):
                return Cycles()
            alu, special = elementwise_cycles(op, self.uses, facts.remat, self.target.rates)
            return Cycles(alu=count * alu, special=count * special)
        if is_reduction(op):
            tilings = [self.resources.tilings[d] for d in facts.sources.get(op.operands[0], ()) if d in facts.mmas]
            crosses = tilings[0].by_columns > 1 if tilings else self.table.warps > 1
            stalls = (2 if tilings else 5) * SHUFFLE_CYCLES + crosses * 4 * latencies.barrier
            return Cycles(
                alu=self.resources.per_thread(op.operands[0]) * (1 if op.name == "reduce" else 4), stalls=stalls
            )
        if op.name == "load" and op.result in facts.staged:
            is_read = op.result not in facts.operands
            return Cycles(shared=is_read * self._shared_cycles(op.result), stalls=latencies.copy_issue)
        if self.resources.is_staged_store(op):
            return Cycles(shared=self._shared_cycles(op.operands[1]), stalls=2 * latencies.barrier)
        if is_global_access(op):
            return Cycles(alu=2 * count, stalls=latencies.load * (op.name == "load"))
        return Cycles()

    def _dot(self, op: Op) -> Cycles:
        resources, latencies = self.resources, self.target.latencies
        total = Cycles(stalls=latencies.dot_issue)
        for tile, passes in resources.written_operands(op):
            total = total.plus(Cycles(shared=passes * self._shared_cycles(tile), stalls=passes * 4 * latencies.barrier))
        count = resources.per_thread(op.result)
        if not (tiling := resources.tilings.get(op)):
            return total.plus(Cycles(alu=count * self.shape(op.operands[0])[1]))
        arithmetic, read = resources.mma_cycles(op, tiling, resources.in_registers(op))
        return total.plus(Cycles(np.maximum(arithmetic, read), count * promotes(op), 0, read, latencies.dot))

    def timing(self, loop: Op, cycles: Cycles) -> LoopTiming:
        """Arithmetic runs under its warpgroup's own dots only if there are registers for two iterations."""
        interval = super().timing(loop, cycles).interval
        dots = [op for op in loop.regions[-1].ops if op in self.facts.mmas]
        if not dots:
            return super().timing(loop, cycles)
        arithmetic = np.maximum(cycles.alu, cycles.special) + cycles.alu / 2 + cycles.stalls
        if not self.facts.is_chained and self.target.mma.is_async and not any(map(promotes, dots)):
            return LoopTiming(interval, np.maximum(cycles.tensor, arithmetic))
        passes = (each for dot in dots for _, each in self.resources.written_operands(dot))
        in_lockstep = sum(passes) > 0  # Warpgroups that share an operand wait for each other.
        spare = self.resources.budget(1)[0] - self.resources.registers
        overlaps = (
            self.target.mma.is_async
            and self.resources.overlaps
            and spare >= self.resources.per_thread(dots[0].result) / 2
        )
        hidden = np.minimum(cycles.tensor, arithmetic) * np.where(overlaps, 0.75, 0)
        return LoopTiming(
            np.maximum(interval, arithmetic),
            np.where(in_lockstep, cycles.tensor * self.groups, cycles.tensor - hidden) + arithmetic,
        )

    def transfer(self, op: Op, reference: Reference, shape: Sequence[Counts]) -> Transfer:
        facts, table, ref = self.facts, self.table, op.operands[0]
        run = row_bytes(reference, shape, root_array(ref).name in facts.gathered)
        is_staged = self.resources.is_staged_store(op) if writes_global(op) else op.result in facts.staged
        depth = None
        if is_staged and not writes_global(op):
            depth = self.resources.depth if facts.in_a_dot_loop(op) else self.resources.depth_before_loops
        if not is_staged or not facts.by_tma(ref):
            return Transfer(run, depth=depth)
        sharers: Counts = 1
        position = self.uses.sources([ref])
        for index, blocks in zip(self._indices[::-1], (table.columns, table.rows), strict=False):
            sharers = sharers * blocks if index not in position and not writes_global(op) else sharers
        least = WIDE_ROW_BYTES if reference.ends_with_row else 1
        return Transfer(np.maximum(np.gcd(run, LINE_BYTES), np.minimum(run, least)), True, sharers, depth)
