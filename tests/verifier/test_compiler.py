"""The examples are proved without a warning, and the compiler emits nothing that is refuted."""

import pytest

import tiledsl as tile
from examples import attention, attention_backward, attention_variants, fused_matmul, matmul
from examples.scheduled import attention as scheduled_attention
from examples.scheduled import attention_backward as scheduled_backward
from examples.scheduled import matmul as scheduled_matmul
from tests.verifier.kernels import changed, check
from tests.verifier.test_padding import SOURCE, WARNED
from tiledsl import compiler
from tiledsl.diagnostics import Code
from tiledsl.verifier import Property, Report

GEMM, DEEP, ROWS = ["bf16[M,K]", "bf16[K,N]", "bf16[M,N]"], "bf16[B,H,S,128]", "f32[B,H,S]"
BACKWARD = [*[DEEP] * 4, ROWS, ROWS, "f32[B,H,S,128]", DEEP, DEEP]
EXAMPLES = {
    "matmul": (matmul.matmul, GEMM, {}),
    "linear": (fused_matmul.linear, [*GEMM[:2], "f32[N]", GEMM[2]], {}),
    "gathered": (fused_matmul.gathered, ["bf16[R,K]", "i32[M]", *GEMM[1:]], {}),
    "attention": (attention.attention, [DEEP] * 4, {}),
    "causal attention": (attention.attention, [DEEP] * 4, {"causal": True}),
    "sliding window": (attention_variants.sliding_window, [DEEP] * 4, {}),
    "soft capped": (attention_variants.soft_capped, [DEEP] * 4, {}),
    "preprocess": (attention_backward.preprocess, [DEEP, DEEP, ROWS, "f32[B,H,S,128]"], {}),
    "backward": (attention_backward.backward, BACKWARD, {"causal": True}),
    "scheduled matmul": (scheduled_matmul.matmul, GEMM, {}),
    "scheduled ping-pong": (scheduled_matmul.ping_pong, GEMM, {}),
    "scheduled attention": (scheduled_attention.attention, [DEEP] * 4, {"causal": True}),
    "scheduled backward": (scheduled_backward.backward, BACKWARD, {"causal": True}),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_are_proved(name):
    kernel, signature, constants = EXAMPLES[name]
    _, report = check(kernel.trace(*signature, **constants))
    assert (report.verdict, report.diagnostics) == ("proved", ())


def test_a_refuted_schedule_is_refused():
    with pytest.raises(tile.Error) as refusal:
        tile.parse(changed("product", "release(ab)", "")).compile("f32[M,K]", "f32[K,2]", "f32[M,2]")
    assert refusal.value.diagnostics[0].code == Code.DEADLOCK


def test_warnings_are_advice_and_an_unproved_plan_is_not_used(monkeypatch):
    source, signature = SOURCE.format(next(iter(WARNED))), ("f32[M,N]", "i32[I]", "f32[R,N]")
    assert Code.PADDING in [each.code for each in tile.from_source(source).compile(*signature).advice]
    monkeypatch.setattr(compiler, "verify_protocol", lambda kernel, search: Report((Property("protocol", "unknown"),)))
    with pytest.raises(tile.Error) as refusal:
        tile.from_source(source.replace("0.25", "0.375")).compile(*signature)
    assert refusal.value.diagnostics[0].code == Code.INTERNAL
