"""The right results and gradients of one call, from the graph as it was written, and how far a kernel's may be.

The rewritten graph is evaluated a few times with each value nudged by as much as a rounding would move it. How far that
moves each element is its noise, by which `testing/tolerance.py` judges it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tiledsl.fusion.gradients import differentiate
from tiledsl.fusion.graph.evaluator import Array, evaluate
from tiledsl.fusion.graph.rewriting import Notes
from tiledsl.fusion.specialization import Specialization
from tiledsl.fusion.tracing.trace import values_of
from tiledsl.ir.dtypes import DType, float16, float32
from tiledsl.testing.tolerance import Judgement, judge_floats, nudged_by, roundoff

_SAMPLES = (2, 8, 24)
_SLACK = 2
"""Values are rounded more often than the graph shows, as an online sum is."""


class Expectation:
    """`upstreams` has a gradient for each result, or is empty. The gradients then follow the results."""

    def __init__(
        self, found: Specialization, arrays: Sequence[Array], numbers: Sequence[Any], upstreams: Sequence[Array] = ()
    ) -> None:
        graph = found.graph
        self._inputs = dict(zip(graph.inputs, arrays, strict=True))
        self._values = values_of(arrays, graph.scalars, numbers)
        written, self._final = list(graph.written), list(graph.results)
        if upstreams:
            backward = found.backward
            self._inputs |= dict(zip(backward.upstreams, upstreams, strict=True))
            gradients = differentiate(graph.written, backward.seeds, backward.varying, Notes())
            written += [x.as_result(0, each.dtype) for x, each in zip(gradients, backward.varying, strict=True)]
            self._final += backward.gradients
        self.exact = evaluate(written, self._inputs, self._values)
        self._rewritten = evaluate(self._final, self._inputs, self._values)
        self._terms = max(size for x in (*arrays, *self.exact) for size in (1, *x.shape))
        self._sampled = functools.cache(self._sample)

    def _sample(self, seed: int) -> list[Array]:
        def rounded(array: Array, dtype: DType) -> Array:
            unit = roundoff(dtype) * (_SLACK if dtype.bits < 32 else 4 + math.sqrt(self._terms))
            nudged = nudged_by(np.array(array), unit, seed)
            if dtype != float16:
                return nudged
            # Its subnormals, which gradients do reach, are rounded by more than any share of their size.
            limits = np.finfo(np.float16)
            tiny, step = float(limits.tiny), float(limits.smallest_subnormal)
            return np.where(abs(nudged) < tiny, np.rint(nudged / step) * step, nudged)

        found = evaluate(self._final, self._inputs, self._values, rounded)
        return [
            exact + np.where(x == before, 0, x - before) if exact.dtype.kind == "f" else np.where(x == before, exact, x)
            for x, before, exact in zip(found, self._rewritten, self.exact, strict=True)
        ]

    def _judgements(self, at: int, found: Array, exact: Array) -> Iterator[Judgement]:
        dtype = self._final[at].dtype
        for count in _SAMPLES:
            samples = [self._sampled(seed)[at] for seed in range(count)]
            if dtype.is_float:
                samples = [np.where(x == self.exact[at], exact, x - self.exact[at] + exact) for x in samples]
                unit = roundoff(dtype if dtype.bits == 64 else float32)
                yield judge_floats(found, exact, exact, samples, unit * 4, float(np.finfo(np.float32).tiny))
            else:
                wrong = np.logical_and.reduce([found != other for other in (exact, *samples)])
                yield Judgement(wrong, np.zeros(found.shape), math.inf if wrong.any() else 0.0)

    def judge(self, at: int, found: Array, exact: Array | None = None) -> Judgement:
        """`exact` may come from another reference."""
        judgement = Judgement(np.zeros(found.shape, bool), np.zeros(found.shape), 0.0)
        with np.errstate(all="ignore"):
            for judgement in (
                self._judgements(at, found, self.exact[at] if exact is None else exact) if found.size else ()
            ):
                if judgement.share <= 1:
                    break
        return judgement
