"""Make a wait for a flag part of the address of each access to a peer array that follows it.

    wait_for_flag(flags, m)                     zero = after_flag(flags, m)
    for k { load(inbox[rank, m, k]) }     =>    for k { load(inbox[rank + zero, m, k]) }

No pass can then move an access above its wait. The wait goes to the role and to the stage that its load goes to.
"""

from __future__ import annotations

from tiledsl.ir.nodes import Block, KernelIR, Op, Value, root_array
from tiledsl.ir.ranks import is_peers
from tiledsl.ir.table import is_reference
from tiledsl.passes.rewrite import Rewriter


def attach_waits(kernel: KernelIR) -> KernelIR:
    return _Attach(kernel).run()


class _Attach(Rewriter):
    def __init__(self, kernel: KernelIR) -> None:
        super().__init__(kernel)
        self._zeros: list[Value] = []

    def region(self, block: Block) -> Block:
        outside = list(self._zeros)
        new, self._zeros = super().region(block), outside
        return new

    def visit(self, op: Op) -> None:
        if op.name == "wait_for_flag":
            self._zeros.append(self.builder.emit("after_flag", *map(self.get, op.operands)))
            return
        operands = [self.get(each) for each in op.operands]
        for place, ref in enumerate(op.operands if self._zeros else ()):
            if (made := ref.made_by(*is_reference)) and is_peers(root_array(ref)):
                array, rank, *indices = map(self.get, made.operands)
                rank = self.builder.emit("cast", rank, dtype=self._zeros[0].dtype)
                for zero in self._zeros:
                    rank = self.builder.emit("add", rank, zero)
                operands[place] = self.builder.emit(made.name, array, rank, *indices)
        self.copy(op, operands)
