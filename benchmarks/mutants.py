"""How many wrong kernels does `tiledsl test` catch, and how many does one `allclose`? It needs no GPU.

    python -m benchmarks.mutants [--sample N] [--json FILE]

Whether a mutant is wrong is decided without either of them. It runs beside its original on fixed probes, both in
float64, and is wrong if any result differs by more than 1e-9 of the largest. A mutant that narrows a value on purpose
runs in its own types, and is wrong if any bit differs.
"""

import argparse
import functools
import inspect
import json
import random
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tiledsl as tile
from benchmarks.mutant_kernels import SAMPLES
from benchmarks.mutations import mutations
from tiledsl.ir.text import parse_signature
from tiledsl.semantics import numpy_dtype
from tiledsl.testing import compare

PROBES = [
    # Sizes from, sizes below, mean, scale
    (33, 64, 0, 1),
    (1, 12, 0, 1),
    (40, 100, -3, 1),
    (40, 100, 3, 1),
    (20, 70, 0, 1e-3),
    (20, 70, 0, 40),
    *[(3, 90, 0, 1)] * 4,
]
LONG = 300
ALLCLOSE = {2: 2e-2, 4: 1e-3}
"""Its relative and absolute tolerance, by the bytes of the first argument's elements."""


class Outcome(NamedTuple):
    kernel: str
    kind: str
    change: str
    wrong: bool
    test: bool
    allclose: bool
    allclose_ragged: bool


@functools.lru_cache(maxsize=64)
def _kernel(source, wide=False):
    text = source.replace("tile.float32", "tile.float64") if wide else source
    return tile.from_source(f"import math\nimport tiledsl as tile\n{text}")


def _arguments(sample, sizes, rng, mean=0, scale=1, rounded=False):
    if "O" in sizes:
        sizes = sizes | {"O": sizes["B"] + 1}
    names, arrays = list(inspect.signature(sample.function).parameters), {}
    for name, type in zip(names, parse_signature(sample.signature), strict=True):
        shape = [sizes.get(size, size) for size in type.shape]
        values = rng.standard_normal(shape) * scale + mean
        if name in ("ids", "labels", "offsets"):
            values = np.sort(rng.integers(0, sizes.get("V") or sizes["T"], shape))
        arrays[name] = (values.round() if rounded else values).astype(numpy_dtype(type.dtype))
    return arrays


def _widened(arrays):
    return {
        name: array.astype(array.dtype if array.dtype.kind == "i" else np.float64) for name, array in arrays.items()
    }


def _results(kernel, arrays):
    copies = [array.copy() for array in arrays.values()]
    kernel(*copies)
    return [array.astype(np.float64) for array in copies]


@functools.cache
def _probes(number, wide):
    """Arguments, and what the original makes of them."""
    sample, rng, probes = SAMPLES[number], np.random.default_rng(1), []

    def sizes(low, high):
        return {
            name: int(rng.integers(low, high) if size > 4 else rng.integers(2, 5))
            for name, size in sample.sizes.items()
        }

    for low, high, mean, scale in PROBES:
        probes.append(_arguments(sample, sizes(low, high), rng, mean, scale))
    probes.append(_arguments(sample, sizes(70, 100), rng, rounded=True))
    probes += [_arguments(sample, sizes(3, 20) | {name: LONG}, rng) for name, size in sample.sizes.items() if size > 5]
    original = _kernel(inspect.getsource(sample.function), wide)
    return [(arrays, _results(original, arrays)) for arrays in map(_widened if wide else dict, probes)]


def _is_wrong(number, mutation):
    wide = mutation.kind != "precision"
    for arrays, expected in _probes(number, wide):
        for found, right in zip(_results(_kernel(mutation.source, wide), arrays), expected, strict=True):
            if not np.allclose(found, right, 0, wide * 1e-9 * np.abs(right).max(), equal_nan=True):
                return True
    return False


def allclose_fails(sample, kernel, ragged):
    """The usual test: normal values, one set of sizes, and outputs that start as zeros."""
    sizes = {name: size + 5 * (ragged and size > 5) for name, size in sample.sizes.items()}
    arrays, taken = _arguments(sample, sizes, np.random.default_rng(2)), inspect.signature(sample.reference).parameters
    arrays = {name: array if name in taken else np.zeros_like(array) for name, array in arrays.items()}
    wide = _widened(arrays)
    returned = sample.reference(*map(wide.get, taken))
    expected = [wide["out"]] if returned is None else returned if isinstance(returned, tuple) else [returned]
    found, tolerance = _results(kernel, arrays)[-len(expected) :], ALLCLOSE[next(iter(arrays.values())).itemsize]
    return not all(np.allclose(f, e, tolerance, tolerance) for f, e in zip(found, expected, strict=True))


def outcomes(count=None, seed=0):
    """Of every mutant that compiles, or of `count` of them."""
    pool = [(number, mutation) for number, sample in enumerate(SAMPLES) for mutation in mutations(sample.function)]
    if count is not None:
        random.Random(seed).shuffle(pool)
    for number, mutation in pool:
        if count == 0:
            return
        sample, kernel = SAMPLES[number], _kernel(mutation.source)
        try:
            kernel.trace(*parse_signature(sample.signature))
        except tile.Error:
            continue
        count = count and count - 1
        try:
            caught = not compare(kernel, sample.reference, sample.signature, backend="interpreter", shrink=False)
        except tile.Error:
            # It did not pass, but neither did it say that the kernel is wrong.
            caught = False
        quick = (allclose_fails(sample, kernel, ragged) for ragged in (False, True))
        yield Outcome(sample.function.__name__, *mutation[:2], _is_wrong(number, mutation), caught, *quick)


def table(results):
    wrong = [outcome for outcome in results if outcome.wrong]
    lines = [
        "| Mistake | Mutants | `tiledsl test` | `allclose`, whole tiles | `allclose`, ragged sizes |",
        "|---" * 5 + "|",
    ]
    for kind in [*Counter(outcome.kind for outcome in wrong), "all"]:
        rows = [outcome[-3:] for outcome in wrong if kind in ("all", outcome.kind)]
        cells = (f"{sum(column)} ({sum(column) / len(rows):.1%})" for column in zip(*rows, strict=True))
        lines.append(f"| {kind} | {len(rows)} | {' | '.join(cells)} |")
    others = [outcome for outcome in results if not outcome.wrong]
    lines += ["", f"{len(others)} more changed no probe's result; `test` failed {sum(o.test for o in others)} of them."]
    for outcome in results:
        if outcome.wrong != outcome.test:
            lines.append(f"{'missed' if outcome.wrong else 'failed'}: {outcome.kernel}, {outcome.change}")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mutants", description=__doc__.partition("\n")[0])
    parser.add_argument("--sample", type=int, metavar="N", help="try only this many mutants")
    parser.add_argument("--seed", type=int, default=0, help="chooses the sample")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write each mutant's outcome to this file")
    arguments = parser.parse_args()
    for sample in SAMPLES:
        kernel = tile.kernel(sample.function)
        quick = any(allclose_fails(sample, kernel, ragged) for ragged in (False, True))
        if quick or not compare(kernel, sample.reference, sample.signature, backend="interpreter"):
            raise SystemExit(f"`{kernel.name}` fails before it is mutated.")
    results = []
    for outcome in outcomes(arguments.sample, arguments.seed):
        results.append(outcome)
        if arguments.json:
            arguments.json.write_text(json.dumps([outcome._asdict() for outcome in results], indent=1) + "\n")
    print(table(results))


if __name__ == "__main__":
    main()
