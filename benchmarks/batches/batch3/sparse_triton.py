"""Triton twins of the kernels in `sparse`."""

import torch
import triton
import triton.language as tl

from .maths_triton import INTERPRETED, exp, tuned


@tuned("BLOCK UNROLL", (512, 1, 4, 1), (1024, 1, 4, 1), (256, 9, 4, 1), (512, 3, 4, 1), (1024, 3, 8, 1), (512, 9, 4, 1))
@triton.jit
def _dia_spmv(diagonals, offsets, x, y, size, COUNT: tl.constexpr, BLOCK: tl.constexpr, UNROLL: tl.constexpr):
    n = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for d in tl.range(COUNT, loop_unroll_factor=UNROLL):
        j = n + tl.load(offsets + d)
        total += tl.load(diagonals + d * size + n, n < size, 0.0) * tl.load(x + j, (j >= 0) & (j < size), 0.0)
    tl.store(y + n, total, n < size)


def dia_spmv(diagonals, offsets, x):
    y = torch.empty_like(x)
    _dia_spmv[lambda t: (triton.cdiv(len(x), t["BLOCK"]),)](diagonals, offsets, x, y, len(x), len(offsets))
    return y


@triton.jit
def _add_within_row(row, total, next_row, value):
    return next_row, tl.where(row == next_row, total + value, value)


@triton.jit
def _coo_block(row_ids, column_ids, values, x, y, n, inside, continued):
    row = tl.load(row_ids + n, inside, -1)
    products = tl.load(values + n, inside, 0.0) * tl.load(x + tl.load(column_ids + n, inside, 0))
    _, sums = tl.associative_scan((row, products), 0, _add_within_row)
    tl.atomic_add(y + row, sums, row != tl.load(row_ids + n + 1, continued, -1), sem="relaxed")


@tuned("BLOCK", (128, 1, 1), (256, 1, 1), (256, 2, 1), (512, 4, 1), (1024, 4, 1), (1024, 8, 1), reset_to_zero=["y"])
@triton.jit
def _coo_spmv(row_ids, column_ids, values, x, y, entries, BLOCK: tl.constexpr):
    start, i = tl.program_id(0) * BLOCK, tl.arange(0, BLOCK)
    n = start + i
    if start + BLOCK <= entries:
        _coo_block(row_ids, column_ids, values, x, y, n, i < BLOCK, i < BLOCK - 1)
    else:
        _coo_block(row_ids, column_ids, values, x, y, n, n < entries, n + 1 < entries)


def coo_spmv(row, column, values, x):
    y = torch.zeros_like(x)
    _coo_spmv[lambda t: (triton.cdiv(len(row), t["BLOCK"]),)](row, column, values, x, y, len(row))
    return y


@tuned(
    "ROWS COLUMNS",
    *((32, 128, 4, 1), (16, 128, 4, 1), (32, 128, 8, 1)),
    *((32, 32, 1, 1), (32, 32, 2, 1), (64, 32, 4, 1), (128, 32, 4, 1)),
)
@triton.jit
def _jagged_softmax(values, offsets, out, D: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    d, s = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.program_id(1)
    start, stop = tl.load(offsets + s), tl.load(offsets + s + 1)
    top, total = tl.full((1, COLUMNS), -1e30, tl.float32), tl.zeros((1, COLUMNS), tl.float32)
    first = start
    while first < stop:
        r = first + tl.arange(0, ROWS)[:, None]
        first += ROWS
        scores = tl.load(values + r * D + d, (r < stop) & (d < D), -1e30)
        new_top = tl.maximum(top, tl.max(scores, 0, keep_dims=True))
        total = total * exp(top - new_top) + tl.sum(exp(scores - new_top), 0, keep_dims=True)
        top = new_top
    scale = tl.div_rn(1.0, total)
    first = start
    while first < stop:
        r = first + tl.arange(0, ROWS)[:, None]
        first += ROWS
        inside = (r < stop) & (d < D)
        tl.store(out + r * D + d, exp(tl.load(values + r * D + d, inside, -1e30) - top) * scale, inside)


def jagged_softmax(values, offsets):
    out, width = torch.empty_like(values), values.shape[1]
    _jagged_softmax[lambda t: (triton.cdiv(width, t["COLUMNS"]), len(offsets) - 1)](values, offsets, out, width)
    return out


@tuned("", (2, 1), (4, 1), (8, 1), (16, 1))
@triton.jit
def _farthest_points(points, picks, count, samples: tl.constexpr, BLOCK: tl.constexpr):
    b, n = tl.program_id(0), tl.arange(0, BLOCK)
    points += b * count * 3
    x = tl.load(points + 3 * n, n < count, 0.0)
    y = tl.load(points + 3 * n + 1, n < count, 0.0)
    z = tl.load(points + 3 * n + 2, n < count, 0.0)
    nearest = tl.where(n < count, float("inf"), -1.0)
    current = 0
    for i in range(samples):
        tl.store(picks + b * samples + i, current)
        at = points + 3 * current
        dx, dy, dz = x - tl.load(at), y - tl.load(at + 1), z - tl.load(at + 2)
        nearest = tl.minimum(nearest, dx * dx + dy * dy + dz * dz)
        current = tl.argmax(nearest, 0)


def farthest_points(points, samples):
    clouds, count, _ = points.shape
    picks = points.new_empty(clouds, samples, dtype=torch.int32)
    _farthest_points[(clouds,)](points, picks, count, samples, triton.next_power_of_2(count))
    return picks


@tuned("BN", (64, 4, 2), (64, 4, 3), (64, 4, 1), (64, 2, 2), (32, 2, 3), (128, 4, 1), (128, 4, 2))
@triton.jit
def _maxsim(
    queries, tokens, offsets, candidates, scores,
    LONGEST: tl.constexpr, M: tl.constexpr, D: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    q, d = tl.program_id(1), tl.arange(0, D)
    pair = q * tl.num_programs(0) + tl.program_id(0)
    query = tl.load(queries + (q * M + tl.arange(0, M)[None, :]) * D + d[:, None])
    document = tl.load(candidates + pair)
    start, stop = tl.load(offsets + document), tl.load(offsets + document + 1)
    best = tl.full((BN, M), float("-inf"), tl.float32)
    for first in range(0, LONGEST if INTERPRETED else stop - start, BN):
        n = start + first + tl.arange(0, BN)[:, None]
        similarity = tl.dot(tl.load(tokens + n * D + d[None, :], n < stop, 0.0), query)
        best = tl.maximum(best, tl.where(n < stop, similarity, float("-inf")))
    tl.store(scores + pair, tl.sum(tl.max(best, 0)))


def maxsim(queries, tokens, offsets, candidates, longest):
    scores = torch.empty_like(candidates, dtype=torch.float32)
    _maxsim[tuple(candidates.shape[::-1])](queries, tokens, offsets, candidates, scores, longest, *queries.shape[1:])
    return scores
