"""Reading the log that a profiled launch left."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tiledsl.ir.timestamps import END, HEADER_WORDS, MARK_WORDS, START, Mark
from tiledsl.profiler.sites import Instrumented, Loop, Site

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Track:
    """What one replica of a role did in one block."""

    role: str
    name: str
    """The role's, with the replica's number if there are several."""
    start: Mark
    end: Mark
    sites: Integers
    """The sites that it passed, in order."""
    times: Integers
    """When each began, and then when the last ended, in cycles since `start`."""

    @property
    def dropped(self) -> int:
        return self.end.records - len(self.sites)

    def iterations(self, loop: Loop, sites: Mapping[int, Site]) -> tuple[Integers, Integers]:
        """When each iteration of a loop began and ended. One whose end was not recorded is left out."""
        inside = np.isin(self.sites, [number for number, site in sites.items() if loop in site.loops])
        first = np.isin(
            self.sites, [n for n, site in sites.items() if site.starts_iteration and site.loops[-1] is loop]
        )
        starts, bounds = np.flatnonzero(first), np.flatnonzero(np.append(first | ~inside, not self.dropped))
        following = np.searchsorted(bounds, starts, side="right")
        whole = following < len(bounds)
        return self.times[starts[whole]], self.times[bounds[following[whole]]]


def read_tracks(log: NDArray[np.uint64], instrumented: Instrumented) -> Iterator[Track]:
    """The log must have held zeros before the launch."""
    names = [
        (role.attrs["name"], f"[{replica}]" if role.attrs["replicas"] > 1 else "")
        for role in instrumented.kernel.roles
        for replica in range(role.attrs["replicas"])
    ]
    for block in log.reshape(instrumented.log_shape):
        for (role, suffix), words in zip(names, block, strict=True):
            start, end = (Mark(*words[site * MARK_WORDS :][:MARK_WORDS].tolist()) for site in (START, END))
            if not end.records:
                continue
            records = words[HEADER_WORDS:][: end.records].astype(np.int64)
            complete = len(records) == end.records
            clock = np.append(records, [end.cycles % 2**32] * complete).astype(np.int64)
            # The counter's low 32 bits wrap every two seconds or so, so differences are taken modulo 2^32.
            times = np.cumsum(np.diff(clock, prepend=start.cycles % 2**32) % 2**32)
            yield Track(role, role + suffix, start, end, records[: len(times) - 1] >> 32, times)
