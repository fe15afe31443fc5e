"""Dead code removal, down to the values that loops and branches carry."""

from __future__ import annotations

from collections.abc import Callable

from tiledsl.ir.nodes import Block, Kernel, Op, Value, carried, carried_args
from tiledsl.ir.table import OPERATIONS, Effect
from tiledsl.passes.rewrite import Rewriter, like
from tiledsl.passes.uses import CONTROL, Uses, controls, joins


def has_effect(op: Op) -> bool:
    return OPERATIONS[op.name].effect is Effect.WRITES


def prune(kernel: Kernel, wanted: Callable[[Op], bool] = has_effect) -> Kernel:
    """Keep the `wanted` operations, and what they need."""
    return _Prune(kernel, wanted).run()


class _Prune(Rewriter):
    def __init__(self, kernel: Kernel, wanted: Callable[[Op], bool]) -> None:
        super().__init__(kernel)
        uses = Uses(kernel)
        joined: dict[Value, list[Value]] = {}
        for op in kernel.body.walk():
            if op.name in CONTROL:
                for sources, targets in joins(op):
                    joined.update(dict.fromkeys(targets, sources + targets))
        self.live: set[Op | Value] = set()
        pending: list[Op | Value | None] = [op for op in kernel.body.walk() if wanted(op)]
        while pending:
            item = pending.pop()
            if item is None or item in self.live:
                continue
            self.live.add(item)
            if isinstance(item, Value):
                pending += [item.op, *joined.get(item, ())]
            else:
                pending += [uses.parent[item], *(controls(item) if item.name in CONTROL else item.uses())]

    def visit(self, op: Op) -> None:
        if op not in self.live:
            return
        if op.name not in CONTROL or all(result in self.live for result in op.results):
            self.copy(op)
            return
        kept = [number for number, result in enumerate(op.results) if result in self.live]
        regions = []
        for region in op.regions:
            dead = set() if op.name == "if" else set(carried_args(op, region)) - self.live
            args = [arg for arg in region.args if arg not in dead]
            new = Block([like(arg) for arg in args])
            self.bind(args, new.args)
            with self.builder.inside(new):
                yields = self.inline(region)
            is_condition = op.name == "while" and region is op.regions[0]
            new.yields = yields if is_condition else [yields[number] for number in kept]
            regions.append(new)
        operands = [] if op.name == "while" else list(controls(op))
        operands += [] if op.name == "if" else [carried(op)[number] for number in kept]
        thinned = Op(op.name, operands, op.attrs, results=[op.results[n] for n in kept], location=op.location)
        self.copy(thinned, regions=regions)
