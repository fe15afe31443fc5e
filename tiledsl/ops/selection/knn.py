"""Exact nearest neighbours, without a matrix of all distances.

1. A GEMM scores every pair by `x . p - |p|^2 / 2`, and keeps only the best score of each set of points.
2. The nearest points lie in the best sets, whose distances are then computed from differences.
3. The worst of those sets bounds all the others. If rounding leaves that in doubt, every point is compared.

A set is every eighth point of a run, which one thread holds.
"""

from __future__ import annotations

import math
from typing import Any

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, as_rows, dtype_of, empty, sliced
from tiledsl.integrations.autograd import Differentiable
from tiledsl.integrations.checks import HALVES, check_array
from tiledsl.integrations.launching import launch
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import Launches, Wanted, leading, primitive
from tiledsl.ops.gemm.alignment import for_tma
from tiledsl.ops.rows.tiling import next_power_of_2
from tiledsl.ops.selection.topk import DTYPES, check_count, run_topk

_MAX_K, _MAX_CANDIDATES, _MAX_SCORES = 1024, 1024, 2**27
_LAST = 2**63 - 1
_TINY, _HUGE = 2.0**-90, 2.0**120
"""Between these, a float32 sum of squares has lost nothing to underflow or overflow."""


def _rounding(D: Any) -> Any:
    """A bound on a dot product's error, relative to the product of the norms."""
    return (D + 32) * 2.0**-24


@tile.function
def _squares(x: tile.Array, rows: Any, BD: int, less: Any = lambda d: 0, dtype: Any = tile.float32) -> Any:
    """The squared norm of each of some rows, less a vector whose columns a function gives."""
    total = tile.zeros((rows.size, BD), dtype)
    for d in tile.tiles(x.shape[1], BD):
        total += tile.square((x[rows, d].astype(tile.float32) - less(d)).astype(dtype))
    return total.sum(axis=1)


@tile.kernel
def knn_offsets(points: tile.Array, offsets: tile.Array, BD: tile.Const[int], BN: tile.Const[int] = 32) -> None:
    """They are raised by their points' share of the rounding, and are -inf past the last."""
    N, D = points.shape
    for n in tile.grid(tile.tiles(offsets.shape[0], BN)):
        squares = _squares(points, n, BD)
        offsets[n] = tile.where(n.index < N, squares * (2 * _rounding(D) - 0.5), -math.inf)


@tile.kernel
def knn_scores(
    x: tile.Array, points: tile.Array, offsets: tile.Array, scores: tile.Array, SET: tile.Const[int],
    BM: tile.Const[int] = tile.auto, BN: tile.Const[int] = tile.auto, BK: tile.Const[int] = tile.auto,
) -> None:  # fmt: skip
    assert BN % (8 * SET) == 0
    for m, n in tile.grid(tile.tiles(x.shape[0], BM), tile.tiles(offsets.shape[0], BN)):
        acc = tile.zeros((BM, BN))
        for k in tile.tiles(x.shape[1], BK):
            acc += x[m, k] @ points[n, k].T
        best = (acc + offsets[n][None, :]).reshape(BM, -1, SET, 8).max(axis=2)
        scores[m, tile.span(n.number * (BN // SET), BN // SET)] = best.reshape(BM, -1)


@tile.function
def _keys(x: tile.Array, points: tile.Array, q: Any, ids: Any, BD: int) -> Any:
    """They sort by distance, with NaN last, and then by index."""
    squares = _squares(points, ids, BD, lambda d: x[q, d])
    distances = tile.sqrt(squares)
    if x.dtype != tile.float16 and ((squares < _TINY) | (squares > _HUGE)).any():
        wide = tile.sqrt(_squares(points, ids, BD, lambda d: x[q, d], tile.float64)).astype(tile.float32)
        distances = tile.where((squares < _TINY) | (squares > _HUGE), wide, distances)
    bits = (distances.view(tile.int32) & 0x7FFFFFFF).astype(tile.int64)
    return tile.where(ids < points.shape[0], tile.minimum(bits, 0x7FC00000) << 32 | ids, _LAST)


@tile.kernel
def knn_distances(
    x: Any, points: Any, sets: Any, keys: Any, SET: tile.Const[int], BD: tile.Const[int], BC: tile.Const[int] = 32
) -> None:
    for q, c in tile.grid(x.shape[0], tile.tiles(keys.shape[1], BC)):
        number = sets[q, c.index // SET]
        keys[q, c] = _keys(x, points, q, number // 8 * 8 * SET + number % 8 + c.index % SET * 8, BD)


def _distance(key: Any) -> Any:
    return (key >> 32).astype(tile.int32).view(tile.float32)


@tile.kernel
def knn_finish(
    x: Any, points: Any, scores: Any, keys: Any, distances: Any, indices: Any, BD: tile.Const[int],
    BC: tile.Const[int], BN: tile.Const[int] = 32,
) -> None:  # fmt: skip
    """`scores` are those of the best sets, or None if those are all the sets."""
    (Q, D), k, own = x.shape, distances.shape[1], tile.span(0, BC)
    for q in tile.grid(Q):
        best = tile.sort(tile.load(keys, (q, own), fill=_LAST))
        if scores is not None:
            norm = _squares(x, tile.span(q, 1), BD)[0]
            bound = norm * (1 - 4 * _rounding(D)) - 2 * scores[q, scores.shape[1] - 1]
            worst = tile.square(_distance(best[k - 1])) * (1 + 2.0**-20) + _TINY  # That covers the root's rounding.
            if not (worst < bound < _HUGE and norm < _HUGE):
                best = tile.full(BC, _LAST)
                for n in tile.tiles(points.shape[0], BN):
                    found = _keys(x, points, q, n.index, BD)
                    while (least := found.min()) < best[k - 1]:  # an insertion sort
                        before = tile.where(own.index == 0, -1, tile.roll(best, 1))
                        best = tile.minimum(best, tile.maximum(before, least))
                        found = tile.where(found == least, _LAST, found)
        distances[q, own], indices[q, own] = _distance(best), best & 0xFFFFFFFF


@primitive("distances", "indices")
def knn_forward(wanted: Wanted, queries: Tensor, points: Tensor, k: int) -> Launches:
    results = yield tuple([empty(queries, (*queries.shape[:-1], k), dtype) for dtype in (tile.float32, tile.int64)])
    (rows, width), count, wanted_sets = (queries := as_rows(queries)).shape, points.shape[0], int(k + k // 8 + 4)
    # Larger sets leave fewer scores to select from, and more distances to compute.
    sizes = (16, 8, 4, 2) if dtype_of(points) in HALVES else (4, 2)
    size = next(
        (n for n in sizes if n * wanted_sets <= _MAX_CANDIDATES and n * n * wanted_sets * width <= 16 * count), 1
    )
    sets, BD = tile.cdiv(count, 8 * size) * 8, min(max(next_power_of_2(width), 8), 128)
    launch(knn_offsets, points, offsets := empty(points, (sets * size,), tile.float32), BD)
    operand, kept, step = for_tma(points, rows), min(wanted_sets, sets), max(_MAX_SCORES // sets // 128, 1) * 128
    for start in range(0, rows, step):
        x, *parts = (sliced(each, slice(start, start + step)) for each in (queries, *map(as_rows, results)))
        scores, best = (empty(x, (x.shape[0], columns), tile.float32) for columns in (sets, kept))
        chosen, keys = (empty(x, (x.shape[0], columns), tile.int64) for columns in (kept, kept * size))
        launch(knn_scores, for_tma(x, count), operand, offsets, scores, size)
        run_topk(*(sliced(each, None) for each in (scores, best, chosen)))
        launch(knn_distances, x, points, chosen, keys, size, BD)
        launch(knn_finish, x, points, best if kept < sets else None, keys, *parts, BD, next_power_of_2(kept * size))


_knn = Differentiable(knn_forward, splits=lambda rank: leading(rank - 1, "queries", "distances", "indices"))


@operation
def knn(queries: Tensor, points: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """For each query along the last axis, its float32 distances to the `k` nearest rows of `points`, and those rows.

    The distances are Euclidean, and come from differences. They are sorted, and ties go to the first. `k` is at most
    1024. There is no gradient.
    """
    dtype = check_array("queries", queries, DTYPES, min_ndim=1)
    check_array("points", points, dtype, ("points", queries.shape[-1]), beside=queries)
    return _knn(queries, points, check_count("k", k, points.shape[0], _MAX_K, least=1))  # type: ignore[no-any-return]
