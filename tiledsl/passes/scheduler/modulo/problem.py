"""One loop's scheduling problem, as numbers. Nodes are named by their place in `nodes`; times are in cycles."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

_SIMULATED_ITERATIONS = 6


@dataclass(frozen=True)
class Node:
    label: str
    agent: str
    """Who issues it, in order: a role's name, or "" for work that a unit does by itself."""
    cycles: int
    """How long it occupies its agent, or how long it runs if it has none."""
    units: Mapping[str, int] = field(default_factory=dict)
    """Its reservation table: how long it holds each unit, from its start."""
    elastic: bool = False
    """Its cost is a rough estimate, so a schedule should leave it slack."""
    repeated: bool = True
    """Every warpgroup does it, as opposed to one for all."""
    scratch: int = 0
    """Registers of its inputs that it still holds when its results are complete."""

    def slowed(self, factor: float) -> Node:
        if not self.elastic:
            return self
        units = {unit: math.ceil(cycles * factor) for unit, cycles in self.units.items()}
        return replace(self, cycles=math.ceil(self.cycles * factor), units=units)


class Edge(NamedTuple):
    """`after`, of `distance` iterations later, starts at least `latency` after `before` ends."""

    before: int
    after: int
    distance: int = 0
    latency: int = 0


class Lifetime(NamedTuple):
    """Registers that one node fills, and the nodes that read them, each with its distance in iterations."""

    registers: int
    source: int
    readers: tuple[tuple[int, int], ...]


class Dot(NamedTuple):
    issue: int
    run: int
    wait: int
    chained: bool
    """It is a plain accumulation on shared memory, the only kind that ptxas lets run across the back edge."""


class Issued(NamedTuple):
    """A dot into tensor memory, for which its issuer does not wait."""

    issue: int
    run: int


class Buffering(NamedTuple):
    pipeline: str
    write: int
    release: int
    slot_bytes: int
    depths: range
    loads: bool
    """It is filled from global memory, not from registers."""
    runs: tuple[int, ...] = ()
    """The dots into tensor memory that read it, which its release follows."""

    @property
    def ends(self) -> tuple[int, ...]:
        return self.release, *self.runs


@dataclass(frozen=True)
class Problem:
    nodes: tuple[Node, ...]
    """In serial order."""
    edges: tuple[Edge, ...]
    lifetimes: tuple[Lifetime, ...]
    dots: tuple[Dot, ...]
    pipelines: tuple[Buffering, ...]
    groups: int
    background: Mapping[str, int]
    """Cycles that units spend in each iteration on work that interleaves freely with the nodes'."""
    registers: int
    shared_bytes: int
    stages: int
    """The most that one iteration's computation may be spread over."""
    issued: tuple[Issued, ...] = ()

    def resource_bound(self) -> tuple[int, str]:
        """ResMII, the least initiation interval that the resources allow, and the resource that sets it."""
        load = Counter(self.background)
        for node in self.nodes:
            load.update({unit: cycles * (self.groups if node.repeated else 1) for unit, cycles in node.units.items()})
            load.update({f"{node.agent} warps": node.cycles} if node.agent else {})
        resource, cycles = max(load.items(), key=lambda item: (item[1], item[0]))
        return cycles, resource

    def serial_interval(self) -> int:
        """The initiation interval if no two nodes overlapped."""
        return sum(node.cycles * (self.groups if node.units else 1) for node in self.nodes if node.repeated)

    def cycles_alone(self, times: Sequence[int], interval: int) -> int:
        """Cycles for an iteration in this order, if one warpgroup ran alone and no load were ever late."""
        if self.issued:
            return interval
        order = sorted(
            (n for n, node in enumerate(self.nodes) if node.agent == "compute"), key=lambda n: times[n] % interval
        )
        clock = tensor_cores = 0
        ends: dict[tuple[Dot, int], int] = {}
        clocks = []
        for step in range(_SIMULATED_ITERATIONS):
            for number in order:
                node, iteration = self.nodes[number], step - times[number] // interval
                clock = max([clock, *(ends.get((dot, iteration), 0) for dot in self.dots if dot.wait == number)])
                clock += node.cycles
                for dot in (dot for dot in self.dots if dot.issue == number):
                    ends[dot, iteration] = tensor_cores = max(clock, tensor_cores) + self.nodes[dot.run].cycles
            clocks.append(clock)
        return clocks[-1] - clocks[-2]

    def live_at(self, now: int, times: Sequence[int], interval: int) -> int:
        total = 0
        for size, source, readers in self.lifetimes:
            end = max(times[reader] + distance * interval for reader, distance in readers)
            total += size * ((now - times[source]) // interval - (now - end) // interval)
        return total

    def live_registers(self, times: Sequence[int], interval: int) -> int:
        sources = {lifetime.source for lifetime in self.lifetimes}
        return max((self.live_at(times[n], times, interval) + self.nodes[n].scratch for n in sources), default=0)

    def serial_registers(self) -> int:
        return self.live_registers(range(len(self.nodes)), len(self.nodes))


@dataclass(frozen=True)
class Solution:
    interval: int
    times: tuple[int, ...]
    depths: Mapping[str, int]
    proof: str
