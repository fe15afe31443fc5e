"""The parts of loops and branches."""

from __future__ import annotations

from collections.abc import Iterator

from tiledsl.ir.nodes import Op, Value, carried, carried_args
from tiledsl.ir.table import is_loop


def controls(op: Op) -> list[Value]:
    """The values that decide how often the regions of `op` run."""
    if op.name == "while":
        return op.regions[0].yields
    return op.operands[: len(op.operands) - len(op.results)] if is_loop(op) else op.operands


def loop_indices(op: Op) -> list[Value]:
    """The index of a `for`, or those of a `grid`. Other control flow has none."""
    return op.regions[0].args[: len(op.regions[0].args) - len(op.results)]


def joins(op: Op) -> Iterator[tuple[list[Value], list[Value]]]:
    """For each result of a loop or branch: the values that feed it, and the result and arguments that they become."""
    for number, result in enumerate(op.results):
        if op.name == "if":
            yield [region.yields[number] for region in op.regions], [result]
        else:
            args = [carried_args(op, region)[number] for region in op.regions]
            yield [carried(op)[number], op.regions[-1].yields[number]], [result, *args]
