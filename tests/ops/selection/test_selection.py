import math

import numpy as np
import pytest

import tiledsl as tile
from tests.ops.comparing import assert_same_outcome, draws, torch
from tests.ops.devices import on
from tiledsl import ops


def check_topk(x, k, dim=-1, largest=True, device="cpu"):
    values, indices = (each.narrow(dim, 0, k) for each in x.sort(dim=dim, descending=largest, stable=True))
    found = ops.topk(x.to(device), k, dim, largest)
    torch.testing.assert_close(found, (values, indices), rtol=0, atol=0, equal_nan=True, check_device=False)


@on("emulator")
@pytest.mark.parametrize(("length", "k", "dtype"), [(60, 4, torch.float32), (8300, 50, torch.bfloat16)])
def test_topk(device, length, k, dtype):
    check_topk(draws()(2, length).to(dtype), k, device=device)


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize(("length", "k"), [(1, 1), (7, 0), (100, 100), (513, 513), (8193, 3), (70000, 1500)])
def test_topk_with_ties_and_special_values(length, k, largest):
    choices = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40, 1, -1])
    x = choices[torch.randint(9, (4, length), generator=torch.Generator().manual_seed(0))]
    x[1], x[2], x[3] = math.nan, -math.inf, draws()(length)
    check_topk(x, k, largest=largest)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_topk_along_any_axis_with_its_gradient(dim):
    assert_same_outcome(lambda x: ops.topk(x, 3, dim), lambda x: tuple(x.topk(3, dim)), [draws()(3, 600, 4)])


def check_knn(queries, points, k, device="cpu"):
    distances = (queries.double()[:, None] - points.double()).norm(dim=-1)
    nearest, rows = (each[:, :k] for each in distances.sort(dim=1, stable=True))
    found = ops.knn(queries.to(device), points.to(device), k)
    torch.testing.assert_close(found, (nearest.float(), rows), equal_nan=True, check_device=False)


@on("emulator")
def test_knn(device):
    check_knn(*draws()(903, 16).bfloat16().split([3, 900]), 5, device)


@pytest.mark.parametrize(("points", "width", "k"), [(1, 1, 1), (9, 3, 9), (700, 150, 20), (5000, 4, 2)])
def test_knn_at_any_size(points, width, k):
    check_knn(*draws()(points + 5, width).split([5, points]), k)


@on("interpreter")
def test_knn_far_from_the_origin_and_with_ties(device):
    cloud = (draws()(404, 8) * 2).round() + 2.0**20
    cloud[100:140], cloud[7], cloud[3] = cloud[0], math.nan, math.nan
    check_knn(cloud[:4], cloud[4:], 6, device)


def chances(logits, temperature, top_k, top_p):
    best, order = (logits.double() / temperature).sort(descending=True, stable=True)
    probs = best[:top_k].softmax(0)
    probs = probs * (probs.cumsum(0) - probs < top_p)
    return torch.zeros(len(logits), dtype=torch.float64).index_put_((order[:top_k],), probs / probs.sum())


@on("interpreter")
@pytest.mark.parametrize(("top_k", "top_p"), [(None, 1.0), (None, 0.6), (4, 1.0), (5, 0.7)])
def test_samples_have_the_right_distribution(device, top_k, top_p):
    rows, logits = 20000 if device == "cuda" else 250, torch.full((17000 if top_k is None else 40,), -math.inf)
    logits[[0, 3, 17, 18, -3, -1]] = torch.tensor([0.5, 2.0, 1.0, -0.5, 2.5, 1.5])
    expected, given = chances(logits, 1.5, top_k, top_p) * rows, logits.to(device).expand(rows, -1)
    tokens = ops.sample(given, temperature=1.5, top_k=top_k, top_p=top_p, seed=torch.tensor([1], device=device))
    assert ((tokens.cpu().bincount(minlength=len(logits)) - expected).abs() <= 4 * expected.sqrt()).all()


@on("emulator")
@pytest.mark.parametrize("top_k", [None, 3])
def test_settings_for_each_row(device, top_k):
    logits = torch.tensor([1.0, 7, 7, -math.inf, 6.9]).repeat(7, 1)
    logits[1, 2], logits[2, 0], logits[3], logits[4, 0] = 7.1, math.nan, -math.inf, math.inf
    settings = {"temperature": [0.0, 1, 1, 1, 1, -1, 1], "top_p": [1, 0.01, 1, 1, 1, 1, 0]}
    settings = {name: torch.tensor(values, device=device) for name, values in settings.items()}
    assert ops.sample(logits.to(device), top_k=top_k, **settings).tolist() == [1, 2, -1, -1, -1, -1, -1]


def test_torchs_generator_gives_the_seed():
    def draw():
        return ops.sample(torch.zeros(8, 100), top_k=100).tolist()

    torch.manual_seed(0)
    first, second = draw(), draw()
    torch.manual_seed(0)
    assert draw() == first != second


ROW = np.ones((2, 5000), np.float32)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("k", lambda: ops.topk(ROW, 4097)),
        ("k", lambda: ops.topk(ROW, 3, 0)),
        ("dim", lambda: ops.topk(ROW, 1, 2)),
        ("input", lambda: ops.topk(ROW.astype(int), 1)),
        ("points", lambda: ops.knn(ROW, ROW.T, 1)),
        ("k", lambda: ops.knn(ROW, ROW, 3)),
        ("seed", lambda: ops.sample(ROW)),
        ("top_k", lambda: ops.sample(ROW, top_k=0)),
        ("top_p", lambda: ops.sample(ROW, top_p=0)),
        ("top_p", lambda: ops.sample(ROW, top_p=ROW[0])),
        ("temperature", lambda: ops.sample(ROW, temperature=math.nan)),
    ],
)
def test_wrong_arguments_are_named(name, call):
    with pytest.raises(tile.Error, match=f"`{name}` must"):
        call()


@on("interpreter", "emulator")
@pytest.mark.parametrize("scale", [1e-30, 1e-21, 1e19, 1e30])
def test_neighbours_whose_squared_distances_leave_float32(device, scale):
    points = torch.randn(150, 8, generator=torch.Generator().manual_seed(0)) * scale
    queries = torch.stack([points[77], points[140] * 0.9])
    expected = (queries.double()[:, None] - points.double()).norm(dim=-1).topk(3, largest=False)
    distances, indices = ops.knn(queries.to(device), points.to(device), 3)
    assert indices.tolist() == expected.indices.tolist()
    torch.testing.assert_close(distances.cpu().double(), expected.values, rtol=1e-6, atol=0)
