"""Formulas, and kernels that name one as their definition, under torch's autograd and tracers."""

import functools

import pytest

import tiledsl as tile
from tests.fusion.formulas import attention, attention_in, normalize, normalize_rows

torch = pytest.importorskip("torch")
close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)
plain_attention = functools.partial(attention_in, torch)


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def both_ways(function, *arrays, needs=None):
    leaves = [x.detach().requires_grad_(flag) for x, flag in zip(arrays, needs or [True] * len(arrays), strict=True)]
    result = function(*leaves)
    return result, torch.autograd.grad(result.sin().sum(), [x for x in leaves if x.requires_grad])


@pytest.mark.parametrize("needs", [(True, True, True), (False, True, False)])
def test_autograd(needs):
    arrays = torch.randn(3, 2, 19, 8)
    close(both_ways(attention, *arrays, needs=needs), both_ways(plain_attention, *arrays, needs=needs))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_torch_compile_has_one_graph(backend, dynamic):
    compiled = torch.compile(lambda *x: attention(*x, scale=0.5) * 2, fullgraph=True, backend=backend, dynamic=dynamic)
    for length in 19, 33:
        arrays = torch.randn(3, 2, length, 8)
        close(both_ways(compiled, *arrays), both_ways(lambda *x: plain_attention(*x, 0.5) * 2, *arrays))


def test_torch_compile_sees_a_change_of_what_a_formula_reads():
    settings, x = {"factor": 2.0}, torch.randn(4)
    formula = tile.formula(lambda x: x * settings["factor"])
    compiled = torch.compile(lambda x: formula(x) + 1, fullgraph=True, backend="aot_eager")
    close(compiled(x), 2 * x + 1)
    settings["factor"] = 3.0
    close(compiled(x), 3 * x + 1)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return attention(q, k, v)

    arrays = tuple(x.clone() for x in torch.randn(3, 2, 9, 8))
    close(torch.export.export(Model(), arrays, strict=strict).module()(*arrays), plain_attention(*arrays))


@pytest.mark.parametrize("batch", [1, 2])
def test_grouped_heads_that_are_merged_at_the_end(batch):
    def merged(out):
        return out.swapaxes(1, 2).reshape(out.shape[0], out.shape[2], -1)

    ours = tile.formula(lambda q, k, v: merged(attention(q, k.repeat(2, 1), v.repeat(2, 1))))
    arrays = torch.randn(batch, 4, 19, 16), *torch.randn(2, batch, 2, 23, 16)

    def plain(q, k, v):
        return merged(plain_attention(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)))

    close(both_ways(ours, *arrays), both_ways(plain, *arrays))


def test_a_constant_may_come_from_a_symbolic_integer():
    @tile.formula
    def sums(x, groups: tile.Const[int]):
        return x.reshape(groups, -1).sum(-1)

    compiled, x = torch.compile(lambda *x: sums(*x), dynamic=True, fullgraph=True, backend="aot_eager"), torch.randn(24)
    for groups in 2, 3:
        close(compiled(x, groups), x.view(groups, -1).sum(-1))


def test_vmap_and_func_grad():
    arrays = torch.randn(3, 2, 9, 8)
    found, expected = (
        torch.vmap(torch.func.grad(lambda *x, f=f: f(*x).sum(), 1))(*arrays) for f in (attention, plain_attention)
    )
    close(found, expected)


def test_gradients_that_the_forward_pass_computes_survive_a_second_backward(monkeypatch):
    from tiledsl.fusion import backward

    monkeypatch.setattr(backward, "HUGE", 64)
    formula = tile.formula(lambda x, w, y: tile.cross_entropy(x @ w.T, y))
    x, w, y = (
        (torch.randn(20, 300) / 8).requires_grad_(),
        torch.randn(11, 300, requires_grad=True),
        torch.arange(20) % 11,
    )
    assert "the forward pass computes them" in formula.explain(x, w, y)
    loss, expected = formula(x, w, y) * 3, torch.nn.functional.cross_entropy(x @ w.T, y) * 3
    for _ in range(2):
        close(*(torch.autograd.grad(each, (x, w), retain_graph=True) for each in (loss, expected)))


def test_a_second_derivative_is_refused():
    x = torch.randn(3, 8, requires_grad=True)
    (gradient,) = torch.autograd.grad(normalize(x, torch.ones(8)).square().sum(), x, create_graph=True)
    with pytest.raises(tile.Error, match="second derivative"):
        gradient.sum().backward()


@functools.cache
def defined_operation():
    return normalize_rows.torch_op(
        "formulas::norm", outputs={"out": lambda x: torch.empty_like(x)}, definition=normalize
    )


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("eps", [(), (0.5,)])
def test_a_kernel_gets_its_backward_pass_from_its_definition(is_compiled, eps):
    operation, x, weight = defined_operation(), torch.randn(5, 8), torch.randn(8)

    def ours(x, weight):
        return operation(x, weight, *eps)

    def plain(x, weight):
        return torch.rms_norm(x, (8,), weight, *(eps or [1e-6]))

    ours = torch.compile(ours, fullgraph=True, backend="aot_eager") if is_compiled else ours
    close(both_ways(ours, x, weight), both_ways(plain, x, weight))
    close(both_ways(ours, x, weight, needs=(False, True)), both_ways(plain, x, weight, needs=(False, True)))


def test_a_definition_must_match_its_kernel():
    outputs = {"out": lambda x: torch.empty_like(x)}
    with pytest.raises(tile.Error, match="asks for `q`"):
        normalize_rows.torch_op("formulas::unmatched", outputs=outputs, definition=attention)
    operation = normalize_rows.torch_op("formulas::wrong", outputs=outputs, definition=tile.formula(lambda x: x.sum(0)))
    with pytest.raises(tile.Error, match="the definition gives"):
        both_ways(operation, torch.randn(5, 8), torch.randn(8))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["eager", "reduce-overhead"])
def test_on_a_gpu(mode):
    function = attention if mode == "eager" else torch.compile(lambda *x: attention(*x), mode=mode, fullgraph=True)
    for length in 300, 300, 300, 400:
        arrays = torch.randn(3, 4, length, 64).bfloat16()
        found, expected = both_ways(function, *arrays.cuda()), both_ways(plain_attention, *arrays.float())
        close(found, expected, rtol=0.05, atol=0.1, check_device=False, check_dtype=False)
