"""How far a right result may be from the reference, measured from the reference itself.

The reference runs in float64, which gives the exact result. It then runs in float32 a few times, each time with its
inputs nudged by as much as a rounding would move them. How far those runs land from the exact result is each element's
*noise*: the sum of 4096 products that nearly cancel is allowed more than its own size suggests, and a copy very little.

An element is wrong if it is off by more than `MOST` times its noise, plus a unit in its last place. An array is also
wrong if its typical error is more than `TYPICAL` times the noise, which is how a narrow accumulator shows.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tiledsl.ir import dtypes
from tiledsl.ir.dtypes import DType
from tiledsl.semantics import Array, numpy_dtype
from tiledsl.testing.references import KernelReference, Reference
from tiledsl.testing.subject import Subject, Values

PRECISIONS = {
    **{
        name: dtype
        for name, dtype in (dtypes.BY_NAME | dtypes.BY_SHORT_NAME).items()
        if dtype.is_float and dtype.is_fp8 == dtype.is_narrow
    },
    "tf32": dtypes.float16,
}
"""tf32 has the bits of float16, and the range of float32."""
MOST, TYPICAL = 6.0, 2.5
_SAMPLES = (2, 8, 24)
"""Few runs can underestimate the noise, so a result that looks wrong is judged again with more."""
_BEYOND_DOUBT = 8.0
_LEAST_ROW, _LEAST_FOR_TYPICAL = 8, 16


def roundoff(dtype: DType) -> float:
    return float(ml_dtypes.finfo(numpy_dtype(dtype)).eps) / 2


@dataclass(frozen=True)
class Judgement:
    wrong: Array
    allowed: Array
    share: float
    """The part of the tolerance that the result takes; above 1 it fails."""
    typical: float | None = None
    """The typical error in multiples of the noise, if only that is too large."""


class Expectation:
    """The right results for one case. The kernel may round to `precision`, besides its arguments' types."""

    def __init__(self, subject: Subject, reference: Reference, values: Values, precision: str | None) -> None:
        self._subject, self._reference, self._values = subject, reference, values
        self.exact = reference.run(values, dtypes.float64)
        floats = {name: type.dtype for name, type in subject.arrays.items() if type.dtype.is_float}
        self._inputs = {name: roundoff(dtype) for name, dtype in floats.items() if reference.start(name) == "values"}
        rounds_to = [PRECISIONS[precision]] if precision else []
        self._in_halves = precision != "tf32" and dtypes.float16 in rounds_to
        self._allowance = max(map(roundoff, [*rounds_to, *reference.roundings]), default=0.0)
        self._wide = dtypes.float64 if dtypes.float64 in floats.values() else dtypes.float32
        self._own: dict[str, Array] | None = None
        self._samples: dict[float, list[dict[str, Array]]] = {}
        arrays = [array for array in self.exact.values() if array.size]
        sizes = [array.size for array in arrays] or [1]
        self._terms = max([max(sizes) // min(sizes), *(size for array in arrays for size in array.shape)])

    def overflows(self, results: dict[str, Array] | None = None) -> bool:
        """Whether the reference has made an infinity or a NaN."""
        return not all(np.isfinite(array.astype(np.float64)).all() for array in (results or self.exact).values())

    def judge(self, name: str, found: Array) -> Judgement:
        dtype, exact = self._subject.arrays[name].dtype, self.exact[name]
        with np.errstate(all="ignore"):
            if _same(found, exact.astype(found.dtype)).all():
                return Judgement(np.zeros(found.shape, bool), np.zeros(found.shape), 0.0)
            for count in _SAMPLES:
                samples = [sample[name] for sample in self._sampled(dtype, count)]
                own = self._as_written()[name]
                if dtype.is_float:
                    judgement = judge_floats(found, exact, own, samples, self._summing(dtype), self._underflow(dtype))
                else:
                    wrong = np.logical_and.reduce([found != other for other in (exact, own, *samples)])
                    judgement = Judgement(wrong, np.zeros(found.shape), math.inf if wrong.any() else 0.0)
                if judgement.share <= 1 or (dtype.is_float and count > _SAMPLES[0] and judgement.share > _BEYOND_DOUBT):
                    break
        return judgement

    def _as_written(self) -> dict[str, Array]:
        if self._own is None:
            self._own = self._reference.run(
                self._values, None if isinstance(self._reference, KernelReference) else self._wide
            )
            # A reference that overflows in float32 says nothing there about rounding.
            if self.overflows(self._own) and not self.overflows():
                self._wide = dtypes.float64
        return self._own

    def _summing(self, output: DType) -> float:
        """The relative error of sums in another order. Tensor cores truncate, so their errors add up linearly."""
        unit = roundoff(output if output is dtypes.float64 else dtypes.float32)
        return unit * (4 + math.sqrt(self._terms) + self._terms / 32)

    def _underflow(self, output: DType) -> float:
        """A GPU may flush what is subnormal in float32, and a subnormal float16 may go on to multiply an input."""
        halves = [name for name in self._inputs if self._subject.arrays[name].dtype is output is dtypes.float16]
        largest = max((float(np.abs(self._values[name]).max(initial=0)) for name in halves), default=0.0)
        largest = max(largest, 1.0) if self._in_halves else largest
        flushed = np.finfo(np.float64 if output is dtypes.float64 else np.float32).smallest_normal
        return max(float(flushed), min(largest, 2.0**16) * 2.0**-26)

    def _sampled(self, output: DType, count: int) -> list[dict[str, Array]]:
        """A kernel may round as coarsely as its narrowest input, unless the output is finer than that."""
        self._as_written()
        coarsest, floor = max(self._inputs.values(), default=0.0), self._summing(output)
        unit = max(min(coarsest, roundoff(output) if output.is_float else 0.0), self._allowance, floor)
        samples = self._samples.setdefault(unit, [])
        while len(samples) < count and self._reference.can_widen:
            nudged = {
                name: nudged_by(self._values[name], unit if own == coarsest else floor, len(samples) * 1000 + number)
                for number, (name, own) in enumerate(self._inputs.items())
            }
            samples.append(self._reference.run({**self._values, **nudged}, self._wide))
        return samples[:count]


def nudged_by(array: Array, unit: float, seed: int) -> Array:
    """Each nudge is a hash of its value, so that equal values stay equal and ties are not broken."""
    values = array.astype(np.float64).reshape(-1)
    bits = values.view(np.uint64) ^ np.random.default_rng(seed).integers(1 << 63, dtype=np.uint64)
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        bits = (bits ^ (bits >> 31)) * np.uint64(multiplier)
    return np.asarray(values * (1 + unit * ((bits >> 11) / 2.0**52 - 1))).reshape(array.shape)


def _same(found: Array, expected: Array) -> Array:
    return np.asarray((found == expected) | ((found != found) & (expected != expected)))


def _row_mean(values: Array) -> Array:
    """Over the last axes, as many of them as make a row long enough to average."""
    first = values.ndim
    while first and math.prod(values.shape[first:]) < _LEAST_ROW:
        first -= 1
    return np.asarray(values.mean(tuple(range(first, values.ndim)), keepdims=True))


def judge_floats(
    found: Array, exact: Array, own: Array, samples: list[Array], summing: float, least: float
) -> Judgement:
    info, dtype = ml_dtypes.finfo(found.dtype), found.dtype
    same = _same(found, exact.astype(dtype)) | _same(found, own.astype(dtype))
    found, exact, own = (array.astype(np.float64) for array in (found, exact, own))
    finite, most = np.isfinite(exact), float(info.max)
    size = np.where(finite, np.minimum(np.abs(exact), most), 0)
    place = 2.0 ** np.floor(np.log2(np.maximum(size, float(info.smallest_normal)))) * float(info.eps)

    errors = [np.maximum(np.abs(own - exact) - place / 2, 0), *(sample - exact for sample in samples)]
    squares = sum((np.nan_to_num(error**2, nan=0, posinf=0) for error in errors), np.zeros(())) / max(len(samples), 1)
    noise = np.maximum(np.sqrt(np.maximum(squares, _row_mean(np.asarray(squares)))), summing * size)
    noise = np.maximum(noise, least)
    allowed = np.asarray(MOST * noise + place)

    error = np.abs(np.clip(found, -most, most) - np.clip(exact, -most, most))
    error = np.where(finite & ~np.isnan(error), error, np.where(same, 0, np.inf))
    error = np.where(same & np.isinf(error), 0, error)
    # Where a nudge takes the reference out of its domain, as below zero in a square root, any result will do.
    for sample in samples:
        error = np.where(finite & np.isnan(sample), 0, error)
    shares = np.where(same, 0, error / allowed)
    share, wrong = float(shares.max()), np.asarray(shares > 1)
    multiples = np.asarray(error / np.hypot(noise, place / math.sqrt(12)))
    if share > 1 or found.size < _LEAST_FOR_TYPICAL:
        return Judgement(wrong, allowed, share)
    typical = math.sqrt(np.mean(np.minimum(multiples, 2 * MOST) ** 2))
    if typical <= TYPICAL:
        return Judgement(wrong, allowed, max(share, typical / TYPICAL))
    return Judgement(multiples > TYPICAL, allowed, typical / TYPICAL, typical)
