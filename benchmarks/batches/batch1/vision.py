"""CNN layers: convolutions, pooling, normalisation and a change of layout."""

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


@tile.kernel
def strided_conv(x, w, y, TH: tile.Const = 8, TW: tile.Const = 16, BK: tile.Const = 128, BC: tile.Const = 64):
    """A 3x3 convolution with stride 2 and padding 1, in NHWC, as an implicit GEMM."""
    N, P, Q, K = y.shape
    for b, p, q, k in tile.grid(N, tile.tiles(P, TH), tile.tiles(Q, TW), tile.tiles(K, BK)):
        acc = tile.zeros((TH * TW, BK))
        for r in range(3):
            for s in range(3):
                for c in tile.tiles(x.shape[3], BC):
                    patch = x[b, 2 * p.index + r - 1, 2 * q.index + s - 1, c]
                    acc += patch.reshape(TH * TW, BC) @ w[k, r, s, c].T
        y[b, p, q, k] = acc.reshape(TH, TW, BK)


def strided_conv_row(bench, dtype):
    n, size, c, k = bench.size((96, 64, 128, 256), (2, 18, 24, 40))

    def call(x, w):
        launch(strided_conv, x, w, y := x.new_empty(n, size // 2, size // 2, k))
        return y

    def plain(x, w):
        return functional.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), stride=2, padding=1).permute(0, 2, 3, 1)

    return Row(
        title="3x3 convolution with stride 2",
        group=GROUP,
        make_arrays=lambda: (
            bench.normal(n, size, size, c, dtype=dtype),
            bench.normal(k, 3, 3, c, scale=(9 * c) ** -0.5, dtype=dtype),
        ),
        call=call,
        reference=lambda x, w: plain(x.float(), w.float()),
        baseline=Baseline("cuDNN", plain),
        flop=18 * n * (size // 2) ** 2 * c * k,
        bytes=2 * (n * size**2 * (c + k // 4) + 9 * c * k),
    )


@tile.kernel
def depthwise_conv(x, w, y, TH: tile.Const = 8, TW: tile.Const = 8, BC: tile.Const = 64):
    """A 7x7 depthwise convolution with padding 3, in NHWC."""
    N, H, W, C = x.shape
    for b, i, j, c in tile.grid(N, tile.tiles(H, TH), tile.tiles(W, TW), tile.tiles(C, BC)):
        acc = tile.zeros((TH, TW, BC))
        for r in range(7):
            for s in tile.unroll(range(7)):
                patch = x[b, tile.span(i.start + r - 3, TH), tile.span(j.start + s - 3, TW), c]
                acc += patch.astype(tile.float32) * w[r, s, c].astype(tile.float32)
        y[b, i, j, c] = acc


def depthwise_conv_row(bench, dtype):
    n, size, c = bench.size((48, 56, 128), (2, 11, 72))

    def make_arrays():
        w = bench.normal(c, 1, 7, 7, scale=1 / 7, dtype=dtype)
        taps = w[:, 0].permute(1, 2, 0).contiguous()
        return bench.normal(n, size, size, c, dtype=dtype), taps, w.to(memory_format=torch.channels_last)

    def call(x, taps, _):
        launch(depthwise_conv, x, taps, y := torch.empty_like(x))
        return y

    def plain(x, _, w):
        return functional.conv2d(x.permute(0, 3, 1, 2), w, padding=3, groups=c).permute(0, 2, 3, 1)

    return Row(
        title="7x7 depthwise convolution",
        group=GROUP,
        make_arrays=make_arrays,
        call=call,
        reference=lambda *arrays: plain(*(x.float() for x in arrays)),
        baseline=Baseline("cuDNN", plain),
        bytes=4 * n * size**2 * c,
    )


@tile.kernel
def max_pool(x, y, taps, PIXELS: tile.Const = 32):
    """3x3 max pooling with stride 2 and padding 1, in NHWC, and the tap that gave each maximum."""
    N, P, Q, C = y.shape
    for b, p, q in tile.grid(N, P, tile.tiles(Q, PIXELS)):
        best = tile.full((PIXELS, C), -math.inf, x.dtype)
        which = tile.zeros((PIXELS, C), tile.int8)
        for tap in tile.unroll(range(9)):
            value = tile.load(x.at[b, 2 * p + tap // 3 - 1, 2 * q.index + tap % 3 - 1, :], fill=-math.inf)
            better = value > best
            best = tile.where(better, value, best)
            which = tile.where(better, tap, which)
        y[b, p, q, :] = best
        taps[b, p, q, :] = which


def max_pool_row(bench, dtype):
    n, size, c = bench.size((128, 112, 64), (2, 13, 32))
    half = (size + 1) // 2

    def call(x):
        y, taps = x.new_empty(n, half, half, c), x.new_empty(n, half, half, c, dtype=torch.int8)
        launch(max_pool, x, y, taps)
        return y, taps

    def reference(x):
        windows = functional.pad(x.float(), (0, 0, 1, 1, 1, 1), value=-math.inf).unfold(1, 3, 2).unfold(2, 3, 2)
        y, taps = windows.flatten(-2).max(-1)
        return y, taps.float()

    return Row(
        title="3x3 max pooling with argmax",
        group=GROUP,
        make_arrays=lambda: (bench.normal(n, size, size, c, dtype=dtype),),
        call=call,
        reference=reference,
        tolerance=1e-6,
        baseline=twin("max_pool"),
        bytes=n * c * (2 * size**2 + 3 * half**2),
    )


@tile.kernel
def group_norm_silu(x, gamma, beta, y, GROUPS: tile.Const, BLOCK: tile.Const = 2048):
    """GroupNorm and SiLU, in NCHW."""
    N, C, H, W = x.shape
    planes, results = x.reshape(N, C, H * W), y.reshape(N, C, H * W)
    width = C // GROUPS
    for b, g in tile.grid(N, GROUPS):
        total, squares = 0.0, 0.0
        for c in range(g * width, (g + 1) * width):
            for i in tile.tiles(H * W, BLOCK):
                values = planes[b, c, i].astype(tile.float32)
                total += values.sum()
                squares += (values * values).sum()
        mean = total / (width * H * W)
        rstd = tile.rsqrt(squares / (width * H * W) - mean * mean + 1e-5)
        for c in range(g * width, (g + 1) * width):
            for i in tile.tiles(H * W, BLOCK):
                z = (planes[b, c, i] - mean) * rstd * gamma[c] + beta[c]
                results[b, c, i] = z * tile.sigmoid(z)


def group_norm_silu_row(bench, dtype):
    n, c, h, w, groups = bench.size((32, 320, 64, 64, 32), (2, 12, 9, 30, 4))

    def make_arrays():
        gamma, beta = (bench.normal(c, scale=0.2, dtype=torch.float32) for _ in range(2))
        return bench.normal(n, c, h, w, scale=2, dtype=dtype) + 1, gamma + 1, beta

    def call(x, gamma, beta):
        launch(group_norm_silu, x, gamma, beta, y := torch.empty_like(x), GROUPS=groups)
        return y

    return Row(
        title="GroupNorm and SiLU",
        group=GROUP,
        make_arrays=make_arrays,
        call=call,
        reference=lambda x, gamma, beta: functional.silu(functional.group_norm(x.float(), groups, gamma, beta)),
        baseline=twin("group_norm_silu", groups),
        bytes=4 * n * c * h * w,
    )


@tile.kernel
def pixel_shuffle(x, y, TH: tile.Const = 16, TW: tile.Const = 64):
    """Four channels become each pixel's 2x2 block, in NCHW."""
    N, C, H, W = x.shape
    for b, c, i, j in tile.grid(N, tile.tiles(C, 4), tile.tiles(H, TH), tile.tiles(W, TW)):
        block = x[b, c, i, j].reshape(2, 2, TH, TW).transpose(2, 0, 3, 1).reshape(2 * TH, 2 * TW)
        y[b, c.number, tile.span(2 * i.start, 2 * TH), tile.span(2 * j.start, 2 * TW)] = block


def pixel_shuffle_row(bench, dtype):
    n, c, h, w = bench.size((4, 256, 180, 320), (2, 8, 19, 70))

    def call(x):
        launch(pixel_shuffle, x, y := x.new_empty(n, c // 4, 2 * h, 2 * w))
        return y

    return Row(
        title="Pixel shuffle",
        group=GROUP,
        make_arrays=lambda: (bench.normal(n, c, h, w, dtype=dtype),),
        call=call,
        reference=lambda x: functional.pixel_shuffle(x.float(), 2),
        tolerance=1e-6,
        baseline=twin("pixel_shuffle"),
        bytes=4 * n * c * h * w,
    )


def rows(bench):
    dtype = bench.size(torch.bfloat16, torch.float16)
    makers = strided_conv_row, depthwise_conv_row, max_pool_row, group_norm_silu_row, pixel_shuffle_row
    return [make(bench, dtype) for make in makers]
