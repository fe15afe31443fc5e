"""The kernels of a plain product, and the choice among them."""

from __future__ import annotations

import math
from typing import Any

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, dtype_of, empty, sliced, strides_of, swapaxes
from tiledsl.integrations.launching import launch
from tiledsl.ops.gemm.activations import activate
from tiledsl.ops.gemm.alignment import copy, has_aligned_rows, is_column_major, padded, staged
from tiledsl.ops.gemm.heuristics import FEW, WIDEST, Tiles, candidates, choose, count_parts, tallest, without_waste
from tiledsl.ops.rows.tiling import working

_DEEP = 256


@tile.kernel
def product(
    a: tile.Array,
    b: tile.Array,
    bias: tile.Array | None,
    before: tile.Array | None,
    out: tile.Array,
    activation: tile.Const[str | None] = None,
    add: tile.Const[bool] = False,
    tiles: tile.Const[Tiles] = (128, 256, 64),
) -> None:
    """`out = activation(a @ b + bias)`, or `out +=` that. `before` keeps what the activation was given."""
    (*batch, M, N), K, (BM, BN, BK) = out.shape, a.shape[-1], tiles
    assert a.shape[-2] == M and b.shape[-2:] == (K, N)
    assert bias is None or bias.shape == ((N,) if bias.ndim == 1 else out.shape)
    assert before is None or before.shape == out.shape
    for *i, m, n in tile.grid(*batch, tile.tiles(M, BM), tile.tiles(N, BN)):
        # An operand's batch axis of size 1 serves every position.
        ia, ib = ([min(at, size - 1) for at, size in zip(i, x.shape[:-2], strict=True)] for x in (a, b))
        acc, shift = tile.zeros((BM, BN), working(a.dtype)), _early(bias, n)
        for k in tile.tiles(K, BK):
            acc += a[*ia, m, k] @ b[*ib, k, n]
        _finish(acc, (*i, m, n), shift, before, out, activation, add)


def _early(bias: Any, n: tile.Span) -> Any:
    """A row is loaded before the loop, which hides the wait for it. A matrix would take too many registers."""
    return bias[n][None, :] if bias is not None and bias.ndim == 1 else bias


def _finish(acc: Any, index: Any, bias: Any, before: Any, out: tile.Array, activation: str | None, add: bool) -> None:
    if bias is not None:
        acc += bias if isinstance(bias, tile.Tile) else bias[index]
    if before is not None:
        before[index] = acc
    result = activate(activation, acc, out.dtype)[0].astype(out.dtype)
    if add:
        tile.atomic_add(out, index, result)
    else:
        out[index] = result


@tile.kernel
def partial_products(
    a: tile.Array, b: tile.Array, parts: tile.Array, tiles: tile.Const[Tiles] = (128, 128, 64)
) -> None:
    """Each matrix of `parts` takes the product over an equal share of the inner axis."""
    (P, M, N), K, (BM, BN, BK) = parts.shape, a.shape[1], tiles
    assert a.shape[0] == M and b.shape == (K, N)
    steps = tile.cdiv(K, P * BK)
    for p, m, n in tile.grid(P, tile.tiles(M, BM), tile.tiles(N, BN)):
        acc = tile.zeros((BM, BN), parts.dtype)
        for step in range(steps):
            k = tile.span((p * steps + step) * BK, BK)
            acc += a[m, k] @ b[k, n]
        parts[p, m, n] = acc


@tile.kernel
def sum_of_parts(
    parts: tile.Array,
    bias: tile.Array | None,
    before: tile.Array | None,
    out: tile.Array,
    activation: tile.Const[str | None] = None,
    add: tile.Const[bool] = False,
    BP: tile.Const[int] = 32,
    BN: tile.Const[int] = 256,
) -> None:
    """Ends `partial_products` as `product` ends."""
    P, M, N = parts.shape
    assert out.shape == (M, N) and (before is None or before.shape == out.shape)
    assert bias is None or bias.shape == ((N,) if bias.ndim == 1 else out.shape)
    for m, n in tile.grid(tile.tiles(M, 1), tile.tiles(N, BN)):
        acc = tile.zeros((1, BN), parts.dtype)
        for p in tile.tiles(P, BP):
            acc += parts[p, m, n].sum(axis=0)
        _finish(acc, (m, n), _early(bias, n), before, out, activation, add)


def _unrepeated(x: Tensor) -> Tensor:
    """A batch axis that repeats one matrix is cut to that matrix, since TMA has no stride of 0."""
    strides = strides_of(x)[:-2]
    return sliced(x, *(slice(None if stride else 1) for stride in strides)) if 0 in strides else x


def multiply(
    a: Tensor, b: Tensor, out: Tensor = None, bias: Tensor = None, before: Tensor = None, **constants: Any
) -> Tensor:
    """Does what `product` says, for operands with equal batch axes."""
    *batch, rows, columns = shape = (*a.shape[:-1], b.shape[-1])
    out, dtype = empty(a, shape) if out is None else out, dtype_of(a)
    a, b, sizes = staged(_unrepeated(a), columns), staged(_unrepeated(b), rows), (rows, columns, math.prod(batch))
    # A taller tile is computed transposed, which only a plain store by TMA undoes for free.
    is_plain = not constants.get("add") and (bias is None or len(bias.shape) == 1) and has_aligned_rows(out)
    options = without_waste(candidates(*sizes, dtype), *sizes, is_column_major(b), tallest(a) if is_plain else WIDEST)
    if not batch and (count := count_parts(rows, columns, a.shape[1], options[0])):
        parts = padded(a, (count, *shape), working(dtype))
        launch(partial_products, a, b, parts, options[0])
        launch(sum_of_parts, parts, bias, before, out, **constants)
    elif a.shape[-1] >= _DEEP and min(rows, columns) > FEW and not (constants.get("add") or has_aligned_rows(out)):
        # Storing misaligned rows an element at a time would stall the tensor cores for longer than a copy takes.
        aligned = padded(out, shape)
        launch(product, a, b, bias, before, aligned, tiles=choose(options), **constants)
        launch(copy, aligned, out)
    else:
        launch(product, a, b, bias, before, out, tiles=choose(options), **constants)
    return out


def multiply_like(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` with the layout of `x`. torch copies a gradient whose layout is not its parameter's."""
    return swapaxes(multiply(swapaxes(b), swapaxes(a))) if is_column_major(x) else multiply(a, b)
