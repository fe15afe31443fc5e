"""Softmax and its logarithm, along any axis."""

from __future__ import annotations

import math
from typing import Any

import tiledsl as tile
from tiledsl.integrations import autocast
from tiledsl.integrations.arrays import (
    Tensor,
    empty,
)
from tiledsl.integrations.autograd import Differentiable
from tiledsl.integrations.checks import FLOATS, check_array, check_axis
from tiledsl.integrations.launching import constrained, largest_cluster, launch
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import Launches, Split, Wanted, leading, primitive
from tiledsl.ops.rows import tiling
from tiledsl.ops.rows.tiling import acc_dtype, upcast


def exp(values: Any, rounded_to: tile.DType) -> Any:
    """The approximate instruction is good to far more bits than a 16-bit result keeps."""
    return tile.exp(values, approx=rounded_to.itemsize < 4)


@tile.kernel
def softmax_fwd(x: Tensor, out: Tensor, LOG: tile.Const[bool], ROWS: tile.Const[int]) -> None:
    assert out.shape == x.shape
    for b, r in tile.grid(x.shape[0], tile.tiles(x.shape[1], ROWS)):
        scores = upcast(x[b, r, :])
        scores -= scores.max(axis=1, keepdims=True)
        weights = exp(scores, out.dtype)
        row_sum = weights.sum(axis=1, keepdims=True)
        out[b, r, :] = scores - tile.log(row_sum) if LOG else weights / row_sum


@tile.kernel
def softmax_bwd(y: Tensor, dy: Tensor, dx: Tensor, LOG: tile.Const[bool], ROWS: tile.Const[int]) -> None:
    assert dy.shape == y.shape == dx.shape
    for b, r in tile.grid(y.shape[0], tile.tiles(y.shape[1], ROWS)):
        result, slope = upcast(y[b, r, :]), upcast(dy[b, r, :])
        row_sum = (slope if LOG else slope * result).sum(axis=1, keepdims=True)
        dx[b, r, :] = slope - exp(result, dx.dtype) * row_sum if LOG else result * (slope - row_sum)


@tile.function
def row_max_and_sum(x: Tensor, rows: tuple[Any, ...], COLUMNS: int) -> tuple[Any, Any]:
    """The row max, and the row sum of `exp(element - max)`, by an online softmax over the row's chunks."""
    # A finite start keeps a chunk that is all -inf from making NaN.
    row_max = tile.full((rows[-1].size, 1), tile.finfo(acc_dtype(x.dtype)).min, acc_dtype(x.dtype))
    row_sum = tile.zeros_like(row_max)
    for n in tile.tiles(x.shape[-1], COLUMNS):
        scores = upcast(tile.load(x, (*rows, n), fill=-math.inf))
        new_max = tile.maximum(row_max, scores.max(axis=1, keepdims=True))
        row_sum = row_sum * tile.exp(row_max - new_max) + exp(scores - new_max, x.dtype).sum(axis=1, keepdims=True)
        row_max = new_max
    return row_max, row_sum


@tile.kernel
def softmax_fwd_chunked(
    x: Tensor, out: Tensor, LOG: tile.Const[bool], ROWS: tile.Const[int], COLUMNS: tile.Const[int]
) -> None:
    assert out.shape == x.shape
    for b, r in tile.grid(x.shape[0], tile.tiles(x.shape[1], ROWS)):
        row_max, row_sum = row_max_and_sum(x, (b, r), COLUMNS)
        # The chunks that were read last are the likeliest to be still in L2.
        for n in reversed(tile.tiles(x.shape[2], COLUMNS)):
            scores = upcast(x[b, r, n]) - row_max
            out[b, r, n] = scores - tile.log(row_sum) if LOG else exp(scores, out.dtype) / row_sum


@tile.kernel
def softmax_bwd_chunked(
    y: Tensor, dy: Tensor, dx: Tensor, LOG: tile.Const[bool], ROWS: tile.Const[int], COLUMNS: tile.Const[int]
) -> None:
    assert dy.shape == y.shape == dx.shape
    for b, r in tile.grid(y.shape[0], tile.tiles(y.shape[1], ROWS)):
        terms = tile.zeros((ROWS, COLUMNS), acc_dtype(y.dtype))
        for n in tile.tiles(y.shape[2], COLUMNS):
            terms += upcast(dy[b, r, n]) if LOG else upcast(dy[b, r, n]) * upcast(y[b, r, n])
        row_sum = terms.sum(axis=1, keepdims=True)
        for n in reversed(tile.tiles(y.shape[2], COLUMNS)):
            result, slope = upcast(y[b, r, n]), upcast(dy[b, r, n])
            dx[b, r, n] = slope - exp(result, dx.dtype) * row_sum if LOG else result * (slope - row_sum)


def _run(
    whole: tile.Kernel, chunked: tile.Kernel, inputs: tuple[Tensor, ...], out: Tensor, axis: int, log: bool
) -> None:
    axis %= len(out.shape)
    length, least = out.shape[axis], tiling.least_rows(out, axis)
    stacks = [tiling.along(array, axis) for array in (*inputs, out)]
    if tiling.fits(length * least, out):
        whole = constrained(whole, split=largest_cluster(out)) if length > 4 * tiling.LONGEST_ROW else whole
        launch(whole, *stacks, LOG=log, ROWS=max(tiling.rows_in_tile(length), least))
    else:
        launch(chunked, *stacks, LOG=log, **tiling.chunk_tiles(length, least))


@primitive("out")
def softmax_forward(wanted: Wanted, x: Tensor, axis: int, log: bool) -> Launches:
    (out,) = yield (empty(x),)
    _run(softmax_fwd, softmax_fwd_chunked, (x,), out, axis, log)


@primitive("dx")
def softmax_backward(wanted: Wanted, dout: Tensor, out: Tensor, axis: int, log: bool) -> Launches:
    (dx,) = yield (empty(out),)
    _run(softmax_bwd, softmax_bwd_chunked, (out, dout), dx, axis, log)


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
