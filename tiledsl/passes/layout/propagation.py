"""How layouts spread through a kernel, and which layouts an operation needs of its operands.

A link joins two values of which one's layout suggests the other's. Layouts spread along links breadth first: from those
that are given and from dots, then from the seeds that a search has chosen, and then from the largest tile that still
has none, which takes a coalesced layout. Constants, indices and masks take no part.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterator, Sequence

from tiledsl.ir.control_flow import joins
from tiledsl.ir.layouts import Layout
from tiledsl.ir.nodes import Block, Op, Value
from tiledsl.ir.table import is_control_flow, is_elementwise, is_global_access, is_rearrangement, is_reduction
from tiledsl.ir.types import FutureType, RefType, SharedType
from tiledsl.passes.analysis.layout_conversion import conversion, route
from tiledsl.passes.analysis.mma import TensorCores
from tiledsl.passes.analysis.ranges import RangeAnalysis
from tiledsl.passes.analysis.references import Reference, access_target
from tiledsl.passes.analysis.tensor_memory import TensorMatrix
from tiledsl.passes.layout.choices import (
    blocked,
    coalesced,
    for_broadcast,
    for_fma,
    for_index,
    joined,
    sliced,
    unsliced,
)
from tiledsl.targets import VECTOR_BYTES

Suggestion = Callable[[Layout], Layout | None]
Seed = tuple[Value, Layout]


def has_layout(value: Value) -> bool:
    return value.is_tile or isinstance(value.type, FutureType)


def _in_tensor_memory(op: Op) -> bool:
    return op.name in ("read", "write", "rescale") and op.operands[0].in_tensor_memory


def _anchor(op: Op) -> Value | None:
    """The value whose layout an operation works in, when each thread works on its own elements."""
    if _in_tensor_memory(op):
        return None
    if op.name in ("store", "write"):
        return op.operands[1] if op.operands[1].shape == op.operands[0].shape else None
    pointwise = is_elementwise(op) or is_global_access(op) or op.name in ("broadcast", "await", "ready")
    return op.results[0] if op.results and pointwise else None


def _links(op: Op) -> Iterator[tuple[Value, Value, Suggestion]]:
    def both_ways(first: Value, second: Value) -> Iterator[tuple[Value, Value, Suggestion]]:
        yield first, second, lambda layout: layout
        yield second, first, lambda layout: layout

    if is_control_flow(op):
        for sources, (result, *args) in joins(op):
            for value in (*args, *sources):
                yield from both_ways(result, value)
    elif (anchor := _anchor(op)) and has_layout(anchor):
        shape = anchor.shape
        for value in filter(has_layout, op.operands):
            if value.shape == shape:
                yield from both_ways(anchor, value)
            else:
                yield anchor, value, lambda layout, v=value: for_broadcast(layout, shape, v.shape)  # type: ignore[misc]
        for index in Reference.of(ref).gathers if (ref := access_target(op)) else ():
            yield anchor, index.value, lambda layout, i=index: for_index(layout, shape, i)  # type: ignore[misc]
            if index.value.shape == shape:
                yield index.value, anchor, lambda layout: layout
    elif is_reduction(op):
        for value in op.operands[1:] + (op.results if op.name == "scan" else []):
            yield from both_ways(op.operands[0], value)
        for result in op.results if op.name != "scan" else ():
            yield op.operands[0], result, lambda layout: layout.collapse([op.attrs["axis"]])
    elif op.name == "cluster_reduce" and op.attrs["parts"] == 1:
        yield from both_ways(op.operands[0], op.result)
    elif op.name == "take":
        yield from both_ways(op.result, op.operands[1])
    elif is_rearrangement(op) and op.name != "convert" and op.result.is_tile:
        for value in op.operands:
            yield value, op.result, lambda layout: _after_move(op, layout)
            yield op.result, value, lambda layout: _before_move(op, layout)


def _after_move(op: Op, layout: Layout) -> Layout | None:
    if op.name == "transpose":
        return layout.transpose(op.attrs["axes"])
    if op.name == "reshape":
        return layout.reshape(op.operands[0].shape, op.result.shape)
    if op.name == "slice":
        return sliced(layout, op.operands[0].shape, op.result.shape, op.attrs["steps"])
    return joined(layout, [value.shape for value in op.operands], op.attrs["axis"])


def _before_move(op: Op, layout: Layout) -> Layout | None:
    if op.name == "transpose":
        axes = op.attrs["axes"]
        return layout.transpose([axes.index(dim) for dim in range(len(axes))])
    if op.name == "concatenate" and len({value.shape for value in op.operands}) == 1:
        return sliced(layout, op.result.shape, op.operands[0].shape)
    if op.name == "slice":
        return unsliced(layout, op)
    return layout.reshape(op.result.shape, op.operands[0].shape) if op.name == "reshape" else None


def _default(value: Value, warps: int) -> Layout:
    return blocked(value.shape, warps, vector=VECTOR_BYTES // value.dtype.itemsize)


def access_layout(target: Value, warps: int, ranges: RangeAnalysis | None = None) -> Layout:
    """The layout in which to write memory when no operand has the memory's shape, and so a layout to follow."""
    return (
        coalesced(Reference.of(target, ranges), warps) if isinstance(target.type, RefType) else _default(target, warps)
    )


class Propagation:
    """For one role. The tiles in `remat` are computed in each layout that needs them.

    Those in `reloadable` have a layout, but may be computed again from small loads, in place of a conversion.
    """

    def __init__(
        self,
        body: Block,
        cores: TensorCores,
        ranges: RangeAnalysis,
        remat: Container[Value],
        reloadable: Container[Value],
    ) -> None:
        self.ranges = ranges
        self.body, self.cores, self.warps, self.remat, self._reloadable = body, cores, cores.warps, remat, reloadable
        self._links: dict[Value, list[tuple[Value, Suggestion]]] = defaultdict(list)
        self._same: dict[Value, list[Value]] = {}
        """A loop's result and its arguments are the same registers, so no conversion can come between them."""
        self.preferred: dict[Value, Layout] = {}
        self.accesses: list[tuple[Value, Reference]] = []
        values, dots, narrow = list[Value](), list[Seed](), set[Value]()
        reduced = {(op.operands[0].shape, op.attrs["axis"]) for op in body.walk() if is_reduction(op)}
        for op in body.walk():
            values += filter(has_layout, (*op.results, *(arg for region in op.regions for arg in region.args)))
            for _, targets in joins(op) if is_control_flow(op) else ():
                self._same.update(dict.fromkeys(targets, targets))
            for source, target, suggest in _links(op):
                if has_layout(source) and has_layout(target) and target not in remat:
                    self._links[source].append((target, suggest))
            if op.name == "dot_async":
                dots += [(op.result, self.dot_result(op)), *self.dot_operands(op)]
            elif _in_tensor_memory(op) and (layout := self.working_layout(op, lambda _: None)):
                tiles = [(op.result, layout)] if op.results else self.operands(op, layout, False)
                dots += [(value, wanted) for value, wanted in tiles if wanted and value.shape == op.operands[0].shape]
            elif (ref := access_target(op)) and (anchor := _anchor(op)) and anchor.is_tile:
                reference = Reference.of(ref, ranges)
                # An unaligned store's layout wins: unless it is coalesced, it writes partial sectors, which costs most.
                is_narrow = op.name == "store" and reference.contiguous_dim is not None and not reference.type.aligned
                if is_narrow or anchor not in self.preferred:
                    is_reduced = (reference.shape, reference.likely_contiguous_dim) in reduced
                    self.preferred[anchor] = coalesced(reference, self.warps, is_reduced)
                self.accesses.append((anchor, reference))
                narrow |= {anchor} if is_narrow else set()
        self._fixed: dict[Value, Layout] = {}
        self._spread([(value, value.layout) for value in values if value.layout] + dots, self._fixed)

        def priority(value: Value) -> tuple[int, ...]:
            is_accessed = value in self.preferred
            return -math.prod(value.shape), value not in narrow, not is_accessed, value.dtype.bits * is_accessed

        self._free = sorted(
            (value for value in values if value not in self._fixed and value not in remat), key=priority
        )

    def spread(self, seeds: Sequence[Seed]) -> tuple[dict[Value, Layout], list[tuple[Value, set[Value]]]]:
        """All layouts; and each tile that took a default one, with the values that follow it."""
        layouts, regions = dict(self._fixed), []
        for seed in seeds:
            self._spread([seed], layouts)
        for value in self._free:
            if value not in layouts:
                regions.append(
                    (value, self._spread([(value, self.preferred.get(value) or self.default(value))], layouts))
                )
        return layouts, regions

    def _spread(self, seeds: list[Seed], layouts: dict[Value, Layout]) -> set[Value]:
        pending, reached = deque(seeds), set[Value]()
        while pending:
            value, layout = pending.popleft()
            if value not in layouts and value not in self.remat:
                layouts.update(dict.fromkeys(same := self._same.get(value, [value]), layout))
                reached.update(same)
                near = (link for each in same for link in self._links[each])
                suggestions = ((target, suggest(layout)) for target, suggest in near if target not in layouts)
                pending += [(target, suggestion) for target, suggestion in suggestions if suggestion]
        return reached

    def default(self, value: Value) -> Layout:
        return _default(value, self.warps)

    def is_reloaded(self, value: Value, held: Layout, wanted: Layout) -> bool:
        return value in self._reloadable and route(conversion(value.shape, held, wanted)).reach != "registers"

    def dot_result(self, dot: Op) -> Layout:
        if self.cores.obstacle(dot):
            return dot.result.layout or for_fma(dot.result.shape, dot.result.dtype.itemsize, self.warps)
        return dot.result.layout or self.cores.tilings(dot)[0].accumulator

    def dot_operands(self, dot: Op) -> list[Seed]:
        """The accumulator, and `a` if that is in registers."""
        found, a = [(value, self.dot_result(dot)) for value in dot.operands[2:3]], dot.operands[0]
        if not a.is_tile or self.cores.obstacle(dot):
            return found
        options = self.cores.tilings(dot)
        tiling = next((each for each in options if each.accumulator == dot.result.layout), options[0])
        return [*found, (a, tiling.first_operand(a.shape[1]))]

    def working_layout(self, op: Op, layout_of: Callable[[Value], Layout | None]) -> Layout | None:
        if _in_tensor_memory(op):
            return TensorMatrix(op.operands[0].dtype, op.operands[0].shape).layout(self.warps)
        if op.name not in ("store", "write", "copy_async"):
            return layout_of(op.results[0]) if op.results else None
        if op.name != "copy_async" and (anchor := _anchor(op)) and anchor.is_tile and anchor not in self.remat:
            return layout_of(anchor)
        target = access_target(op) or next(v for v in op.operands if isinstance(v.type, SharedType))
        return access_layout(target, self.warps, self.ranges)

    def operands(self, op: Op, layout: Layout, is_copy: bool) -> Iterator[tuple[Value, Layout | None]]:
        """What an operation that works in `layout` needs of each tile that it reads, a gather's indices included.

        None stands for any layout. A rearrangement takes any, so it asks only of what is computed for it.
        """
        shape = (op.operands[0] if op.name in ("store", "write", "rescale", "copy_async") else op.results[0]).shape
        for number, value in enumerate(op.operands):
            if isinstance(value.type, RefType):
                yield from (
                    (index.value, for_index(layout, value.shape, index)) for index in Reference.of(value).gathers
                )
            elif not has_layout(value):
                continue
            elif is_rearrangement(op):
                is_free = value in self.remat or (is_copy and value in self._reloadable)
                yield value, _before_move(op, layout) if is_free else None
            elif op.name in ("take", "cluster_reduce"):
                yield value, layout if number else None
            else:
                yield value, for_broadcast(layout, shape, value.shape)
