"""FlashAttention-3's ping-pong: the warpgroups of a role issue their dots in turn.

    for n in ...:                       for n in ...:
        s = dot_async(q, k)                 take_turn(among=warpgroups)
        o = dot_async(p, v, o)    =>        s = dot_async(q, k); o = dot_async(p, v, o)
        softmax(await(s))                   pass_turn(among=warpgroups)
                                            softmax(await(s))

Left alone, warpgroups fall into step, so that all want the tensor cores at once and then all want the other units. With
turns, one's softmax overlaps another's dots, as the solver assumed. Only a pinned plan switches this on: on an H100,
turns gain nothing once a loop's iterations overlap, and lose up to 4% at head dim 64.
"""

from __future__ import annotations

from collections.abc import Sequence

from tiledsl.ir.nodes import Block, KernelIR, Op, Value
from tiledsl.ir.table import is_await
from tiledsl.passes.allocation.shared_memory import may_block_warpgroups
from tiledsl.passes.rewrite import Rewriter


def ping_pong(kernel: KernelIR) -> KernelIR:
    return _PingPong(kernel).run()


class _PingPong(Rewriter):
    def __init__(self, kernel: KernelIR) -> None:
        super().__init__(kernel)
        role = kernel.roles[-1]
        self.runs: dict[Block, tuple[int, int]] = {}
        for body in (op.regions[0] for op in role.walk() if op.name == "for"):
            dots = [place for place, op in enumerate(body.ops) if op.name == "dot_async"]
            run: Sequence[Op] = body.ops[dots[0] : dots[-1] + 1] if dots else ()
            if run and not any(is_await(op) or may_block_warpgroups(op, role, self.uses) for op in run):
                self.runs[body] = dots[0], dots[-1] + 1

    def inline(self, block: Block) -> list[Value]:
        if block not in self.runs:
            return super().inline(block)
        first, end = self.runs[block]
        for name, ops in ("take_turn", block.ops[:first]), ("pass_turn", block.ops[first:end]):
            super().inline(Block(ops=ops))
            self.builder.op(name, attrs={"among": "warpgroups"})
        return super().inline(Block(ops=block.ops[end:], yields=block.yields))
