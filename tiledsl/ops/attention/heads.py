"""What the attention operations share: the checks of their heads, and the refusal of a backward pass."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, dtype_of
from tiledsl.integrations.checks import HALVES, argument_error, check_array, check_number, shape_error

DTYPES = (*HALVES, tile.float32)
MAX_HEAD_DIM = 256


def check_heads(heads: int, kv_heads: int, query: Tensor, value: Tensor) -> None:
    """`heads` query heads share `kv_heads` KV heads."""
    if heads < 1 or kv_heads < 1 or heads % kv_heads:
        raise shape_error(f"the {heads} heads of `query` must be a positive multiple of the {kv_heads} KV heads")
    check_head_dim("`query`", query)
    check_head_dim("the values", value)


def check_head_dim(name: str, x: Tensor, most: int = MAX_HEAD_DIM) -> None:
    if not 1 <= x.shape[-1] <= most:
        raise shape_error(f"the head dim of {name} must be from 1 to {most}, found {x.shape[-1]}")


def check_shared_heads(name: str, heads: int, shared_name: str, shared: int) -> None:
    if heads < 1 or shared < 1 or heads % shared:
        raise shape_error(
            f"the {heads} heads of `{name}` must be a positive multiple of the {shared} of `{shared_name}`"
        )


def check_scale(scale: Any, query: Tensor) -> float:
    number = 1 / math.sqrt(query.shape[-1]) if scale is None else check_number("scale", scale)
    if not math.isfinite(number):
        raise argument_error(f"`scale` must be finite, found {number}")
    return number


def check_sinks(sinks: Tensor | None, heads: int, query: Tensor) -> None:
    if sinks is not None:
        check_array("sinks", sinks, DTYPES, (heads,), beside=query)


def no_backward(operation: str) -> Callable[[str], tile.Error]:
    return lambda _: argument_error(f"`{operation}` has no backward pass")


def row_bytes(query: Tensor, value: Tensor) -> int:
    """The larger head dim in bytes, which bounds how many rows a tile can have."""
    return int(max(query.shape[-1], value.shape[-1]) * dtype_of(query).itemsize)
