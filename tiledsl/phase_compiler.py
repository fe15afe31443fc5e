"""The driver for a kernel of several grids: schedule each phase, join them, verify the whole, and generate code."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from tiledsl.advice import Compiled, advise
from tiledsl.codegen_ptx import toolchain
from tiledsl.codegen_ptx.module import Module, lower
from tiledsl.codegen_ptx.one_launch import link
from tiledsl.compiler import Resources, compile_kernel, proved_schedule, slowdown_of
from tiledsl.constraints import Constraints
from tiledsl.diagnostics import Code, Diagnostic, Error, error
from tiledsl.ir.launch import LaunchDescription, constant_expression, interface_of
from tiledsl.ir.nodes import KernelIR, Op, Traversal
from tiledsl.ir.phases import is_one_launch
from tiledsl.ir.ranks import peer_arrays
from tiledsl.ir.verify import check
from tiledsl.passes.allocation.shared_memory import allocate_shared_memory
from tiledsl.passes.allocation.warps import check_warps
from tiledsl.passes.canonical.merge_arrays import merge_identical_arrays
from tiledsl.passes.phases.attach_waits import attach_waits
from tiledsl.passes.phases.split import Phase, join, program_of, split
from tiledsl.passes.phases.waits import accesses, insert_waits
from tiledsl.passes.pipeline import FINISH, Decisions, run
from tiledsl.passes.plan import Plan, WaitPlan
from tiledsl.passes.rewrite import set_attributes
from tiledsl.passes.scheduler.cost_model import Call, CostModel
from tiledsl.passes.scheduler.cost_model.phases import PhasedModel
from tiledsl.passes.scheduler.manual import complete
from tiledsl.passes.scheduler.phases import Planned, for_each_phase, plan_one_launch, plan_overlapping, ranked_lowerings
from tiledsl.passes.scheduler.search import candidates_of, plans_to_try
from tiledsl.passes.scheduler.tile_scheduler import most_blocks_per_sm
from tiledsl.targets import WARP, Target
from tiledsl.verifier import padding_warnings, require_order, verify_protocol

_Scheduled = tuple[KernelIR, Plan, CostModel]


def compile_phases(kernel: KernelIR, target: Target, constraints: Constraints, debug: bool = False) -> Linked:
    check(kernel)
    phases, own, pinned = split(kernel), for_each_phase(constraints, kernel), constraints.plan
    warnings = [each for phase in phases for each in padding_warnings(merge_identical_arrays(phase.kernel))]
    if pinned and (len(pinned.phases) != len(phases) or constraints.launches):
        reason = "`launches` conflicts with it" if constraints.launches else f"the kernel has {len(phases)} grids"
        raise error(Code.CONSTRAINTS, f"the pinned plan does not fit: {reason}", kernel.location)
    if phases[0].op.name == "phase":
        parts = [_completed(phase, target, own, warnings) for phase in phases]
        scheduled = join(kernel, [each[0] for each in parts], [_own_attributes(phase.op) for phase in phases])
        return Linked(scheduled, parts, target, constraints, debug, warnings)
    require_order(kernel)
    if peer_arrays(kernel):
        phases = tuple(replace(phase, kernel=attach_waits(phase.kernel)) for phase in phases)
    wanted = pinned.launches if pinned else constraints.launches
    if not wanted and [name for _, name in ranked_lowerings(kernel, target, constraints, Call())][:1] == ["one"]:
        with contextlib.suppress(Error):
            return compile_phases(kernel, target, replace(constraints, launches="one"), debug)
    if pinned:
        parts = [
            _pinned(phase, target, replace(own, plan=plan)) for phase, plan in zip(phases, pinned.phases, strict=True)
        ]
    elif wanted == "one":
        parts = [_proved(each) for each in plan_one_launch(kernel, target, own)]
    else:
        parts = [_separate(phase, target, own, debug) for phase in phases]
    kernels = [each[0] for each in parts]
    attrs = [{"launches": "one"} if wanted == "one" else {"overlap": _streams(plan)} for _, plan, _ in parts]
    scheduled = join(kernel, insert_waits(phases, kernels) if wanted == "one" else kernels, attrs)
    return Linked(scheduled, parts, target, constraints, debug, warnings)


def _streams(plan: Plan) -> bool:
    return bool(plan.structure and plan.structure.streams)


def _own_attributes(phase: Op) -> dict[str, object]:
    return {name: phase.attrs[name] for name in ("launches", "overlap")}


def _completed(phase: Phase, target: Target, constraints: Constraints, warnings: list[Diagnostic]) -> _Scheduled:
    """In one launch the next phase inherits the pipelines, so an unknown verdict is an error too."""
    written, plan = complete(phase.kernel, target, constraints)
    report = verify_protocol(written, by_hand=True)
    if report.verdict == "refuted" or (report.verdict != "proved" and phase.op.attrs["launches"] == "one"):
        raise Error(replace(each, severity="error") for each in report.diagnostics)
    warnings += report.diagnostics
    return written, plan, CostModel(written, target, plan.traversal or Traversal(()), {})


def _pinned(phase: Phase, target: Target, constraints: Constraints) -> _Scheduled:
    return _proved(next(plans_to_try(candidates_of(phase.kernel, target, constraints))))


def _proved(planned: Planned) -> _Scheduled:
    (candidate, plan), doubts = planned, list[Diagnostic]()
    if not (scheduled := proved_schedule(candidate, plan, doubts)):
        message, help = "no schedule of this phase could be proved safe", 'try `launches="separate"`'
        raise Error([Diagnostic(Code.CONSTRAINTS, message, candidate.context.kernel.location, help), *doubts])
    shared = {each.name for each in plan.pipelines if each.ring}
    changes: dict[Op, dict[str, object]] = {
        op: {"ring": True} for op in scheduled.body.ops if op.name == "pipeline" and op.attrs["name"] in shared
    }
    changes |= {role: {"registers": plan.roles[-1].registers} for role in scheduled.roles[-1:]}
    return set_attributes(scheduled, changes), plan, candidate.model(plan)


def _separate(phase: Phase, target: Target, constraints: Constraints, debug: bool) -> _Scheduled:
    if any(op.name in ("signal_flag", "barrier") for op in phase.kernel.body.walk()):
        constraints = replace(constraints, cluster=1, replicas=1)
    with contextlib.suppress(Error):
        if planned := plan_overlapping(phase, target, constraints):
            return _proved(planned)
    alone = compile_kernel(phase.kernel, target, constraints, debug)
    return alone.scheduled, alone.plan, alone.model


def _waits(phases: Sequence[Phase]) -> Iterator[WaitPlan]:
    def place(op: Op) -> str:
        return f"{Path(op.location.file).name}:{op.location.line}" if op.location else "?"

    for phase in phases:
        for role in phase.kernel.roles:
            for wait in (op for op in role.walk() if op.name == "wait_for"):
                for other in (phases[number] for number in wait.attrs["phases"]):
                    theirs = list(accesses(other.kernel, *other.kernel.body.ops))
                    pairs = ((a.op, b.op) for a in accesses(phase.kernel, role) for b in theirs if a.conflicts_with(b))
                    ours, cause = next(pairs, (wait, other.op))
                    yield WaitPlan(phase.number, role.attrs["name"], other.number, place(ours), place(cause))


class Linked:
    """As a `Compilation`. All of its code follows from `scheduled`."""

    def __init__(
        self,
        scheduled: KernelIR,
        parts: Sequence[_Scheduled],
        target: Target,
        constraints: Constraints,
        debug: bool,
        warnings: list[Diagnostic],
    ) -> None:
        check(scheduled)
        require_order(scheduled)
        self.scheduled, self.target, self._warnings = scheduled, target, warnings
        self._phases, is_one = split(scheduled), is_one_launch(scheduled)
        finished = [run(FINISH, phase.kernel, Decisions(target)) for phase in self._phases]
        if is_one:
            modules = [link(scheduled, self._phases, finished, target, debug, constraints.jitter)]
        else:
            modules = [self._own_launch(*each, debug, constraints) for each in zip(self._phases, finished, strict=True)]
        self.llvm = toolchain.NEXT_MODULE.join(module.llvm for module in modules)
        launches, program = tuple(module.launch for module in modules), () if is_one else program_of(scheduled)
        self.description = LaunchDescription(interface_of(scheduled), target.name, launches, program)
        plans, waits = tuple(plan for _, plan, _ in parts), tuple(_waits(self._phases))
        self.plan = Plan(None, (), (), (), None, phases=plans, launches="one" if is_one else "separate", waits=waits)
        self._model = PhasedModel(scheduled, target, tuple(model for _, _, model in parts), is_one)
        self.warps = max(sum(role.warps for role in plan.roles) for plan in plans)

    def _own_launch(self, phase: Phase, kernel: KernelIR, debug: bool, constraints: Constraints) -> Module:
        check_warps(kernel, self.target)
        module = lower(kernel, allocate_shared_memory(kernel, self.target), self.target, debug, constraints.jitter)
        resident = module.launch.resident
        if phase.op.attrs["overlap"]:
            resident = -(-resident // 2)
        elif constraints.persistent is None:
            resident = most_blocks_per_sm(kernel, self.target) or resident
        grid = module.launch.grid or (constant_expression(0),)
        return replace(module, launch=replace(module.launch, resident=resident, grid=grid))

    @cached_property
    def ptx(self) -> str:
        return toolchain.to_ptx(self.llvm, self.target)

    @cached_property
    def _assembly(self) -> toolchain.Assembly:
        return toolchain.assemble(self.ptx, self.target)

    @property
    def cubin(self) -> bytes:
        return self._assembly.cubin

    @property
    def slowdown(self) -> float:
        return slowdown_of(self._assembly)

    @property
    def model(self) -> PhasedModel:
        return self._model

    @property
    def resources(self) -> Resources:
        """The most that any launch takes."""
        shared, threads = (
            max(getattr(x, name) for x in self.description.launches) for name in ("shared_bytes", "threads")
        )
        return Resources(self._assembly.registers, shared, self._assembly.spill_bytes, threads)

    @property
    def advice(self) -> list[Diagnostic]:
        """ptxas reports on the whole, so what it finds is told of the phase with the largest tiles."""
        used, found = self.resources, list(self._warnings)

        def largest_tile(phase: Phase) -> int:
            values = (value for op in phase.kernel.body.walk() for value in op.results)
            return max((value.layout.register_count for value in values if value.layout), default=0)

        for phase, plan in zip(self._phases, self.plan.phases, strict=True):
            if any(op.name == "barrier" for op in phase.kernel.body.walk()):
                continue
            is_largest = phase is max(self._phases, key=largest_tile)
            assembled = (used.spill_bytes, self._assembly.serialised) if is_largest else (0, None)
            figures = used.threads // WARP, 0, 0, *assembled
            found += advise(Compiled(phase.kernel, self.target, not plan.structure, {}, *figures))
        return list(dict.fromkeys(found))
