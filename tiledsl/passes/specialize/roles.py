"""Giving a kernel its first role, and register budgets to the roles that an author wrote."""

from __future__ import annotations

from dataclasses import replace

from tiledsl.ir.builder import Builder
from tiledsl.ir.nodes import Block, KernelIR, Value
from tiledsl.passes.allocation.warps import joins_warpgroup, share_registers
from tiledsl.passes.analysis.liveness import is_pure
from tiledsl.passes.rewrite import set_attributes
from tiledsl.targets import Target

_SCALAR_ROLE_REGISTERS = 40


def wrap_in_role(kernel: KernelIR, warps: int) -> KernelIR:
    """Move all but the declarations and the scalars of the launch into a role."""
    top, inner = Block(), Block()
    hidden: set[Value] = set()
    for op in kernel.body.ops:
        pure = is_pure(op) and op.name != "ready"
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
    roles = kernel.roles
    if any(role.attrs["registers"] for role in roles):
        return kernel
    fixed = [_SCALAR_ROLE_REGISTERS * all(not v.layout for op in role.walk() for v in op.results) for role in roles]
    sizes = [role.attrs["warps"] * role.attrs["replicas"] for role in roles]
    for number in range(1, len(roles)):
        if fixed[number - 1] and fixed[number] and joins_warpgroup(roles[number - 1], roles[number]):
            sizes[number] = 0
    budgets = share_registers(sizes, fixed, 1, target)
    return set_attributes(kernel, {role: {"registers": n} for role, n in zip(roles, budgets, strict=True)})
