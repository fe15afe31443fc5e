"""Blackwell's MMA into tensor memory, and the copy that brings it block scales.

Shared-memory descriptors are wgmma's, with other codes for the swizzle. The instruction descriptor has these bits:

    4-5    the accumulator's type, or the first byte of B's scales     17-22  N / 8
    7-9    A's type, and 10-12 B's                                     23     scales are e8m0, not e4m3
    15     A is MN-major, and 16 B                                     24-28  M / 16
    29-30  the first byte of A's scales
"""

from typing import NamedTuple

import numpy as np

from ..errors import EmulationError
from ..lanes import Array
from ..machine import Block, Warpgroup
from ..operands import PRED, U32, U64, Address, Operands
from ..program import Effect
from ..tensor_memory import LANES, TensorMemory
from ..vector_clocks import Accessor, Entry
from .matrices import INPUTS, Matrix, numbers, scale_factors
from .table import Opcode, Rule, effect, family
from .tcgen05 import address_of, blocks_in, by_each_thread, cta_group

_FP8 = {0: "e4m3", 1: "e5m2"}
_TYPES = {"f16": {0: "f16", 1: "bf16"}, "tf32": {2: "tf32"}, "i8": {0: "u8", 1: "s8"}, "f8f6f4": _FP8}
_TYPES |= {"mxf8f6f4": _FP8, "mxf4": {1: "e2m1"}, "mxf4nvf4": {1: "e2m1"}}
"""By kind, what the descriptor's codes mean."""
_LANES = np.arange(LANES)[:, None]
_SPANS = {0: 0, 2: 128, 4: 64, 6: 32}
_UNMODELLED = 0x8000604F
"""Sparsity, saturation, negation, and reserved bits."""


def _matrix(descriptor: int) -> Matrix:
    span, has_base_offset = _SPANS.get(descriptor >> 61), descriptor >> 49 & 15
    if descriptor >> 46 & 7 != 1:
        raise EmulationError("invalid", "bits 46 to 48 of a `tcgen05` matrix descriptor must hold 1")
    if span is None or (span and has_base_offset):  # A base offset shifts the swizzle, so without one it is idle.
        raise EmulationError("unsupported", "a matrix descriptor with a base offset, or with 32-byte atoms")
    return Matrix.of(descriptor, span)


class _Product(NamedTuple):
    m: int
    n: int
    types: list[str]
    is_mn_major: list[bool]
    scale_bytes: list[int]
    scale_type: str


def _decoded(bits: int, kind: str, blocks: int, group_size: int) -> _Product:
    m, n, is_scaled = (bits >> 24 & 31) * 16, (bits >> 17 & 63) * 8, kind.startswith("mx")
    types = [_TYPES[kind].get(bits >> shift & 7, "") for shift in (7, 10)]
    is_mn_major, scale_type = [bool(bits >> shift & 1) for shift in (15, 16)], "e8m0" if bits >> 23 & 1 else "e4m3"
    has_other_sums = not is_scaled and bits >> 4 & 3 != 1 + (kind == "i8")
    if bits & _UNMODELLED or not all(types) or has_other_sums or (is_scaled and blocks > 1):
        raise EmulationError("unsupported", f"the instruction descriptor {bits:#x}, for kind::{kind}")
    rows = (128,) if is_scaled else (64 * blocks, 128 * blocks)
    if m not in rows or not 8 <= n <= 256 or n % (8 if m == 64 else 16):
        raise EmulationError("invalid", f"the hardware has no {m}x{n} product of kind::{kind} by {blocks} blocks")
    if (kind == "f16" and types[0] != types[1]) or (types[0] == "e2m1" and any(is_mn_major)):
        raise EmulationError("invalid", f"the hardware has no such product of {types[0]} and {types[1]}")
    if is_scaled and scale_type == "e4m3" and group_size != 16:
        raise EmulationError("invalid", "scales in e4m3 are for groups of 16")
    return _Product(m, n, types, is_mn_major, [bits >> 29 & 3, bits >> 4 & 3], scale_type)


def _from_shared(block: Block, descriptor: int, rows: int, product: _Product, side: int, who: Accessor) -> Array:
    matrix, name, is_mn_major = _matrix(descriptor), product.types[side], product.is_mn_major[side]
    if is_mn_major and (not matrix.span or INPUTS[name].itemsize == 4):
        raise EmulationError("unsupported", "an MN-major operand that is not swizzled, or is tf32")
    return matrix.load(block.shared, rows, name, is_mn_major, who)


def _accumulator_places(rows: int, columns: int, blocks: int) -> tuple[Array, Array]:
    """The lane and column of each element that one block holds."""
    row, column = np.ogrid[:rows, :columns]
    if rows == LANES:
        return row, column
    if blocks == 1:
        return row // 16 * 32 + row % 16, column
    return row + column // (columns // 2) * 64, column % (columns // 2)


def _scales(memory: TensorMemory, address: int, rows: int, who: Accessor) -> Array:
    """A word for each row, which every quarter of the lanes holds."""
    quarter, row = np.ogrid[:4, :rows]
    words = memory.read(address, quarter * 32 + row % 32, row // 32, who)
    if (words != words[0]).any():
        raise EmulationError("invalid", "the quarters of tensor memory hold different scales")
    first: Array = words[0]
    return first


@family("tcgen05.mma")
def multiply(opcode: Opcode) -> Rule:
    size, kind = blocks_in(opcode), opcode.choice([f"kind::{each}" for each in _TYPES]).removeprefix("kind::")
    group_size = 0
    if kind.startswith("mx"):
        opcode.require("block_scale")
        group_size = int(opcode.choice(("block32", *["block16"] * (kind == "mxf4nvf4")))[5:])
    dtype = np.int32 if kind == "i8" else np.float32

    def bind(operands: Operands) -> Effect:
        texts = operands.expect(7 if group_size else 5)
        d, scales = operands.address(texts[0]), list(map(operands.address, texts[4:-1]))
        a = operands.address(texts[1]) if texts[1][0] == "[" else operands.source(texts[1], U64)
        b, description = operands.source(texts[2], U64), operands.source(texts[3], U32)
        accumulates = operands.source(texts[-1], PRED)

        def run(group: Warpgroup, thread: int) -> None:
            registers, blocks = group.registers, [group.cluster.block(each.rank) for each in cta_group(group, size)]
            product = _decoded(registers[description].view(U32).item(thread), kind, size, group_size)
            address, rows = address_of(group, thread, d), product.m // size
            key = address, product.m, product.n, kind
            who, reader = group.tensor_order(thread >> 5).issue(Entry.TENSOR_MMA, group.site, thread, key)

            def operand(block: Block, source: Address | int, count: int, side: int) -> Array:
                if not isinstance(source, Address):
                    values = _from_shared(block, registers[source].view(U64).item(thread), count, product, side, reader)
                elif count == LANES and not product.is_mn_major[side]:
                    words = block.tensor_memory.read(address_of(group, thread, source), _LANES, np.arange(8), who)
                    values = numbers(words, product.types[side])
                else:
                    raise EmulationError("unsupported", "an A in tensor memory that is MN-major, or has 64 rows")
                if group_size:
                    words = _scales(block.tensor_memory, address_of(group, thread, scales[side]), count, who)
                    first, groups = product.scale_bytes[side], values.shape[1] // group_size
                    values = values * scale_factors(words, first, groups, product.scale_type).repeat(group_size, -1)
                return values

            right = np.concatenate([operand(block, b, product.n // size, 1) for block in blocks])
            places = _accumulator_places(rows, product.n, size)
            for block in blocks:
                total = operand(block, a, rows, 0) @ right.T
                if registers[accumulates][thread]:
                    total += block.tensor_memory.read(address, *places, who, recorded=False).view(dtype)
                total = total.astype(np.int64) if kind == "i8" else total
                block.tensor_memory.write(address, *places, total.astype(dtype).view(U32), who)

        return by_each_thread(run)

    return effect(bind)


@family("tcgen05.cp")
def copy(opcode: Opcode) -> Rule:
    """32 rows of 16 bytes go to four columns, in each quarter of the lanes."""
    opcode.require("cta_group::1", "32x128b", "warpx4")

    def bind(operands: Operands) -> Effect:
        texts = operands.expect(2)
        address, descriptor = operands.address(texts[0]), operands.source(texts[1], U64)

        def run(group: Warpgroup, thread: int) -> None:
            (block,), matrix = cta_group(group, 1), _matrix(group.registers[descriptor].view(U64).item(thread))
            if matrix.span:
                raise EmulationError("unsupported", "a `tcgen05.cp` from swizzled memory")
            who, reader = group.tensor_order(thread >> 5).issue(Entry.TENSOR_COPY, group.site, thread)
            words = block.shared.load(matrix.chunks(32, 0)[::2], 16, reader).view(U32).reshape(32, 4)
            places = _LANES, np.arange(4)
            block.tensor_memory.write(address_of(group, thread, address), *places, np.tile(words, (4, 1)), who)

        return by_each_thread(run)

    return effect(bind)
