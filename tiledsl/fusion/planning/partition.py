"""Which tensors share a kernel. The search starts from one kernel for each, and takes the move that gains most.

A move merges two kernels, recomputes a tensor in every kernel that loads it, or takes a small reduction out of a kernel
again. So the unfused program always competes.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tiledsl.fusion.graph.nodes import Tensor, postorder, reads, upstream
from tiledsl.fusion.graph.reductions import CUT
from tiledsl.fusion.planning.costs import seconds
from tiledsl.fusion.planning.groups import Group, group_of
from tiledsl.fusion.planning.kernels import Kernel, kernels_of
from tiledsl.fusion.planning.setting import Setting, UnfusableError
from tiledsl.fusion.planning.tiling import tilings

_MOST_MEMBERS = 32
_SMALL = 64
_LEAST_GAIN = 1.01
"""For a tiling to replace a simpler one."""


class Part(NamedTuple):
    members: frozenset[Tensor]
    roots: frozenset[Tensor]
    """Those that it stores."""


class Planned(NamedTuple):
    seconds: float
    kernels: list[Kernel]


def plan_group(group: Group, setting: Setting, may_cross: bool = True) -> Planned:
    best, obstacle = None, "no tiling suits it"
    try:
        for tiling in tilings(group, setting, may_cross):
            try:
                kernels = kernels_of(group, tiling, setting, lambda rest: plan_group(rest, setting, False).kernels)
            except UnfusableError as fault:
                obstacle = str(fault)
                continue
            time = sum(seconds(each, setting) for each in kernels)
            best = Planned(time, kernels) if not best or time * _LEAST_GAIN < best.seconds else best
    except UnfusableError as fault:
        obstacle = str(fault)
    if not best:
        raise UnfusableError(obstacle)
    return best


class Partition:
    """`refused` are sets of tensors that the compiler has been unable to fit into one kernel."""

    def __init__(
        self,
        results: Sequence[Tensor],
        given: Collection[Tensor],
        setting: Setting,
        refused: Collection[frozenset[Tensor]] = (),
    ) -> None:
        self._results, self.setting, self._refused = frozenset(results), setting, refused
        tensors = [x for x in upstream(results, given.__contains__) if x not in given and x.kind != "input"]
        self._reads = {each: reads(each.body) for each in tensors}
        self._planned: dict[Part, Planned | str] = {}
        self._loads: dict[Part, list[Tensor]] = {}
        self.parts = [Part(frozenset([each]), frozenset([each])) for each in tensors]
        while move := max(self._moves(), key=lambda each: each[0], default=None):
            self.parts = self._ordered([x for x in self.parts if x not in move[1]] + list(move[2])) or self.parts

    def under(self, setting: Setting) -> Partition | None:
        """The same kernels, tiled anew, if all can be."""
        other = copy.copy(self)
        other.setting, other._planned = setting, {}
        return other if all(isinstance(other.plan(each), Planned) for each in other.parts) else None

    def tensors(self, chosen: Collection[Tensor]) -> list[Tensor]:
        return [each for each in self._reads if each in chosen]

    def loads(self, part: Part) -> list[Tensor]:
        if part not in self._loads:
            sources = (x for each in self.tensors(part.members) for x in self._reads[each])
            self._loads[part] = [each for each in dict.fromkeys(sources) if each not in part.members]
        return self._loads[part]

    def plan(self, part: Part) -> Planned | str:
        """Or why there is none."""
        if part not in self._planned:
            try:
                self._check(part)
                group = group_of(self.tensors(part.members), part.roots, self.setting)
                self._planned[part] = plan_group(group, self.setting)
            except UnfusableError as fault:
                self._planned[part] = str(fault)
        return self._planned[part]

    def _check(self, part: Part) -> None:
        if len(part.members) > _MOST_MEMBERS:
            raise UnfusableError(f"a kernel takes at most {_MOST_MEMBERS} tensors")
        if any(each <= part.members for each in self._refused):
            raise UnfusableError("the compiler could not fit the fused kernel on the GPU")
        if not self.setting.machine.fuses_dots and any(each.kind == "dot" for each in part.members):
            others = [each.body for each in part.members if each.kind != "dot"]
            if len(part.members) > len(others) + 1 or any(x.op != "cast" or x.args[0].op != "ref" for x in others):
                raise UnfusableError("a library does the dot")

    @property
    def planned(self) -> list[Planned]:
        found = [self.plan(each) for each in self.parts]
        assert not any(isinstance(each, str) for each in found), found
        return [each for each in found if isinstance(each, Planned)]

    @property
    def seconds(self) -> float:
        return sum(each.seconds for each in self.planned)

    @property
    def stored(self) -> list[Tensor]:
        return self.tensors({each for part in self.parts for each in part.roots})

    def _ordered(self, parts: Sequence[Part]) -> list[Part] | None:
        """None if they wait for each other."""
        homes = {root: each for each in parts for root in each.roots}
        latest = [homes[each] for each in self.tensors(homes)]
        order = postorder(latest, lambda part: [homes[x] for x in self.loads(part) if x in homes])
        place = {each: at for at, each in enumerate(order)}
        return order if all(place[homes[x]] < place[y] for y in order for x in self.loads(y) if x in homes) else None

    def merged(self, first: Part, second: Part) -> Part:
        outside = {x for each in self.parts if each not in (first, second) for x in self.loads(each)}
        roots = frozenset(x for x in first.roots | second.roots if x in self._results or x in outside)
        return Part(first.members | second.members, roots)

    def is_acyclic(self, old: Collection[Part], new: Sequence[Part]) -> bool:
        return self._ordered([each for each in self.parts if each not in old] + list(new)) is not None

    def _within(self, part: Part, roots: Collection[Tensor], stored: Collection[Tensor]) -> frozenset[Tensor]:
        def operands(each: Tensor) -> list[Tensor]:
            return [x for x in self._reads[each] if x in part.members and x not in stored]

        return frozenset(postorder(self.tensors(roots), operands))

    def _candidates(self) -> Iterator[tuple[Sequence[Part], Sequence[Part]]]:
        touched = {part: {*part.roots, *(x for x in self.loads(part) if x.axes)} for part in self.parts}
        for first, second in itertools.combinations(self.parts, 2):
            if not touched[first].isdisjoint(touched[second]) or not first.roots.isdisjoint(self.loads(second)):
                yield (first, second), [self.merged(first, second)]
        for part in self.parts:
            for root in self.tensors(part.roots - self._results):
                readers, others = [each for each in self.parts if root in self.loads(each)], part.roots - {root}
                if root.attr != CUT and (others or len(readers) > 1):
                    copied = self._within(part, [root], others)
                    new = [each._replace(members=each.members | copied) for each in readers]
                    yield (part, *readers), new + [Part(self._within(part, others, ()), others)] * bool(others)
        for part in self.parts:
            yield from (((part,), each) for each in self._without_small_ends(part))

    def _without_small_ends(self, part: Part) -> Iterator[list[Part]]:
        """A sum of each row's loss costs nothing by itself, but makes the rows' kernel loop."""
        sizes = {each: self.setting.extent(*each.axes, *each.over) for each in self.tensors(part.members)}
        small = [each for each, size in sizes.items() if _SMALL * size <= max(sizes.values())]
        for first in (each for each in small if each.over):
            tail = frozenset(each for each in sizes if first in self._within(part, [each], ()))
            head, needed = part.members - tail, {x for each in tail for x in self._reads[each]}
            is_shared = any(
                x in each.members for x in needed & head - part.roots for each in self.parts if each is not part
            )
            if tail <= {*small} and not is_shared:
                yield [Part(head, head & (part.roots | needed)), Part(tail, tail & part.roots)]

    def _moves(self) -> Iterator[tuple[float, Sequence[Part], Sequence[Part]]]:
        for old, new in self._candidates():
            if self.is_acyclic(old, new):
                before, after = ([self.plan(each) for each in parts] for parts in (old, new))
                times = [[each.seconds for each in plans if isinstance(each, Planned)] for plans in (before, after)]
                if len(times[1]) == len(new) and (gain := sum(times[0]) - sum(times[1])) > 0:
                    yield gain, old, new
