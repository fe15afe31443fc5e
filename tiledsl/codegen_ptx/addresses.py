"""Addresses and bounds in global memory.

The address of a tile's first element, and how far each span may go, are 64-bit scalars. What a thread adds to them for
its own elements is small, so it is compared in 32 bits.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tiledsl.codegen_ptx.bounds import Bound, predicates
from tiledsl.codegen_ptx.context import Context
from tiledsl.codegen_ptx.emitter import Reg
from tiledsl.codegen_ptx.integer_division import digits
from tiledsl.ir import dtypes
from tiledsl.ir.launch import AddressParameter, ScalarParameter, Step, combine, constant_expression
from tiledsl.ir.layouts import Layout
from tiledsl.ir.nodes import Op, Value, root_array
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
        if op and op.name == "subsample":
            starts = [clamped(context, start) for start in op.operands[1:]]
            return Array.of(context, op.operands[0])._subsample(starts, op.attrs["steps"], array.dtype.itemsize)
        if op and op.name == "im2col":  # `Access` finds the rows.
            whole, far = Array.of(context, op.operands[0]), code.integer(FAR, "i64")
            return Array(whole.base, (zeros[0], whole.strides[-1]), zeros, (far, whole.highs[-1]), zeros)
        if op and op.name == "restride":
            numbers = tuple(map(context.scalar, op.operands[1:]))
            return Array(Array.of(context, op.operands[0]).base, numbers[rank:], zeros, numbers[:rank], zeros)
        if op and op.name == "stack" and (chunk := op.attrs["chunk"]):  # `Access` finds the base and the row's length.
            highs = code.integer(FAR // chunk, "i64"), code.integer(chunk, "i64")
            return Array(zeros[0], (zeros[0], code.integer(1, "i64")), zeros, highs, zeros)
        if op and op.name == "stack":  # `Access` picks the base.
            first, count = Array.of(context, op.operands[0]), code.integer(len(op.operands), "i64")
            return Array(first.base, (zeros[0], *first.strides), zeros, (count, *first.highs), zeros)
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

    def _subsample(self, starts: Sequence[Reg], steps: Shape, itemsize: int) -> Array:
        base, strides, lows, highs = self.base, list(self.strides), list(self.lows), list(self.highs)
        for axis, (start, step) in enumerate(zip(starts, steps, strict=True)):
            base += start * strides[axis] * itemsize
            lows[axis], highs[axis] = (
                ((at - start).at_least(0) + step - 1) // step for at in (lows[axis], highs[axis])
            )
            strides[axis] *= step
        return Array(base, tuple(strides), tuple(lows), tuple(highs), self.shifts)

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
    is_static: bool = False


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
            facts = never_low, array.highs[number].number is not None
            self.axes.append(Axis(index, start, array.lows[number], high, array.shifts[number], stride, *facts))
        self.members = [str(each.name) for each in op.operands] if (op := root_array(ref).made_by("stack")) else []
        """Of a `stack`, their names."""
        if op and op.attrs["chunk"]:
            rows, columns = self.axes
            self.base, length = self._chunk(self.members, rows.start.at_least(0).at_most(rows.high), op.attrs["chunk"])
            self.axes[1] = replace(columns, high=columns.high.at_most(length - columns.shift), is_static=False)
        elif self.members:
            self.base = self.picked([context.parameter(AddressParameter(name)) for name in self.members])

    def _chunk(self, names: Sequence[str], row: Reg, chunk: int) -> list[Reg]:
        """The address of a row, and the elements that its vector has from there on, by a binary search."""
        parameter, sizes = self.context.parameter, [(Step("size", dtypes.int64, (name, 0)),) for name in names]
        if len(names) == 1:
            address = parameter(AddressParameter(names[0])) + row * (chunk * self.dtype.itemsize)
            return [address, parameter(ScalarParameter(sizes[0])) - row * chunk]
        half = len(names) // 2
        counts = [combine("cdiv", size, constant_expression(chunk)) for size in sizes[:half]]
        before = parameter(ScalarParameter(functools.reduce(functools.partial(combine, "add"), counts)))
        first, second = names[:half], names[half:]
        return self.code.choose(
            row < before, lambda: self._chunk(first, row, chunk), lambda: self._chunk(second, row - before, chunk)
        )

    def picked(self, options: Sequence[Reg]) -> Reg:
        """Of one for each of `members`, that of the first index."""
        found = options[0]
        for number, option in enumerate(options[1:], 1):
            found = self.code.select(self.axes[0].start.equals(number), option, found)
        return found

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
        for pitch in reference.pitches:
            if not ranges.divides(count, pitch):
                offsets |= self.context.scalar(pitch).resize("i32")
        return (offsets % count).equals(0)

    def locate_shifted(
        self, corner: Sequence[Reg], shifts: Shape, positions: Sequence[Shape], when: Reg
    ) -> list[tuple[Reg, Reg]]:
        """As `locate`, for positions on the array's axes that count from its starts without their constant `shifts`.

        Accesses that differ only in those share nearly all of this arithmetic.
        """
        first, bounds, reach = self.base, [], 4 * MOST_SHIFT
        for axis, shift, along in zip(self.axes, shifts, zip(*positions, strict=True), strict=False):
            start, own = axis.start - shift, corner[axis.index.dims[0]] if axis.index.dims else self.code.integer(0)
            first += (start + axis.shift + own.resize("i64")) * axis.stride
            low, high = (
                (at - start).at_least(-reach).at_most(reach).resize("i32") - own for at in (axis.low, axis.high)
            )
            above = [self.code.true if axis.never_low and at >= shift else low <= at for at in along]
            bounds.append(Bound(along, high, above, axis.is_static))
        addresses = [first] * len(positions)
        for number, axis in sorted(enumerate(self.axes), key=lambda pair: pair[1].stride.number is not None):
            addresses = [address + axis.stride * at[number] for address, at in zip(addresses, positions, strict=True)]
        return list(zip(addresses, predicates(when, bounds, len(positions)), strict=True))

    def is_whole(self) -> Reg:
        """Whether every element is in bounds, gathers aside."""
        whole = self.code.false if self.reference.array.made_by("im2col") else self.origin()[1]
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
        self, corner: Sequence[Reg], offsets: Sequence[Shape], layout: Layout | None = None, when: Reg | None = None
    ) -> list[tuple[Reg, Reg]]:
        """The address and validity of the element at each offset from `corner`. Gathers need the `layout`."""
        first, valid = self.origin()
        spans, bounds = [axis for axis in self.axes if axis.index.span], []
        for axis in spans:
            (dim,), (low, high) = axis.index.dims, self.limits(axis)
            first += corner[dim].resize("i64") * axis.stride
            if low.number != 0 or not (layout and high.number is not None and high.number >= layout.extent(dim)):
                above = [low - corner[dim] <= offset[dim] for offset in offsets if low.number != 0]
                bounds.append(Bound([offset[dim] for offset in offsets], high - corner[dim], above, axis.is_static))
        addresses = [first] * len(offsets)
        for axis in (axis for axis in self.axes if axis.index.value.is_tile):
            assert layout
            positions, bound = self._gathered(axis, offsets, layout)
            addresses = [address + at * axis.stride for address, at in zip(addresses, positions, strict=True)]
            bounds.append(bound)
        # Constant offsets are added last, where they become part of the instruction.
        for axis in sorted(spans, key=lambda axis: axis.stride.number is not None):
            steps = (axis.stride * offset[axis.index.dims[0]] for offset in offsets)
            addresses = [address + step for address, step in zip(addresses, steps, strict=True)]
        located = zip(addresses, predicates(valid & when if when else valid, bounds, len(offsets)), strict=True)
        if im2col := self.reference.array.made_by("im2col"):
            dims = self.axes[0].index.dims
            rows = (self.axes[0].start + sum((corner[d] + at[d]).resize("i64") for d in dims) for at in offsets)
            return [self._in_row(im2col, row, *each) for row, each in zip(rows, located, strict=True)]
        return list(located)

    def _in_row(self, im2col: Op, row: Reg, address: Reg, valid: Reg) -> tuple[Reg, Reg]:
        context, (subsample, *counts) = self.context, im2col.operands
        array, pixel = Array.of(context, subsample), digits(context, row, counts)
        for at, low, high, stride in zip(pixel, array.lows, array.highs, array.strides, strict=False):
            address, valid = address + at * (stride * self.dtype.itemsize), valid & (at >= low) & (at < high)
        for count in counts:
            valid &= context.scalar(count) > 0
        return address, valid

    def _gathered(self, axis: Axis, offsets: Sequence[Shape], layout: Layout) -> tuple[list[Reg], Bound]:
        """A gather's indices in 64 bits, where they are in bounds, and whether they are.

        One unsigned comparison checks both ends, in 32 bits if the indices have no more.
        """
        context, index, high = self.context, axis.index, axis.high.at_least(0)
        numbers = {offset: number for number, offset in enumerate(layout.offsets(len(self.shape)))}
        indices = context.spread(index.value, layout, self.shape, index.dims)
        inside = context.inside(layout, self.shape, index.dims)
        positions = [indices[numbers[at]].resize("i64", signed=index.value.dtype.kind == "int") for at in offsets]
        others = [inside[numbers[at]] for at in offsets]
        if axis.low.number != 0:
            others = [flag & (position >= axis.low) for flag, position in zip(others, positions, strict=True)]
        elif context.ranges.of(index.value).inside(-(2**31), 2**31 - 1):
            positions, high = [position.resize("i32") for position in positions], high.at_most(2**31).resize("i32")
        return [position.resize("i64") for position in positions], Bound(positions, high, others)
