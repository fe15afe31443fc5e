"""The attention example against a float64 softmax."""

import ml_dtypes
import numpy as np
import pytest

from examples.attention import attention
from tests.faults.views import blank, guards_intact, place


def check_attention(backend, queries, keys, head_dim, causal, dtype, kernel=attention, heads=(1, 1), **tiles):
    random = np.random.default_rng(0)
    q, k, v = (place(random.normal(size=(*heads, n, head_dim)).astype(dtype)) for n in (queries, keys, keys))
    out = blank(q.shape, dtype)
    backend.run(kernel, q, k, v, out, causal=causal, **tiles)

    scores = q.astype(float) @ k.astype(float).mT / np.sqrt(head_dim)
    if causal:
        scores = np.where(np.tri(queries, dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    # The weights and the result are each rounded to `dtype`, by at most half an epsilon; float32 adds far less.
    bound = 1.1 * float(ml_dtypes.finfo(dtype).eps) * (weights @ np.abs(v.astype(float)))
    error = np.abs(out.astype(float) - weights @ v.astype(float))
    assert (error <= bound).all(), f"the error is {(error / bound).max():.3g} times its bound"
    assert guards_intact(out)


@pytest.mark.parametrize(("head_dim", "dtype"), [(64, np.float16), (128, ml_dtypes.bfloat16)])
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("length", [1, 127, 257])
def test_lengths_around_a_tile(backend, length, causal, head_dim, dtype):
    check_attention(backend, length, length, head_dim, causal, dtype)


@pytest.mark.parametrize(("queries", "keys"), [(3, 300), (130, 5)])
def test_queries_and_keys_of_different_lengths(backend, queries, keys):
    check_attention(backend, queries, keys, 64, False, ml_dtypes.bfloat16)


@pytest.mark.parametrize("options", [{}, {"roles": 1}, {"overlap": False}, {"persistent": True, "stages": 3}], ids=str)
def test_several_heads_under_constrained_plans(backend, options):
    check_attention(backend, 100, 100, 64, True, np.float16, attention.with_options(**options), (2, 2), BM=64, BN=32)
