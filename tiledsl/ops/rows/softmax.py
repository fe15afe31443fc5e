"""Softmax and its logarithm, along any axis."""

from __future__ import annotations

import math
from typing import Any

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, empty
from tiledsl.integrations.autograd import differentiable
from tiledsl.integrations.checks import FLOATS, check_array, check_axis
from tiledsl.integrations.launching import launch
from tiledsl.integrations.operation import operation
from tiledsl.jit.kernel import Kernel
from tiledsl.ops.rows import tiling
from tiledsl.ops.rows.tiling import wide, working


def exp(values: Any, rounded_to: tile.DType) -> Any:
    """The quick form is good to far more bits than a 16-bit result keeps."""
    return tile.exp(values, approx=rounded_to.itemsize < 4)


@tile.kernel
def softmax_rows(x: Tensor, out: Tensor, LOG: tile.Const[bool], ROWS: tile.Const[int]) -> None:
    assert out.shape == x.shape
    for b, r in tile.grid(x.shape[0], tile.tiles(x.shape[1], ROWS)):
        scores = wide(x[b, r, :])
        scores -= scores.max(axis=1, keepdims=True)
        weights = exp(scores, out.dtype)
        total = weights.sum(axis=1, keepdims=True)
        out[b, r, :] = scores - tile.log(total) if LOG else weights / total


@tile.kernel
def softmax_rows_backward(y: Tensor, dy: Tensor, dx: Tensor, LOG: tile.Const[bool], ROWS: tile.Const[int]) -> None:
    assert dy.shape == y.shape == dx.shape
    for b, r in tile.grid(y.shape[0], tile.tiles(y.shape[1], ROWS)):
        result, slope = wide(y[b, r, :]), wide(dy[b, r, :])
        total = (slope if LOG else slope * result).sum(axis=1, keepdims=True)
        dx[b, r, :] = slope - exp(result, dx.dtype) * total if LOG else result * (slope - total)


@tile.function
def peak_and_total(x: Tensor, rows: tuple[Any, ...], COLUMNS: int) -> tuple[Any, Any]:
    """Each row's greatest element, and the sum of `exp(element - greatest)`, from one pass over its pieces."""
    # A finite start keeps a piece that is all -inf from making NaN.
    peak = tile.full((rows[-1].size, 1), tile.finfo(working(x.dtype)).min, working(x.dtype))
    total = tile.zeros_like(peak)
    for n in tile.tiles(x.shape[-1], COLUMNS):
        scores = wide(tile.load(x, (*rows, n), fill=-math.inf))
        higher = tile.maximum(peak, scores.max(axis=1, keepdims=True))
        total = total * tile.exp(peak - higher) + exp(scores - higher, x.dtype).sum(axis=1, keepdims=True)
        peak = higher
    return peak, total


@tile.kernel
def softmax_pieces(
    x: Tensor, out: Tensor, LOG: tile.Const[bool], ROWS: tile.Const[int], COLUMNS: tile.Const[int]
) -> None:
    assert out.shape == x.shape
    for b, r in tile.grid(x.shape[0], tile.tiles(x.shape[1], ROWS)):
        peak, total = peak_and_total(x, (b, r), COLUMNS)
        # The pieces that were read last are the likeliest to be in the cache still.
        for n in reversed(tile.tiles(x.shape[2], COLUMNS)):
            scores = wide(x[b, r, n]) - peak
            out[b, r, n] = scores - tile.log(total) if LOG else exp(scores, out.dtype) / total


@tile.kernel
def softmax_pieces_backward(
    y: Tensor, dy: Tensor, dx: Tensor, LOG: tile.Const[bool], ROWS: tile.Const[int], COLUMNS: tile.Const[int]
) -> None:
    assert dy.shape == y.shape == dx.shape
    for b, r in tile.grid(y.shape[0], tile.tiles(y.shape[1], ROWS)):
        terms = tile.zeros((ROWS, COLUMNS), working(y.dtype))
        for n in tile.tiles(y.shape[2], COLUMNS):
            terms += wide(dy[b, r, n]) if LOG else wide(dy[b, r, n]) * wide(y[b, r, n])
        total = terms.sum(axis=1, keepdims=True)
        for n in reversed(tile.tiles(y.shape[2], COLUMNS)):
            result, slope = wide(y[b, r, n]), wide(dy[b, r, n])
            dx[b, r, n] = slope - exp(result, dx.dtype) * total if LOG else result * (slope - total)


def _run(whole: Kernel, in_pieces: Kernel, inputs: tuple[Tensor, ...], axis: int, log: bool) -> Tensor:
    out = empty(inputs[0])
    length, least = out.shape[axis], tiling.least_rows(out, axis)
    stacks = [tiling.along(array, axis) for array in (*inputs, out)]
    if tiling.fits(length * least, out, tiling.LONGEST_ROW):
        launch(whole, *stacks, LOG=log, ROWS=max(tiling.rows_in_tile(length), least))
    else:
        launch(in_pieces, *stacks, LOG=log, **tiling.pieces(length, least))
    return out


def _forward(training: bool, x: Tensor, axis: int, log: bool) -> tuple[Tensor, tuple[Any, ...]]:
    out = _run(softmax_rows, softmax_pieces, (x,), axis, log)
    return out, (out, axis, log)


def _backward(wanted: tuple[bool, ...], saved: tuple[Any, ...], dy: Tensor) -> tuple[Any, ...]:
    y, axis, log = saved
    return _run(softmax_rows_backward, softmax_pieces_backward, (y, dy), axis, log), None, None


_softmax = differentiable(_forward, _backward)


@operation
def softmax(input: Tensor, dim: int = -1) -> Tensor:
    """`exp(input)`, scaled to sum to 1 along the axis `dim`."""
    check_array("input", input, FLOATS, min_ndim=1)
    return _softmax(input, check_axis("dim", dim, input.ndim), False)


@operation
def log_softmax(input: Tensor, dim: int = -1) -> Tensor:
    """The logarithm of `softmax(input, dim)`, which stays finite where that underflows."""
    check_array("input", input, FLOATS, min_ndim=1)
    return _softmax(input, check_axis("dim", dim, input.ndim), True)
