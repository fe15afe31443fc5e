"""`copy_async`: by TMA where alignment and bounds allow, else by `cp.async`, else by plain loads and stores.

On a GPU without TMA, `cp.async` feeds the main loop. A tile that is wholly in bounds then takes unrolled code without
bounds checks, and tiles at an edge take a slower loop.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tiledsl.codegen_ptx import atomics, elements
from tiledsl.codegen_ptx.addresses import Access
from tiledsl.codegen_ptx.context import Context, lowers, runs
from tiledsl.codegen_ptx.emitter import Reg
from tiledsl.codegen_ptx.global_memory import gather_layout, global_space
from tiledsl.codegen_ptx.shared_memory import Buffer
from tiledsl.codegen_ptx.tma_sampled import tensor_copy
from tiledsl.integers import cdiv
from tiledsl.ir.nodes import Op, root_array
from tiledsl.ir.types import RefType
from tiledsl.passes.analysis.tma import Boxes
from tiledsl.passes.layout.propagation import access_layout
from tiledsl.targets import VECTOR_BYTES, WARP

_LOADS_IN_FLIGHT = 8
_MOST_UNROLLED = 32


@dataclass(frozen=True)
class _Run:
    """Neighbouring elements to copy."""

    shared: Reg
    global_: Reg
    exists: Reg
    valid: Reg


class _Copy:
    def __init__(self, context: Context, op: Op) -> None:
        self.context, self.op, self.code = context, op, context.code
        self.loads = isinstance(op.operands[0].type, RefType)
        self.ref, buffer = op.operands if self.loads else op.operands[::-1]
        self.access, self.buffer, self.dtype = (
            Access(context, self.ref),
            Buffer(context, buffer, self.ref.shape),
            buffer.dtype,
        )
        self.warp_box = context.selected.warp_boxes.get(self.buffer.view.storage)

    def run_length(self) -> int:
        """The most elements that one access of a thread may be able to move."""
        reference, count = self.access.reference, 1
        if reference.contiguous_dim == self.buffer.contiguous_dim and not self.op.attrs["add"]:
            count = math.gcd(reference.vector, self.buffer.vector)
        if reference.gathers and reference.contiguous_dim is not None:
            count = math.gcd(count, gather_layout(self.context, reference).run_length(reference.contiguous_dim))
        return count

    def by_threads(self, in_flight: int) -> None:
        reference, count = self.access.reference, self.run_length()
        each = math.prod(self.ref.shape) // (count * self.context.role.warps * WARP)
        # Without TMA this is a main loop's load, so unrolling it is worth the registers that its addresses take.
        is_hot = not self.code.target.copy.is_bulk and self.loads and count * self.dtype.itemsize == VECTOR_BYTES
        if is_hot and not reference.gathers and 0 < each <= _MOST_UNROLLED:
            self.code.branch(
                self.access.vector_condition(count) & self.access.is_whole(),
                partial(self._whole, count),
                partial(self._edge, count),
            )
        else:
            self._guarded(count, in_flight)

    def _guarded(self, count: int, in_flight: int) -> None:
        """Check each run against the bounds. A tile whose runs are not aligned goes element by element."""
        emit = self._unrolled if self.access.reference.gathers else self._rolled
        aligned = self.access.vector_condition(count)
        self.code.branch(aligned, partial(emit, count, in_flight), partial(emit, 1, in_flight))

    def _whole(self, count: int) -> None:
        """A tile with no element out of bounds takes an addition and a `cp.async` for every 16 bytes."""
        context, shape, dim = self.context, self.ref.shape, self.buffer.contiguous_dim
        layout = access_layout(self.ref, context.role.warps)
        groups = runs(layout, len(shape), dim, count)
        offsets, inside, owns = [offset for offset, _ in groups], context.inside(layout, shape), context.owns(layout)
        sources = self.access.walk(context.corner(layout, len(shape)), offsets)
        for (_, numbers), place, source in zip(groups, self.buffer.addresses(layout, offsets), sources, strict=True):
            self.code.ptx("cp.async.cg.shared.global [$0], [$1], 16;", place, source, when=inside[numbers[0]] & owns)

    def _edge(self, count: int) -> None:
        self.access.confine()
        self._guarded(count, 1)

    def _unrolled(self, count: int, in_flight: int) -> None:
        """A gather's indices are in registers, so each thread copies the elements whose indices it has."""
        context, shape = self.context, self.ref.shape
        layout = gather_layout(context, self.access.reference)
        groups = runs(layout, len(shape), self.access.reference.contiguous_dim, count)
        offsets, inside, owns = [offset for offset, _ in groups], context.inside(layout, shape), context.owns(layout)
        located = self.access.locate(context.corner(layout, len(shape)), offsets, layout)
        places = zip(groups, self.buffer.addresses(layout, offsets), located, strict=True)
        work = [
            _Run(place, address, inside[numbers[0]] & owns, valid) for (_, numbers), place, (address, valid) in places
        ]
        for first in range(0, len(work), in_flight):
            self._transfer(work[first : first + in_flight], count)

    def _rolled(self, count: int, in_flight: int) -> None:
        code, role, shape = self.code, self.context.role, list(self.ref.shape)
        thread, threads, corner = role.thread, role.warps * WARP, [code.integer(0)] * len(shape)
        if self.warp_box:
            thread, threads, shape = role.lane, WARP, list(self.warp_box.shape)
            corner = self.context.corner(self.warp_box.warps, len(shape))
        # Making the thread's number opaque keeps LLVM from hoisting the addresses, which would hold registers.
        (thread,) = code.ptx("", tied=[thread])
        fastest = self.access.reference.likely_contiguous_dim
        shape[fastest] //= count
        total = math.prod(shape)
        batch = min(in_flight, cdiv(total, threads))
        with code.loop(thread, total, threads * batch) as first:
            work = []
            for number in range(batch):
                position, coordinates = first + number * threads, list(corner)
                exists = code.true if total % (threads * batch) == 0 else position < total
                for dim in (fastest, *(d for d in reversed(range(len(shape))) if d != fastest)):
                    coordinates[dim] += position % shape[dim] * (count if dim == fastest else 1)
                    position //= shape[dim]
                ((address, valid),) = self.access.locate(coordinates, [(0,) * len(shape)])
                work.append(_Run(self.buffer.address(coordinates), address, exists, valid))
            self._transfer(work, count)

    def _transfer(self, work: Sequence[_Run], count: int) -> None:
        code, dtype, size = self.code, self.dtype, count * self.dtype.itemsize
        if not self.loads:
            real = self.context.role.is_real
            for run in work:
                values = elements.load("shared", run.shared, count, dtype, run.exists)
                if self.op.attrs["add"]:
                    atomics.update("add", run.global_, values, dtype, run.exists & run.valid & real)
                else:
                    elements.store("global", run.global_, values, dtype, run.exists & run.valid & real)
        elif size >= 4:
            text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0], [$1], {size}, $2;"
            for run in work:
                code.ptx(text, run.shared, run.global_, code.select(run.valid, size, 0), when=run.exists)
        else:
            space = global_space(self.context, self.ref)
            loaded = [elements.load(space, run.global_, count, dtype, run.exists & run.valid) for run in work]
            for run, values in zip(work, loaded, strict=True):
                elements.store("shared", run.shared, values, dtype, run.exists)

    def tma_fallback(self) -> None:
        """For the tiles that TMA cannot take: slow, but light on registers."""
        self.access.confine()
        self.by_threads(in_flight=1)

    def instead_of_tma_load(self) -> None:
        """All threads copy, but only the leader acquires and commits the slot, so there is a barrier on each side."""
        self.context.synchronise()
        self.tma_fallback()
        self.code.ptx("cp.async.wait_all;")
        self.code.ptx("fence.proxy.async.shared::cta;")
        self.context.synchronise()


@lowers("copy_async")
def _copy(context: Context, op: Op) -> None:
    copy, boxes, code = _Copy(context, op), context.selected.boxes[op], context.code
    context[op.result] = []
    if isinstance(boxes, Boxes):
        tensor = tensor_copy(context, copy.access, copy.buffer, boxes)
        if copy.loads:
            if root_array(copy.ref) in context.selected.written:  # Threads may have written what TMA is to read.
                code.ptx("fence.proxy.async.global;")
            load = partial(tensor.load, context.selected.multicasts.get(op, 1), op.attrs["along"])
            code.branch(tensor.matches_bounds(), load, copy.instead_of_tma_load)
        else:
            code.branch(tensor.can_store(), lambda: tensor.store(op.attrs["add"]), copy.tma_fallback)
    else:
        copy.by_threads(_LOADS_IN_FLIGHT)
        if copy.loads and not copy.buffer.view.slot:
            code.ptx("cp.async.wait_all;")
    if not copy.loads and code.target.copy.is_bulk:
        code.ptx("cp.async.bulk.commit_group;")
