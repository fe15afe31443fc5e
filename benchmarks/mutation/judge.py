"""The truth about a mutant, from the scheduled interpreter alone, and how the verifier's answer compares with it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from benchmarks.mutation.mutants import Mutant
from tiledsl.diagnostics import Code, Error
from tiledsl.ir.nodes import KernelIR
from tiledsl.ir.types import ArrayType
from tiledsl.semantics import numpy_dtype
from tiledsl.sim.interpreter import run
from tiledsl.targets.hopper import SM_90
from tiledsl.verifier import Verdict, verify

# Rows and columns. Tiles are 2 by 2, so these give 0 to 9 grid iterations, and 0 to 9 loop iterations.
SIZES = (
    *((4, 6), (2, 2), (2, 0), (2, 4), (4, 1), (6, 3), (2, 5), (0, 2), (2, 8), (2, 10)),
    *((4, 0), (4, 4), (3, 7), (2, 12), (16, 0), (18, 2), (2, 18), (10, 6), (6, 13), (1, 3), (14, 1)),
)


@dataclass(frozen=True)
class Outcome:
    kind: str
    description: str
    is_broken: bool
    verdict: Verdict
    lines: frozenset[int]
    """Those of the verifier's errors and their related spans."""
    is_located: bool


def assess(mutant: Mutant) -> Outcome | None:
    if not (kernel := mutant.build()):
        return None
    report = verify(kernel, SM_90)
    errors = [each for each in report.diagnostics if each.severity == "error"]
    spans = (place.location for each in errors for place in (each, *each.related))
    lines = frozenset(span.line for span in spans if span)
    is_located = not lines.isdisjoint(mutant.lines)
    return Outcome(mutant.kind, mutant.description, is_broken(kernel), report.verdict, lines, is_located)


def is_broken(kernel: KernelIR) -> bool:
    """Each size has its own seed, and so its own data, order of iterations and interleaving."""
    for seed, (rows, columns) in enumerate(SIZES):
        rng, sizes, arguments = np.random.default_rng(seed), {"M": rows, "K": columns}, {}
        for param in kernel.params:
            assert isinstance(param.type, ArrayType)
            shape = [sizes.get(size, size) for size in param.type.shape]
            arguments[param.name] = rng.integers(0, max(columns, 4) + 1, shape).astype(numpy_dtype(param.dtype))
        try:
            run(kernel, arguments, seed=seed, blocks=1)
        except Error as failure:
            if failure.diagnostics[0].code != Code.ASSERTION:
                return True
    return False
