"""Dead code removal, down to the values that loops and branches carry."""

from __future__ import annotations

from collections.abc import Callable

from tiledsl.ir.nodes import KernelIR, Op, Value
from tiledsl.ir.table import OPERATIONS, Effect, is_control_flow
from tiledsl.passes.analysis.def_use import controls, joins
from tiledsl.passes.rewrite import Rewriter


def has_effect(op: Op) -> bool:
    return OPERATIONS[op.name].effect is Effect.WRITES


def dce(kernel: KernelIR, wanted: Callable[[Op], bool] = has_effect) -> KernelIR:
    """Keep the `wanted` operations, and what they need."""
    live = needed_by(kernel, wanted)
    # If one role goes through the grid, all must.
    grids = {role: op for role in kernel.roles for op in role.regions[0].ops if op.name == "grid"}
    if idle := {grid for role, grid in grids.items() if role in live and grid not in live}:
        live = needed_by(kernel, lambda op: wanted(op) or op in idle)
    untouched = all(op in live and (not op.regions or live.issuperset(op.results)) for op in kernel.body.walk())
    return kernel if untouched else _DCE(kernel, live).run()


def needed_by(kernel: KernelIR, wanted: Callable[[Op], bool]) -> set[Op | Value]:
    parents: dict[Op, Op] = {}
    joined: dict[Value, list[Value]] = {}
    for op in kernel.body.walk():
        parents.update((inner, op) for region in op.regions for inner in region.ops)
        for sources, targets in joins(op) if is_control_flow(op) else ():
            joined.update(dict.fromkeys(targets, sources + targets))
    live: set[Op | Value] = set()
    pending: list[Op | Value | None] = [op for op in kernel.body.walk() if wanted(op)]
    while pending:
        item = pending.pop()
        if item is None or item in live:
            continue
        live.add(item)
        if isinstance(item, Value):
            pending += [item.op, *joined.get(item, ())]
        else:
            pending += [parents.get(item), *(controls(item) if is_control_flow(item) else item.uses())]
    return live


class _DCE(Rewriter):
    def __init__(self, kernel: KernelIR, live: set[Op | Value]) -> None:
        super().__init__(kernel)
        self.live = live

    def visit(self, op: Op) -> None:
        if op in self.live and is_control_flow(op):
            self.copy_carrying(op, self.live)
        elif op in self.live:
            self.copy(op)
