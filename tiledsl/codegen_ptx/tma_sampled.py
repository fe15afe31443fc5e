"""TMA loads from a `subsample`, by the traversal strides of a tensor map, and from an `im2col`, by its im2col mode.

An im2col map has a bounding box on the spatial axes. A copy walks it from a given pixel on, row by row and image by
image, and adds the same offsets to every pixel. Those cannot be negative, so the box starts well outside the array.
"""

from __future__ import annotations

import copy
from dataclasses import replace

from tiledsl.codegen_ptx.addresses import Access, Array, Axis, clamped
from tiledsl.codegen_ptx.context import Context
from tiledsl.codegen_ptx.emitter import Reg
from tiledsl.codegen_ptx.integer_division import small_digits
from tiledsl.codegen_ptx.shared_memory import Buffer
from tiledsl.codegen_ptx.tma import OUTSIDE, TensorCopy
from tiledsl.ir.launch import MAX_MAP_SIZE, Expression, TensorMapParameter, combine, constant_expression
from tiledsl.passes.analysis.references import array_facts
from tiledsl.passes.analysis.tma import Boxes, im2col_reach


def tensor_copy(context: Context, access: Access, buffer: Buffer, boxes: Boxes) -> TensorCopy:
    array = access.reference.array
    kind = _Im2colCopy if array.made_by("im2col") else _StridedCopy if array.made_by("subsample") else TensorCopy
    return kind(context, access, buffer, boxes)


class _StridedCopy(TensorCopy):
    """Its `access` is to the array that is sampled, with the indices of the tile that `sampled` is to."""

    def __init__(self, context: Context, access: Access, buffer: Buffer, boxes: Boxes) -> None:
        subsample = access.reference.subsample
        assert subsample
        (base, *firsts), self.sampled, self.steps = subsample.operands, access, subsample.attrs["steps"]
        self.firsts, array = [clamped(context, first) for first in firsts], Array.of(context, base)
        *rows, columns = access.axes
        rows *= len(firsts) // len(rows)
        axes = [
            Axis(row.index, row.start, low, high, low, stride * base.dtype.itemsize, False)
            for row, low, high, stride in zip(rows, array.lows, array.highs, array.strides, strict=False)
        ]
        direct, indices = copy.copy(access), tuple(axis.index for axis in (*axes, columns))
        direct.axes = [*axes, columns]
        direct.reference = replace(access.reference, array=base, type=array_facts(base), indices=indices)
        if len(axes) >= len(boxes.axes):
            boxes = replace(boxes, axes=tuple(reversed(range(len(indices)))))
        super().__init__(context, direct, buffer, boxes)

    def parameter(self, add: bool) -> TensorMapParameter:
        found, steps = super().parameter(add), tuple((*self.steps, 1)[axis] for axis in self.axes)
        return replace(found, box=tuple(side * step for side, step in zip(found.box, steps, strict=True)), steps=steps)

    def matches_bounds(self) -> Reg:
        holds = super().matches_bounds()
        for number in self.sampled.reference.sampled_axes:
            holds &= self.code.true if (axis := self.sampled.axes[number]).never_low else axis.start >= 0
        return holds

    def coordinates(self, origin: list[Reg]) -> list[Reg]:
        places = [self._place(number, origin) for number in range(len(self.steps))]
        found = [self._sampled(number, place) for number, place in enumerate(places)]
        return [super().coordinates(origin)[0], *(found[axis] for axis in self.axes[1:])]

    def _place(self, number: int, origin: list[Reg]) -> Reg:
        axis = self.sampled.axes[number]
        return axis.start + origin[axis.index.dims[0]].resize("i64") if axis.index.dims else axis.start

    def _sampled(self, number: int, place: Reg) -> Reg:
        """The coordinate of a position of the subsample. The sum cannot wrap, since its terms are clamped."""
        step, far = self.steps[number], 1 << 59
        position: Reg = self.firsts[number] + place.at_least(-far).at_most(far) * step
        return position.at_least(OUTSIDE).at_most(MAX_MAP_SIZE).resize("i32")


class _Im2colCopy(_StridedCopy):
    mode = ".im2col"

    def __init__(self, context: Context, access: Access, buffer: Buffer, boxes: Boxes) -> None:
        super().__init__(context, access, buffer, boxes)
        op = access.reference.array.op
        assert op
        self.counts = op.operands[1:]
        self.reach, self.lower = im2col_reach(len(self.counts))

    def parameter(self, add: bool) -> TensorMapParameter:
        found, uppers = super().parameter(add), []
        for count, step, size in zip(self.counts, self.steps[1:], self.expressions[1:], strict=False):
            last = combine(
                "sub", _clipped(self.context.ranges.expressions.of(count), 1, MAX_MAP_SIZE), constant_expression(1)
            )
            excess = combine("sub", combine("mul", last, constant_expression(step)), _clipped(size, 1, MAX_MAP_SIZE))
            uppers.append(
                _clipped(combine("add", excess, constant_expression(self.lower + 1)), -self.reach, self.reach - 1)
            )
        lowers = (constant_expression(self.lower),) * len(uppers)
        return replace(found, box=self.boxes.shape[::-1], corners=(*lowers, *reversed(uppers)))

    def matches_bounds(self) -> Reg:
        holds = super().matches_bounds() & (self.sampled.axes[0].start < 2**31 - self.sampled.shape[0])
        for value, step, size, first in zip(self.counts, self.steps[1:], self.sizes[1:], self.firsts[1:], strict=False):
            count = self.context.scalar(value)
            upper, offset = (count - 1) * step - (size - 1) + self.lower, first - self.lower
            holds &= (count > 0) & (count < MAX_MAP_SIZE) & (upper >= -self.reach) & (upper < self.reach)
            holds &= (offset >= 0) & (offset < 2 * self.reach)
        return holds

    def coordinates(self, origin: list[Reg]) -> list[Reg]:
        image, *pixel = small_digits(self.context, self._place(0, origin), self.counts)
        corner = [digit * step + self.lower for digit, step in zip(pixel, self.steps[1:], strict=True)]
        return [TensorCopy.coordinates(self, origin)[0], *reversed(corner), self._sampled(0, image.resize("i64"))]

    def offsets(self) -> list[Reg]:
        return [(first - self.lower).resize("i16") for first in reversed(self.firsts[1:])]


def _clipped(expression: Expression, low: int, high: int) -> Expression:
    return combine("minimum", combine("maximum", expression, constant_expression(low)), constant_expression(high))
