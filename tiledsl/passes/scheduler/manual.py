"""Kernels whose author wrote the schedule: only what that leaves open is filled in."""

from __future__ import annotations

from dataclasses import replace

from tiledsl.constraints import Constraints
from tiledsl.diagnostics import Code, error
from tiledsl.ir.nodes import KernelIR, Op
from tiledsl.passes.allocation.shared_memory import slot_bytes
from tiledsl.passes.allocation.warps import share_registers
from tiledsl.passes.asynchronous.async_copy import lower_async_copies
from tiledsl.passes.canonical.canonicalize import simplify
from tiledsl.passes.canonical.split_loops import split_masked_loops
from tiledsl.passes.layout import infer_layouts
from tiledsl.passes.plan import PipelinePlan, Plan, RolePlan
from tiledsl.passes.rewrite import Rewriter
from tiledsl.passes.scheduler.search import warp_choices
from tiledsl.passes.scheduler.structure import as_one_role
from tiledsl.passes.scheduler.tile_scheduler import choose_traversal
from tiledsl.targets import Target


def is_hand_scheduled(kernel: KernelIR) -> bool:
    return any(
        op.name in ("role", "pipeline", "shared", "ready", "convert", "cluster_reduce") for op in kernel.body.walk()
    )


def complete(kernel: KernelIR, target: Target, constraints: Constraints) -> tuple[KernelIR, Plan]:
    """Fill in what the author of a schedule left open. A kernel that leaves nothing open is not even simplified."""
    tiles = (result for op in kernel.body.walk() for result in op.results if result.is_tile)
    fresh = kernel.traversal is None or not all(tile.layout for tile in tiles)
    if fresh:
        kernel = simplify(kernel)
    if not kernel.roles:
        counts = [warps for warps, _ in warp_choices(kernel, target)]
        kernel = as_one_role(kernel, constraints.warps or counts[min(1, len(counts) - 1)])
    if not kernel.traversal and (order := choose_traversal(kernel, target)):
        persistent = order[1] and len(kernel.roles) > 1 if constraints.persistent is None else constraints.persistent
        kernel = replace(kernel, traversal=replace(order[0], resident=int(persistent)))
    if kernel.traversal and not target.features.clusters:
        if meeting := next((op for op in kernel.body.walk() if op.name == "cluster_reduce"), None):
            message = f"`cluster_reduce` needs clusters, which {target.name} does not have"
            raise error(Code.ARCHITECTURE, message, meeting.location, "compile the kernel from its serial form")
        kernel = replace(kernel, traversal=replace(kernel.traversal, cluster=1))
    kernel = infer_layouts(lower_async_copies(kernel, None, target)[0], target)
    if fresh and not any(role.attrs["registers"] for role in kernel.roles):
        kernel = _Budget(kernel, target).run()
    if fresh:
        kernel = split_masked_loops(kernel)
    roles = tuple(
        RolePlan(*(role.attrs[name] for name in ("name", "warps", "registers", "replicas"))) for role in kernel.roles
    )
    queues = (op for op in kernel.body.ops if op.name == "pipeline")
    pipelines = tuple(PipelinePlan(op.attrs["name"], op.attrs["depth"], slot_bytes(op)) for op in queues)
    return kernel, Plan(None, roles, pipelines, (), kernel.traversal)


class _Budget(Rewriter):
    """Roles that hold no tiles give their registers to those that do."""

    def __init__(self, kernel: KernelIR, target: Target) -> None:
        super().__init__(kernel)
        roles = kernel.roles
        modest = [0 if any(value.layout for op in role.walk() for value in op.results) else 40 for role in roles]
        budgets = share_registers([role.attrs["warps"] * role.attrs["replicas"] for role in roles], modest, 1, target)
        self.budgets = dict(zip(roles, budgets, strict=True))

    def visit(self, op: Op) -> None:
        self.amend(op, {"registers": self.budgets[op]} if op in self.budgets else {})
