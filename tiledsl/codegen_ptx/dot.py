"""Lowering dots: by the target's MMA atom where the layouts allow, and otherwise as a loop of FMAs."""

from __future__ import annotations

from tiledsl.codegen_ptx import arithmetic, casts, elements, mma_sync, wgmma
from tiledsl.codegen_ptx.context import Context, lowers
from tiledsl.codegen_ptx.emitter import Reg, Variable, assign
from tiledsl.codegen_ptx.shared_memory import Buffer
from tiledsl.diagnostics import Code, error
from tiledsl.ir.nodes import Op

_ATOMS = {"wgmma": wgmma.lower, "mma.sync": mma_sync.lower}


@lowers("dot_async")
def _dot(context: Context, op: Op) -> None:
    tiling = context.selected.tilings[op]
    if op.sync.wait_group is not None:
        context[op.operands[2]] = wgmma.wait(context.code, context[op.operands[2]], op.sync.wait_group)
    if not isinstance(tiling, str):
        context[op.result] = _ATOMS[tiling.atom.name](context, op, tiling)
    elif op.operands[0].is_tile:
        raise error(Code.LAYOUT, f"this dot cannot run: {tiling}", op.location, "write its first operand to a buffer")
    else:
        context.advise(Code.SLOW_DOT, f"this dot does not use the tensor cores: {tiling}", op)
        context[op.result] = _by_fma(context, op)


def _by_fma(context: Context, op: Op) -> list[Reg]:
    code, layout, shape, dtype = context.code, context.layout(op.result), op.result.shape, op.result.dtype
    zeros = [elements.constant(code, 0, dtype)] * layout.register_count
    sums = [Variable(value) for value in (context[op.operands[2]] if len(op.operands) > 2 else zeros)]
    corner, offsets = context.corner(layout, 2), layout.offsets(2)
    buffers = [Buffer(context, operand) for operand in op.operands[:2]]

    def factors(dim: int, k: Reg) -> dict[int, Reg]:
        """This thread's rows of `a`, or columns of `b`, at `k`. Padding repeats the last."""
        found, buffer = {}, buffers[dim]
        for offset in dict.fromkeys(offset[dim] for offset in offsets):
            position = corner[dim] + offset
            position = position.at_most(shape[dim] - 1) if layout.extent(dim) > shape[dim] else position
            (element,) = elements.load(
                "shared", buffer.address([k, position] if dim else [position, k]), 1, buffer.dtype
            )
            found[offset] = casts.convert(element, buffer.dtype, dtype)
            if op.attrs["precision"] == "tf32":
                found[offset] = (element.bitcast("i32") & -(1 << 13)).bitcast("float")
        return found

    with code.loop(code.integer(0), op.operands[0].shape[1]) as k:
        rows, columns = factors(0, k), factors(1, k)
        triples = [(rows[m], columns[n], total.get()) for (m, n), total in zip(offsets, sums, strict=True)]
        assign(
            sums, [arithmetic.apply("fma", (x, y, z), dtype) if dtype.is_float else x * y + z for x, y, z in triples]
        )
    return [total.get() for total in sums]
