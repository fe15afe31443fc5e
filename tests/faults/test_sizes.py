"""Sizes that are huge, empty or one off a tile's, and strides that rule out the fast paths."""

import linecache
import math

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tiledsl as tile
from tests.faults.views import PLACEMENTS, assert_holds, blank, integers, place


@tile.kernel
def increment(x, out, BM: tile.Const[int] = 8, BN: tile.Const[int] = 64):
    for m, n in tile.grid(tile.tiles(x.shape[0], BM), tile.tiles(x.shape[1], BN)):
        out[m, n] = x[m, n] + 1


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 3_300_000_000), (33_000, 100_000)])
def test_more_elements_than_32_bits_count(shape):
    torch = pytest.importorskip("torch")
    x = torch.randint(-100, 100, shape, dtype=torch.int8, device="cuda")
    out = torch.full_like(x, 127)
    increment(x, out, BM=1, BN=8192)
    assert torch.equal(out, x + 1)


def test_a_small_view_with_a_stride_above_two_to_the_31(backend):
    # The operating system gives memory only to the pages that are touched.
    pitch = 2**31 + 64
    buffer = np.zeros(pitch + 64, np.int8)
    x = np.lib.stride_tricks.as_strided(buffer, (2, 40), (pitch, 1))
    x[...] = before = integers((2, 40), np.int8, 100)
    backend.run(increment, x, x)
    np.testing.assert_array_equal(x, before + 1)


def test_a_grid_axis_of_70000(backend):
    # Emulating 70000 blocks would take minutes, so there a few blocks of one warp share the grid.
    @tile.kernel(**{} if backend.name == "gpu" else {"persistent": True, "warps": 1})
    def last_few(out, rows, columns):
        for i, j in tile.grid(rows, columns):
            if i + j >= 65530:
                out[i + j - 65530] = i - j

    out = blank((70000 - 65530,), np.int64)
    backend.run(last_few, out, 1, 70000)
    assert_holds(out, -np.arange(65530, 70000))


@pytest.mark.parametrize("placement", ["dense", "pitched"])
@pytest.mark.parametrize("shape", [(0, 64), (8, 0), (1, 1), (7, 63), (9, 65), (8, 64)], ids=str)
def test_sizes_around_a_tile(backend, shape, placement):
    @tile.kernel
    def less_row_sums(x, out):
        for m, n in tile.grid(tile.tiles(x.shape[0], 8), tile.tiles(x.shape[1], 64)):
            values = x[m, n]
            out[m, n] = values - tile.sum(values, axis=1, keepdims=True)

    x, out = place(integers(shape, np.float32), placement), blank(shape, np.float32, placement)
    backend.run(less_row_sums, x, out)
    assert_holds(out, np.hstack([part - part.sum(1, keepdims=True) for part in (x[:, :64], x[:, 64:])]))


@pytest.mark.parametrize("dtype", [tile.int32, tile.float8_e4m3fn], ids=str)
def test_an_infinite_fill_for_a_type_without_infinities(dtype):
    @tile.kernel
    def padded(x, out):
        for m in tile.grid(tile.tiles(x.shape[0], 64)):
            out[m] = tile.load(x, m, fill=-math.inf)

    with pytest.raises(tile.Error) as raised:
        padded.compile(f"{dtype.short}[N]", f"{dtype.short}[N]")
    (diagnostic,) = raised.value.diagnostics
    assert dtype.name in diagnostic.message
    assert "fill=-math.inf" in linecache.getline(diagnostic.file, diagnostic.line)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("awkward", ["input", "output"])
def test_views_with_rows_of_511(backend, awkward, placement):
    x = place(integers((9, 511), bfloat16, 100), placement if awkward == "input" else "pitched")
    out = blank((9, 511), bfloat16, placement if awkward == "output" else "pitched")
    backend.run(increment, x, out, BN=256)
    assert_holds(out, x.astype(float) + 1)


@pytest.mark.parametrize("shape", [(1, 70), (9, 1), (1, 1)], ids=str)
def test_a_broadcast_input(backend, shape):
    x, out = np.broadcast_to(place(integers(shape, np.float16, 100)), (9, 70)), blank((9, 70), np.float16)
    backend.run(increment, x, out)
    assert_holds(out, x + 1)


def test_a_store_that_ends_inside_a_vector(backend):
    before = integers((32, 512), np.int8, 100)
    x, buffer = place(before), blank((32, 512), np.int8)
    backend.run(increment, x[:, :466], buffer[:, :466], BM=32, BN=512)
    assert_holds(buffer, np.where(np.arange(512) < 466, before + 1, 77))


def test_a_matmul_stored_to_rows_that_end_inside_a_vector(backend):
    @tile.kernel
    def gemm(a, b, out):
        for n in tile.grid(tile.tiles(out.shape[1], 128)):
            out[0:32, n] = (a[0:32, 0:32] @ b[0:32, n]).astype(tile.int8)

    a, b = place(integers((32, 32), np.int8, 1)), place(integers((32, 512), np.int8, 1))
    buffer = blank((32, 512), np.int8)
    backend.run(gemm, a, b, buffer[:, :466])
    assert_holds(buffer, np.where(np.arange(512) < 466, a @ b, 77))
