"""Giving a kernel its first role, and register budgets to the roles that an author wrote."""

from __future__ import annotations

from dataclasses import replace

from tiledsl.ir.builder import Builder
from tiledsl.ir.nodes import Block, KernelIR, Op, Value
from tiledsl.ir.table import OPERATIONS, Effect
from tiledsl.passes.allocation.warps import share_registers
from tiledsl.passes.rewrite import Rewriter
from tiledsl.targets import Target

_SCALAR_ROLE_REGISTERS = 40


def wrap_in_role(kernel: KernelIR, warps: int) -> KernelIR:
    """Move all but the declarations and the scalars of the launch into a role."""
    top, inner = Block(), Block()
    hidden: set[Value] = set()
    for op in kernel.body.ops:
        pure = OPERATIONS[op.name].effect is Effect.NONE and not op.regions and op.name != "ready"
        shared = pure and hidden.isdisjoint(op.operands) and not any(result.is_tile for result in op.results)
        if shared or op.name in ("require", "scratch", "pipeline"):
            top.ops.append(op)
        else:
            inner.ops.append(op)
            hidden.update(op.results)
    Builder(top, kernel.location).op("role", attrs={"name": "compute", "warps": warps}, regions=[inner])
    return replace(kernel, body=top)


def budget_registers(kernel: KernelIR, target: Target) -> KernelIR:
    """Roles that hold no tiles give their registers to those that do, unless the author set any budget."""
    return kernel if any(role.attrs["registers"] for role in kernel.roles) else _Budget(kernel, target).run()


class _Budget(Rewriter):
    def __init__(self, kernel: KernelIR, target: Target) -> None:
        super().__init__(kernel)
        roles = kernel.roles
        modest = [
            _SCALAR_ROLE_REGISTERS * all(not v.layout for op in role.walk() for v in op.results) for role in roles
        ]
        budgets = share_registers([role.attrs["warps"] * role.attrs["replicas"] for role in roles], modest, 1, target)
        self.budgets = dict(zip(roles, budgets, strict=True))

    def visit(self, op: Op) -> None:
        self.amend(op, {"registers": self.budgets[op]} if op in self.budgets else {})
