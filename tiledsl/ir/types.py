"""The types of IR values.

Tiles, slots, futures and tokens exist at run time, so loops and branches can carry them. The others only name
something (an array, a range, a piece of memory), and every use can see the operation that made them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tiledsl.ir.dtypes import DType, bool_, int64
from tiledsl.ir.layouts import SharedLayout

Shape = tuple[int, ...]
SPACES = ("shared", "tensor")


def as_rows(shape: Shape) -> Shape:
    """With more than two axes, the matrix whose rows are all but the last."""
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 2 else shape


def _spell(dtype: DType, shape: tuple[object, ...]) -> str:
    return f"{dtype.short}[{', '.join('?' if size is None else str(size) for size in shape)}]"


@dataclass(frozen=True)
class Shaped:
    dtype: DType
    shape: Shape = ()

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class TileType(Shaped):
    """An immutable block of numbers in registers. A scalar has the shape `()`."""

    def __str__(self) -> str:
        return _spell(self.dtype, self.shape) if self.shape else self.dtype.short


@dataclass(frozen=True)
class RefType(Shaped):
    """A tile's worth of global memory, named but not loaded."""

    def __str__(self) -> str:
        return f"ref {_spell(self.dtype, self.shape)}"


@dataclass(frozen=True)
class SharedType(Shaped):
    """A buffer in shared memory or in Blackwell's tensor memory, or a view of one."""

    space: str = "shared"

    def __str__(self) -> str:
        return f"{self.space} {_spell(self.dtype, self.shape)}"


@dataclass(frozen=True)
class FutureType(Shaped):
    """The result of a dot that may still be running."""

    def __str__(self) -> str:
        return f"future {_spell(self.dtype, self.shape)}"


@dataclass(frozen=True)
class TokenType:
    """A copy that may still be running."""

    def __str__(self) -> str:
        return "token"


@dataclass(frozen=True)
class SpanType:
    """`size` consecutive positions along an axis, of which those at or past a stop are not valid."""

    size: int

    def __str__(self) -> str:
        return f"span[{self.size}]"


@dataclass(frozen=True)
class ArrayType:
    """An array in global memory, with the facts about it that the launcher checks.

    A size is a constant, the name of one of the kernel's sizes, or None for a derived array. The stride of an axis
    whose size is at most 1 never matters, so it satisfies every fact.
    """

    dtype: DType
    shape: tuple[int | str | None, ...]
    unit_axis: int | None = None
    """An axis whose stride is one element."""
    aligned: bool = False
    """There is a unit axis, and the base address and every other stride are multiples of 16 bytes."""
    whole: bool = False
    """The size of the unit axis is a multiple of 16 bytes."""
    mappable: bool = False
    """It is aligned, its strides are positive and below 2^40 bytes, and its sizes clear of 2^31, as TMA needs."""
    same_as: str | None = None
    """An earlier parameter with the same address, dtype, shape and strides."""
    even: bool = False
    """The base address, every other stride and the size of the unit axis are multiples of two elements."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __str__(self) -> str:
        return _spell(self.dtype, self.shape)


def described_array(dtype: DType, shape: tuple[int | str, ...]) -> ArrayType:
    """What a description such as `bf16[M,K]` means: row-major, with base and row pitch aligned to 16 bytes."""
    if not shape:
        return ArrayType(dtype, shape)
    return ArrayType(dtype, shape, unit_axis=len(shape) - 1, aligned=True, mappable=True)


@dataclass(frozen=True)
class Field:
    """One named buffer in each slot of a pipeline."""

    name: str
    dtype: DType
    shape: Shape
    layout: SharedLayout | None = None
    space: str = "shared"
    """Or "tensor", which has one layout, and so takes none."""


@dataclass(frozen=True)
class PipelineType:
    """A ring of slots. Its name is unique within a kernel."""

    name: str
    fields: tuple[tuple[str, SharedType], ...]

    @property
    def has_tensor_memory(self) -> bool:
        return any(field.space == "tensor" for _, field in self.fields)

    def __str__(self) -> str:
        return f"pipeline {self.name}"


@dataclass(frozen=True)
class SlotType:
    pipeline: PipelineType

    def __str__(self) -> str:
        return f"slot {self.pipeline.name}"


Type = TileType | RefType | SharedType | FutureType | TokenType | SpanType | ArrayType | PipelineType | SlotType
CARRIABLE = (TileType, SlotType, FutureType, TokenType)

INDEX = TileType(int64)
BOOL = TileType(bool_)
