"""A seeded sample of the mutation benchmark. It is small, so only the first limit is as strict as the full run's."""

import random

from benchmarks.mutation.judge import assess
from benchmarks.mutation.mutants import mutants_of, originals


def test_a_sample_of_mutants():
    mutants = random.Random(0).sample([mutant for kernel in originals() for mutant in mutants_of(kernel)], 240)
    outcomes = [*filter(None, map(assess, mutants))]
    broken, safe = ([each for each in outcomes if each.is_broken == truth] for truth in (True, False))
    assert len(broken) > 80 and len(safe) > 15
    assert [each.mutant.description for each in broken if each.verdict == "proved"] == []
    assert sum(each.verdict == "refuted" for each in broken) >= 0.95 * len(broken)
    assert sum(each.is_located for each in broken) >= 0.9 * len(broken)
    assert sum(each.verdict != "proved" for each in safe) <= 0.1 * len(safe)
