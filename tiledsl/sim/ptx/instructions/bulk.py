"""TMA: bulk copies, with and without a tensor map.

The bytes move when the copy is issued, and only its completion is delayed: a load counts as writing its destination
until it completes on its mbarrier, and a store as reading its source until it is waited for.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..barriers import MBarrier
from ..errors import EmulationError
from ..lanes import Array, Lanes, lanes_of
from ..machine import Block, Warpgroup
from ..operands import S32, TYPES, U16, U32, Address, Operands
from ..program import Effect
from ..spaces import RANK_SHIFT, WINDOW_SHIFT, WINDOWS
from ..tensor_map import TensorMap
from ..vector_clocks import NEVER, Accessor, Entry
from .atomic import update_for
from .mbarrier import find
from .table import Opcode, Rule, effect, family


@dataclass(frozen=True)
class _Transfer:
    """A copy in 16-byte chunks."""

    far: Array  # addresses in global memory, or in the source of a copy between blocks
    shared: Array
    valid: Array  # how many bytes of each chunk lie within the tensor
    tensor_map: TensorMap | None = None


# From the thread and the address in shared memory.
Describe = Callable[[Warpgroup, Lanes, int], _Transfer]


def _scalar(group: Warpgroup, thread: Lanes, address: Address) -> int:
    return int(address.of(group.registers, thread)[0])


def _tensor_map_at(group: Warpgroup, address: int) -> TensorMap:
    tensor_map = group.launch.tensor_maps.get(address - (WINDOWS["param"] << WINDOW_SHIFT))
    if tensor_map is None:
        raise EmulationError("invalid", f"{address % 2**64:#x} is not the generic address of a tensor map parameter")
    return tensor_map


def _tiled(operands: Operands, text: str, rank: int, storing: bool) -> Describe:
    address, coordinates = operands.tensor(text)
    if len(coordinates) != rank:
        raise EmulationError("invalid", f"expected {rank} coordinates, not {len(coordinates)}")

    def describe(group: Warpgroup, thread: Lanes, shared: int) -> _Transfer:
        tensor_map = _tensor_map_at(group, _scalar(group, thread, address))
        corner = [group.registers[register].view(S32).item(thread.index[0]) for register in coordinates]
        if storing and min(corner) < 0:
            raise EmulationError("bounds", f"a TMA store cannot start at the negative coordinates {corner}")
        return _Transfer(*tensor_map.chunks(corner, shared), tensor_map)

    return describe


def _linear(operands: Operands, text: str, size_text: str) -> Describe:
    address, size = operands.address(text), operands.source(size_text, U32)

    def describe(group: Warpgroup, thread: Lanes, shared: int) -> _Transfer:
        count = group.registers[size].view(U32).item(thread.index[0])
        if count % 16:
            raise EmulationError("alignment", f"a bulk copy of {count} bytes, which is no multiple of 16")
        if count > group.block.shared.end:
            raise EmulationError("bounds", f"a bulk copy of {count} bytes is larger than shared memory")
        offsets = np.arange(0, count, 16)
        return _Transfer(_scalar(group, thread, address) + offsets, shared + offsets, np.full(len(offsets), 16))

    return describe


@family("cp.async.bulk", "cp.async.bulk.tensor", "cp.reduce.async.bulk", "cp.reduce.async.bulk.tensor")
def copy(opcode: Opcode) -> Rule:
    rank = int(opcode.choice(("1d", "2d", "3d", "4d", "5d"))[0]) if opcode.name.endswith("tensor") else 0
    opcode.flag("tile")
    to, source, hints = opcode.space(), opcode.space(), opcode.cache_hints()
    if (to, source) == ("global", "shared"):
        return _store(opcode, rank, hints)
    between_blocks = (to, source, rank) == ("cluster", "shared", 0)
    if "reduce" in opcode.name or not (between_blocks or (to in ("shared", "cluster") and source == "global")):
        raise opcode.unsupported()
    opcode.choice(["mbarrier::complete_tx::bytes"])
    multicast = opcode.flag("multicast::cluster")

    def bind(operands: Operands) -> Effect:
        count = 3 if rank else 4
        texts = operands.expect(count + multicast + hints)
        destination, barrier = operands.address(texts[0]), operands.address(texts[count - 1])
        describe = _tiled(operands, texts[1], rank, False) if rank else _linear(operands, texts[1], texts[2])
        mask = operands.source(texts[count], U16) if multicast else None

        def run(group: Warpgroup, lanes: Lanes) -> None:
            for number in lanes.index.tolist():
                thread, warp = lanes_of(1 << number), number >> 5
                block, offset = group.shared_address(to, _scalar(group, thread, destination))
                owner, place = group.shared_address(to, _scalar(group, thread, barrier))
                if owner is not block:
                    raise EmulationError("invalid", "a copy's mbarrier must be in the block that it copies to")
                blocks = [block]
                if mask is not None:
                    ranks = group.registers[mask].view(U16).item(number)
                    blocks = [group.cluster.block(rank) for rank in range(16) if ranks >> rank & 1]
                barriers = [(block, find(group, warp, block, place)) for block in blocks]
                _load(group, warp, describe(group, thread, offset), barriers, between_blocks)

        return run

    return effect(bind, synchronises=True)


def _load(
    group: Warpgroup, warp: int, transfer: _Transfer, barriers: list[tuple[Block, MBarrier]], between_blocks: bool
) -> None:
    if not barriers:
        raise EmulationError("invalid", "a multicast to no block")
    if not len(transfer.shared):
        return

    def accessor(barrier: MBarrier, time: int) -> Accessor:
        barrier.agent = group.clocks.barrier_agent(barrier.rank, barrier.address)
        columns = np.array([group.first_warp + warp, barrier.agent, time - group.site]).reshape(3, 1, 1)
        return Accessor(group.clocks.table, columns[0], columns[1], columns[2], is_async=True)

    nearest = next((barrier for block, barrier in barriers if block is group.block), barriers[0][1])
    reader, memory = (
        accessor(nearest, nearest.time),
        group.block.shared if between_blocks else group.block.global_memory,
    )
    values, whole = np.zeros(len(transfer.shared), "V16"), transfer.valid == 16
    far = (transfer.far & 0xFFFFFFFF) - (group.block.rank << RANK_SHIFT) if between_blocks else transfer.far
    if whole.any():
        values[whole] = memory.load(far[whole], 16, reader)
    if between_blocks:
        group.block.outlive(reader.agent.item(), reader.stamp.item())
    if (ragged := transfer.valid % 16).any():
        chunks, offsets = np.nonzero(np.arange(16) < ragged[:, None])
        values.view("V1")[16 * chunks + offsets] = memory.load(far[chunks] + offsets, 1, reader)
    for block, barrier in barriers:
        writer = accessor(barrier, NEVER)
        block.shared.store(transfer.shared, values, writer)
        block.copies_in_flight.append(group.site)
        complete = partial(_complete, block, barrier, writer.agent.item(), transfer.shared, group.site)
        group.cluster.completions.append((group.site, complete))


def _complete(block: Block, barrier: MBarrier, agent: int, addresses: Array, site: int) -> None:
    shadow, stamp = block.shared.shadow, barrier.time - site
    shadow.mark(shadow.cells(addresses, 16), agent, stamp)
    block.copies_in_flight.remove(site)
    block.outlive(agent, stamp)
    barrier.expect(-16 * len(addresses))


_REDUCTIONS = {
    "add": ("u32", "s32", "u64", "f16", "bf16", "f32", "f64"),
    **dict.fromkeys(("min", "max"), ("u32", "s32", "u64", "s64", "f16", "bf16")),
    **dict.fromkeys(("inc", "dec"), ("u32",)),
    **dict.fromkeys(("and", "or", "xor"), ("b32", "b64", "u32", "s32", "u64", "s64")),
}


def _store(opcode: Opcode, rank: int, hints: int) -> Rule:
    opcode.choice(["bulk_group"])
    operation = opcode.choice(_REDUCTIONS) if "reduce" in opcode.name else None
    named_type = opcode.choice(_REDUCTIONS[operation]) if operation and not rank else ""
    opcode.flag("noftz")

    def bind(operands: Operands) -> Effect:
        texts = operands.expect((2 if rank else 3) + hints)
        source = operands.address(texts[1])
        describe = _tiled(operands, texts[0], rank, True) if rank else _linear(operands, texts[0], texts[2])

        def run(group: Warpgroup, lanes: Lanes) -> None:
            block = group.block
            group.launch.changes += 1
            read_time, write_time = group.bulk_reads.issue(lanes.bits), group.bulk_writes.issue(lanes.bits)
            for number in lanes.index.tolist():
                thread = lanes_of(1 << number)
                transfer = describe(group, thread, group.shared_address("shared", _scalar(group, thread, source))[1])
                # The hardware writes whole chunks, even where the tensor ends within one.
                chosen = transfer.valid > 0
                if not chosen.any():
                    continue
                reader = group.async_accessor(thread.warp_column, Entry.BULK_READ, read_time)
                writer = group.async_accessor(thread.warp_column, Entry.BULK_WRITE, write_time)
                values, addresses = block.shared.load(transfer.shared[chosen], 16, reader), transfer.far[chosen]
                block.outlive(reader.agent.item(), reader.stamp.item())
                if operation is None:
                    block.global_memory.store(addresses, values, writer)
                    continue
                name = transfer.tensor_map.dtype if transfer.tensor_map else named_type
                if name not in _REDUCTIONS[operation]:
                    raise EmulationError("invalid", f"a bulk reduction cannot {operation} elements of type {name}")
                data, index = block.global_memory.atomic(addresses, 16, writer)
                update, dtype = update_for(operation, name, True), TYPES[name]
                data[index] = update(data[index].view(dtype), values.view(dtype)).view("V16")

        return run

    return effect(bind)


@family("cp.async.bulk.commit_group")
def commit(opcode: Opcode) -> Rule:
    def run(group: Warpgroup, lanes: Lanes) -> None:
        group.bulk_reads.commit(lanes)
        group.bulk_writes.commit(lanes)

    return effect(lambda operands: run)


@family("cp.async.bulk.wait_group")
def wait(opcode: Opcode) -> Rule:
    only_reads = opcode.flag("read")

    def bind(operands: Operands) -> Effect:
        pending = operands.integer(operands.expect(1)[0])

        def run(group: Warpgroup, lanes: Lanes) -> None:
            kinds = (group.bulk_reads, Entry.BULK_READ), (group.bulk_writes, Entry.BULK_WRITE)
            for groups, entry in kinds[:1] if only_reads else kinds:
                groups.wait(lanes, pending)
                for warp in lanes.warps:
                    group.clocks.advance(group.first_warp + warp, entry, groups.complete_until(warp))

        return run

    return effect(bind)
