"""A group: the tensors of one kernel, over one set of axes.

Where one member reads another, or two read one array, their axes get the same names. Axes that are neighbours in every
array are then coalesced, so that a batch of matrices is one tall matrix, and an elementwise kernel has one axis.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tiledsl.fusion.graph.nodes import (
    Expr,
    Tensor,
    axis,
    cast,
    const,
    node,
    postorder,
    product_of,
    reads,
    ref,
    rewritten,
    substitute,
    walk,
    where,
)
from tiledsl.fusion.graph.reductions import CUT, stored_dtype
from tiledsl.fusion.planning.setting import Setting, UnfusableError


class View(NamedTuple):
    """The `attr` of a `load`, which is an element of an array in memory. A store has one as its target."""

    source: Tensor
    sizes: tuple[Expr, ...]
    """What the array is reshaped to, without any size of 1."""
    unit: int | None
    joins: tuple[bool, ...]


class Member(NamedTuple):
    tensor: Tensor
    kind: str
    axes: tuple[Expr, ...]
    over: tuple[Expr, ...]
    body: Expr
    along: Expr | None = None
    """The axis of a running sum."""

    @property
    def ref(self) -> Expr:
        return ref(self.tensor, self.axes)

    @property
    def is_reversed(self) -> bool:
        return bool(self.along and self.tensor.attr.is_reversed)

    @property
    def all_axes(self) -> tuple[Expr, ...]:
        return (*self.axes, *self.over)


@dataclass(frozen=True)
class Group:
    members: Mapping[Tensor, Member]
    """Each comes after those that it reads."""
    stores: Mapping[Tensor, Expr]

    @property
    def axes(self) -> list[Expr]:
        return list(dict.fromkeys(each for member in [*self.members.values()][::-1] for each in member.all_axes))

    @property
    def loads(self) -> list[Expr]:
        indices = [index for target in self.stores.values() for index in target.args]
        return [x for x in walk(*(each.body for each in self.members.values()), *indices) if x.op == "load"]

    @property
    def dots(self) -> list[Member]:
        return [each for each in self.members.values() if each.kind == "dot"]

    def term(self, member: Member) -> Expr:
        """Its body, with the maps among the members inlined."""
        maps = [self.members[each] for each in reads(member.body) if self.members[each].kind == "map"]
        return substitute(member.body, {each.ref: self.term(each) for each in maps})

    def needs(self, member: Member) -> list[Member]:
        """The members that it is computed from."""
        target = self.stores[member.tensor].args if member.kind == "scatter" else ()
        order = postorder(reads(member.body, *target), lambda each: reads(self.members[each].body))
        return [self.members[each] for each in order]


def pruned(members: Iterable[Member], stores: Mapping[Tensor, Expr]) -> Group:
    whole = Group({each.tensor: each for each in members}, stores)
    needed = {*stores, *(each.tensor for root in stores for each in whole.needs(whole.members[root]))}
    return Group({key: each for key, each in whole.members.items() if key in needed}, stores)


def _pieces(index: Expr, size: Expr) -> list[tuple[Expr, Expr]]:
    if index.op == "merge":
        return [piece for part in zip(index.args, index.attr, strict=True) for piece in _pieces(*part)]
    return [] if size.number == 1 and index.number == 0 else [(index, size)]


def access(source: Tensor, indices: Sequence[Expr], setting: Setting) -> Expr:
    layout, pieces, joins, unit = setting.layout_of(source), list[tuple[Expr, Expr]](), list[bool](), None
    for at, (index, size) in enumerate(zip(indices, source.shape, strict=True)):
        pieces += (own := _pieces(index, size))
        joins += [*[True] * (len(own) - 1), layout.joins[at]][: len(own)]
        unit = len(pieces) - 1 if at == layout.unit and own else unit
    view = View(source, tuple(size for _, size in pieces), unit, tuple(joins))
    return node("load", tuple(index for index, _ in pieces), stored_dtype(source), view)


class _Names:
    """Union-find over each tensor's axes. No class has two axes of one tensor."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.classes = {(each, x): {each: x} for each in tensors for x in (*each.axes, *each.over)}

    def unite(self, pairs: Iterable[tuple[tuple[Tensor, Expr], tuple[Tensor, Expr]]]) -> bool:
        """All of the pairs, or none."""
        classes = dict(self.classes)
        for first, second in pairs:
            x, y = classes[first], classes[second]
            if x is not y:
                if not x.keys().isdisjoint(y):
                    return False
                classes.update(dict.fromkeys((joint := x | y).items(), joint))
        self.classes = classes
        return True

    def final(self) -> dict[tuple[Tensor, Expr], Expr]:
        named: dict[int, Expr] = {}
        return {key: named.setdefault(id(x), axis(key[1].size, len(named))) for key, x in self.classes.items()}


def _name_axes(tensors: Sequence[Tensor], setting: Setting) -> dict[tuple[Tensor, Expr], Expr]:
    names, loads = _Names(tensors), list[tuple[Tensor, Expr]]()
    for each in tensors:
        for x in (x for x in walk(each.body) if x.op == "ref"):
            source = x.attr
            if source not in tensors:
                loads.append((each, access(source, x.args, setting)))
            elif source.attr == CUT or source.kind == "scatter":
                raise UnfusableError("it is materialized" if source.attr == CUT else "it is added up by atomics")
            elif any(index.op != "axis" for index in x.args):
                raise UnfusableError("it is reshaped, sliced or gathered")
            elif not names.unite(
                ((each, index), (source, own)) for index, own in zip(x.args, source.axes, strict=True)
            ):
                raise UnfusableError("it is read at several positions at once")
    loads.sort(key=lambda each: -setting.extent(*each[1].axes))
    for (first, x), (second, y) in itertools.combinations(loads, 2):
        if x.attr == y.attr:
            pairs = [pair for pair in zip(x.args, y.args, strict=True) if pair[0].op == pair[1].op == "axis"]
            names.unite(((first, a), (second, b)) for a, b in pairs)
    return names.final()


def _scatter_target(source: Tensor, indices: Sequence[Expr], setting: Setting) -> Expr:
    """An atomic takes indices that vary along different axes, so any others make one."""
    every = [each for index in indices for each in index.axes]
    if len(set(every)) == len(every) and all(index.op != "merge" for index in indices):
        return access(source, indices, setting)
    flat = const(0)
    for index, size in zip(indices, source.shape, strict=True):
        flat = where((flat >= 0) & (index >= 0) & (index < size), flat * size + index, -1)
    return node("load", (flat,), source.dtype, View(source, (product_of(source.shape),), 0, (False,)))


def group_of(tensors: Sequence[Tensor], roots: Collection[Tensor], setting: Setting) -> Group:
    """`tensors` are in order. The `roots` among them are stored."""
    names, members, stores = _name_axes(tensors, setting), {}, {}

    def from_memory(x: Expr) -> Expr | None:
        if x.op != "ref":
            return None
        if x.attr not in tensors:
            return cast(access(x.attr, x.args, setting), x.dtype)
        # Every reader must see one value, whether it loads it or not.
        return cast(cast(x, stored_dtype(x.attr)), x.dtype) if x.attr in roots else None

    for each in tensors:
        own = {x: names[each, x] for x in (*each.axes, *each.over)}
        axes, over = (tuple(map(own.__getitem__, part)) for part in (each.axes, each.over))
        body = rewritten(substitute(each.body, own), from_memory)
        if each.kind == "scatter":
            members[each] = Member(each, each.kind, over, (), body.args[0])
            stores[each] = _scatter_target(each, body.args[1:], setting)
            continue
        members[each] = Member(each, each.kind, axes, over, body, axes[each.attr.at] if each.kind == "cumsum" else None)
        if each in roots:
            stores[each] = access(each, axes, setting)
    group = Group(members, stores)
    while pair := next(_neighbours(group), None):
        group = _coalesced(group, *pair)
    return group


def _adjacent(x: Expr) -> list[tuple[Expr, Expr]]:
    pairs = zip(itertools.pairwise(x.args), x.attr.joins, strict=False)
    return [(a, b) for (a, b), joins in pairs if joins and a.op == b.op == "axis" and a is not b]


def _neighbours(group: Group) -> Iterator[tuple[Expr, Expr]]:
    members, accesses = group.members.values(), [*group.loads, *group.stores.values()]
    nodes = [*walk(*(each.body for each in members), *group.stores.values())]
    positions = {each for x in nodes if x.op not in ("load", "ref") for each in x.args}
    positions.update(x for each in members for x in (each.body, each.along, *(each.over * ("arg" in each.kind))) if x)
    for pair in dict.fromkeys(pair for x in accesses for pair in _adjacent(x)):
        a, b = pair
        if (
            positions.isdisjoint(pair)
            # A batch of dots gains nothing, and its loader would have to divide.
            and not any(a in dot.axes and all(a in x.axes for x in dot.body.args) for dot in group.dots)
            and all((a in x.axes) == (b in x.axes) and (a in x.over) == (b in x.over) for x in members)
            and all(x.args.count(a) == x.args.count(b) == (pair in _adjacent(x)) for x in accesses)
        ):
            yield pair


def _coalesced(group: Group, outer: Expr, inner: Expr) -> Group:
    joint = axis(outer.size * inner.size, outer.attr[1])

    def renamed(axes: Sequence[Expr]) -> tuple[Expr, ...]:
        return tuple(joint if each is inner else each for each in axes if each is not outer)

    def rule(x: Expr) -> Expr | None:
        if x.op not in ("ref", "load") or outer not in x.args:
            return None
        attr: Any = x.attr
        if x.op == "load":
            at, (source, sizes, unit, joins) = x.args.index(outer), attr
            unit = unit if unit is None or unit <= at else unit - 1
            attr = View(source, (*sizes[:at], joint.size, *sizes[at + 2 :]), unit, joins[:at] + joins[at + 1 :])
        return node(x.op, renamed(x.args), x.dtype, attr)

    members = {
        key: each._replace(axes=renamed(each.axes), over=renamed(each.over), body=rewritten(each.body, rule))
        for key, each in group.members.items()
    }
    return Group(members, {key: rewritten(each, rule) for key, each in group.stores.items()})
