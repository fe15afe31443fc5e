"""Test the cost model on a random draw: the error of its predictions, and how far its picks are from the best.

Every launch of each row is timed by itself. One with `tile.auto` is also timed with other variants, drawn from all that
the model expects to take less than half as long again as its best. Fit on some seeds, and test on others.
"""

import argparse
import contextlib
import dataclasses
import functools
import gc
import json
import math
import multiprocessing
import os
import random
import statistics
from collections import defaultdict
from pathlib import Path

import numpy as np

import tiledsl as tile
from tiledsl.integrations.launching import intercepted
from tiledsl.jit.specialization import Request
from tiledsl.passes.scheduler.cost_model import formula
from tiledsl.targets import DEFAULT_ARCH, find_target

CONTENDER, BURST_MS = 1.5, 0.5
PARTS = 3
"""So many processes share the compiling of one row's variants."""
PRIOR, HUBER = 0.2, 0.04
"""The weight that keeps a coefficient near its current value, and the error beyond which a timing counts for less."""


def launches_of(row, arrays, run=True, tcgen05=False):
    found = []

    def record(kernel, /, *args, **constants):
        kernel = kernel.with_options(tcgen05=True) if tcgen05 else kernel
        if run:
            kernel(*args, **constants)
        # Outside its autograd function, a kernel may not write a tensor that has a gradient.
        found.append((kernel, tuple(x.detach() if hasattr(x, "detach") else x for x in args), constants))

    with intercepted(record):
        row.call(*arrays)
    return found


def varied(kernel, args, constants, count):
    """Up to `count` variants of a launch.

    A third are the powers of two that a person would try. The rest are drawn, more of them near the top of the ranking.
    """
    values = kernel._binder.bind(args, constants)
    ranked = kernel._selector(values, Request(kernel._source, values)).contenders(CONTENDER) if count else []
    usual = {}
    for number, variant in enumerate(ranked):
        if all(size.bit_count() == 1 for size in variant.sizes.values()):
            usual.setdefault((*variant.sizes.values(), "cluster" in variant.changes), number)
    draw = random.Random(0)
    drawn = [int(len(ranked) * draw.random() ** 3) for _ in range(20 * count * bool(ranked))]
    return [ranked[number] for number in list(dict.fromkeys([*list(usual.values())[: count // 3], *drawn]))[:count]]


def compiled_variants(kernel, args, constants, count, part=slice(None)):
    """The compiler's pick and the others, each as its kernel, its sizes, its options and what it compiles to."""
    for sizes, changes, *_ in [({}, {}), *varied(kernel, args, constants, count)][part]:
        with contextlib.suppress(tile.Error):  # The model only estimates what fits.
            changed = kernel.with_options(**changes)
            yield changed, sizes, changes, changed.compile(*args, **constants | sizes)


def measure(row, count, rounds, tcgen05=False):
    """For each launch, the kernel's name and a record for each variant. The first is the compiler's pick."""
    from benchmarks import harness

    inputs = harness.array_sets(row.make_arrays, row.bytes or math.inf)
    sets = [launches_of(row, arrays, tcgen05=tcgen05) for arrays in inputs]
    for same in zip(*sets, strict=True):
        kernel, args, constants = same[0]
        calls, records = {}, []
        for changed, sizes, changes, compiled in compiled_variants(kernel, args, constants, count):
            prediction, spilled = compiled.predict(**harness.tables_of(kernel, args)), compiled.resources.spill_bytes
            changed(*args, **constants | sizes)
            calls[len(records)] = lambda _, a, c, k=changed, s=sizes: k(*a, **c | s) or ()
            records.append({**sizes, **changes, "predicted_ms": 1e3 * prediction.seconds, "spilled": spilled})
            records[-1]["work"] = dict(prediction._work)
        times = harness.race(calls, same, rounds, burst_ms=BURST_MS)[1]
        yield {"kernel": kernel.name, "variants": [each | {"ms": times[n]} for n, each in enumerate(records)]}


def summarise(rows):
    by_group = defaultdict(list)
    for row in rows:
        by_group[row["group"]].append([launch["variants"] for launch in row["launches"]])
    for group, found in by_group.items():
        errors = [abs(sum(v[0]["predicted_ms"] for v in row) / sum(v[0]["ms"] for v in row) - 1) for row in found]
        line = f"{group}, {len(found)} rows: off by {statistics.mean(errors):.1%} on average"
        if losses := [v[0]["ms"] / min(each["ms"] for each in v) for row in found for v in row if len(v) > 1]:
            line += (
                f"; picks take {statistics.geometric_mean(losses):.3f} times the best, and at most {max(losses):.2f}"
            )
        print(line)


def fit(rows, coefficients):
    """Gauss-Newton on logarithms. Errors between the variants of one launch count most, since they decide its pick."""
    launches = [
        [each for each in launch["variants"] if not each["spilled"]] for row in rows for launch in row["launches"]
    ]
    timed = [each for launch in launches for each in launch]
    names = [field.name for field in dataclasses.fields(coefficients)]
    work = {name: np.array([float(each["work"].get(name, 0)) for each in timed]) for name in names}
    seconds = np.array([each["ms"] / 1e3 for each in timed])
    owner = np.repeat(np.arange(len(launches)), list(map(len, launches)))
    start = np.log(dataclasses.astuple(coefficients))

    def residuals(logs):
        errors = np.log(formula.seconds(work, type(coefficients)(*np.exp(logs))) / seconds)
        means = np.bincount(owner, errors) / np.maximum(np.bincount(owner), 1)
        return np.concatenate([0.6 * errors, errors - means[owner], PRIOR * (logs - start)])

    logs = start
    for _ in range(40):
        now = residuals(logs)
        weights = (1 + (now / HUBER) ** 2) ** -0.25
        slopes = np.stack([(residuals(logs + step) - now) / 1e-4 for step in 1e-4 * np.eye(len(logs))], axis=1)
        logs = logs - np.clip(np.linalg.lstsq(slopes * weights[:, None], now * weights)[0], -0.5, 0.5)
    return type(coefficients)(*map(float, np.exp(logs)))


@functools.cache
def rows_of(seed, only):
    from benchmarks.operations.definitions import Bench, find_rows

    return list(find_rows(Bench("cuda", seed), only).values())


def compile_part(seed, only, number, count, part, tcgen05):
    import torch

    row = rows_of(seed, only)[number]
    for launch in launches_of(row, row.make_arrays(), run=False, tcgen05=tcgen05):
        list(compiled_variants(*launch, count, slice(part, None, PARTS)))
    torch.cuda.empty_cache()


def run(arguments):
    from benchmarks import harness

    chosen = arguments.seed, tuple(arguments.only or [""])
    numbers = range(0, len(rows := rows_of(*chosen)), arguments.every)
    tasks = [
        (*chosen, number, arguments.candidates, part, arguments.tcgen05) for part in range(PARTS) for number in numbers
    ]
    with multiprocessing.get_context("spawn").Pool(min(os.cpu_count() or 1, harness.MAX_WORKERS)) as pool:
        # A part that fails here, as for lack of memory, is compiled when its turn comes.
        for job in [pool.apply_async(compile_part, task) for task in tasks]:
            job.wait()
    for row in (rows[number] for number in numbers):
        gc.freeze()  # every capture of a graph may collect garbage first
        launches = list(measure(row, arguments.candidates, arguments.rounds, arguments.tcgen05))
        yield {"title": row.title, "group": row.group, "launches": launches}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cost_model", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=1, metavar="N", help="of the draw (1)")
    add("--only", action="append", metavar="TEXT", help="the rows whose group or title holds this; repeatable")
    add("--candidates", type=int, default=30, metavar="N", help="other variants to time for each launch (30)")
    add("--rounds", type=int, default=3, metavar="N", help="take the median of N timings (3)")
    add("--every", type=int, default=1, metavar="N", help="take only every Nth of those rows (1)")
    add("--tcgen05", action="store_true", help="give every kernel that option")
    add("--json", type=Path, metavar="FILE", help="write the records to this file, as they come")
    add("--fit", nargs="+", type=Path, metavar="FILE", help="run nothing, and fit coefficients to these records")
    add("--arch", default=DEFAULT_ARCH, help=f"the target whose coefficients the fit starts from ({DEFAULT_ARCH})")
    arguments, rows = parser.parse_args(), []
    if arguments.fit:
        rows = [row for path in arguments.fit for row in json.loads(path.read_text())]
        for name, value in dataclasses.asdict(fit(rows, find_target(arguments.arch).coefficients)).items():
            print(f"{name}: float = {value:.3g}")
        return
    for row in run(arguments):
        rows.append(row)
        if arguments.json:
            arguments.json.write_text(json.dumps(rows))
    summarise(rows)


if __name__ == "__main__":
    main()
