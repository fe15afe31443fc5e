"""Memoizing what is derived from an immutable record, without hashing it: that would cost more than a launch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")
_MAX_KEPT = 1 << 14


def by_identity(derive: Callable[[K], V]) -> Callable[[K], V]:
    kept: dict[int, tuple[K, V]] = {}

    @functools.wraps(derive)
    def remembered(record: K) -> V:
        found = kept.get(id(record))
        if found is None:
            if len(kept) >= _MAX_KEPT:
                kept.clear()
            # Holding the record keeps its id from passing to another.
            found = kept[id(record)] = record, derive(record)
        return found[1]

    return remembered
