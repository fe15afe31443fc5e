"""The greatest error of each maths function, as Markdown: `python -m benchmarks.accuracy`.

Half of the inputs are spread evenly over a function's domain, and half over its orders of magnitude. The 16-bit types
get every bit pattern instead, each paired with a random one where a function takes two. References are computed in
float64, or in long double for float64. An ulp is the spacing of the type at the true result.
"""

import argparse
import itertools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

import tiledsl as tile

BLOCK = 256
SPECIALS = (0.0, -0.0, math.inf, -math.inf, math.nan)
COLUMNS = {
    "float32": (np.float32, False),
    "float32, approx": (np.float32, True),
    "float64": (np.float64, False),
    "float16": (np.float16, False),
    "bfloat16": (ml_dtypes.bfloat16, False),
}
ANY, POSITIVE = (-math.inf, math.inf), (0, math.inf)


def erf(x):
    if x.dtype != np.longdouble:
        return np.vectorize(math.erf)(x)
    # exp(x * x) erf(x) has a series whose terms all have one sign. Past 6.5, erf is 1 to 64 bits.
    result, x = np.empty_like(x), np.clip(x, -6.5, 6.5)
    for part, terms in (abs(x) < 1, 25), (~(abs(x) < 1), 130):
        square, total = x[part] ** 2, 1
        for n in range(terms, 0, -1):
            total = 1 + total * square / (n + 0.5)
        result[part] = total * x[part] * np.exp(-square) / np.sqrt(np.arctan(np.longdouble(1)))
    return result


@dataclass(frozen=True)
class Function:
    name: str
    reference: Callable
    domains: tuple[tuple[float, float], ...]
    """One for each input."""
    approx_domain: tuple[float, float] | None = None
    absolute: bool = False
    """Its approximation bounds the absolute error, so ulps grow without limit near a zero."""

    def domains_for(self, approx):
        return (self.approx_domain,) if approx and self.approx_domain else self.domains


FUNCTIONS = (
    Function("exp", np.exp, ((-104, 89),)),
    Function("exp2", np.exp2, ((-150, 128),)),
    Function("expm1", np.expm1, ((-104, 89),)),
    Function("log", np.log, (POSITIVE,), (0.5, 2), absolute=True),
    Function("log2", np.log2, (POSITIVE,), (0.5, 2), absolute=True),
    Function("log1p", np.log1p, ((-1, math.inf),)),
    Function("sqrt", np.sqrt, (POSITIVE,)),
    Function("rsqrt", lambda x: 1 / np.sqrt(x), (POSITIVE,)),
    Function("sin", np.sin, (ANY,), (-math.pi, math.pi), absolute=True),
    Function("cos", np.cos, (ANY,), (-math.pi, math.pi), absolute=True),
    Function("tan", np.tan, (ANY,)),
    Function("tanh", np.tanh, (ANY,), absolute=True),
    Function("sigmoid", lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x))), ((-104, 104),), absolute=True),
    Function("erf", erf, (ANY,)),
    Function("/", np.divide, (ANY, ANY)),
    Function("**", np.power, (POSITIVE, (-30, 30))),
    Function("arctan2", np.arctan2, (ANY, ANY)),
)
UNARY = tuple(getattr(tile, function.name) for function in FUNCTIONS if len(function.domains) == 1)


@tile.kernel
def evaluate(x, y, out, approx: tile.Const[bool]):
    """Row `n` of `out` is function `n` of row `n` of the inputs."""
    for i in tile.grid(tile.tiles(x.shape[1], BLOCK)):
        for row, function in enumerate(UNARY):
            out[row, i] = function(x[row, i], approx=approx)
        first = len(UNARY)
        out[first, i] = x[first, i] / y[first, i]
        out[first + 1, i] = x[first + 1, i] ** y[first + 1, i]
        out[first + 2, i] = tile.arctan2(x[first + 2, i], y[first + 2, i])


def sample(random, domain, dtype, count):
    """Normal numbers. An end of the domain that is infinite counts as 10 for those that are spread evenly."""
    info, (low, high) = ml_dtypes.finfo(dtype), domain
    if info.bits == 16:
        return np.resize(random.permutation(1 << 16).astype(np.uint16).view(dtype), count)
    values = random.uniform(*(end if math.isfinite(end) else math.copysign(10, end) for end in domain), count)
    ends = np.minimum(np.where(values > 0, high, -low), info.max / 2)
    sizes = np.exp2(random.uniform(np.log2(max(low, float(info.tiny))), np.log2(ends)))
    return np.where(random.random(count) < 0.5, values, np.copysign(sizes, values)).astype(dtype)


def inputs_of(dtype, approx, count):
    """Two arrays with a row for each function. Their last columns pair every special value with every other."""
    random, pairs = np.random.default_rng(0), np.array(list(itertools.product((*SPECIALS, 1, -1), repeat=2))).T
    inputs = np.zeros((2, len(FUNCTIONS), count + pairs.shape[1]), dtype)
    inputs[:, :, count:] = pairs[:, None]
    for row, function in enumerate(FUNCTIONS):
        for place, domain in enumerate(function.domains_for(approx)):
            inputs[place, row, :count] = sample(random, domain, dtype, count)
    return inputs


def run(backend, x, y, approx):
    out = np.full_like(x, math.nan)
    if backend != "gpu":
        evaluate.with_options(backend=backend)(x, y, out, approx)
        return out
    evaluate(tile.to_device(x), tile.to_device(y), out := tile.to_device(out), approx)
    return out.numpy()


@dataclass(frozen=True)
class Accuracy:
    ulps: float
    absolute: float
    flushed: int
    """Results that are zero though the true one is subnormal. They count towards neither error."""
    disagreements: tuple[str, ...]
    """Where a zero, an infinity or NaN goes in, and the result is of another kind or sign than the reference's."""


def measure(function, inputs, found):
    info, wide = ml_dtypes.finfo(found.dtype), np.longdouble if found.dtype == np.float64 else np.float64
    inputs = [x.astype(wide) for x in inputs[: len(function.domains)]]
    exact = function.reference(*inputs)
    rounded, found = exact.astype(found.dtype).astype(wide), found.astype(wide)
    special = np.any([~np.isfinite(x) | (x == 0) for x in inputs], axis=0)
    differ = (np.isnan(found) != np.isnan(rounded)) | (np.isinf(found) != np.isinf(rounded))
    differ |= ((found == 0) != (rounded == 0)) | ((np.signbit(found) != np.signbit(rounded)) & ~np.isnan(rounded))
    disagreements = {
        f"({', '.join(f'{x[n]:g}' for x in inputs)}) gives {found[n]:g}, not {rounded[n]:g}"
        for n in np.flatnonzero(special & differ)
    }
    flushed = ~special & (found == 0) & (rounded != 0) & (abs(exact) < float(info.tiny))
    # Infinity counts as the number after the greatest, so a result at the edge of overflow is one ulp out.
    beyond = np.ldexp(wide(1), info.maxexp)
    exact, found = np.clip(exact, -beyond, beyond), np.clip(found, -beyond, beyond)
    errors = np.where(np.isnan(found) == np.isnan(exact), np.nan_to_num(abs(found - exact)), np.inf)
    errors[special | flushed] = 0
    exponents = np.frexp(np.fmax(abs(exact), float(info.tiny)))[1]
    ulps = np.ldexp(errors, info.nmant + 1 - np.minimum(exponents, info.maxexp))
    return Accuracy(float(ulps.max()), float(errors.max()), int(flushed.sum()), tuple(sorted(disagreements)))


def spell(domains):
    return " by ".join("all" if domain == ANY else f"{domain[0]:.3g} to {domain[1]:.3g}" for domain in domains)


def cell(function, accuracy, approx):
    text = f"{accuracy.ulps:.2f}" if accuracy.ulps < 1000 else f"{accuracy.ulps:.1e}"
    text += f"; absolute {accuracy.absolute:.1e}" * (approx and function.absolute)
    text += f" on {spell(function.domains_for(approx))}" * bool(approx and function.approx_domain)
    return text + f" ({accuracy.flushed} flushed)" * bool(accuracy.flushed)


def report(backend, samples):
    rows, notes = [[f"`{function.name}`", spell(function.domains)] for function in FUNCTIONS], []
    for column, (dtype, approx) in COLUMNS.items():
        inputs = inputs_of(dtype, approx, min(samples, 1 << 16) if np.dtype(dtype).itemsize == 2 else samples)
        found = run(backend, *inputs, approx)
        for row, function in enumerate(FUNCTIONS):
            if approx and len(function.domains) > 1:
                rows[row].append("")
                continue
            accuracy = measure(function, inputs[:, row], found[row])
            rows[row].append(cell(function, accuracy, approx))
            notes += [f"- {column}: `{function.name}` of {text}" for text in accuracy.disagreements[:4]]
    header = ["Error in ulps", "Domain for 32 and 64 bits", *COLUMNS]
    yield from (f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
    yield f"\nOn the {backend}, with {samples} inputs each. Subnormal results that became zero count only as flushed.\n"
    yield f"On zeros, infinities and NaN, results agree with NumPy{', but for these:' if notes else '.'}"
    yield from notes


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--backend", choices=("gpu", "emulator", "interpreter"), default="gpu")
    parser.add_argument("--samples", type=int, default=1 << 20, help="inputs for each function and type")
    options = parser.parse_args()
    if options.samples < 1:
        parser.error("--samples must be at least 1")
    if np.finfo(np.longdouble).nmant <= np.finfo(np.float64).nmant:
        sys.exit("the reference for float64 needs a long double that is wider than it")
    try:
        with np.errstate(all="ignore"):
            print("\n".join(report(options.backend, options.samples)))
    except tile.Error as fault:
        sys.exit(str(fault))


if __name__ == "__main__":
    main()
