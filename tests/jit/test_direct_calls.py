"""A direct call of a kernel, whatever its arguments, is one operation in the graph of each of torch's tracers."""

from typing import NamedTuple

import pytest

import tiledsl as tile

torch = pytest.importorskip("torch")
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

OFFSET = 0.0


class Affine(NamedTuple):
    factor: object
    shift: object


def twice(x):
    return 2 * x


@tile.kernel
def combine(x, affine, outs, F: tile.Const = twice, DTYPE: tile.Const = tile.float32, B: tile.Const[int] = 8):
    for n in tile.grid(tile.tiles(x.shape[0], B)):
        for out in outs:
            out[n] = F(x[n].astype(DTYPE)).astype(x.dtype) * affine.factor[n] + affine.shift + OFFSET


parsed = tile.parse(
    tile.from_source("""
def copy(x, out):
    for i in tile.grid(x.shape[0]):
        out[i] = x[i]
""").trace("f32[N]", "f32[N]")
)


def combined(x, kernel=combine, **constants):
    outs = torch.empty_like(x), torch.empty_like(x)
    kernel(x, Affine(x + 1, 0.5), outs, **constants)
    return outs[0] + outs[1]


def copied(x):
    parsed(x.sin(), out := torch.empty_like(x))
    return out


CALLS = {
    "defaults": combined,
    "constants": lambda x: combined(x, F=tile.tanh, DTYPE=tile.float16, B=16),
    "options": lambda x: combined(x, combine.with_options(warps=2).with_options(stages=1)),
    "text": copied,
}


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(function, x, strict):
    shapes = ({0: torch.export.Dim("n")},)
    return (
        torch.export.export(Module(function), (x,), dynamic_shapes=shapes, strict=strict).run_decompositions().module()
    )


TRACERS = {
    "compile": lambda function, _: torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager"),
    "export": lambda function, x: exported(function, x, False),
    "strict export": lambda function, x: exported(function, x, True),
    "make_fx": lambda function, x: make_fx(lambda x: function(x), tracing_mode="symbolic")(x),
}


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("call", CALLS)
def test_one_graph_serves_every_size(call, tracer):
    traced = TRACERS[tracer](CALLS[call], torch.randn(12))
    for size in (12, 37):
        with torch.compiler.set_stance("default" if size == 12 else "fail_on_recompile"):
            torch.testing.assert_close(traced(x := torch.randn(size)), CALLS[call](x))


@pytest.mark.gpu
def test_cuda_graphs():
    compiled = torch.compile(CALLS["options"], fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        torch.testing.assert_close(compiled(x := torch.randn(100, device="cuda")), combined(x))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_options_reach_the_launch():
    compiled = torch.compile(
        lambda x, warps: combined(x, combine.with_options(backend="emulator", warps=warps)),
        fullgraph=True,
        backend="eager",
    )
    torch.testing.assert_close(compiled(x := torch.randn(8), 1), combined(x))
    with pytest.raises(tile.Error, match="warps=99"):
        compiled(x, 99)


def test_closures_of_one_function_are_told_apart():
    compiled, x = torch.compile(combined, fullgraph=True, backend="aot_eager"), torch.randn(8)
    for function in map(lambda by: lambda x: x * by, (2.0, 3.0)):
        torch.testing.assert_close(compiled(x, F=function), combined(x, F=function))


def test_a_kernel_sees_what_the_compiled_code_has_just_changed(monkeypatch):
    def layers(x):
        global OFFSET
        for value in (1.0, 2.0):
            OFFSET = value
            x = combined(x)
        return x

    monkeypatch.setitem(globals(), "OFFSET", 0.0)
    torch.testing.assert_close(torch.compile(layers, backend="aot_eager")(x := torch.randn(8)), layers(x))


def test_inductor_reads_an_array_before_a_kernel_overwrites_it():
    def program(x):
        doubled = 2 * x
        probabilities = tile.ops.softmax(doubled)
        combine(x, Affine(x + 1, 0.5), (x,))
        return doubled * probabilities

    x = torch.randn(8)
    torch.testing.assert_close(torch.compile(program, fullgraph=True)(x.clone()), program(x.clone()))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        combine(x, Affine(torch.ones_like(x), 0.0), (out := torch.empty_like(x),))
        return out

    @staticmethod
    def backward(ctx, gradient):
        combine(gradient, Affine(torch.ones_like(gradient), 0.0), (out := torch.empty_like(gradient),))
        return out


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_function_under_checkpointing_and_autocast(is_compiled):
    def model(x):
        with torch.autocast("cpu"):
            return checkpoint(lambda x: Doubled.apply(x.sin()).sin(), x, use_reentrant=False)

    x = torch.randn(8, requires_grad=True)
    out = (torch.compile(model, fullgraph=True, backend="aot_eager") if is_compiled else model)(x)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x)[0], (2 * x.sin()).cos() * 2 * x.cos())
