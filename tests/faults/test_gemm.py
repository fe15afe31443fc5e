"""GEMMs in every type and arrangement. Inputs are small integers, so every result is exact."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

import tiledsl as tile
from examples.matmul import matmul
from tests.faults.views import assert_holds, blank, integers, place

SMALL_TILES = {"BM": 64, "BN": 64, "BK": 32}
FLOATS = [bfloat16, np.float16, np.float32]


def check_matmul(backend, sizes, dtype, placements=("pitched",) * 3, kernel=matmul, tiles=SMALL_TILES):
    M, N, K = sizes
    a, b = place(integers((M, K), dtype), placements[0]), place(integers((K, N), dtype, seed=1), placements[1])
    c = blank((M, N), dtype, placements[2])
    backend.run(kernel, a, b, c, **tiles)
    assert_holds(c, a.astype(float) @ b.astype(float))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("a", "b"), list(itertools.product(["pitched", "transposed"], repeat=2)))
def test_transpositions(backend, a, b, dtype):
    check_matmul(backend, (72, 80, 40), dtype, (a, b, "pitched"))


@pytest.mark.parametrize(("a", "b"), list(itertools.product(["pitched", "transposed"], repeat=2)))
def test_the_default_tiles(backend, a, b):
    check_matmul(backend, (136, 264, 136), bfloat16, (a, b, "pitched"), tiles={})


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("placement", ["dense", "pitched"])
@pytest.mark.parametrize("sizes", [(5, 9, 0), (0, 8, 8), (1, 1, 1), (129, 7, 511)], ids=str)
def test_awkward_sizes(backend, sizes, placement, dtype):
    check_matmul(backend, sizes, dtype, (placement,) * 3, tiles={"BM": 64, "BN": 16, "BK": 32})


@pytest.mark.parametrize(
    "placements",
    [
        ("stepped", "pitched", "transposed"),
        ("pitched", "stepped", "offset"),
        ("offset", "transposed", "stepped"),
        ("transposed", "offset", "reversed"),
        ("reversed", "reversed", "pitched"),
    ],
    ids="-".join,
)
@pytest.mark.parametrize("dtype", FLOATS)
def test_views(backend, placements, dtype):
    check_matmul(backend, (65, 40, 70), dtype, placements)


@pytest.mark.parametrize(
    "options",
    [{"roles": 1, "stages": 1}, {"roles": 2, "stages": 2}, {"overlap": False}, {"persistent": False}, {"warps": 8}],
    ids=str,
)
def test_constrained_plans(backend, options):
    check_matmul(backend, (130, 72, 100), np.float16, kernel=matmul.with_options(**options))


def test_bias_and_activation(backend):
    @tile.kernel
    def linear(x, weights, bias, out):
        for m, n in tile.grid(tile.tiles(x.shape[0], 64), tile.tiles(weights.shape[0], 32)):
            acc = tile.zeros((64, 32), tile.float32)
            for k in tile.tiles(x.shape[1], 32):
                acc += x[m, k] @ weights[n, k].T
            acc += bias[n]
            out[m, n] = tile.where(acc > 0, acc, acc / 8)

    x, weights, bias = (place(integers(shape, bfloat16), "pitched") for shape in [(70, 90), (45, 90), (45,)])
    out = blank((70, 45), bfloat16, "pitched")
    backend.run(linear, x, weights, bias, out)
    expected = x.astype(float) @ weights.astype(float).T + bias.astype(float)
    assert_holds(out, np.maximum(expected, expected / 8))


@pytest.mark.parametrize("shared", ["left", "right", "both sides"])
def test_two_dots_share_an_operand(backend, shared):
    @tile.kernel
    def gated(x, gate, up, out, shared: tile.Const[str]):
        for m, n in tile.grid(tile.tiles(out.shape[0], 64), tile.tiles(out.shape[1], 64)):
            first, second = tile.zeros((64, 64), tile.float32), tile.zeros((64, 64), tile.float32)
            for k in tile.tiles(x.shape[1], 32):
                common = x[m, k]
                first += (gate[n, k] @ common.T) if shared == "right" else common @ gate[n, k].T
                second += common @ up[n, k].T if shared == "left" else up[n, k] @ common.T
            out[m, n] = (first.T if shared == "right" else first) * (second if shared == "left" else second.T)

    x, gate, up = (place(integers((rows, 80), np.float16, seed=seed)) for seed, rows in enumerate((70, 50, 50)))
    out = blank((70, 50), np.float32)
    backend.run(gated, x, gate, up, out, shared=shared)
    assert_holds(out, (x.astype(float) @ gate.astype(float).T) * (x.astype(float) @ up.astype(float).T))


@tile.kernel
def gemm(a, b, c, BK: tile.Const[int], precision: tile.Const[str] = None):
    for _ in tile.grid(1):
        acc = tile.zeros((a.shape[0], b.shape[1]), c.dtype)
        for k in tile.tiles(a.shape[1], BK):
            acc = tile.dot(a[:, k], b[k, :], acc, precision=precision)
        c[:, :] = acc


TYPES = {
    "tf32": (np.float32, np.float32, np.float32, "tf32"),
    "e4m3": (float8_e4m3fn, float8_e4m3fn, np.float32, None),
    "e4m3 by e5m2, fast": (float8_e4m3fn, float8_e5m2, np.float32, "fast"),
    "e5m2": (float8_e5m2, float8_e5m2, np.float32, None),
    "int8": (np.int8, np.int8, np.int32, None),
    "uint8": (np.uint8, np.uint8, np.uint32, None),
    "bfloat16": (bfloat16, bfloat16, np.float32, None),
    "int32": (np.int32, np.int32, np.int32, None),
    "float64": (np.float64, np.float64, np.float64, None),
}


@pytest.mark.parametrize("types", TYPES)
@pytest.mark.parametrize(
    ("M", "N", "BK", "placement"),
    [(64, 32, 32, "transposed"), (64, 32, 32, "pitched"), (33, 7, 20, "dense"), (1, 24, 48, "pitched")],
)
def test_types_and_odd_tiles(backend, types, M, N, BK, placement):
    left, right, result, precision = TYPES[types]
    K, bound = 2 * BK + 5, {np.int8: 127, np.uint8: 255}.get(left, 3)
    a, b = place(integers((M, K), left, bound), "pitched"), place(integers((K, N), right, bound), placement)
    c = blank((M, N), result)
    backend.run(gemm, a, b, c, BK=BK, precision=precision)
    assert_holds(c, a.astype(float) @ b.astype(float))


@pytest.mark.parametrize(("precision", "kept"), [(None, 1 + 2**-10 + 2**-11 + 2**-20), ("tf32", 1 + 2**-10)])
def test_float32_is_narrowed_only_on_request(backend, precision, kept):
    a, c = np.full((64, 16), 1 + 2**-10 + 2**-11 + 2**-20, np.float32), blank((64, 16), np.float32)
    backend.run(gemm, a, np.eye(16, dtype=np.float32), c, BK=16, precision=precision)
    assert_holds(c, kept)
