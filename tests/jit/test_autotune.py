"""`kernel.tune`. The tests marked `gpu` also run on the fake driver, whose clock counts blocks."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import tiledsl as tile
from tiledsl.jit.autotune import measurement
from tiledsl.jit.autotune.agreement import agree
from tiledsl.runtime import timing


def accumulate(x, total, count, B: tile.Const[int] = tile.choice(128, 256)):
    for n in tile.grid(tile.tiles(x.shape[0], B)):
        x[n] += 1
        tile.atomic_add(total, n, x[n])
        tile.atomic_add(count, 0, tile.sum(n.valid.astype(tile.int32)))


def arrays(size, put=tile.to_device):
    return put(np.arange(size, dtype=np.float32)), put(np.ones(size, np.float32)), put(np.zeros(1, np.int32))


def assert_one_launch(x, total, count):
    assert (x == np.arange(len(x)) + 1).all() and (total == x + 1).all() and count == len(x)


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.setattr(timing, "REST_SECONDS", 0)
    monkeypatch.setattr(measurement, "worker_count", lambda: 1)
    monkeypatch.delenv("TILEDSL_CACHE_SIZE")
    monkeypatch.setenv("TILEDSL_CACHE_DIR", str(tmp_path))


@pytest.fixture
def last_wins(monkeypatch):
    """Which is fastest on a real GPU is no matter for a test."""

    def fastest(self, loaded):
        return loaded[-1]

    monkeypatch.setattr(measurement._Autotuner, "fastest", fastest)


def test_host_arrays_see_one_launch():
    given = arrays(300, np.asarray)
    assert not tile.kernel(accumulate).tune(*given).trials
    assert_one_launch(*given)


@pytest.mark.gpu
def test_the_callers_arrays_see_one_launch(capsys):
    kernel, given = tile.kernel(accumulate), arrays(500)
    found = kernel.tune(*given)
    assert_one_launch(*(array.numpy() for array in given))
    timed = [trial for trial in found.trials if trial.seconds]
    assert {trial.constants["B"] for trial in timed} == {128, 256} and any(trial.options for trial in timed)
    rivals = [t.seconds for t in timed if t.constants == found.constants]
    assert 0 < found.seconds <= 1.01 * min(rivals) and "tuning accumulate: chose B=" in capsys.readouterr().err


@pytest.mark.gpu
def test_the_fastest_governs_its_class_of_sizes_also_in_a_new_kernel(last_wins):
    kernel = tile.kernel(accumulate)
    copy, predicted = kernel.with_options(seed=1), kernel.compile(*arrays(500))
    for _ in range(3):
        copy(*arrays(500))
    found = kernel.tune(*arrays(500))
    expected = kernel.with_options(**found.options).compile(*arrays(500), **found.constants).ptx
    assert expected != predicted.ptx and not copy._prepared
    for each in (kernel, copy, tile.kernel(accumulate)):
        assert each.compile(*arrays(260)).ptx == expected != each.compile(*arrays(520)).ptx
    given = arrays(400)
    again = tile.kernel(accumulate).tune(*given)
    assert (again.constants, again.options, again.trials) == (found.constants, found.options, ())
    assert_one_launch(*(array.numpy() for array in given))


@pytest.mark.gpu
@pytest.mark.parametrize("key, other", [("x", 260), (lambda x: x.shape[0] > 100, 60)])
def test_a_key_replaces_the_class(last_wins, key, other):
    kernel = tile.kernel(accumulate, warps=1, persistent=False)
    found = kernel.tune(*arrays(500), key=key)
    assert kernel.compile(*arrays(500)).constants == found.constants
    assert not kernel.tune(*arrays(2000 if callable(key) else 500), key=key).trials
    assert kernel.tune(*arrays(other), key=key).trials


def test_a_key_names_parameters():
    with pytest.raises(tile.Error, match="the key asks for 'M', which is not a parameter"):
        tile.kernel(accumulate).tune(*arrays(8, np.asarray), key=["x", "M"])


@pytest.mark.gpu
def test_a_candidate_that_disagrees_or_is_refused_cannot_win(last_wins):
    @tile.kernel(warps=1, persistent=False)
    def faulty(x, out, B: tile.Const[int] = tile.choice(32, 64, 96, 128)):
        assert x.shape[0] % B == 0
        for n in tile.grid(tile.tiles(x.shape[0], B)):
            out[n] = x[n] * (1.1 if B == 128 else 1)

    buffer = tile.to_device(np.ones(256, np.float32))
    x, out = buffer.as_strided((128,), (8,)), buffer.as_strided((128,), (8,), 4)
    with pytest.warns(RuntimeWarning, match="B=128: its results differ"):
        found = faulty.tune(x, out)
    assert sorted(trial.constants["B"] for trial in found.trials if not trial.options) == [32, 64, 128]
    assert found.constants["B"] != 128 and (buffer.numpy() == 1).all()


def test_agreement_allows_rounding_and_nothing_more():
    expected = np.array([100, -100, 0.01, np.nan, np.inf, 90], ml_dtypes.bfloat16)
    for at, value, agrees in [(0, 100.5, True), (2, -0.2, True), (0, 120, False), (1, np.nan, False), (4, 1, False)]:
        found = expected.copy()
        found[at] = value
        assert agree(found, expected, 0.03) == agrees
    assert not agree(np.array([10**9]), np.array([10**9 + 1]), 0.03)


SCRIPT = """
import tiledsl as tile
from tiledsl import compiler
from tiledsl.jit.autotune.workers import Workers

print("ran")

@tile.kernel
def clear(x):
    for n in tile.grid(tile.tiles(x.shape[0], 128)):
        x[n] = 0

with Workers() as workers:
    request, (specialization, *_), options = clear._resolve(("f32[N]",), {})
    specialization.compile_in(workers, clear._target(request), options)
compiler.compile_kernel = None
print(clear.compile("f32[N]").cubin[:4])
"""


def test_workers_compile_without_running_the_script_again(tmp_path):
    (script := tmp_path / "unguarded.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("ran\nb'\\x7fELF'\n", "")


@pytest.mark.gpu
def test_a_product_is_tuned_in_parallel(request, monkeypatch):
    if hasattr(request.config, "fake_driver"):
        pytest.skip("too slow for the emulator")
    from examples.matmul import matmul

    monkeypatch.setattr(measurement, "worker_count", lambda: 8)
    random = np.random.default_rng(0)
    a, b, c = (random.normal(size=(1024, 1024)).astype(np.float16) for _ in range(3))
    given = [tile.to_device(array) for array in (a, b, c)]
    found = tile.kernel(matmul.__wrapped__).tune(*given, BM=tile.choice(64, 128), BN=tile.choice(64, 128, 256))
    assert sum(bool(trial.seconds) for trial in found.trials) > 6, str(found)
    assert not [trial for trial in found.trials if "differ" in (trial.problem or "")]
    np.testing.assert_allclose(given[2].numpy(), a.astype(np.float32) @ b.astype(np.float32), rtol=2e-3, atol=2e-2)
