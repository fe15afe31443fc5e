"""CSE of tile loads, and LICM of the operands of dots, which wait in shared memory and so take no registers.

for n in ...:                            queries = load(q[m, :])
    s = dot(load(q[m, :]), k)      =>    for n in ...:
    y = load(x[n]) * load(x[n])              s = dot(queries, k)
                                             v = load(x[n]); y = v * v

In loops without dots, `prefetch` hoists the invariant loads that the registers can hold.
"""

from __future__ import annotations

from collections.abc import Hashable

from tiledsl.ir.nodes import Block, KernelIR, Op, Value, root_array
from tiledsl.ir.table import has_effect, is_mma, is_reduction
from tiledsl.passes.analysis.def_use import reachable
from tiledsl.passes.analysis.liveness import is_pure
from tiledsl.passes.rewrite import Rewriter


def reuse_loads(kernel: KernelIR) -> KernelIR:
    rewritten = (rewriter := _ReuseLoads(kernel)).run()
    return rewritten if rewriter.changed else kernel


class _ReuseLoads(Rewriter):
    def __init__(self, kernel: KernelIR) -> None:
        super().__init__(kernel)
        self.hoisted: set[Op] = set()
        self.loaded: dict[Hashable, Value] = {}
        self.changed = False

    def inline(self, block: Block) -> list[Value]:
        self.loaded = {}
        yields = super().inline(block)
        self.loaded = {}
        return yields

    def visit(self, op: Op) -> None:
        if op in self.hoisted:
            return
        for inner in self._worth_hoisting(op) if op.name == "for" else ():
            self.copy(inner)
            self.hoisted.add(inner)
            self.changed = True
        if op.name == "load" and op.result.is_tile and (key := tuple(op.operands)) in self.loaded:
            self.values[op.result], self.changed = self.loaded[key], True
        elif op.name == "load":
            self.loaded[tuple(op.operands)] = self.copy(op).result
        else:
            self.copy(op)
            # After a dot or a reduction, an author may be loading again to save registers.
            if has_effect(op) or is_mma(op) or is_reduction(op):
                self.loaded = {}

    def _invariants(self, loop: Op) -> dict[Op, bool]:
        """The operations that compute the same in every iteration, and whether each gives a tile from memory.

        A load cannot trap, so it may run even if the loop does not.
        """
        found: dict[Op, bool] = {}
        for op in loop.regions[0].ops:
            is_constant = op.name == "load" and root_array(op.operands[0]) not in self.written
            inside = [value.op for value in op.operands if self.uses.within(value, loop)]
            is_movable = is_constant or (is_pure(op) and not is_mma(op) and op.name != "inline_ptx")
            if is_movable and all(each in found for each in inside):
                found[op] = op.result.is_tile and (is_constant or any(found[each] for each in inside if each))
        return found

    def _worth_hoisting(self, loop: Op) -> list[Op]:
        def is_operand(op: Op) -> bool:
            return all(is_mma(user) and op.result not in user.operands[2:] for user in self.uses.users[op.result])

        invariants = self._invariants(loop)
        kept = [op for op, is_loaded in invariants.items() if is_loaded and is_operand(op)]
        needed = reachable(kept, lambda op: [value.op for value in op.operands if value.op and value.op in invariants])
        return [op for op in invariants if op in needed]
