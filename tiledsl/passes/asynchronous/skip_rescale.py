"""Mark the multiplications of an accumulator by a factor for each row, which a warp may skip when all of its are 1."""

from __future__ import annotations

from tiledsl.ir import dtypes
from tiledsl.ir.nodes import KernelIR, Op, Value
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.rewrite import Rewriter

_LEAST_REUSE = 16
"""Multiplications saved for each factor that must be compared."""


def skip_rescales(kernel: KernelIR) -> KernelIR:
    mark = _Mark(kernel)
    return mark.run() if mark.found else kernel


def _is_often_one(factor: Value) -> bool:
    """A power of a difference is 1 whenever a running maximum has not moved, and a choice may be 1 outright."""
    if power := factor.made_by("exp", "exp2"):
        exponent = power.operands[0]
        scaled = exponent.made_by("mul")
        return any(value.made_by("sub") for value in (scaled.operands if scaled else [exponent]))
    choice = factor.made_by("where")
    return choice is not None and any(value.constant == 1 for value in choice.operands[1:])


class _Mark(Rewriter):
    def __init__(self, kernel: KernelIR) -> None:
        super().__init__(kernel)
        self.found = {op for op in kernel.body.walk() if op.name == "mul" and self._qualifies(op)}
        if self.found:
            uses = Uses(kernel)
            self.found = {op for op in self.found if (loop := uses.loop_of(op)) and loop.name != "grid"}

    def _qualifies(self, op: Op) -> bool:
        factor, tile = sorted(op.operands, key=lambda value: value.layout.register_count if value.layout else 1)
        if op.result.dtype != dtypes.float32 or not tile.layout or not factor.layout or tile.shape != op.result.shape:
            return False
        return tile.layout.register_count >= _LEAST_REUSE * factor.layout.register_count and _is_often_one(factor)

    def visit(self, op: Op) -> None:
        self.amend(op, {"skip_ones": True} if op in self.found else {})
