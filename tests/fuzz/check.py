"""Running one case on several back ends, and comparing every array with the interpreter's."""

import itertools
import re
import traceback
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

import tiledsl as tile
from tests.backends import Backend, chosen_options
from tests.faults.views import guards_intact
from tests.fuzz.collisions import collides
from tests.fuzz.extremes import WITHIN_AN_ULP
from tests.fuzz.plans import random_plan
from tiledsl.diagnostics import Code
from tiledsl.ir.launch import TensorMapParameter
from tiledsl.passes.pipeline import RESTRUCTURE, SIMPLIFY, observed

RESTRUCTURING = {"halve_accumulators", "unroll_loops", *(each.name for each in RESTRUCTURE)}
BEFORE = {second.name: first.name for first, second in itertools.pairwise(SIMPLIFY)}


@dataclass(frozen=True)
class Failure:
    backend: str
    kind: str
    """What failures with one cause have in common."""
    detail: str
    report: str = ""

    def __str__(self):
        return f"{self.backend}: {self.kind}: {self.detail}"


@dataclass(frozen=True)
class Outcome:
    failure: Failure | None = None
    dropped: tuple[str, ...] = ()
    """The constraints that had to go before there was a plan."""
    reached: tuple[str, ...] = ()
    """The features of the compiler that the kernel was seen to use."""


def check(case, backends):
    changes, last = set(), [(None, None)]

    def note(name, _, kernel):
        changes.update(
            [name] if name in RESTRUCTURING and last[0][0] == BEFORE[name] and kernel is not last[0][1] else []
        )
        last[0] = name, kernel

    with observed(note):
        outcome = _check(case, backends)
    return replace(outcome, reached=(*outcome.reached, *changes))


def _check(case, backends):
    options, dropped, name = dict(case.options), [], "interpreter"
    try:
        kernel = tile.from_source(case.source()).with_options(seed=case.seed)
        if case.family == "collisions" and collides(case):
            return _expect_refusals(kernel, case, backends)
        expected = _run(kernel, case, name)
        if "plan" in options:
            name = "plan"
            options["plan"] = random_plan(kernel, case.arguments().values(), case.seed, options["plan"])
        for name in backends:
            found = None
            while found is None:
                try:
                    found = _run(kernel.with_options(**options), case, name)
                except (tile.Error, pytest.skip.Exception) as fault:
                    unmet = not isinstance(fault, tile.Error) or fault.diagnostics[0].code == Code.CONSTRAINTS
                    if not unmet or not options:
                        raise
                    message = fault.diagnostics[0].message if isinstance(fault, tile.Error) else str(fault)
                    dropped.append(next((o for o in options if o in message), next(iter(options))))
                    del options[dropped[-1]]
            if failure := _compare(name, found, expected, case.family == "extremes"):
                return Outcome(failure, tuple(dropped))
        options |= chosen_options()
        reached = _features(kernel.with_options(**options).compile(*case.arguments().values()))
    except (Exception, pytest.skip.Exception) as fault:
        return Outcome(_describe(name, fault), tuple(dropped))
    return Outcome(None, tuple(dropped), (case.family, *reached))


def _expect_refusals(kernel, case, backends):
    """Positions that come from memory are checked only on the CPU."""
    for name in ("interpreter", *(b for b in backends if b != "gpu" or "table" not in case.source())):
        try:
            _run(kernel, case, name)
        except tile.Error as fault:
            if fault.diagnostics[0].code != Code.OWNERSHIP:
                return Outcome(_describe(name, fault))
        else:
            return Outcome(Failure(name, "missed collision", "the call was not refused"))
    return Outcome(reached=("collisions", "refusal"))


def _features(compiled):
    structure, launches = compiled.plan.structure, compiled._description.launches  # none, if nothing is stored
    maps = [each for launch in launches for each in launch.parameters if isinstance(each, TensorMapParameter)]
    found = {
        "split": structure.split > 1,
        "private table": "red.relaxed.cta.shared" in compiled.ptx,
        "small inbox": "st.async" in compiled.ptx,
        "large inbox": "st.shared::cluster" in compiled.ptx,
        "replicas": structure.replicas > 1,
        "helper": structure.helper,
        "issuer": structure.issuer,
        "no proof with an issuer": any("tensor memory" in each.message for each in compiled.advice),
        "jam": structure.jam > 1,
        "pair": structure.pair,
        "operand in tensor memory": "tcgen05.st.sync.aligned.16x128b" in compiled.ptx,
        "rescale in tensor memory": "tcgen05.st.sync.aligned.16x256b" in compiled.ptx,
        "native scales": "block_scale" in compiled.ptx,
        "multicast": "multicast" in compiled.ptx,
        "ragged map": any(each.offset for each in maps),
        "im2col": any(each.corners for each in maps),
        "strided map": any(each.steps and not each.corners for each in maps),
        "unpacking": "lop3" in compiled.ptx,
    }
    return tuple(name for name, is_used in found.items() if is_used)


def _run(kernel, case, backend):
    arguments = case.arguments()
    Backend(backend).run(kernel, *arguments.values())
    return {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}


def _differences(array, expected, by_bits, ulps):
    if array.dtype.kind in "biu":
        return array != expected
    with np.errstate(invalid="ignore"):
        ours, theirs = array.astype(float), expected.astype(float)
    if not by_bits:  # The sign of a zero depends on the order of a sum.
        return ours != theirs
    first, second = (x.view(f"u{x.itemsize}") for x in (array, expected))
    apart = np.maximum(first, second) - np.minimum(first, second) > ulps
    return np.where(np.isnan(ours) | np.isnan(theirs), np.isnan(ours) != np.isnan(theirs), apart)


def _compare(backend, found, expected, by_bits):
    for name, array in found.items():
        wrong = np.argwhere(_differences(array, expected[name], by_bits, int(name.startswith(WITHIN_AN_ULP))))
        if len(wrong):
            first = tuple(wrong[0].tolist())
            detail = f"{len(wrong)} of {array.size} in {name}; {first} is {array[first]}, not {expected[name][first]}"
            return Failure(backend, "wrong result", detail)
        if array.flags.writeable and not guards_intact(array):
            return Failure(backend, "stray write", f"around {name}")
    return None


def _describe(backend, fault):
    report = "".join(traceback.format_exception(fault))
    if isinstance(fault, tile.Error) and not (fault.__cause__ and fault.diagnostics[0].code == Code.INTERNAL):
        first = fault.diagnostics[0]
        message = first.message.strip().splitlines()[0]
        gist = re.sub(r"`[^`]*`|\w*\d\w*", "_", message)[:50]
        return Failure(backend, f"{first.code.name} ({gist})", f"line {first.line}: {message}"[:200], report)
    while fault.__cause__:
        fault = fault.__cause__
    frame = traceback.extract_tb(fault.__traceback__)[-1]
    kind = f"{type(fault).__name__} in {Path(frame.filename).name}:{frame.name}"
    return Failure(backend, kind, " ".join(str(fault).split())[:200], report)
