"""Score functions for soft-capping, and for packed sequences whose number is known only on the device."""

from __future__ import annotations

import math
from typing import Any

import tiledsl as tile


def capped(score: Any, batch: Any, head: Any, query: Any, key: Any, cap: Any) -> Any:
    return cap * tile.tanh(score * (1 / cap))


def packed(score: Any, batch: Any, head: Any, query: Any, key: Any, starts: Any) -> Any:
    return tile.where(key >= starts[batch, query], score, -math.inf)


def capped_and_packed(score: Any, batch: Any, head: Any, query: Any, key: Any, cap: Any, starts: Any) -> Any:
    return packed(capped(score, batch, head, query, key, cap), batch, head, query, key, starts)


def scoring(cap: float | None, starts: Any = None) -> dict[str, Any]:
    """The keywords for an attention operation."""
    if cap is None:
        return {} if starts is None else {"score_mod": packed, "score_args": (starts,)}
    if starts is None:
        return {"score_mod": capped, "score_args": (float(cap),)}
    return {"score_mod": capped_and_packed, "score_args": (float(cap), starts)}
