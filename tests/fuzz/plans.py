"""A random legal plan: the solved plan of a random structure, with changes that pinning accepts."""

import contextlib
import random
from dataclasses import replace

import tiledsl as tile
from tests.backends import chosen_arch, wants_tcgen05
from tiledsl.constraints import Constraints
from tiledsl.ir.nodes import Traversal
from tiledsl.passes.asynchronous.swap_ab import dots_of
from tiledsl.passes.plan import Structure
from tiledsl.passes.scheduler.candidate import candidate_for
from tiledsl.passes.scheduler.plan_validation import validated_plan
from tiledsl.passes.scheduler.search import candidates_of
from tiledsl.targets import DEFAULT_ARCH, find_target

_RESERVED_BYTES = 2048
"""For the barriers and the alignment of extra slots."""


def random_plan(kernel, arguments, seed, changes):
    """Each change draws its own numbers, so that shrinking can drop any of them."""
    target = find_target(chosen_arch() or DEFAULT_ARCH)
    specialization = kernel._resolve(tuple(arguments), {})[1].specialization
    draws = {name: random.Random(f"{seed} {name}") for name in changes}
    candidate = (candidates := candidates_of(specialization.kernel, target, Constraints(tcgen05=wants_tcgen05())))[0]
    if "structure" in changes and len(candidates) > 1 and candidate.structure.issuer:
        candidate = draws["structure"].choice(candidates)
    elif "structure" in changes:
        other = candidate_for(candidate.context, _structure(draws["structure"], candidate))
        candidate = other if other.least_bytes <= target.shared.bytes and other.is_possible else candidate
    plan = candidate.best_plan
    for name, change in _CHANGES.items():
        if name in changes:
            plan = change(draws[name], plan, candidate)
    return plan


def _structure(draw, candidate):
    warps = draw.choice((4, 4, 8, candidate.structure.warps))
    loader = draw.random() < 0.7 and warps <= 8
    return Structure(
        warps,
        loader,
        prefetch=draw.random() < 0.3,
        store_bytes=draw.choice((0, 4 << 10, 16 << 10, 32 << 10)),
        frugal=draw.random() < 0.2,
        flips=tuple(number for number in range(len(dots_of(candidate.context.kernel))) if draw.random() < 0.3),
        helper=loader and draw.random() < 0.4,
        replicas=2 if loader and warps == 4 and draw.random() < 0.6 else 1,
        issuer=candidate.structure.issuer,
    )


def _deepen(draw, plan, candidate):
    spare = candidate.target.shared.bytes - _RESERVED_BYTES - candidate.bytes_at_depth_one
    spare -= sum((pipeline.depth - 1) * pipeline.slot_bytes for pipeline in plan.pipelines)
    pipelines = []
    for pipeline in plan.pipelines:
        extra = min(draw.randrange(4), max(spare, 0) // pipeline.slot_bytes) * (not pipeline.columns)
        spare -= extra * pipeline.slot_bytes
        pipelines.append(replace(pipeline, depth=pipeline.depth + extra))
    return replace(plan, pipelines=tuple(pipelines))


def _traverse(draw, plan, candidate):
    if not plan.traversal or plan.traversal.pair:
        return plan
    axes, resident, cluster = plan.traversal.order, draw.choice((0, 1, 1)), draw.choice((1, 1, 2, 3))
    cluster = cluster if candidate.target.features.clusters else 1
    traversal = Traversal(
        order=tuple(draw.sample(axes, len(axes))),
        band=draw.choice((1, cluster, 2 * cluster, 3 * cluster)) if len(axes) > 1 else 1,
        reverse=tuple(axis for axis in sorted(axes) if draw.random() < 0.3),
        resident=resident,
        cluster=cluster,
        dynamic=bool(resident) and cluster == 1 and draw.random() < 0.5,
    )
    return replace(plan, traversal=traversal)


def _retime(draw, plan, candidate):
    """A random walk: one step at a time moves by up to an interval, unless pinning refuses."""
    for place, loop in enumerate(plan.loops):
        interval, times = loop.initiation_interval, [step.time for step in loop.steps]
        for _ in range(8 * len(times)):
            steps, number = list(plan.loops[place].steps), draw.randrange(len(times))
            time = steps[number].time + draw.randint(-interval, interval) // draw.choice((1, 1, 4, 16))
            if min(times) <= time <= max(times) + interval:
                steps[number] = replace(steps[number], time=time)
                loops = (*plan.loops[:place], replace(loop, steps=tuple(steps)), *plan.loops[place + 1 :])
                with contextlib.suppress(tile.Error):
                    validated_plan(moved := replace(plan, loops=loops), candidate)
                    plan = moved
    return plan


_CHANGES = {
    "depths": _deepen,
    "turns": lambda draw, plan, candidate: replace(plan, ping_pong=True),
    "traversal": _traverse,
    "times": _retime,
}
