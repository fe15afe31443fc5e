"""The pipeline expander: software-pipeline a loop, so that the stages of several iterations overlap.

    for i in range(n):           if n >= 1:
        stage0(i)                    stage0(0)                       # prologue
        stage1(i)         =>         for i in range(1, n):           # steady state
                                         stage0(i); stage1(i - 1)
                                     stage1(n - 1)                   # epilogue

With stages 0 to S, step T runs stage s of iteration T - s. The first S steps and the last S are peeled rather than
predicated, because ptxas serialises a wgmma that has a branch around it. A loop of fewer than S iterations runs as it
was written. A node in a negative stage only starts loads, so it is guarded instead of peeled.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tiledsl.ir.nodes import Block, KernelIR, Op, Value, carried, carried_args
from tiledsl.ir.types import CARRIABLE
from tiledsl.passes.analysis.ranges import MAX_TRIP_COUNT
from tiledsl.passes.canonical.canonicalize import clean_up
from tiledsl.passes.rewrite import Rewriter, like


@dataclass(frozen=True)
class Step:
    """Operations that stay together, and their stage."""

    ops: Sequence[Op]
    stage: int


def expand_pipelines(kernel: KernelIR, orders: Mapping[Op, Sequence[Step]], depths: Mapping[str, int]) -> KernelIR:
    return clean_up(_ExpandPipelines(kernel, orders, depths).run())


class _ExpandPipelines(Rewriter):
    def __init__(self, kernel: KernelIR, orders: Mapping[Op, Sequence[Step]], depths: Mapping[str, int]) -> None:
        super().__init__(kernel)
        self.orders, self.depths = orders, depths

    def visit(self, op: Op) -> None:
        if op.name == "pipeline":
            self.copy(op, depth=self.depths[op.attrs["name"]])
        elif op in self.orders:
            self.bind(op.results, _Loop(self, op, self.orders[op]).emit())
        else:
            self.copy(op)


class _Frame(Rewriter):
    """Straight-line code that mixes iterations. They are counted from the one whose index is `base`."""

    def __init__(self, loop: _Loop, base: Value, known: Mapping[tuple[Value, int], Value]) -> None:
        super().__init__(loop.outer.kernel)
        self.loop, self.base, self.builder = loop, base, loop.builder
        self.known = ChainMap(dict(known))
        self.iteration = 0

    def get(self, value: Value) -> Value:
        return self.values[value] if value in self.values else self.lookup(value, self.iteration)

    def index(self, iteration: int) -> Value:
        return self.builder.emit("add", self.base, self.builder.constant(iteration * self.loop.step))

    def lookup(self, value: Value, iteration: int) -> Value:
        loop = self.loop
        if value not in loop.defined:
            return loop.outer.get(value)
        if (value, iteration) not in self.known:
            if value in loop.previous:
                return self.lookup(loop.previous[value], iteration - 1)
            if value.op:
                assert value.op not in loop.scheduled, f"{value} is needed before it is computed"
                self._clone(value.op, iteration)
            else:
                self.known[value, iteration] = self.index(iteration)
        return self.known[value, iteration]

    def _clone(self, op: Op, iteration: int) -> None:
        for value in op.uses():
            if value in self.loop.defined:
                self.lookup(value, iteration)
        saved = self.iteration, self.values, self.builder.location
        self.iteration, self.values = iteration, {}
        results = self.copy(op).results
        self.known.update({(old, iteration): new for old, new in zip(op.results, results, strict=True)})
        self.iteration, self.values, self.builder.location = saved

    def step(self, time: int, first: int | None = None, end: int | None = None) -> None:
        """Emit one step, leaving out iterations before `first` and from `end` on."""
        for node in self.loop.order:
            iteration = time - node.stage
            if (first is not None and iteration < first) or (end is not None and iteration >= end):
                continue
            if node.stage >= 0:
                for op in node.ops:
                    self._clone(op, iteration)
                continue
            exists = self.loop.reaches(self.index(iteration))
            self.known = self.known.new_child()
            with self.builder.inside(Block()) as guarded:
                for op in node.ops:
                    self._clone(op, iteration)
            self.known = self.known.parents
            self.builder.op("if", [exists], regions=[guarded, Block()])


class _Loop:
    def __init__(self, outer: Rewriter, op: Op, order: Sequence[Step]) -> None:
        self.outer, self.builder, self.op, self.order, self.body = outer, outer.builder, op, order, op.regions[0]
        self.start, self.stop = map(outer.get, op.operands[:2])
        self.step = int(op.operands[2].constant or 0)
        self.previous = dict(zip(carried_args(op, self.body), self.body.yields, strict=True))
        self.defined = {*self.body.args, *(result for inner in self.body.ops for result in inner.results)}
        self.scheduled = {inner for node in order for inner in node.ops}
        self.last = max(0, *(node.stage for node in order))

    def reaches(self, index: Value) -> Value:
        return self.builder.emit("lt" if self.step > 0 else "gt", index, self.stop)

    def emit(self) -> list[Value]:
        builder, initial = self.builder, [self.outer.get(value) for value in carried(self.op)]
        if not self.last:
            return self._pipelined(initial)
        enough = self.reaches(builder.emit("add", self.start, builder.constant((self.last - 1) * self.step)))
        with builder.inside(Block()) as long:
            long.yields = self._pipelined(initial)
        with builder.inside(Block()) as short:
            short.yields = self.outer.copy(self.op).results if self.last > 1 else initial
        return self._like(builder.op("if", [enough], regions=[long, short]).results, self.op.results)

    def _like(self, values: list[Value], models: Sequence[Value]) -> list[Value]:
        for value, model in zip(values, models, strict=True):
            value.name, value.layout = model.name, model.layout
        return values

    def _pipelined(self, initial: list[Value]) -> list[Value]:
        builder, last = self.builder, self.last
        prologue = _Frame(
            self, self.start, {(arg, 0): value for arg, value in zip(self.previous, initial, strict=True)}
        )
        for time in range(min(0, *(node.stage for node in self.order)), last):
            prologue.step(time, first=0)
        # Everything that could cross from one step to the next is carried, and DCE drops what does not.
        keys = [(arg, -last) for arg in self.previous] + [
            (result, -lag)
            for node in self.order
            for op in node.ops
            for result in op.results
            for lag in range(node.stage + 1, last + 1)
            if node.stage >= 0 and isinstance(result.type, CARRIABLE)
        ]
        body = Block([like(self.body.args[0]), *(like(value) for value, _ in keys)])
        with builder.inside(body):
            steady = _Frame(self, body.args[0], dict(zip(keys, body.args[1:], strict=True)))
            steady.step(0)
            body.yields = [steady.lookup(value, iteration + 1) for value, iteration in keys]
        entering = [prologue.lookup(value, iteration + last) for value, iteration in keys]
        first, step = prologue.index(last), builder.constant(self.step)
        builder.location = self.op.location
        results = builder.op("for", [first, self.stop, step, *entering], regions=[body]).results
        reached = builder.emit("maximum" if self.step > 0 else "minimum", self.stop, first)
        count = builder.emit("cdiv", builder.emit("sub", reached, first), step)
        count = builder.emit(
            "minimum", builder.emit("maximum", count, builder.constant(0)), builder.constant(MAX_TRIP_COUNT)
        )
        end = builder.emit("add", first, builder.emit("mul", count, step))
        epilogue = _Frame(self, end, dict(zip(keys, self._like(results, body.args[1:]), strict=True)))
        for time in range(last):
            epilogue.step(time, end=0)
        return [epilogue.lookup(arg, 0) for arg in self.previous]
