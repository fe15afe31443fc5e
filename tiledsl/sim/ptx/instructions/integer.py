"""Integer arithmetic, logic and bit fields."""

from collections.abc import Callable

import numpy as np

from ..lanes import Array
from ..operands import PRED, S32, TYPES, U32, U64, UNSIGNED, DType, Operands
from ..program import Compute, Registers
from .table import BITS, INTEGERS, REDUCTIONS, Opcode, Rule, computed, dtype_of, family, on_halves, pure

_WORDS = ("u32", "s32", "u64", "s64")


def _unsigned(x: Array) -> Array:
    return x.view(UNSIGNED[x.itemsize])


def _doubled(dtype: DType) -> DType:
    return np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")


def _high_product(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        high: Array = a.astype(_doubled(a.dtype)) * b >> 8 * a.itemsize
        return high.astype(a.dtype)
    x, y, low = _unsigned(a), _unsigned(b), 0xFFFFFFFF
    first = (x >> 32) * (y & low) + ((x & low) * (y & low) >> 32)
    second = (x & low) * (y >> 32) + (first & low)
    unsigned = (x >> 32) * (y >> 32) + (first >> 32) + (second >> 32)
    corrected: Array = unsigned - (a < 0) * y - (b < 0) * x
    return corrected.view(a.dtype)


def _with_carry(opcode: Opcode, dtype: DType, count: int, first: Callable[..., Array]) -> Rule:
    """`first(all operands but the last)`, plus or minus the last, through the carry flag."""
    carry_in, carry_out, subtract = opcode.name.endswith("c"), opcode.flag("cc"), opcode.name.startswith("sub")

    def bind(operands: Operands) -> Compute:
        texts = operands.expect(count + 1)
        inputs = [operands.source(text, dtype) for text in texts[1:]]
        target, flag = operands.target(texts[0], dtype), operands.target("%carry", U32)

        def compute(registers: Registers) -> None:
            *others, last = (registers[source].view(dtype) for source in inputs)
            a, b = _unsigned(first(*others)), _unsigned(last)
            carry = (registers[flag] & carry_in).astype(a.dtype)
            partial = a - b if subtract else a + b
            total = registers[target] = partial - carry if subtract else partial + carry
            if carry_out:
                wrapped = (a < b) | (partial < carry) if subtract else (partial < a) | (total < partial)
                registers[flag] = wrapped.astype(np.uint32)

        return compute

    return computed(bind)


def _on_halves(function: Callable[..., Array], name: str) -> Rule:
    return pure(on_halves(function, TYPES[name.removesuffix("x2")], U32), U32, U32, U32)


@family("add", "sub", "addc", "subc", floating=False)
def add(opcode: Opcode) -> Rule:
    function = np.add if opcode.name.startswith("add") else np.subtract
    if halves := opcode.option("u16x2", "s16x2"):
        return _on_halves(function, halves)
    dtype = dtype_of(opcode, INTEGERS)
    if opcode.name.endswith("c") or "cc" in opcode.rest:
        return _with_carry(opcode, dtype, 2, lambda a: a)
    if dtype is S32 and opcode.flag("sat"):
        return pure(lambda a, b: function(a.astype(np.int64), b).clip(-(2**31), 2**31 - 1).astype(S32), S32, S32, S32)
    return pure(function, dtype, dtype, dtype)


@family("mul", "mad", "madc", floating=False)
def multiply(opcode: Opcode) -> Rule:
    part, dtype = opcode.choice(("lo", "hi", "wide")), dtype_of(opcode, INTEGERS)
    if part == "wide" and dtype.itemsize == 8:
        raise opcode.unsupported()
    result = _doubled(dtype) if part == "wide" else dtype
    products: dict[str, Callable[[Array, Array], Array]] = {
        "lo": np.multiply,
        "hi": _high_product,
        "wide": lambda a, b: a.astype(result) * b,
    }
    product = products[part]
    if opcode.name == "mul":
        return pure(product, result, dtype, dtype)
    if opcode.name == "madc" or "cc" in opcode.rest:
        return _with_carry(opcode, dtype, 3, product)
    return pure(lambda a, b, c: product(a, b) + c, result, dtype, dtype, result)


@family("div", "rem", floating=False)
def divide(opcode: Opcode) -> Rule:
    """Division truncates. PTX leaves the result for a zero divisor open; here it is all ones."""
    dtype, remainder = dtype_of(opcode, INTEGERS), opcode.name == "rem"

    def compute(a: Array, b: Array) -> Array:
        rest = np.fmod(a, b)
        return np.where(b == 0, ~b, rest if remainder else (a - rest) // b)

    return pure(compute, dtype, dtype, dtype)


@family("min", "max", floating=False)
def extremum(opcode: Opcode) -> Rule:
    plain = REDUCTIONS[opcode.name]
    function: Callable[..., Array] = (lambda a, b: np.maximum(plain(a, b), 0)) if opcode.flag("relu") else plain
    if halves := opcode.option("u16x2", "s16x2"):
        return _on_halves(function, halves)
    dtype = dtype_of(opcode, INTEGERS)
    return pure(function, dtype, dtype, dtype)


@family("abs", "neg", floating=False)
def sign(opcode: Opcode) -> Rule:
    dtype = dtype_of(opcode, ("s16", "s32", "s64"))
    return pure(np.abs if opcode.name == "abs" else np.negative, dtype, dtype)


@family("and", "or", "xor")
def logic(opcode: Opcode) -> Rule:
    dtype = dtype_of(opcode, BITS, ["pred"])
    return pure(REDUCTIONS[opcode.name], dtype, dtype, dtype)


@family("not", "cnot")
def invert(opcode: Opcode) -> Rule:
    dtype = dtype_of(opcode, BITS, ["pred"])
    return pure(np.invert if opcode.name == "not" else lambda a: (a == 0).astype(dtype), dtype, dtype)


@family("lop3")
def lookup_logic(opcode: Opcode) -> Rule:
    opcode.require("b32")

    def compute(a: Array, b: Array, c: Array, table: Array) -> Array:
        result = np.zeros_like(a)
        for row in range(8):
            if table[0] >> row & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return pure(compute, U32, U32, U32, U32, U32)


@family("shl", "shr")
def shift(opcode: Opcode) -> Rule:
    """NumPy agrees with PTX that a shift by the width or more leaves only the sign."""
    dtype = dtype_of(opcode, BITS, INTEGERS)
    function = np.left_shift if opcode.name == "shl" else np.right_shift
    if dtype is U32:
        return pure(function, U32, U32, U32)
    return pure(lambda a, count: function(a, np.minimum(count, 64).astype(dtype)), dtype, dtype, U32)


def _bit_count(opcode: Opcode) -> Callable[[Array], Array]:
    """What becomes of a count of bits that is too large for a word."""
    return (lambda n: np.minimum(n, 32)) if opcode.choice(("clamp", "wrap")) == "clamp" else (lambda n: n & 31)


@family("shf")
def funnel_shift(opcode: Opcode) -> Rule:
    left, limit = opcode.choice("lr") == "l", _bit_count(opcode)
    opcode.require("b32")

    def compute(low: Array, high: Array, count: Array) -> Array:
        pair, count = high.astype(U64) << 32 | low, limit(count)
        shifted: Array = pair << count >> 32 if left else pair >> count
        return shifted.astype(U32)

    return pure(compute, U32, U32, U32, U32)


def _low_bits(count: Array, dtype: DType) -> Array:
    """A mask of `count` bits, for any count from 0 to 255."""
    return ~(~np.zeros(count.shape, UNSIGNED[dtype.itemsize]) << count)


@family("bfe")
def extract_field(opcode: Opcode) -> Rule:
    dtype = dtype_of(opcode, _WORDS)

    def compute(a: Array, start: Array, length: Array) -> Array:
        start, length = start & 255, length & 255
        mask = _low_bits(length, dtype).view(dtype)
        field: Array = a >> start.astype(dtype) & mask
        if dtype.kind == "u":
            return field
        negative = (a >> (start + length - 1).astype(dtype) & 1 != 0) & (length != 0)
        return np.where(negative, field | ~mask, field)

    return pure(compute, dtype, dtype, U32, U32)


@family("bfi")
def insert_field(opcode: Opcode) -> Rule:
    dtype = dtype_of(opcode, ("b32", "b64"))

    def compute(field: Array, base: Array, start: Array, length: Array) -> Array:
        mask = _low_bits(length & 255, dtype) << (start & 255)
        result: Array = base & ~mask | field << (start & 255) & mask
        return result

    return pure(compute, dtype, dtype, dtype, U32, U32)


def _bit_length(a: Array) -> Array:
    for distance in (1, 2, 4, 8, 16, 32):
        a = a | a >> distance
    length: Array = np.bitwise_count(a).astype(U32)
    return length


@family("popc", "clz", "brev")
def count_bits(opcode: Opcode) -> Rule:
    dtype = dtype_of(opcode, ("b32", "b64"))
    if opcode.name == "popc":
        return pure(lambda a: np.bitwise_count(a).astype(U32), U32, dtype)
    if opcode.name == "clz":
        return pure(lambda a: 8 * dtype.itemsize - _bit_length(a), U32, dtype)
    return pure(
        lambda a: np.packbits(np.unpackbits(a.byteswap().view("u1")), bitorder="little").view(dtype), dtype, dtype
    )


@family("bfind")
def find_bit(opcode: Opcode) -> Rule:
    as_shift, dtype = opcode.flag("shiftamt"), dtype_of(opcode, _WORDS)

    def compute(a: Array) -> Array:
        length = _bit_length(_unsigned(np.where(a < 0, ~a, a)))
        return np.where(as_shift & (length != 0), 8 * dtype.itemsize - length, length - 1)

    return pure(compute, U32, dtype)


@family("szext")
def extend(opcode: Opcode) -> Rule:
    limit, dtype = _bit_count(opcode), dtype_of(opcode, ("u32", "s32"))

    def compute(a: Array, count: Array) -> Array:
        spare = (32 - limit(count)).astype(dtype)
        result: Array = a << spare >> spare
        return result

    return pure(compute, dtype, dtype, U32)


@family("bmsk")
def bit_mask(opcode: Opcode) -> Rule:
    limit, dtype = _bit_count(opcode), dtype_of(opcode, ["b32"])
    return pure(lambda start, length: _low_bits(limit(length), U32) << limit(start), dtype, U32, U32)


@family("prmt")
def permute_bytes(opcode: Opcode) -> Rule:
    """Each nibble of the selector picks one of eight bytes; its top bit asks for that byte's sign instead."""
    opcode.require("b32")
    nibbles = np.arange(0, 16, 4, dtype=U32)

    def compute(a: Array, b: Array, selector: Array) -> Array:
        choice = selector[:, None] >> nibbles
        picked = ((b.astype(U64) << 32 | a)[:, None] >> (choice & 7) * 8).astype(np.int8)
        result: Array = np.where(choice & 8, picked >> 7, picked)
        return result.view(U32).ravel()

    return pure(compute, U32, U32, U32, U32)


@family("dp4a")
def dot_bytes(opcode: Opcode) -> Rule:
    left, right = (f"{dtype_of(opcode, ('u32', 's32')).kind}1" for _ in range(2))
    return pure(
        lambda a, b, c: (a.view(left).astype(S32) * b.view(right)).reshape(-1, 4).sum(1, S32) + c, S32, S32, S32, S32
    )


@family("sad")
def absolute_difference(opcode: Opcode) -> Rule:
    dtype = dtype_of(opcode, INTEGERS)
    return pure(lambda a, b, c: np.where(a < b, b - a, a - b) + c, dtype, dtype, dtype, dtype)


@family("selp")
def select(opcode: Opcode) -> Rule:
    dtype = dtype_of(opcode, BITS, INTEGERS, ("f32", "f64"))

    def choose(a: Array, b: Array, condition: Array) -> Array:
        return np.where(condition, a, b)

    return pure(choose, dtype, dtype, dtype, PRED)
