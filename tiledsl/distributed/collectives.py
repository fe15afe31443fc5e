"""Each operation without its checks and gradients: by a kernel, or else by torch's collectives."""

from __future__ import annotations

import math
import sys
from typing import Any

import tiledsl as tile
from tiledsl import ops
from tiledsl.distributed import kernels
from tiledsl.distributed.groups import Group
from tiledsl.integers import cdiv, round_up
from tiledsl.integrations.arrays import Tensor, dtype_of, empty, reshape, zeros

_TILE, _ONE_SHOT_BYTES, _ROW_BYTES = 2048, 256 << 10, 16
_OLDER_NAMES = {"all_gather_single": "all_gather_into_tensor", "reduce_scatter_single": "reduce_scatter_tensor"}


def _padded(size: int, dtype: tile.DType) -> int:
    return round_up(size, _ROW_BYTES // dtype.itemsize)


def _tiles(dtype: tile.DType, columns: int) -> dict[str, int]:
    """They follow from the shapes alone, since every rank must have the same."""
    return (
        {"BM": 128, "BN": 256 if columns > 128 else 128, "BK": 64}
        if dtype.bits == 16
        else {"BM": 64, "BN": 64, "BK": 32}
    )


def _by_torch(name: str, group: Group, *tensors: Tensor) -> Tensor:
    dist = sys.modules["torch.distributed"]
    getattr(dist, name if hasattr(dist, name) else _OLDER_NAMES[name])(*tensors, group=group._engine.process_group)
    return tensors[0]


def _copy(x: Tensor) -> Tensor:
    out = empty(x)
    out[...] = x
    return out


def reduced(x: Tensor, group: Group) -> Tensor:
    size, dtype, ranks = math.prod(x.shape), dtype_of(x), group.size
    if ranks == 1 or not size:
        return _copy(x)
    if not group._engine.reaches(x):
        return _by_torch("all_reduce", group, _copy(x))
    out, rounds = empty(x), cdiv(size, ranks * _TILE)
    plan: tuple[Any, ...] = kernels.two_shot_all_reduce, 2 * rounds * ranks, (2 * ranks, rounds * _TILE)
    if ranks == 2 or size * dtype.itemsize <= _ONE_SHOT_BYTES:
        plan = kernels.one_shot_all_reduce, cdiv(size, _TILE) * ranks, (ranks, _padded(size, dtype))
    group._launch(*plan, dtype, reshape(x, size), reshape(out, size), B=_TILE)
    return out


def gathered_product(a: Tensor, b: Tensor, group: Group, keeps_rows: bool) -> tuple[Tensor, Tensor]:
    """The product, and if `keeps_rows` all the ranks' `a`."""
    (M, K), N, ranks, dtype = a.shape, b.shape[1], group.size, dtype_of(a)
    if ranks == 1 or not M * K * N:
        rows = a if ranks == 1 else zeros(a, (ranks * M, K))
        return ops.matmul(rows, b), rows
    if not group._engine.reaches(a):
        rows = _by_torch("all_gather_single", group, empty(a, (ranks * M, K)), a.contiguous())
        return ops.matmul(rows, b), rows
    out, rows, sizes = empty(a, (ranks, M, N)), empty(a, (ranks, M, K)) if keeps_rows else None, _tiles(dtype, N)
    flags, inbox = ranks * cdiv(M, sizes["BM"]) * cdiv(N, sizes["BN"]), (ranks, M, _padded(K, dtype))
    group._launch(kernels.all_gather_gemm, flags, inbox, dtype, a, b, out, rows, **sizes)
    return reshape(out, ranks * M, N), None if rows is None else reshape(rows, ranks * M, K)


def scattered_product(a: Tensor, b: Tensor, group: Group) -> Tensor:
    M, (K, N), ranks, dtype = a.shape[0] // group.size, b.shape, group.size, dtype_of(a)
    if ranks == 1 or not M * K * N:
        return ops.matmul(a[:M], b)
    if not group._engine.reaches(a):
        return _by_torch("reduce_scatter_single", group, empty(a, (M, N)), ops.matmul(a, b))
    out, sizes = empty(a, (M, N)), _tiles(dtype, N)
    flags, inbox = ranks * cdiv(M, sizes["BM"]) * cdiv(N, sizes["BN"]), (ranks, M, _padded(N, dtype))
    group._launch(kernels.gemm_reduce_scatter, flags, inbox, dtype, reshape(a, ranks, M, K), b, out, **sizes)
    return out
