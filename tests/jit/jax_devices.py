"""What the tests of JAX share. Importing it skips a module where JAX is not installed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Other workers share the GPU.
jax = pytest.importorskip("jax", reason="jax is not installed")

each_platform = pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)


def run_script(folder, text, platform, *arguments, **environment):
    """What it prints, in a process of its own."""
    (script := folder / "script.py").write_text(text, encoding="utf-8")
    environment |= {"PYTHONPATH": str(Path(__file__).parents[2]), "JAX_PLATFORMS": platform}
    command = [sys.executable, script, *arguments]
    child = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)
    assert child.returncode == 0, child.stdout + child.stderr
    return child.stdout
