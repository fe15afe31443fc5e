import json
from pathlib import Path

import pytest

import tiledsl as tile

TEXT = """
import numpy as np

import tiledsl as tile


@tile.formula
def pool(x, w, scale):
    return tile.logsumexp(x @ w * scale, -1)


def wrong(x, w, scale):
    return np.logaddexp.reduce(x @ w, -1)
"""
POOL = 'f.py --signature "f16[M,32], f16[32,N], f32"'
BOTH = POOL.replace("f.py", "f.py:pool.backward")


@pytest.fixture(autouse=True)
def _file(tiledsl):
    Path("f.py").write_text(TEXT)


def test_compile_writes_source_whose_kernels_are_targets(tiledsl):
    assert tiledsl(f"compile {BOTH} -o kernels.py").exit_code == 0
    assert "def pool_backward(" in Path("kernels.py").read_text()
    assert "`pool_0` takes" in tiledsl("check kernels.py:pool_0").stderr


def test_compile_writes_a_cubin_for_each_kernel(tiledsl):
    assert tiledsl(f"compile {POOL}").exit_code == 0
    assert isinstance(tile.load_compiled("pool_0.cubin").name, str)
    assert "online, proved by z3" in tiledsl(f"compile {POOL} --emit explain").stdout
    assert ".entry" in tiledsl(f"compile {POOL} --emit ptx").stdout


def test_check_proves_each_kernel(tiledsl):
    answer = json.loads(tiledsl(f"check {POOL} --json").stdout)
    assert answer["verdict"] == "proved" and "pool_0, as scheduled" in {each["form"] for each in answer["properties"]}


def test_test_passes_both_directions_and_fails_a_wrong_reference(tiledsl):
    assert "passed" in tiledsl(f"test {BOTH} --random-cases 2 --backend interpreter").stdout
    assert tiledsl(f"test {POOL} --reference wrong --input scale=1 --backend interpreter").exit_code == 0
    failed = tiledsl(f"test {POOL} --reference wrong --backend interpreter")
    assert failed.exit_code == 1 and "result 0 has" in failed.stdout


def test_bench_gives_a_time(tiledsl):
    answer = json.loads(tiledsl(f"bench {BOTH} --size M=512 --json").stdout)
    assert answer["passed"] and answer["seconds"] > 0 and answer["assumed"] == ["N"]


@pytest.mark.parametrize(
    ("line", "text"),
    [
        (f"plan {POOL}", "is a formula"),
        ("compile f.py", "takes 3 arguments"),
        (f"compile {POOL} --emit c", "only a kernel"),
        (f"compile {POOL} -o one.cubin", "must be a folder"),
        (f"test {POOL} --size K=3", "the signature names M, N"),
        (f"test {POOL} --const q=3", "no parameter `q`"),
        ("compile matmul.tile --emit source", "only a formula"),
    ],
)
def test_wrong_usage(tiledsl, line, text):
    found = tiledsl(line)
    assert found.exit_code == 2 and text in found.stderr
