"""A few variants that between them serve every number of rows.

The best variant changes with every few rows, and each takes about a second to compile. So one size is taken to vary
from call to call: the one that the grid's first tiled axis covers. For a whole range of that size, variants join a
menu greedily, by the time that they save, and a call gets the best one on the menu. What it gets therefore depends on
its own sizes alone, and never on the calls before it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from tiledsl.constraints import Constraints
from tiledsl.integers import size_class
from tiledsl.ir.control_flow import controls
from tiledsl.ir.nodes import Value
from tiledsl.passes.analysis.mma import planning_target
from tiledsl.passes.analysis.references import Reference, access_target
from tiledsl.passes.scheduler.autotile import ranking
from tiledsl.passes.scheduler.autotile.family import Family
from tiledsl.passes.scheduler.autotile.resources import Facts, Resources, Table
from tiledsl.passes.scheduler.autotile.space import Variant, variant, variants
from tiledsl.passes.scheduler.context import check_constraints
from tiledsl.passes.scheduler.cost_model.counting import Call, Counts
from tiledsl.targets import WARPGROUP, Target

_FIRST_RANGE, _ON_FIRST_MENU, _ON_LATER_MENUS = 4096, 22, 6
"""One menu serves all sizes up to this, and then there is one for each doubling."""
_ROW_STEP, _TRIAL_SIZES = 8, 4
_COARSE_BITS = 4
"""Of the sizes that do not shape the grid."""
_WORTH_COMPILING = 0.015
"""The share of some size's time that a variant must save, for each dot that makes it slower to compile."""
_DOUBT = 0.01
"""The unit of `Menus._doubts`, as a share of a variant's time."""
_LARGE = 1024 * np.array([3, 4, 5, 6, 8, 14, 16])
"""Sizes that are not known are tried at all of these, so that no one count of waves decides."""
_UNUSUAL_DOUBT = 0.03
"""Against a tile that is no power of two, for sizes that are not known, since those mostly are."""
_CONTENDER = 1.3
_CHUNK = 1 << 16
"""Elements of an array that stays in a CPU's cache."""


class Menus:
    def __init__(self, family: Family, target: Target, constraints: Constraints, may_split: bool) -> None:
        check_constraints(constraints, target, family.kernel)
        self.facts, self.constraints = (
            Facts(family, planning_target(family.kernel, target, constraints.tcgen05)),
            constraints,
        )
        self.table = variants(self.facts, constraints, may_split)
        self._resources = Resources(self.facts, self.table, constraints)
        self._menus: dict[Hashable, dict[int, int]] = {}
        named = {
            **family.kernel.sizes,
            **{str(each.name): each for each in family.kernel.params if each.is_scalar and each.dtype.is_integer},
        }
        self._names = {value: name for name, value in named.items()}

    def _behind(self, values: list[Value]) -> set[str]:
        return {self._names[value] for value in self.facts.uses.sources(values) if value in self._names}

    @cached_property
    def _grid_sizes(self) -> set[str]:
        return self._behind([count for op in self.facts.ops if op.name == "grid" for count in controls(op)])

    @cached_property
    def _rows(self) -> tuple[str, set[str]] | None:
        """The size that varies, and the arrays' sizes that vary with it."""
        facts = self.facts
        for grid in (op for op in facts.ops if op.name == "grid"):
            for count, index in zip(controls(grid), grid.regions[0].args, strict=False):
                if count.made_by("cdiv") and len(names := self._behind([count])) == 1:
                    references = [Reference.of(ref) for op in grid.walk() if (ref := access_target(op))]
                    return min(names), {
                        size
                        for reference in references
                        for size, each in zip(reference.type.shape, reference.indices, strict=True)
                        if isinstance(size, str) and (start := each.start.made_by("mul")) and index in start.operands
                    }
        return None

    @cached_property
    def is_exact(self) -> bool:
        """Whether an assert relates a tile size to the call's sizes, so that those may not be rounded."""
        conditions = self.facts.uses.sources(op.operands[0] for op in self.facts.ops if op.name == "require")
        ops = {value.op for value in conditions}
        return any(place in ops and each.terms for (place, _), each in self.facts.family.fits.items())

    def scores(self, call: Call, count: int = 1, among: Any = slice(None)) -> Counts:
        """The logarithm of each variant's time, with doubts added, for each of the `count` problems in `call`."""
        table, step = self.table[among], max(_CHUNK // (count * (1 if self.facts.is_even else ranking.SAMPLES)), 256)
        found = []
        for first in range(0, len(table.warps), step):
            chunk = Resources(self.facts, table[first : first + step, None, None], self.constraints)
            with np.errstate(all="ignore"):
                seconds = np.nan_to_num(ranking.seconds(chunk, call), nan=np.inf)
            scores = np.log(seconds) + _DOUBT * self._doubts(chunk)
            found.append(np.broadcast_to(scores, (len(chunk.table.warps), count, 1)))
        return np.concatenate(found)[..., 0]

    def _doubts(self, resources: Resources) -> Counts:
        """The pick among near ties is likeliest to be the one that the model flatters, so the plainer ones win them."""
        table = resources.table
        cluster, split = np.log2(table.rows * table.columns), 3 * (table.blocks * table.slices > 1)
        if self.facts.is_chained:
            # Tiles that do not nest cross a causal mask's diagonal more often.
            ragged = (not self.facts.is_even) * sum(sizes % 32 > 0 for sizes in table.sizes.values())
            return split + 3 * cluster + self._unusual(table) + 3 * ragged + (resources.per_sm > 1)
        # A dot that is promoted or scaled in each iteration runs well below the model at unusual sizes.
        unusual = self._unusual(table) * (0.5 if all(map(resources.accumulates_in_place, self.facts.mmas)) else 12)
        # Without dots, only other warps hide the latency of memory.
        few_warps = 0.5 * (table.warps < WARPGROUP) * (not self.facts.mmas)
        return split + cluster + unusual + few_warps + (table.replicas > 1) + 1.5 * (resources.depth < 4)

    @staticmethod
    def _unusual(table: Table) -> Counts:
        return sum(sizes & (sizes - 1) > 0 for sizes in table.sizes.values())

    @cached_property
    def _grids(self) -> Counts:
        """A number for each variant, which is equal for those that cut a problem into the same blocks."""
        facts, table = self.facts, self.table
        ops = {
            value.op for value in facts.uses.sources(v for op in facts.ops if op.name == "grid" for v in controls(op))
        }
        names = {name for (op, _), each in facts.family.fits.items() if op in ops for name in each.names}
        columns = [
            *(table.sizes[name] for name in sorted(names)),
            table.rows,
            table.columns,
            table.blocks,
            table.slices,
        ]
        return np.unique(np.stack(columns, axis=1), axis=0, return_inverse=True)[1].ravel()

    def _best_of_each_grid(self, scores: Counts) -> Counts:
        """Only its grid makes a variant suit one number of rows and not the next, so a few sizes show the others up."""
        least = np.full((self._grids.max() + 1, scores.shape[1]), np.inf)
        np.minimum.at(least, self._grids, scores)
        return np.flatnonzero((scores == least[self._grids]).any(axis=1))

    def ranked(self, call: Call, within: float = np.inf) -> Iterator[Variant]:
        """The variants from the fastest at these very sizes, up to `within` times its time."""
        unknown = dict.fromkeys(set(self._names.values()) - call.sizes.keys(), _LARGE[None, :, None])
        scores = self.scores(replace(call, sizes={**call.sizes, **unknown}), len(_LARGE) if unknown else 1).mean(axis=1)
        scores += bool(unknown) * _UNUSUAL_DOUBT * self._unusual(self.table)
        order = np.argsort(scores, kind="stable")
        for number in order[scores[order] <= scores[order[0]] + np.log(within)]:
            yield variant(self._resources, number, self.constraints)

    def pick(self, call: Call) -> Variant:
        if len(self.table.warps) == 1:
            return variant(self._resources, 0, self.constraints)
        if self.is_exact or not self._rows or self._rows[0] not in call.sizes:
            return next(self.ranked(call))
        rows = _row_class(call.sizes[self._rows[0]])
        last, moving = max(1 << (rows - 1).bit_length(), _FIRST_RANGE), {self._rows[0], *self._rows[1]}
        sizes = {
            name: size if name in self._grid_sizes else size_class(size, _COARSE_BITS)
            for name, size in call.sizes.items()
            if name not in moving
        }
        key = last, *sizes.items(), *call.pitches.items(), *call.sms
        if key not in self._menus:
            classes = np.array(_row_classes(last))

            def scores_at(rows: Counts, among: Any = slice(None)) -> Counts:
                problems = replace(call, sizes=sizes | dict.fromkeys(moving, rows[None, :, None]))
                return self.scores(problems, len(rows), among)

            among = self._best_of_each_grid(scores_at(np.geomspace(classes[0], last, _TRIAL_SIZES).astype(np.int64)))
            weights = np.diff(np.log(classes), prepend=np.log(1 if last == _FIRST_RANGE else last // 2))
            most = _ON_FIRST_MENU if last == _FIRST_RANGE else _ON_LATER_MENUS
            picks = among[self._menu(scores_at(classes, among), weights, most)]
            self._menus[key] = dict(zip(classes.tolist(), picks.tolist(), strict=True))
        return variant(self._resources, self._menus[key][rows], self.constraints)

    def _menu(self, scores: Counts, weights: Counts, most: int) -> Counts:
        """For each size, the number of its variant. One large loss counts for more than several small ones."""
        regrets = np.minimum(scores - scores.min(axis=0), 1)
        (numbers,) = np.nonzero(regrets.min(axis=1) < np.log(_CONTENDER))
        regrets, worth = regrets[numbers], _WORTH_COMPILING * max(len(self.facts.dots), 1)
        losses = regrets * (1 + 8 * regrets)
        menu = [int(np.argmin(losses @ weights))]
        while len(menu) < most:
            is_worth = (regrets[menu].min(axis=0) - regrets).max(axis=1) > worth
            if not is_worth.any():
                break
            menu.append(
                int(np.argmin(np.where(is_worth, np.minimum(losses, losses[menu].min(axis=0)) @ weights, np.inf)))
            )
        return numbers[menu][np.argmin(scores[numbers[menu]], axis=0)]


def _row_class(size: int) -> int:
    return max(-(-size_class(size) // _ROW_STEP), 1) * _ROW_STEP


def _row_classes(last: int) -> list[int]:
    classes = [_row_class(1 if last == _FIRST_RANGE else last // 2 + 1)]
    while classes[-1] < last:
        classes.append(_row_class(classes[-1] + 1))
    return classes
