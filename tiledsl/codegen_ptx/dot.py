"""Lowering dots: by the target's MMA atom where the layouts allow, and otherwise as a loop of FMAs."""

from __future__ import annotations

import itertools
import math

from tiledsl.codegen_ptx import arithmetic, casts, elements, mma_sync, wgmma
from tiledsl.codegen_ptx.context import Context, lowers
from tiledsl.codegen_ptx.emitter import Reg, Variable, assign
from tiledsl.codegen_ptx.shared_memory import Buffer
from tiledsl.diagnostics import Code, error
from tiledsl.ir.nodes import Op
from tiledsl.ir.table import metadata_of, scales_of
from tiledsl.passes.analysis.mma import TiledMma

_ATOMS = {"wgmma": wgmma.lower, "mma.sync": mma_sync.lower}
_K_STEP, _MOST_FMAS = 4, 512
"""Of the loop of FMAs: the part of K whose operands are read together, and the size of its unrolled body."""


@lowers("dot_async")
def _dot(context: Context, op: Op) -> None:
    tiling = context.selected.tilings[op]
    if op.sync.wait_group is not None:
        context[op.operands[2]] = wgmma.wait(context.code, context[op.operands[2]], op.sync.wait_group)
    if isinstance(tiling, TiledMma):
        context[op.result] = _ATOMS[tiling.atom.name](context, op, tiling)
    elif scales_of(op) or metadata_of(op):
        raise error(Code.LAYOUT, f"this dot cannot use the tensor cores: {tiling.cause}", op.location, tiling.remedy)
    elif op.operands[0].is_tile:
        raise error(
            Code.LAYOUT, f"this dot cannot run: {tiling.cause}", op.location, "write its first operand to a buffer"
        )
    else:
        context[op.result] = _by_fma(context, op)


def _by_fma(context: Context, op: Op) -> list[Reg]:
    code, layout, shape, dtype = context.code, context.layout(op.result), op.result.shape, op.result.dtype
    zeros = [elements.constant(code, 0, dtype)] * layout.register_count
    sums = [Variable(value) for value in (context[op.operands[2]] if len(op.operands) > 2 else zeros)]
    corner, offsets = context.corner(layout, 2), layout.offsets(2)
    buffers = [Buffer(context, operand) for operand in op.operands[:2]]

    depth = op.operands[0].shape[1]
    step = math.gcd(
        depth, _K_STEP, *(each.vector for each, dim in zip(buffers, (1, 0), strict=True) if each.contiguous_dim == dim)
    )

    def factors(dim: int, first: Reg) -> dict[tuple[int, int], Reg]:
        """This thread's rows of `a`, or columns of `b`, for one step along K. Padding repeats the last."""
        found, buffer = {}, buffers[dim]
        along_k = buffer.contiguous_dim != dim
        count = step if along_k else math.gcd(buffer.vector, layout.run_length(dim))
        width, places = 1 if along_k else count, dict.fromkeys(offset[dim] for offset in offsets)
        for offset, k in itertools.product((at for at in places if at % width == 0), range(0, step, count // width)):
            position = corner[dim] + offset
            position = position.at_most(shape[dim] - width) if layout.extent(dim) > shape[dim] else position
            address = buffer.address([first + k, position] if dim else [position, first + k])
            for number, element in enumerate(elements.load("shared", address, count, buffer.dtype)):
                key = (offset, k + number) if along_k else (offset + number, k)
                found[key] = casts.convert(element, buffer.dtype, dtype)
                if op.attrs["precision"] == "tf32":
                    found[key] = (element.bitcast("i32") & -(1 << 13)).bitcast("float")
        return found

    # Unrolling to the swizzle's period turns most of the addresses into constants.
    unrolled = next(
        n for n in (8, 4, 2, 1) if n == 1 or (depth % (n * step) == 0 and n * step * len(sums) <= _MOST_FMAS)
    )
    with code.loop(code.integer(0), depth // (unrolled * step)) as iteration:
        totals = [total.get() for total in sums]
        for first in range(0, unrolled * step, step):
            rows, columns = (factors(dim, iteration * (unrolled * step) + first) for dim in (0, 1))
            for k in range(step):
                triples = [(rows[m, k], columns[n, k], total) for (m, n), total in zip(offsets, totals, strict=True)]
                totals = [
                    arithmetic.apply("fma", each, dtype) if dtype.is_float else each[0] * each[1] + each[2]
                    for each in triples
                ]
        assign(sums, totals)
    return [total.get() for total in sums]
