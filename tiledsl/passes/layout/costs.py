"""What a choice of layouts costs, in an SM's cycles for one iteration of the grid.

Three limits overlap: instruction issue, the load-store unit (which also does shuffles and shared memory), and global
memory. Layouts change the first two, and matter only as far as the third does not hide them.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from functools import cached_property

from tiledsl.integers import cdiv
from tiledsl.ir.control_flow import joins, loop_indices
from tiledsl.ir.launch import written_arrays
from tiledsl.ir.layouts import Layout
from tiledsl.ir.nodes import KernelIR, Op, Value, root_array, tile_bytes
from tiledsl.ir.table import is_control_flow, is_elementwise, is_global_access, is_rearrangement, is_reduction
from tiledsl.passes.analysis.coalescing import likely_strides, likely_vector, requests
from tiledsl.passes.analysis.def_use import ASSUMED_TRIP_COUNT, Uses
from tiledsl.passes.analysis.instructions import elementwise_cycles
from tiledsl.passes.analysis.layout_conversion import Move, conversion, moves_between, route
from tiledsl.passes.analysis.partial_reductions import accumulations
from tiledsl.passes.analysis.privatization import private_tables
from tiledsl.passes.analysis.references import Reference
from tiledsl.passes.analysis.vectorization import vectors_of
from tiledsl.passes.layout.propagation import Propagation
from tiledsl.targets import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP, WARPGROUP

_MEMORY_BYTES = 14
"""An SM's share of global memory's bandwidth, in a cycle."""
_ACCESS_INSTRUCTIONS, _GATHER_INSTRUCTIONS = 4, 7
"""With its address and its bounds."""
_START_INSTRUCTIONS, _SCALAR_INSTRUCTIONS, _AXIS_INSTRUCTIONS = 60, 2, 4
"""For a warp: to find its grid iteration, for a scalar operation, and for each axis of an access."""
_GATHER_LOCALITY = 4
"""So many short rows of a gather are taken to share a line. If they do not, L2 sets the pace in any layout."""
_BANK_CONFLICTS = 3
"""The cycles of an access to random places in shared memory."""
_BARRIER_INSTRUCTIONS = 24
"""What a warp's wait at a barrier is worth."""


class LayoutCosts:
    def __init__(self, kernel: KernelIR, propagation: Propagation, uses: Uses) -> None:
        self.kernel, self.propagation, self.uses, self.warps = kernel, propagation, uses, propagation.warps
        self.ranges, self.written, body = propagation.ranges, written_arrays(kernel), propagation.body
        self.ops = [op for op in body.walk() if any(each.is_tile for each in (*op.results, *op.operands))]
        self.times = {op: math.prod(map(_trip_count, uses.ancestors(op))) for op in body.walk()}
        self.sunk = {op: each.loop for each in accumulations(body, uses) for chain in each.chains for op in chain}
        rates = propagation.cores.target.rates
        self.instructions = {
            op: sum(elementwise_cycles(op, uses, (), rates)) for op in filter(is_elementwise, self.ops)
        }
        self.references = {op: Reference.of(op.operands[0], self.ranges) for op in filter(is_global_access, self.ops)}
        self.private = private_tables(kernel)
        self.strides = {op: likely_strides(reference, uses) for op, reference in self.references.items()}

    @cached_property
    def traffic(self) -> dict[tuple[Hashable, bool], float]:
        """The bytes of each array, once for all of its accesses in a block if they are shifts of one another."""
        found: dict[tuple[Hashable, bool], float] = {}
        for op, reference in self.references.items():
            rows = tuple(index.value.constant for index in reference.indices)
            key = root_array(reference.array), self.uses.block[op], op.name, rows
            size = self.times[op] * tile_bytes(op.operands[0]) * self._new_share(op, reference)
            found[key, op.operands[0] in self._moving] = size
        return found

    def _new_share(self, op: Op, reference: Reference) -> float:
        """What a load does not find in L1, if its loop moves it by less than its size."""
        loop, share = self.uses.loop_of(op), 1.0
        for index in reference.indices if loop and loop.name == "for" and op.name == "load" else ():
            form = self.ranges.affine(index.start) if index.span else None
            if (
                loop
                and form
                and (step := form.terms.get(loop.regions[0].args[0], 0) * (loop.operands[2].constant or 0))
            ):
                share *= min(abs(step) / reference.shape[index.dims[0]] + 1 / _trip_count(loop), 1)
        return share

    @cached_property
    def _moving(self) -> set[Value]:
        grids = (op for op in self.propagation.body.walk() if op.name == "grid")
        return self.uses.dependents(index for grid in grids for index in loop_indices(grid))

    def cycles(self, issue: float, load_store: float) -> float:
        """From one warp's instructions, and its cycles of the load-store unit."""
        memory = sum(size for (_, moves), size in self.traffic.items() if moves) / _MEMORY_BYTES
        return math.hypot(issue * self.warps / WARPGROUP, load_store * self.warps, memory)

    @property
    def floor(self) -> float:
        """If no work were repeated, no value changed threads, and every access were ideal."""
        work = sum(
            self.times[op] * each * math.prod(op.result.shape)
            for op, each in self.instructions.items()
            if op.result not in self.propagation.remat
        )
        size = sum(self.traffic.values()) / self.warps
        return self.cycles(
            work / (WARP * self.warps) + _ACCESS_INSTRUCTIONS * size / (WARP * VECTOR_BYTES), size / LINE_BYTES
        )

    def of(self, layouts: Mapping[Value, Layout], issue: float = 0) -> float:
        tally = _Tally(self, layouts)
        for op in self.ops:
            tally.visit(op)
        return self.cycles(issue + tally.issue, tally.load_store)

    def with_overheads(self) -> float:
        """Of a kernel that has its layouts, with what each warp does however few elements it has."""
        ops = list(self.propagation.body.walk())
        scalars = (op for op in ops if op.results and op.results[0].is_scalar and op.name != "constant")
        issue = sum(self.times[op] * _SCALAR_INSTRUCTIONS for op in scalars) + _START_INSTRUCTIONS
        issue += sum(self.times[op] * _AXIS_INSTRUCTIONS * len(each.indices) for op, each in self.references.items())
        values = (value for op in ops for value in (*op.results, *(a for block in op.regions for a in block.args)))
        return self.of({value: value.layout for value in values if value.layout}, issue)


def _trip_count(op: Op) -> int:
    bounds = [each.constant for each in op.operands[:3]] if op.name == "for" else [None]
    if None not in bounds and bounds[2]:
        return max(len(range(*(int(each or 0) for each in bounds))), 1)
    return ASSUMED_TRIP_COUNT if op.name in ("for", "while") else 1


class _Tally:
    """Follows `_AssignLayouts` without building anything."""

    def __init__(self, costs: LayoutCosts, layouts: Mapping[Value, Layout]) -> None:
        self.costs, self.propagation, self.layouts = costs, costs.propagation, dict(layouts)
        self.issue = self.load_store = 0.0
        self.seen: set[Hashable] = set()

    def need(self, value: Value, layout: Layout | None, times: float) -> Layout:
        layout = layout or self.layouts.get(value) or self.propagation.default(value)
        held = self.layouts.get(value)
        if layout != held and (value, layout) not in self.seen:
            self.seen.add((value, layout))
            if held and not self.propagation.is_reloaded(value, held, layout):
                self._move(conversion(value.shape, held, layout), value, times)
            elif value.op:
                self._compute(value.op, layout, self.costs.times.get(value.op, 1))
        return layout

    def visit(self, op: Op) -> None:
        times = self.costs.times[op]
        if op.results and op.results[0] in self.propagation.remat:
            return
        if is_control_flow(op):
            for sources, (result, *_) in joins(op):
                for source, repeats in (
                    zip(sources, (1, _trip_count(op)), strict=True) if result in self.layouts else ()
                ):
                    self.need(source, self.layouts[result], times * repeats)
        elif is_reduction(op):
            self._reduce(op, self.need(op.operands[0], None, times), times)
        elif op.name == "dot_async":
            for value, wanted in self.propagation.dot_operands(op):
                self.need(value, wanted, times)
        elif working := self.propagation.working_layout(op, self.layouts.get):
            self._compute(op, working, times)
        elif is_rearrangement(op) and op.operands[0].is_tile:
            self._compute(op, Layout.replicated(self.costs.warps), times)

    def _compute(self, op: Op, layout: Layout, times: float) -> None:
        held = [
            self.need(value, wanted, times)
            for value, wanted in self.propagation.operands(op, layout, self._is_new(op, layout))
        ]
        if is_rearrangement(op) and held:
            for value, move in zip(op.operands, moves_between(op, held, layout), strict=True):
                self._move(move, value, times)
        elif op in self.costs.references:
            self._access(op, layout, times)
        elif op.name in ("read", "write", "take"):
            self._through_shared(op.operands[0], layout, times * (1 + (op.name == "take")))
        elif op.results:
            self.issue += times * layout.register_count * self.costs.instructions.get(op, 0)

    def _is_new(self, op: Op, layout: Layout) -> bool:
        return bool(op.results) and self.layouts.get(op.results[0]) != layout

    def _move(self, move: Move, value: Value, times: float) -> None:
        reach = route(move).reach
        if reach == "lanes":
            self._shuffle(times * move.result.register_count * max(value.dtype.bits // 32, 1))
        elif reach == "warps":
            self._through_shared(value, move.source, 1.5 * times)
            self._through_shared(value, move.result, 1.5 * times)
            self.issue += 2 * times * _BARRIER_INSTRUCTIONS

    def _shuffle(self, count: float) -> None:
        self.issue += 3 * count
        self.load_store += count

    def _through_shared(self, value: Value, layout: Layout, times: float) -> None:
        itemsize = value.dtype.itemsize
        length = math.gcd(layout.run_length(len(value.shape) - 1), VECTOR_BYTES // itemsize)
        self.issue += 2 * times * layout.register_count / length
        self.load_store += times * layout.register_count / length * max(length * itemsize / 4, 1)

    def _reduce(self, op: Op, layout: Layout, times: float) -> None:
        axis, tiles = op.attrs["axis"], len(op.operands)
        result = layout.collapse([axis])
        self.layouts.update(dict.fromkeys(op.results, layout if op.name == "scan" else result))
        for value in op.operands[1:]:
            self.need(value, layout, times)
        self.issue += times * layout.register_count * (1 if op.name == "reduce" else 4 * tiles)
        times = self.costs.times[self.costs.sunk[op]] if op in self.costs.sunk else times
        # A scan or fold exchanges each run along its axis, since it keeps their order.
        count = (
            times
            * tiles
            * (result.register_count if op.name == "reduce" else layout.register_count / layout.run_length(axis))
        )
        lanes, warps = (
            math.prod(mode.size for mode in modes if mode.dim == axis) for modes in (layout.lanes, layout.warps)
        )
        self._shuffle(count * (math.log2(lanes) + (warps > 1) * (1 + warps / 2)))
        self.issue += 2 * times * _BARRIER_INSTRUCTIONS * (warps > 1)

    def _access(self, op: Op, layout: Layout, times: float) -> None:
        costs, reference = self.costs, self.costs.references[op]
        itemsize = reference.type.dtype.itemsize
        vectors = vectors_of(op, layout, costs.kernel, costs.ranges, costs.written) if op.name == "load" else None
        if vectors:
            keys = {(costs.uses.block[op], key) for key in vectors.positions} - self.seen
            length, count = vectors.length, float(len(keys))
            self.seen |= keys
        else:
            length = likely_vector(op, layout, costs.ranges, costs.uses)
            count = layout.register_count / length
        lines, sectors, size = requests(layout.lanes, costs.strides[op], itemsize, length)
        dim = reference.contiguous_dim
        if reference.gathers and itemsize * (1 if dim is None else reference.shape[dim]) <= SECTOR_BYTES:
            lines = cdiv(lines, _GATHER_LOCALITY)
        # L2 merges each part of a sector by itself.
        cycles = (
            max(lines, length * itemsize / 8)
            if op.name == "load"
            else max(lines, sectors / 2) + 2 * (sectors - size / SECTOR_BYTES)
        )
        cycles = _BANK_CONFLICTS if op in costs.private else cycles
        self.issue += times * count * (_GATHER_INSTRUCTIONS if reference.gathers else _ACCESS_INSTRUCTIONS)
        self.load_store += times * count * cycles
