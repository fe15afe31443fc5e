"""Expressions whose values are provably exact.

Every value is a whole number, and carries a bound on its size that its type holds exactly. So no order of summation
and no fused multiply-add can change a result, and back ends must agree to the last bit. A value that would outgrow its
type is first wrapped into a small range, in a way that still depends on all its digits.
"""

from dataclasses import dataclass, replace

FP8 = ("float8_e4m3fn", "float8_e5m2")
FLOATS = ("float32", "float16", "bfloat16", "float64")
SIGNED = ("int32", "int64", "int16", "int8")
UNSIGNED = ("uint8", "uint32")

CAPACITY = {
    "bool": 1,
    "int8": 127,
    "uint8": 255,
    "int16": 2**15 - 1,
    "bfloat16": 2**8,
    "float16": 2**11,
    "float32": 2**24,
    # Kept within int32, in which values are wrapped.
    **dict.fromkeys(("int32", "uint32", "int64", "float64"), 2**30),
    # Tensor cores keep only about 14 bits of a sum of fp8 products.
    **dict.fromkeys(FP8, 3),
}


def spell(dtype):
    return "tile.bool_" if dtype == "bool" else f"tile.{dtype}"


def accumulator(dtype):
    if dtype in ("int64", "float64"):
        return dtype
    return "uint32" if dtype in UNSIGNED else "float32" if "float" in dtype else "int32"


@dataclass(frozen=True)
class Expression:
    text: str
    """It binds as tightly as a name does."""
    dtype: str
    shape: tuple[int, ...]
    bound: int

    def __post_init__(self):
        assert 1 <= self.bound <= CAPACITY[self.dtype], self

    def __str__(self):
        return self.text

    def then(self, text, **changes):
        return replace(self, text=text, **changes)

    def astype(self, dtype):
        return self if dtype == self.dtype else self.then(f"{self}.astype({spell(dtype)})", dtype=dtype)

    def numeric(self):
        """The same numbers in a signed type that has arithmetic."""
        if self.dtype in FLOATS + SIGNED:
            return self
        return self.astype("float32" if self.dtype in FP8 else "int32")

    def fit(self, dtype=None, bound=2**30):
        """A value of `dtype` within `bound`, which is this one if it can be."""
        dtype = dtype or self.numeric().dtype
        if dtype == "bool":
            return self if self.dtype == "bool" else self.then(f"({self.numeric()} > 0)", dtype=dtype, bound=1)
        value, bound = self, min(bound, CAPACITY[dtype])
        if value.bound > bound:
            half = next(half for half in (30, 6, 3, 2, 1) if half <= bound)
            value = value.then(f"({value.astype('int32')} % {2 * half + 1} - {half})", dtype="int32", bound=half)
        if dtype in UNSIGNED and value.dtype not in (*UNSIGNED, "bool"):
            value = value.numeric().then(f"abs({value.numeric()})")
        return value.astype(dtype)


@dataclass
class Span:
    name: str
    size: int
    extent: int
    """No valid position reaches it."""
    stop: str | None = None
    """The size that its range stops at, which the first array to be indexed by the span may supply."""
