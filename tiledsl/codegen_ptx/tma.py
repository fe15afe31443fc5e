"""Copies by TMA, and the tensor maps that the launcher must build for them.

A tensor map describes an array and the shape of a box. One thread issues an instruction for each box, and TMA checks
the bounds: loads give zeros outside the map, and stores are dropped. A `bf16[128, 128]` tile at `(m, k)` is two boxes,
since a swizzled row has at most 128 bytes:

    mbarrier.expect_tx    [full], 32768
    cp.async.bulk.tensor  [slot],         [map, {k, m}],      [full]
    cp.async.bulk.tensor  [slot + 16384], [map, {k + 64, m}], [full]

A ragged tile, whose stop varies within a launch, also goes by TMA. Its map is one box long on that axis, and has two
more dimensions that add any offset to the address, so the map's end can be put at the stop (see `ragged_axis` in
`passes/analysis/tma.py`). A tile whose bounds no map describes is copied by the threads, as decided at run time.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tiledsl.codegen_ptx.addresses import Access, Array
from tiledsl.codegen_ptx.context import Context, shifted
from tiledsl.codegen_ptx.emitter import Reg
from tiledsl.codegen_ptx.mbarrier import full_barrier, remote
from tiledsl.codegen_ptx.shared_memory import Buffer
from tiledsl.ir import dtypes
from tiledsl.ir.launch import (
    MAX_MAP_SIZE,
    MAX_MAP_STRIDE_BYTES,
    OFFSET_EXTENT,
    OFFSET_STRIDES,
    Expression,
    Step,
    TensorMapParameter,
    combine,
    constant_expression,
)
from tiledsl.ir.nodes import root_array
from tiledsl.passes.analysis.tma import Boxes, fits_every_tile, ragged_axis
from tiledsl.targets import VECTOR_BYTES

_STRIDE_BITS = MAX_MAP_STRIDE_BYTES - VECTOR_BYTES
"""Those that a map's stride can have. A `restride` is cut down to them, so that its map can always be encoded."""
_EVICT_FIRST = 0x12F0 << 48
"""The cache policy that `createpolicy.fractional.L2::evict_first` gives."""
OUTSIDE = -(1 << 30)
"""A coordinate from which no tile reaches the array."""


class TensorCopy:
    mode = ""

    def __init__(self, context: Context, access: Access, buffer: Buffer, boxes: Boxes) -> None:
        self.context, self.code, self.access, self.buffer, self.boxes = context, context.code, access, buffer, boxes
        self.name = name = access.members[0] if access.members else str(root_array(access.reference.array).name)
        self._skipped = int(bool(access.members))
        """A `stack` has a map for each of its arrays, which lacks its first axis."""
        self.ragged = ragged_axis(access.reference, context.code.target.copy, context.ranges)
        mapped = (axis for axis in boxes.axes if axis >= self._skipped)
        self.axes = tuple(axis for axis in mapped if self.ragged is None or access.axes[axis].index.dims)
        """The array's axes that the map has. Scalar indices of a ragged copy are part of its offset."""
        self.rank = len(self.axes) + 2 * (self.ragged is not None)
        self.starts = [axis.start + axis.shift for axis in access.axes]
        self.sizes, self.view = Array.of(context, access.reference.unwindowed).highs, access.reference.restrided
        self.extents = list(self.sizes)
        self.expressions: list[Expression] = []
        for number, axis in enumerate(access.axes):
            size, stop = access.reference.type.shape[number], axis.index.stop
            if self.view:
                own_size = stop is self.view[0][number]
                expression = combine(
                    "minimum", context.ranges.expressions.of(self.view[0][number]), constant_expression(MAX_MAP_SIZE)
                )
            else:
                own_size = isinstance(size, str) and stop is context.kernel.sizes[size]
                expression = (
                    constant_expression(size)
                    if isinstance(size, int)
                    else (Step("size", dtypes.int64, (name, number - self._skipped)),)
                )
            if stop and not own_size and context.ranges.is_uniform(stop) and not access.reference.windowed(number):
                expression, self.extents[number] = (
                    combine("minimum", expression, context.ranges.expressions.of(stop)),
                    axis.high,
                )
            self.expressions.append(expression)

    def parameter(self, add: bool) -> TensorMapParameter:
        indices, ragged, dtype = self.access.reference.indices, self.ragged is not None, self.access.dtype
        box = tuple(self.boxes.shape[indices[axis].dims[0]] if indices[axis].dims else 1 for axis in self.axes)
        extents = tuple(
            constant_expression(side) if axis == self.ragged else self.expressions[axis]
            for axis, side in zip(self.axes, box, strict=True)
        )
        axes = tuple(axis - self._skipped for axis in self.axes)
        found = TensorMapParameter(self.name, axes, extents, box, self.buffer.layout.swizzle, add, ragged)
        if self.view:
            steps = (self.context.ranges.expressions.of(self.view[1][axis]) for axis in self.axes[1:])
            in_bytes = (combine("mul", step, constant_expression(dtype.itemsize)) for step in steps)
            strides = tuple(combine("and", stride, constant_expression(_STRIDE_BITS)) for stride in in_bytes)
            found = replace(found, view=dtype, strides=strides)
        return found

    def offsets(self) -> list[Reg]:
        """Those that im2col mode adds to every pixel."""
        return []

    def _map(self, add: bool = False) -> Reg:
        if not self.access.members:
            return self.context.parameter(self.parameter(add))
        maps = (self.context.parameter(replace(self.parameter(add), array=name)) for name in self.access.members)
        return self.access.picked([self.code.compute("mov.b64", each, ty="i64") for each in maps])

    def _is_mappable(self) -> Reg:
        """Of a `restride`, what the launcher checks of an argument. It is the same for the whole launch."""
        holds = self.code.true
        for number, (axis, size) in enumerate(zip(self.access.axes, self.sizes, strict=True)) if self.view else ():
            holds &= size < MAX_MAP_SIZE
            if number != self.boxes.axes[0]:
                holds &= (size <= 1) | ((axis.stride > 0) & (axis.stride & ~_STRIDE_BITS).equals(0))
        return holds

    def matches_bounds(self) -> Reg:
        """Whether the tile's elements are valid exactly where they lie inside the map."""
        reference = self.access.reference
        if fits_every_tile(reference, self.context.code.target.copy, self.context.ranges):
            return self._is_mappable()
        holds = (self.starts[self.boxes.axes[0]] % (VECTOR_BYTES // self.access.dtype.itemsize)).equals(0)
        holds &= self._is_mappable()
        for number, axis in enumerate(self.access.axes):
            if number == self.ragged:
                holds &= axis.start >= axis.low
                continue
            if axis.high is not self.extents[number]:
                size = self.access.shape[axis.index.dims[0]] if axis.index.dims else 1
                holds &= (axis.start + size <= axis.high) | (axis.high + axis.shift >= self.extents[number])
            if reference.windowed(number):
                holds &= (axis.start >= axis.low) | (axis.low + axis.shift <= 0)
        return holds

    def _is_empty(self) -> Reg:
        first = self.access.axes[0]
        empty = ~self.access.within(first, first.start) if self.access.members else self.code.false
        for extent in self.extents:
            empty |= extent <= 0
        return empty

    def can_store(self) -> Reg:
        """A TMA store may not start below zero, and writes whole 16-byte units even past the map's extent."""
        unit, reference = self.boxes.axes[0], self.access.reference
        holds = self.matches_bounds()
        for axis, start in zip(self.access.axes, self.starts, strict=True):
            holds &= self.code.true if axis.never_low and axis.shift.number == 0 else start >= 0
        if not reference.type.whole or self.extents[unit] is not self.sizes[unit]:
            inside = self.starts[unit] + self.access.shape[reference.indices[unit].dims[0]] <= self.extents[unit]
            holds &= inside | (self.extents[unit] % (VECTOR_BYTES // self.access.dtype.itemsize)).equals(0)
        return holds

    def coordinates(self, origin: list[Reg]) -> list[Reg]:
        """Innermost first. One that is too large for 32 bits is still outside the map once it is clamped."""
        found, outermost = [], []
        for number in self.axes:
            axis = self.access.axes[number]
            step = origin[axis.index.dims[0]].resize("i64") if axis.index.dims else 0
            start = self.starts[number] + step
            if number == self.ragged:
                start, *outermost = self._ragged_coordinates(number, step)
            elif axis.shift.number != 0 or not self.context.ranges.of(axis.index.start).inside(OUTSIDE, 2**31 - 1):
                start = start.at_least(OUTSIDE).at_most(2**31 - 2 * self.context.code.target.copy.max_box)
            found.append(start)
        return [coordinate.resize("i32") for coordinate in found + outermost]

    def _ragged_coordinates(self, number: int, step: Reg | int) -> list[Reg]:
        """A box's coordinate along the ragged axis, and the two coordinates that encode its offset."""
        code, axis, offset = self.code, self.access.axes[number], self.code.integer(0, "i64")
        rows = self.boxes.shape[axis.index.dims[0]]
        valid = (axis.high - axis.start - step).at_least(0).at_most(rows)
        for point, start in zip(self.access.axes, self.starts, strict=True):
            if not point.index.dims:
                offset, valid = (
                    offset + start * point.stride,
                    code.select(self.access.within(point, point.start), valid, 0),
                )
        stride = code.select(self.extents[number] > 1, axis.stride, OFFSET_STRIDES[0])
        stride = axis.stride & _STRIDE_BITS if self.view else stride
        offset += (self.starts[number] + step + valid - rows) * stride
        return [rows - valid, *(offset // weight % OFFSET_EXTENT for weight in OFFSET_STRIDES)]

    def load(self, blocks: int, along: int) -> None:
        """It is multicast if several `blocks`, which lie `along` a grid axis or are the whole cluster, share it."""
        code, view, rank = self.code, self.buffer.view, self.rank
        assert view.slot and isinstance(view.storage, tuple)
        slot = self.context.scalar(view.slot)
        barrier = full_barrier(self.context, view.storage[0], slot)
        places = ", ".join(f"${3 + number}" for number in range(rank))
        offsets = self.offsets()
        extra = f", {{{', '.join(f'${3 + rank + number}' for number in range(len(offsets)))}}}" * bool(offsets)
        suffix, mask = (".multicast::cluster", f", ${3 + rank + len(offsets)}") if blocks > 1 else ("", "")
        # Where there is no multicast, ptxas turns a copy to `shared::cluster` into a slow call to the driver.
        space = "cluster" if code.features.clusters else "cta"
        name = f"cp.async.bulk.tensor.{rank}d.shared::{space}.global{self.mode}.mbarrier::complete_tx::bytes{suffix}"
        hints = [
            code.integer(_EVICT_FIRST, "i64")
        ] * self.context.is_streaming  # What phases hand each other stays in L2.
        name += ".L2::cache_hint" * len(hints)
        is_paired = bool(self.context.selected.rings[view.storage[0]].paired_step)
        name = name.replace(".shared::", ".cta_group::2.shared::") if is_paired else name
        mask += f", ${3 + rank + len(offsets) + (blocks > 1)}" * len(hints)

        def issue() -> None:
            size = len(self.boxes.origins) * math.prod(self.boxes.shape) * view.dtype.itemsize
            text = f"mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [$0], {size * (1 + is_paired)};"
            code.ptx(text, barrier, when=self.context.cluster_rank.equals(0) if is_paired else None)
            counter = remote(barrier, code.integer(0)) if is_paired else barrier
            masks = []
            if blocks > 1:
                place, apart = self.context.place_in_cluster(along)
                ranks = code.integer(sum(1 << block * apart for block in range(blocks)))
                ranks = ranks if blocks == self.context.cluster else ranks << self.context.cluster_rank - place * apart
                masks = [ranks.resize("i16")]
            for first in range(0, len(self.boxes.origins), blocks):
                origins = self.boxes.origins[first : first + blocks]
                origin, is_mine = [code.integer(step) for step in origins[0]], code.true
                if len(origins) < blocks:  # The blocks take turns, slot by slot.
                    place = (place + slot) % blocks
                    is_mine = place < len(origins)
                for block, other in enumerate(origins[1:], 1):
                    mine = place.equals(block)
                    origin = [code.select(mine, step, so_far) for step, so_far in zip(other, origin, strict=True)]
                *inner, outermost = self.coordinates(self._in_whole_tile(origin))
                outermost = code.select(self._is_empty(), OUTSIDE, outermost)
                target = self.buffer.base + self.buffer.offset(origin)
                operands = target, self._map(), counter, *inner, outermost, *offsets, *masks, *hints
                code.ptx(f"{name} [$0], [$1, {{{places}}}], [$2]{extra}{mask};", *operands, when=is_mine)

        code.branch(self.context.elected(), issue)

    def _in_whole_tile(self, origin: list[Reg]) -> list[Reg]:
        """The odd block of a pair loads the second half."""
        view, halved = self.buffer.view, self.buffer.layout.halved
        if halved < 0:
            return origin
        moved = self.context.cluster_rank * (view.storage_shape[halved] // 2)
        return [start + moved * (axis == halved) for start, axis in zip(origin, view.axes, strict=True)]

    def store(self, add: bool) -> None:
        code, role, rank = self.code, self.context.role, self.rank
        warp_box = self.context.selected.warp_boxes.get(self.buffer.view.storage)
        name = "cp.reduce.async.bulk.tensor" if add else "cp.async.bulk.tensor"
        places = ", ".join(f"${2 + number}" for number in range(rank))
        text = f"{name}.{rank}d.global.shared::cta{'.add.tile' if add else ''}.bulk_group [$0, {{{places}}}], [$1];"

        def issue() -> None:
            corner = self.context.corner(warp_box.warps, 2) if warp_box else [code.integer(0)] * len(self.boxes.shape)
            for offset in self.boxes.origins:
                if not warp_box or all(step < size for step, size in zip(offset, warp_box.shape, strict=True)):
                    origin = shifted(corner, offset)
                    source = self.buffer.base + self.buffer.offset(origin)
                    code.ptx(text, self._map(add), source, *self.coordinates(origin))

        code.branch((role.lane.equals(0) if warp_box else role.leader) & role.is_real & ~self._is_empty(), issue)
