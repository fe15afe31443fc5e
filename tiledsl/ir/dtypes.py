"""Element types."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal


@dataclass(frozen=True, repr=False, eq=False)
class DType:
    name: str
    """As NumPy and ml_dtypes spell it."""
    short: str
    """As IR text and signatures spell it."""
    kind: Literal["bool", "int", "uint", "float"]
    bits: int

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        """Pickled by name, since dtypes are compared by identity."""
        return "bool_" if self.kind == "bool" else self.name

    @cached_property
    def itemsize(self) -> int:
        return max(self.bits // 8, 1)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_narrow(self) -> bool:
        """Whether it is a float of at most a byte, which has no arithmetic."""
        return self.is_float and self.bits == 8

    @property
    def is_fp8(self) -> bool:
        return self.short in ("e4m3", "e5m2")

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer or bool type."""
        half = 1 << (self.bits - 1)
        return (-half, half - 1) if self.kind == "int" else (0, 2 * half - 1)


bool_ = DType("bool", "bool", "bool", 1)
int8 = DType("int8", "i8", "int", 8)
int16 = DType("int16", "i16", "int", 16)
int32 = DType("int32", "i32", "int", 32)
int64 = DType("int64", "i64", "int", 64)
uint8 = DType("uint8", "u8", "uint", 8)
uint16 = DType("uint16", "u16", "uint", 16)
uint32 = DType("uint32", "u32", "uint", 32)
uint64 = DType("uint64", "u64", "uint", 64)
float16 = DType("float16", "f16", "float", 16)
bfloat16 = DType("bfloat16", "bf16", "float", 16)
float32 = DType("float32", "f32", "float", 32)
float64 = DType("float64", "f64", "float", 64)
float8_e4m3fn = DType("float8_e4m3fn", "e4m3", "float", 8)
float8_e5m2 = DType("float8_e5m2", "e5m2", "float", 8)
float8_e8m0fnu = DType("float8_e8m0fnu", "e8m0", "float", 8)
float4_e2m1fn = DType("float4_e2m1fn", "e2m1", "float", 8)
"""Only tiles have it, in the low half of a byte. Arrays hold it packed, two to a `uint8`."""

SCALARS = (
    *(bool_, int8, int16, int32, int64, uint8, uint16, uint32, uint64),
    *(float16, bfloat16, float32, float64, float8_e4m3fn, float8_e5m2),
)
"""What a scalar parameter may be."""
DTYPES = (*SCALARS, float8_e8m0fnu)
BY_NAME = {dtype.name: dtype for dtype in DTYPES}
BY_TORCH_NAME = BY_NAME | {"float4_e2m1fn_x2": uint8}
BY_SHORT_NAME = {dtype.short: dtype for dtype in (*DTYPES, float4_e2m1fn)}


def accumulator(dtype: DType) -> DType:
    """The type that sums, products and dots of `dtype` accumulate in."""
    if dtype.bits >= 32:
        return dtype
    return {"float": float32, "uint": uint32}.get(dtype.kind, int32)
