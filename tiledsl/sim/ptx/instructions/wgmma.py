"""Warpgroup MMA: the wgmma instructions."""

import re
from collections.abc import Sequence

import numpy as np

from ..errors import EmulationError
from ..lanes import WIDTH, Array, Lanes
from ..machine import Warpgroup
from ..operands import PRED, TYPES, U32, U64, Operands, elements
from ..program import Effect, Step, assign
from ..vector_clocks import TICK, Accessor, Entry
from .matrices import INPUTS, Matrix, numbers
from .synchronise import by_whole_warpgroup
from .table import Opcode, Rule, effect, family

_ACCUMULATORS = {"f16": ("f32", "f16"), "bf16": ("f32",), "tf32": ("f32",), "e4m3": ("f32", "f16"), "s8": ("s32",)}
KIND = {"e5m2": "e4m3", "u8": "s8"}  # the types that may be mixed
_WARPS = np.arange(4)[:, None]


def _from_shared(
    group: Warpgroup, source: int, rows: int, name: str, mn_major: bool, who: Accessor, steps: int = 1
) -> Array:
    """The operand as rows x K."""
    descriptors = group.registers[source].view(U64)
    if (descriptors != descriptors[0]).any():
        raise EmulationError("invalid", "the threads of a warpgroup give different matrix descriptors")
    if (descriptor := descriptors.item(0)) >> 49 & 7:
        raise EmulationError("unsupported", "a matrix descriptor with a base offset")
    matrix = Matrix.of(descriptor, (0, 128, 64, 32)[descriptor >> 62])
    return matrix.load(group.block.shared, rows, name, mn_major, who, 32 * steps)


def _to_matrix(values: Array, per_register: int) -> Array:
    """From [register, thread, element], where register 2j + i has row lane // 4 + 8i of a warp's 16 rows."""
    return values.reshape(-1, 2, 4, 8, 4, per_register).transpose(2, 1, 3, 0, 4, 5).reshape(64, -1)


def from_registers(group: Warpgroup, sources: list[int], name: str) -> Array:
    raw = np.concatenate([group.registers[source].view(U32) for source in sources])
    return _to_matrix(values := numbers(raw, name), len(values) // len(raw))


def to_registers(matrix: Array, packed: bool) -> Array:
    """The accumulator as [register, thread]. A thread has two adjacent columns, in one register if they are packed."""
    split = matrix.reshape(4, 2, 8, -1, 4, 2)  # warp, half, row, 8 columns, lane of the quad, column
    if packed:
        return split.transpose(3, 1, 0, 2, 4, 5).reshape(-1, 2 * WIDTH)
    return split.transpose(3, 1, 5, 0, 2, 4).reshape(-1, WIDTH)


def _decompressed(left: Array, words: Array, selector: int) -> Array:
    """Of each four lanes, two hold 16 columns each: those of a warp's row `lane // 4`, and above them of 8 rows on."""
    halves = words.view("<u2").reshape(4, 8, 2, 2, 2)[:, :, selector].transpose(0, 3, 1, 2)
    places = (halves.reshape(-1, 1) >> np.arange(0, 16, 2) & 3).reshape(-1, 2)
    if (places[:, 0] == places[:, 1]).any():
        raise EmulationError("invalid", "a sparse wgmma's metadata puts two values in one column")
    dense = np.zeros((len(places), 4), left.dtype)
    np.put_along_axis(dense, places, left.reshape(-1, 2), axis=1)
    return dense.reshape(64, -1)


@family("wgmma.mma_async")
def multiply(opcode: Opcode) -> Rule:
    opcode.require("sync", "aligned")
    sparse = opcode.flag("sp")
    shape = opcode.choice([modifier for modifier in opcode.rest if re.fullmatch(r"m64n\d+k\d+", modifier)])
    n, k = map(int, shape[4:].split("k"))
    result_name, a_name, b_name = opcode.choice(("f32", "f16", "s32")), opcode.choice(INPUTS), opcode.choice(INPUTS)
    kind, dtype, packed = KIND.get(a_name, a_name), TYPES[result_name], result_name == "f16"
    integer, transposable = kind == "s8", INPUTS[a_name].itemsize == 2
    saturate = integer and opcode.flag("satfinite")
    if (
        kind != KIND.get(b_name, b_name)
        or result_name not in _ACCUMULATORS[kind]
        or k * INPUTS[a_name].itemsize != 32 * (1 + sparse)
        or (sparse and not transposable)
        or not 8 <= n <= 256
        or n % (16 if integer and n > 32 else 8)
    ):
        raise EmulationError("invalid", f"the hardware has no `{opcode.text}`")

    def rule(step: Step, operands: Operands) -> Sequence[Step]:
        in_registers = len(operands.texts) > 1 and operands.texts[1][0] == "{"
        texts = list(operands.expect(4 + 2 * sparse + 2 * (not integer) + transposable * (2 - in_registers)))
        metadata = [operands.source(texts.pop(3), U32)] if sparse else []
        if (selector := operands.integer(texts.pop(3)) if sparse else 0) not in (0, 1):
            raise EmulationError("invalid", "a sparse wgmma's selector must be 0 or 1")
        accumulator = operands.targets(texts[0], n // (4 if packed else 2), U32)
        a = operands.sources(texts[1], 4, U32) if in_registers else []
        a_descriptor = 0 if in_registers else operands.source(elements(texts[1])[0], U64)
        b_descriptor, accumulates = operands.source(texts[2], U64), operands.source(texts[3], PRED)
        flags = [operands.integer(text) for text in texts[4:]]
        if not set(flags[:2]) <= {1, -1} or not set(flags[2:]) <= {0, 1}:
            raise EmulationError("invalid", "a wgmma's scales must be 1 or -1, and its transposes 0 or 1")
        negated = not integer and flags[0] != flags[1]
        a_mn_major, b_mn_major = len(flags) == 4 and flags[2] == 1, transposable and flags[-1] == 1

        def run(group: Warpgroup, lanes: Lanes) -> None:
            registers, in_flight = group.registers, group.in_flight
            in_flight.issue(registers, accumulator, a + metadata, f"{shape}.{result_name}", group.site)
            who = group.async_accessor(_WARPS, Entry.WGMMA, (in_flight.committed + 1) * TICK)
            if in_registers:
                left = from_registers(group, a, a_name)
            else:
                left = _from_shared(group, a_descriptor, 64, a_name, a_mn_major, who)
            right = _from_shared(group, b_descriptor, n, b_name, b_mn_major, who, 1 + sparse)
            product = (_decompressed(left, registers[metadata[0]].view(U32), selector) if sparse else left) @ right.T
            total = to_registers(-product if negated else product, packed)
            keep = registers[accumulates]
            if keep.any():
                if not keep.all():
                    raise EmulationError("invalid", "the threads of a warpgroup disagree on whether to accumulate")
                total = total + np.array([registers[register].view(dtype) for register in accumulator])
            if integer:
                total = (total.clip(-(2**31), 2**31 - 1) if saturate else total).astype(np.int64)
            results = list(np.ascontiguousarray(total, dtype).view(U32))
            assign(registers, accumulator, results)
            in_flight.produced(results)

        # `issue` has its own rules for the registers that other wgmmas hold.
        step.effect, step.reads, step.writes = by_whole_warpgroup(run), [], []
        return (step,)

    return rule


@family("wgmma.fence", "wgmma.commit_group", "wgmma.wait_group")
def order(opcode: Opcode) -> Rule:
    """A wait tells each warp only that its own rows of the wgmma are done."""
    opcode.require("sync", "aligned")
    action = opcode.name.removeprefix("wgmma.")

    def bind(operands: Operands) -> Effect:
        pending = sum(map(operands.integer, operands.expect(action == "wait_group")))

        def run(group: Warpgroup, lanes: Lanes) -> None:
            in_flight = group.in_flight
            if action == "fence":
                in_flight.fence(group.registers)
            elif action == "commit_group":
                in_flight.committed += 1
            else:
                in_flight.wait(pending)
                for warp in range(4):
                    group.clocks.advance(group.first_warp + warp, Entry.WGMMA, (in_flight.committed - pending) * TICK)

        return by_whole_warpgroup(run)

    return effect(bind)
