"""Loads and stores between global memory and registers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tiledsl.codegen_ptx import elements
from tiledsl.codegen_ptx.addresses import Access
from tiledsl.codegen_ptx.context import Context, lowers, runs
from tiledsl.codegen_ptx.emitter import Reg
from tiledsl.ir.layouts import Layout, Mode
from tiledsl.ir.nodes import Op, Value, root_array
from tiledsl.ir.types import RefType
from tiledsl.passes.analysis.coalescing import masked_vector
from tiledsl.passes.analysis.references import Reference
from tiledsl.passes.analysis.vectorization import Vectors, vectors_of
from tiledsl.passes.layout.choices import coalesced, for_index
from tiledsl.passes.layout.propagation import access_layout
from tiledsl.targets import VECTOR_BYTES

_STREAMING = "global.cs"
"""What it touches is the first to be evicted."""
Run = tuple[list[int], Reg, Reg]
"""Registers that are neighbours in memory, their address, and whether to access them."""


def store_layout(context: Context, target: Value, value: Value) -> Layout:
    """The layout in which `value` is written to all of `target`."""
    if value.shape == target.shape:
        return context.layout(value)
    if not isinstance(target.type, RefType) or not (reference := Reference.of(target)).gathers:
        return access_layout(target, context.role.warps)
    return gather_layout(context, reference)


def gather_layout(context: Context, reference: Reference) -> Layout:
    """The coalesced layout for which a gather's indices were laid out. Less or more may be known of its runs by now."""
    layouts = (coalesced(replace(reference, run=1 << n), context.role.warps) for n in range(VECTOR_BYTES.bit_length()))
    return next(
        layout
        for layout in layouts
        if all(context.layout(index.value) == for_index(layout, reference.shape, index) for index in reference.gathers)
    )


def located_runs(
    context: Context, access: Access, layout: Layout, mask: Value | None, count: int, when: Reg | None = None
) -> list[Run]:
    rank, when = len(access.shape), when or context.code.true
    if mask and mask.is_scalar:
        when, mask = when & context.scalar(mask), None
    groups = runs(layout, rank, access.reference.contiguous_dim, count)
    located = access.locate(context.corner(layout, rank), [offset for offset, _ in groups], layout, when)
    keep = context.spread(mask, layout, access.shape) if mask else [context.code.true] * layout.register_count
    return [
        (numbers, address, valid & keep[numbers[0]])
        for (_, numbers), (address, valid) in zip(groups, located, strict=True)
    ]


def widest_first(access: Access, layout: Layout, mask: Value | None, emit: Callable[[int], list[Reg]]) -> list[Reg]:
    """Emit an access with the widest vectors that may be legal, and a scalar fallback for tiles where they are not."""
    count = masked_vector(access.reference, layout, mask, access.context.ranges)
    return access.code.choose(access.vector_condition(count), partial(emit, count), partial(emit, 1))


def global_space(context: Context, ref: Value) -> str:
    """`ld.global.nc` needs an array that nothing writes, and under PDL the previous kernel may still be writing it."""
    return "global" if root_array(ref) in context.selected.written or context.code.features.pdl else "global.nc"


@lowers("load")
def _load(context: Context, op: Op) -> None:
    source, mask, fill = op.operands
    access, layout, dtype = Access(context, source), context.layout(op.result), source.dtype
    fills = context.spread(fill, layout, source.shape)
    space = _STREAMING if op in context.streamed else global_space(context, source)

    def emit(count: int) -> list[Reg]:
        loaded = list(fills)
        for numbers, address, valid in located_runs(context, access, layout, mask, count):
            run = elements.load(space, address, count, dtype, valid, [fills[number] for number in numbers])
            for number, element in zip(numbers, run, strict=True):
                loaded[number] = element
        return elements.compact(loaded, dtype)

    if (traded := _in_whole_sectors(access, layout, mask)) and fill.is_scalar and not access.reference.gathers:
        layout, accumulator = traded, layout
        words = widest_first(access, layout, mask, emit)
        # The shuffles wait for the loads, so they come as late as they can.
        uses = context.uses
        users = (uses.lift(each, uses.block[op]) or op for each in uses.users[op.result])
        user = min(users, key=uses.position.__getitem__, default=op)

        def finish() -> None:
            loaded = elements.expand(words, layout.register_count, dtype)
            context[op.result] = _traded(context, access, loaded, layout, accumulator)

        (context.after if user is op else context.before)[user].append(finish)
    elif vectors := vectors_of(op, layout, context.kernel, context.ranges, context.selected.written):
        context[op.result] = _load_vectors(context, access, space, layout, vectors, context.scalar(mask), fills[0])
    else:
        context[op.result] = elements.expand(widest_first(access, layout, mask, emit), layout.register_count, dtype)
    if op.result.is_scalar and context.selected.rings and not context.selected.needs_one_thread(context.role.op):
        # Once ptxas knows that all lanes agree, what follows from the value can live in uniform registers.
        context[op.result] = [elements.shuffle("idx", context.scalar(op.result), 0)]


def _load_vectors(
    context: Context, access: Access, space: str, layout: Layout, vectors: Vectors, mask: Reg, fill: Reg
) -> list[Reg]:
    """Only those that this thread does not hold already."""
    missing = {key: position for key, position in vectors.positions.items() if key not in context.loaded}
    corner = context.corner(layout, len(access.shape))
    if any(vectors.shifts):
        located = access.locate_shifted(corner, vectors.shifts, list(missing.values()), mask)
    else:
        spans = [number for number, axis in enumerate(access.axes) if axis.index.span]
        offsets = [tuple(position[n] for n in spans) for position in missing.values()]
        located = access.locate(corner, offsets, layout, mask)
    for key, (address, valid) in zip(missing, located, strict=True):
        context.loaded[key] = elements.load(
            space, address, vectors.length, access.dtype, valid, [fill] * vectors.length
        )
    return [context.loaded[key][place] for key, place in vectors.elements]


def _in_whole_sectors(access: Access, layout: Layout, mask: Value) -> Layout | None:
    """In an accumulator's layout, four lanes each hold a pair from every 8 elements of a row.

    After a transpose among them, each has 8 neighbours. For 16 bits, that is the layout in which to access memory.
    """
    dim = access.reference.contiguous_dim
    steps = next((mode for mode in layout.registers if mode[1:] == (dim, 8)), None)
    is_matrix = sum(size > 1 for size in access.shape) > 1
    if access.reference.vector != 8 or access.dtype.bits != 16 or not mask.is_scalar or not is_matrix:
        return None
    if layout.lanes[0] != Mode(4, dim, 2) or not steps or steps.size % 4 or access.reference.run > 1:
        return None
    changes = {Mode(2, dim, 1): Mode(8, dim, 1), layout.lanes[0]: Mode(4, dim, 8)}
    return layout.map(lambda mode: [Mode(mode.size // 4, dim, 32) if mode == steps else changes.get(mode, mode)])


def _traded(context: Context, access: Access, values: list[Reg], old: Layout, new: Layout) -> list[Reg]:
    """From an accumulator's layout to that of `_in_whole_sectors`, or back."""
    dim, rank, code, dtype = access.reference.contiguous_dim or 0, len(access.shape), context.code, access.dtype
    is_back = old.run_length(dim) == 8
    accumulator, traded = (new, old) if is_back else (old, new)
    pairs, result = dict(runs(accumulator, rank, dim, 2)), list(values)
    for offset, numbers in runs(traded, rank, dim, 8):
        places = (tuple(at + 8 * n * (axis == dim) for axis, at in enumerate(offset)) for n in range(4))
        apart = [number for place in places for number in pairs[place]]
        words = elements.pack([values[number] for number in (numbers if is_back else apart)], dtype)
        for bit, low in (1, 0), (1, 2), (2, 0), (2, 1):
            is_high, kept = (context.role.lane & bit).differs(0), (words[low], words[low + bit])
            got = elements.shuffle("bfly", code.select(is_high, *kept), bit)
            words[low], words[low + bit] = code.select(is_high, got, kept[0]), code.select(is_high, kept[1], got)
        for number, element in zip(apart if is_back else numbers, elements.unpack(words, 8, dtype), strict=True):
            result[number] = element
    return result


@lowers("store")
def _store(context: Context, op: Op) -> None:
    target, value, mask = op.operands
    access, layout = Access(context, target), store_layout(context, target, value)
    values, owns = context.spread(value, layout, target.shape), context.owns(layout) & context.role.is_real
    space = _STREAMING if op in context.streamed else "global"
    if traded := _in_whole_sectors(access, layout, mask):
        layout, values = traded, _traded(context, access, values, layout, traded)

    def emit(count: int) -> list[Reg]:
        for numbers, address, valid in located_runs(context, access, layout, mask, count, owns):
            elements.store(space, address, [values[number] for number in numbers], target.dtype, valid)
        return []

    widest_first(access, layout, mask, emit)
