"""A tiled group as kernels. A reduction that crosses the grid takes more than one.

Along a split axis, each part stores its partial result, and a second kernel merges those as the loop merges its trips.
Along a grid axis, sums are added atomically, so a kernel clears them first.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from tiledsl.fusion.algebra.repair import correction, recentered
from tiledsl.fusion.graph.nodes import Expr, Tensor, apply, axis, cast, const, given, node, where
from tiledsl.fusion.graph.reductions import POSITIONS, SUMS, identity
from tiledsl.fusion.planning.groups import Group, Member, access, pruned
from tiledsl.fusion.planning.loops import Loop, Repair, Schedule, Step, flattened, loops_in, repair_of
from tiledsl.fusion.planning.masks import idle_unless
from tiledsl.fusion.planning.setting import Parts, Setting, UnfusableError
from tiledsl.fusion.planning.tiling import GRID, LOOP, MOST_DOTS, SPLIT, Tiling
from tiledsl.ir.dtypes import int64


@dataclass(eq=False)
class Kernel:
    group: Group
    tiling: Tiling
    steps: Sequence[Step | Loop]
    repairs: dict[Tensor, list[Repair]]
    atomic: Collection[Tensor] = ()
    part: Expr | None = None
    """The grid axis that counts the parts of the split one."""
    partial: Collection[Tensor] = ()


Planner = Callable[[Group], list[Kernel]]


def _buffer(name: str, member: Member, axes: Sequence[Expr], setting: Setting) -> Expr:
    return access(given([each.size for each in axes], member.tensor.dtype, (name, member.tensor)), axes, setting)


def _helper(name: str, like: Member, kind: str, body: Expr) -> Member:
    """Another reduction over the same axes."""
    return like._replace(tensor=given(like.tensor.shape, body.dtype, (name, like.tensor)), kind=kind, body=body)


def _cleared(member: Member, target: Expr) -> Group:
    view = target.attr
    axes = tuple(axis(size, at) for at, size in enumerate(view.sizes))
    zeros = Member(member.tensor, "map", axes, (), const(0, target.dtype))
    return Group({member.tensor: zeros}, {member.tensor: node("load", axes, target.dtype, view)})


class _Crossing:
    """Sorts a group's members into those of the main kernel and those of the one that finishes."""

    def __init__(self, group: Group, tiling: Tiling, setting: Setting) -> None:
        self._group, self._setting = group, setting
        self._split, self._grid = tiling.axes(SPLIT), tiling.axes(GRID)
        self.part = axis(node("symbol", (), int64, Parts(tiling.parts)), "part") if self._split else None
        self.early, self.late = list[Member](), list[Member]()
        self.stores, self.late_stores = dict[Tensor, Expr](), dict[Tensor, Expr]()
        self.atomic, self.partial = dict[Tensor, Expr](), dict[Tensor, Expr]()
        self._crossed: list[Member] = []
        for member in group.members.values():
            self._sort(member)

    def _sort(self, member: Member) -> None:
        key, stores = member.tensor, self._group.stores
        awaited = [each for each in self._group.needs(member) if each in self._crossed]
        is_split, is_atomic = (any(x in member.over for x in axes) for axes in (self._split, self._grid))
        repairs = [repair_of(self._group, member, x, self._split) if is_split else None for x in awaited]
        is_online = all(repairs) and not is_atomic and all(each.tensor in self.partial for each in awaited)
        if awaited and not (is_online and (len(repairs) == 1 or all(each and each.rate for each in repairs))):
            if is_atomic or any(x in member.all_axes for x in self._split):
                raise UnfusableError("it needs the result of a reduction along the same axis")
            self.late.append(member)
        else:
            self.early.append(member)
            if is_atomic or member.kind == "scatter":
                self._add_atomically(member)
            elif is_split:
                self._merge(member, list(filter(None, repairs)))
            else:
                self.late.append(member)
                self.stores.update({key: stores[key]} if key in stores else {})
                return
        if key in stores and self.atomic.get(key) is not stores[key]:
            self.late_stores[key] = stores[key]

    def _add_atomically(self, member: Member) -> None:
        key, target = member.tensor, self._group.stores.get(member.tensor)
        if not target or target.dtype != key.dtype:
            target = _buffer("sum", member, member.axes, self._setting)
        self.atomic[key] = self.stores[key] = target
        self._crossed.append(member)
        self.late.append(member._replace(kind="map", over=(), body=target))

    def _stored_in_parts(self, member: Member) -> Expr:
        assert self.part
        if member not in self.early:
            self.early.append(member)
        target = _buffer("parts", member, (self.part, *member.axes), self._setting)
        self.partial[member.tensor] = self.stores[member.tensor] = target
        return target

    def _merge(self, member: Member, repairs: Sequence[Repair]) -> None:
        assert self.part
        kind, body = "sum" if member.kind in SUMS else member.kind, self._stored_in_parts(member)
        for source, rate, mean in repairs:
            running = self.partial[source.tensor]
            if rate:
                body *= correction(source.kind, running, source.ref, rate)
            elif mean:
                count = self._stored_in_parts(_helper("count", source._replace(axes=()), "count", const(1, body.dtype)))
                body = recentered(body, count, running / apply("maximum", count, 1), mean)
        if kind in POSITIONS:
            best = _helper("best", member, kind[3:], member.body)
            found = self._stored_in_parts(best)
            self.late.append(best := best._replace(over=(self.part,), body=found))
            is_best = apply("eq", found, best.ref) | apply("ne", found, found)
            kind, body = "min", where(is_best, cast(body, int64), identity("min", int64))
        self._crossed.append(member)
        self.late.append(member._replace(kind=kind, over=(self.part,), body=body))


def kernels_of(group: Group, tiling: Tiling, setting: Setting, plan: Planner) -> list[Kernel]:
    """`plan` makes the kernels that clear and finish."""
    crossing = _Crossing(group, tiling, setting)
    main = pruned(crossing.early, crossing.stores)
    updated = [main.members[each] for each in main.stores if each in setting.accumulators]
    if any(x not in each.axes for each in updated for x in (*tiling.axes(GRID), crossing.part) if x):
        raise UnfusableError("several blocks would read a sum that one of them updates")
    # An axis that some member only reduces is looped over within those that others are laid along.
    looped = sorted(tiling.axes(LOOP, SPLIT), key=lambda x: (x in tiling.tiles, -_uses(main, x)))
    schedule = Schedule(main, looped)
    if sum(_dots_in(loop, main) for loop in loops_in(schedule.steps) if not loops_in(loop.steps)) > MOST_DOTS:
        raise UnfusableError(f"a kernel takes at most {MOST_DOTS} dots, with those that it recomputes")
    for loop in loops_in(schedule.steps):
        loop.conditions = idle_unless(loop, main, crossing.atomic, setting.layouts)
    kernel = Kernel(main, tiling, schedule.steps, schedule.repairs, crossing.atomic, crossing.part, crossing.partial)
    before = [each for key, target in crossing.atomic.items() for each in plan(_cleared(main.members[key], target))]
    after = plan(pruned(crossing.late, crossing.late_stores)) if crossing.late_stores else []
    return [*before, kernel, *after]


def _dots_in(loop: Loop, group: Group) -> int:
    needed = {x.tensor for step in flattened(loop.steps) for x in (step.member, *group.needs(step.member))}
    return sum(each.tensor in needed for each in group.dots)


def _uses(group: Group, along: Expr) -> int:
    return sum(along in each.axes for each in group.members.values())
