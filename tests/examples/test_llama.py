import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from examples import llama  # noqa: E402

TINY = {
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
}


def check(sizes, device, dtype, prompt, count):
    source = llama.random_model(**sizes)
    for name, parameter in source.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
    model = llama.Llama(source, len(prompt) + count, device, dtype)
    steps = list(llama.generate(model, prompt, count))
    assert [token for token, _ in steps] == [logits[-1].argmax() for _, logits in steps]
    tokens, logits = prompt + [token for token, _ in steps[:-1]], torch.cat([logits.to(dtype) for _, logits in steps])
    error, allowed = llama.logit_errors(source, tokens, logits)
    assert error <= allowed < 0.2
    assert llama.logit_errors(source, tokens[::-1], logits)[0] > allowed


@pytest.mark.parametrize(("dtype", "length"), [(torch.float32, 63), (torch.bfloat16, 1)])
def test_logits_match_transformers(dtype, length):
    check(TINY, "cpu", dtype, list(range(length)), 4)


@pytest.mark.gpu
def test_logits_match_transformers_on_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs torch with CUDA")
    check(llama.SIZES | {"num_hidden_layers": 3}, "cuda", torch.bfloat16, list(range(50)), 100)


def test_a_folder_without_a_model_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="cannot be used"):
        llama.main(["--model", str(tmp_path)])
