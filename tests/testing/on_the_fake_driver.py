"""`compare` and `bench` on a GPU. `test_benchmark.py` runs these against the fake driver, in a process of their own."""

import json

import pytest

import tiledsl as tile
from tests.testing.fake_graphs import MILLISECONDS
from tiledsl.runtime import timing
from tiledsl.testing import bench, compare, comparison

TEXT = """tile 1
kernel double(x: f32[N], y: f32[N]) {
  pipeline queue[2](x: f32[256])
  role only(warps=1) {
    grid n in tiles(N, 256) {
      copy_async(x[n], acquire(queue).x)
      commit(queue)
      store(y[n], read(wait(queue).x) * 2.0)
      release(queue)
    }
  }
}"""
SERIAL = "tile 1\nkernel plain(a: f32[L], b: f32[L]) {\ngrid n in tiles(L, 128) {\nstore(b[n], load(a[n]) * 2.0)\n}\n}"


@pytest.fixture
def fake(request, monkeypatch):
    monkeypatch.setitem(comparison.BUDGETS, "gpu", 100)
    monkeypatch.setattr(timing, "REST_SECONDS", 0)
    fake = request.config.fake_driver
    fake.graphs.clear()
    yield fake
    assert not fake.live and not fake.thread.contexts


def test_a_comparison_runs_on_the_gpu_and_with_jitter(fake):
    result = compare(tile.parse(TEXT), lambda x: 2 * x, random_cases=0)
    assert result.passed and result.backend == "gpu"
    assert {"nanosleep" in text for _, text in fake.images.values()} == {False, True}


def test_both_are_timed_as_graphs_of_equally_many_calls_on_rotating_arrays(fake):
    result = bench(tile.parse(SERIAL.replace("128", "256")), tile.parse(SERIAL), sizes={"L": 512})
    assert (result.measured, result.device) == (True, "Fake GPU")
    assert (result.seconds, result.reference_seconds) == pytest.approx((2e-3 * MILLISECONDS, 4e-3 * MILLISECONDS))
    assert result.roofline_share == pytest.approx(2 * 512 * 4 / (2 * 2e9 * 1024 / 8) / result.seconds)
    _, own, baseline = fake.graphs
    assert len(own) == len(baseline) and len(set(own)) == len(set(baseline)) > 1
    assert "measured on Fake GPU" in str(result) and json.dumps(result.as_json())


def test_a_kernel_that_is_wrong_only_at_the_timed_size_is_not_timed(fake):
    result = bench(tile.parse(SERIAL.replace("2.0", "where(L == 777, 3.0, 2.0)")), lambda a: 2 * a, sizes={"L": 777})
    assert not result.passed and result.seconds is None and result.comparison.failure.case.sizes == {"L": 777}
    assert not fake.graphs


def test_a_write_past_the_end_hits_a_guard(fake):
    text = SERIAL.replace("grid", "wide = restride(b, L + 1, 1, dtype=f32)\ngrid").replace("b[n]", "wide[L]")
    result = compare(tile.parse(text.replace("load(a[n]) * ", "")), lambda a: 2 * a, shrink=False)
    assert (result.failure.kind, result.failure.array) == ("guard", "b")
