"""Addresses and bounds in global memory.

The address of a tile's first element, and how far each span may go, are 64-bit scalars. What a thread adds to them for
its own elements is small, so it is compared in 32 bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tiledsl.codegen_ptx.context import Context
from tiledsl.codegen_ptx.emitter import Reg
from tiledsl.ir import dtypes
from tiledsl.ir.launch import AddressParameter, ScalarParameter, Step
from tiledsl.ir.layouts import Layout
from tiledsl.ir.nodes import Value
from tiledsl.ir.types import ArrayType, Shape
from tiledsl.passes.analysis.ranges import FAR
from tiledsl.passes.analysis.references import Index, Reference
from tiledsl.passes.analysis.vectorization import MOST_SHIFT


def clamped(context: Context, value: Value) -> Reg:
    """An integer scalar in 64 bits, clamped so that no sum of a few overflows."""
    number = context.scalar(value).resize("i64", signed=value.dtype.kind == "int")
    if value.dtype == dtypes.uint64:
        number = context.code.select(number < 0, FAR, number)
    return number if context.ranges.of(value).inside(-FAR, FAR) else number.at_least(-FAR).at_most(FAR)


@dataclass(frozen=True)
class Array:
    """Position `i` of an axis is valid from its `low` up to its `high`, and is position `i + shift` of the root."""

    base: Reg
    strides: tuple[Reg, ...]
    lows: tuple[Reg, ...]
    highs: tuple[Reg, ...]
    shifts: tuple[Reg, ...]

    @staticmethod
    def of(context: Context, array: Value) -> Array:
        assert isinstance(array.type, ArrayType)
        code, op, rank = context.code, array.op, array.type.rank
        if op and op.name == "window":
            return Array.of(context, op.operands[0])._window(
                op.attrs["axis"], *(clamped(context, v) for v in op.operands[1:])
            )
        zeros = (code.integer(0, "i64"),) * rank
        if op and op.name == "restride":
            numbers = tuple(map(context.scalar, op.operands[1:]))
            return Array(Array.of(context, op.operands[0]).base, numbers[rank:], zeros, numbers[:rank], zeros)
        base = context.parameter(AddressParameter(context.workspaces.get(array) or str(array.name)))
        if op:
            sizes = tuple(context.scalar(size).at_least(0) for size in op.operands)
            strides = [code.integer(1, "i64")] * rank
            for axis in reversed(range(rank - 1)):
                strides[axis] = strides[axis + 1] * sizes[axis + 1]
            return Array(base, tuple(strides), zeros, sizes, zeros)
        sizes = tuple(
            context.scalar(context.kernel.sizes[size]) if isinstance(size, str) else code.integer(size or 0, "i64")
            for size in array.type.shape
        )
        strides = [
            code.integer(1, "i64")
            if axis == array.type.unit_axis
            else context.parameter(ScalarParameter((Step("stride", dtypes.int64, (array.name, axis)),)))
            for axis in range(rank)
        ]
        return Array(base, tuple(strides), zeros, sizes, zeros)

    def _window(self, axis: int, start: Reg, stop: Reg) -> Array:
        def changed(values: tuple[Reg, ...], value: Reg) -> tuple[Reg, ...]:
            return (*values[:axis], value, *values[axis + 1 :])

        return replace(
            self,
            lows=changed(self.lows, (self.lows[axis] - start).at_least(0)),
            highs=changed(self.highs, self.highs[axis].at_most(stop) - start),
            shifts=changed(self.shifts, self.shifts[axis] + start),
        )


@dataclass(frozen=True)
class Axis:
    """One axis of an access, with the bounds that its index must keep, and its stride in bytes."""

    index: Index
    start: Reg
    low: Reg
    high: Reg
    shift: Reg
    stride: Reg
    never_low: bool


class Access:
    """The addresses and bounds of the global memory that a reference names."""

    def __init__(self, context: Context, ref: Value) -> None:
        self.context, self.code = context, context.code
        self.reference, self.dtype, self.shape = Reference.of(ref, context.ranges), ref.dtype, ref.shape
        array = Array.of(context, self.reference.array)
        self.base, self.axes = array.base, []
        for number, index in enumerate(self.reference.indices):
            start = self.code.integer(0, "i64") if index.value.is_tile else clamped(context, index.start)
            high = array.highs[number].at_most(clamped(context, index.stop)) if index.stop else array.highs[number]
            never_low = array.lows[number].number == 0 and context.ranges.of(index.start).inside(0, 2**63 - 1)
            stride = array.strides[number] * ref.dtype.itemsize
            self.axes.append(Axis(index, start, array.lows[number], high, array.shifts[number], stride, never_low))

    def confine(self) -> None:
        """Keep LLVM from hoisting address arithmetic out of the current block, where it would hold registers."""

        def hide(value: Reg) -> Reg:
            return value if value.number is not None else self.code.ptx("", tied=[value])[0]

        self.axes = [replace(a, start=hide(a.start), shift=hide(a.shift), stride=hide(a.stride)) for a in self.axes]

    def origin(self) -> tuple[Reg, Reg]:
        """The address of the tile's first element, gathers aside, and whether its scalar indices are in bounds."""
        address, valid = self.base, self.code.true
        for axis in self.axes:
            address += (axis.start + axis.shift) * axis.stride
            if not axis.index.dims:
                valid &= self.within(axis, axis.start)
        return address, valid

    def within(self, axis: Axis, position: Reg) -> Reg:
        return (position < axis.high) & (self.code.true if axis.never_low else position >= axis.low)

    def limits(self, axis: Axis) -> tuple[Reg, Reg]:
        """The valid positions of a span, counted from its start."""
        size = self.shape[axis.index.dims[0]]
        low, high = ((bound - axis.start).at_least(0).at_most(size).resize("i32") for bound in (axis.low, axis.high))
        return self.code.integer(0) if axis.never_low else low, high

    def vector_condition(self, count: int) -> Reg:
        """Whether runs of `count` elements are aligned, and each is valid or not as a whole."""
        reference, ranges = self.reference, self.context.ranges
        if count == 1 or reference.run > 1:
            return self.code.true
        assert reference.unit and reference.type.unit_axis is not None
        axis = self.axes[reference.type.unit_axis]
        if ranges.divides(count, axis.index.start) and reference.has_whole_vectors(count, ranges):
            return self.code.true
        low, high = self.limits(axis)
        offsets = (axis.start + axis.shift).resize("i32") | low | high
        for other, stride in zip(self.axes, reference.restrided[1] if reference.restrided else (), strict=False):
            if other is not axis and not ranges.divides(count, stride):
                offsets |= self.context.scalar(stride).resize("i32")
        return (offsets % count).equals(0)

    def locate_shifted(self, corner: Sequence[Reg], shifts: Shape, positions: Sequence[Shape]) -> list[tuple[Reg, Reg]]:
        """As `locate`, for positions on the array's axes that count from its starts without their constant `shifts`.

        Accesses that differ only in those share nearly all of this arithmetic.
        """
        first, bounds, reach = self.base, [], 4 * MOST_SHIFT
        for axis, shift in zip(self.axes, shifts, strict=True):
            start, own = axis.start - shift, corner[axis.index.dims[0]] if axis.index.dims else self.code.integer(0)
            first += (start + axis.shift + own.resize("i64")) * axis.stride
            bounds.append(
                [(at - start).at_least(-reach).at_most(reach).resize("i32") - own for at in (axis.low, axis.high)]
            )
        located, order = (
            [],
            sorted(range(len(self.axes)), key=lambda number: self.axes[number].stride.number is not None),
        )
        for position in positions:
            address, valid = first, self.code.true
            for number in order:
                axis, (low, high), at = self.axes[number], bounds[number], position[number]
                address += axis.stride * at
                valid &= (high > at) & (self.code.true if axis.never_low and at >= shifts[number] else low <= at)
            located.append((address, valid))
        return located

    def is_whole(self) -> Reg:
        """Whether every element is in bounds, gathers aside."""
        whole = self.origin()[1]
        for axis in self.axes:
            if axis.index.span:
                whole &= axis.start <= axis.high - self.shape[axis.index.dims[0]]
                whole &= self.code.true if axis.never_low else axis.start >= axis.low
        return whole

    def walk(self, corner: Sequence[Reg], offsets: Sequence[Shape]) -> list[Reg]:
        """The address at each offset from `corner`. Each adds to the last, so few distinct steps need a register."""
        strides = {axis.index.dims[0]: axis.stride for axis in self.axes if axis.index.span}
        zero = self.code.integer(0, "i64")
        address = self.origin()[0] + sum((corner[dim].resize("i64") * stride for dim, stride in strides.items()), zero)
        found, last = [], (0,) * len(corner)
        for offset in offsets:
            fixed = zero
            for dim, stride in strides.items():
                if stride.number is not None:
                    fixed += stride * offset[dim]
                elif offset[dim] != last[dim]:
                    (address,) = self.code.ptx("", tied=[address + stride * (offset[dim] - last[dim])])
            found.append(address + fixed)
            last = offset
        return found

    def locate(
        self, corner: Sequence[Reg], offsets: Sequence[Shape], layout: Layout | None = None
    ) -> list[tuple[Reg, Reg]]:
        """The address and validity of the element at each offset from `corner`. Gathers need the `layout`."""
        first, valid = self.origin()
        spans = [(axis, axis.index.dims[0], *self.limits(axis)) for axis in self.axes if axis.index.span]
        for axis, dim, _, _ in spans:
            first += corner[dim].resize("i64") * axis.stride
        # Constant offsets are added last, where they become part of the instruction.
        spans.sort(key=lambda span: span[0].stride.number is not None)
        located = []
        for offset, (address, flag) in zip(offsets, self._gathered(first, valid, offsets, layout), strict=True):
            for axis, dim, low, high in spans:
                address += axis.stride * offset[dim]
                if not (layout and high.number is not None and high.number >= layout.extent(dim)):
                    flag &= high - corner[dim] > offset[dim]
                if low.number != 0:
                    flag &= low - corner[dim] <= offset[dim]
            located.append((address, flag))
        return located

    def _gathered(
        self, first: Reg, valid: Reg, offsets: Sequence[Shape], layout: Layout | None
    ) -> list[tuple[Reg, Reg]]:
        located = [(first, valid)] * len(offsets)
        for axis in self.axes:
            if not axis.index.value.is_tile:
                continue
            assert layout
            numbers = {offset: number for number, offset in enumerate(layout.offsets(len(self.shape)))}
            indices = self.context.spread(axis.index.value, layout, self.shape, axis.index.dims)
            inside = self.context.inside(layout, self.shape, axis.index.dims)
            for n, offset in enumerate(offsets):
                position, is_within = self._position(axis, indices[numbers[offset]])
                address, flag = located[n]
                located[n] = address + position * axis.stride, flag & inside[numbers[offset]] & is_within
        return located

    def _position(self, axis: Axis, index: Reg) -> tuple[Reg, Reg]:
        """A gather's index in 64 bits, where it is in bounds, and whether it is.

        One unsigned comparison checks both ends, in 32 bits if the index has no more.
        """
        code, known = self.code, self.context.ranges.of(axis.index.value)
        position = index.resize("i64", signed=axis.index.value.dtype.kind == "int")
        if axis.low.number != 0:
            return position, self.within(axis, position)
        high = axis.high.at_least(0)
        if known.inside(-(2**31), 2**31 - 1):
            position, high = position.resize("i32"), high.at_most(2**31).resize("i32")
        return position.resize("i64"), code.pure("i1", f"icmp ult {position}, {high.ref}")
