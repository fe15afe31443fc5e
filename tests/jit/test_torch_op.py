"""Kernels as torch custom operations."""

import pytest

import tiledsl as tile
from examples.attention import attention
from examples.fused_matmul import linear, silu
from examples.scheduled.matmul import matmul as scheduled_matmul

torch = pytest.importorskip("torch", reason="torch is not installed")


@tile.kernel
def axpy(x, by, out, bias=None, negate: tile.Const[bool] = False, B: tile.Const[int] = tile.choice(64, 128)):
    assert out.shape == x.shape
    for n in tile.grid(tile.tiles(x.shape[0], B)):
        value = x[n] * by if bias is None else x[n] * by + bias[n]
        out[n] = -value if negate else value


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("this build of torch has no CUDA")
    torch._dynamo.reset()
    return request.param


in_place = axpy.torch_op("tiledsl_tests::axpy_")


def save(ctx, inputs, output):
    ctx.by = inputs[1]


scaled = axpy.torch_op(
    "tiledsl_tests::axpy",
    outputs={"out": lambda x: torch.empty_like(x)},
    backward=lambda ctx, gradient: scaled(gradient, ctx.by),
    setup_context=save,
)


def written(operation):
    return [a.name for a in operation._opoverload._schema.arguments if a.alias_info and a.alias_info.is_write]


def test_the_operation_takes_the_kernels_arguments(device):
    x, out = torch.randn(100, device=device), torch.zeros(100, device=device)
    assert in_place(x, 2, out) is None and torch.equal(out, 2 * x)
    torch.ops.tiledsl_tests.axpy_(x, 0.5, out, bias=x, negate=True, B=32)
    assert torch.equal(out, -1.5 * x) and written(in_place) == ["out"] and written(scaled) == []


def test_opcheck(device):
    x = torch.randn(70, device=device)
    torch.library.opcheck(in_place, (x, 3, torch.zeros_like(x)))
    torch.library.opcheck(scaled, (x.requires_grad_(), 1.5))


def test_one_graph_serves_every_size_with_gradients(device):
    def model(x):
        out = torch.empty_like(x)
        in_place(x.detach().sin(), x.shape[0], out)
        return scaled(x, 3.0) + out

    compiled = torch.compile(
        model, fullgraph=True, dynamic=True, backend="aot_eager" if device == "cpu" else "inductor"
    )
    for number, size in enumerate((70, 200, 33)):
        x = torch.randn(size, device=device, requires_grad=True)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            found = compiled(x)
        found.sum().backward()
        torch.testing.assert_close(found, 3 * x + x.sin() * size, rtol=1e-5, atol=1e-4)
        assert torch.equal(x.grad, torch.full_like(x, 3))


@pytest.mark.gpu
def test_compiled_cuda_graphs_replay_with_new_inputs():
    if not torch.cuda.is_available():
        pytest.skip("this build of torch has no CUDA")

    def model(x):
        out = torch.empty_like(x)
        in_place(scaled(x + 1, 2.0), 4.0, out)
        return out - 8

    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for _ in range(5):
        x = torch.randint(100, (3000,), device="cuda").float()
        assert torch.equal(compiled(x), 8 * x)


@tile.kernel
def write_then_read(x, y, z):
    for n in tile.grid(tile.tiles(x.shape[0], 32)):
        y[n] = x[n] + 1
        z[n] = x[n]


@tile.kernel
def write_then_read_each(xs, y, z):
    for n in tile.grid(tile.tiles(y.shape[0], 32)):
        y[n] = 1
        for x in xs:
            z[n] += x[n]


def test_a_tensor_that_is_passed_twice_stays_one_array_when_compiled(device):
    def direct(a):
        a, b, c, d = (a * 1 for _ in range(4))
        write_then_read(a, a, b)
        write_then_read(z=c, y=a, x=a)
        write_then_read(b, d, c * 1)
        return torch.stack([a, b, c, d])

    def in_a_tuple(a):
        a, b = a * 1, a * 1
        write_then_read_each((a,), a, b)
        return b

    backend, zeros = "aot_eager" if device == "cpu" else "inductor", torch.zeros(4, device=device)
    assert torch.compile(direct, fullgraph=True, backend=backend)(zeros)[:, 0].tolist() == [2, 1, 2, 2]
    assert torch.compile(in_a_tuple, backend=backend)(zeros).tolist() == [1] * 4


def test_a_direct_call_compiles_into_the_graph_or_else_breaks_it(device):
    backend = "aot_eager" if device == "cpu" else "inductor"
    kernel = tile.kernel(axpy.__wrapped__)

    @torch.compile(fullgraph=True, dynamic=True, backend=backend)
    def whole(x):
        kernel(x + 1, x.shape[0], out := torch.empty_like(x), None, negate=True)
        axpy(out, 2, twice := torch.empty_like(x))
        return twice + 1

    @torch.compile(backend=backend)
    def broken(a, b, bias):
        linear(a + 1, b, bias, c := a.new_empty(5, 3), silu)
        return c + 1

    for size in (70, 30, 30, 30):
        x = torch.arange(float(size), device=device)
        assert torch.equal(whole(x), 1 - 2 * size * (x + 1))
    for _ in range(3):
        a, b, bias = (torch.randn(shape, device=device).half() for shape in [(5, 8), (8, 3), 3])
        expected = torch.nn.functional.silu((a + 1).float() @ b.float() + bias) + 1
        torch.testing.assert_close(broken(a, b, bias).float(), expected, rtol=5e-3, atol=5e-3)


def put(target, index, value):
    tile.store(target.window(0, 8), index, value)


@tile.kernel
def many_ways(x, sources, helped, counted, aliased, targets, count, extra, dtype: tile.Const[tile.DType]):
    for n in tile.grid(tile.tiles(count, 8)):
        value = sum(source[n] for source in sources) + tile.load(x, n)
        put(helped, n, value.astype(dtype))
        tile.atomic_add(counted.at[n], value)
        view, _ = aliased.reshape(-1), x
        view[n] += value
        for target in targets:
            target[n] = value
        if extra is not None:
            extra[n] = value


@pytest.mark.parametrize("with_example", [False, True])
def test_written_arguments_are_found(with_example):
    arrays = [torch.full((8,), 1.25) for _ in range(6)]
    x, source, helped, counted, aliased, target = arrays
    arguments = (x, (source, x), helped, counted, aliased, (target,), 8, None)
    operation = many_ways.torch_op("many_ways", example=(*arguments, tile.int8) if with_example else None)
    assert written(operation) == ["helped", "counted", "aliased", "targets", "extra"]
    torch.ops.tiledsl.many_ways(*arguments, torch.int8)
    assert [array[0] for array in arrays] == [1.25, 1.25, 3, 5, 5, 3.75]


def test_the_examples_and_ir_text_declare_their_outputs():
    text = tile.parse(axpy.trace("f32[N]", "f32", "f32[N]", B=64))
    for kernel, names in [(attention, ["out"]), (linear, ["c"]), (scheduled_matmul, ["c"]), (text, ["out"])]:
        assert written(kernel.torch_op(f"tiledsl_tests::example_{kernel.name}")) == names


def test_a_function_is_fixed_as_a_constant():
    outputs = {"c": lambda a, b: a.new_empty(a.shape[0], b.shape[1])}
    operation = linear.torch_op("tiledsl_tests::linear", outputs=outputs, constants={"activation": silu})
    a, b, bias = torch.randn(5, 8), torch.randn(8, 3), torch.randn(3)
    torch.testing.assert_close(operation(a, b, bias), torch.nn.functional.silu(a @ b + bias))


def test_a_write_that_the_schema_lacks_is_refused():
    @tile.kernel
    def hidden(x):
        for i in tile.grid(x.shape[0]):
            x.__setitem__(i, 1)

    x = torch.zeros(2)
    with pytest.raises(tile.Error, match="writes `x`, which its torch operation does not declare"):
        hidden.torch_op("tiledsl_tests::hidden")(x)
    assert not x.any()
    hidden.torch_op("tiledsl_tests::shown", example=["f32[N]"])(x)
    assert x.all()


@pytest.mark.parametrize(
    "name, options, message",
    [
        ("a b", {}, "has a name such as"),
        ("bad", {"backward": print}, "returns all it writes"),
        ("bad", {"outputs": {"y": lambda x: x}}, "no array parameter `y`"),
        ("bad", {"outputs": {"out": lambda z: z}}, "asks for `z`"),
        ("bad", {"constants": {"x": 1}}, "no constant `x`"),
    ],
)
def test_misuse_is_named(name, options, message):
    with pytest.raises(tile.Error, match=message):
        axpy.torch_op(name, **options)


@tile.kernel
def running_sum(source, target):
    """Only if the two are one array."""
    for _ in tile.grid(1):
        for t in range(1, source.shape[0]):
            target[t] = source[t - 1] + source[t]


@tile.kernel
def swap_and_add(first, second):
    for _ in tile.grid(1):
        for t in range(first.shape[0]):
            first[t] += 1
            second[t] += first[t]


def aliasing(run, both):
    def program(x, y, z):
        a, b, c, d, e, f = (x * 2 + number for number in range(6))
        run(a[:], a.view(-1))
        run(b.detach(), b)
        run(c, copy := c.clone())
        run(d + 0, d)
        run(e[:3], e[3:])
        both(f[1:], f.detach()[1:])
        both(x, twin := x.clone())
        run(y.clone(), y)
        run(z, z)
        return torch.stack([a, b, c, copy, d, e, f, twin])

    return program


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("direct", [False, True])
def test_compiling_neither_parts_aliases_nor_joins_clones(device, backend, direct):
    kernels = running_sum, swap_and_add
    compiled = aliasing(*(k if direct else k.torch_op(f"tiledsl_tests::{k.name}") for k in kernels))
    ours, theirs = ([torch.arange(1.0, 7, device=device) for _ in range(3)] for _ in range(2))
    found, wanted = torch.compile(compiled, fullgraph=True, backend=backend)(*ours), aliasing(*kernels)(*theirs)
    assert wanted[0].tolist() == [2, 6, 12, 20, 30, 42] and theirs[1].tolist() == [1, 3, 5, 7, 9, 11]
    assert found.tolist() == wanted.tolist() and all(map(torch.equal, ours, theirs))


def test_inputs_that_are_views_of_one_tensor_stay_one_array(device):
    x = torch.ones(4, device=device)
    torch.compile(lambda a, b: running_sum(a, b), fullgraph=True, backend="aot_eager")(x[:], x.view(-1))
    assert x.tolist() == [1, 2, 3, 4]
    compiled = torch.compile(lambda a, b: running_sum(a, b), fullgraph=True)
    compiled(x.clone(), x.clone())
    compiled(x[:], x.view(-1))
    assert x.tolist() == [1, 3, 6, 10]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_inputs_may_stop_sharing_a_storage_or_move_in_it(device, backend, dynamic):
    compiled = torch.compile(lambda x, out: axpy(x, 2.0, out), fullgraph=True, backend=backend, dynamic=dynamic)
    for buffer, read, written in (0, 0, 0), (0, 2, 2), (1, 0, 0), (0, 0, 1), (0, 2, 0), (1, 1, 2), (0, 1, 1):
        ours, theirs = ([torch.arange(12.0, device=device).view(3, 4) + n for n in (1, 20)] for _ in range(2))
        compiled(ours[buffer][read], ours[0][written])
        theirs[0][written] = 2 * theirs[buffer][read]
        assert [x.tolist() for x in ours] == [x.tolist() for x in theirs]


def write_views(x):
    axpy(x[0], 2.0, x[1])
    axpy(x[1, :2] + 1, 3.0, x[2:, 1])
    axpy(x[3] + 1, 0.5, x[:1].view(-1))
    return x[2] * 1


def write_views_and_keep_the_old(x):
    old = x.clone()
    return write_views(x) + old[1] * x[1]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("program", [write_views, write_views_and_keep_the_old])
@pytest.mark.parametrize(("mode", "layers"), [(torch.no_grad, (1, 2, 0)), (torch.inference_mode, (0, 2, 1))])
def test_a_view_of_an_input_is_written_wherever_that_input_starts(device, backend, dynamic, program, mode, layers):
    compiled = torch.compile(program, fullgraph=True, backend=backend, dynamic=dynamic)
    for layer in layers:
        ours, theirs = (torch.arange(60.0, device=device).view(3, 4, 5) for _ in range(2))
        with mode():
            assert compiled(ours[layer]).tolist() == program(theirs[layer]).tolist()
        assert ours.tolist() == theirs.tolist()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_layer_of_an_input_is_written_in_place(device, dynamic, monkeypatch):
    seen, call = [], tile.Kernel._vetted

    def watched(kernel, check):
        return lambda x, by, out, *rest: (seen.append(out.data_ptr()), call(kernel, check)(x, by, out, *rest))

    monkeypatch.setattr(tile.Kernel, "_vetted", watched)
    kernel, cache = tile.kernel(axpy.__wrapped__), torch.zeros(3, 5, device=device)
    torch.compile(lambda x, cache: kernel(x, 2.0, cache[2]), fullgraph=True, dynamic=dynamic)(cache[0] + 1, cache)
    assert seen == [cache[2].data_ptr()] and cache.sum(1).tolist() == [0, 0, 10]


@pytest.mark.parametrize(
    "view", [lambda w: w, lambda w: w[1:3], lambda w: w.view(2, 2)[1]], ids=["all", "slice", "row"]
)
def test_the_backward_pass_leaves_a_written_input_alone(device, view):
    def model(w, x):
        with torch.no_grad():
            running_sum(view(w), view(w))
        return w * w * x

    ours, theirs = (torch.nn.Parameter(torch.arange(1.0, 5, device=device)) for _ in range(2))
    for function, w in ((torch.compile(model, fullgraph=True), ours), (model, theirs)):
        function(w, torch.full((4,), 10.0, device=device)).sum().backward()
    assert ours.tolist() == theirs.tolist() != [1, 2, 3, 4] and ours.grad.tolist() == (20 * theirs).tolist()


@pytest.mark.parametrize("write", [in_place, axpy])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_tensor_with_a_gradient_is_not_written(device, write, compiled):
    def overwrite(x):
        write(torch.ones_like(x), 2.0, y := x * 3)
        return y

    function = torch.compile(overwrite, backend="aot_eager") if compiled else overwrite
    x = torch.ones(4, device=device, requires_grad=True)
    with pytest.raises((tile.Error, RuntimeError), match="`out` is written, but requires a gradient"):
        function(x)
    with torch.no_grad():
        assert function(x).tolist() == [2] * 4


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_tangents_are_not_dropped(device):
    x, forward_ad = torch.ones(4, device=device), torch.autograd.forward_ad
    with pytest.raises(tile.Error, match="forward-mode derivative is computed for `x`"):
        torch.func.jvp(lambda x: scaled(x, 2.0), (x,), (x,))
    with forward_ad.dual_level(), pytest.raises(tile.Error, match="forward-mode"):
        scaled(forward_ad.make_dual(x, x), 2.0)


@tile.kernel
def product(x, y, out):
    for n in tile.grid(tile.tiles(x.shape[0], 32)):
        out[n] = x[n] * y[n]


@pytest.mark.parametrize("direct", [False, True])
def test_a_second_derivative_is_right_or_refused(device, direct):
    def multiply(x, y):
        if not direct:
            return operation(x, y)
        product(x, y, out := torch.empty_like(x))
        return out + 0 * y

    operation = product.torch_op(
        "tiledsl_tests::product",
        outputs={"out": lambda x: torch.empty_like(x)},
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
        backward=lambda ctx, gradient: tuple(multiply(gradient, other) for other in ctx.saved_tensors[::-1]),
    )
    x = torch.arange(4.0, device=device).requires_grad_()
    for _ in range(3):
        (slope,) = torch.autograd.grad(operation(x, x).sum(), x, create_graph=True)
    assert torch.equal(slope, 2 * x)
    if direct:
        with pytest.raises(tile.Error, match="has no second derivative"):
            torch.autograd.grad(slope.sum() + x.sum(), x)
    else:
        assert torch.autograd.grad(slope.sum() + x.sum(), x)[0].tolist() == [3] * 4
