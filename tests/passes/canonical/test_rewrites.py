"""What the canonicalizer's rewrites must not change, and what they gain."""

import dataclasses
import math

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tiledsl as tile
from tests.faults.views import assert_holds, blank, integers, place
from tiledsl.compiler import compile_kernel
from tiledsl.constraints import Constraints
from tiledsl.ir.text import parse_kernel
from tiledsl.passes import pipeline
from tiledsl.targets import find_target

MATRICES = ["bf16[M,K]", "bf16[K,N]", "bf16[M,N]"]


@tile.kernel
def gemm(a, b, c, factor: tile.Const, BM: tile.Const = 128, BN: tile.Const = 256):
    for m, n in tile.grid(tile.tiles(c.shape[0], BM), tile.tiles(c.shape[1], BN)):
        acc = tile.zeros((BM, BN))
        for k in tile.tiles(a.shape[1], 64):
            acc += factor * (a[m, k] @ b[k, n])
        c[m, n] = acc


@pytest.mark.parametrize("factor", [-1, 0.5, 3])
def test_a_scaled_gemm_does_not_spill(factor):
    assert gemm.compile(*MATRICES, factor).resources.spill_bytes == 0


def test_a_sign_does_not_change_what_tile_auto_picks():
    plain, negated = (gemm.compile(*MATRICES, factor, tile.auto, tile.auto).plan.sizes for factor in (2, -1))
    assert plain == negated and math.prod(each.size for each in plain) >= 128 * 192


def test_a_sum_that_only_its_scale_keeps_finite(backend):
    a, b = np.zeros((8, 256), bfloat16), np.zeros((256, 8), bfloat16)
    a[:, ::64], b[::64] = 2.0**63, 2.0**63
    backend.run(gemm, place(a), place(b), c := blank((8, 8), np.float32), 0.5)
    assert_holds(c, np.full((8, 8), 2.0**127))


def test_a_subtracted_sum_of_zeros_is_not_negative(backend):
    zeros = place(np.zeros((64, 64), bfloat16))
    backend.run(gemm, zeros, zeros, c := blank((64, 64), np.float32), -1, 64, 64)
    assert not c.any() and not np.signbit(c).any()


@tile.kernel
def log_sum_exp(x, out):
    for m in tile.grid(tile.tiles(x.shape[0], 4)):
        high, total = tile.full((4, 1), -math.inf), tile.zeros((4, 1))
        for n in tile.tiles(x.shape[1], 32):
            scores = tile.where(n.valid[None, :], x[m, n] / math.sqrt(128), -math.inf)
            old, high = high, tile.maximum(high, scores.max(axis=1, keepdims=True))
            total = total * tile.exp(old - high) + tile.exp(scores - high).sum(axis=1, keepdims=True)
        out[m, :] = tile.concatenate([high, total], axis=1)


@pytest.mark.parametrize("size", [1.0, 1e9, 3e38])
def test_a_folded_scale_keeps_the_row_max_and_cancels_it(backend, size):
    x = place((np.random.default_rng(0).uniform(-1, 1, (6, 70)) * size).astype(np.float32))
    backend.run(log_sum_exp, x, out := blank((6, 2), np.float32))
    scores = x / np.float32(math.sqrt(128))
    np.testing.assert_array_equal(out[:, 0], scores.max(axis=1))
    np.testing.assert_allclose(out[:, 1], np.exp(scores - scores.max(axis=1, keepdims=True)).sum(axis=1), rtol=1e-6)


@tile.kernel
def batched(a, b, c):
    for i in tile.grid(tile.tiles(a.shape[0], 4)):
        c[i, :, :] = a[i, :, :] @ b[i, :, :]


def test_a_batch_of_dots_leaves_what_follows_its_span(backend):
    a, c = place(integers((6, 64, 64), bfloat16)), place(np.ones((8, 64, 64), np.float32))
    backend.run(batched, a, a, c)
    assert_holds(c, np.concatenate([a.astype(float) @ a.astype(float), np.ones((2, 64, 64))]))


def test_a_batch_of_dots_is_pipelined():
    compiled = batched.compile(*["bf16[B,64,64]"] * 3)
    assert compiled.plan.pipelines[0].depth >= 4 and compiled.resources.spill_bytes == 0


def test_a_plan_of_the_kernel_as_written_still_fits(monkeypatch):
    """Its pipelines are not those of the halved accumulator."""
    kernel, target = parse_kernel(gemm.trace(*MATRICES, 0.5)), find_target("sm_90")
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "SIMPLIFY", tuple(each for each in pipeline.SIMPLIFY if "halve" not in each.name))
        old = dataclasses.replace(compile_kernel(kernel, target, Constraints()).plan, grouping=1)
    new = compile_kernel(kernel, target, Constraints(plan=old)).plan
    assert len(new.pipelines) > len(old.pipelines) and (new.structure, new.traversal) == (old.structure, old.traversal)
