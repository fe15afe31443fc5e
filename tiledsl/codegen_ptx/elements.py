"""One element in an LLVM register, and runs of elements packed into the words that instructions move."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from tiledsl import semantics
from tiledsl.codegen_ptx.emitter import Emitter, Reg
from tiledsl.ir import dtypes
from tiledsl.ir.dtypes import DType
from tiledsl.ir.nodes import Number

_FLOATS = {dtypes.float32: "float", dtypes.float64: "double"}
HALF_TYPES = {dtypes.float16: "half", dtypes.bfloat16: "bfloat"}


def llvm_type(dtype: DType) -> str:
    """Floats narrower than 32 bits are held as their bits, and computed on as float32."""
    return _FLOATS.get(dtype) or f"i{dtype.bits}"


def constant(code: Emitter, value: Number, dtype: DType) -> Reg:
    if not dtype.is_float:
        return code.integer(int(value), llvm_type(dtype))
    rounded = semantics.as_array(value, dtype)
    if dtype in _FLOATS:
        return Reg(code, _FLOATS[dtype], "0x" + struct.pack(">d", float(rounded)).hex())
    return code.integer(int.from_bytes(rounded.tobytes(), "little"), llvm_type(dtype))


def to_bits(element: Reg) -> Reg:
    """The bits of an element as memory holds them, where a bool takes a byte."""
    return element.resize("i8") if element.ty == "i1" else element.bitcast(f"i{element.bits}")


def from_bits(bits: Reg, dtype: DType) -> Reg:
    return bits.differs(0) if dtype == dtypes.bool_ else bits.bitcast(llvm_type(dtype))


def word_types(count: int, dtype: DType) -> list[str]:
    """The registers that hold `count` neighbouring elements. PTX has none narrower than 16 bits."""
    bits = 8 * dtype.itemsize
    word = max(bits, min(32, count * bits))
    return [f"i{max(word, 16)}"] * (count * bits // word)


def access_suffix(count: int, dtype: DType) -> str:
    """The vector and type of a load or store of `count` elements."""
    words = word_types(count, dtype)
    return (f".v{len(words)}" if len(words) > 1 else "") + (
        ".u8" if count * dtype.itemsize == 1 else f".b{words[0][1:]}"
    )


def operand_list(first: int, count: int) -> str:
    names = ", ".join(f"${number}" for number in range(first, first + count))
    return f"{{{names}}}" if count > 1 else names


def pack(elements: Sequence[Reg], dtype: DType) -> list[Reg]:
    types = word_types(len(elements), dtype)
    each = len(elements) // len(types)
    return [_word(elements[n * each : (n + 1) * each], ty, dtype) for n, ty in enumerate(types)]


def _word(parts: Sequence[Reg], ty: str, dtype: DType) -> Reg:
    code = parts[0].code
    if len(parts) == 2 and dtype.bits == 16 and parts[0].origin and parts[1].origin:
        (low, low_half), (high, high_half) = parts[0].origin, parts[1].origin
        if low is high and (low_half, high_half) == (0, 1):
            return low
        if low_half is None and high_half is None and dtype.is_float:
            pair = code.pure("<2 x float>", f"insertelement <2 x float> poison, {low}, i32 0")
            pair = code.pure("<2 x float>", f"insertelement {pair}, {high}, i32 1")
            narrow = f"<2 x {HALF_TYPES[dtype]}>"
            return code.pure(narrow, f"fptrunc {pair} to {narrow}").bitcast(ty)
    bits = [to_bits(part) for part in parts]
    if len(bits) == 1 or all(part.number is not None for part in bits):
        return sum((part.resize(ty) << (n * part.bits) for n, part in enumerate(bits)), code.integer(0, ty))
    vector = Reg(code, f"<{len(bits)} x {bits[0].ty}>", "poison")
    for number, part in enumerate(bits):
        vector = code.pure(vector.ty, f"insertelement {vector}, {part}, i32 {number}")
    return vector.bitcast(ty)


def unpack(words: Sequence[Reg], count: int, dtype: DType) -> list[Reg]:
    each, ty, elements = count // len(words), f"i{8 * dtype.itemsize}", []
    for word in words:
        for number in range(each):
            if each == 1:
                bits = word.resize(ty)
            else:
                bits = word.code.pure(ty, f"extractelement {word.bitcast(f'<{each} x {ty}>')}, i32 {number}")
                bits.origin = (word, number)
            elements.append(from_bits(bits, dtype))
    return elements


def is_paired(count: int, dtype: DType) -> bool:
    return dtype.bits == 16 and count % 2 == 0


def compact(elements: list[Reg], dtype: DType) -> list[Reg]:
    """A tile's registers as control flow should carry them: two 16-bit elements to a hardware register."""
    return pack(elements, dtype) if is_paired(len(elements), dtype) else elements


def expand(words: list[Reg], count: int, dtype: DType) -> list[Reg]:
    return unpack(words, count, dtype) if is_paired(count, dtype) else words


def load(
    space: str, address: Reg, count: int, dtype: DType, when: Reg | None = None, fill: Sequence[Reg] = ()
) -> list[Reg]:
    """`count` neighbouring elements, or `fill` unless `when` holds."""
    types, code = word_types(count, dtype), address.code
    text = f"ld.{space}{access_suffix(count, dtype)} {operand_list(0, len(types))}, [${len(types)}];"
    if when is None or when.number == 1:
        return unpack(code.ptx(text, address, out=types), count, dtype)
    initial = pack(fill, dtype) if fill else [code.integer(0, ty) for ty in types]
    return unpack(code.ptx(text, address, tied=initial, when=when), count, dtype)


def store(space: str, address: Reg, elements: Sequence[Reg], dtype: DType, when: Reg | None = None) -> None:
    words = pack(elements, dtype)
    text = f"st.{space}{access_suffix(len(elements), dtype)} [$0], {operand_list(1, len(words))};"
    address.code.ptx(text, address, *words, when=when)


def shuffle(mode: str, element: Reg, lane: Reg | int) -> Reg:
    """`element` as another lane of the warp has it: `idx` names that lane, and `bfly` the bits in which it differs."""
    code, bits = element.code, element.bitcast(f"i{element.bits}")

    def word(value: Reg) -> Reg:
        return code.ptx(f"shfl.sync.{mode}.b32 $0, $1, $2, 31, -1;", value.resize("i32"), lane, out=["i32"])[0]

    moved = word(bits).resize(bits.ty)
    if element.bits == 64:
        moved |= word(bits >> 32).resize("i64") << 32
    return moved.bitcast(element.ty)
