"""Plans for the phases of one kernel. Each is lowered and solved alone, under what all must share.

A phase *streams* if a loader feeds it large tiles of arrays that no phase writes, since those can be loaded before the
phase may begin. In one launch, the largest pipeline of each phase lies in one ring, and all have the same roles. A
separate launch that streams takes half an SM, so that the next can start beside it.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tiledsl.constraints import Constraints
from tiledsl.diagnostics import Code, Error, error
from tiledsl.ir.nodes import KernelIR
from tiledsl.ir.phases import LOWERINGS
from tiledsl.ir.ranks import peer_arrays
from tiledsl.passes.allocation.ring import least_linked_bytes, may_use_ring
from tiledsl.passes.allocation.warps import share_registers
from tiledsl.passes.analysis.producers import pipeline_of
from tiledsl.passes.asynchronous.swap_ab import choose_swaps, dots_of
from tiledsl.passes.phases.split import Phase, split
from tiledsl.passes.plan import GROUPING, PipelinePlan, Plan, RolePlan, Structure
from tiledsl.passes.scheduler.candidate import DEEPEST, Candidate, candidate_for
from tiledsl.passes.scheduler.context import search_context
from tiledsl.passes.scheduler.cost_model import Call
from tiledsl.passes.scheduler.cost_model.phases import PhasedModel
from tiledsl.passes.scheduler.search import candidates_of, fastest
from tiledsl.targets import WARPGROUP, Target

_WARPS = 2 * WARPGROUP
_SMALL_SLOT = 8
"""A pipeline with slots this many times smaller than the ring's gets as many, so it never stalls the loader."""
_LARGE_SLOT = 16384
"""A lone block takes longer over a smaller tile than DRAM does, so several blocks on an SM would be faster."""
_LOADER_REGISTERS = 56, 32
"""By the blocks on an SM. In one launch it also holds the loops' indices, and its place in every pipeline."""
_HALF_AN_SM = 96
"""The registers that a phase's tiles may take beside another launch."""
Planned = tuple[Candidate, Plan]


@functools.lru_cache(maxsize=256)
def _persistent(phase: Phase, target: Target, constraints: Constraints) -> Candidate:
    warps = constraints.warps or _WARPS
    context = search_context(
        phase.kernel, target, replace(constraints, warps=warps, split=1, persistent=True, tcgen05=False)
    )
    has_loader = constraints.roles != 1 and bool(target.roles.bulk_loader) and warps <= target.max_warps - WARPGROUP
    flips = choose_swaps(context.kernel, warps, target)
    structure = Structure(warps, has_loader, frugal=True, flips=flips, streams=has_loader)
    return candidate_for(replace(context, may_crowd=False), structure)


def _planned(candidate: Candidate, roles: Sequence[RolePlan], depths: Mapping[str, int], ring: str | None) -> Planned:
    traversal = candidate.context.traversal
    plan = Plan(
        candidate.structure,
        tuple(roles[-1 - candidate.structure.loader :]),
        tuple(PipelinePlan(name, depth, candidate.slots[name], name == ring) for name, depth in depths.items()),
        tuple(filter(None, (candidate.loop_plan(graph, depths) for graph in candidate.graphs))),
        traversal and replace(traversal, resident=1),
        grouping=GROUPING,
    )
    return candidate, plan


def _ring_of(candidate: Candidate) -> str | None:
    """The pipeline through which the most bytes pass."""
    moved: Counter[str] = Counter()
    for op in (op for op in candidate.lowered.kernel.body.walk() if op.name == "acquire"):
        if candidate.lowered.producers.get(name := pipeline_of(op)) and may_use_ring(candidate.lowered.pipelines[name]):
            moved[name] += candidate.slots[name] * candidate.analyses.uses.frequency(op)
    by_tma = candidate.structure.loader and candidate.roles()[0].warps == 1
    return max(moved, key=moved.__getitem__, default=None) if by_tma else None


def _depths(candidates: Sequence[Candidate], rings: Sequence[str | None], room: int) -> list[dict[str, int]] | None:
    """The deepest ring that fits beside the other pipelines, which are double-buffered if that leaves it two slots."""
    slot = max((each.slots[ring] for each, ring in zip(candidates, rings, strict=True) if ring), default=0)
    kernels, stages = [each.lowered.kernel for each in candidates], candidates[0].constraints.stages
    options = [(depth, 2) for depth in range(DEEPEST, 1, -1)] + [(2, 1), (1, 1)]
    for deep, shallow in [(stages, stages)] if stages else options:
        found = [
            {
                name: deep
                if name == ring or (name in each.lowered.producers and size * _SMALL_SLOT <= slot)
                else shallow ** (name in each.looping)
                for name, size in each.slots.items()
            }
            for each, ring in zip(candidates, rings, strict=True)
        ]
        if least_linked_bytes(kernels, found, rings) <= room:
            return found
    return None


def _roles(candidates: Sequence[Candidate], resident: int) -> list[RolePlan]:
    loaders = [each.roles()[0] for each in candidates if each.structure.loader]
    roles = [RolePlan("loader", max(x.warps for x in loaders), _LOADER_REGISTERS[resident - 1])] if loaders else []
    roles.append(RolePlan("compute", candidates[0].structure.warps, 0))
    sizes, fixed = [role.warps for role in roles], [role.registers for role in roles]
    budgets = share_registers(sizes, fixed, resident, candidates[0].target)
    return [replace(role, registers=budget) for role, budget in zip(roles, budgets, strict=True)]


@functools.lru_cache(maxsize=16)
def plan_one_launch(kernel: KernelIR, target: Target, constraints: Constraints) -> list[Planned]:
    if shared := peer_arrays(kernel):
        raise error(Code.CONSTRAINTS, "the grids of a collective kernel cannot be one launch", shared[0].location)
    candidates = [_persistent(phase, target, constraints) for phase in split(kernel)]
    rings, roles = list(map(_ring_of, candidates)), _roles(candidates, 1)
    if not (depths := _depths(candidates, rings, target.shared.bytes)):
        message = (
            f"in one launch, the phases need more than the {target.shared.bytes} bytes of shared memory of a block"
        )
        raise error(Code.SHARED_MEMORY, message, kernel.location, 'use smaller tiles, or `launches="separate"`')
    return [_planned(each, roles, own, ring) for each, own, ring in zip(candidates, depths, rings, strict=True)]


@functools.lru_cache(maxsize=256)
def plan_overlapping(phase: Phase, target: Target, constraints: Constraints) -> Planned | None:
    """For a separate launch, if it streams and can start early. With dots, it is better off with a whole SM."""
    is_first = not (phase.number or phase.loops)
    if (
        is_first
        or dots_of(phase.kernel)
        or peer_arrays(phase.kernel)
        or not target.features.pdl
        or constraints.persistent is False
    ):
        return None
    ring = _ring_of(candidate := _persistent(phase, target, constraints))
    depths = _depths([candidate], [ring], target.shared.bytes_for(2)) if ring else None
    if not (ring and depths) or depths[0][ring] < 2 or candidate.peak_registers > _HALF_AN_SM:
        return None
    candidate, plan = _planned(candidate, _roles([candidate], 2), depths[0], None)
    plan, slot = replace(plan, traversal=plan.traversal and replace(plan.traversal, resident=2)), candidate.slots[ring]
    is_all_ahead = candidate.model(plan).predict(Call()).bytes <= target.sm_count * depths[0][ring] * slot
    return (candidate, plan) if slot >= _LARGE_SLOT or is_all_ahead else None


def expected_seconds(kernel: KernelIR, target: Target, constraints: Constraints, launches: str, call: Call) -> float:
    """Before anything is compiled."""
    if launches == "one":
        models = [each.model(plan) for each, plan in plan_one_launch(kernel, target, constraints)]
    else:
        planned = (
            plan_overlapping(x, target, constraints) or (_usual(x, target, constraints), None) for x in split(kernel)
        )
        models = [each.model(plan) for each, plan in planned]
    return PhasedModel(kernel, target, tuple(models), launches == "one").predict(call).seconds


@functools.lru_cache(maxsize=256)
def _usual(phase: Phase, target: Target, constraints: Constraints) -> Candidate:
    return fastest(candidates_of(phase.kernel, target, constraints), Call())


def ranked_lowerings(kernel: KernelIR, target: Target, constraints: Constraints, call: Call) -> list[tuple[float, str]]:
    """Those that fit, with their seconds, from the fastest."""
    found, own = [], for_each_phase(constraints, kernel)
    for launches in [constraints.launches] if constraints.launches else LOWERINGS:
        with contextlib.suppress(Error):
            found.append((expected_seconds(kernel, target, own, launches, call), launches))
    return sorted(found)


def for_each_phase(constraints: Constraints, kernel: KernelIR) -> Constraints:
    for name in "split", "cluster", "replicas":
        if (value := getattr(constraints, name)) not in (None, 1):
            message = f"`{name}={value}` is for a kernel of one grid, and this one has several"
            raise error(Code.CONSTRAINTS, message, kernel.location)
    return replace(constraints, launches=None, plan=None, split=1 if peer_arrays(kernel) else constraints.split)
