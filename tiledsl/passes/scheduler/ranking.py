"""Which of several kernels that do the same is expected to be fastest for given sizes, and with which structure."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from tiledsl.constraints import Constraints
from tiledsl.diagnostics import Error
from tiledsl.ir.nodes import KernelIR
from tiledsl.passes.canonical.canonicalize import merge_identical_arrays, simplify
from tiledsl.passes.scheduler.candidate import Candidate
from tiledsl.passes.scheduler.context import MAX_PORTABLE_CLUSTER
from tiledsl.passes.scheduler.manual import is_hand_scheduled
from tiledsl.passes.scheduler.search import Search, fastest
from tiledsl.targets import Target

Changes = dict[str, int]
"""Constraints to add."""

_options: WeakKeyDictionary[KernelIR, dict[tuple[Target, Constraints], list[Candidate]]] = WeakKeyDictionary()


def fastest_kernel(
    kernels: Iterable[KernelIR], sizes: Mapping[str, int], target: Target, constraints: Constraints
) -> tuple[KernelIR, Changes] | None:
    """The kernel, if any has a plan, and the constraints under which compiling it gives that plan."""
    owners: dict[Candidate, tuple[KernelIR, Changes]] = {}
    for kernel in kernels:
        plain = _options_of(kernel, target, constraints)
        changes: dict[str, Any]
        for changes in {}, *(_with_clusters(plain[0], sizes) if plain else ()):
            options = _options_of(kernel, target, replace(constraints, **changes))
            owners |= {option: (kernel, changes | _singling_out(option, options)) for option in options}
    return owners[fastest(owners, sizes)] if owners else None


def _options_of(kernel: KernelIR, target: Target, constraints: Constraints) -> list[Candidate]:
    known = _options.setdefault(kernel, {})
    if (target, constraints) not in known:
        options = []
        with contextlib.suppress(Error):
            if not is_hand_scheduled(kernel):
                options = Search(simplify(merge_identical_arrays(kernel)), target, constraints).options
        known[target, constraints] = options
    return known[target, constraints]


def _with_clusters(option: Candidate, sizes: Mapping[str, int]) -> Iterator[Changes]:
    """A grid that leaves half of the card idle may be split."""
    constraints, target = option.constraints, option.target
    if (
        not target.features.clusters
        or constraints.plan
        or constraints.cluster
        or constraints.split
        or not option.graphs
    ):
        return
    iterations = max(option.model().iterations(sizes), 1)
    fitting = [blocks for blocks in (2, 4, MAX_PORTABLE_CLUSTER) if blocks * iterations <= target.sms_for(blocks)]
    yield from ({"split": blocks} for blocks in fitting[-1:])


def _singling_out(option: Candidate, options: list[Candidate]) -> Changes:
    structure = option.structure
    changes = {"warps": structure.warps, "replicas": structure.replicas} if len(options) > 1 else {}
    return changes | ({"roles": 2 + structure.helper} if any(each.structure.helper for each in options) else {})
