"""The ways to tile a group. Each axis is on the grid, is looped over, or is whole on chip."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tiledsl.fusion.graph.nodes import Expr
from tiledsl.fusion.graph.reductions import POSITIONS, SUMS, sides
from tiledsl.fusion.planning.groups import Group
from tiledsl.fusion.planning.setting import Setting, UnfusableError

GRID, LOOP, WHOLE, SPLIT = "grid", "loop", "whole", "split"
"""A split axis is looped over in parts, which are on the grid."""
TILE = 4096
"""Elements in a tile of a kernel without dots."""
MOST_DOTS, _MOST_TILINGS = 5, 96
_DOT_TILE, WIDEST = 128, 256
_EVEN_WAVES, _NEGLIGIBLE = 12, 100
"""Blocks for each SM that make whole waves at most occupancies, and how much less than the input their sums must be."""
_STRIPS = 128, 32
"""The columns that a block may take of a reduction across rows."""
_LEAST_STRIP, ROW_IN_A_BLOCK = 16, 32768
"""Whole columns are taken this many at a time, to fill sectors, if a block holds all their elements."""
LONGEST_UNSPREAD = 8192
"""The compiler chooses the warps of a row up to this length."""
_WARPS, _BYTES_IN_A_WARP = 8, 8192
_LONGEST_IN_A_LOOP, _ROW_IN_A_CLUSTER = 16384, 8192
"""The elements of a row that one block holds beside a loop's accumulators: alone, and in a cluster."""
_SLOT_BYTES = 32768


class Tiling(NamedTuple):
    roles: Mapping[Expr, str]
    tiles: Mapping[Expr, int]
    """The size of each axis of the kernel's tiles. Along any other, it takes one position at a time."""
    parts: int = 1
    cluster: tuple[int, int] | None = None
    """The blocks that share each tile and the warps of each, unless the compiler is left to choose."""
    takes_turns: bool = False
    """Whether three warpgroups each finish a trip before they start the next."""

    def axes(self, *roles: str) -> list[Expr]:
        return [each for each, role in self.roles.items() if role in roles]

    def steps(self, setting: Setting, *axes: Expr) -> int:
        """How many tiles cover them."""
        return math.prod(-(-setting.extent(each) // self.tiles.get(each, 1)) for each in axes)


def unit_axis(access: Expr) -> Expr | None:
    index = access.args[access.attr.unit] if access.attr.unit is not None else None
    return index.axes[-1] if index and index.axes else None


def _dot_axes(group: Group, setting: Setting) -> list[Expr]:
    """One M, one N and one K of every dot. Its other axes are batch axes."""
    units, chosen = list(map(unit_axis, group.loads)), list[Expr]()
    for dot in group.dots:
        for side in sides(dot.body, dot.over):
            if not any(each in chosen for each in side):
                chosen.append(max(side[::-1], key=lambda x: (min(setting.extent(x), 128), x in units)))
    for member in group.members.values():
        if sum(each in chosen for each in member.all_axes) > 2 + (member.kind == "dot"):
            raise UnfusableError("its tiles would have too many axes")
    return chosen


def _roles_of(each: Expr, group: Group, setting: Setting, tiled: Sequence[Expr], may_cross: bool) -> list[str]:
    members, extent, dots = group.members.values(), setting.extent(each), group.dots
    reducers = [x for x in members if each in x.over]
    if dots:
        itemsize = max(dot.body.args[0].dtype.itemsize for dot in dots)
        is_short = each in tiled and extent <= min(WIDEST, setting.machine.widest_operand // itemsize)
    else:
        is_short = extent <= setting.machine.longest_row
    if any(x.along is each for x in members):
        return [LOOP, *[WHOLE] * (is_short and extent <= TILE)]
    if not reducers:
        return [*[WHOLE] * (is_short and len(dots) > 1), GRID]
    is_atomic = all(x.kind in SUMS and x.body.dtype.is_float for x in reducers) and not setting.machine.is_deterministic
    crossing = [SPLIT, *[GRID] * (is_atomic and len(dots) > 1)] if may_cross else []
    return [LOOP, *[WHOLE] * is_short, *crossing * (not is_short or not dots or len(dots) > 1)]


def _dot_tiles(group: Group, setting: Setting, roles: Mapping[Expr, str], tiled: Sequence[Expr]) -> dict[Expr, int]:
    """About what `tile.auto` will pick."""
    results = [each for dot in group.dots for each in dot.axes]
    tiles = {x: _DOT_TILE if x in results else _DOT_TILE // 2 for x in tiled}
    if len(group.dots) == 1:
        tiles[max((x for x in tiled if x in results), key=setting.extent)] = 2 * _DOT_TILE
    tiles = {
        x: max(setting.extent(x) if roles[x] == WHOLE else min(size, setting.extent(x)), 16)
        for x, size in tiles.items()
    }
    carried = [dot for dot in group.dots if any(roles[x] in (LOOP, SPLIT) for x in dot.over)]
    whole = sum(tiles[x] for dot in carried for x in dot.axes if roles[x] == WHOLE)
    if whole > 2 * WIDEST or any(sum(roles[x] == WHOLE for x in dot.axes) > 1 < len(group.dots) for dot in carried):
        raise UnfusableError("the accumulators would not fit in registers")
    return {x: size // 2 if whole > WIDEST and roles[x] != WHOLE and size > 64 else size for x, size in tiles.items()}


def _row_tiles(group: Group, setting: Setting, roles: Mapping[Expr, str], strip: int) -> dict[Expr, int]:
    """Long along what is contiguous, unless there are several such axes, or the arrays are reused along the others."""
    tiles = {x: setting.extent(x) for x, role in roles.items() if role == WHOLE}
    members, has_loop = group.members.values(), any(role in (LOOP, SPLIT) for role in roles.values())
    held = max(math.prod(tiles.get(x, 1) for x in each.all_axes) for each in members)
    in_a_loop = max(_LONGEST_IN_A_LOOP, _ROW_IN_A_CLUSTER << len(setting.machine.clusters))
    if held > min(setting.machine.longest_row, in_a_loop if has_loop else math.inf):
        raise UnfusableError("a row would not fit on chip")
    accesses = sorted([*group.loads, *group.stores.values()], key=lambda x: -setting.extent(*x.axes))
    largest, widest = setting.extent(*accesses[0].axes), max(members, key=lambda x: setting.extent(*x.all_axes))
    major = [x for x in accesses if 8 * setting.extent(*x.axes) > largest]
    inner = [x for x in dict.fromkeys(map(unit_axis, major)) if x and x not in tiles]
    order = [x for x in dict.fromkeys([*inner, *accesses[0].axes[::-1], *widest.all_axes[::-1]]) if x not in tiles]
    room, caps = max(TILE // held, 1), [TILE] * 3
    if setting.extent(*widest.all_axes) >= 16 * largest:
        order = sorted(order, key=lambda x: -min(setting.extent(x), 64))
        room, caps = room * (4 if len(order) > 2 else 1), [64, 64, 64] if len(order) < 3 else [16, 32, 32]
    elif len(inner) > 1:
        caps[0] = 64
    elif inner and roles[inner[0]] == GRID and has_loop:
        order, caps[0] = sorted(order, key=lambda x: (x is not inner[0], roles[x] == GRID)), strip
    elif inner and roles[inner[0]] == GRID and room < _LEAST_STRIP <= ROW_IN_A_BLOCK // held:
        room = _LEAST_STRIP
    elif inner and roles[inner[0]] == GRID and len(order) > 1 and setting.extent(*order[1:]) >= 8:
        caps[0] = 512
    for each, cap in zip(order, caps, strict=False):
        if (size := min(1 << (setting.extent(each) - 1).bit_length(), cap, 1 << (room.bit_length() - 1))) > 1:
            tiles[each], room = size, room // size
    return tiles


def _in_parts(tiling: Tiling, group: Group, setting: Setting) -> list[Tiling]:
    """Enough to fill the GPU once; with dots also several times, which evens out the last wave."""
    (split,), blocks, machine = tiling.axes(SPLIT), tiling.steps(setting, *tiling.axes(GRID)), setting.machine
    held = max(math.prod(tiling.tiles.get(x, 1) for x in each.all_axes) for each in group.members.values())
    counts = [each * machine.sms for each in ((1, 8) if group.dots else (min(max(4 * TILE // held, 1), 4),))]
    sums = sum(setting.extent(*each.axes) for each in group.members.values() if split in each.over)
    if not group.dots and _EVEN_WAVES * machine.sms * sums * _NEGLIGIBLE < setting.extent(*group.axes) * blocks:
        counts = [_EVEN_WAVES * machine.sms]
    if held > _LONGEST_IN_A_LOOP and not group.dots:
        doublings = ((held - 1) // _ROW_IN_A_CLUSTER).bit_length()
        tiling, counts = tiling._replace(cluster=(1 << doublings, _WARPS)), [machine.clusters[doublings - 1]]
    most = tiling.steps(setting, split) // 2
    return [tiling._replace(parts=n) for n in dict.fromkeys(min(each // blocks, most) for each in counts) if n > 1]


def _warps_to_hold(tiling: Tiling, group: Group, setting: Setting) -> tuple[int, int]:
    """A long row's arrays, and the weights beside odd rows, whose every element takes a register and a predicate."""
    whole, rows = {*tiling.axes(WHOLE)}, {*tiling.axes(GRID)}
    if group.dots or tiling.axes(LOOP, SPLIT) or (length := setting.extent(*whole)) <= LONGEST_UNSPREAD:
        return 0, 0
    held = sum(max(x.dtype.itemsize, 4) for x in group.loads if rows and whole | rows <= {*x.axes})
    weights = sum(4 * setting.layout_of(x.attr.source).has_odd_rows for x in group.loads if {*x.axes} == whole)
    return held * length // _BYTES_IN_A_WARP, weights * length // _BYTES_IN_A_WARP


def crowding(tiling: Tiling, group: Group, setting: Setting) -> float:
    """The registers that a row needs, in those that the largest cluster has with two blocks on each SM; at least 1."""
    clusters = setting.machine.clusters
    return max(sum(_warps_to_hold(tiling, group, setting)) / (_WARPS << len(clusters)), 1) if clusters else 1


def _spread(tiling: Tiling, group: Group, setting: Setting) -> Tiling:
    """A cluster synchronizes at every sum, so a long row goes to one block if that holds it, or else to two an SM."""
    warps, for_weights = _warps_to_hold(tiling, group, setting)
    if not for_weights and setting.extent(*tiling.axes(WHOLE)) <= _LONGEST_IN_A_LOOP:
        return tiling
    if warps.bit_count() != 1 or warps > (most := _WARPS << len(setting.machine.clusters)):
        return tiling
    warps *= 2 if for_weights and _WARPS < warps < most else 1
    return tiling._replace(cluster=(1, warps) if warps <= 2 * _WARPS else (warps // _WARPS, _WARPS))


def _with_third_warpgroup(tiling: Tiling, group: Group, setting: Setting) -> Tiling:
    """Keeping a dot's best tile leaves no registers for a second trip, so two warpgroups multiply as one searches."""
    searches = any(x.kind in POSITIONS and tiling.roles[x.over[0]] == LOOP for x in group.members.values())
    if not (searches and len(group.dots) == 1 and setting.machine.has_warpgroups):
        return tiling
    (dot,), blocks = group.dots, tiling.steps(setting, *tiling.axes(GRID))
    is_resident = all(tiling.roles[x] == WHOLE and tiling.tiles[x] <= _DOT_TILE for x in dot.over if x in tiling.tiles)
    is_fit = is_resident and dot.body.args[0].dtype.bits == 16 and blocks > 2 * setting.machine.sms
    return tiling._replace(takes_turns=is_fit)


def _streamed(group: Group, setting: Setting) -> Tiling:
    """Whole rows of the arguments fill a slot of the ring. All else is a vector, or a number for each row."""
    members = group.members.values()
    whole = {x for each in members for x in each.over}
    grid = [each for each in group.axes if each not in whole]
    large = [x for x in (*group.loads, *group.stores.values()) if {*x.axes} & whole and {*x.axes} - whole]
    is_fit = all(
        x in group.loads and unit_axis(x) in whole and setting.layout_of(x.attr.source).is_mappable for x in large
    )
    is_fit &= all(x.attr.source in setting.layouts and {*x.args} == {*group.axes} for x in large)
    if group.dots or len(whole) > 1 or len(grid) > 1 or not is_fit or any(each.along for each in members):
        raise UnfusableError("only products of matrices and vectors stream")
    if (length := setting.extent(*whole)) > _LONGEST_IN_A_LOOP:
        raise UnfusableError("a row would not fit on chip")
    rows = _SLOT_BYTES // (length * sum(x.dtype.itemsize for x in large)) if large else TILE // 4
    rows = 1 << max(min(rows, setting.extent(*grid) // setting.machine.sms // 2), 1).bit_length() - 1
    tiles = {**dict.fromkeys(whole, length), **dict.fromkeys(grid, rows)}
    return Tiling({each: WHOLE if each in whole else GRID for each in group.axes}, tiles)


def tilings(group: Group, setting: Setting, may_cross: bool) -> Iterator[Tiling]:
    """With `may_cross`, a reduction may cross the grid, and be finished by another kernel."""
    if setting.machine.streams:
        yield _streamed(group, setting)
        return
    if len(group.dots) > MOST_DOTS:
        raise UnfusableError(f"a kernel takes at most {MOST_DOTS} dots")
    tiled, axes, obstacle = _dot_axes(group, setting) if group.dots else [], group.axes, None
    choices = [_roles_of(each, group, setting, tiled, may_cross) for each in axes]
    if len(group.dots) > 1:  # A dot between two others leaves no room to loop within a loop.
        choices = [[x for x in each if x in (WHOLE, GRID)] if WHOLE in each else each for each in choices]
    combinations = (each for each in itertools.product(*choices) if each.count(SPLIT) < 2)
    for each in itertools.islice(combinations, _MOST_TILINGS):
        roles = dict(zip(axes, each, strict=True))
        try:
            options = (
                [_dot_tiles(group, setting, roles, tiled)]
                if tiled
                else [_row_tiles(group, setting, roles, n) for n in _STRIPS]
            )
        except UnfusableError as fault:
            obstacle = str(fault)
            continue
        for tiling in (Tiling(roles, tiles) for at, tiles in enumerate(options) if tiles not in options[:at]):
            if SPLIT in each:
                yield from _in_parts(tiling, group, setting)
            else:
                yield (_with_third_warpgroup if tiled else _spread)(tiling, group, setting)
    if obstacle:
        raise UnfusableError(obstacle)
