"""Elementwise operations: one kernel, and a Python function for each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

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
from tiledsl.integrations.launching import launch
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import Launches, Wanted, leading, primitive
from tiledsl.ops.rows import tiling
from tiledsl.ops.rows.tiling import upcast

Function = Callable[..., tuple[Any, ...]]


@tile.kernel
def elementwise_map(
    inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...],
    FUNCTION: tile.Const[Function], ROWS: tile.Const[int], COLUMNS: tile.Const[int],
) -> None:  # fmt: skip
    M, N = outputs[0].shape
    for array in (*inputs, *outputs):
        assert array.shape == (M, N)
    for r, n in tile.grid(tile.tiles(M, ROWS), tile.tiles(N, COLUMNS)):
        for out, values in zip(outputs, FUNCTION(*[upcast(x[r, n]) for x in inputs]), strict=True):
            out[r, n] = values


def same(values: Any) -> tuple[Any, ...]:
    return (values,)


def _sum(first: Any, second: Any) -> tuple[Any, ...]:
    return (first + second,)


def swiglu_fwd(gate: Any, up: Any) -> tuple[Any, ...]:
    return (gate * tile.sigmoid(gate) * up,)


def swiglu_bwd(gate: Any, up: Any, slope: Any) -> tuple[Any, ...]:
    sigmoid = tile.sigmoid(gate)
    return slope * up * sigmoid * (1 + gate * (1 - sigmoid)), slope * (gate * sigmoid)


def apply(function: Function, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> None:
    """The arrays stay matrices, so that halves of a wider one need no copy."""
    matrices = [tuple([as_rows(x) if x.shape else reshape(x, 1, 1) for x in side]) for side in (inputs, outputs)]
    launch(elementwise_map, *matrices, FUNCTION=function, **tiling.even_tiles(matrices[0][0].shape[1]))


@primitive("out")
def add_forward(wanted: Wanted, first: Tensor, second: Tensor) -> Launches:
    apply(_sum, (first, second), (yield (empty(first),)))


@primitive("out")
def swiglu_forward(wanted: Wanted, gate: Tensor, up: Tensor) -> Launches:
    apply(swiglu_fwd, (gate, up), (yield (empty(gate),)))


@primitive("dgate", "dup")
def swiglu_backward(wanted: Wanted, dout: Tensor, gate: Tensor, up: Tensor) -> Launches:
    apply(swiglu_bwd, (gate, up, dout), (yield empty(dout), empty(dout)))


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
