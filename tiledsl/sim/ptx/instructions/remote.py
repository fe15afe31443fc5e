"""`st.async`: a DSMEM store to any block of the cluster, which counts its bytes on an mbarrier there."""

from functools import partial

import numpy as np

from ..barriers import MBarrier
from ..errors import EmulationError
from ..lanes import Array, Lanes
from ..machine import Block, Warpgroup
from ..operands import Operands
from ..program import Effect
from ..vector_clocks import NEVER, Accessor
from .access import gathered, vector, vector_length
from .mbarrier import find
from .table import Opcode, Rule, dtype_of, effect, family


@family("st.async")
def store(opcode: Opcode) -> Rule:
    opcode.flag("weak")
    opcode.choice(["mbarrier::complete_tx::bytes"])
    dtype, length = dtype_of(opcode, ("b32", "b64", "u32", "u64", "s32", "s64", "f32", "f64")), vector_length(opcode)
    if opcode.space() != "cluster" or dtype.itemsize * length > 16:
        raise opcode.unsupported()

    def bind(operands: Operands) -> Effect:
        texts = operands.expect(3)
        destination, signal = operands.address(texts[0]), operands.address(texts[2])
        registers = [operands.source(text, dtype) for text in vector(texts[1], length)]
        sources = [(source, operands.width(source)) for source in registers]

        def run(group: Warpgroup, lanes: Lanes) -> None:
            values = gathered(group, sources, dtype)
            group.launch.changes += 1
            places = zip(
                *(address.of(group.registers, lanes).tolist() for address in (destination, signal)), strict=True
            )
            batches: dict[tuple[int, int], dict[int, int]] = {}
            for thread, (place, barrier) in zip(lanes.index.tolist(), places, strict=True):
                block, offset = group.shared_address("cluster", place)
                if group.shared_address("cluster", barrier)[0] is not block:
                    raise EmulationError("invalid", "a store's mbarrier must be in the block that it stores to")
                batches.setdefault((thread >> 5, barrier), {})[thread] = offset
            for (warp, barrier), offsets in batches.items():
                block, place = group.shared_address("cluster", barrier)
                found = find(group, warp, block, place)
                _start(group, warp, block, found, np.array(list(offsets.values())), values[list(offsets)])

        return run

    return effect(bind, synchronises=True)


def _start(group: Warpgroup, warp: int, block: Block, barrier: MBarrier, addresses: Array, values: Array) -> None:
    """Completion releases, at the scope of the cluster, all that the warp had done before the store."""
    barrier.agent = group.clocks.barrier_agent(barrier.rank, barrier.address)
    row, agent, stamp = np.array([group.first_warp + warp, barrier.agent, NEVER - group.site]).reshape(3, 1, 1)
    block.shared.store(addresses, values, Accessor(group.clocks.table, row, agent, stamp))
    known = group.clocks.blank()
    group.clocks.release(group.first_warp + warp, known)
    block.copies_in_flight.append(group.site)
    group.cluster.completions.append(
        (group.site, partial(_complete, block, barrier, addresses, values.itemsize, group.site, known))
    )


def _complete(block: Block, barrier: MBarrier, addresses: Array, size: int, site: int, known: Array) -> None:
    assert barrier.agent is not None
    shadow, stamp = block.shared.shadow, barrier.time - site
    shadow.mark(shadow.cells(addresses, size), barrier.agent, stamp)
    block.copies_in_flight.remove(site)
    block.outlive(barrier.agent, stamp)
    np.maximum(barrier.arriving, known, out=barrier.arriving)
    barrier.expect(-size * len(addresses))
