"""Triton twins of the sparse and recommender kernels."""

import math

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.autotune(
    [triton.Config({}, num_warps=warps, num_stages=stages) for warps in (8, 4) for stages in (3, 2, 1)], key=["S"]
)
@triton.jit
def _attention(q, k, v, starts, columns, out, scale, S, D: tl.constexpr, BLOCK: tl.constexpr):
    m, base = tl.program_id(0), tl.program_id(1) * S
    queries = q.load([base + m * BLOCK, 0])
    top, total = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    acc = tl.zeros((BLOCK, D), tl.float32)
    first, stop = tl.load(starts + m), tl.load(starts + m + 1)
    column = tl.load(columns + first)
    for i in range(first, stop):
        n = base + column * BLOCK
        column = tl.load(columns + tl.minimum(i + 1, stop - 1))
        scores = tl.dot(queries, k.load([n, 0]).T)
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        p, alpha = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
        total = total * alpha + tl.sum(p, 1)
        acc = tl.dot(p.to(queries.dtype), v.load([n, 0]), acc * alpha[:, None])
        top = new_top
    rows = base + m * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + rows[:, None] * D + tl.arange(0, D), acc / total[:, None])


def attention(q, k, v, starts, columns, block):
    (heads, S, D), out = q.shape, torch.empty_like(q)
    qkv = (TensorDescriptor.from_tensor(x.view(-1, D), [block, D]) for x in (q, k, v))
    _attention[(S // block, heads)](*qkv, starts, columns, out, math.log2(math.e) / math.sqrt(D), S, D, block)
    return out


@triton.autotune(
    [triton.Config({}, num_warps=warps, num_stages=stages) for warps in (4, 8) for stages in (3, 4, 6)], key=["K"]
)
@triton.jit
def _sddmm(a, b, block_rows, block_columns, out, K: tl.constexpr, BLOCK: tl.constexpr):
    i, r = tl.program_id(0), tl.arange(0, BLOCK)
    m, n = tl.load(block_rows + i) * BLOCK, tl.load(block_columns + i) * BLOCK
    acc = tl.zeros((BLOCK, BLOCK), tl.float32)
    for k in range(0, K, 64):
        acc = tl.dot(a.load([m, k]), b.load([n, k]).T, acc)
    tl.store(out + (i * BLOCK + r[:, None]) * BLOCK + r, acc)


def sddmm(a, b, block_rows, block_columns, block):
    out = a.new_empty(len(block_rows), block, block)
    operands = (TensorDescriptor.from_tensor(x, [block, 64]) for x in (a, b))
    _sddmm[(len(out),)](*operands, block_rows, block_columns, out, a.shape[1], block)
    return out


@triton.autotune(
    [triton.Config({"EACH": each}, num_warps=warps) for each in (1, 4) for warps in (1, 2, 4)], key=["batch"]
)
@triton.jit
def _interaction(features, out, batch, F: tl.constexpr, D: tl.constexpr, EACH: tl.constexpr):
    i, j, d = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :], tl.arange(0, D)
    for step in range(EACH):
        b = tl.minimum(tl.program_id(0) * EACH + step, batch - 1)
        x = tl.load(features + (b * F + i) * D + d, mask=i < F, other=0.0)
        row = out + b * (D + F * (F - 1) // 2)
        tl.store(row + d, tl.load(features + b * F * D + d))
        tl.store(row + D + i * (i - 1) // 2 + j, tl.dot(x, x.T), mask=(j < i) & (i < F))


def interaction(features):
    batch, F, D = features.shape
    out = features.new_empty(batch, D + F * (F - 1) // 2)
    _interaction[lambda c: (triton.cdiv(batch, c["EACH"]),)](features, out, batch, F, D)
    return out


@triton.autotune(
    [
        triton.Config({"BU": bu}, num_warps=warps)
        for bu, warps in ((1, 1), (2, 1), (2, 2), (4, 1), (4, 2), (4, 4), (8, 4))
    ],
    key=["U"],
)
@triton.jit
def _adagrad(
    table, moments, ids, starts, samples, gradients, new_rows, new_moments, rate, U, D: tl.constexpr, BU: tl.constexpr
):
    u, d = tl.program_id(0) * BU + tl.arange(0, BU)[:, None], tl.arange(0, D)[None, :]
    first = tl.load(starts + u, mask=u < U, other=0)
    counts = tl.load(starts + u + 1, mask=u < U, other=0) - first
    row = tl.load(ids + u, mask=u < U, other=0)
    old, moment = tl.load(table + row * D + d), tl.load(moments + row)
    gradient = tl.zeros((BU, D), tl.float32)
    i, longest = 0, tl.max(counts)
    while i < longest:
        sample = tl.load(samples + first + i, mask=i < counts, other=0)
        gradient += tl.load(gradients + sample * D + d, mask=i < counts, other=0.0)
        i += 1
    moment += tl.sum(gradient * gradient, 1)[:, None] * (1 / D)
    tl.store(new_moments + u, moment, mask=u < U)
    tl.store(new_rows + u * D + d, old - tl.div_rn(rate, tl.sqrt_rn(moment) + 1e-8) * gradient, mask=u < U)


def adagrad(table, moments, ids, starts, samples, gradients, rate):
    U, D = len(ids), table.shape[1]
    results = table.new_empty(U, D), table.new_empty(U)
    _adagrad[lambda c: (triton.cdiv(U, c["BU"]),)](
        table, moments, ids, starts, samples, gradients, *results, rate, U, D
    )
    return results
