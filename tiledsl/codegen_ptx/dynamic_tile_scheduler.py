"""The dynamic tile scheduler: persistent blocks fetch their next grid iteration from an atomic counter.

A block starts with the iteration of its own number. For each later one, the leader of its first role increments a
counter in global memory, and hands the number to every warp through a ring of two slots in shared memory.
"""

from __future__ import annotations

from tiledsl.codegen_ptx import elements
from tiledsl.codegen_ptx.context import Context
from tiledsl.codegen_ptx.emitter import Reg, Variable
from tiledsl.codegen_ptx.mbarrier import arrive, initialise, spin
from tiledsl.ir import dtypes
from tiledsl.ir.launch import TILE_COUNTER, AddressParameter
from tiledsl.passes.allocation.shared_memory import BARRIER_BYTES, TILE_QUEUE_SLOTS


def _address(context: Context, kind: int, slot: Reg | int) -> Reg:
    """The address of a slot's full mbarrier (0), its empty mbarrier (1) or its iteration number (2)."""
    first = context.shared_address(context.allocation.tile_queue + kind * TILE_QUEUE_SLOTS * BARRIER_BYTES)
    return first + slot * BARRIER_BYTES


def initialise_tile_scheduler(context: Context) -> None:
    readers = 0
    for role in context.kernel.roles:
        readers += role.attrs["replicas"] * (1 if context.selected.needs_one_thread(role) else role.attrs["warps"])
    for slot in range(TILE_QUEUE_SLOTS):
        for kind, count in enumerate((1, readers)):
            initialise(_address(context, kind, slot), count)


class DynamicTileScheduler:
    def __init__(self, context: Context) -> None:
        self.context, self.fetched = context, Variable(context.code.integer(0))

    def next(self, total: Reg) -> Reg:
        """The number of this block's next iteration.

        Each of the `total` iterations fetches once, so the last to do so can reset the counter to zero for the next
        launch. On an H100, allocating and clearing a counter instead costs each launch in a CUDA graph 3 µs.
        """
        context, code, role, fetched = self.context, self.context.code, self.context.role, self.fetched.get()
        self.fetched.set(fetched + 1)
        full, empty, entry = (_address(context, kind, fetched % TILE_QUEUE_SLOTS) for kind in range(3))
        parity = fetched // TILE_QUEUE_SLOTS & 1

        def fetch() -> None:
            counter = context.parameter(AddressParameter(TILE_COUNTER))
            (number,) = code.ptx("atom.relaxed.gpu.global.add.u64 $0, [$1], 1;", counter, out=["i64"])
            code.ptx("st.relaxed.gpu.global.u64 [$0], 0;", counter, when=number.equals(total - 1))
            spin(empty, parity ^ 1)
            elements.store("shared", entry, [number], dtypes.uint64)
            arrive(full, code.true)

        if role.op is context.kernel.roles[0]:
            code.branch(role.leader & role.replica.equals(0), fetch)
        spin(full, parity)
        (number,) = elements.load("shared", entry, 1, dtypes.uint64)
        if not context.selected.needs_one_thread(role.op):
            number = elements.shuffle("idx", number, 0)
        arrive(empty, role.lane.equals(0))
        return number + code.special("nctaid.x").resize("i64")
