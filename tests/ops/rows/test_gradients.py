"""The row operations and their gradients against torch's, which work in float64."""

import math

import pytest

from tests.ops.devices import on
from tiledsl import ops
from tiledsl.ops.rows import norms, tiling

torch = pytest.importorskip("torch")
F = torch.nn.functional


@pytest.fixture
def short_limits(monkeypatch):
    """Rows of a few hundred elements then take the kernels that are meant for long ones."""
    for name, limit in {"LONGEST_ROW": 256, "LONGEST_SUMMED_ROW": 128, "TILE": 128}.items():
        monkeypatch.setattr(tiling, name, limit)
    monkeypatch.setattr(norms, "_FEW_ROWS", 20)


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float64).to(dtype)


def assert_close(found, exact, roundings):
    """Within some roundings of each element, or of a typical one where terms have cancelled."""
    assert found.shape == exact.shape
    typical = exact.nan_to_num(0, 0, 0).square().mean().sqrt().nan_to_num().item()
    step = roundings * torch.finfo(found.dtype).eps * (1 if found.itemsize == 2 else 16)
    torch.testing.assert_close(found.cpu().double(), exact, rtol=step, atol=step * typical, equal_nan=True)


def check(ours, theirs, device, *arguments, roundings=1):
    given = [x.detach().to(device).requires_grad_(x.is_floating_point()) for x in arguments]
    exact = [x.detach().double().requires_grad_() if x.is_floating_point() else x for x in arguments]
    out, wanted = ours(*given), theirs(*exact)
    assert out.dtype == next(x.dtype for x in arguments if x.is_floating_point())
    assert_close(out.detach(), wanted.detach(), 1)
    slope = normal(*out.shape, 2, dtype=out.dtype)[..., 1].contiguous()
    out.backward(slope.to(device))
    wanted.backward(slope.double())
    for found, right in zip(given, exact, strict=True):
        if right.requires_grad:
            assert_close(found.grad, right.grad, roundings)


def rope_reference(x, cos, sin, interleaved):
    pairs = x.unflatten(-1, (-1, 2)) if interleaved else x.unflatten(-1, (2, -1)).mT
    turned = torch.view_as_complex(pairs.contiguous()) * torch.complex(cos.double(), sin.double()).unsqueeze(-2)
    return (torch.view_as_real(turned) if interleaved else torch.view_as_real(turned).mT).flatten(-2)


@pytest.mark.parametrize(("name", "shape", "dim"), [("softmax", (3, 5, 72), -1), ("log_softmax", (2, 7, 19), 1)])
def test_softmax(device, name, shape, dim):
    check(lambda x: getattr(ops, name)(x, dim), lambda x: getattr(F, name)(x, dim), device, normal(*shape), roundings=3)


LONG = [((3, 600), -1), ((40, 19), 0), ((2, 1000, 40), 1), ((2, 5000, 24), 1), ((2, 40001), -1), ((1, 600_000), -1)]
"""Rows and columns that a block holds, that a cluster holds, and that are read twice."""


@on("interpreter")
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize(("shape", "dim"), LONG)
def test_softmax_of_long_rows(device, name, shape, dim):
    x = normal(*shape, dtype=torch.float32) + 1000
    check(lambda x: getattr(ops, name)(x, dim), lambda x: getattr(F, name)(x, dim), device, x)


@on("interpreter")
@pytest.mark.parametrize("length", [600, 300_000])
def test_softmax_of_masked_rows(device, length):
    x = normal(3, length)
    x[0, :-88] = x[1] = -math.inf
    assert_close(ops.softmax(x.to(device)), x.double().softmax(-1), 1)


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize("shape", [(3, 9, 40), (19, 40), (11, 600), (5, 1100)])
def test_norms(device, short_limits, name, shape):
    size = shape[-1:]
    parameters = [normal(*size, dtype=torch.float32), normal(*size)][: 1 + (name == "layer_norm")]
    ours, theirs = (lambda x, *rest, home=home: getattr(home, name)(x, size, *rest, eps=0.01) for home in (ops, F))
    check(ours, theirs, device, normal(*shape) + 1, *parameters)


def test_a_long_row_that_is_far_from_zero_or_from_its_first_elements(device):
    x = normal(3, 40001, dtype=torch.float16)
    x[0] += 1000
    x[1, :1024] += 1000
    x[2] = 1000
    assert_close(ops.layer_norm(x.to(device), x.shape[1]), F.layer_norm(x.double(), x.shape[1:]), 1)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(device, short_limits, reduction):
    target = torch.tensor([0, 299, 7, 256, 255])
    ours, theirs = (
        lambda x, t, home=h: home.cross_entropy(x, t, ignore_index=7, reduction=reduction) for h in (ops, F)
    )
    check(ours, theirs, device, normal(5, 300) * 3, target)


@pytest.mark.parametrize(
    ("interleaved", "shape", "tables"), [(False, (2, 5, 6, 32), (5,)), (True, (2, 3, 3, 16), (2, 3))]
)
def test_rope(device, interleaved, shape, tables):
    angles = normal(*tables, shape[-1] // 2, dtype=torch.float32)
    cos, sin = angles.cos(), angles.sin()
    check(
        lambda x: ops.rope(x, cos.to(device), sin.to(device), interleaved),
        lambda x: rope_reference(x, cos, sin, interleaved),
        device,
        normal(*shape),
    )


@pytest.mark.parametrize(("shape", "kv_heads", "parts"), [((2, 5, 6, 32), None, (2, 2, 2)), ((5, 6, 32), 1, (4, 1, 1))])
def test_rope_qkv(device, shape, kv_heads, parts):
    angles = normal(5, 16, dtype=torch.float32)
    cos, sin = angles.cos(), angles.sin()

    def theirs(x):
        q, k, v = x.split(parts, -2)
        return torch.cat([v, rope_reference(k, cos, sin, False), rope_reference(q, cos, sin, False)], -2)

    def ours(x):
        return torch.cat(ops.rope_qkv(x, cos.to(device), sin.to(device), kv_heads=kv_heads)[::-1], -2)

    check(ours, theirs, device, normal(*shape))


def test_swiglu_of_two_halves(device):
    check(lambda x: ops.swiglu(*x.chunk(2, -1)), lambda x: F.silu(x[..., :72]) * x[..., 72:], device, normal(2, 3, 144))


def test_embedding(device):
    ids = torch.tensor([[3, 0, 3, 9], [1, 3, 8, 0]])
    check(lambda i, w: ops.embedding(i, w, -2), lambda i, w: F.embedding(i, w, -2), device, ids, normal(10, 72))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(0, 8), (2, 0), (1, 1), (2, 3, 5)])
def test_other_dtypes_and_tiny_shapes(dtype, shape):
    x, y = normal(*shape, dtype=dtype), normal(*shape, 1, dtype=dtype)[..., 0]
    check(ops.add, torch.add, "cpu", x, y)
    check(ops.swiglu, lambda gate, up: F.silu(gate) * up, "cpu", x, y)
    check(lambda x: ops.softmax(x, 0), lambda x: F.softmax(x, 0), "cpu", x, roundings=3)
    check(lambda x: ops.layer_norm(x, shape[1:]), lambda x: F.layer_norm(x, shape[1:]), "cpu", x)


def test_the_default_epsilon_of_rms_norm_is_torchs():
    x = normal(2, 8) * 1e-3
    torch.testing.assert_close(ops.rms_norm(x, 8), F.rms_norm(x, (8,)))


def test_a_target_that_is_no_class_spoils_only_its_row():
    x = normal(3, 5).requires_grad_()
    losses = ops.cross_entropy(x, torch.tensor([5, 1, -100]), reduction="none")
    losses.sum().backward()
    assert losses.isnan().tolist() == x.grad.isnan().any(1).tolist() == [True, False, False]


def test_one_row_of_logits_and_no_rows():
    check(ops.cross_entropy, F.cross_entropy, "cpu", normal(9), torch.tensor(4))
    check(ops.cross_entropy, F.cross_entropy, "cpu", normal(2, 9), torch.tensor([-100, -100]))
    check(ops.cross_entropy, F.cross_entropy, "cpu", normal(0, 9), torch.zeros(0, dtype=torch.int64))


@pytest.mark.parametrize(("dim", "keepdim"), [(None, False), (0, True), (-1, False)])
def test_argmax_takes_the_first_of_ties_and_nan(device, dim, keepdim):
    x = normal(3, 20000).round()
    x[1, 9000] = x[1, 19000] = math.nan
    x[2] = -math.inf
    assert torch.equal(ops.argmax(x.to(device), dim, keepdim).cpu(), x.argmax(dim, keepdim))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["gpu"], indirect=True)
@pytest.mark.parametrize("shape", [(1100, 4096), (150, 32768), (37, 131072), (9, 50257)])
def test_long_rows_on_a_gpu(device, shape):
    x, size = normal(*shape), shape[1:]
    check(ops.softmax, lambda x: F.softmax(x, -1), device, x, roundings=3)
    check(ops.cross_entropy, F.cross_entropy, device, x, torch.arange(shape[0]) * 3)
    for name, parameters in (("rms_norm", [normal(*size)]), ("layer_norm", [normal(*size), normal(1, *size)[0]])):
        ours, theirs = (lambda x, *rest, h=h, n=name: getattr(h, n)(x, size, *rest, eps=1e-5) for h in (ops, F))
        check(ours, theirs, device, x, *parameters)
