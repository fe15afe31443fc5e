"""A pass as one partition, or as several: one result apart, or before, within and after a loop over chunks of rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tiledsl.fusion.graph.nodes import Expr, Tensor, ref, upstream
from tiledsl.fusion.graph.reductions import CUT
from tiledsl.fusion.graph.rewriting import Notes, transformed
from tiledsl.fusion.planning.chunks import HUGE, Chunk, chunked
from tiledsl.fusion.planning.costs import LAUNCH, amplification
from tiledsl.fusion.planning.partition import Partition
from tiledsl.fusion.planning.setting import Setting

_WORTH_MEMORY = 1.25
"""How much slower a plan may be that stores nothing larger than a result."""
_WORTH_ONE_LAUNCH, _BEYOND_L2 = 1.05, 96e6
_AMPLIFIED = 4
"""A kernel that loads its vectors again for each row still keeps DRAM busy below this, since L1 serves them."""


class Stage(NamedTuple):
    partition: Partition
    chunk: Chunk | None = None


class Staged(NamedTuple):
    stages: list[Stage]
    results: dict[Tensor, Tensor]
    """What fills each result."""


def _largest_apart(
    roots: Sequence[Tensor], given: Collection[Tensor], whole: Partition, refused: Collection[frozenset[Tensor]]
) -> list[Partition] | None:
    """The greedy search may fuse a large result early, and so be left storing something larger for the others."""

    def size(each: Tensor) -> int:
        return whole.setting.extent(*each.axes)

    last = max(roots, key=size, default=None)
    if not last or len(roots) < 2 or not any(x.kind == "dot" for part in whole.parts for x in part.members):
        return None
    spares_memory = any(size(each) > size(last) for each in whole.stored)
    if not spares_memory and sum(size(each) == size(last) for each in roots) > 1:
        return None
    first = Partition([each for each in roots if each is not last], given, whole.setting, refused)
    both = [first, Partition([last], {*given, *first.stored}, whole.setting, refused)]
    is_smaller = last not in first.stored and all(size(x) <= size(last) for each in both for x in each.stored)
    limit = whole.seconds * (_WORTH_MEMORY if spares_memory else 1)
    return both if is_smaller and sum(each.seconds for each in both) < limit else None


def _in_one_launch(whole: Partition) -> Partition:
    """Separate launches follow each other sooner than phases do, so one launch gains only by keeping DRAM busy."""
    setting = whole.setting
    read = {x for part in whole.parts for x in whole.loads(part) if x in setting.layouts}
    is_large = sum(setting.extent(*each.axes) * each.dtype.itemsize for each in read) > _BEYOND_L2
    if len(whole.parts) < 2 or not is_large or not setting.machine.has_warpgroups:
        return whole
    if all(amplification(x, setting) < _AMPLIFIED for each in whole.planned for x in each.kernels):
        return whole
    phases = whole.under(dataclasses.replace(setting, machine=setting.machine._replace(streams=True)))
    return phases if phases and (phases.seconds + LAUNCH) * _WORTH_ONE_LAUNCH < whole.seconds else whole


def staged(
    roots: Sequence[Tensor],
    given: Collection[Tensor],
    setting: Setting,
    notes: Notes,
    refused: Collection[frozenset[Tensor]],
    may_stream: bool,
) -> Staged:
    whole = Partition(roots, given, setting, refused)
    if apart := _largest_apart(roots, given, whole, refused):
        return Staged(list(map(Stage, apart)), {each: each for each in roots})
    stored = [each for each in whole.stored if each not in roots]
    huge = next((each for each in stored if setting.extent(*each.axes) >= HUGE), None)
    if not (huge and (chunk := chunked(roots, given, huge, setting, notes))):
        return Staged([Stage(_in_one_launch(whole) if may_stream else whole)], {each: each for each in roots})
    outside = {*whole.tensors(upstream(roots)), *given}
    inner = upstream(chunk.roots, outside.__contains__)
    needed = [
        *(x for x in inner if x in outside),
        *(chunk.views[x][0] for x in inner if x in chunk.views and x not in chunk.roots),
    ]
    early = [each for each in dict.fromkeys(needed) if each not in given and each.kind != "input"]
    sums = {x.body.attr: x for x in chunk.finished if x.attr == CUT}

    def summed(old: Tensor, _: Expr) -> Expr | None:
        return ref(sums[old], old.axes) if old in sums else None

    late = [each for each in roots if each not in chunk.finished and each not in early]
    done = transformed(late, notes, on_tensor=summed, fixed={*given, *early, *chunk.finished})
    results = {each: done[each].attr if each in late else each for each in roots}
    within = dataclasses.replace(setting, layouts={**setting.layouts, **chunk.layouts}, accumulators=chunk.totals)
    stages = [
        Stage(Partition(early, given, setting, refused)),
        Stage(Partition(chunk.roots, {*given, *early}, within, refused), chunk),
        Stage(Partition([results[each] for each in late], {*given, *early, *chunk.finished}, setting, refused)),
    ]
    return Staged(stages, results)
