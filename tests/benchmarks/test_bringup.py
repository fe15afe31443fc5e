"""Bring-up, with small commands in place of a GPU's."""

import subprocess
import sys

import pytest

from benchmarks.bringup import ROOT, Command, bring_up, commands
from tests.backends import why_no_gpu
from tiledsl.targets import TARGETS

PASSES, FAILS, HANGS = ["platform"], ["no_such_module"], ["timeit", "-n1", "import time; time.sleep(600)"]


def test_a_failure_or_a_hang_loses_only_its_command(tmp_path):
    suite = [Command("a", FAILS, 60), Command("b", HANGS, 0.2), Command("c", PASSES, 60)]
    assert not bring_up("GPU", {"suite": suite}, tmp_path)
    text = (tmp_path / "report.md").read_text()
    assert all(words in text for words in ("a | FAILED", "b | TIMED OUT", "c | passed", "named no_such_module"))
    assert "calibrate | not run" in text


def test_peers_are_skipped_without_a_triton_and_steps_add_up(tmp_path):
    peers = [Command("compile", FAILS, 60, is_optional=True), Command("peer", FAILS, 60)]
    assert bring_up("GPU", {"peers": peers}, tmp_path) and bring_up(
        "GPU", {"suite": [Command("c", PASSES, 60)]}, tmp_path
    )
    text = (tmp_path / "report.md").read_text()
    assert "compile | skipped" in text and "c | passed" in text and "| peer |" not in text


@pytest.mark.parametrize(("arch", "paths"), [("sm_90", [""]), ("sm_100", ["", "sm_100+tcgen05"]), ("sm_120", [""])])
def test_a_card_gets_its_own_peers_and_paths(tmp_path, arch, paths):
    peers, suites = ([*commands(step, TARGETS[arch], tmp_path, 100, 4)] for step in ("peers", "suite"))
    assert [each.arch for each in suites] == paths
    assert len(peers) > 2 and any("hopper" in each.name for each in peers) == (arch == "sm_90")


@pytest.mark.skipif(not why_no_gpu(), reason="there is a GPU")
def test_it_needs_a_gpu():
    done = subprocess.run([sys.executable, "-m", "benchmarks", "bringup"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("Bring-up needs a GPU")
