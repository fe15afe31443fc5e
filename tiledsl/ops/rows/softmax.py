"""Softmax and its logarithm, along any axis."""

from __future__ import annotations

import tiledsl as tile
from tiledsl.integrations import autocast
from tiledsl.integrations.arrays import (
    Tensor,
    empty,
)
from tiledsl.integrations.autograd import Differentiable
from tiledsl.integrations.checks import FLOATS, check_array, check_axis
from tiledsl.integrations.launching import launch_formula
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import Launches, Split, Wanted, leading, primitive
from tiledsl.ops.rows.tiling import around


@tile.formula
def softmax_fwd(x: Tensor, LOG: tile.Const[bool]) -> Tensor:
    return tile.log_softmax(x, 1) if LOG else tile.softmax(x, 1)


@tile.formula
def softmax_bwd(y: Tensor, dy: Tensor, LOG: tile.Const[bool]) -> Tensor:
    """From the result, so that the input need not be kept."""
    if LOG:
        return dy - tile.exp(y) * dy.sum(axis=1, keepdims=True)
    return y * (dy - (dy * y).sum(axis=1, keepdims=True))


@primitive("out")
def softmax_forward(wanted: Wanted, x: Tensor, axis: int, log: bool) -> Launches:
    (out,) = yield (empty(x),)
    launch_formula(softmax_fwd, [around(out, axis)], around(x, axis), log)


@primitive("dx")
def softmax_backward(wanted: Wanted, dout: Tensor, out: Tensor, axis: int, log: bool) -> Launches:
    (dx,) = yield (empty(out),)
    launch_formula(softmax_bwd, [around(dx, axis)], around(out, axis), around(dout, axis), log)


def _splits(rank: int, axis: int) -> list[Split]:
    return [*leading(rank + axis, "x", "out"), *({"x": later, "out": later} for later in range(axis + 1, 0))]


_softmax = Differentiable(softmax_forward, softmax_backward, splits=_splits)


@operation
def softmax(input: Tensor, dim: int = -1) -> Tensor:
    """`exp(input)`, scaled to sum to 1 along the axis `dim`."""
    check_array("input", input, FLOATS, min_ndim=1)
    return _softmax(autocast.widened("softmax.int", input), check_axis("dim", dim, input.ndim) - input.ndim, False)


@operation
def log_softmax(input: Tensor, dim: int = -1) -> Tensor:
    """The logarithm of `softmax(input, dim)`, which stays finite where that underflows."""
    check_array("input", input, FLOATS, min_ndim=1)
    return _softmax(autocast.widened("log_softmax.int", input), check_axis("dim", dim, input.ndim) - input.ndim, True)
