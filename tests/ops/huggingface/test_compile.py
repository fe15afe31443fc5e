"""A patched model is one graph."""

import pytest

from tests.ops.huggingface.models import assert_close, assert_same_step, batch, left_padded, packed, pair, tokens, torch


@pytest.fixture(autouse=True)
def _forget_other_models():
    torch.compiler.reset()


def flattened():
    offsets = torch.tensor([0, 2, 8, 9, 15, 18], dtype=torch.int32)
    return packed() | {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 6, "max_length_k": 6}


@pytest.mark.parametrize(
    ("family", "make"), [("llama", batch), ("qwen3", left_padded), ("mistral", flattened), ("gemma2", packed)]
)
def test_a_step_in_one_graph(family, make):
    ours, theirs = pair(
        family, num_hidden_layers=1, **{"layer_types": ["sliding_attention"]} if family == "gemma2" else {}
    )
    assert_same_step(torch.compile(ours, fullgraph=True, backend="aot_eager"), theirs, make())


def test_each_layer_in_one_graph():
    ours, theirs = pair(num_hidden_layers=1)
    for layer in ours.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    assert_same_step(ours, theirs, packed())


def test_decoding_in_one_graph():
    ours, theirs = (model.eval() for model in pair(num_hidden_layers=1))
    ours.forward = torch.compile(ours.forward, fullgraph=True, backend="eager")
    options = {"max_new_tokens": 3, "use_cache": True, "output_logits": True, "return_dict_in_generate": True}
    got, expected = (model.generate(tokens(), cache_implementation="static", **options) for model in (ours, theirs))
    assert_close(torch.stack(got.logits), torch.stack(expected.logits))


@pytest.mark.parametrize("family", ["mistral", "gemma2"])
def test_the_masks_of_a_graph(family, calls):
    """Without a graph, so that the calls can be watched. A batch without positions needs no score function."""
    ours, theirs = pair(family)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        patch.setattr("transformers.masking_utils.is_tracing", lambda *_: True)
        for make, is_packed in ((packed, True), (batch, False)):
            assert_same_step(ours, theirs, make())
            args, given = calls["scaled_dot_product_attention"][-1]
            assert args[3] is None and any(map(torch.is_tensor, given.get("score_args", ()))) == is_packed
