"""Check that a saved plan is a plan for this kernel.

Only what keeps the result right is checked: the order of dependent steps, not the cycles between them. So a plan stays
valid when the cost model changes, and can be edited by hand.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields, replace

from tiledsl.diagnostics import Code, Error, error
from tiledsl.passes.asynchronous.swap_ab import dots_of
from tiledsl.passes.plan import GROUPING, LoopPlan, Plan, Structure
from tiledsl.passes.scheduler.candidate import Candidate
from tiledsl.passes.scheduler.context import SearchContext
from tiledsl.passes.scheduler.modulo.graph import Graph

_MAX_STAGES = 16


def _mismatch(reason: str, context: SearchContext) -> Error:
    advice = "save a plan for this kernel, these constants and arrays with the same strides"
    return error(Code.CONSTRAINTS, f"the pinned plan does not fit: {reason}", context.kernel.location, advice)


def validated_structure(plan: Plan, context: SearchContext) -> Structure:
    constraints, structure = context.constraints, plan.structure
    others = (f.name for f in fields(constraints) if f.name not in ("plan", "jitter", "fast_math", "tcgen05"))
    if clash := [name for name in others if getattr(constraints, name) is not None]:
        message = (
            f"`plan` conflicts with {' and '.join(f'`{name}`' for name in clash)}: a pinned plan decides everything"
        )
        raise error(Code.CONSTRAINTS, message, context.kernel.location)
    if not structure:
        raise _mismatch("it describes a hand-written schedule", context)
    if not 0 < structure.warps * structure.replicas <= context.target.max_warps or structure.replicas < 1:
        raise _mismatch(f"it has {structure.replicas} x {structure.warps} warps", context)
    if structure.issuer and not context.target.tensor_memory:
        raise _mismatch(f"it uses tensor memory, which {context.target.name} does not have", context)
    if structure.jam not in (1, 1 + structure.issuer) or structure.pair > structure.issuer:
        raise _mismatch("only a structure with an issuer can have `pair`, or a `jam` of 2", context)
    if not set(structure.flips) <= set(range(len(dots_of(context.kernel)))):
        raise _mismatch("it transposes a dot that the kernel does not have", context)
    return structure


def validated_plan(plan: Plan, candidate: Candidate) -> Plan:
    """A plan of an earlier grouping keeps all but the loops whose steps have changed, which are solved again."""
    plan = replace(plan, sizes=())
    plan = _with_current_pipelines(plan, candidate) if plan.grouping < GROUPING else plan
    for reason in _faults(plan, candidate):
        raise _mismatch(reason, candidate.context)
    plan = _within_shared_memory(plan, candidate) if plan.grouping < GROUPING else plan
    graphs, depths = {graph.number: graph for graph in candidate.graphs}, {p.name: p.depth for p in plan.pipelines}
    loops = []
    for loop in plan.loops:
        graph = graphs.get(loop.number)
        missing = f"the kernel has no loop number {loop.number} to pipeline"
        if not (fault := next(_loop_faults(loop, graph, depths), None) if graph else missing):
            loops.append(loop)
        elif plan.grouping >= GROUPING:
            raise _mismatch(fault, candidate.context)
        elif graph and (solved := candidate.loop_plan(graph, depths)):
            loops.append(solved)
    return plan if tuple(loops) == plan.loops else replace(plan, loops=tuple(loops), grouping=GROUPING)


def _with_current_pipelines(plan: Plan, candidate: Candidate) -> Plan:
    """The kernel may now have other pipelines, loops or producers. Those are planned afresh, and the rest is kept."""
    depths = {each.name: each.depth for each in plan.pipelines}
    has_loops = {loop.number for loop in plan.loops} <= {graph.number for graph in candidate.graphs}
    if has_loops and depths.keys() == candidate.slots.keys() and plan.structure == candidate.structure:
        return plan
    fresh = candidate.best_plan
    pipelines = tuple(replace(each, depth=depths.get(each.name, each.depth)) for each in fresh.pipelines)
    return replace(plan, structure=fresh.structure, roles=fresh.roles, pipelines=pipelines, loops=fresh.loops)


def _within_shared_memory(plan: Plan, candidate: Candidate) -> Plan:
    """Buffers may have grown since an earlier grouping. The deepest pipelines then give up slots."""
    depths, slots = {each.name: each.depth for each in plan.pipelines}, candidate.slots
    room = candidate.target.shared.bytes - candidate.bytes_at_depth_one
    while sum(slots[name] * (depth - 1) for name, depth in depths.items()) > max(room, 0):
        depths[max(depths, key=depths.__getitem__)] -= 1
    return replace(plan, pipelines=tuple(replace(each, depth=depths[each.name]) for each in plan.pipelines))


def _faults(plan: Plan, candidate: Candidate) -> Iterator[str]:
    if plan.structure != candidate.structure or not candidate.is_possible:
        yield "the kernel has no work for one of its roles"
    if [(r.name, r.replicas) for r in plan.roles] != [(r.name, r.replicas) for r in candidate.roles()]:
        yield "its roles are not those of its structure"
    if plan.roles[-1].warps != candidate.structure.warps or min(role.warps for role in plan.roles) < 1:
        yield "its roles do not have the warps of its structure"
    if plan.traversal and plan.traversal.pair != candidate.structure.pair:
        yield "its traversal and its structure disagree on `pair`"
    if bool(plan.traversal) != bool(candidate.traversal):
        yield "it does not say how to traverse the grid"
    if plan.traversal and plan.traversal.cluster > 1 and not candidate.target.features.clusters:
        yield f"it has clusters, and {candidate.target.name} has no multicast"
    if (split := candidate.structure.split) > 1 and plan.traversal and candidate.traversal:
        if (plan.traversal.cluster, plan.traversal.fastest) != (split, candidate.traversal.fastest):
            yield f"its clusters must be the {split} blocks along the grid's last axis, which share an iteration"
        if candidate.structure.replicas > 1:
            yield "blocks that share an iteration cannot have replicas"
    depths = {pipeline.name: pipeline.depth for pipeline in plan.pipelines}
    if depths.keys() != candidate.slots.keys() or min(depths.values(), default=1) < 1:
        yield f"it must give a positive depth for each of the pipelines [{', '.join(candidate.slots)}]"


def _loop_faults(loop: LoopPlan, graph: Graph, depths: dict[str, int]) -> Iterator[str]:
    problem, interval, steps = graph.problem, loop.initiation_interval, loop.steps
    if [step.agent for step in steps] != [node.agent for node in problem.nodes]:
        yield f"the steps of loop {loop.number} are not this kernel's"
    if interval < 1 or any(abs(step.time) > _MAX_STAGES * interval for step in steps):
        yield f"loop {loop.number} needs a positive interval, and at most {_MAX_STAGES} stages"
    orderings = [(edge.before, edge.after, edge.distance) for edge in problem.edges]
    for before, after, distance in orderings + [(p.release, p.write, depths[p.pipeline]) for p in problem.pipelines]:
        if steps[after].time + distance * interval <= steps[before].time:
            yield f"`{steps[after].label}` must come after `{steps[before].label}`"
    for dot in problem.dots:
        # The back edge moves values between registers, which a running dot may still be using.
        if not dot.chained and steps[dot.issue].time // interval != steps[dot.wait].time // interval:
            yield f"`{steps[dot.wait].label}` must be in the same stage as `{steps[dot.issue].label}`"
