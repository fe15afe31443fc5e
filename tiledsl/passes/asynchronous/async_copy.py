"""Put the operands of dots, and the other loads of their loops, in shared memory, still in serial order.

    x = load(a[m, k])             slot = acquire(a); copy_async(a[m, k], slot.a); commit(a)
    y = dot(x, w)          =>     slot = wait(a); y = await(dot_async(slot.a, w_buffer)); release(a)

This is a correct program at any depth, and stays one under every reordering that keeps its dependences.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from tiledsl.ir.nodes import Block, KernelIR, Op, Value, root_array, splat, tile_bytes
from tiledsl.ir.table import is_mma
from tiledsl.ir.types import Field
from tiledsl.passes.analysis import tma
from tiledsl.passes.analysis.mma import TensorCores, needs_k_major
from tiledsl.passes.analysis.producers import Producers, addressing
from tiledsl.passes.analysis.references import Reference
from tiledsl.passes.asynchronous.swap_ab import dot_sources, parts_of, untransposed
from tiledsl.passes.canonical.dce import dce
from tiledsl.passes.plan import Structure
from tiledsl.passes.rewrite import Rewriter
from tiledsl.targets import Target

_LEAST_PIPED_BYTES = 256
_RIDER_BYTES = 1024
_MAX_RIDERS = 16


def lower_async_copies(kernel: KernelIR, structure: Structure | None, target: Target) -> KernelIR:
    """With no structure, nothing is pipelined."""
    names = {op.name for op in kernel.body.walk()}
    if names.isdisjoint(is_mma) and not (structure and structure.prefetch):
        return kernel
    stage = _Stage(kernel, structure, target)
    return dce(stage.run()) if stage.groups or stage.buffered or "dot" in names else kernel


@dataclass(eq=False)
class _Lease:
    """A pipeline or buffer, which serves one tile after another."""

    storage: Value
    busy: bool = False
    loops: set[Op | None] = field(default_factory=set)


@dataclass(eq=False)
class _Resident:
    """A tile that spends part of its life in shared memory."""

    tile: Value
    axis: int | None
    """That must be contiguous."""
    readers: list[Op] = field(default_factory=list)
    buffer: Value | None = None

    @property
    def loads(self) -> list[Op]:
        """Of a tile that comes from memory: its one load, or one for each run of its rows."""
        return [part.op for part in parts_of(self.tile) if part.op]


class _Stage(Rewriter):
    def __init__(self, kernel: KernelIR, structure: Structure | None, target: Target) -> None:
        super().__init__(kernel)
        self.structure = structure
        self.piped: dict[Value, _Resident] = {}
        self.buffered: dict[Value, dict[int | None, _Resident]] = defaultdict(dict)
        self.operands: dict[tuple[Op, int], _Resident] = {}
        self.addressing, self.sources = addressing(kernel, self.uses), dot_sources(kernel)
        self.target, self.producers = target, Producers(kernel, self.uses)
        for role in kernel.roles:
            self._find_operands(role, TensorCores.of(role, target))
        if structure:
            self._find_other_loads(structure)
        self.producers = Producers(kernel, self.uses, self.piped)
        self.groups: dict[Op, dict[tuple[Op, bool], list[_Resident]]] = defaultdict(lambda: defaultdict(list))
        self.reads: dict[Op, list[_Resident]] = defaultdict(list)
        for resident in self.piped.values():
            self._plan_transfer(resident)
        self._share_slots()
        self.endings: dict[Op, list[_Lease]] = defaultdict(list)
        self.leases: dict[Hashable, list[_Lease]] = defaultdict(list)
        self.names = {op.attrs["name"] for op in kernel.body.ops if op.name == "pipeline"}
        self.waits: dict[Op, list[tuple[Value, _Resident]]] = defaultdict(list)
        self.outer: list[Block] = []

    # Analysis

    def _can_pipe(self, tile: Value) -> bool:
        if (joined := tile.made_by("concatenate")) and joined.attrs["axis"] == 0 and len(tile.shape) == 2:
            return all(
                (self.uses.users[part], self.uses.block.get(part)) == ([joined], self.uses.block[tile])
                and part.made_by("load")
                and part.shape[0] % 8 == 0
                and self._can_pipe(part)
                for part in joined.operands
            )
        load = tile.made_by("load")
        if not load or not self.structure or not tile.is_tile or root_array(load.operands[0]) in self.written:
            return False
        return splat(load.operands[1]) is True and repr(splat(load.operands[2])) in ("0", "0.0", "False")

    def _find_operands(self, role: Op, cores: TensorCores) -> None:
        dots = [op for op in role.walk() if is_mma(op)]
        tilings = {dot: cores.tilings(dot)[0] for dot in dots if not cores.obstacle(dot)}
        by_rows = {dot for dot, tiling in tilings.items() if tiling.by_columns == 1}
        for dot in dots:
            # An accumulator has the layout of an `a`, unless it is transposed or its columns are split.
            sources = self.sources.get(dot.operands[0], {})
            fits = by_rows.issuperset((dot, *sources)) and not any(sources.values())
            for side, operand in enumerate(dot.operands[:2]):
                if operand.is_tile:
                    self._place_operand(
                        dot, side, dot in tilings, fits and not self._is_helped(untransposed(operand)[0])
                    )

    def _is_helped(self, tile: Value) -> bool:
        loop = self.uses.loop_of(tile)
        if not self.structure or not self.structure.helper or not loop or loop.name != "for":
            return False
        return self.producers.can_compute(tile)

    def _place_operand(self, dot: Op, side: int, on_tensor_cores: bool, fits_registers: bool) -> None:
        operand = dot.operands[side]
        tile, axes = untransposed(operand)
        axis = axes[1 - side] if on_tensor_cores and needs_k_major(self.target.mma, operand.dtype) else None
        resident = self.piped.setdefault(tile, _Resident(tile, axis)) if self._can_pipe(tile) else None
        if resident and (axis is None or resident.axis in (None, axis)):
            resident.axis = resident.axis if axis is None else axis
        elif (
            side == 0
            and operand.dtype.bits == 16
            and on_tensor_cores
            and (dot.name == "dot_async" or (fits_registers and self.uses.loop_of(tile) is self.uses.loop_of(dot)))
        ):
            return
        else:
            resident = self.buffered[tile].setdefault(axis, _Resident(tile, axis))
        resident.readers.append(dot)
        self.operands[dot, side] = resident

    def _find_other_loads(self, structure: Structure) -> None:
        busy_loops = {self.uses.loop_of(op) for op in self.kernel.body.walk() if op.name == "dot"}
        taken = {load for resident in self.piped.values() for load in resident.loads}
        for op in (op for op in self.kernel.body.walk() if op not in taken):
            loop = self.uses.loop_of(op) if op.name == "load" and self._can_pipe(op.result) else None
            if loop and loop.name == "for" and (structure.prefetch or loop in busy_loops) and not structure.frugal:
                large = tile_bytes(op.result) >= _LEAST_PIPED_BYTES
                if (
                    large
                    and op.result not in self.addressing
                    and not tma.array_obstacle(Reference.of(op.operands[0]), self.target.copy)
                ):
                    self.piped.setdefault(op.result, _Resident(op.result, None))

    def _register_users(self, tile: Value, resident: _Resident) -> Iterator[Op]:
        """The operations that need a piped tile in registers."""
        for user in self.uses.users[tile]:
            if user.name == "transpose":
                yield from [user] if any(self._register_users(user.result, resident)) else []
            elif user.regions or any(
                v is tile and self.operands.get((user, n)) is not resident for n, v in enumerate(user.operands)
            ):
                yield user

    def _plan_transfer(self, resident: _Resident) -> None:
        load = resident.tile.op
        assert load
        block = self.uses.block[load]
        in_registers = [self.uses.lift(user, block) or load for user in self._register_users(resident.tile, resident)]
        in_registers += [load] if resident.tile in self.buffered else []
        readers = [self.uses.lift(dot, block) or load for dot in resident.readers]
        if in_registers:
            readers.append(min(in_registers, key=self.uses.position.__getitem__))
            self.reads[readers[-1]].append(resident)
        if not readers:
            return
        first, last = (end(readers, key=self.uses.position.__getitem__) for end in (min, max))
        self.groups[first][last, all(map(self.producers.can_load, resident.loads))].append(resident)

    def _share_slots(self) -> None:
        """A small tile rides in the slot of a larger one that is held for all of its life, and saves its barriers."""
        position, block = self.uses.position, self.uses.block
        transfers = [
            (first, last, key, group) for first, groups in self.groups.items() for (last, key), group in groups.items()
        ]
        small = [each for each in transfers if sum(tile_bytes(r.tile) for r in each[-1]) <= _RIDER_BYTES]
        large = [each for each in transfers if not any(each is other for other in small)]
        for first, last, loadable, riders in small[:_MAX_RIDERS]:
            refs = [load.operands[0].op for rider in riders for load in rider.loads]
            named = max((position[v.op] for ref in refs if ref for v in ref.operands if v.op), default=0)
            for start, end, also_loadable, group in reversed(large):
                covers = named < position[start] <= position[first] and position[last] <= position[end]
                if covers and block[start] is block[first] and loadable == also_loadable:
                    group += self.groups[first].pop((last, loadable))
                    break

    # Rewriting

    def _lease(self, signature: Hashable, tile: Value, last: Op) -> _Lease | None:
        """Within one loop, sharing would keep iterations from overlapping."""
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
        attrs = {"name": _unique(name, self.names), "depth": 1, "fields": tuple(fields)}
        pipeline = self._storage(signature, tile, last, 0, "pipeline", **attrs)
        assert pipeline.op
        pipeline.name = name = pipeline.op.attrs["name"]
        self.names.add(name)
        return pipeline

    def _pass_through_pipeline(self, resident: _Resident, first: Op, last: Op) -> None:
        """In a loop, a computed operand takes a slot, so that the next can be written while a dot reads this one."""
        tile, helpable = resident.tile, self.producers.can_compute(resident.tile)
        word = re.sub(r"\W", "_", tile.name or "operand", flags=re.ASCII)
        signature = ("computed", helpable, tile.dtype, tile.shape, resident.axis)
        pipeline = self._pipeline(signature, tile, last, word, [Field("tile", tile.dtype, tile.shape)])
        slot = self.builder.emit("acquire", pipeline)
        self.builder.op("write", [self.builder.emit("field", slot, name="tile"), self.get(tile)])
        self.builder.op("commit", [pipeline])
        self.waits[first].append((pipeline, resident))

    def _transfer(self, group: list[_Resident], last: Op, loadable: bool) -> None:
        loads = [resident.loads[0] for resident in group]
        refs = [load.operands[0] for load in loads]
        words = [re.sub(r"\W", "_", str(root_array(ref).name), flags=re.ASCII) for ref in refs]
        fields: list[Field] = []
        for word, resident in zip(words, group, strict=True):
            fields.append(Field(_unique(word, {f.name for f in fields}), resident.tile.dtype, resident.tile.shape))
        axes = [
            Reference.of(ref).likely_contiguous_dim if r.axis is None else r.axis
            for r, ref in zip(group, refs, strict=True)
        ]
        signature = (loadable, *((f.dtype, f.shape, axis) for f, axis in zip(fields, axes, strict=True)))
        self.builder.location = loads[0].location
        pipeline = self._pipeline(signature, group[0].tile, last, "_".join(words), fields)
        assert pipeline.op
        names = [f.name for f in pipeline.op.attrs["fields"]]
        slot = self.builder.emit("acquire", pipeline)
        slot.name = "free"
        for resident, word in zip(group, names, strict=True):
            self._fill(slot, word, resident)
        self.builder.op("commit", [pipeline])
        slot = self.builder.emit("wait", pipeline)
        slot.name = "slot"
        for resident, word in zip(group, names, strict=True):
            resident.buffer = self.builder.emit("field", slot, name=word)

    def _fill(self, slot: Value, name: str, resident: _Resident) -> None:
        row = 0
        for load in resident.loads:
            ref, self.builder.location = load.operands[0], load.location
            if ref not in self.values and ref.op:
                self.copy(ref.op)
            buffer = self.builder.emit("field", slot, name=name)
            if ref.shape != buffer.shape:
                buffer = self.builder.emit("view", buffer, starts=(row, 0), shape=ref.shape)
            self.builder.emit("copy_async", self.get(ref), buffer)
            row += ref.shape[0]

    def _write(self, tiles: list[Value]) -> None:
        for resident in (resident for tile in tiles for resident in self.buffered.get(tile, {}).values()):
            tile = resident.tile
            block, loop = self.uses.block[tile], self.uses.loop_of(tile)
            readers = sorted(
                (self.uses.lift(dot, block) or dot for dot in resident.readers), key=self.uses.position.__getitem__
            )
            last, self.builder.location = readers[-1], resident.readers[0].location
            if self.structure and loop and loop.name == "for":
                self._pass_through_pipeline(resident, readers[0], last)
                continue
            # Nothing says when an author's own dot is awaited, so its buffer is never lent again.
            private = tile if any(dot.name == "dot_async" for dot in resident.readers) else None
            signature = (self.outer[1], tile.dtype, tile.shape, resident.axis, private)
            resident.buffer = self._storage(signature, tile, last, 1, "shared", dtype=tile.dtype, shape=tile.shape)
            resident.buffer.name = resident.buffer.name or f"{tile.name or 'operand'}_buffer"
            self.builder.op("write", [resident.buffer, self.get(tile)])

    def inline(self, block: Block) -> list[Value]:
        self.outer.append(self.builder.block)
        self._write(block.args)
        yields = super().inline(block)
        self.outer.pop()
        return yields

    def visit(self, op: Op) -> None:
        for (last, loadable), group in self.groups.get(op, {}).items():
            self._transfer(group, last, loadable)
        for pipeline, resident in self.waits.pop(op, ()):
            resident.buffer = self.builder.emit("field", self.builder.emit("wait", pipeline), name="tile")
        for resident in self.reads.get(op, ()):
            assert resident.buffer and resident.tile.op
            self.builder.location = resident.tile.op.location
            self.substitute(resident.tile, self.builder.emit("read", resident.buffer))
        self.builder.location = op.location
        if is_mma(op):
            self._dot(op)
        elif not (op.name in ("load", "concatenate") and op.result in self.piped and op.result in self.values):
            self.copy(op)
        self._write(op.results)
        for lease in self.endings.pop(op, ()):
            lease.busy = False
            if lease.storage.made_by("pipeline"):
                self.builder.op("release", [lease.storage])

    def _dot(self, op: Op) -> None:
        operands = [self.get(value) for value in op.operands]
        for side in 0, 1:
            if resident := self.operands.get((op, side)):
                assert resident.buffer
                axes = untransposed(op.operands[side])[1]
                operands[side] = (
                    resident.buffer if axes == (0, 1) else self.builder.emit("transpose", resident.buffer, axes=axes)
                )
        result = self.builder.op("dot_async", operands, op.attrs).result
        result.name, result.layout = op.result.name, op.result.layout
        self.substitute(op.result, self.builder.emit("await", result) if op.name == "dot" else result)


def _unique(name: str, taken: set[str]) -> str:
    return next(option for n in range(len(taken) + 1) if (option := f"{name}_{n + 1}" if n else name) not in taken)
