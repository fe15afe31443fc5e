"""Arguments on the GPU for a kernel of which only the types are given, drawn as `bench` draws them."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tiledsl.diagnostics import Code, Error, error
from tiledsl.jit.kernel import Kernel
from tiledsl.profiler.measurement import WITHOUT_GPU
from tiledsl.runtime import driver
from tiledsl.testing.cases import Case
from tiledsl.testing.comparison import make_trial, size_space
from tiledsl.testing.guard_bands import TIMED, Guarded
from tiledsl.testing.subject import Signature, Subject
from tiledsl.testing.trial import Skipped


def sample_call(
    kernel: Kernel,
    signature: Signature,
    constants: Mapping[str, Any],
    sizes: Mapping[str, int],
    inputs: Mapping[str, Any],
    seed: int,
) -> tuple[inspect.BoundArguments, dict[str, int], list[str]]:
    """The arguments, their sizes, and the names of those that had to be assumed."""
    try:
        driver.gpu(0)
    except Error as fault:
        first = fault.diagnostics[0]
        raise Error([replace(first, message=f"a profile needs a GPU, but {first.message}", help=WITHOUT_GPU)]) from None
    trial = make_trial(Subject(kernel, signature, constants), None, inputs, None, "gpu")
    subject, space = trial.subject, size_space(trial, sizes)
    chosen = space.typical()
    space.check_memory(chosen)
    case = Case(chosen, layout=TIMED, seed=2 * seed)
    try:
        values = trial.values(case)
    except Skipped as reason:
        raise error(Code.ARGUMENTS, f"cannot profile `{kernel.name}` at {case}: {reason}") from None
    values |= {name: Guarded(values[name], TIMED).upload() for name in subject.arrays}
    return subject.arguments(values), dict(chosen), [name for name in chosen if name not in space.fixed]
