"""Resolving `tile.choice`: trace every combination, and take the one that the cost model expects to be fastest."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tiledsl import cache
from tiledsl.diagnostics import Code, Error, error
from tiledsl.frontend import Choice
from tiledsl.jit.options import Options
from tiledsl.jit.sizes import size_class, sizes_of
from tiledsl.jit.specialization import Request, Specialization, Specializations
from tiledsl.jit.stored import COMPILER_LOCK, assembler_version
from tiledsl.runtime.arrays import Arguments
from tiledsl.targets import Target

MAX_COMBINATIONS = 256
_MAX_ATTEMPTS = 3

Changes = dict[str, int]
_Resolution = tuple[Specialization | None, Changes]


class Candidate(NamedTuple):
    """One way to run a call."""

    specialization: Specialization
    picks: dict[str, int]
    """The number of the option taken for each `tile.choice`."""
    changes: dict[str, Any]
    """Constraints on the plan, beyond the kernel's own."""


def open_choices(values: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    return {name: tuple(value.options) for name, value in values.items() if isinstance(value, Choice)}


def candidate_for(
    specializations: Specializations, values: Mapping[str, Any], arguments: Arguments, picks: dict[str, int]
) -> Candidate:
    picked = {name: values[name].options[number] for name, number in picks.items()}
    request = Request(specializations.source, {**values, **picked}, arguments)
    request.chosen = picks.keys()
    return Candidate(specializations.get(request), picks, {})


def combinations(
    specializations: Specializations, values: Mapping[str, Any], arguments: Arguments
) -> Iterator[Candidate]:
    """The picks that can be traced, each when it is asked for."""
    choices = open_choices(values)
    for numbers in itertools.product(*(range(len(options)) for options in choices.values())):
        with contextlib.suppress(Error):
            yield candidate_for(specializations, values, arguments, dict(zip(choices, numbers, strict=True)))


def choose(
    specializations: Specializations, values: Mapping[str, Any], first: Request, target: Target, options: Options
) -> tuple[Specialization, Changes]:
    """The combination, and the constraints that give the plan which suits these sizes.

    Combinations that the kernel refuses, by an assert or by its size, are passed over unless all are.
    """
    if (count := math.prod(map(len, open_choices(values).values()))) > MAX_COMBINATIONS:
        raise error(Code.LIMIT, f"the choices make {count} combinations, and the limit is {MAX_COMBINATIONS}")
    traced = (candidate.specialization for candidate in combinations(specializations, values, first.arguments))
    accepted = list(dict.fromkeys(each for each in traced if first.described or each.accepts(first.arguments)))
    sizes = {name: size_class(n) for each in accepted for name, n in sizes_of(each.kernel, first.arguments).items()}
    key = (*accepted, *sizes.items(), target.name, options.constraints, options.debug)
    if key not in specializations.resolved_choices:
        specializations.resolved_choices[key] = _remembered(accepted, sizes, target, options)
    best, changes = specializations.resolved_choices[key]
    return best or specializations.get(first), changes


def _remembered(
    candidates: list[Specialization], sizes: dict[str, int], target: Target, options: Options
) -> _Resolution:
    digests = [specialization.digest for specialization in candidates] if cache.is_enabled() else [None]
    if None in digests:
        return _fastest(candidates, sizes, target, options)
    key = cache.key_of(digests, sizes, target, options.constraints, options.debug, assembler_version())
    if (stored := cache.read("choice", key)) is None:
        best, changes = _fastest(candidates, sizes, target, options)
        cache.write("choice", key, stored := [candidates.index(best) if best else -1, changes])
    return candidates[stored[0]] if stored[0] >= 0 else None, stored[1]


def _fastest(candidates: list[Specialization], sizes: dict[str, int], target: Target, options: Options) -> _Resolution:
    from tiledsl.passes.scheduler.ranking import fastest_kernel

    untried = {specialization.kernel: specialization for specialization in candidates}
    tried: list[tuple[float, _Resolution]] = []
    for _ in range(_MAX_ATTEMPTS):  # Only ptxas knows whether the best-ranked kernel spills registers.
        with COMPILER_LOCK:
            best = fastest_kernel(untried, sizes, target, options.constraints)
        if not best:
            break
        specialization, changes = untried.pop(best[0]), best[1]
        compilation = None
        with contextlib.suppress(Error):  # The verifier may not be able to prove that structure.
            compilation = specialization.compiled(target, options.merged(changes))
        if compilation:
            tried.append((compilation.predict(sizes).worst * compilation.slowdown, (specialization, changes)))
        if not compilation or (changes and compilation.slowdown > 1):
            compilation = specialization.compiled(target, options)
            tried.append((compilation.predict(sizes).worst * compilation.slowdown, (specialization, {})))
        if compilation.slowdown == 1:
            break
    return min(tried, key=lambda each: each[0])[1] if tried else (None, {})
