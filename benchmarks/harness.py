"""Checking kernels and timing them beside a peer, fairly.

- Every candidate is a CUDA graph of the same number of calls, so that launch overhead favours none.
- Replays are short, shuffled, and follow a rest, so that heat and clocks favour none. The median counts.
- Calls rotate through enough sets of random arrays that none is still in L2 when its turn comes again.
- Outputs start as NaN, and what the timed graph wrote is compared with a float32 result.
"""

import functools
import math
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

import tiledsl as tile

ROUNDS = 15
BURST_MS = 3.0
REST_S = 0.03
MAX_SETS = 16
TOLERANCE = 0.02
"""For the error of each row, relative to that row's norm. Rounding to bfloat16 alone gives about 0.002."""


@dataclass(frozen=True)
class Case:
    title: str
    flop: float
    make_arrays: Callable
    """Gives fresh arguments for the kernel, with the output last."""
    reference: Callable
    """From the inputs to the result in float32."""
    peer_name: str
    peer: Callable
    """Takes the kernel's arguments, and returns its result."""
    kernel: Callable
    constants: dict


def normal(*shape, scale=1.0):
    return (torch.randn(shape, device="cuda") * scale).bfloat16()


def worst_row_error(found, expected):
    """A norm over the whole array would hide a few wrong rows among thousands. NaN counts as infinite."""
    errors = (found.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    return errors.nan_to_num(nan=math.inf, posinf=math.inf).max().item()


def _variant(case, settings):
    """A call of the kernel like the peer's. Each setting is a constant if the kernel has one, or else an option."""
    constants = {name: value for name, value in settings.items() if name in case.kernel.source.binder.constants}
    kernel = case.kernel.with_options(**{name: value for name, value in settings.items() if name not in constants})

    def call(*arrays):
        kernel(*arrays, **case.constants | constants)
        return arrays[-1]

    return call


def _array_sets(case):
    sets = [case.make_arrays()]
    size = sum(array.nbytes for array in sets[0])
    cache = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    count = 1 if size >= 4 * cache else min(1 + math.ceil(2 * cache / size), MAX_SETS)
    return sets + [case.make_arrays() for _ in range(count - 1)]


def _capture(call, sets, calls):
    """A graph of `calls` calls, and the last result for each set of arrays."""
    graph, results = torch.cuda.CUDAGraph(), {}
    with torch.cuda.graph(graph):
        for number in range(calls):
            results[number % len(sets)] = call(*sets[number % len(sets)])
    graph.replay()
    return graph, list(results.values())


def _replay_ms(graph):
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    time.sleep(REST_S)
    start.record()
    graph.replay()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop)


def _error(graph, results, expected):
    for result in results:
        result.fill_(math.nan)
    graph.replay()
    return max(map(worst_row_error, results, expected))


def measure(case, variants):
    """Print and return a record for the peer and for each variant."""
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = False
    sets = _array_sets(case)
    candidates, failures = {case.peer_name: case.peer}, {}
    case.peer(*sets[0])
    for settings in variants:
        name = " ".join(["tiledsl", *(f"{key}={value}" for key, value in settings.items())])
        try:
            call = _variant(case, settings)
            call(*sets[0])
        except tile.Error as fault:
            failures[name] = str(fault)
        else:
            candidates[name] = call

    trial_calls = 2 * len(sets)
    call_ms = _replay_ms(_capture(case.peer, sets, trial_calls)[0]) / trial_calls
    calls = len(sets) * math.ceil(max(BURST_MS / call_ms, 2) / len(sets))
    graphs = {name: _capture(call, sets, calls) for name, call in candidates.items()}
    samples = {name: [] for name in graphs}
    for _ in range(ROUNDS):
        for name in random.sample(list(graphs), len(graphs)):
            samples[name].append(_replay_ms(graphs[name][0]) / calls)

    expected = [case.reference(*arrays[:-1]) for arrays in sets]
    record = functools.partial(dict, case=case.title, peer=case.peer_name, calls=calls, sets=len(sets))
    records = []
    print(case.title)
    for name, (graph, results) in graphs.items():
        ms, error = statistics.median(samples[name]), _error(graph, results, expected)
        if error > TOLERANCE:
            failures[name] = f"wrong result: a row's relative error is {error:.1e}"
            continue
        tflops, ratio = case.flop / ms / 1e9, statistics.median(samples[case.peer_name]) / ms
        print(f"  {name:44} {ms * 1e3:8.1f} µs {tflops:5.0f} TFLOP/s  x{ratio:.3f}  error {error:.1e}", flush=True)
        records.append(record(name=name, ms=ms, tflops=tflops, ratio=ratio, error=error))
    for name, failure in failures.items():
        print(f"  {name:44} FAILED: {failure}", flush=True)
        records.append(record(name=name, failure=failure))
    return records


def measure_all(cases, variants, only):
    for case in cases:
        if only in case.title:
            yield from measure(case, variants)
