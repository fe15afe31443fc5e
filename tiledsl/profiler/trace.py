"""Tracks as a trace in Chrome's JSON format, which Perfetto opens: a process for each block, a thread for each role."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tiledsl.diagnostics import Location
from tiledsl.profiler.log import Track
from tiledsl.profiler.sites import Site


def trace_events(tracks: Sequence[Track], sites: Mapping[int, Site], hertz: float) -> Iterator[dict[str, Any]]:
    """The global timer places each block. Within one, the SM's cycle counter is more precise."""
    launched = min((track.start.nanoseconds for track in tracks), default=0)
    threads = itertools.count(max((track.start.block for track in tracks), default=0) + 2)
    for block in dict.fromkeys(track.start.block for track in tracks):
        own = [track for track in tracks if track.start.block == block]
        origin = min(track.start for track in own)
        # Perfetto keeps the number 0 for the idle task, and wants threads numbered apart from all others and processes.
        process = block + 1
        yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": f"block {block}"}}
        for track in own:
            where = {"pid": process, "tid": next(threads)}
            yield {"ph": "M", "name": "thread_name", **where, "args": {"name": track.name}}
            for start, end, kind, name, location in _spans(track, sites):
                # Whole nanoseconds, so that a span which ends where another starts never overlaps it by rounding.
                begins, ends = (
                    origin.nanoseconds - launched + round((track.start.cycles - origin.cycles + time) * 1e9 / hertz)
                    for time in (start, end)
                )
                args = {"cycles": end - start, "line": location.line if location else None}
                times = {"ts": begins / 1e3, "dur": (ends - begins) / 1e3}
                yield {"ph": "X", "name": name, "cat": kind, **times, **where, "args": args}


def _spans(track: Track, sites: Mapping[int, Site]) -> list[tuple[int, int, str, str, Location | None]]:
    """In order of their start, each before those that it holds."""
    spans = []
    for loop in dict.fromkeys(loop for site in sites.values() if site.role == track.role for loop in site.loops):
        starts, ends = track.iterations(loop, sites)
        pairs = zip(starts.tolist(), ends.tolist(), strict=True)
        spans += [(start, end, loop.kind, loop.label, loop.location) for start, end in pairs]
    times = track.times.tolist()
    for number, start, end in zip(track.sites.tolist(), times, times[1:], strict=False):
        spans.append((start, end, sites[number].kind, sites[number].label, sites[number].location))
    return sorted(spans, key=lambda span: (span[0], -span[1]))
