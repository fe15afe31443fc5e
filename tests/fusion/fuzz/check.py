"""One random formula, against NumPy for its results, and against the evaluator and finite differences for gradients."""

import contextlib
import linecache
import math
import random
import types
import warnings
from unittest import mock

import numpy as np

import tiledsl as tile
from tiledsl import ops
from tiledsl.fusion import backward, specialization
from tiledsl.fusion.expectations import Expectation
from tiledsl.fusion.planning import chunks, partition, stages, tiling
from tiledsl.ir.text import parse_kernel
from tiledsl.verifier import padding_warnings


def _logsumexp(x, axis, keepdims=False):
    return np.logaddexp.reduce(x, axis, keepdims=keepdims)


def _log_softmax(x, axis):
    x = x - x.max(axis, keepdims=True)
    return x - np.log(np.exp(x).sum(axis, keepdims=True))


NUMPY = types.SimpleNamespace(
    **{name: getattr(np, name) for name in np.__all__ if not name.startswith("_")},
    sigmoid=lambda x: 1 / (1 + np.exp(-x)),
    logsumexp=_logsumexp,
    log_softmax=_log_softmax,
    softmax=lambda x, axis: np.exp(_log_softmax(x, axis)),
    rms_norm=lambda x, axis: x / np.sqrt((x * x).mean(axis, keepdims=True) + 1e-6),
    layer_norm=lambda x, axis: (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5),
)


def _defined(case, xp):
    name = f"<seed {case.seed}>"
    linecache.cache[name] = len(case.text), None, case.text.splitlines(keepends=True), name
    exec(compile(case.text, name, "exec"), scope := {"xp": xp, "math": math, "__name__": "case"})
    return scope["formula"]


@contextlib.contextmanager
def _any_plan(seed):
    """At these sizes the planner would hold every row whole. So its limits shrink, and its costs are noisy."""
    draw, seconds, machine_of = random.Random(seed), partition.seconds, specialization.machine_of
    if draw.random() < 0.15:
        yield
        return
    changes = {"longest_row": draw.choice([4, 32, 4096]), "widest_operand": draw.choice([0, 64, 512, 512])}
    changes["is_deterministic"], launch, huge = draw.random() < 0.2, draw.choice([0, 1e-4]), draw.choice([256, 2**28])
    with (
        mock.patch.object(partition, "seconds", lambda *args: (seconds(*args) + launch) * draw.uniform(0.4, 1)),
        mock.patch.object(specialization, "machine_of", lambda *args: machine_of(*args)._replace(**changes)),
        mock.patch.multiple(tiling, TILE=draw.choice([16, 64, 4096]), _DOT_TILE=draw.choice([16, 128])),
        mock.patch.multiple(chunks, HUGE=huge, _LEAST_ROWS=4, _MOST_WIDE_SUMS=draw.choice([0, 2**26])),
        mock.patch.multiple(backward, HUGE=huge, _SHORT=draw.choice([2, 256])),
        mock.patch.object(stages, "HUGE", huge),
    ):
        yield


def _is_float(array):
    return array.dtype.kind in "fV"


def _reference(case, arrays):
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [np.asarray(x) for x in _defined(case, NUMPY)(*arrays, *case.numbers)]


def _slope_fault(case, wide, upstreams, gradients, rng):
    """At a kink, which rounded inputs can hit exactly, the two one-sided slopes differ."""
    directions = [rng.standard_normal(x.shape) if _is_float(x) else 0 for x in wide]

    def loss(step):
        results = _reference(case, [x + step * d if _is_float(x) else x for x, d in zip(wide, directions, strict=True)])
        return sum((x * g.astype(float)).sum() for x, g in zip(results, upstreams, strict=True) if _is_float(x))

    step, moving = 1e-8, [d for x, d in zip(wide, directions, strict=True) if _is_float(x)]
    left, right = (loss(0) - loss(-step)) / step, (loss(step) - loss(0)) / step
    slope = sum((g * d).sum() for g, d in zip(gradients, moving, strict=True))
    allowed = 20 * abs(left - right) + 1e-3 * (1 + math.sqrt(sum((g * g).sum() for g in gradients)))
    return f"the slope is {slope}, but {left} by finite differences" if abs(slope - left) > allowed else None


def fault_of(case, backend="interpreter"):
    """None if all is right."""
    formula, rng = tile.formula(_defined(case, tile)), np.random.default_rng(case.seed)
    send = tile.to_device if backend == "gpu" else lambda x: x
    wide = [x.astype(float) if _is_float(x) else x for x in case.arrays]
    expected, given = _reference(case, wide), list(map(send, case.arrays))
    with _any_plan(case.seed), ops.options(backend="interpreter" if backend == "gpu" else backend):
        alone = formula(*given, *case.numbers)
        results, pullback = tile.vjp(formula, *given, *case.numbers)
        upstreams = [np.asarray(rng.standard_normal(x.shape)).astype(x.dtype) for x in results]
        found = [*alone, *results, *pullback(*map(send, upstreams))]
        bound = formula.backward._bound((*given, *case.numbers), {})
        for each in bound.prepare(compiles=False):
            for launch, (_, args) in zip(each.program.launches, each.calls, strict=True):
                kernel = tile.from_source(launch.written.text.replace("tile.auto", "16"))
                if padded := padding_warnings(parse_kernel(kernel.trace(*args))):
                    return f"{kernel.name}: {padded[0].message}"
    found = [x.numpy() if backend == "gpu" else x for x in found]
    expectation, count = Expectation(bound.specialization, case.arrays, case.numbers, upstreams), len(results)
    for at, x in zip([*range(count), *range(len(expectation.exact))], found, strict=True):
        exact = expected[at] if at < count else expectation.exact[at]
        if x.shape != exact.shape:
            return f"array {at} has shape {x.shape}, not {exact.shape}"
        # A NaN behind a mask need not show, and a hidden row's may reach any gradient.
        if any(np.isnan(each).any() for each in expected if _is_float(each)) and at >= count:
            continue
        if case.is_extreme and _is_float(x) and (at >= count or case.text.count("where") > 1):
            x = np.where(np.isnan(exact), exact, x).astype(x.dtype)
        if (judgement := expectation.judge(at, x, exact)).share > 1:
            worst = tuple(np.argwhere(judgement.wrong)[0].tolist())
            return f"array {at} has {x[worst]} at {worst}, not {exact[worst]}: {judgement.share:.1f} of the tolerance"
    return None if case.is_extreme else _slope_fault(case, wide, upstreams, expectation.exact[count:], rng)
