"""RMSNorm and LayerNorm: their arguments, and which of `norm_kernels` serves a shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import tiledsl as tile
from tiledsl.diagnostics import Code, error
from tiledsl.kernel import Kernel
from tiledsl.ops.arrays import Tensor, as_rows, dtype_of, empty, reshape
from tiledsl.ops.autograd import differentiable
from tiledsl.ops.checks import FLOATS, check_array, check_integer, check_number
from tiledsl.ops.launching import constrained, largest_cluster, launch
from tiledsl.ops.operation import operation
from tiledsl.ops.rows import norm_kernels as kernels
from tiledsl.ops.rows import tiling
from tiledsl.runtime.occupancy import clusters_at_once

_ELEMENTS_IN_A_WARP = 1024


def _shared_out(kernel: Kernel, x: Tensor, size: int, each: int, on_an_sm: int) -> tuple[Kernel, int]:
    """A kernel whose blocks hold about `each` elements of a tile, and how many iterations the card runs at once.

    An SM has the registers for `on_an_sm` elements. One more iteration than fits would double the time.
    """
    blocks = tiling.blocks_for(size, each, largest_cluster(x))
    warps = tiling.blocks_for(size // blocks, _ELEMENTS_IN_A_WARP, 32)
    together = max(on_an_sm // (warps * _ELEMENTS_IN_A_WARP), 1)
    return constrained(kernel, split=blocks, warps=warps), clusters_at_once(tile.device(x), blocks, together)


def _flat(parameter: Tensor) -> Tensor:
    return None if parameter is None else reshape(parameter, math.prod(parameter.shape))


def _forward(
    training: bool, x: Tensor, weight: Tensor, bias: Tensor, axes: int, eps: float, centre: bool
) -> tuple[Tensor, tuple[Any, ...]]:
    rows, out = as_rows(x, axes), empty(x)
    (count, length), working = rows.shape, tiling.working(dtype_of(x))
    mean = empty(x, (count,), working) if training and centre else None
    rstd = empty(x, (count,), working) if training else None
    arrays = (rows, _flat(weight), _flat(bias), as_rows(out, axes), mean, rstd)
    if 0 < length <= 2 * tiling.TILE:
        launch(kernels.norm_rows, *arrays, EPS=eps, CENTRE=centre, ROWS=tiling.rows_in_tile(length))
    elif tiling.fits(length, x, tiling.LONGEST_ROW):
        each = 4 * tiling.TILE if length > 16 * tiling.TILE else 2 * tiling.TILE
        kernel, groups = _shared_out(kernels.norm_rows, x, length, each, 4 * tiling.TILE)
        launch(kernel, *arrays, EPS=eps, CENTRE=centre, ROWS=1, groups=min(groups, count))
    elif length:
        launch(kernels.norm_pieces, *arrays, EPS=eps, CENTRE=centre, COLUMNS=tiling.TILE)
    return out, (x, weight, bias, mean, rstd, axes)


def _summed(sums: Tensor, parameter: Tensor) -> Tensor:
    if sums is None:
        return None
    gradient = empty(parameter)
    rows = 8 if sums.shape[0] <= 8 else 32 if sums.shape[0] <= 64 else 128
    launch(kernels.sum_groups, sums, _flat(gradient), ROWS=rows, COLUMNS=4096 // rows)
    return gradient


def _backward(wanted: tuple[bool, ...], saved: tuple[Any, ...], dy: Tensor) -> tuple[Any, ...]:
    x, weight, bias, mean, rstd, axes = saved
    dx, dy, working = empty(x), as_rows(dy, axes), dtype_of(rstd)
    inputs = (as_rows(x, axes), _flat(weight), mean, rstd)
    count, length = dy.shape
    columns, projections = length, None
    if not 0 < length <= tiling.LONGEST_SUMMED_ROW * largest_cluster(x):
        columns, projections = tiling.TILE, empty(x, (count, 2), working)
        launch(kernels.norm_projections, *inputs, dy, projections, COLUMNS=columns)
    rows = tiling.rows_in_tile(columns)
    each = 2 * tiling.TILE if columns > 4 * tiling.TILE else tiling.TILE
    kernel, at_once = _shared_out(kernels.norm_backward, x, max(columns, tiling.TILE), each, 2 * tiling.TILE)
    groups = max(min(at_once // -(-max(length, 1) // columns), -(-count // rows)), 1)
    sums = [empty(x, (groups, length), working) if want else None for want in wanted[1:3]]
    launch(kernel, *inputs, projections, dy, as_rows(dx, axes), *sums, groups, ROWS=rows, COLUMNS=columns)
    return dx, _summed(sums[0], weight), _summed(sums[1], bias), None, None, None


_norm = differentiable(_forward, _backward)


def _checked_axes(input: Tensor, normalized_shape: Any, weight: Tensor, bias: Tensor) -> int:
    check_array("input", input, FLOATS)
    sizes = normalized_shape if isinstance(normalized_shape, tuple | list) else (normalized_shape,)
    shape = tuple([check_integer("normalized_shape", size) for size in sizes])
    if not shape or input.shape[-len(shape) :] != shape:
        message = f"`normalized_shape` must be the last sizes of `input`, of shape {tuple(input.shape)}, found {shape}"
        raise error(Code.SHAPE, message)
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            check_array(name, parameter, FLOATS, shape, input)
    return len(shape)


@operation
def rms_norm(
    input: Tensor, normalized_shape: int | Sequence[int], weight: Tensor = None, eps: float | None = None
) -> Tensor:
    """`input / sqrt(mean(input ** 2) + eps) * weight` over the last axes. `eps` defaults to the working epsilon."""
    axes = _checked_axes(input, normalized_shape, weight, None)
    if eps is None:
        eps = float(tile.finfo(tiling.working(dtype_of(input))).eps)
    return _norm(input, weight, None, axes, check_number("eps", eps), False)


@operation
def layer_norm(
    input: Tensor, normalized_shape: int | Sequence[int], weight: Tensor = None, bias: Tensor = None, eps: float = 1e-5
) -> Tensor:
    """`(input - mean) / sqrt(variance + eps) * weight + bias` over the last axes."""
    axes = _checked_axes(input, normalized_shape, weight, bias)
    return _norm(input, weight, bias, axes, check_number("eps", eps), True)
