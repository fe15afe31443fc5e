"""The kernels of LayerNorm, and of RMSNorm, which is the same without centering: its `mean` is None.

The forward saves each row's mean and reciprocal standard deviation. The backward gives each block a group of rows, and
leaves one row of sums for each group, so that the gradients of `weight` and `bias` are bitwise reproducible.
"""

from __future__ import annotations

import math
from typing import Any

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor
from tiledsl.ops.rows.tiling import acc_dtype, upcast

WHOLE = slice(None)


def _scaled(values: Any, weight: Tensor, bias: Tensor, n: Any) -> Any:
    if weight is not None:
        values *= weight[n].astype(values.dtype)
    return values if bias is None else values + bias[n].astype(values.dtype)


def _normalized(x: Tensor, mean: Tensor, rstd: Tensor, r: Any, n: Any) -> Any:
    return (upcast(x[r, n]) if mean is None else upcast(x[r, n]) - mean[r, None]) * rstd[r, None]


def _save(array: Tensor, index: Any, values: Any) -> None:
    if array is not None:
        array[index] = values


def _shrink(dtype: tile.DType) -> float:
    """A factor under which no sum of squares overflows, and one that overflowed without it loses no bits."""
    return math.pow(tile.finfo(dtype).max, -0.625)


def _variance(offset: Any, square: Any, shrunk: Any) -> tuple[Any, Any]:
    """The variance of `row * unit`, and `unit`, from the means of `row`, its squares and those of the shrunk row."""
    overflows = tile.isinf(square)
    unit = tile.where(overflows, _shrink(square.dtype), tile.ones_like(square))
    return tile.maximum(tile.where(overflows, shrunk, square) - tile.square(offset * unit), 0), unit


@tile.function
def _shrunk(row: Any, square: Any) -> Any:
    """Among several rows, asking whether any overflows costs more than the sum."""
    if row.shape[0] > 1 or tile.isinf(square).any():
        square = tile.square(row * _shrink(row.dtype)).mean(axis=1, keepdims=True)
    return square


def _rstd(variance: Any, unit: Any, eps: float) -> Any:
    return tile.rsqrt(variance + eps * unit * unit) * unit


@tile.kernel
def norm_fwd(
    x: Tensor, weight: Tensor, bias: Tensor, out: Tensor, mean: Tensor, rstd: Tensor,
    EPS: tile.Const[float], CENTER: tile.Const[bool], ROWS: tile.Const[int],
) -> None:  # fmt: skip
    assert out.shape == x.shape
    for r in tile.grid(tile.tiles(x.shape[0], ROWS)):
        row = upcast(x[r, :])
        if CENTER:
            center = row.mean(axis=1, keepdims=True)
            row -= center
            # A rounded sum leaves a row that is nearly constant off center by much of its spread.
            if row.shape[1] * tile.finfo(row.dtype).eps > float(tile.finfo(x.dtype).eps):
                rest = row.mean(axis=1, keepdims=True)
                row, center = row - rest, center + rest
            _save(mean, (r, None), center)
        square = (row * row).mean(axis=1, keepdims=True)
        scale = _rstd(*_variance(0, square, _shrunk(row, square)), EPS)
        out[r, :] = _scaled(row * scale, weight, bias, WHOLE)
        _save(rstd, (r, None), scale)


@tile.kernel
def layer_norm_fwd_long(
    x: Tensor, weight: Tensor, bias: Tensor, out: Tensor, mean: Tensor, rstd: Tensor,
    EPS: tile.Const[float], SAMPLE: tile.Const[int] = 1024,
) -> None:  # fmt: skip
    """LayerNorm whose two sums do not depend on each other, so that the blocks which share a row synchronize once."""
    assert out.shape == x.shape
    for r in tile.grid(tile.tiles(x.shape[0], 1)):
        row, gains = upcast(x[r, :]), None if weight is None else weight[:]
        guess, share = upcast(x[r, : min(SAMPLE, row.shape[1])]).mean(axis=1, keepdims=True), 1 / row.shape[1]
        row -= guess
        sums, squares = row.sum(axis=1, keepdims=True), (row * row).sum(axis=1, keepdims=True)
        offset, square = sums * share, squares * share
        scale = tile.rsqrt(tile.maximum(square - offset * offset, 0) + EPS)
        out[r, :] = _scaled(row * scale - offset * scale, gains, bias, WHOLE)
        if tile.isinf(square).any():  # Starting again from memory costs the usual path no registers.
            scale = _rstd(*_variance(offset, square, _shrunk(upcast(x[r, :]) - guess, square)), EPS)
            out[r, :] = _scaled((upcast(x[r, :]) - (guess + offset)) * scale, weight, bias, WHOLE)
        _save(mean, (r, None), guess + offset)
        _save(rstd, (r, None), scale)


@tile.function
def _moments(x: Tensor, r: Any, guess: Any, CENTER: bool, COLUMNS: int) -> tuple[Any, Any, Any]:
    """The mean of `x[r] - guess`, and its `_variance`."""
    sums = squares = shrunk = tile.zeros(COLUMNS, acc_dtype(x.dtype))
    for n in tile.tiles(x.shape[1], COLUMNS):
        chunk = tile.where(n.valid, upcast(x[r, n]) - guess, 0)
        sums, squares = sums + chunk, squares + chunk * chunk
        shrunk += tile.square(chunk * _shrink(chunk.dtype))
    offset = sums.sum() / x.shape[1] if CENTER else 0
    return offset, *_variance(offset, squares.sum() / x.shape[1], shrunk.sum() / x.shape[1])


@tile.kernel
def norm_fwd_chunked(
    x: Tensor, weight: Tensor, bias: Tensor, out: Tensor, mean: Tensor, rstd: Tensor,
    EPS: tile.Const[float], CENTER: tile.Const[bool], COLUMNS: tile.Const[int],
) -> None:  # fmt: skip
    M, N = x.shape
    assert out.shape == x.shape and N >= COLUMNS
    for r in tile.grid(M):
        # Sums about the first chunk's mean cancel little, unless that chunk is unlike the rest.
        guess = upcast(x[r, :COLUMNS]).mean() if CENTER else 0
        offset, variance, unit = _moments(x, r, guess, CENTER, COLUMNS)
        if CENTER and tile.square(offset * unit) > variance:
            guess += offset
            offset, variance, unit = _moments(x, r, guess, CENTER, COLUMNS)
        scale = _rstd(variance, unit, EPS)
        for n in reversed(tile.tiles(N, COLUMNS)):
            out[r, n] = _scaled((upcast(x[r, n]) - (guess + offset)) * scale, weight, bias, n)
        _save(mean, r, guess + offset)
        _save(rstd, r, scale)


@tile.kernel
def norm_bwd_preprocess(
    x: Tensor, weight: Tensor, mean: Tensor, rstd: Tensor, dy: Tensor, out: Tensor, COLUMNS: tile.Const[int]
) -> None:
    """The two means that `norm_bwd` takes out of each row's gradient, for rows that it cannot hold."""
    M, N = x.shape
    assert dy.shape == x.shape and out.shape == (M, 2)
    for r in tile.grid(tile.tiles(M, 1)):
        along = level = tile.zeros((1, COLUMNS), out.dtype)
        for n in tile.tiles(N, COLUMNS):
            slope = _scaled(upcast(dy[r, n]), weight, None, n)
            along, level = along + slope * _normalized(x, mean, rstd, r, n), level + slope
        out[r, 0], out[r, 1] = along.sum(axis=1) / N, level.sum(axis=1) / N


@tile.kernel
def norm_bwd(
    x: Tensor, weight: Tensor, mean: Tensor, rstd: Tensor, projections: Tensor, dy: Tensor,
    dx: Tensor, dweights: Tensor, dbiases: Tensor, groups: int, ROWS: tile.Const[int], COLUMNS: tile.Const[int],
) -> None:  # fmt: skip
    M, N = x.shape
    assert dy.shape == x.shape == dx.shape and groups > 0
    for group, chunk in tile.grid(groups, tile.tiles(N, COLUMNS)):
        n = WHOLE if projections is None else chunk
        dweight = dbias = tile.zeros((ROWS, COLUMNS), rstd.dtype)
        for r in tile.tiles(group * ROWS, M, ROWS, step=groups * ROWS):
            x_hat, slope = _normalized(x, mean, rstd, r, n), upcast(dy[r, n])
            dweight, dbias = dweight + slope * x_hat, dbias + slope
            slope = _scaled(slope, weight, None, n)
            if projections is None:
                along, level = (slope * x_hat).sum(axis=1, keepdims=True), slope.sum(axis=1, keepdims=True)
                along, level = along * (1 / COLUMNS), level * (1 / COLUMNS)
            else:
                along, level = projections[r, 0:1], projections[r, 1:2]
            dx[r, n] = ((slope if mean is None else slope - level) - x_hat * along) * rstd[r, None]
        _save(dweights, (group, n), dweight.sum(axis=0))
        _save(dbiases, (group, n), dbias.sum(axis=0))


@tile.kernel
def norm_bwd_few_rows(
    x: Tensor, weight: Tensor, mean: Tensor, rstd: Tensor, dy: Tensor, dx: Tensor, dweight: Tensor, dbias: Tensor,
    ROWS: tile.Const[int], BM: tile.Const[int] = 128, BN: tile.Const[int] = 32,
) -> None:  # fmt: skip
    """One launch: the first blocks sum columns, and the others take rows. The second reading comes from L2."""
    M, N = x.shape
    assert dy.shape == x.shape == dx.shape
    strips = tile.cdiv(N, BN)
    for i in tile.grid(strips + tile.cdiv(M, ROWS)):
        if i < strips:
            n = tile.span(i * BN, BN, N)
            products = sums = tile.zeros((BM, BN), rstd.dtype)
            for m in tile.tiles(M, BM):
                products, sums = products + dy[m, n] * _normalized(x, mean, rstd, m, n), sums + dy[m, n]
            _save(dweight, n, products.sum(axis=0))
            _save(dbias, n, sums.sum(axis=0))
        else:
            r = tile.span((i - strips) * ROWS, ROWS, M)
            x_hat, slope = _normalized(x, mean, rstd, r, WHOLE), _scaled(upcast(dy[r, :]), weight, None, WHOLE)
            along, level = (slope * x_hat).mean(axis=1, keepdims=True), slope.mean(axis=1, keepdims=True)
            dx[r, :] = ((slope if mean is None else slope - level) - x_hat * along) * rstd[r, None]


@tile.kernel
def norm_bwd_reduce(sums: Tensor, out: Tensor, ROWS: tile.Const[int] = 128, COLUMNS: tile.Const[int] = 32) -> None:
    assert out.shape == sums.shape[1:]
    for n in tile.grid(tile.tiles(sums.shape[1], COLUMNS)):
        total = tile.zeros((ROWS, COLUMNS), sums.dtype)
        for r in tile.tiles(sums.shape[0], ROWS):
            total += sums[r, n]
        out[n] = total.sum(axis=0)
