"""What a plan may depend on besides its graph: the GPU, and the rough sizes and layouts of a call."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tiledsl.fusion.graph.nodes import Expr, Tensor


class UnfusableError(Exception):
    """Why some tensors cannot share a kernel."""


class Machine(NamedTuple):
    sms: int
    longest_row: int
    """The most elements that a block, or a cluster of them, holds as one tile."""
    widest_operand: int
    """The most bytes in a row of a dot's operand that stays on chip."""
    is_deterministic: bool = False
    clusters: tuple[int, ...] = ()
    """How many clusters of 2, 4, 8 and so on blocks run at once, if each block takes an SM."""
    fuses_dots: bool = True
    """Without it, a plan is what a compiler that leaves GEMMs to a library would make."""
    has_warpgroups: bool = False
    """Whether its MMAs run asynchronously."""
    streams: bool = False
    """Whether the kernels are the phases of one launch, whose loader streams their matrices."""


class Parts(NamedTuple):
    """The `attr` of the symbol for how many parts an axis is split into. A kernel reads it from a shape."""

    number: int


class Rows(NamedTuple):
    """The `attr` of the symbol for the rows of a chunk. The last may have fewer."""

    number: int
    name: str = "rows"


class Layout(NamedTuple):
    unit: int | None
    """The dimension whose stride is 1."""
    joins: tuple[bool, ...]
    """For each dimension, whether it and the next that is longer than 1 step through memory as one."""
    has_odd_rows: bool = False
    """Whether its rows are long, and no whole number of vectors."""
    is_mappable: bool = True
    """Whether its strides suit a tensor map."""


@dataclass(frozen=True)
class Setting:
    machine: Machine
    extents: Mapping[Expr, int]
    """The graph's sizes, rounded up to powers of two."""
    layouts: Mapping[Tensor, Layout]
    """Of the arguments. Everything else is row-major."""
    accumulators: Collection[Tensor] = ()
    """What a loop over chunks updates in place."""

    def bound(self, size: Expr) -> int:
        if size.op == "const":
            return int(size.attr)
        if isinstance(size.attr, Parts | Rows):
            return size.attr.number
        if size in self.extents:
            return self.extents[size]
        x, y = map(self.bound, size.args)
        return x * y if size.op == "mul" else -(-x // y)

    def extent(self, *axes: Expr) -> int:
        """About how many positions they have together."""
        return math.prod(self.bound(each.size) for each in axes)

    def layout_of(self, source: Tensor) -> Layout:
        long = [at for at, size in enumerate(source.shape) if size.number != 1]
        return self.layouts.get(source) or Layout(long[-1] if long else None, (True,) * len(source.axes))
