"""Addresses in shared memory, and moving tiles between buffers and registers."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tiledsl.codegen_ptx import elements, tensor_memory
from tiledsl.codegen_ptx.context import Context, lowers, runs, shifted
from tiledsl.codegen_ptx.emitter import Reg
from tiledsl.codegen_ptx.global_memory import store_layout
from tiledsl.ir.layouts import Layout, Mode
from tiledsl.ir.nodes import Op, Value
from tiledsl.ir.types import Shape
from tiledsl.passes.analysis.layout_conversion import coordinates_of, flatten
from tiledsl.passes.analysis.references import View
from tiledsl.targets import VECTOR_BYTES


class Buffer:
    """Coordinates are within `shape`, if that is given. Its leading dimensions are then the buffer's rows."""

    def __init__(self, context: Context, value: Value, shape: Shape = ()) -> None:
        self.context, self.view, self.dtype, self.shape = context, View.of(value), value.dtype, shape or value.shape
        self.layout = context.selected.shared_layouts[self.view.storage]
        extent = context.allocation.buffers[self.view.storage]
        self.base = context.shared_address(extent.offset)
        self.base += (context.scalar(self.view.slot) if self.view.slot else context.role.replica) * extent.size
        dim = self.view.axes.index(self.layout.axis)
        self.contiguous_dim = dim if self.shape == value.shape else len(shape) - 1 if dim else -1
        """-1 if it lies along several dimensions."""
        self.row_bytes = self.layout.panel * self.dtype.itemsize
        self.panel_bytes = self.layout.rows(self.view.storage_shape) * self.row_bytes

        self.starts = [context.code.integer(start) for start in self.view.starts]
        if self.view.parts:
            self._move(value)

    def _move(self, value: Value) -> None:
        """Apply a view's run-time offset. Whole panels and swizzle periods move the base, which is cheaper."""
        view, context, code = self.view, self.context, self.context.code
        context.check_inside(value)
        for axis in range(len(view.storage_shape)):
            move = sum(
                (context.scalar(part).resize("i32") * steps[axis] for part, steps in view.parts), code.integer(0)
            )
            if view.travel(axis) % (self.layout.panel if axis == self.layout.axis else 8):
                self.starts[axis] += move
            else:
                self.base += self.offset([move * (axis == own) for own in view.axes], within_view=False)

    def offset(self, coordinates: Sequence[Reg | int], within_view: bool = True) -> Reg:
        """An element's distance from the base, before the swizzle."""
        code, view = self.context.code, self.view
        if len(coordinates) > len(view.shape):
            coordinates = flatten(coordinates[:-1], self.shape[:-1]), coordinates[-1]
        stored = {
            axis: code.integer(coordinate) + self.starts[axis] * within_view
            for axis, coordinate in zip(view.axes, coordinates, strict=True)
        }
        column, row = stored.pop(self.layout.axis), code.integer(0)
        for axis in sorted(stored):
            row = row * view.storage_shape[axis] + stored[axis]
        panel = self.layout.panel
        return column // panel * self.panel_bytes + row * self.row_bytes + column % panel * self.dtype.itemsize

    def swizzled(self, offset: Reg) -> Reg:
        swizzle = self.layout.swizzle
        return offset ^ (offset >> 3) & (swizzle - VECTOR_BYTES) if swizzle else offset

    def address(self, coordinates: Sequence[Reg | int]) -> Reg:
        return self.base + self.swizzled(self.offset(coordinates))

    def addresses(self, layout: Layout, offsets: Sequence[Shape]) -> list[Reg]:
        """The addresses of this thread's elements at `offsets`. Most differ by a constant, so few take a register."""
        rank, panel = len(self.shape), self.layout.panel
        corner, period = self.context.corner(layout, rank), 8 * self.layout.swizzle or 1
        if (dim := self.contiguous_dim) < 0:
            return [self.address(shifted(corner, offset)) for offset in offsets]
        furthest = int((coordinates_of(layout, rank)[dim][:, :, 0] % panel).max())
        mine, found = self.offset(corner, within_view=False), []
        for offset in offsets:
            fixed = self.offset(offset).number
            if fixed is not None and furthest + (offset[dim] + self.view.starts[self.layout.axis]) % panel < panel:
                periods, rest = divmod(fixed, period)
                found.append(self.base + self.swizzled(mine + rest) + periods * period)
            else:
                found.append(self.address(shifted(corner, offset)))
        return found

    @property
    def vector(self) -> int:
        """The most neighbours along the contiguous dimension that one access can move."""
        sizes = (self.layout.panel, self.view.grain(self.layout.axis), self.view.extent(self.layout.axis))
        return math.gcd(VECTOR_BYTES // self.dtype.itemsize, *sizes)

    def runs(self, layout: Layout) -> list[tuple[list[int], Reg, Reg]]:
        """Registers that are neighbours in the buffer, their address, and whether they are elements or padding."""
        held = Layout(tuple(sorted(layout.registers, key=lambda mode: (mode.dim, mode.stride))), (), ())
        count = math.gcd(self.vector, held.run_length(self.contiguous_dim))
        groups = runs(layout, len(self.view.shape), self.contiguous_dim, count)
        inside, addresses = self.context.inside(layout, self.view.shape), self.addresses(layout, [o for o, _ in groups])
        return [(numbers, address, inside[numbers[0]]) for (_, numbers), address in zip(groups, addresses, strict=True)]


def _matrices(buffer: Buffer, layout: Layout) -> tuple[str, list[tuple[list[int], Reg]]] | None:
    """If `ldmatrix` and `stmatrix` can move a tile: their suffix, and each one's registers and address.

    They move four 8x8 matrices of 16-bit elements. A lane holds two neighbours of each, as in an accumulator, and gives
    the address of one of the 32 rows.
    """
    shape = buffer.view.shape
    across = layout.lanes[0].dim
    if len(shape) != 2 or across is None or buffer.dtype.bits != 16 or buffer.vector < 8:
        return None
    down = 1 - across
    fragment = layout.lanes == (Mode(4, across, 2), Mode(8, down, 1)) and layout.run_length(across) == 2
    if not fragment or (layout.extent(0), layout.extent(1)) != shape:
        return None
    pairs = dict(runs(layout, 2, across, 2))
    corners = [offset for offset in pairs if offset[0] % 16 == offset[1] % 16 == 0]
    quarters = [(rows * 8, columns * 8)[:: 1 if across else -1] for columns in (0, 1) for rows in (0, 1)]
    wanted = [[(corner[0] + step[0], corner[1] + step[1]) for step in quarters] for corner in corners]
    if {offset for group in wanted for offset in group} != set(pairs):
        return None
    transposed = buffer.contiguous_dim == down
    rows = Layout((), (Mode(8, across if transposed else down, 1), Mode(2, down, 8), Mode(2, across, 8)), layout.warps)
    groups = [[number for offset in group for number in pairs[offset]] for group in wanted]
    suffix = f"sync.aligned.m8n8.x4{'.trans' if transposed else ''}.shared.b16"
    return suffix, list(zip(groups, buffer.addresses(rows, corners), strict=True))


@lowers("read")
def _read(context: Context, op: Op) -> None:
    if op.operands[0].in_tensor_memory:
        tensor_memory.read(context, op)
        return
    buffer, layout = Buffer(context, op.operands[0]), context.layout(op.result)
    found: dict[int, Reg] = {}
    if matrices := _matrices(buffer, layout):
        for numbers, address in matrices[1]:
            words = context.code.ptx(f"ldmatrix.{matrices[0]} {{$0, $1, $2, $3}}, [$4];", address, out=["i32"] * 4)
            found.update(zip(numbers, elements.unpack(words, 8, buffer.dtype), strict=True))
    else:
        for numbers, address, inside in buffer.runs(layout):
            found.update(
                zip(numbers, elements.load("shared", address, len(numbers), buffer.dtype, inside), strict=True)
            )
    context[op.result] = [found[number] for number in range(layout.register_count)]


@lowers("write")
def _write(context: Context, op: Op) -> None:
    target, value = op.operands
    if target.in_tensor_memory:
        tensor_memory.write(context, op)
        return
    buffer, layout = Buffer(context, target), store_layout(context, target, value)
    values, owns = context.spread(value, layout, target.shape), context.owns(layout)
    if context.code.features.stmatrix and (matrices := _matrices(buffer, layout)):
        for numbers, address in matrices[1]:
            words = elements.pack([values[number] for number in numbers], buffer.dtype)
            context.code.ptx(f"stmatrix.{matrices[0]} [$0], {{$1, $2, $3, $4}};", address, *words, when=owns)
    else:
        for numbers, address, inside in buffer.runs(layout):
            elements.store("shared", address, [values[number] for number in numbers], buffer.dtype, inside & owns)
