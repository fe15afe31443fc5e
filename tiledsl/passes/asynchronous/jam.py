"""Unroll-and-jam on the grid: a block takes two neighbouring iterations at once, which load their common operands once.

    for m in grid(count):                       for i in grid(cdiv(count, 2)):
        for n in range(stop(m)):                    for n in range(stop(2i)):
            work(m, load(k[n]))           =>            keys = load(k[n]); work(2i, keys); work(2i + 1, keys)
        store(out[m])                               for the rest of range(stop(2i + 1)): work(2i + 1, load(k[n]))
                                                    store(out[2i]); store(out[2i + 1])

Each gets a compute role of its own, so one's arithmetic overlaps the other's dots, as in FlashAttention-4. If the count
is odd, the last iteration lies past the end. So every write must be one that then falls outside its array or span.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tiledsl.ir.control_flow import controls
from tiledsl.ir.nodes import Block, KernelIR, Op, Value, carried, carried_args
from tiledsl.ir.table import has_effect, is_control_flow, is_mma, writes_global
from tiledsl.passes.analysis.alias import unordered_writes
from tiledsl.passes.analysis.def_use import Uses, position_sources
from tiledsl.passes.analysis.ranges import FAR, RangeAnalysis
from tiledsl.passes.analysis.references import Reference
from tiledsl.passes.asynchronous.swap_ab import parts_of, untransposed
from tiledsl.passes.canonical.canonicalize import clean_up
from tiledsl.passes.rewrite import Rewriter, like


def _grid(kernel: KernelIR) -> Op | None:
    return next((op for op in kernel.body.ops if op.name == "grid"), None)


def sharing_axis(kernel: KernelIR) -> int | None:
    """The last grid axis along which a serial kernel's dots load the same second operands."""
    grid, uses = _grid(kernel), Uses(kernel)
    loads = [
        part.made_by("load")
        for op in kernel.body.walk()
        if is_mma(op)
        for part in parts_of(untransposed(op.operands[1])[0])
    ]
    if not grid or not all(loads):
        return None
    moving = set[Value]().union(*(position_sources(load.operands[0], uses) for load in loads if load))
    return next(
        (axis for axis in reversed(range(len(controls(grid)))) if grid.regions[0].args[axis] not in moving), None
    )


def can_jam(kernel: KernelIR) -> bool:
    axis, grid, uses, ranges = sharing_axis(kernel), _grid(kernel), Uses(kernel), RangeAnalysis(kernel)
    if axis is None or not grid or not (count := grid.operands[axis].made_by("cdiv")) or not count.operands[1].constant:
        return False
    index, (end, size) = grid.regions[0].args[axis], count.operands
    moving, unordered = uses.dependents([index]), unordered_writes(kernel, ranges, uses)

    def falls_outside(write: Op) -> bool:
        reference = Reference.of(write.operands[0])
        for each, extent in zip(reference.indices, reference.type.shape, strict=True):
            form = ranges.affine(each.start) if each.span else None
            is_bounded = each.stop is end or (not reference.array.op and kernel.sizes.get(str(extent)) is end)
            if form and (form.constant, dict(form.terms)) == (0, {index: size.constant}) and is_bounded:
                return True
        return False

    def never_falls(value: Value) -> bool:
        op = value.op
        if value is index or value not in moving:
            return True
        if not op or not ranges.of(value).inside(-FAR, FAR):
            return False
        is_scaled = op.name in ("mul", "floordiv", "cdiv") and (op.operands[1].constant or 0) > 0
        is_moved = op.name in ("sub", "where") and op.operands[op.name == "sub"] not in moving
        return (is_scaled or is_moved or op.name in ("add", "minimum", "maximum")) and all(
            map(never_falls, op.operands)
        )

    for op in grid.regions[0].walk():
        if has_effect(op) and not (writes_global(op) and op in unordered and falls_outside(op)):
            return False
        if is_control_flow(op) and not moving.isdisjoint(controls(op)):
            is_ramp = op.name == "for" and op.operands[0] not in moving and (op.operands[2].constant or 0) > 0
            if op.name == "while" or (any(map(is_mma, op.walk())) and not (is_ramp and never_falls(op.operands[1]))):
                return False
    return True


def jam(kernel: KernelIR) -> KernelIR:
    return clean_up(_Jam(kernel).run()) if can_jam(kernel) else kernel


class _Jam(Rewriter):
    def __init__(self, kernel: KernelIR) -> None:
        super().__init__(kernel)
        self.axis, grid = sharing_axis(kernel) or 0, _grid(kernel)
        assert grid
        index = grid.regions[0].args[self.axis]
        steps = {op.regions[0].args[0] for op in grid.walk() if op.name == "for" and any(map(is_mma, op.walk()))}
        self.uneven, self.own = self.uses.dependents([index]), self.uses.dependents([index], sparing=steps)
        """What differs between the two, with and without the indices of the loops that they share."""

    def visit(self, op: Op) -> None:
        if op.name != "grid":
            self.copy(op)
            return
        builder, axis, (body,) = self.builder, self.axis, op.regions
        counts = [self.get(count) for count in op.operands]
        counts[axis] = builder.emit("cdiv", counts[axis], builder.constant(2))
        with self.new_region(body.args) as new:
            copies = [Rewriter(self.kernel) for _ in range(2)]
            for number, copy in enumerate(copies):
                copy.builder, copy.values = builder, dict(self.values)
                first = builder.emit("mul", new.args[axis], builder.constant(2))
                copy.values[body.args[axis]] = builder.emit("add", first, builder.constant(number))
            self._both(body, copies)
        self.copy(op, counts, [new])

    def _both(self, block: Block, copies: Sequence[Rewriter]) -> list[Value]:
        """Emit straight code whole for each copy in turn, for CSE to merge. Returns what both yield."""

        def is_joint(op: Op) -> bool:
            return op.name in ("for", "if") and any(map(is_mma, op.walk()))

        for joint, group in itertools.groupby(block.ops, is_joint):
            ops = list(group)
            for op in ops if joint else ():
                self._joint(op, copies)
            if not joint:
                common = [op for op in ops if op.name == "load" and op.result not in self.own]
                copies[0].inline(Block(ops=ops))
                copies[1].values |= {op.result: copies[0].get(op.result) for op in common}
                copies[1].inline(Block(ops=[op for op in ops if op not in common]))
        return [copy.get(value) for copy in copies for value in block.yields]

    def _joint(self, op: Op, copies: Sequence[Rewriter]) -> None:
        builder, regions, (first, second), count = self.builder, [], copies, len(op.results)
        for region in op.regions:
            args = carried_args(op, region) if op.name == "for" else []
            with builder.inside(Block([*map(like, region.args), *map(like, args)])) as new:
                first.bind(region.args, new.args[: len(region.args)])
                second.bind(region.args, [*new.args[:1], *new.args[len(region.args) :]])
                new.yields = self._both(region, copies)
            regions.append(new)
        initial = [copy.get(value) for copy in copies for value in carried(op)] if op.name == "for" else []
        builder.location, bounds = op.location, [first.get(value) for value in controls(op)]
        results = builder.op(op.name, bounds + initial, op.attrs, regions).results
        for result, old in zip(results, op.results * 2, strict=True):
            result.name = old.name
        first.bind(op.results, results[:count])
        second.bind(op.results, results[count:])
        if op.name == "for" and op.operands[1] in self.uneven:
            start, stop, step = bounds
            trips = builder.emit("cdiv", builder.emit("sub", builder.emit("maximum", stop, start), start), step)
            reached = builder.emit("add", start, builder.emit("mul", trips, step))
            second.copy(op, [reached, second.get(op.operands[1]), step, *results[count:]])
