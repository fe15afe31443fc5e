"""Iterations that the blocks of a cluster share give what one block would."""

import math

import ml_dtypes
import numpy as np
import pytest

import tiledsl as tile
from examples.fused_matmul import gated
from examples.matmul import matmul
from tiledsl.diagnostics import Code

BF16 = ml_dtypes.bfloat16


def integers(*shape, dtype=np.float32, seed=0):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def refusal(kernel, *arguments, **options):
    with pytest.raises(tile.Error) as caught:
        kernel.with_options(**options).compile(*arguments)
    (diagnostic,) = caught.value.diagnostics
    assert diagnostic.code == Code.CONSTRAINTS
    return diagnostic


@pytest.mark.parametrize(("split", "k"), [(2, 0), (2, 200), (4, 64), (4, 456), (3, 200)])
def test_a_product_split_along_k(backend, split, k):
    a, b, c = integers(70, k, dtype=BF16), integers(k, 72, dtype=BF16, seed=1), np.full((70, 72), np.nan, np.float32)
    backend.run(matmul.with_options(split=split), a, b, c, BM=64, BN=64)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32))


@tile.kernel
def accumulate(a, b, bias, c):
    for m, n in tile.grid(tile.tiles(c.shape[0], 16), tile.tiles(c.shape[1], 64)):
        acc = tile.zeros((16, 64), tile.float32) + bias[n][None, :]
        for k in tile.tiles(a.shape[1], 64):
            acc += a[m, k] @ b[n, k].T
        c[m, n] += tile.where(m.index[:, None] <= n.index[None, :], acc, 0.0)


@pytest.mark.parametrize("persistent", [False, True])
def test_the_initial_value_counts_once_and_the_epilogue_is_shared(backend, persistent):
    a, b, bias = integers(40, 192, dtype=BF16), integers(200, 192, dtype=BF16, seed=1), integers(200, seed=2)
    c = integers(40, 200, seed=3)
    expected = c + np.triu(a.astype(np.float32) @ b.astype(np.float32).T + bias)
    backend.run(accumulate.with_options(split=2, persistent=persistent), a, b, bias, c)
    np.testing.assert_array_equal(c, expected)


def test_two_accumulators(backend):
    a, gate, up = (integers(*shape, dtype=BF16, seed=n) for n, shape in enumerate([(64, 128), (128, 64), (128, 64)]))
    c = np.zeros((64, 64), np.float32)
    backend.run(gated.with_options(split=2), a, gate, up, c, BM=64, BN=64)
    x, y = (a.astype(np.float64) @ w.astype(np.float64) for w in (gate, up))
    np.testing.assert_allclose(c, x / (1 + np.exp(-x)) * y, rtol=1e-4, atol=1e-6)


@tile.kernel
def column_statistics(x, running, extremes):
    for n in tile.grid(tile.tiles(x.shape[1], 32)):
        total, peak = tile.zeros((8, 32), tile.float32), tile.full((8, 32), -math.inf, tile.float32)
        for m in tile.tiles(x.shape[0], 8):
            total, peak = total + x[m, n], tile.maximum(peak, tile.load(x, (m, n), fill=-math.inf))
        running[n] = tile.cumsum(tile.sum(total, axis=0), axis=0)
        extremes[n] = tile.max(peak, axis=0)


def test_an_epilogue_that_cannot_be_cut_runs_in_one_block(backend):
    x, running, extremes = integers(75, 32) - 5, np.zeros(32, np.float32), np.zeros(32, np.float32)
    backend.run(column_statistics.with_options(split=4), x, running, extremes)
    np.testing.assert_array_equal(running, x.sum(0).cumsum())
    np.testing.assert_array_equal(extremes, x.max(0))


@tile.kernel
def softmax(x, y, sums):
    for r in tile.grid(x.shape[0]):
        row = x[r, :]
        powers = tile.exp((row - tile.max(row)).astype(tile.float32))
        y[r, :] = powers / tile.sum(powers)
        tile.atomic_add(sums, r, tile.sum(powers))


@pytest.mark.parametrize(("length", "split"), [(256, 2), (1001, 4), (20, 8), (512, 16)])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_row_in_several_blocks(backend, length, split, in_place):
    x = integers(3, length, dtype=np.float16) - 20
    powers = np.exp(x.astype(np.float64) - x.max(1, keepdims=True))
    y, sums = x if in_place else np.zeros_like(x), np.zeros(3, np.float32)
    backend.run(softmax.with_options(split=split), x, y, sums)
    np.testing.assert_allclose(y, powers / powers.sum(1, keepdims=True), rtol=2e-3, atol=1e-7)
    np.testing.assert_allclose(sums, powers.sum(1), rtol=1e-5)


@tile.kernel
def centre(x, weight, y, columns):
    weights = weight[:]
    for g in tile.grid(columns.shape[0]):
        total = tile.zeros(weights.shape, tile.float32)
        for r in range(g, x.shape[0], columns.shape[0]):
            row = x[r, :] * weights
            while tile.max(row) > 2:
                row = row - 1
            if tile.sum(row) < 0:
                row = tile.stack((row[1::2], row[0::2]), axis=-1).reshape(row.shape)
            y[r, :] = row + tile.arange(row.shape[0])
            total += row
        columns[g, :] = total


def test_rows_meet_inside_loops_and_branches(backend):
    x, weight = integers(9, 256), integers(256, seed=1)
    found = [np.zeros_like(x), np.zeros((2, 256), np.float32)]
    rows = x * weight - np.maximum((x * weight).max(1, keepdims=True) - 2, 0)
    rows = np.where(rows.sum(1, keepdims=True) < 0, rows.reshape(9, -1, 2)[..., ::-1].reshape(9, -1), rows)
    expected = [rows + np.arange(256), np.stack([rows[0::2].sum(0), rows[1::2].sum(0)])]
    backend.run(centre.with_options(split=4), x, weight, *found)
    for result, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize(("length", "arch", "blocks"), [(4096, "sm_90", 1), (32768, "sm_90", 4), (16384, "sm_80", 1)])
def test_long_rows_are_split_unasked(length, arch, blocks):
    rows = f"bf16[R,{length}]"
    compiled = softmax.with_options(arch=arch).compile(rows, rows, "f32[R]")
    assert (compiled.plan.structure.split, compiled.plan.traversal.cluster) == (blocks, blocks)
    assert compiled.resources.spill_bytes == 0


def test_a_split_plan_can_be_pinned_and_its_ir_parsed():
    signature, constants = ("bf16[M,K]", "bf16[K,N]", "bf16[M,N]"), {"BM": 64, "BN": 64}
    compiled = matmul.with_options(split=4).compile(*signature, **constants)
    assert matmul.with_options(plan=compiled.plan).compile(*signature, **constants).ptx == compiled.ptx
    assert tile.parse(compiled.scheduled_ir).compile().scheduled_ir == compiled.scheduled_ir


@tile.kernel
def running_sums(x, y):
    for r in tile.grid(x.shape[0]):
        y[r, :] = tile.cumsum(x[r, :], axis=0)


@tile.kernel
def shift(x):
    for r in tile.grid(x.shape[0]):
        x[r, 0:64] = x[r, 1:65]


@tile.kernel
def decaying(a, b, c):
    for _ in tile.grid(1):
        acc = tile.zeros((64, 64), tile.float32)
        for k in tile.tiles(a.shape[1], 64):
            acc = acc * 0.5 + a[:64, k] @ b[k, :64]
        c[:64, :64] = acc


def test_what_cannot_be_split_is_refused_with_the_reason():
    assert "`scan` mixes" in refusal(running_sums, "f32[R,256]", "f32[R,256]", split=2).message
    assert "same element of `x`" in refusal(shift, "f32[R,128]", split=2).message
    product = ("bf16[M,K]", "bf16[K,N]", "f32[M,N]")
    assert "only accumulates" in refusal(decaying, *product, split=2).message
    assert "takes a cluster" in refusal(running_sums, "f32[R,256]", "f32[R,256]", split=2, arch="sm_80").message
    assert "split=257" in refusal(matmul, *product, split=257).message


def test_a_split_that_alone_overflows_shared_memory_is_named():
    arguments = "bf16[M,K]", "bf16[K,N]", "bf16[M,N]", 136, 64, 128
    assert "with split=6, the kernel needs" in refusal(matmul, *arguments, split=6, warps=4).message
    assert matmul.with_options(warps=4).compile(*arguments).plan.structure.split == 1
