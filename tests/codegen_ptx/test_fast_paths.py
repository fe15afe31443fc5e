"""Spellings that must keep TMA and software pipelining, and their results."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tiledsl as tile
from tests.faults.views import assert_holds, blank, integers, place


def is_all_by_tma(compiled):
    return compiled.plan.roles[0].warps == 1 and not compiled.advice


@tile.kernel
def viewed_gemm(a, b, c, K):
    left, right, result = a.reshape(-1, K), b.view(tile.bfloat16).T, c.reshape(-1, b.shape[0])
    for m, n in tile.grid(tile.tiles(left.shape[0], 64), tile.tiles(right.shape[1], 64)):
        acc = tile.zeros((64, 64))
        for k in tile.tiles(K, 32):
            acc += left[m, k] @ right[k, n]
        result[m, n] = acc


@pytest.mark.parametrize(("K", "N"), [(48, 72), (20, 72), (48, 6), (24, 8)], ids=str)
@pytest.mark.parametrize("cluster", [1, 2])
def test_a_gemm_through_views_whose_strides_tma_may_not_take(backend, K, N, cluster):
    a, b = place(integers((4, 20 * K), bfloat16)), place(integers((N, 48), bfloat16))
    c = place(np.zeros((4, 20 * N), np.float32))
    backend.run(viewed_gemm.with_options(cluster=cluster), a, b.view(np.uint32), c, K)
    assert_holds(c, (a.reshape(-1, K).astype(float) @ b[:, :K].T.astype(float)).reshape(c.shape))


def test_views_are_copied_by_tma():
    compiled = viewed_gemm.compile("bf16[A,B]", "u32[N,W]", "f32[C,D]", 64)
    assert is_all_by_tma(compiled) and "global.shared::cta" in compiled.ptx


@tile.kernel
def convolution(x, w, out, BH: tile.Const = 8, BW: tile.Const = 16, BN: tile.Const = 64):
    B, H, W, C = x.shape
    for b, i, j, n in tile.grid(B, tile.tiles(H, BH), tile.tiles(W, BW), tile.tiles(w.shape[0], BN)):
        acc = tile.zeros((BH * BW, BN))
        for r in range(w.shape[1]):
            for s in range(w.shape[2]):
                for c in tile.tiles(C, 32):
                    patch = x[b, tile.span(i.start + r - 1, BH), tile.span(j.start + s - 1, BW), c]
                    acc += patch.reshape(-1, 32) @ w[n, r, s, c].T
        out[b, i, j, n] = acc.reshape(BH, BW, BN)


@pytest.mark.parametrize("tiles", [(8, 16, 64), (7, 8, 24), (3, 5, 16), (16, 8, 256)], ids=str)
@pytest.mark.parametrize("channels", [40, 5])
def test_a_convolution_by_patches(backend, tiles, channels):
    x, w = place(integers((1, 9, 18, channels), bfloat16)), place(integers((24, 3, 2, channels), bfloat16))
    backend.run(convolution, x, w, out := blank((1, 9, 18, 24), np.float32), *tiles)
    padded = np.pad(x.astype(float), [(0, 0), (1, 1), (1, 0), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 2), axis=(1, 2))
    assert_holds(out, np.einsum("bhwcrs,nrsc->bhwn", windows, w.astype(float)))


def test_a_convolution_is_one_pipelined_loop_of_tma_boxes():
    compiled = convolution.compile("bf16[B,H,W,C]", "bf16[K,R,S,C]", "bf16[B,H,W,K]")
    assert is_all_by_tma(compiled) and "4d.global.shared::cta" in compiled.ptx and "ldmatrix" not in compiled.ptx


@tile.kernel
def quotients(x, y, out):
    for i in tile.grid(tile.tiles(x.shape[0], 512)):
        out[0, i], out[1, i] = x[i] // y[i], x[i] % y[i]


def test_wide_division_where_only_some_threads_have_small_operands(backend):
    x, y = np.arange(1024) * 4_000_003, np.arange(1024) % 37 + 1
    x[::97], y[::101], x[5], y[9] = -7, 2**32 + 1, 2**32, -3
    backend.run(quotients, place(x), place(y), out := blank((2, 1024), np.int64))
    assert_holds(out, np.stack([x // y, x % y]))


@tile.kernel
def scalar_quotients(x, y, out):
    for i in tile.grid(x.shape[0]):
        out[0, i], out[1, i] = divmod(max(x[i], 0), max(y[i], 0))


def test_wide_division_of_scalars(backend):
    pairs = [(2**63 - 1, 1), (2**63 - 1, 3), (2**40 + 5, 2**33), (5, 2**62), (2**63 - 1, 2**63 - 1), (2**40, 0), (9, 2)]
    backend.run(
        scalar_quotients, *(place(np.array(side)) for side in zip(*pairs, strict=True)), out := blank((2, 7), np.int64)
    )
    assert_holds(out, np.array([divmod(x, y) if y else (0, 0) for x, y in pairs]).T)
