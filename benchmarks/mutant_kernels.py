"""Right kernels with small tiles, each with a NumPy reference, for `benchmarks.mutants` to break.

Each kernel is the source of one function, and its reference is the function after it.
"""

import math
from typing import NamedTuple

import numpy as np

import tiledsl as tile


def matmul(a, b, c):
    for m, n in tile.grid(tile.tiles(a.shape[0], 16), tile.tiles(b.shape[1], 32)):
        acc = tile.zeros((16, 32), tile.float32)
        for k in tile.tiles(0, a.shape[1], 16):
            acc = acc + a[m, k] @ b[k, n]
        c[m, n] = acc


def matmul_reference(a, b):
    return a @ b


def linear(a, w, bias, c):
    for m, n in tile.grid(tile.tiles(a.shape[0], 16), tile.tiles(w.shape[0], 16)):
        acc = tile.zeros((16, 16), tile.float32)
        for k in tile.tiles(0, a.shape[1], 16):
            acc = acc + a[m, k] @ w[n, k].T
        c[m, n] = tile.maximum(acc + bias[n][None, :], 0.0)


def linear_reference(a, w, bias):
    return np.maximum(a @ w.T + bias, 0)


def attention(q, k, v, out):
    for h, m in tile.grid(q.shape[0], tile.tiles(q.shape[1], 16)):
        row_max = tile.full((16, 1), -math.inf, tile.float32)
        row_sum = tile.zeros((16, 1), tile.float32)
        acc = tile.zeros((16, 16), tile.float32)
        for n in tile.tiles(0, k.shape[1], 16):
            scores = tile.where(n.valid[None, :], q[h, m, :] @ k[h, n, :].T * 0.25, -math.inf)
            new_max = tile.maximum(row_max, tile.max(scores, axis=1, keepdims=True))
            weights = tile.exp(scores - new_max)
            rescale = tile.exp(row_max - new_max)
            row_sum = row_sum * rescale + tile.sum(weights, axis=1, keepdims=True)
            acc = acc * rescale + weights.astype(v.dtype) @ v[h, n, :]
            row_max = new_max
        out[h, m, :] = acc / row_sum


def _softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def attention_reference(q, k, v):
    return _softmax(q @ k.mT * 0.25) @ v


def windowed(q, k, v, out):
    for m in tile.grid(tile.tiles(q.shape[0], 16)):
        row_max = tile.full((16, 1), -3e38, tile.float32)
        row_sum = tile.zeros((16, 1), tile.float32)
        acc = tile.zeros((16, 16), tile.float32)
        for n in tile.tiles(max(m.start - 40, 0), m.stop, 16):
            keep = (n.index[None, :] <= m.index[:, None]) & (n.index[None, :] >= m.index[:, None] - 40)
            scores = tile.where(keep, q[m, :] @ k[n, :].T * 0.25, -math.inf)
            new_max = tile.maximum(row_max, tile.max(scores, axis=1, keepdims=True))
            weights = tile.exp(scores - new_max)
            rescale = tile.exp(row_max - new_max)
            row_sum = row_sum * rescale + tile.sum(weights, axis=1, keepdims=True)
            acc = acc * rescale + weights.astype(v.dtype) @ v[n, :]
            row_max = new_max
        out[m, :] = acc / row_sum


def windowed_reference(q, k, v):
    behind = np.arange(len(q))[:, None] - np.arange(len(q))
    return _softmax(np.where((behind >= 0) & (behind <= 40), q @ k.T * 0.25, -np.inf)) @ v


def softmax(x, out):
    for m in tile.grid(tile.tiles(x.shape[0], 4)):
        row_max = tile.full((4, 1), -math.inf, tile.float32)
        row_sum = tile.zeros((4, 1), tile.float32)
        for n in tile.tiles(0, x.shape[1], 32):
            values = tile.load(x.at[m, n], fill=-math.inf).astype(tile.float32)
            new_max = tile.maximum(row_max, tile.max(values, axis=1, keepdims=True))
            row_sum = row_sum * tile.exp(row_max - new_max) + tile.sum(
                tile.exp(values - new_max), axis=1, keepdims=True
            )
            row_max = new_max
        for n in tile.tiles(0, x.shape[1], 32):
            out[m, n] = tile.exp(x[m, n] - row_max) / row_sum


def softmax_reference(x):
    return _softmax(x)


def layer_norm(x, gain, bias, out):
    for m in tile.grid(tile.tiles(x.shape[0], 4)):
        total = tile.zeros((4, 1), tile.float32)
        for n in tile.tiles(0, x.shape[1], 32):
            total = total + tile.sum(x[m, n], axis=1, keepdims=True)
        mean = total / x.shape[1]
        squares = tile.zeros((4, 1), tile.float32)
        for n in tile.tiles(0, x.shape[1], 32):
            centred = tile.where(n.valid[None, :], x[m, n] - mean, 0.0)
            squares = squares + tile.sum(centred * centred, axis=1, keepdims=True)
        scale = tile.rsqrt(squares / x.shape[1] + 1e-5)
        for n in tile.tiles(0, x.shape[1], 32):
            out[m, n] = (x[m, n] - mean) * scale * gain[n][None, :] + bias[n][None, :]


def layer_norm_reference(x, gain, bias):
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * gain + bias


def rms_norm(x, residual, gain, out):
    for row in tile.grid(x.shape[0]):
        squares = tile.zeros((32,), tile.float32)
        for n in tile.tiles(0, x.shape[1], 32):
            values = x[row, n].astype(tile.float32) + residual[row, n]
            squares = squares + values * values
        scale = tile.rsqrt(tile.sum(squares) / x.shape[1] + 1e-6)
        for n in tile.tiles(0, x.shape[1], 32):
            out[row, n] = (x[row, n].astype(tile.float32) + residual[row, n]) * scale * gain[n]


def rms_norm_reference(x, residual, gain):
    return (x + residual) / np.sqrt(((x + residual) ** 2).mean(1, keepdims=True) + 1e-6) * gain


def prefix_sum(x, out):
    for row in tile.grid(x.shape[0]):
        before = tile.zeros((1,), tile.float32)
        for n in tile.tiles(0, x.shape[1], 32):
            out[row, n] = before + tile.cumsum(x[row, n], axis=0)
            before = before + tile.sum(x[row, n])


def prefix_sum_reference(x):
    return x.cumsum(1)


def arg_max(x, best, place):
    for m in tile.grid(tile.tiles(x.shape[0], 4)):
        row_max = tile.full((4,), -math.inf, tile.float32)
        index = tile.zeros((4,), tile.int64)
        for n in tile.tiles(0, x.shape[1], 32):
            values = tile.load(x.at[m, n], fill=-math.inf)
            top = tile.max(values, axis=1)
            index = tile.where(top > row_max, tile.argmax(values, axis=1) + n.start, index)
            row_max = tile.maximum(row_max, top)
        best[m] = row_max
        place[m] = index


def arg_max_reference(x):
    return x.max(1), x.argmax(1)


def embedding_sum(table, ids, weights, out):
    for bag, d in tile.grid(ids.shape[0], tile.tiles(table.shape[1], 16)):
        acc = tile.zeros((16,), tile.float32)
        for n in tile.tiles(0, ids.shape[1], 8):
            acc = acc + tile.sum(table[ids[bag, n], d] * weights[bag, n][:, None], axis=0)
        out[bag, d] = acc


def embedding_sum_reference(table, ids, weights):
    return (table[ids] * weights[:, :, None]).sum(1)


def cross_entropy(logits, labels, loss):
    for m in tile.grid(tile.tiles(logits.shape[0], 4)):
        row_max = tile.full((4,), -math.inf, tile.float32)
        row_sum = tile.zeros((4,), tile.float32)
        chosen = tile.zeros((4,), tile.float32)
        for n in tile.tiles(0, logits.shape[1], 32):
            values = tile.load(logits.at[m, n], fill=-math.inf)
            new_max = tile.maximum(row_max, tile.max(values, axis=1))
            row_sum = row_sum * tile.exp(row_max - new_max) + tile.sum(tile.exp(values - new_max[:, None]), axis=1)
            chosen = chosen + tile.sum(tile.where(n.index[None, :] == labels[m][:, None], values, 0.0), axis=1)
            row_max = new_max
        loss[m] = tile.log(row_sum) + row_max - chosen


def cross_entropy_reference(logits, labels):
    row_max = logits.max(1)
    return np.log(np.exp(logits - row_max[:, None]).sum(1)) + row_max - logits[np.arange(len(labels)), labels]


def segment_mean(x, offsets, out):
    assert offsets.shape[0] == out.shape[0] + 1
    for segment, d in tile.grid(out.shape[0], tile.tiles(x.shape[1], 16)):
        acc = tile.zeros((16,), tile.float32)
        for n in tile.tiles(offsets[segment], offsets[segment + 1], 8):
            acc = acc + tile.sum(x[n, d], axis=0)
        out[segment, d] = acc / max(offsets[segment + 1] - offsets[segment], 1)


def segment_mean_reference(x, offsets, out):
    for segment in range(len(out)):
        rows = x[offsets[segment] : offsets[segment + 1]]
        out[segment] = rows.sum(0) / max(len(rows), 1)


def stencil(x, out):
    for m, n in tile.grid(tile.tiles(x.shape[0], 8), tile.tiles(x.shape[1], 16)):
        across = x[m, tile.span(n.start - 1, 16)] + x[m, tile.span(n.start + 1, 16)]
        down = x[tile.span(m.start - 1, 8), n] + x[tile.span(m.start + 1, 8), n]
        out[m, n] = across + down - x[m, n] * 4.0


def stencil_reference(x):
    padded = np.pad(x, 1)
    return padded[1:-1, :-2] + padded[1:-1, 2:] + padded[:-2, 1:-1] + padded[2:, 1:-1] - 4 * x


def column_statistics(x, sums, least):
    for n in tile.grid(tile.tiles(x.shape[1], 16)):
        total = tile.zeros((16,), tile.float32)
        low = tile.full((16,), math.inf, tile.float32)
        for m in tile.tiles(0, x.shape[0], 8):
            total = total + tile.sum(tile.where(m.valid[:, None], x[m, n] * 2.0 + 0.25, 0.0), axis=0)
            low = tile.minimum(low, tile.min(tile.load(x.at[m, n], fill=math.inf), axis=0))
        sums[n] = total
        least[n] = low


def column_statistics_reference(x):
    return (2 * x + 0.25).sum(0), x.min(0)


def upper_update(x, y, c):
    for m, n in tile.grid(tile.tiles(c.shape[0], 8), tile.tiles(c.shape[1], 8)):
        above = m.index[:, None] < n.index[None, :]
        tile.store(c.at[m, n], c[m, n] * 0.5 + x[m][:, None] * y[n][None, :], mask=above)


def upper_update_reference(x, y, c):
    return np.where(np.triu(np.ones(c.shape, bool), 1), c * 0.5 + np.outer(x, y), c)


class Sample(NamedTuple):
    function: object
    reference: object
    signature: str
    sizes: dict
    """For one `allclose`: a few whole tiles each way, as a quick test has."""


SAMPLES = [
    Sample(matmul, matmul_reference, "bf16[M,K], bf16[K,N], bf16[M,N]", {"M": 64, "K": 64, "N": 64}),
    Sample(linear, linear_reference, "f16[M,K], f16[N,K], f16[N], f16[M,N]", {"M": 64, "K": 64, "N": 64}),
    Sample(
        attention,
        attention_reference,
        "bf16[H,S,16], bf16[H,T,16], bf16[H,T,16], bf16[H,S,16]",
        {"H": 2, "S": 64, "T": 64},
    ),
    Sample(windowed, windowed_reference, "f16[S,16], f16[S,16], f16[S,16], f16[S,16]", {"S": 128}),
    Sample(softmax, softmax_reference, "bf16[M,N], bf16[M,N]", {"M": 16, "N": 128}),
    Sample(layer_norm, layer_norm_reference, "f32[M,N], f32[N], f32[N], f32[M,N]", {"M": 16, "N": 128}),
    Sample(rms_norm, rms_norm_reference, "bf16[M,N], bf16[M,N], bf16[N], bf16[M,N]", {"M": 4, "N": 128}),
    Sample(prefix_sum, prefix_sum_reference, "f32[M,N], f32[M,N]", {"M": 4, "N": 128}),
    Sample(arg_max, arg_max_reference, "f32[M,N], f32[M], i64[M]", {"M": 16, "N": 128}),
    Sample(
        embedding_sum,
        embedding_sum_reference,
        "f32[V,D], i32[B,L], f32[B,L], f32[B,D]",
        {"V": 64, "D": 64, "B": 4, "L": 32},
    ),
    Sample(cross_entropy, cross_entropy_reference, "f32[M,V], i32[M], f32[M]", {"M": 16, "V": 128}),
    Sample(segment_mean, segment_mean_reference, "f32[T,D], i32[O], f32[B,D]", {"T": 64, "D": 64, "O": 5, "B": 4}),
    Sample(stencil, stencil_reference, "f32[M,N], f32[M,N]", {"M": 32, "N": 64}),
    Sample(column_statistics, column_statistics_reference, "f32[M,N], f32[N], f32[N]", {"M": 32, "N": 64}),
    Sample(upper_update, upper_update_reference, "f32[M], f32[N], f32[M,N]", {"M": 32, "N": 32}),
]
