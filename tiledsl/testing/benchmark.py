"""Timing a kernel beside its reference, once it is known to be right."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from typing import Any

from tiledsl.diagnostics import Code, error
from tiledsl.ir.dtypes import DType
from tiledsl.jit.kernel import Kernel
from tiledsl.jit.sizes import spell_sizes
from tiledsl.plans.terminal import speed
from tiledsl.plans.timeline import printable
from tiledsl.runtime import DeviceArray, driver
from tiledsl.runtime.timing import Replay, Stopwatch, stopwatch
from tiledsl.targets import find_target
from tiledsl.testing.cases import Case
from tiledsl.testing.comparison import make_trial, run_cases, size_space
from tiledsl.testing.guard_bands import TIMED, Guarded
from tiledsl.testing.references import FunctionReference, KernelReference
from tiledsl.testing.report import Comparison, Failure
from tiledsl.testing.roofline import Roofline, roofline
from tiledsl.testing.subject import Signature, Subject, Values
from tiledsl.testing.trial import Skipped, Trial

BURST_SECONDS = 3e-3
MAX_SETS, MAX_CALLS = 16, 1024
_NUMPY_SPEEDUP = 10
"""About how many times faster a NumPy reference is than the interpreter."""


@dataclass(frozen=True)
class Benchmark:
    """If the comparison failed, nothing was timed, and the fields after `assumed` keep their defaults."""

    comparison: Comparison
    sizes: Mapping[str, int]
    assumed: tuple[str, ...]
    """The sizes that were not given."""
    device: str | None = None
    measured: bool = False
    """Otherwise the times are the cost model's predictions."""
    seconds: float | None = None
    reference_seconds: float | None = None
    spread: float | None = None
    """The interquartile range of the measurements, as a fraction of their median."""
    predicted_seconds: float | None = None
    bottleneck: str | None = None
    flop: float = 0.0
    bytes: float = 0.0
    roofline: Roofline | None = None
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return self.comparison.passed

    @property
    def roofline_share(self) -> float | None:
        return self.roofline.seconds / self.seconds if self.roofline and self.seconds else None

    def __str__(self) -> str:
        if not (self.seconds and self.roofline):
            return f"{self.comparison}\nnothing was timed"
        how = f"measured on {self.device}" if self.measured else f"PREDICTED for {self.device}, not measured"
        lines = [f"{how}: {speed(self.seconds, self.flop, self.bytes)}"]
        if self.reference_seconds:
            ratio = f"the kernel is {self.reference_seconds / self.seconds:.2f} times as fast"
            lines.append(f"reference: {speed(self.reference_seconds, self.flop, self.bytes)}; {ratio}")
        limit = self.roofline
        peak = (
            f"{limit.peak_bytes / 1e9:.0f} GB/s" if limit.limit == "memory" else f"{limit.peak_flop / 1e12:.0f} TFLOP/s"
        )
        lines.append(f"roofline: {self.roofline_share:.0%} of {peak}, the limit of {limit.limit}")
        if self.measured and self.predicted_seconds:
            lines.append(f"spread: {self.spread:.1%}; the model predicted {speed(self.predicted_seconds, 0, 0)}")
        lines.append(f"bottleneck, by the model: {self.bottleneck}")
        if self.sizes:
            lines.append(
                f"sizes: {spell_sizes(self.sizes)}" + f" ({', '.join(self.assumed)} assumed)" * bool(self.assumed)
            )
        return "\n".join([str(self.comparison), "", *map(printable, [*lines, *self.notes])])

    def as_json(self) -> dict[str, Any]:
        extra = {"comparison": self.comparison.as_json(), "roofline_share": self.roofline_share}
        return {"passed": self.passed, **asdict(self), **extra}


def bench(
    kernel: Kernel,
    reference: Kernel | Callable[..., Any] | None = None,
    signature: Signature = None,
    *,
    constants: Mapping[str, Any] | None = None,
    sizes: Mapping[str, int] | None = None,
    inputs: Mapping[str, Any] | None = None,
    precision: DType | str | None = None,
    seed: int = 0,
) -> Benchmark:
    """Check `kernel` as `compare` does, then time it at `sizes`. Without a GPU, give the model's prediction."""
    trial = make_trial(Subject(kernel, signature, constants), reference, inputs, precision, None)
    subject, pinned = trial.subject, size_space(trial, sizes or {})
    timed = pinned.typical()
    comparison = run_cases(trial, size_space(trial, {}), 0, seed)
    result = Benchmark(comparison, timed, tuple(name for name in timed if name not in pinned.fixed))
    if not comparison.passed:
        return result
    gpu = driver.gpu(0) if trial.backend == "gpu" else None
    bound = subject.arguments()
    compiled = kernel.compile(*bound.args, **bound.kwargs)
    target = find_target(compiled.arch)
    prediction = compiled.predict(gpu.device.sm_count if gpu else None, **timed)
    result = replace(
        result,
        device=gpu.device.name if gpu else target.name,
        seconds=prediction.seconds,
        predicted_seconds=prediction.seconds,
        bottleneck=prediction.bottleneck,
        flop=prediction.flop,
        bytes=prediction.bytes,
        roofline=roofline(subject.ir, prediction.flop, prediction.bytes, target, gpu),
    )
    if gpu:
        return _measured(result, trial, gpu, Case(timed, layout=TIMED, seed=2 * seed))
    if isinstance(reference, Kernel) and isinstance(trial.reference, KernelReference):
        bound, own = trial.reference.subject.arguments(), trial.reference.own_sizes(timed)
        result = replace(
            result, reference_seconds=reference.compile(*bound.args, **bound.kwargs).predict(**own).seconds
        )
    return result


def _measured(result: Benchmark, trial: Trial, gpu: driver.Gpu, case: Case) -> Benchmark:
    subject, notes = trial.subject, []
    space = size_space(trial, {})
    size = space.check_memory(case.sizes)

    def failed(failure: Failure) -> Benchmark:
        return Benchmark(replace(result.comparison, failure=failure), result.sizes, result.assumed)

    affordable = space.budget * (_NUMPY_SPEEDUP if isinstance(trial.reference, FunctionReference) else 1)
    try:
        exact = subject.survey.work(case.sizes) <= affordable
        values, expectation = trial.prepare(case) if exact else (trial.values(case), None)
        if not exact and (smaller := space.near(case.sizes)):
            if isinstance(outcome := trial.run(replace(case, sizes=smaller)), Failure):
                return failed(outcome)
            notes.append(f"the reference is too slow at these sizes, so values were checked at {spell_sizes(smaller)}")
    except Skipped as reason:
        raise error(Code.ARGUMENTS, f"cannot time `{subject.kernel.name}` at {case}: {reason}") from None

    def fresh(count: int) -> tuple[dict[str, Guarded], list[Values]]:
        arrays = {name: Guarded(values[name], TIMED) for name in subject.arrays}
        return arrays, [values | {name: array.upload() for name, array in arrays.items()} for _ in range(count)]

    def fault_in(arrays: dict[str, Guarded]) -> Failure | None:
        for array in arrays.values():
            array.download()
        outcome = trial.inspect(case, arrays, expectation)
        return outcome if isinstance(outcome, Failure) else None

    # Calls rotate through enough arrays that none is still in L2 when its turn comes again.
    cache = gpu.target().l2_bytes
    count = 1 if size >= 4 * cache else min(1 + math.ceil(2 * cache / max(size, 1)), MAX_SETS)
    if 1 < count < 1 + 2 * cache / max(size, 1):
        notes.append("the arrays are so small that they stay in L2")
    with stopwatch(gpu) as watch:
        launch = subject.launcher(stream=watch.stream)
        arrays, (first,) = fresh(1)
        launch(first)
        if failure := fault_in(arrays):
            return failed(failure)
        once = watch.capture(lambda: launch(first))
        rough = min(watch.seconds(once) for _ in range(2))
        calls = count * math.ceil(min(BURST_SECONDS / max(rough, 1e-6), MAX_CALLS) / count)
        arrays, sets = fresh(count)
        replays = [watch.capture(lambda: [launch(each) for each in sets * (calls // count)])]
        if trial.reference.name:
            theirs = fresh(count)[1] * (calls // count)
            baseline = _baseline(trial, watch, theirs)
            replays += [] if isinstance(baseline, str) else [baseline]
            notes += [f"the reference was not timed: {baseline}"] * isinstance(baseline, str)
        times = [[seconds / calls for seconds in each] for each in watch.race(replays)]
        # The graph's own output can be checked only if the kernel is idempotent.
        if not subject.survey.read.intersection(subject.survey.written) and (failure := fault_in(arrays)):
            return failed(failure)
    low, median, high = statistics.quantiles(times[0])
    return replace(
        result,
        measured=True,
        seconds=median,
        spread=(high - low) / median,
        reference_seconds=statistics.median(times[1]) if times[1:] else None,
        notes=tuple(notes),
    )


def _baseline(trial: Trial, watch: Stopwatch, sets: list[Values]) -> Replay | str:
    """A graph that calls the reference on each set of arrays, or why there is none."""
    reference = trial.reference
    if isinstance(reference, KernelReference):
        launch = reference.subject.launcher(stream=watch.stream)
        renamed = [{reference.names[name]: value for name, value in each.items()} for each in sets]
        launch(renamed[0])
        return watch.capture(lambda: [launch(each) for each in renamed])
    if not find_spec("torch"):
        return "a function needs torch to run on the GPU"
    import torch

    try:
        tensors = [
            {name: torch.from_dlpack(v) if isinstance(v, DeviceArray) else v.item() for name, v in each.items()}
            for each in sets
        ]
        stream, graph = torch.cuda.ExternalStream(watch.stream), torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            reference.call(tensors[0])
        with torch.cuda.graph(graph):
            for each in tensors:
                reference.call(each)
    except Exception as fault:
        return f"on torch tensors it raised {type(fault).__name__}"

    def replay() -> None:
        with torch.cuda.stream(stream):
            graph.replay()

    return replay
