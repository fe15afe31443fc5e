"""Two checkouts in one process. A renamed package would stay imported, so this runs in a process of its own."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch", reason="torch is not installed")

PROGRAM = """
import sys
from pathlib import Path
import torch
from benchmarks import against

against.copy_renamed(Path.cwd(), Path(sys.argv[1]))
sys.path.append(sys.argv[1])
assert against.matched_titles([""], "cpu") == [*against.rows_of("benchmarks", "cpu")]
calls, (arrays,) = against.calls_of("Softmax, rows of 4096", "cpu")
for call in calls.values():
    torch.testing.assert_close(call(*arrays), arrays[-1].softmax(-1))
print(*(name for name, _ in calls), sys.modules["tiledsl_other.jit.kernel"].__file__.startswith(sys.argv[1]))
"""


def test_each_checkout_runs_its_own_code(tmp_path):
    command = [sys.executable, "-c", PROGRAM, tmp_path]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.stdout.split() == ["benchmarks_other", "benchmarks", "True"], run.stderr


def test_rows_without_a_match_are_named(monkeypatch, capsys):
    against = importlib.import_module("benchmarks.against")
    rows = {"benchmarks": ["gemm both", "gemm new", "norm new"], "benchmarks_other": ["gemm old", "gemm both"]}
    monkeypatch.setattr(against, "rows_of", lambda package, device: rows[package])
    assert against.matched_titles(["gemm"]) == ["gemm both"]
    this, other = capsys.readouterr().out.splitlines()
    assert this.endswith("this checkout has it: gemm new") and other.endswith("other checkout has it: gemm old")
