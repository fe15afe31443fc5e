"""A plan: every choice that turns a serial kernel into a scheduled one, and what the model expects of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tiledsl.ir.nodes import Traversal

GROUPING = 10
"""Raise it whenever some kernel may get other loops, steps or pipelines, so that stored plans are migrated."""


@dataclass(frozen=True)
class Structure:
    """The choices that decide which operations there are to schedule."""

    warps: int
    """The number of consumer warps."""
    loader: bool = False
    """A producer role issues the loads."""
    prefetch: bool = False
    """Loops without a dot load through pipelines too."""
    store_bytes: int = 0
    """Staging memory of the TMA-store epilogue, for each shape of tile."""
    frugal: bool = False
    """Operands of one shape reuse one buffer, even within a loop."""
    flips: tuple[int, ...] = ()
    """The dots that are computed transposed (swap-AB), numbered in source order."""
    helper: bool = False
    """A producer role computes the operands that come from loads alone, such as dequantised weights."""
    replicas: int = 1
    """Groups of `warps` that take the block's grid iterations in turn, as in CUTLASS's ping-pong kernels."""
    split: int = 1
    """Split-K: the blocks of a cluster that share each grid iteration. They lie along a new last axis of the grid."""
    slices: int = 1
    """Split-K through a workspace: each slice of the loop has a block, or such a cluster, along a new first axis."""
    streams: bool = False
    """Of a phase: large loads from arrays that no phase writes go through pipelines, wherever they are in the grid."""
    issuer: bool = False
    """Dots accumulate in tensor memory, and a producer role issues them."""
    jam: int = 1
    """With an issuer: the neighbouring grid iterations that a block takes at once, each with a compute role."""
    pair: bool = False
    """With an issuer: two blocks run their dots as one, and each loads half of the second operands."""

    @property
    def compute_roles(self) -> list[str]:
        return [f"compute{number}" for number in range(self.jam)] if self.jam > 1 else ["compute"]


def is_computing(role: str) -> bool:
    """Whether a role of a plan is no producer."""
    return role.startswith("compute")


@dataclass(frozen=True)
class RolePlan:
    name: str
    warps: int
    registers: int
    replicas: int = 1


@dataclass(frozen=True)
class PipelinePlan:
    name: str
    depth: int
    slot_bytes: int
    ring: bool = False
    """It shares its slots with the other phases of one launch."""
    columns: int = 0
    """Of tensor memory, for each slot."""

    @property
    def size(self) -> str:
        parts = [f"{self.slot_bytes / 1024:.3g} KiB"] * (self.slot_bytes >= 1024 or not self.columns)
        return " and ".join(parts + [f"{self.columns} columns of tensor memory"] * bool(self.columns))


@dataclass(frozen=True)
class StepPlan:
    """One node of a loop's graph. It starts `time` cycles into its iteration, and so in stage `time // interval`."""

    label: str
    agent: str
    time: int
    cycles: int
    unit: str


@dataclass(frozen=True)
class LoopPlan:
    number: int
    """Among the kernel's `for` loops, in source order."""
    line: int | None
    initiation_interval: int
    bound: int
    bottleneck: str
    """The resource bound (ResMII) on the initiation interval, and the resource that sets it."""
    proof: str
    groups: int
    """Warpgroups that run the steps, each later than the last by an equal share of the interval."""
    steps: tuple[StepPlan, ...]

    @property
    def stages(self) -> int:
        stages = [
            step.time // self.initiation_interval
            for step in self.steps
            if is_computing(step.agent) or step.agent == "issuer"
        ]
        return max(stages, default=0) - min(stages, default=0) + 1


@dataclass(frozen=True)
class AutoSize:
    name: str
    size: int


@dataclass(frozen=True)
class WaitPlan:
    """Why a role of one phase waits for another phase: the first two accesses that conflict, as `file:line`."""

    phase: int
    role: str
    awaited: int
    place: str
    cause: str


@dataclass(frozen=True)
class Plan:
    structure: Structure | None
    """None for a kernel whose author wrote the schedule."""
    roles: tuple[RolePlan, ...]
    pipelines: tuple[PipelinePlan, ...]
    loops: tuple[LoopPlan, ...]
    traversal: Traversal | None
    ping_pong: bool = False
    """The consumer warpgroups take turns to issue their dots, as in FlashAttention-3."""
    grouping: int = 1
    """The `GROUPING` of the compiler that listed the loops' steps."""
    sizes: tuple[AutoSize, ...] = ()
    """What the compiler chose for each `tile.auto`."""
    phases: tuple[Plan, ...] = ()
    launches: Literal["separate", "one"] | None = None
    waits: tuple[WaitPlan, ...] = ()
    """A kernel of several grids has these three, and its phases have the rest."""

    @property
    def all_loops(self) -> list[LoopPlan]:
        return [*self.loops, *(loop for phase in self.phases for loop in phase.all_loops)]

    def __str__(self) -> str:
        lines = [] if self.structure or self.phases else ["written by hand"]
        lines += [f"tiles: {', '.join(f'{each.name}={each.size}' for each in self.sizes)}"] * bool(self.sizes)
        lines += [f"launches: {self.launches}"] * bool(self.phases)
        for number, phase in enumerate(self.phases):
            waits = (
                f"{x.role} waits at {x.place} for phase {x.awaited}, at {x.cause}"
                for x in self.waits
                if x.phase == number
            )
            lines += [f"phase {number}:", *(f"  {line}" for line in (*waits, *str(phase).splitlines()))]
        for role in self.roles:
            budget = f", {role.registers} registers a thread" if role.registers else ""
            copies = f"{role.replicas} x " * (role.replicas > 1)
            lines.append(f"role {role.name}: {copies}{role.warps} warp{'s' * (role.warps > 1)}{budget}")
        lines += ["its warpgroups take turns on the tensor cores"] * self.ping_pong
        lines += [f"pipeline {p.name}: {p.depth} x {p.size}{', in the ring' * p.ring}" for p in self.pipelines]
        if traversal := self.traversal:
            order = traversal.order
            blocks = f"persistent, {traversal.resident} for each SM" if traversal.resident else "one for each iteration"
            blocks += ", from a queue" * traversal.dynamic
            blocks += (
                ", in pairs" if traversal.pair else f", in clusters of {traversal.cluster}" * (traversal.cluster > 1)
            )
            blocks += ", two iterations at a time" * bool(self.structure and self.structure.jam > 1)
            if traversal.across > 1:
                blocks += f" ({' by '.join(f'{n} along axis {axis}' for axis, n in traversal.cluster_shape.items())})"
            blocks += " that share an iteration" * bool(self.structure and self.structure.split > 1)
            if self.structure and self.structure.slices > 1:
                blocks += f", with the loop in {self.structure.slices} slices"
            band = f", axis {order[-2]} in bands of {traversal.band}" if traversal.fastest != order[-1] else ""
            backwards = "".join(f", axis {axis} backwards" for axis in traversal.reverse)
            lines.append(f"blocks: {blocks}; grid axes {list(order)} from slowest to fastest{band}{backwards}")
        for loop in self.loops:
            interval = loop.initiation_interval
            lines.append(
                f"loop at line {loop.line}: an iteration every {interval} cycles, {loop.proof} "
                f"(bound {loop.bound}, by the {loop.bottleneck})"
            )
            for step in sorted((s for s in loop.steps if s.agent), key=lambda s: (s.agent, s.time % interval)):
                lines.append(
                    f"  {step.agent:8} cycle {step.time % interval:5}  stage {step.time // interval:2}  {step.label}"
                )
        return "\n".join(lines)
