"""Layouts by cost. Where the coalesced ones leave much work beyond the ideal, the largest tiles try others.

A tile starts from the best of the layouts that its accesses prefer, and climbs: it moves a factor of its lanes or warps
to another dimension, or changes how many neighbours a thread holds. That finds a rectangle for each thread in a
transpose, a strip along the shifts of a stencil, and reductions within threads.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tiledsl.integers import cdiv
from tiledsl.ir.layouts import Layout, Mode
from tiledsl.ir.nodes import KernelIR, Value
from tiledsl.ir.types import Shape
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.layout.choices import crossed, prime_factors
from tiledsl.passes.layout.costs import LayoutCosts
from tiledsl.passes.layout.propagation import Propagation, Seed

_NEAR_THE_FLOOR = 1.12
_GAIN = 0.95
"""The estimate is rough, so a search must bring it down to this share."""
_SEARCHED_TILES = 3
_MOST_TRIALS, _MOST_VISITS = 160, 12_000
"""Of layouts, and of operations over all trials, which bounds the time that a large kernel takes."""
_MAX_RANK = 6
_NEARLY_AS_LARGE = 4


class _Blocking(NamedTuple):
    """For each dimension: at most so many neighbours in a thread, then so many lanes, and then so many warps.

    The lanes and warps have one more entry, for those that hold copies.
    """

    runs: Shape
    lanes: Shape
    warps: Shape
    order: Shape
    """Of the dimensions, from the one along which lanes move fastest."""

    @staticmethod
    def of(layout: Layout, rank: int) -> _Blocking:
        lanes, warps = (
            tuple(math.prod(mode.size for mode in modes if mode.dim == dim) for dim in (*range(rank), None))
            for modes in (layout.lanes, layout.warps)
        )
        order = dict.fromkeys([*(mode.dim for mode in layout.modes() if mode.stride == 1), *reversed(range(rank))])
        return _Blocking(tuple(map(layout.run_length, range(rank))), lanes, warps, tuple(d or 0 for d in order))

    def layout(self, shape: Shape) -> Layout:
        runs, rests, lanes, warps = [], [], [], []
        for dim in self.order:
            each = cdiv(shape[dim], self.lanes[dim] * self.warps[dim])
            run = each if self.runs[dim] >= each else math.gcd(self.runs[dim], shape[dim])
            runs.append(Mode(run, dim, 1))
            lanes.append(Mode(self.lanes[dim], dim, run))
            warps.append(Mode(self.warps[dim], dim, run * self.lanes[dim]))
            rests.append(Mode(cdiv(each, run), dim, run * self.lanes[dim] * self.warps[dim]))
        return Layout((*runs, *rests), (*lanes, Mode(self.lanes[-1])), (*warps, Mode(self.warps[-1])))

    def neighbours(self, shape: Shape) -> Iterator[_Blocking]:
        dims = [dim for dim, size in enumerate(shape) if size > 1]
        for dim in dims:
            for run in 1, self.runs[dim] // 2 or 1, 2 * self.runs[dim], shape[dim]:
                yield self._replace(runs=_with(self.runs, dim, min(run, shape[dim])))
        for source, target in itertools.permutations([*dims, -1], 2):
            lanes, warps = (_moved(counts, source, target) for counts in (self.lanes, self.warps))
            yield from (self._replace(lanes=each) for each in lanes if target >= 0 and each[target] < 2 * shape[target])
            yield from (self._replace(warps=each) for each in warps if target >= 0 and each[target] < 2 * shape[target])
            back = _moved(self.warps, target, source)
            yield from (self._replace(lanes=x, warps=y) for x, y in zip(lanes, back, strict=False))


def _with(numbers: Shape, place: int, number: int) -> Shape:
    place %= len(numbers)
    return (*numbers[:place], number, *numbers[place + 1 :])


def _moved(counts: Shape, source: int, target: int) -> list[Shape]:
    """With one factor moved, and with all."""
    factors = (
        dict.fromkeys([*itertools.islice(prime_factors(counts[source]), 1), counts[source]])
        if counts[source] > 1
        else ()
    )
    return [_with(_with(counts, source, counts[source] // n), target, counts[target] * n) for n in factors]


def best_layouts(kernel: KernelIR, propagation: Propagation, uses: Uses) -> dict[Value, Layout]:
    layouts, regions = propagation.spread([])
    if not any(math.prod(root.shape) > 1 for root, _ in regions):
        return layouts
    search = _Search(LayoutCosts(kernel, propagation, uses), layouts)
    is_coalesced = regions[0][0] in propagation.preferred
    if is_coalesced and search.cost < _NEAR_THE_FLOOR * search.costs.floor:
        return layouts
    first = search.cost
    for _ in range(_SEARCHED_TILES):
        if regions := propagation.spread(search.seeds)[1]:
            search.improve(*regions[0])
    return search.layouts if search.cost < _GAIN * first else layouts


class _Search:
    def __init__(self, costs: LayoutCosts, layouts: dict[Value, Layout]) -> None:
        self.costs, self.propagation, self.layouts, self.cost = costs, costs.propagation, layouts, costs.of(layouts)
        self.seeds: list[Seed] = []
        self.trials = min(_MOST_TRIALS, _MOST_VISITS // max(len(costs.ops), 1))
        self.tried: set[Seed] = set()

    def improve(self, root: Value, region: set[Value]) -> None:
        """Settle the layout from which one region of the kernel takes its own."""
        best = self._best((root, self.layouts[root]), list(self._starts(root, region)))
        while len(shape := best[0].shape) <= _MAX_RANK:
            near = _Blocking.of(best[1], len(shape)).neighbours(shape)
            if (better := self._best(best, [(best[0], each.layout(shape)) for each in near])) is best:
                break
            best = better
        self.seeds.append(best)

    def _starts(self, root: Value, region: set[Value]) -> Iterator[Seed]:
        for tile, reference in self.propagation.accesses:
            if tile in region and _NEARLY_AS_LARGE * math.prod(tile.shape) >= math.prod(root.shape):
                yield tile, self.propagation.preferred[tile]
                layout, dim = self.layouts[tile], reference.contiguous_dim
                other = next((mode.dim for mode in layout.lanes if mode.dim is not None), dim)
                if dim is not None and other is not None and other != dim:
                    yield (
                        tile,
                        crossed(tile.shape, self.costs.warps, {other: layout.run_length(other), dim: reference.vector}),
                    )

    def _best(self, best: Seed, candidates: list[Seed]) -> Seed:
        self.tried.add(best)
        least = 0.99 * self.cost
        for seed in candidates:
            if (
                seed in self.tried
                or self.trials <= 0
                or seed[1].register_count * 16 * self.costs.warps > max(math.prod(seed[0].shape), 16 * self.costs.warps)
            ):
                continue
            self.tried.add(seed)
            self.trials -= 1
            if (cost := self.costs.of(layouts := self.propagation.spread([*self.seeds, seed])[0])) < least:
                best, least, self.cost, self.layouts = seed, cost, cost, layouts
        return best
