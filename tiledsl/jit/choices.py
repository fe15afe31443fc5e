"""Resolving `tile.choice`: trace every combination, and take the one that the cost model expects to be fastest."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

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


def open_choices(values: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    return {name: tuple(value.options) for name, value in values.items() if isinstance(value, Choice)}


def request_for(
    specializations: Specializations, values: Mapping[str, Any], arguments: Arguments, picks: Mapping[str, int]
) -> Request:
    """`picks` holds the number of an option for each choice."""
    picked = {name: values[name].options[number] for name, number in picks.items()}
    request = Request(specializations.source, {**values, **picked}, arguments)
    request.chosen = picks.keys()
    return request


def combinations(
    specializations: Specializations, values: Mapping[str, Any], arguments: Arguments
) -> Iterator[tuple[dict[str, int], Request, Specialization]]:
    """The picks that can be traced, each when it is asked for."""
    choices = open_choices(values)
    for numbers in itertools.product(*(range(len(options)) for options in choices.values())):
        picks = dict(zip(choices, numbers, strict=True))
        try:
            specialization = specializations.get(request := request_for(specializations, values, arguments, picks))
        except Error:
            continue
        yield picks, request, specialization


def choose(
    specializations: Specializations, values: Mapping[str, Any], first: Request, target: Target, options: Options
) -> tuple[Request, Changes]:
    """The combination, and the constraints that give the plan which suits these sizes.

    Combinations that the kernel refuses, by an assert or by its size, are passed over unless all are.
    """
    if (count := math.prod(map(len, open_choices(values).values()))) > MAX_COMBINATIONS:
        raise error(Code.LIMIT, f"the choices make {count} combinations, and the limit is {MAX_COMBINATIONS}")
    requests: dict[Specialization, Request] = {}
    sizes: dict[str, int] = {}
    for _, request, specialization in combinations(specializations, values, first.arguments):
        if request.described or specialization.accepts(request.arguments):
            requests[specialization] = request
            sizes |= sizes_of(specialization.kernel, request.arguments)
    sizes = {name: size_class(size) for name, size in sizes.items()}
    key = (*requests, *sizes.items(), target.name, options.constraints, options.debug)
    if key not in specializations.resolved_choices:
        specializations.resolved_choices[key] = _remembered(list(requests), sizes, target, options)
    best, changes = specializations.resolved_choices[key]
    return requests[best] if best else first, changes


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
