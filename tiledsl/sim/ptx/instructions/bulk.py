"""TMA: bulk copies, with and without a tensor map.

The bytes move when the copy is issued, and only its completion is delayed: a load counts as writing its destination
until it completes on its mbarrier, and a store as reading its source until it is waited for.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..barriers import MBarrier
from ..errors import EmulationError
from ..lanes import Array, Lanes, lanes_of
from ..machine import Block, Warpgroup
from ..operands import S32, TYPES, U16, U32, Address, Operands, elements
from ..program import Effect
from ..spaces import RANK_SHIFT, WINDOW_SHIFT, WINDOWS
from ..tensor_map import TensorMap
from ..vector_clocks import Entry
from .atomic import update_for
from .mbarrier import copy_accessor, deliver, find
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


def _tiled(operands: Operands, text: str, rank: int, storing: bool, im2col: str = "") -> Describe:
    address, coordinates = operands.tensor(text)
    offsets = [operands.source(part, U16) for part in elements(im2col)] if im2col else []
    if len(coordinates) != rank:
        raise EmulationError("invalid", f"expected {rank} coordinates, not {len(coordinates)}")

    def describe(group: Warpgroup, thread: Lanes, shared: int) -> _Transfer:
        tensor_map = _tensor_map_at(group, _scalar(group, thread, address))
        corner = [group.registers[register].view(S32).item(thread.index[0]) for register in coordinates]
        if storing and min(corner) < 0:
            raise EmulationError("bounds", f"a TMA store cannot start at the negative coordinates {corner}")
        shifts = [group.registers[register].view(U16).item(thread.index[0]) for register in offsets]
        return _Transfer(*tensor_map.chunks(corner, shared, shifts), tensor_map)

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
    opcode.require("mbarrier::complete_tx::bytes")
    multicast, im2col = opcode.flag("multicast::cluster"), rank > 2 and opcode.flag("im2col")
    # In a pair, the bytes may count on an mbarrier of the other block.
    sharing = 2 if rank and not multicast and opcode.option("cta_group::1", "cta_group::2") == "cta_group::2" else 1

    def bind(operands: Operands) -> Effect:
        count = 3 if rank else 4
        texts = operands.expect(count + im2col + multicast + hints)
        destination, barrier = operands.address(texts[0]), operands.address(texts[count - 1])
        offsets = texts[count] if im2col else ""
        describe = _tiled(operands, texts[1], rank, False, offsets) if rank else _linear(operands, texts[1], texts[2])
        mask = operands.source(texts[count + im2col], U16) if multicast else None

        def run(group: Warpgroup, lanes: Lanes) -> None:
            for number in lanes.index.tolist():
                thread, warp = lanes_of(1 << number), number >> 5
                block, offset = group.shared_address(to, _scalar(group, thread, destination))
                owner, place = group.shared_address(to, _scalar(group, thread, barrier))
                if owner.rank // sharing != block.rank // sharing:
                    raise EmulationError("invalid", "a copy's mbarrier must be in the block that it copies to")
                blocks = [block]
                if mask is not None:
                    ranks = group.registers[mask].view(U16).item(number)
                    blocks = [group.cluster.block(rank) for rank in range(16) if ranks >> rank & 1]
                barriers = {each: find(group, warp, owner if mask is None else each, place) for each in blocks}
                _load(group, warp, describe(group, thread, offset), barriers, between_blocks)

        return run

    return effect(bind, synchronises=True)


def _load(
    group: Warpgroup, warp: int, transfer: _Transfer, barriers: dict[Block, MBarrier], between_blocks: bool
) -> None:
    if not barriers:
        raise EmulationError("invalid", "a multicast to no block")
    if not len(transfer.shared):
        return
    nearest = barriers.get(group.block) or next(iter(barriers.values()))
    reader = copy_accessor(group, warp, nearest, nearest.time, is_async=True)
    if between_blocks:
        values = group.block.shared.load((transfer.far & 0xFFFFFFFF) - (group.block.rank << RANK_SHIFT), 16, reader)
        group.block.outlive(reader.agent.item(), reader.stamp.item())
    else:
        values = group.block.global_memory.load_padded(transfer.far, transfer.valid, 16, lambda rows: reader)
    for block, barrier in barriers.items():
        deliver(group, warp, barrier, transfer.shared, values, is_async=True, to=block)


_REDUCTIONS = {
    "add": ("u32", "s32", "u64", "f16", "bf16", "f32", "f64"),
    **dict.fromkeys(("min", "max"), ("u32", "s32", "u64", "s64", "f16", "bf16")),
    **dict.fromkeys(("inc", "dec"), ("u32",)),
    **dict.fromkeys(("and", "or", "xor"), ("b32", "b64", "u32", "s32", "u64", "s64")),
}


def _store(opcode: Opcode, rank: int, hints: int) -> Rule:
    opcode.require("bulk_group")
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
            reads, writes = group.copies[Entry.BULK_READ], group.copies[Entry.BULK_WRITE]
            read_time, write_time = reads.issue(lanes.bits), writes.issue(lanes.bits)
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
