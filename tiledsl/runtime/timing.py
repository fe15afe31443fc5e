"""Timing calls on a GPU fairly, through the driver alone.

Each candidate becomes a CUDA graph of the same number of calls, so launch overhead favours none. Replays are
short, shuffled and follow a pause, so temperature and clock speed favour none either.
"""

from __future__ import annotations

import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from tiledsl.runtime import driver

ROUNDS, QUICK_ROUNDS = 15, 7
_MAX_QUICK_CALLS = 64
REST_SECONDS = 0.03
Replay = Callable[[], object]


class Stopwatch:
    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup, self._cu = cleanup, driver.api()
        stream = driver.call("cuStreamCreate", int(self._cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        cleanup.callback(self._cu.cuStreamDestroy, stream)
        self.stream = int(stream)
        self._start, self._stop = self._event(), self._event()

    def _event(self) -> Any:
        event = driver.call("cuEventCreate", int(self._cu.CUevent_flags.CU_EVENT_DEFAULT))
        self._cleanup.callback(self._cu.cuEventDestroy, event)
        return event

    def capture(self, calls: Callable[[], object]) -> Replay:
        """`calls` must launch on `stream`, and must have run before, so that nothing is left to compile."""
        mode = self._cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        driver.call("cuStreamBeginCapture", self.stream, mode)
        try:
            calls()
        finally:
            status, graph = self._cu.cuStreamEndCapture(self.stream)
            if not int(status):
                self._cleanup.callback(self._cu.cuGraphDestroy, graph)
        if int(status):
            raise driver.failure("capturing a graph", status)
        executable = driver.call("cuGraphInstantiate", graph, 0)
        self._cleanup.callback(self._cu.cuGraphExecDestroy, executable)
        return lambda: driver.call("cuGraphLaunch", executable, self.stream)

    def seconds(self, replay: Replay) -> float:
        driver.call("cuCtxSynchronize")
        time.sleep(REST_SECONDS)
        driver.call("cuEventRecord", self._start, self.stream)
        replay()
        driver.call("cuEventRecord", self._stop, self.stream)
        driver.call("cuStreamSynchronize", self.stream)
        return float(driver.call("cuEventElapsedTime", self._start, self._stop)) / 1e3

    def race(self, replays: Sequence[Replay], rounds: int = ROUNDS, before: Replay | None = None) -> list[list[float]]:
        """The times of each. `before` runs, untimed, ahead of every replay."""
        before = before or (lambda: None)
        # A graph's first launch also uploads it.
        for replay in replays:
            before()
            replay()
        times: list[list[float]] = [[] for _ in replays]
        rng = random.Random(0)
        for _ in range(rounds):
            for number in rng.sample(range(len(replays)), len(replays)):
                before()
                times[number].append(self.seconds(replays[number]))
        return times

    def medians(self, launches: Sequence[Replay], burst_seconds: float, before: Replay | None = None) -> list[float]:
        """The time of one call of each, quickly, from bursts of as many calls as the first makes in `burst_seconds`."""

        def burst(launch: Replay, calls: int) -> Replay:
            return self.capture(lambda: [launch() for _ in range(calls)])

        ((once,),) = self.race([burst(launches[0], 1)], 1, before)
        calls = min(max(math.ceil(burst_seconds / max(once, 1e-9)), 1), _MAX_QUICK_CALLS)
        times = self.race([burst(launch, calls) for launch in launches], QUICK_ROUNDS, before)
        return [statistics.median(each) / calls for each in times]


@contextmanager
def stopwatch(gpu: driver.Gpu) -> Iterator[Stopwatch]:
    with gpu.current(), ExitStack() as cleanup:
        yield Stopwatch(cleanup)
