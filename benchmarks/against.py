"""Time this checkout against another, row by row: `python -m benchmarks.against FOLDER`.

GPUs and runs differ by more than most changes cost, so both checkouts run in one process, in shuffled order.
The other one is imported from a copy whose packages are renamed. Rows are matched by title.
Results are not checked here.
"""

import argparse
import functools
import gc
import importlib
import math
import multiprocessing
import os
import re
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import harness

PACKAGES = ("tiledsl", "benchmarks", "examples")
SUITES = ("matmul", "attention", "backward", "variants")
SUFFIX = "_other"


def copy_renamed(checkout, folder):
    names = re.compile(rf"\b({'|'.join(PACKAGES)})\b".encode())
    for package in PACKAGES:
        for path in (checkout / package).rglob("*"):
            if path.is_file() and path.suffix != ".pyc":
                copy = folder / (package + SUFFIX) / path.relative_to(checkout / package)
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(names.sub(rb"\1" + SUFFIX.encode(), path.read_bytes()))


@functools.cache
def rows_of(package, device):
    """By title: what makes the arrays, the bytes that a call moves, the call, and a part of it that does not count."""
    definitions = importlib.import_module(f"{package}.operations.definitions")
    rows = definitions.find_rows(definitions.Bench(device), [""]).values()
    found = {row.title: (row.make_arrays, row.bytes or math.inf, row.call, row.less) for row in rows}
    theirs = importlib.import_module(f"{package}.harness")
    for suite in SUITES:
        for case in importlib.import_module(f"{package}.{suite}").cases():
            for name, launches in theirs._candidates(case, [{}]).items():
                call = functools.partial(theirs._call, case, launches)
                found[f"{case.title}, {name.replace(SUFFIX, '')}"] = case.make_arrays, math.inf, call, None
    return found


def matched_titles(only, device="cuda"):
    """The chosen titles that both checkouts have. Prints those that only one has."""
    this, other = (
        [title for title in rows_of(package, device) if any(text in title for text in only)]
        for package in ("benchmarks", "benchmarks" + SUFFIX)
    )
    for title in this + other:
        if (title in this) != (title in other):
            print(f"Left out, since only {'this' if title in this else 'the other'} checkout has it: {title}")
    return [title for title in this if title in other]


def calls_of(title, device="cuda"):
    """The calls of both checkouts, by their package and whether they count. Each has been made once."""
    make_arrays, touched, *_ = rows_of("benchmarks", device)[title]
    sets = harness.array_sets(make_arrays, touched) if device == "cuda" else [make_arrays()]
    calls = {}
    for package in "benchmarks" + SUFFIX, "benchmarks":
        for counts, call in zip((True, False), rows_of(package, device)[title][2:], strict=True):
            if call:
                call(*sets[0])
                calls[package, counts] = call
    return calls, sets


def compile_row(title):
    calls_of(title)
    torch.cuda.empty_cache()


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.against", description=__doc__)
    parser.add_argument("checkout", type=Path, metavar="FOLDER", help="as `git worktree add` or `git archive` makes it")
    parser.add_argument("--only", action="append", metavar="TEXT", help="the rows whose title holds this; repeatable")
    parser.add_argument("--rounds", type=int, default=15, metavar="N", help="take the median of N timings (15)")
    arguments = parser.parse_args()
    if not all((arguments.checkout / package).is_dir() for package in PACKAGES):
        parser.error(f"{arguments.checkout} is not a checkout of tiledsl")
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU and a CUDA build of torch.")
    with tempfile.TemporaryDirectory() as folder:
        copy_renamed(arguments.checkout, Path(folder))
        sys.path.append(folder)
        titles = matched_titles(arguments.only or [""])
        with multiprocessing.get_context("spawn").Pool(min(os.cpu_count() or 1, harness.MAX_WORKERS)) as pool:
            # A row that fails here, as for lack of memory, is compiled when its turn comes.
            for job in [pool.apply_async(compile_row, (title,)) for title in titles]:
                job.wait()
        gc.freeze()  # every capture of a graph may collect garbage first
        print(f"{torch.cuda.get_device_name():80}{'other, µs':>12}{'this, µs':>12}")
        for title in titles:
            ms = harness.race(*calls_of(title), max(arguments.rounds, 1))[1]
            other, this = (ms[name, True] - ms.get((name, False), 0) for name in ("benchmarks" + SUFFIX, "benchmarks"))
            print(f"{title:80}{1e3 * other:12.1f}{1e3 * this:12.1f}{this / other - 1:+8.1%}", flush=True)


if __name__ == "__main__":
    main()
