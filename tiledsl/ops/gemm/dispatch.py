"""The dense GEMM kernels, plain and split-K, and the choice between them."""

from __future__ import annotations

import math
from typing import Any

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, dtype_of, empty, has_aligned_rows, sliced, strides_of, swapaxes
from tiledsl.integrations.launching import launch
from tiledsl.ops.gemm.activations import activate
from tiledsl.ops.gemm.alignment import for_tma, is_column_major, padded, strided_copy
from tiledsl.ops.gemm.heuristics import SKINNY, WIDEST, Tiles, candidates, choose, k_splits, prune_by_waves, tallest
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
    tiles: tile.Const[Tiles] = (128, 256, 64),
) -> None:
    """`out = activation(a @ b + bias)`, or `out +=` that. `preact` keeps the pre-activation, for a backward pass."""
    (*batch, M, N), K, (BM, BN, BK) = out.shape, a.shape[-1], tiles
    assert a.shape[-2] == M and b.shape[-2:] == (K, N)
    assert bias is None or bias.shape == ((N,) if bias.ndim == 1 else out.shape)
    assert preact is None or preact.shape == out.shape
    for *i, m, n in tile.grid(*batch, tile.tiles(M, BM), tile.tiles(N, BN)):
        # An operand's batch axis of size 1 serves every position.
        ia, ib = ([min(at, size - 1) for at, size in zip(i, x.shape[:-2], strict=True)] for x in (a, b))
        acc, shift = tile.zeros((BM, BN), acc_dtype(a.dtype)), _preload_bias(bias, n)
        for k in tile.tiles(K, BK):
            acc += a[*ia, m, k] @ b[*ib, k, n]
        _epilogue(acc, (*i, m, n), shift, preact, out, activation, add)


def _preload_bias(bias: Any, n: tile.Span) -> Any:
    """A row of bias is loaded before the main loop, which hides its latency. A matrix would take too many registers."""
    return bias[n][None, :] if bias is not None and bias.ndim == 1 else bias


def _epilogue(acc: Any, index: Any, bias: Any, preact: Any, out: tile.Array, activation: str | None, add: bool) -> None:
    if bias is not None:
        acc += bias if isinstance(bias, tile.Tile) else bias[index]
    if preact is not None:
        preact[index] = acc
    result = activate(activation, acc, out.dtype)[0].astype(out.dtype)
    if add:
        tile.atomic_add(out, index, result)
    else:
        out[index] = result


@tile.kernel
def splitk_gemm(a: tile.Array, b: tile.Array, partials: tile.Array, tiles: tile.Const[Tiles] = (128, 128, 64)) -> None:
    """Each matrix of `partials` gets the GEMM over an equal share of K."""
    (P, M, N), K, (BM, BN, BK) = partials.shape, a.shape[1], tiles
    assert a.shape[0] == M and b.shape == (K, N)
    steps = tile.cdiv(K, P * BK)
    for p, m, n in tile.grid(P, tile.tiles(M, BM), tile.tiles(N, BN)):
        acc = tile.zeros((BM, BN), partials.dtype)
        for step in range(steps):
            k = tile.span((p * steps + step) * BK, BK)
            acc += a[m, k] @ b[k, n]
        partials[p, m, n] = acc


@tile.kernel
def splitk_reduce(
    partials: tile.Array,
    bias: tile.Array | None,
    preact: tile.Array | None,
    out: tile.Array,
    activation: tile.Const[str | None] = None,
    add: tile.Const[bool] = False,
    BP: tile.Const[int] = 32,
    BN: tile.Const[int] = 256,
) -> None:
    """Sums the results of `splitk_gemm`, and applies the epilogue of `gemm`."""
    P, M, N = partials.shape
    assert out.shape == (M, N) and (preact is None or preact.shape == out.shape)
    assert bias is None or bias.shape == ((N,) if bias.ndim == 1 else out.shape)
    for m, n in tile.grid(tile.tiles(M, 1), tile.tiles(N, BN)):
        acc = tile.zeros((1, BN), partials.dtype)
        for p in tile.tiles(P, BP):
            acc += partials[p, m, n].sum(axis=0)
        _epilogue(acc, (m, n), _preload_bias(bias, n), preact, out, activation, add)


def _unrepeated(x: Tensor) -> Tensor:
    """A batch axis that repeats one matrix is cut to that matrix, since TMA has no stride of 0."""
    strides = strides_of(x)[:-2]
    return sliced(x, *(slice(None if stride else 1) for stride in strides)) if 0 in strides else x


def run_gemm(
    a: Tensor, b: Tensor, out: Tensor = None, bias: Tensor = None, preact: Tensor = None, **constants: Any
) -> Tensor:
    """Computes what `gemm` does, by the best kernels for the shape, for operands with equal batch axes."""
    *batch, rows, columns = shape = (*a.shape[:-1], b.shape[-1])
    out, dtype = empty(a, shape) if out is None else out, dtype_of(a)
    a, b, sizes = for_tma(_unrepeated(a), columns), for_tma(_unrepeated(b), rows), (rows, columns, math.prod(batch))
    # A taller tile is computed transposed (swap-AB), which only a plain TMA store undoes for free.
    is_plain = not constants.get("add") and (bias is None or len(bias.shape) == 1) and has_aligned_rows(out)
    options = prune_by_waves(candidates(*sizes, dtype), *sizes, is_column_major(b), tallest(a) if is_plain else WIDEST)
    if not batch and (count := k_splits(rows, columns, a.shape[1], options[0])):
        partials = padded(a, (count, *shape), acc_dtype(dtype))
        launch(splitk_gemm, a, b, partials, options[0])
        launch(splitk_reduce, partials, bias, preact, out, **constants)
    elif a.shape[-1] >= _LONG_K and min(rows, columns) > SKINNY and not (constants.get("add") or has_aligned_rows(out)):
        # Storing misaligned rows an element at a time would stall the tensor cores for longer than a copy takes.
        aligned = padded(out, shape)
        launch(gemm, a, b, bias, preact, aligned, tiles=choose(options), **constants)
        launch(strided_copy, aligned, out)
    else:
        launch(gemm, a, b, bias, preact, out, tiles=choose(options), **constants)
    return out


def run_gemm_like(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` with the layout of `x`. torch copies a gradient whose layout is not its parameter's."""
    return swapaxes(run_gemm(swapaxes(b), swapaxes(a))) if is_column_major(x) else run_gemm(a, b)
