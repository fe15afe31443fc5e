"""Moves between registers, and conversions between kinds of address."""

from collections.abc import Sequence

import numpy as np

from ..errors import EmulationError
from ..lanes import WIDTH, Lanes, deinterleaved, interleaved
from ..machine import Warpgroup
from ..operands import PRED, U32, U64, UNSIGNED, DType, Operands, elements
from ..program import Compute, Effect, Registers, Step, assign
from ..spaces import RANK_SHIFT, WINDOW_SHIFT, WINDOWS
from .table import BITS, INTEGERS, Opcode, Rule, apply, dtype_of, family, pure

_TIMERS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")
_TIME_BETWEEN_READINGS = 1000


@family("mov")
def move(opcode: Opcode) -> Rule:
    dtype = dtype_of(opcode, BITS, INTEGERS, ("f32", "f64", "pred"))

    def rule(step: Step, operands: Operands) -> Sequence[Step]:
        to, text = operands.expect(2)
        if text in _TIMERS:
            step.effect = _read_timer(operands.target(to, dtype), dtype)
        elif to[0] == "{":
            step.compute = _unpack(operands, elements(to), text, dtype)
        elif text[0] == "{":
            step.compute = _pack(operands, to, elements(text), dtype)
        else:
            is_copy = step.is_copy = operands.is_register(text)
            source, target = operands.source(text, dtype), operands.target(to, dtype)

            def compute(registers: Registers) -> None:
                # The check for wgmma.fence tells a copy from a new value by the array's identity.
                registers[target] = registers[source] if is_copy else registers[source].view()

            step.compute = compute
        return (step,)

    return rule


def _read_timer(target: int, dtype: DType) -> Effect:
    def read(group: Warpgroup, lanes: Lanes) -> None:
        group.launch.time += _TIME_BETWEEN_READINGS
        group.registers[target] = np.full(WIDTH, group.launch.time).astype(dtype)

    return read


def _part(dtype: DType, count: int) -> DType:
    if count not in (1, 2, 4) or count > dtype.itemsize:
        raise EmulationError("invalid", f"{8 * dtype.itemsize} bits cannot be moved as {count} parts")
    return UNSIGNED[dtype.itemsize // count]


def _unpack(operands: Operands, texts: list[str], text: str, dtype: DType) -> Compute:
    part, source = _part(dtype, len(texts)), operands.source(text, dtype)
    targets = [operands.target(text, part) for text in texts]
    return lambda registers: assign(registers, targets, deinterleaved(registers[source].view(part)))


def _pack(operands: Operands, to: str, texts: list[str], dtype: DType) -> Compute:
    part, target = _part(dtype, len(texts)), operands.target(to, dtype)
    sources = [operands.source(text, part) for text in texts]
    return apply(lambda *parts: interleaved(parts).view(dtype), target, sources, [part] * len(sources))


def _window(opcode: Opcode) -> int:
    space = opcode.space()
    if space == "generic":
        raise opcode.unsupported()
    return WINDOWS["shared" if space == "cluster" else space]


@family("cvta", "cvta.to")
def convert_address(opcode: Opcode) -> Rule:
    base = _window(opcode) << WINDOW_SHIFT
    opcode.require("u64")
    return pure((lambda a: a + base) if opcode.name == "cvta" else (lambda a: a - base), U64, U64)


@family("isspacep")
def in_space(opcode: Opcode) -> Rule:
    window = _window(opcode)
    return pure(lambda a: a >> WINDOW_SHIFT == window, PRED, U64)


@family("mapa")
def map_address(opcode: Opcode) -> Rule:
    opcode.flag("shared::cluster")
    dtype = dtype_of(opcode, ("u32", "u64"))
    others = ~dtype.type(0xFF << RANK_SHIFT)
    return pure(lambda a, rank: a & others | (np.minimum(rank, 255) << RANK_SHIFT).astype(dtype), dtype, dtype, U32)
