"""Batched LoRA: a linear layer in which each row has its own low-rank adapter.

A row's result is selected from its adapter's dot, and never multiplied by zero, so no other adapter's NaN can reach it.
"""

from __future__ import annotations

import math
from typing import Any

import tiledsl as tile
from tiledsl.integrations import autocast
from tiledsl.integrations.arrays import Tensor, as_rows, broadcast_to, dtype_of, empty, reshape, sliced, swapaxes
from tiledsl.integrations.autograd import Differentiable
from tiledsl.integrations.checks import HALVES, INDICES, check_array, check_number, shape_error
from tiledsl.integrations.launching import launch, launch_formula
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import Launches, Wanted, leading, primitive
from tiledsl.ops.gemm.alignment import for_tma
from tiledsl.ops.gemm.dispatch import empty_gradient, run_gemm, run_gemm_into
from tiledsl.ops.gemm.expert_sort import MAX_EXPERTS, empty_sorted, sort_by_expert
from tiledsl.ops.gemm.grouped_gemm import run_grouped_gemm, run_grouped_wgrad
from tiledsl.ops.gemm.sums import sum_columns

_MAX_RANK = 256
_FEW_RANKS = 256
"""Up to this sum of all ranks, one GEMM for all adapters costs less than finding which a tile uses."""


@tile.kernel
def lora_shrink(
    x: tile.Array, a: tile.Array, ids: tile.Array, low: tile.Array, BM: tile.Const[int], BK: tile.Const[int] = tile.auto
) -> None:
    """`low[i] = a[ids[i]] @ x[i]`. A tile of rows skips the adapters that it does not use."""
    (M, K), (E, R, _) = x.shape, a.shape
    for m, e in tile.grid(tile.tiles(M, BM), E):
        is_mine, acc = tile.load(ids, m, fill=-1) == e, tile.zeros((BM, R))
        for k in tile.tiles(K if is_mine.any() else 0, BK):
            acc += x[m, k] @ a[e, :, k].T
        tile.store(low.at[m, 0, :], acc, mask=is_mine[:, None])


@tile.kernel
def lora_gemm(
    x: tile.Array, weight: tile.Array, low: tile.Array, b: tile.Array, ids: tile.Array, scaling: float, bias: Any,
    out: tile.Array, BM: tile.Const[int] = tile.auto, BN: tile.Const[int] = tile.auto, BK: tile.Const[int] = tile.auto,
) -> None:  # fmt: skip
    """`low` is (rows, adapters, rank), or has only each row's own adapter. An id that names nothing gives NaN."""
    (M, K), N, E = x.shape, weight.shape[0], b.shape[0]
    assert weight.shape[1] == K and out.shape == (M, N)
    for m, n in tile.grid(tile.tiles(M, BM), tile.tiles(N, BN)):
        given = tile.clip(ids[m], -2, E).astype(tile.int32)
        first = tile.where(m.valid & (given >= 0), given, E).min()
        stop = tile.where(m.valid, given, -1).max() + 1
        acc = tile.zeros((BM, BN))
        for k in tile.tiles(K, BK):
            acc += x[m, k] @ weight[n, k].T
        own = ids[m]
        is_known = (own >= -1) & (own < E)
        assert is_known, "each of `adapter_ids` must be an adapter, or -1"
        acc += tile.where(is_known, 0.0, math.nan)[:, None]
        result = (acc if bias is None else acc + bias[n][None, :]).astype(out.dtype)
        for e in range(first, tile.minimum(stop, E)):
            rows = low[m, tile.minimum(e, low.shape[1] - 1), :] * scaling
            changed = rows.astype(low.dtype) @ b[e, n, :].T + result
            result = tile.where(own[:, None] == tile.astype(e, own.dtype), changed.astype(out.dtype), result)
        out[m, n] = result


@tile.formula
def lora_scale(x: Tensor, scaling: float) -> Tensor:
    return x * scaling


@primitive("out")
def lora_forward(
    wanted: Wanted, x: Tensor, weight: Tensor, a: Tensor, b: Tensor, ids: Tensor, bias: Tensor, scaling: float
) -> Launches:
    (out,) = yield (empty(x, (*x.shape[:-1], weight.shape[0])),)
    x, ids, (adapters, rank, _) = for_tma(as_rows(x), weight.shape[0]), reshape(ids, math.prod(ids.shape)), a.shape
    low = empty(x, (x.shape[0], adapters if adapters * rank <= _FEW_RANKS else 1, rank))
    if low.shape[1] == adapters:
        run_gemm(x, swapaxes(as_rows(a)), as_rows(low, 2))
    else:
        launch(lora_shrink, x, a, ids, low, 16 if x.shape[0] <= 256 or dtype_of(x) not in HALVES else 64)
    launch(lora_gemm, x, for_tma(weight, x.shape[0]), low, b, ids, scaling, bias, as_rows(out))


@primitive("dx", "dweight", "da", "db", "dbias")
def lora_backward(
    wanted: Wanted, dout: Tensor, x: Tensor, weight: Tensor, a: Tensor, b: Tensor, ids: Tensor,
    scaling: float,
) -> Launches:  # fmt: skip
    dx, dweight, da, db, dbias = yield (
        empty(x) if wanted[0] else None,
        *(empty_gradient(w) if want else None for w, want in zip((weight, a, b), wanted[1:], strict=False)),
        empty(dout, dout.shape[-1:]) if wanted[4] else None,
    )
    x, dout = as_rows(x), as_rows(dout)
    unscaled, low, dlow = (empty(x, (x.shape[0], a.shape[1])) for _ in range(3))
    sort_by_expert(reshape(ids, x.shape[0]), 1, order := empty_sorted(x, x.shape[0], a.shape[0]))
    for rows, matrices, scaled in (x, swapaxes(a), low), (dout, b, dlow):
        run_grouped_gemm(rows, matrices, order.offs, order.tokens, None, unscaled)
        launch_formula(lora_scale, [scaled], unscaled, scaling)
    run_grouped_wgrad(dlow, x, order.offs, None, order.tokens, da)
    run_grouped_wgrad(dout, low, order.offs, order.tokens, None, db)
    run_gemm_into(dweight, swapaxes(dout), x)
    if dx is not None:
        run_grouped_gemm(dlow, a, order.offs, None, order.tokens, delta := empty(x))
        run_gemm(dout, weight, as_rows(dx), delta)
    if dbias is not None:
        sum_columns(dout, dbias)


_lora = Differentiable(lora_forward, lora_backward, splits=lambda rank: leading(rank - 1, "x", "ids", "out"))


@operation
def lora_linear(
    input: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor, adapter_ids: Tensor, bias: Tensor = None, *,
    scaling: float = 1.0,
) -> Tensor:  # fmt: skip
    """`input @ weight.T + bias + scaling * input @ lora_a[i].T @ lora_b[i].T`, where each row has its own adapter `i`.

    `lora_a` is (adapters, rank, K) and `lora_b` is (adapters, N, rank), for up to 1024 adapters of rank 256.
    `adapter_ids` has an id for each row, or for each position of the leading axes that it has, such as each request.
    An id of -1 adds nothing, and any other that is no adapter makes its row NaN.
    """
    input, weight, lora_a, lora_b, bias = autocast.lowered(input, weight, lora_a, lora_b, bias)
    dtype = check_array("input", input, (*HALVES, tile.float32), min_ndim=1)
    check_array("weight", weight, dtype, ("N", input.shape[-1]), beside=input)
    check_array("lora_a", lora_a, dtype, ("adapters", "rank", input.shape[-1]), beside=input)
    if not (1 <= lora_a.shape[0] <= MAX_EXPERTS and 1 <= lora_a.shape[1] <= _MAX_RANK):
        message = f"`lora_a` must have 1 to {MAX_EXPERTS} adapters of rank 1 to {_MAX_RANK}"
        raise shape_error(f"{message}, found shape {tuple(lora_a.shape)}")
    check_array("lora_b", lora_b, dtype, (lora_a.shape[0], weight.shape[0], lora_a.shape[1]), beside=input)
    check_array("adapter_ids", adapter_ids, INDICES, beside=input)
    rows, count = input.shape[:-1], len(adapter_ids.shape)
    check_array("adapter_ids", adapter_ids, shape=rows[:count])
    if bias is not None:
        check_array("bias", bias, dtype, weight.shape[:1], beside=input)
    ids = broadcast_to(sliced(adapter_ids, *[slice(None)] * count, *[None] * (len(rows) - count)), *rows)
    return _lora(input, weight, lora_a, lora_b, ids, bias, check_number("scaling", scaling))
