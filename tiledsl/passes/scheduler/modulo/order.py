"""From the times of a loop's steps to one order of its operations, in which every role can follow its own.

The solver may leave a step anywhere within its slack. Here a release moves up to the last reader of its slot,
and a wait down to the first. What a loader or helper does moves down to where it is needed, so that those roles work
in order of need, and as far ahead as their pipelines let them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from tiledsl.passes.analysis.references import View
from tiledsl.passes.plan import LoopPlan, is_computing
from tiledsl.passes.scheduler.modulo.graph import Graph
from tiledsl.passes.scheduler.modulo.problem import Edge
from tiledsl.passes.specialize.expand_pipeline import Step
from tiledsl.targets import Target

_AHEAD = ("loader", "helper")
_RANKS = 1 << 8
"""Between the nodes that move to the end of a stage, for those that then move beside them."""


def loop_order(graph: Graph, loop: LoopPlan, depths: Mapping[str, int], target: Target) -> list[Step]:
    interval, steps, count = loop.initiation_interval, loop.steps, len(graph.members)
    edges = [edge for edge in graph.problem.edges if edge.before < count and edge.after < count]
    leaders: dict[int, list[int]] = defaultdict(list)
    followers: dict[int, list[int]] = defaultdict(list)
    for edge in edges:
        leaders[edge.after] += [] if edge.distance else [edge.before]
        followers[edge.before] += [] if edge.distance else [edge.after]
    # A place is a time, and then ranks that order the nodes which have moved to that time.
    places = {number: (steps[number].time, 0) for number in range(count)}
    can_move = all(not edge.distance or steps[edge.before].agent not in _AHEAD for edge in edges)

    def only(number: int, name: str) -> bool:
        return [op.name for op in graph.members[number]] == [name]

    if graph.problem.issued:
        reuses = (Edge(p.release, p.write, depths[p.pipeline]) for p in graph.problem.pipelines)
        _keep_to_one_stage(loop, [*edges, *reuses], places)
    by_time = sorted(places, key=places.__getitem__)
    for number in reversed(by_time):
        if followers[number] and (only(number, "wait") or (can_move and steps[number].agent in _AHEAD)):
            time, rank = min(places[after] for after in followers[number])
            places[number] = time, rank - 2
    for number in by_time:
        if leaders[number] and (only(number, "release") or (steps[number].agent in _AHEAD and not followers[number])):
            time, rank = max(places[before] for before in leaders[number])
            places[number] = time, rank + 1
    for pipeline in graph.problem.pipelines:
        if is_computing(steps[pipeline.write].agent) and pipeline.write in graph.prefetchable:
            time, rank = places[pipeline.release]  # Refill a slot as soon as it is free.
            if not target.copy.is_bulk:
                # But that makes every warp wait for the slowest, so it follows the next release if the load
                # then still has a whole iteration in which to land.
                releases = (places[other.release] for other in graph.problem.pipelines)
                later, its_rank = min((time + (at - time - 1) % interval + 1, order) for at, order in releases)
                lead = places[graph.waits[pipeline.write]][0] + depths[pipeline.pipeline] * interval - later
                time, rank = (later, its_rank) if lead >= interval else (time, rank)
            places[pipeline.write] = time - depths[pipeline.pipeline] * interval, rank + 1
    first = min(time // interval for number, (time, _) in places.items() if number not in graph.prefetchable)
    ordered = sorted(places, key=lambda number: (places[number][0] % interval, places[number][1], number))
    return _read_ahead([Step(graph.members[number], places[number][0] // interval - first) for number in ordered])


def _keep_to_one_stage(loop: LoopPlan, edges: list[Edge], places: dict[int, tuple[int, int]]) -> None:
    """Beside an issuer a compute role keeps its order, so a second stage would only carry tiles over the back edge.

    But no step may move above the role's release of another's transfer, and so delay that.
    """
    interval, ends = loop.initiation_interval, dict[str, int]()
    for rank, number in enumerate(sorted(places, key=places.__getitem__), 1):
        if is_computing(agent := loop.steps[number].agent):
            end = ends.setdefault(agent, (places[number][0] // interval + 1) * interval - 1)
            needs = (places[edge.before][0] - edge.distance * interval for edge in edges if edge.after == number)
            releases = (step.time for step in loop.steps[len(places) :] if step.agent == agent)
            is_past_one = any(0 < (time - end) % interval <= places[number][0] - end for time in releases)
            if max(needs, default=end) <= end < places[number][0] and not is_past_one:
                places[number] = end, rank * _RANKS


def _read_ahead(order: list[Step]) -> list[Step]:
    """Move reads of a slot that is already full above the `await` before them, so that they overlap that dot."""
    result: list[Step] = []
    for node in order:
        reads = [op for op in node.ops if op.name == "read" and View.of(op.operands[0]).slot]
        follows_dot = result and [(op.name, len(op.results)) for op in result[-1].ops] == [("await", 1)]
        if reads and follows_dot and not any(op.name == "wait" for op in node.ops):
            result.insert(-1, Step(reads, node.stage))
            node = Step([op for op in node.ops if op not in reads], node.stage)
        result.append(node)
    return result
