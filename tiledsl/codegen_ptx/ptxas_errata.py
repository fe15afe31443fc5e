"""Changes to valid PTX that ptxas would compile wrongly."""

from __future__ import annotations

import re
from collections import defaultdict

from tiledsl.passes.analysis.def_use import reachable

_NEGATION = re.compile(r"^\tneg\.s(\d+)\s+(%\w+), (%\w+);", re.MULTILINE)
_EXTREME = re.compile(r"\b(?:min|max)\.[su](?:16|32)\s+%\w+, ([^;]+);")
_COPY = re.compile(r"\b(?:mov|cvt)\.[\w.]+\s+(\{[^}]*\}|%\w+), ([^;]+);")
_REGISTER = re.compile(r"%\w+")


def respell_negations(ptx: str) -> str:
    """ptxas fuses two integer maxima or minima into one `VIMNMX3`, and drops the negation of an operand as it does.

    So a negation that reaches one is written `~(x - 1)`. Seen with CUDA 13.0 for `sm_90`, and reported for `sm_100`
    in https://github.com/pytorch/pytorch/issues/190973.
    """
    sources: dict[str, list[str]] = defaultdict(list)
    for targets, operands in _COPY.findall(ptx):
        for target in _REGISTER.findall(targets):
            sources[target] += _REGISTER.findall(operands)
    compared = reachable(_REGISTER.findall(" ".join(_EXTREME.findall(ptx))), sources.__getitem__)

    def respelled(match: re.Match[str]) -> str:
        bits, result, operand = match.groups()
        safe = f"\tadd.s{bits} {result}, {operand}, -1;\n\tnot.b{bits} {result}, {result};"
        return safe if result in compared else match[0]

    return _NEGATION.sub(respelled, ptx)
