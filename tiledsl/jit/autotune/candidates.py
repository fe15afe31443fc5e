"""Which choices and plans are worth measuring."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tiledsl.jit.choices import Candidate
from tiledsl.targets import WARPGROUP

if TYPE_CHECKING:
    from tiledsl.passes.plan import Plan


MAX_CHOICES = 8


def best_choices(favourite: Candidate, ranked: Iterator[Candidate]) -> list[Candidate]:
    """Each has other constants, since the plans of the fastest are tried afterwards."""
    found = {favourite.specialization: favourite}
    for candidate in itertools.takewhile(lambda _: len(found) < MAX_CHOICES, ranked):
        found.setdefault(candidate.specialization, candidate)
    return list(found.values())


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
