"""Register layout inference: propagate layouts from dots and memory accesses, and convert only where two disagree.

    x = await(dot_async(a, b))           x, y: the MMA's accumulator layout L
    y = await(dot_async(c, d))     =>    mask: computed in L
    z = where(mask, x + y.T, 0)          z = where(mask, x + convert(y.T), 0), in L

A link joins two values of which one's layout suggests the other's. Layouts spread along links breadth first: from those
that are given and from dots, then from the largest tile that still has none, which takes a coalesced layout. Constants,
indices and masks take no part. They are rematerialized in each layout that needs them, which is cheaper than a
conversion through shuffles or shared memory. Where that leaves an access uncoalesced, as in a transpose, the tile gets
a layout that is contiguous along both dimensions.
"""

from __future__ import annotations

import math
from collections import ChainMap, defaultdict, deque
from collections.abc import Callable, Iterator

from tiledsl.ir.control_flow import joins
from tiledsl.ir.layouts import Layout
from tiledsl.ir.nodes import Block, KernelIR, Op, Value, carried
from tiledsl.ir.table import (
    is_control_flow,
    is_elementwise,
    is_global_access,
    is_loop,
    is_rearrangement,
    is_reduction,
    is_reference,
)
from tiledsl.ir.types import FutureType, RefType, SharedType
from tiledsl.passes.analysis.mma import TensorCores
from tiledsl.passes.analysis.references import Reference, access_target
from tiledsl.passes.analysis.rematerialization import rematerializable
from tiledsl.passes.canonical.dce import dce
from tiledsl.passes.layout.choices import (
    blocked,
    coalesced,
    contiguous_elements,
    crossed,
    for_broadcast,
    for_index,
    joined,
    sliced,
)
from tiledsl.passes.rewrite import Rewriter
from tiledsl.targets import VECTOR_BYTES, Target

Suggestion = Callable[[Layout], Layout | None]


def infer_register_layouts(kernel: KernelIR, target: Target) -> KernelIR:
    rewriter = _AssignLayouts(kernel, target)
    result = rewriter.run()
    return dce(result) if rewriter.changed else kernel


def has_layout(value: Value) -> bool:
    return value.is_tile or isinstance(value.type, FutureType)


def _anchor(op: Op) -> Value | None:
    """The value whose layout an operation works in, when each thread works on its own elements."""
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
        return sliced(layout, op)
    return joined(layout, [value.shape for value in op.operands], op.attrs["axis"])


def _before_move(op: Op, layout: Layout) -> Layout | None:
    if op.name == "transpose":
        axes = op.attrs["axes"]
        return layout.transpose([axes.index(dim) for dim in range(len(axes))])
    return layout.reshape(op.result.shape, op.operands[0].shape) if op.name == "reshape" else None


def _default(value: Value, warps: int) -> Layout:
    return blocked(value.shape, warps, vector=VECTOR_BYTES // value.dtype.itemsize)


def _dot_layouts(dot: Op, cores: TensorCores) -> tuple[Layout, Layout | None]:
    """Of the result, and of `a` if that is in registers."""
    if cores.obstacle(dot):
        return dot.result.layout or blocked(dot.result.shape, cores.warps, vector=4), None
    options = cores.tilings(dot)
    tiling = next((each for each in options if each.accumulator == dot.result.layout), options[0])
    return dot.result.layout or tiling.accumulator, tiling.first_operand(dot.operands[0].shape[1])


def _propagate(body: Block, cores: TensorCores, remat: set[Value]) -> dict[Value, Layout]:
    links: dict[Value, list[tuple[Value, Suggestion]]] = defaultdict(list)
    same: dict[Value, list[Value]] = {}
    """A loop's result and its arguments are the same registers, so no conversion can come between them."""
    warps = cores.warps
    values: list[Value] = []
    dots: list[tuple[Value, Layout]] = []
    preferred: dict[Value, Layout] = {}
    narrow: set[Value] = set()
    accesses: list[tuple[Value, Reference]] = []
    reduced = {(op.operands[0].shape, op.attrs["axis"]) for op in body.walk() if is_reduction(op)}
    for op in body.walk():
        values += filter(has_layout, (*op.results, *(arg for region in op.regions for arg in region.args)))
        for _, targets in joins(op) if is_control_flow(op) else ():
            same.update(dict.fromkeys(targets, targets))
        for source, target, suggest in _links(op):
            if has_layout(source) and has_layout(target):
                links[source].append((target, suggest))
        if op.name == "dot_async":
            result, first = _dot_layouts(op, cores)
            dots += [(value, result) for value in (op.result, *op.operands[2:])]
            dots += [(op.operands[0], first)] if first and op.operands[0].is_tile else []
        elif (ref := access_target(op)) and (anchor := _anchor(op)) and anchor.is_tile:
            reference = Reference.of(ref)
            # An unaligned store's layout wins: unless it is coalesced, it writes partial sectors, which costs most.
            is_narrow = op.name == "store" and reference.contiguous_dim is not None and not reference.type.aligned
            if is_narrow or anchor not in preferred:
                is_reduced = (reference.shape, reference.likely_contiguous_dim) in reduced
                preferred[anchor] = coalesced(reference, warps, is_reduced)
            accesses.append((anchor, reference))
            narrow |= {anchor} if is_narrow else set()
    layouts: dict[Value, Layout] = {}

    def spread(seeds: list[tuple[Value, Layout]]) -> None:
        pending = deque(seeds)
        while pending:
            value, layout = pending.popleft()
            if value not in layouts and value not in remat:
                layouts.update(dict.fromkeys(same.get(value, [value]), layout))
                near = (link for each in same.get(value, [value]) for link in links[each])
                suggestions = ((target, suggest(layout)) for target, suggest in near if target not in layouts)
                pending += [(target, suggestion) for target, suggestion in suggestions if suggestion]

    spread([(value, value.layout) for value in values if value.layout] + dots)
    for value in sorted(
        values,
        key=lambda v: (-math.prod(v.shape), v not in narrow, v not in preferred, v.dtype.bits * (v in preferred)),
    ):
        if value not in layouts and value not in remat:
            before = set(layouts)
            spread([(value, preferred.get(value) or _default(value, warps))])
            reached = [each for each in accesses if each[0] in layouts and each[0] not in before]
            if seed := _for_both_directions(reached, layouts, warps):
                for each in layouts.keys() - before:
                    del layouts[each]
                spread([seed])
                spread([(value, preferred.get(value) or _default(value, warps))])
    return layouts


def _for_both_directions(
    accesses: list[tuple[Value, Reference]], layouts: dict[Value, Layout], warps: int
) -> tuple[Value, Layout] | None:
    """If one layout leaves an access of its largest tiles uncoalesced, that tile and a layout that suits both."""
    largest = max((math.prod(tile.shape) for tile, _ in accesses), default=0)
    for tile, reference in accesses:
        layout, dim = layouts[tile], reference.contiguous_dim
        if dim is None or math.prod(tile.shape) < largest or tile.shape[dim] * tile.dtype.itemsize < 2 * VECTOR_BYTES:
            continue
        other = next((mode.dim for mode in layout.lanes if mode.dim is not None), dim)
        if other != dim and contiguous_elements(layout, dim) * tile.dtype.itemsize < 2 * VECTOR_BYTES:
            return tile, crossed(tile.shape, warps, {other: layout.run_length(other), dim: reference.vector})
    return None


class _AssignLayouts(Rewriter):
    def __init__(self, kernel: KernelIR, target: Target) -> None:
        super().__init__(kernel)
        self.remat = {value for value in rematerializable(kernel.body) if not value.layout}
        self.layouts: dict[Value, Layout] = {}
        self.made: ChainMap[tuple[Value, Layout], Value] = ChainMap()
        self.warps, self.cores = 1, TensorCores(Block(), 1, target)
        self.changed = False

    def need(self, value: Value, layout: Layout | None) -> Value:
        """The new form of `value` in `layout`, or in any layout."""
        if not has_layout(value):
            return self.get(value)
        if value not in self.remat and layout in (None, self.get(value).layout):
            return self.get(value)
        self.changed = True
        layout = layout or _default(value, self.warps)
        if value in self.remat:
            return self._rematerialize(value, layout)
        if (value, layout) not in self.made:
            self.made[value, layout] = self._convert(self.get(value), layout)
        return self.made[value, layout]

    def _rematerialize(self, value: Value, layout: Layout) -> Value:
        assert value.op
        if (value, layout) not in self.made:
            location = self.builder.location
            operands = self._operands(value.op, layout)
            self.builder.location = value.op.location
            new = self.made[value, layout] = self.builder.op(value.op.name, operands, value.op.attrs).result
            new.name, new.layout, self.builder.location = value.name, layout, location
        return self.made[value, layout]

    def _convert(self, value: Value, layout: Layout) -> Value:
        if isinstance(value.type, FutureType):
            tile = self.builder.emit("await", value)
            tile.layout = value.layout
            result = self.builder.emit("ready", self._convert(tile, layout))
        else:
            result = self.builder.emit("convert", value)
        result.name, result.layout = value.name, layout
        return result

    def _reference(self, ref: Value, layout: Layout) -> Value:
        assert ref.op
        reference = Reference.of(ref)
        if not reference.gathers:
            return self.get(ref)
        indices = [
            self.need(index.value, for_index(layout, ref.shape, index) if index.value.is_tile else None)
            for index in reference.indices
        ]
        return self.builder.emit(ref.op.name, self.get(reference.array), *indices)

    def _operands(self, op: Op, layout: Layout) -> list[Value]:
        """The operands of an operation that works in `layout`."""
        if is_rearrangement(op):  # It takes any layout, so only a rematerialized operand is asked for the best one.
            return [self.need(v, _before_move(op, layout) if v in self.remat else None) for v in op.operands]
        if op.name in ("take", "cluster_reduce"):
            return [self.need(op.operands[0], None), *(self.need(value, layout) for value in op.operands[1:])]
        shape = (op.operands[0] if op.name in ("store", "write", "copy_async") else op.results[0]).shape
        return [
            self._reference(value, layout)
            if isinstance(value.type, RefType)
            else self.need(value, for_broadcast(layout, shape, value.shape) if has_layout(value) else None)
            for value in op.operands
        ]

    def _region(self, block: Block, yielded: list[Value]) -> Block:
        self.made = self.made.new_child()
        with self.new_region(block.args) as new:
            for arg, old in zip(new.args, block.args, strict=True):
                arg.layout = self.layouts.get(old)
            self.inline(block)
            new.yields = [self.need(v, self.layouts.get(r)) for v, r in zip(block.yields, yielded, strict=True)]
        self.made = self.made.parents
        return new

    def visit(self, op: Op) -> None:
        if op.name == "role":
            self.warps, self.cores = op.attrs["warps"], TensorCores.of(op, self.cores.target)
            self.layouts = _propagate(op.regions[0], self.cores, self.remat)
            self.changed |= any(not value.layout for value in self.layouts)
        if op.results and op.results[0] in self.remat:
            self.changed = True
            return
        if is_reference(op) and Reference.of(op.result).gathers:
            return
        layouts = [self.layouts.get(result) for result in op.results]
        regions = None
        if is_control_flow(op):
            initial = zip(carried(op), layouts, strict=True) if is_loop(op) else ()
            operands = [self.need(value, layout) for value, layout in initial]
            operands[:0] = map(self.get, op.operands[: len(op.operands) - len(operands)])
            is_condition = [op.name == "while" and region is op.regions[0] for region in op.regions]
            regions = [
                self._region(r, r.yields if c else op.results) for r, c in zip(op.regions, is_condition, strict=True)
            ]
        elif is_reduction(op):
            first = self.need(op.operands[0], None)
            operands = [self.need(value, first.layout) for value in op.operands]
            assert first.layout
            layouts = [first.layout.collapse([] if op.name == "scan" else [op.attrs["axis"]])] * len(layouts)
        elif op.name == "dot_async":
            result, first_layout = _dot_layouts(op, self.cores)
            operands = [
                self.need(v, layout) for v, layout in zip(op.operands, (first_layout, None, result), strict=False)
            ]
            layouts = [result]
        elif op.name == "await":
            operands = [self.get(op.operands[0])]
            layouts = [operands[0].layout] * len(layouts)
        elif layout := self._working_layout(op):
            operands = self._operands(op, layout)
        else:
            operands = [self.need(value, None) for value in op.operands]
        for old, new, layout in zip(op.results, self.copy(op, operands, regions).results, layouts, strict=True):
            new.layout = layout
            if old.layout:
                self.values[old] = self.need(old, old.layout)

    def _working_layout(self, op: Op) -> Layout | None:
        if op.name not in ("store", "write", "copy_async"):
            return self.layouts.get(op.results[0]) if op.results else None
        ref = access_target(op)
        if op.name != "copy_async" and (anchor := _anchor(op)) and anchor.is_tile and anchor not in self.remat:
            return self.get(anchor).layout
        return access_layout(ref or next(v for v in op.operands if isinstance(v.type, SharedType)), self.warps)


def access_layout(target: Value, warps: int) -> Layout:
    """The layout in which to write memory when no operand has the memory's shape, and so a layout to follow."""
    return coalesced(Reference.of(target), warps) if isinstance(target.type, RefType) else _default(target, warps)
