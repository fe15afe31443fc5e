"""Each kernel of the row operations against NumPy, at the sizes, strides and values that `tiledsl.testing` tries."""

import numpy as np
import pytest

from tiledsl.ops.rows import cross_entropy, embedding, norm_kernels, rope
from tiledsl.testing import assert_matches, comparison

EPS = 1e-5
IGNORED = 2


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def matches(request, monkeypatch):
    # The tiles here are small, so a fifth of the emulator's usual work still reaches past two of them on each axis.
    monkeypatch.setitem(comparison.BUDGETS, "emulator", 300)

    def check(kernel, reference, signature, inputs=None, **constants):
        options = {"backend": request.param, "random_cases": 0, "inputs": inputs}
        assert_matches(kernel, reference, signature, constants=constants, **options)

    return check


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def layer_norm(x, weight, bias):
    mean, rstd = x.mean(1), (x.var(1) + EPS) ** -0.5
    return (x - mean[:, None]) * rstd[:, None] * weight + bias, mean, rstd


def rms_norm(x, weight):
    return x * ((x * x).mean(1, keepdims=True) + EPS) ** -0.5 * weight


@pytest.mark.parametrize(
    ("kernel", "n", "tiles"),
    [(norm_kernels.norm_fwd, 72, {"ROWS": 4}), (norm_kernels.norm_fwd_chunked, "N", {"COLUMNS": 64})],
)
def test_norms(matches, kernel, n, tiles):
    matrix, row = f"bf16[M,{n}]", f"bf16[{n}]"
    matches(kernel, layer_norm, [matrix, row, row, matrix, "f32[M]", "f32[M]"], EPS=EPS, CENTER=True, **tiles)
    matches(kernel, rms_norm, [matrix, row, None, matrix, None, None], EPS=EPS, CENTER=False, **tiles)


def test_a_layer_norm_whose_sums_are_independent(matches):
    signature = "bf16[M,72], bf16[72], bf16[72], bf16[M,72], f32[M], f32[M]"
    matches(norm_kernels.layer_norm_fwd_long, layer_norm, signature, EPS=EPS, SAMPLE=16)


def projected(x, weight, mean, rstd, dy):
    return np.stack([(dy * weight * (x - mean[:, None]) * rstd[:, None]).mean(1), (dy * weight).mean(1)], 1)


def norm_gradients(x, weight, mean, rstd, projections, dy):
    unit = (x - mean[:, None]) * rstd[:, None]
    means = projected(x, weight, mean, rstd, dy) if projections is None else projections
    members = (np.arange(len(x)) // 2 % 3 == np.arange(3)[:, None]).astype(x.dtype)
    return (dy * weight - means[:, 1:] - unit * means[:, :1]) * rstd[:, None], members @ (dy * unit), members @ dy


@pytest.mark.parametrize(("n", "projections"), [(72, None), ("N", "f32[M,2]")])
def test_norm_bwd(matches, n, projections):
    matrix, sums = f"bf16[M,{n}]", f"f32[3,{n}]"
    signature = [matrix, f"bf16[{n}]", "f32[M]", "f32[M]", projections, matrix, matrix, sums, sums, 3]
    matches(norm_kernels.norm_bwd, norm_gradients, signature, ROWS=2, COLUMNS=72)


def test_the_helpers_of_norm_bwd(matches):
    signature = "bf16[M,N], bf16[N], f32[M], f32[M], bf16[M,N], f32[M,2]"
    matches(norm_kernels.norm_bwd_preprocess, projected, signature, COLUMNS=64)
    matches(norm_kernels.norm_bwd_reduce, lambda sums: sums.sum(0), "f32[G,N], bf16[N]")


def classes(rng, sizes):
    return rng.integers(max(sizes["N"], 1), size=sizes["M"])


def test_cross_entropy(matches):
    def each(logits, target):
        return np.where(target == IGNORED, 0, -log_softmax(logits)[np.arange(len(target)), target])

    def mean(losses, target):
        count = (target != IGNORED).sum(keepdims=True)
        return losses.sum() / count, count

    def gradients(logits, target, dlosses, count, saved):
        errors = np.exp(logits - saved[:, :1]) * saved[:, 1:] - (target[:, None] == np.arange(logits.shape[1]))
        return np.where(target[:, None] == IGNORED, 0, errors * dlosses[:, None] / count.astype(logits.dtype))

    tiles = {"ROWS": 2, "COLUMNS": 64}
    matches(
        cross_entropy.cross_entropy_fwd,
        each,
        ["bf16[M,N]", "i64[M]", "f32[M]", None, IGNORED],
        {"target": classes},
        **tiles,
    )
    matches(cross_entropy.cross_entropy_reduce, mean, ["f32[M]", "i64[M]", "bf16[1]", "i32[1]", IGNORED], B=64)
    signature = ["bf16[M,N]", "i64[M]", "f32[M,2]", "bf16[M]", "i32[1]", "bf16[M,N]", IGNORED]
    matches(cross_entropy.cross_entropy_bwd, gradients, signature, {"target": classes, "count": 3}, **tiles)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope(matches, interleaved):
    def reference(x, cos, sin):
        first, second = (np.s_[..., 0::2], np.s_[..., 1::2]) if interleaved else (np.s_[..., :16], np.s_[..., 16:])
        turned, out = (x[first] + 1j * x[second]) * (cos + 1j * sin)[:, :, None], np.empty_like(x)
        out[first], out[second] = turned.real, turned.imag
        return out

    signature = "bf16[B,S,H,32], f32[B,S,16], f32[B,S,16], bf16[B,S,H,32]"
    matches(rope.rope_rotate, reference, signature, INTERLEAVED=interleaved, INVERSE=False, TOKENS=4, HEADS=2)


def test_embedding(matches):
    def gradient(ids, rows, table):
        np.add.at(table, ids[ids != IGNORED], rows[ids != IGNORED])

    tiles = {"ROWS": 4, "COLUMNS": 64}
    matches(embedding.embedding_fwd, lambda ids, table: table[ids], "i64[M], bf16[N,D], bf16[M,D]", **tiles)
    matches(embedding.embedding_bwd, gradient, ["i64[M]", "bf16[M,D]", "f32[N,D]", IGNORED], {"ids": classes}, **tiles)
