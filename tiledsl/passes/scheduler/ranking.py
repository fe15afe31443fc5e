"""Which of several kernels that do the same is expected to be fastest for given sizes, and with which structure."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from tiledsl.constraints import Constraints
from tiledsl.diagnostics import Error
from tiledsl.ir.nodes import KernelIR
from tiledsl.passes.scheduler.candidate import Candidate
from tiledsl.passes.scheduler.cost_model import Call, Estimate
from tiledsl.passes.scheduler.manual import is_hand_scheduled
from tiledsl.passes.scheduler.search import candidates_of, fastest
from tiledsl.passes.scheduler.warp_count import is_free_to_choose, warps_for_few_blocks, warps_to_hide_latency
from tiledsl.targets import Target

Changes = dict[str, Any]
"""Constraints to add."""

_LONG_SECONDS = 20e-6
"""A shorter call, or one with more warps on an SM, is not worth a variant of its own."""

_candidates: WeakKeyDictionary[KernelIR, dict[tuple[Target, Constraints], list[Candidate]]] = WeakKeyDictionary()


def fastest_kernel(
    kernels: Mapping[KernelIR, Changes], call: Call, target: Target, constraints: Constraints
) -> tuple[KernelIR, Changes] | None:
    """The kernel, if any has a plan with or without its changes, and the changes that give that plan."""
    owners: dict[Candidate, tuple[KernelIR, Changes]] = {}
    for kernel, wanted in kernels.items():
        for changes in (wanted, {}) if wanted else ({},):
            candidates = _cached_candidates(kernel, target, replace(constraints, **changes))
            owners |= {candidate: (kernel, changes | _singling_out(candidate, candidates)) for candidate in candidates}
            if candidates:
                break
    return owners[fastest(owners, call)] if owners else None


def warps_for_call(
    kernel: KernelIR, target: Target, constraints: Constraints, warps: int, expected: Estimate
) -> int | None:
    """More than the `warps` of a kernel without dots, if the call that is `expected` would leave SMs short of them."""
    blocks = expected.work["waves"]
    if expected.seconds < _LONG_SECONDS or blocks * warps >= warps_to_hide_latency(kernel):
        return None
    for candidate in filter(is_free_to_choose, _cached_candidates(kernel, target, constraints)):
        if (more := warps_for_few_blocks(candidate, blocks)) > warps:
            return more
    return None


def _cached_candidates(kernel: KernelIR, target: Target, constraints: Constraints) -> list[Candidate]:
    known = _candidates.setdefault(kernel, {})
    if (target, constraints) not in known:
        candidates = []
        with contextlib.suppress(Error):
            if not is_hand_scheduled(kernel):
                candidates = candidates_of(kernel, target, constraints)
        known[target, constraints] = candidates
    return known[target, constraints]


def _singling_out(candidate: Candidate, candidates: list[Candidate]) -> Changes:
    """The constraints under which the search finds `candidate` rather than the others."""
    structure = candidate.structure
    changes = {"warps": structure.warps, "replicas": structure.replicas} if len(candidates) > 1 else {}
    return changes | ({"roles": 2 + structure.helper} if any(each.structure.helper for each in candidates) else {})
