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
from tiledsl.passes.scheduler.candidate import Candidate
from tiledsl.passes.scheduler.context import MAX_PORTABLE_CLUSTER
from tiledsl.passes.scheduler.manual import is_hand_scheduled
from tiledsl.passes.scheduler.search import candidates_of, fastest
from tiledsl.targets import Target

Changes = dict[str, int]
"""Constraints to add."""

_candidates: WeakKeyDictionary[KernelIR, dict[tuple[Target, Constraints], list[Candidate]]] = WeakKeyDictionary()


def fastest_kernel(
    kernels: Iterable[KernelIR], sizes: Mapping[str, int], target: Target, constraints: Constraints
) -> tuple[KernelIR, Changes] | None:
    """The kernel, if any has a plan, and the constraints under which compiling it gives that plan."""
    owners: dict[Candidate, tuple[KernelIR, Changes]] = {}
    for kernel in kernels:
        plain = _cached_candidates(kernel, target, constraints)
        changes: dict[str, Any]
        for changes in {}, *(_split_k_changes(plain[0], sizes) if plain else ()):
            candidates = _cached_candidates(kernel, target, replace(constraints, **changes))
            owners |= {candidate: (kernel, changes | _singling_out(candidate, candidates)) for candidate in candidates}
    return owners[fastest(owners, sizes)] if owners else None


def _cached_candidates(kernel: KernelIR, target: Target, constraints: Constraints) -> list[Candidate]:
    known = _candidates.setdefault(kernel, {})
    if (target, constraints) not in known:
        candidates = []
        with contextlib.suppress(Error):
            if not is_hand_scheduled(kernel):
                candidates = candidates_of(kernel, target, constraints)
        known[target, constraints] = candidates
    return known[target, constraints]


def _split_k_changes(candidate: Candidate, sizes: Mapping[str, int]) -> Iterator[Changes]:
    """Split-K is worth ranking for a grid that leaves at least half of the GPU idle."""
    constraints, target = candidate.constraints, candidate.target
    if (
        not target.features.clusters
        or constraints.plan
        or constraints.cluster
        or constraints.split
        or not candidate.graphs
    ):
        return
    iterations = max(candidate.model().iterations(sizes), 1)
    fitting = [blocks for blocks in (2, 4, MAX_PORTABLE_CLUSTER) if blocks * iterations <= target.sms_for(blocks)]
    yield from ({"split": blocks} for blocks in fitting[-1:])


def _singling_out(candidate: Candidate, candidates: list[Candidate]) -> Changes:
    """The constraints under which the search finds `candidate` rather than the others."""
    structure = candidate.structure
    changes = {"warps": structure.warps, "replicas": structure.replicas} if len(candidates) > 1 else {}
    return changes | ({"roles": 2 + structure.helper} if any(each.structure.helper for each in candidates) else {})
