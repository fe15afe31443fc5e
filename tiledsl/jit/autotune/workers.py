"""Running jobs in other processes. `multiprocessing` will not do: it forks, or runs the user's script again."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

_MAX_WORKERS = 16
_WORKER = """
import os, pickle, sys
results = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
sys.path[:] = pickle.load(sys.stdin.buffer)
pickle.dump(pickle.load(sys.stdin.buffer)(*pickle.load(sys.stdin.buffer)), results)
results.close()
"""


def worker_count() -> int:
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, _MAX_WORKERS)


def _in_a_process(function: Callable[..., Any], *args: Any) -> Any:
    job = b"".join(map(pickle.dumps, (sys.path, function, args)))
    done = subprocess.run([sys.executable, "-c", _WORKER], input=job, capture_output=True, check=True)
    return pickle.loads(done.stdout)


class Workers(ThreadPoolExecutor):
    """Each job gets a fresh interpreter. One that cannot be sent there fails, as does one that raises."""

    def __init__(self) -> None:
        super().__init__(worker_count())

    def submit(self, function: Callable[..., Any], /, *args: Any) -> Future[Any]:  # type: ignore[override]
        return super().submit(_in_a_process, function, *args)
