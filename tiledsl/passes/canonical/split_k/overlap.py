"""Overlap the rounds of independent `cluster_reduce`s. A block waits for each where its result is first used.

    a = cluster_reduce(x)              a = cluster_reduce(x)
    mean = a / n               =>      b = cluster_reduce(y)
    b = cluster_reduce(y)              mean = a / n

Only arithmetic that is no larger than the results moves, so no tile lives longer.
"""

from __future__ import annotations

import math

from tiledsl.ir.nodes import Block, KernelIR, Op, Value
from tiledsl.passes.analysis.liveness import is_pure
from tiledsl.passes.rewrite import Rewriter


def overlap_cluster_reductions(kernel: KernelIR) -> KernelIR:
    return _Overlap(kernel).run()


def _size(op: Op) -> int:
    return max((math.prod(each.shape) for each in op.results if each.is_tile), default=1)


def _reordered(ops: list[Op]) -> list[Op]:
    order, delayed, awaited = list[Op](), list[Op](), dict[Value, int]()
    left = sum(op.name == "cluster_reduce" for op in ops)
    for op in ops:
        sizes = [awaited[each] for each in op.operands if each in awaited]
        if sizes and left and is_pure(op) and _size(op) <= max(sizes):
            delayed.append(op)
            awaited.update(dict.fromkeys(op.results, max(sizes)))
            continue
        if sizes or op.regions or not left:
            order, delayed, awaited = order + delayed, [], {}
        order.append(op)
        if op.name == "cluster_reduce":
            left, awaited[op.result] = left - 1, _size(op)
    return order + delayed


class _Overlap(Rewriter):
    def inline(self, block: Block) -> list[Value]:
        return super().inline(Block(block.args, _reordered(block.ops), block.yields))
