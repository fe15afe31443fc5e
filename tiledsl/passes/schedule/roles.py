"""Give the loads to a role of their own.

Each role is the one-role program, less what only the other needs. That program was one order in which both can run to
the end, and roles that talk only through blocking queues finish in every order if they do in one.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tiledsl.ir.nodes import Block, Kernel, Op
from tiledsl.ir.types import SharedType
from tiledsl.passes.memory import View
from tiledsl.passes.prune import has_effect, prune
from tiledsl.passes.rewrite import Rewriter
from tiledsl.passes.schedule.graph import pipeline_of
from tiledsl.passes.schedule.plan import RolePlan


def filled_pipeline(op: Op) -> str | None:
    """The pipeline that an operation helps to fill."""
    if op.name in ("acquire", "commit"):
        return pipeline_of(op)
    if op.name == "copy_async" and isinstance(op.operands[1].type, SharedType):
        storage = View.of(op.operands[1]).storage
        return storage[0] if isinstance(storage, tuple) else None
    return None


def split_roles(kernel: Kernel, roles: Sequence[RolePlan], loaded: Collection[str]) -> Kernel:
    """`roles` ends with the one that computes."""
    doubled = _Repeat(kernel, roles).run()
    loader = set(doubled.roles[0].walk()) if len(roles) > 1 else None
    return prune(
        doubled, lambda op: has_effect(op) and (not loader or (op in loader) == (filled_pipeline(op) in loaded))
    )


class _Repeat(Rewriter):
    def __init__(self, kernel: Kernel, roles: Sequence[RolePlan]) -> None:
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
                self.forget_layouts = role is not self.roles[-1]
                self.copy(op, name=role.name, warps=role.warps, registers=role.registers)
        elif op.name == "convert" and self.forget_layouts:
            self.values[op.result] = self.get(op.operands[0])
        else:
            self.copy(op)
