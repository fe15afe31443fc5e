"""Attention and its gradients in float64, and how far a kernel that rounds to 16 bits may be from them."""

import ml_dtypes
import numpy as np

from tests.faults.views import guards_intact, place

BF16 = ml_dtypes.bfloat16


def normal(*shapes, dtype=BF16):
    random = np.random.default_rng(0)
    return [place(random.normal(size=shape).astype(dtype)) for shape in shapes]


def large_scores(length, head_dim):
    """`q`, `k`, `v` and `d_out`. The scores are exact in float32, with ties, and of either sign: 1e5 to 1e35."""
    q, k, v, d_out = normal(*[(1, 2, length, head_dim)] * 4)
    random = np.random.default_rng(1)
    q[...] = k[...] = 0
    q[..., 0] = random.choice([-1, 1], q.shape[:3]) * 2.0 ** np.linspace(13, 113, length).round()
    k[..., 0] = random.integers(129, 140, k.shape[:3])
    return q, k, v, d_out


def scores_of(q, k, keep=True, change=lambda scores: scores):
    return np.where(keep, change(q.astype(float) @ k.astype(float).mT / np.sqrt(q.shape[-1])), -np.inf)


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def assert_matmul(found, left, right):
    """`found` is `left @ right`, though `left` and the result were each rounded by up to half an epsilon."""
    right = right.astype(float)
    bound = 1.1 * float(ml_dtypes.finfo(found.dtype).eps) * (np.abs(left) @ np.abs(right)) + 1e-5
    excess = np.abs(found.astype(float) - left @ right) / bound
    assert (excess <= 1).all(), f"the error is {excess.max():.3g} times its bound"
    assert guards_intact(found)


def assert_gradients(dq, dk, dv, q, k, v, out, d_out, keep):
    weights, d_out = softmax(scores_of(q, k, keep)), d_out.astype(float)
    delta = (out.astype(float) * d_out).sum(-1, keepdims=True)
    d_scores = weights * (d_out @ v.astype(float).mT - delta) / np.sqrt(q.shape[-1])
    assert_matmul(dv, weights.mT, d_out)
    assert_matmul(dk, d_scores.mT, q)
    assert_matmul(dq, d_scores, k)
