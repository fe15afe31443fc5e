import math

import pytest

import tiledsl as tile
from tests.ops.attention.expected import assert_close, normal, torch
from tests.ops.devices import on
from tiledsl import ops


def inputs(tokens, batch=1, heads=1, head_dim=32, values=32, dtype=torch.bfloat16, alike=0.0, forgetting=0.05):
    def draw(seed, *last):
        return normal(batch, tokens, heads, *last, dtype=torch.float32, seed=seed)

    keys = torch.nn.functional.normalize(draw(1, head_dim) + alike, dim=-1)
    return {
        "query": draw(0, head_dim).to(dtype),
        "key": keys.to(dtype),
        "value": draw(2, values).to(dtype),
        "g": -draw(3).abs() * forgetting,
        "beta": (draw(4) + alike).sigmoid().to(dtype),
        "initial_state": normal(batch, heads, head_dim, values, dtype=torch.float32, seed=5),
    }


def token_by_token(query, key, value, g, beta, initial_state):
    q, k, v, g, beta, state = (x.double() for x in (query, key, value, g, beta, initial_state))
    out = torch.empty_like(v)
    for t in range(q.shape[1]):
        state = state * g[:, t, :, None, None].exp()
        update = beta[:, t, :, None] * (v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state))
        state = state + k[:, t, :, :, None] * update[:, :, None, :]
        out[:, t] = torch.einsum("bhk,bhkv->bhv", q[:, t], state) / math.sqrt(q.shape[-1])
    return out, state


def check(arrays, device="cpu"):
    found = ops.gated_delta_rule(**{name: x.to(device) for name, x in arrays.items()}, output_final_state=True)
    for x, y in zip(found, token_by_token(**arrays), strict=True):
        assert_close(x.cpu(), y, arrays["query"].dtype)


@on("interpreter")
def test_the_gated_delta_rule(device):
    check(inputs(130, head_dim=128, values=72), device)


@pytest.mark.parametrize("tokens", [0, 1, 63, 64, 65, 200])
def test_any_length(tokens):
    check(inputs(tokens, batch=2, heads=2, head_dim=10, values=19, dtype=torch.float32))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_keys_that_are_alike_and_never_forgotten(dtype):
    check(inputs(128, head_dim=64, dtype=dtype, alike=1.0, forgetting=0.0))


def repeating(period, beta, dtype=torch.bfloat16):
    """The first head repeats its keys, and the second is an ordinary one."""
    arrays = inputs(192, heads=2, head_dim=64, values=40, dtype=dtype, forgetting=0.0)
    arrays["key"][0, :, 0] = (arrays["key"][0, :period, 0] * 0.995).repeat(192 // period, 1)
    arrays["beta"][0, :, 0] = beta
    return arrays


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("period", "beta"), [(1, 0.1), (1, 0.7), (1, 1.5), (1, 2.0), (4, 2.0), (64, 2.0)])
def test_keys_that_repeat(period, beta, dtype):
    check(repeating(period, beta, dtype))


@on("emulator")
def test_one_key_that_repeats(device):
    check(repeating(1, 1.9), device)


@pytest.mark.parametrize("name", ["key", "value", "g", "beta"])
@on("interpreter")
def test_a_nan_spares_the_tokens_before_it(device, name):
    arrays = inputs(40)
    wanted, _ = token_by_token(**arrays)
    arrays[name][:, 30] = math.nan
    found = ops.gated_delta_rule(**{name: x.to(device) for name, x in arrays.items()})[0].cpu()
    assert_close(found[:, :30], wanted[:, :30], torch.bfloat16)
    assert found[:, 30:].isnan().all()


def test_a_state_beyond_float16():
    arrays = inputs(20, dtype=torch.float16)
    check(arrays | {"query": arrays["query"] / 100, "initial_state": arrays["initial_state"] * 1e5})


def test_a_gate_may_forget_everything():
    arrays = inputs(100)
    arrays["g"][0, [5, 70]] = -math.inf
    check(arrays)


def test_the_state_starts_at_zero_and_is_given_only_if_asked_for():
    arrays = inputs(70)
    out, state = ops.gated_delta_rule(**arrays | {"initial_state": None})
    assert state is None
    assert_close(out, token_by_token(**arrays | {"initial_state": 0 * arrays["initial_state"]})[0], out.dtype)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA build of torch")
def test_many_chunks_on_the_gpu():
    check(inputs(1500, batch=3, heads=8, head_dim=128, values=128), "cuda")


@pytest.mark.parametrize("name", inputs(1))
@pytest.mark.parametrize("spoil", [lambda x: x.int(), lambda x: x[None]])
def test_wrong_arguments_are_named(name, spoil):
    arrays = inputs(3)
    with pytest.raises(tile.Error, match=f"`{name}` must"):
        ops.gated_delta_rule(**arrays | {name: spoil(arrays[name])})
