"""From a plan to scheduled IR."""

from __future__ import annotations

from dataclasses import replace

from tiledsl.constraints import Constraints
from tiledsl.ir.nodes import Kernel, Op
from tiledsl.passes.layouts import infer_layouts
from tiledsl.passes.masks import split_masked_loops
from tiledsl.passes.placement import slot_bytes
from tiledsl.passes.rewrite import Rewriter
from tiledsl.passes.schedule.expand import Staging, pipeline_loops
from tiledsl.passes.schedule.graph import Graph
from tiledsl.passes.schedule.plan import LoopPlan, PipelinePlan, Plan, RolePlan
from tiledsl.passes.schedule.roles import split_roles
from tiledsl.passes.schedule.search import Candidate, warp_counts
from tiledsl.passes.schedule.staging import stage_operands
from tiledsl.passes.schedule.structure import as_one_role
from tiledsl.passes.schedule.traversal import choose_traversal
from tiledsl.passes.simplify import simplify, tidy
from tiledsl.passes.warps import share_registers
from tiledsl.targets import Target


def apply_plan(candidate: Candidate) -> Kernel:
    staged, plan = candidate.staged, candidate.plan
    kernel, depths = staged.kernel, {pipeline.name: pipeline.depth for pipeline in plan.pipelines}
    if depths or plan.loops:
        graphs = {graph.number: graph for graph in candidate.graphs}
        orders = {graphs[loop.number].loop: _order(graphs[loop.number], loop, depths) for loop in plan.loops}
        kernel = tidy(pipeline_loops(kernel, orders, depths))
    if len(plan.roles) > 1:
        kernel = infer_layouts(split_roles(kernel, plan.roles, staged.loadable))
    return replace(split_masked_loops(kernel), traversal=plan.traversal)


def _order(graph: Graph, loop: LoopPlan, depths: dict[str, int]) -> list[Staging]:
    """A role runs its nodes by cycle. A loader's loads stand just before their waits, so it loads in order of need."""
    interval, steps = loop.initiation_interval, loop.steps
    places = {n: (*divmod(steps[n].time, interval), 1) for n in range(len(graph.members))}
    for number, wait in graph.waits.items():
        if steps[number].agent == "loader":
            places[number] = (*places[wait][:2], 0)
    first = min(stage for number, (stage, _, _) in places.items() if number not in graph.prefetchable)
    for pipeline in graph.problem.pipelines:
        if steps[pipeline.write].agent == "compute" and pipeline.write in graph.prefetchable:
            # Load as far ahead as the slots allow: just after the release of the slot that is refilled.
            stage, cycle, _ = places[pipeline.release]
            places[pipeline.write] = (stage - depths[pipeline.pipeline], cycle, 2)
    ordered = sorted(places, key=lambda number: (*places[number][1:], number))
    return [Staging(graph.members[number], places[number][0] - first) for number in ordered]


def is_hand_scheduled(kernel: Kernel) -> bool:
    return any(op.name in ("role", "pipeline", "shared", "ready", "convert") for op in kernel.body.walk())


def complete(kernel: Kernel, target: Target, constraints: Constraints) -> tuple[Kernel, Plan]:
    """Fill in what the author of a schedule left open. A kernel that leaves nothing open is not even simplified."""
    tiles = (result for op in kernel.body.walk() for result in op.results if result.is_tile)
    fresh = kernel.traversal is None or not all(tile.layout for tile in tiles)
    if fresh:
        kernel = simplify(kernel)
    if not kernel.roles:
        counts = warp_counts(kernel, target)
        kernel = as_one_role(kernel, constraints.warps or counts[min(1, len(counts) - 1)])
    if not kernel.traversal and (order := choose_traversal(kernel, target)):
        persistent = order[1] and len(kernel.roles) > 1 if constraints.persistent is None else constraints.persistent
        kernel = replace(kernel, traversal=replace(order[0], resident=int(persistent)))
    kernel = infer_layouts(stage_operands(kernel, None)[0])
    if fresh and not any(role.attrs["registers"] for role in kernel.roles):
        kernel = _Budget(kernel, target).run()
    if fresh:
        kernel = split_masked_loops(kernel)
    roles = tuple(RolePlan(*(role.attrs[name] for name in ("name", "warps", "registers"))) for role in kernel.roles)
    queues = (op for op in kernel.body.ops if op.name == "pipeline")
    pipelines = tuple(PipelinePlan(op.attrs["name"], op.attrs["depth"], slot_bytes(op)) for op in queues)
    return kernel, Plan(None, roles, pipelines, (), kernel.traversal)


class _Budget(Rewriter):
    """Roles that hold no tiles give their registers to those that do."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel)
        roles = kernel.roles
        modest = [0 if any(value.layout for op in role.walk() for value in op.results) else 40 for role in roles]
        budgets = share_registers([role.attrs["warps"] * role.attrs["replicas"] for role in roles], modest, 1, target)
        self.budgets = dict(zip(roles, budgets, strict=True))

    def visit(self, op: Op) -> None:
        self.copy(op, **({"registers": self.budgets[op]} if op in self.budgets else {}))
