"""Block-sparse attention and matrices, embeddings and recommenders."""

import math

import numpy as np
import torch
from torch.nn import functional

import tiledsl as tile
from benchmarks.batches import twins_of
from benchmarks.harness import Baseline
from benchmarks.operations.definitions import Row
from tiledsl.integrations.launching import launch

twin = twins_of(__name__)


def integers(bench, values):
    return torch.tensor(values, dtype=torch.int32, device=bench.device)


def offsets(bench, counts):
    return integers(bench, np.concatenate(([0], counts.cumsum())))


@tile.kernel
def block_sparse_attention(q, k, v, starts, columns, out, BLOCK: tile.Const):
    """Attention of each block of queries to the blocks of keys in its row of a CSR layout."""
    heads, tokens, dim = q.shape
    scale = math.log2(math.e) / math.sqrt(dim)
    for h, m in tile.grid(heads, tile.tiles(tokens, BLOCK)):
        queries = q[h, m]
        top, total, acc = tile.full((BLOCK, 1), -math.inf), tile.zeros((BLOCK, 1)), tile.zeros((BLOCK, dim))
        for i in range(starts[m.number], starts[m.number + 1]):
            n = tile.span(columns[i] * BLOCK, BLOCK)
            scores = tile.dot(queries, k[h, n].T) * scale
            new_top = tile.maximum(top, tile.max(scores, axis=1, keepdims=True))
            p, alpha = tile.exp2(scores - new_top), tile.exp2(top - new_top)
            total = alpha * total + tile.sum(p, axis=1, keepdims=True)
            acc = tile.dot(p.astype(v.dtype), v[h, n], alpha * acc)
            top = new_top
        out[h, m] = acc / total


def attention(bench):
    heads, blocks, block, dim = bench.size((20, 56, 128, 128), (2, 5, 32, 32))
    dtype, tokens = bench.size(torch.bfloat16, torch.float16), blocks * block
    i, j = np.indices((blocks, blocks))
    layout = (abs(i - j) <= 1) | (j == 0) | (np.random.default_rng(0).random(i.shape) < 0.1)

    def make_arrays():
        qkv = (bench.normal(heads, tokens, dim, dtype=dtype) for _ in range(3))
        return *qkv, offsets(bench, layout.sum(1)), integers(bench, j[layout])

    def call(q, *arrays):
        launch(block_sparse_attention, q, *arrays, out := torch.empty_like(q), block)
        return out

    def reference(q, k, v, *_):
        hidden = torch.tensor(~layout, device=q.device).repeat_interleave(block, 0).repeat_interleave(block, 1)
        scores = (q[h].float() @ k[h].float().T / math.sqrt(dim) for h in range(heads))
        return torch.stack([s.masked_fill_(hidden, -math.inf).softmax(1) @ v[h].float() for h, s in enumerate(scores)])

    return Row(
        title="Block-sparse attention, local and random",
        group="Batch 2",
        make_arrays=make_arrays,
        call=call,
        reference=reference,
        baseline=twin("attention", block),
        flop=4 * heads * int(layout.sum()) * block**2 * dim,
        bytes=8 * heads * tokens * dim,
    )


@tile.kernel
def sampled_gemm(a, b, block_rows, block_columns, out, BK: tile.Const = tile.auto):
    """The listed blocks of `a @ b.T`."""
    count, BM, BN = out.shape
    for i in tile.grid(count):
        m, n = tile.span(block_rows[i] * BM, BM), tile.span(block_columns[i] * BN, BN)
        acc = tile.zeros((BM, BN))
        for k in tile.tiles(a.shape[1], BK):
            acc = tile.dot(a[m, k], b[n, k].T, acc)
        out[i] = acc


def sddmm(bench):
    down, across, block, k = bench.size((72, 56, 128, 1600), (5, 4, 32, 72))
    dtype = bench.size(torch.bfloat16, torch.float16)
    coordinates = np.nonzero(np.random.default_rng(0).random((down, across)) < 0.25)
    count = len(coordinates[0])

    def make_arrays():
        dense = (bench.normal(size * block, k, dtype=dtype) for size in (down, across))
        return *dense, *(integers(bench, each) for each in coordinates)

    def call(a, *arrays):
        launch(sampled_gemm, a, *arrays, out := a.new_empty(count, block, block))
        return out

    def reference(a, b, i, j):
        return (a.float() @ b.float().T).view(down, block, across, block)[i.long(), :, j.long()]

    return Row(
        title="Block SDDMM",
        group="Batch 2",
        make_arrays=make_arrays,
        call=call,
        reference=reference,
        baseline=twin("sddmm", block),
        flop=2 * count * block**2 * k,
        bytes=2 * (down + across) * block * k + 2 * count * block**2,
    )


@tile.kernel
def weighted_bags(table, ids, starts, weights, out, CHUNK: tile.Const = 16):
    """The weighted sum of each bag's embeddings."""
    for bag in tile.grid(out.shape[0]):
        total = tile.zeros((table.shape[1],))
        for i in tile.tiles(starts[bag], starts[bag + 1], CHUNK):
            total += (table[ids[i], :] * weights[i][:, None]).sum(axis=0)
        out[bag, :] = total


def embedding_bag(bench):
    size, dim, bags = bench.size((800_000, 96, 16000), (100, 24, 9))
    counts = np.random.default_rng(0).integers(1, 60, bags)
    lookups = int(counts.sum())

    def make_arrays():
        ids = torch.randint(size, (lookups,), dtype=torch.int32, device=bench.device)
        weights = 0.5 + torch.rand(lookups, device=bench.device)
        return bench.normal(size, dim, dtype=torch.float32), ids, offsets(bench, counts), weights

    def call(table, *arrays):
        launch(weighted_bags, table, *arrays, out := table.new_empty(bags, dim))
        return out

    def plain(table, ids, starts, weights):
        return functional.embedding_bag(
            ids, table, starts, mode="sum", per_sample_weights=weights, include_last_offset=True
        )

    return Row(
        title="Weighted embedding bag",
        group="Batch 2",
        make_arrays=make_arrays,
        call=call,
        reference=lambda table, ids, starts, weights: plain(table.double(), ids, starts, weights.double()),
        tolerance=1e-5,
        baseline=Baseline("embedding_bag", plain),
        bytes=4 * dim * (size * -math.expm1(-lookups / size) + bags) + 8 * lookups,
    )


@tile.kernel
def dot_interaction(features, out):
    """DLRM's interaction: the dense feature, and then the dot product of each pair of features."""
    batch, count, dim = features.shape
    for b in tile.grid(batch):
        x = features[b, tile.span(0, 32), :]
        i, j = tile.arange(32)[:, None], tile.arange(32)[None, :]
        out[b, tile.span(0, dim)] = x[0]
        tile.scatter(out, (b, dim + i * (i - 1) // 2 + j), x @ x.T, mask=(j < i) & (i < count))


def interaction(bench):
    batch, count, dim = bench.size((16384, 27, 128), (5, 27, 32))
    dtype, width = bench.size(torch.bfloat16, torch.float16), dim + count * (count - 1) // 2

    def call(features):
        launch(dot_interaction, features, out := features.new_empty(batch, width))
        return out

    def reference(features):
        x, (i, j) = features.float(), torch.tril_indices(count, count, -1, device=features.device)
        return torch.cat((x[:, 0], (x @ x.mT)[:, i, j]), 1)

    return Row(
        title="DLRM dot interaction",
        group="Batch 2",
        make_arrays=lambda: (bench.normal(batch, count, dim, dtype=dtype),),
        call=call,
        reference=reference,
        baseline=twin("interaction"),
        flop=batch * count * (count - 1) * dim,
        bytes=2 * batch * (count * dim + width),
    )


@tile.kernel
def rowwise_adagrad(table, moments, ids, starts, samples, gradients, new_rows, new_moments, rate):
    """For each embedding that a batch used, the sum of its samples' gradients and a row-wise Adagrad step."""
    for u in tile.grid(ids.shape[0]):
        gradient = 0.0
        for i in range(starts[u], starts[u + 1]):
            gradient += gradients[samples[i], :]
        moment = moments[ids[u]] + tile.square(gradient).mean()
        new_moments[u] = moment
        new_rows[u, :] = table[ids[u], :] - rate / (tile.sqrt(moment) + 1e-8) * gradient


def adagrad(bench):
    size, dim, used, batch = bench.size((600_000, 128, 120_000, 30000), (50, 32, 11, 20))
    counts = np.random.default_rng(0).geometric(0.3, used)
    lookups = int(counts.sum())

    def make_arrays():
        table, gradients = (bench.normal(count, dim, dtype=torch.float32) for count in (size, batch))
        ids = torch.randperm(size, device=bench.device)[:used].sort().values.int()
        samples = torch.randint(batch, (lookups,), dtype=torch.int32, device=bench.device)
        return table, torch.rand(size, device=bench.device), ids, offsets(bench, counts), samples, gradients

    def call(table, *arrays):
        results = table.new_empty(used, dim), table.new_empty(used)
        launch(rowwise_adagrad, table, *arrays, *results, 0.1)
        return results

    def reference(table, moments, ids, starts, samples, gradients):
        gradient = functional.embedding_bag(samples, gradients.double(), starts, mode="sum", include_last_offset=True)
        moment = moments[ids] + gradient.square().mean(1)
        return table[ids] - 0.1 / (moment.sqrt() + 1e-8)[:, None] * gradient, moment

    return Row(
        title="Row-wise Adagrad on embeddings",
        group="Batch 2",
        make_arrays=make_arrays,
        call=call,
        reference=reference,
        tolerance=1e-5,
        baseline=twin("adagrad", 0.1),
        bytes=4 * (dim * (2 * used + batch) + 4 * used + lookups),
    )


def rows(bench):
    return [make(bench) for make in (attention, sddmm, embedding_bag, interaction, adagrad)]
