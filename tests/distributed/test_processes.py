"""Real processes under torchrun: over Gloo on a CPU, and through symmetric memory on one GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", reason="torch is not installed")


def torchrun(*arguments, **variables):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    environment = os.environ | {
        "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        **variables,
    }
    done = subprocess.run(
        [*command, "-m", *arguments],
        cwd=Path(__file__).parents[2],
        env=environment,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_operation(device):
    assert torchrun("tests.distributed.processes", device).count("checked") == 2


@pytest.mark.parametrize(
    "visible", [{"CUDA_VISIBLE_DEVICES": ""}, pytest.param({}, marks=pytest.mark.gpu)], ids=["cpu", "gpu"]
)
def test_the_example(visible):
    assert "is right" in torchrun("examples.distributed", **visible)


def test_only_gpus_that_nvlink_joins_are_linked(monkeypatch):
    from tiledsl.distributed import symmetric_memory

    monkeypatch.delenv("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", raising=False)
    monkeypatch.setattr(symmetric_memory, "_nvlinks", lambda: [[0, 18, 0], [18, 0, 0], [0, 0, 0]])
    cases = {"xa xb": True, "xa xc": False, "xa yb": False, "xa xa": False, "xa xd": False}
    assert {key: symmetric_memory.are_linked([*map(tuple, key.split())], [*"abc"]) for key in cases} == cases
