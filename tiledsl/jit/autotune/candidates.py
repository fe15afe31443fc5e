"""Which choices and plans are worth measuring."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tiledsl.jit.autotune_cache import Call
from tiledsl.jit.choices import Candidate
from tiledsl.jit.sizes import sizes_of
from tiledsl.jit.stored import COMPILER_LOCK
from tiledsl.targets import WARPGROUP

if TYPE_CHECKING:
    from tiledsl.passes.plan import Plan


MAX_CHOICES = 8


def best_choices(call: Call, favourite: Candidate) -> list[Candidate]:
    from tiledsl.passes.scheduler.ranking import fastest_kernel

    accepted = (each for each in call.combinations() if each.specialization.accepts(call.arguments))
    others = {
        each.specialization.kernel: each for each in accepted if each.specialization is not favourite.specialization
    }
    target, best = call.gpu.target(call.options.arch), [favourite]
    sizes = sizes_of(favourite.specialization.kernel, call.arguments)
    while len(best) < MAX_CHOICES < len(best) + len(others):
        with COMPILER_LOCK:
            found = fastest_kernel(others, sizes, target, call.options.constraints)
        if not found:  # The model does not rank kernels that have their own schedule.
            break
        best.append(others.pop(found[0])._replace(changes=found[1]))
    return best if len(best) == MAX_CHOICES else [*best, *others.values()]


def nearby_plans(plan: Plan, leaves_sms_idle: bool) -> Iterator[tuple[str, Any]]:
    """Constraints that each change one decision of a plan."""
    if not plan.structure:
        return
    warps, depth = plan.structure.warps, max((pipeline.depth for pipeline in plan.pipelines), default=0)
    yield from (("warps", other) for other in (warps // 2, 2 * warps) if other >= (WARPGROUP if plan.loops else 1))
    yield from (("stages", other) for other in (depth - 1, depth + 1) if depth and other >= 2)
    if plan.traversal:
        yield "persistent", not plan.traversal.resident
    if plan.traversal and plan.structure.loader:
        yield "cluster", 1 if plan.traversal.cluster > 1 else 2
    if any(loop.stages > 1 for loop in plan.loops):
        yield "overlap", False
    if leaves_sms_idle:
        yield from (("split", blocks) for blocks in (2, 4, 8))
