"""Waiting for dots and copies. How many later ones may still be running comes from `protocol`."""

from __future__ import annotations

from tiledsl.codegen_ptx import elements
from tiledsl.codegen_ptx.context import Context, lowers
from tiledsl.codegen_ptx.dots import pin
from tiledsl.codegen_ptx.pipelines import spin
from tiledsl.ir.nodes import Op
from tiledsl.ir.types import TokenType


@lowers("ready")
def _ready(context: Context, op: Op) -> None:
    context[op.result] = context[op.operands[0]] if op.operands else []


@lowers("await", "retire")
def _await(context: Context, op: Op) -> None:
    (pending,), code, depth = op.operands, context.code, context.protocol.depths.get(op)
    if isinstance(pending.type, TokenType):
        if depth is not None:
            code.ptx(f"cp.async.bulk.wait_group{'' if context.protocol.stores_must_land else '.read'} {depth};")
        return
    if depth is not None:
        _hold_back(context, op)
    text = "" if depth is None else f"wgmma.wait_group.sync.aligned {depth};"
    registers = pin(code, context[pending] if op.results else [], text)
    if op.results:
        context[op.result] = registers


def _hold_back(context: Context, wait: Op) -> None:
    """Keep the arithmetic that a schedule puts under a running dot there.

    LLVM would sink it below the wait, so its results are pinned. ptxas would lift the wait above it, unless a loop lies
    between them; a wait on a barrier that is always open is such a loop.
    """
    results = context.protocol.overlapped.get(wait, [])
    for value in results:
        words = elements.compact(context[value], value.dtype)
        if words[0].ty not in ("i1", "i8"):
            context[value] = elements.expand(pin(context.code, words), len(context[value]), value.dtype)
    if results:
        spin(context.shared_address(context.placement.spare_barrier), 1)
