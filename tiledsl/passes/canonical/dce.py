"""Dead code elimination (DCE), down to the values that loops and branches carry."""

from __future__ import annotations

from collections.abc import Callable

from tiledsl.ir.nodes import KernelIR, Op, Value
from tiledsl.ir.table import has_effect, is_control_flow
from tiledsl.passes.analysis.liveness import needed_by
from tiledsl.passes.rewrite import Rewriter


def dce(kernel: KernelIR, wanted: Callable[[Op], bool] = has_effect) -> KernelIR:
    """Keep the `wanted` operations, and what they need."""
    live = needed_by(kernel, wanted)
    # If one role loops over the grid, all must, even with an empty body.
    grids = {role: op for role in kernel.roles for op in role.regions[0].ops if op.name == "grid"}
    if idle := {grid for role, grid in grids.items() if role in live and grid not in live}:
        live = needed_by(kernel, lambda op: wanted(op) or op in idle)
    untouched = all(op in live and (not op.regions or live.issuperset(op.results)) for op in kernel.body.walk())
    return kernel if untouched else _DCE(kernel, live).run()


class _DCE(Rewriter):
    def __init__(self, kernel: KernelIR, live: set[Op | Value]) -> None:
        super().__init__(kernel)
        self.live = live

    def visit(self, op: Op) -> None:
        if op in self.live and is_control_flow(op):
            self.copy_carrying(op, self.live)
        elif op in self.live:
            self.copy(op)
