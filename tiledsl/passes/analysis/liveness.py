"""Liveness: the operations and values that some operations need."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tiledsl.ir.control_flow import controls, joins
from tiledsl.ir.nodes import KernelIR, Op, Value
from tiledsl.ir.table import OPERATIONS, Effect, is_control_flow
from tiledsl.passes.analysis.def_use import reachable


def is_pure(op: Op) -> bool:
    """Whether it has no effect and no regions, so that it may be moved, merged or repeated."""
    return OPERATIONS[op.name].effect is Effect.NONE and not op.regions


def needed_by(kernel: KernelIR, wanted: Callable[[Op], bool]) -> set[Op | Value]:
    parents: dict[Op, Op] = {}
    joined: dict[Value, list[Value]] = {}
    for op in kernel.body.walk():
        parents.update((inner, op) for region in op.regions for inner in region.ops)
        for sources, targets in joins(op) if is_control_flow(op) else ():
            joined.update(dict.fromkeys(targets, sources + targets))

    def needs(item: Op | Value) -> Iterable[Op | Value]:
        if isinstance(item, Value):
            return filter(None, [item.op, *joined.get(item, ())])
        return filter(None, [parents.get(item), *(controls(item) if is_control_flow(item) else item.uses())])

    return reachable((op for op in kernel.body.walk() if wanted(op)), needs)
