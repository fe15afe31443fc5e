"""The autotuner: it times a kernel's best few choices, and then some plans for the fastest of them.

Candidates run on copies of the arrays that they write. One whose results differ from most others' is never chosen.
"""

from __future__ import annotations

import functools
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from tiledsl.diagnostics import Code, Error, Location, error
from tiledsl.jit.autotune.agreement import agree, tolerance_for
from tiledsl.jit.autotune.candidates import best_choices, nearby_plans
from tiledsl.jit.autotune.report import Trial, Tuning, settings_of, spell_settings
from tiledsl.jit.autotune.workers import Workers, worker_count
from tiledsl.jit.autotune_cache import Call
from tiledsl.jit.call_site import call_site
from tiledsl.jit.choices import Candidate
from tiledsl.jit.loading import launcher_for
from tiledsl.runtime import driver
from tiledsl.runtime.autotune_copies import AutotuneCopies
from tiledsl.runtime.expressions import evaluate
from tiledsl.runtime.interop import stream_handle
from tiledsl.runtime.timing import Stopwatch, stopwatch

_BURST_SECONDS = 1e-3
_NOISE = 1.01
"""The first candidate, which is the cost model's choice, is kept unless another is faster by more than this factor."""

Results = Mapping[str, NDArray[Any]]


@dataclass
class _Loaded:
    candidate: Candidate
    trial: Trial
    launch: Callable[[], None]


class _Autotuner:
    def __init__(self, call: Call, choices: Sequence[Candidate], watch: Stopwatch) -> None:
        self._call, self._watch, self._target = call, watch, call.gpu.target(call.options.arch)
        written = {a.name for choice in choices for a in choice.specialization.interface.arguments if a.written}
        self._copies = AutotuneCopies(call.gpu, call.arguments, sorted(written))
        self._name, self._cubins = call.choices.specializations.source.binder.name, set[bytes]()
        self.trials: list[Trial] = []

    def say(self, text: str) -> None:
        print(f"tuning {self._name}: {text}", file=sys.stderr, flush=True)

    def load(self, candidates: Sequence[Candidate]) -> list[_Loaded]:
        """Compile and load the candidates, leaving out those that fail or that repeat an earlier cubin."""
        jobs = [(candidate, self._call.options.merged(candidate.changes)) for candidate in candidates]
        self.say(f"compiling {len(jobs)} candidate{'s' * (len(jobs) != 1)}")
        if len(jobs) > 1 and worker_count() > 1:
            workers = Workers()
            try:
                for candidate, options in jobs:
                    candidate.specialization.compile_in(workers, self._target, options)
                workers.shutdown()
            finally:
                workers.shutdown(wait=False, cancel_futures=True)
        loaded = []
        for candidate, options in jobs:
            trial, arguments = Trial(*settings_of(candidate)), self._copies.arguments
            try:
                cubin = candidate.specialization.compiled(self._target, options).cubin
                launcher = launcher_for(
                    candidate.specialization, options, self._call.gpu, arguments, self._watch.stream
                )
            except Error as fault:
                trial.problem = fault.diagnostics[0].message
            else:
                if cubin in self._cubins:
                    continue
                self._cubins.add(cubin)
                loaded.append(_Loaded(candidate, trial, functools.partial(launcher, arguments)))
            self.trials.append(trial)
        return loaded

    def agreeing(self, loaded: Sequence[_Loaded], settled: bool) -> list[_Loaded]:
        """The largest group whose results agree, or the first candidate's group if that is `settled` as right."""
        groups: list[tuple[Results, list[_Loaded]]] = []
        tolerance = tolerance_for(self._call.arguments)
        for each in loaded:
            self._copies.restore(self._watch.stream)
            try:
                each.launch()
                results = self._copies.results()
            except Error as fault:
                about = f"while tuning `{self._name}` with {spell_settings(each.trial)}"
                raise Error(replace(d, message=f"{about}: {d.message}") for d in fault.diagnostics) from None
            for expected, members in groups:
                if all(agree(results[name], expected[name], tolerance) for name in results):
                    members.append(each)
                    break
            else:
                groups.append((results, [each]))
        right = groups[0][1] if settled else max((members for _, members in groups), key=len)
        if wrong := [each.trial for _, members in groups if members is not right for each in members]:
            for trial in wrong:
                trial.problem = "its results differ from the others'"
            site = call_site() or Location(self._name, 0)
            message = "\n".join([f"tuning `{self._name}` left out candidates that disagree:", *map(str, wrong)])
            warnings.warn_explicit(message, RuntimeWarning, site.file, site.line)
        return right

    def fastest(self, loaded: Sequence[_Loaded]) -> _Loaded:
        restore = functools.partial(self._copies.restore, self._watch.stream)
        medians = self._watch.medians([each.launch for each in loaded], _BURST_SECONDS, restore)
        for each, seconds in zip(loaded, medians, strict=True):
            each.trial.seconds = seconds
            self.say(str(each.trial))
        return loaded[medians.index(min(medians)) if min(medians) * _NOISE < medians[0] else 0]


def measure(call: Call, favourite: Candidate, ranked: Iterator[Candidate]) -> tuple[Candidate, Tuning]:
    """`favourite` is the model's choice. If that cannot be launched, the error is the one that a call would get."""
    predicted, options = favourite.specialization, call.options.merged(favourite.changes)
    predicted.checker(call.arguments)(call.arguments)
    launcher = launcher_for(predicted, options, call.gpu, call.arguments, stream_handle(call.options.stream))
    with call.gpu.current():
        if driver.is_capturing(launcher.stream_for(call.arguments)):
            raise error(
                Code.DEVICE, "nothing can be measured while a graph is captured", help="tune before the capture"
            )
    constraints, target = call.options.constraints, call.gpu.target(call.options.arch)
    choices = best_choices(favourite, ranked)
    with stopwatch(call.gpu) as watch:
        tuner = _Autotuner(call, choices, watch)
        best = tuner.fastest(tuner.agreeing(tuner.load(choices), settled=False))
        compiled = best.candidate.specialization.compiled(target, call.options.merged(best.candidate.changes))
        launches = () if compiled.plan.phases else compiled.description.launches
        grids = ([evaluate(count, call.arguments) for count in each.grid] for each in launches)
        plans = nearby_plans(compiled.plan, any(math.prod(grid) < call.gpu.device.sm_count for grid in grids))
        changes = [
            {**best.candidate.changes, name: value} for name, value in plans if getattr(constraints, name) is None
        ]
        nearby = [] if constraints.plan else [best.candidate._replace(changes=change) for change in changes]
        if nearby and (others := tuner.load(nearby)):
            best = tuner.fastest(tuner.agreeing([best, *others], settled=True))
        tuner.say(f"chose {best.trial}")
    return best.candidate, Tuning(*settings_of(best.candidate), best.trial.seconds, tuner.trials)
