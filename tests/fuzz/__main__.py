"""Run random kernels on several back ends, and report those that disagree with the interpreter."""

import argparse
import functools
import itertools
import math
import os
import sys
import tempfile
import time
from collections import Counter, defaultdict

from tests.backends import ARCH_VARIABLE, NAMES, chosen_arch
from tests.fuzz.generator import FAMILIES, generate, has_dot
from tests.fuzz.shrink import shrink
from tests.fuzz.workers import Pool
from tiledsl.targets import TARGETS


def _backends(text):
    if unknown := set(text.split(",")) - set(NAMES):
        raise argparse.ArgumentTypeError(f"unknown: {', '.join(sorted(unknown))}; choose from {', '.join(NAMES)}")
    return text.split(",")


def _survey(pool, draw, seeds, backends, limit):
    started, failed, tried = time.monotonic(), defaultdict(list), 0
    seeds = itertools.takewhile(lambda _: time.monotonic() - started < limit, seeds)
    asked, dropped, reached = Counter(), Counter(), Counter()
    for case, outcome in pool.outcomes(map(draw, seeds), backends):
        tried += 1
        asked.update(case.options.keys())
        dropped.update(outcome.dropped)
        reached.update(outcome.reached)
        if failure := outcome.failure:
            failed[f"{failure.backend}: {failure.kind}"].append(case.seed)
            print(f"seed {case.seed}: {failure}", flush=True)
    for kind, group in sorted(failed.items(), key=lambda item: -len(item[1])):
        print(f"{len(group):5} x {kind}: seeds {' '.join(map(str, sorted(group)[:8]))}")
    agreed, seconds = tried - sum(map(len, failed.values())), time.monotonic() - started
    print(f"{agreed} of {tried} kernels agree on {', '.join(backends)}, in {seconds:.0f} s")
    refusals = ", ".join(f"{name} in {count} of {asked[name]}" for name, count in dropped.most_common())
    print(f"constraints dropped as unmet: {refusals or 'none'}")
    print(f"features reached: {', '.join(f'{name} in {count}' for name, count in reached.most_common()) or 'none'}")
    return 1 if failed else 0


def _shrink(pool, case, backends):
    def failure_of(case, backends):
        ((_, outcome),) = pool.outcomes([case], backends)
        return outcome.failure

    if not (original := failure_of(case, backends)):
        print(f"seed {case.seed} does not fail on {', '.join(backends)}")
        return 0
    backends = [original.backend] if original.backend in NAMES else backends

    def still_fails(candidate):
        failure = failure_of(candidate, backends)
        return failure and (failure.backend, failure.kind) == (original.backend, original.kind)

    case = shrink(case, still_fails)
    failure = failure_of(case, backends) or original
    print(f"{failure.report}\n{case}\n{failure}")
    return 1


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100, help="how many seeds")
    parser.add_argument("--seeds", type=int, nargs="+", help="these seeds, in place of --start and --count")
    parser.add_argument("--family", choices=FAMILIES, help="only kernels of this kind")
    parser.add_argument("--backends", type=_backends, default="scheduled,emulator", help=f"of {','.join(NAMES)}")
    parser.add_argument("--arch", choices=TARGETS, default=chosen_arch(), help="the target to compile for")
    parser.add_argument("--tcgen05", action="store_true", help="on sm_100 with that option, and only seeds with dots")
    parser.add_argument("--jobs", type=int, default=1, help="how many worker processes")
    parser.add_argument("--timeout", type=float, default=60, help="seconds for one kernel")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no kernel after this long")
    parser.add_argument("--show", type=int, metavar="SEED", help="print a kernel, its arguments and its options")
    parser.add_argument("--shrink", type=int, metavar="SEED", help="print the least part of a kernel that still fails")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    draw = functools.partial(generate, family=options.family)
    if options.show is not None:
        print(draw(options.show))
        return 0
    with tempfile.TemporaryDirectory() as cache, Pool(options.jobs, options.timeout) as pool:
        # Workers inherit these. Each is to use one core, and to compile with today's compiler.
        os.environ.update(OPENBLAS_NUM_THREADS="1", TILEDSL_CACHE_DIR=cache)
        os.environ[ARCH_VARIABLE] = "sm_100+tcgen05" if options.tcgen05 else options.arch or ""
        if options.shrink is not None:
            return _shrink(pool, draw(options.shrink), options.backends)
        seeds = (seed for seed in itertools.count(options.start) if not options.tcgen05 or has_dot(draw(seed).source()))
        seeds = options.seeds or itertools.islice(seeds, options.count)
        return _survey(pool, draw, seeds, options.backends, options.seconds)


if __name__ == "__main__":
    sys.exit(main())
