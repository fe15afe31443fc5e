"""The position of the greatest element along an axis."""

from __future__ import annotations

import math

import tiledsl as tile
from tiledsl.integrations.arrays import (
    Tensor,
    detached,
    empty,
    reshape,
)
from tiledsl.integrations.autograd import Differentiable
from tiledsl.integrations.checks import FLOATS, check_array, check_axis, shape_error
from tiledsl.integrations.launching import launch_formula
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import Launches, Wanted, leading, primitive
from tiledsl.ops.rows.tiling import around


@tile.formula
def argmax_fwd(x: Tensor) -> Tensor:
    return x.argmax(axis=1)


@primitive("out")
def argmax_forward(wanted: Wanted, x: Tensor, axis: int, keepdim: bool) -> Launches:
    axis %= len(x.shape)
    (out,) = yield (empty(x, (*x.shape[:axis], *(1,) * keepdim, *x.shape[axis + 1 :]), tile.int64),)
    outer, _, inner = (stack := around(x, axis)).shape
    launch_formula(argmax_fwd, [reshape(out, outer, inner)], stack)


_argmax = Differentiable(argmax_forward, splits=lambda rank, axis: leading(rank + axis, "x", "out"))


@operation
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The first position of the greatest element, or of NaN, along `dim`, or else in the flattened array."""
    check_array("input", input, FLOATS)
    x = reshape(input, math.prod(input.shape)) if dim is None else input
    axis = -1 if dim is None else check_axis("dim", dim, input.ndim) - input.ndim
    if x.shape[axis] == 0:
        raise shape_error(f"`input` must have an element to choose, found shape {tuple(input.shape)}")
    out = _argmax(detached(x), axis, bool(keepdim))
    return reshape(out, *(1,) * input.ndim) if dim is None and keepdim else out
