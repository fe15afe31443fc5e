"""Rewrite a kernel so that each block of a cluster computes what `Sharding` found that it needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tiledsl.ir import dtypes
from tiledsl.ir.control_flow import controls, loop_indices
from tiledsl.ir.nodes import Block, Op, Value, carried, carried_args
from tiledsl.ir.table import has_effect, is_control_flow
from tiledsl.ir.types import INDEX
from tiledsl.passes.analysis.references import Reference
from tiledsl.passes.canonical.split_k.accumulation import counted_once, own_range
from tiledsl.passes.canonical.split_k.sharding import ShardDim, Sharding
from tiledsl.passes.rewrite import Rewriter
from tiledsl.semantics import identity


class Partitioner(Rewriter):
    """`kinds` say how the partial results of a split loop combine."""

    def __init__(self, sharding: Sharding, kinds: Sequence[str] = ()) -> None:
        super().__init__(sharding.kernel)
        self.sharding, self.kinds, self.rank = sharding, kinds, Value(INDEX, "part")
        self.shards: dict[tuple[Value, int], Value] = {}
        self.before: list[Op] = []
        """What stands before the grid. Shards of its tiles depend on the block, so they are made inside."""

    def _get(self, value: Value, dim: ShardDim) -> Value:
        return self.get(value) if dim is None else self.shards[value, dim]

    def _set(self, value: Value, dim: ShardDim, new: Value) -> None:
        new.name = value.name
        if dim is None:
            self.values[value] = new
        else:
            self.shards[value, dim] = new

    def _scalar(self, name: str, x: Value, y: Value | int) -> Value:
        return self.builder.emit(name, x, y if isinstance(y, Value) else self.builder.constant(y, x.dtype))

    def _offset(self, size: int) -> Value:
        return self._scalar("mul", self.rank, self.sharding.shard_size(size))

    def visit(self, op: Op) -> None:
        if op is self.sharding.grid:
            self._grid(op)
        elif not self.sharding.is_inside(op):
            self.before += [] if self.sharding.uses.parent[op] else [op]
            self.copy(op)
        elif is_control_flow(op) and self.sharding.dims[op]:
            self._control(op)
        else:
            for dim in self.sharding.dims[op]:
                self._emit(op, dim)

    def _grid(self, op: Op) -> None:
        (body,), dims = op.regions, self.sharding.dims
        counts = [*map(self.get, op.operands), self.builder.constant(self.sharding.blocks)]
        with self.new_region(body.args, [self.rank]) as new:
            for early in self.before:
                self.builder.location = early.location
                for dim in dims[early].keys() - {None}:
                    self._emit(early, dim)
            self.inline(body)
        self.copy(op, counts, [new])

    def _emit(self, op: Op, dim: ShardDim) -> None:
        sharding, builder = self.sharding, self.builder
        if has_effect(op) and dim is None and op.name != "assert":
            with builder.inside(Block()) as alone:
                self.copy(op)
            builder.op("if", [self._scalar("eq", self.rank, 0)], regions=[alone, Block()])
            return
        operands = list(map(self._get, op.operands, sharding.operand_dims(op, dim)))
        if sharding.reduces_across(op, dim):
            results = [self._reduce(op, operands[0])]
        elif op.name == "iota" and dim is not None:
            results = [self._positions(op.attrs["size"], op.result.dtype)]
        else:
            attrs = {"shape": sharding.shape(op.attrs["shape"], dim)} if "shape" in op.attrs else {}
            operands = self._narrowed(op, operands, dim) if op.name == "at" and dim is not None else operands
            regions = [self._plain().region(region) for region in op.regions]
            results = builder.op(op.name, operands, op.attrs | attrs, regions).results
        for old, new in zip(op.results, results, strict=True):
            self._set(old, dim, new)

    def _plain(self) -> Rewriter:
        """For the region of a fold or scan, which holds only scalars."""
        plain = Rewriter(self.kernel)
        plain.values = self.values
        return plain

    def _positions(self, size: int, dtype: dtypes.DType) -> Value:
        own = self.builder.emit("iota", size=self.sharding.shard_size(size), dtype=dtype)
        return self._scalar("add", own, self.builder.emit("cast", self._offset(size), dtype=dtype))

    def _narrowed(self, ref: Op, operands: list[Value], dim: int) -> list[Value]:
        size = ref.result.shape[dim]
        for place, index in enumerate(Reference.of(ref.result).indices, 1):
            if index.span and dim in index.dims:
                start, *stops = map(self.get, index.span.operands)
                if self.sharding.is_padded(size):
                    end = self._scalar("add", start, size)
                    stops = [self._scalar("minimum", end, stops[0]) if stops else end]
                start = self._scalar("add", start, self._offset(size))
                operands[place] = self.builder.emit("span", start, *stops, size=self.sharding.shard_size(size))
        return operands

    def _reduce(self, op: Op, shard: Value) -> Value:
        builder, axis, kind, dtype = self.builder, op.attrs["axis"], op.attrs["kind"], shard.dtype
        if self.sharding.is_padded(self.sharding.row):
            shape = tuple(size if dim == axis else 1 for dim, size in enumerate(shard.shape))
            positions = builder.emit("reshape", self._positions(self.sharding.row, dtypes.int64), shape=shape)
            neutral = builder.constant(identity(kind, dtype), dtype)
            shard = builder.emit("where", self._scalar("lt", positions, self.sharding.row), shard, neutral)
        wide = dtype if dtype.bits >= 32 else dtypes.float32 if dtype.is_float else dtypes.int32
        partial = builder.emit("cast", builder.op("reduce", [shard], op.attrs).result, dtype=wide)
        return builder.emit("cast", builder.emit("cluster_reduce", partial, kind=kind), dtype=dtype)

    def _control(self, op: Op) -> None:
        """A loop or branch carries each value in each sharding that is needed."""
        sharding, is_split = self.sharding, op is self.sharding.loop
        slots = [(n, dim) for n, result in enumerate(op.results) for dim in sharding.dims[result]]
        slots = [(n, None) for n in dict.fromkeys(n for n, _ in slots)] if is_split else slots
        initial = [] if op.name == "if" else [self._get(carried(op)[n], dim) for n, dim in slots]
        bounds = [] if op.name == "while" else [self.get(value) for value in controls(op)]
        if is_split:
            bounds = own_range(self.builder, bounds, self.rank, sharding.blocks)
            pairs = zip(initial, slots, strict=True)
            initial = [counted_once(self.builder, value, self.kinds[n], self.rank) for value, (n, _) in pairs]
        regions = []
        for region in op.regions:
            with self.new_region(own := loop_indices(op), [Value(value.type) for value in initial]) as new:
                for (n, dim), arg in zip(slots, new.args[len(own) :], strict=False):
                    self._set(carried_args(op, region)[n], dim, arg)
                self.inline(replace(region, yields=[]))
            is_condition = op.name == "while" and region is op.regions[0]
            new.yields = [self._get(region.yields[n], dim) for n, dim in ([(0, None)] if is_condition else slots)]
            regions.append(new)
        results = self.builder.op(op.name, bounds + initial, op.attrs, regions).results
        for (n, dim), result in zip(slots, results, strict=True):
            if is_split:
                self._combine(op.results[n], result, self.kinds[n])
            else:
                self._set(op.results[n], dim, result)

    def _combine(self, total: Value, partial: Value, kind: str) -> None:
        """Combine the blocks' partial results. The loop itself asks for each whole, and DCE drops that if unused."""
        for dim in self.sharding.dims[total]:
            parts = {} if dim is None else {"parts": self.sharding.blocks, "axis": dim}
            self._set(total, dim, self.builder.emit("cluster_reduce", partial, kind=kind, **parts))
