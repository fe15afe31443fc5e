import shlex
import shutil
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tiledsl.cli.commands import app

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def tiledsl(tmp_path, monkeypatch):
    """Runs a command line in a folder that holds the two matmul examples."""
    for name in ("matmul.py", "matmul.tile"):
        shutil.copy(EXAMPLES / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda line: CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
