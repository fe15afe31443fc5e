"""What the operations of this family share: the checks of their heads, and the refusal of a backward pass."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tiledsl.diagnostics import Code, error
from tiledsl.integrations.arrays import Tensor, dtype_of
from tiledsl.integrations.autograd import differentiable
from tiledsl.integrations.checks import HALVES, check_number
from tiledsl.ir import dtypes

DTYPES = (*HALVES, dtypes.float32)
MAX_DEPTH = 256


def check_heads(heads: int, shared: int, query: Tensor, value: Tensor) -> None:
    """`heads` of queries use `shared` heads of keys and values."""
    if heads < 1 or shared < 1 or heads % shared:
        raise error(Code.SHAPE, f"the {heads} heads of `query` must be a positive multiple of the {shared} of the keys")
    for name, depth in {"`query`": query.shape[-1], "the values": value.shape[-1]}.items():
        if not 1 <= depth <= MAX_DEPTH:
            raise error(Code.SHAPE, f"the depth of {name} must be from 1 to {MAX_DEPTH}, found {depth}")


def check_scale(scale: Any, query: Tensor) -> float:
    number = 1 / math.sqrt(query.shape[-1]) if scale is None else check_number("scale", scale)
    if not math.isfinite(number):
        raise error(Code.ARGUMENTS, f"`scale` must be finite, found {number}")
    return number


def forward_only(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a backward pass through `function` an error, where it would silently leave gradients out."""

    def refuse(*_: Any) -> tuple[Any, ...]:
        raise error(Code.ARGUMENTS, f"`{name}` has no backward pass")

    return differentiable(lambda training, *args: (function(*args), ()), refuse)


def row_bytes(query: Tensor, value: Tensor) -> int:
    """Of the deeper of the two, which bounds how many rows a tile can have."""
    return int(max(query.shape[-1], value.shape[-1]) * dtype_of(query).itemsize)
