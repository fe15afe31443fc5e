"""Async-copy lowering: put the operands of dots, and the other loads of their loops, in shared memory.

    x = load(a[m, k])             slot = acquire(a); copy_async(a[m, k], slot.a); commit(a)
    y = dot(x, w)          =>     slot = wait(a); y = await(dot_async(slot.a, w_buffer)); release(a)

The order is still serial. The result is correct at any pipeline depth and under every reordering that keeps its
dependences, which is what lets the scheduler run the copies ahead of the dots.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from tiledsl import semantics
from tiledsl.ir.launch import memory_name
from tiledsl.ir.nodes import Block, KernelIR, Op, Value, root_array, splat, tile_bytes
from tiledsl.ir.table import is_mma, is_rearrangement
from tiledsl.ir.types import Field
from tiledsl.passes.analysis import tma
from tiledsl.passes.analysis.alias import can_move_up
from tiledsl.passes.analysis.def_use import reachable
from tiledsl.passes.analysis.mma import TensorCores, needs_k_major, planning_target
from tiledsl.passes.analysis.producers import Producers, addressing
from tiledsl.passes.analysis.references import Reference
from tiledsl.passes.asynchronous.swap_ab import dot_sources, parts_of, untransposed
from tiledsl.passes.canonical.dce import dce
from tiledsl.passes.plan import Structure
from tiledsl.passes.rewrite import Rewriter
from tiledsl.targets import Target

_LEAST_PIPELINED_BYTES, _LEAST_STREAMED_BYTES = 256, 2048
_LEAST_PAGE_BYTES = 512
_SMALL_TRANSFER_BYTES = 1024
_MAX_SMALL_TRANSFERS = 16
"""Transfers up to this size, and at most this many of them, may share a larger transfer's slot."""


def lower_async_copies(kernel: KernelIR, structure: Structure | None, target: Target) -> KernelIR:
    """With no structure, nothing is pipelined."""
    names = {op.name for op in kernel.body.walk()}
    if names.isdisjoint(is_mma) and not (structure and (structure.prefetch or structure.streams)):
        return kernel
    lowering = _LowerAsyncCopies(kernel, structure, target)
    return dce(lowering.run()) if lowering.groups or lowering.buffered or "dot" in names else kernel


@dataclass(eq=False)
class _Lease:
    """A pipeline or buffer, which serves one tile after another."""

    storage: Value
    busy: bool = False
    loops: set[Op | None] = field(default_factory=set)


@dataclass(eq=False)
class _StagedTile:
    """A tile that spends part of its life in shared memory."""

    tile: Value
    axis: int | None
    """The axis that must be contiguous, if any."""
    readers: list[Op] = field(default_factory=list)
    buffer: Value | None = None

    @property
    def loads(self) -> list[Op]:
        """For a tile that comes from global memory: its one load, or one for each page of its rows."""
        return [part.op for part in parts_of(self.tile) if part.op]


class _LowerAsyncCopies(Rewriter):
    def __init__(self, kernel: KernelIR, structure: Structure | None, target: Target) -> None:
        super().__init__(kernel)
        self.structure, self.is_issued = structure, bool(structure and structure.issuer)
        self.pipelined: dict[Value, _StagedTile] = {}
        self.buffered: dict[Value, dict[int | None, _StagedTile]] = defaultdict(dict)
        self.operands: dict[tuple[Op, int], _StagedTile] = {}
        self.addressing, self.sources = addressing(kernel, self.uses), dot_sources(kernel)
        self.target, self.producers = target, Producers(kernel, self.uses)
        for role in kernel.roles:
            self._find_operands(role, TensorCores.of(role, planning_target(kernel, target, self.is_issued)))
        if structure:
            self._find_other_loads(structure)
        if structure and structure.streams:
            self._find_streams()
        self.producers = Producers(kernel, self.uses, {part for tile in self.pipelined for part in parts_of(tile)})
        self.groups: dict[Op, dict[tuple[Op, bool], list[_StagedTile]]] = defaultdict(lambda: defaultdict(list))
        self.reads: dict[Op, list[_StagedTile]] = defaultdict(list)
        for staged in self.pipelined.values():
            self._plan_transfer(staged)
        self._share_slots()
        self.endings: dict[Op, list[_Lease]] = defaultdict(list)
        self.leases: dict[Hashable, list[_Lease]] = defaultdict(list)
        self.names = {op.attrs["name"] for op in kernel.body.ops if op.name == "pipeline"}
        self.waits: dict[Op, list[tuple[Value, _StagedTile]]] = defaultdict(list)
        self.outer: list[Block] = []

    # Analysis

    def _can_pipeline(self, tile: Value) -> bool:
        if (parts := parts_of(tile)) != [tile] and tile.op and not tile.op.attrs.get("axis") and len(tile.shape) == 2:
            return all(
                (self.uses.users[part], self.uses.block.get(part)) == ([tile.op], self.uses.block[tile])
                and part.made_by("load")
                and (len(parts) == 1 or part.shape[0] % 8 == 0)
                and self._can_pipeline(part)
                for part in parts
            )
        load = tile.made_by("load")
        if not load or not self.structure or not tile.is_tile or not self._precedes_writes(load):
            return False
        fill = splat(load.operands[2])
        return (
            splat(load.operands[1]) is True
            and fill is not None
            and not any(semantics.as_array(fill, tile.dtype).tobytes())
        )

    def _precedes_writes(self, load: Op) -> bool:
        """Its copy is issued before its first reader at the latest, and as early as the iteration before."""
        if root_array(load.operands[0]) not in self.written:
            return True
        grid = next((op for op in self.uses.ancestors(load) if op.name == "grid"), None)
        users = self.uses.users
        moved = reachable([load.result], lambda v: [op.result for op in users[v] if is_rearrangement(op)])
        last = max((op for value in moved for op in users[value]), key=self.uses.position.__getitem__, default=load)
        return grid is not None and can_move_up(load, grid, self.ranges, self.uses, until=last)

    def _find_operands(self, role: Op, cores: TensorCores) -> None:
        dots = [op for op in role.walk() if is_mma(op) and op.results]
        tilings = {dot: cores.tilings(dot)[0] for dot in dots if not cores.obstacle(dot)}
        by_rows = {dot for dot, tiling in tilings.items() if tiling.by_columns == 1 or self.is_issued}
        for dot in dots:
            # An accumulator has the layout of an `a`, unless it is transposed or its columns are split.
            sources = self.sources.get(dot.operands[0], {})
            fits = by_rows.issuperset((dot, *sources)) and not any(sources.values())
            for side, operand in enumerate(dot.operands[:2]):
                if operand.is_tile:
                    self._place_operand(
                        dot, side, dot in tilings, fits and not self._is_for_helper(untransposed(operand)[0])
                    )
            for place in (place for place, value in enumerate(dot.operands) if place > 2 and value.is_tile):
                self._place_operand(dot, place, False, False)

    def _is_for_helper(self, tile: Value) -> bool:
        loop = self.uses.loop_of(tile)
        if not self.structure or not self.structure.helper or not loop or loop.name != "for":
            return False
        return self.producers.can_compute(tile)

    def _would_stop_stream(self, tile: Value, other: Value) -> bool:
        """A loader that had to wait for a few rows of activations could not run ahead with the weights beside them."""

        def is_constant(each: Value) -> bool:
            loads = [part.op for part in parts_of(each) if part.op and part.made_by("load")]
            names = {memory_name(self.kernel, root_array(load.operands[0])) for load in loads}
            return bool(names) and names.isdisjoint(self.kernel.volatile)

        is_small = 4 * tile_bytes(tile) <= tile_bytes(other)
        return (
            bool(self.structure and self.structure.streams)
            and is_small
            and is_constant(other)
            and not is_constant(tile)
        )

    def _place_operand(self, dot: Op, side: int, on_tensor_cores: bool, fits_registers: bool) -> None:
        operand = dot.operands[side]
        tile, axes = untransposed(operand) if side < 2 else (operand, ())
        axis = axes[1 - side] if on_tensor_cores and needs_k_major(self.target.mma, operand.dtype) else None
        axis = len(operand.shape) - 1 if side > 2 else axis  # Blocked scales and metadata are in row-major order.
        is_loaded = self._can_pipeline(tile) and not self._would_stop_stream(
            tile, untransposed(dot.operands[side == 0])[0]
        )
        staged = self.pipelined.setdefault(tile, _StagedTile(tile, axis)) if is_loaded else None
        if staged and (axis is None or staged.axis in (None, axis)):
            staged.axis = staged.axis if axis is None else axis
        elif (
            side == 0
            and operand.dtype.bits == 16
            and on_tensor_cores
            and (dot.name == "dot_async" or (fits_registers and self.uses.loop_of(tile) is self.uses.loop_of(dot)))
        ):
            return
        else:
            staged = self.buffered[tile].setdefault(axis, _StagedTile(tile, axis))
        staged.readers.append(dot)
        self.operands[dot, side] = staged

    def _find_other_loads(self, structure: Structure) -> None:
        dot_loops = {self.uses.loop_of(op) for op in self.kernel.body.walk() if op.name == "dot"}
        taken = {load for staged in self.pipelined.values() for load in staged.loads}
        # Pages come before their loads, so that they share one buffer.
        pages = [op for op in self.kernel.body.walk() if op.name == "concatenate" and op.result not in self.pipelined]
        for op in (*pages, *(op for op in self.kernel.body.walk() if op.name == "load")):
            loop = self.uses.loop_of(op) if op not in taken and self._can_pipeline(op.result) else None
            if loop and loop.name == "for" and (structure.prefetch or loop in dot_loops) and not structure.frugal:
                staged = _StagedTile(op.result, None)
                if (
                    tile_bytes(op.result) >= _LEAST_PIPELINED_BYTES
                    and (op.name == "load" or (loop in dot_loops and tile_bytes(op.operands[0]) >= _LEAST_PAGE_BYTES))
                    and not any(load.result in self.addressing for load in staged.loads)
                    and not any(tma.array_obstacle(Reference.of(x.operands[0]), self.target.copy) for x in staged.loads)
                ):
                    self.pipelined.setdefault(op.result, staged)
                    taken.update(staged.loads)

    def _find_streams(self) -> None:
        """The loads of a loop, if one is large, that a loader can make before the phase begins."""
        found: dict[Op | None, list[Value]] = defaultdict(list)
        for op in (op for op in self.kernel.body.walk() if op.name == "load" and self._can_pipeline(op.result)):
            reference, name = Reference.of(op.operands[0]), memory_name(self.kernel, root_array(op.operands[0]))
            loaded = (value.op for value in self.uses.sources(op.operands[:1]) if value.op and value.made_by("load"))
            names = {name, *(memory_name(self.kernel, root_array(each.operands[0])) for each in loaded)}
            is_early = names.isdisjoint(self.kernel.volatile) and self.producers.can_load(op)
            is_plain = op.result not in self.addressing and tile_bytes(op.result) >= _LEAST_PIPELINED_BYTES
            if is_early and is_plain and not tma.array_obstacle(reference, self.target.copy):
                is_bulk = tma.always_applies(reference, self.target.copy, self.ranges)
                found[self.uses.loop_of(op)] += [op.result] * is_bulk
        taken = {part for tile in self.pipelined for part in parts_of(tile)}
        for loop, tiles in found.items():
            if loop and max(map(tile_bytes, tiles), default=0) >= _LEAST_STREAMED_BYTES:
                self.pipelined |= {tile: _StagedTile(tile, None) for tile in tiles if tile not in taken}

    def _register_users(self, tile: Value, staged: _StagedTile) -> Iterator[Op]:
        """The operations that need a pipelined tile in registers."""
        for user in self.uses.users[tile]:
            if user.name == "transpose":
                yield from [user] if any(self._register_users(user.result, staged)) else []
            elif user.regions or any(
                v is tile and self.operands.get((user, n)) is not staged for n, v in enumerate(user.operands)
            ):
                yield user

    def _plan_transfer(self, staged: _StagedTile) -> None:
        load = staged.tile.op
        assert load
        block = self.uses.block[load]
        users = list(self._register_users(staged.tile, staged))
        in_registers = [self.uses.lift(user, block) or load for user in users]
        in_registers += [load] if staged.tile in self.buffered else []
        readers = [self.uses.lift(dot, block) or load for dot in staged.readers]
        if in_registers:
            readers.append(min(in_registers, key=self.uses.position.__getitem__))
            # What only one arm of a branch needs is read there.
            arms = {self.uses.block[user] for user in users}
            is_rare = (
                len(arms) == 1
                and readers[-1].name == "if"
                and arms < set(readers[-1].regions)
                and staged.tile not in self.buffered
            )
            self.reads[min(users, key=self.uses.position.__getitem__) if is_rare else readers[-1]].append(staged)
        if not readers:
            return
        first, last = (end(readers, key=self.uses.position.__getitem__) for end in (min, max))
        self.groups[first][last, all(map(self.producers.can_load, staged.loads))].append(staged)

    def _share_slots(self) -> None:
        """A small tile, such as scales, shares the slot of a larger one that outlives it, which saves mbarriers."""
        position, block = self.uses.position, self.uses.block
        transfers = [
            (first, last, key, group) for first, groups in self.groups.items() for (last, key), group in groups.items()
        ]
        small = [each for each in transfers if sum(tile_bytes(s.tile) for s in each[-1]) <= _SMALL_TRANSFER_BYTES]
        large = [each for each in transfers if not any(each is other for other in small)]
        for first, last, loadable, members in small[:_MAX_SMALL_TRANSFERS]:
            refs = [load.operands[0].op for staged in members for load in staged.loads]
            named = max((position[v.op] for ref in refs if ref for v in ref.operands if v.op), default=0)
            for start, end, also_loadable, group in reversed(large):
                covers = named < position[start] <= position[first] and position[last] <= position[end]
                if covers and block[start] is block[first] and loadable == also_loadable:
                    group += self.groups[first].pop((last, loadable))
                    break

    # Rewriting

    def _lease(self, signature: Hashable, tile: Value, last: Op) -> _Lease | None:
        """Reuse a free pipeline or buffer, but not within one loop, where iterations could then not overlap."""
        loop, frugal = self.uses.loop_of(tile), not self.structure or self.structure.frugal
        for lease in self.leases[signature]:
            if not lease.busy and (frugal or loop not in lease.loops or not loop or loop.name == "grid"):
                lease.busy = True
                lease.loops.add(loop)
                self.endings[last].append(lease)
                return lease
        return None

    def _storage(self, signature: Hashable, tile: Value, last: Op, depth: int, kind: str, /, **attrs: object) -> Value:
        if not (lease := self._lease(signature, tile, last)):
            with self.builder.inside(self.outer[depth]):
                self.leases[signature].append(_Lease(self.builder.op(kind, [], attrs).result))
            lease = self._lease(signature, tile, last)
        assert lease
        return lease.storage

    def _pipeline(self, signature: Hashable, tile: Value, last: Op, name: str, fields: list[Field]) -> Value:
        attrs = {"name": unique_name(name, self.names), "depth": 1, "fields": tuple(fields)}
        pipeline = self._storage(signature, tile, last, 0, "pipeline", **attrs)
        assert pipeline.op
        pipeline.name = name = pipeline.op.attrs["name"]
        self.names.add(name)
        return pipeline

    def _pass_through_pipeline(self, staged: _StagedTile, first: Op, last: Op) -> None:
        """In a loop, a computed operand takes a slot, so that the next can be written while a dot reads this one."""
        tile, helpable = staged.tile, self.producers.can_compute(staged.tile)
        word = re.sub(r"\W", "_", tile.name or "operand", flags=re.ASCII)
        signature = ("computed", helpable, tile.dtype, tile.shape, staged.axis)
        pipeline = self._pipeline(signature, tile, last, word, [Field("tile", tile.dtype, tile.shape)])
        slot = self.builder.emit("acquire", pipeline)
        self.builder.op("write", [self.builder.emit("field", slot, name="tile"), self.get(tile)])
        self.builder.op("commit", [pipeline])
        self.waits[first].append((pipeline, staged))

    def _transfer(self, group: list[_StagedTile], last: Op, loadable: bool) -> None:
        loads = [staged.loads[0] for staged in group]
        refs = [load.operands[0] for load in loads]
        words = [re.sub(r"\W", "_", str(root_array(ref).name), flags=re.ASCII) for ref in refs]
        fields: list[Field] = []
        for word, staged in zip(words, group, strict=True):
            fields.append(Field(unique_name(word, {f.name for f in fields}), staged.tile.dtype, staged.tile.shape))
        axes = [
            Reference.of(ref).likely_contiguous_dim if staged.axis is None else staged.axis
            for staged, ref in zip(group, refs, strict=True)
        ]
        signature = (loadable, *((f.dtype, f.shape, axis) for f, axis in zip(fields, axes, strict=True)))
        self.builder.location = loads[0].location
        pipeline = self._pipeline(signature, group[0].tile, last, "_".join(words), fields)
        assert pipeline.op
        names = [f.name for f in pipeline.op.attrs["fields"]]
        slot = self.builder.emit("acquire", pipeline)
        slot.name = "free"
        for staged, word in zip(group, names, strict=True):
            self._fill(slot, word, staged)
        self.builder.op("commit", [pipeline])
        slot = self.builder.emit("wait", pipeline)
        slot.name = "slot"
        for staged, word in zip(group, names, strict=True):
            staged.buffer = self.builder.emit("field", slot, name=word)

    def _fill(self, slot: Value, name: str, staged: _StagedTile) -> None:
        row = 0
        for load in staged.loads:
            ref, self.builder.location = load.operands[0], load.location
            if ref not in self.values and ref.op:
                self.copy(ref.op)
            buffer = self.builder.emit("field", slot, name=name)
            if len(staged.loads) > 1:
                buffer = self.builder.emit("view", buffer, starts=(row, 0), shape=ref.shape)
            self.builder.emit("copy_async", self.get(ref), buffer)
            row += ref.shape[0]

    def _write(self, tiles: list[Value]) -> None:
        for staged in (staged for tile in tiles for staged in self.buffered.get(tile, {}).values()):
            tile = staged.tile
            block, loop = self.uses.block[tile], self.uses.loop_of(tile)
            readers = sorted(
                (self.uses.lift(dot, block) or dot for dot in staged.readers), key=self.uses.position.__getitem__
            )
            last, self.builder.location = readers[-1], staged.readers[0].location
            if self.is_issued or (self.structure and loop and loop.name == "for"):
                self._pass_through_pipeline(staged, readers[0], last)
                continue
            # Nothing says when an author's own dot is awaited, so its buffer is never reused.
            private = tile if any(dot.name == "dot_async" for dot in staged.readers) else None
            signature = (self.outer[1], tile.dtype, tile.shape, staged.axis, private)
            staged.buffer = self._storage(signature, tile, last, 1, "shared", dtype=tile.dtype, shape=tile.shape)
            staged.buffer.name = staged.buffer.name or f"{tile.name or 'operand'}_buffer"
            self.builder.op("write", [staged.buffer, self.get(tile)])

    def inline(self, block: Block) -> list[Value]:
        self.outer.append(self.builder.block)
        self._write(block.args)
        yields = super().inline(block)
        self.outer.pop()
        return yields

    def visit(self, op: Op) -> None:
        for (last, loadable), group in self.groups.get(op, {}).items():
            self._transfer(group, last, loadable)
        for pipeline, staged in self.waits.pop(op, ()):
            staged.buffer = self.builder.emit("field", self.builder.emit("wait", pipeline), name="tile")
        for staged in self.reads.get(op, ()):
            assert staged.buffer and staged.tile.op
            self.builder.location = staged.tile.op.location
            self.substitute(staged.tile, self.builder.emit("read", staged.buffer))
        self.builder.location = op.location
        if is_mma(op) and op.results:
            self._dot(op)
        elif not any(result in self.pipelined and result in self.values for result in op.results):
            self.copy(op)
        self._write(op.results)
        for lease in self.endings.pop(op, ()):
            lease.busy = False
            if lease.storage.made_by("pipeline"):
                self.builder.op("release", [lease.storage])

    def _dot(self, op: Op) -> None:
        operands = [self.get(value) for value in op.operands]
        for side in range(len(operands)):
            if staged := self.operands.get((op, side)):
                assert staged.buffer
                axes = untransposed(op.operands[side])[1] if side < 2 else (0, 1)
                operands[side] = (
                    staged.buffer if axes == (0, 1) else self.builder.emit("transpose", staged.buffer, axes=axes)
                )
        result = self.builder.op("dot_async", operands, op.attrs).result
        result.name, result.layout = op.result.name, op.result.layout
        self.substitute(op.result, self.builder.emit("await", result) if op.name == "dot" else result)


def unique_name(name: str, taken: set[str]) -> str:
    return next(option for n in range(len(taken) + 1) if (option := f"{name}_{n + 1}" if n else name) not in taken)
