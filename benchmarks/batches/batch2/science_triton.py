"""Triton twins of the linear algebra and signal processing kernels."""

import torch
import triton
import triton.language as tl


@triton.autotune(
    [triton.Config({"BB": bb}, num_warps=warps) for bb, warps in ((1, 1), (2, 1), (2, 2), (4, 4), (1, 2))],
    key=["batch"],
)
@triton.jit
def _cholesky(matrices, factors, batch, N: tl.constexpr, BB: tl.constexpr):
    b = tl.program_id(0) * BB + tl.arange(0, BB)[:, None, None]
    i, k = tl.arange(0, N)[None, :, None], tl.arange(0, N)[None, None, :]
    at = (tl.minimum(b, batch - 1) * N + i) * N + k
    a = tl.load(matrices + at)
    for j in tl.static_range(N):
        column = tl.sum(tl.where(k == j, a, -0.0), 2, keep_dims=True)
        row = tl.sum(tl.where(i == j, a, -0.0), 1, keep_dims=True)
        scale = tl.rsqrt(tl.sum(tl.where(k == j, row, -0.0), 2, keep_dims=True))
        column, row = tl.where(i >= j, column * scale, 0.0), tl.where(k >= j, row * scale, 0.0)
        a = tl.where(k == j, column, a - column * row)
    tl.store(factors + at, a, mask=b < batch)


def cholesky(matrices):
    (batch, N, _), factors = matrices.shape, torch.empty_like(matrices)
    _cholesky[lambda c: (triton.cdiv(batch, c["BB"]),)](matrices, factors, batch, N)
    return factors


@triton.autotune(
    [
        triton.Config({"BLOCK": block}, num_warps=warps)
        for block, warps in ((512, 4), (256, 4), (128, 4), (256, 2), (512, 8), (1024, 8))
    ],
    key=["samples"],
)
@triton.jit
def _decimation(signal, taps, out, samples, length, TAPS: tl.constexpr, BLOCK: tl.constexpr):
    c, n, phase = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, 4)[None, :]
    frames = signal + c * samples + n[:, None] * 4 + phase
    acc = tl.zeros((BLOCK, 4), tl.float32)
    for j in tl.static_range(0, TAPS, 4):
        acc += tl.load(frames + j, mask=n[:, None] < length, other=0.0) * tl.load(taps + j + phase)
    tl.store(out + c * length + n, tl.sum(acc, 1), mask=n < length)


def decimation(signal, taps):
    channels, samples = signal.shape
    length = (samples - len(taps)) // 4 + 1
    out = signal.new_empty(channels, length)
    _decimation[lambda c: (triton.cdiv(length, c["BLOCK"]), channels)](signal, taps, out, samples, length, len(taps))
    return out


@triton.jit
def _compose(decay, y, later_decay, later_y):
    return decay * later_decay, y * later_decay + later_y


@triton.autotune(
    [
        triton.Config({"BLOCK": block}, num_warps=warps, num_stages=1)
        for block, warps in ((2048, 4), (1024, 4), (1024, 8), (2048, 8), (4096, 8), (512, 4))
    ],
    key=["T"],
)
@triton.jit
def _iir(signal, poles, out, T: tl.constexpr, BLOCK: tl.constexpr):
    c, i = tl.program_id(0), tl.arange(0, BLOCK)
    pole, state = tl.load(poles + c), 0.0
    x = tl.load(signal + c * T + i, mask=i < T, other=0.0)
    for start in range(0, T, BLOCK):
        t = start + i
        ahead = tl.load(signal + c * T + t + BLOCK, mask=t + BLOCK < T, other=0.0)
        decay, y = tl.associative_scan((tl.full((BLOCK,), 1.0, tl.float32) * pole, (1 - pole) * x), 0, _compose)
        y += decay * state
        tl.store(out + c * T + t, y, mask=t < T)
        state, x = tl.sum(tl.where(i == BLOCK - 1, y, 0.0)), ahead


def iir(signal, poles):
    out = torch.empty_like(signal)
    _iir[(len(signal),)](signal, poles, out, signal.shape[1])
    return out
