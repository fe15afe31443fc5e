"""Each kernel against NumPy, over the sizes, values and strides that `tiledsl test` tries. Tiles are small here."""

import math
from unittest import mock

import numpy as np
import pytest

from tiledsl.ops.attention import flash_bwd, flash_decoding, flash_fwd
from tiledsl.ops.attention.masking import MaskAndScoreMod
from tiledsl.testing import assert_matches, comparison

SCALE, WINDOW = 0.25, 20
MODS = MaskAndScoreMod(SCALE, causal=True, window=WINDOW, overhang=True)
UNUSED = [None, (), None, None, None]
"""The mask, the score function's arguments, and what describes packed sequences."""


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def matches(request):
    def check(kernel, reference, signature, inputs=None, sizes=None, precision="bf16", **constants):
        options = {"backend": request.param, "random_cases": 0, "inputs": inputs, "sizes": sizes}
        with mock.patch.dict(comparison.BUDGETS, emulator=300):
            assert_matches(kernel, reference, signature, constants=constants, precision=precision, **options)

    return check


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=np.finfo(scores.dtype).min))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1)


def scores_of(q, k):
    ahead = np.arange(k.shape[2]) - np.arange(q.shape[2])[:, None]
    return np.where((ahead <= 0) & (ahead > -WINDOW), q @ k.mT * SCALE, -np.inf)


def test_flash_fwd(matches):
    def reference(q, k, v):
        return softmax(scores_of(q, k)) @ v

    signature = ["bf16[B,2,L,16]", "bf16[B,1,S,16]", "bf16[B,1,S,16]", *UNUSED, "bf16[B,2,L,16]", None]
    matches(flash_fwd.flash_fwd, reference, signature, mods=MODS, group=2, BM=32, BN=16)


def test_flash_bwd(matches):
    def reference(q, k, v, d_out, lse, delta):
        weights = np.exp2(scores_of(q, k) * math.log2(math.e) - lse[..., None])
        d_scores = weights * (d_out @ v.mT - delta[..., None])
        return d_scores @ k, d_scores.mT @ q * SCALE, weights.mT @ d_out

    def bounded(length):
        """`lse` is not that of these scores, so they must be too small to overflow without it."""
        return lambda rng, sizes: rng.normal(size=(sizes["B"], 1, sizes[length], 16))

    queries, keys, rows = "bf16[B,1,L,16]", "bf16[B,1,S,16]", "f32[B,1,L]"
    signature = [queries, keys, keys, *UNUSED, queries, rows, rows, "f32[B,1,L,16]", keys, keys]
    inputs = {"q": bounded("L"), "k": bounded("S"), "lse": 3.0}
    matches(flash_bwd.flash_bwd, reference, signature, inputs, mods=MODS, BM=16, BN=32)


def test_flash_decode(matches):
    def reference(q, k, v, table, lengths):
        out = np.zeros_like(q)
        for b, length in enumerate(lengths):
            keys, values = (x[table[b]].reshape(-1, 2, 16)[:length].swapaxes(0, 1) for x in (k, v))
            is_seen = np.tri(2, length, length - 2, bool)
            out[b] = softmax(np.where(is_seen, q[b] @ keys[:, None].mT * SCALE, -np.inf)) @ values[:, None]
        return out

    inputs = {
        "table": lambda rng, sizes: rng.integers(0, 5, (sizes["B"], sizes["N"])),
        "lengths": lambda rng, sizes: rng.integers(0, 16 * sizes["N"] + 1, sizes["B"]),
    }
    cache = "bf16[5,16,2,16]"
    signature = ["bf16[B,2,3,2,16]", cache, cache, "i32[B,N]", "i32[B]", "bf16[B,2,3,2,16]", None, 1]
    matches(
        flash_decoding.flash_decode.with_options(overlap=False, warps=4),
        reference,
        signature,
        inputs,
        scale=SCALE,
        BN=32,
    )


def test_flash_decode_combine(matches):
    def reference(partials, stats):
        return np.einsum("bhs,bshd->bhd", softmax((stats[0] + np.log(stats[1])).mT), partials)[:, :, None]

    inputs = {"stats": lambda rng, sizes: rng.uniform(0.5, 9, (2, sizes["B"], 5, sizes["H"]))}
    matches(
        flash_decoding.flash_decode_combine,
        reference,
        ["f32[B,5,H,24]", "f32[2,B,5,H]", "bf16[B,H,1,24]"],
        inputs,
        SPLITS=16,
    )
