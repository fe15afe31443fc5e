"""`torch.compile(backend="tiledsl")` against eager torch."""

import copy
import importlib.metadata
import logging
import math

import pytest

torch = pytest.importorskip("torch")
F, nn = torch.nn.functional, torch.nn


def _formulas_in(module):
    return len(module.graph.find_nodes(op="call_function", target=torch.ops.tiledsl.formula.default))


@pytest.fixture
def fusing(takes_everything):
    """Runs what is left eagerly, which is quicker than Inductor. `counts` has the formulas of each graph."""

    def backend(module, inputs):
        new = takes_everything.fused(module, inputs) or module
        backend.counts.append(_formulas_in(new))
        return new.forward

    backend.counts = []
    return backend


def _outcome(function, arrays, parameters=()):
    leaves = [x.detach().clone().requires_grad_(x.is_floating_point()) for x in arrays]
    torch.manual_seed(1)
    results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    tracked, generator = [x for x in results if x.requires_grad], torch.Generator().manual_seed(2)
    upstreams = [torch.randn(x.shape, generator=generator).to(x) for x in tracked]
    wanted = [x for x in (*leaves, *parameters) if x.requires_grad]
    gradients = torch.autograd.grad(tracked, wanted, upstreams, materialize_grads=True) if tracked else ()
    return results, [x.requires_grad for x in results], gradients


def assert_agrees(function, backend, *arrays, tolerance=1e-4, **options):
    compiled, parameters = (
        torch.compile(function, backend=backend, **options),
        list(getattr(function, "parameters", list)()),
    )
    found, expected = (_outcome(each, arrays, parameters) for each in (compiled, function))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def _kinked():
    """With ties, zeros and the bounds of each piecewise function."""
    x, y = torch.randn(2, 6, 12)
    x[0] = torch.tensor([0, 0, 1, -1, 3, -3, 0.5, -0.5, 2.5, 25, -25, 6])
    y[0, :4] = x[0, :4] + torch.tensor([1.0, 0.5, 0, 0])
    return x, y


UNARY = "exp exp2 expm1 sin cos tanh sigmoid erf abs sign floor ceil trunc round neg relu isnan isinf square"
ACTIVATIONS = "gelu silu elu selu mish softplus hardtanh hardsigmoid hardswish leaky_relu relu6"
CALLS = [
    *(f"torch.{name}(x)" for name in UNARY.split()),
    *(f"F.{name}(x)" for name in ACTIVATIONS.split()),
    *(f"torch.{name}(x * x + 0.5)" for name in ("log", "log2", "log1p", "sqrt", "rsqrt", "reciprocal")),
    *(f"torch.{name}(x, y)" for name in ("maximum", "minimum", "fmax", "fmin", "atan2", "remainder", "le", "eq")),
    "F.gelu(x, approximate='tanh')",
    "F.softplus(x, 2, 3)",
    "torch.add(x, y, alpha=2), torch.rsub(x, y, alpha=3), 1 - x",
    "x / y, x.div(y, rounding_mode='floor'), x.div(y, rounding_mode='trunc')",
    "(x * 9).long().div(-4, rounding_mode='trunc'), (x * 9).long() // -4, (x * 9).long() % -4, (x * 9).int() / 2",
    "x**2, y**-1, y**-2, x.abs() ** 1.5, 2**y, (x * x + 1) ** y, x**0",
    "x.clamp(-1, 1), x.clamp(min=0), x.clamp(max=0), x.clamp(y, y + 1)",
    "torch.addcmul(x, x, y, value=2), torch.addcdiv(x, x, y, value=2)",
    "torch.where(x > 0, x, 2), x.masked_fill(y < 0, -math.inf)",
    "(x > 0) & ~(y > 0), torch.logical_xor(x, y), (x > 0) + (y > 0), (x > 0).sum(1)",
    "x.tril(1) + x.triu(-2)",
    "x.detach().bfloat16().float(), x.double() * y",
    "x.flip(0, 1) + torch.cat([x[:, :5], y[:, 5:]], 1), torch.stack([x, y], -1)",
    "x + torch.arange(3, 27, 2) + torch.full((6, 1), 2.5) + torch.ones_like(x)",
    "x.view(3, 2, 12).permute(2, 0, 1) * 2, x.t().unsqueeze(0).expand(2, -1, -1) * 2, x[1, ::2] * 2",
    "x.chunk(2, 1)[0] * x.chunk(2, 1)[1], x.split([5, 7], 1)[1] * 2",
    "x.detach() * x",
    "x @ y.T, x @ y[1], x[1] @ y[1], torch.addmm(x[:, :6], x, y.T, beta=0.5, alpha=2)",
    "torch.einsum('ij,kj->ki', x, y), x.view(2, 3, 12) @ y.view(2, 12, 3)",
    "F.linear(x, y, y[:, 0]).mean(1)",
    "x.sum(), x.mean(), x.sum(0), x.mean((0, 1), keepdim=True), x.tanh().prod(1)",
    "*x.max(1), *x.min(0, keepdim=True), x.argmax(), x.argmin(1)",
    "x.cumsum(1), x.var(1), x.std(0, correction=0)",
    "x.norm(), x.norm(1, 1), (x * 0).norm(dim=1), F.normalize(x), F.pairwise_distance(x, y)",
    "x.logsumexp(1), x.softmax(0), x.log_softmax(1)",
    "F.cross_entropy(x, torch.arange(6) - 1, ignore_index=-1)",
    "F.cross_entropy(x, torch.arange(6), reduction='none')",
    "F.layer_norm(x, (12,), y[0], y[1]), F.rms_norm(x, (12,), y[0])",
    "F.group_norm(x.view(3, 4, 6), 2, y[0, :4], y[1, :4])",
]


@pytest.mark.parametrize("text", CALLS)
def test_an_operator_has_torchs_values_and_gradients(text, fusing):
    exec(f"def function(x, y): return {text}", scope := {"torch": torch, "F": F, "math": math})
    assert_agrees(scope["function"], fusing, *_kinked(), fullgraph=True)
    assert fusing.counts[0]


def test_a_max_that_shares_its_gradient_among_ties_is_left(fusing):
    assert_agrees(lambda x: x.amax(1), fusing, torch.ones(3, 4))
    assert fusing.counts == [0]


def _changes_an_argument(x, y):
    z = x * 1
    before = z.softmax(-1)
    z.mul_(2)
    return before, z.softmax(-1) @ y.T


def _changes_through_a_view(x, y):
    z = (x @ y.T).relu() + 1
    z[0] += 1
    z.view(-1)[3:9].zero_()
    return z.softmax(-1), z


def _changes_a_result(x, y):
    z = x @ y.T
    z += 1
    return F.relu(z, inplace=True).sum(1)


def _reshapes_in_place(x, y):
    z = x @ y[:3].T
    return z.t_().softmax(-1)


def _without_gradients_between(x, y):
    with torch.no_grad():
        scale = x.abs().mean(1, keepdim=True)
    return (x / scale) @ y.T, scale


def _random_between(x, y):
    return F.dropout((x @ y.T).softmax(-1), 0.5) @ y + torch.rand(12)


def _with_a_graph_break(x, y):
    z = x.softmax(-1)
    return z @ y.T if z.sum() > 0 else z


def _with_a_size_from_data(x, y):
    return x[x[:, 0] > 0].softmax(-1) @ y.T


@pytest.mark.parametrize(
    "function",
    [
        _changes_an_argument,
        _changes_through_a_view,
        _changes_a_result,
        _reshapes_in_place,
        _without_gradients_between,
        _random_between,
        _with_a_graph_break,
        _with_a_size_from_data,
    ],
)
def test_effects_keep_their_order(function, fusing):
    assert_agrees(function, fusing, *torch.randn(2, 6, 12))


def test_autocast_applies_within_and_around_the_graph(fusing):
    def inside(x, y):
        with torch.autocast("cpu", torch.bfloat16):
            z = (x @ y.T).relu()
        return z, (x @ y.T).relu()

    assert_agrees(inside, fusing, *torch.randn(2, 6, 12), tolerance=0.05)
    with torch.autocast("cpu", torch.bfloat16):
        assert_agrees(lambda x, y: (x @ y.T).relu(), fusing, *torch.randn(2, 6, 12), tolerance=0.05)
    assert all(fusing.counts)


def test_a_result_has_the_strides_that_torch_gives_it(fusing):
    x = torch.randn(2, 4, 3, 5).to(memory_format=torch.channels_last)
    found = torch.compile(lambda x: x - x.mean(1, keepdim=True), backend=fusing)(x)
    assert fusing.counts == [1] and found.stride() == x.stride()


def _attention(q, k, v, scale):
    hidden = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.mT * scale).masked_fill(hidden, -math.inf).softmax(-1) @ v


def test_sizes_may_be_dynamic(takes_everything, caplog):
    caplog.set_level(logging.INFO, "tiledsl.backend")
    compiled = torch.compile(_attention, backend=takes_everything.compile_graph, dynamic=True)
    for length, scale in (9, 0.5), (21, 0.5), (40, 0.25):
        arrays = torch.randn(3, 2, length, 8)
        found, expected = (_outcome(lambda *x: each(*x, scale), arrays) for each in (compiled, _attention))  # noqa: B023
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert "took" in caplog.text and "left" not in caplog.text and "whole graph" not in caplog.text


def test_inductor_compiles_the_rest_of_a_model(takes_everything, caplog):
    caplog.set_level(logging.INFO, "tiledsl.backend")
    layers = (
        nn.Conv1d(3, 4, 3),
        nn.BatchNorm1d(4),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(24, 8),
        nn.LayerNorm(8),
    )
    model = nn.Sequential(*layers)
    twin, x = copy.deepcopy(model), torch.randn(5, 3, 8)
    found = _outcome(torch.compile(model, backend=takes_everything.compile_graph), [x], model.parameters())
    torch.testing.assert_close(found, _outcome(twin, [x], twin.parameters()), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert "took" in caplog.text and "whole graph" not in caplog.text


def test_a_hugging_face_llama_trains(fusing):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, use_cache=False, **sizes)
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(50, (2, 9))

    def loss(tokens):
        return model(input_ids=tokens, labels=tokens).loss

    found, expected = (_outcome(x, [tokens], model.parameters()) for x in (torch.compile(loss, backend=fusing), loss))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert sum(fusing.counts) > 3


def test_a_fault_in_the_back_end_leaves_the_graph_to_inductor(takes_everything, monkeypatch, caplog):
    monkeypatch.setattr(takes_everything, "regions_of", None)
    x = torch.randn(4)
    torch.testing.assert_close(torch.compile(torch.sin, backend=takes_everything.compile_graph)(x), x.sin())
    assert "whole graph" in caplog.text


@pytest.mark.parametrize(
    ("function", "shapes", "is_taken"),
    [
        (lambda q, k, v: _attention(q, k, v, 0.1), [(8, 4096, 64)] * 3, True),
        (lambda x, w: (x @ w).sum(1), [(4096, 4096)] * 2, True),
        (lambda x, w: x @ w, [(4096, 4096)] * 2, False),
        (lambda x, y: x.relu() + y, [(4096, 4096)] * 2, False),
        (lambda x, w: (x @ w).relu(), [(16, 16)] * 2, False),
    ],
)
def test_only_a_predicted_gain_is_taken(function, shapes, is_taken, monkeypatch):
    from tiledsl.fusion.backend import driver

    class Seen(BaseException):
        pass

    def backend(module, inputs):
        raise Seen(driver.fused(module, inputs))

    monkeypatch.setattr(driver, "DEVICE", "cpu")
    with pytest.raises(Seen) as seen:
        torch.compile(function, backend=backend)(*(torch.empty(x, dtype=torch.bfloat16) for x in shapes))
    assert (seen.value.args[0] is not None) == is_taken


@pytest.mark.skipif(not any(importlib.metadata.distributions(name="tiledsl")), reason="the package is not installed")
def test_torch_finds_it_by_name():
    x = torch.randn(4)
    torch.testing.assert_close(torch.compile(torch.cos, backend="tiledsl")(x), x.cos())


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_attention_in_plain_torch_on_a_gpu(mode, caplog):
    from tiledsl.fusion.backend import driver

    caplog.set_level(logging.INFO, "tiledsl.backend")
    arrays = torch.randn(3, 8, 1000, 64, device="cuda", dtype=torch.bfloat16)
    compiled = torch.compile(_attention, backend=driver.compile_graph, mode=mode)
    expected = _outcome(lambda *x: _attention(*x, 0.125), arrays.float())
    for _ in range(3):
        found = _outcome(lambda *x: compiled(*x, 0.125), arrays)
        torch.testing.assert_close(found, expected, rtol=0.05, atol=0.05, check_dtype=False)
    assert "took" in caplog.text and "whole graph" not in caplog.text
