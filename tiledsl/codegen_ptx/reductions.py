"""Reductions in any order: within each thread, then across lanes, then across warps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

from tiledsl import semantics
from tiledsl.codegen_ptx import arithmetic, casts, elements, maths
from tiledsl.codegen_ptx.context import Context, lowers
from tiledsl.codegen_ptx.emitter import Reg
from tiledsl.codegen_ptx.shared_scratch import along_axis, from_warps
from tiledsl.ir.dtypes import DType, bool_, float32
from tiledsl.ir.layouts import Layout, Mode, weights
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
    own = [rows[offset] for offset in context.layout(op.result).offsets(rank)]
    partial = [in_thread(row) for row in own]
    if op in context.partial.addends and dtype == source.dtype and max(map(len, own)) < _LONG_SUM:
        (step, term), row_of = context.partial.addends[op], dict(zip(partial, own, strict=True))

        def accumulate() -> None:
            """Starting from the running total, every product fuses into an FMA."""
            pairs = zip(context[step.operands[step.operands[0] is term]], context[term], strict=True)
            context[step.result] = [chain([total, *row_of[share]]) for total, share in pairs]

        context.after[step].append(accumulate)
    if op not in context.partial.deferred:
        threads = context.partial.threads.get(op)
        partial = _exchange(context, partial, kind, dtype, threads or layout, 0 if threads else axis)
    context[op.result] = [casts.narrow(value, source.dtype) for value in partial]


def finish_accumulations(context: Context, loop: Op) -> None:
    """Combine the threads' shares of what a loop has accumulated."""
    for each, threads in context.partial.after_loops:
        if each.loop is loop:
            result, dtype = each.result, each.result.dtype
            shares = [casts.widen(value, dtype) for value in context[result]]
            totals = _exchange(context, shares, each.kind, casts.working_type(dtype), threads, 0)
            context[result] = [casts.narrow(value, dtype) for value in totals]


def _warp_extreme(x: Reg, kind: str) -> Reg:
    """One `redux` in place of five shuffles. Floats order as integers once the magnitudes below 0 are inverted."""

    def ordered(bits: Reg) -> Reg:
        return bits ^ bits.binary("ashr", 31) >> 1

    sign = 0 if kind == "maximum" else 1 << 31
    # This makes every NaN the greatest.
    key = x.code.select(maths.compare("uno", x), 0x7FFFFFFF, ordered(x.bitcast("i32") ^ sign))
    return (ordered(x.code.ptx("redux.sync.max.s32 $0, $1, -1;", key, out=["i32"])[0]) ^ sign).bitcast("float")


def _exchange(context: Context, partial: list[Reg], kind: str, dtype: DType, layout: Layout, axis: int) -> list[Reg]:
    """Combine each value over the threads that lie along `axis`."""
    code, is_whole_warp = context.code, all(mode.dim == axis for mode in layout.lanes)

    def combine(x: Reg, y: Reg) -> Reg:
        # Without contraction into an FMA, both lanes of a butterfly shuffle get the same bits.
        exact = dtype.is_float and kind in ("add", "mul")
        return code.pure(x.ty, f"f{kind} {x}, {y.ref}") if exact else arithmetic.apply(kind, (x, y), dtype)

    if dtype == bool_ and all(mode.dim in (axis, None) for mode in layout.lanes):
        instruction = f"vote.sync.{'any' if kind == 'maximum' else 'all'}.pred $0, $1, -1;"
        partial = [code.ptx(instruction, value, out=["i1"])[0] for value in partial]
    elif kind in _REDUX and dtype.is_integer and dtype.bits == 32 and is_whole_warp:
        instruction = f"redux.sync.{_REDUX[kind]}.{'s' if dtype.kind == 'int' else 'u'}32 $0, $1, -1;"
        partial = [code.ptx(instruction, value, out=["i32"])[0] for value in partial]
    elif kind in ("minimum", "maximum") and dtype == float32 and is_whole_warp:
        partial = [_warp_extreme(value, kind) for value in partial]
    else:
        for mode, weight in weights(layout.lanes):
            for bit in range(mode.size.bit_length() - 1) if mode.dim == axis else ():
                partial = [combine(value, elements.shuffle("bfly", value, weight << bit)) for value in partial]
    if across := [(mode, weight) for mode, weight in weights(layout.warps) if mode.dim == axis]:
        gathered = along_axis(context, partial, dtype, layout, axis) or from_warps(
            context, [(value, dtype) for value in partial], warps_along(context.role.warp, across)
        )
        partial = [reduce(combine, values) for values in gathered]
    return partial
