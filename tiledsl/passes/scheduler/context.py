"""What is settled before any role structure: that the constraints make sense, the split, and the grid's order."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tiledsl.constraints import Constraints
from tiledsl.diagnostics import Code, error
from tiledsl.integers import round_up
from tiledsl.ir.limits import MAX_CLUSTER
from tiledsl.ir.nodes import KernelIR, Traversal
from tiledsl.passes import pipeline
from tiledsl.passes.canonical.split_k import blocks_for_rows
from tiledsl.passes.plan import Structure
from tiledsl.passes.scheduler.tile_scheduler import choose_traversal, clustered
from tiledsl.targets import WARPGROUP, Target

MAX_PORTABLE_CLUSTER = 8
_MAX_STAGES = 64


@dataclass(frozen=True, eq=False)
class SearchContext:
    """What all structures of one kernel share."""

    kernel: KernelIR
    target: Target
    constraints: Constraints
    traversal: Traversal | None
    is_even: bool
    """Whether all grid iterations take equally long."""
    split: int


def _check(constraints: Constraints, target: Target, kernel: KernelIR) -> None:
    limits = {
        "warps": target.max_warps,
        "roles": 3,
        "replicas": 2,
        "cluster": MAX_PORTABLE_CLUSTER,
        "split": MAX_CLUSTER,
        "stages": _MAX_STAGES,
    }
    for name, most in limits.items():
        if (constraints.cluster_size if name == "cluster" else getattr(constraints, name) or 0) > most:
            message = f"{name}={getattr(constraints, name)} is more than the {most} that a plan can have"
            raise error(Code.CONSTRAINTS, message, kernel.location)
    if constraints.cluster_size > 1 and not target.features.clusters:
        message = f"cluster={constraints.cluster} needs multicast, which {target.name} does not have"
        raise error(Code.CONSTRAINTS, message, kernel.location)
    others = WARPGROUP * ((constraints.roles or 1) - 1)
    if round_up(constraints.warps or 1, WARPGROUP) + others > target.max_warps:
        message = f"roles={constraints.roles} and warps={constraints.warps} conflict over warps"
        reason = f"the other roles take {others} of a block's {target.max_warps}"
        raise error(Code.CONSTRAINTS, f"{message}: {reason}", kernel.location)


def search_context(kernel: KernelIR, target: Target, constraints: Constraints) -> SearchContext:
    """Run the passes that come before any structure."""
    _check(constraints, target, kernel)
    kernel = pipeline.run(pipeline.PREPARE + pipeline.SIMPLIFY + pipeline.PAGE, kernel, pipeline.Decisions(target))
    traversal, is_even = choose_traversal(kernel, target) or (None, True)
    split = _split(kernel, target, constraints)
    kernel = pipeline.run(pipeline.SPLIT, kernel, pipeline.Decisions(target, Structure(WARPGROUP, split=split)))
    if split > 1:
        assert traversal
        traversal = replace(traversal, order=(*traversal.order, len(traversal.order)), band=1, cluster=split)
    elif traversal:
        traversal = clustered(traversal, constraints.cluster or 1, kernel)
    return SearchContext(kernel, target, constraints, traversal, is_even, split)


def _split(kernel: KernelIR, target: Target, constraints: Constraints) -> int:
    """Long rows are split by default. A GEMM is not, since whether split-K pays depends on the sizes of a call.

    On an H100 it costs about 3 µs, so it pays only when fewer than about a third of the SMs would have a tile.
    """
    pinned = constraints.plan.structure.split if constraints.plan and constraints.plan.structure else None
    split, multicasts = pinned if constraints.plan else constraints.split, constraints.cluster_size > 1
    if split is None:
        free = target.features.clusters and not multicasts and not constraints.warps
        return blocks_for_rows(kernel, MAX_PORTABLE_CLUSTER) if free else 1
    if split > 1 and not target.features.clusters:
        raise error(
            Code.CONSTRAINTS, f"split={split} needs clusters, which {target.name} does not have", kernel.location
        )
    if split > 1 and multicasts:
        message = f"split={split} and cluster={constraints.cluster} conflict over the blocks of a cluster"
        raise error(Code.CONSTRAINTS, message, kernel.location, "they can share an iteration or multicast, not both")
    if not 1 <= split <= MAX_CLUSTER:
        raise error(Code.CONSTRAINTS, f"a plan's split must be from 1 to {MAX_CLUSTER}", kernel.location)
    return int(split)
