"""Sharding propagation: which tiles a block needs whole, and of which it needs only its own shard.

Shardings flow backward from the stores: to store its shard of `x / sum(x)`, a block needs its shard of `x` and the
whole sum, and for that sum it again needs only its shard of `x`. A tile that is needed in two ways is computed in both.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

from tiledsl.integers import cdiv
from tiledsl.ir.control_flow import controls, joins
from tiledsl.ir.launch import written_arrays
from tiledsl.ir.nodes import KernelIR, Op, Value, root_array
from tiledsl.ir.table import has_effect, is_control_flow, is_elementwise, is_reduction, is_reference, writes_global
from tiledsl.ir.types import Shape
from tiledsl.passes.analysis.alias import unordered_writes
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.analysis.ranges import RangeAnalysis
from tiledsl.passes.analysis.references import Reference, access_target

ShardDim = int | None
"""The dimension along which a tile is sharded, or None if it is whole."""
_GRAIN = 8
"""Shards that do not come out even are rounded up to this, which keeps them aligned for vector access."""


class Obstacle(Exception):
    """Why a kernel cannot be split, and where."""

    def __init__(self, reason: str, op: Op) -> None:
        super().__init__(reason)
        self.op = op


class Sharding:
    """`store_dim` picks the dimension along which to shard a store, and reductions of length `row` are sharded too.

    The results of `loop` are partial in each block, and `cluster_reduce` can deliver them sharded in any way.
    """

    def __init__(
        self,
        kernel: KernelIR,
        grid: Op,
        blocks: int,
        store_dim: Callable[[Shape], ShardDim],
        row: int = 0,
        loop: Op | None = None,
    ) -> None:
        self.kernel, self.grid, self.blocks, self.row, self.loop = kernel, grid, blocks, row, loop
        self.uses = Uses(kernel)
        self.dims: dict[Value | Op, dict[ShardDim, None]] = defaultdict(dict)
        """The shardings in which each value is needed and each operation runs, as ordered sets."""
        self._joined = {
            target: (op, sources + targets)
            for op in grid.walk()
            if is_control_flow(op) and op is not grid
            for sources, targets in joins(op)
            for target in targets
        }
        self._pending: list[tuple[Value, ShardDim]] = []
        for op in filter(has_effect, grid.walk()):
            if op.attrs.get("order", "relaxed") != "relaxed" or any(self.uses.users[each] for each in op.results):
                raise Obstacle("an atomic gives a result or orders memory, and only one block can make it", op)
            self._run(op, store_dim(op.operands[0].shape) if writes_global(op) else None)
        while self._pending:
            self._need(*self._pending.pop())
        self._check_memory()

    def shard_size(self, size: int) -> int:
        uneven = size == self.row and size % (self.blocks * _GRAIN)
        return cdiv(size, self.blocks * _GRAIN) * _GRAIN if uneven else size // self.blocks

    def is_padded(self, size: int) -> bool:
        return self.shard_size(size) * self.blocks != size

    def shape(self, whole: Shape, dim: ShardDim) -> Shape:
        return tuple(self.shard_size(size) if axis == dim else size for axis, size in enumerate(whole))

    def is_inside(self, item: Op | Value) -> bool:
        return self.uses.within(item, self.grid)

    def reduces_across(self, op: Op, dim: ShardDim) -> bool:
        return op.name == "reduce" and dim is None and op.operands[0].shape[op.attrs["axis"]] == self.row

    def largest(self) -> int:
        tiles = ((v, dims) for v, dims in self.dims.items() if isinstance(v, Value) and v.is_tile)
        return max((math.prod(self.shape(tile.shape, dim)) for tile, dims in tiles for dim in dims), default=1)

    def _need(self, value: Value, dim: ShardDim) -> None:
        if dim in self.dims[value]:
            return
        self.dims[value][dim] = None
        if value in self._joined:
            op, linked = self._joined[value]
            self._run(op, None)
            self._pending += [(other, None if op is self.loop else dim) for other in linked]
        elif value.op and (dim is not None or self.is_inside(value)):
            self._run(value.op, dim)

    def _run(self, op: Op, dim: ShardDim) -> None:
        if dim in self.dims[op]:
            return
        self.dims[op][dim] = None
        if is_control_flow(op):
            if not self.is_inside(op) and op is not self.grid:
                raise Obstacle("a tile that must be split comes from a loop or branch before the grid", op)
            self._pending += [(value, None) for value in controls(op)]
        else:
            self._pending += zip(op.operands, self.operand_dims(op, dim), strict=True)
            self._pending += [(v, None) for v in op.uses() if v not in op.operands and not self.uses.within(v, op)]
        if self.is_inside(op) and (parent := self.uses.parent[op]):
            self._run(parent, None)

    def operand_dims(self, op: Op, dim: ShardDim) -> list[ShardDim]:
        if self.reduces_across(op, dim):
            return [op.attrs["axis"]]
        if dim is None or op.name == "iota":
            return [None] * len(op.operands)
        whole = (op.results[0] if op.results else op.operands[0]).shape
        if is_reference(op):
            return [None, *self._index_dims(op, dim)]
        if is_elementwise(op) or op.name == "broadcast" or access_target(op):
            return [dim if value.shape and value.shape[dim] == whole[dim] else None for value in op.operands]
        if op.name == "transpose":
            return [op.attrs["axes"][dim]]
        if op.name == "reshape":
            old = op.operands[0].shape
            for axis, size in enumerate(old):
                even = size > 1 and not self.is_padded(size) and not self.is_padded(whole[dim])
                if math.prod(old[:axis]) == math.prod(whole[:dim]) and (even or size == whole[dim]):
                    return [axis]
        elif op.name == "slice":
            # A step stays within each shard if the slice covers the axis, as `[..., 1::2]` does.
            size, step, start = op.operands[0].shape[dim], op.attrs["steps"][dim], op.attrs["starts"][dim]
            even = not self.is_padded(size) and not self.is_padded(whole[dim])
            if size == whole[dim] * step and start < step and (even or step == 1):
                return [dim]
        elif (is_reduction(op) or op.name in ("concatenate", "take")) and op.attrs["axis"] != dim:
            return [dim] * len(op.operands)
        raise Obstacle(f"this `{op.name}` mixes elements that would be in different blocks", op)

    def _index_dims(self, ref: Op, dim: int) -> Iterator[ShardDim]:
        size = ref.result.shape[dim]
        for index in Reference.of(ref.result).indices:
            own = index.dims.index(dim) if dim in index.dims and index.value.is_tile else None
            if own is not None and self.is_padded(size):
                raise Obstacle("the tile that indexes this access cannot be split evenly", ref)
            yield own if own is not None and index.value.shape[own] == size else None

    def _check_memory(self) -> None:
        """Blocks are not ordered among themselves, so each element that is written must belong to one of them."""
        unordered = unordered_writes(self.kernel, RangeAnalysis(self.kernel), self.uses)
        for array in written_arrays(self.kernel):
            refs = {op: ref for op in self.grid.walk() if (ref := access_target(op)) and root_array(ref) is array}
            owners = {self._owner(op, ref, dim) for op, ref in refs.items() for dim in self.dims[op]}
            early = (access_target(op) for op in self.kernel.body.walk() if not self.is_inside(op))
            if any(ref and root_array(ref) is array for ref in early) or not (
                unordered.issuperset(refs) or (len(owners) == 1 and None not in owners)
            ):
                raise Obstacle(f"two blocks might touch the same element of `{array.name}`", next(iter(refs)))

    def _owner(self, op: Op, ref: Value, dim: ShardDim) -> object:
        """Accesses with the same owner leave each element to the same block. None if that cannot be told."""
        reference = Reference.of(ref)
        if dim is None:
            return "the first block" if writes_global(op) else None
        axis, index = next((axis, index) for axis, index in enumerate(reference.indices) if dim in index.dims)
        fixed = all(self.uses.loop_of(value) in (None, self.grid) for value in (index.start, reference.array))
        return (reference.array, axis, index.start, ref.shape[dim]) if index.span and fixed else None
