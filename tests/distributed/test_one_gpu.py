"""Ranks that really run at once. Each test has a process of its own, since a trap ends its CUDA context."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu
pytest.importorskip("torch", reason="torch is not installed")
ALONE = """
import torch
from tiledsl import distributed
from tiledsl.distributed.emulation import local_groups
distributed.all_reduce(torch.ones(8, device="cuda"), local_groups(2, timeout=0.2)[0])
torch.cuda.synchronize()
"""


def python(*arguments):
    root = Path(__file__).parents[2]
    return subprocess.run([sys.executable, *arguments], cwd=root, capture_output=True, text=True, timeout=280)


def test_random_delays_change_nothing():
    done = python("-m", "tests.distributed.on_one_gpu", "20", "3")
    assert "20 repetitions: 0 wrong" in done.stdout, done.stderr[-3000:]


def test_a_rank_that_never_comes_is_an_error():
    done = python("-c", ALONE)
    assert done.returncode and "did not arrive within the time limit" in done.stderr
