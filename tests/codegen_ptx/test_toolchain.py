"""The error for a tool, such as ptxas, that is killed or fails without a message."""

from pathlib import Path

import pytest

import tiledsl as tile
from tiledsl.codegen_ptx.toolchain import run_tool


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("kill -KILL $$", "killed by SIGKILL.*out of memory"),
        ("ulimit -c 0; ulimit -f 0; echo text > file", "killed by SIGXFSZ.*ulimit -f"),
        ("echo so far >&2; kill -TERM $$", "killed by SIGTERM.*so far"),
        ("exit 3", "exit status 3"),
    ],
)
def test_the_error_says_why(tmp_path, script, words):
    with pytest.raises(tile.Error, match=f"(?s)E0603.*{words}"):
        run_tool(Path("/bin/sh"), ["-c", script], str(tmp_path))
