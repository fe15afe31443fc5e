"""Timing and checking one row beside its baseline, by the method of `benchmarks.harness`."""

import collections
import functools
import gc
import math
import sys
from dataclasses import dataclass

import torch

import tiledsl as tile
from benchmarks import harness
from benchmarks.operations import table
from benchmarks.operations.definitions import Bench, find_rows
from benchmarks.supervisor import announce
from tiledsl.integrations.launching import intercepted

OURS, BASELINE = "tiledsl", "baseline"
COPY_BYTES = 2**30
PEAK_FLOP = {"bf16": 989e12, "f16": 989e12, "fp8": 1979e12, "int8": 1979e12, "tf32": 495e12, "f32": 67e12, "f64": 67e12}
PEAK_BYTES = 3.35e12
"""Both in a second, from the data sheet of the H100 SXM."""


def sides_of(row):
    return {OURS: row} | ({BASELINE: row.baseline} if row.baseline else {})


def forget_shapes():
    """Rows share functions, and torch stops compiling one after a few shapes."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


@functools.cache
def _copy_rate(rounds):
    """The best of several ways, since `copy_` becomes a graph's memcpy node, which is slower than a kernel."""
    ways = {
        "copy": lambda x, y: y.copy_(x),
        "float32": lambda x, y: torch.neg(x, out=y),
        "bfloat16": lambda x, y: torch.neg(x.view(torch.bfloat16), out=y.view(torch.bfloat16)),
    }
    arrays = torch.randn(2, COPY_BYTES // 4, device="cuda").unbind()
    for way in ways.values():
        way(*arrays)
    return 2 * COPY_BYTES / min(harness.race(ways, [arrays], rounds)[1].values()) * 1e3


def _working_bytes(call, arrays):
    """The most that one call takes from torch, less what it returns."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    returned = sum(result.nbytes for result in harness.as_tuple(call(*arrays)))
    return max(torch.cuda.max_memory_allocated() - before - returned, 0)


def _launches(call, arrays):
    """The kernels that one call launches, each with its constants and its predicted time."""
    found = []

    def record(kernel, /, *args, **kwargs):
        kernel(*args, **kwargs)
        compiled = kernel.compile(*args, **kwargs)
        constants = {name: getattr(value, "__name__", str(value)) for name, value in compiled.constants.items()}
        try:
            predicted = 1e3 * compiled.predict(**harness.tables_of(kernel, args)).seconds
        except tile.Error:
            predicted = None
        spilled = compiled.resources.spill_bytes
        found.append({"kernel": kernel.name, "constants": constants, "predicted_ms": predicted, "spilled": spilled})
        found[-1]["advice"] = [f"{each.code} {each.message}" for each in compiled.advice]

    with intercepted(record):
        call(*arrays)
    return found


def _kernel_times(call, arrays):
    """By kernel, the microseconds from its predecessor's end to its own. It may start sooner, and then waits."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        call(*arrays)
        torch.cuda.synchronize()
    times, last = collections.Counter(), 0
    for event in sorted((x for x in profile.events() if x.device_type.name == "CUDA"), key=lambda x: x.time_range.end):
        times[event.name[:40]] += event.time_range.end - max(event.time_range.start, last)
        last = event.time_range.end
    return dict(times)


def _errors(row, results, sets):
    """For each side, the worst error in its results, which are those of one set of arrays after another."""

    @functools.cache
    def expected(reference):
        return [result for arrays in sets for result in harness.as_tuple(reference(*arrays))]

    def error(side, found):
        if reference := side.reference or row.reference:
            return harness.worst_row_error(found, expected(reference), row.row_norms)
        count = len(found) // len(sets)
        errors = [float(row.error(tuple(found[i * count :][:count]), *arrays)) for i, arrays in enumerate(sets)]
        return math.inf if any(map(math.isnan, errors)) else max(errors)

    checked = [name for name in results if name == OURS or not row.baseline.is_unchecked]
    return {name: error(sides_of(row)[name], results[name]) for name in checked}


def _race(row, sides, sets, rounds, sustain):
    """The figures of the row, and each side's results."""
    calls = {name: side.call for name, side in sides.items()}
    uncounted = {(name, "less"): side.less for name, side in sides.items() if side.less}
    for call in uncounted.values():
        call(*sets[0])
    memory = {name: _working_bytes(call, sets[0]) for name, call in calls.items()}
    graphs, times, _ = harness.race(calls | uncounted, sets, rounds, sustain)
    ms = {name: times[name] - times.get((name, "less"), 0) for name in sides}
    figures = {"baseline_ms": ms.get(BASELINE), "baseline_memory": memory.get(BASELINE)}
    if OURS in sides:
        seconds = ms[OURS] / 1e3
        least, bound = max((row.flop / PEAK_FLOP[row.dtype], "arithmetic"), (row.bytes / PEAK_BYTES, "memory"))
        figures |= {
            "ms": ms[OURS],
            "tflops": row.flop / seconds / 1e12,
            "gbps": row.bytes / seconds / 1e9,
            "copy_share": row.bytes / seconds / _copy_rate(rounds),
            "roofline": least / seconds,
            "bound": bound,
            "memory": memory[OURS],
        }
        if BASELINE in sides:
            figures["ratio"] = ms[BASELINE] / ms[OURS] * (row.flop / row.baseline.flop if row.baseline.flop else 1)
    return figures, {name: harness.rewritten(*graphs[name]) for name in sides}


def measure(row, device, rounds, sustain=0):
    """A row's figures; on the CPU, only its errors. An exception means that the GPU may be unusable."""
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    forget_shapes()
    announce("making the arrays")
    on_gpu = device == "cuda"
    sets = harness.array_sets(row.make_arrays, row.bytes or math.inf) if on_gpu else [row.make_arrays()]
    failures = harness.try_each({name: side.call for name, side in sides_of(row).items()}, sets[0])
    sides = {name: side for name, side in sides_of(row).items() if name not in failures}
    figures, results = {}, {}
    if not on_gpu:
        for side in filter(lambda side: side.less, sides.values()):
            side.less(*sets[0])
        results = {name: harness.as_tuple(side.call(*sets[0])) for name, side in sides.items()}
    elif sides:
        figures, results = _race(row, sides, sets, rounds, sustain)
        if OURS in sides:
            uncounted = _launches(row.less, sets[0]) if row.less else []
            figures["launches"] = _launches(row.call, sets[0])[len(uncounted) :]
            if len(figures["launches"]) > 1:
                figures["kernel_us"] = _kernel_times(row.call, sets[0])
    announce("checking the results")
    errors = _errors(row, results, sets)
    for name, error in errors.items():
        if error > row.tolerance:
            failures[name] = f"wrong result: the error is {error:.1e}, and may be {row.tolerance:g}"
    figures |= {"error": errors.get(OURS), "failure": failures.get(OURS), "baseline_failure": failures.get(BASELINE)}
    return {name: value for name, value in figures.items() if value is not None and value != math.inf}


def heading(key, row):
    """The part of a record that is known without running the row."""
    return {"suite": key[0], "case": key[1], "group": row.group, "baseline": row.baseline and row.baseline.name}


@dataclass(frozen=True)
class Operations:
    """The table, as a job for the supervisor."""

    bench: Bench
    only: list
    rounds: int
    sustain: float = 0

    @property
    def needs_gpu(self):
        return self.bench.device == "cuda"

    def prepare(self, done):
        def records(key, row):
            record = heading(key, row) | measure(row, self.bench.device, self.rounds, self.sustain)
            table.print_record(record)
            return [record]

        rows = find_rows(self.bench, self.only)
        gc.freeze()  # every capture of a graph may collect garbage first
        return {key: functools.partial(records, key, row) for key, row in rows.items() if key not in done}

    def finish(self, done):
        if self.needs_gpu:
            print(f"A copy moves {_copy_rate(self.rounds) / 1e9:.0f} GB/s", flush=True)
