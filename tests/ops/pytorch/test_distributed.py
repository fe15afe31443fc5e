"""DDP, FSDP2 and DTensor, in real processes. `ranks.py` has the checks."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("torch")


@pytest.mark.parametrize("check", ["data_parallel", "every_placement", "tensor_parallel"])
def test_two_ranks(check, tmp_path):
    command = [sys.executable, "-m", "tests.ops.pytorch.ranks"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*command, str(n), "2", tmp_path / "store", check], env=environment) for n in range(2)]
    try:
        assert [rank.wait() for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
