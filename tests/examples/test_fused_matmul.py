"""The fused GEMMs, on small whole numbers whose sums are exact."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import tiledsl as tile
from examples.fused_matmul import dequantised, gated, gathered, linear
from tests.examples.softmax import BF16
from tests.faults.views import assert_holds, blank, integers, place

M, N, K = 140, 136, 192


def test_bias_and_activation(backend):
    a, b, bias = (place(integers(shape, BF16)) for shape in [(M, K), (K, N), (N,)])
    c = blank((M, N), BF16)
    backend.run(linear, a, b, bias, c)
    assert_holds(c, np.maximum(a.astype(float) @ b.astype(float) + bias.astype(float), 0))


def test_gate(backend):
    a, gate, up = (place(integers(shape, BF16, 1, seed)) for seed, shape in enumerate([(M, K), (K, N), (K, N)]))
    c = blank((M, N), np.float32)
    backend.run(gated, a, gate, up, c)
    gates, values = (a.astype(float) @ x.astype(float) for x in (gate, up))
    np.testing.assert_allclose(c, gates / (1 + np.exp(-gates)) * values, rtol=1e-5, atol=1e-6)


def test_gathered_rows(backend):
    a, b, c = place(integers((50, K), BF16)), place(integers((K, N), BF16)), blank((M, N), BF16)
    ids = np.random.default_rng(0).integers(-2, 52, M).astype(np.int32)
    backend.run(gathered, a, ids, b, c)
    rows = np.where(((ids >= 0) & (ids < 50))[:, None], a.astype(float)[ids % 50], 0)
    assert_holds(c, rows @ b.astype(float))


def test_int4_weights(backend):
    levels = np.random.default_rng(0).integers(-8, 8, (N, K))
    packed = place((levels[:, ::2] & 15 | (levels[:, 1::2] & 15) << 4).astype(np.uint8))
    a, scales, c = place(integers((M, K), BF16)), place(integers((2, N), BF16)), blank((M, N), BF16)
    backend.run(dequantised, a, packed, scales, c)
    assert_holds(c, a.astype(float) @ (levels.T * scales.astype(float).repeat(128, 0)[:K]))


def test_a_kernel_compiled_in_another_process_is_not_compiled_again(monkeypatch):
    kernel = tile.kernel(linear.__wrapped__, backend="emulator")
    a, b, bias = (place(integers(shape, BF16)) for shape in [(M, K), (K, N), (N,)])
    c = blank((M, N), BF16)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        request, (specialization, *_), options = kernel._resolve((a, b, bias, c), {})
        specialization.compile_in(pool, kernel._target(request), options)
    monkeypatch.delattr("tiledsl.compiler.check")
    kernel(a, b, bias, c)
    assert_holds(c, np.maximum(a.astype(float) @ b.astype(float) + bias.astype(float), 0))
