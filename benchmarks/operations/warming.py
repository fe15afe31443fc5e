"""Calling every row once, in many processes, to fill the disk caches of tiledsl, torch.compile and Triton.

Nothing is judged here. Whatever fails, or is not reached in time, is tried again when its row is measured.
"""

import contextlib
import multiprocessing
import os
import time
from multiprocessing.connection import wait

import torch

from benchmarks import harness
from benchmarks.operations.definitions import find_rows
from benchmarks.operations.measuring import BASELINE, OURS, forget_shapes, sides_of
from benchmarks.supervisor import receive, worker

SLOW_S = 20
MEMORY_WAIT_S = 2


def _tasks(bench, only, sides):
    """`fla-core` autotunes for longest, so it starts first."""
    rows = sorted(find_rows(bench, only).values(), key=lambda row: not (row.baseline and "fla" in row.baseline.name))
    return [
        (f"{row.title} ({name})", row, side) for row in rows for name, side in sides_of(row).items() if name in sides
    ]


def _call(row, side):
    """The processes share the GPU's memory, so one that finds it full waits for the others."""
    while True:
        forget_shapes()
        try:
            arrays = row.make_arrays()
            for call in filter(None, (side.call, side.less)):
                call(*arrays)
            return
        except torch.OutOfMemoryError:
            pass
        except Exception:
            return
        finally:
            arrays = None
        torch.cuda.empty_cache()
        time.sleep(MEMORY_WAIT_S)


def _warm(pipe, bench, only, sides, taken):
    # Timings on a shared GPU would mislead Inductor, so it chooses among its compiled kernels again later.
    os.environ["TORCHINDUCTOR_AUTOTUNE_LOCAL_CACHE"] = "0"
    torch.set_num_threads(1)
    tasks = _tasks(bench, only, sides)
    while True:
        with taken.get_lock():
            number, taken.value = taken.value, taken.value + 1
        if number >= len(tasks):
            return
        name, row, side = tasks[number]
        pipe.send(("start", name))
        _call(row, side)
        if bench.device == "cuda":
            try:
                torch.cuda.synchronize()
            except RuntimeError:
                return
            torch.cuda.empty_cache()


def warm(bench, only, seconds, sides=(OURS, BASELINE)):
    start, count = time.monotonic(), len(_tasks(bench, only, sides))
    taken = multiprocessing.get_context("spawn").Value("i", 0)
    with contextlib.ExitStack() as stack:

        def hire():
            return stack.enter_context(worker(_warm, bench, only, sides, taken))

        doing = {hire(): None for _ in range(min(os.cpu_count() or 1, harness.MAX_WORKERS, count))}
        while doing and (left := start + seconds - time.monotonic()) > 0:
            for pipe in wait(doing, left):
                (kind, name), last = receive(pipe, 0), doing.pop(pipe)
                if last and (took := time.monotonic() - last[1]) > SLOW_S:
                    print(f"Warming {last[0]} took {took:.0f} s", flush=True)
                if kind == "start":
                    doing[pipe] = name, time.monotonic()
                elif last and taken.value < count:
                    doing[hire()] = None
    unfinished = [task[0] for task in doing.values() if task]
    summary = f"Warmed {min(taken.value, count) - len(unfinished)} of {count} calls in {time.monotonic() - start:.0f} s"
    print(summary + (f". Out of time in: {'; '.join(unfinished)}" if unfinished else ""), flush=True)
