"""Rewrite a kernel so that each block of a cluster computes what `Demand` found that it needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tiledsl.ir import dtypes
from tiledsl.ir.nodes import Block, Op, Value, carried, carried_args, splat
from tiledsl.ir.table import is_control_flow
from tiledsl.ir.types import INDEX
from tiledsl.passes.analysis.def_use import controls, loop_indices
from tiledsl.passes.analysis.liveness import has_effect
from tiledsl.passes.analysis.references import Reference
from tiledsl.passes.canonical.split_k.demand import Demand, Form
from tiledsl.passes.rewrite import Rewriter
from tiledsl.semantics import identity


class Partitioner(Rewriter):
    """`kinds` say how the partial results of a split loop combine."""

    def __init__(self, demand: Demand, kinds: Sequence[str] = ()) -> None:
        super().__init__(demand.kernel)
        self.demand, self.kinds, self.rank = demand, kinds, Value(INDEX, "part")
        self.shares: dict[tuple[Value, int], Value] = {}
        self.before: list[Op] = []
        """What stands before the grid. Shares of its tiles depend on the block, so they are made inside."""

    def _get(self, value: Value, form: Form) -> Value:
        return self.get(value) if form is None else self.shares[value, form]

    def _set(self, value: Value, form: Form, new: Value) -> None:
        new.name = value.name
        if form is None:
            self.values[value] = new
        else:
            self.shares[value, form] = new

    def _scalar(self, name: str, x: Value, y: Value | int) -> Value:
        return self.builder.emit(name, x, y if isinstance(y, Value) else self.builder.constant(y, x.dtype))

    def _offset(self, size: int) -> Value:
        return self._scalar("mul", self.rank, self.demand.share(size))

    def visit(self, op: Op) -> None:
        if op is self.demand.grid:
            self._grid(op)
        elif not self.demand.is_inside(op):
            self.before += [] if self.demand.uses.parent[op] else [op]
            self.copy(op)
        elif is_control_flow(op) and self.demand.forms[op]:
            self._control(op)
        else:
            for form in self.demand.forms[op]:
                self._emit(op, form)

    def _grid(self, op: Op) -> None:
        (body,), forms = op.regions, self.demand.forms
        counts = [*map(self.get, op.operands), self.builder.constant(self.demand.blocks)]
        with self.new_region(body.args, [self.rank]) as new:
            for early in self.before:
                self.builder.location = early.location
                for form in forms[early].keys() - {None}:
                    self._emit(early, form)
            self.inline(body)
        self.copy(op, counts, [new])

    def _emit(self, op: Op, form: Form) -> None:
        demand, builder = self.demand, self.builder
        if has_effect(op) and form is None and op.name != "assert":
            with builder.inside(Block()) as alone:
                self.copy(op)
            builder.op("if", [self._scalar("eq", self.rank, 0)], regions=[alone, Block()])
            return
        operands = list(map(self._get, op.operands, demand.operand_forms(op, form)))
        if demand.reduces_across(op, form):
            results = [self._reduce(op, operands[0])]
        elif op.name == "iota" and form is not None:
            results = [self._positions(op.attrs["size"], op.result.dtype)]
        else:
            attrs = {"shape": demand.shape(op.attrs["shape"], form)} if "shape" in op.attrs else {}
            operands = self._narrowed(op, operands, form) if op.name == "at" and form is not None else operands
            regions = [self._plain().region(region) for region in op.regions]
            results = builder.op(op.name, operands, op.attrs | attrs, regions).results
        for old, new in zip(op.results, results, strict=True):
            self._set(old, form, new)

    def _plain(self) -> Rewriter:
        """For the region of a fold or scan, which holds only scalars."""
        plain = Rewriter(self.kernel)
        plain.values = self.values
        return plain

    def _positions(self, size: int, dtype: dtypes.DType) -> Value:
        own = self.builder.emit("iota", size=self.demand.share(size), dtype=dtype)
        return self._scalar("add", own, self.builder.emit("cast", self._offset(size), dtype=dtype))

    def _narrowed(self, ref: Op, operands: list[Value], form: int) -> list[Value]:
        size = ref.result.shape[form]
        for place, index in enumerate(Reference.of(ref.result).indices, 1):
            if index.span and form in index.dims:
                start, *stops = map(self.get, index.span.operands)
                if self.demand.is_padded(size):
                    end = self._scalar("add", start, size)
                    stops = [self._scalar("minimum", end, stops[0]) if stops else end]
                start = self._scalar("add", start, self._offset(size))
                operands[place] = self.builder.emit("span", start, *stops, size=self.demand.share(size))
        return operands

    def _reduce(self, op: Op, share: Value) -> Value:
        builder, axis, kind, dtype = self.builder, op.attrs["axis"], op.attrs["kind"], share.dtype
        if self.demand.is_padded(self.demand.row):
            shape = tuple(size if dim == axis else 1 for dim, size in enumerate(share.shape))
            positions = builder.emit("reshape", self._positions(self.demand.row, dtypes.int64), shape=shape)
            neutral = builder.constant(identity(kind, dtype), dtype)
            share = builder.emit("where", self._scalar("lt", positions, self.demand.row), share, neutral)
        wide = dtype if dtype.bits >= 32 else dtypes.float32 if dtype.is_float else dtypes.int32
        partial = builder.emit("cast", builder.op("reduce", [share], op.attrs).result, dtype=wide)
        return builder.emit("cast", builder.emit("cluster_reduce", partial, kind=kind), dtype=dtype)

    def _control(self, op: Op) -> None:
        """A loop or branch carries each value in each form that is needed."""
        demand, shared_out = self.demand, op is self.demand.loop
        slots = [(n, form) for n, result in enumerate(op.results) for form in demand.forms[result]]
        slots = [(n, None) for n in dict.fromkeys(n for n, _ in slots)] if shared_out else slots
        initial = [] if op.name == "if" else [self._get(carried(op)[n], form) for n, form in slots]
        bounds = [] if op.name == "while" else [self.get(value) for value in controls(op)]
        if shared_out:
            bounds = self._own_trips(*bounds)
            initial = [self._counted_once(value, self.kinds[n]) for value, (n, _) in zip(initial, slots, strict=True)]
        regions = []
        for region in op.regions:
            with self.new_region(own := loop_indices(op), [Value(value.type) for value in initial]) as new:
                for (n, form), arg in zip(slots, new.args[len(own) :], strict=False):
                    self._set(carried_args(op, region)[n], form, arg)
                self.inline(replace(region, yields=[]))
            is_condition = op.name == "while" and region is op.regions[0]
            new.yields = [self._get(region.yields[n], form) for n, form in ([(0, None)] if is_condition else slots)]
            regions.append(new)
        results = self.builder.op(op.name, bounds + initial, op.attrs, regions).results
        for (n, form), result in zip(slots, results, strict=True):
            if shared_out:
                self._combine(op.results[n], result, self.kinds[n])
            else:
                self._set(op.results[n], form, result)

    def _own_trips(self, start: Value, stop: Value, step: Value) -> list[Value]:
        length = self._scalar("maximum", self._scalar("sub", self._scalar("maximum", stop, start), start), 0)
        each = self._scalar("mul", self._scalar("cdiv", length, self._scalar("mul", step, self.demand.blocks)), step)
        first = self._scalar("add", start, self._scalar("mul", each, self.rank))
        return [first, self._scalar("minimum", stop, self._scalar("add", first, each)), step]

    def _counted_once(self, initial: Value, kind: str) -> Value:
        if kind != "add" or splat(initial) == 0:
            return initial
        first, zero = self._scalar("eq", self.rank, 0), self.builder.constant(0, initial.dtype)
        return self.builder.emit("where", first, initial, zero)

    def _combine(self, total: Value, partial: Value, kind: str) -> None:
        """The loop itself needs every total whole. If nothing else does, that form is pruned."""
        for form in self.demand.forms[total]:
            parts = {} if form is None else {"parts": self.demand.blocks, "axis": form}
            self._set(total, form, self.builder.emit("cluster_reduce", partial, kind=kind, **parts))
