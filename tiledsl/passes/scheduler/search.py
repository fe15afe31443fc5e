"""Find the best plans for a serial kernel.

Role structures are listed here, not by the solver. They are solved in order of the time that they would take if every
loop reached its resource bound, until no remaining one can win.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tiledsl.constraints import Constraints
from tiledsl.diagnostics import Code, Diagnostic, Error
from tiledsl.ir.nodes import KernelIR
from tiledsl.ir.table import is_mma, is_serial_loop
from tiledsl.passes.allocation.shared_memory import overflow
from tiledsl.passes.analysis.mma import TensorCores, planning_target
from tiledsl.passes.asynchronous.jam import can_jam
from tiledsl.passes.asynchronous.swap_ab import choose_swaps, dots_of, swap_ab
from tiledsl.passes.canonical.split_k import accumulating_loop
from tiledsl.passes.plan import Plan, Structure, is_computing
from tiledsl.passes.scheduler.candidate import Candidate, candidate_for
from tiledsl.passes.scheduler.context import SearchContext, search_context
from tiledsl.passes.scheduler.cost_model import Call
from tiledsl.passes.scheduler.plan_validation import validated_plan, validated_structure
from tiledsl.passes.scheduler.warp_count import better_warps, default_warps, is_free_to_choose
from tiledsl.targets import WARPGROUP, Target

STORE_BYTES = (32 << 10, 16 << 10, 0)
_DEEP_ENOUGH = 4
_FMA_BLOCK = 32
"""A thread with fewer results of an FMA dot mostly reads shared memory."""
_MODEL_ERROR = 1.05
"""The model errs by about this much, so a later kernel, and again a later structure, must beat the first by it."""
_WORTH_SOLVING = 0.99
"""A structure is solved only if it could take less than this share of the best one's time."""


def warp_choices(kernel: KernelIR, target: Target) -> list[tuple[int, tuple[int, ...]]]:
    """The numbers of consumer warps that are worth trying, each with the dots to swap."""
    cores = TensorCores(kernel.body, WARPGROUP, target)
    if all(cores.obstacle(op) for op in kernel.body.walk() if is_mma(op)):
        return [(default_warps(kernel, target, _FMA_BLOCK) if dots_of(kernel) else default_warps(kernel, target), ())]
    choices, least_work = [], math.inf
    for warps in range(WARPGROUP, 4 * WARPGROUP + 1, WARPGROUP):
        swaps = choose_swaps(kernel, warps, target)
        dots = (op for op in swap_ab(kernel, swaps).body.walk() if is_mma(op))
        cores = TensorCores(kernel.body, warps, target)
        work = sum(cores.tilings(dot)[0].work for dot in dots if not cores.obstacle(dot))
        if work < least_work or warps <= default_warps(kernel, target) // 2:
            choices.append((warps, swaps))
        least_work = min(least_work, work)
    return choices


def candidates_of(
    kernel: KernelIR, target: Target, constraints: Constraints, may_crowd: bool = True
) -> list[Candidate]:
    """The structures of a serial kernel that fit the target, the most usual first."""
    context = replace(search_context(kernel, target, constraints), may_crowd=may_crowd)
    if constraints.plan:
        return [candidate_for(context, validated_structure(constraints.plan, context))]
    structures = _Structures(context)
    if constraints.tcgen05:
        return list(structures.with_issuer()) or candidates_of(
            kernel, target, replace(constraints, tcgen05=False), may_crowd
        )
    if found := list(structures.fitting()):
        return [each for each in found if each.is_crowded] or found
    fault = structures.does_not_fit()
    if (constraints.split or 1) > 1 and fault.code != Code.CONSTRAINTS:
        unsplit = _Structures(search_context(kernel, target, replace(constraints, split=1)))
        if any(unsplit.fitting()):
            message, remedy = f"with split={constraints.split}, {fault.message}", "use smaller tiles, or no `split`"
            fault = replace(fault, code=Code.CONSTRAINTS, message=message, help=remedy)
    raise Error([fault])


class _Structures:
    def __init__(self, context: SearchContext) -> None:
        self.context, self.target, self.constraints = context, context.target, context.constraints
        self.has_dot = bool(dots_of(context.kernel))
        self.is_gemm = accumulating_loop(context.kernel) is not None
        self._smallest: Candidate | None = None

    def fitting(self) -> Iterator[Candidate]:
        kernel, constraints, room = self.context.kernel, self.constraints, self.target.max_warps - WARPGROUP
        prefetch = (constraints.stages or 1) > 1 or (constraints.roles or 1) > 1
        choices = (
            [(constraints.warps, choose_swaps(kernel, constraints.warps, self.target))] if constraints.warps else None
        )
        # Two warpgroups hide each other's latencies, and more only take registers, so ties go to two.
        for warps, swaps in sorted(
            choices or warp_choices(kernel, self.target), key=lambda c: abs(c[0] - 2 * WARPGROUP)
        ):
            loader = constraints.roles != 1 and (self._wants_loader(warps) or prefetch) and warps <= room
            # Without TMA a loader is a whole warpgroup, which takes registers from the consumers.
            loader &= bool(self.target.roles.bulk_loader or constraints.roles)
            if not (candidate := self._fit(Structure(warps, loader, prefetch, flips=swaps))):
                continue
            if is_free_to_choose(candidate):
                yield better_warps(candidate)
                continue
            if candidate.wants_warps and candidate.resident and candidate.structure.store_bytes > STORE_BYTES[1]:
                leaner = self._measure(replace(candidate.structure, store_bytes=STORE_BYTES[1] // 2))
                candidate = leaner if leaner and leaner.resident > candidate.resident else candidate
            alternatives = []
            if candidate.structure.loader and constraints.roles in (None, 3) and warps <= room - WARPGROUP:
                alternatives += [Structure(warps, True, prefetch, helper=True)] * candidate.lowered.helpable
            can_replicate = candidate.lowered.can_replicate and candidate.resident and self.context.split == 1
            is_usual = warps == WARPGROUP and not constraints.warps and not constraints.replicas
            if can_replicate and (is_usual or constraints.replicas == 2) and 2 * warps <= room:
                alternatives.append(replace(candidate.structure, replicas=2))
            others = [
                other
                for other in map(self._fit, alternatives)
                if other and (other.structure.helper or other.structure.replicas > 1)
            ]
            helped = [other for other in others if other.structure.helper]
            replicated = [other for other in others if other.structure.replicas == constraints.replicas == 2]
            yield from replicated or (helped if constraints.roles == 3 and helped else (candidate, *others))

    def with_issuer(self) -> Iterator[Candidate]:
        """Those in which dots accumulate in tensor memory, if they may."""
        context, constraints, kernel = self.context, self.constraints, self.context.kernel
        planned = planning_target(kernel, self.target, constraints.roles != 1)
        if planned is self.target:
            return
        counts = (
            [constraints.warps]
            if constraints.warps
            else [n for n, _ in warp_choices(kernel, planned) if n.bit_count() == 1]
        )
        for warps in counts:
            swaps = choose_swaps(kernel, warps, planned)
            if warps > self.target.max_warps - 2 * WARPGROUP or not (
                plain := self._fit(Structure(warps, True, flips=swaps, issuer=True))
            ):
                continue
            if not (plain.structure.issuer and plain.is_possible):
                return
            structures = []
            if context.split == 1 and (constraints.cluster is None or constraints.cluster_size == 2):
                structures.append(replace(plain.structure, pair=True))
            computes = any(is_computing(node.agent) for graph in plain.graphs for node in graph.problem.nodes)
            is_roomy = 2 * warps <= self.target.max_warps - 2 * WARPGROUP and constraints.roles is None
            if (
                computes
                and is_roomy
                and context.split * constraints.cluster_size == 1
                and can_jam(swap_ab(kernel, swaps))
            ):
                structures.append(replace(plain.structure, jam=2))
            others = [each for each in map(self._fit, structures) if each and each.is_possible]
            pairs = [each for each in others if each.structure.pair]
            yield from pairs if pairs and constraints.cluster else (plain, *others)

    def _wants_loader(self, warps: int) -> bool:
        """FMA dots outside any loop do not: other blocks hide their loads, and they need the registers."""
        kernel, cores = self.context.kernel, TensorCores(self.context.kernel.body, warps, self.target)
        looping = {op for loop in kernel.body.walk() if is_serial_loop(loop) for op in loop.walk()}
        return any(op in looping or not cores.obstacle(op) for op in kernel.body.walk() if is_mma(op))

    def _fit(self, structure: Structure) -> Candidate | None:
        """The structure, with as much shared memory for stores as its pipelines can spare."""
        fitting = ahead = None
        for size in STORE_BYTES if self.has_dot and self.target.copy.is_bulk else (0,):
            candidate = self._measure(replace(structure, store_bytes=size // (structure.replicas * structure.jam)))
            if ahead:  # Smaller pieces of the epilogue cost less than a shallow pipeline does.
                return candidate if size and candidate and candidate.depth > ahead.depth else ahead
            if candidate and candidate.can_load_ahead():
                if candidate.depth >= _DEEP_ENOUGH or not self.is_gemm or size != STORE_BYTES[0]:
                    return candidate
                ahead = candidate
            fitting = candidate or fitting
        return fitting or self._measure(replace(structure, frugal=True, store_bytes=0))

    def _measure(self, structure: Structure) -> Candidate | None:
        candidate = candidate_for(self.context, structure)
        self._smallest = min(candidate, self._smallest or candidate, key=lambda each: each.least_bytes)
        return candidate if candidate.least_bytes <= self.target.shared.bytes else None

    def does_not_fit(self) -> Diagnostic:
        candidate = self._smallest
        assert candidate
        diagnostic = overflow(candidate.lowered.kernel, candidate.least_bytes, self.target)
        if candidate.bytes_at_depth_one > self.target.shared.bytes:
            return diagnostic
        message = f"with stages={self.constraints.stages}, {diagnostic.message}"
        return replace(diagnostic, code=Code.CONSTRAINTS, message=message)


def plans_to_try(candidates: list[Candidate]) -> Iterator[tuple[Candidate, Plan]]:
    """The best plan, and then others that ask less of ptxas in case it spills or serialises."""
    first = candidates[0]
    if plan := first.constraints.plan:
        yield first, validated_plan(plan, first)
        return
    best = fastest(candidates, Call())
    yield best, best.best_plan
    if best.is_crowded:  # On an H100 a spill costs more than the other blocks gain.
        yield from plans_to_try(candidates_of(best.context.written, best.target, best.constraints, may_crowd=False))
        return
    if (cautious := best.plan(cautious=True)) != best.best_plan:
        yield best, cautious
    if any(loop.stages > 1 for loop in cautious.loops):
        yield best, best.plan(cautious=True, overlap=False)
    if others := [each for each in candidates if each is not best and not each.spilled_registers]:
        yield (second := fastest(others, Call())), second.best_plan
        if second.structure.issuer and (cautious := second.plan(cautious=True)) != second.best_plan:
            yield second, cautious
    if best is not first:
        yield first, first.best_plan


def fastest(candidates: Iterable[Candidate], call: Call) -> Candidate:
    candidates = list(candidates)
    if len(candidates) == 1:
        return candidates[0]
    firsts = {candidate.context: candidate for candidate in reversed(candidates)}

    def score(candidate: Candidate, solved: bool) -> tuple[int, float]:
        spilled, seconds = candidate.score(call, solved)
        penalties = (candidate.context is not candidates[0].context) + (candidate is not firsts[candidate.context])
        return spilled, seconds * _MODEL_ERROR**penalties

    bounds = {candidate: score(candidate, solved=candidate.structure.issuer) for candidate in candidates}
    best: tuple[tuple[int, float], Candidate] | None = None
    for candidate in sorted(
        candidates, key=lambda candidate: (bounds[candidate][0], round(100 * math.log(bounds[candidate][1])))
    ):
        if best and bounds[candidate] >= (best[0][0], best[0][1] * _WORTH_SOLVING):
            break
        found = score(candidate, solved=True)
        best = (found, candidate) if not best or found < best[0] else best
    assert best
    return best[1]
