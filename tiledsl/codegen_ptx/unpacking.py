"""Small integers and e2m1 to 16-bit floats, two at a time and without a conversion instruction.

The bfloat16 with the bits `0x4300 | n` is `128 + n` for `n` below 128, and the float16 `0x6400 | n` is `1024 + n`. So
a pair takes a bitwise operation and a subtraction. If the integers are bit fields, their masks join that operation:
two nibbles that lie 16 bits apart in one word become `(word >> shift) & 0x000f000f | 0x43004300`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tiledsl import semantics
from tiledsl.codegen_ptx import arithmetic, elements
from tiledsl.codegen_ptx.emitter import Reg
from tiledsl.ir import dtypes
from tiledsl.ir.dtypes import DType
from tiledsl.passes.analysis.ranges import Range

_BASES = {dtypes.bfloat16: 128, dtypes.float16: 1024}
"""The power of two from which a type counts in steps of one."""
_AND_THEN_OR = 0xEA


def to_floats(integers: Sequence[Reg], known: Range, offset: float, dtype: DType) -> list[Reg] | None:
    """Each integer as a float, minus `offset`; or None if that cannot be done in this way."""
    code, signed = integers[0].code, known.low < 0
    bits = max(known.high, ~known.low).bit_length() + signed
    # Flipping the sign bit of a signed field adds half of its range.
    base, half = _BASES.get(dtype, 0), (1 << bits) // 2 * signed
    total = base + half + offset
    if 1 << bits > base or len(integers) % 2 or float(semantics.as_array(total, dtype)) - base - half != offset:
        return None
    pattern, words = elements.pack([elements.constant(code, base, dtype)] * 2, dtype)[0], []
    for pair in zip(integers[::2], integers[1::2], strict=True):
        word = pattern
        for (source, shift), mask in _masks(pair, (1 << bits) - 1).items():
            moved = source >> shift if shift >= 0 else source << -shift
            (word,) = code.ptx(f"lop3.b32 $0, $1, {mask}, $2, {_AND_THEN_OR};", moved, word, out=["i32"], pure=True)
        words.append(word ^ half * 0x10001)
    subtracted = [elements.constant(code, total, dtype)] * len(integers)
    return arithmetic.in_pairs("sub", elements.unpack(words, len(integers), dtype), subtracted, dtype=dtype)


def from_e2m1(nibbles: Sequence[Reg], dtype: DType) -> list[Reg]:
    """With its sign on top and its other bits at the exponent's low end, one is too small by the difference in bias.

    In bfloat16 the two places are far enough apart for one multiplication to shift to both.
    """
    code, words, (lowest, bias) = nibbles[0].code, [], (6, 127) if dtype == dtypes.bfloat16 else (9, 15)
    for pair in zip(nibbles[::2], nibbles[1::2], strict=True):
        masks = _masks(pair, 15)
        spare = 4 * all(shift % 8 == 4 and shift > 0 for _, shift in masks)  # That shift joins the later ones.
        both = code.integer(0)
        for (source, shift), mask in masks.items():
            both |= (source >> shift - spare if shift >= 0 else source << -shift) & mask << spare
        if dtype == dtypes.bfloat16:
            (moved,) = code.ptx(f"mul.lo.u32 $0, $1, {(1 << lowest | 1 << 12) >> spare};", both, out=["i32"], pure=True)
            words.append(moved & (7 << lowest | 1 << 15) * 0x10001)
        else:
            words.append(both << lowest - spare & (7 << lowest) * 0x10001 | both << 12 - spare & 0x80008000)
    factors = [elements.constant(code, 2.0 ** (bias - 1), dtype)] * len(nibbles)
    return arithmetic.in_pairs("mul", elements.unpack(words, len(nibbles), dtype), factors, dtype=dtype)


def _masks(pair: tuple[Reg, Reg], wanted: int) -> dict[tuple[Reg, int], int]:
    """By word and shift, the masks that leave the `wanted` bits of a pair in the two halves of a word."""
    masks: dict[tuple[Reg, int], int] = defaultdict(int)
    for place, integer in zip((0, 16), pair, strict=True):
        for source, shift, mask in _fields(integer, wanted):
            masks[source, shift - place] |= mask << place
    return masks


def _fields(x: Reg, wanted: int) -> Iterator[tuple[Reg, int, int]]:
    """The `wanted` bits of `x`, as the union of some `(word >> shift) & mask`. A negative shift goes left."""
    name, operands = x.made or ("", ())
    number, wanted = operands[-1].number if operands else None, wanted & (1 << x.bits) - 1
    if not wanted:
        return
    if name == "or":
        yield from (field for operand in operands for field in _fields(operand, wanted))
    elif name == "and" and number is not None:
        yield from _fields(operands[0], wanted & number)
    elif name in ("trunc", "zext") or (name == "sext" and not wanted >> operands[0].bits):
        yield from _fields(operands[0], wanted)
    elif name == "shl" and number is not None:
        yield from ((word, s - number, mask << number) for word, s, mask in _fields(operands[0], wanted >> number))
    elif number is not None and (name == "lshr" or (name == "ashr" and not wanted << number >> x.bits)):
        yield from ((word, s + number, mask >> number) for word, s, mask in _fields(operands[0], wanted << number))
    elif x.origin and x.origin[1] is not None and x.origin[0].ty == "i32":
        yield x.origin[0], x.origin[1] * x.bits, wanted
    else:
        skipped = max(wanted.bit_length() - 32, 0)
        yield (x >> skipped).resize("i32"), -skipped, wanted
