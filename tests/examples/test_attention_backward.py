"""The kernels of the attention gradients, run one after another."""

import numpy as np
import pytest

from examples.attention_backward import backward, forward, postprocess, preprocess, redo_large
from tests.examples.softmax import BF16, assert_gradients, assert_matmul, large_scores, normal, scores_of, softmax
from tests.faults.views import blank


def run_all(backend, q, k, v, d_out, causal):
    out, dq, dk, dv = (blank(x.shape, BF16) for x in (q, q, k, v))
    lse, delta, dq_sum = (blank(shape, np.float32) for shape in (q.shape[:3], q.shape[:3], q.shape))
    backend.run(forward, q, k, v, out, lse, causal=causal)
    backend.run(preprocess, out, d_out, delta, dq_sum)
    backend.run(backward, q, k, v, d_out, lse, delta, dq_sum, dk, dv, causal=causal)
    backend.run(postprocess, dq_sum, dq)
    backend.run(redo_large, q, k, v, d_out, lse, dq, dk, dv, causal=causal)
    return out, lse, dq, dk, dv


@pytest.mark.parametrize("causal", [False, True])
def test_large_scores(backend, causal):
    q, k, v, d_out = large_scores(70, 64)
    out, _, *gradients = run_all(backend, q, k, v, d_out, causal)
    keep = np.tri(70, dtype=bool) if causal else True
    exact = softmax(scores_of(q, k, keep)) @ v.astype(float)
    assert_matmul(out, softmax(scores_of(q, k, keep)), v)
    assert_gradients(*gradients, q, k, v, exact, d_out, keep)


@pytest.mark.parametrize(
    ("queries", "keys", "head_dim", "causal"), [(150, 150, 128, True), (70, 140, 128, False), (1, 1, 64, True)]
)
def test_gradients(backend, queries, keys, head_dim, causal):
    q, k, v, d_out = normal(*[(1, 2, length, head_dim) for length in (queries, keys, keys, queries)])
    out, lse, dq, dk, dv = run_all(backend, q, k, v, d_out, causal)
    keep = np.tri(queries, dtype=bool) if causal else True
    scores = scores_of(q, k, keep)
    assert_matmul(out, softmax(scores), v)
    np.testing.assert_allclose(lse, np.log2(np.exp(scores).sum(-1)), atol=1e-4)
    assert_gradients(dq, dk, dv, q, k, v, out, d_out, keep)
