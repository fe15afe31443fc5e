"""Forked processes, such as a data loader's workers."""

import multiprocessing
import threading
import time

import numpy as np
import pytest

import tiledsl as tile
from tiledsl.jit.stored import COMPILER_LOCK

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def increment(x):
    for n in tile.grid(tile.tiles(x.shape[0], 32)):
        x[n] += 1


def in_a_fork(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def on_the_host():
    tile.kernel(increment)(x := np.zeros(5))
    assert (x == 1).all()


def test_a_fork_during_another_threads_compile_can_compile():
    compiling = threading.Event()

    def compile_slowly():
        with COMPILER_LOCK:
            compiling.set()
            time.sleep(0.2)

    threading.Thread(target=compile_slowly).start()
    compiling.wait()
    in_a_fork(on_the_host)


@pytest.mark.gpu
def test_after_a_launch_a_fork_has_the_host_and_a_clear_error():
    kernel, x = tile.kernel(increment), tile.to_device(np.zeros(5))
    for _ in range(3):
        kernel(x)

    def work():
        for use in (lambda: kernel(x), x.numpy, lambda: tile.to_device(np.zeros(1))):
            with pytest.raises(tile.Error, match="forked after CUDA started"):
                use()
        on_the_host()

    in_a_fork(work)
    kernel(x)
    assert (x.numpy() == 4).all()
