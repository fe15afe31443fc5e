"""The loops of a kernel. Reductions along one axis share a loop unless one needs another's result and has no repair.

Only accumulations and stores are placed. Every other value is computed where it is first needed, and again in each
loop that needs it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tiledsl.fusion.algebra.repair import decay_rate, running_mean
from tiledsl.fusion.graph.nodes import Expr, Tensor, reads
from tiledsl.fusion.graph.reductions import EXTREMES, POSITIONS, SUMS
from tiledsl.fusion.planning.groups import Group, Member
from tiledsl.fusion.planning.setting import UnfusableError


class Repair(NamedTuple):
    """How a sum follows the running value of `source`: a max or min, or the sum that makes a mean."""

    source: Member
    rate: Expr | None = None
    mean: Expr | None = None


class Step(NamedTuple):
    member: Member
    is_store: bool
    """Otherwise it adds a tile to the member's accumulator."""


@dataclass(eq=False)
class Loop:
    axis: Expr
    steps: list[Step | Loop]
    starts: list[Member]
    """The reductions that begin and end with it."""
    conditions: list[Expr] = field(default_factory=list)
    """A trip in which one of these is false throughout changes nothing."""


def repair_of(group: Group, member: Member, source: Member, axes: Collection[Expr]) -> Repair | None:
    """If the two can run side by side along those of `axes` that they reduce."""
    if member.kind not in SUMS or {*member.over} & {*axes} != {*source.over} & {*axes}:
        return None
    term, operand = group.term(member), group.term(source)
    others = [group.members[each] for each in reads(term) if each is not source.tensor]
    if not {*source.axes} <= {*member.axes} or any(source in group.needs(each) for each in others):
        return None
    if source.kind in EXTREMES and source.body.dtype.is_float:
        rate = decay_rate(term, source.ref, operand, source.kind)
        return Repair(source, rate=rate) if rate else None
    is_alike = source.kind == "sum" and {*source.over} == {*member.over} and {*source.axes} == {*member.axes}
    mean = running_mean(term, source.ref, operand, [each.size for each in source.over]) if is_alike else None
    return Repair(source, mean=mean) if mean else None


class Schedule:
    def __init__(self, group: Group, looped: Sequence[Expr]) -> None:
        self._group, self._looped = group, looped
        self._needs = {key: group.needs(each) for key, each in group.members.items()}
        self.repairs: dict[Tensor, list[Repair]] = {}
        for each in group.members.values():
            if each.along and any(x in looped and x is not each.along for x in each.axes):
                raise UnfusableError("a running sum cannot be within another loop")
            others = group.members.values() if each.is_reversed and each.along in looped else ()
            if any(
                (x.along is each.along and not x.is_reversed) or (x.kind in POSITIONS and each.along in x.over)
                for x in others
            ):
                raise UnfusableError("its loop would have to run in both directions")
        self._placed: dict[Tensor, list[Repair]] = {}
        self.steps = self._scope((), [Step(group.members[each], True) for each in group.stores], ())

    def _next_axis(self, step: Step, bound: Sequence[Expr]) -> Expr | None:
        axes = step.member.axes if step.is_store else step.member.over
        return next((each for each in self._looped if each in axes and each not in bound), None)

    def _scope(self, bound: Sequence[Expr], given: Sequence[Step], known: Collection[Tensor]) -> list[Step | Loop]:
        """`known` are the reductions that are finished, or running, when it begins."""
        needed = {x.tensor for step in given for x in (step.member, *self._needs[step.member.tensor])}
        local = [
            Step(each, False)
            for key, each in self._group.members.items()
            if key in needed and key not in known and any(x in self._looped for x in each.over)
            if all(x in bound for x in each.axes if x in self._looped)
        ]
        if any(x in bound for each in local for x in each.member.over):
            raise UnfusableError("a reduction would be needed within a loop along its own axis")
        waiting, steps, finished = [*local, *given], list[Step | Loop](), set(known)
        while waiting:
            pending = [each.member for each in waiting if each in local]
            ready = [each for each in waiting if not self._awaited(each, pending, each in local)]
            if inline := [each for each in ready if not self._next_axis(each, bound)]:
                steps += inline
                waiting = [each for each in waiting if each not in inline]
                continue
            along = self._next_axis(ready[0], bound)
            assert along
            inside = [each for each in ready if self._next_axis(each, bound) is along]
            for each in (x for x in inside if x in local):
                self._place(each.member, [])
            inside += self._repaired([each for each in waiting if each in local and each not in ready], inside, pending)
            starts = [each.member for each in local if each in inside]
            finished.update(each.tensor for each in starts)
            ordered = [each for each in (*local, *given) if each in inside]
            # A sum of the weights comes before their dot, whose operand then takes over their registers.
            ordered.sort(key=lambda each: each.member.kind == "dot" and each.member.tensor in self.repairs)
            steps.append(Loop(along, self._scope((*bound, along), ordered, finished), starts))
            waiting = [each for each in waiting if each not in inside]
        return steps

    def _place(self, member: Member, repairs: list[Repair]) -> list[Repair]:
        """A reduction is computed again in each nest that needs it, and all of those share its repairs."""
        if self._placed.setdefault(member.tensor, repairs) != repairs:
            raise UnfusableError("a sum would be online in one loop, and not in another")
        return repairs

    def _awaited(self, step: Step, pending: Sequence[Member], is_local: bool) -> list[Member]:
        if not (is_local or step.is_store):  # Those that repair each other must stay together.
            return list(pending)
        return [x for x in pending if x in self._needs[step.member.tensor] or (step.is_store and x is step.member)]

    def _repaired(self, blocked: Sequence[Step], inside: Sequence[Step], pending: Sequence[Member]) -> list[Step]:
        running, joined = [each.member for each in inside if not each.is_store], []
        for step in blocked:
            awaited = self._awaited(step, pending, True)
            if all(each in running for each in awaited):
                repairs = [repair_of(self._group, step.member, each, self._looped) for each in awaited]
                if all(repairs) and (len(repairs) == 1 or all(each and each.rate for each in repairs)):
                    self.repairs[step.member.tensor] = self._place(step.member, list(filter(None, repairs)))
                    joined.append(step)
        return joined


def flattened(steps: Sequence[Step | Loop]) -> list[Step]:
    return [step for each in steps for step in (flattened(each.steps) if isinstance(each, Loop) else [each])]


def loops_in(steps: Sequence[Step | Loop]) -> list[Loop]:
    return [loop for each in steps if isinstance(each, Loop) for loop in (each, *loops_in(each.steps))]
