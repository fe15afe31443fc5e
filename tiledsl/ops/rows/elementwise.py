"""Elementwise operations, each a formula."""

from __future__ import annotations

import tiledsl as tile
from tiledsl.integrations import autocast
from tiledsl.integrations.arrays import (
    Tensor,
    as_rows,
    empty,
    reshape,
)
from tiledsl.integrations.autograd import Differentiable
from tiledsl.integrations.checks import FLOATS, check_array
from tiledsl.integrations.launching import launch, launch_formula
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import Launches, Wanted, leading, primitive
from tiledsl.ops.gemm.alignment import strided_copy
from tiledsl.ops.rows.tiling import even_tiles


def copy(x: Tensor, out: Tensor) -> None:
    """Between matrices of any strides and dtypes."""
    tiles = even_tiles(x.shape[1])
    launch(strided_copy, x, out, BM=tiles["ROWS"], BN=tiles["COLUMNS"])


@tile.formula
def add_fwd(first: Tensor, second: Tensor) -> Tensor:
    return first + second


@tile.formula
def swiglu_fwd(gate: Tensor, up: Tensor) -> Tensor:
    return gate * tile.sigmoid(gate) * up


@tile.formula
def swiglu_bwd(gate: Tensor, up: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
    sigmoid = tile.sigmoid(gate)
    return slope * up * sigmoid * (1 + gate * (1 - sigmoid)), slope * (gate * sigmoid)


def _apply(formula: tile.Formula, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> None:
    """The arrays stay matrices, so that halves of a wider one need no copy."""
    given, filled = ([as_rows(x) if x.shape else reshape(x, 1, 1) for x in side] for side in (inputs, outputs))
    launch_formula(formula, filled, *given)


@primitive("out")
def add_forward(wanted: Wanted, first: Tensor, second: Tensor) -> Launches:
    _apply(add_fwd, (first, second), (yield (empty(first),)))


@primitive("out")
def swiglu_forward(wanted: Wanted, gate: Tensor, up: Tensor) -> Launches:
    _apply(swiglu_fwd, (gate, up), (yield (empty(gate),)))


@primitive("dgate", "dup")
def swiglu_backward(wanted: Wanted, dout: Tensor, gate: Tensor, up: Tensor) -> Launches:
    _apply(swiglu_bwd, (gate, up, dout), (yield empty(dout), empty(dout)))


_add = Differentiable(
    add_forward, identity=("first", "second"), splits=lambda rank: leading(rank, "first", "second", "out")
)
_swiglu = Differentiable(swiglu_forward, swiglu_backward, splits=lambda rank: leading(rank, "gate", "up", "out"))


@operation
def add(input: Tensor, other: Tensor) -> Tensor:
    """`input + other`, for arrays of one shape and dtype."""
    input, other = autocast.promoted(input, other)
    check_array("other", other, check_array("input", input, FLOATS), input.shape, input)
    return _add(input, other)


@operation
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, for arrays of one shape and dtype."""
    gate, up = autocast.promoted(gate, up)
    check_array("up", up, check_array("gate", gate, FLOATS), gate.shape, gate)
    return _swiglu(gate, up)
