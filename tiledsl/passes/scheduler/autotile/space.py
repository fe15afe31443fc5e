"""The variants of a family that are worth ranking."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tiledsl.constraints import Constraints
from tiledsl.ir.control_flow import controls
from tiledsl.passes.analysis.def_use import varying_along
from tiledsl.passes.analysis.mma import k_step
from tiledsl.passes.scheduler.autotile.resources import Facts, Resources, Table
from tiledsl.passes.scheduler.context import blocks_and_slices
from tiledsl.targets import WARPGROUP

_LONGEST_K, _LONGEST = 16, 16384
"""The most instructions along a dot's K, and the most elements along an axis of any other tile."""
_MOST_SHAPES = 40_000
_CLUSTERS = ((2, 1), (1, 2), (4, 1), (1, 4), (2, 2))
_SPLITS = (2, 3, 4, 6, 8, 16, 32, 64, 112)
_SPLITS_WITH_MULTICAST = (2, 3, 4)
"""The two pay together only where L2 is the limit, and then with the largest clusters."""


class Variant(NamedTuple):
    sizes: dict[str, int]
    changes: dict[str, Any]
    """Constraints to add."""
    registers: float = 0
    shared_bytes: float = 0
    """Estimates, by which the variants that would fail as this one did can be passed over."""


def _sizes_of(name: str, facts: Facts, is_fine: bool) -> list[int]:
    """Any multiple of an instruction's width for a side of a dot's result, and otherwise powers of two."""
    family, atom = facts.family, facts.target.mma
    if not any(name in each.names for each in family.fits.values()):
        return [family.base[name]]
    sides = [dot for dot in facts.dots if any(name in dim.names for dim in family.dims(dot.result))]
    depths = [dot for dot in facts.dots if name in family.dims(dot.operands[0])[1].names]
    step = max((k_step(atom, dot.operands[0].dtype) for dot in depths if dot in facts.mmas), default=atom.columns)
    if is_fine and any(dot in facts.mmas for dot in sides):
        return family.accepted(name, range(step, 256 + 1, step))
    least, most = (step, 256 if sides else _LONGEST_K * step) if sides or depths else (1, _LONGEST)
    return family.accepted(name, [1 << bits for bits in range(least.bit_length() - 1, most.bit_length())])


def _teams(facts: Facts, constraints: Constraints) -> list[tuple[int, int]]:
    """Warps and replicas."""
    usual = range(WARPGROUP, 4 * WARPGROUP + 1, WARPGROUP) if facts.target.mma.is_async else (WARPGROUP, 2 * WARPGROUP)
    even = [n for n in usual if n.bit_count() == 1 or facts.target.mma.teams == 1]
    counts = [constraints.warps] if constraints.warps else even if facts.mmas else (1, 2, 4, 8, 16)
    can_replicate = (
        facts.mmas and facts.target.roles.bulk_loader and not facts.is_chained and facts.target.mma.teams == 1
    )
    can_replicate = can_replicate and constraints.persistent is not False and constraints.roles != 1
    single = [(warps, 1) for warps in counts]
    double = [
        (warps, 2) for warps in counts if can_replicate and warps <= WARPGROUP * (1 + (constraints.replicas == 2))
    ]
    return single if constraints.replicas == 1 else (constraints.replicas and double) or single + double


def _shares_loads(facts: Facts, axis: int) -> bool:
    """Whether blocks that are neighbours along a grid axis could multicast the operand of a dot."""
    if not facts.traversal or axis not in facts.traversal.order[-2:]:
        return False
    differs = varying_along(facts.kernel, facts.uses, [axis])
    loads = [tile.op for tile in facts.operands if tile.op]
    if any(not differs.isdisjoint(controls(outer)) for op in loads for outer in facts.uses.ancestors(op)):
        return False
    return any(
        op.operands[0] not in differs and facts.by_tma(op.operands[0]) and facts.in_a_dot_loop(op) for op in loads
    )


def _groupings(facts: Facts, constraints: Constraints, may_split: bool) -> Iterator[tuple[int, int, int, int]]:
    """A multicast cluster's two sides, and a split's blocks and slices."""
    axes, given = len(facts.traversal.order) if facts.traversal else 0, constraints.cluster
    shapes, splits = [(1, 1)], [constraints.split or 1]
    if isinstance(given, tuple):
        shapes = [given]
    elif given:
        shapes = [(1, given) if facts.traversal and facts.traversal.fastest == axes - 1 else (given, 1)]
    elif facts.target.features.clusters and facts.is_even and splits == [1]:
        shared = [_shares_loads(facts, axis) for axis in (axes - 2, axes - 1)]
        offered = _CLUSTERS if facts.target.mma.teams == 1 else _CLUSTERS[:1]  # Only a pair multicasts to an issuer.
        shapes += [shape for shape in offered if all(ok or n == 1 for n, ok in zip(shape, shared, strict=True))]
    if may_split and not constraints.split and facts.accumulators and constraints.cluster_size == 1:
        splits += _SPLITS
    for shape, split in itertools.product(shapes, splits):
        if shape == (1, 1) or split == splits[0] or (math.prod(shape) == 4 and split in _SPLITS_WITH_MULTICAST):
            yield *shape, *blocks_and_slices(split, facts.target, shape != (1, 1))


def variants(facts: Facts, constraints: Constraints, may_split: bool) -> Table:
    """Those that are expected to fit. If none is, the ones that come closest."""
    names = list(facts.family.base)
    for is_fine in True, False:
        if math.prod(map(len, sizes := [_sizes_of(name, facts, is_fine) for name in names])) <= _MOST_SHAPES:
            break
    while math.prod(map(len, sizes)) > _MOST_SHAPES:
        longest = max(sizes, key=len)
        longest[:] = longest[::2]
    teams = np.array(_teams(facts, constraints))
    *columns, team = (each.ravel() for each in np.meshgrid(*sizes, np.arange(len(teams)), indexing="ij"))
    table = Table(dict(zip(names, columns, strict=True)), *teams[team].T, *[np.ones_like(team)] * 4)
    resources = Resources(facts, table, constraints)
    wishes = [resources.fits, *(tiling.is_whole for tiling in resources.tilings.values())]
    wishes += _for_tensor_memory(resources) if facts.target.mma.teams > 1 else []
    # A dot of one instruction along K takes longer to start than to run.
    wishes += [
        resources.shape(dot.operands[0])[1] > k_step(facts.target.mma, dot.operands[0].dtype) for dot in facts.mmas
    ]
    # A dequantized operand stays in registers only if each warp has rows of its own.
    for tiling in (resources.tilings[dot] for dot, sources in facts.feeders.items() if not sources):
        wishes.append(tiling.rows == tiling.row_blocks * table.warps * facts.target.mma.warp_rows)
    wishes += [np.logical_not(resources.is_stored_in_slivers(op)) for op in facts.ops if op.name == "store"]
    table = table[_preferred(len(team), [*wishes, resources.depth > 1 + (len(facts.dots) == 1)])]
    groupings = np.array(list(_groupings(facts, constraints, may_split)))
    each, grouping = np.divmod(np.arange(len(table.warps) * len(groupings)), len(groupings))
    table = replace(
        table[each], **dict(zip(("rows", "columns", "blocks", "slices"), groupings[grouping].T, strict=True))
    )
    resources = Resources(facts, table, constraints)
    divides = [sum(side % table.blocks == 0 for side in resources.shape(each)) > 0 for each in facts.accumulators]
    return table[
        _preferred(len(each), [resources.fits, *divides, (table.blocks * table.slices == 1) | (table.replicas == 1)])
    ]


def _for_tensor_memory(resources: Resources) -> Iterator[Any]:
    """Whole instructions, room for two slots of each accumulator, and columns that a pair can halve."""
    memory = resources.target.tensor_memory
    assert memory
    sides = [(each.rows, each.columns * each.by_columns) for each in resources.tilings.values()]
    yield from ((rows <= memory.lanes // 2) | (rows % memory.lanes == 0) for rows, _ in sides)
    yield 2 * sum(-(-rows // memory.lanes) * columns for rows, columns in sides) <= memory.columns
    yield from (columns % 32 == 0 for _, columns in sides)


def _preferred(count: int, wishes: list[Any]) -> Any:
    """Each wish in turn narrows the variants, unless it would leave none."""
    kept = np.ones(count, bool)
    for wish in wishes:
        kept = kept & wish if np.any(kept & wish) else kept
    return kept


def variant(resources: Resources, number: int, constraints: Constraints) -> Variant:
    """Its changes leave out what the constraints fix, and for tiles that are given, what the search finds by itself."""
    one = resources.table[number]
    changes: dict[str, Any] = {"warps": int(one.warps), "replicas": int(one.replicas)} if one.sizes else {}
    changes = {} if resources.target.mma.teams > 1 else changes  # The search also finds an issuer's roles and pair.
    if one.rows * one.columns > 1 and resources.target.mma.teams == 1:
        changes["cluster"] = int(one.rows), int(one.columns)
    if one.blocks * one.slices > 1:
        changes["split"] = int(one.blocks * one.slices)
    estimates = (
        np.broadcast_to(x, resources.table.warps.shape)[number] for x in (resources.registers, resources.least_bytes)
    )
    return Variant(
        {name: int(size) for name, size in one.sizes.items()},
        {name: value for name, value in changes.items() if getattr(constraints, name) is None},
        *map(float, estimates),
    )
