"""Split-K through a workspace, for more slices than a cluster has blocks, or where there are no clusters.

The grid gains a first axis. The slice that finishes last adds all of them up, in a fixed order, and runs the epilogue:

    for i in grid:                   for s, i in grid:
        for k in range(K):               for k in slice s of range(K):
            acc = dot(a, b, acc)  =>         acc = dot(a, b, acc)
        store(c[i], acc)                 store(partials[i, s], acc)
                                         if atomic(arrived[i], 1, order=acq_rel) == slices - 1:
                                             store(c[i], sum of partials[i, :])

No block waits for another, so they need not be resident together.
"""

from __future__ import annotations

import math
from functools import reduce

from tiledsl.ir import dtypes
from tiledsl.ir.control_flow import controls
from tiledsl.ir.nodes import Block, KernelIR, Op, Value, carried
from tiledsl.ir.table import has_effect
from tiledsl.ir.types import INDEX
from tiledsl.passes.canonical.dce import dce
from tiledsl.passes.canonical.split_k.accumulation import accumulating_loop, counted_once, own_range
from tiledsl.passes.canonical.split_k.sharding import Obstacle
from tiledsl.passes.rewrite import Rewriter
from tiledsl.semantics import identity

ELEMENTS_AT_ONCE = 16384
"""Of the partials that are loaded together, so that their latencies overlap."""


class Slicer(Rewriter):
    """If a cluster already shares the loop, each of its blocks has its own partials: its shards of the results."""

    def __init__(self, kernel: KernelIR, slices: int) -> None:
        super().__init__(kernel := dce(kernel))
        self.grid, self.slices = next(op for op in kernel.body.ops if op.name == "grid"), slices
        if not (found := accumulating_loop(kernel)):
            raise Obstacle("nothing uses the results of its loop", self.grid)
        (self.loop, self.kinds), ops = found, self.grid.regions[0].ops
        reduced = {op.result: op.attrs["kind"] for op in ops if op.name == "cluster_reduce"}
        self.partials: dict[Value, str] = reduced or dict(zip(self.loop.results, self.kinds, strict=True))
        self.epilogue = 1 + max(ops.index(value.op) for value in self.partials if value.op)
        for op in (inner for outer in ops[: self.epilogue] for inner in outer.walk()):
            if has_effect(op) and op.name not in ("assert", "cluster_reduce"):
                raise Obstacle("every slice would repeat this, since it comes before the loop", op)
        self.slice = Value(INDEX, "slice")

    def visit(self, op: Op) -> None:
        if op is self.grid:
            self._grid()
        elif op is self.loop:
            bounds = own_range(self.builder, list(map(self.get, controls(op))), self.slice, self.slices)
            pairs = zip(carried(op), self.kinds, strict=True)
            self.copy(op, bounds + [counted_once(self.builder, self.get(v), kind, self.slice) for v, kind in pairs])
        else:
            self.copy(op)

    def _grid(self) -> None:
        builder, (body,) = self.builder, self.grid.regions
        counts, slices = list(map(self.get, self.grid.operands)), builder.constant(self.slices)
        sizes = [builder.emit("maximum", count, builder.constant(0)) for count in counts]
        tiles = reduce(lambda x, y: builder.emit("mul", x, y), sizes)
        arrived = builder.emit("scratch", tiles, dtype=dtypes.int32, zero=True)
        workspaces = {
            value: builder.emit("scratch", tiles, slices, *map(builder.constant, value.shape), dtype=value.dtype)
            for value in self.partials
        }
        with self.new_region(body.args) as new:
            tile = new.args[0]
            for index, count in zip(new.args[1:], counts[1:], strict=True):
                tile = builder.emit("add", builder.emit("mul", tile, count), index)
            new.args.insert(0, self.slice)
            self.inline(Block(ops=body.ops[: self.epilogue]))
            for value, workspace in workspaces.items():
                builder.op("store", [self._at(workspace, value, tile, self.slice), self.get(value)])
            one = builder.constant(1, dtypes.int32)
            before = builder.emit("atomic", builder.emit("at", arrived, tile), one, kind="add", order="acq_rel")
            with builder.inside(Block()) as last:
                self.values |= {value: self._total(each, value, tile) for value, each in workspaces.items()}
                self.inline(Block(ops=body.ops[self.epilogue :]))
            is_last = builder.emit("eq", before, builder.constant(self.slices - 1, dtypes.int32))
            builder.op("if", [is_last], regions=[last, Block()])
        self.copy(self.grid, [slices, *counts], [new])

    def _at(self, workspace: Value, value: Value, *indices: Value) -> Value:
        spans = (self.builder.emit("span", self.builder.constant(0), size=size) for size in value.shape)
        return self.builder.emit("at", workspace, *indices, *spans)

    def _total(self, workspace: Value, value: Value, tile: Value) -> Value:
        builder, kind, first = self.builder, self.partials[value], Value(INDEX, "first")
        most = max(ELEMENTS_AT_ONCE // math.prod(value.shape), 1)
        step = next(count for count in range(most, 0, -1) if self.slices % count == 0)
        neutral = builder.constant(identity(kind, value.dtype), value.dtype)
        initial, total = builder.emit("broadcast", neutral, shape=value.shape), Value(value.type, value.name)
        with builder.inside(Block([first, total])) as body:
            numbers = [builder.emit("add", first, builder.constant(number)) for number in range(step)]
            for partial in [builder.emit("load", self._at(workspace, value, tile, number)) for number in numbers]:
                total = builder.emit(kind, total, partial)
            body.yields = [total]
        bounds = map(builder.constant, (0, self.slices, step))
        return builder.op("for", [*bounds, initial], regions=[body]).result
