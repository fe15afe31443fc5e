"""The `tcgen05` instructions that allocate tensor memory, move data through it, and order its accesses."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ..barriers import MBarrier
from ..errors import EmulationError
from ..lanes import WARP_BITS, Array, Lanes, lanes_of
from ..machine import Block, Warpgroup
from ..operands import U16, U32, Address, Operands
from ..program import Effect, assign
from ..vector_clocks import Entry
from ..waivers import Waiver
from .mbarrier import find
from .synchronise import by_whole_warps
from .table import Opcode, Rule, effect, family

_SHAPES: dict[str, tuple[int, Callable[[Array, Array], tuple[Array, Array]]]] = {
    "32x32b": (1, lambda thread, n: (thread, n)),
    "16x32bx2": (1, lambda thread, n: (thread % 16, n)),
    "16x64b": (1, lambda thread, n: (thread // 4 + thread % 2 * 8, 2 * n + thread // 2 % 2)),
    "16x128b": (2, lambda thread, n: (thread // 4 + n % 2 * 8, n // 2 * 4 + thread % 4)),
    "16x256b": (4, lambda thread, n: (thread // 4 + n // 2 % 2 * 8, n // 4 * 8 + thread % 4 * 2 + n % 2)),
}
"""The registers of one repeat, and the lane and column of a thread's register `n`."""


def blocks_in(opcode: Opcode) -> int:
    return int(opcode.choice(("cta_group::1", "cta_group::2"))[-1])


def cta_group(group: Warpgroup, size: int) -> list[Block]:
    """The block, or its pair from the even one."""
    launch = group.launch
    launch.cta_group = launch.cta_group or size
    if launch.cta_group != size:
        raise EmulationError("invalid", "all the `tcgen05` instructions of a kernel must have one `cta_group`")
    if launch.cluster % size:
        raise EmulationError("invalid", f"a cluster of {launch.cluster} blocks has no pairs")
    return group.cluster.blocks[group.block.rank // size * size :][:size]


def by_each_thread(run: Callable[[Warpgroup, int], None]) -> Effect:
    def each(group: Warpgroup, lanes: Lanes) -> None:
        for thread in lanes.index.tolist():
            run(group, thread)

    return each


def address_of(group: Warpgroup, thread: int, address: Address) -> int:
    return int(address.of(group.registers, lanes_of(1 << thread))[0])


def _uniform(values: Array) -> int:
    if (values != values[0]).any():
        raise EmulationError("invalid", "the threads of a warp must give this instruction the same operands")
    return int(values[0])


def _of_warp(group: Warpgroup, warp: int, operand: Address | int) -> int:
    if isinstance(operand, Address):
        return _uniform(operand.of(group.registers, lanes_of(WARP_BITS[warp])))
    return _uniform(group.registers[operand].view(U32)[32 * warp :][:32])


@family("tcgen05.alloc")
def allocate(opcode: Opcode) -> Rule:
    """It waits until there is room."""
    opcode.require("sync", "aligned", "b32")
    size, space = blocks_in(opcode), opcode.space()

    def bind(operands: Operands) -> Effect:
        texts = operands.expect(2)
        answer, count = operands.address(texts[0]), operands.source(texts[1], U32)

        def run(group: Warpgroup, lanes: Lanes) -> int:
            cta_group(group, size)
            stalled = 0
            for warp in lanes.warps:
                address = group.block.tensor_memory.allocate(_of_warp(group, warp, count), group.site)
                if address is None:
                    stalled, group.reason = stalled | WARP_BITS[warp], "free columns of tensor memory"
                    continue
                block, offset = group.shared_address(space, _of_warp(group, warp, answer))
                who = group.accessor(np.array([32 * warp]))
                block.shared.store(np.array([offset]), np.array([address], U32).view("V4"), who)
            return stalled

        return by_whole_warps(opcode.name, run)

    return effect(bind, synchronises=True)


@family("tcgen05.dealloc")
def deallocate(opcode: Opcode) -> Rule:
    opcode.require("sync", "aligned", "b32")
    size = blocks_in(opcode)

    def bind(operands: Operands) -> Effect:
        address, count = (operands.source(text, U32) for text in operands.expect(2))

        def run(group: Warpgroup, lanes: Lanes) -> None:
            cta_group(group, size)
            for warp in lanes.warps:
                group.tensor_order(warp).before_sync()
                first, columns = _of_warp(group, warp, address), _of_warp(group, warp, count)
                group.block.tensor_memory.free(first, columns, group.accessor(np.array([32 * warp])))

        return by_whole_warps(opcode.name, run)

    return effect(bind)


@family("tcgen05.relinquish_alloc_permit")
def relinquish(opcode: Opcode) -> Rule:
    opcode.require("sync", "aligned")
    size = blocks_in(opcode)

    def run(group: Warpgroup, lanes: Lanes) -> None:
        cta_group(group, size)
        group.block.tensor_memory.may_allocate = False

    return effect(lambda operands: by_whole_warps(opcode.name, run))


@family("tcgen05.ld", "tcgen05.st")
def load_or_store(opcode: Opcode) -> Rule:
    """A load's registers can be used at once, since the hardware tracks those. Its columns stay in use until a wait."""
    opcode.require("sync", "aligned", "b32")
    shape, is_load = opcode.choice(_SHAPES), opcode.name.endswith("ld")
    (each, place), is_split = _SHAPES[shape], shape.endswith("x2")
    count = each * int(opcode.choice([f"x{1 << n}" for n in range(8) if each << n <= 128])[1:])
    threads = np.arange(32)

    def bind(operands: Operands) -> Effect:
        texts = operands.expect(2 + is_split)
        vector, (address_text, *split) = (texts[0], texts[1:]) if is_load else (texts[-1], texts[:-1])
        registers = (operands.targets if is_load else operands.sources)(vector, count, U32)
        address, (rows, columns) = operands.address(address_text), place(threads, np.arange(count)[:, None])
        columns = columns + threads // 16 * sum(map(operands.integer, split))

        def run(group: Warpgroup, lanes: Lanes) -> None:
            memory, words = group.block.tensor_memory, np.array([group.registers[x].view(U32) for x in registers])
            for warp in lanes.warps:
                first, own = _of_warp(group, warp, address), words[:, 32 * warp :][:, :32]
                if (((first >> 16) + rows) // 32 != warp).any():
                    message = f"warp {4 * group.index + warp} reaches only the 32 lanes from {32 * warp}"
                    raise EmulationError("bounds", f"{message} of tensor memory, and this starts at {first >> 16}")
                who, _ = group.tensor_order(warp).issue(
                    Entry.TENSOR_LOAD if is_load else Entry.TENSOR_STORE, group.site
                )
                if is_load:
                    own[:] = memory.read(first, rows, columns, who)
                else:
                    memory.write(first, rows, columns, own, who)
            if is_load:
                assign(group.registers, registers, words)

        return by_whole_warps(opcode.name, run)

    return effect(bind)


@family("tcgen05.wait::ld", "tcgen05.wait::st")
def wait(opcode: Opcode) -> Rule:
    opcode.require("sync", "aligned")
    entry = Entry.TENSOR_LOAD if opcode.name.endswith("ld") else Entry.TENSOR_STORE

    def run(group: Warpgroup, lanes: Lanes) -> None:
        for warp in lanes.warps:
            group.tensor_order(warp).wait(entry)

    return effect(lambda operands: by_whole_warps(opcode.name, run))


@family("tcgen05.fence::before_thread_sync", "tcgen05.fence::after_thread_sync")
def fence(opcode: Opcode) -> Rule:
    def run(group: Warpgroup, lanes: Lanes) -> None:
        for order in map(group.tensor_order, lanes.warps):
            (order.before_sync if "before" in opcode.name else order.after_sync)()

    return effect(lambda operands: run)


def _arrive(barrier: MBarrier, clock: Array, in_flight: list[int], site: int) -> None:
    in_flight.remove(site)
    np.maximum(barrier.arriving, clock, out=barrier.arriving)
    barrier.arrive()


@family("tcgen05.commit")
def commit(opcode: Opcode) -> Rule:
    """It arrives on an mbarrier once its thread's earlier products and copies are complete."""
    opcode.require("mbarrier::arrive::one", "b64")
    size, space, is_multicast = blocks_in(opcode), opcode.space(), opcode.flag("multicast::cluster")

    def bind(operands: Operands) -> Effect:
        texts = operands.expect(1 + is_multicast)
        address, mask = operands.address(texts[0]), operands.source(texts[1], U16) if is_multicast else None

        def run(group: Warpgroup, thread: int) -> None:
            cta_group(group, size)
            named, offset = group.shared_address(space, address_of(group, thread, address))
            ranks = 1 << named.rank if mask is None else group.registers[mask].view(U16).item(thread)
            blocks = [group.cluster.block(rank) for rank in range(16) if ranks >> rank & 1]
            barriers = [find(group, thread >> 5, block, offset) for block in blocks]
            clock = group.tensor_order(thread >> 5).commit(thread)
            for block, barrier in zip(blocks, barriers, strict=True):
                in_flight = [] if Waiver.UNAWAITED_COMMITS in group.launch.waivers else block.copies_in_flight
                in_flight.append(group.site)
                group.cluster.completions.append((group.site, partial(_arrive, barrier, clock, in_flight, group.site)))

        return by_each_thread(run)

    return effect(bind, synchronises=True)
