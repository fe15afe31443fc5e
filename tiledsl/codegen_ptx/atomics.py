"""Atomic updates of global memory: by `red` where nothing needs the old value, else by `atom` or a CAS loop."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tiledsl.codegen_ptx import arithmetic, elements
from tiledsl.codegen_ptx.addresses import Access
from tiledsl.codegen_ptx.context import Context, lowers, runs
from tiledsl.codegen_ptx.emitter import Reg, Variable
from tiledsl.codegen_ptx.global_memory import Run, located_runs, widest_first
from tiledsl.codegen_ptx.reductions import warps_along
from tiledsl.codegen_ptx.shared_scratch import from_warps
from tiledsl.ir.dtypes import DType, bfloat16
from tiledsl.ir.layouts import Layout, Mode, weights
from tiledsl.ir.nodes import Op, Value
from tiledsl.ir.table import is_atomic
from tiledsl.passes.analysis.layout_conversion import holder
from tiledsl.passes.analysis.privatization import BIN_BYTES
from tiledsl.targets import WARP

_SCOPES = {"block": "cta", "gpu": "gpu", "system": "sys"}


def _instruction(kind: str, dtype: DType) -> str:
    if kind in ("and", "or", "xor", "exchange", "cas"):
        return f"{'exch' if kind == 'exchange' else kind}.b{dtype.bits}"
    if dtype.is_float:
        return f"add{'.noftz' if dtype.bits == 16 else ''}.{dtype.short}"
    return f"{kind[:3]}.{'s' if dtype.kind == 'int' and kind != 'add' else 'u'}{dtype.bits}"


def update(
    kind: str,
    address: Reg,
    values: Sequence[Reg],
    dtype: DType,
    when: Reg,
    ordering: str = "relaxed.gpu",
    fetch: bool = False,
) -> Reg:
    """Update one element, and with `fetch` give its old value."""
    code, zero = address.code, elements.constant(address.code, 0, dtype)
    lacking = dtype == bfloat16 and kind == "add" and not code.features.bf16_arithmetic
    if lacking or (dtype.is_float and kind in ("minimum", "maximum")):
        return _by_cas_loop(kind, address, values[0], dtype, when, ordering)
    instruction = f"{ordering}.global.{_instruction(kind, dtype)}"
    if not fetch and kind not in ("exchange", "cas") and not ordering.startswith("acq"):
        code.ptx(f"red.{instruction} [$0], $1;", address, *values, when=when)
        return zero
    operands = ", ".join(f"${2 + number}" for number in range(len(values)))
    return code.ptx(f"atom.{instruction} $0, [$1], {operands};", address, *values, tied=[zero], when=when)[0]


def _add_run(address: Reg, values: Sequence[Reg], dtype: DType, ordering: str) -> None:
    """Add to adjacent elements with one vector `red`. It is atomic for each element, not for the vector."""
    operation, _, kind = _instruction("add", dtype).rpartition(".")
    text = f"red.{ordering}.global.{operation}.v{len(values)}.{kind} [$0], {elements.operand_list(1, len(values))};"
    address.code.ptx(text, address, *values)


def _by_cas_loop(kind: str, address: Reg, value: Reg, dtype: DType, when: Reg, ordering: str) -> Reg:
    """The hardware has no float minimum or maximum that propagates NaN, and before Hopper no bfloat16 addition."""
    code, zero = address.code, address.code.integer(0, f"i{dtype.bits}")
    seen, pending = Variable(zero), Variable(when)
    with code.repeat(pending.get):
        expected = seen.get()
        wanted = elements.to_bits(arithmetic.apply(kind, (elements.from_bits(expected, dtype), value), dtype))
        text = f"atom.{ordering}.global.cas.b{dtype.bits} $0, [$1], $2, $3;"
        (old,) = code.ptx(text, address, expected, wanted, out=[zero.ty])
        seen.set(old)
        pending.set(old.differs(expected))
    return elements.from_bits(seen.get(), dtype)


def open_tables(context: Context) -> None:
    """Arrange for each privatized atomic's table to be cleared before its scope, and added to the array after it."""
    for op, (_, table) in context.allocation.tables.items():
        context.before[table.scope].append(partial(_if_private, context, op, partial(_clear, context, op)))
        context.after[table.scope].append(partial(_if_private, context, op, partial(_flush, context, op)))


def _if_private(context: Context, op: Op, work: Callable[[], None], otherwise: bool = False) -> None:
    _, table = context.allocation.tables[op]
    fits = Access(context, op.operands[0]).axes[table.axis].high < table.bins + 1
    context.code.branch(~fits if otherwise else fits, work)


@contextlib.contextmanager
def _own_bins(context: Context, op: Op) -> Iterator[tuple[Reg, Reg]]:
    """A loop over this thread's bins and their addresses. It clears those that it flushes, which needs no order."""
    offset, table = context.allocation.tables[op]
    size = Access(context, op.operands[0]).axes[table.axis].high.resize("i32")
    with context.code.loop(context.role.thread, size, context.role.warps * WARP) as number:
        yield number, context.shared_address(offset) + number * BIN_BYTES


def _clear(context: Context, op: Op) -> None:
    with _own_bins(context, op) as (_, address):
        context.code.ptx("st.shared.b32 [$0], 0;", address)
    context.synchronise()


def _flush(context: Context, op: Op) -> None:
    access, (_, table) = Access(context, op.operands[0]), context.allocation.tables[op]
    (first, valid), stride = access.origin(), access.axes[table.axis].stride
    context.synchronise()
    with _own_bins(context, op) as (number, address):
        (bits,) = context.code.ptx("ld.shared.b32 $0, [$1];", address, out=["i32"])
        total, when = elements.from_bits(bits, access.dtype), valid & bits.differs(0) & context.role.is_real
        update("add", first + number.resize("i64") * stride, [total], access.dtype, when)


def _add_to_table(context: Context, op: Op) -> None:
    (target, value, mask), layout = op.operands, context.layout(op.result)
    access, (offset, table) = Access(context, target), context.allocation.tables[op]
    index, values = access.axes[table.axis].index, context.spread(value, layout, target.shape)
    bins = context.spread(index.value, layout, target.shape, index.dims)
    for (n,), _, valid in located_runs(context, access, layout, mask, 1):
        address = context.shared_address(offset) + bins[n].resize("i32", signed=False) * BIN_BYTES
        text = f"red.relaxed.cta.shared.{_instruction('add', access.dtype)} [$0], $1;"
        context.code.ptx(text, address, values[n], when=valid & context.owns(layout))


@lowers(*is_atomic)
def _atomic(context: Context, op: Op) -> None:
    if op in context.allocation.tables:
        _if_private(context, op, partial(_add_to_table, context, op))
        _if_private(context, op, partial(_in_global_memory, context, op), otherwise=True)
    else:
        _in_global_memory(context, op)


def _in_global_memory(context: Context, op: Op) -> None:
    target, *operands, mask = op.operands
    layout, dtype, fetch = context.layout(op.result), target.dtype, bool(context.uses.users[op.result])
    values = list(zip(*(context.spread(value, layout, target.shape) for value in operands), strict=True))
    ordering, owns = f"{op.attrs['order']}.{_SCOPES[op.attrs['scope']]}", context.owns(layout) & context.role.is_real
    kind, access = op.attrs.get("kind", "cas"), Access(context, target)
    plain_sum = kind == "add" and not fetch and op.attrs["order"] == "relaxed"
    has_vectors = plain_sum and dtype.is_float and dtype.bits <= 32 and context.code.features.vector_atomics
    if has_vectors and (fours := _in_fours(context, access, layout, mask, [each for (each,) in values])):
        layout, values = fours[0], [(each,) for each in fours[1]]

    def emit(count: int) -> list[Reg]:
        located = located_runs(context, access, layout, mask, count)
        if count == 1:
            old = [
                update(kind, address, values[n], dtype, valid & owns, ordering, fetch)
                for (n,), address, valid in located
            ]
            return old if fetch else []
        # ptxas branches around each vector that has a predicate, so those with the same one share a branch.
        alike = defaultdict[Reg, list[Run]](list)
        for run in located:
            alike[run[2] & owns].append(run)
        for valid, group in alike.items():
            context.code.branch(valid, partial(add_runs, group))
        return []

    def add_runs(group: list[Run]) -> None:
        for numbers, address, _ in group:
            _add_run(address, [values[number][0] for number in numbers], dtype, ordering)

    if has_vectors:
        widest_first(access, layout, mask, emit)
    elif old := emit(1):
        context[op.result] = _from_owners(context, old, layout, op)


def _in_fours(
    context: Context, access: Access, layout: Layout, mask: Value, values: list[Reg]
) -> tuple[Layout, list[Reg]] | None:
    """In an accumulator's layout a lane holds pairs. Neighbours trade them, which halves the requests to L2."""
    code, reference, rank = context.code, access.reference, len(access.shape)
    dim = reference.contiguous_dim
    steps = next((mode for mode in layout.registers if mode[1:] == (dim, 8)), None)
    if (
        access.dtype.bits != 32
        or reference.vector != 4
        or layout.lanes[0] != Mode(4, dim, 2)
        or not steps
        or reference.run > 1
    ):
        return None
    if steps.size % 2 or Mode(2, dim, 1) not in layout.registers or (mask.shape and mask.shape[dim or 0] > 1):
        return None
    changes = {
        Mode(2, dim, 1): [Mode(4, dim, 1)],
        layout.lanes[0]: [Mode(2, dim, 8), Mode(2, dim, 4)],
        steps: [Mode(steps.size // 2, dim, 16)],
    }
    traded, is_odd = layout.map(lambda mode: changes.get(mode, [mode])), (context.role.lane & 1).differs(0)
    pairs, result = dict(runs(layout, rank, dim, 2)), list(values)
    for offset, numbers in runs(traded, rank, dim, 4):
        later = tuple(at + 8 * (axis == dim) for axis, at in enumerate(offset))
        for n, (low, high) in enumerate(zip(pairs[offset], pairs[later], strict=True)):
            got = elements.shuffle("bfly", code.select(is_odd, values[low], values[high]), 1)
            result[numbers[n]] = code.select(is_odd, got, values[low])
            result[numbers[n + 2]] = code.select(is_odd, values[high], got)
    return traded, result


def _from_owners(context: Context, values: list[Reg], layout: Layout, op: Op) -> list[Reg]:
    """Where several threads hold one element, only the first did the atomic. Broadcast its result to the others."""
    if any(mode.dim is None for mode in layout.lanes):
        lane = holder(layout.lanes, context.corner(layout, len(op.result.shape)), context.code.integer(0))
        values = [elements.shuffle("idx", value, lane) for value in values]
    if replicas := [(mode, weight) for mode, weight in weights(layout.warps) if mode.dim is None]:
        first = warps_along(context.role.warp, replicas)[:1]
        values = [found for (found,) in from_warps(context, [(value, op.result.dtype) for value in values], first)]
    return values
