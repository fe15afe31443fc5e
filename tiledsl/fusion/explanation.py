"""The text of `formula.explain`."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator

from tiledsl.diagnostics import Location
from tiledsl.fusion.emission.programs import Launch
from tiledsl.fusion.graph.nodes import Expr, Tensor, walk
from tiledsl.fusion.graph.reductions import Result, array_shape, stored_dtype
from tiledsl.fusion.graph.scalars import Values, value_of
from tiledsl.fusion.passes import Prepared
from tiledsl.fusion.planning.costs import seconds
from tiledsl.fusion.planning.loops import loops_in
from tiledsl.fusion.planning.partition import Part, Partition, Planned
from tiledsl.fusion.planning.tiling import GRID, LOOP, SPLIT, WHOLE

_NOUNS = {"map": "elementwise values", "dot": "the dot"}
_ROLES = {GRID: "grid", SPLIT: "split", LOOP: "loop", WHOLE: "whole"}
_HUGE = 1e4
"""A mask that adds less than the negative of this was meant to hide."""


def _at(place: Location | None) -> str:
    return f" at {os.path.basename(place.file)}:{place.line}" if place else ""


class _Explanation:
    def __init__(self, prepared: Prepared, values: Values) -> None:
        self._plan, self._program = prepared.plan, prepared.program
        self._values = {**values, **prepared.program.counts}

    def _named(self, source: Tensor) -> str:
        return _NOUNS.get(source.kind, f"the {source.kind}") + _at(self._plan.notes.places.get(source))

    def _size(self, size: Expr) -> int:
        return int(value_of(size, self._values))

    def lines(self) -> Iterator[str]:
        launches, plan = self._program.kernels, self._plan
        yield f"{plan.interface.name}: {len(launches)} kernel{'s' * (len(launches) != 1)}"
        if launches is not self._program.launches:
            yield "  they are the phases of one launch, so that their matrices stream from DRAM without a pause"
        yield from (f"  rewrite{_at(place)}: {text}" for place, text in plan.notes.rewrites)
        for each in launches:
            yield f"{each.name}, about {1e6 * seconds(each.kernel, each.stage.partition.setting):.0f} us"
            yield from (f"  {line}" for line in dict.fromkeys(self._kernel(each)))

    def _kernel(self, launch: Launch) -> Iterator[str]:
        kernel, names = launch.kernel, launch.written.loops
        members = [x for x in kernel.group.members if x.kind not in ("map", "input") and kernel.group.members[x].over]
        if members:
            yield f"{'fuses' if len(kernel.group.members) > 1 else 'computes'} {', '.join(map(self._named, members))}"
        roles = {word: kernel.tiling.axes(role) for role, word in _ROLES.items()}
        spelled = {word: ", ".join(f"{names[x]} < {self._size(x.size)}" for x in axes) for word, axes in roles.items()}
        yield "; ".join(f"{word} {text}" for word, text in spelled.items() if text) or "one block"
        for key, repairs in kernel.repairs.items():
            for each in repairs:
                how = "rescaled as the running" if each.rate else "recentered as the running mean of"
                source = self._named(each.source.tensor)
                yield f"online, proved by z3: {self._named(key)} is {how} {source[4:] if each.rate else source} moves"
        for loop in loops_in(kernel.steps):
            if (bounds := launch.bounds[loop]).starts or bounds.stops:
                how = "an earlier kernel finds their range" if bounds.search else "the mask gives the loop's bounds"
                yield f"skips the masked tiles of {names[loop.axis]}: {how}"
        for x in walk(*(each.body for each in kernel.group.members.values())) if kernel.group.dots else ():
            if x.op == "where" and (
                fill := next((y for y in x.args[1:] if -math.inf < (y.number or 0) < -_HUGE), None)
            ):
                yield f"advice: a mask of {fill.number:g} hides nothing exactly, so no tile is skipped: use -math.inf"
        halves = any(x.dtype.is_float and x.dtype.bits == 16 for x in kernel.group.loads)
        for dot in (each for each in kernel.group.dots if halves and each.body.args[0].dtype.bits > 16):
            yield f"advice: {self._named(dot.tensor)} is promoted, and so uses no tensor cores: convert with `.astype`"
        for target in kernel.group.stores.values():
            yield self._stored(target.attr.source, launch)

    def _stored(self, source: Tensor, launch: Launch) -> str:
        shape = ",".join(str(self._size(size)) for size in array_shape(source))
        verb = (
            "adds atomically to"
            if any(launch.kernel.group.stores[x].attr.source is source for x in launch.kernel.atomic)
            else "stores"
        )
        line = f"{verb} {self._program.arrays[source]}, {stored_dtype(source).short}[{shape}]"
        if source in self._plan.interface.results or isinstance(source.attr, Result):
            return line
        if source not in launch.part.roots:
            is_range = source.kind == "input" and source.attr[0].endswith(("first", "last"))
            return f"{line}: {'it bounds a masked loop' if is_range else 'several blocks share its reduction'}"
        partition = launch.stage.partition
        readers = [each for each in partition.parts if source in partition.loads(each)]
        reason = _reason(partition, launch.part, readers[0]) if readers else "several kernels share it"
        return f"{line}: cut after {self._named(source)}, since {reason}"


def _reason(partition: Partition, first: Part, second: Part) -> str:
    if not partition.is_acyclic((first, second), [joint := partition.merged(first, second)]):
        return "another kernel must run in between"
    fused, *apart = map(partition.plan, (joint, first, second))
    if isinstance(fused, str):
        return fused
    total = sum(each.seconds for each in apart if isinstance(each, Planned))
    return f"fusing would take about {1e6 * fused.seconds:.0f} us in place of {1e6 * total:.0f}"


def explained(prepared: Prepared, values: Values) -> str:
    return "\n".join(_Explanation(prepared, values).lines())
