"""Modulo scheduling with z3: find the shortest initiation interval of a loop, then break the ties."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from tiledsl.integers import round_up
from tiledsl.passes.scheduler.modulo.encoding import Encoding
from tiledsl.passes.scheduler.modulo.problem import Problem, Solution
from tiledsl.passes.scheduler.modulo.query import BARRIER_CYCLES, Query

T = TypeVar("T")
_GRAIN = 8
_QUERY_BUDGET = 250_000
_LOOP_BUDGET = 1_500_000
"""In z3's resource units, not in seconds, so that a loop gets the same plan on every machine."""
_SLOWDOWNS = tuple(1 + step / 16 for step in range(1, 16))
_MAX_IDLE_RATIO = 1.06
"""How much longer than a warpgroup's own work its iteration may be, for its dots to count as hidden."""
_MULTI_STAGE_GAIN = 1.12
"""A loop of three or more dots keeps to one stage, unless more stages shorten its interval by this factor.

The costs are no more exact than this: on an H100, attention's backward pass in three stages is modelled 8% faster, and
runs 8% slower.
"""
_REORDERING_GAIN = 1.03
"""Such a loop also keeps the author's order of dots, unless that lengthens its interval by more than this."""


_Answer = tuple[Query, tuple[int, ...]]


class _Search:
    def __init__(self) -> None:
        self.budget = _LOOP_BUDGET
        self.gave_up = False

    def ask(self, query: Query) -> tuple[int, ...] | None:
        import z3

        encoding = Encoding(query)
        if encoding.is_refuted():
            return None
        assertions = [term for term in dict.fromkeys(encoding.assertions()) if term != "true"]
        if "false" in assertions:
            return None
        if self.budget <= 0:
            self.gave_up = True
            return None
        count, context = len(query.problem.nodes) + 1, z3.Context()
        solver = z3.SimpleSolver(ctx=context)
        solver.set("auto_config", False, "arith.solver", 3, "relevancy", 0, "rlimit", min(self.budget, _QUERY_BUDGET))
        declarations = "".join(f"(declare-const t{number} Int)" for number in range(count))
        solver.from_string(declarations + "".join(f"(assert {term})" for term in assertions))
        answer = solver.check()
        self.budget -= solver.statistics().get_key_value("rlimit count")
        self.gave_up |= answer == z3.unknown
        if answer != z3.sat:
            return None
        model = solver.model()
        origin, *times = (model.eval(z3.Int(f"t{n}", context), model_completion=True).as_long() for n in range(count))
        found = tuple(time - origin for time in times)
        assert query.holds(found), "the solver's schedule breaks a constraint"
        return found

    def improve(self, best: _Answer, candidates: Sequence[T], change: Callable[[Query, T], Query]) -> _Answer:
        """The last of `candidates` that can be met, by bisection. They go from easy to hard."""
        low, high, start = 0, len(candidates), best[0]
        while low < high:
            middle = (low + high) // 2
            query = change(start, candidates[middle])
            if times := (best[1] if query.holds(best[1]) else self.ask(query)):
                best, low = (query, times), middle + 1
            else:
                high = middle
        return best


def _limit(name: str) -> Callable[[Query, int], Query]:
    def limited(query: Query, value: Any) -> Query:
        return replace(query, problem=replace(query.problem, **{name: value}))

    return limited


def solve(problem: Problem) -> Solution | None:
    """The shortest initiation interval. Ties go to slack, then to few stages, registers and slots."""
    search, grain = _Search(), _GRAIN * problem.groups
    bound = round_up(problem.resource_bound()[0], grain)
    serial = sum(node.cycles * problem.groups for node in problem.nodes) + sum(edge.latency for edge in problem.edges)
    longest = round_up(problem.groups * (serial + 2 * BARRIER_CYCLES), grain)
    # Many dots overlap well enough within one iteration, which is also much the easier to solve.
    simple = _shortest(search, replace(problem, stages=1), bound, longest) if len(problem.dots) > 2 else None
    if simple:
        longest = int(simple[0].interval / _MULTI_STAGE_GAIN) // grain * grain
    best = _shortest(search, problem, bound, longest) or simple
    if not best:
        return None
    if best is simple:
        longer = int(best[0].interval * _REORDERING_GAIN) // grain * grain
        best = simple = search.improve(best, [longer], lambda query, n: replace(query, interval=n, source_order=True))
    proof = "feasible" if search.gave_up else "optimal to 1% for warpgroups that run alike"
    if best[0].interval == bound:
        proof = "optimal at the bound"
    elif best is simple and problem.stages > 1 and not search.gave_up:
        proof = f"optimal to {_MULTI_STAGE_GAIN * _REORDERING_GAIN - 1:.0%} for warpgroups that run alike"
    query, times = _break_ties(search, best)
    depths = query.depths(times)
    return Solution(query.interval, _postpone_waits(replace(query, slowdown=1.0), times, depths), depths, proof)


def _shortest(search: _Search, problem: Problem, bound: int, longest: int) -> _Answer | None:
    """Gallop up from the resource bound, then bisect."""
    grain = _GRAIN * problem.groups
    refuted, interval, step = bound - grain, bound, max(bound // 32 // grain, 1) * grain
    while refuted < longest:
        if times := search.ask(Query(problem, interval)):
            shorter = range(interval - grain, refuted, -max(grain, interval // 128 // grain * grain))
            return search.improve(
                (Query(problem, interval), times), shorter, lambda query, n: replace(query, interval=n)
            )
        refuted, interval, step = interval, min(interval + step, longest), 2 * step
    return None


def _covering_order(search: _Search, problem: Problem) -> tuple[tuple[int, int], ...]:
    """An order in which each dot runs under the warpgroup's own arithmetic, so that it hardly ever waits.

    Where arithmetic is the limit, that beats counting on another warpgroup to fill the gaps: on an H100, by 2% in
    soft-capped attention and 6% with a score function. One dot is in flight at a time, since issuing one stalls the
    warp while another is running.
    """
    own = [number for number, node in enumerate(problem.nodes) if node.agent == "compute"]
    interval = int(sum(problem.nodes[number].cycles for number in own) * _MAX_IDLE_RATIO)
    if problem.stages < 2 or len(problem.dots) < 2 or any(dot.chained for dot in problem.dots):
        return ()
    nodes = tuple(node if node.repeated else replace(node, units={}) for node in problem.nodes)
    alone = replace(problem, nodes=nodes, groups=1, background={}, pipelines=(), stages=2)
    if not (times := search.ask(query := Query(alone, interval, one_in_flight=True))):
        return ()
    times = _postpone_waits(query, times, {})
    return tuple((number, times[number] // interval) for number in sorted(own, key=lambda n: times[n] % interval))


def _break_ties(search: _Search, best: _Answer) -> _Answer:
    problem = best[0].problem
    if problem.issued:  # Other roles fill an issuer's waits, so slack is not worth a longer prologue.
        best = search.improve(best, range(problem.stages - 1, 0, -1), _limit("stages"))
    if problem.stages > 1 and problem.dots and all(dot.chained for dot in problem.dots):
        best = search.improve(best, [True], lambda query, defer: replace(query, defer_waits=defer))
    if order := _covering_order(search, problem):
        best = search.improve(best, [order], lambda query, order: replace(query, order=order))
    if any(node.elastic for node in problem.nodes):
        best = search.improve(best, _SLOWDOWNS, lambda query, factor: replace(query, slowdown=factor))
    best = search.improve(best, range(best[0].problem.stages - 1, 0, -1), _limit("stages"))
    live = problem.live_registers(best[1], best[0].interval)
    best = search.improve(best, range(live, max(live - 49, -1), -16), _limit("registers"))
    carried = problem.live_at(-1, best[1], best[0].interval)
    best = search.improve(
        best, range(carried, max(carried - 49, -1), -16), lambda query, most: replace(query, carried=most)
    )
    if problem.pipelines:
        used, slot = best[0].shared_bytes(best[1]), max(pipeline.slot_bytes for pipeline in problem.pipelines)
        best = search.improve(best, range(used - slot, 0, -slot), _limit("shared_bytes"))
    return best


def _postpone_waits(query: Query, solved: Sequence[int], depths: Mapping[str, int]) -> tuple[int, ...]:
    """Move each wait for a dot below what does not need it. The model may see no loss in waiting early; a GPU does."""
    problem, interval, times = query.problem, query.interval, list(solved)
    waits = {dot.wait for dot in problem.dots}
    releases = {pipeline.release for pipeline in problem.pipelines} - waits
    own = [number for number, node in enumerate(problem.nodes) if node.agent == "compute"]
    roomy = replace(query, problem=replace(problem, shared_bytes=1 << 30))  # A later release only eats into slack.
    for wait in sorted(waits, key=lambda number: -(times[number] % interval)):
        while True:
            later = sorted(
                (n for n in own if times[n] % interval > times[wait] % interval), key=lambda n: times[n] % interval
            )
            tail = [wait, *itertools.takewhile(lambda n: n in releases and not problem.nodes[n].units, later)]
            if len(tail) > len(later) or (overtaking := later[len(tail) - 1]) in waits:
                break
            moved, cycle = list(times), times[wait] % interval
            for number in overtaking, *tail:
                moved[number] += cycle - moved[number] % interval
                cycle += problem.nodes[number].cycles
            freed = all(moved[p.release] < moved[p.write] + depths[p.pipeline] * interval for p in problem.pipelines)
            if cycle > interval or not freed or not roomy.holds(moved):
                break
            times = moved
    return tuple(times)
