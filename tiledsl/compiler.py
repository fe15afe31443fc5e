"""The driver: schedule a kernel, verify the schedule, and generate code. `passes/pipeline.py` lists the passes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from tiledsl.advice import Compiled, advise
from tiledsl.advice.registers import HARMLESS_SPILL_BYTES
from tiledsl.codegen_ptx import toolchain
from tiledsl.codegen_ptx.module import Module, lower
from tiledsl.constraints import Constraints
from tiledsl.diagnostics import Code, Diagnostic, Error
from tiledsl.ir.launch import LaunchDescription, interface_of
from tiledsl.ir.nodes import KernelIR, Op, Traversal
from tiledsl.ir.table import is_issuer
from tiledsl.ir.text import print_kernel
from tiledsl.ir.verify import check
from tiledsl.passes.allocation.shared_memory import allocate_shared_memory
from tiledsl.passes.allocation.warps import check_warps, even_share, launch_registers
from tiledsl.passes.analysis.obstacle import Obstacle
from tiledsl.passes.canonical.merge_arrays import merge_identical_arrays
from tiledsl.passes.pipeline import FINISH, Decisions, observed, run
from tiledsl.passes.plan import Plan
from tiledsl.passes.scheduler.candidate import Candidate
from tiledsl.passes.scheduler.cost_model import Call, CostModel
from tiledsl.passes.scheduler.manual import complete, is_hand_scheduled
from tiledsl.passes.scheduler.search import candidates_of, plans_to_try
from tiledsl.passes.scheduler.tile_scheduler import most_blocks_per_sm
from tiledsl.passes.scheduler.warp_count import is_free_to_choose, with_enough_warps
from tiledsl.targets import WARP, Target
from tiledsl.verifier import padding_warnings, require_order, verify_protocol

_FEW_BLOCKS, _FEW_WARPS = 4, 20
"""On an SM."""
_UNMEASURED_SPILL = 1.25
"""No spill beside an issuer is known to be harmless, so any counts as this factor on the time."""


def compile_kernel(kernel: KernelIR, target: Target, constraints: Constraints, debug: bool = False) -> Compilation:
    """Only ptxas knows whether a plan spills or serialises its dots. If the best does, or fails, others are tried."""
    check(kernel)
    if not kernel.is_phase:
        require_order(kernel)
    constraints = replace(constraints, tcgen05=constraints.tcgen05 and bool(target.tensor_memory))
    constraints = replace(constraints, launches=None)  # One grid is one launch either way.
    if constraints.plan and constraints.plan.phases:
        message = "the pinned plan does not fit: it is for a kernel of several grids"
        raise Error([Diagnostic(Code.CONSTRAINTS, message, kernel.location)])
    warnings = padding_warnings(merge_identical_arrays(kernel))

    def generate_code(scheduled: KernelIR, plan: Plan, model: CostModel, serial: Mapping[Op, Obstacle]) -> Compilation:
        check_warps(scheduled, target)
        finished = run(FINISH, scheduled, Decisions(target))
        module = lower(finished, allocate_shared_memory(finished, target), target, debug, constraints.jitter)
        if plan.structure and constraints.persistent is None and (most := most_blocks_per_sm(scheduled, target)):
            module = replace(module, launch=replace(module.launch, resident=most))
        compilation = Compilation(scheduled, plan, model, module, warnings, serial)
        compilation.is_shallow = constraints.stages == 1
        return compilation

    if is_hand_scheduled(kernel):
        written, plan = complete(kernel, target, constraints)
        check(written)
        if (report := verify_protocol(written, by_hand=True)).verdict == "refuted":
            raise Error(report.diagnostics)
        warnings[:0] = report.diagnostics
        return generate_code(written, plan, CostModel(written, target, plan.traversal or Traversal(()), {}), {})
    best: Compilation | None = None
    doubts: list[Diagnostic] = []
    faults: list[Error] = []

    def build(candidate: Candidate, plan: Plan | None = None) -> Compilation | None:
        scheduled = proved_schedule(candidate, plan := plan or candidate.best_plan, doubts)
        return generate_code(scheduled, plan, candidate.model(plan), candidate.serial_loops) if scheduled else None

    for candidate, plan in plans_to_try(candidates_of(kernel, target, constraints)):
        if best and best.model.predict(Call()).worst <= candidate.model(plan).predict(Call()).worst:
            continue
        try:
            if not (tried := build(candidate, plan)):
                continue
            if is_free_to_choose(candidate):
                return with_enough_warps(candidate, tried, build)
            if not (plan.loops or candidate.structure.issuer) or tried.slowdown == 1:
                return tried
        except Error as fault:
            if fault.diagnostics[0].code == Code.INTERNAL:
                raise
            faults.append(fault)
            continue
        if candidate.is_crowded and not constraints.plan:
            continue
        best = min(best or tried, tried, key=lambda each: each.model.predict(Call()).worst)
    if best:
        return best
    if constraints.tcgen05 and not constraints.plan:
        plain = compile_kernel(kernel, target, replace(constraints, tcgen05=False), debug)
        message = "the dots do not use tensor memory, since no such schedule both fits and is proved"
        plain.warnings.append(Diagnostic(Code.SLOW_DOT, message, kernel.location, severity="advice"))
        return plain
    if faults:
        raise faults[0]
    if not (constraints.plan or constraints.stages):
        with contextlib.suppress(Error):
            shallow = compile_kernel(kernel, target, replace(constraints, stages=1), debug)
            message = "loads are not pipelined, since the verifier could prove no deeper schedule"
            remedy = "compute the loops' bounds in fewer steps, or pass `stages=1` to skip the attempts"
            shallow.warnings.append(Diagnostic(Code.NOT_PIPELINED, message, kernel.location, remedy, severity="advice"))
            return shallow
    if constraints != Constraints(
        jitter=constraints.jitter, fast_math=constraints.fast_math, tcgen05=constraints.tcgen05
    ):
        message = "no schedule that meets the given plan or constraints could be proved safe"
        raise Error([Diagnostic(Code.CONSTRAINTS, message, kernel.location, "leave more to the compiler"), *doubts])
    message = "the compiler could not prove any of its own schedules for this kernel"
    raise Error([Diagnostic(Code.INTERNAL, message, kernel.location, "please report this"), *doubts])


def dump_passes(
    kernel: KernelIR,
    target: Target,
    constraints: Constraints,
    write: Callable[[str], object],
    driver: Callable[..., Compilation],
) -> None:
    """Write each pass's name and time, and the IR after it: for the plan that wins, or else up to the failure."""

    def show(name: str, seconds: float | None, after: KernelIR) -> None:
        took = "does not apply\n" if seconds is None else f"{1e3 * seconds:.1f} ms\n{print_kernel(after)}"
        write(f"# pass {name}: {took}")

    with contextlib.suppress(Exception):  # Any failure recurs below, after the passes before it are shown.
        if (plan := driver(kernel, target, constraints).plan).structure or plan.phases:
            constraints = Constraints(plan=plan, fast_math=constraints.fast_math)
    with observed(show):
        driver(kernel, target, constraints)


def proved_schedule(candidate: Candidate, plan: Plan, doubts: list[Diagnostic]) -> KernelIR | None:
    for minimal in False, True:
        check(scheduled := candidate.specialize(plan, minimal))
        # An unproved schedule is dropped either way, so one search for a counterexample is enough to reveal a bug.
        report = verify_protocol(scheduled, search=not (doubts or minimal))
        if report.verdict == "proved":
            return scheduled
        if report.verdict == "refuted":
            message = "the compiler made a schedule that its verifier refutes"
            raise Error(
                [Diagnostic(Code.INTERNAL, message, scheduled.location, "please report this"), *report.diagnostics]
            )
    doubts += report.diagnostics
    return None


@dataclass(frozen=True)
class Resources:
    registers: int
    """Of each thread at launch, before roles move any."""
    shared_bytes: int
    spill_bytes: int
    threads: int


def slowdown_of(assembly: toolchain.Assembly) -> float:
    """A rough factor on the time, for the spills and serialised dots that ptxas reports."""
    spilled = max(assembly.spill_bytes - HARMLESS_SPILL_BYTES, 0)
    return (1 + spilled / 1024) * (1.5 if assembly.serialised else 1)


class Compilation:
    """A scheduled kernel and its LLVM IR. LLVM and ptxas are slow, and run when their results are asked for."""

    def __init__(
        self,
        scheduled: KernelIR,
        plan: Plan,
        model: CostModel,
        module: Module,
        warnings: Iterable[Diagnostic],
        serial_loops: Mapping[Op, Obstacle],
    ) -> None:
        self._module, self.warnings, self._serial_loops = module, list(warnings), serial_loops
        self.scheduled, self.plan, self._model = scheduled, plan, model
        self.target = target = model.target
        self.llvm, self.is_shallow = self._module.llvm, False
        launches = (self._module.launch,) if self._module.launch.grid else ()
        self.description = LaunchDescription(interface_of(scheduled), target.name, launches)

    @cached_property
    def ptx(self) -> str:
        return toolchain.to_ptx(self.llvm, self.target)

    @cached_property
    def _assembly(self) -> toolchain.Assembly:
        """With few warps, the registers that no further block could use let ptxas issue more loads ahead."""
        least, warps = self._least, self._module.launch.threads // WARP
        if ".minnctapersm" in self.ptx or least.registers <= even_share(1, _FEW_WARPS, self.target):
            return least
        fits = (n for n in range(_FEW_WARPS, 0, -1) if even_share(warps, n, self.target) >= least.registers)
        blocks = next((n for n in fits if self._module.launch.shared_bytes <= self.target.shared.bytes_for(n)), 1)
        roomy = toolchain.assemble(self.ptx, self.target, blocks)
        return roomy if roomy.registers > least.registers and roomy.spill_bytes <= least.spill_bytes else least

    @cached_property
    def _least(self) -> toolchain.Assembly:
        """Left to itself, ptxas may take a few registers more than would let another block share the SM."""
        free, warps = toolchain.assemble(self.ptx, self.target), self._module.launch.threads // WARP
        # `setmaxnreg` would block for ever if the block were launched with fewer registers than its roles share.
        assert "setmaxnreg" not in self.llvm or free.registers >= launch_registers(self.scheduled, self.target)
        counts = range(2, _FEW_BLOCKS + 1) if ".minnctapersm" not in self.ptx else ()
        for blocks in (n for n in counts if self._module.launch.shared_bytes <= self.target.shared.bytes_for(n)):
            # The fewer blocks fit, the more another is worth.
            if not (1 - 0.5 / blocks) * free.registers <= even_share(warps, blocks, self.target) < free.registers:
                continue
            if (tighter := toolchain.assemble(self.ptx, self.target, blocks)).spill_bytes <= free.spill_bytes:
                return tighter
        return free

    @property
    def cubin(self) -> bytes:
        return self._assembly.cubin

    @property
    def warps(self) -> int:
        """Those that share a grid iteration."""
        return sum(role.attrs["warps"] for role in self.scheduled.roles)

    @property
    def registers(self) -> int:
        return self._least.registers

    @property
    def slowdown(self) -> float:
        is_unmeasured = self._least.spill_bytes and any(map(is_issuer, self.scheduled.roles))
        return slowdown_of(self._least) * (_UNMEASURED_SPILL if is_unmeasured else 1)

    @property
    def model(self) -> CostModel:
        """With what ptxas reports."""
        found = self.resources
        return replace(self._model, registers=found.registers, shared_bytes=found.shared_bytes, slowdown=self.slowdown)

    @property
    def resources(self) -> Resources:
        launch = self._module.launch
        return Resources(self._assembly.registers, launch.shared_bytes, self._assembly.spill_bytes, launch.threads)

    @property
    def advice(self) -> list[Diagnostic]:
        used, is_by_hand = self.resources, not self.plan.structure
        figures = used.threads // WARP, used.registers, used.shared_bytes, used.spill_bytes, self._assembly.serialised
        found = advise(Compiled(self.scheduled, self.target, is_by_hand, self._serial_loops, *figures))
        # A schedule that is shallow on purpose, or for want of a proof, needs no second reason.
        return self.warnings + [each for each in found if not (self.is_shallow and each.code == Code.NOT_PIPELINED)]
