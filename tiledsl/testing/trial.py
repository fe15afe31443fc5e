"""One case: making its arguments, running the kernel on them, and judging what it left."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tiledsl.diagnostics import Code, Error, error
from tiledsl.ir.table import has_schedule
from tiledsl.semantics import Array, numpy_dtype
from tiledsl.testing import inputs
from tiledsl.testing.cases import Case
from tiledsl.testing.guard_bands import Guarded
from tiledsl.testing.references import Reference
from tiledsl.testing.report import Failure, Tiles
from tiledsl.testing.sizes import shape_of
from tiledsl.testing.subject import Subject, Values
from tiledsl.testing.survey import Positions
from tiledsl.testing.tolerance import Expectation, Judgement

_JITTERED_RUNS, _SEEDS = 4, 3
_SLIGHT = 0.05
"""Errors below this part of the largest value may well be rounding."""


class Skipped(Exception):
    """The case cannot be judged, for the reason given."""


@dataclass(frozen=True)
class Trial:
    subject: Subject
    reference: Reference
    backend: str
    given: Mapping[str, Any]
    """For some parameters, a value, or a function from a random generator and the sizes to one."""
    precision: str | None

    def values(self, case: Case, limit: int | None = None) -> dict[str, Any]:
        """With `limit`, all integers that are drawn are positions below it."""
        values = {}
        value: Any
        for number, (name, type) in enumerate(self.subject.types.items()):
            rng = np.random.default_rng([case.seed, number])
            if name in self.given:
                value = self._given(name, rng, case)
            elif name in self.subject.arrays:
                value = self._array(name, rng, case, limit)
            else:
                drawn = rng.uniform(0.25, 1.75) if type.dtype.is_float else rng.integers(2)
                value = case.sizes.get(name, self.subject.numbers.get(name, drawn))
            array = np.asarray(value).astype(numpy_dtype(type.dtype))
            values[name] = array if name in self.subject.arrays else array[()]
        return values

    def _given(self, name: str, rng: np.random.Generator, case: Case) -> Array:
        value, type = self.given[name], self.subject.arrays.get(name)
        try:
            made = np.asarray(value(rng, dict(case.sizes)) if callable(value) else value)
            made = made.astype(numpy_dtype(self.subject.types[name].dtype))
            return np.broadcast_to(made, shape_of(type, case.sizes) if type else ())
        except Exception as fault:
            message = f"making the input `{name}` for {case} raised {fault.__class__.__name__}: {fault}"
            advice = "an input is a number, or a function of `(rng, sizes)` that returns values of the right shape"
            raise error(Code.PYTHON_EXCEPTION, message, help=advice) from fault

    def _array(self, name: str, rng: np.random.Generator, case: Case, limit: int | None) -> Array:
        type, start = self.subject.arrays[name], self.reference.start(name)
        shape, use = shape_of(type, case.sizes), self.subject.survey.positions.get(name)
        if start == "zeros":
            return np.zeros(shape)
        if start == "poison":
            return inputs.poison(rng, shape, type.dtype, case.seed % 2 == 0 and case.distribution not in inputs.EXTREME)
        if limit is not None and type.dtype.is_integer:
            use = replace(use or Positions(), limits={limit})
        if not use:
            return inputs.draw(rng, shape, type.dtype, case.distribution)
        limits = [case.sizes[size] if isinstance(size, str) else size for size in use.limits]
        positions = inputs.draw_positions(rng, shape, type.dtype, use, min(limits, default=16))
        if positions is None:
            raise Skipped(f"`{name}` needs more positions than its axis has")
        return positions

    def run(self, case: Case) -> Failure | float:
        """A failure, or else the share of the tolerance that the result took."""
        (values, expectation), share = self.prepare(case), 0.0
        for options in self._interleavings(case):
            arrays = self._execute(case, values, options)
            outcome = arrays if isinstance(arrays, Failure) else self.inspect(case, arrays, expectation)
            if isinstance(outcome, Failure):
                return outcome
            share = max(share, outcome)
        return share

    def prepare(self, case: Case) -> tuple[dict[str, Any], Expectation]:
        """A reference may index with integers that the kernel does not, so they are narrowed until it takes them."""
        limits = sorted({size for type in self.subject.arrays.values() for size in shape_of(type, case.sizes)})
        values = self.values(case)
        while True:
            try:
                return values, self._expect(case, values)
            except Error as fault:
                if not (isinstance(fault.__cause__, IndexError) and limits):
                    raise
                values = self.values(case, limits.pop())

    def _expect(self, case: Case, values: Values) -> Expectation:
        try:
            expectation = Expectation(self.subject, self.reference, values, self.precision)
        except Error as fault:
            code = fault.diagnostics[0].code
            if code == Code.PYTHON_EXCEPTION and 0 in case.sizes.values():
                raise Skipped("the reference refuses a size of 0") from None
            if code == Code.ASSERTION:
                raise Skipped("an assertion of the reference fails") from None
            first = replace(fault.diagnostics[0], message=f"{fault.diagnostics[0].message} (at {case})")
            raise Error([first, *fault.diagnostics[1:]]) from fault.__cause__
        if case.distribution in inputs.EXTREME and expectation.overflows():
            raise Skipped("the reference is not finite on extreme values")
        return expectation

    def _interleavings(self, case: Case) -> list[dict[str, Any]]:
        if self.backend == "gpu":
            return [{}] + [{"jitter": True}] * _JITTERED_RUNS * case.repeated
        concurrent = self.backend != "interpreter" or has_schedule(self.subject.ir)
        runs = _SEEDS if case.repeated and concurrent else 1
        return [{"backend": self.backend, "seed": case.seed + run} for run in range(runs)]

    def _execute(self, case: Case, values: Values, options: dict[str, Any]) -> Failure | dict[str, Guarded]:
        arrays = {name: Guarded(values[name], case.layout) for name in self.subject.arrays}
        views = {**values, **{name: array.view() for name, array in arrays.items()}}
        launch = self.subject.launcher(**options)
        try:
            if self.backend != "gpu":
                launch(views)
                return arrays
            launch({**values, **{name: array.upload() for name, array in arrays.items()}})
            for array in arrays.values():
                array.download()
            return arrays
        except Error as fault:
            if self.subject.kernel._options.constraints.plan and fault.diagnostics[0].code == Code.CONSTRAINTS:
                raise Skipped(fault.diagnostics[0].message) from None
            if not self._is_refused(views):
                return Failure("error", case, "the kernel did not finish", diagnostics=tuple(fault.diagnostics))
        # A kernel that reshapes an array cannot take the guards between its rows.
        if case.layout == "aligned":
            return self._execute(replace(case, layout="dense"), values, options)
        raise Skipped("the kernel refuses the arguments")

    def _is_refused(self, views: Values) -> bool:
        """Whether the call broke what the kernel asks of its arguments."""
        bound = self.subject.arguments(views)
        try:
            self.subject.kernel.trace(*bound.args, **bound.kwargs)
        except Error:
            return True
        return False

    def inspect(self, case: Case, arrays: Mapping[str, Guarded], expectation: Expectation | None) -> Failure | float:
        """Without an expectation, only the guards and the inputs are looked at."""
        share, survey = 0.0, self.subject.survey
        for name, array in arrays.items():
            if stray := array.stray_bytes():
                return Failure("guard", case, f"{stray} bytes around `{name}` were overwritten", name)
            if name not in survey.written and (changed := array.changed()).any():
                return Failure("input", case, f"the input `{name}` was changed", name, Tiles.of(changed, None))
            if expectation:
                judgement = expectation.judge(name, array.view())
                if judgement.share > 1:
                    return self._mismatch(case, name, array, expectation.exact[name], judgement)
                share = max(share, judgement.share)
        return share

    def _mismatch(self, case: Case, name: str, array: Guarded, exact: Array, judgement: Judgement) -> Failure:
        found, wrong, advice = array.view(), judgement.wrong, None
        tiles = Tiles.of(wrong, self.subject.survey.output_tiles.get(name))
        first = tuple(np.argwhere(wrong)[0].tolist())
        digits = "{:.7g}" if self.subject.arrays[name].dtype.is_float else "{}"
        shown = [digits.format(values[first].item()) for values in (found, exact)]
        example = f"{name}{list(first)} is {shown[0]}, and should be {shown[1]}"
        if judgement.typical:
            message = f"`{name}` is typically {judgement.typical:.1f} times as far off as rounding explains: {example}"
        else:
            margin = f" within {judgement.allowed[first]:.2g}" if judgement.allowed[first] else ""
            message = f"{np.count_nonzero(wrong)} of {wrong.size} elements of `{name}` are wrong: {example}{margin}"
        with np.errstate(all="ignore"):
            errors, size = np.abs(found.astype(np.float64) - exact)[wrong], np.abs(exact.astype(np.float64)).max()
        if self.reference.start(name) == "poison" and not array.changed()[wrong].any():
            advice = "the wrong elements still hold the poison that they started with"
        elif self.subject.arrays[name].dtype.is_float and errors.max() < _SLIGHT * size:
            advice = "the errors are slight; if the kernel is meant to round to a narrower type, give it as `precision`"
        return Failure("mismatch", case, message, name, tiles, advice)
