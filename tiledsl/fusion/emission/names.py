"""Identifiers for generated source."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterable

from tiledsl.fusion.graph.nodes import Tensor

_RESERVED = ("tile", "math", "range", "reversed", "abs", "min", "max", "int", "float", "_")
_BY_KIND = {"dot": "acc", "sum": "total", "max": "row_max", "min": "row_min", "map": "values", "cumsum": "running"}


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = {*_RESERVED, *taken}

    def new(self, wanted: str, *others: str) -> str:
        """The first that is free, or else `wanted` with a number."""
        stem = re.sub(r"\W|^(?=\d)", "_", wanted.strip("<>"), flags=re.ASCII)
        numbered = (f"{stem}{number}" for number in range(2, len(self.taken) + 3))
        name = next(x for x in (stem, *others, *numbered) if x not in self.taken and not keyword.iskeyword(x))
        self.taken.add(name)
        return name


def noun(source: Tensor) -> str:
    if source.kind == "input" and isinstance(source.attr, tuple):
        word, owner = source.attr
        return f"{noun(owner)}_{word}" if isinstance(owner, Tensor) else str(word)
    return _BY_KIND.get(source.kind, source.kind)
