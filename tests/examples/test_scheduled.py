"""The kernels that are scheduled by hand, against NumPy."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tiledsl as tile
from examples.scheduled import blackwell
from examples.scheduled.attention import attention
from examples.scheduled.attention_backward import backward
from examples.scheduled.matmul import matmul, ping_pong
from tests.examples.softmax import BF16, assert_gradients, assert_matmul, normal, scores_of, softmax
from tests.faults.views import assert_holds, blank, integers, place

TEXT = Path(__file__).parents[2] / "examples/matmul.tile"
MATMULS = {"python": matmul, "ping-pong": ping_pong, "text": tile.parse(TEXT.read_text(encoding="utf-8"), str(TEXT))}


@pytest.mark.parametrize("shape", [(300, 520, 392), (5, 8, 8)], ids=str)
@pytest.mark.parametrize("name", MATMULS)
def test_matmul(backend, name, shape):
    m, n, k = shape
    a, b, c = place(integers((m, k), BF16)), place(integers((k, n), BF16)), blank((m, n), BF16)
    backend.run(MATMULS[name], a, b, c)
    assert_holds(c, a.astype(float) @ b.astype(float))


@pytest.mark.parametrize("pair", [False, True])
def test_matmul_for_blackwell(backend, pair):
    if backend.name == "gpu" and not backend.tcgen05:
        pytest.skip("needs a GPU with tensor memory, and TILEDSL_TEST_ARCH=sm_100+tcgen05")
    a, b, c = place(integers((300, 136), BF16)), place(integers((136, 264), BF16)), blank((300, 264), BF16)
    replace(backend, arch="sm_100").run(blackwell.matmul, a, b, c, pair)
    assert_holds(c, a.astype(float) @ b.astype(float))


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize(("queries", "keys", "causal"), [(300, 300, True), (130, 300, False), (3, 5, False)])
def test_attention(backend, queries, keys, causal, replicas):
    q, k, v = normal(*[(1, 2, length, 128) for length in (queries, keys, keys)])
    k[:, 1, :100] *= BF16(8)  # these come last, and move the row max by more than the slack
    out = blank(q.shape, BF16)
    backend.run(attention, q, k, v, out, causal=causal, replicas=replicas)
    assert_matmul(out, softmax(scores_of(q, k, np.tri(queries, dtype=bool) if causal else True)), v)


@pytest.mark.parametrize(("queries", "keys", "causal"), [(200, 200, True), (196, 140, False), (7, 3, False)])
def test_attention_backward(backend, queries, keys, causal):
    q, k, v, d_out = normal(*[(1, 2, length, 128) for length in (queries, keys, keys, queries)])
    keep = np.tri(queries, dtype=bool) if causal else True
    scores = scores_of(q, k, keep)
    out = softmax(scores) @ v.astype(float)
    lse, delta = (place(np.float32(x)) for x in (np.log2(np.exp(scores).sum(-1)), (out * d_out.astype(float)).sum(-1)))
    dq_sum, dk, dv = place(np.zeros(q.shape, np.float32)), blank(k.shape, BF16), blank(v.shape, BF16)
    backend.run(backward, q, k, v, d_out, lse, delta, dq_sum, dk, dv, causal=causal)
    assert_gradients(place((dq_sum / np.sqrt(128)).astype(BF16)), dk, dv, q, k, v, out, d_out, keep)


HEADS, ROWS = "bf16[B,H,S,128]", "f32[B,H,S]"
SIGNATURES = {
    **{name: (kernel, ["bf16[M,K]", "bf16[K,N]", "bf16[M,N]"], {}) for name, kernel in MATMULS.items()},
    "attention": (attention, [HEADS] * 4, {}),
    "causal attention, ping-pong": (attention, [HEADS] * 4, {"causal": True, "replicas": 2}),
    "backward": (backward, [*[HEADS] * 4, ROWS, ROWS, "f32[B,H,S,128]", HEADS, HEADS], {"causal": True}),
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_nothing_spills_or_misses_a_fast_path(name):
    kernel, signature, constants = SIGNATURES[name]
    assert [advice.message for advice in kernel.compile(*signature, **constants).advice] == []
