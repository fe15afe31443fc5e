"""Values that cancel or overflow, indices that break the rules, and torch's deterministic mode."""

import contextlib
import math

import pytest

import tiledsl as tile
from tests.ops.devices import on
from tiledsl import ops
from tiledsl.integrations.launching import intercepted
from tiledsl.ops.gemm import linear_cross_entropy
from tiledsl.ops.rows import segments, tiling

torch = pytest.importorskip("torch")
F = torch.nn.functional
BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def deterministic():
    """In this mode new tensors also hold NaN, which shows an unwritten result."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def leaves(device, *arrays):
    return [x.detach().to(device).requires_grad_() for x in arrays]


def error_of(found, exact):
    return ((found.detach().cpu().double() - exact).abs().max() / exact.abs().max()).item()


def assert_nearest(device, points, centers):
    labels = ops.kmeans_assign(points.to(device), centers.to(device)).cpu()
    squares = (points.double()[:, None] - centers.double()).square().sum(-1)
    assert (squares.gather(1, labels[:, None])[:, 0] <= squares.amin(1) * (1 + 1e-5)).all()


@on("interpreter", "emulator")
@pytest.mark.parametrize(("dtype", "dimensions", "far"), [(F32, 2, 70), (F64, 3, 1e9), (BF16, 8, 1e3), (F16, 260, 6e4)])
def test_kmeans_of_clusters_that_are_far_from_each_other(device, dtype, dimensions, far):
    def cities(count):
        places = 0.02 * torch.randn(count, dimensions, dtype=F64)
        places[:, 0] += far * torch.randint(-1, 2, (count,))
        return places.to(dtype)

    assert_nearest(device, cities(70), cities(140))


@on("interpreter")
@pytest.mark.parametrize("offset", [0, 1, 30, 1e3, 1e6, 1e20])
def test_kmeans_at_each_offset(device, offset):
    assert_nearest(device, *(torch.randn(count, 5) * max(offset / 1e5, 1) + offset for count in (1500, 70)))


@on("interpreter", "emulator")
@pytest.mark.parametrize("scale", [1e-35, 1e-21, 1e19, 5e37])
def test_kmeans_where_squares_underflow_or_overflow(device, scale):
    points, centers = (torch.randn(count, 5) * scale for count in (40, 20))
    expected = torch.cdist(points.double(), centers.double()).argmin(1)
    assert ops.kmeans_assign(points.to(device), centers.to(device)).tolist() == expected.tolist()


@on("interpreter")
def test_kmeans_takes_the_first_of_equal_centers_and_never_an_infinite_one(device):
    centers = torch.tensor([[math.inf, 0], [5e4, 1], [5e4, 1.5], [5e4, 1]], device=device)
    assert ops.kmeans_assign(centers[1:], centers).tolist() == [1, 2, 1]
    assert ops.kmeans_assign(centers[1:], centers[1:]).tolist() == [0, 1, 0]


@pytest.mark.parametrize(("spread", "queued"), [(None, [0, 0]), (0.01, [200, 0])])
def test_kmeans_keeps_ordinary_data_on_the_tensor_cores(spread, queued):
    centers, noise, lengths = torch.randn(200, 128), torch.randn(200, 128), []

    def note(kernel, *args):
        kernel(*args)
        lengths.extend(args[3].tolist() if kernel.name == "kmeans_nearest_exact" else [])

    with intercepted(
        lambda kernel, *args, **constants: kernel(*args, **constants) if constants else note(kernel, *args)
    ):
        ops.kmeans_assign((centers + spread * noise if spread else noise).to(BF16), centers.to(BF16))
    assert lengths == queued


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["gpu"], indirect=True)
@pytest.mark.parametrize(("dtype", "dimensions"), [(BF16, 128), (F16, 300), (F32, 16)])
def test_kmeans_with_long_queues_on_a_gpu(device, dtype, dimensions):
    points, centers = (torch.randn(count, dimensions, device=device) for count in (50000, 300))
    for x in points, centers:
        x[:, 0] = 3000 * torch.randint(2, x.shape[:1], device=device)
    points, centers = points.to(dtype), centers.to(dtype)
    distances = torch.cdist(points.double(), centers.double())
    for _ in range(3):
        chosen = distances.gather(1, ops.kmeans_assign(points, centers)[:, None])[:, 0]
        assert (chosen <= distances.amin(1) * (1 + 1e-5)).all()


@on("interpreter")
@pytest.mark.parametrize(("dtype", "length"), [(F32, 100), (F32, 777), (F64, 777), (F16, 30001), (BF16, 777)])
def test_layer_norm_of_constant_rows_is_zero(device, dtype, length):
    x = (torch.rand(4, 1, dtype=F64) * (1e15 if dtype == F64 else 6e4)).to(device, dtype).repeat(1, length)
    assert ops.layer_norm(x, length).abs().max() < 1e-5


@on("interpreter", "emulator")
def test_layer_norm_of_a_long_row_whose_first_chunk_misleads(device, monkeypatch):
    monkeypatch.setattr(tiling, "LONGEST_ROW", 64)
    monkeypatch.setattr(tiling, "TILE", 32)
    x = torch.randn(1, 8000)
    x[:, :32] += 1000
    assert error_of(ops.layer_norm(x.to(device), 8000), F.layer_norm(x.double(), (8000,))) < 1e-6


@on("interpreter", "emulator")
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize(("length", "dtype"), [(100, F32), (20000, F32), (40000, F32), (40000, BF16), (140000, F32)])
def test_norms_of_rows_whose_squares_overflow(device, name, length, dtype):
    (x,) = leaves(device, (torch.randn(3, length) * torch.tensor([[1], [1e19], [1e33]])).to(dtype))
    exact, slope = x.detach().cpu().double().requires_grad_(), torch.randn(3, length).to(dtype)
    found, expected = getattr(ops, name)(x, (length,), eps=1e-5), getattr(F, name)(exact, (length,), eps=1e-5)
    assert error_of(found, expected) < (step := max(torch.finfo(dtype).eps, 1e-6))
    found.backward(slope.to(device)), expected.backward(slope.double())
    assert all(error_of(*rows) < step for rows in zip(x.grad, exact.grad, strict=True))


@on("emulator")
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_huge_logits(device, dtype):
    x, target = torch.randn(4, 40), torch.tensor([3, 30, 5, 6])
    x[0], x[1, :20], x[2], x[3] = torch.finfo(dtype).min, -math.inf, 1e30 * x[2], 1e9
    x, step = x.to(dtype), 2 * torch.finfo(dtype).eps
    torch.testing.assert_close(ops.softmax(x.to(device)).cpu(), x.softmax(-1), rtol=4 * step, atol=0)
    losses = ops.cross_entropy(x.to(device), target.to(device), reduction="none")
    torch.testing.assert_close(losses.cpu(), F.cross_entropy(x, target, reduction="none"), rtol=step, atol=0)


@on("interpreter")
def test_relu_stops_an_infinite_gradient(device):
    (x,) = leaves(device, torch.tensor([[-1.0], [4.0]]))
    ops.linear(x, torch.ones(1, 1, device=device), activation="relu").sqrt().sum().backward()
    assert x.grad.tolist() == [[0], [0.25]]


@on("interpreter")
def test_swiglu_of_a_gate_that_is_shut_hard(device):
    gate, up = leaves(device, torch.tensor([torch.finfo(F32).min]), torch.ones(1))
    (4 * ops.swiglu(gate, up)).sum().backward()
    assert gate.grad == up.grad == 0


@on("interpreter", "emulator")
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_the_fused_loss_of_chunks_whose_gradients_cancel(device, monkeypatch, dtype):
    monkeypatch.setattr(linear_cross_entropy, "_CHUNK_ROWS", 128)
    x, target = (torch.randn(512, 16) + 8).to(dtype), torch.arange(512) // 256
    (weight,), (exact,) = leaves(device, torch.zeros(2, 16, dtype=dtype)), leaves("cpu", torch.zeros(2, 16, dtype=F64))
    ops.linear_cross_entropy(x.to(device), weight, target.to(device)).backward()
    F.cross_entropy(x.double() @ exact.T, target).backward()
    assert error_of(weight.grad, exact.grad) < torch.finfo(dtype).eps


@on("interpreter", "emulator")
@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("bits", [1, 4, 8])
def test_quantizing_the_ends_of_the_range(device, dtype, bits):
    limits, ramp = torch.finfo(dtype), torch.linspace(-1, 1, 128, dtype=F64)
    tops = torch.tensor([limits.max, limits.tiny, limits.tiny / 3, limits.tiny / 20], dtype=F64)
    weight = (tops[:, None] * ramp).to(dtype)
    packed = ops.quantize(weight.to(device), bits)
    found, steps = ops.dequantize(packed).cpu().double(), packed.scales[0].cpu().double().abs()
    errors = (found - weight.double()).abs().amax(1)
    assert (
        errors <= torch.tensor([1.01, 0.51, 0.51, 0.51]) * steps + tops * limits.eps + limits.tiny * limits.eps
    ).all()


@on("interpreter")
@pytest.mark.parametrize("has_scales", [False, True])
def test_quantizing_does_not_hide_nan_or_infinity(device, has_scales):
    weight = torch.ones(3, 8, dtype=F16, device=device)
    weight[0, 0], weight[1, 1] = math.nan, math.inf
    found = ops.dequantize(ops.quantize(weight, scales=weight[:, 2:3] if has_scales else None))
    assert found[:2].isnan().all() and (found[2] == 1).all()


BAD_OFFSETS = [[4, 2, 6], [-1, 2, 6], [1, 2, 7], [1, 2**32 + 2, 6], [-(2**63), 2**63 - 1, 6]]
BAD_SCATTERS = {(0, 1, 1, 3, 5, 4): [2], (0, -1, 2, 3, 6, 2**32 + 5): [1, 4, 5]}


def operands(device):
    return leaves(device, torch.ones(6, 16, dtype=BF16), torch.ones(3, 16, 8, dtype=BF16))


@pytest.mark.parametrize("options", [{}, {"backend": "emulator", "debug": True}], ids=str)
def test_bad_offsets_and_scatters_are_errors_where_asserts_are_checked(options):
    with ops.options(**options):
        for offs in BAD_OFFSETS:
            with pytest.raises(tile.Error, match="`offs` must not decrease"):
                ops.grouped_matmul(*operands("cpu"), torch.tensor(offs))
        for scatter in BAD_SCATTERS:
            with pytest.raises(tile.Error, match="`scatter` must be a permutation"):
                ops.grouped_matmul(*operands("cpu"), torch.tensor([1, 2, 6]), scatter=torch.tensor(scatter))


@on("emulator")
@pytest.mark.parametrize("names", [(), ("gather", "scatter")], ids=str)
def test_bad_offsets_otherwise_give_nan(device, names):
    for offs in [[1, -(2**63), 6]] if names else BAD_OFFSETS:
        arrays, ids = operands(device), dict.fromkeys(names, torch.arange(6, device=device))
        out = ops.grouped_matmul(*arrays, torch.tensor(offs, device=device), **ids)
        assert all(x.isnan().all() for x in (out, *torch.autograd.grad(out, arrays, torch.ones_like(out))))


@on("emulator")
@pytest.mark.parametrize("scatter", BAD_SCATTERS, ids=str)
def test_rows_that_scatter_does_not_name_otherwise_give_nan(device, scatter):
    offs, ids = (torch.tensor(x, device=device) for x in ([1, 2, 6], scatter))
    wanted = torch.full((6, 8), 16, dtype=BF16).index_fill(0, torch.tensor(BAD_SCATTERS[scatter]), math.nan)
    torch.testing.assert_close(ops.grouped_matmul(*operands(device), offs, scatter=ids).cpu(), wanted, equal_nan=True)


@on("interpreter", "emulator")
@pytest.mark.parametrize("names", [(), ("gather", "scatter")], ids=str)
def test_rows_after_the_last_group_are_zero_in_both_directions(device, deterministic, names):
    a, b = operands(device)
    ids = dict.fromkeys(names, torch.arange(6, device=device))
    out = ops.grouped_matmul(a, b, torch.tensor([1, 1, 4], device=device), **ids)
    out.backward(torch.ones_like(out))
    for found, wanted in (out, [16] * 4 + [0] * 2), (a.grad, [8] * 4 + [0] * 2), (b.grad, [1, 0, 3]):
        assert (found.flatten(1).T.cpu() == torch.tensor(wanted)).all()


@on("interpreter", "emulator")
@pytest.mark.parametrize("tokens", [0, 1, 150])
def test_the_deterministic_gradient_of_an_embedding(device, deterministic, monkeypatch, tokens):
    monkeypatch.setattr(segments, "_RUN", 32)
    ids, slopes = torch.randint(-2, 14, (tokens,)), torch.randint(-3, 4, (tokens, 24)).to(BF16)
    ids[::3], ids[5:6] = 7, 2**62
    (table,) = leaves(device, torch.ones(12, 24, dtype=BF16))
    ops.embedding(ids.to(device), table, padding_idx=3).backward(slopes.to(device))
    counted = (ids >= 0) & (ids < 12) & (ids != 3)
    assert torch.equal(
        table.grad.cpu(), torch.zeros(12, 24).index_add(0, ids[counted], slopes[counted].float()).to(BF16)
    )


@on("interpreter")
@pytest.mark.parametrize("name", ["embedding", "grouped_matmul"])
def test_deterministic_gradients_do_not_depend_on_the_order_of_iterations(device, deterministic, name):
    count = 40000 if device == "cuda" else 1100
    ids, slopes, weights = torch.randint(9, (count,)) ** 3, torch.randn(count, 300), torch.randn(1, 300, 300)
    terms = slopes.double() if name == "embedding" else slopes.double() @ weights[0].double().T
    exact = torch.zeros(600, 300, dtype=F64).index_add(0, ids, terms)
    ids, slopes, weights, offs = (x.to(device) for x in (ids, slopes, weights, torch.tensor([count])))
    (table,), found = leaves(device, torch.ones(600, 300)), []
    for seed in range(4):
        with contextlib.nullcontext() if device == "cuda" else ops.options(seed=seed):
            is_lookup = name == "embedding"
            out = ops.embedding(ids, table) if is_lookup else ops.grouped_matmul(table, weights, offs, gather=ids)
            found += torch.autograd.grad(out, table, slopes)
    assert error_of(found[0], exact) < 1e-5 and all(torch.equal(found[0], other) for other in found)
