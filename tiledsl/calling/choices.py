"""Resolving `tile.choice`: trace every combination, and take the one that the cost model expects to be fastest."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any

from tiledsl.calling.options import Options
from tiledsl.calling.sizes import sizes_of
from tiledsl.calling.variants import COMPILER_LOCK, Request, Variants
from tiledsl.diagnostics import Code, Error, error
from tiledsl.frontend import Choice
from tiledsl.runtime.checks import Checker
from tiledsl.targets import Target

MAX_COMBINATIONS = 256
_MAX_ATTEMPTS = 3


def open_choices(values: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    return {name: tuple(value.options) for name, value in values.items() if isinstance(value, Choice)}


def choose(variants: Variants, values: Mapping[str, Any], first: Request, target: Target, options: Options) -> Request:
    """Combinations that the kernel refuses, by an assert or by its size, are passed over unless all are."""
    from tiledsl.compiler import fastest_kernel

    choices = open_choices(values)
    if (count := math.prod(map(len, choices.values()))) > MAX_COMBINATIONS:
        raise error(Code.LIMIT, f"the choices make {count} combinations, and the limit is {MAX_COMBINATIONS}")
    requests = {}
    sizes: dict[str, int] = {}
    for combination in itertools.product(*choices.values()):
        try:
            request = Request(
                variants.source, {**values, **dict(zip(choices, combination, strict=True))}, first.arguments
            )
            variant = variants.get(request)
            if not request.described:
                Checker(variant.interface, request.arguments)(request.arguments)
        except Error:
            continue
        requests[variant.kernel] = request, variant
        sizes |= sizes_of(variant.kernel, request.arguments)
    tried: dict[Request, float] = {}
    while len(tried) < _MAX_ATTEMPTS:  # Only ptxas knows whether the favourite spills.
        with COMPILER_LOCK:
            best = fastest_kernel(requests, sizes, target, options.constraints)
        if not best:
            break
        request, variant = requests.pop(best)
        compilation = variant.compiled(target, options)
        tried[request] = compilation.predict(sizes).seconds * compilation.slowdown
        if compilation.slowdown == 1:
            break
    return min(tried, key=tried.__getitem__, default=first)
