"""What the operations cannot stand in for keeps its result, and is reported."""

import functools

import pytest

import tiledsl as tile
from tests.ops.huggingface.models import (
    assert_close,
    assert_same_step,
    batch,
    build,
    left_padded,
    packed,
    pair,
    tokens,
    torch,
    transformers,
)
from tiledsl import ops
from tiledsl.ops.huggingface import register

MLP, ATTENTION = "model.layers.0.mlp", "model.layers.0.self_attn"


class Adapter(torch.nn.Module):
    """Like a LoRA layer, it shows the weight of the layer that it wraps."""

    def __init__(self, base):
        super().__init__()
        self.base = base

    weight = property(lambda self: self.base.weight)

    def forward(self, x):
        return self.base(x) + x[..., :1]


class Halved(torch.nn.Parameter):
    """Like a quantized weight, it has its own `linear`."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
        return result / 2 if function is torch.nn.functional.linear else result


def doubled(name):
    return lambda model: model.get_submodule(name).register_forward_hook(lambda module, inputs, out: 2 * out)


def adapted(name):
    return lambda model: model.set_submodule(name, Adapter(model.get_submodule(name)))


def rewritten(name):
    def change(model):
        module = model.get_submodule(name)
        module.forward = lambda x, before=module.forward: before(x).tanh()

    return change


def quantized(model):
    model.model.layers[0].mlp.up_proj.weight = Halved(model.model.layers[0].mlp.up_proj.weight.data)


def own_loss(model):
    model.loss_function = lambda logits, **_: logits.square().mean()


CHANGES = {
    "hook on gate_proj": (doubled(f"{MLP}.gate_proj"), MLP, "`gate_proj` has hooks"),
    "hook on act_fn": (doubled(f"{MLP}.act_fn"), MLP, "`act_fn` has hooks"),
    "hook on lm_head": (doubled("lm_head"), "", "`lm_head` has hooks"),
    "adapter on up_proj": (adapted(f"{MLP}.up_proj"), MLP, "Adapter"),
    "adapter on a norm": (adapted("model.norm"), "model.norm", "Adapter"),
    "forward of gate_proj": (rewritten(f"{MLP}.gate_proj"), MLP, "replaced `forward`"),
    "forward of the MLP": (rewritten(MLP), MLP, "replaced `forward`"),
    "quantized weight": (quantized, MLP, "Halved"),
    "loss": (own_loss, "", "`loss_function`"),
}


@pytest.mark.parametrize("case", CHANGES)
def test_changed_modules(case):
    change, name, reason = CHANGES[case]
    before, after, theirs = (build(num_hidden_layers=1) for _ in range(3))
    ops.patch(after)
    for model in (before, after, theirs):
        change(model)
    report = ops.patch(before)
    assert list(report.left_alone) == [name] and reason in report.left_alone[name]
    assert_same_step(before, theirs, batch())
    assert_close(after(**batch()).loss, theirs(**batch()).loss)


def test_attention_calls_its_projections_and_norms():
    ours, theirs = pair("gemma3_text")
    for model in (ours, theirs):
        adapted(f"{ATTENTION}.q_proj")(model)
        model.get_submodule(f"{ATTENTION}.k_norm").register_forward_hook(lambda module, inputs, out: out.flip(1))
    assert not ops.patch(ours).left_alone
    assert_same_step(ours, theirs, batch())


@pytest.mark.parametrize(
    ("settings", "name", "reason"),
    [
        ({"mlp_bias": True}, MLP, "has a bias"),
        ({"hidden_act": "mish"}, MLP, "Mish"),
        ({"attention_dropout": 0.5}, ATTENTION, "dropout"),
        ({"head_dim": 260}, ATTENTION, "head dim"),
        ({"attention": "eager", "output_attentions": True}, ATTENTION, '"eager"'),
    ],
)
def test_settings_without_a_kernel(settings, name, reason):
    ours, theirs = (build(num_hidden_layers=1, **settings) for _ in range(2))
    report = ops.patch(ours)
    assert list(report.left_alone) == [name] and reason in report.left_alone[name]
    assert_same_step(ours, theirs, packed())


def test_float64():
    assert_same_step(*(model.double() for model in pair("mistral")), left_padded())


@pytest.mark.parametrize("make", [batch, left_padded, packed])
def test_output_attentions(make):
    got, expected = (model(**make(), output_attentions=True) for model in pair("qwen2", attention="eager"))
    assert_close(torch.stack(got.attentions), torch.stack(expected.attentions))


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_mask_of_four_axes(dtype):
    mask = torch.rand(2, 1, 9, 9, generator=torch.Generator().manual_seed(0)) > 0.4
    assert_same_step(*pair(num_hidden_layers=1), batch() | {"attention_mask": mask.to(dtype)})


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {"is_causal": False}),
        *((name, {"use_bidirectional_attention": True}) for name in ("gemma", "gemma3_text")),
    ],
)
def test_bidirectional_attention(family, settings):
    ours, theirs = pair(family, **settings)
    for inputs in (batch(), left_padded()):
        assert_close(ours(**inputs).loss, theirs(**inputs).loss)


@pytest.mark.parametrize("family", ["gemma", "gemma2"])
def test_bidirectional_attention_that_was_eager(family):
    ours, theirs = pair(family, attention="eager", use_bidirectional_attention=True)
    assert_close(ours(tokens()).logits, theirs(tokens()).logits)


def test_image_tokens_see_each_other_in_a_packed_batch():
    register()
    ours, theirs = build("gemma3_text", "tiledsl"), build("gemma3_text")
    blocks = torch.tensor([[-1, -1, -1, 0, 0, 0, -1, -1, -1]] * 2)
    arguments = torch.zeros(2, 9, 0), None, None, packed()["position_ids"]
    create = functools.partial(transformers.masking_utils.create_causal_mask, block_sequence_ids=blocks)
    assert torch.equal(create(ours.config, *arguments), create(theirs.config, *arguments))


def test_a_graph_refuses_to_take_images_for_packed_text():
    masks, blocks = transformers.masking_utils, torch.tensor([[-1, 0, 0, -1]])
    sees = masks.and_masks(masks.or_masks(masks.causal_mask_function, masks.blockwise_overlay(blocks)))
    given = {"batch_size": 1, "q_length": 4, "kv_length": 4, "q_offset": 0, "kv_offset": 0, "device": "cpu"}
    given |= {"config": transformers.Gemma3TextConfig(), "allow_is_causal_skip": False, "use_vmap": False}
    register()
    create = functools.partial(transformers.AttentionMaskInterface()["tiledsl"], mask_function=sees, **given)
    with pytest.raises(RuntimeError, match="needs an `attention_mask`"):
        torch.compile(lambda: create().starts, fullgraph=True, backend="aot_eager")()


def test_a_class_that_another_library_has_patched():
    ours = build()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(ours.model.norm), "forward", lambda self, x: x * self.weight / 4)
        patch.setattr("transformers.models.llama.modeling_llama.apply_rotary_pos_emb", lambda q, k, *_: (q, k))
        report = ops.patch(ours)
        assert set(report.patched.values()) == {"gated_mlp", "linear_cross_entropy"}
        assert_same_step(ours, build(), batch())


def test_other_models_are_left_alone():
    model = build("olmo2")
    kinds = [type(module) for module in model.modules()]
    report = ops.patch(model)
    assert not report.patched and "Olmo2ForCausalLM is not" in report.left_alone[""]
    assert [type(module) for module in model.modules()] == kinds and model.config._attn_implementation == "sdpa"


def test_other_models_keep_their_own_attention():
    """This one has sinks."""
    register()
    ours, theirs = (build("gpt_oss", name, num_local_experts=4, sliding_window=4) for name in ("tiledsl", "eager"))
    with pytest.warns(UserWarning, match="no attention for GptOssAttention"):
        assert_close(ours(tokens()).logits, theirs(tokens()).logits)


def test_wrong_arguments():
    with pytest.raises(tile.Error, match="must be a torch module, found str"):
        ops.patch("llama")
    with pytest.raises(tile.Error, match="fused_loss"):
        ops.patch(build(), fused_loss="no")
