"""Register layout inference: propagate layouts from dots and memory accesses, and convert only where two disagree.

    x = await(dot_async(a, b))           x, y: the MMA's accumulator layout L
    y = await(dot_async(c, d))     =>    mask: computed in L
    z = where(mask, x + y.T, 0)          z = where(mask, x + convert(y.T), 0), in L

`propagation.py` spreads the layouts, and `search.py` picks those that no dot decides. Constants, indices and masks are
rematerialized in each layout that needs them, and small loads are repeated, which is cheaper than a conversion through
shuffles or shared memory.
"""

from __future__ import annotations

from collections import ChainMap, defaultdict

from tiledsl.ir.layouts import Layout
from tiledsl.ir.nodes import Block, KernelIR, Op, Value, carried
from tiledsl.ir.table import is_control_flow, is_loop, is_reduction, is_reference
from tiledsl.ir.types import FutureType, RefType
from tiledsl.passes.analysis.mma import TensorCores
from tiledsl.passes.analysis.references import Reference
from tiledsl.passes.analysis.rematerialization import rematerializable
from tiledsl.passes.canonical.dce import dce
from tiledsl.passes.layout.propagation import Propagation, has_layout
from tiledsl.passes.layout.search import best_layouts
from tiledsl.passes.rewrite import Rewriter
from tiledsl.targets import Target

_COSTLY = ("floordiv", "mod", "cdiv", "load")


def infer_register_layouts(kernel: KernelIR, target: Target) -> KernelIR:
    rewriter = _AssignLayouts(kernel, target)
    result = rewriter.run()
    return dce(result) if rewriter.changed else kernel


class _AssignLayouts(Rewriter):
    def __init__(self, kernel: KernelIR, target: Target) -> None:
        super().__init__(kernel)
        self.remat = {value for value in rematerializable(kernel.body) if not value.layout}
        self.layouts: dict[Value, Layout] = {}
        self.made: ChainMap[tuple[Value, Layout], Value] = ChainMap()
        self.blocks: list[Block] = []
        self.depths: dict[Block, int] = defaultdict(int)
        """The new blocks that are open, from the role's inwards, and the place among them of each old block."""
        self.target = target
        self.reloadable = {value for value in rematerializable(kernel.body, self.written) if not value.layout}
        self.propagation = Propagation(Block(), TensorCores(Block(), 1, target), self.ranges, (), ())
        self.changed = False

    def need(self, value: Value, layout: Layout | None) -> Value:
        """The new form of `value` in `layout`, or in any layout."""
        if not has_layout(value):
            return self.get(value)
        if value not in self.remat and layout in (None, self.get(value).layout):
            return self.get(value)
        self.changed = True
        layout = layout or self.propagation.default(value)
        if value in self.remat or self.propagation.is_reloaded(value, self.get(value).layout or layout, layout):
            return self._rematerialize(value, layout)
        if (value, layout) not in self.made:
            self.made[value, layout] = self._convert(self.get(value), layout)
        return self.made[value, layout]

    def _rematerialize(self, value: Value, layout: Layout) -> Value:
        """Where it is needed, but a division or a load stays out of the loops that it was not written in."""
        assert value.op
        depth = self.depths[self.uses.block[value]] if value.op.name in _COSTLY else len(self.blocks) - 1
        if (value, layout) not in self.made and depth < len(self.blocks) - 1:
            inner, blocks = self.made, self.blocks
            self.made, self.blocks = ChainMap(*inner.maps[-depth - 2 :]), blocks[: depth + 1]
            with self.builder.inside(blocks[depth]):
                self._rematerialize(value, layout)
            self.made, self.blocks = inner, blocks
        if (value, layout) not in self.made:
            location = self.builder.location
            operands = self._operands(value.op, layout, is_copy=True)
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

    def _operands(self, op: Op, layout: Layout, is_copy: bool = False) -> list[Value]:
        """The operands of an operation that works in `layout`."""
        tiles = (self.need(*each) for each in self.propagation.operands(op, layout, is_copy))

        def operand(value: Value) -> Value:
            if isinstance(value.type, RefType) and value.op and Reference.of(value).gathers:
                return self.builder.emit(value.op.name, *map(operand, value.op.operands))
            return next(tiles) if has_layout(value) else self.get(value)

        return list(map(operand, op.operands))

    def _region(self, block: Block, yielded: list[Value]) -> Block:
        self.made, self.depths[block] = self.made.new_child(), len(self.blocks)
        with self.new_region(block.args) as new:
            self.blocks.append(new)
            for arg, old in zip(new.args, block.args, strict=True):
                arg.layout = self.layouts.get(old)
            self.inline(block)
            new.yields = [self.need(v, self.layouts.get(r)) for v, r in zip(block.yields, yielded, strict=True)]
        self.made, self.blocks = self.made.parents, self.blocks[:-1]
        return new

    def visit(self, op: Op) -> None:
        if op.name == "role":
            cores = TensorCores.of(op, self.target)
            self.propagation = Propagation(op.regions[0], cores, self.ranges, self.remat, self.reloadable)
            self.layouts = best_layouts(self.kernel, self.propagation, self.uses)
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
            wanted = dict(self.propagation.dot_operands(op))
            operands, layouts = [self.need(v, wanted.get(v)) for v in op.operands], [self.propagation.dot_result(op)]
        elif op.name == "await":
            operands = [self.get(op.operands[0])]
            layouts = [operands[0].layout] * len(layouts)
        elif layout := self.propagation.working_layout(
            op, lambda v: self.get(v).layout if v in self.values else self.layouts.get(v)
        ):
            operands = self._operands(op, layout)
            layouts = [layout] if op.name == "read" and op.operands[0].in_tensor_memory else layouts
        else:
            operands = [self.need(value, None) for value in op.operands]
        for old, new, layout in zip(op.results, self.copy(op, operands, regions).results, layouts, strict=True):
            new.layout = layout
            if old.layout:
                self.values[old] = self.need(old, old.layout)
