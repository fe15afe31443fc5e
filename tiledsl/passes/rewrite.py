"""The frame of a pass: copy a kernel operation by operation, and let a subclass change some on the way."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from tiledsl.ir.builder import Builder
from tiledsl.ir.nodes import Block, Kernel, Op, Value


def like(value: Value) -> Value:
    """A new block argument with the type, name and layout of `value`."""
    return Value(value.type, value.name, layout=value.layout)


class Rewriter:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.builder = Builder(Block(), kernel.location)
        self.values: dict[Value, Value] = {}

    def run(self) -> Kernel:
        return replace(self.kernel, body=self.region(self.kernel.body))

    def get(self, value: Value) -> Value:
        """What stands for `value` in the new kernel. Parameters and sizes stand for themselves."""
        return self.values.get(value, value)

    def bind(self, old: Iterable[Value], new: Iterable[Value]) -> None:
        self.values.update(zip(old, new, strict=True))

    def region(self, block: Block) -> Block:
        new = Block([like(arg) for arg in block.args])
        self.bind(block.args, new.args)
        with self.builder.inside(new):
            new.yields = self.inline(block)
        return new

    def inline(self, block: Block) -> list[Value]:
        """Rewrite a block's operations at the builder's place, and give what it yields."""
        for op in block.ops:
            self.builder.location = op.location
            self.visit(op)
        return [self.get(value) for value in block.yields]

    def visit(self, op: Op) -> None:
        self.copy(op)

    def copy(
        self, op: Op, operands: Sequence[Value] | None = None, regions: Sequence[Block] | None = None, **attrs: Any
    ) -> Op:
        if operands is None:
            operands = [self.get(value) for value in op.operands]
        if regions is None:
            regions = [self.region(region) for region in op.regions]
        self.builder.location = op.location
        new = self.builder.op(op.name, operands, op.attrs | attrs, regions)
        for old, result in zip(op.results, new.results, strict=False):
            result.name, result.layout = old.name, old.layout
            self.values[old] = result
        return new
