"""A patched model reads and fills every kind of KV cache as the unpatched one does."""

import pytest

from tests.ops.huggingface.models import (
    assert_close,
    build,
    each_family,
    left_padded,
    pair,
    tokens,
    torch,
    transformers,
)


def assert_same_text(models, padded=True, **options):
    inputs = {"input_ids": tokens(), "attention_mask": torch.ones(2, 9, dtype=torch.long)}
    inputs = {name: left_padded()[name] for name in inputs} if padded else inputs
    options = {"max_new_tokens": 3, "use_cache": True, "output_logits": True, "return_dict_in_generate": True} | options
    got, expected = (model.eval().generate(**inputs, **options) for model in models)
    assert torch.equal(got.sequences, expected.sequences)
    assert_close(torch.stack(got.logits), torch.stack(expected.logits))


@each_family
def test_a_dynamic_cache(family):
    assert_same_text(pair(family))


@pytest.mark.parametrize(("family", "padded"), [("llama", True), ("llama", False), ("mistral", True), ("gemma2", True)])
def test_a_static_cache(family, padded):
    assert_same_text(pair(family), padded, cache_implementation="static")


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_prefill_in_chunks(cache):
    assert_same_text(pair("qwen2"), cache_implementation=cache, prefill_chunk_size=5, max_new_tokens=2)


def test_beam_search():
    assert_same_text(pair("mistral"), num_beams=2)


def test_decoding_without_padding_has_no_mask(calls):
    assert_same_text(pair(), padded=False)
    assert [args[3] for args, _ in calls["scaled_dot_product_attention"][2:]] == [None] * 4


def test_a_static_cache_that_is_used_again():
    ours, theirs = pair()
    cache = transformers.StaticCache(ours.config, max_cache_len=12)
    with torch.no_grad():
        ours(tokens().flip(1), past_key_values=cache)
        cache.reset()
        parts = [ours(part, past_key_values=cache).logits for part in tokens().split([5, 3, 1], 1)]
        assert_close(torch.cat(parts, 1), theirs(tokens()).logits)


def test_rope_whose_angles_follow_the_length():
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    assert_same_text(pair(rope_parameters=rope, max_position_embeddings=8))


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_bfloat16_on_a_gpu(cache):
    """Rounding may change a token, so the unpatched model scores ours."""
    ours, theirs = (model.to("cuda", torch.bfloat16).eval() for model in pair("qwen2", head_dim=64))
    exact = build("qwen2", head_dim=64).to("cuda", torch.bfloat16).float()
    ids, mask = (left_padded()[name].cuda() for name in ("input_ids", "attention_mask"))
    options = {"max_new_tokens": 3, "use_cache": True, "output_logits": True, "return_dict_in_generate": True}
    got = ours.generate(ids, attention_mask=mask, cache_implementation=cache, disable_compile=True, **options)
    mask = torch.nn.functional.pad(mask, (0, 2), value=1)
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0), "logits_to_keep": 3}
    rounded, expected = (model(got.sequences[:, :-1], **inputs).logits for model in (theirs, exact))
    assert (torch.stack(got.logits, 1) - expected).norm() < 2 * (rounded - expected).norm()
