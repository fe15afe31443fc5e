"""Constant propagation under an assumption: which trips of a loop a mask makes idle, and where padding needs a mask.

For skipping, 0 times anything is 0, and -inf plus anything is -inf. That is the definition of a formula: a NaN behind a
mask need not show. For padding, nothing is assumed of a value that is not known.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping
from typing import Any

from tiledsl.fusion.graph.nodes import (
    RANDOM,
    Expr,
    Tensor,
    cast,
    const,
    fold,
    node,
    postorder,
    substitute,
    upstream,
    walk,
    where,
)
from tiledsl.fusion.graph.reductions import EXTREMES, SUMS, identity
from tiledsl.fusion.planning.groups import Group, Member
from tiledsl.fusion.planning.linear import OPPOSITE, fails_past_the_end
from tiledsl.fusion.planning.loops import Loop, flattened
from tiledsl.ir.dtypes import bool_


def _absorbed(x: Expr, known: list[Any], is_strict: bool) -> Any:
    """The value of an operation of which only some operands are known."""
    first, last = known[0], known[-1]
    if x.op == "where" and first is None:
        # The verifier would warn of padding that passes a choice by values, even between equal arms.
        is_by_value = is_strict and any(each.dtype.is_float for each in walk(x.args[0]))
        return known[1] if known[1] == last and not is_by_value else None
    if x.op == "where":
        return known[2 - bool(first)]
    if x.op in ("and", "or") and x.dtype == bool_:
        return x.op == "or" if (x.op == "or") in known else None
    if x.op == "scale":
        return first if first in (0, math.inf, -math.inf) else None
    if is_strict:  # The extreme is infinite only if all of its row is NaN anyway.
        extremes = [each.op == "ref" and each.attr.kind in EXTREMES for each in x.args]
        is_gap = x.op == "sub" and (first == -math.inf and extremes[1]) | (last == math.inf and extremes[0])
        return -math.inf if is_gap else None
    if x.op in ("mul", "product", "div"):
        return 0.0 if first == 0 or (last == 0 and x.op != "div") else None
    if x.op in ("add", "sub"):
        signed = [first, -last if x.op == "sub" and last is not None else last]
        return next((each for each in signed if each in (math.inf, -math.inf)), None)
    return None


def assuming(root: Expr, facts: Mapping[Expr, Any], members: Mapping[Tensor, Member], is_strict: bool) -> Any:
    """The number that it then is, or None."""

    def operands(x: Expr) -> tuple[Expr, ...]:
        if x in facts or x.op in ("load", "valid", *RANDOM):
            return ()
        if x.op != "ref":
            return x.args
        member = members[x.attr]
        # A sum along an axis of the assumption also has terms for which that does not hold.
        is_local = not is_strict and not any(each in fact.axes for fact in facts for each in member.over)
        return (member.body,) if member.kind == "map" or (member.kind in SUMS and is_local) else ()

    values: dict[Expr, Any] = {}
    for x in postorder([root], operands):
        known = [values[each] for each in operands(x)]
        if not known:
            values[x] = facts.get(x, x.number)
        elif x.op == "ref":
            values[x] = known[0] if members[x.attr].kind == "map" or known[0] == 0 else None
        elif None in known or x.op == "merge":
            values[x] = _absorbed(x, known, is_strict)
        elif x.op == "cast":
            values[x] = cast(const(known[0], x.args[0].dtype), x.dtype).attr
        else:
            values[x] = fold(x.op, known, [each.dtype for each in x.args], x.dtype)
    return values[root]


def _reads_finished_extreme(x: Expr, known: Collection[Tensor]) -> bool:
    sources = [y.attr if y.op == "ref" else y.attr.source for y in walk(x) if y.op in ("ref", "load")]
    return any(each.kind in EXTREMES and each not in known for each in upstream(sources, known.__contains__))


def idle_unless(loop: Loop, group: Group, atomic: Collection[Tensor], given: Collection[Tensor]) -> list[Expr]:
    """The conditions of `Loop`. `given` are the pass's arguments, which include what a forward pass has saved."""
    steps = [each for each in flattened(loop.steps) if each.is_store or loop.axis in each.member.over]
    needed = [x for each in steps for x in (each.member, *group.needs(each.member))]
    if any(each.is_store and each.member.tensor not in atomic for each in steps) or any(x.along for x in needed):
        return []
    nodes = walk(*(each.body for each in needed))
    tests = walk(*(x.args[0] for x in nodes if x.op == "where"))
    # Measured from the max of a wholly hidden row, every position is NaN. Only an online loop can restore that.
    known, found = {*given, *(each.tensor for each in loop.starts)}, []
    gaps = [x for x in nodes if x.op == "sub" and x.dtype.is_float and loop.axis in x.axes]
    unknown = {x: None for x in gaps if any(y.axes != x.axes and _reads_finished_extreme(y, known) for y in x.args)}
    for test in (x for x in tests if x.dtype == bool_ and loop.axis in x.axes and x.op != "not"):
        for needs in True, False:
            terms = ((assuming(x.body, {test: not needs, **unknown}, group.members, False), x) for x, _ in steps)
            if all(term == identity(x.kind, x.body.dtype).attr for term, x in terms):
                found.append(test if needs else ~test)
    # A conjunction says no more than its terms.
    found = [x for x in found if x.op != "and" and not (x.op == "not" and x.args[0].op == "or")]
    # Finding the bounds of a mask in memory takes launches. Beside fewer dots, it is most likely a gather's.
    return [x for x in found if len(group.dots) > 1 or all(each.op != "load" for each in walk(x))]


def valid(*axes: Expr) -> Expr:
    return functools.reduce(lambda x, y: x & y, (node("valid", (each,), bool_) for each in axes), const(True, bool_))


def is_span(index: Expr, tiled: Collection[Expr]) -> Expr | None:
    """The axis of an index that a load takes as a span, and so pads with zeros."""
    along = index.args[0] if index.op == "slice" and not any(x in tiled for x in index.args[1].axes) else index
    return along if along.op == "axis" and along in tiled else None


def is_outer(access: Expr, tiled: Collection[Expr]) -> bool:
    """Whether its indices vary along different axes of a tile, as `x[...]` needs."""
    every = [each for index in access.args for each in index.axes if each in tiled]
    return len(set(every)) == len(every)


def padded(group: Group, tiled: Collection[Expr], ragged: Collection[Expr]) -> Group:
    """With each reduction's identity in the padding of the `ragged` axes that it reduces."""
    members = dict(group.members)
    loads = [x for x in group.loads if is_outer(x, tiled)]

    tests = [x for x in walk(*(each.body for each in members.values())) if x.op in OPPOSITE]

    def facts(along: Expr, over: Collection[Expr]) -> dict[Expr, Any]:
        zeros = {each: 0 for each in loads if any(is_span(index, tiled) is along for index in each.args)}
        kept = [x for x in group.axes if x not in over]  # What lands in their padding is never used.
        hidden = {x: False for x in tests if along in x.axes and fails_past_the_end(x, along, kept)}
        return {valid(along): False, **hidden, **zeros}

    def filled(x: Expr, over: Collection[Expr], fill: Expr) -> Expr:
        unsafe = [
            each for each in over if each in ragged and assuming(x, facts(each, over), members, True) != fill.attr
        ]
        return where(valid(*unsafe), x, fill)

    for key in group.members:
        member = members[key]
        if member.kind == "dot":
            for operand in member.body.args:
                inner = members.get(operand.attr) if operand.op == "ref" else None
                if inner and inner.kind == "map" and inner.body.op == "cast":  # It is masked before it is rounded.
                    wide = filled(inner.body.args[0], member.over, const(0, inner.body.args[0].dtype))
                    members[inner.tensor] = inner._replace(body=cast(wide, operand.dtype))
            operands = tuple(filled(x, member.over, const(0, x.dtype)) for x in member.body.args)
            members[key] = member._replace(body=node("product", operands, member.body.dtype))
        elif member.along:
            members[key] = member._replace(body=filled(member.body, [member.along], const(0, member.body.dtype)))
        elif member.kind == "scatter":
            members[key] = member._replace(body=filled(member.body, member.axes, const(0, member.body.dtype)))
        elif member.over and member.kind != "count":
            body = filled(member.body, member.over, identity(member.kind, member.body.dtype))
            members[key] = member._replace(body=body)
            # What is measured from an extreme takes the same mask, which then serves its sums too.
            gaps = {member.body - member.ref: body - member.ref, member.ref - member.body: member.ref - body}
            for reader in list(members.values()) if member.kind in EXTREMES and body.dtype.is_float else ():
                members[reader.tensor] = reader._replace(body=substitute(reader.body, gaps))
    return Group(members, group.stores)
