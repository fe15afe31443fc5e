"""A pass as one partition, or as three: before, within and after a loop over chunks of rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tiledsl.fusion.graph.nodes import Expr, Tensor, ref, upstream
from tiledsl.fusion.graph.reductions import CUT
from tiledsl.fusion.graph.rewriting import Notes, transformed
from tiledsl.fusion.planning.chunks import HUGE, Chunk, chunked
from tiledsl.fusion.planning.partition import Partition
from tiledsl.fusion.planning.setting import Setting


class Stage(NamedTuple):
    partition: Partition
    chunk: Chunk | None = None


class Staged(NamedTuple):
    stages: list[Stage]
    results: dict[Tensor, Tensor]
    """What fills each result."""


def staged(
    roots: Sequence[Tensor],
    given: Collection[Tensor],
    setting: Setting,
    notes: Notes,
    refused: Collection[frozenset[Tensor]],
    may_chunk: bool,
) -> Staged:
    whole = Partition(roots, given, setting, refused)
    stored = whole.tensors({each for part in whole.parts for each in part.roots} - {*roots})
    huge = next((each for each in stored if setting.extent(*each.axes) >= HUGE), None) if may_chunk else None
    if not (huge and (chunk := chunked(roots, given, huge, setting, notes))):
        return Staged([Stage(whole)], {each: each for each in roots})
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
    within = dataclasses.replace(setting, layouts={**setting.layouts, **chunk.layouts})
    stages = [
        Stage(Partition(early, given, setting, refused)),
        Stage(Partition(chunk.roots, {*given, *early}, within, refused), chunk),
        Stage(Partition([results[each] for each in late], {*given, *early, *chunk.finished}, setting, refused)),
    ]
    return Staged(stages, results)
