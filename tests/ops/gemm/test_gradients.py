"""The GEMM operations and their gradients against torch's, which work in float64."""

import math

import pytest

from tests.ops.devices import on
from tiledsl import ops
from tiledsl.integrations.launching import intercepted
from tiledsl.ops.gemm import linear_cross_entropy

torch = pytest.importorskip("torch")
F = torch.nn.functional

ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}
BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normal(*shape, dtype=BF16):
    return torch.randn(shape, dtype=F64).to(dtype)


def assert_near(found, exact, dtype):
    """Within a few roundings to `dtype` of each element, or of a typical one where terms have cancelled."""
    step = torch.finfo(dtype).eps * (3 if dtype.itemsize == 2 else 64)
    typical = exact.square().mean().sqrt().nan_to_num().item()
    torch.testing.assert_close(found.cpu().double(), exact, rtol=step, atol=step * typical, equal_nan=True)


def check(ours, theirs, device, *arguments):
    given = [x.detach().to(device).requires_grad_(x.is_floating_point()) for x in arguments]
    exact = [x.detach().double().requires_grad_() if x.is_floating_point() else x for x in arguments]
    out, wanted, dtype = ours(*given), theirs(*exact), arguments[0].dtype
    assert_near(out.detach(), wanted.detach(), dtype)
    slope = normal(*out.shape, dtype=dtype)
    out.backward(slope.to(device, out.dtype))
    wanted.backward(slope.double())
    for found, right in zip(given, exact, strict=True):
        if right.requires_grad:
            assert_near(found.grad, right.grad, dtype)


def kernels_of(function, *args, **kwargs):
    names = []
    with intercepted(lambda kernel, *args, **constants: names.append(kernel.name)):
        function(*args, **kwargs)
    return names


SHAPES = [
    *(((5,), other) for other in [(5,), (5, 4), (2, 5, 4)]),
    *(((2, 3, 5), other) for other in [(5,), (5, 4), (2, 5, 4), (3, 1, 5, 4)]),
    *[((3, 5), (5,)), ((3, 5), (2, 5, 4)), ((0, 5), (5, 4)), ((3, 0), (0, 4)), ((0, 3, 5), (1, 5, 4))],
]


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_matmul_broadcasts_as_torch_does(shapes):
    check(ops.matmul, torch.matmul, "cpu", *(normal(*shape, dtype=F64) for shape in shapes))


@on("interpreter")
@pytest.mark.parametrize(("turn_a", "turn_b"), [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize("sizes", [(136, 264, 72), (131, 67, 201)], ids=["aligned", "odd"])
def test_matmul_of_each_layout(device, turn_a, turn_b, sizes):
    m, n, k = sizes
    a, b = normal(k, m).T if turn_a else normal(m, k), normal(n, k).T if turn_b else normal(k, n)
    check(ops.matmul, torch.matmul, device, a, b)


@on("emulator")
@pytest.mark.parametrize(
    ("a", "b", "dtype"), [((2, 1, 3, 16), (3, 16, 8), F16), ((9, 7), (7, 5), F32), ((1, 7), (7, 5), F64)], ids=str
)
def test_matmul_of_other_dtypes(device, a, b, dtype):
    check(ops.matmul, torch.matmul, device, normal(*a, dtype=dtype), normal(*b, dtype=dtype))


@on("emulator")
def test_a_long_inner_axis_is_split(device):
    a, b, bias = normal(8, 5000), normal(5000, 24) / 64, normal(24)
    plans = []
    with intercepted(lambda kernel, *args, **constants: plans.append(kernel.compile(*args, **constants).plan)):
        ops.matmul(a, b, bias=bias, activation="silu")
    assert [plan.structure.split > 1 for plan in plans] == [True]
    ours = lambda a, b, bias: ops.matmul(a, b, bias=bias, activation="silu")  # noqa: E731
    check(ours, lambda a, b, bias: F.silu(a @ b + bias), device, a, b, bias)


def test_only_operands_that_are_misaligned_and_reused_are_copied():
    assert kernels_of(ops.matmul, normal(65, 65), normal(65, 65)) == ["strided_copy", "strided_copy", "gemm"]
    assert kernels_of(ops.matmul, normal(1, 65), normal(65, 65)) == ["gemm"]
    assert kernels_of(ops.matmul, normal(72, 72), normal(3, 72, 72).mT) == ["gemm"]


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("bias", [(4,), (2, 150, 4), (150, 1), ()], ids=str)
def test_linear_with_each_activation_and_bias(activation, bias):
    arguments = (normal(*shape, dtype=F64) for shape in [(2, 150, 5), (4, 5), bias])
    check(
        lambda x, w, b: ops.linear(x, w, b, activation=activation),
        lambda x, w, b: ACTIVATIONS[activation](x @ w.T + b),
        "cpu",
        *arguments,
    )


@on("interpreter")
@pytest.mark.parametrize(("rows", "activation"), [(150, "silu"), (2, "gelu_tanh")])
def test_gated_mlp(device, rows, activation):
    check(
        lambda x, gate, up: ops.gated_mlp(x, gate.T, up.T, activation=activation),
        lambda x, gate, up: ACTIVATIONS[activation](x @ gate.T) * (x @ up.T),
        device,
        *(normal(2, rows, 72), normal(136, 72) / 8, normal(136, 72)),
    )


def test_a_weights_gradient_has_its_layout():
    x, weight = normal(3, 8), normal(5, 8).requires_grad_()
    (gradient,) = torch.autograd.grad(ops.linear(x, weight).sum(), weight)
    assert gradient.is_contiguous()


@on("interpreter")
@pytest.mark.parametrize("rows", [3, 150])
@pytest.mark.parametrize("scaling", ["tensor", "row", "mixed", "block"])
def test_scaled_matmul(device, rows, scaling):
    a, b, bias = normal(rows, 300, dtype=torch.float8_e4m3fn), normal(300, 136, dtype=torch.float8_e5m2), normal(136)
    shapes = {
        "tensor": ((), (1, 1)),
        "row": ((rows, 1), (1, 136)),
        "mixed": ((rows, 1), (1,)),
        "block": ((rows, 3), (3, 2)),
    }
    scale_a, scale_b = (torch.rand(shape) + 0.5 for shape in shapes[scaling])
    arguments = (x.to(device) for x in (a, b, scale_a, scale_b, bias))
    found = ops.scaled_matmul(*arguments, use_fast_accum=scaling == "mixed")
    if scaling == "block":
        scale_a = scale_a.repeat_interleave(128, 1)[:, :300]
        scale_b = torch.kron(scale_b, torch.ones(128, 128))[:300, :136]
    assert found.dtype == BF16
    assert_near(found, (a.double() * scale_a) @ (b.double() * scale_b) + bias, BF16)


def test_scaled_matmul_of_one_row_and_one_column():
    a, b, scales = normal(1, 9, dtype=torch.float8_e4m3fn), normal(9, 5, dtype=torch.float8_e4m3fn), torch.rand(1, 5)
    exact = a.double() @ b.double() * scales * 2
    assert_near(ops.scaled_matmul(a, b, torch.tensor([[2.0]]), scales, out_dtype=F32), exact, F32)
    assert_near(ops.scaled_matmul(b.T, a.T, scales.T, torch.tensor(2.0), out_dtype=F32), exact.T, F32)


@on("interpreter")
@pytest.mark.parametrize("bits", range(1, 9))
def test_quantizing_keeps_weights_that_lie_on_levels(device, bits):
    scales = 2.0 ** torch.randint(-6, 0, (40, 3)).to(BF16)
    levels = torch.randint(2**bits, (40, 300)) - (2 ** (bits - 1) if bits > 1 else 0.5)
    weight = (levels * scales.repeat_interleave(128, 1)[:, :300]).to(device, BF16)
    packed = ops.quantize(weight, bits, scales=scales.to(device))
    assert packed.words.nbytes == 40 * 384 * bits // 8
    assert torch.equal(ops.dequantize(packed), weight)
    x = normal(5, 300)
    assert_near(ops.quantized_linear(x.to(device), packed), x.double() @ weight.cpu().double().T, BF16)


@on("emulator")
@pytest.mark.parametrize("bits", [1, 3])
def test_quantizing_rounds_to_the_nearest_level(device, bits):
    weight = normal(5, 140, dtype=F16)
    weight[0], weight[1], weight[2] = 0, weight[1].abs(), -weight[2].abs()
    packed = ops.quantize(weight.to(device), bits)
    found, steps = ops.dequantize(packed).cpu().double(), packed.scales.T.cpu().double().abs()
    for group, (ours, exact) in enumerate(zip(found.split(128, 1), weight.double().split(128, 1), strict=True)):
        if bits == 1:
            assert_near(ours, exact.sign() * exact.abs().mean(1, keepdim=True), F16)
        else:
            assert (steps[:, group] <= exact.abs().amax(1) / 2.99).all()
            assert ((ours - exact).abs().amax(1) <= 0.505 * steps[:, group]).all()


@on("interpreter")
@pytest.mark.parametrize("rows", [1, 50, 150])
def test_quantized_linear(device, rows):
    packed = ops.quantize(normal(136, 200).to(device))
    weight = ops.dequantize(packed).cpu().double()
    check(
        lambda x, bias: ops.quantized_linear(x, packed, bias),
        lambda x, bias: x @ weight.T + bias,
        device,
        *(normal(2, rows, 200), normal(136)),
    )


def by_groups(a, b, offs, gather=None, scatter=None):
    rows = a if gather is None else a[gather]
    weights = torch.cat([b, b.new_zeros(1, *b.shape[1:])])[torch.bucketize(torch.arange(len(rows)), offs, right=True)]
    out = (rows[:, None] @ weights)[:, 0]
    return out if scatter is None else out[scatter.argsort()]


@on("interpreter")
@pytest.mark.parametrize("names", [(), ("gather",), ("scatter",), ("gather", "scatter")], ids=str)
@pytest.mark.parametrize("counts", [(0, 290, 1, 0, 7), (3, 2, 0, 9, 1)], ids=["many", "few"])
def test_grouped_matmul(device, names, counts):
    rows = sum(counts) + 2
    ids = {"gather": torch.randint(20, (rows,)), "scatter": torch.randperm(rows, dtype=torch.int32)}
    a, b = normal(20 if "gather" in names else rows, 72), normal(5, 80, 72).mT if len(names) % 2 else normal(5, 72, 80)

    def ours(a, b, offs, *given):
        return ops.grouped_matmul(a, b, offs, **dict(zip(names, given, strict=True)))

    def theirs(a, b, offs, *given):
        return by_groups(a, b, offs, **dict(zip(names, given, strict=True)))

    check(ours, theirs, device, a, b, torch.tensor(counts).cumsum(0), *(ids[name] for name in names))


@pytest.mark.parametrize(("rows", "offs"), [(0, [0, 0]), (3, []), (3, [1, 3])])
def test_grouped_matmul_without_rows_or_groups_or_a_rest(rows, offs):
    a, b = normal(rows, 4, dtype=F32), normal(len(offs), 4, 5, dtype=F32)
    check(ops.grouped_matmul, by_groups, "cpu", a, b, torch.tensor(offs, dtype=torch.int32))


@on("emulator")
def test_tall_tiles_of_groups(device):
    a, b, offs, heights = normal(280, 72), normal(2, 72, 248), torch.tensor([139, 280]), []
    given = [x.to(device) for x in (a, b, offs)]
    with intercepted(lambda kernel, *args, **named: heights.append(kernel.compile(*args, **named).constants["BM"])):
        ops.grouped_matmul(*given)
    assert heights == [144, 144] or (device == "cuda" and torch.cuda.get_device_capability() != (9, 0))
    assert_near(ops.grouped_matmul(*given), by_groups(a.double(), b.double(), offs), BF16)


def test_rows_after_the_last_group_are_never_multiplied():
    a = torch.tensor([[1.0], [math.nan]])
    assert ops.grouped_matmul(a, torch.ones(1, 1, 1), torch.tensor([1])).tolist() == [[1], [0]]


def plain_loss(x, weight, target, **settings):
    losses = F.cross_entropy((x @ weight.T).flatten(0, -2), target.flatten(), **settings)
    return losses.reshape(target.shape) if losses.ndim else losses


@on("interpreter")
@pytest.mark.parametrize(("reduction", "dtype"), [("mean", BF16), ("mean", F16), ("sum", F32), ("none", F32)])
def test_fused_loss(device, monkeypatch, reduction, dtype):
    monkeypatch.setattr(linear_cross_entropy, "_CHUNK_ROWS", 72)
    target = torch.randint(301, (2, 80)).index_fill(1, torch.tensor([0, 75]), 7)
    ours, theirs = (
        lambda *arrays, loss=loss: loss(*arrays, ignore_index=7, reduction=reduction)
        for loss in (ops.linear_cross_entropy, plain_loss)
    )
    check(ours, theirs, device, normal(2, 80, 40, dtype=dtype), normal(301, 40, dtype=dtype) / 8, target)


def test_fused_loss_of_a_frozen_weight_differentiated_twice():
    x, weight, target = normal(6, 4, dtype=F64).requires_grad_(), normal(9, 4, dtype=F64), torch.arange(6)
    (exact,) = torch.autograd.grad(plain_loss(x, weight, target), x)
    loss = ops.linear_cross_entropy(x, weight, target)
    gradients = [torch.autograd.grad(loss * factor, x, retain_graph=True)[0] for factor in (3, 5)]
    torch.testing.assert_close(gradients, [3 * exact, 5 * exact])


@pytest.mark.parametrize("target", [[], [-100, -100]])
def test_fused_loss_of_no_counted_rows(target):
    x, weight = normal(len(target), 4, dtype=F32), normal(9, 4, dtype=F32)
    check(ops.linear_cross_entropy, plain_loss, "cpu", x, weight, torch.tensor(target, dtype=torch.int64))


def test_fused_loss_of_a_class_that_does_not_exist():
    losses = ops.linear_cross_entropy(normal(2, 4), normal(9, 4), torch.tensor([9, 8]), reduction="none")
    assert losses.isnan().tolist() == [True, False]


@on("interpreter")
@pytest.mark.parametrize(("dimensions", "dtype"), [(128, BF16), (3, F16), (300, BF16), (20, F32)])
def test_kmeans_assign(device, dimensions, dtype):
    points, centers = (torch.randint(-3, 4, (*count, dimensions)).to(dtype) for count in [(2, 150), (270,)])
    squares = (points.double()[..., None, :] - centers.double()).square().sum(-1)
    assert torch.equal(ops.kmeans_assign(points.to(device), centers.to(device)).cpu(), squares.argmin(-1))


def test_kmeans_assign_takes_nan_as_argmin_does_and_stays_in_range():
    points, centers = normal(3, 4), normal(300, 4)
    centers[[140, 290], 0], points[1, 0], points[2, 0] = math.nan, math.nan, math.inf
    assert ops.kmeans_assign(points, centers)[:2].tolist() == [140, 0]
    assert ops.kmeans_assign(points, centers[:5])[2] < 5
