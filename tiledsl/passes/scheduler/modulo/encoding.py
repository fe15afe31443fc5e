"""A query as SMT-LIB difference logic.

Longest paths over the dependences come first. A positive cycle among them is a recurrence that does not fit in the
initiation interval. That refutes most intervals that are too short, and the paths bound every difference, which leaves
z3 few choices.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from tiledsl.passes.scheduler.modulo.query import Query

_UNBOUNDED = -(1 << 40)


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


class Encoding:
    def __init__(self, query: Query) -> None:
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
        return bool((np.diagonal(self.least) > 0).any()) or slowed.resource_bound()[0] > self.interval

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
        for i, j, first, second, period in self.query.reservations():
            yield from (_any([apart(i, j, k + first), apart(j, i, second - k)]) for k in self.multiples(i, j, period))
        queue = [(dot.issue, dot.run) for dot in problem.dots] + list(problem.issued)
        for (issue, run), (later, its_run) in itertools.permutations(queue, 2):  # The tensor cores take dots in order.
            for k in self.multiples(issue, later, interval):
                yield _any([apart(later, issue, -k), apart(run, its_run, k + 1)])
        for one, other in self.query.serialised_dots():
            for k in self.multiples(one.issue, other.issue, interval):
                yield _any([apart(other.issue, one.issue, 1 - k), apart(one.wait, other.issue, k + 1)])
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
                else _any(apart(p.write, end, depth * interval - self.query.reuse_gap(end) + 1) for end in p.ends),
            )
            for p in problem.pipelines
            for depth in range(p.depths[-1])
        )
        yield _at_most(problem.shared_bytes, slots)
