"""CSR matrices and graph neural networks."""

import math

import torch
from torch.nn import functional

import tiledsl as tile
from benchmarks.batches import twins_of
from benchmarks.harness import Baseline
from benchmarks.operations.definitions import Row
from tiledsl.integrations.launching import launch

GROUP = "Batch 1"
twin = twins_of(__name__)


def csr(bench, nodes, mean, spread, band=None):
    """Row starts and sorted, distinct columns, with an even number of rows of `mean ± spread` entries."""
    change = torch.randint(-spread, spread + 1, (nodes // 2,), device=bench.device)
    degrees = mean + torch.cat([change, -change])
    starts = functional.pad(degrees.cumsum(0), (1, 0))
    row, band = row_numbers(starts, nodes * mean), band or nodes
    step = band // degrees[row]
    rank = torch.arange(nodes * mean, device=bench.device) - starts[row]
    columns = (row - band // 2).clamp(0, nodes - band) + rank * step + torch.randint_like(row, 1 << 30) % step
    return starts.int(), columns.int()


def row_numbers(starts, entries):
    return torch.repeat_interleave(starts.diff().long(), output_size=entries)


@tile.kernel
def spmv(starts, columns, values, x, y, ROWS: tile.Const = 64, LANES: tile.Const = 8):
    """A CSR matrix times a vector."""
    for r in tile.grid(tile.tiles(y.shape[0], ROWS)):
        at = starts[r][:, None] + tile.arange(LANES, dtype=tile.int32)[None, :]
        stop = tile.load(starts, r.index + 1)[:, None]
        acc = tile.zeros((ROWS, LANES))
        while (at < stop).any():
            live = at < stop
            acc += tile.load(values, at, mask=live) * tile.load(x, tile.load(columns, at, mask=live), mask=live)
            at += LANES
        y[r] = acc.sum(axis=1)


def spmv_row(bench, _):
    n, mean, spread, band = bench.size((1_000_000, 27, 18, 4096), (150, 12, 9, 64))

    def make_arrays():
        return *csr(bench, n, mean, spread, band), *(bench.normal(size, dtype=torch.float32) for size in (n * mean, n))

    def call(starts, columns, values, x):
        launch(spmv, starts, columns, values, x, y := torch.empty_like(x))
        return y

    def reference(starts, columns, values, x):
        return x.new_zeros(n).double().index_add_(0, row_numbers(starts, n * mean), values.double() * x[columns])

    def peer(starts, columns, values, x):
        return torch.sparse_csr_tensor(starts, columns, values, (n, n), device=x.device, check_invariants=False) @ x

    return Row(
        title="CSR SpMV",
        group=GROUP,
        make_arrays=make_arrays,
        call=call,
        reference=reference,
        tolerance=1e-5,
        baseline=Baseline("cuSPARSE", peer),
        bytes=n * (8 * mean + 12),
    )


@tile.kernel
def sage(starts, neighbours, x, w_self, w_neighbours, out, NODES: tile.Const = 64):
    """A GraphSAGE layer: the ReLU of a node's projection plus that of its neighbours' mean."""
    N, F = x.shape
    for n in tile.grid(tile.tiles(N, NODES)):
        first = starts[n]
        degree = starts[tile.span(n.start + 1, NODES)] - first
        total = tile.zeros((NODES, F))
        for j in range(degree.max()):
            ids = tile.load(neighbours, first + j, mask=j < degree, fill=-1)
            total += x[ids, :]
        mean = total * (1 / tile.maximum(degree, 1))[:, None]
        out[n, :] = tile.maximum(x[n, :] @ w_self[:, :] + mean.astype(x.dtype) @ w_neighbours[:, :], 0)


def sage_row(bench, dtype):
    n, mean, spread, f = bench.size((169_344, 12, 6, 128), (150, 5, 4, 32))

    def make_arrays():
        weights = (bench.normal(f, f, scale=scale * f**-0.5, dtype=dtype) for scale in (1, 3))
        return *csr(bench, n, mean, spread), bench.normal(n, f, dtype=dtype), *weights

    def call(starts, neighbours, x, *weights):
        launch(sage, starts, neighbours, x, *weights, out := torch.empty_like(x))
        return out

    def reference(starts, neighbours, x, w_self, w_neighbours):
        x = x.float()
        total = torch.zeros_like(x).index_add_(0, row_numbers(starts, n * mean), x[neighbours])
        return (x @ w_self.float() + total / starts.diff()[:, None] @ w_neighbours.float()).relu()

    return Row(
        title="GraphSAGE layer",
        group=GROUP,
        make_arrays=make_arrays,
        call=call,
        reference=reference,
        baseline=twin("sage"),
        flop=4 * n * f * f,
        bytes=4 * n * (f + mean + 1),
    )


@tile.kernel
def gat(starts, neighbours, source_scores, target_scores, x, out, EDGES: tile.Const = 16):
    """Graph attention: each head's softmax over a node's edges weighs its neighbours' features."""
    N, H, D = x.shape
    for node in tile.grid(N):
        own = target_scores[node, :]
        top, total, acc = tile.full((H,), -math.inf), tile.zeros((H,)), tile.zeros((H, D))
        for e in tile.tiles(starts[node], starts[node + 1], EDGES):
            ids = neighbours[e]
            scores = source_scores[ids, :] + own
            scores = tile.where(e.valid[:, None], tile.where(scores > 0, scores, 0.2 * scores), -math.inf)
            new_top = tile.maximum(top, scores.max(axis=0))
            p, alpha = tile.exp(scores - new_top), tile.exp(top - new_top)
            total = total * alpha + p.sum(axis=0)
            acc = acc * alpha[:, None] + (p[:, :, None] * x[ids, :, :]).sum(axis=0)
            top = new_top
        out[node, :, :] = acc / total[:, None]


def gat_row(bench, dtype):
    n, mean, spread, h, d = bench.size((56_944, 28, 24, 4, 32), (40, 14, 12, 2, 16))

    def make_arrays():
        scores = (bench.normal(n, h, dtype=torch.float32) for _ in range(2))
        return *csr(bench, n, mean, spread), *scores, bench.normal(n, h, d, dtype=dtype)

    def call(*arrays):
        launch(gat, *arrays, out := torch.empty_like(arrays[-1]))
        return out

    def reference(starts, neighbours, source_scores, target_scores, x):
        row = row_numbers(starts, n * mean)
        p = functional.leaky_relu(source_scores[neighbours] + target_scores[row], 0.2).exp()
        p /= p.new_zeros(n, h).index_add_(0, row, p)[row]
        return p.new_zeros(n, h, d).index_add_(0, row, p[:, :, None] * x[neighbours])

    return Row(
        title="GAT edge softmax and aggregation",
        group=GROUP,
        make_arrays=make_arrays,
        call=call,
        reference=reference,
        baseline=twin("gat"),
        bytes=4 * n * (h * d + 2 * h + mean + 1),
    )


@tile.kernel
def sddmm(sources, targets, u, v, out, EDGES: tile.Const = 64):
    """The dot product of the features at each edge's two ends."""
    for e in tile.grid(tile.tiles(out.shape[0], EDGES)):
        out[e] = tile.sum(tile.float32(u[sources[e]]) * tile.float32(v[targets[e]]), axis=1)


def sddmm_row(bench, dtype):
    n, mean, spread, f = bench.size((89_250, 20, 16, 128), (50, 5, 4, 32))

    def make_arrays():
        starts, columns = csr(bench, n, mean, spread)
        return row_numbers(starts, n * mean).int(), columns, *(bench.normal(n, f, dtype=dtype) for _ in range(2))

    def call(sources, targets, u, v):
        launch(sddmm, sources, targets, u, v, out := u.new_empty(n * mean, dtype=torch.float32))
        return out

    return Row(
        title="SDDMM for edge scores",
        group=GROUP,
        make_arrays=make_arrays,
        call=call,
        reference=lambda sources, targets, u, v: (u.float()[sources] * v[targets]).sum(1),
        tolerance=1e-5,
        baseline=twin("sddmm"),
        bytes=n * (4 * f + 12 * mean),
    )


@tile.kernel
def rgcn(starts, sources, targets, norms, x, w, out, EDGES: tile.Const = 64, PARTS: tile.Const = 16):
    """R-GCN: each edge adds its source's features, times its relation's matrix, to its target."""
    for relation, part in tile.grid(w.shape[0], PARTS):
        weight = w[relation]
        for e in tile.tiles(starts[relation] + part * EDGES, starts[relation + 1], EDGES, step=PARTS * EDGES):
            messages = x[sources[e], :] @ weight
            tile.atomic_add(out.at[targets[e], :], messages * norms[e][:, None])


def rgcn_row(bench, dtype):
    n, relations, mean, spread, f = bench.size((40_000, 46, 12_000, 6000, 128), (60, 4, 90, 50, 32))
    edges = relations * mean

    def make_arrays():
        change = torch.linspace(-spread, spread, relations // 2, device=bench.device).long()
        starts = functional.pad((mean + torch.cat([change, -change])).cumsum(0), (1, 0)).int()
        sources, targets = (torch.randperm(edges, device=bench.device).int() % n for _ in range(2))
        norms = torch.rand(edges, device=bench.device) + 0.1
        w = bench.normal(relations, f, f, scale=f**-0.5, dtype=dtype)
        return starts, sources, targets, norms, bench.normal(n, f, dtype=dtype), w

    def call(starts, sources, targets, norms, x, w):
        launch(rgcn, starts, sources, targets, norms, x, w, out := norms.new_zeros(n, f))
        return out

    def reference(starts, sources, targets, norms, x, w):
        messages = (x.float() @ w.float())[row_numbers(starts, edges), sources]
        return norms.new_zeros(n, f).index_add_(0, targets, messages * norms[:, None])

    return Row(
        title="R-GCN gather, matmul and scatter",
        group=GROUP,
        make_arrays=make_arrays,
        call=call,
        reference=reference,
        tolerance=2e-3,
        baseline=twin("rgcn"),
        flop=2 * edges * f * f,
        bytes=12 * edges + 6 * n * f + 2 * relations * f * f,
    )


def rows(bench):
    dtype = bench.size(torch.bfloat16, torch.float16)
    return [make(bench, dtype) for make in (spmv_row, sage_row, gat_row, sddmm_row, rgcn_row)]
