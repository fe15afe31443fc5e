"""From a plan to scheduled IR."""

from __future__ import annotations

from dataclasses import replace

from tiledsl.ir.nodes import KernelIR
from tiledsl.passes.asynchronous.multicast import common_loads, multicast_loads
from tiledsl.passes.canonical.canonicalize import clean_up
from tiledsl.passes.canonical.split_loops import split_masked_loops
from tiledsl.passes.layout import infer_layouts
from tiledsl.passes.plan import Plan
from tiledsl.passes.scheduler.candidate import Candidate
from tiledsl.passes.scheduler.modulo.order import loop_order
from tiledsl.passes.specialize.expand_pipeline import expand_pipelines
from tiledsl.passes.specialize.ping_pong import ping_pong
from tiledsl.passes.specialize.replicate import replicate
from tiledsl.passes.specialize.warp_specialize import warp_specialize
from tiledsl.targets import WARPGROUP


def apply_plan(option: Candidate, plan: Plan, plain: bool = False) -> KernelIR:
    """A `plain` schedule neither multicasts nor splits loops at their masks, which makes it easier to prove."""
    staged, depths = option.staged, {pipeline.name: pipeline.depth for pipeline in plan.pipelines}
    kernel = staged.kernel
    multicasts = plan.traversal and plan.traversal.cluster > staged.structure.split
    shared = common_loads(kernel, plan.traversal) if plan.traversal and multicasts else set()
    if depths or plan.loops:
        graphs, target = {graph.number: graph for graph in option.graphs}, option.target
        orders = {
            graphs[loop.number].loop: loop_order(graphs[loop.number], loop, depths, target) for loop in plan.loops
        }
        kernel = clean_up(expand_pipelines(kernel, orders, depths))
    if shared and not plain:
        kernel = multicast_loads(kernel, shared)
    if len(plan.roles) > 1:
        kernel = infer_layouts(warp_specialize(kernel, plan.roles, staged.writers), option.target)
    if staged.structure.replicas > 1:
        kernel = replicate(kernel)
    if plan.ping_pong and staged.structure.replicas == 1 and staged.structure.warps % WARPGROUP == 0:
        kernel = ping_pong(kernel)
    return replace(kernel if plain else split_masked_loops(kernel), traversal=plan.traversal)
