"""Checking a kernel against a reference, and timing it. `docs/testing.md` describes both."""

from tiledsl.testing.benchmark import Benchmark, bench
from tiledsl.testing.comparison import assert_matches, compare
from tiledsl.testing.report import Comparison, Failure

__all__ = ["Benchmark", "Comparison", "Failure", "assert_matches", "bench", "compare"]
