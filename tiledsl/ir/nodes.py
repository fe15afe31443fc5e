"""Values, operations, blocks and kernels. All compare by identity."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tiledsl.diagnostics import Location
from tiledsl.ir.dtypes import DType
from tiledsl.ir.layouts import Layout
from tiledsl.ir.types import ArrayType, Shape, Shaped, SharedType, TileType, Type

Number = bool | int | float


@dataclass(eq=False, slots=True, repr=False)
class Value:
    type: Type
    name: str | None = None
    """The author's name for it. Names need not be unique."""
    op: Op | None = None
    """The operation whose result it is; None for parameters, sizes and the arguments of a block."""
    layout: Layout | None = None
    """Of a tile or future that is not a scalar, once inferred."""

    def __repr__(self) -> str:
        return f"<{self.name or (self.op.name if self.op else 'argument')}: {self.type}>"

    @property
    def dtype(self) -> DType:
        assert isinstance(self.type, Shaped | ArrayType)
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        assert isinstance(self.type, Shaped)
        return self.type.shape

    @property
    def is_scalar(self) -> bool:
        return isinstance(self.type, TileType) and not self.type.shape

    @property
    def is_tile(self) -> bool:
        """Whether it is a tile with at least one axis."""
        return isinstance(self.type, TileType) and bool(self.type.shape)

    @property
    def in_tensor_memory(self) -> bool:
        return isinstance(self.type, SharedType) and self.type.space == "tensor"

    @property
    def constant(self) -> Number | None:
        """Its value, if it is a scalar constant."""
        return self.op.attrs["value"] if self.op and self.op.name == "constant" else None

    def made_by(self, *names: str) -> Op | None:
        return self.op if self.op and self.op.name in names else None


class Sync(NamedTuple):
    """What precedes an operation, in this order. The last pass derives it, so the text form shows it as a comment."""

    proxy_fence: Literal["shared", "all"] | None = None
    barrier: Literal["warp", "role"] | None = None
    wait_group: int | None = None
    """How many later dots or TMA stores may still run. None if what the operation needs has certainly finished."""


@dataclass(eq=False, slots=True, repr=False)
class Op:
    name: str
    operands: list[Value]
    attrs: dict[str, Any] = field(default_factory=dict)
    """Every attribute that the table declares, defaults included."""
    regions: list[Block] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    location: Location | None = None
    sync: Sync = field(default=Sync())

    def __repr__(self) -> str:
        return f"<{self.name} at {self.location}>"

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only

    def walk(self) -> Iterator[Op]:
        """This operation, then all that it holds."""
        yield self
        for region in self.regions:
            yield from region.walk()

    def uses(self) -> Iterator[Value]:
        """Every value read by this operation or inside it."""
        for op in self.walk():
            yield from op.operands
            for region in op.regions:
                yield from region.yields


@dataclass(eq=False, slots=True)
class Block:
    args: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    yields: list[Value] = field(default_factory=list)

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield from op.walk()


@dataclass(frozen=True)
class Traversal:
    """The tile scheduler's settings: how the grid's iterations are dealt to blocks, and in which rasterization order.

    `order` lists the grid's axes from slowest to fastest. With `band` above 1 (Triton's `GROUP_SIZE_M`), the second
    fastest axis is cut into bands of that many, and within a band it moves fastest of all, so blocks that run together
    share data in L2. Axes in `reverse` count down.

    `resident` persistent blocks on each SM share all iterations; with 0, each iteration has a block. They take
    iterations in turn, or if `dynamic`, each takes the next when it is ready for one. The blocks of a `cluster` take
    neighbouring iterations: `across` of them along the axis that moves second fastest, by the rest along the fastest.
    Bands hold whole clusters. The two blocks of a `pair` run each `dot_into` as one instruction (`cta_group::2`), and
    each holds half of its `b`.
    """

    order: tuple[int, ...]
    band: int = 1
    reverse: tuple[int, ...] = ()
    resident: int = 0
    cluster: int = 1
    dynamic: bool = False
    across: int = 1
    pair: bool = False

    @property
    def fastest(self) -> int:
        return self.order[-2 if self.band > 1 and len(self.order) > 1 else -1]

    @property
    def cluster_shape(self) -> dict[int, int]:
        """The blocks of a cluster along each axis that has several. A block's rank counts the first axis fastest."""
        if self.cluster == 1:
            return {}
        second = next((axis for axis in self.order[-2:] if axis != self.fastest), self.fastest)
        pairs = (self.fastest, self.cluster // self.across), (second, self.across)
        return {axis: blocks for axis, blocks in pairs if blocks > 1}

    def sharers(self, along: int) -> int:
        """The blocks that share a multicast, given its attribute `along`."""
        return self.cluster_shape.get(along, 1) if along >= 0 else self.cluster


@dataclass(eq=False)
class KernelIR:
    """A serial kernel's body holds one `grid`. A scheduled kernel's holds `role`s, each with a grid of its own.

    Either may instead have several phases (`ir/phases.py`), and passes then see each as a kernel like this.
    """

    name: str
    params: list[Value]
    """Arrays and scalars, each with a unique name."""
    sizes: dict[str, Value]
    """The 64-bit scalars that the parameters' shapes name."""
    body: Block
    traversal: Traversal | None = None
    location: Location | None = None
    is_phase: bool = False
    indices: tuple[Value, ...] = ()
    """Of a phase: the parameters that stand for the indices of the loops around it. They change within a launch."""
    volatile: frozenset[str] = frozenset()
    """Of a phase: the `memory_name` of each array that it or another phase writes."""

    @property
    def roles(self) -> list[Op]:
        return [op for op in self.body.ops if op.name == "role"]


def carried(op: Op) -> list[Value]:
    """The initial values that a `grid`, `for` or `while` carries."""
    return op.operands[len(op.operands) - len(op.results) :]


def carried_args(op: Op, region: Block) -> list[Value]:
    """The arguments through which a region of a loop receives what the loop carries."""
    return region.args[len(region.args) - len(op.results) :]


def root_array(value: Value) -> Value:
    """The parameter or scratch array behind a reference or a derived array."""
    while op := value.made_by("at", "pick", "window", "restride", "subsample", "im2col"):
        value = op.operands[0]
    return value


def splat(value: Value) -> Number | None:
    """The constant that fills a tile or scalar, if one does."""
    while op := value.made_by("broadcast"):
        value = op.operands[0]
    return value.constant


def tile_bytes(value: Value) -> int:
    return math.prod(value.shape) * value.dtype.itemsize


def registers(value: Value) -> int:
    """32-bit registers of each thread."""
    return math.ceil(value.layout.register_count * max(value.dtype.bits, 16) / 32) if value.layout else 0


def owns_members(stack: Op) -> bool:
    """Whether a `stack` is the only way to its arrays, and so can stand for them in every analysis, and be written."""
    return bool(stack.attrs["peers"] or stack.attrs["chunk"])
