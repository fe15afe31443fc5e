"""The bounds of a loop that a mask leaves partly idle.

A comparison of positions gives a bound directly: `n <= m` holds somewhere in a tile of rows only if `n < m.stop`.
For any other mask, a small kernel first finds the range that each block of rows can see.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable
from typing import NamedTuple

from tiledsl.fusion.graph.nodes import Expr, apply, axis, cast, const, given, node, reads, substitute, where
from tiledsl.fusion.graph.reductions import identity
from tiledsl.fusion.planning.groups import Group, Member, access
from tiledsl.fusion.planning.kernels import Kernel
from tiledsl.fusion.planning.linear import ONE, OPPOSITE, Linear, combined, nonnegative, spelled
from tiledsl.fusion.planning.loops import Loop
from tiledsl.fusion.planning.setting import Setting
from tiledsl.fusion.planning.tiling import GRID
from tiledsl.ir.dtypes import int32, int64

BLOCK = 128


class Bounds(NamedTuple):
    starts: list[Expr]
    stops: list[Expr]
    search: Group | None = None
    """What must run first."""
    blocked: Expr | None = None
    """The axis whose tiles must not straddle a `BLOCK`."""
    dense: tuple[tuple[Expr, Expr], ...] = ()
    """Masks, each with one that is equal, and that the compiler need not read in the trips that it leaves whole."""


def with_dense_trips(group: Group, bounds: Iterable[Bounds]) -> Group:
    changes = dict(pair for each in bounds for pair in each.dense)
    return Group({key: x._replace(body=substitute(x.body, changes)) for key, x in group.members.items()}, group.stores)


def _greatest(form: Linear, kernel: Kernel, bound: Collection[Expr]) -> Linear | None:
    """Over one tile of each of the `bound` axes."""
    tiles, terms = kernel.tiling.tiles, []
    for x, count in form.items():
        if x.op == "axis" and x in tiles and x in bound:
            end = {node("start", (x,), int64): 1} if count < 0 else {node("stop", (x,), int64): 1, ONE: -1}
        elif x.op == "axis" and x not in bound:
            end = {} if count < 0 else {x.size: 1, ONE: -1}
        elif reads(x) or any(each in tiles or each not in bound for each in x.axes):
            return None
        else:
            end = {x: 1}
        terms.append((count, end))
    return combined(*terms)


def bounds_of(loop: Loop, outer: Collection[Expr], kernel: Kernel, setting: Setting) -> Bounds:
    """`outer` are the axes of the loops around it."""
    bound, along = [*kernel.tiling.axes(GRID), *outer], loop.axis
    starts, stops, others = list[Expr](), list[Expr](), list[Expr]()
    for test in loop.conditions:
        before = len(starts) + len(stops)
        for form in nonnegative(test):
            step = form.pop(along, 0)
            if step and (rest := _greatest(form, kernel, bound)) is not None:
                if step > 0:
                    starts.append(spelled(combined((-1, rest), (step - 1, {ONE: 1}))) // step)
                else:
                    stops.append(spelled(combined((1, rest), (-step, {ONE: 1}))) // -step)
        is_placed = all(x is along or x in bound for x in test.axes) and not reads(test)
        others += [test] * (before == len(starts) + len(stops) and is_placed)
    found = _search(others, along, kernel, setting) if kernel.group.dots else None
    return found._replace(starts=starts + found.starts, stops=stops + found.stops) if found else Bounds(starts, stops)


def _is_separable(test: Expr, rows: Expr, along: Expr) -> bool:
    if test.op not in OPPOSITE or test.op == "ne" or not test.args[0].dtype.is_integer:
        return False
    return not any(rows in x.axes and along in x.axes for x in test.args)


def _search(tests: list[Expr], along: Expr, kernel: Kernel, setting: Setting) -> Bounds | None:
    tiled = list(dict.fromkeys(x for test in tests for x in test.axes if x in kernel.tiling.tiles and x is not along))
    rows = tiled[0] if tiled else axis(const(1))
    space = max(setting.extent(*dot.all_axes) for dot in kernel.group.dots)
    # Reading a mask once more must cost little beside the dots.
    tests = [x for x in tests if _is_separable(x, rows, along) or 256 * setting.extent(*x.axes) <= space]
    if not tests or len(tiled) > 1:
        return None
    block, row, members = axis(apply("cdiv", rows.size, BLOCK), "block"), axis(const(BLOCK), "row"), list[Member]()

    def reduction(name: str, kind: str, body: Expr, over: Expr) -> Expr:
        axes = tuple(each for each in body.axes if each is not over)
        source = given([each.size for each in axes], body.dtype, (name, body))
        members.append(Member(source, kind, axes, (over,), body))
        return members[-1].ref

    def in_block(kind: str, x: Expr) -> Expr:
        if rows not in x.axes:
            return x
        index = apply("slice", row, block * BLOCK)
        return reduction(
            kind, kind, where(index < rows.size, substitute(x, {rows: index}), identity(kind, x.dtype)), row
        )

    def possible(test: Expr) -> Expr:
        if not _is_separable(test, rows, along):
            return in_block("max", test)
        x, y = test.args[:: -1 if test.op in ("gt", "ge") else 1]
        below = in_block("min", x) <= in_block("max", y)
        return below & (in_block("min", y) <= in_block("max", x)) if test.op == "eq" else below

    def certain(test: Expr) -> Expr:
        if not _is_separable(test, rows, along):
            return in_block("min", test)
        x, y = test.args[:: -1 if test.op in ("gt", "ge") else 1]
        below = apply("lt" if test.op in ("lt", "gt") else "le", in_block("max", x), in_block("min", y))
        return below & (in_block("max", y) <= in_block("min", x)) if test.op == "eq" else below

    is_live, is_dense = (functools.reduce(lambda x, y: x & y, map(each, tests)) for each in (possible, certain))
    at, size = (cast(x, int32 if setting.bound(along.size) < 2**30 else int64) for x in (along, along.size))
    ends = [
        reduction("first", "min", where(is_live, at, size), along),
        reduction("last", "max", where(is_live, at + 1, 0), along),
        first := reduction("dense_first", "min", where(is_dense, at, size), along),
        reduction("dense_last", "min", where(~is_dense & (at >= first), at, size), along),
    ]
    stores = {each.attr: access(each.attr, each.args, setting) for each in ends}
    own = {block: apply("slice", node("start", (rows,), int64) // BLOCK, 0)}
    start, stop, low, high = (cast(substitute(each, own), int64) for each in stores.values())
    start = apply("minimum", start, along.size)  # The compiler can then keep positions in 32 bits.
    # Unlike its stop, a tile's end is affine in the loop's index, so the compiler can split the loop there.
    inside = (node("start", (along,), int64) >= low) & (node("end", (along,), int64) <= high)
    # A test of fewer axes may also be used outside the loops that these bounds vary with.
    widest = [x for x in tests if all({*each.axes} <= {*x.axes} for each in tests)]
    dense = tuple((x.args[0], x.args[0] & ~inside) if x.op == "not" else (x, x | inside) for x in widest)
    search, blocked = Group({x.tensor: x for x in members}, stores), rows if block in is_live.axes else None
    return Bounds([start], [stop], search, blocked, dense if along in kernel.tiling.tiles else ())
