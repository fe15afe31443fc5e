"""Warp-level MMA: `mma.sync` of 16 rows, 8 columns and 32 bytes of K.

With `g = lane // 4`, and K counted in 32-bit words of which a lane has word `t = lane % 4` of every four:

    A, register 2j + i      row g + 8i, word t + 4j
    B, register j           column g, word t + 4j
    C and D, register 2i + c    row g + 8i, column 2t + c

With `block_scale`, rows `g` and `g + 8` take their scales from lanes `4g` and `4g + 1`, and column `g` from lane `4g`.
The selectors name other bytes of that register, and other lanes of the quad.
"""

from collections.abc import Callable

import numpy as np

from ..errors import EmulationError
from ..lanes import WIDTH, Array, Lanes
from ..machine import Warpgroup
from ..operands import TYPES, U16, U32, DType, Operands
from ..program import Effect, assign
from .matrices import INPUTS, K_BYTES, numbers, scale_factors
from .synchronise import by_whole_warps
from .table import Opcode, Rule, effect, family
from .wgmma import KIND, from_registers, to_registers

_SCALED = {("mxf8f6f4", 1, "e8m0"), ("mxf4", 2, "e8m0"), ("mxf4nvf4", 2, "e8m0"), ("mxf4nvf4", 4, "e4m3")}
"""The kinds, each with the scales of a row and their type."""


@family("mma.sync")
def multiply(opcode: Opcode) -> Rule:
    opcode.require("aligned", "row", "col")
    k = int(opcode.choice(("m16n8k8", "m16n8k16", "m16n8k32", "m16n8k64"))[6:])
    if opcode.flag("block_scale"):
        return _scaled(opcode, k)
    result_name, a_name, b_name = opcode.choice(("f32", "s32")), opcode.choice(INPUTS), opcode.choice(INPUTS)
    opcode.require(result_name)
    kind = KIND.get(a_name, a_name)
    if kind != KIND.get(b_name, b_name) or (kind == "s8") != (result_name == "s32"):
        raise EmulationError("invalid", f"the hardware has no `{opcode.text}`")
    if k * INPUTS[a_name].itemsize != K_BYTES:
        raise opcode.unsupported()
    return effect(lambda operands: _product(operands, operands.expect(4), k, a_name, b_name, TYPES[result_name]))


def _scaled(opcode: Opcode, k: int) -> Rule:
    opcode.require("f32", "f32")
    kind = opcode.choice([f"kind::{each[0]}" for each in _SCALED]).removeprefix("kind::")
    count, name = int(opcode.choice([f"scale_vec::{n}X" for n in (1, 2, 4)])[-2]), opcode.choice(("ue8m0", "ue4m3"))[1:]
    a_name, b_name = (opcode.choice(("e4m3", "e5m2") if kind == "mxf8f6f4" else ("e2m1",)) for _ in "ab")
    if (kind, count, name) not in _SCALED or k != (32 if kind == "mxf8f6f4" else 64):
        raise EmulationError("invalid", f"the hardware has no `{opcode.text}`")

    def bind(operands: Operands) -> Effect:
        texts, row = operands.expect(8), np.arange(16)
        sources = [(operands.source(texts[at], U32), operands.sources(texts[at + 1], 2, U16)) for at in (4, 6)]

        def scales(group: Warpgroup, side: int) -> Array:
            words, selectors = sources[side]
            byte, lane = (group.registers[each].view(U16).item(0) for each in selectors)
            if lane >= 2 << side or byte >= 4:
                raise EmulationError("invalid", f"no scale has the selectors {byte} and {lane}")
            lanes = row[:8] * 4 + lane if side else row % 8 * 4 + 2 * lane + row // 8
            chosen = group.registers[words].view(U32).reshape(4, 32)[:, lanes]
            return scale_factors(chosen, byte, count, name).repeat(k // count, axis=-1)

        return _product(operands, texts, k, a_name, b_name, TYPES["f32"], scales)

    return effect(bind)


def _product(
    operands: Operands,
    texts: list[str],
    k: int,
    a_name: str,
    b_name: str,
    dtype: DType,
    scales: Callable[[Warpgroup, int], Array] | None = None,
) -> Effect:
    targets = operands.targets(texts[0], 4, U32)
    a, b = operands.sources(texts[1], 4, U32), operands.sources(texts[2], 2, U32)
    c = operands.sources(texts[3], 4, dtype)

    def run(group: Warpgroup, lanes: Lanes) -> None:
        registers = group.registers
        left = from_registers(group, a, a_name).reshape(4, 16, k)
        right = numbers(np.concatenate([registers[source].view(U32) for source in b]), b_name)
        right = right.reshape(2, 4, 8, k // 2).transpose(1, 0, 3, 2).reshape(4, k, 8)  # warp, K, column
        if scales:
            left, right = left * scales(group, 0), right * scales(group, 1).mT
        total = to_registers(left @ right, packed=False) + np.array([registers[each].view(dtype) for each in c])
        results = np.ascontiguousarray(total.astype(np.int64) if dtype.kind == "i" else total, dtype)
        assign(registers, targets, results.view(U32).reshape(4, WIDTH))

    return by_whole_warps("mma.sync", run)
