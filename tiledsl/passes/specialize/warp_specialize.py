"""Warp specialization: split a one-role program among producer warps (loader, helper) and consumer warps (compute).

    role compute:                                 role loader:
        for k in ...:                                 for k in ...: acquire(p); copy_async(...); commit(p)
            acquire(p); copy_async(...)     =>    role compute:
            commit(p); wait(p)                        for k in ...: wait(p); dot_async(...); release(p)
            dot_async(...); release(p)

Producers then run as far ahead as their pipelines allow, and consumers spend no instructions or registers on loads.
Each role is a copy of the program, from which DCE removes what only the others need. That cannot deadlock: the program
is one interleaving that finishes, and roles that talk only through blocking queues finish in all if they do in one.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tiledsl.ir.nodes import Block, KernelIR, Op
from tiledsl.ir.table import has_effect, is_consumer_step
from tiledsl.ir.types import SlotType
from tiledsl.passes.analysis.chains import roles_of_effects
from tiledsl.passes.analysis.liveness import needed_by
from tiledsl.passes.analysis.producers import pipeline_of
from tiledsl.passes.canonical.dce import dce
from tiledsl.passes.plan import RolePlan, is_computing
from tiledsl.passes.rewrite import Rewriter


def warp_specialize(kernel: KernelIR, roles: Sequence[RolePlan], producers: Mapping[str, str]) -> KernelIR:
    """`producers` names the role that fills each pipeline. All else goes to the last roles, which compute."""
    cloned = _CloneRole(kernel, roles).run()
    owners = roles_of_effects(kernel, [role.name for role in roles if is_computing(role.name)], producers)
    due = [owners.get(op) for op in kernel.roles[0].walk() if op.name != "convert"]
    own = {
        op
        for role in cloned.roles
        for op, name in zip((op for op in role.walk() if op.name != "convert"), due, strict=True)
        if name == role.attrs["name"]
    }
    home = {op: role.attrs["name"] for role in cloned.roles for op in role.walk()}
    wanted = own | {op for op in cloned.body.ops if has_effect(op) and op not in home} | {cloned.roles[-1]}
    slots = (value for value in needed_by(cloned, wanted.__contains__) if not isinstance(value, Op) and value.op)
    read = {
        (home[slot.op], slot.type.pipeline.name)
        for slot in slots
        if slot.made_by("wait") and slot.op and isinstance(slot.type, SlotType)
    }
    return dce(cloned, lambda op: op in wanted or (is_consumer_step(op) and (home[op], pipeline_of(op)) in read))


class _CloneRole(Rewriter):
    """Copy the one role for each planned role. Producers have other numbers of warps, so they lose their layouts."""

    def __init__(self, kernel: KernelIR, roles: Sequence[RolePlan]) -> None:
        super().__init__(kernel)
        self.roles, self.forget_layouts = roles, False

    def region(self, block: Block) -> Block:
        new = super().region(block)
        for value in (*new.args, *(result for op in new.ops for result in op.results)) if self.forget_layouts else ():
            value.layout = None
        return new

    def visit(self, op: Op) -> None:
        if op.name == "role":
            for role in self.roles:
                self.forget_layouts = not is_computing(role.name)
                self.copy(op, name=role.name, warps=role.warps, registers=role.registers, replicas=role.replicas)
        elif op.name == "convert" and self.forget_layouts:
            self.values[op.result] = self.get(op.operands[0])
        else:
            self.copy(op)
