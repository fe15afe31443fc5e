"""Warp-level MMA: `mma.sync` of 16 rows, 8 columns and 32 bytes of K.

With `g = lane // 4`, and K counted in 32-bit words of which a lane has word `t = lane % 4` of every four:

    A, register 2j + i      row g + 8i, word t + 4j
    B, register j           column g, word t + 4j
    C and D, register 2i + c    row g + 8i, column 2t + c
"""

import numpy as np

from ..errors import EmulationError
from ..lanes import WIDTH, Lanes
from ..machine import Warpgroup
from ..operands import TYPES, U32, Operands
from ..program import Effect, assign
from .synchronise import by_whole_warps
from .table import Opcode, Rule, effect, family
from .wgmma import INPUTS, KIND, from_registers, numbers, to_registers


@family("mma.sync")
def multiply(opcode: Opcode) -> Rule:
    opcode.require("aligned", "row", "col")
    k = int(opcode.choice(("m16n8k8", "m16n8k16", "m16n8k32"))[6:])
    result_name, a_name, b_name = opcode.choice(("f32", "s32")), opcode.choice(INPUTS), opcode.choice(INPUTS)
    opcode.require(result_name)
    kind, dtype = KIND.get(a_name, a_name), TYPES[result_name]
    if kind != KIND.get(b_name, b_name) or (kind == "s8") != (result_name == "s32"):
        raise EmulationError("invalid", f"the hardware has no `{opcode.text}`")
    if k * INPUTS[a_name].itemsize != 32:
        raise opcode.unsupported()

    def bind(operands: Operands) -> Effect:
        texts = operands.expect(4)
        targets = operands.targets(texts[0], 4, U32)
        a, b = operands.sources(texts[1], 4, U32), operands.sources(texts[2], 2, U32)
        c = operands.sources(texts[3], 4, dtype)

        def run(group: Warpgroup, lanes: Lanes) -> None:
            registers = group.registers
            left = from_registers(group, a, a_name).reshape(4, 16, k)
            right = numbers(np.concatenate([registers[source].view(U32) for source in b]), b_name)
            right = right.reshape(2, 4, 8, k // 2).transpose(1, 0, 3, 2).reshape(4, k, 8)  # warp, K, column
            total = to_registers(left @ right, packed=False) + np.array([registers[each].view(dtype) for each in c])
            results = np.ascontiguousarray(total.astype(np.int64) if kind == "s8" else total, dtype)
            assign(registers, targets, results.view(U32).reshape(4, WIDTH))

        return by_whole_warps(opcode.name, run)

    return effect(bind)
