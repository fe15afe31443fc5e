"""Comparing a kernel with a reference over many cases."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from tiledsl.diagnostics import Code, Error, error
from tiledsl.ir.dtypes import DType
from tiledsl.jit.kernel import Kernel
from tiledsl.jit.options import BACKENDS
from tiledsl.jit.sizes import checked_sizes
from tiledsl.runtime import driver
from tiledsl.testing.cases import Case, cases, try_smaller
from tiledsl.testing.references import reference_for
from tiledsl.testing.report import Comparison, Failure
from tiledsl.testing.sizes import SizeSpace
from tiledsl.testing.subject import Signature, Subject
from tiledsl.testing.tolerance import PRECISIONS
from tiledsl.testing.trial import Skipped, Trial

RANDOM_CASES = 10
BUDGETS = {"interpreter": 20_000, "scheduled": 10_000, "emulator": 1_500, "gpu": 200_000}
"""The most work for one case. On a GPU, it is the reference that takes the time."""
_DEPEND_ON_SIZES = (Code.PROTOCOL, Code.DEADLOCK, Code.RACE, Code.UNWRITTEN, Code.ASSERTION, Code.OUT_OF_BOUNDS)


def has_gpu() -> bool:
    try:
        driver.gpu(0).target()
    except Error:
        return False
    return True


def compare(
    kernel: Kernel,
    reference: Kernel | Callable[..., Any] | None = None,
    signature: Signature = None,
    *,
    constants: Mapping[str, Any] | None = None,
    sizes: Mapping[str, int] | None = None,
    inputs: Mapping[str, Any] | None = None,
    precision: DType | str | None = None,
    backend: str | None = None,
    random_cases: int = RANDOM_CASES,
    seed: int = 0,
    shrink: bool = True,
) -> Comparison:
    """Run `kernel` and `reference` on many arguments of the types in `signature`, and report the smallest that fails.

    `sizes` are held fixed. `inputs` gives some parameters a value, or a function of `(rng, sizes)` that makes one.
    `precision` is a type that the kernel is meant to round to on the way, though its arguments are wider.
    """
    trial = make_trial(Subject(kernel, signature, constants), reference, inputs, precision, backend)
    return run_cases(trial, size_space(trial, sizes or {}), random_cases, seed, shrink)


def assert_matches(kernel: Kernel, reference: Kernel | Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Like `compare`, but a failure raises an `AssertionError` with the report."""
    comparison = compare(kernel, reference, *args, **kwargs)
    if not comparison.passed:
        raise AssertionError(str(comparison))


def make_trial(
    subject: Subject,
    reference: object,
    inputs: Mapping[str, Any] | None,
    precision: DType | str | None,
    backend: str | None,
) -> Trial:
    if backend is None:
        backend = "gpu" if has_gpu() else subject.kernel._options.backend
        # Interpreting a kernel to compare it with its own interpretation could never fail.
        backend = "scheduled" if backend == "interpreter" and reference is None else backend
    if backend not in BUDGETS:
        raise error(Code.OPTION, f"the back end must be one of {', '.join(BACKENDS)} and gpu, found {backend!r}")
    if backend == "gpu":
        driver.gpu(0).target()
    if precision is not None and str(precision) not in PRECISIONS:
        raise error(Code.OPTION, f"the precision must be a float type such as bf16, or tf32, found {precision!r}")
    for name in inputs or ():
        if name not in subject.types:
            advice = f"its arguments are {', '.join(subject.types)}"
            raise error(Code.ARGUMENTS, f"`{subject.kernel.name}` has no argument `{name}`", help=advice)
    stated = str(precision) if precision else None
    return Trial(subject, reference_for(reference, subject), backend, inputs or {}, stated)


def size_space(trial: Trial, sizes: Mapping[str, int]) -> SizeSpace:
    subject = trial.subject
    numbers = {name: value for name, value in {**subject.numbers, **trial.given}.items() if not callable(value)}
    fixed = {name: value for name, value in numbers.items() if name in subject.survey.tiles} | dict(sizes)
    return SizeSpace(subject, checked_sizes(subject.ir, fixed), BUDGETS[trial.backend])


def run_cases(trial: Trial, space: SizeSpace, random_cases: int, seed: int, shrink: bool = True) -> Comparison:
    for name, value in (("random_cases", random_cases), ("seed", seed)):
        if type(value) is not int or value < 0:
            raise error(Code.OPTION, f"`{name}` must be an integer of at least 0, found {value!r}")
    judged, substantial, share, failure = 0, False, 0.0, None
    skipped: Counter[str] = Counter()
    for case in cases(space, random_cases, seed, trial.backend == "gpu"):
        try:
            outcome = trial.run(case)
        except Skipped as reason:
            skipped[str(reason)] += 1
            continue
        judged += 1
        if isinstance(outcome, Failure):
            failure = outcome
            break
        substantial, share = substantial or all(case.sizes[name] for name in space.tiles), max(share, outcome)
    kernel = trial.subject.kernel
    if not (failure or substantial):
        why = next(iter(skipped), "no sizes were found that its assertions accept")
        advice = "give sizes that it accepts, and `inputs` for arguments whose values matter"
        raise error(Code.ARGUMENTS, f"`{kernel.name}` could not be tested: {why}", kernel._source.location, advice)
    least = _shrunk(failure, trial, space) if failure and shrink else failure
    first = None if least is failure else failure
    return Comparison(kernel.name, trial.reference.name, trial.backend, judged, dict(skipped), share, least, first)


def _shrunk(failure: Failure, trial: Trial, space: SizeSpace) -> Failure:
    if any(diagnostic.code not in _DEPEND_ON_SIZES for diagnostic in failure.diagnostics):
        return failure

    def fails(case: Case) -> bool:
        nonlocal failure
        try:
            outcome = trial.run(case)
        except (Skipped, Error):
            return False
        if not isinstance(outcome, Failure) or outcome.kind != failure.kind:
            return False
        failure = outcome
        return True

    try_smaller(failure.case, space, fails)
    return failure
