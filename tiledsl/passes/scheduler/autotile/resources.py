"""What lowering would make of each variant of a family: its dots' tilings, its registers and its shared memory.

These are estimates, in NumPy arrays with an element for each variant, of what `TensorCores`, `lower_async_copies` and
`Candidate` decide for one.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from tiledsl.constraints import Constraints
from tiledsl.diagnostics import Error
from tiledsl.ir.nodes import Op, Value, root_array
from tiledsl.ir.table import is_mma, is_reduction, is_serial_loop, writes_global
from tiledsl.passes import pipeline
from tiledsl.passes.allocation.warps import even_share, share_registers
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.analysis.liveness import live_ranges
from tiledsl.passes.analysis.mma import TensorCores, k_step, promotes
from tiledsl.passes.analysis.references import Reference, access_target
from tiledsl.passes.analysis.rematerialization import rematerializable
from tiledsl.passes.asynchronous.swap_ab import choose_swaps, dot_sources, dots_of, parts_of, untransposed
from tiledsl.passes.canonical.split_k import accumulating_loop, split_k
from tiledsl.passes.layout.shared import WIDE_ROW_BYTES
from tiledsl.passes.scheduler.autotile.family import Family, Fit
from tiledsl.passes.scheduler.candidate import BESIDE_AN_MMA, BYTES_IN_FLIGHT, DEEPEST, REGISTER_MARGIN
from tiledsl.passes.scheduler.cost_model.counting import Counts
from tiledsl.passes.scheduler.cost_model.lowered import blocks_per_sm
from tiledsl.passes.scheduler.search import STORE_BYTES
from tiledsl.passes.scheduler.tile_scheduler import choose_traversal
from tiledsl.targets import WARP, WARPGROUP, Target

_SWAP_MARGIN = 1.02
_BARRIER_BYTES = 512


@dataclass(frozen=True)
class Table:
    """Variants, by columns."""

    sizes: dict[str, Counts]
    warps: Counts
    replicas: Counts
    rows: Counts
    columns: Counts
    """The blocks of a multicast cluster along the grid's last two axes."""
    blocks: Counts
    slices: Counts
    """Split-K within a cluster, and through a workspace."""

    def __getitem__(self, index: object) -> Table:
        columns = {each.name: getattr(self, each.name)[index] for each in fields(self)[1:]}
        return replace(self, sizes={name: sizes[index] for name, sizes in self.sizes.items()}, **columns)


class Facts:
    """What holds for every variant. It is found in the base trace, and where that needs SIMPLIFY, by arrays' names."""

    def __init__(self, family: Family, target: Target) -> None:
        self.family, self.target, self.kernel = family, target, (kernel := family.kernel)
        self.uses, self.remat, self.sources = Uses(kernel), rematerializable(kernel.body), dot_sources(kernel)
        self.ops, cores = list(kernel.body.walk()), TensorCores(kernel.body, WARPGROUP, target)
        self.dots = dots_of(kernel)
        self.mmas = [dot for dot in self.dots if not cores.obstacle(dot)]
        self._simplified = pipeline.run(pipeline.PREPARE + pipeline.SIMPLIFY, kernel, family.decisions)
        refs = (ref for op in self._simplified.body.walk() if (ref := access_target(op)))
        self.gathered = {root_array(ref).name for ref in refs if Reference.of(ref).gathers}
        chosen = choose_traversal(self._simplified, target)
        self.traversal, self.is_even = chosen[0] if chosen else None, not chosen or chosen[1]
        tiles = [untransposed(operand)[0] for dot in self.dots for operand in dot.operands[:2]]
        self.operands = {part: tile for tile in tiles for part in parts_of(tile) if part.made_by("load")}
        """The loads that feed dots."""
        reductions = [op for op in self.ops if is_reduction(op) and op.operands[0] in self.sources]
        reduced = {dot for op in reductions for dot in self.sources[op.operands[0]]}
        fed = {dot: [self.sources.get(operand, {}) for operand in dot.operands[:2]] for dot in self.dots}
        self.is_chained = any(map(self.in_a_dot_loop, reductions)) or any(any(sides) for sides in fed.values())
        swaps = choose_swaps(kernel, 2 * WARPGROUP, target) if reduced or self.is_chained else ()
        swapped = {dot: number in swaps for number, dot in enumerate(self.dots)}
        for dot in () if reduced or self.is_chained else self.mmas:
            swapped[dot] = [self.is_computed(each) for each in dot.operands[:2]] == [False, True]
        self.feeders = {
            dot: list(found)
            for dot in self.mmas
            if self.is_computed(first := dot.operands[swapped[dot]]) and first.dtype.bits == 16
            if (found := fed[dot][swapped[dot]]) or self.uses.loop_of(untransposed(first)[0]) is self.uses.loop_of(dot)
            if all((transposed != swapped[source]) == swapped[dot] for source, transposed in found.items())
        }
        """For each dot whose first operand can stay in registers, the dots that it comes from, if any."""
        writes = (op for op in self.ops if writes_global(op) and self.in_a_dot_loop(op))
        self.stored = {dot for op in writes for dot in self.sources.get(op.operands[1], ())}
        """The dots whose results a loop writes to global memory."""
        pinned = reduced.union(self.feeders, *self.feeders.values())
        self.orientations = {dot: (swapped[dot],) if dot in pinned else (False, True) for dot in self.mmas}
        looping = [op for op in self.ops if op.name == "load" and op.result.is_tile and self.in_a_dot_loop(op)]
        self.staged = dict.fromkeys([*self.operands, *(op.result for op in looping if self.by_tma(op.operands[0]))])
        """The loads that go through shared memory."""

    def is_computed(self, operand: Value) -> bool:
        return not set(parts_of(untransposed(operand)[0])) <= self.operands.keys()

    def in_a_dot_loop(self, op: Op) -> bool:
        loop = self.uses.loop_of(op)
        return bool(loop and is_serial_loop(loop) and any(map(is_mma, loop.walk())))

    def by_tma(self, ref: Value) -> bool:
        array, is_gather = Reference.of(ref).type, root_array(ref).name in self.gathered
        return self.target.copy.is_bulk and array.aligned and array.mappable and not is_gather

    @cached_property
    def accumulators(self) -> list[Value]:
        """The results of the loop that split-K would split."""
        try:
            split_k(self._simplified, 1 + self.target.features.clusters, 2)
        except Error:
            return []
        return found[0].results if (found := accumulating_loop(self.kernel)) else []


class Tiling(NamedTuple):
    """As `TiledMma`."""

    swapped: Counts
    by_columns: Counts
    row_blocks: Counts
    columns: Counts
    rows: Counts
    """Of the first operand, as padded."""
    is_whole: Counts
    """Whether no tile size leaves rows of an instruction idle."""


class Resources:
    def __init__(self, facts: Facts, table: Table, constraints: Constraints) -> None:
        self.facts, self.table, self.target, self._constraints = facts, table, facts.target, constraints
        self.overlaps = constraints.overlap is not False
        self._values: dict[Fit, Counts] = {}
        self.tilings = {dot: self._tiling(dot) for dot in facts.mmas}
        self._per_thread = {
            self._key(dot.result): tiling.row_blocks * tiling.columns * self.target.mma.warp_rows / WARP
            for dot, tiling in self.tilings.items()
        }

    def value(self, fit: Fit) -> Counts:
        if fit not in self._values:
            self._values[fit] = fit(self.table.sizes)
        return self._values[fit]

    def shape(self, value: Value) -> Sequence[Counts]:
        return [self.value(dim) for dim in self.facts.family.dims(value)]

    def bytes(self, value: Value) -> Counts:
        return math.prod(self.shape(value)) * value.dtype.itemsize

    def _key(self, value: Value) -> tuple[Fit, ...]:
        return tuple(sorted(self.facts.family.dims(value), key=repr))

    def per_thread(self, value: Value) -> Counts:
        """A tile's elements. Beside dots, a row's max or sum is held by each of four lanes."""
        if (found := self._per_thread.get(self._key(value))) is not None:
            return found
        copies = 4 if self.tilings and sum(size > 1 for size in value.shape) == 1 else 1
        return np.ceil(copies * math.prod(self.shape(value)) / (WARP * self.table.warps))

    def _tiling(self, dot: Op) -> Tiling:
        atom, dims = self.target.mma, self.facts.family.dims(dot.result)
        teams, options, costs = self.table.warps // atom.warps, [], []
        multiple = atom.integer_columns if dot.operands[0].dtype.is_integer else atom.columns
        for swapped in self.facts.orientations[dot]:
            m, n = (self.value(dim) for dim in dims[:: -1 if swapped else 1])
            for by_columns in 1, 2, 3, 4:
                most = np.minimum(teams // by_columns, -(-m // atom.rows))
                by_rows = reduce(np.maximum, (k * ((k <= most) & (teams % (k * by_columns) == 0)) for k in range(1, 9)))
                is_valid = (by_rows > 0) & ((by_columns == 1) | (n % (atom.column_share * by_columns) == 0))
                by_rows = np.maximum(by_rows, 1)
                blocks, columns = -(-m // (atom.rows * by_rows)), -(-(n // by_columns) // multiple) * multiple
                rows = blocks * by_rows * atom.rows
                is_whole = (rows == m) | (not dims[swapped].terms)
                if dot in self.facts.stored:  # Transposed, it would pass through shared memory in every iteration.
                    is_whole = is_whole & ((self.value(dims[0]) % atom.rows == 0) | (not dims[0].terms))
                options.append(Tiling(swapped, by_columns, blocks, columns, rows, is_whole))
                # Ties go to the tiling that reads the least.
                cost = np.maximum(*self.mma_cycles(dot, options[-1], False)) * _SWAP_MARGIN**swapped + by_columns / 8
                costs.append(np.where(is_valid, cost, np.inf))
        best = np.argmin(np.broadcast_arrays(*costs), axis=0)
        return Tiling(*(np.choose(best, each) for each in zip(*options, strict=True)))

    def mma_cycles(self, dot: Op, tiling: Tiling, in_registers: Counts) -> tuple[Counts, Counts]:
        """As `TiledMma.cycles`."""
        atom, rates, dtype = self.target.mma, self.target.rates, dot.operands[0].dtype
        rows, step = tiling.row_blocks * atom.warp_rows * WARPGROUP, k_step(atom, dtype)
        k = -(-self.shape(dot.operands[0])[1] // step) * step
        columns = tiling.columns * (tiling.row_blocks if atom.reads_shared else WARPGROUP)
        read = (np.where(in_registers, 0, rows) + columns) * k * dtype.itemsize
        if atom.teams > 1:
            blocks = tiling.rows // atom.rows
            instructions = -(-blocks // atom.teams)
            rows, read = (
                rows * instructions * atom.teams / blocks,
                read - columns * k * dtype.itemsize * (1 - instructions / blocks),
            )
        return rows * tiling.columns * k * (dtype.bits / (8 * rates.tensor_flop)), read / rates.shared_bytes

    def in_registers(self, dot: Op) -> Counts:
        """Whether its first operand stays there."""
        sources = self.facts.feeders.get(dot)
        return (
            sources is not None
            and sum(self.tilings[d].by_columns != 1 for d in (dot, *sources) if d in self.tilings) == 0
        )

    def written_operands(self, dot: Op) -> Iterator[tuple[Value, Counts]]:
        """The operands that are computed, and whether each passes through shared memory."""
        for side, operand in enumerate(dot.operands[:2]):
            if self.facts.is_computed(operand):
                is_first = dot in self.tilings and side == self.facts.orientations[dot][0]
                yield untransposed(operand)[0], np.logical_not(is_first and self.in_registers(dot))

    @cached_property
    def registers(self) -> Counts:
        """As `Costs.peak_registers`. A dot that is added to a tile accumulates in place."""
        facts, uses = self.facts, self.facts.uses
        ranges = [
            (live, self.per_thread(value) * max(value.dtype.bits, 16) / 32)
            for op in facts.kernel.body.ops
            for _, value, live in live_ranges(op, uses)
            if value.is_tile and value not in facts.remat and untransposed(value)[0] not in facts.staged
            if not (value.made_by("concatenate", "reshape") and untransposed(value)[0] in facts.operands.values())
            if not ((dot := value.made_by("dot")) and len(dot.operands) == 2 and self.accumulates_in_place(dot))
        ]
        for dot in (dot for dot, sources in facts.feeders.items() if not sources):
            operand = dot.operands[facts.orientations[dot][0]]
            ranges.append((range(uses.position[dot], uses.position[dot] + 1), self.per_thread(operand) / 2))
        points = [
            uses.position[op]
            for op in facts.ops
            if op.name in ("dot", "reduce") or (op.name == "load" and not facts.dots)
        ]
        return reduce(np.maximum, (sum(count for live, count in ranges if at in live) for at in points), 0)

    def accumulates_in_place(self, dot: Op) -> bool:
        users = self.facts.uses.users[dot.result]
        is_added = [user.name for user in users] == ["add"] and len({each.type for each in users[0].operands}) == 1
        return (is_added or len(dot.operands) == 3) and not (dot in self.tilings and promotes(dot))

    def budget(self, resident: int) -> tuple[Counts, Counts]:
        """The registers that each consumer thread has for tiles, and those that it is launched with."""
        target, loader = self.target, self.target.roles.bulk_loader if self.facts.dots else None
        if loader and not all(self.facts.by_tma(tile.op.operands[0]) for tile in self.facts.operands if tile.op):
            loader = target.roles.thread_loader
        found = np.zeros((2, 2 * target.max_warps + 1), int)
        for warps in range(1, 2 * target.max_warps + 1):
            found[:, warps] = even_share(warps + WARPGROUP * bool(loader), resident, target)
            if loader and (own := share_registers([loader.warps, warps], [loader.registers, 0], resident, target)[1]):
                found[0, warps] = own
        own, launched = found[:, self.table.warps * self.table.replicas]
        # The margin is for an operand while it is packed, or for an epilogue's temporaries.
        margin = REGISTER_MARGIN * bool(self.facts.feeders or not self.facts.is_chained)
        return own - target.registers.overhead - margin, launched

    @cached_property
    def slot_bytes(self) -> Counts:
        """Of all that a loop loads in one iteration. Loops that follow each other share their pipelines."""
        by_loop: dict[Op | None, Counts] = defaultdict(int)
        for tile in (tile for tile in self.facts.staged if tile.op and self.facts.in_a_dot_loop(tile.op)):
            by_loop[self.facts.uses.loop_of(tile)] = by_loop[self.facts.uses.loop_of(tile)] + self._padded_bytes(tile)
        return reduce(np.maximum, by_loop.values(), 0)

    def _padded_bytes(self, tile: Value) -> Counts:
        size = self.bytes(tile)
        for dot, tiling in self.tilings.items():
            for side, operand in enumerate(dot.operands[:2]):
                if untransposed(operand)[0] is tile:
                    rows = np.where(tiling.swapped == side, tiling.rows, self.shape(dot.result)[side])
                    size = np.maximum(size, rows * self.shape(dot.operands[0])[1] * tile.dtype.itemsize)
        return size

    @cached_property
    def _once_bytes(self) -> Counts:
        """Of the operands that are loaded before the loops."""
        facts = self.facts
        return sum(self._padded_bytes(tile) for tile in facts.staged if tile.op and not facts.in_a_dot_loop(tile.op))

    @property
    def depth_before_loops(self) -> Counts:
        """2 if the next grid iteration's can be loaded ahead."""
        wanted = self._fixed_bytes + self._once_bytes + self._staging_bytes(STORE_BYTES[0]) + 2 * self.slot_bytes
        return 1 + (self.is_persistent & (wanted <= self.target.shared.bytes_for(self.per_sm)))

    @cached_property
    def _fixed_bytes(self) -> Counts:
        facts, table = self.facts, self.table
        written: dict[Value, Counts] = {}
        for tile, passes in (each for dot in facts.dots for each in self.written_operands(dot)):
            written[tile] = np.maximum(written.get(tile, 0), passes * self.bytes(tile))
        partials = sum(self.bytes(value) for value in facts.accumulators) * np.where(table.blocks > 1, 1.07, 0)
        return self._once_bytes + sum(written.values()) * table.replicas * 2 + partials + _BARRIER_BYTES

    def _staging_bytes(self, most: int) -> Counts:
        stored = {
            (self._key(op.operands[0]), op.operands[0].dtype): op.operands[0]
            for op in self.facts.ops
            if self.is_staged_store(op)
        }
        return sum(
            np.minimum(self.bytes(ref) * self.table.replicas, most) * (self.table.blocks == 1)
            for ref in stored.values()
        )

    def is_stored_in_slivers(self, op: Op) -> Counts:
        """Whether rows of a fixed, odd width, as of head dim 72, need several pieces, each too narrow for TMA."""
        if op.name != "store" or not self.is_staged_store(op):
            return False
        ref = op.operands[0]
        is_odd = not self.facts.family.dims(ref)[-1].terms and ref.shape[-1] * ref.dtype.itemsize % WIDE_ROW_BYTES > 0
        return is_odd & (self.bytes(ref) > STORE_BYTES[0])

    def is_staged_store(self, op: Op) -> bool:
        is_matrix = writes_global(op) and sum(size > 1 for size in op.operands[0].shape) >= 2
        return is_matrix and bool(self.tilings) and self.facts.by_tma(op.operands[0])

    @cached_property
    def is_persistent(self) -> Counts:
        by_default = bool(self.facts.dots and self.target.roles.bulk_loader) & (self.table.blocks == 1)
        return by_default if self._constraints.persistent is None else self._constraints.persistent

    @cached_property
    def per_sm(self) -> Counts:
        """The blocks that share an SM."""
        table, target = self.table, self.target
        if not self.facts.dots:
            return blocks_per_sm(table.warps, self.registers + 2 * target.registers.overhead, 0, target)
        least = (
            self._fixed_bytes
            + self._staging_bytes(STORE_BYTES[0])
            + self.slot_bytes * np.where(self.is_persistent, 4, 1)
        )
        is_small = (table.warps * table.replicas <= WARPGROUP) & (least <= target.shared.bytes_for(2))
        return 1 + (
            is_small
            & self._mmas_fit(2)
            & (self.registers + REGISTER_MARGIN * (len(self.facts.dots) > 2) <= self.budget(2)[0])
            & (self.is_persistent | (not target.mma.is_async))
        )

    @cached_property
    def depth(self) -> Counts:
        """Of the loops' pipelines; 0 if even one slot does not fit."""
        slot, room = np.maximum(self.slot_bytes, 1), self.target.shared.bytes_for(self.per_sm) - self._fixed_bytes
        roomy, tight, bare = ((room - self._staging_bytes(most)) // slot for most in STORE_BYTES)
        fitting = np.maximum(np.where(roomy >= 4, roomy, np.where(tight >= 2, tight, bare)), 0)
        if stages := self._constraints.stages:
            return np.where(bare >= stages, stages, 0)
        return np.minimum(fitting, np.clip(BYTES_IN_FLIGHT // slot, 5, DEEPEST))

    @property
    def least_bytes(self) -> Counts:
        return self._fixed_bytes + self.slot_bytes

    @property
    def shared_bytes(self) -> Counts:
        return self._fixed_bytes + self._staging_bytes(STORE_BYTES[1]) + self.depth * self.slot_bytes

    @property
    def fits(self) -> Counts:
        return (self.registers <= self.budget(1)[0]) & (self.depth > 0) & self._mmas_fit(1)

    def _mmas_fit(self, resident: int) -> Counts:
        atom, widest = self.target.mma, reduce(np.maximum, (tiling.columns for tiling in self.tilings.values()), 0)
        return np.minimum(widest, atom.max_columns) * atom.warp_rows / WARP + BESIDE_AN_MMA <= self.budget(resident)[1]
