"""Checking cases in other processes, so that one which hangs or crashes costs only its worker."""

import multiprocessing
import time
from multiprocessing.connection import wait

from tests.fuzz.check import Failure, Outcome, check

# A forked process cannot use its parent's CUDA context.
_CONTEXT = multiprocessing.get_context("spawn")


def _serve(connection, function):
    while True:
        try:
            task = connection.recv()
        except EOFError:
            return
        connection.send(function(*task))


class _Worker:
    def __init__(self, function):
        self.connection, theirs = _CONTEXT.Pipe()
        self.process = _CONTEXT.Process(target=_serve, args=(theirs, function), daemon=True)
        self.process.start()
        theirs.close()

    def stop(self):
        self.process.kill()
        self.process.join()
        self.connection.close()


class Pool:
    def __init__(self, jobs, seconds, function=check):
        self._jobs, self._seconds, self._function = jobs, seconds, function
        self._idle, self._busy = [], {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in [*self._idle, *self._busy]:
            worker.stop()

    def outcomes(self, cases, backends):
        """Each case with its outcome, as they finish."""
        cases = iter(cases)
        while True:
            while len(self._busy) < self._jobs and (case := next(cases, None)) is not None:
                worker = self._idle.pop() if self._idle else _Worker(self._function)
                worker.connection.send((case, backends))
                self._busy[worker] = case, time.monotonic() + self._seconds
            if not self._busy:
                return
            soonest = min(deadline for _, deadline in self._busy.values())
            wait([worker.connection for worker in self._busy], max(soonest - time.monotonic(), 0))
            for worker, (case, deadline) in list(self._busy.items()):
                if worker.connection.poll() or time.monotonic() >= deadline:
                    del self._busy[worker]
                    yield case, self._collect(worker)

    def _collect(self, worker):
        try:
            if worker.connection.poll():
                outcome = worker.connection.recv()
            else:
                outcome = Outcome(Failure("worker", "time limit", f"no answer in {self._seconds} s"))
        except (EOFError, ConnectionError):
            worker.process.join()
            outcome = Outcome(Failure("worker", "crash", f"exit code {worker.process.exitcode}"))
        # After a fault on the GPU, every later call in that process fails too.
        if outcome.failure and outcome.failure.backend in ("worker", "gpu"):
            worker.stop()
        else:
            self._idle.append(worker)
        return outcome
