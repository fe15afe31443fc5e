"""`await`, `retire` and `ready`."""

from __future__ import annotations

from tiledsl.codegen_ptx.context import Context, lowers
from tiledsl.codegen_ptx.mbarrier import spin
from tiledsl.codegen_ptx.wgmma import anchor, pin, wait
from tiledsl.ir.nodes import Op
from tiledsl.ir.table import is_await
from tiledsl.ir.types import TokenType


@lowers("ready")
def _ready(context: Context, op: Op) -> None:
    context[op.result] = context[op.operands[0]] if op.operands else []


@lowers(*is_await)
def _await(context: Context, op: Op) -> None:
    (pending,), code, in_flight = op.operands, context.code, op.sync.wait_group
    if isinstance(pending.type, TokenType):
        if in_flight is not None:
            code.ptx(f"cp.async.bulk.wait_group{'' if context.selected.stores_must_land else '.read'} {in_flight};")
        return
    if in_flight is not None and anchor(context, op):
        # ptxas would hoist the wait above the arithmetic that should overlap the dot, unless a loop lies between.
        # So spin on an mbarrier whose wait always passes.
        spin(context.shared_address(context.allocation.spare_barrier), 1)
    registers = context[pending] if op.results else []
    registers = pin(code, registers) if in_flight is None else wait(code, registers, in_flight)
    if fragments := context.fragments.get(pending):  # Reading them here keeps LLVM from reusing them earlier.
        code.ptx("", *fragments)
    if op.results:
        context[op.result] = registers
