"""A profile, and its three forms: a table, JSON, and a trace."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tiledsl.jit.sizes import spell_sizes
from tiledsl.plans.terminal import speed
from tiledsl.plans.timeline import printable
from tiledsl.profiler.log import Track
from tiledsl.profiler.sites import WAITS, Site
from tiledsl.profiler.summary import RoleProfile, Row
from tiledsl.profiler.trace import trace_events

_LEAST_SHOWN = 0.005
"""The table leaves out work that takes less than this share of a role's time."""
_LABEL_WIDTH = 52


@dataclass(frozen=True)
class Profile:
    kernel: str
    device: str
    sizes: Mapping[str, int]
    seconds: float
    """The time of a launch without timestamps."""
    instrumented_seconds: float
    predicted_seconds: float
    bottleneck: str
    """The bottleneck that the cost model predicts."""
    hertz: float
    """The SMs' clock during the launch."""
    roles: Mapping[str, RoleProfile]
    notes: tuple[str, ...]
    _tracks: tuple[Track, ...] = field(repr=False, compare=False)
    _sites: Mapping[int, Site] = field(repr=False, compare=False)

    @property
    def blocks(self) -> list[int]:
        """The numbers of the blocks that were recorded."""
        return sorted({track.start.block for track in self._tracks})

    @property
    def records(self) -> int:
        return sum(len(track.sites) for track in self._tracks)

    @property
    def dropped(self) -> int:
        """How many timestamps did not fit in the log."""
        return sum(track.dropped for track in self._tracks)

    def __str__(self) -> str:
        plain, stamped, predicted = (
            speed(seconds, 0, 0) for seconds in (self.seconds, self.instrumented_seconds, self.predicted_seconds)
        )
        overhead = f" ({self.instrumented_seconds / self.seconds - 1:+.1%})" if self.seconds else ""
        lines = [
            f"{self.kernel} on {self.device}" + f", {spell_sizes(self.sizes)}" * bool(self.sizes),
            f"time: {plain}; with timestamps {stamped}{overhead}; predicted {predicted}, limited by {self.bottleneck}",
            f"recorded: {len(self.blocks)} of the blocks at {self.hertz / 1e9:.2f} GHz, {self.records} timestamps, "
            f"{self.dropped} dropped",
        ]
        files = {row.file for role in self.roles.values() for row in role.rows if row.file}
        for role in self.roles.values():
            lines += ["", *_table(role, len(files) > 1)]
        return "\n".join(map(printable, [*lines, *[""] * bool(self.notes), *self.notes]))

    def as_json(self) -> dict[str, Any]:
        names = "kernel device sizes seconds instrumented_seconds predicted_seconds bottleneck hertz blocks records"
        roles = [asdict(role) | {"waiting": role.waiting} for role in self.roles.values()]
        return {name: getattr(self, name) for name in (*names.split(), "dropped", "notes")} | {"roles": roles}

    def trace(self) -> dict[str, Any]:
        """What Perfetto opens, once it is written as JSON."""
        events = list(trace_events(self._tracks, self._sites, self.hertz))
        return {"traceEvents": events, "displayTimeUnit": "ns"}


def _table(role: RoleProfile, with_files: bool) -> Iterator[str]:
    shares = [
        f"{role.share(kind):.0%} in {kind}" for kind in (*WAITS, "load", "store") if role.share(kind) >= _LEAST_SHOWN
    ]
    yield ", ".join([f"role {role.name}: {role.cycles:.0f} cycles", *shares])
    rows = [row for row in role.rows if row.kind != "work" or row.share >= _LEAST_SHOWN]
    places = [f"{Path(row.file).name}:" * with_files + str(row.line) if row.file else "" for row in rows]
    width = max(map(len, ["line", *places]))
    yield f"  {'line':>{width}}  {'':{_LABEL_WIDTH}} {'share':>6} {'count':>7} {'cycles':>8} {'median':>8}  planned"
    for place, row in zip(places, rows, strict=True):
        yield f"  {place:>{width}}  {_cells(row)}"


def _cells(row: Row) -> str:
    label = "  " * row.depth + row.label
    label = label if len(label) <= _LABEL_WIDTH else label[: _LABEL_WIDTH - 3] + "..."
    planned = f"  {row.planned_cycles} ({row.bottleneck})" if row.planned_cycles else ""
    cycles = " ".join(f"{each:8.0f}" if row.count else f"{'-':>8}" for each in (row.cycles, row.median_cycles))
    return f"{label:{_LABEL_WIDTH}} {row.share:6.1%} {row.count:7} {cycles}{planned}"
