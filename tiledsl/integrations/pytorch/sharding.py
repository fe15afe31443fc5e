"""DTensor's sharding rules, which follow from each primitive's splits. Any other placement is first redistributed."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from tiledsl.integrations.primitive import STACK, SUM, Split, holders, put_arrays, take_arrays
from tiledsl.integrations.pytorch.primitives import CustomOp


def _placement(split: Split, name: str, x: Any) -> Any:
    if x is None or name not in split:
        return None if x is None else Replicate()
    return Partial() if split[name] == SUM else Shard(int(split[name]) % x.ndim)


def _is_spec(value: Any) -> bool:
    return hasattr(value, "tensor_meta")


def _strategies(op: CustomOp, *given: Any) -> list[tuple[list[Any], list[Any]]]:
    primitive, args = op.primitive, op.from_schema(given)
    holed, specs = take_arrays(args, _is_spec)
    names = holders(primitive.parameters, holed)
    tensors = [torch.empty(spec.shape, dtype=spec.tensor_meta.dtype, device="meta") for spec in specs]
    results = primitive.describe(*(args := put_arrays(holed, tensors)))
    splits = [{}, *(each for each in primitive.splits_of(args, specs[0].mesh.size()) if STACK not in each.values())]
    return [
        (
            [_placement(split, name, x) for name, x in zip(primitive.results, results, strict=True)],
            [_placement(split, name, x) for name, x in zip(names, tensors, strict=True)],
        )
        for split in splits
    ]


def register(op: CustomOp) -> None:
    register_sharding(op.overload)(functools.partial(_strategies, op))
