"""Rows that are not aligned to 16 bytes go in pairs if they are even. The emulator refuses a misaligned access."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tiledsl as tile
from tests.faults.views import assert_holds, blank, integers, place


@tile.kernel
def shifted(x, out, start, stop, SHIFT: tile.Const = 0):
    for m, n in tile.grid(tile.tiles(x.shape[0], 8), tile.tiles(x.shape[1], 64)):
        inner = x.window(start, stop, axis=1)
        out[m, n] = x[m, tile.span(n.start + SHIFT, 64)] + inner[m, n] + x[m, tile.span(n.start + start, 64, stop)]


def columns(x, start, stop):
    found = np.zeros(x.shape)
    found[:, : max(stop - start, 0)] = x[:, start:stop]
    return found


@pytest.mark.parametrize("dtype", [np.int8, bfloat16, np.float32])
@pytest.mark.parametrize("shift", [0, 1, 2])
def test_any_start_and_stop(backend, dtype, shift):
    x = place(integers((11, 70), dtype))
    for start, stop in (0, 70), (1, 70), (2, 67), (3, 68):
        backend.run(shifted, x, out := blank(x.shape, dtype), start, stop, SHIFT=shift)
        assert_holds(out, columns(x, shift, 70) + 2 * columns(x, start, stop))


@tile.kernel
def double(x, out):
    for m, n in tile.grid(tile.tiles(x.shape[0], 8), tile.tiles(x.shape[1], 64)):
        out[m, n] = 2 * x[m, n]


def test_a_view_that_is_not_even_gets_other_code(backend):
    whole = place(integers((9, 78), np.float16))
    odd_pitch = place(integers((9, 75), np.float16))[:, :70]
    for x, is_even in (whole[:, 2:72], True), (whole[:, 1:71], False), (whole[:, :69], False), (odd_pitch, False):
        backend.run(double, x, out := blank(x.shape, np.float16))
        assert_holds(out, 2 * x)
        assert ("ld.global.b16" not in double.compile(x, out).ptx) == is_even


@tile.kernel
def gather_and_add(x, rows, out, sums):
    for m in tile.grid(tile.tiles(rows.shape[0], 16)):
        j = tile.arange(64)[None, :]
        picked = tile.gather(x, (rows[m][:, None], j // 16 * 18 + j % 16))
        out[m, tile.span(0, 64)] = picked
        tile.atomic_add(sums, (tile.span(0, 16), tile.span(0, 64)), tile.where(m.valid[:, None], picked, 0))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_gathers_and_atomics(backend, dtype):
    x, rows, j = place(integers((9, 66), dtype)), np.arange(32, dtype=np.int32) * 5 % 9, np.arange(64)
    out, sums = blank((32, 62), dtype), place(np.zeros((16, 62), dtype))
    backend.run(gather_and_add, x, rows, out, sums)
    expected = np.pad(x, ((0, 0), (0, 8)))[rows][:, j // 16 * 18 + j % 16][:, :62]
    assert_holds(out, expected)
    assert_holds(sums, expected[:16] + expected[16:])


@tile.kernel
def gemm(a, b, c):
    for m, n in tile.grid(tile.tiles(a.shape[0], 64), tile.tiles(b.shape[1], 64)):
        acc = tile.zeros((64, 64))
        for k in tile.tiles(a.shape[1], 32):
            acc += a[m, k] @ b[k, n]
        c[m, n] = acc


@pytest.mark.parametrize("dtype", [bfloat16, np.float32])
def test_the_operands_of_a_gemm_are_copied_asynchronously(backend, dtype):
    a, b, c = place(integers((67, 42), bfloat16)), place(integers((42, 70), bfloat16)), blank((67, 70), dtype)
    backend.run(gemm, a, b, c)
    assert_holds(c, a.astype(float) @ b.astype(float))
    assert "cp.async.ca" in gemm.compile(a, b, c).ptx
