"""`st.async`: a DSMEM store to any block of the cluster, which counts its bytes on an mbarrier there."""

import numpy as np

from ..errors import EmulationError
from ..lanes import Lanes
from ..machine import Warpgroup
from ..operands import Operands
from ..program import Effect
from .access import gathered, vector_length
from .mbarrier import deliver, find
from .table import Opcode, Rule, dtype_of, effect, family


@family("st.async")
def store(opcode: Opcode) -> Rule:
    opcode.flag("weak")
    opcode.require("mbarrier::complete_tx::bytes")
    dtype, length = dtype_of(opcode, ("b32", "b64", "u32", "u64", "s32", "s64", "f32", "f64")), vector_length(opcode)
    if opcode.space() != "cluster" or dtype.itemsize * length > 16:
        raise opcode.unsupported()

    def bind(operands: Operands) -> Effect:
        texts = operands.expect(3)
        destination, signal = operands.address(texts[0]), operands.address(texts[2])
        sources = operands.sources(texts[1], length, dtype)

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
                found = find(group, warp, *group.shared_address("cluster", barrier))
                deliver(group, warp, found, np.array(list(offsets.values())), values[list(offsets)], is_async=False)

        return run

    return effect(bind, synchronises=True)
