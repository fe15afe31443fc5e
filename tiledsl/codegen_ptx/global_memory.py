"""Loads and stores between global memory and registers."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from tiledsl.codegen_ptx import elements
from tiledsl.codegen_ptx.addresses import Access
from tiledsl.codegen_ptx.context import Context, lowers, runs
from tiledsl.codegen_ptx.emitter import Reg
from tiledsl.ir.layouts import Layout, Mode
from tiledsl.ir.nodes import Op, Value, root_array
from tiledsl.passes.layout.registers import access_layout

Run = tuple[list[int], Reg, Reg]
"""Registers that are neighbours in memory, their address, and whether to access them."""


def store_layout(context: Context, target: Value, value: Value) -> Layout:
    """The layout in which `value` is written to all of `target`."""
    if value.shape == target.shape:
        return context.layout(value)
    return access_layout(target, context.role.warps)


def located_runs(context: Context, access: Access, layout: Layout, mask: Value | None, count: int) -> list[Run]:
    rank = len(access.shape)
    groups = runs(layout, rank, access.reference.contiguous_dim, count)
    located = access.locate(context.corner(layout, rank), [offset for offset, _ in groups], layout)
    keep = context.spread(mask, layout, access.shape) if mask else [context.code.true] * layout.register_count
    return [
        (numbers, address, valid & keep[numbers[0]])
        for (_, numbers), (address, valid) in zip(groups, located, strict=True)
    ]


def widest_first(access: Access, layout: Layout, mask: Value | None, emit: Callable[[int], list[Reg]]) -> list[Reg]:
    """Emit an access with the widest vectors that may be legal, and a scalar fallback for tiles where they are not."""
    dim, count = access.reference.contiguous_dim, 1
    if dim is not None and not (mask and mask.shape and mask.shape[dim] > 1):
        count = math.gcd(access.reference.vector, layout.run_length(dim))
    return access.code.choose(access.vector_condition(count), partial(emit, count), partial(emit, 1))


def global_space(context: Context, ref: Value) -> str:
    """`ld.global.nc` needs an array that nothing writes, and under PDL the previous kernel may still be writing it."""
    return "global" if root_array(ref) in context.selected.written or context.code.features.pdl else "global.nc"


@lowers("load")
def _load(context: Context, op: Op) -> None:
    source, mask, fill = op.operands
    access, layout, dtype = Access(context, source), context.layout(op.result), source.dtype
    fills, space = context.spread(fill, layout, source.shape), global_space(context, source)

    def emit(count: int) -> list[Reg]:
        loaded = list(fills)
        for numbers, address, valid in located_runs(context, access, layout, mask, count):
            run = elements.load(space, address, count, dtype, valid, [fills[number] for number in numbers])
            for number, element in zip(numbers, run, strict=True):
                loaded[number] = element
        return elements.compact(loaded, dtype)

    context[op.result] = elements.expand(widest_first(access, layout, mask, emit), layout.register_count, dtype)
    if op.result.is_scalar and context.selected.rings and not context.selected.needs_one_thread(context.role.op):
        # Once ptxas knows that all lanes agree, what follows from the value can live in uniform registers.
        context[op.result] = [elements.shuffle("idx", context.scalar(op.result), 0)]


def _in_whole_sectors(context: Context, layout: Layout, values: list[Reg], access: Access) -> tuple[Layout, list[Reg]]:
    """Shuffle an accumulator so that its stores fill whole sectors.

    Four lanes each hold 4 bytes of every 16 in a row. After a transpose among them, each stores 16 bytes at a time.
    """
    dim, rank, code = access.reference.contiguous_dim, len(access.shape), context.code
    steps = next((mode for mode in layout.registers if mode[1:] == (dim, 8)), None)
    if layout.lanes[0] != Mode(4, dim, 2) or not steps or steps.size % 4:
        return layout, values
    changes = {Mode(2, dim, 1): Mode(8, dim, 1), layout.lanes[0]: Mode(4, dim, 8)}
    traded = layout.map(lambda mode: [Mode(mode.size // 4, dim, 32) if mode == steps else changes.get(mode, mode)])
    pairs, result = dict(runs(layout, rank, dim, 2)), list(values)
    for offset, numbers in runs(traded, rank, dim, 8):
        places = (tuple(at + 8 * n * (axis == dim) for axis, at in enumerate(offset)) for n in range(4))
        words = [elements.pack([values[number] for number in pairs[place]], access.dtype)[0] for place in places]
        for bit, low in (1, 0), (1, 2), (2, 0), (2, 1):
            is_high, kept = (context.role.lane & bit).differs(0), (words[low], words[low + bit])
            got = elements.shuffle("bfly", code.select(is_high, *kept), bit)
            words[low], words[low + bit] = code.select(is_high, got, kept[0]), code.select(is_high, kept[1], got)
        for number, element in zip(numbers, elements.unpack(words, 8, access.dtype), strict=True):
            result[number] = element
    return traded, result


@lowers("store")
def _store(context: Context, op: Op) -> None:
    target, value, mask = op.operands
    access, layout = Access(context, target), store_layout(context, target, value)
    values, owns = context.spread(value, layout, target.shape), context.owns(layout) & context.role.is_real
    if access.reference.vector == 8 and target.dtype.bits == 16 and mask.is_scalar:
        layout, values = _in_whole_sectors(context, layout, values, access)

    def emit(count: int) -> list[Reg]:
        for numbers, address, valid in located_runs(context, access, layout, mask, count):
            elements.store("global", address, [values[number] for number in numbers], target.dtype, valid & owns)
        return []

    widest_first(access, layout, mask, emit)
