"""Advice that depends on a call's sizes is given at those sizes, and at no others."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tiledsl as tile
from examples.matmul import matmul
from tests.advice.test_advice import lines_of
from tests.codegen_ptx.test_fast_paths import viewed_gemm
from tests.passes.canonical.test_raise_im2col import gathered
from tiledsl.diagnostics import Code


def halves(*shape):
    return np.empty(shape, np.float16)


def advice_of(code, kernel, *args, **constants):
    return [each for each in kernel.with_options(arch="sm_90").compile(*args, **constants).advice if each.code == code]


@tile.kernel
def recurrence(x, y):
    for b in tile.grid(x.shape[0]):
        state = tile.zeros(128)
        for t in range(x.shape[1]):
            state = tile.maximum(state * 0.5, x[b, t, :])
        y[b, :] = state


@pytest.mark.parametrize(("batch", "codes"), [(200, [Code.IDLE_SMS]), (13_200, [])])
def test_a_small_grid_is_told_to_take_more_warps(batch, codes):
    x = np.broadcast_to(np.zeros(128, np.float32), (batch, 4096, 128))
    advice = recurrence.with_options(warps=1).compile(x, np.zeros((batch, 128), np.float32)).advice
    assert [each.code for each in advice] == codes and all("`warps`" in each.help for each in advice)


@tile.kernel
def center(x, y):
    for m in tile.grid(x.shape[0]):
        total = 0.0
        for n in tile.tiles(x.shape[1], 512):
            total += x[m, n].sum()
        for n in tile.tiles(x.shape[1], 512):
            y[m, n] = x[m, n] - total


@pytest.mark.parametrize(("length", "codes"), [(1024, []), (32_768, [Code.SECOND_PASS])])
def test_a_second_pass_is_blamed_only_for_long_rows(length, codes):
    x, y = np.empty((2, 2112, length), np.float32)
    assert [each.code for each in center.compile(x, y).advice] == codes


@pytest.mark.parametrize(("K", "causes"), [(48, []), (20, ["this view of `a` has a stride of 40 bytes"])])
def test_a_view_whose_rows_tma_cannot_take_is_named(K, causes):
    a, b, c = np.empty((4, 20 * K), bfloat16), np.empty((72, 24), np.uint32), np.empty((4, 1440), np.float32)
    assert [each.message.split(": ")[1] for each in advice_of(Code.SLOW_COPY, viewed_gemm, a, b, c, K)] == causes


def shifted_gemm(a, b, c, shifts, shift, FROM_MEMORY: tile.Const):
    for m in tile.grid(tile.tiles(a.shape[0], 64)):
        acc, first = tile.zeros((64, 64)), shifts[m.number] if FROM_MEMORY else shift
        for k in tile.tiles(b.shape[0], 64):
            left = a[m, tile.span(first + k.start, 64)]
            acc += left @ b[k, :]
        c[m, :] = acc


@pytest.mark.parametrize(("shift", "from_memory", "count"), [(16, False, 0), (3, False, 1), (3, True, 0)])
def test_a_start_that_is_an_argument_is_judged_by_its_value(shift, from_memory, count):
    args = halves(256, 320), halves(256, 64), halves(256, 64), np.zeros(4, np.int32), shift, from_memory
    found = advice_of(Code.SLOW_COPY, tile.kernel(shifted_gemm), *args)
    assert [lines_of(shifted_gemm, each) for each in found] == [["left = a[m, tile.span(first + k.start, 64)]"]] * count


@tile.kernel
def heads_gemm(a, b, c, pitch, BY_WHILE: tile.Const):
    for m in tile.grid(tile.tiles(a.shape[0], 64)):
        acc, first = tile.zeros((64, 64)), 0
        if BY_WHILE:
            while first < b.shape[0]:
                acc += a[m, tile.span(first, 16)] @ b[tile.span(first, 16), :]
                first += pitch
        else:
            for head in range(b.shape[0] // pitch):
                acc += a[m, tile.span(head * pitch, 16)] @ b[tile.span(head * pitch, 16), :]
        c[m, :] = acc


@pytest.mark.parametrize(
    ("length", "pitch", "by_while", "count"),
    [(120, 24, False, 0), (120, 20, False, 1), (24, 20, False, 0), (120, 24, True, 0), (0, 20, False, 0)],
    ids=["aligned", "misaligned", "one head", "not known", "empty"],
)
def test_a_start_is_blamed_only_if_some_iteration_is_misaligned(length, pitch, by_while, count):
    args = halves(256, length), halves(length, 64), halves(256, 64), pitch, by_while
    assert sum("does not start" in each.message for each in advice_of(Code.SLOW_COPY, heads_gemm, *args)) == count


@pytest.mark.parametrize(
    ("width", "pad", "dilation", "cause"),
    [
        (400, 1, 1, ""),
        (400, 64, 127, ""),
        (400, 65, 65, "taps lie beyond"),
        (400, 0, 96, "taps lie beyond"),
        (336, 0, 1, ""),
        (335, 0, 1, "pixels cover"),
        (591, 0, 1, ""),
        (592, 0, 1, "pixels cover"),
    ],
)
def test_a_convolution_beyond_the_reach_of_im2col_is_named(width, pad, dilation, cause):
    args = halves(1, 2, 400, 32), halves(1, 3, 32, 32), np.empty((1, 2, width, 32), np.float32), pad, dilation
    assert [cause in each.message for each in advice_of(Code.SLOW_COPY, gathered, *args, STEP=1)] == [True] * bool(
        cause
    )


def by_patches(x, w, out):
    (N, H, W, C), K = x.shape, w.shape[0]
    for b, i, j, n in tile.grid(N, tile.tiles(H, 8), tile.tiles(W, 16), tile.tiles(K, 128)):
        acc = tile.zeros((128, 128))
        for r in range(3):
            for c in tile.tiles(C, 64):
                acc += x[b, tile.span(i.start + r - 1, 8), tile.span(j.start, 16), c].reshape(128, 64) @ w[n, r, c].T
        out[b, i, j, n] = acc.reshape(8, 16, 128)


@pytest.mark.parametrize(
    ("width", "words"),
    [(48, ""), (62, ""), (40, "17% of the dots' work is padding: tiles of 16 do not divide 40")],
)
def test_padding_is_named_where_the_dots_set_the_pace(width, words):
    x, w = halves(64, 32, width, 512), halves(512, 3, 512)
    found = advice_of(Code.PADDED_TILES, tile.kernel(by_patches), x, w, halves(64, 32, width, 512))
    assert [words in each.message for each in found] == [True] * bool(words)
    assert all("tile.grid" in lines_of(by_patches, each)[0] for each in found)


@pytest.mark.parametrize(("M", "K", "count"), [(8192, 912, 1), (16, 8192, 0)], ids=["along K", "bound by memory"])
def test_padding_in_a_gemm(M, K, count):
    args = halves(M, K), halves(K, 8192), halves(M, 8192)
    assert len(advice_of(Code.PADDED_TILES, matmul, *args, BM=128, BN=128, BK=128)) == count
