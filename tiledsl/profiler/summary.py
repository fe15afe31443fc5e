"""Adding up the tracks of each role: the cycles at each site, and in each iteration of each loop."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tiledsl.passes.plan import Plan
from tiledsl.profiler.log import Integers, Track
from tiledsl.profiler.sites import WAITS, Loop, Site


@dataclass(frozen=True)
class Row:
    """A site, or a loop. The rows of what a loop holds follow it, one deeper."""

    kind: str
    label: str
    file: str | None
    line: int | None
    depth: int
    count: int
    """How often it ran, or for a loop its iterations, in all recorded blocks."""
    cycles: float
    """The mean cycles of one of those."""
    median_cycles: float
    share: float
    """Its share of the role's recorded time."""
    planned_cycles: int | None = None
    bottleneck: str | None = None
    """For a loop that the compiler scheduled: the planned initiation interval, and what limits it."""


@dataclass(frozen=True)
class RoleProfile:
    name: str
    cycles: float
    """From the role's start to its end, averaged over the blocks."""
    rows: tuple[Row, ...]

    def share(self, *kinds: str) -> float:
        """The share of its time that it spends in rows of these kinds."""
        return sum(row.share for row in self.rows if row.kind in kinds)

    @property
    def waiting(self) -> float:
        return self.share(*WAITS)


def summarise(tracks: Sequence[Track], sites: Mapping[int, Site], plan: Plan) -> Iterator[RoleProfile]:
    for name in dict.fromkeys(track.name for track in tracks):
        own = [track for track in tracks if track.name == name]
        cycles = float(np.mean([track.end.cycles - track.start.cycles for track in own]))
        yield RoleProfile(name, cycles, tuple(_rows(own, sites, plan)))


def _rows(tracks: Sequence[Track], sites: Mapping[int, Site], plan: Plan) -> Iterator[Row]:
    passed = np.concatenate([track.sites for track in tracks])
    durations = np.concatenate([np.diff(track.times) for track in tracks])
    total, shown = max(int(durations.sum()), 1), set[Loop]()

    def row(what: Site | Loop, depth: int, cycles: Integers, held: list[int]) -> Row:
        file, line = (what.location.file, what.location.line) if what.location else (None, None)
        mean, median = (float(np.mean(cycles)), float(np.median(cycles))) if len(cycles) else (0.0, 0.0)
        share = int(durations[np.isin(passed, held)].sum()) / total
        return Row(what.kind, what.label, file, line, depth, len(cycles), mean, median, share, *_planned(what, plan))

    for number in np.unique(passed).tolist():
        site = sites[number]
        for depth, loop in enumerate(site.loops):
            if loop not in shown:
                shown.add(loop)
                iterations = [ends - starts for starts, ends in (track.iterations(loop, sites) for track in tracks)]
                yield row(loop, depth, np.concatenate(iterations), [n for n in sites if loop in sites[n].loops])
        yield row(site, len(site.loops), durations[passed == number], [number])


def _planned(loop: Site | Loop, plan: Plan) -> tuple[int | None, str | None]:
    """A plan knows its loops by line. Loops that share one, as two calls of a function do, may differ."""
    line = loop.location.line if loop.location and loop.kind == "for" else -1
    found = {(each.initiation_interval, each.bottleneck) for each in plan.loops if each.line == line}
    return found.pop() if len(found) == 1 else (None, None)
