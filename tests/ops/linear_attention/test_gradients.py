"""Results and gradients, against each recurrence in float64."""

import math

import pytest

import tiledsl as tile
from tests.ops.comparing import assert_same_outcome, draws, torch
from tests.ops.devices import on
from tiledsl import ops

logsigmoid = torch.nn.functional.logsigmoid


def recurrence(q, k, v, g, beta, state, delta):
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    outs, g = [v[:, :0]], g if g.ndim == 4 else g[..., None]
    for t in range(v.shape[1]):
        state = state * g[:, t, :, :, None].exp()
        error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state) * delta
        state = state + k[:, t, :, :, None] * (beta[:, t, :, None] * error)[:, :, None]
        outs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state)[:, None])
    return torch.cat(outs, 1), state


def delta_inputs(by_channel, tokens, keys, values, dtype, heads=(1, 2), forgetting=0.05):
    normal = draws()
    q, k = normal(2, 1, tokens, heads[0], keys)
    g = -normal(1, tokens, heads[1], *(keys,) * by_channel).abs() * forgetting
    narrow = q, torch.nn.functional.normalize(k, dim=-1), normal(1, tokens, heads[1], values)
    return [*(x.to(dtype) for x in narrow), g, normal(1, tokens, heads[1]).sigmoid(), normal(1, heads[1], keys, values)]


def check_delta(arrays, device="cpu"):
    operation = ops.kda if arrays[3].ndim == 4 else ops.gated_delta_rule
    assert_same_outcome(
        lambda *x: operation(*x[:5], initial_state=x[5], output_final_state=True),
        lambda q, *x: recurrence(q / math.sqrt(q.shape[3]), *x, delta=1),
        arrays,
        device,
    )


@on("emulator")
@pytest.mark.parametrize("by_channel", [False, True])
def test_the_delta_rule(device, by_channel):
    check_delta(delta_inputs(by_channel, 100, *((128, 128) if device == "cuda" else (32, 32)), torch.bfloat16), device)


@pytest.mark.parametrize("by_channel", [False, True])
@pytest.mark.parametrize(("tokens", "keys", "values"), [(0, 8, 8), (1, 8, 8), (130, 20, 35)])
def test_the_delta_rule_at_any_size(by_channel, tokens, keys, values):
    check_delta(delta_inputs(by_channel, tokens, keys, values, torch.float32, heads=(2, 2)))


@pytest.mark.parametrize("by_channel", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gates_that_forget_quickly(by_channel, dtype):
    arrays = delta_inputs(by_channel, 90, 80, 72, dtype, forgetting=3.0)
    arrays[3][0, 70] = -math.inf
    check_delta(arrays)


@on("interpreter")
@pytest.mark.parametrize(("by_channel", "keys"), [(False, 16), (True, 256)])
def test_a_key_that_repeats(device, by_channel, keys):
    arrays = delta_inputs(by_channel, 70, keys, 72, torch.bfloat16, heads=(2, 2), forgetting=0.001)
    arrays[1][0, :, 0], arrays[4][0, :, 0] = arrays[1][0, 0, 0] * 0.995, 1.9
    check_delta(arrays, device)


def mamba_inputs(tokens, heads, groups, head_dim, state_dim, dtype):
    normal = draws()
    B, C = normal(2, 1, tokens, groups, state_dim).to(dtype)
    x, dt = normal(1, tokens, heads, head_dim).to(dtype), normal(1, tokens, heads).to(dtype)
    return [x, dt, -normal(heads).exp(), B, C, normal(heads), normal(heads) - 2, normal(1, heads, head_dim, state_dim)]


def check_mamba(arrays, device="cpu"):
    def plain(x, dt, A, B, C, D, bias, state):
        dt = torch.nn.functional.softplus(dt + bias)
        out, state = recurrence(C, B, x, dt * A, dt, state.mT, delta=0)
        return out + D[:, None] * x, state.mT

    def ours(*x):
        return ops.mamba2(*x[:6], dt_bias=x[6], dt_softplus=True, initial_states=x[7], return_final_states=True)

    assert_same_outcome(ours, plain, arrays, device)


@on("emulator")
def test_mamba2(device):
    check_mamba(
        mamba_inputs(*((600, 64, 2, 64, 128) if device == "cuda" else (70, 2, 1, 32, 32)), torch.bfloat16), device
    )


@pytest.mark.parametrize("summed", [1, 2, 4])
def test_mamba2_sums_over_a_groups_heads(summed, monkeypatch):
    monkeypatch.setattr("tiledsl.ops.linear_attention.core._heads_to_sum", lambda *_: summed)
    check_mamba(mamba_inputs(70, 8, 2, 19, 20, torch.float32))


def plain_mlstm(q, k, v, i, f, c, n, m):
    outs = []
    for t in range(q.shape[2]):
        query, forget = q[:, :, t] / math.sqrt(q.shape[3]), logsigmoid(f[:, :, t]) + m
        m = torch.maximum(forget, i[:, :, t])
        kept, key = (forget - m).exp()[..., None], (i[:, :, t] - m).exp()[..., None] * k[:, :, t]
        c, n = kept[..., None] * c + key[..., None] * v[:, :, t, None], kept * n + key
        total = torch.maximum((query * n).sum(-1).abs(), (-m).exp()) + 1e-6
        outs.append((query[..., None] * c).sum(-2) / total[..., None])
    return torch.stack(outs, 2), c, n, m


def mlstm_inputs(tokens, keys, values, dtype, gates=1.0):
    """The normalizer has a kink, and cancels where queries and keys have both signs, so these keep clear of both."""
    normal = draws()
    q, k = (normal(2, 1, 2, tokens, keys) / 2 + 1).to(dtype)
    i, f = normal(2, 1, 2, tokens) * gates + 2
    return [
        q,
        k,
        normal(1, 2, tokens, values).to(dtype),
        i,
        f,
        normal(1, 2, keys, values),
        normal(1, 2, keys).abs(),
        normal(1, 2) + 2 * gates,
    ]


def our_mlstm(*x):
    return ops.mlstm(*x[:5], c_initial=x[5], n_initial=x[6], m_initial=x[7], return_last_states=True)


@on("interpreter")
def test_mlstm(device):
    assert_same_outcome(our_mlstm, plain_mlstm, mlstm_inputs(150, 256, 128, torch.bfloat16), device, slack=4)


@pytest.mark.parametrize(("tokens", "gates"), [(1, 1.0), (1100, 1.0), (70, 40.0)])
def test_mlstm_with_gates_of_any_size(tokens, gates):
    assert_same_outcome(our_mlstm, plain_mlstm, mlstm_inputs(tokens, 5, 3, torch.float32, gates), slack=20)


def test_states_are_optional():
    arrays = mlstm_inputs(5, 8, 8, torch.float32)
    torch.testing.assert_close(ops.mlstm(*arrays[:5]), plain_mlstm(*arrays[:5], *(0 * x for x in arrays[5:]))[0])
    x, dt, A, B, C, *_, state = mamba_inputs(5, 2, 1, 8, 8, torch.float32)
    plain = lambda x, dt, A, B, C: recurrence(C, B, x, dt * A, dt, 0 * state.double(), delta=0)[0]  # noqa: E731
    assert_same_outcome(ops.mamba2, plain, [x, dt.abs(), A, B, C])


@pytest.mark.parametrize("spoil", [lambda x: x.int(), lambda x: x[None]])
def test_wrong_arguments_are_named(spoil):
    calls = [
        (ops.kda, "query key value g beta initial_state", delta_inputs(True, 3, 8, 8, torch.float32)),
        (ops.mamba2, "x dt A B C D dt_bias initial_states", mamba_inputs(3, 2, 1, 8, 8, torch.float32)),
        (ops.mlstm, "query key value i f c_initial n_initial m_initial", mlstm_inputs(3, 8, 8, torch.float32)),
    ]
    for operation, names, arrays in calls:
        given = dict(zip(names.split(), arrays, strict=True))
        for name in given:
            with pytest.raises(tile.Error, match=f"`{name}` must"):
                operation(**given | {name: spoil(given[name])})


def test_a_gate_that_forgets_everything_has_no_gradient():
    x, dt, A, B, C, *_ = mamba_inputs(100, 2, 1, 16, 16, torch.float32)
    dt = dt.abs() / 20
    dt[:, 40] = 1e6

    def plain(x, dt, A, B, C):
        return recurrence(C, B, x, dt * A, dt, torch.zeros(1, 2, 16, 16).double(), delta=0)[0][:, :40]

    assert_same_outcome(lambda *arrays: ops.mamba2(*arrays)[:, :40], plain, [x, dt, A, B, C])
    leaves = [each.requires_grad_() for each in delta_inputs(True, 70, 8, 8, torch.float32)[:5]]
    leaves[3].data[:, 40] = -1e6
    assert not torch.autograd.grad(ops.kda(*leaves)[0].sum(), leaves[3])[0][:, 40].any()


@on("emulator")
@pytest.mark.parametrize("spoilt", [0, 1, 3])
def test_a_nan_spares_mamba2s_earlier_tokens(device, spoilt):
    arrays = [x.to(device) for x in mamba_inputs(12, 2, 1, 16, 16, torch.float32)[:6]]
    wanted = ops.mamba2(*arrays, dt_softplus=True)
    arrays[spoilt][:, 9] = math.nan
    found = ops.mamba2(*arrays, dt_softplus=True)
    torch.testing.assert_close(found[:, :9], wanted[:, :9], rtol=1e-4, atol=1e-4)
    assert found[:, 9:].isnan().all()


@pytest.mark.parametrize("spoilt", [1, 2, 3, 4])
def test_a_nan_spares_mlstms_earlier_tokens(spoilt):
    arrays = mlstm_inputs(12, 8, 8, torch.float32)[:5]
    wanted = ops.mlstm(*arrays)
    arrays[spoilt][:, :, 9] = math.nan
    found = ops.mlstm(*arrays)
    torch.testing.assert_close(found[:, :, :9], wanted[:, :, :9], rtol=1e-4, atol=1e-4)
    assert found[:, :, 9:].isnan().all()


def test_mamba2s_state_may_leave_float16():
    x, dt, A, B, C, *_, state = mamba_inputs(12, 2, 1, 16, 16, torch.float16)
    arrays, given = (x, dt, A, B, C / 1000), {"dt_softplus": True, "initial_states": state * 1e5}
    wanted = ops.mamba2(*(each.float() for each in arrays), **given)
    torch.testing.assert_close(ops.mamba2(*arrays, **given).float(), wanted, rtol=2e-3, atol=2e-3)
