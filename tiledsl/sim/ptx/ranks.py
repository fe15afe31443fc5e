"""Several ranks over one memory: the order between their accesses, which only system scope gives.

Each cluster keeps its own vector clocks. An acquire that sees another rank's release becomes an *import*: an event of
the acquiring warp, with all that the releaser knew. Whoever is ordered after that event knows it too.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .errors import EmulationError
from .lanes import Array
from .program import Program
from .vector_clocks import Accessor, Clocks, site_of

_PAGE_SHIFT = 10
Knowledge = dict[Any, Any]
"""By rank, how many of its launches have ended; and by the key of a cluster in a later one, a clock."""


def _merged(*parts: Knowledge) -> Knowledge:
    found: Knowledge = {}
    for key, value in (item for part in parts for item in part.items()):
        found[key] = np.maximum(found[key], value) if key in found else value
    return {key: value for key, value in found.items() if isinstance(key, int) or found.get(key[0], 0) <= key[1]}


class _Access(NamedTuple):
    view: "ClusterView"
    verb: str
    scope: str | None
    """Of an atomic access."""
    size: int
    addresses: Array
    agents: Array
    stamps: Array


@dataclass
class World:
    pages: dict[int, list[_Access]] = field(default_factory=lambda: defaultdict(list))
    published: dict[int, Knowledge] = field(default_factory=dict)
    """By address."""
    ranks: list["Rank"] = field(default_factory=list)


class Rank:
    def __init__(self, world: World, pause: Callable[[bool], bool]) -> None:
        """`pause` lets the others run, given whether this rank is stuck. It returns False if all are."""
        self.world, self.number, self.pause = world, len(world.ranks), pause
        world.ranks.append(self)
        self.known: Knowledge = {self.number: 0}
        self.shared: list[tuple[int, int]] = []
        """The ranges of addresses that other ranks may use too."""
        self.imported: list[Knowledge] = []

    def end_launch(self) -> None:
        self.known = _merged(self.known, *self.imported, {self.number: self.known[self.number] + 1})
        self.imported = []


class ClusterView:
    def __init__(self, rank: Rank, index: int, clocks: Clocks, program: Program) -> None:
        self._rank, self._clocks, self.program = rank, clocks, program
        self.key = rank.number, int(rank.known[rank.number]), index
        self._imports: list[tuple[int, int, Knowledge]] = []

    def _known_to(self, clock: Array, is_async: bool = False) -> list[Knowledge]:
        """The async proxy knows only what was imported before a proxy fence."""
        entries = self._clocks.through_proxy["global"] if is_async else range(len(clock))
        return [self._rank.known, *(known for agent, time, known in self._imports if clock[entries[agent]] >= time)]

    def release(self, address: int, clock: Array) -> None:
        published = self._rank.world.published
        published[address] = _merged(published.get(address, {}), *self._known_to(clock), {self.key: clock})

    def acquire(self, address: int, warp: int) -> None:
        known = self._rank.world.published.get(address)
        if known and not any(known is each and agent == 1 + warp for agent, _, each in self._imports):
            self._imports.append((1 + warp, self._clocks.table.item(warp, 1 + warp), known))
            self._rank.imported.append(known)

    def access(self, addresses: Array, size: int, who: Accessor, verb: str, scope: str | None = None) -> None:
        if not any(low <= addresses[0] < high for low, high in self._rank.shared):
            return
        warps, agents, stamps = (
            np.broadcast_to(np.ravel(x), addresses.shape) for x in (who.warp, who.agent, who.stamp)
        )
        pages, world = addresses >> _PAGE_SHIFT, self._rank.world
        for page, warp in set(zip(pages.tolist(), warps.tolist(), strict=True)):
            own = (pages == page) & (warps == warp)
            ours = _Access(self, verb, scope, size, addresses[own], agents[own], stamps[own])
            world.pages[page] = [
                x for x in world.pages[page] if not all(x.view.has_ended(r.known) for r in world.ranks)
            ]
            for theirs in filter(lambda each: _may_conflict(each, ours), world.pages[page]):
                for message in self._races(ours, theirs, self._known_to(who.clocks[warp], who.is_async)):
                    raise EmulationError("race", message)
            if not (scope == "sys" and verb == "read"):  # Polls would pile up, and only a plain write could race.
                world.pages[page].append(ours)

    def has_ended(self, known: Knowledge) -> bool:
        return bool(known.get(self.key[0], 0) > self.key[1])

    def _races(self, ours: _Access, theirs: _Access, known: list[Knowledge]) -> Iterator[str]:
        if any(map(theirs.view.has_ended, known)):
            return
        distance = theirs.addresses[:, None] - ours.addresses
        unordered = ((distance > -theirs.size) & (distance < ours.size)).any(axis=1)
        for clock in (each[theirs.view.key] for each in known if theirs.view.key in each):
            unordered &= theirs.stamps > clock[theirs.agents]
        for place in np.flatnonzero(unordered)[:1]:
            site = theirs.view.program.describe(int(site_of(theirs.stamps[place])))
            why = "has too narrow a scope for" if ours.scope and theirs.scope else "is not ordered after"
            yield (
                f"this {ours.verb} of global memory at {int(theirs.addresses[place]):#x} by rank {self.key[0]} {why} "
                f"the {theirs.verb} by rank {theirs.view.key[0]} at {site}"
            )


def _may_conflict(first: _Access, second: _Access) -> bool:
    is_shared = first.scope == second.scope == "sys"
    return first.view.key[0] != second.view.key[0] and "write" in (first.verb, second.verb) and not is_shared
