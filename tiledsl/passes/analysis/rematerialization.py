"""Rematerialization: tiles such as indices and masks, which are cheaper to compute again than to keep or convert."""

from __future__ import annotations

import math
from collections.abc import Container

from tiledsl.ir.nodes import Block, Value, root_array
from tiledsl.ir.table import MATHS, is_elementwise

_MAX_OPERATIONS = 24
_MAX_LOADED = 256


def rematerializable(body: Block, written: Container[Value] | None = None) -> set[Value]:
    """Tiles that take a few operations to compute from scalars. Given `written`, also from small loads of others."""
    cost: dict[Value, int] = {}
    for op in body.walk():
        simple = is_elementwise(op) and op.name not in (*MATHS, "inline_ptx")
        operands = op.operands
        if op.name == "load" and written is not None and root_array(ref := op.operands[0]) not in written and ref.op:
            simple, operands = math.prod(ref.shape) <= _MAX_LOADED, [*ref.op.operands, *op.operands]
        if (simple or op.name in ("iota", "broadcast", "reshape", "transpose")) and op.result.is_tile:
            total = 1 + sum(cost.get(value, _MAX_OPERATIONS) for value in operands if value.is_tile)
            if total <= _MAX_OPERATIONS:
                cost[op.result] = total
    return set(cost)
