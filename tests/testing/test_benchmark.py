"""`bench`: without a GPU, against the fake driver, and on a GPU."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tiledsl as tile
from tiledsl.testing import bench, comparison

HERE = Path(__file__).parent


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


@pytest.mark.skipif(not shutil.which("cc"), reason="the fake driver needs a C compiler")
def test_against_the_fake_driver():
    plugins = ["-p", "tests.testing.fake_graphs", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", "-q", *plugins, str(HERE / "on_the_fake_driver.py")]
    child = subprocess.run(command, cwd=HERE.parents[1], capture_output=True, text=True)
    assert child.returncode == 0 and " passed" in child.stdout, child.stdout + child.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("peer", ["kernel", "torch"])
def test_on_a_gpu(peer):
    if peer == "torch":
        pytest.importorskip("torch")
    reference = double.with_options(warps=1) if peer == "kernel" else lambda x: 2 * x
    result = bench(double, reference, "f32[N], f32[N]", sizes={"N": 1 << 22})
    assert result.passed and result.measured and result.reference_seconds, result
