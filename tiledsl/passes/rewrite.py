"""The base of most passes: copy a kernel operation by operation, and let a subclass change some on the way."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

from tiledsl.ir.builder import Builder
from tiledsl.ir.control_flow import loop_indices
from tiledsl.ir.launch import written_arrays
from tiledsl.ir.nodes import Block, KernelIR, Op, Value, carried, carried_args
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.analysis.ranges import RangeAnalysis


def like(value: Value) -> Value:
    """A new block argument with the type, name and layout of `value`."""
    return Value(value.type, value.name, layout=value.layout)


class Rewriter:
    """`uses`, `ranges` and `written` describe the old kernel, and are computed when first asked for."""

    def __init__(self, kernel: KernelIR) -> None:
        self.kernel = kernel
        self.builder = Builder(Block(), kernel.location)
        self.values: dict[Value, Value] = {}

    @cached_property
    def uses(self) -> Uses:
        return Uses(self.kernel)

    @cached_property
    def ranges(self) -> RangeAnalysis:
        return RangeAnalysis(self.kernel)

    @cached_property
    def written(self) -> Container[Value]:
        return written_arrays(self.kernel)

    def run(self) -> KernelIR:
        return replace(self.kernel, body=self.region(self.kernel.body))

    def get(self, value: Value) -> Value:
        """What stands for `value` in the new kernel. Parameters and sizes stand for themselves."""
        return self.values.get(value, value)

    def bind(self, old: Iterable[Value], new: Iterable[Value]) -> None:
        self.values.update(zip(old, new, strict=True))

    def substitute(self, old: Value, new: Value) -> None:
        """Let `new` stand for `old`, under its name."""
        self.values[old], new.name = new, old.name if new.op else new.name

    @contextmanager
    def new_region(self, args: Sequence[Value], extra: Iterable[Value] = ()) -> Iterator[Block]:
        """Build inside a new block, whose arguments stand for `args` and are followed by `extra`."""
        with self.builder.inside(Block([*map(like, args), *extra])) as new:
            self.bind(args, new.args[: len(args)])
            yield new

    def region(self, block: Block) -> Block:
        with self.new_region(block.args) as new:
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
        if attrs or regions or [value.type for value in operands] != [value.type for value in op.operands]:
            new = self.builder.op(op.name, operands, op.attrs | attrs, regions)
        else:
            new = self.builder.append(op.name, operands, op.attrs, [result.type for result in op.results])
        for old, result in zip(op.results, new.results, strict=False):
            result.name, result.layout = old.name, old.layout
            self.values[old] = result
        return new

    def copy_carrying(self, op: Op, wanted: Container[object]) -> None:
        """Copy a loop or branch, keeping only those of its carried values and results that are in `wanted`."""
        args = [] if op.name == "if" else [carried_args(op, region) for region in op.regions]
        kept = [n for n, result in enumerate(op.results) if result in wanted or any(a[n] in wanted for a in args)]
        regions = []
        for region in op.regions:
            with self.new_region(loop_indices(op) + [carried_args(op, region)[n] for n in kept if args]) as new:
                yields = self.inline(region)
            new.yields = yields if op.name == "while" and region is op.regions[0] else [yields[n] for n in kept]
            regions.append(new)
        operands = (
            op.operands[: len(op.operands) - len(op.results)] + [carried(op)[n] for n in kept] if args else op.operands
        )
        self.copy(Op(op.name, operands, op.attrs, [], [op.results[n] for n in kept], op.location), regions=regions)


def set_attributes(kernel: KernelIR, changes: Mapping[Op, Mapping[str, Any]]) -> KernelIR:
    """The kernel with new values for some attributes of some operations."""

    class SetAttributes(Rewriter):
        def visit(self, op: Op) -> None:
            self.copy(op, **changes.get(op, {}))

    return SetAttributes(kernel).run() if changes else kernel
