"""Tensor memory: the block's allocation, and moving tiles between it and registers.

An address is `lane << 16 | column`. The `tcgen05` instructions are asynchronous, and no barrier orders them by itself.
So each access starts with `fence::after_thread_sync`, and ends with its wait and `fence::before_thread_sync`.
"""

from __future__ import annotations

from collections.abc import Iterator

from tiledsl.codegen_ptx import arithmetic, elements
from tiledsl.codegen_ptx.context import Context, lowers
from tiledsl.codegen_ptx.emitter import Reg
from tiledsl.codegen_ptx.maths import compare
from tiledsl.ir import dtypes
from tiledsl.ir.layouts import Layout, Mode
from tiledsl.ir.nodes import Op, Value
from tiledsl.passes.allocation.shared_memory import BARRIER_BYTES
from tiledsl.passes.analysis.references import View
from tiledsl.passes.analysis.tensor_memory import FRAGMENT_ROWS, LANES, TensorMatrix
from tiledsl.targets import WARP

AFTER_SYNC, _BEFORE_SYNC = (f"tcgen05.fence::{when}_thread_sync;" for when in ("after", "before"))
_MOST_REPEATS = 8
"""Of 8 columns, in one instruction."""


def cta_group(context: Context) -> str:
    return f"cta_group::{1 + context.selected.is_pair}"


def _answer(context: Context) -> Reg:
    return context.shared_address(context.allocation.spare_barrier + BARRIER_BYTES)


def allocate(context: Context) -> None:
    """For one warp to run. It waits while other blocks have the columns."""
    code, group = context.code, cta_group(context)
    code.ptx(f"tcgen05.alloc.{group}.sync.aligned.shared::cta.b32 [$0], {context.tensor.total};", _answer(context))
    code.ptx(f"tcgen05.relinquish_alloc_permit.{group}.sync.aligned;")


def read_base(context: Context) -> None:
    (context.tensor_base,) = elements.load("shared", _answer(context), 1, dtypes.uint32)


def deallocate(context: Context) -> None:
    text = f"tcgen05.dealloc.{cta_group(context)}.sync.aligned.b32 $0, {context.tensor.total};"
    context.code.ptx(text, context.tensor_base)


def slot_address(context: Context, view: View) -> Reg:
    assert view.slot
    first, each = context.tensor.fields[view.storage]
    return context.tensor_base + first + context.scalar(view.slot) * each


class TensorBuffer:
    def __init__(self, context: Context, value: Value) -> None:
        self.context, self.value, view = context, value, View.of(value)
        self.whole = TensorMatrix(view.dtype, view.storage_shape)
        moves = (context.scalar(part).resize("i32") * steps[1] for part, steps in view.parts)
        self._first = slot_address(context, view) + self._words(sum(moves, context.code.integer(view.starts[1])))
        context.check_inside(value)

    def _words(self, columns: Reg) -> Reg:
        return columns // (32 // self.value.dtype.bits)

    def address(self, row: Reg | int, column: Reg | int) -> Reg:
        return self._first + self.offset(row, column)

    def offset(self, row: Reg | int, column: Reg | int) -> Reg:
        """Of a row that is a multiple of 16."""
        row, column = map(self.context.code.integer, (row, column))
        lane = row % LANES * (LANES // self.whole.rows)
        return (lane << 16) + row // LANES * self.whole.block_columns + self._words(column)

    def pieces(self, layout: Layout) -> Iterator[tuple[str, slice, Reg]]:
        """For each instruction of this warp: its shape and repeats, its registers, and its address."""
        row, column = self.context.corner(Layout((), (Mode(WARP),), layout.warps), 2)
        offsets, first = layout.offsets(2), 0
        while first < len(offsets):
            down, across = offsets[first]
            left = sum(each // FRAGMENT_ROWS == down // FRAGMENT_ROWS for each, _ in offsets[first:]) // 4
            repeats = min(1 << left.bit_length() - 1, _MOST_REPEATS)
            shape = f"16x{8 * self.value.dtype.bits}b.x{repeats}"
            yield shape, slice(first, first + 4 * repeats), self.address(row, column) + self.offset(down, across)
            first += 4 * repeats

    def load(self, shape: str, count: int, address: Reg) -> list[Reg]:
        types = elements.word_types(count, self.value.dtype)
        text = f"tcgen05.ld.sync.aligned.{shape}.b32 {elements.operand_list(0, len(types))}, [${len(types)}];"
        return elements.unpack(self.context.code.ptx(text, address, out=types), count, self.value.dtype)

    def store(self, shape: str, values: list[Reg], address: Reg) -> None:
        words = elements.pack(values, self.value.dtype)
        text = f"tcgen05.st.sync.aligned.{shape}.b32 [$0], {elements.operand_list(1, len(words))};"
        self.context.code.ptx(text, address, *words)


def _finish(context: Context, access: str) -> None:
    context.code.ptx(f"tcgen05.wait::{access}.sync.aligned;")
    context.code.ptx(_BEFORE_SYNC)


def _layout(context: Context, buffer: Value) -> Layout:
    return TensorMatrix(buffer.dtype, buffer.shape).layout(context.role.warps)


def read(context: Context, op: Op) -> None:
    buffer, found = TensorBuffer(context, op.operands[0]), []
    context.code.ptx(AFTER_SYNC)
    for shape, part, address in buffer.pieces(context.layout(op.result)):
        found += buffer.load(shape, part.stop - part.start, address)
    _finish(context, "ld")
    context[op.result] = found


def write(context: Context, op: Op) -> None:
    """An operand's columns past the end of K are zeros."""
    (target, value), code = op.operands, context.code
    buffer, layout = TensorBuffer(context, target), _layout(context, target)
    pairs = zip(context.inside(layout, target.shape, [1]), context.spread(value, layout, target.shape), strict=True)
    values = [code.select(inside, each, elements.constant(code, 0, target.dtype)) for inside, each in pairs]

    def store() -> None:
        code.ptx(AFTER_SYNC)
        for shape, part, address in buffer.pieces(layout):
            buffer.store(shape, values[part], address)
        _finish(context, "st")

    code.branch(context.owns(layout), store)


@lowers("rescale")
def _rescale(context: Context, op: Op) -> None:
    (target, factor), code = op.operands, context.code
    buffer, layout = TensorBuffer(context, target), _layout(context, target)
    factors, moved = context.spread(factor, layout, target.shape), code.false
    for inside, each in dict.fromkeys(zip(context.inside(layout, target.shape, [0]), factors, strict=True)):
        moved |= inside & compare("une", each, elements.constant(code, 1, target.dtype))

    def multiply() -> None:
        code.ptx(AFTER_SYNC)
        for shape, part, address in buffer.pieces(layout):
            values = buffer.load(shape, part.stop - part.start, address)
            code.ptx("tcgen05.wait::ld.sync.aligned;")
            products = [arithmetic.apply("mul", pair, target.dtype) for pair in zip(values, factors[part], strict=True)]
            buffer.store(shape, products, address)
        _finish(context, "st")

    code.branch(code.ptx("vote.sync.any.pred $0, $1, -1;", moved, out=["i1"])[0] & context.owns(layout), multiply)
