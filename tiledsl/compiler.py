"""The stages of the compiler, in order."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from tiledsl.codegen_ptx import toolchain
from tiledsl.codegen_ptx.module import lower
from tiledsl.constraints import Constraints
from tiledsl.diagnostics import Code, Diagnostic, Error, error
from tiledsl.ir.launch import LaunchDescription, interface_of
from tiledsl.ir.nodes import KernelIR, Traversal
from tiledsl.ir.verify import check
from tiledsl.passes.allocation.shared_memory import allocate_shared_memory
from tiledsl.passes.allocation.warps import check_warps, even_share, launch_registers
from tiledsl.passes.canonical.canonicalize import merge_identical_arrays, simplify
from tiledsl.passes.plan import Plan
from tiledsl.passes.scheduler.apply import apply_plan
from tiledsl.passes.scheduler.candidate import Candidate
from tiledsl.passes.scheduler.cost_model import CostModel
from tiledsl.passes.scheduler.manual import complete, is_hand_scheduled
from tiledsl.passes.scheduler.search import Search
from tiledsl.targets import WARP, Target
from tiledsl.verifier import padding_warnings, verify_protocol

_HARMLESS_SPILL_BYTES = 16
_FEW_BLOCKS = 4


def compile_kernel(kernel: KernelIR, target: Target, constraints: Constraints, debug: bool = False) -> Compilation:
    """Only ptxas knows whether a plan spills or serialises its dots. If the best does, or fails, others are tried."""
    check(kernel)
    kernel = merge_identical_arrays(kernel)
    warnings = padding_warnings(kernel)
    if is_hand_scheduled(kernel):
        if constraints.plan and constraints.plan.structure:
            raise error(
                Code.CONSTRAINTS, "this kernel has its own schedule, so it cannot follow a plan", kernel.location
            )
        written, plan = complete(kernel, target, constraints)
        check(written)
        if (report := verify_protocol(written, by_hand=True)).verdict == "refuted":
            raise Error(report.diagnostics)
        model = CostModel(written, target, plan.traversal or Traversal(()), {})
        return Compilation(written, plan, model, debug, constraints.jitter, [*report.diagnostics, *warnings])
    best: Compilation | None = None
    doubts: list[Diagnostic] = []
    faults: list[Error] = []
    for option, plan in Search(simplify(kernel), target, constraints).candidates():
        model = option.model(plan)
        if best and best.predict({}).worst * best.slowdown <= model.predict({}).worst:
            continue
        try:
            if not (scheduled := _proved_schedule(option, plan, doubts)):
                continue
            tried = Compilation(scheduled, plan, model, debug, constraints.jitter, warnings)
            if not plan.loops or tried.slowdown == 1:
                return tried
        except Error as fault:
            if fault.diagnostics[0].code == Code.INTERNAL:
                raise
            faults.append(fault)
            continue
        best = min(best or tried, tried, key=lambda each: each.predict({}).worst * each.slowdown)
    if best:
        return best
    if faults:
        raise faults[0]
    if constraints != Constraints(jitter=constraints.jitter):
        message = "no schedule that meets the given plan or constraints could be proved safe"
        raise Error([Diagnostic(Code.CONSTRAINTS, message, kernel.location, "leave more to the compiler"), *doubts])
    message = "the compiler could not prove any of its own schedules for this kernel"
    raise Error([Diagnostic(Code.INTERNAL, message, kernel.location, "please report this"), *doubts])


def _proved_schedule(option: Candidate, plan: Plan, doubts: list[Diagnostic]) -> KernelIR | None:
    for plain in False, True:
        check(scheduled := apply_plan(option, plan, plain))
        report = verify_protocol(scheduled)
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


class Compilation:
    """The stages after scheduling. They depend on the scheduled IR alone, and the slow ones run when asked for."""

    def __init__(
        self,
        scheduled: KernelIR,
        plan: Plan,
        model: CostModel,
        debug: bool,
        jitter: bool,
        warnings: Iterable[Diagnostic],
    ) -> None:
        self._warnings = list(warnings)
        self.scheduled, self.plan, self.predict = scheduled, plan, model.predict
        self.target = target = model.target
        check_warps(scheduled, target)
        self._module = lower(scheduled, allocate_shared_memory(scheduled, target), target, debug, jitter)
        self.llvm = self._module.llvm
        launches = (self._module.launch,) if self._module.launch.grid else ()
        self.description = LaunchDescription(interface_of(scheduled), target.name, launches)

    @cached_property
    def ptx(self) -> str:
        return toolchain.to_ptx(self.llvm, self.target)

    @cached_property
    def _assembly(self) -> toolchain.Assembly:
        """Left to itself, ptxas may take a few registers more than would let another block share the SM."""
        free, warps = toolchain.assemble(self.ptx, self.target), self._module.launch.threads // WARP
        # With fewer registers in the block's pool than the roles share out, one would wait for them for ever.
        assert "setmaxnreg" not in self.llvm or free.registers >= launch_registers(self.scheduled, self.target)
        counts = range(2, _FEW_BLOCKS + 1) if ".minnctapersm" not in self.ptx else ()
        for blocks in (n for n in counts if self._module.launch.shared_bytes <= self.target.shared_bytes_for(n)):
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
    def slowdown(self) -> float:
        """A rough factor for what ptxas reports."""
        spilled = max(self._assembly.spill_bytes - _HARMLESS_SPILL_BYTES, 0)
        return (1 + spilled / 1024) * (1.5 if self._assembly.serialised else 1)

    @property
    def resources(self) -> Resources:
        launch = self._module.launch
        return Resources(self._assembly.registers, launch.shared_bytes, self._assembly.spill_bytes, launch.threads)

    @property
    def advice(self) -> list[Diagnostic]:
        advice, assembly, location = [*self._warnings, *self._module.advice], self._assembly, self.scheduled.location
        if assembly.spill_bytes:
            message = f"each thread spills {assembly.spill_bytes} bytes of registers to memory"
            advice.append(Diagnostic(Code.SPILL, message, location, "use smaller tiles", severity="advice"))
        if assembly.serialised:
            message = f"ptxas runs the dots one at a time, because of {assembly.serialised}"
            advice.append(Diagnostic(Code.SERIALISED, message, location, severity="advice"))
        return advice
