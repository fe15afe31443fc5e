"""Processes that want one entry at once, as the ranks of a job do."""

import contextlib
import errno
import fcntl
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.cache.test_faults import incremented
from tiledsl import cache
from tiledsl.cache import locks, store

RANK = """
import sys, time, numpy as np, tiledsl as tile
from tiledsl import cache, compiler
from tiledsl.jit.selection import Selector

def announce(owner, name):
    original = getattr(owner, name)
    def announced(*args):
        print(name, flush=True)
        if name == sys.argv[2]:
            sys.stdin.readline()
        return original(*args)
    setattr(owner, name, announced)

announce(compiler, "compile_kernel"), announce(Selector, "_fastest"), announce(cache, "making")

@tile.kernel(backend="emulator")
def double(x, B: tile.Const[int]):
    for i in tile.grid(tile.tiles(x.shape[0], B)):
        x[i] *= 2

double(x := np.full(40, 3, np.int32), eval(sys.argv[1]))
print(*set(x.tolist()))
"""
KEY = cache.key_of("contended")


@pytest.fixture
def start(tmp_path):
    """A rank prints the steps that it takes, and before the one called `pause` it waits for its input to end."""
    (program := tmp_path / "rank.py").write_text(RANK)
    with contextlib.ExitStack() as stack:

        def start(block="32", pause=""):
            command = [sys.executable, program, block, pause]
            rank = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            stack.callback(rank.kill)
            return rank

        yield start


def reach(rank, step):
    assert f"{step}\n".encode() in iter(rank.stdout.readline, b"")


def rest_of(rank):
    rank.stdin.close()
    return rank.stdout.read().decode().split()


def contend(start, block, step, count=3):
    """One rank that has begun `step`, and others that have missed the entry too."""
    reach(first := start(block, step), step)
    others = [start(block) for _ in range(count)]
    for rank in others:
        reach(rank, "making")
    return first, others


@pytest.mark.parametrize(("block", "step"), [("32", "compile_kernel"), ("tile.choice(32, 64)", "_fastest")])
def test_one_rank_does_the_work(start, entries, block, step):
    first, others = contend(start, block, step)
    steps = [rest_of(rank) for rank in (first, *others)]
    assert [each[-1] for each in steps] == ["6"] * 4 and not any(step in each for each in steps)
    compiles = sum(each.count("compile_kernel") for each in steps) + (step == "compile_kernel")
    assert compiles == len(list(entries.glob("*.kernel"))) and not list(entries.glob("*.lock"))


def test_when_it_dies_one_other_takes_its_place(start, entries):
    first, others = contend(start, "32", "compile_kernel")
    first.send_signal(signal.SIGKILL)
    assert sorted(map(rest_of, others)) == [["6"], ["6"], ["compile_kernel", "6"]]
    assert [path.suffix for path in entries.iterdir()] == [".kernel"]


def test_when_it_stores_nothing_the_others_do_not_queue(start, monkeypatch):
    monkeypatch.setenv("TILEDSL_CACHE_SIZE", "1")
    reach(first := start(pause="compile_kernel"), "compile_kernel")
    others = [start(pause="compile_kernel") for _ in range(2)]
    for rank in others:
        reach(rank, "making")
    time.sleep(1)  # for them to open the lock, which follows at once
    assert rest_of(first) == ["6"]
    for rank in others:
        reach(rank, "compile_kernel")
    assert [rest_of(rank) for rank in others] == [["6"]] * 2


def test_a_holder_that_is_stuck_is_not_waited_for_for_ever(start, entries, monkeypatch):
    reach(start(pause="compile_kernel"), "compile_kernel")
    (lock,) = entries.iterdir()
    monkeypatch.setattr(locks, "_PATIENCE_SECONDS", 0.2)
    began = time.monotonic()
    with cache.making(lock.stem):
        assert time.monotonic() - began >= 0.2
    assert lock.exists()


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_file_system_without_locks(entries, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "lockf", refuse)
    assert incremented(2) == {2} and [path.suffix for path in entries.iterdir()] == [".kernel"]


def test_a_failure_inside_passes_through_and_frees_the_lock(entries):
    with pytest.raises(PermissionError), cache.making(KEY):
        raise PermissionError
    assert not list(entries.iterdir())


def test_trimming_removes_a_lock_that_was_abandoned(entries):
    store.prepare()
    for key, age in (KEY, 0), (cache.key_of("abandoned"), 3600):
        (path := store.path_of(store.LOCK, key)).touch()
        os.utime(path, (time.time() - age,) * 2)
    store.trim(store.limit())
    assert [path.stem for path in entries.iterdir()] == [KEY]
