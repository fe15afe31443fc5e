"""What is settled before any role structure: that the constraints make sense, the split, and the grid's order."""

from __future__ import annotations

import math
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
MAX_SPLIT = 256
_MAX_STAGES = 64


@dataclass(frozen=True, eq=False)
class SearchContext:
    """What all structures of one kernel share."""

    written: KernelIR
    kernel: KernelIR
    """After the passes that come before any structure."""
    target: Target
    constraints: Constraints
    traversal: Traversal | None
    is_even: bool
    """Whether all grid iterations take equally long."""
    split: int
    slices: int
    may_crowd: bool = True
    """Whether small dots may give up registers and slots for more resident blocks."""


def check_constraints(constraints: Constraints, target: Target, kernel: KernelIR) -> None:
    limits = {
        "warps": target.max_warps,
        "roles": 3,
        "replicas": 2,
        "cluster": MAX_PORTABLE_CLUSTER,
        "split": MAX_SPLIT,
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
    check_constraints(constraints, target, kernel)
    if constraints.plan and constraints.plan.structure:
        constraints = replace(constraints, tcgen05=constraints.plan.structure.issuer)
    takes_scales = target.mma.takes_scales or bool(constraints.tcgen05 and target.tensor_memory)
    decisions = pipeline.Decisions(
        target, restructures=True, fast_math=constraints.fast_math, takes_scales=takes_scales
    )
    written, kernel = kernel, pipeline.run(pipeline.PREPARE + pipeline.SIMPLIFY + pipeline.PAGE, kernel, decisions)
    traversal, is_even = choose_traversal(kernel, target) or (None, True)
    split, slices = _split(kernel, target, constraints)
    structure = Structure(WARPGROUP, split=split, slices=slices)
    kernel = pipeline.run(pipeline.SPLIT, kernel, pipeline.Decisions(target, structure))
    if traversal and slices > 1:
        traversal = replace(
            traversal,
            order=(0, *(axis + 1 for axis in traversal.order)),
            reverse=tuple(axis + 1 for axis in traversal.reverse),
        )
    if split > 1:
        assert traversal
        traversal = replace(traversal, order=(*traversal.order, len(traversal.order)), band=1, cluster=split)
    elif traversal:
        traversal = clustered(traversal, constraints.cluster or 1, kernel)
    return SearchContext(written, kernel, target, constraints, traversal, is_even, split, slices)


def blocks_and_slices(split: int, target: Target, multicasts: bool) -> tuple[int, int]:
    """How a loop is split: within a cluster as far as possible, which is quicker, and through a workspace beyond."""
    if multicasts or not target.features.clusters:
        return 1, split
    blocks = split if split <= MAX_CLUSTER else math.gcd(split, MAX_PORTABLE_CLUSTER)
    return blocks, split // blocks


def _split(kernel: KernelIR, target: Target, constraints: Constraints) -> tuple[int, int]:
    """Long rows are split by default. A loop is not, since whether split-K pays depends on the sizes of a call."""
    if constraints.plan:
        structure = constraints.plan.structure or Structure(WARPGROUP)
        if not 1 <= structure.split <= MAX_CLUSTER:
            raise error(Code.CONSTRAINTS, f"a plan's split must be from 1 to {MAX_CLUSTER}", kernel.location)
        if structure.split > 1 and not target.features.clusters:
            message = f"split={structure.split} needs clusters, which {target.name} does not have"
            raise error(Code.CONSTRAINTS, message, kernel.location)
        return structure.split, structure.slices
    multicasts = constraints.cluster_size > 1
    if constraints.split:
        return blocks_and_slices(constraints.split, target, multicasts)
    free = target.features.clusters and not multicasts and not constraints.warps
    return blocks_for_rows(kernel, MAX_PORTABLE_CLUSTER) if free else 1, 1
