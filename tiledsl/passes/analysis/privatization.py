"""Privatization: a block adds into a small table in shared memory, and adds that to the array once, as for a histogram.

    for rows in ...:                               table = zeros(bins)
        atomic_add(counts[n, levels], 1)    =>     for rows in ...: atomic_add(table[levels], 1)
                                                   atomic_add(counts[n, :], table)

Nothing in the kernel may read the array or order its accesses, so nothing can tell when the additions arrive. Whether
the axis fits the table is tested as the kernel runs.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tiledsl.ir.nodes import KernelIR, Op
from tiledsl.ir.table import is_mma, is_serial_loop
from tiledsl.passes.analysis.alias import is_plain_addition, unordered_writes
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.analysis.ranges import RangeAnalysis
from tiledsl.passes.analysis.references import Reference

BIN_BYTES = 4
_BINS_FOR_A_WARP, _MOST_BINS, _LEAST_BINS = 512, 4096, 32
_MOST_TABLES = 4


class Table(NamedTuple):
    scope: Op
    """The outermost loop in which only the gathered axis moves, or else the atomic itself."""
    axis: int
    bins: int


def private_tables(kernel: KernelIR) -> dict[Op, Table]:
    ops = list(kernel.body.walk())
    atomics = [op for op in ops if op.name == "atomic" and op.result.dtype.itemsize == BIN_BYTES]
    if not atomics or len(kernel.roles) != 1 or kernel.roles[0].attrs["replicas"] > 1:
        return {}
    if any(is_mma(op) or op.name in ("pipeline", "shared") for op in ops):
        return {}
    uses, ranges, found = Uses(kernel), RangeAnalysis(kernel), dict[Op, Table]()
    for op in sorted(unordered_writes(kernel, ranges, uses).intersection(atomics), key=uses.position.__getitem__):
        reference = Reference.of(op.operands[0])
        moving = [axis for axis, index in enumerate(reference.indices) if index.dims]
        if not is_plain_addition(op, uses) or reference.array.op or len(moving) != 1 or not reference.gathers:
            continue
        fixed = [index.value for index in reference.indices if not index.dims]
        loops = [each for each in uses.ancestors(op) if is_serial_loop(each)]
        loops = [loop for loop in loops if not any(uses.within(value, loop) for value in fixed)]
        scope = min(loops, key=uses.position.__getitem__, default=op)
        additions = math.prod(reference.shape) * uses.frequency(op) // uses.frequency(scope)
        bins = min(additions // 2, _BINS_FOR_A_WARP * kernel.roles[0].attrs["warps"], _MOST_BINS)
        size = reference.type.shape[moving[0]]
        if bins >= (size if isinstance(size, int) else _LEAST_BINS) > 0 and len(found) < _MOST_TABLES:
            found[op] = Table(scope, moving[0], size if isinstance(size, int) else bins)
    return found
