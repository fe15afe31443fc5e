"""Checking kernels and timing them beside a baseline, fairly.

- Every candidate is a CUDA graph of the same number of calls, so that launch overhead favours none.
- Replays are short, shuffled, and follow a rest, so that heat and clocks favour none. The median counts.
- Calls rotate through enough sets of random arrays that none is still in L2 when its turn comes again.
- Outputs start as NaN, and what the timed graph wrote is compared with a float32 result.
"""

import contextlib
import functools
import math
import multiprocessing
import os
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

import torch

import tiledsl as tile
from benchmarks.supervisor import announce

BURST_MS = 3.0
REST = 10
"""The rest before a burst, in bursts."""
MAX_SETS = 16
MAX_WORKERS = 16


@dataclass(frozen=True)
class Baseline:
    name: str
    call: Callable
    """Takes the case's arrays, and returns its result or a tuple of them."""
    flop: float | None = None
    reference: Callable | None = None
    """These two replace the case's, for a baseline that does other work. Ratios then compare rates."""
    less: Callable | None = None
    """A part of `call` that does not count. It is timed by itself and subtracted."""
    is_unchecked: bool = False
    """For one that draws random numbers of its own, or is allowed to be approximate."""


def launch_once(kernel, *arrays):
    return [(kernel, arrays)]


@dataclass(frozen=True)
class Case:
    title: str
    flop: float
    make_arrays: Callable
    """Gives fresh arguments, with the outputs last."""
    reference: Callable
    """From the other arguments to the result in float32, or a tuple of them."""
    baseline: Baseline
    kernels: dict
    """The kernels to compare, by name. Variants are made from the first; the others may be paired with settings."""
    constants: dict = field(default_factory=dict)
    outputs: int = 1
    launches: Callable = launch_once
    """From one of `kernels` and the arrays, to each kernel that one call launches and its arguments."""
    tolerance: float = 0.02
    """For the error of each row, relative to that row's norm. Rounding to bfloat16 alone gives about 0.002."""
    row_norms: Callable = lambda expected: expected.norm(dim=-1)
    """What each row's error is relative to."""
    is_control: bool = False
    """Whether the suite's other cases are compared with it, so that it runs when any of them does."""


def normal(*shape, scale=1.0):
    return (torch.randn(shape, device="cuda") * scale).bfloat16()


def gradients(function, inputs, upstream=None):
    """Of `function(*inputs)`, with respect to each of the inputs."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    found = torch.autograd.grad(function(*leaves), leaves, upstream, allow_unused=True)
    return tuple(each for each in found if each is not None)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def _candidates(case, variants):
    """By name, a function from the arrays to the launches of one call."""
    (name, first), *others = case.kernels.items()
    chosen = [(" ".join([name, *(f"{k}={v}" for k, v in settings.items())]), first, settings) for settings in variants]
    chosen[1:1] = [(name, *entry) if isinstance(entry, tuple) else (name, entry, {}) for name, entry in others]
    return {name: _launches(case, kernel, settings) for name, kernel, settings in chosen}


def _launches(case, kernel, settings):
    """Each setting is a constant if the kernel has one of that name, or else an option."""
    constants = {name: value for name, value in settings.items() if name in kernel._source.binder.constants}

    @functools.cache
    def configured():
        return kernel.with_options(**{name: value for name, value in settings.items() if name not in constants})

    def launches(arrays):
        steps = case.launches(configured(), *arrays)
        return [(step, args, case.constants | constants if step is configured() else {}) for step, args in steps]

    return launches


def compile_all(cases, variants):
    """Compile on every core. A kernel that does not compile fails again, and is reported, when its case is measured."""
    workers = min(os.cpu_count() or 1, MAX_WORKERS)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for case in cases:
            with contextlib.suppress(Exception):
                arrays = case.make_arrays()
                for launches in _candidates(case, variants).values():
                    with contextlib.suppress(tile.Error):
                        for kernel, args, constants in launches(arrays):
                            request, best, options = kernel._resolve(args, constants)
                            best.specialization.compile_in(pool, kernel._target(request), options)


def _call(case, launches, *arrays):
    for kernel, args, constants in launches(arrays):
        kernel(*args, **constants)
    return arrays[-case.outputs :]


def array_sets(make_arrays, touched=math.inf):
    """`touched` is the bytes that a call moves, where that is less than all of its arrays."""
    sets = [make_arrays()]
    size = min(touched, sum(array.nbytes for array in sets[0] if torch.is_tensor(array)))
    cache = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    count = 1 if size >= 4 * cache else min(1 + math.ceil(2 * cache / size), MAX_SETS)
    return sets + [make_arrays() for _ in range(count - 1)]


def _capture(call, sets, calls):
    """A graph of `calls` calls, and the last results for each set of arrays."""
    graph, results = torch.cuda.CUDAGraph(), {}
    with torch.cuda.graph(graph):
        for number in range(calls):
            results[number % len(sets)] = call(*sets[number % len(sets)])
    graph.replay()
    return graph, [result.detach() for found in results.values() for result in as_tuple(found)]


def _replay_ms(graph, sustain=0, burst_ms=BURST_MS):
    """After a rest, or with `sustain`, at the end of so many seconds of replays, when power limits the clock."""
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    time.sleep(REST * burst_ms / 1e3)
    replays = math.ceil(1e3 * sustain / _replay_ms(graph)) if sustain else 0
    timed = max(replays // 4, 1)
    for _ in range(replays):
        graph.replay()
    start.record()
    for _ in range(timed):
        graph.replay()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / timed


def race(candidates, sets, rounds, sustain=0, burst_ms=BURST_MS):
    """The captured graphs, the median time of a call in each, and how many calls each holds."""
    announce("timing")
    trial_calls = 2 * len(sets)
    call_ms = _replay_ms(_capture(next(iter(candidates.values())), sets, trial_calls)[0]) / trial_calls
    calls = len(sets) * math.ceil(max(burst_ms / call_ms, 2) / len(sets))
    graphs = {name: _capture(call, sets, calls) for name, call in candidates.items()}
    samples = {name: [] for name in graphs}
    for _ in range(rounds):
        for name in random.sample(list(graphs), len(graphs)):
            samples[name].append(
                _replay_ms(graphs[name][0], sustain, min(max(burst_ms, calls * call_ms), BURST_MS)) / calls
            )
    return graphs, {name: statistics.median(times) for name, times in samples.items()}, calls


def rewritten(graph, results):
    """The results, spoiled and then written again by the graph that was timed."""
    announce("checking the results")
    for result in results:
        result.fill_(math.nan if result.is_floating_point() else torch.iinfo(result.dtype).max)
    graph.replay()
    return results


def worst_row_error(results, expected, row_norms):
    """A norm over the whole array would hide a few wrong rows among thousands. NaN counts as infinite."""
    worst = 0.0
    for result, wanted in zip(results, expected, strict=True):
        if result.shape != wanted.shape:
            return math.inf
        result, wanted = torch.atleast_1d(result, wanted)
        distances = (result.float() - wanted).norm(dim=-1)
        errors = torch.where(distances == 0, 0, distances / row_norms(wanted))
        worst = max(worst, errors.nan_to_num(nan=math.inf, posinf=math.inf).max().item())
    return worst


def try_each(candidates, arrays):
    """Call each candidate once, and give the failures by name. A fault on the GPU is raised, since it lasts."""
    failures = {}
    for name, call in candidates.items():
        announce(f"first calling {name}")
        try:
            call(*arrays)
        except Exception as fault:
            failures[name] = f"{type(fault).__name__}: {fault}"
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        except RuntimeError as fault:
            raise RuntimeError(f"{name} faulted on the GPU: {fault}") from None
    return failures


def tables_of(kernel, args):
    """The small integer arrays, such as offsets, from which the cost model can read trip counts."""
    named = zip(kernel.__signature__.parameters, args, strict=False)
    integers = (torch.int32, torch.int64)
    return {k: x.cpu().numpy() for k, x in named if torch.is_tensor(x) and x.dtype in integers and x.numel() < 1 << 16}


def _predicted(launches, arrays):
    found = [kernel.compile(*args, **constants) for kernel, args, constants in launches(arrays)]
    tables = [tables_of(kernel, args) for kernel, args, _ in launches(arrays)]
    predictions = [compiled.predict(**each) for compiled, each in zip(found, tables, strict=True)]
    seconds = sum(each.seconds for each in predictions)
    constants = [{name: str(value) for name, value in compiled.constants.items()} for compiled in found]
    return {
        "predicted_ms": 1e3 * seconds,
        "constants": constants,
        "solved": all(c.plan.structure for c in found),
    }


def measure(case, variants, rounds):
    """A record for the baseline and for each kernel. An exception means that the GPU may be unusable."""
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = False
    baseline, sets = case.baseline, array_sets(case.make_arrays)
    ours = _candidates(case, variants)
    candidates = {name: functools.partial(_call, case, launches) for name, launches in ours.items()}
    candidates = {baseline.name: baseline.call} | candidates
    failures = try_each(candidates, sets[0])
    candidates = {name: call for name, call in candidates.items() if name not in failures}

    records = []
    if candidates:
        uncounted = {"less": baseline.less} if baseline.less and baseline.name in candidates else {}
        graphs, times, calls = race(candidates | uncounted, sets, rounds)
        if uncounted:
            times[baseline.name] -= times["less"]
        flop = {name: (name == baseline.name and baseline.flop) or case.flop for name in candidates}
        rates = {name: flop[name] / times[name] / 1e9 for name in candidates}

        @functools.cache
        def expected(reference):
            return [result for arrays in sets for result in as_tuple(reference(*arrays[: -case.outputs]))]

        for name in candidates:
            reference = (name == baseline.name and baseline.reference) or case.reference
            error = worst_row_error(rewritten(*graphs[name]), expected(reference), case.row_norms)
            if error > case.tolerance:
                failures[name] = f"wrong result: a row's relative error is {error:.1e}"
                continue
            ratio = rates[name] / rates[baseline.name] if baseline.name in rates else None
            timing = {"ms": times[name], "tflops": rates[name], "ratio": ratio, "calls": calls, "sets": len(sets)}
            records.append(
                {"name": name, **timing, "error": error, **(_predicted(ours[name], sets[0]) if name in ours else {})}
            )
    records += [{"name": name, "failure": failure} for name, failure in failures.items()]
    return [{"case": case.title, "baseline": baseline.name, **record} for record in records]
