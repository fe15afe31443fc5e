"""The suites of `python -m benchmarks`, as a job for the supervisor."""

import functools
import importlib
import time
from dataclasses import dataclass

from benchmarks import report


def _chosen(suite, only):
    cases = importlib.import_module(f"benchmarks.{suite}").cases()
    wanted = [case.title for case in cases if any(text in case.title for text in only)]
    return [case for case in cases if case.title in wanted or (wanted and case.is_control)]


@dataclass(frozen=True)
class Suites:
    names: list
    only: list
    variants: list
    rounds: int
    needs_gpu = True

    def prepare(self, done):
        from benchmarks import harness

        def measure(suite, case):
            records = [{"suite": suite, **record} for record in harness.measure(case, self.variants, self.rounds)]
            report.print_case(records)
            return records

        left = [(s, case) for s in self.names for case in _chosen(s, self.only) if (s, case.title) not in done]
        start = time.perf_counter()
        harness.compile_all([case for _, case in left], self.variants)
        print(f"Compiled for {len(left)} cases in {time.perf_counter() - start:.0f} s", flush=True)
        return {(suite, case.title): functools.partial(measure, suite, case) for suite, case in left}

    def finish(self, done):
        for suite in self.names:
            records = [record for found in done.values() for record in found if record["suite"] == suite]
            summarise = getattr(importlib.import_module(f"benchmarks.{suite}"), "summarise", None)
            if summarise and records:
                summarise([record for record in records if "failure" not in record])
