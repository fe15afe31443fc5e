"""The cost model of a kernel that has roles and layouts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tiledsl.ir.nodes import KernelIR, Op, Traversal, root_array, tile_bytes
from tiledsl.ir.table import is_mma, writes_global
from tiledsl.passes.analysis import tma
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.analysis.obstacle import Obstacle
from tiledsl.passes.analysis.producers import filled_pipeline
from tiledsl.passes.analysis.ranges import RangeAnalysis
from tiledsl.passes.analysis.references import Reference, Storage, View, access_target, shared_layouts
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
from tiledsl.passes.scheduler.op_costs import ALU, SHARED, SPECIAL, TENSOR, Costs
from tiledsl.targets import WARP, WARPGROUP, Target

_SAMPLES = 2048
_USUAL_REGISTERS = 64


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
    prologue: float
    epilogue: float
    """The shares of a grid iteration's own time that come before its first loop, and after its last."""


@dataclass(frozen=True)
class CostModel:
    kernel: KernelIR
    target: Target
    traversal: Traversal
    intervals: Mapping[Op, LoopTiming]
    """For the loops that have been solved. Others are taken to reach their resource bound."""
    replicas: int = 1
    multicast: Mapping[Storage, int] = field(default_factory=dict)
    shared_bytes: int = 0
    depths: Mapping[str, int] = field(default_factory=dict)
    """Of the pipelines, where they are not yet those of `kernel`."""
    slices: int = 1
    jam: int = 1
    registers: int = _USUAL_REGISTERS
    slowdown: float = 1
    """What ptxas reports, once it has run."""

    @np.errstate(all="ignore")  # A call's scalars may be so large that bounds wrap.
    def predict(self, call: Call) -> Estimate:
        count, traversal, coefficients = _LoweredCount(self, call), self.traversal, self.target.coefficients
        run = traversal.band * count.counts[traversal.order[-1]] if traversal.reverse else 0
        occupancy = self.per_sm(), bool(traversal.resident), self.shared_bytes
        blocks = Blocks(traversal.cluster_shape, *occupancy, self.replicas, longest_first=run)
        work = {name: float(np.mean(amount)) for name, amount in launch_work(count, blocks).items()}
        work["multicast"], work["workspace"] = count.multicasts, self.slices > 1
        work |= {name: work[name] / self.jam for name in ("own", "stall", "drain") if name in work}  # Roles overlap.
        seconds, worst = (
            self.slowdown * float(formula.seconds(work, each))
            for each in (coefficients, replace(coefficients, waiting=coefficients.tensor))
        )
        bottleneck, phases = formula.bottleneck(work, coefficients), [float(np.mean(each)) for each in count.phases]
        ends = [each / max(sum(phases), 1) * (len(phases) > 1) for each in (phases[0], phases[-1])]
        return Estimate(seconds, bottleneck, work["flop"], work["memory_byte"], work, worst, ends[0], ends[1])

    def per_sm(self) -> int:
        if self.traversal.resident:
            return self.traversal.resident
        warps = sum(role.attrs["warps"] * role.attrs["replicas"] for role in self.kernel.roles)
        if any(map(is_mma, self.kernel.body.walk())):
            return 1 + (warps <= WARPGROUP and self.shared_bytes <= self.target.shared.bytes_for(2))
        return int(blocks_per_sm(warps, self.registers, self.shared_bytes, self.target))


def blocks_per_sm(warps: Counts, registers: Counts, shared_bytes: Counts, target: Target) -> Counts:
    file = target.registers
    by_registers = file.size // (WARP * warps * (-(-np.maximum(registers, 1) // file.step) * file.step))
    by_memory = (target.shared.bytes + target.shared.reserved) // (shared_bytes + target.shared.reserved)
    return np.clip(np.minimum(np.minimum(by_registers, by_memory), 2 * target.max_warps // warps), 1, 32)


class _LoweredCount(WorkCount):
    def __init__(self, model: CostModel, call: Call) -> None:
        super().__init__(kernel := model.kernel, Uses(kernel), model.target, call, _SAMPLES)
        self.model, self.layouts, self.multicasts = model, shared_layouts(kernel), False
        self.ranges = RangeAnalysis(kernel)
        own = {op.attrs["name"]: op.attrs["depth"] for op in kernel.body.ops if op.name == "pipeline"}
        self.depths = {**own, **model.depths}
        for op in kernel.body.ops:
            if op.name == "role":
                self.costs = Costs(op, self.uses, model.target, model.traversal.pair)
                self.groups, self.replicas = op.attrs["warps"] / WARPGROUP, op.attrs["replicas"]
                self.count(op.regions[0], 0.0)
            else:
                self.evaluate(op)

    def cycles(self, op: Op) -> Cycles:
        # A rescale is skipped whenever no row max has moved, which is usual after the first iterations.
        if op.attrs.get("skip_ones"):
            return Cycles()
        if op.name == "cluster_reduce" and self.has_dots:
            self.work["reduction"] = 1.0
            self.work["remote_byte"] += tile_bytes(op.operands[0]) * (1 - 1 / self.model.traversal.cluster)
            return Cycles()
        if self.model.slices > 1 and (ref := access_target(op)) and root_array(ref).op:
            self.work["workspace_byte"] += tile_bytes(ref) * (1 + self.model.slices) * (op.name == "store")
            return Cycles()
        if (
            op.name == "dot_async"
            and op.result.layout
            and isinstance(self.costs.cores.plan(op, self.layouts), Obstacle)
        ):
            return Cycles(alu=op.result.layout.register_count * op.operands[0].shape[1])
        cost = self.costs.of(op)
        return Cycles(cost.units[TENSOR], cost.units[ALU], cost.units[SPECIAL], cost.units[SHARED], cost.stalls)

    def timing(self, loop: Op, cycles: Cycles) -> LoopTiming:
        return self.model.intervals.get(loop) or super().timing(loop, cycles)

    def transfer(self, op: Op, reference: Reference, shape: Sequence[Counts]) -> Transfer:
        """On an H100, 256x144 tiles, whose boxes have rows of 32 bytes, take 1.6 times as long as 144x256 ones."""
        ref = access_target(op)
        run = row_bytes(Reference.of(ref, self.ranges) if ref and reference.gathers else reference, shape)
        if op.name != "copy_async":
            return Transfer(run)
        storage = (view := View.of(op.operands[not writes_global(op)])).storage
        layout, atom, traversal = self.layouts[storage], self.target.copy, self.model.traversal
        depth = self.depths.get(filled_pipeline(op) or "")
        if tma.start_obstacle(reference, self.ranges, self.uses):
            return Transfer(reference.array.dtype.itemsize, depth=depth)
        if not atom.is_bulk or not isinstance(tma.plan_boxes(reference, view, layout, atom), tma.Boxes):
            return Transfer(run, depth=depth)
        along = op.attrs["along"] if op.attrs["multicast"] else self.model.multicast.get(storage)
        sharers = 1 if along is None else traversal.sharers(along)
        self.multicasts |= sharers > 1
        return Transfer(layout.panel * reference.array.dtype.itemsize, True, sharers, depth)
