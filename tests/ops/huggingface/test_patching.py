"""`patch` changes one model, and nothing that the model shows of itself."""

import copy
import gc
import inspect
import pickle
import subprocess
import sys
import weakref

import pytest

from tests.ops.huggingface.models import SIZES, assert_close, batch, build, pair, tokens, torch, transformers
from tiledsl import ops


def test_the_report():
    model = build(mlp_bias=True)
    report = ops.patch(model)
    assert report == ops.patch(model)
    assert {*report.patched, *report.left_alone} <= dict(model.named_modules()).keys()
    assert "patched model.layers.*.self_attn (2): rope and attention" in str(report).splitlines()
    assert "left alone model.layers.*.mlp (2): `gate_proj` has a bias" in str(report)


def test_other_instances_are_untouched(calls):
    ours, theirs = pair()
    assert theirs(**batch()).logits is not None and not calls
    assert repr(ours) == repr(theirs) and list(ours.state_dict()) == list(theirs.state_dict())
    assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)


def test_a_deleted_model_is_freed_at_once():
    model = build()
    ops.patch(model)
    gc.collect()
    gc.disable()
    try:
        weight = weakref.ref(model.model.norm.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["copy", "pickle"]
)
def test_a_copy_is_patched_and_has_its_own_weights(clone, calls):
    ours, theirs = pair()
    copied = clone(ours)
    for parameter in ours.parameters():
        parameter.data.zero_()
    assert_close(copied(**batch()).loss, theirs(**batch()).loss)
    assert len(calls) == 5


def test_a_pickle_opens_in_a_new_process(tmp_path):
    ours, theirs = pair(num_hidden_layers=1)
    torch.save((ours, batch()), tmp_path / "model.pt")
    code = "import sys, torch; m, x = torch.load(sys.argv[1], weights_only=False); print(m(**x).loss.item())"
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "model.pt"], text=True)
    assert_close(torch.tensor(float(printed)), theirs(**batch()).loss)


def test_a_saved_model_is_a_plain_one(tmp_path, calls):
    ours, theirs = pair()
    ours.save_pretrained(tmp_path / "ours")
    theirs.save_pretrained(tmp_path / "theirs")
    for path in (tmp_path / "theirs").iterdir():
        assert path.read_bytes() == (tmp_path / "ours" / path.name).read_bytes()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours", attn_implementation="tiledsl")
    assert_close(loaded(tokens()).logits, theirs(tokens()).logits)
    assert len(calls["scaled_dot_product_attention"]) == 2


def test_a_decoder_under_another_head():
    config = transformers.Qwen3Config(**SIZES)
    theirs = transformers.Qwen3ForSequenceClassification(config)
    ours = copy.deepcopy(theirs)
    report = ops.patch(torch.nn.ModuleDict({"policy": ours}))
    assert list(report.left_alone) == ["policy.score"] and "policy.model.norm" in report.patched
    assert_close(ours(tokens()).logits, theirs(tokens()).logits)


def test_the_name_needs_neither_torch_nor_transformers():
    code = "import sys; from tiledsl.ops import patch; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
