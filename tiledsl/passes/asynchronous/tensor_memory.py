"""Move dots into tensor memory. Each becomes a transfer through a pipeline, which an issuer can fill from its own warp.

    y = await(dot_async(a, b))    =>    free = acquire(y); dot_into(a, b, free.tile, false); commit(y)
                                        slot = wait(y); y = read(slot.tile); release(y)

A sum that a loop only adds to is one transfer, around the loop. One that it also rescales, as an online softmax does,
stays in its slot, which passes back and forth:

    acc = dot(p, v, acc * f)      =>    free = acquire(acc); rescale(free.tile, f); commit(acc)
                                        slot = wait(acc); dot_into(p, v, slot.tile, true); release(acc)

A first operand in registers takes a transfer of its own. Where all this needs too many columns, products share a
pipeline, then operands go through shared memory, then sums stay in registers, and at last dots stay as they are.
Spare columns give pipelines a second slot, so that a dot runs while the last one's result is read.
"""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tiledsl.ir import dtypes
from tiledsl.ir.block_scales import ATOM_BYTES, ATOM_SCALES
from tiledsl.ir.nodes import Block, KernelIR, Op, Value, carried, carried_args, splat
from tiledsl.ir.table import scales_of
from tiledsl.ir.types import Field
from tiledsl.passes.analysis.chains import chain_numbers
from tiledsl.passes.analysis.liveness import end_of
from tiledsl.passes.analysis.mma import TensorCores, planning_target
from tiledsl.passes.analysis.producers import Producers
from tiledsl.passes.analysis.tensor_memory import LANES, TensorMatrix, dot_kind
from tiledsl.passes.asynchronous.async_copy import unique_name
from tiledsl.passes.canonical.canonicalize import clean_up
from tiledsl.passes.rewrite import Rewriter
from tiledsl.targets import WARPGROUP, Target

_SLOTS_OF_SCALES = 4
"""Columns for so many are kept free before any pipeline gets a second slot."""


def lower_to_tensor_memory(kernel: KernelIR, roles: int, target: Target) -> KernelIR:
    """`roles` is the number of compute roles that the kernel will have."""
    rewriter = _ToTensorMemory(kernel, roles, target)
    return clean_up(rewriter.run()) if rewriter.sums else kernel


@dataclass(eq=False)
class _Sum:
    """Dots of one block, each of which adds to the one before."""

    dots: list[Op]
    loop: Op | None = None
    number: int = 0
    """Among the results of the loop that carries it in tensor memory."""
    factor: Value | None = None
    """By which that loop first multiplies it."""


class _Use(NamedTuple):
    """A transfer, or for a rescaled sum all that there are, between two positions."""

    key: _Sum | Op
    kind: Literal["sum", "rescaled", "operand"]
    like: Value
    first: Op
    last: Op


@dataclass(eq=False)
class _Ring:
    signature: Hashable
    content: Field
    uses: list[_Use] = field(default_factory=list)
    depth: int = 1

    @property
    def columns(self) -> int:
        return TensorMatrix(self.content.dtype, self.content.shape).columns * (self.content.space == "tensor")


class _ToTensorMemory(Rewriter):
    def __init__(self, kernel: KernelIR, roles: int, target: Target) -> None:
        super().__init__(kernel)
        assert target.tensor_memory
        self.chains, self.room = chain_numbers(kernel, roles), target.tensor_memory.columns
        planned, producers = planning_target(kernel, target, True), Producers(kernel, self.uses)
        cores = TensorCores.of(kernel.roles[0], planned)
        is_possible = planned is not target and cores.warps % WARPGROUP == 0
        dots = (op for op in kernel.body.walk() if op.name == "dot_async" and is_possible)
        self.sums = self._find_sums([op for op in dots if not cores.obstacle(op) and producers.can_issue(op)])
        self.rings = next(rings for rings in self._ever_leaner() if self._columns(rings, 1) <= self.room)
        for ring in sorted(self.rings, key=lambda ring: (ring.uses[0].kind != "sum", -self._frequency(ring))):
            fits = self._columns(self.rings, _SLOTS_OF_SCALES) + ring.columns <= self.room
            ring.depth += fits and ring.columns > 0 and ring.uses[0].kind != "rescaled"
        self.owners = {dot: each for each in self.sums for dot in each.dots}
        self.awaited = {self.uses.users[dot.result][0]: each for dot, each in self.owners.items()}
        self.pipelines: dict[_Sum | Op, Value] = {}
        self.slots: dict[_Sum, Value] = {}

    # Analysis

    def _tile(self, dot: Op) -> Value:
        return self.uses.users[dot.result][0].result

    def _only_user(self, value: Value) -> Op | None:
        users = self.uses.users[value]
        return users[0] if len(users) == 1 else None

    def _find_sums(self, dots: list[Op]) -> list[_Sum]:
        open_: dict[Value, _Sum] = {}
        for dot in dots:
            acc = dot.operands[2] if dot.operands[2:] else None
            goes_on = acc in open_ and acc and self._only_user(acc) and self.uses.block[acc] is self.uses.block[dot]
            is_alike = acc and goes_on and dot_kind(open_[acc].dots[0]) == dot_kind(dot)
            found = open_[self._tile(dot)] = open_.pop(acc) if acc and is_alike else _Sum([])
            found.dots.append(dot)
        return sorted(map(self._with_loop, open_.values()), key=lambda each: self.uses.position[each.dots[0]])

    def _with_loop(self, found: _Sum) -> _Sum:
        first, last = found.dots[0], self._tile(found.dots[-1])
        loop, acc, factor = self.uses.parent[first], first.operands[2] if first.operands[2:] else None, None
        if not (loop and loop.name == "for" and loop.operands[2].constant and acc and self._only_user(acc)):
            return found
        if self._only_user(last) is not loop or last not in loop.regions[0].yields:
            return found
        arg = carried_args(loop, loop.regions[0])[number := loop.regions[0].yields.index(last)]
        if (product := acc.made_by("mul")) and arg in product.operands and self._only_user(arg):
            acc, factor = arg, product.operands[product.operands[0] is arg]
        is_by_rows = not factor or factor.shape in ((), (acc.shape[0], 1))
        return _Sum(found.dots, loop, number, factor) if acc is arg and is_by_rows else found

    def _ever_leaner(self) -> Iterator[list[_Ring]]:
        yield self._assign(shares=False, has_operands=True)
        yield self._assign(shares=True, has_operands=True)
        for each in reversed(self.sums):
            yield self._assign(shares=True, has_operands=False)
            each.loop = each.factor = None
        while True:
            yield self._assign(shares=True, has_operands=False)
            self.sums.remove(
                max(self.sums, key=lambda each: (not scales_of(each.dots[0]), math.prod(each.dots[0].result.shape)))
            )

    def _assign(self, shares: bool, has_operands: bool) -> list[_Ring]:
        """A pipeline serves one use after another. Unless it `shares`, those of one loop have their own."""
        rings, position = list[_Ring](), self.uses.position
        for use in sorted(
            (use for each in self.sums for use in self._uses_of(each)), key=lambda use: position[use.first]
        ):
            # Only an issuer's pipeline may be read by several compute roles, since others are written by theirs.
            dot = use.key.dots[0] if isinstance(use.key, _Sum) else use.key
            signature = use.kind, use.like.dtype, use.like.shape, use.kind != "sum" and self.chains[dot]
            is_tensor = use.kind != "operand" or (has_operands and use.like.shape[0] > LANES // 2)
            free = (
                x
                for x in rings
                if x.signature == signature and end_of(x.uses[-1].last, self.uses) < position[use.first]
            )
            loop = self.uses.loop_of(use.first)
            is_apart = not loop or loop.name == "grid" or (shares and is_tensor)
            ring = next(
                (x for x in free if is_apart or all(self.uses.loop_of(u.first) is not loop for u in x.uses)), None
            )
            if not ring:
                space = "tensor" if is_tensor else "shared"
                rings.append(ring := _Ring(signature, Field("tile", use.like.dtype, use.like.shape, None, space)))
            ring.uses.append(use)
        return rings

    def _uses_of(self, found: _Sum) -> Iterator[_Use]:
        like = self._tile(found.dots[-1])
        yield _Use(
            found,
            "rescaled" if found.factor else "sum",
            like,
            found.loop or found.dots[0],
            found.loop or found.dots[-1],
        )
        yield from (_Use(dot, "operand", dot.operands[0], dot, dot) for dot in found.dots if dot.operands[0].is_tile)

    def _columns(self, rings: list[_Ring], slots_of_scales: int) -> int:
        scales = (value for each in self.sums for dot in each.dots for value in scales_of(dot))
        atoms = sum(math.prod(value.shape) for value in scales) // ATOM_BYTES
        return sum(ring.columns * ring.depth for ring in rings) + slots_of_scales * atoms * ATOM_SCALES

    def _frequency(self, ring: _Ring) -> int:
        return sum(self.uses.frequency(use.first) for use in ring.uses)

    # Rewriting

    def visit(self, op: Op) -> None:
        if op.name == "role":
            self._declare()
        if op in self.owners:
            self._dot(op, self.owners[op])
        elif op in self.awaited:
            self._await(op, self.awaited[op])
        elif carries := [each for each in self.sums if each.loop is op]:
            self._loop(op, carries)
        else:
            self.copy(op)

    def _declare(self) -> None:
        names = {op.attrs["name"] for op in self.kernel.body.ops if op.name == "pipeline"}
        for ring in self.rings:
            use = ring.uses[0]
            word = re.sub(r"\W", "_", use.like.name or ("operand" if use.kind == "operand" else "sums"), flags=re.ASCII)
            names.add(name := unique_name(word, names))
            pipeline = self.builder.emit("pipeline", name=name, depth=ring.depth, fields=(ring.content,))
            pipeline.name = name
            self.pipelines |= {use.key: pipeline for use in ring.uses}

    def _open(self, step: str, key: _Sum | Op) -> Value:
        slot = self.builder.emit(step, self.pipelines[key])
        slot.name = "free" if step == "acquire" else "slot"
        return slot

    def _close(self, step: str, key: _Sum | Op) -> None:
        self.builder.op(step, [self.pipelines[key]])

    def _buffer(self, slot: Value) -> Value:
        return self.builder.emit("field", slot, name="tile")

    def _send(self, key: _Sum | Op, name: str, *operands: Value) -> tuple[list[Value], Value]:
        """A transfer from the compute role, which first applies an operation to it. Give the results, and the slot."""
        results = self.builder.op(name, [self._buffer(self._open("acquire", key)), *operands]).results
        self._close("commit", key)
        return results, self._open("wait", key)

    def _dot(self, op: Op, found: _Sum) -> None:
        builder, (a, b) = self.builder, map(self.get, op.operands[:2])
        if a.is_tile:
            a = self._buffer(self._send(op, "write", a)[1])
        accumulate = builder.constant(op is not found.dots[0] or bool(found.factor), dtypes.bool_)
        if op is found.dots[0] and found.factor:
            self.slots[found] = self._send(found, "rescale", self.get(found.factor))[1]
        elif op is found.dots[0] and found.loop:
            accumulate = self._is_past_start(found.loop, found.loop.regions[0].args[0])
        elif op is found.dots[0]:
            self.slots[found] = self._open("acquire", found)
        builder.op(
            "dot_into", [a, b, self._buffer(self.slots[found]), accumulate, *map(self.get, scales_of(op))], op.attrs
        )
        if op.operands[0].is_tile:
            self._close("release", op)

    def _is_past_start(self, loop: Op, position: Value) -> Value:
        name = "gt" if (loop.operands[2].constant or 0) > 0 else "lt"
        return self.builder.emit(name, self.get(position), self.get(loop.operands[0]))

    def _await(self, op: Op, found: _Sum) -> None:
        """A loop goes on carrying its first value in place of the sum, until DCE drops it."""
        first = found.dots[0]
        if op.operands[0].op is not found.dots[-1]:
            return
        if found.factor:
            self._close("release", found)
        if found.loop:
            self.values[op.result] = self.get(carried(found.loop)[found.number])
            return
        self._close("commit", found)
        total = self.builder.emit("read", self._buffer(self._open("wait", found)))
        self._close("release", found)
        self.substitute(op.result, self._plus(total, first.operands[2] if first.operands[2:] else None))

    def _plus(self, total: Value, other: Value | None) -> Value:
        return total if other is None or splat(other) == 0 else self.builder.emit("add", total, self.get(other))

    def _loop(self, op: Op, sums: list[_Sum]) -> None:
        builder = self.builder
        for found in sums:
            if found.factor:
                self._send(found, "write", self.get(carried(op)[found.number]))
                self._close("release", found)
            else:
                self.slots[found] = self._open("acquire", found)
        self.copy(op)
        for found in (each for each in sums if not each.factor):
            self._close("commit", found)
        for found in sums:
            builder.location, initial = found.dots[-1].location, carried(op)[found.number]
            if found.factor:
                (total,), _ = self._send(found, "read")
            else:
                slot = self._open("wait", found)
                with builder.inside(Block()) as ran:
                    ran.yields = [self._plus(builder.emit("read", self._buffer(slot)), initial)]
                arms = [ran, Block(yields=[self.get(initial)])]
                total = builder.op("if", [self._is_past_start(op, op.operands[1])], regions=arms).result
            self._close("release", found)
            self.substitute(op.results[found.number], total)
