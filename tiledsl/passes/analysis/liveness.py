"""Liveness: the operations and values that some operations need."""

from __future__ import annotations

from collections.abc import Callable

from tiledsl.ir.nodes import KernelIR, Op, Value
from tiledsl.ir.table import OPERATIONS, Effect, is_control_flow
from tiledsl.passes.analysis.def_use import controls, joins


def has_effect(op: Op) -> bool:
    return OPERATIONS[op.name].effect is Effect.WRITES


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
