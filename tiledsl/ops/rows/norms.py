"""RMSNorm and LayerNorm: their arguments, and which of `norm_kernels` serves a shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import tiledsl as tile
from tiledsl.integrations import autocast
from tiledsl.integrations.arrays import (
    Tensor,
    as_rows,
    dtype_of,
    empty,
    reshape,
    sliced,
)
from tiledsl.integrations.autograd import Differentiable
from tiledsl.integrations.checks import FLOATS, HALVES, check_array, check_integer, check_number, shape_error
from tiledsl.integrations.hardware import max_active_clusters, occupancy
from tiledsl.integrations.launching import constrained, largest_cluster, launch
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import Launches, Wanted, leading, primitive
from tiledsl.ops.rows import norm_kernels as kernels
from tiledsl.ops.rows import tiling

_ROW_BYTES_IN_A_WARP = 8192
_SUMMED_IN_A_WARP, _SUMMED_ON_AN_SM = 1024, 8192
"""Elements of a row for which the backward has registers."""
_FEW_ROWS = 512
"""Up to here, a block sums its columns in less time than a second launch takes."""
_MOST_ON_AN_SM = 4
"""Blocks of the backward. More would add sums, and hide no more latency."""


def _spread_out(kernel: tile.Kernel, x: Tensor, length: int) -> tile.Kernel:
    """A cluster synchronizes at every sum, so a row goes to as few blocks as hold it, or else to two per SM."""
    in_a_warp = _ROW_BYTES_IN_A_WARP // tiling.acc_dtype(dtype_of(x)).itemsize
    blocks = 1 if length <= 16 * in_a_warp else tiling.blocks_for(length, 8 * in_a_warp, largest_cluster(x))
    return constrained(kernel, split=blocks, warps=tiling.blocks_for(length // blocks, in_a_warp, 32))


def _backward_kernel(x: Tensor, size: int) -> tuple[tile.Kernel, int]:
    """Also gives the blocks in its clusters."""
    blocks = tiling.blocks_for(size, _SUMMED_ON_AN_SM // (1 if size > 2 * _SUMMED_ON_AN_SM else 2), largest_cluster(x))
    warps = tiling.blocks_for(size // blocks, _SUMMED_IN_A_WARP, 32)
    return constrained(kernels.norm_bwd, split=blocks, warps=warps), blocks


def _flat(parameter: Tensor) -> Tensor:
    return None if parameter is None else reshape(parameter, math.prod(parameter.shape))


@primitive("out", "mean", "rstd")
def norm_forward(
    wanted: Wanted, x: Tensor, weight: Tensor, bias: Tensor, axes: int, eps: float, center: bool
) -> Launches:
    statistics = (any(wanted) and center, any(wanted))
    acc_dtype = tiling.acc_dtype(dtype_of(x))
    out, mean, rstd = yield empty(x), *(empty(x, x.shape[:-axes], acc_dtype) if each else None for each in statistics)
    length = math.prod(x.shape[-axes:])
    arrays = (as_rows(x, axes), _flat(weight), _flat(bias), as_rows(out, axes), _flat(mean), _flat(rstd))
    if 0 < length <= 2 * tiling.TILE:
        launch(kernels.norm_fwd, *arrays, EPS=eps, CENTER=center, ROWS=tiling.rows_in_tile(length))
    elif length and not tiling.fits(length, x):
        launch(kernels.norm_fwd_chunked, *arrays, EPS=eps, CENTER=center, COLUMNS=tiling.TILE)
    elif center and length > tiling.LONGEST_ROW and dtype_of(x) in HALVES:  # Wider types would show its rounding.
        launch(_spread_out(kernels.layer_norm_fwd_long, x, length), *arrays, EPS=eps)
    elif length:
        launch(_spread_out(kernels.norm_fwd, x, length), *arrays, EPS=eps, CENTER=center, ROWS=1)


def _sum(sums: Tensor, gradient: Tensor) -> None:
    if sums is not None:
        rows = 8 if sums.shape[0] <= 8 else 32 if sums.shape[0] <= 64 else 128
        launch(kernels.norm_bwd_reduce, sums, _flat(gradient), ROWS=rows, COLUMNS=4096 // rows)


@primitive("dx", "dweight", "dbias")
def norm_backward(
    wanted: Wanted, dout: Tensor, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, rstd: Tensor, axes: int
) -> Launches:
    dx, dweight, dbias = yield empty(x), empty(weight) if wanted[1] else None, empty(bias) if wanted[2] else None
    dy, acc_dtype = as_rows(dout, axes), dtype_of(rstd)
    inputs = (as_rows(x, axes), _flat(weight), _flat(mean), _flat(rstd))
    count, length = dy.shape
    if 0 < length <= tiling.TILE and count <= _FEW_ROWS:
        gradients = as_rows(dx, axes), _flat(dweight), _flat(dbias)
        launch(kernels.norm_bwd_few_rows, *inputs, dy, *gradients, ROWS=tiling.rows_in_tile(length))
        return
    columns, projections = length, None
    if not 0 < length <= tiling.LONGEST_SUMMED_ROW * largest_cluster(x):
        columns, projections = tiling.TILE, empty(x, (count, 2), acc_dtype)
        launch(kernels.norm_bwd_preprocess, *inputs, dy, projections, COLUMNS=columns)
    rows = tiling.rows_in_tile(columns)
    kernel, blocks = _backward_kernel(x, max(columns, tiling.TILE))

    def groups_for(per_sm: int) -> int:
        """As many as run at once. One more would start a second wave, and double the time."""
        at_once = max_active_clusters(x, blocks, per_sm) // tile.cdiv(max(length, 1), columns)
        return max(min(at_once, tile.cdiv(count, rows)), 1)

    most, tiles = groups_for(_MOST_ON_AN_SM), {"ROWS": rows, "COLUMNS": columns}
    sums = [empty(x, (most, length), acc_dtype) if want else None for want in wanted[1:3]]
    arrays = (*inputs, projections, dy, as_rows(dx, axes))
    groups = groups_for(min(occupancy(kernel, x, *arrays, *sums, most, **tiles), _MOST_ON_AN_SM))
    sums = [None if each is None else sliced(each, slice(groups)) for each in sums]
    launch(kernel, *arrays, *sums, groups, **tiles)
    _sum(sums[0], dweight)
    _sum(sums[1], dbias)


_norm = Differentiable(
    norm_forward, norm_backward, splits=lambda rank, axes: leading(rank - axes, "x", "out", "mean", "rstd")
)


def _checked_axes(input: Tensor, normalized_shape: Any, weight: Tensor, bias: Tensor) -> int:
    check_array("input", input, FLOATS)
    sizes = normalized_shape if isinstance(normalized_shape, tuple | list) else (normalized_shape,)
    shape = tuple([check_integer("normalized_shape", size) for size in sizes])
    if not shape or input.shape[-len(shape) :] != shape:
        message = f"`normalized_shape` must be the last sizes of `input`, of shape {tuple(input.shape)}, found {shape}"
        raise shape_error(message)
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            check_array(name, parameter, FLOATS, shape, input)
    return len(shape)


@operation
def rms_norm(
    input: Tensor, normalized_shape: int | Sequence[int], weight: Tensor = None, eps: float | None = None
) -> Tensor:
    """`input / sqrt(mean(input ** 2) + eps) * weight` over the last axes. `eps` defaults to the working epsilon."""
    input = autocast.widened("rms_norm", input)
    axes = _checked_axes(input, normalized_shape, weight, None)
    if eps is None:
        eps = float(tile.finfo(tiling.acc_dtype(dtype_of(input))).eps)
    return _norm(input, weight, None, axes, check_number("eps", eps), False)


@operation
def layer_norm(
    input: Tensor, normalized_shape: int | Sequence[int], weight: Tensor = None, bias: Tensor = None, eps: float = 1e-5
) -> Tensor:
    """`(input - mean) / sqrt(variance + eps) * weight + bias` over the last axes."""
    input = autocast.widened("layer_norm", input)
    axes = _checked_axes(input, normalized_shape, weight, bias)
    return _norm(input, weight, bias, axes, check_number("eps", eps), True)
