"""A patched model has the loss and the gradients of the unpatched one."""

import pytest

from tests.ops.huggingface.models import (
    assert_close,
    assert_same_step,
    batch,
    build,
    each_family,
    left_padded,
    packed,
    pair,
    step,
    tokens,
    torch,
    transformers,
)
from tiledsl import ops
from tiledsl.ops.huggingface import register

some_families = pytest.mark.parametrize("family", ["llama", "gemma2"])


@each_family
def test_a_step(family, calls):
    ours, theirs = build(family), build(family)
    report = ops.patch(ours)
    assert assert_same_step(ours, theirs, batch()).logits is None
    assert not report.left_alone
    assert len(calls["rms_norm"]) == sum("RMSNorm" in type(module).__name__ for module in theirs.modules())
    assert [len(calls[name]) for name in ("gated_mlp", "rope", "scaled_dot_product_attention")] == [2, 4, 2]
    assert len(calls["cross_entropy" if family == "gemma2" else "linear_cross_entropy"]) >= 1


@some_families
def test_left_padding_is_a_mask_of_keys(family, calls):
    assert_same_step(*pair(family), left_padded())
    assert [(args[3].shape, given["is_causal"]) for args, given in calls["scaled_dot_product_attention"]] == [
        ((2, 1, 1, 9), True)
    ] * 2


@some_families
def test_positions_that_restart_are_packed_sequences(family, calls):
    assert_same_step(*pair(family), packed())
    assert [(args[3].tolist(), args[5]) for args, _ in calls["varlen_attn"]] == [([0, 2, 8, 9, 15, 18], 6)] * 2


@pytest.mark.parametrize("use_cache", [False, True])
def test_a_flattening_collator_keeps_its_sequences_apart(use_cache, calls):
    features = [{"input_ids": row[:length].tolist()} for row, length in zip(tokens(3), (2, 7, 3), strict=True)]
    inputs = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(features)
    assert_same_step(*pair("mistral"), inputs | {"use_cache": use_cache}, inputs)
    assert [args[3].tolist() for args, _ in calls["varlen_attn"]] == [[0, 2, 9, 12]] * 2


@some_families
@pytest.mark.parametrize(
    "extras",
    [
        {"num_items_in_batch": torch.tensor(40)},
        {"num_items_in_batch": 7, "shift_labels": tokens().flip(1)},
        {"ignore_index": int(tokens()[0, 3])},
    ],
    ids=" ".join,
)
def test_the_keywords_of_the_loss(family, extras):
    assert assert_same_step(*pair(family, num_hidden_layers=0, layer_types=[]), batch() | extras).logits is None


def test_a_soft_capped_loss_in_several_chunks(calls):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tiledsl.ops.huggingface.loss._CHUNK_ROWS", 5)
        assert_same_step(
            *pair("gemma3_text", final_logit_softcapping=1.0, num_hidden_layers=1, layer_types=["full_attention"]),
            batch(),
        )
    assert {len(args[0]) for args, _ in calls["cross_entropy"]} == {5, 3}


def test_logits_are_there_unless_the_loss_is_fused():
    ours, theirs = pair(num_hidden_layers=1)
    expected = theirs(**batch())
    kept = {"logits_to_keep": 3, "labels": tokens()[:, -3:]}
    assert_close(ours(**batch() | kept).logits, expected.logits[:, -3:])
    assert_close(ours(**batch(), return_dict=False)[1], expected.logits)
    with torch.no_grad():
        assert_close(ours(**batch()).logits, expected.logits)
    evaluated = ours.eval()(**batch())
    assert_close(evaluated.logits, expected.logits)
    assert_close(evaluated.loss, expected.loss)
    assert ops.patch(ours, fused_loss=False).left_alone == {"": "`fused_loss` is off"}
    assert_close(ours.train()(**batch()).logits, expected.logits)


def test_positional_arguments_and_other_outputs():
    arguments = tokens(), None, None, None, None, tokens(), True
    got, expected = (model(*arguments, output_hidden_states=True) for model in pair())
    assert list(got) == [name for name in expected if name != "logits"]
    assert_close(got.loss, expected.loss)
    assert_close(torch.stack(got.hidden_states), torch.stack(expected.hidden_states))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, calls):
    ours, theirs = pair("qwen3")
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(ours, theirs, packed())
    assert len(calls["varlen_attn"]) == 4


def test_the_attention_function_alone(calls):
    register()
    assert_same_step(build("qwen2", "tiledsl"), build("qwen2"), left_padded())
    assert set(calls) == {"scaled_dot_product_attention"}


def assert_as_accurate(ours, theirs, exact):
    """In 16 bits, the measure is how far the unpatched model is from float32."""

    def error(result):
        return max(
            ((got - wanted).norm() / wanted.norm()).item() for got, wanted in zip(result[1], exact[1], strict=True)
        )

    assert_close(ours[0].loss, exact[0].loss, 2e-2)
    assert [each.dtype for each in ours[1]] == [each.dtype for each in theirs[1]]
    assert error(ours) < 2 * error(theirs)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_autocast_with_float32_weights(family, where):
    def autocast_step(model):
        with torch.autocast(where, torch.bfloat16):
            output = model(**inputs)
        model.zero_grad()
        output.loss.backward()
        return output, [parameter.grad for parameter in model.parameters()]

    ours, theirs = (model.to(where) for model in pair(family))
    inputs = {name: x.to(where) for name, x in batch().items()}
    assert_as_accurate(autocast_step(ours), autocast_step(theirs), step(theirs, inputs))


@pytest.mark.parametrize(
    ("where", "family", "make"),
    [
        ("cpu", "gemma3_text", batch),
        *(
            pytest.param("cuda", family, make, marks=pytest.mark.gpu)
            for family in ("llama", "gemma2")
            for make in (batch, left_padded, packed)
        ),
    ],
)
def test_bfloat16(where, family, make):
    ours, theirs = (model.to(where, torch.bfloat16) for model in pair(family, head_dim=64))
    inputs = {name: x.to(where) for name, x in make().items()}
    exact = build(family, head_dim=64).to(where, torch.bfloat16).float()
    assert_as_accurate(step(ours, inputs), step(theirs, inputs), step(exact, inputs))


def test_a_capped_loss_under_func_grad():
    def gradient(model):
        name, weight = next(model.train().named_parameters())
        return torch.func.grad(lambda x: torch.func.functional_call(model, {name: x}, kwargs=batch()).loss)(weight)

    assert_close(*map(gradient, pair("gemma2", num_hidden_layers=1, layer_types=["full_attention"])))
