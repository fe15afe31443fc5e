"""Tiny models with random weights, each beside an unpatched copy."""

import copy

import pytest

from tiledsl import ops

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

VOCAB, WINDOW = 50, 4
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
    "use_cache": False,
}
MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8}
YARN = {"factor": 4.0, "original_max_position_embeddings": 16}
FAMILIES = {
    "llama": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 100.0, **LLAMA3}, "tie_word_embeddings": True},
    "mistral": {"sliding_window": WINDOW},
    "qwen2": {**MIXED, "use_sliding_window": True, "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, **YARN}},
    "qwen3": {"attention_bias": True},
    "gemma": {},
    "gemma2": {**MIXED, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gemma3_text": {**MIXED, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 9},
}
each_family = pytest.mark.parametrize("family", FAMILIES)


def build(family="llama", attention=None, **settings):
    """Only eager attention soft-caps. The weights are large enough for every part to matter."""
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(SIZES | FAMILIES.get(family, {}) | settings))
    attention = attention or ("eager" if family == "gemma2" else "sdpa")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.2
    return model


def pair(family="llama", **settings):
    """The patched model, and the unpatched one."""
    ours, theirs = build(family, **settings), build(family, **settings)
    ops.patch(ours)
    return ours, theirs


def tokens(batch=2, length=9):
    return torch.randint(1, VOCAB, (batch, length), generator=torch.Generator().manual_seed(1))


def batch():
    return {"input_ids": tokens(), "labels": tokens()}


def left_padded():
    """No label is predicted from a pad, whose logits differ between the attention functions of `transformers` too."""
    mask = (torch.arange(9) >= torch.tensor([[0], [3]])).long()
    return {"input_ids": tokens() * mask, "attention_mask": mask, "labels": tokens().where(mask.cumsum(1) > 1, -100)}


def packed():
    return batch() | {"position_ids": torch.tensor([[0, 1, 0, 1, 2, 3, 4, 5, 0], [0, 1, 2, 3, 4, 5, 0, 1, 2]])}


def assert_close(ours, theirs, tolerance=1e-4):
    """Relative to the largest element. The floor is for gradients that cancel, as that of the keys' bias does."""
    assert ours.dtype == theirs.dtype
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * max(theirs.abs().max().item(), 1e-2))


def step(model, inputs):
    model.train().zero_grad()
    torch.manual_seed(2)
    output = model(**inputs)
    output.loss.backward()
    return output, [parameter.grad for parameter in model.parameters() if parameter.requires_grad]


def assert_same_step(ours, theirs, inputs, their_inputs=None, tolerance=1e-4):
    """Compares the losses and every gradient, and gives our output."""
    (output, gradients), (expected, expected_gradients) = step(ours, inputs), step(theirs, their_inputs or inputs)
    for got, wanted in zip((output.loss, *gradients), (expected.loss, *expected_gradients), strict=True):
        assert_close(got, wanted, tolerance)
    return output
