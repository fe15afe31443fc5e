"""Every operation under each of torch's tracers and transforms gives what it does eagerly."""

import io
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tiledsl as tile
from tiledsl import ops
from tiledsl.ops.huggingface.score_mods import scoring

torch = pytest.importorskip("torch")
from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts  # noqa: E402

from tests.ops.pytorch.cases import CASES, as_tuple, assert_same, f, loss_of, outcome  # noqa: E402

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
trained_cases = pytest.mark.parametrize("case", [pytest.param(x, id=name) for name, x in CASES.items() if x.varying])


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def test_each_operation_has_a_case():
    assert {name.split()[0] for name in CASES} == set(ops.__all__) - {
        "adamw",
        "options",
        "patch",
        "PackedWeight",
        "QuantizedWeight",
        "SparseWeight",
    }


@every_case
def test_one_graph_serves_every_size(case):
    compiled = torch.compile(case.function, fullgraph=True, dynamic=True, backend="aot_eager")
    for n in (7, 11, 3, 70):
        with torch.compiler.set_stance("default" if n == 7 else "fail_on_recompile"):
            assert_same(outcome(compiled, case.arguments(n)), outcome(case.function, case.arguments(n)))


def whole_model(arguments):
    return [CASES[name].function(*each) for name, each in arguments.items()]


@pytest.mark.parametrize(
    ("device", "mode"), [("cpu", None), pytest.param("cuda", "reduce-overhead", marks=pytest.mark.gpu)]
)
def test_inductor(device, mode):
    compiled = torch.compile(whole_model, fullgraph=True, mode=mode)
    for seed in range(4 if mode else 1):
        arguments = {name: case.arguments(device=device, seed=seed) for name, case in CASES.items()}
        leaves = [x for each in arguments.values() for x in each if x.requires_grad]
        outcomes = []
        for function in (whole_model, compiled):
            results = [x for each in function(arguments) for x in as_tuple(each)]
            outcomes.append([x.clone() for x in (*results, *torch.autograd.grad(loss_of(results), leaves))])
        assert_same(*outcomes)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@every_case
@pytest.mark.parametrize("strict", [False, True])
def test_export(case, strict):
    arguments, n = case.arguments(7), torch.export.Dim("n", min=2, max=4096)
    shapes = tuple({axis: n for axis, size in enumerate(x.shape) if size == 7} for x in arguments)
    program = torch.export.export(Module(case.function), arguments, dynamic_shapes=(shapes,), strict=strict)
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue()))
    assert_same(outcome(loaded.module(), case.arguments(9)), outcome(case.function, case.arguments(9)))
    lowered = program.run_decompositions().module()
    assert_same(outcome(lowered, case.arguments(9)), outcome(case.function, case.arguments(9)))


def test_a_saved_program_loads_in_another_process(tmp_path):
    case = CASES["scaled_dot_product_attention score_mod"]
    arguments = case.arguments(trains=False)
    torch.export.save(torch.export.export(Module(case.function), arguments), tmp_path / "program.pt2")
    torch.save((arguments, case.function(*arguments)), tmp_path / "arrays.pt")
    script = f"""
import tiledsl as tile, tiledsl.ops, torch
arguments, expected = torch.load({str(tmp_path / "arrays.pt")!r})
module = torch.export.load({str(tmp_path / "program.pt2")!r}).module()
try:
    module(*arguments)
except tile.Error as fault:
    print(fault)
import tests.ops.pytorch.cases
torch.testing.assert_close(module(*arguments), expected)
"""
    assert "cases:capped`, which this process" in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_a_saved_program_finds_the_packages_own_score_functions(tmp_path):
    def attend(x):
        return ops.scaled_dot_product_attention(x, x, x, **scoring(2.0))

    x = torch.randn(1, 1, 4, 16)
    torch.export.save(torch.export.export(Module(attend), (x,)), tmp_path / "program.pt2")
    torch.save((x, attend(x)), tmp_path / "arrays.pt")
    script = "import tiledsl.ops, torch; x, y = torch.load('arrays.pt'); "
    script += "print(torch.equal(torch.export.load('program.pt2').module()(x), y))"
    environment = os.environ | {"PYTHONPATH": str(Path(tile.__file__).parents[1])}
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment) == b"True\n"


def biased(score, batch, head, query, key, bias):
    return score + bias[key]


def unit_slope(score, *_):
    return 1.0


def test_the_sizes_of_a_score_functions_arrays_stay_dynamic():
    def attend(x, bias):
        return ops.scaled_dot_product_attention(x, x, x, score_mod=biased, score_grad=unit_slope, score_args=(bias,))

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(attend, backend=counter, fullgraph=True, dynamic=True)
    for n in 5, 7:
        arguments = f(2, n, 16).requires_grad_(), f(n)
        assert_same(outcome(compiled, arguments), outcome(attend, arguments))
    assert counter.frame_count == 1


def test_a_score_function_may_change_between_compilations(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    case = CASES["scaled_dot_product_attention score_mod"]
    for cap in 2.0, 3.0:
        monkeypatch.setattr(sys.modules[case.make.__module__], "CAP", cap)
        torch.compiler.reset()
        compiled = torch.compile(case.function, fullgraph=True)
        assert_same(outcome(compiled, case.arguments()), outcome(case.function, case.arguments()))


def test_a_hessian_is_refused_by_name():
    with pytest.raises(tile.Error, match="no forward-mode derivative is computed for `softmax_forward`"):
        torch.func.hessian(lambda x: ops.softmax(x)[0])(torch.ones(4))


@every_case
@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_make_fx(case, mode):
    """A graph that was traced without gradients has them too."""
    graph = make_fx(lambda *x: case.function(*x), tracing_mode=mode)(*case.arguments(7, trains=False))
    assert_same(outcome(graph, case.arguments(7, seed=1)), outcome(case.function, case.arguments(7, seed=1)))


class Recorder(TorchDispatchMode):
    def __init__(self):
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls += [(op, args)] * (op.namespace == "tiledsl")
        return op(*args, **kwargs or {})


@every_case
def test_opcheck(case):
    """Of the public op, and of each primitive. A backward has no derivative to check."""
    arguments = case.arguments()

    class Checker(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", None) == "tiledsl":
                checked.append(torch.library.opcheck(target, args, kwargs, test_utils=tests))
            return super().call_function(target, args, kwargs)

    checked, tests = [], ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    has_fp8 = arguments[0].itemsize == 1 or case is CASES["block_quantize"]
    tests += ["test_schema"] * (not has_fp8)  # It compares fp8 by an operation that torch lacks.
    Checker(torch.export.export(Module(case.function), arguments).graph_module).run(*arguments)
    with Recorder() as recorder:
        outcome(case.function, arguments)
    for op, args in recorder.calls:
        if "backward" in op.name():
            args = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, args)
        checked.append(torch.library.opcheck(op, args, test_utils=tests))
    assert len(checked) >= 2 and {verdict for each in checked for verdict in each.values()} == {"SUCCESS"}


@trained_cases
@pytest.mark.parametrize("kind", ["reentrant", "hooks", "selective", "compiled"])
def test_checkpointing(case, kind):
    saved = [torch.ops.tiledsl.ops_attention_forward.default, torch.ops.tiledsl.ops_gemm_forward.default]
    options = {"context_fn": lambda: create_selective_checkpoint_contexts(saved)} if kind == "selective" else {}

    def function(*arguments):
        return checkpoint(case.function, *arguments, use_reentrant=kind == "reentrant", **options)

    arguments = case.arguments()
    results = (torch.compile(function, fullgraph=True, backend="aot_eager") if kind == "compiled" else function)(
        *arguments
    )
    loss_of(results).backward()
    found = *as_tuple(results), *(x.grad for x in arguments[: case.varying])
    assert_same(found, outcome(case.function, case.arguments()))


def stacked(tuples):
    return [torch.stack(each) for each in zip(*tuples, strict=True)]


@every_case
@pytest.mark.parametrize("batched", ["first", "last", "all"])
def test_vmap(case, batched):
    calls = [case.arguments(seed=seed, trains=False) for seed in range(3)]
    places = range(len(calls[0]))
    is_batched = [at in {"first": places[:1], "last": places[-1:], "all": places}[batched] for at in places]
    calls = [
        [x if flag else calls[0][at] for at, (x, flag) in enumerate(zip(call, is_batched, strict=True))]
        for call in calls
    ]
    given = [x.movedim(0, 1) if flag else x[0] for x, flag in zip(stacked(calls), is_batched, strict=True)]
    axes = tuple(1 if flag else None for flag in is_batched)
    assert_same(as_tuple(torch.vmap(case.function, axes)(*given)), stacked(as_tuple(case.function(*x)) for x in calls))
    if case.varying:
        gradients = torch.func.grad(lambda *x: loss_of(case.function(*x)), tuple(range(case.varying)))
        leaves = [[x.detach().requires_grad_(at < case.varying) for at, x in enumerate(call)] for call in calls]
        expected = stacked(outcome(case.function, each)[-case.varying :] for each in leaves)
        assert_same(torch.vmap(gradients, axes)(*given), expected)
        summed = torch.func.grad(lambda x: loss_of(torch.vmap(case.function, axes)(x, *given[1:])))(given[0])
        assert_same([summed], [expected[0].movedim(0, 1) if is_batched[0] else expected[0].sum(0)])


def test_vmap_takes_one_call_where_it_can():
    x, weight = f(5, 8), f(4, 8)
    with Recorder() as recorder:
        torch.vmap(lambda x: ops.softmax(ops.linear(ops.rms_norm(x, 8), weight)))(x)
    assert len(recorder.calls) == 3


def test_transforms_within_a_compiled_graph():
    x, weight = f(5, 8), f(8)

    def per_example(library):
        gradient = torch.func.grad(lambda weight, x: library.rms_norm(x, (8,), weight, 1e-5).sin().sum())
        return torch.vmap(gradient, (None, 0))(weight, x)

    compiled = torch.compile(per_example, fullgraph=True, backend="aot_eager")
    assert_same([compiled(ops)], [per_example(torch.nn.functional)])


def test_functionalize():
    x = f(2, 6)
    assert_same([torch.func.functionalize(lambda x: ops.softmax(x.clone().mul_(2)))(x)], [(2 * x).softmax(1)])


def test_jacobians():
    x = f(6)
    expected = torch.func.jacrev(lambda x: x.softmax(0))(x)
    assert_same([torch.func.jacrev(ops.softmax)(x)], [expected])
    assert_same([torch.autograd.functional.jacobian(ops.softmax, x, vectorize=True)], [expected])


def test_a_gradient_that_is_not_computed_is_refused_under_a_transform():
    x, sin = f(3, 2, 8), f(3, 4)
    with pytest.raises(tile.Error, match="`cos`"):
        torch.func.grad(lambda cos: torch.vmap(lambda cos: ops.rope(x, cos, sin))(cos).sum())(f(2, 3, 4))


@every_case
def test_meta_tensors_give_shapes(case):
    found, expected = outcome(case.function, case.arguments(device="meta")), outcome(case.function, case.arguments())
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected]


def scaled_by(factor):
    def score_mod(score, *_):
        return score * factor

    return score_mod


def attend(x, score_mod, score_grad=None):
    return ops.scaled_dot_product_attention(x, x, x, score_mod=score_mod, score_grad=score_grad)


def test_closures_of_one_function_are_told_apart():
    x, compiled = f(4, 16), torch.compile(attend, fullgraph=True, backend="aot_eager")
    for score_mod in scaled_by(0.1), scaled_by(0.5):
        assert_same([compiled(x, score_mod)], [attend(x, score_mod)])


class Layer:
    def __init__(self, factor=1.0):
        self.factor = factor

    def score_mod(self, score, *_):
        return score * self.factor


def test_a_method_or_a_function_that_the_compiled_code_defines():
    x, compiled = f(4, 16), torch.compile(lambda x, layer: attend(x, layer.score_mod), fullgraph=True, backend="eager")
    defining = torch.compile(lambda x, factor: attend(x, lambda score, *_: score * factor), backend="eager")
    for factor in 0.1, 0.5:
        assert_same([compiled(x, Layer(factor)), defining(x, factor)], [attend(x, scaled_by(factor))] * 2)


@pytest.mark.parametrize("home", ["cell", "attribute", "item"])
def test_a_score_function_sees_what_the_compiled_code_has_just_changed(home):
    factor, layer, table = 1.0, Layer(), {"factor": 1.0}

    def score_mod(score, *_):
        return score * (factor * layer.factor * table["factor"])

    def layers(x):
        nonlocal factor
        for value in (0.1, 0.5):
            if home == "cell":
                factor = value
            elif home == "attribute":
                layer.factor = value
            else:
                table["factor"] = value
            x = attend(x, score_mod)
        return x

    x = f(4, 16)
    assert_same([torch.compile(layers, backend="aot_eager")(x)], [attend(attend(x, scaled_by(0.1)), scaled_by(0.5))])


def test_a_compiled_backward_refuses_a_score_function_that_has_changed():
    factor = 1.0
    score_mod, score_grad = (lambda score, *_: score * factor), (lambda score, *_: factor)
    out = torch.compile(attend, fullgraph=True, backend="aot_eager")(f(4, 16).requires_grad_(), score_mod, score_grad)
    factor = 2.0
    with pytest.raises(tile.Error, match="has changed since the forward pass"):
        out.sum().backward()


def test_a_wrong_argument_is_named_under_torch_compile():
    with pytest.raises(Exception, match=r"`weight` must have shape \(8,\), found \(4,\)"):
        torch.compile(lambda x: ops.rms_norm(x, 8, x[0, :4]), backend="eager")(f(2, 8))


def test_numpy_arrays_within_a_compiled_function():
    x = f(2, 8)
    assert_same([torch.compile(lambda x: torch.tensor(ops.softmax(x.numpy())), backend="eager")(x)], [x.softmax(1)])


def test_a_users_operation_may_have_the_name_of_one_of_ours():
    @tile.kernel
    def negate(x, out):
        for m in tile.grid(x.shape[0]):
            out[m] = -x[m]

    x = f(4)
    assert torch.equal(negate.torch_op("softmax", outputs={"out": lambda x: torch.empty_like(x)})(x), -x)


@pytest.mark.parametrize(
    "function", ["ops.softmax", "double.torch_op('mylib::double', outputs={'y': lambda x: x * 0})"]
)
def test_another_release_misses_torchs_cache(function, tmp_path):
    (script := tmp_path / "script.py").write_text(f"""
import sys, torch, tiledsl as tile
tile.version.__version__ = sys.argv[1]
{"from tiledsl import ops" * function.startswith("ops")}

@tile.kernel
def double(x, y):
    for n in tile.grid(tile.tiles(x.shape[0], 32)):
        y[n] = 2 * x[n]

function = {function}
torch.compile(lambda x: function(x), fullgraph=True)(torch.ones(4))
counters = torch._dynamo.utils.counters
print(counters["aot_autograd"]["autograd_cache_hit"] + counters["inductor"]["fxgraph_cache_hit"] > 0)
""")
    places = {"PYTHONPATH": str(Path(tile.__file__).parents[1]), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    hits = [subprocess.check_output([sys.executable, script, n], env=os.environ | places) for n in ("1", "1", "2")]
    assert hits == [b"False\n", b"True\n", b"False\n"]
