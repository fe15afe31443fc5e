"""Running tests on the fake driver. A process can load only one driver, so they run in another."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]


def rehearse(*files, plugin="tests.runtime.fake_driver", only_gpu=False, cuda="13.0"):
    """`files` are relative to `tests/`."""
    if not shutil.which("cc"):
        pytest.skip("the fake driver needs a C compiler")
    options = [
        "-q",
        "-p",
        plugin,
        "-p",
        "no:cacheprovider",
        f"--fake-cuda={cuda}",
        *(["-m", "gpu"] if only_gpu else []),
    ]
    command = [sys.executable, "-m", "pytest", *options, *(str(TESTS / file) for file in files)]
    child = subprocess.run(command, cwd=TESTS.parent, capture_output=True, text=True)
    assert child.returncode == 0 and " passed" in child.stdout, child.stdout + child.stderr
