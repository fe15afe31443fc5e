"""`kmeans_assign`: each point's nearest centre, from products that never reach memory.

Since `|x - c|^2 = |x|^2 - 2 * (x . c - |c|^2 / 2)`, the nearest centre has the greatest score, `x . c - |c|^2 / 2`.
Scores round in proportion to `|c|^2`, which far from the origin can dwarf the distances. So each kernel settles what it
can, and leaves a queue of points to the next:

| Kernel            | Settles a point                                                             |
|-------------------|-----------------------------------------------------------------------------|
| `find_cancelling` | whose distance from the centre that `nearest` chose is at least `|c| / 4`   |
| `find_contested`  | for which no other centre scores within the rounding error of that one      |
| `by_differences`  | always, from `|x - c|^2` itself, which is no work for the tensor cores      |
"""

from __future__ import annotations

import math
from typing import Any

import tiledsl as tile
from tiledsl.diagnostics import Code, error
from tiledsl.integrations.arrays import Tensor, as_rows, dtype_of, empty, reshape, swapaxes
from tiledsl.integrations.checks import FLOATS, check_array
from tiledsl.integrations.launching import constrained, launch
from tiledsl.integrations.operation import operation
from tiledsl.integrations.replay import replayed
from tiledsl.ops.gemm.alignment import padded, staged
from tiledsl.ops.rows.tiling import wide, working

_RESIDENT_BYTES = 512
_CANCELLING, _CONTESTED = 0, 1
"""The queues, which are rows of one array and have their lengths in another."""


@tile.kernel
def half_norms(
    centers: tile.Array, out: tile.Array, lengths: tile.Array, BN: tile.Const[int] = 16, BK: tile.Const[int] = 128
) -> None:
    """`|c|^2 / 2` for each centre, and infinity for the rest of `out`, so that no padding is ever the nearest.

    A norm that overflows is NaN, which leaves every point to `by_differences`. It also empties the queues.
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
        products = resident @ centers[n, : resident.shape[1]].T
    else:
        products = tile.zeros((rows.size, n.size), norms.dtype)
        for k in tile.tiles(points.shape[1], BK):
            products += points[rows, k] @ centers[n, k].T
    return products - norms[n][None, :]


@tile.kernel
def nearest(
    points: tile.Array,
    centers: tile.Array,
    norms: tile.Array,
    labels: tile.Array,
    peaks: tile.Array,
    depth: tile.Const[int | None] = None,
    BM: tile.Const[int] = 128,
    BN: tile.Const[int] = 128,
    BK: tile.Const[int] = 64,
) -> None:
    """Points of at most `depth` dimensions stay on the chip while the centres pass. Without it, they are read again."""
    (M, K), N = points.shape, centers.shape[0]
    assert centers.shape[1] == K and (depth is None or depth >= K)
    assert norms.shape == (tile.cdiv(N, BN) * BN,) and labels.shape == peaks.shape == (M,)
    for m in tile.grid(tile.tiles(M, BM)):
        resident = points[m, :depth] if depth else None
        best, first = tile.full((BM, 1), -math.inf, norms.dtype), tile.zeros((BM, 1), tile.int32)
        kept = tile.zeros((BM, BN), norms.dtype)
        for start in range(0, N, BN):
            n = tile.span(start, BN)
            scores = _scores(points, m, resident, centers, norms, n, BK)
            # Keeping each point's best tile of scores costs less than searching every tile. As in argmax, NaN wins.
            peak = scores.reshape(BM, -1, 32).max(axis=1).max(axis=1, keepdims=True)  # independent chains in a thread
            better = ~(peak <= best) & ~tile.isnan(best)
            best, kept = tile.where(better, peak, best), tile.where(better, scores, kept)
            first = tile.where(better, n.start.astype(tile.int32), first)
        labels[m], peaks[m] = tile.minimum(first[:, 0] + kept.argmax(axis=1), N - 1), best[:, 0]


@tile.function
def _push(queues: tile.Array, lengths: tile.Array, queue: int, rows: Any, mask: Any) -> None:
    count = mask.sum()
    if count > 0:
        start = tile.atomic_add(lengths, queue, count.astype(lengths.dtype))
        tile.store(queues, (queue, start + mask.cumsum() - 1), rows, mask=mask)


@tile.kernel
def find_cancelling(
    norms: tile.Array,
    labels: tile.Array,
    peaks: tile.Array,
    queues: tile.Array,
    lengths: tile.Array,
    BM: tile.Const[int] = 1024,
) -> None:
    """By Cauchy-Schwarz, a point is at least `|score - norm| / |c|` from a centre."""
    assert peaks.shape == labels.shape
    for m in tile.grid(tile.tiles(labels.shape[0], BM)):
        peak = peaks[m]
        norm = norms[tile.load(labels, m, fill=-1, mask=peak >= 0)]  # A negative score is far, whatever the norm.
        is_far = (abs(peak - norm) > norm / 2) & tile.isfinite(peak)
        _push(queues, lengths, _CANCELLING, m.index, m.valid & ~is_far)


@tile.kernel
def find_contested(
    points: tile.Array,
    centers: tile.Array,
    norms: tile.Array,
    peaks: tile.Array,
    queues: tile.Array,
    lengths: tile.Array,
    blocks: int,
    depth: tile.Const[int | None] = None,
    BM: tile.Const[int] = 128,
    BN: tile.Const[int] = 128,
) -> None:
    """A score of K terms, whose sums stay near `|c|^2`, is off by under `K + 8` epsilons of the norm."""
    K, N = points.shape[1], centers.shape[0]
    assert centers.shape[1] == K and (depth is None or depth >= K) and blocks > 0
    assert norms.shape == (tile.cdiv(N, BN) * BN,)
    for block in tile.grid(blocks):
        for q in tile.tiles(block * BM, lengths[_CANCELLING], BM, step=blocks * BM):
            rows = tile.load(queues, (_CANCELLING, q), fill=-1)
            resident, peak = points[rows, :depth] if depth else None, peaks[rows][:, None]
            # Two scores may err in opposite directions, and a cancelling peak is at least half of its norm.
            least = peak - abs(peak) * (4 * (K + 8)).astype(peak.dtype) * float(tile.finfo(peak.dtype).eps)
            rivals = tile.zeros(BM, tile.int32)
            for start in range(0, N, BN):
                scores = _scores(points, rows, resident, centers, norms, tile.span(start, BN))
                rivals += (scores >= least).astype(tile.int32).sum(axis=1)
            _push(queues, lengths, _CONTESTED, rows, q.valid & (rivals != 1))


@tile.kernel
def transpose_if_contested(centers: tile.Array, lengths: tile.Array, out: tile.Array, B: tile.Const[int] = 64) -> None:
    """`by_differences` reads the centres by columns, and seldom has anything to do."""
    for n, k in tile.grid(tile.tiles(centers.shape[0], B), tile.tiles(centers.shape[1], B)):
        if lengths[_CONTESTED] > 0:
            out[n, k] = centers[n, k]


@tile.kernel(warps=4)
def by_differences(
    points: tile.Array,
    centers: tile.Array,
    queues: tile.Array,
    lengths: tile.Array,
    labels: tile.Array,
    blocks: int,
    BM: tile.Const[int] = 32,
    BN: tile.Const[int] = 128,
) -> None:
    K, N = points.shape[1], centers.shape[0]
    assert centers.shape[1] == K and blocks > 0
    for block in tile.grid(blocks):
        for q in tile.tiles(block * BM, lengths[_CONTESTED], BM, step=blocks * BM):
            rows = tile.load(queues, (_CONTESTED, q), fill=-1)
            best, label = tile.full(BM, math.inf, working(points.dtype)), tile.zeros(BM, tile.int64)
            for n in tile.tiles(N, BN):
                squares = tile.zeros((BM, BN), best.dtype)
                for k in range(K):
                    squares += tile.square(wide(points[rows, k])[:, None] - wide(centers[n, k])[None, :])
                squares = tile.where(n.valid[None, :], squares, math.inf)
                least = squares.min(axis=1)
                better = ~(least >= best) & ~tile.isnan(best)
                best, label = tile.minimum(best, least), tile.where(better, n.start + squares.argmin(axis=1), label)
            labels[rows] = label


@replayed
def _assign(points: Tensor, centers: Tensor) -> tuple[Tensor]:
    x, (count, dimensions), dtype = as_rows(points), centers.shape, dtype_of(points)
    rows, size, sms = x.shape[0], 128 if dtype.bits == 16 else 64, tile.device(x).sm_count
    norms, peaks = (empty(x, (length,), working(dtype)) for length in (-(-count // size) * size, rows))
    labels, queues, lengths = (empty(x, shape, tile.int64) for shape in ((rows,), (2, rows), (2,)))
    depth = max(1 << (dimensions - 1).bit_length(), 16) if dimensions * dtype.itemsize <= _RESIDENT_BYTES else None
    launch(half_norms, centers, norms, lengths)
    x, centers = staged(x, count), staged(centers, rows)
    # A third warpgroup searches its scores while the other two have the tensor cores.
    height = 192 if dtype.bits == 16 and depth and depth <= 128 else size
    kernel = constrained(nearest, warps=12) if height == 192 else nearest
    launch(kernel, x, centers, norms, labels, peaks, depth, height, size)
    launch(find_cancelling, norms, labels, peaks, queues, lengths)
    # Only the device knows the queues' lengths, so blocks that fill it take turns along them.
    launch(find_contested, x, centers, norms, peaks, queues, lengths, min(rows // size + 1, 2 * sms), depth, size, size)
    height, columns = 16 if dtype == tile.float64 else 32, swapaxes(padded(centers, (dimensions, count)))
    launch(transpose_if_contested, centers, lengths, columns)
    launch(by_differences, x, columns, queues, lengths, labels, min(rows // height + 1, 4 * sms), height)
    return (reshape(labels, *points.shape[:-1]),)


@operation
def kmeans_assign(points: Tensor, centers: Tensor) -> Tensor:
    """For each point along the last axis, the row of `centers` that is nearest, as int64. Ties go to the first."""
    dtype = check_array("points", points, FLOATS, min_ndim=1)
    check_array("centers", centers, dtype, ("count", points.shape[-1]), beside=points)
    if not centers.shape[0]:
        raise error(Code.SHAPE, f"`centers` must have at least one row, found shape {tuple(centers.shape)}")
    return _assign(points, centers)[0]
