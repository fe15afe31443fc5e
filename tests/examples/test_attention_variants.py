"""The variations on attention against a float64 softmax."""

import itertools

import numpy as np
import pytest

from examples.attention_variants import (
    any_tiles,
    grouped_query,
    sliding_window,
    soft_capped,
    variable_length,
)
from tests.examples.softmax import BF16, assert_matmul, normal, scores_of, softmax
from tests.faults.views import blank, place


def causal(length):
    return np.tri(length, dtype=bool)


@pytest.mark.parametrize("window", [20, 256])
def test_sliding_window(backend, window):
    q, k, v = normal(*[(1, 1, 400, 64)] * 3)
    out = blank(q.shape, BF16)
    backend.run(sliding_window, q, k, v, out, window=window)
    assert_matmul(out, softmax(scores_of(q, k, causal(400) & ~np.tri(400, k=-window, dtype=bool))), v)


@pytest.mark.parametrize(("cap", "gain"), [(1.5, 1), (50.0, 1), (50.0, -4096)])
def test_soft_cap(backend, cap, gain):
    """With the large gain, every score is at the lower cap."""
    q, k, v = normal(*[(1, 1, 150, 64)] * 3)
    out = blank(q.shape, BF16)
    if gain != 1:
        q, k = (abs(q) * gain).astype(BF16), abs(k)
    backend.run(soft_capped, q, k, v, out, cap=cap)
    assert_matmul(out, softmax(scores_of(q, k, causal(150), lambda scores: cap * np.tanh(scores / cap))), v)


def test_grouped_queries(backend):
    q, k, v = normal((1, 6, 40, 64), (1, 2, 40, 64), (1, 2, 40, 64))
    out = blank(q.shape, BF16)
    backend.run(grouped_query, q, k, v, out)
    assert_matmul(out, softmax(scores_of(q, k.repeat(3, 1), causal(40))), v.repeat(3, 1))


def test_packed_sequences_do_not_see_their_neighbours(backend):
    offsets = np.array([0, 3, 3, 143, 150, 200], np.int32)
    q, k, v = normal(*[(200, 2, 64)] * 3)
    k[143:150] = v[143:150] = np.nan
    out = blank(q.shape, BF16)
    backend.run(variable_length, q, k, v, offsets, 140, out)
    for start, stop in itertools.pairwise(offsets):
        qs, ks, vs, found = (x[start:stop].swapaxes(0, 1) for x in (q, k, v, out))
        if start == 143:
            assert np.isnan(found.astype(float)).all()
        elif start < stop:
            expected = softmax(scores_of(qs, ks, causal(stop - start)))
            assert_matmul(place(found), expected, vs)


@pytest.mark.parametrize("tiles", [{}, {"BM": 192, "BN": 176}, {"BM": 64, "BN": 192}], ids=str)
@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
def test_any_tiles(backend, is_causal, tiles):
    q, k, v = normal(*[(1, 1, 200, 64)] * 3)
    out = blank(q.shape, BF16)
    backend.run(any_tiles, q, k, v, out, causal=is_causal, **tiles)
    assert_matmul(out, softmax(scores_of(q, k, causal(200) if is_causal else True)), v)
