"""`kmeans_assign`: each point's nearest center, from a GEMM whose result never reaches memory.

Since `|x - c|^2 = |x|^2 - 2 * (x . c - |c|^2 / 2)`, the nearest center has the greatest score, `x . c - |c|^2 / 2`.
Scores round in proportion to `|c|^2`, which far from the origin can dwarf the distances. So each kernel settles what it
can, and leaves a queue of points to the next:

| Kernel                   | Settles a point                                                             |
|--------------------------|-----------------------------------------------------------------------------|
| `kmeans_find_cancelling` | that is at least `|c| / 4` from the center that `kmeans_nearest` chose      |
| `kmeans_find_contested`  | for which no other center scores within the rounding error of that one      |
| `kmeans_nearest_exact`   | always, from `|x - c|^2` itself, which cannot use the tensor cores          |
"""

from __future__ import annotations

import math
from typing import Any

import tiledsl as tile
from tiledsl.integrations.arrays import (
    Tensor,
    as_rows,
    detached,
    dtype_of,
    empty,
    reshape,
    swapaxes,
)
from tiledsl.integrations.autograd import Differentiable
from tiledsl.integrations.checks import FLOATS, check_array, shape_error
from tiledsl.integrations.hardware import count_sms, has_wgmma
from tiledsl.integrations.launching import constrained, launch
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import Launches, Wanted, leading, primitive
from tiledsl.ops.gemm.alignment import for_tma, padded
from tiledsl.ops.rows.tiling import acc_dtype, next_power_of_2, upcast

_RESIDENT_BYTES = 512
_CHAINS = 16
"""A row of scores is reduced in two steps, which gives each thread independent chains."""
_WIDEST = 256
"""The norms end with this many infinities, so that no tile reaches past them."""
_CANCELLING, _CONTESTED = 0, 1
"""The queues, which are rows of one array and have their lengths in another."""


def _large(dtype: tile.DType) -> float:
    """A power of two, 2**96 in float32. A squared distance below its reciprocal may have lost bits to underflow."""
    return 2.0 ** (math.frexp(tile.finfo(dtype).max)[1] * 3 // 4)


@tile.kernel
def kmeans_half_norms(
    centers: tile.Array, out: tile.Array, lengths: tile.Array, BN: tile.Const[int] = 16, BK: tile.Const[int] = 128
) -> None:
    """`|c|^2 / 2` for each center, and infinity for the rest of `out`, so that no padding is ever the nearest.

    A norm that overflows is NaN, which leaves every point to `kmeans_nearest_exact`. It also empties the queues.
    """
    N, K = centers.shape
    for n in tile.grid(tile.tiles(out.shape[0], BN)):
        squares = tile.zeros((BN, BK), out.dtype)
        for k in tile.tiles(K, BK):
            squares += tile.square(centers[n, k].astype(out.dtype))
        norms = squares.sum(axis=1) / 2
        out[n] = tile.where(n.index < N, tile.where(tile.isinf(norms), math.nan, norms), math.inf)
        if n.start == 0:
            lengths[:] = 0


@tile.function
def _scores(points: Tensor, rows: Any, resident: Any, centers: Tensor, norms: Tensor, n: Any, BK: int = 64) -> Any:
    if resident is not None:
        dots = resident @ centers[n, : resident.shape[1]].T
    else:
        dots = tile.zeros((rows.size, n.size), norms.dtype)
        for k in tile.tiles(points.shape[1], BK):
            dots += points[rows, k] @ centers[n, k].T
    return dots - norms[n][None, :]


@tile.kernel
def kmeans_nearest(
    points: tile.Array,
    centers: tile.Array,
    norms: tile.Array,
    labels: tile.Array,
    maxes: tile.Array,
    dim: tile.Const[int | None] = None,
    BM: tile.Const[int] = tile.auto,
    BN: tile.Const[int] = tile.auto,
    BK: tile.Const[int] = tile.auto,
) -> None:
    """Points of at most `dim` dimensions stay on chip while the centers stream past. Otherwise they are reloaded."""
    (M, K), N = points.shape, centers.shape[0]
    assert centers.shape[1] == K and (dim is None or dim >= K)
    assert BN % _CHAINS == 0 and BN <= _WIDEST and norms.shape[0] >= N + _WIDEST and labels.shape == maxes.shape == (M,)
    for m in tile.grid(tile.tiles(M, BM)):
        resident = points[m, :dim] if dim else None
        best, first = tile.full((BM, 1), -math.inf, norms.dtype), tile.zeros((BM, 1), tile.int32)
        kept = tile.zeros((BM, BN), norms.dtype)
        for start in range(0, N, BN):
            n = tile.span(start, BN)
            scores = _scores(points, m, resident, centers, norms, n, BK)
            # Keeping each point's best tile of scores costs less than searching every tile. As in argmax, NaN wins.
            row_max = scores.reshape(BM, -1, _CHAINS).max(axis=1).max(axis=1, keepdims=True)
            better = ~(row_max <= best) & ~tile.isnan(best)
            best, kept = tile.where(better, row_max, best), tile.where(better, scores, kept)
            first = tile.where(better, n.start.astype(tile.int32), first)
        labels[m], maxes[m] = tile.minimum(first[:, 0] + kept.argmax(axis=1), N - 1), best[:, 0]


@tile.function
def _push(queues: tile.Array, lengths: tile.Array, queue: int, rows: Any, mask: Any) -> None:
    count = mask.sum()
    if count > 0:
        start = tile.atomic_add(lengths, queue, count.astype(lengths.dtype))
        tile.store(queues, (queue, start + mask.cumsum() - 1), rows, mask=mask)


@tile.kernel
def kmeans_find_cancelling(
    norms: tile.Array,
    labels: tile.Array,
    maxes: tile.Array,
    queues: tile.Array,
    lengths: tile.Array,
    BM: tile.Const[int] = 1024,
) -> None:
    """By Cauchy-Schwarz, a point is at least `|score - norm| / |c|` from a center."""
    assert maxes.shape == labels.shape
    for m in tile.grid(tile.tiles(labels.shape[0], BM)):
        row_max = maxes[m]
        norm = norms[tile.load(labels, m, fill=-1, mask=row_max >= 0)]  # A negative score is far, whatever the norm.
        is_far = (abs(row_max - norm) > norm / 2 + 1 / _large(norm.dtype)) & tile.isfinite(row_max)
        _push(queues, lengths, _CANCELLING, m.index, m.valid & ~is_far)


@tile.kernel
def kmeans_find_contested(
    points: tile.Array,
    centers: tile.Array,
    norms: tile.Array,
    maxes: tile.Array,
    queues: tile.Array,
    lengths: tile.Array,
    blocks: int,
    dim: tile.Const[int | None] = None,
    BM: tile.Const[int] = 128,
    BN: tile.Const[int] = 128,
) -> None:
    """A score of K terms, whose sums stay near `|c|^2`, is off by under `K + 8` epsilons of the norm."""
    K, N = points.shape[1], centers.shape[0]
    assert centers.shape[1] == K and (dim is None or dim >= K) and blocks > 0
    assert BN <= _WIDEST and norms.shape[0] >= N + _WIDEST
    for block in tile.grid(blocks):
        for q in tile.tiles(block * BM, lengths[_CANCELLING], BM, step=blocks * BM):
            rows = tile.load(queues, (_CANCELLING, q), fill=-1)
            resident, row_max = points[rows, :dim] if dim else None, maxes[rows][:, None]
            # Two scores may err in opposite directions, and a cancelling best score is at least half of its norm.
            least = row_max - abs(row_max) * (4 * (K + 8)).astype(row_max.dtype) * float(tile.finfo(row_max.dtype).eps)
            least, rivals = least - 1 / _large(least.dtype), tile.zeros(BM, tile.int32)
            for start in range(0, N, BN):
                scores = _scores(points, rows, resident, centers, norms, tile.span(start, BN))
                rivals += (scores >= least).astype(tile.int32).sum(axis=1)
            _push(queues, lengths, _CONTESTED, rows, q.valid & (rivals != 1))


@tile.kernel
def kmeans_transpose(centers: tile.Array, lengths: tile.Array, out: tile.Array, B: tile.Const[int] = 64) -> None:
    """`kmeans_nearest_exact` reads the centers by columns, and seldom has anything to do."""
    for n, k in tile.grid(tile.tiles(centers.shape[0], B), tile.tiles(centers.shape[1], B)):
        if lengths[_CONTESTED] > 0:
            out[n, k] = centers[n, k]


@tile.function
def _nearest(points: Tensor, rows: Any, centers: Tensor, BN: int, unit: Any = None) -> tuple[Any, Any]:
    """Each row's least squared distance, with lengths scaled by `unit`, and the first center at that distance."""
    best, label = tile.full(rows.shape, math.inf, acc_dtype(points.dtype)), tile.zeros(rows.shape, tile.int64)
    for n in tile.tiles(centers.shape[0], BN):
        squares = tile.zeros((*rows.shape, BN), best.dtype)
        for k in range(points.shape[1]):
            x, c = upcast(points[rows, k])[:, None], upcast(centers[n, k])[None, :]
            if unit is None:
                squares += tile.square(x - c)
            else:  # Shrinking comes first and growing last, so that only a far center overflows.
                squares += tile.square((x * tile.minimum(unit, 1) - c * tile.minimum(unit, 1)) * tile.maximum(unit, 1))
        squares = tile.where(n.valid[None, :], squares, math.inf)
        least = squares.min(axis=1)
        better = ~(least >= best) & ~tile.isnan(best)
        best, label = tile.minimum(best, least), tile.where(better, n.start + squares.argmin(axis=1), label)
    return best, label


@tile.kernel(warps=4)
def kmeans_nearest_exact(
    points: tile.Array,
    centers: tile.Array,
    queues: tile.Array,
    lengths: tile.Array,
    labels: tile.Array,
    blocks: int,
    BM: tile.Const[int] = 32,
    BN: tile.Const[int] = 128,
) -> None:
    assert centers.shape[1] == points.shape[1] and blocks > 0
    for block in tile.grid(blocks):
        for q in tile.tiles(block * BM, lengths[_CONTESTED], BM, step=blocks * BM):
            rows = tile.load(queues, (_CONTESTED, q), fill=-1)
            best, label = _nearest(points, rows, centers, BN)
            large, ones = _large(best.dtype), tile.ones_like(best)
            unit = tile.where(tile.isinf(best), 1 / large, tile.where(best < 1 / large, large, ones))
            if (q.valid & (unit != 1)).any():
                label = _nearest(points, rows, centers, BN, unit[:, None])[1]
            labels[rows] = label


@primitive("out")
def kmeans_forward(wanted: Wanted, points: Tensor, centers: Tensor) -> Launches:
    (out,) = yield (empty(points, points.shape[:-1], tile.int64),)
    x, (count, dimensions), dtype = as_rows(points), centers.shape, dtype_of(points)
    rows, size, sms = x.shape[0], 128 if dtype.bits == 16 else 64, count_sms(x)
    norms, maxes = (empty(x, (length,), acc_dtype(dtype)) for length in (count + _WIDEST, rows))
    labels, queues, lengths = reshape(out, rows), empty(x, (2, rows), tile.int64), empty(x, (2,), tile.int64)
    dim = max(next_power_of_2(dimensions), 16) if dimensions * dtype.itemsize <= _RESIDENT_BYTES else None
    launch(kmeans_half_norms, centers, norms, lengths)
    x, centers = for_tma(x, count), for_tma(centers, rows)
    # A third warpgroup searches its scores while the other two have the tensor cores.
    kernel = constrained(kmeans_nearest, warps=12) if dim and dtype.bits == 16 and has_wgmma(x) else kmeans_nearest
    launch(kernel, x, centers, norms, labels, maxes, dim)
    launch(kmeans_find_cancelling, norms, labels, maxes, queues, lengths)
    # Only the GPU knows the queues' lengths, so enough blocks to fill it walk them in a grid-stride loop.
    blocks = min(rows // size + 1, 2 * sms)
    launch(kmeans_find_contested, x, centers, norms, maxes, queues, lengths, blocks, dim, size, size)
    height, columns = 16 if dtype == tile.float64 else 32, swapaxes(padded(centers, (dimensions, count)))
    launch(kmeans_transpose, centers, lengths, columns)
    launch(kmeans_nearest_exact, x, columns, queues, lengths, labels, min(rows // height + 1, 4 * sms), height)


_assign = Differentiable(kmeans_forward, splits=lambda rank: leading(rank - 1, "points", "out"))


@operation
def kmeans_assign(points: Tensor, centers: Tensor) -> Tensor:
    """For each point along the last axis, the row of `centers` that is nearest, as int64. Ties go to the first."""
    dtype = check_array("points", points, FLOATS, min_ndim=1)
    check_array("centers", centers, dtype, ("count", points.shape[-1]), beside=points)
    if not centers.shape[0]:
        raise shape_error(f"`centers` must have at least one row, found shape {tuple(centers.shape)}")
    return _assign(detached(points), detached(centers))
