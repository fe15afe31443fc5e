import numpy as np
import pytest

import tiledsl as tile
from tests.ops.comparing import draws, torch
from tiledsl import ops

SETTINGS = {"lr": 0.1, "betas": (0.8, 0.9999), "eps": 1e-3, "weight_decay": 0.2}


def check(params, device="cpu", as_array=False):
    normal, expected = draws(1), [x.double().requires_grad_() for x in params]
    params, optimizer = [x.to(device).requires_grad_() for x in params], torch.optim.AdamW(expected, **SETTINGS)
    states = [[torch.zeros_like(x, dtype=torch.float32) for x in params] for _ in range(2)]
    for step in (1, 2, 3):
        grads = [torch.empty_like(x).copy_(normal(*x.shape)) for x in params]
        for x, grad in zip(expected, grads, strict=True):
            x.grad = grad.cpu().double()
        optimizer.step()
        ops.adamw(params, grads, *states, torch.tensor(step, device=device) if as_array else step, **SETTINGS)
    for x, y, square in zip(params, expected, states[1], strict=True):
        tolerance = {"rtol": 2e-2, "atol": 2e-2} if x.itemsize == 2 else {}
        torch.testing.assert_close(x.detach().cpu(), y.detach().to(x.dtype), **tolerance)
        torch.testing.assert_close(square.cpu(), optimizer.state[y]["exp_avg_sq"].float(), rtol=1e-5, atol=0)


def test_it_follows_torch(device):
    normal = draws()
    check([normal(4100), normal(), normal(0, 3), normal(2, 3, 4, 5).permute(0, 3, 1, 2), normal(7, 9)], device, True)


def test_several_dtypes_and_launches(monkeypatch):
    monkeypatch.setattr("tiledsl.ops.optim.adamw._MAX_TENSORS", 2)
    check([draws(n)(n + 3).to(torch.bfloat16 if n % 3 else torch.float32) for n in range(5)])


def arrays():
    return [[np.ones((4, 4), np.float32) for _ in range(2)] for _ in range(4)]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("grads", {"grads": []}),
        (r"grads\[1\]", {"grads": [np.ones((4, 4), np.float32), None]}),
        (r"exp_avgs\[0\]", {"exp_avgs": [np.ones((4, 4), np.float32).T] * 2}),
        (r"params\[0\]", {"params": [np.ones((4, 8), np.float32)[:, :4]] * 2}),
        ("step", {"step": 0}),
        ("step", {"step": np.zeros((), np.float32)}),
        (r"exp_avg_sqs\[0\]", {"exp_avg_sqs": list(np.ones((2, 4, 4), np.float16))}),
        ("betas", {"betas": (0.9, 1.0)}),
        ("lr", {"lr": -1.0}),
    ],
)
def test_wrong_arguments_are_named_and_nothing_is_written(name, changes):
    given = dict(zip(("params", "grads", "exp_avgs", "exp_avg_sqs"), arrays(), strict=True), step=1) | changes
    with pytest.raises(tile.Error, match=f"`{name}` must"):
        ops.adamw(**given)
    assert all((x == 1).all() for x in given["params"])


def test_a_parameter_that_is_given_twice_is_refused():
    params, *others = arrays()
    with pytest.raises(tile.Error, match="an array of its own"):
        ops.adamw(params[:1] * 2, *others, 1)
