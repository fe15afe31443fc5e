"""Reductions in any order: within each thread, then across lanes, then across warps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

from tiledsl import semantics
from tiledsl.codegen_ptx import arithmetic, casts, elements
from tiledsl.codegen_ptx.context import Context, lowers
from tiledsl.codegen_ptx.emitter import Reg
from tiledsl.codegen_ptx.shared_scratch import along_axis, from_warps
from tiledsl.ir.layouts import Mode, weights
from tiledsl.ir.nodes import Op
from tiledsl.ir.types import Shape

_REDUX = {"add": "add", "minimum": "min", "maximum": "max"}
"""One instruction does these for a whole warp's 32-bit integers."""
_LONG_SUM = 32
"""From this many elements in a thread, a sum beside dots takes two accumulators: few warps hide its latency there.

A memory-bound kernel keeps one, since the longer live ranges cost it occupancy.
"""


def warps_along(warp: Reg, modes: Sequence[tuple[Mode, int]]) -> list[Reg]:
    """The warps that differ from this one only in `modes`."""
    found = [warp]
    for mode, weight in modes:
        first = [other - other // weight % mode.size * weight for other in found]
        found = [other + value * weight for value in range(mode.size) for other in first]
    return found


@lowers("reduce")
def _reduce(context: Context, op: Op) -> None:
    (source,), axis, kind, code = op.operands, op.attrs["axis"], op.attrs["kind"], context.code
    layout, rank, dtype = context.layout(source), len(source.shape), casts.working_type(source.dtype)
    identity = elements.constant(code, semantics.identity(kind, dtype), dtype)

    def combine(x: Reg, y: Reg) -> Reg:
        # Without contraction into an FMA, both lanes of a butterfly shuffle get the same bits.
        exact = dtype.is_float and kind in ("add", "mul")
        return code.pure(x.ty, f"f{kind} {x}, {y.ref}") if exact else arithmetic.apply(kind, (x, y), dtype)

    def in_thread(row: list[Reg]) -> Reg:
        is_long_sum = context.has_dots and kind == "add" and dtype.is_float and len(row) >= _LONG_SUM
        return chain([chain(row[::2]), chain(row[1::2])] if is_long_sum else row)

    def chain(row: list[Reg]) -> Reg:
        return reduce(lambda x, y: arithmetic.apply(kind, (x, y), dtype), row)

    rows: dict[Shape, list[Reg]] = defaultdict(list)
    inside = context.inside(layout, source.shape, [axis])
    for offset, element, real in zip(layout.offsets(rank), context[source], inside, strict=True):
        rows[(*offset[:axis], 0, *offset[axis + 1 :])].append(
            code.select(real, casts.widen(element, source.dtype), identity)
        )
    own = (rows[offset] for offset in context.layout(op.result).offsets(rank))
    partial = [in_thread(row) for row in own]
    if kind in _REDUX and dtype.is_integer and dtype.bits == 32 and all(mode.dim == axis for mode in layout.lanes):
        instruction = f"redux.sync.{_REDUX[kind]}.{'s' if dtype.kind == 'int' else 'u'}32 $0, $1, -1;"
        partial = [code.ptx(instruction, value, out=["i32"])[0] for value in partial]
    else:
        for mode, weight in weights(layout.lanes):
            for bit in range(mode.size.bit_length() - 1) if mode.dim == axis else ():
                partial = [combine(value, elements.shuffle("bfly", value, weight << bit)) for value in partial]
    if across := [(mode, weight) for mode, weight in weights(layout.warps) if mode.dim == axis]:
        gathered = along_axis(context, partial, dtype, layout, axis) or from_warps(
            context, [(value, dtype) for value in partial], warps_along(context.role.warp, across)
        )
        partial = [reduce(combine, values) for values in gathered]
    context[op.result] = [casts.narrow(value, source.dtype) for value in partial]
