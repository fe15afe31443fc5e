"""Names and literals to numbered registers.

Literals, special registers and the addresses of variables all get a register of their own, so that an instruction has
only one kind of operand to deal with.
"""

import re
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from .errors import EmulationError
from .lanes import WIDTH, Array, Lanes
from .parser import Label, split_operands
from .program import Registers, Symbol

DType = np.dtype[Any]

TYPES: dict[str, DType] = {
    **{f"{kind}{bits}": np.dtype(f"u{bits // 8}") for kind in "bu" for bits in (8, 16, 32, 64)},
    **{f"s{bits}": np.dtype(f"i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"f{bits // 8}") for bits in (16, 32, 64)},
    **dict.fromkeys(("f16x2", "bf16x2", "tf32", "u16x2", "s16x2"), np.dtype("u4")),
    **dict.fromkeys(("e4m3x2", "e5m2x2"), np.dtype("u2")),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "pred": np.dtype(bool),
}
PRED, U16, U32, S32, U64, S64 = (TYPES[name] for name in ("pred", "u16", "u32", "s32", "u64", "s64"))
B128 = TYPES["b128"] = np.dtype("V16")
UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}

# What a register holds before it is written. It is no valid address, and far from any small number.
_UNDEFINED = {
    size: np.full(WIDTH * size, 0xCD, np.uint8).view(dtype) for size, dtype in (UNSIGNED | {16: B128}).items()
}
_SPECIAL = re.compile(
    r"%(n?(tid|ctaid|clusterid)\.[xyz]|cluster_n?ctaid\.[xyz]|cluster_n?ctarank|laneid|n?warpid|n?smid"
    r"|lanemask_(eq|le|lt|ge|gt)|dynamic_smem_size)"
)
_DISPLACED = re.compile(r"([^+-]+)\+?(-?\w+)?")


def parse_literal(text: str, dtype: DType) -> int | None:
    """The bits of a literal as a value of `dtype`; None if the text is no literal."""
    value: float
    try:
        if text[:2] in ("0f", "0F", "0d", "0D"):
            raw = bytes.fromhex(text[2:])
            if len(raw) == dtype.itemsize:
                return int(text[2:], 16)
            value = struct.unpack(">f" if len(raw) == 4 else ">d", raw)[0]
        elif "." in text:
            value = float(text)
        else:
            digits = text.removesuffix("U")
            value = int(digits, 8 if re.fullmatch(r"-?0\d+", digits) else 0)
            if dtype.kind == "b":
                return int(value != 0)
            if dtype.kind != "f" or dtype.itemsize == 2:
                return value % (1 << 8 * dtype.itemsize)
    except (ValueError, struct.error):
        return None
    if dtype.itemsize < 4:
        return None
    return int(np.array(value, f"f{dtype.itemsize}").view(UNSIGNED[dtype.itemsize]))


class RegisterFile:
    """The registers of a kernel while it is being decoded, and the names now in scope."""

    def __init__(self) -> None:
        self.values: Registers = []
        self.widths: list[int] = []  # in bytes; 0 for a predicate
        self.names: dict[str, int | Symbol | Label] = {}
        self.specials: dict[str, int] = {}
        self.addresses: dict[tuple[str, int, int], int] = {}
        self._literals: dict[tuple[str, DType], int] = {}
        self.names["%carry"] = self.allocate(4)

    def allocate(self, width: int, count: int = 1) -> int:
        self.values += [_UNDEFINED[width] if width else np.zeros(WIDTH, bool)] * count
        self.widths += [width] * count
        return len(self.values) - count

    def constant(self, text: str, dtype: DType) -> int:
        """A register for an operand that is not one."""
        if (text, dtype) in self._literals:
            return self._literals[text, dtype]
        width = width_of(dtype)
        bits = parse_literal("32" if text == "WARP_SZ" else text, dtype)
        if bits is not None:
            register = self._literals[text, dtype] = self.allocate(width)
            self.values[register] = np.full(WIDTH, bits, UNSIGNED.get(width, PRED))
            return register
        if _SPECIAL.fullmatch(text):
            if text not in self.specials:
                self.specials[text] = self.allocate(4)
            return self.specials[text]
        name, offset = displaced(text)
        symbol = self.names.get(name)
        if not isinstance(symbol, Symbol) or width < 4:
            raise EmulationError("invalid", f"`{text}` is no declared register, variable or literal of this type")
        key = symbol.space, symbol.offset + offset, width
        if key not in self.addresses:
            self.addresses[key] = self.allocate(width)
        return self.addresses[key]


def width_of(dtype: DType) -> int:
    return 0 if dtype is PRED else dtype.itemsize


def displaced(text: str) -> tuple[str, int]:
    """`"base+-8"` gives `("base", -8)`."""
    match = _DISPLACED.fullmatch(text)
    try:
        return (match[1], int(match[2] or "0", 0)) if match else (text, 0)
    except ValueError:
        raise EmulationError("invalid", f"cannot parse the address `{text}`") from None


def elements(text: str) -> list[str]:
    """The members of a vector operand, or a scalar operand alone."""
    return text[1:-1].split(",") if text[0] == "{" else [text]


def _vector(text: str, length: int) -> list[str]:
    texts = elements(text)
    if len(texts) != length:
        raise EmulationError("invalid", f"`{text}` must have {length} elements")
    return texts


class Address(NamedTuple):
    base: int
    dtype: DType
    offset: int
    space: str | None  # the variable's, where the base is one

    def of(self, registers: Registers, lanes: Lanes) -> Array:
        base = registers[self.base].view(self.dtype)[lanes.index]
        if self.dtype is S64:
            return base + self.offset if self.offset else base
        return (base + np.uint32(self.offset & 0xFFFFFFFF)).astype(np.int64)


@dataclass(slots=True)
class Operands:
    """The operands of one instruction. It notes which registers the instruction reads and writes."""

    file: RegisterFile
    texts: list[str]
    reads: list[int]
    writes: list[int]

    def expect(self, *counts: int) -> list[str]:
        if len(self.texts) not in counts:
            raise EmulationError("invalid", f"expected {' or '.join(map(str, counts))} operands, not {len(self.texts)}")
        return self.texts

    def is_register(self, text: str) -> bool:
        return isinstance(self.file.names.get(text), int)

    def is_predicate(self, text: str) -> bool:
        register = self.file.names.get(text)
        return isinstance(register, int) and self.width(register) == 0

    def source(self, text: str, dtype: DType, *, wider: bool = False) -> int:
        """`wider` allows a register wider than the type, as ld, st and cvt do."""
        register = self.file.names.get(text)
        if isinstance(register, int):
            self.reads.append(register)
        else:
            register = self.file.constant(text, dtype)
        self._check_width(text, register, dtype, wider)
        return register

    def target(self, text: str, dtype: DType, *, wider: bool = False) -> int:
        register = self.file.allocate(width_of(dtype)) if text == "_" else self.file.names.get(text)
        if not isinstance(register, int):
            raise EmulationError("invalid", f"`{text}` is no declared register")
        self._check_width(text, register, dtype, wider)
        self.writes.append(register)
        return register

    def sources(self, text: str, length: int, dtype: DType, *, wider: bool = False) -> list[int]:
        """The registers of a vector operand."""
        return [self.source(part, dtype, wider=wider) for part in _vector(text, length)]

    def targets(self, text: str, length: int, dtype: DType, *, wider: bool = False) -> list[int]:
        return [self.target(part, dtype, wider=wider) for part in _vector(text, length)]

    def width(self, register: int) -> int:
        return self.file.widths[register]

    def integer(self, text: str) -> int:
        try:
            return int(text, 0)
        except ValueError:
            raise EmulationError("invalid", f"`{text}` must be an integer literal") from None

    def address(self, text: str) -> Address:
        if text[0] != "[":
            raise EmulationError("invalid", f"expected an address in brackets, not `{text}`")
        name, offset = displaced(text[1:-1])
        base = self.file.names.get(name)
        dtype = U32 if isinstance(base, int) and self.width(base) == 4 else S64
        return Address(self.source(name, dtype), dtype, offset, base.space if isinstance(base, Symbol) else None)

    def tensor(self, text: str) -> tuple[Address, list[int]]:
        """`[map, {x, y}]`: the tensor map's address, and the coordinates."""
        parts = split_operands(text[1:-1])
        if text[0] != "[" or len(parts) != 2:
            raise EmulationError("invalid", f"expected a tensor map and coordinates, not `{text}`")
        return self.address(f"[{parts[0]}]"), [self.source(part, S32) for part in elements(parts[1])]

    def _check_width(self, text: str, register: int, dtype: DType, wider: bool) -> None:
        actual, wanted = self.file.widths[register], width_of(dtype)
        if actual != wanted and not (wider and actual > wanted > 0):
            have, want = (f"{8 * width} bits" if width else "a predicate" for width in (actual, wanted))
            raise EmulationError("invalid", f"`{text}` holds {have}, and the instruction needs {want}")
