"""Under `torch.autocast` an operation has the dtype, and nearly the values, of torch's like-named function."""

import functools

import pytest

from tests.ops.devices import on
from tiledsl import ops

torch = pytest.importorskip("torch")
F = torch.nn.functional
ROWS, SQUARE = (2, 16, 16), (16, 16)


def labels(x):
    return torch.arange(16, device=x.device)


def same(name, call):
    return functools.partial(call, getattr(ops, name)), functools.partial(call, getattr(F, name, None) or torch.matmul)


CASES = {
    "linear": (*same("linear", lambda f, *x: f(*x)), ROWS, SQUARE, (16,)),
    "matmul": (*same("matmul", lambda f, *x: f(*x)), ROWS, SQUARE),
    "attention": (*same("scaled_dot_product_attention", lambda f, *x: f(*x)), ROWS, ROWS, ROWS),
    "softmax": (*same("softmax", lambda f, x: f(x, -1)), ROWS),
    "log_softmax": (*same("log_softmax", lambda f, x: f(x, -1)), ROWS),
    "layer_norm": (*same("layer_norm", lambda f, x, w: f(x, (16,), w)), ROWS, (16,)),
    "rms_norm": (*same("rms_norm", lambda f, x, w: f(x, (16,), w, 1e-5)), ROWS, (16,)),
    "cross_entropy": (*same("cross_entropy", lambda f, x: f(x, labels(x))), SQUARE),
    "embedding": (*same("embedding", lambda f, x: f(labels(x), x)), SQUARE),
    "add": (ops.add, torch.add, ROWS, ROWS),
    "swiglu": (ops.swiglu, lambda gate, up: F.silu(gate) * up, ROWS, ROWS),
    "gated_mlp": (ops.gated_mlp, lambda x, gate, up: F.silu(x @ gate) * (x @ up), ROWS, SQUARE, SQUARE),
    "linear_cross_entropy": (
        lambda x, w: ops.linear_cross_entropy(x, w, labels(x)),
        lambda x, w: F.cross_entropy(F.linear(x, w), labels(x)),
        SQUARE,
        SQUARE,
    ),
}


@on("interpreter")
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("first", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", CASES)
def test_it_follows_torch(name, first, device):
    ours, theirs, *shapes = CASES[name]
    torch.manual_seed(0)
    arrays = [torch.randn(shape, device=device) / 2 for shape in shapes]
    arrays = [x.requires_grad_() for x in (arrays[0].to(first), *arrays[1:])]

    def outcome(function):
        with torch.autocast(device, torch.bfloat16):
            out = function(*arrays)
        return out, *torch.autograd.grad(out.float().sin().sum(), arrays)

    torch.compiler.reset()
    for function in ours, torch.compile(ours, fullgraph=True, backend="aot_eager"):
        torch.testing.assert_close(outcome(function), outcome(theirs), rtol=0.05, atol=0.1)


@on("interpreter")
def test_a_warm_call_notices_autocast(device):
    x = torch.randn(16, 16, device=device)
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float32):
        with torch.autocast(device, dtype if dtype.itemsize == 2 else None, enabled=dtype.itemsize == 2):
            assert [ops.linear(x, x).dtype for _ in range(5)] == [dtype] * 5


def test_float64_stays():
    x = torch.randn(4, 4, dtype=torch.float64)
    with torch.autocast("cpu"):
        assert ops.linear(x, x).dtype == ops.softmax(x).dtype == torch.float64
