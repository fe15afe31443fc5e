"""Sparse formats, jagged tensors, point clouds and retrieval."""

import itertools
import math

import torch
from torch.nn import functional

import tiledsl as tile
from benchmarks.batches import twins_of
from benchmarks.operations.definitions import Row
from tiledsl.integrations.launching import launch

GROUP = "Batch 3"
twin = twins_of(__name__)


def jagged_offsets(bench, count, shortest, longest):
    """The offsets of `count` segments of random lengths. They are the same each time."""
    lengths = torch.randint(shortest, longest + 1, (count,), generator=torch.Generator().manual_seed(0))
    offsets = functional.pad(lengths.cumsum(0), (1, 0))
    return offsets.to(bench.device, torch.int32), int(offsets[-1])


@tile.kernel
def dia_spmv(diagonals, offsets, x, y, BLOCK: tile.Const = 1024):
    """`y = A x`, where `diagonals[d, i]` is `A[i, i + offsets[d]]`."""
    for n in tile.grid(tile.tiles(y.shape[0], BLOCK)):
        total = 0.0
        for d in range(offsets.shape[0]):
            total += diagonals[d, n] * x[n.index + offsets[d]]
        y[n] = total


def dia(bench):
    side = bench.size(140, 11)
    size = side**3
    shifts = [(i * side + j) * side + k for i, j, k in itertools.product((-1, 0, 1), repeat=3)]

    def call(diagonals, offsets, x):
        launch(dia_spmv, diagonals, offsets, x, y := torch.empty_like(x))
        return y

    def reference(diagonals, _, x):
        padded = functional.pad(x.double(), (shifts[-1], shifts[-1]))
        return sum(row * padded[shifts[-1] + shift :][:size] for row, shift in zip(diagonals, shifts, strict=True))

    return Row(
        title="DIA SpMV, 27 diagonals",
        group=GROUP,
        make_arrays=lambda: (
            bench.normal(27, size, dtype=torch.float32),
            torch.tensor(shifts, dtype=torch.int32, device=bench.device),
            bench.normal(size, dtype=torch.float32),
        ),
        call=call,
        reference=reference,
        tolerance=1e-5,
        baseline=twin("dia_spmv"),
        bytes=4 * 29 * size,
    )


def add_within_row(earlier, later):
    return later[0], tile.where(earlier[0] == later[0], earlier[1] + later[1], later[1])


@tile.kernel
def coo_spmv(row_ids, column_ids, values, x, y, BLOCK: tile.Const = 1024):
    """`y += A x` for entries sorted by row: a segmented scan, then one atomic for each run of a row."""
    for n in tile.grid(tile.tiles(values.shape[0], BLOCK)):
        row = tile.load(row_ids.at[n], fill=-1)
        _, sums = tile.scan(add_within_row, (row, values[n] * x[column_ids[n]]), axis=0)
        following = tile.load(row_ids.at[tile.span(n.start + 1, BLOCK, stop=n.stop)], fill=-1)
        tile.atomic_add(y.at[row], sums, mask=row != following)


def coo(bench):
    size, entries = bench.size((900_000, 15_000_001), (130, 1500))

    def make_arrays():
        row = torch.randint(size, (entries,), device=bench.device, dtype=torch.int32).sort().values
        column = (row + torch.randint_like(row, -2000, 2000)) % size
        return row, column, bench.normal(entries, dtype=torch.float32), bench.normal(size, dtype=torch.float32)

    def call(row, column, values, x):
        launch(coo_spmv, row, column, values, x, y := torch.zeros_like(x))
        return y

    def reference(row, column, values, x):
        return torch.zeros_like(x).double().index_add(0, row, values.double() * x[column])

    return Row(
        title="COO SpMV by segmented scan",
        group=GROUP,
        make_arrays=make_arrays,
        call=call,
        reference=reference,
        tolerance=1e-5,
        baseline=twin("coo_spmv"),
        bytes=12 * entries + 8 * size,
    )


@tile.kernel
def jagged_softmax(values, offsets, out, ROWS: tile.Const = 32):
    """The softmax of each column, over the rows of each segment."""
    for s in tile.grid(offsets.shape[0] - 1):
        x, y = values.window(offsets[s], offsets[s + 1]), out.window(offsets[s], offsets[s + 1])
        top, total = -math.inf, 0.0
        for r in tile.tiles(x.shape[0], ROWS):
            scores = tile.where(r.valid[:, None], x[r, :], -math.inf)
            new_top = tile.maximum(top, scores.max(axis=0))
            total = total * tile.exp(top - new_top) + tile.exp(scores - new_top).sum(axis=0)
            top = new_top
        for r in tile.tiles(x.shape[0], ROWS):
            y[r, :] = tile.exp(x[r, :] - top) * (1 / total)


def softmax(bench):
    segments, longest, width = bench.size((3000, 200, 96), (5, 70, 24))
    offsets, total = jagged_offsets(bench, segments, 1, longest)

    def call(values, offsets):
        launch(jagged_softmax, values, offsets, out := torch.empty_like(values))
        return out

    def reference(values, offsets):
        segment, weights = torch.repeat_interleave(offsets.diff()), values.double().exp()
        return weights / weights.new_zeros(segments, width).index_add(0, segment, weights)[segment]

    return Row(
        title="Jagged softmax",
        group=GROUP,
        make_arrays=lambda: (bench.normal(total, width, dtype=torch.float32), offsets.clone()),
        call=call,
        reference=reference,
        tolerance=1e-5,
        baseline=twin("jagged_softmax"),
        bytes=8 * total * width,
    )


@tile.kernel
def farthest_points(points, picks):
    """Starts from each cloud's first point, and keeps picking the one that is farthest from those picked."""
    for b in tile.grid(points.shape[0]):
        cloud = points[b]
        nearest = tile.full(cloud.shape[0], math.inf)
        current = 0
        for i in range(picks.shape[1]):
            picks[b, i] = current
            nearest = tile.minimum(nearest, tile.square(cloud - points[b, current]).sum(axis=1))
            current = nearest.argmax()


def sampling(bench):
    clouds, count, samples = bench.size((256, 2000, 192), (2, 75, 9))

    def call(points):
        launch(farthest_points, points, picks := points.new_empty(clouds, samples, dtype=torch.int32))
        return picks

    def error(results, points):
        nearest, wrong = torch.full_like(points[..., 0], math.inf), 0
        for picked in results[0].T:
            current = nearest.argmax(1)
            wrong += (picked != current).sum()
            nearest = nearest.minimum((points - points.take_along_dim(current[:, None, None], 1)).square().sum(-1))
        return float(wrong)

    return Row(
        title="Farthest point sampling",
        group=GROUP,
        # Whole coordinates make the distances exact, so that every order of summation picks the same points.
        make_arrays=lambda: (torch.randint(2048, (clouds, count, 3), device=bench.device).float(),),
        call=call,
        error=error,
        tolerance=0.5,
        baseline=twin("farthest_points", samples),
        bytes=clouds * (12 * count + 4 * samples),
    )


@tile.kernel
def maxsim(queries, tokens, offsets, candidates, scores, BN: tile.Const = 64):
    """ColBERT's score of each candidate document: the sum over query tokens of the best match in it."""
    for q, c in tile.grid(*candidates.shape):
        query, document = queries[q], candidates[q, c]
        best = tile.full(query.shape[0], -math.inf)
        for n in tile.tiles(offsets[document], offsets[document + 1], BN):
            similarity = query @ tokens[n, :].T
            best = tile.maximum(best, tile.where(n.valid, similarity, -math.inf).max(axis=1))
        scores[q, c] = best.sum()


def reranking(bench):
    queries, each, documents, longest, dim = bench.size((32, 250, 12_000, 180, 128), (2, 3, 7, 90, 32))
    dtype = bench.size(torch.bfloat16, torch.float16)
    offsets, total = jagged_offsets(bench, documents, 20, longest)

    def make_arrays():
        candidates = torch.randperm(documents, device=bench.device)[: queries * each].view(queries, each).int()
        query = bench.normal(queries, 32, dim, dtype=dtype)
        return query, bench.normal(total, dim, dtype=dtype), offsets.clone(), candidates

    def call(query, *rest):
        launch(maxsim, query, *rest, scores := query.new_empty(queries, each, dtype=torch.float32))
        return scores

    def reference(query, tokens, offsets, candidates):
        at = offsets[candidates][..., None] + torch.arange(longest, device=tokens.device)
        padded = tokens[at.minimum(offsets[candidates + 1][..., None] - 1)].float()
        return torch.einsum("qid,qcjd->qcij", query.float(), padded).amax(-1).sum(-1)

    read = queries * each * total / documents
    return Row(
        title="ColBERT MaxSim",
        group=GROUP,
        make_arrays=make_arrays,
        call=call,
        reference=reference,
        tolerance=1e-3,
        baseline=twin("maxsim", longest),
        flop=2 * 32 * dim * read,
        bytes=2 * dim * read,
    )


def rows(bench):
    return [row(bench) for row in (dia, coo, softmax, sampling, reranking)]
