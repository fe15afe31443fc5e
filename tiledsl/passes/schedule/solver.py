"""Modulo scheduling with z3.

For a fixed initiation interval II, each node has one integer time, and every constraint is on a difference of two. A
node at time `t` runs in stage `t // II`, at cycle `t % II` of the steady state, so the back edge is at cycle 0.
Warpgroup `w` of `W` runs `w * II / W` later than the first, so the units that they share repeat every `II / W`.

Longest paths over the dependences come first. They refute most intervals that are too short, and bound every
difference, which leaves z3 few choices.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from tiledsl.passes.schedule.costs import ALU, SHARED, SPECIAL
from tiledsl.passes.schedule.problem import Node, Problem, Solution

T = TypeVar("T")
_GRAIN = 8
_BARRIER_CYCLES = 32
_QUERY_BUDGET = 250_000
_LOOP_BUDGET = 1_500_000
"""In z3's resource units, not in seconds, so that a loop gets the same plan on every machine."""
_SLOWDOWNS = tuple(1 + step / 16 for step in range(1, 16))
_INTERLEAVED = {ALU, SPECIAL, SHARED}
"""Units that warps share cycle by cycle, so that only their total load limits the interval."""
_SIMPLICITY = 1.12
_FIDELITY = 1.03
"""How much longer an interval may be if it needs no peeled stages, and if it also keeps the author's order of dots.

The costs are no more exact than this: attention's backward pass in three stages, modelled 8% faster, ran 8% slower.
"""
_EARLIEST_STAGE = 12
_UNBOUNDED = -(1 << 40)


@dataclass(frozen=True)
class _Query:
    problem: Problem
    interval: int
    slowdown: float = 1.0
    keep_fed: bool = False
    """Each chained dot is waited for only after the next dot has been issued."""
    as_written: bool = False
    """Dots are issued in the author's order."""
    carried: int = 1 << 16
    """The most registers that may cross the back edge."""

    @property
    def nodes(self) -> list[Node]:
        return [node.slowed(self.slowdown) for node in self.problem.nodes]

    def reuse_gap(self, release: int) -> int:
        """From a release to the next write of that slot, which the last warpgroup must release too."""
        lag = self.interval - self.interval // self.problem.groups
        return self.problem.nodes[release].cycles + _BARRIER_CYCLES + lag

    def differences(self) -> Iterator[tuple[int, int, int]]:
        """Triples that say `t[second] - t[first] >= least`. Node -1 is the origin."""
        problem, interval, nodes = self.problem, self.interval, self.nodes
        for before, after, distance, latency in problem.edges:
            yield before, after, nodes[before].cycles + latency - distance * interval
        for lifetime in problem.lifetimes:
            yield from ((reader, lifetime.source, (distance - 1) * interval) for reader, distance in lifetime.readers)
        for pipeline in problem.pipelines:
            yield pipeline.release, pipeline.write, self.reuse_gap(pipeline.release) - pipeline.depths[-1] * interval
        early = {pipeline.write for pipeline in problem.pipelines if pipeline.loads}
        for number, node in enumerate(nodes):
            if node.agent == "compute" and number not in early:
                yield from ((-1, number, 0), (number, -1, 1 - problem.stages * interval))
            elif node.agent:
                yield -1, number, -_EARLIEST_STAGE * interval
        for number, dot in enumerate(problem.dots):
            following = problem.dots[(number + 1) % len(problem.dots)]
            if self.as_written and following is not problem.dots[0]:
                yield dot.issue, following.issue, 1
            if self.keep_fed and dot.chained:
                yield following.issue, dot.wait, 1 + interval * (following is problem.dots[0])

    def exclusions(self) -> Iterator[tuple[int, int, int, int, int]]:
        """Pairs of nodes that cannot overlap, with how long each holds what they share, and its period."""
        for (i, first), (j, second) in itertools.combinations(enumerate(self.nodes), 2):
            if first.agent and first.agent == second.agent:
                yield i, j, first.cycles, second.cycles, self.interval
            period = self.interval // (self.problem.groups if first.repeated else 1)
            for unit in sorted(first.units.keys() & second.units.keys() - _INTERLEAVED):
                yield i, j, first.units[unit], second.units[unit], period

    def depths(self, times: Sequence[int]) -> dict[str, int]:
        needed = {
            p: -(-(times[p.release] + self.reuse_gap(p.release) - times[p.write]) // self.interval)
            for p in self.problem.pipelines
        }
        return {pipeline.pipeline: max(depth, pipeline.depths[0]) for pipeline, depth in needed.items()}

    def shared_bytes(self, times: Sequence[int]) -> int:
        depths = self.depths(times)
        return sum(pipeline.slot_bytes * depths[pipeline.pipeline] for pipeline in self.problem.pipelines)

    def holds(self, times: Sequence[int]) -> bool:
        """The constraints again in plain code, so that a fault in their encoding cannot become a wrong kernel."""
        problem, interval, at = self.problem, self.interval, [*times, 0]
        return (
            all(at[second] - at[first] >= least for first, second, least in self.differences())
            and all(a <= (at[j] - at[i]) % period <= period - b for i, j, a, b, period in self.exclusions())
            and all(dot.chained or at[dot.issue] // interval == at[dot.wait] // interval for dot in problem.dots)
            and problem.live_registers(times, interval) <= problem.registers
            and problem.live_at(-1, times, interval) <= self.carried
            and self.shared_bytes(times) <= problem.shared_bytes
        )


_Answer = tuple[_Query, tuple[int, ...]]


def _number(value: int) -> str:
    return str(value) if value >= 0 else f"(- {-value})"


def _any(terms: Iterable[str], neutral: str = "false", decisive: str = "true", operator: str = "or") -> str:
    kept = [term for term in terms if term != neutral]
    return (
        decisive if decisive in kept else f"({operator} {' '.join(kept)})" if len(kept) > 1 else (kept or [neutral])[0]
    )


def _all(terms: Iterable[str]) -> str:
    return _any(terms, "true", "false", "and")


def _at_most(limit: int, weighted: Iterable[tuple[int, str]]) -> str:
    terms = list(weighted)
    limit -= sum(weight for weight, term in terms if term == "true")
    terms = [(weight, term) for weight, term in terms if term not in ("true", "false")]
    if limit < 0 or sum(weight for weight, _ in terms) <= limit:
        return "false" if limit < 0 else "true"
    return f"((_ pble {limit} {' '.join(str(weight) for weight, _ in terms)}) {' '.join(term for _, term in terms)})"


class _Encoding:
    def __init__(self, query: _Query) -> None:
        self.query, self.problem, self.interval = query, query.problem, query.interval
        size = len(self.problem.nodes) + 1
        self.least = np.full((size, size), _UNBOUNDED, np.int64)
        np.fill_diagonal(self.least, 0)
        for first, second, least in query.differences():
            self.least[first, second] = max(self.least[first, second], least)
        for via in range(size):
            if (np.diagonal(self.least) > 0).any():
                break
            self.least = np.maximum(self.least, self.least[:, via, None] + self.least[None, via, :])

    def is_refuted(self) -> bool:
        slowed = replace(self.problem, nodes=tuple(self.query.nodes), background={})
        return bool((np.diagonal(self.least) > 0).any()) or slowed.bound()[0] > self.interval

    def _atom(self, first: int, second: int, least: int) -> str:
        return f"(>= (- t{second + 1} t{first + 1}) {_number(least)})"

    def apart(self, first: int, second: int, least: int) -> str:
        """`t[second] - t[first] >= least`, decided here if the bounds decide it."""
        if self.least[first, second] >= least:
            return "true"
        return "false" if -self.least[second, first] < least else self._atom(first, second, least)

    def multiples(self, first: int, second: int, period: int) -> range:
        """The multiples of `period` that `t[second] - t[first]` can lie next to."""
        return range(
            (int(self.least[first, second]) - 1) // period * period,
            int(-self.least[second, first]) + period + 1,
            period,
        )

    def assertions(self) -> Iterator[str]:
        problem, interval, apart = self.problem, self.interval, self.apart
        yield from itertools.starmap(self._atom, self.query.differences())
        for i, j, first, second, period in self.query.exclusions():
            yield from (_any([apart(i, j, k + first), apart(j, i, second - k)]) for k in self.multiples(i, j, period))
        for one, other in itertools.permutations(problem.dots, 2):  # The tensor cores take a warpgroup's dots in order.
            for k in self.multiples(one.issue, other.issue, interval):
                yield _any([apart(other.issue, one.issue, -k), apart(one.run, other.run, k + 1)])
        for dot in problem.dots:
            for k in () if dot.chained else self.multiples(-1, dot.issue, interval):
                yield _any([apart(-1, dot.issue, k), apart(dot.wait, -1, 1 - k)])
        for now in sorted({-1, *(lifetime.source for lifetime in problem.lifetimes)}):
            early = int(now < 0)  # The back edge lies just before the origin.
            live = (
                (
                    size,
                    _all(
                        [
                            apart(source, now, k + early),
                            _any(apart(now, r, 1 - early - k - d * interval) for r, d in readers),
                        ]
                    ),
                )
                for size, source, readers in problem.lifetimes
                for k in self.multiples(source, now, interval)
            )
            yield _at_most(self.query.carried if now < 0 else problem.registers - problem.nodes[now].scratch, live)
        slots = (
            (
                p.slot_bytes,
                "true"
                if depth < p.depths[0]
                else apart(p.write, p.release, depth * interval - self.query.reuse_gap(p.release) + 1),
            )
            for p in problem.pipelines
            for depth in range(p.depths[-1])
        )
        yield _at_most(problem.shared_bytes, slots)


class _Search:
    def __init__(self) -> None:
        self.budget = _LOOP_BUDGET
        self.gave_up = False

    def ask(self, query: _Query) -> tuple[int, ...] | None:
        import z3

        encoding = _Encoding(query)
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

    def improve(self, best: _Answer, options: Sequence[T], change: Callable[[_Query, T], _Query]) -> _Answer:
        """The last of `options` that can be met, by bisection. They go from easy to hard."""
        low, high, start = 0, len(options), best[0]
        while low < high:
            middle = (low + high) // 2
            query = change(start, options[middle])
            if times := (best[1] if query.holds(best[1]) else self.ask(query)):
                best, low = (query, times), middle + 1
            else:
                high = middle
        return best


def _limit(name: str) -> Callable[[_Query, int], _Query]:
    return lambda query, value: replace(query, problem=replace(query.problem, **{name: value}))


def solve(problem: Problem) -> Solution | None:
    """The shortest interval. Ties go to slack, then to few stages, registers and slots."""
    search, grain = _Search(), _GRAIN * problem.groups
    bound = -(-problem.bound()[0] // grain) * grain
    serial = sum(node.cycles * problem.groups for node in problem.nodes) + sum(edge.latency for edge in problem.edges)
    longest = -(-problem.groups * (serial + 2 * _BARRIER_CYCLES) // grain) * grain
    # Many dots overlap well enough within one iteration, which is also much the easier to solve.
    simple = _shortest(search, replace(problem, stages=1), bound, longest) if len(problem.dots) > 2 else None
    if simple:
        longest = int(simple[0].interval / _SIMPLICITY) // grain * grain
    best = _shortest(search, problem, bound, longest) or simple
    if not best:
        return None
    if best is simple:
        longer = int(best[0].interval * _FIDELITY) // grain * grain
        best = simple = search.improve(best, [longer], lambda query, n: replace(query, interval=n, as_written=True))
    proof = "feasible" if search.gave_up else "optimal to 1% for warpgroups that run alike"
    if best[0].interval == bound:
        proof = "optimal at the bound"
    elif best is simple and problem.stages > 1 and not search.gave_up:
        proof = f"optimal to {_SIMPLICITY * _FIDELITY - 1:.0%} for warpgroups that run alike"
    query, times = _break_ties(search, best)
    depths = query.depths(times)
    return Solution(query.interval, _postpone_waits(replace(query, slowdown=1.0), times, depths), depths, proof)


def _shortest(search: _Search, problem: Problem, bound: int, longest: int) -> _Answer | None:
    """Gallop up from the bound, then bisect."""
    grain = _GRAIN * problem.groups
    refuted, interval, step = bound - grain, bound, max(bound // 32 // grain, 1) * grain
    while refuted < longest:
        if times := search.ask(_Query(problem, interval)):
            shorter = range(interval - grain, refuted, -max(grain, interval // 128 // grain * grain))
            return search.improve(
                (_Query(problem, interval), times), shorter, lambda query, n: replace(query, interval=n)
            )
        refuted, interval, step = interval, min(interval + step, longest), 2 * step
    return None


def _break_ties(search: _Search, best: _Answer) -> _Answer:
    problem = best[0].problem
    if problem.stages > 1 and problem.dots and all(dot.chained for dot in problem.dots):
        best = search.improve(best, [True], lambda query, fed: replace(query, keep_fed=fed))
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


def _postpone_waits(query: _Query, solved: Sequence[int], depths: Mapping[str, int]) -> tuple[int, ...]:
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
