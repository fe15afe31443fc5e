"""Launches at sizes that were never seen. Each test first gives their class a launcher for dynamic shapes."""

import pytest

import tiledsl as tile
from examples.matmul import matmul
from tests.jit.test_launcher import reads  # noqa: F401
from tests.runtime.posing import gpu_device
from tiledsl.runtime import driver

torch = pytest.importorskip("torch", reason="torch is not installed")
pytestmark = pytest.mark.gpu


@tile.kernel
def scale(x, out, by=2.0):
    assert x.shape == out.shape and x.shape[0] != 1020
    for m, n in tile.grid(tile.tiles(x.shape[0], 256), tile.tiles(x.shape[1], 8)):
        out[m, n] = x[m, n] * by


@pytest.fixture
def numbers(request, monkeypatch):
    device = gpu_device(request, monkeypatch)
    with driver.gpu(0).current():
        yield lambda *shape, dtype=torch.float32: torch.randint(-3, 4, shape, device=device).to(dtype)


@pytest.fixture
def taught(numbers):
    kernel = scale.with_options()
    for rows in 1009, 1010:
        kernel(numbers(rows, 8), numbers(rows, 8))
    return kernel


def test_new_sizes_skip_the_general_path(taught, numbers, reads):  # noqa: F811
    for rows in 1011, 1024, 1017:
        x, out = numbers(rows, 8), numbers(rows + 1, 8)
        guard = out[-1].clone()
        taught(x, out[:-1])
        assert torch.equal(out[:-1], 2 * x) and torch.equal(out[-1], guard) and out._version == 1
    assert not reads


def test_a_size_that_keeps_coming_gets_its_own_launcher(taught, numbers, reads):  # noqa: F811
    x, out = numbers(1011, 8), numbers(1011, 8)
    for _ in range(20):
        taught(x, out)
    assert len(reads) == 2 and torch.equal(out, 2 * x)


@pytest.mark.parametrize(
    "view",
    [
        lambda make: make(1012, 9)[:, :8],
        lambda make: make(1012, 16)[:, ::2],
        lambda make: make(8, 1012).T,
        lambda make: make(1012 * 8 + 1)[1:].view(1012, 8),
        lambda make: make(1, 8).expand(1012, 8),
        lambda make: make(1012, 8, dtype=torch.float16),
        lambda make: make(1012, 24)[:, 8:16],
    ],
)
def test_other_layouts_are_right(taught, numbers, view):
    x, out = view(numbers), numbers(1012, 8)
    taught(x, out)
    assert torch.equal(out, 2 * x.float())


def test_a_launcher_for_even_rows_declines_odd_ones(numbers):
    kernel = scale.with_options()
    for rows in 1009, 1010, 1011:
        kernel(numbers(rows, 70), numbers(rows, 70))
    for x in numbers(1012, 70), numbers(1013, 69), numbers(1014, 70)[:, :69], numbers(1015, 71)[:, :70]:
        kernel(x, out := numbers(len(x), 70)[:, : x.shape[1]])
        assert torch.equal(out, 2 * x)


def test_calls_that_the_general_path_refuses_are_refused(taught, numbers):
    x, freed = numbers(1014, 8), numbers(1013, 8)
    freed.untyped_storage().resize_(0)
    for match, arrays in [
        ("assertion", (numbers(1012, 8), numbers(1013, 8))),
        ("assertion", (numbers(1020, 8), numbers(1020, 8))),
        ("overlaps", (x[:-1], x[1:])),
        ("overlaps itself", (x, numbers(1, 8).expand(1014, 8))),
        ("no memory", (freed, numbers(1013, 8))),
        ("requires a gradient", (x, numbers(1014, 8).requires_grad_())),
        ("negated", (x._neg_view(), numbers(1014, 8))),
    ]:
        with pytest.raises(tile.Error, match=match):
            taught(*arrays)


@pytest.mark.parametrize("options", [{}, {"split": 17}])
def test_tensor_maps_and_workspaces_follow_the_sizes(numbers, reads, options):  # noqa: F811
    kernel, b = matmul.with_options(**options), numbers(16, 24, dtype=torch.float16)
    for rows in 253, 254, 256, 255:
        a, c = numbers(rows, 16, dtype=torch.float16), numbers(rows + 1, 24)
        guard = c[-1].clone()
        kernel(a, b, c[:-1], BM=128, BN=32, BK=16)
        assert torch.equal(c[:-1], a.float() @ b.float()) and torch.equal(c[-1], guard)
    assert len(reads) == 2
