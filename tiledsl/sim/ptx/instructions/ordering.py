"""Order between warps through atomic accesses: release and acquire, or relaxed accesses beside fences.

Between ranks, only a release and an acquire of system scope count.
"""

import numpy as np

from ..lanes import Array
from ..machine import Warpgroup
from ..spaces import Space


def _pairs(group: Warpgroup, addresses: Array, threads: Array) -> set[tuple[int, int]]:
    return set(zip((group.first_warp + threads // 32).tolist(), addresses.tolist(), strict=True))


def publish(group: Warpgroup, memory: Space, addresses: Array, threads: Array, order: str | None, scope: str) -> None:
    releases = order in ("release", "acq_rel")
    if not releases and not group.fenced:
        return
    clocks, published = group.clocks, group.cluster.published
    released = {} if releases else group.fenced
    for warp, address in _pairs(group, addresses, threads):
        if releases and warp not in released:
            released[warp] = clocks.blank()
            clocks.release(warp, released[warp])
        if warp in released:
            earlier = published.get((memory, address))
            published[memory, address] = released[warp] if earlier is None else np.maximum(earlier, released[warp])
        if releases and scope == "sys" and group.cluster.ranks:
            group.cluster.ranks.release(address, released[warp])


def observe(group: Warpgroup, memory: Space, addresses: Array, threads: Array, order: str | None, scope: str) -> None:
    published, ranks = group.cluster.published, group.cluster.ranks
    if ranks and scope == "sys" and order in ("acquire", "acq_rel"):
        for warp, address in _pairs(group, addresses, threads):
            ranks.acquire(address, warp)
    for warp, address in _pairs(group, addresses, threads) if published else ():
        clock = published.get((memory, address))
        if clock is not None and order in ("acquire", "acq_rel"):
            group.clocks.acquire(warp, clock)
        elif clock is not None:
            remember(group, warp, clock)


def remember(group: Warpgroup, warp: int, clock: Array) -> None:
    """A relaxed access has seen a release, which the warp's next fence acquires."""
    group.observed[warp] = np.maximum(group.observed.get(warp, clock), clock)


def fence(group: Warpgroup, warp: int) -> None:
    if warp in group.observed:
        group.clocks.acquire(warp, group.observed.pop(warp))
    group.fenced[warp] = group.clocks.blank()
    group.clocks.release(warp, group.fenced[warp])
