"""Triton twins of the kernels in `vision`."""

import torch
import triton
import triton.language as tl


def _blocks(*pairs):
    return [triton.Config({"BLOCK": block}, num_warps=warps) for block, warps in pairs]


@triton.autotune(_blocks((32, 4), (16, 4), (32, 8), (64, 4), (64, 8), (128, 8)), key=["pixels"])
@triton.jit
def _max_pool(x, y, taps, pixels, H: tl.constexpr, W: tl.constexpr, C: tl.constexpr, BLOCK: tl.constexpr):
    P, Q = (H + 1) // 2, (W + 1) // 2
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    c = tl.arange(0, C)[None, :]
    b, p, q = i // (P * Q), i // Q % P, i % Q
    best, which = tl.full((BLOCK, C), float("-inf"), tl.float32), tl.zeros((BLOCK, C), tl.int32)
    for tap in tl.static_range(9):
        h, w = 2 * p + tap // 3 - 1, 2 * q + tap % 3 - 1
        inside = (i < pixels) & (h >= 0) & (h < H) & (w >= 0) & (w < W)
        value = tl.load(x + ((b * H + h) * W + w) * C + c, inside, float("-inf")).to(tl.float32)
        which = tl.where(value > best, tap, which)
        best = tl.maximum(value, best)
    tl.store(y + i * C + c, best, i < pixels)
    tl.store(taps + i * C + c, which, i < pixels)


def max_pool(x):
    N, H, W, C = x.shape
    y = x.new_empty(N, (H + 1) // 2, (W + 1) // 2, C)
    taps, pixels = torch.empty_like(y, dtype=torch.int8), y.numel() // C
    _max_pool[lambda meta: (triton.cdiv(pixels, meta["BLOCK"]),)](x, y, taps, pixels, H, W, C)
    return y, taps


@triton.autotune(_blocks((2048, 8), (2048, 4), (4096, 4), (4096, 8), (4096, 16), (8192, 16), (8192, 32)), key=["HW"])
@triton.jit
def _group_norm_silu(x, gamma, beta, y, GROUPS, WIDTH: tl.constexpr, HW: tl.constexpr, BLOCK: tl.constexpr):
    size: tl.constexpr = WIDTH * HW
    base, first = tl.program_id(0) * size, tl.program_id(0) % GROUPS * WIDTH
    total, squares = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, size, BLOCK):
        i = start + tl.arange(0, BLOCK)
        values = tl.load(x + base + i, i < size, 0, eviction_policy="evict_last").to(tl.float32)
        total += values
        squares += values * values
    mean = tl.sum(total) / size
    rstd = tl.rsqrt(tl.sum(squares) / size - mean * mean + 1e-5)
    for c in range(WIDTH):
        scale = tl.load(gamma + first + c) * rstd
        shift = tl.load(beta + first + c) - mean * scale
        for start in range(0, HW, BLOCK):
            i = start + tl.arange(0, BLOCK)
            z = tl.load(x + base + c * HW + i, i < HW, 0, eviction_policy="evict_first").to(tl.float32) * scale + shift
            tl.store(y + base + c * HW + i, z * tl.sigmoid(z), i < HW)


def group_norm_silu(x, gamma, beta, groups):
    N, C, H, W = x.shape
    y = torch.empty_like(x)
    _group_norm_silu[(N * groups,)](x, gamma, beta, y, groups, C // groups, H * W)
    return y


@triton.autotune(_blocks((1024, 4), (512, 4), (1024, 8), (2048, 4), (2048, 8), (4096, 8)), key=["HW"])
@triton.jit
def _pixel_shuffle(x, y, HW: tl.constexpr, W: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    o = tl.program_id(0) * 2 * BLOCK + tl.arange(0, 2 * BLOCK)
    base = tl.program_id(1) * 4 * HW
    for dy in tl.static_range(2):
        even = tl.load(x + base + 2 * dy * HW + i, i < HW)
        odd = tl.load(x + base + (2 * dy + 1) * HW + i, i < HW)
        tl.store(y + base + o + (o // (2 * W) + dy) * (2 * W), tl.interleave(even, odd), o < 2 * HW)


def pixel_shuffle(x):
    N, C, H, W = x.shape
    y = x.new_empty(N, C // 4, 2 * H, 2 * W)
    _pixel_shuffle[lambda meta: (triton.cdiv(H * W, meta["BLOCK"]), N * C // 4)](x, y, H * W, W)
    return y
