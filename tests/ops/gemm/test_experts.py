"""The layers in which each row picks its own weights: mixtures of experts, and batched LoRA."""

import math

import pytest

import tiledsl as tile
from tests.ops.comparing import assert_same_outcome, draws, torch
from tests.ops.devices import on
from tiledsl import ops


def ids(low, high, *shape):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(0))


def plain_experts(x, w1, w2, weights, chosen):
    gate, up = torch.einsum("...h,...kih->...ki", x, w1[chosen]).chunk(2, -1)
    rows = torch.einsum("...ki,...khi->...kh", torch.nn.functional.silu(gate) * up, w2[chosen])
    return (rows * (weights * (chosen >= 0))[..., None]).sum(-2)


def layer(tokens, experts, hidden, inner, dtype):
    normal = draws()
    arrays = normal(*tokens, hidden), normal(experts, 2 * inner, hidden) / hidden**0.5, normal(experts, hidden, inner)
    return [*(x.to(dtype) for x in arrays), normal(*tokens, experts)]


def check_moe(arrays, top_k, renormalize, device="cpu"):
    def plain(x, w1, w2, logits):
        weights, chosen = logits.softmax(-1).topk(top_k)
        return plain_experts(x, w1, w2, weights / weights.sum(-1, keepdim=True) if renormalize else weights, chosen)

    assert_same_outcome(lambda *x: ops.moe(*x, top_k, renormalize=renormalize), plain, arrays, device)


@on("emulator")
def test_moe(device):
    check_moe(layer((130,), 4, 32, 32, torch.bfloat16), 2, True, device)


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "renormalize"), [((0,), 3, 2, True), ((), 1, 1, False), ((2, 70), 33, 3, False)]
)
def test_moe_at_any_size(tokens, experts, top_k, renormalize):
    check_moe(layer(tokens, experts, 19, 5, torch.float32), top_k, renormalize)


def test_experts_may_repeat_or_be_absent():
    x, w1, w2, weights = layer((9,), 4, 8, 8, torch.float32)
    assert_same_outcome(ops.moe_experts, plain_experts, [x, w1, w2, weights, ids(-1, 3, 9, 4)])


def plain_lora(x, weight, a, b, chosen, bias=0):
    chosen = chosen.reshape((*chosen.shape, *[1] * (x.ndim - 1 - chosen.ndim))).expand(x.shape[:-1])
    delta = torch.einsum("...k,...rk,...nr->...n", x, a[chosen], b[chosen])
    return x @ weight.T + bias + 0.5 * delta * (chosen >= 0)[..., None]


def adapters(rows, K, N, rank, dtype):
    normal = draws()
    return [x.to(dtype) for x in (normal(*rows, K), normal(N, K), normal(3, rank, K), normal(3, N, rank) / rank**0.5)]


def our_lora(*arrays):
    return ops.lora_linear(*arrays, scaling=0.5)


@on("emulator")
def test_lora(device):
    assert_same_outcome(our_lora, plain_lora, [*adapters((20,), 64, 48, 16, torch.bfloat16), ids(-1, 3, 20)], device)


@pytest.mark.parametrize(("rows", "requests"), [((0,), (0,)), ((), ()), ((4, 75), (4,)), ((2, 3), (2, 3))])
def test_lora_at_any_size(rows, requests):
    arrays = [*adapters(rows, 19, 131, 3, torch.float32), ids(-1, 3, *requests), draws()(131)]
    assert_same_outcome(our_lora, plain_lora, arrays)


@pytest.mark.parametrize("rank", [2, 90])
def test_an_adapters_nan_reaches_no_other_request(rank):
    x, weight, a, b = adapters((4,), 8, 8, rank, torch.float32)
    expected = plain_lora(x, weight, a, b, chosen := torch.tensor([0, 2, -1, 1]))
    a[1], b[1], expected[3] = math.nan, math.nan, math.nan
    torch.testing.assert_close(our_lora(x, weight, a, b, chosen), expected, equal_nan=True)


@pytest.mark.parametrize("wrong", [-2, 3])
def test_an_id_that_names_nothing(wrong):
    chosen, lora, (x, w1, w2, _) = (
        torch.tensor([0, wrong]),
        adapters((2,), 8, 8, 2, torch.float32),
        layer((2,), 3, 8, 8, torch.float32),
    )
    for call in lambda: our_lora(*lora, chosen), lambda: ops.moe_experts(x, w1, w2, torch.ones(2, 1), chosen[:, None]):
        with pytest.raises(tile.Error, match="_ids` must be an"):
            call()
        with ops.options(backend="emulator"):
            assert call().isnan().all(1).tolist() == [False, True]


@pytest.mark.parametrize("spoil", [lambda x: x.bool(), lambda x: x[None, None]])
def test_wrong_arguments_are_named(spoil):
    experts, lora = layer((2,), 3, 8, 4, torch.float32), adapters((2,), 8, 4, 2, torch.float32)
    calls = [
        (lambda **given: ops.moe(experts[0], **given, top_k=2), "w1 w2 router_logits", experts[1:]),
        (
            lambda **given: ops.moe_experts(*experts[:3], **given),
            "topk_weights topk_ids",
            [experts[3], ids(0, 3, 2, 3)],
        ),
        (
            lambda **given: ops.lora_linear(lora[0], **given),
            "weight lora_a lora_b adapter_ids",
            [*lora[1:], ids(0, 3, 2)],
        ),
    ]
    for call, names, arrays in calls:
        given = dict(zip(names.split(), arrays, strict=True))
        for name in given:
            with pytest.raises(tile.Error, match=f"`{name}` must"):
                call(**given | {name: spoil(given[name])})
