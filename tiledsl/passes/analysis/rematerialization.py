"""Rematerialization: tiles such as indices and masks, which are cheaper to compute again than to keep or convert."""

from __future__ import annotations

from tiledsl.ir.nodes import Block, Value
from tiledsl.ir.table import MATHS, is_elementwise

_MAX_OPERATIONS = 24


def rematerializable(body: Block) -> set[Value]:
    """Tiles that take a few operations to compute from scalars."""
    cost: dict[Value, int] = {}
    for op in body.walk():
        simple = is_elementwise(op) and op.name not in (*MATHS, "inline_ptx")
        if (simple or op.name in ("iota", "broadcast", "reshape", "transpose")) and op.result.is_tile:
            total = 1 + sum(cost.get(value, _MAX_OPERATIONS) for value in op.operands if value.is_tile)
            if total <= _MAX_OPERATIONS:
                cost[op.result] = total
    return set(cost)
