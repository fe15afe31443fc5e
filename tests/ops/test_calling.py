"""What all operations share: kinds of array, refusals, options, autograd and `torch.compile`."""

import numpy as np
import pytest

import tiledsl as tile
from tiledsl import ops
from tiledsl.integrations import arrays
from tiledsl.integrations.launching import intercepted

X = np.random.default_rng(0).normal(size=(2, 3, 8)).astype(np.float32)
SOFTMAX = np.exp(X) / np.exp(X).sum(1, keepdims=True)
LABELS = np.zeros(3, np.int64)


class Foreign:
    """An array of a library that is known only through DLPack."""

    def __init__(self, array):
        self.__dict__["array"] = array

    def __dlpack__(self, **keywords):
        return self.array.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_numpy_and_dlpack_give_numpy():
    for x in (X, Foreign(X)):
        out = ops.softmax(input=x, dim=1)
        assert type(out) is np.ndarray and out.dtype == X.dtype
        np.testing.assert_allclose(out, SOFTMAX, rtol=1e-5)


@pytest.mark.gpu
def test_device_arrays_of_any_layout():
    x = tile.to_device(X)
    np.testing.assert_allclose(ops.softmax(x, 1).numpy(), SOFTMAX, rtol=1e-5)
    np.testing.assert_allclose(ops.softmax(x.T, 1).numpy(), SOFTMAX.T, rtol=1e-5)
    assert ops.argmax(x).numpy() == X.argmax()
    gapped = arrays.sliced(x, slice(None), slice(None), slice(4))
    assert arrays.as_rows(gapped)._array.address == x._array.address  # An operation may write through such a view.
    view = arrays.broadcast_to(arrays.sliced(arrays.swapaxes(x), 1, slice(2, None, 2), None), 3, 2, 3)
    np.testing.assert_array_equal(view.numpy(), np.broadcast_to(X.mT[1, 2::2, None], (3, 2, 3)))
    np.testing.assert_array_equal(arrays.zeros(x, (2, 5), tile.int32).numpy(), np.zeros((2, 5), np.int32), strict=True)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_other_libraries_get_their_own_arrays(library, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    x = pytest.importorskip(library).asarray(X)
    out = ops.softmax(x, 1)
    assert type(out) is type(x) and out.device == x.device
    np.testing.assert_allclose(out.tolist(), SOFTMAX, rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.softmax([1.0]), "`input` must be an array, found list"),
        (lambda: ops.softmax(np.float32(1)), "`input` must be an array, found float32"),
        (lambda: ops.softmax(LABELS), "`input` must be float16, bfloat16, float32 or float64, found int64"),
        (lambda: ops.softmax(X.astype(complex)), "found complex128"),
        (lambda: ops.log_softmax(X, 3), "`dim` must be from -3 to 2, found 3"),
        (lambda: ops.softmax(X, 1.0), "`dim` must be an integer, found float"),
        (lambda: ops.rms_norm(X, 3), "`normalized_shape` must be the last sizes of `input`"),
        (lambda: ops.rms_norm(X, 8, X[0]), "`weight` must have shape (8,), found (3, 8)"),
        (lambda: ops.layer_norm(X, (3, 8), bias=X[0, 0]), "`bias` must have shape (3, 8), found (8,)"),
        (lambda: ops.layer_norm(X, 8, eps="small"), "`eps` must be a number, found str"),
        (lambda: ops.cross_entropy(X, LABELS), "`input` must have shape (N, C), found (2, 3, 8)"),
        (lambda: ops.cross_entropy(X[0], LABELS[:2]), "`target` must have shape (3,), found (2,)"),
        (lambda: ops.cross_entropy(X[0], X[0]), "`target` must be int32 or int64, found float32"),
        (lambda: ops.cross_entropy(X[0], LABELS, reduction="all"), "`reduction` must be 'mean', 'sum' or 'none'"),
        (lambda: ops.rope(X, X[0], X[0]), "`cos` must have shape (2, 4), found (3, 8)"),
        (lambda: ops.rope_qkv(X[:, :2], X[:, 0, :4], X[:, 0, :4]), "a positive multiple of 3 heads, found 2"),
        (lambda: ops.rope_qkv(X, X[:, 0, :4], X[:, 0, :4], kv_heads=2), "under half of the 3 heads, found 2"),
        (lambda: ops.rope(X[..., :7], X[0], X[0]), "the last size of `input` must be even"),
        (lambda: ops.swiglu(X, X[0]), "`up` must have shape (2, 3, 8), found (3, 8)"),
        (lambda: ops.add(X, X.astype(np.float16)), "`other` must be float32, found float16"),
        (lambda: ops.embedding(LABELS, X), "`weight` must have shape (rows, size), found (2, 3, 8)"),
        (lambda: ops.embedding(LABELS, X[0], 3), "`padding_idx` must be from -3 to 2, found 3"),
        (lambda: ops.argmax(X[:0]), "`input` must have an element to choose"),
        (lambda: ops.options(backend="gpu"), "the option `backend` must be one of"),
    ],
)
def test_refusals_name_the_argument_and_the_callers_line(call, message):
    with pytest.raises(tile.Error) as caught:
        call()
    (diagnostic,) = caught.value.diagnostics
    assert message in diagnostic.message
    assert (diagnostic.file, diagnostic.line) == (__file__, call.__code__.co_firstlineno)


def test_kinds_and_devices_do_not_mix(torch):
    with pytest.raises(tile.Error, match=r"`other` must be a torch tensor on cpu, .* found an array on cpu"):
        ops.add(torch.tensor(X), X)
    with pytest.raises(tile.Error, match=r"`up` must be a torch tensor on cpu, .* on meta"):
        ops.swiglu(torch.ones(2), torch.ones(2, device="meta"))


def test_options_reach_each_launch_and_then_end():
    seen = []
    with intercepted(lambda kernel, *args, **constants: seen.append((kernel._options.backend, kernel._options.seed))):
        with ops.options(backend="emulator", seed=1):
            with ops.options(seed=2):
                ops.softmax(X)
            ops.softmax(X)
        ops.softmax(X)
    assert seen == [("emulator", 2), ("emulator", 1), ("interpreter", 0)]


def test_a_gradient_is_recorded_only_when_it_is_needed(torch):
    x = torch.tensor(X, requires_grad=True)
    assert ops.softmax(x).requires_grad and not ops.softmax(x.detach()).requires_grad
    with torch.no_grad():
        assert not ops.softmax(x).requires_grad
    with torch.inference_mode():
        np.testing.assert_allclose(ops.softmax(torch.tensor(X), 1), SOFTMAX, rtol=1e-5)


def test_autograd_sees_changes_in_place(torch):
    x = torch.tensor(X, requires_grad=True)
    ops.rms_norm(x, 8).mul_(2).sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        ops.softmax(x).mul_(2).sum().backward()


def test_autograd_sees_changes_in_score_args(torch):
    def times(score, batch, head, query, key, factors):
        return score * factors[0][head]

    def slope(score, batch, head, query, key, factors):
        return factors[0][head]

    x, factor = torch.tensor(X, requires_grad=True), torch.ones(2)
    out = ops.scaled_dot_product_attention(x, x, x, score_mod=times, score_grad=slope, score_args=((factor,),))
    factor += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_scaled_matmul_refuses_to_lose_a_gradient(torch):
    a, one = torch.ones(16, 16).to(torch.float8_e4m3fn), torch.ones(1)
    bias = torch.ones(16, dtype=torch.bfloat16, requires_grad=True)
    with pytest.raises(tile.Error, match="no gradient is computed for `bias`"):
        ops.scaled_matmul(a, a.T, one, one, bias)
    with torch.no_grad():
        assert (ops.scaled_matmul(a, a.T, one, one, bias) == 17).all()


def test_a_forward_mode_derivative_is_refused_rather_than_lost(torch):
    x, forward_ad = torch.tensor(X), torch.autograd.forward_ad
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        with pytest.raises(tile.Error, match="no forward-mode derivative is computed for `weight`"):
            ops.rms_norm(x, 8, weight=dual[0, 0])
        np.testing.assert_allclose(ops.softmax(dual.detach(), 1), SOFTMAX, rtol=1e-5)


def test_under_torch_compile(torch):
    def loss(library, x, weight):
        return (library.softmax(library.rms_norm(x.sin(), (8,), weight) * 2, 1) ** 2).sum()

    x, weight = torch.tensor(X, requires_grad=True), torch.tensor(X[0, 0], requires_grad=True)
    found = torch.autograd.grad(torch.compile(loss, backend="aot_eager")(ops, x, weight), (x, weight))
    torch.testing.assert_close(found, torch.autograd.grad(loss(torch.nn.functional, x, weight), (x, weight)))


def test_an_error_names_the_callers_line_once_torch_compile_is_loaded(torch):
    pytest.importorskip("torch._dynamo")
    with pytest.raises(tile.Error) as caught:
        ops.softmax(torch.tensor(X), 3)
    assert caught.value.diagnostics[0].file == __file__


@pytest.mark.gpu
def test_a_cuda_graph_replays_both_directions_to_the_bit(torch):
    if not torch.cuda.is_available():
        pytest.skip("needs torch with CUDA")
    x, labels = torch.randn(700, 512, device="cuda"), torch.randint(512, (700,), device="cuda")
    weight = torch.randn(512, device="cuda")

    def gradients():
        leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
        return torch.autograd.grad(ops.cross_entropy(ops.layer_norm(leaves[0], 512, leaves[1]), labels), leaves)

    gradients()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = gradients()
    x.normal_()
    graph.replay()
    torch.testing.assert_close(replayed, gradients(), rtol=0, atol=0)
