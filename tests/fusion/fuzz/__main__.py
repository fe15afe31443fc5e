"""Run random formulas and their gradients, and report those that disagree with float64."""

import argparse
import functools
import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor

from tests.backends import NAMES
from tests.fusion.fuzz.check import fault_of
from tests.fusion.fuzz.generator import generate


def _outcome(backend, is_verbose, seed):
    case = generate(seed)
    if is_verbose:
        print(case.text, [(x.dtype.name, x.shape) for x in case.arrays], case.numbers, sep="\n", flush=True)
    try:
        return fault_of(case, backend)
    except Exception as fault:
        return traceback.format_exc(-4) if is_verbose else f"{type(fault).__name__}: {str(fault)[:300]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=200, help="with 1, the formula is printed")
    parser.add_argument("--backend", choices=NAMES, default=NAMES[0])
    given = parser.parse_args()
    seeds, failures = range(given.first, given.first + given.count), 0
    with ProcessPoolExecutor(min(os.cpu_count(), given.count), multiprocessing.get_context("fork")) as pool:
        outcomes = pool.map(functools.partial(_outcome, given.backend, given.count == 1), seeds)
        for seed, fault in zip(seeds, outcomes, strict=True):
            if fault:
                failures += 1
                print(f"seed {seed}: {fault}", flush=True)
    print(f"{given.count - failures} of {given.count} formulas agree with float64 on {given.backend}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
