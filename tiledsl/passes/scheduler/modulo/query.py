"""One question for the solver: can this loop run at this initiation interval (II), under these further limits?

Each node has one integer time, and every constraint is on a difference of two. A node at time `t` runs in stage
`t // II`, at cycle `t % II` of the steady state, so the back edge is at cycle 0. Warpgroup `w` of `W` runs `w * II / W`
later than the first, so the units that they share repeat every `II / W`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tiledsl.integers import cdiv
from tiledsl.passes.plan import is_computing
from tiledsl.passes.scheduler.modulo.problem import Dot, Node, Problem
from tiledsl.passes.scheduler.op_costs import ALU, SHARED, SPECIAL

BARRIER_CYCLES = 32
_EARLIEST_STAGE = 12
_INTERLEAVED = {ALU, SPECIAL, SHARED}
"""Units that warps share cycle by cycle, so that only their total load limits the interval.

Only the tensor cores and async copies are reserved. Reserving these too would rule out attention's fastest order.
"""


@dataclass(frozen=True)
class Query:
    problem: Problem
    interval: int
    slowdown: float = 1.0
    defer_waits: bool = False
    """Each chained dot is waited for only after the next dot has been issued."""
    source_order: bool = False
    """Dots are issued in the author's order."""
    one_in_flight: bool = False
    """A warpgroup has one dot in flight at a time."""
    order: tuple[tuple[int, int], ...] = ()
    """Nodes with their stages, in the order that they must have in the steady state. It leaves the dots room to be
    late, so those of different warpgroups may then share the tensor cores, an instruction at a time."""
    carried: int = 1 << 16
    """The most registers that may cross the back edge."""

    @property
    def nodes(self) -> list[Node]:
        return [node.slowed(self.slowdown) for node in self.problem.nodes]

    def reuse_gap(self, release: int) -> int:
        """From a release to the next write of that slot, which the last warpgroup must release too."""
        lag = self.interval - self.interval // self.problem.groups
        return self.problem.nodes[release].cycles + BARRIER_CYCLES + lag

    def differences(self) -> Iterator[tuple[int, int, int]]:
        """Triples that say `t[second] - t[first] >= least`. Node -1 is the origin."""
        problem, interval, nodes = self.problem, self.interval, self.nodes
        for before, after, distance, latency in problem.edges:
            yield before, after, nodes[before].cycles + latency - distance * interval
        for lifetime in problem.lifetimes:
            yield from ((reader, lifetime.source, (distance - 1) * interval) for reader, distance in lifetime.readers)
        for pipeline in problem.pipelines:
            for end in pipeline.ends:
                yield end, pipeline.write, self.reuse_gap(end) - pipeline.depths[-1] * interval
        early = {pipeline.write for pipeline in problem.pipelines if pipeline.loads}
        for number, node in enumerate(nodes):
            if (is_computing(node.agent) or node.agent == "issuer") and number not in early:
                yield from ((-1, number, 0), (number, -1, 1 - problem.stages * interval))
            elif node.agent:
                yield -1, number, -_EARLIEST_STAGE * interval
        for issue, run in problem.issued:
            yield run, issue, -interval
        for number, dot in enumerate(problem.dots):
            following = problem.dots[(number + 1) % len(problem.dots)]
            if self.source_order and following is not problem.dots[0]:
                yield dot.issue, following.issue, 1
            if self.defer_waits and dot.chained:
                yield following.issue, dot.wait, 1 + interval * (following is problem.dots[0])
        if self.order:  # It starts at the origin, and ends before the next.
            for (first, before), (second, after) in itertools.pairwise(((-1, 0), *self.order, (-1, -1))):
                yield first, second, (first >= 0) + (after - before) * interval

    def reservations(self) -> Iterator[tuple[int, int, int, int, int]]:
        """Pairs of nodes that reserve the same agent or unit, with how long each holds it, and the modulus."""
        for (i, first), (j, second) in itertools.combinations(enumerate(self.nodes), 2):
            if first.agent and first.agent == second.agent:
                yield i, j, first.cycles, second.cycles, self.interval
            period = self.interval // (self.problem.groups if first.repeated and not self.order else 1)
            for unit in sorted(first.units.keys() & second.units.keys() - _INTERLEAVED):
                yield i, j, first.units[unit], second.units[unit], period

    def serialised_dots(self) -> Iterator[tuple[Dot, Dot]]:
        """Pairs of dots of which the second must not be issued between the issue of the first and its wait."""
        return itertools.permutations(self.problem.dots if self.one_in_flight else (), 2)

    def depths(self, times: Sequence[int]) -> dict[str, int]:
        needed = {
            p: cdiv(max(times[end] + self.reuse_gap(end) for end in p.ends) - times[p.write], self.interval)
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
            and all(a <= (at[j] - at[i]) % period <= period - b for i, j, a, b, period in self.reservations())
            and all(dot.chained or at[dot.issue] // interval == at[dot.wait] // interval for dot in problem.dots)
            and all(
                (at[b.issue] - at[a.issue]) % interval > at[a.wait] - at[a.issue] for a, b in self.serialised_dots()
            )
            and problem.live_registers(times, interval) <= problem.registers
            and problem.live_at(-1, times, interval) <= self.carried
            and self.shared_bytes(times) <= problem.shared_bytes
        )
