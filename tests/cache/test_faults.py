"""What changes behind a kernel's back, and caches that are shared, damaged or read-only."""

import os
import subprocess
import sys

import numpy as np
import pytest

import tiledsl as tile
from tiledsl import compiler

PROGRAM = """
import numpy as np, tiledsl as tile
import helpers
SCALE = {scale}

def make(shift):
    @tile.kernel(backend="emulator")
    def kernel(x):
        for i in tile.grid(tile.tiles(x.shape[0], 32)):
            x[i] = helpers.apply(x[i]) * SCALE + shift
    return kernel

x = np.full(40, 3, np.int32)
make({shift})(x)
print(*set(x.tolist()))
"""


def write_program(folder, scale=2, shift=1, operator="+"):
    (folder / "program.py").write_text(PROGRAM.format(scale=scale, shift=shift))
    (folder / "helpers.py").write_text(f"def apply(x):\n    return x {operator} x\n")


def start(folder):
    # Without -B, Python would take an edit within a second, of equal length, for no change.
    command = [sys.executable, "-B", str(folder / "program.py")]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_a_global_a_closure_value_or_a_helper_changes_between_processes(tmp_path, entries):
    answers = []
    for change in {}, {"scale": 5}, {"shift": 7}, {"operator": "*"}, {}:
        write_program(tmp_path, **change)
        answers.append(start(tmp_path).communicate()[0])
    assert answers == ["13\n", "31\n", "19\n", "19\n", "13\n"] and len(list(entries.iterdir())) == 4


SCALE = 2


def apply(x):
    return x + x


def test_a_global_a_closure_value_or_a_helper_changes_within_a_process(backend, monkeypatch):
    shift = 1

    @tile.kernel
    def kernel(x):
        for i in tile.grid(tile.tiles(x.shape[0], 32)):
            x[i] = apply(x[i]) * SCALE + shift

    def answer():
        backend.run(kernel, x := np.full(40, 3, np.int32))
        return set(x.tolist())

    assert answer() == {13}
    monkeypatch.setitem(globals(), "SCALE", 5)
    assert answer() == {31}
    shift = 7
    assert answer() == {37}
    monkeypatch.setitem(globals(), "apply", lambda x: x * x)
    assert answer() == {52}


def test_eight_processes_fill_one_empty_cache(tmp_path, entries):
    write_program(tmp_path)
    processes = [start(tmp_path) for _ in range(8)]
    assert [process.communicate()[0] for process in processes] == ["13\n"] * 8
    assert [path.suffix for path in entries.iterdir()] == [".kernel"]


def increment(x, by: tile.Const[int] = 1):
    for i in tile.grid(tile.tiles(x.shape[0], 32)):
        x[i] += by


def incremented(by):
    tile.kernel(increment, backend="emulator")(x := np.zeros(40, np.int32), by)
    return set(x.tolist())


def test_a_read_only_cache_is_read_and_not_written(entries, monkeypatch):
    incremented(1)
    entries.chmod(0o555)
    if os.access(entries, os.W_OK):
        # Permissions do not bind the superuser.
        def refuse(*_, **__):
            raise PermissionError

        original = type(entries).open

        def opened(path, mode="r", **rest):
            return (refuse if path.parent == entries and mode[0] != "r" else original)(path, mode, **rest)

        monkeypatch.setattr(type(entries), "open", opened)
        monkeypatch.setattr(os, "utime", refuse)
    assert incremented(2) == {2} and len(list(entries.iterdir())) == 1
    monkeypatch.delattr(compiler, "compile_kernel")
    assert incremented(1) == {1}


@pytest.mark.parametrize("obstacle", ["cache", "cache/entries"])
def test_a_file_stands_where_the_folder_should(tmp_path, obstacle):
    (tmp_path / obstacle).parent.mkdir(exist_ok=True)
    (tmp_path / obstacle).write_text("mine")
    assert incremented(3) == {3} and (tmp_path / obstacle).read_text() == "mine"
