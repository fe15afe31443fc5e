"""Fuzz kernels of several grids: `python -m tests.phases --count 200`. `--mutants` fuzzes their verifier."""

import argparse
import collections
import multiprocessing
import sys
import traceback

from tests.backends import Backend
from tests.phases.checks import check, judge_mutants
from tests.phases.programs import program


def attempt(seed, given):
    try:
        if given.mutants:
            return judge_mutants(seed)
        for name in given.backends:
            check(seed, Backend(name))
    except Exception:
        print(f"seed {seed}\n{program(seed).source}{traceback.format_exc(limit=-4)}", flush=True)
        return collections.Counter(failed=1)
    return collections.Counter(passed=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--backends", nargs="+", default=["interpreter", "scheduled", "emulator"])
    parser.add_argument("--mutants", action="store_true")
    given = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(min(multiprocessing.cpu_count(), 16)) as pool:
        jobs = [(seed, given) for seed in range(given.first, given.first + given.count)]
        total = sum(pool.starmap(attempt, jobs, 1), collections.Counter())
    print(dict(total))
    return bool(total["failed"])


if __name__ == "__main__":
    from tests.phases.__main__ import main  # The workers must be able to import what they run.

    sys.exit(main())
