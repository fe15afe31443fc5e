"""Manual schedules: the compiler decides only what the kernel's author left open."""

from __future__ import annotations

from dataclasses import replace

from tiledsl.constraints import Constraints
from tiledsl.diagnostics import Code, error
from tiledsl.ir.nodes import KernelIR, Traversal
from tiledsl.passes import pipeline
from tiledsl.passes.allocation.shared_memory import slot_bytes
from tiledsl.passes.allocation.tensor_memory import allocate_tensor_memory, check_lanes
from tiledsl.passes.canonical.block_scales import has_block_scales
from tiledsl.passes.canonical.sparsity import has_sparsity
from tiledsl.passes.pipeline import Decisions
from tiledsl.passes.plan import PipelinePlan, Plan, RolePlan, Structure
from tiledsl.passes.scheduler.search import warp_choices
from tiledsl.passes.scheduler.tile_scheduler import choose_traversal
from tiledsl.targets import Target


def is_hand_scheduled(kernel: KernelIR) -> bool:
    return any(
        op.name in ("role", "pipeline", "shared", "ready", "convert", "cluster_reduce") for op in kernel.body.walk()
    )


def _traversal(kernel: KernelIR, target: Target, constraints: Constraints) -> Traversal | None:
    traversal = kernel.traversal
    if not traversal and (chosen := choose_traversal(kernel, target)):
        traversal, is_even = chosen
        persistent = is_even and len(kernel.roles) > 1 if constraints.persistent is None else constraints.persistent
        traversal = replace(traversal, resident=int(persistent))
    if not traversal or target.features.clusters:
        return traversal
    if reduction := next((op for op in kernel.body.walk() if op.name == "cluster_reduce"), None):
        message = f"`cluster_reduce` needs clusters, which {target.name} does not have"
        raise error(Code.ARCHITECTURE, message, reduction.location, "compile the kernel from its serial form")
    return replace(traversal, cluster=1)


def complete(kernel: KernelIR, target: Target, constraints: Constraints) -> tuple[KernelIR, Plan]:
    """Fill in what the author of a schedule left open. A kernel that leaves nothing open is not even simplified."""
    if constraints.plan and constraints.plan.structure:
        raise error(Code.CONSTRAINTS, "this kernel has its own schedule, so it cannot follow a plan", kernel.location)
    allocate_tensor_memory(kernel, target)
    check_lanes(kernel, target)
    tiles = (result for op in kernel.body.walk() for result in op.results if result.is_tile)
    is_complete = (
        kernel.traversal is not None
        and all(tile.layout for tile in tiles)
        and not (has_block_scales(kernel) or has_sparsity(kernel))
    )
    decisions = Decisions(target, fast_math=constraints.fast_math, minimal=is_complete)
    kernel = pipeline.run(pipeline.PREPARE + (() if decisions.minimal else pipeline.SIMPLIFY), kernel, decisions)
    if not kernel.roles:
        counts = [warps for warps, _ in warp_choices(kernel, target)]
        decisions = replace(decisions, structure=Structure(constraints.warps or counts[min(1, len(counts) - 1)]))
    decisions = replace(decisions, traversal=_traversal(kernel, target, constraints))
    kernel = pipeline.run(pipeline.COMPLETE, kernel, decisions)
    roles = tuple(
        RolePlan(*(role.attrs[name] for name in ("name", "warps", "registers", "replicas"))) for role in kernel.roles
    )
    declared = (op for op in kernel.body.ops if op.name == "pipeline")
    pipelines = tuple(PipelinePlan(op.attrs["name"], op.attrs["depth"], slot_bytes(op)) for op in declared)
    return kernel, Plan(None, roles, pipelines, (), kernel.traversal)
