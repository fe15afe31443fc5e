"""CUTLASS's ping-pong: replicas take grid iterations in turn, so that one's epilogue overlaps another's main loop.

    for t in grid:                    for t in grid, carrying owner = 0:
        for k in range(n):                if owner == replica():
            wait(p); ...        =>            take_turn()
        store(c[t], acc)                      for k in range(n): wait(p); ...
                                              pass_turn(); store(c[t], acc)
                                          else: skip(p, n)
                                          owner = (owner + 1) % replicas

A replica holds the turn until its last wait for a slot. In the others' iterations it only counts the slots that they
take, and skips those.
"""

from __future__ import annotations

from collections import Counter

from tiledsl.ir.control_flow import controls
from tiledsl.ir.nodes import Block, KernelIR, Op, Value, carried_args
from tiledsl.ir.types import INDEX
from tiledsl.passes.canonical.dce import dce
from tiledsl.passes.rewrite import Rewriter


def replicate(kernel: KernelIR) -> KernelIR:
    return dce(_Replicate(kernel).run())


def _waits(op: Op) -> bool:
    return any(inner.name == "wait" for inner in op.walk())


class _Replicate(Rewriter):
    def __init__(self, kernel: KernelIR) -> None:
        super().__init__(kernel)
        self.replicas = 1
        self.passes_turn: set[Block] = set()

    def visit(self, op: Op) -> None:
        self.replicas = op.attrs["replicas"] if op.name == "role" else self.replicas
        if op.name != "grid" or self.replicas == 1:
            self.copy(op)
            return
        builder, (body,) = self.builder, op.regions
        replica, owner = builder.emit("replica"), Value(INDEX, "owner")
        with self.new_region(body.args, [owner]) as new:
            with builder.inside(Block()) as mine:
                builder.op("take_turn")
                self.passes_turn.add(body)
                mine.yields = self.inline(body)
            with builder.inside(Block(yields=[self.get(arg) for arg in carried_args(op, body)])) as theirs:
                _SkipIteration(self).inline(body)
            results = builder.op("if", [builder.emit("eq", owner, replica)], regions=[mine, theirs]).results
            following = builder.emit(
                "mod", builder.emit("add", owner, builder.constant(1)), builder.constant(self.replicas)
            )
            new.yields = [*results, following]
        self.copy(op, [*map(self.get, op.operands), builder.constant(0)], [new])

    def inline(self, block: Block) -> list[Value]:
        if block not in self.passes_turn:
            return super().inline(block)
        last = next((op for op in reversed(block.ops) if _waits(op)), None)
        end = block.ops.index(last) + 1 if last else 0
        self.passes_turn.update(last.regions if last and last.name == "if" else ())
        super().inline(Block(ops=block.ops[:end]))
        if not last or last.name != "if":
            self.builder.op("pass_turn")
        return super().inline(Block(ops=block.ops[end:], yields=block.yields))


class _SkipIteration(Rewriter):
    """Another replica's grid iteration: a `skip` for each `wait`, and only what decides how many there are."""

    def __init__(self, outer: Rewriter) -> None:
        super().__init__(outer.kernel)
        self.builder, self.values = outer.builder, dict(outer.values)
        deciding = (v for op in outer.kernel.body.walk() if op.regions and _waits(op) for v in controls(op))
        self.needed = outer.uses.sources(deciding)

    def visit(self, op: Op) -> None:
        builder = self.builder
        if op.name == "wait":
            builder.op("skip", [self.get(op.operands[0]), builder.constant(1)])
        elif op.name == "for" and self._is_flat(op):
            start, stop, step = map(self.get, op.operands[:3])
            trip_count = builder.emit("cdiv", builder.emit("sub", stop, start), step)
            for pipeline, count in Counter(o.operands[0] for o in op.regions[0].ops if o.name == "wait").items():
                builder.op("skip", [self.get(pipeline), builder.emit("mul", trip_count, builder.constant(count))])
        elif op.regions and (_waits(op) or self.needed.intersection(op.results)):
            self.copy_carrying(op, self.needed)
        elif self.needed.intersection(op.results):
            self.copy(op)

    def _is_flat(self, loop: Op) -> bool:
        nested = any(inner.regions and _waits(inner) for inner in loop.regions[0].ops)
        return not nested and self.needed.isdisjoint(loop.results)
