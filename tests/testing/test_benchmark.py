"""`bench`: without a GPU, against the fake driver, and on a GPU."""

import pytest

import tiledsl as tile
from tests.runtime.rehearsal import rehearse
from tiledsl.testing import bench, comparison


@tile.kernel
def double(x, y):
    for n in tile.grid(tile.tiles(x.shape[0], 1024)):
        y[n] = 2 * x[n]


def test_without_a_gpu_the_time_is_labelled_as_a_prediction(monkeypatch):
    monkeypatch.setattr(comparison, "has_gpu", lambda: False)
    result = bench(double, lambda x: 2 * x, "f32[N], f32[N]", sizes={"N": 1 << 28})
    assert result.passed and not result.measured and "PREDICTED" in str(result)
    assert (result.bytes, result.roofline.limit) == (2 * 4 << 28, "memory") and 0.5 < result.roofline_share < 1
    wrong = bench(double, lambda x: 3 * x, "f32[N], f32[N]")
    assert not wrong.passed and wrong.seconds is None and "nothing was timed" in str(wrong)


def test_against_the_fake_driver():
    rehearse("testing/on_the_fake_driver.py", plugin="tests.testing.fake_graphs")


@pytest.mark.gpu
@pytest.mark.parametrize("baseline", ["kernel", "torch"])
def test_on_a_gpu(baseline):
    if baseline == "torch":
        pytest.importorskip("torch")
    reference = double.with_options(warps=1) if baseline == "kernel" else lambda x: 2 * x
    result = bench(double, reference, "f32[N], f32[N]", sizes={"N": 1 << 22})
    assert result.passed and result.measured and result.reference_seconds, result
