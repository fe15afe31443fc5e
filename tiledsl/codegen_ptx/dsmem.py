"""`cluster_reduce`, through distributed shared memory (DSMEM).

Each block has a DSMEM buffer with one part for each block of the cluster. In a round, it stores its tile into its part
of every block's buffer, waits on its own mbarrier, and combines the parts. With two blocks:

    block 0 has a    its buffer becomes [a, b]    and it computes a + b
    block 1 has b    its buffer becomes [a, b]    and it computes a + b

No block reads another's memory, so one that has received everything may exit.

A small buffer is filled by `st.async`, which counts its bytes on the receiver's mbarrier. It is double-buffered: a
block that has heard from all in one round knows that all have finished reading the round before.

For a large buffer, counting every store would take microseconds, so plain stores are followed by one arrival from each
warp. It has one copy, and the blocks tell each other that it is free before each round but the first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce

from tiledsl.codegen_ptx import arithmetic, elements
from tiledsl.codegen_ptx.context import Context, lowers, runs, shifted
from tiledsl.codegen_ptx.emitter import Reg, Variable
from tiledsl.codegen_ptx.mbarrier import initialise, remote, spin
from tiledsl.ir.layouts import Layout
from tiledsl.ir.nodes import Op
from tiledsl.passes.allocation.shared_memory import BARRIER_BYTES, Extent, padded_part
from tiledsl.passes.analysis.layout_conversion import flatten
from tiledsl.targets import VECTOR_BYTES


def _is_small(buffer: Extent) -> bool:
    """Allocation gives only a small buffer a second copy."""
    return buffer.count == 2


def initialise_dsmem_barriers(context: Context) -> None:
    """For one thread to run, before any block sends. The fence that ends `initialise_barriers` must follow it."""
    for op, extent in context.allocation.dsmem_buffers.items():
        warps = next(role for role in context.uses.ancestors(op) if role.name == "role").attrs["warps"]
        barriers = context.shared_address(extent.offset + extent.size * extent.count)
        for number, count in enumerate((1, 1) if _is_small(extent) else (context.cluster * warps, context.cluster)):
            initialise(barriers + number * BARRIER_BYTES, count)


def start_rounds(context: Context) -> None:
    for op in context.role.op.walk():
        if op.name == "cluster_reduce":
            context.role.state[op] = Variable(context.code.integer(0))
            context.role.state["cluster_ready"] = Variable(context.code.false)


@lowers("cluster_reduce")
def _cluster_reduce(context: Context, op: Op) -> None:
    _Round(context, op).run()


class _Round:
    def __init__(self, context: Context, op: Op) -> None:
        self.context, self.op, self.code, self.dtype = context, op, context.code, op.result.dtype
        self.extent = context.allocation.dsmem_buffers[op]
        self.number: Reg = context.role.state[op].get()
        self.barriers = context.shared_address(self.extent.offset + self.extent.size * self.extent.count)
        copy = self.number % self.extent.count
        self.buffer = context.shared_address(self.extent.offset) + copy * self.extent.size
        self.full = self.barriers + copy * BARRIER_BYTES
        self.part_bytes, self.is_small = self.extent.size // context.cluster, _is_small(self.extent)

    def run(self) -> None:
        context, code, role = self.context, self.code, self.context.role
        # Every thread arrived on the cluster barrier at the start. Past it, the other blocks' mbarriers are ready.
        code.branch(~role.state["cluster_ready"].get(), partial(code.ptx, "barrier.cluster.wait;"))
        role.state["cluster_ready"].set(code.true)
        code.branch(self.number.differs(0), self._wait_until_free)
        self._send()
        if self.is_small:
            size = context.cluster * math.prod(self.op.result.shape) * self.dtype.itemsize
            code.ptx(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size};", self.full, when=role.leader)
        else:
            context.synchronise(warp_only=True)
            text, theirs = "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [$0];", role.lane % context.cluster
            code.ptx(text, remote(self.full, theirs), when=role.lane < context.cluster)
        # Rounds go 0, 5, 6, 7, 4, 5...: two bits give the copy and the parity, and only the first round is 0.
        role.state[self.op].set((self.number + 1) & 3 | 4)
        # Waiting only where the result is needed lets independent reductions overlap.
        block = context.uses.block[self.op]
        users = (context.uses.lift(user, block) for user in context.uses.users[self.op.result])
        needed = min((block.ops.index(user) if user else len(block.ops) for user in users), default=len(block.ops))
        context.after[block.ops[needed - 1]].append(self._receive)

    def _wait_until_free(self) -> None:
        context, thread, free = self.context, self.context.role.thread, self.barriers + BARRIER_BYTES
        context.synchronise()
        if not self.is_small:
            theirs, tells = remote(free, thread % context.cluster), thread < context.cluster
            self.code.ptx("fence.release.sync_restrict::shared::cta.cluster;", when=tells)
            self.code.ptx("mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [$0];", theirs, when=tells)
            spin(free, ~self.number & 1, for_cluster=True)

    def _runs(self, layout: Layout, shape: Sequence[int]) -> list[tuple[list[int], list[Reg], Reg]]:
        """Registers that are neighbours in a part, their coordinates, and whether they are elements."""
        last, inside = len(shape) - 1, self.context.inside(layout, tuple(shape))
        count = math.gcd(VECTOR_BYTES // self.dtype.itemsize, layout.run_length(last), self.op.result.shape[-1])
        corner = self.context.corner(layout, len(shape))
        return [
            (numbers, shifted(corner, offset), inside[numbers[0]])
            for offset, numbers in runs(layout, len(shape), last, count)
        ]

    def _place(self, coordinates: Sequence[Reg]) -> Reg:
        place: Reg = self.buffer + flatten(coordinates, padded_part(self.op)) * self.dtype.itemsize
        return place

    def _send(self) -> None:
        context, (tile,), axis = self.context, self.op.operands, self.op.attrs["axis"]
        layout, share = context.layout(tile), self.op.result.shape[axis]
        # Lanes that hold the same elements each send them to a different block.
        owns, copy, copies, values = self.code.true, self.code.integer(0), 1, context[tile]
        for number, (mode, value) in enumerate(context.mode_values(layout)):
            if mode.dim is None and number < len(layout.lanes) and self.op.attrs["parts"] == 1:
                copy, copies = copy + value * copies, copies * mode.size
            elif mode.dim is None:
                owns &= value.equals(0)
        for numbers, coordinates, inside in self._runs(layout, tile.shape):
            ranks = [copy + first for first in range(0, context.cluster, copies)]
            if self.op.attrs["parts"] > 1:
                ranks, coordinates[axis] = [coordinates[axis] // share], coordinates[axis] % share
            words = elements.pack([values[number] for number in numbers], self.dtype)
            suffix, listed = elements.access_suffix(len(numbers), self.dtype), elements.operand_list(2, len(words))
            text = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes{suffix} [$0], {listed}, [$1];"
            text = text if self.is_small else f"st.shared::cluster{suffix} [$0], {listed};"
            place = self._place(coordinates) + context.cluster_rank * self.part_bytes
            for rank in ranks:
                addresses = (remote(address, rank % context.cluster) for address in (place, self.full))
                self.code.ptx(text, *addresses, *words, when=owns & inside & (rank < context.cluster))

    def _receive(self) -> None:
        spin(self.full, self.number // self.extent.count & 1, for_cluster=True)
        layout, found = self.context.layout(self.op.result), {}
        for numbers, coordinates, inside in self._runs(layout, self.op.result.shape):
            places = (self._place(coordinates) + rank * self.part_bytes for rank in range(self.context.cluster))
            parts = [elements.load("shared", place, len(numbers), self.dtype, inside) for place in places]
            for number, column in zip(numbers, zip(*parts, strict=True), strict=True):
                found[number] = reduce(lambda x, y: arithmetic.apply(self.op.attrs["kind"], (x, y), self.dtype), column)
        self.context[self.op.result] = [found[number] for number in range(layout.register_count)]
