"""Whole profiles, with the emulator for a GPU. `test_measurement.py` runs these in a process of their own."""

import json

import numpy as np
import pytest

import tiledsl as tile
from tests.cli.conftest import tiledsl  # noqa: F401
from tests.profiler.kernels import accumulate, rows_of
from tests.profiler.trace_format import read_trace
from tests.testing.fake_graphs import MILLISECONDS
from tiledsl.profiler import profile
from tiledsl.runtime import timing

MATMUL = 'profile matmul.py --signature "bf16[M,K], bf16[K,N], bf16[M,N]" --const BM=64 --const BN=64'


@pytest.fixture(autouse=True)
def fake(request, monkeypatch):
    monkeypatch.setattr(timing, "REST_SECONDS", 0)
    monkeypatch.setattr(timing, "QUICK_ROUNDS", 1)
    fake = request.config.fake_driver
    yield fake
    assert not fake.live and not fake.thread.contexts


@pytest.fixture
def every_replay_runs(fake, monkeypatch):
    """The fake driver saves time by emulating only a graph's first launch."""
    launch = fake.cuGraphLaunch

    def afresh(executable, stream):
        fake.handles[executable][1].clear()
        launch(executable, stream)

    monkeypatch.setattr(fake, "cuGraphLaunch", afresh)


@pytest.mark.parametrize("aliased", [False, True])
def test_arrays_end_as_one_call_leaves_them(every_replay_runs, aliased):
    x = np.arange(600, dtype=np.float32)
    total = tile.to_device(x)
    result = profile(accumulate, (total if aliased else tile.to_device(x), total), {"scale": 2.0})
    np.testing.assert_array_equal(total.numpy(), 3 * x)
    assert result.blocks == [0, 1, 2] and rows_of(result.roles["compute"], "store")[0].count == 3
    assert result.seconds == result.instrumented_seconds == pytest.approx(3e-3 * MILLISECONDS)


def test_tuples_and_numpy_scalars_are_passed_on():
    @tile.kernel
    def add(pair, log, offset, absent=None):
        for n in tile.grid(tile.tiles(log.shape[0], 128)):
            log[n] = pair[0][n] + pair[1][n] + offset

    x = np.arange(100, dtype=np.int32)
    out = tile.to_device(x)
    result = profile(add, ((tile.to_device(x), tile.to_device(x)), out, np.int32(5)))
    np.testing.assert_array_equal(out.numpy(), 2 * x + 5)
    assert result.records and not result.notes


def test_an_empty_grid_is_said_to_be():
    empty = tile.to_device(np.zeros(0, np.float32))
    result = profile(accumulate, (empty, empty, 1.0))
    assert "the grid is empty" in str(result) and result.trace()["traceEvents"] == []


def test_the_command_gives_a_table_and_says_what_was_dropped(tiledsl):  # noqa: F811
    result = tiledsl(f"{MATMUL} --size M=64,N=64,K=1024 --records 32")
    assert result.exit_code == 0, result.output
    for text in "matmul on Fake GPU", "with timestamps", "wait a_b", "iteration of `for`", "set `records` to":
        assert text in result.stdout
    assert " 0 dropped" not in result.stdout


def test_the_command_gives_json_and_a_trace(tiledsl, tmp_path):  # noqa: F811
    result = tiledsl(f"{MATMUL} --size M=128,N=64,K=256 --json --trace trace.json")
    answer, events = json.loads(result.stdout), json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert (answer["dropped"], answer["assumed"], answer["sizes"]) == (0, [], {"M": 128, "N": 64, "K": 256})
    waits = [row for role in answer["roles"] for row in role["rows"] if row["kind"] == "wait"]
    spans = [event for event in events if event.get("cat") == "wait"]
    assert sum(row["count"] for row in waits) == len(spans) == 2 * 4
    assert sum(row["count"] * row["cycles"] for row in waits) == pytest.approx(sum(s["args"]["cycles"] for s in spans))
    threads = read_trace((tmp_path / "trace.json").read_text())
    assert list(threads) == [(f"block {n}", role["name"]) for n in answer["blocks"] for role in answer["roles"]]
    for role in answer["roles"]:
        slices = {each[:2] for (_, name), found in threads.items() if name == role["name"] for each in found}
        assert slices == {(row["depth"], row["label"]) for row in role["rows"]}
