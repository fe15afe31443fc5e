"""Testing and timing a formula, as `tiledsl.testing` does a kernel. Its reference is its own graph, in float64."""

from __future__ import annotations

import contextlib
import math
import random
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tiledsl.diagnostics import Code, Error, error
from tiledsl.fusion.expectations import Expectation
from tiledsl.fusion.formula import Formula, vjp
from tiledsl.fusion.graph.nodes import upstream
from tiledsl.fusion.graph.scalars import value_of
from tiledsl.fusion.inspection import Bound
from tiledsl.fusion.stand_ins import NAMED_SIZE, shape_for, stand_in
from tiledsl.integrations.launching import intercepted, options
from tiledsl.ir.types import ArrayType, TileType
from tiledsl.runtime import DeviceArray, driver, to_device
from tiledsl.runtime.timing import stopwatch
from tiledsl.semantics import numpy_dtype
from tiledsl.targets import find_target
from tiledsl.testing import Benchmark, Comparison, Failure
from tiledsl.testing.benchmark import BURST_SECONDS, MAX_CALLS, MAX_SETS
from tiledsl.testing.cases import Case
from tiledsl.testing.comparison import BUDGETS, has_gpu
from tiledsl.testing.roofline import roofline

_AIMED, _DRAWN = (5, 1, 16, 67, 130, 257), (1, 2, 3, 8, 17, 32, 33, 64, 100, 129, 300)
_MOST_WORK, _DOT_SPEEDUP = 2**22, 32
"""In elements that the evaluator computes, and how many times as many terms of a dot it can sum."""
Sizes = Mapping[str, int]


@dataclass(frozen=True)
class Subject:
    formula: Formula
    has_gradients: bool
    arguments: Mapping[str, Any]
    """A type or a value for each."""
    inputs: Mapping[str, Any]
    """For some, a number or a function of `(rng, sizes)`."""
    fixed: Sizes
    reference: Callable[..., Any] | None

    def __post_init__(self) -> None:
        for name, size in self.fixed.items():
            if name not in self.names or type(size) is not int or size < 0:
                advice = f"the signature names {', '.join(self.names) or 'no size'}"
                raise error(Code.ARGUMENTS, f"`{name}={size}` does not give a size a whole number", help=advice)

    @property
    def names(self) -> list[str]:
        shapes = [each.shape for each in self.arguments.values() if isinstance(each, ArrayType)]
        return list(dict.fromkeys(size for shape in shapes for size in shape if isinstance(size, str)))

    def values(self, sizes: Sizes, seed: int | None) -> dict[str, Any]:
        """Without a seed, the arrays have no memory. Integers are 0 or 1, which suits masks and indices."""
        rng, found = np.random.default_rng(seed or 0), dict(self.arguments)
        for name, kind in self.arguments.items():
            given = self.inputs.get(name)
            if isinstance(kind, TileType):
                number = given(rng, sizes) if callable(given) else given
                default = {"float": 0.25, "bool": True}.get(kind.dtype.kind, 3)
                found[name] = default if number is None else type(default)(number)
            elif isinstance(kind, ArrayType) and seed is None:
                found[name] = stand_in(shape_for(kind, sizes), kind.dtype)
            elif isinstance(kind, ArrayType):
                shape = shape_for(kind, sizes)
                if given is None:
                    given = rng.standard_normal(shape, np.float32) if kind.dtype.is_float else rng.integers(0, 2, shape)
                given = given(rng, sizes) if callable(given) else given
                found[name] = np.broadcast_to(given, shape).astype(numpy_dtype(kind.dtype), order="C")
        return found

    def described(self, sizes: Sizes | None = None) -> Bound:
        inspection = self.formula.backward if self.has_gradients else self.formula
        return inspection._bound((), self.values(sizes or self.fixed, None))

    def run(self, values: Mapping[str, Any], upstreams: Callable[[Any], Any]) -> list[Any]:
        """The results, and then any gradients. `upstreams` makes the gradient of a result."""
        results, pullback = vjp(self.formula, **values) if self.has_gradients else (self.formula(**values), None)
        results = list(results) if isinstance(results, tuple) else [results]
        return [*results, *(pullback(*map(upstreams, results)) if pullback else ())]


def _sent(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: to_device(x) if isinstance(x, np.ndarray) else x for name, x in values.items()}


def _work(bound: Bound) -> float:
    def count(each: Any) -> float:
        terms = math.prod(value_of(x.size, bound.values) for x in (*each.axes, *each.over))
        return terms / (_DOT_SPEEDUP if each.kind == "dot" else 1)

    return max(map(count, upstream(bound.specialization.graph.written)))


def _cases(subject: Subject, random_cases: int, seed: int) -> Iterator[Case]:
    rng, free = random.Random(seed), [name for name in subject.names if name not in subject.fixed]
    aimed = [{name: size + at * (size > 1 and size % 2) for at, name in enumerate(free)} for size in _AIMED]
    for number, sizes in enumerate([*aimed, *({x: rng.choice(_DRAWN) for x in free} for _ in range(random_cases))]):
        yield Case({**sizes, **subject.fixed}, seed=(seed << 20) + number)


def _affordable(subject: Subject, case: Case, budget: float) -> tuple[Case, Bound]:
    """With its first sizes halved, which are most often the batch's."""
    while _work(bound := subject.described(case.sizes)) > budget:
        if not (name := next((x for x, n in case.sizes.items() if n > 3 and x not in subject.fixed), None)):
            raise error(Code.LIMIT, "the float64 reference would take too long", help="write names for the large sizes")
        case = replace(case, sizes={**case.sizes, name: case.sizes[name] // 2})
    return case, bound


def _judged(subject: Subject, case: Case, bound: Bound, backend: str) -> float | Failure:
    values, rng, upstreams = subject.values(case.sizes, case.seed), np.random.default_rng(case.seed + 1), list[Any]()

    def upstream_of(result: Any) -> Any:
        upstreams.append(np.asarray(rng.standard_normal(result.shape)).astype(result.dtype))
        return to_device(upstreams[-1]) if backend == "gpu" else upstreams[-1]

    with contextlib.nullcontext() if backend == "gpu" else options(backend=backend):
        found = subject.run(_sent(values) if backend == "gpu" else values, upstream_of)
    call = subject.formula._sort((), values, lambda each: isinstance(each, np.ndarray))
    expectation, shares = Expectation(bound.specialization, call.arrays, call.numbers, upstreams), [0.0]
    exact, count = list(expectation.exact), len(bound.specialization.graph.results)
    if subject.reference:
        wide = {
            k: x.astype(float) if getattr(x, "dtype", None) and x.dtype.kind in "fV" else x for k, x in values.items()
        }
        try:
            given = subject.reference(**wide)
        except Exception as fault:
            raise error(Code.PYTHON_EXCEPTION, f"the reference raised {type(fault).__name__}: {fault}") from None
        given = [np.asarray(each) for each in (given if isinstance(given, tuple) else [given])]
        if (shapes := [each.shape for each in given]) != [each.shape for each in exact[:count]]:
            return Failure("mismatch", case, f"the reference gives other shapes: {shapes}")
        exact[:count] = given
    floats = [name for name, x in values.items() if isinstance(x, np.ndarray) and x.dtype.kind in "fV"]
    names = [*(f"result {at}" for at in range(count)), *(f"the gradient of `{name}`" for name in floats)]
    for at, (x, name) in enumerate(zip(found, names, strict=False)):
        judgement = expectation.judge(at, x := x.numpy() if isinstance(x, DeviceArray) else x, exact[at])
        if judgement.share > 1:
            worst = tuple(np.argwhere(judgement.wrong)[0].tolist())
            return Failure("mismatch", case, f"{name} has {x[worst]} at {list(worst)}, not {exact[at][worst]}", name)
        shares.append(judgement.share)
    return max(shares)


def compare(subject: Subject, backend: str | None = None, random_cases: int = 10, seed: int = 0) -> Comparison:
    backend = backend or ("gpu" if has_gpu() else "interpreter")
    if backend not in BUDGETS:
        raise error(Code.OPTION, f"the back end must be one of {', '.join(BUDGETS)}, found {backend!r}")
    outcomes, skipped, faults = list[float | Failure](), Counter[str](), list[Error]()
    for case in _cases(subject, random_cases, seed):
        try:
            case, bound = _affordable(subject, case, _MOST_WORK / (16 if backend == "emulator" else 1))
        except Error as fault:  # The formula may not take these sizes.
            faults.append(fault)
            skipped[fault.diagnostics[0].message] += 1
            continue
        outcomes.append(_judged(subject, case, bound, backend))
        if isinstance(outcomes[-1], Failure):
            break
    if not outcomes:
        raise faults[0]
    share = max((each for each in outcomes if not isinstance(each, Failure)), default=0.0)
    failure = outcomes[-1] if isinstance(outcomes[-1], Failure) else None
    reference = subject.reference.__name__ if subject.reference else f"{subject.formula.name} in float64"
    return Comparison(subject.formula.name, reference, backend, len(outcomes), dict(skipped), share, failure)


def _times(subject: Subject, sizes: Sizes, seed: int, gpu: driver.Gpu) -> list[float]:
    """Of a call's launches, which are recorded with their buffers."""
    values, launches = subject.values(sizes, seed), list[tuple[Any, tuple[Any, ...]]]()
    size, cache = sum(getattr(x, "nbytes", 0) for x in values.values()), gpu.target().l2_bytes
    count = 1 if size >= 4 * cache else min(1 + math.ceil(2 * cache / max(size, 1)), MAX_SETS)

    def record(kernel: Any, *args: Any) -> None:
        kernel(*args)
        launches.append((kernel.with_options(stream=watch.stream), args))

    with stopwatch(gpu) as watch:
        with intercepted(record):
            for _ in range(count):
                subject.run(_sent(values), lambda x: to_device(np.ones(x.shape, x.dtype)))
        driver.call("cuCtxSynchronize")

        def replay(times: int = 1) -> None:
            for kernel, args in launches * times:
                kernel(*args)

        replay()
        repeats = math.ceil(min(BURST_SECONDS / max(watch.seconds(watch.capture(replay)), 1e-6), MAX_CALLS / count))
        return [each / repeats / count for each in watch.race([watch.capture(lambda: replay(repeats))])[0]]


def bench(subject: Subject, seed: int = 0) -> Benchmark:
    sizes, comparison = (
        dict.fromkeys(subject.names, NAMED_SIZE) | dict(subject.fixed),
        compare(replace(subject, fixed={}), None, 0, seed),
    )
    result = Benchmark(comparison, sizes, tuple(name for name in sizes if name not in subject.fixed))
    if not comparison.passed:
        return result
    gpu, bound, parts = driver.gpu(0) if comparison.backend == "gpu" else None, subject.described(sizes), []
    for each in bound.prepare(compiles=True):
        for launch, kernel in zip(each.program.launches, each.compiled, strict=True):
            chunk = launch.stage.chunk
            trips = value_of(chunk.size, bound.values) / chunk.rows.attr.number if chunk else 1
            parts.append((kernel, kernel.predict(), trips))
    seconds, flop, moved = (sum(getattr(x, name) * n for _, x, n in parts) for name in ("seconds", "flop", "bytes"))
    if not parts:
        raise error(Code.ARGUMENTS, "at these sizes the formula launches no kernel")
    slowest, prediction, _ = max(parts, key=lambda each: each[1].seconds * each[2])
    target = find_target(slowest.arch)
    result = replace(
        result,
        device=gpu.device.name if gpu else target.name,
        seconds=seconds,
        predicted_seconds=seconds,
        bottleneck=f"{prediction.bottleneck}, in `{slowest.name}`",
        flop=flop,
        bytes=moved,
        roofline=roofline(slowest._specialization.kernel, flop, moved, target, gpu),
    )
    if not gpu:
        return result
    low, median, high = statistics.quantiles(_times(subject, sizes, seed, gpu))
    return replace(result, measured=True, seconds=median, spread=(high - low) / median)
