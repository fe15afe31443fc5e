"""Liveness: the operations and values that some operations need."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from tiledsl.ir.control_flow import controls, joins
from tiledsl.ir.nodes import KernelIR, Op, Value
from tiledsl.ir.table import OPERATIONS, Effect, is_control_flow, is_loop, is_mma
from tiledsl.passes.analysis.def_use import Uses, reachable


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


def live_ranges(root: Op, uses: Uses) -> Iterator[tuple[Op, Value, range]]:
    """Each value under `root` that is used, with the operation that defines it and the positions where it lives."""
    for op in root.walk():
        for value in (*op.results, *(arg for region in op.regions for arg in region.args)):
            if uses.users[value]:
                stop = max(_needed_until(value, user, uses) for user in uses.users[value])
                yield op, value, range(end_of(op, uses) if value.op else uses.position[op], stop)


def end_of(op: Op, uses: Uses) -> int:
    """The position of the last operation that `op` holds."""
    last = next((region.ops[-1] for region in reversed(op.regions) if region.ops), None)
    return end_of(last, uses) if last else uses.position[op]


def _needed_until(value: Value, user: Op, uses: Uses) -> int:
    loops = [outer for outer in uses.ancestors(user) if is_loop(outer) and not uses.within(value, outer)]
    if loops or value not in user.operands:
        return end_of(loops[-1] if loops else user, uses) + bool(loops)
    return uses.position[user] + (is_mma(user) and value is user.operands[0])
