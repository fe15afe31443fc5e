"""The dense GEMM kernel, and the copies that let TMA reach its arrays."""

from __future__ import annotations

from typing import Any

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, empty, empty_swapped, has_aligned_rows, swapaxes
from tiledsl.integrations.launching import launch
from tiledsl.ops.gemm.activations import activate
from tiledsl.ops.gemm.alignment import MIN_USES, for_tma, is_column_major, padded, strided_copy, unrepeated
from tiledsl.ops.rows.tiling import acc_dtype

_LONG_K = 256


@tile.kernel
def gemm(
    a: tile.Array,
    b: tile.Array,
    bias: tile.Array | None,
    preact: tile.Array | None,
    out: tile.Array,
    activation: tile.Const[str | None] = None,
    add: tile.Const[bool] = False,
    BM: tile.Const[int] = tile.auto,
    BN: tile.Const[int] = tile.auto,
    BK: tile.Const[int] = tile.auto,
) -> None:
    """`out = activation(a @ b + bias)`, or `out +=` that. `preact` keeps the pre-activation, for a backward pass."""
    (*batch, M, N), K = out.shape, a.shape[-1]
    assert a.shape[-2] == M and b.shape[-2:] == (K, N)
    assert bias is None or bias.shape == ((N,) if bias.ndim == 1 else out.shape)
    assert preact is None or preact.shape == out.shape
    for *i, m, n in tile.grid(*batch, tile.tiles(M, BM), tile.tiles(N, BN)):
        # An operand's batch axis of size 1 serves every position.
        ia, ib = ([min(at, size - 1) for at, size in zip(i, x.shape[:-2], strict=True)] for x in (a, b))
        acc = tile.zeros((BM, BN), acc_dtype(a.dtype))
        for k in tile.tiles(K, BK):
            acc += a[*ia, m, k] @ b[*ib, k, n]
        if bias is not None:
            acc += bias[n][None, :] if bias.ndim == 1 else bias[*i, m, n]
        if preact is not None:
            preact[*i, m, n] = acc
        result = activate(activation, acc, out.dtype)[0].astype(out.dtype)
        if add:
            tile.atomic_add(out, (*i, m, n), result)
        else:
            out[*i, m, n] = result


def run_gemm(
    a: Tensor, b: Tensor, out: Tensor = None, bias: Tensor = None, preact: Tensor = None, **constants: Any
) -> Tensor:
    """Computes what `gemm` does, for operands with equal batch axes and any layout."""
    *_, rows, columns = shape = (*a.shape[:-1], b.shape[-1])
    out = empty(a, shape) if out is None else out
    a, b = for_tma(unrepeated(a), columns), for_tma(unrepeated(b), rows)
    if a.shape[-1] >= _LONG_K and min(rows, columns) > MIN_USES and not (constants.get("add") or has_aligned_rows(out)):
        # Storing misaligned rows an element at a time would stall the tensor cores for longer than a copy takes.
        launch(gemm, a, b, bias, preact, aligned := padded(out, shape), **constants)
        launch(strided_copy, aligned, out)
    else:
        launch(gemm, a, b, bias, preact, out, **constants)
    return out


def empty_gradient(x: Tensor) -> Tensor:
    """In the layout of `x`, since torch copies a gradient whose layout is not its parameter's."""
    return empty_swapped(x, x.shape) if is_column_major(x) else empty(x)


def run_gemm_into(out: Tensor, a: Tensor, b: Tensor) -> None:
    """For an `out` of either layout, or None if it is not wanted."""
    if out is not None:
        run_gemm(*((swapaxes(b), swapaxes(a), swapaxes(out)) if is_column_major(out) else (a, b, out)))
