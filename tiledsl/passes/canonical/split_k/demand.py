"""Which tiles a block needs whole, and of which it needs only its own share.

A tile's *form* is the axis along which it is cut, or None if it is whole. Demand flows backward from the stores: to
store its share of `x / sum(x)`, a block needs its share of `x` and the whole sum, and for that sum it again needs only
its share of `x`. A tile that is wanted in two forms is computed in both.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

from tiledsl.integers import cdiv
from tiledsl.ir.launch import written_arrays
from tiledsl.ir.nodes import KernelIR, Op, Value, root_array
from tiledsl.ir.table import is_control_flow, is_elementwise, is_reduction, is_reference
from tiledsl.ir.types import Shape
from tiledsl.passes.analysis.alias import unordered_writes, writes_global
from tiledsl.passes.analysis.def_use import Uses, controls, joins
from tiledsl.passes.analysis.liveness import has_effect
from tiledsl.passes.analysis.ranges import RangeAnalysis
from tiledsl.passes.analysis.references import Reference, access_target

Form = int | None
_GRAIN = 8
"""Shares that do not come out even are rounded up to this, which keeps them aligned for vector access."""


class Obstacle(Exception):
    """Why a kernel cannot be split, and where."""

    def __init__(self, reason: str, op: Op) -> None:
        super().__init__(reason)
        self.op = op


class Demand:
    """`cut` picks the axis along which to cut a store, and `row` is the length of the reductions to cut.

    What `loop` gives is a partial result in each block, which can be had in any form.
    """

    def __init__(
        self,
        kernel: KernelIR,
        grid: Op,
        blocks: int,
        cut: Callable[[Shape], Form],
        row: int = 0,
        loop: Op | None = None,
    ) -> None:
        self.kernel, self.grid, self.blocks, self.row, self.loop = kernel, grid, blocks, row, loop
        self.uses = Uses(kernel)
        self.forms: dict[Value | Op, dict[Form, None]] = defaultdict(dict)
        """In which each value is needed, and in which each operation runs."""
        self._joined = {
            target: (op, sources + targets)
            for op in grid.walk()
            if is_control_flow(op) and op is not grid
            for sources, targets in joins(op)
            for target in targets
        }
        self._pending: list[tuple[Value, Form]] = []
        for op in filter(has_effect, grid.walk()):
            if op.attrs.get("order", "relaxed") != "relaxed" or any(self.uses.users[each] for each in op.results):
                raise Obstacle("an atomic gives a result or orders memory, and only one block can make it", op)
            self._run(op, cut(op.operands[0].shape) if writes_global(op) else None)
        while self._pending:
            self._need(*self._pending.pop())
        self._check_memory()

    def share(self, size: int) -> int:
        uneven = size == self.row and size % (self.blocks * _GRAIN)
        return cdiv(size, self.blocks * _GRAIN) * _GRAIN if uneven else size // self.blocks

    def is_padded(self, size: int) -> bool:
        return self.share(size) * self.blocks != size

    def shape(self, whole: Shape, form: Form) -> Shape:
        return tuple(self.share(size) if axis == form else size for axis, size in enumerate(whole))

    def is_inside(self, item: Op | Value) -> bool:
        return self.uses.within(item, self.grid)

    def reduces_across(self, op: Op, form: Form) -> bool:
        return op.name == "reduce" and form is None and op.operands[0].shape[op.attrs["axis"]] == self.row

    def largest(self) -> int:
        tiles = ((v, forms) for v, forms in self.forms.items() if isinstance(v, Value) and v.is_tile)
        return max((math.prod(self.shape(tile.shape, form)) for tile, forms in tiles for form in forms), default=1)

    def _need(self, value: Value, form: Form) -> None:
        if form in self.forms[value]:
            return
        self.forms[value][form] = None
        if value in self._joined:
            op, linked = self._joined[value]
            self._run(op, None)
            self._pending += [(other, None if op is self.loop else form) for other in linked]
        elif value.op and (form is not None or self.is_inside(value)):
            self._run(value.op, form)

    def _run(self, op: Op, form: Form) -> None:
        if form in self.forms[op]:
            return
        self.forms[op][form] = None
        if is_control_flow(op):
            if not self.is_inside(op) and op is not self.grid:
                raise Obstacle("a tile that must be cut comes from a loop or branch before the grid", op)
            self._pending += [(value, None) for value in controls(op)]
        else:
            self._pending += zip(op.operands, self.operand_forms(op, form), strict=True)
            self._pending += [(v, None) for v in op.uses() if v not in op.operands and not self.uses.within(v, op)]
        if self.is_inside(op) and (parent := self.uses.parent[op]):
            self._run(parent, None)

    def operand_forms(self, op: Op, form: Form) -> list[Form]:
        if self.reduces_across(op, form):
            return [op.attrs["axis"]]
        if form is None or op.name == "iota":
            return [None] * len(op.operands)
        whole = (op.results[0] if op.results else op.operands[0]).shape
        if is_reference(op):
            return [None, *self._index_forms(op, form)]
        if is_elementwise(op) or op.name == "broadcast" or access_target(op):
            return [form if value.shape and value.shape[form] == whole[form] else None for value in op.operands]
        if op.name == "transpose":
            return [op.attrs["axes"][form]]
        if op.name == "reshape":
            old = op.operands[0].shape
            for axis, size in enumerate(old):
                even = size > 1 and not self.is_padded(size) and not self.is_padded(whole[form])
                if math.prod(old[:axis]) == math.prod(whole[:form]) and (even or size == whole[form]):
                    return [axis]
        elif op.name == "slice":
            # A step keeps each share to itself if the slice covers the axis, as `[..., 1::2]` does.
            size, step, start = op.operands[0].shape[form], op.attrs["steps"][form], op.attrs["starts"][form]
            even = not self.is_padded(size) and not self.is_padded(whole[form])
            if size == whole[form] * step and start < step and (even or step == 1):
                return [form]
        elif (is_reduction(op) or op.name in ("concatenate", "take")) and op.attrs["axis"] != form:
            return [form] * len(op.operands)
        raise Obstacle(f"this `{op.name}` mixes elements that would be in different blocks", op)

    def _index_forms(self, ref: Op, form: int) -> Iterator[Form]:
        size = ref.result.shape[form]
        for index in Reference.of(ref.result).indices:
            own = index.dims.index(form) if form in index.dims and index.value.is_tile else None
            if own is not None and self.is_padded(size):
                raise Obstacle("the tile that indexes this access cannot be cut evenly", ref)
            yield own if own is not None and index.value.shape[own] == size else None

    def _check_memory(self) -> None:
        """Blocks are not ordered among themselves, so each element that is written must belong to one of them."""
        unordered = unordered_writes(self.kernel, RangeAnalysis(self.kernel), self.uses)
        for array in written_arrays(self.kernel):
            refs = {op: ref for op in self.grid.walk() if (ref := access_target(op)) and root_array(ref) is array}
            owners = {self._owner(op, ref, form) for op, ref in refs.items() for form in self.forms[op]}
            early = (access_target(op) for op in self.kernel.body.walk() if not self.is_inside(op))
            if any(ref and root_array(ref) is array for ref in early) or not (
                unordered.issuperset(refs) or (len(owners) == 1 and None not in owners)
            ):
                raise Obstacle(f"two blocks might touch the same element of `{array.name}`", next(iter(refs)))

    def _owner(self, op: Op, ref: Value, form: Form) -> object:
        """Accesses with the same owner leave each element to the same block. None if that cannot be told."""
        reference = Reference.of(ref)
        if form is None:
            return "the first block" if writes_global(op) else None
        axis, index = next((axis, index) for axis, index in enumerate(reference.indices) if form in index.dims)
        fixed = all(self.uses.loop_of(value) in (None, self.grid) for value in (index.start, reference.array))
        return (reference.array, axis, index.start, ref.shape[form]) if index.span and fixed else None
