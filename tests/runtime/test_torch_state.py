"""Under torch's tracers, modes and autograd, and for tensors without memory, a call is right or refused.

On a GPU each call is first made warm, so that its warm launcher is tested too.
"""

import functools

import pytest

import tiledsl as tile
from tests.runtime.posing import gpu_device
from tiledsl import ops

torch = pytest.importorskip("torch", reason="torch is not installed")
pytestmark = pytest.mark.filterwarnings("ignore:.*(nested tensors|torch.jit|Sparse CSR)")


@tile.kernel
def triple(x, out):
    for m in tile.grid(x.shape[0]):
        out[m, :] = 3 * x[m, :]


def tripled(x):
    triple(x, out := torch.empty_like(x))
    return out


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def normal(request, monkeypatch):
    triple._forget()
    device = gpu_device(request, monkeypatch) if request.param == "gpu" else "cpu"
    return lambda *shape: torch.randn(shape or (2, 8), device=device)


@pytest.fixture(params=["direct", "ops"])
def pair(request, normal):
    """A warm function of a tensor, and torch's equivalent."""
    function, plain = (
        (tripled, lambda x: 3 * x) if request.param == "direct" else (ops.softmax, lambda x: x.softmax(-1))
    )
    for _ in range(4):
        function(normal())
    return lambda x: function(x), plain


def make_fx(function, x, **options):
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, **options)(x)


TRACERS = {
    "real": make_fx,
    "fake": functools.partial(make_fx, tracing_mode="fake"),
    "symbolic": functools.partial(make_fx, tracing_mode="symbolic"),
    "pre_dispatch": functools.partial(make_fx, pre_dispatch=True),
    "jit": lambda function, x: torch.jit.trace(function, x, check_trace=False),
    "fx": lambda function, _: torch.fx.symbolic_trace(function),
}
if not hasattr(torch.jit, "trace"):
    del TRACERS["jit"]


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_records_a_warm_call(normal, pair, tracer, request):
    if tracer == "fx" and "direct" in request.node.name:  # Its proxies do not say which arguments are arrays.
        with pytest.raises(tile.Error, match=r"torch\.fx") as caught:
            TRACERS[tracer](pair[0], normal())
        assert caught.value.diagnostics[0].file == __file__
    else:
        torch.testing.assert_close(TRACERS[tracer](pair[0], normal())(y := normal()), pair[1](y))


tripled_op = triple.torch_op("tiledsl_tests::tripled", outputs={"out": lambda x: torch.empty_like(x)})


@pytest.mark.parametrize("tracer", TRACERS)
def test_every_tracer_records_an_operation(normal, tracer):
    graph = TRACERS[tracer](lambda x: torch.ops.tiledsl_tests.tripled(x), normal())
    assert torch.equal(graph(y := normal()), 3 * y)


def test_real_tensors_are_not_written_under_a_fake_mode(normal):
    x, out = normal(), normal()
    for _ in range(3):
        triple(x, out)
    other = normal()
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        triple(other, out)
    assert torch.equal(out, 3 * x)


@pytest.mark.parametrize("transform", ["vmap", "functionalize"])
def test_a_direct_call_refuses_a_transforms_wrapper(normal, transform):
    for _ in range(4):
        tripled(normal())
    with pytest.raises(tile.Error, match=r"torch\.func"):
        getattr(torch.func, transform)(lambda x: tripled(x[1:] if x.ndim == 2 else x[1]))(normal(3, 3, 8))


def test_modes_that_only_observe_are_harmless_and_hide_no_tracer(normal, pair):
    from torch.utils.flop_counter import FlopCounterMode

    (function, plain), x = pair, normal()
    for mode in (FlopCounterMode(display=False), torch.device(x.device), torch.inference_mode()):
        with mode:
            for _ in range(4):
                torch.testing.assert_close(function(x), plain(x))
        torch.testing.assert_close(make_fx(function, x)(y := normal()), plain(y))


def test_selective_checkpointing_sees_the_same_operations_each_time(normal):
    from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

    x, weight = normal().requires_grad_(), normal(8, 8)
    (wanted,) = torch.autograd.grad((x @ weight).softmax(-1)[0, 0], x)
    saving = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    for _ in range(3):
        out = checkpoint(lambda x: ops.softmax(x @ weight), x, use_reentrant=False, context_fn=saving)
        torch.testing.assert_close(torch.autograd.grad(out[0, 0], x)[0], wanted)


def test_a_tensor_with_a_gradient_is_written_only_where_autograd_is_off(normal):
    x, leaf = normal(), normal().requires_grad_()
    for out in (leaf, torch.nn.Parameter(normal()), leaf * 2, (normal(3, 8).requires_grad_() * 2)[1:]):
        with torch.no_grad():
            for _ in range(3):
                triple(x, out)
        version = out._version
        with pytest.raises(tile.Error, match="`out` is written, but requires a gradient"):
            triple(normal(), out)
        assert torch.equal(out, 3 * x) and out._version == version


def test_a_function_may_write_its_input(normal):
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y):
            triple(y, y)
            ctx.mark_dirty(y)
            return y

        @staticmethod
        def backward(ctx, gradient):
            return tripled(gradient.contiguous())

    x = normal().requires_grad_()
    assert (torch.autograd.grad(Triple.apply(2 * x).sum(), x)[0] == 6).all()


def test_a_tensor_with_a_tangent_is_not_written(normal):
    forward_ad, x, out = torch.autograd.forward_ad, normal(), normal()
    with forward_ad.dual_level():
        for _ in range(3):
            triple(x, out)
        with pytest.raises(tile.Error, match="forward-mode derivative is computed for `out`"):
            triple(x, forward_ad.make_dual(normal(), normal()))


@pytest.mark.parametrize("kept", [0, 16, 31])
def test_a_view_of_freed_or_shrunk_storage_is_refused(normal, pair, kept):
    (function, plain), whole = pair, normal(4, 8)
    view, scattered = whole[2:], whole.view(2, 2, 8).transpose(0, 1)
    whole.untyped_storage().resize_(4 * kept)
    with pytest.raises(tile.Error, match="freed or shrunk"):
        function(view)
    with pytest.raises(tile.Error, match=r"`input` .* freed or shrunk"):
        ops.rms_norm(scattered, 8)
    whole.untyped_storage().resize_(4 * 32)
    torch.testing.assert_close(function(view.copy_(normal())), plain(view))


class Wrapper(torch.Tensor):
    """As a DTensor, it has the offset of a view and no memory."""

    @staticmethod
    def __new__(cls, x):
        return torch.Tensor._make_wrapper_subclass(cls, x.shape, x.stride(), 64, dtype=x.dtype, device=x.device)

    @classmethod
    def __torch_dispatch__(cls, *_):
        return NotImplemented


@pytest.mark.parametrize(
    "make, message",
    [
        (Wrapper, "is a Wrapper"),
        (lambda x: torch._subclasses.FakeTensorMode().from_tensor(x), "is a FakeTensor"),
        (lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged), "is a NestedTensor"),
        (lambda x: torch.nested.nested_tensor(list(x)), "nested tensor"),
        (lambda x: x.to("meta"), "meta"),
        (lambda x: x.to_sparse(), "sparse_coo"),
        (lambda x: x.to_sparse_csr(), "sparse_csr"),
        (lambda x: torch._efficientzerotensor(3, 8, device=x.device)[1:], "no memory"),
        (torch._neg_view, "negated"),
    ],
)
def test_a_tensor_without_plain_memory_is_refused(normal, make, message):
    x, out, strange = normal(), normal(), make(normal())
    # An operation leaves subclasses and meta tensors to torch's dispatcher.
    operations = () if message.startswith(("is a", "meta")) else (ops.softmax, lambda x: ops.linear(x, out))
    for function in (lambda x: triple(x, out), *operations):
        for _ in range(4):
            function(x)
        with pytest.raises(tile.Error, match=message):
            function(strange)
