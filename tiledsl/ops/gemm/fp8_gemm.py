"""`scaled_matmul`, and its GEMMs of 8-bit operands that are scaled by tensor, by row, or by blocks of 128."""

from __future__ import annotations

from typing import Any

import tiledsl as tile
from tiledsl.integrations.arrays import (
    Tensor,
    empty,
    find_dtype,
    sliced,
)
from tiledsl.integrations.autograd import Differentiable, needs_gradient, no_gradient
from tiledsl.integrations.checks import FP8, HALVES, argument_error, check_array, check_choice, check_dtype, shape_error
from tiledsl.integrations.launching import launch
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import Launches, Split, Wanted, primitive
from tiledsl.ops.gemm.alignment import contiguous_along
from tiledsl.ops.gemm.block_scaled import SCALES, block_scaled_product, check_operand, check_single

BLOCK = 128
MAX_INT8_K = 2**17 - 1
"""A longer sum could overflow int32."""


@tile.kernel
def fp8_gemm_rowwise(
    a: tile.Array,
    b: tile.Array,
    scale_a: tile.Array,
    scale_b: tile.Array,
    bias: tile.Array | None,
    out: tile.Array,
    precision: tile.Const[str | None] = None,
    BM: tile.Const[int] = tile.auto,
    BN: tile.Const[int] = tile.auto,
    BK: tile.Const[int] = tile.auto,
) -> None:
    """`out = (a @ b) * scale_a * scale_b + bias`. Each scale is a number, or is a column or a row."""
    (M, K), N = a.shape, b.shape[1]
    assert b.shape[0] == K and out.shape == (M, N) and (bias is None or bias.shape == (N,))
    assert scale_a.shape == (M,)[: scale_a.ndim] and scale_b.shape == (N,)[: scale_b.ndim]
    for m, n in tile.grid(tile.tiles(M, BM), tile.tiles(N, BN)):
        sums = tile.zeros((BM, BN), tile.int32 if a.dtype == tile.int8 else tile.float32)
        for k in tile.tiles(K, BK):
            sums += tile.dot(a[m, k], b[k, n], precision=precision)
        by_row = scale_a[m][:, None] if scale_a.ndim else scale_a[()]
        acc = sums.astype(tile.float32) * (by_row * (scale_b[n][None, :] if scale_b.ndim else scale_b[()]))
        out[m, n] = acc if bias is None else acc + bias[n][None, :]


@tile.kernel
def fp8_gemm_blockwise(
    a: tile.Array,
    b: tile.Array,
    scale_a: tile.Array,
    scale_b: tile.Array,
    bias: tile.Array | None,
    out: tile.Array,
    BM: tile.Const[int] = tile.auto,
) -> None:
    """`a` has a scale for every 128 elements of a row, and `b` one for every block of 128 by 128."""
    (M, K), N = a.shape, b.shape[1]
    assert b.shape[0] == K and out.shape == (M, N) and (bias is None or bias.shape == (N,))
    assert scale_a.shape == (M, tile.cdiv(K, BLOCK)) and scale_b.shape == (tile.cdiv(K, BLOCK), tile.cdiv(N, BLOCK))
    for m, n in tile.grid(tile.tiles(M, BM), tile.tiles(N, BLOCK)):
        acc = tile.zeros((BM, BLOCK), tile.float32)
        for k in tile.tiles(K, BLOCK):
            # The tensor cores' low-precision accumulator lasts for one block only, so it needs no other promotion.
            partial = tile.dot(a[m, k], b[k, n], precision="fast")
            acc += partial.astype(tile.float32) * (scale_a[m, k.number] * scale_b[k.number, n.number])[:, None]
        out[m, n] = acc if bias is None else acc + bias[n][None, :]


def _is_single(scale: Tensor) -> bool:
    return all(count == 1 for count in scale.shape)


def _as_vector(scale: Tensor) -> Tensor:
    """A scale for the whole tensor as a scalar, or a row or column of them as a vector."""
    return sliced(scale, *(0 if count == 1 else slice(None) for count in scale.shape))


@primitive("out")
def fp8_gemm_forward(
    wanted: Wanted,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor,
    dtype: str,
    fast: bool,
    by_block: bool,
) -> Launches:
    (out,) = yield (empty(a, (a.shape[0], b.shape[1]), find_dtype(dtype)),)
    a, b = contiguous_along(a, -1), contiguous_along(b, -2)
    if by_block:
        launch(fp8_gemm_blockwise, a, b, contiguous_along(scale_a, -2), scale_b, bias, out)
    else:
        launch(fp8_gemm_rowwise, a, b, _as_vector(scale_a), _as_vector(scale_b), bias, out, "fast" if fast else None)


def _splits(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, by_block: bool, parts: int) -> list[Split]:
    rows = {"a": 0, "out": 0} | ({"scale_a": 0} if by_block or not _is_single(scale_a) else {})
    columns = {"b": 1, "bias": 0, "out": 1} | ({"scale_b": 1} if by_block or not _is_single(scale_b) else {})
    return [rows] if by_block and b.shape[1] % (parts * BLOCK) else [rows, columns]


_fp8_gemm = Differentiable(fp8_gemm_forward, splits=_splits)


def _block_scaled(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, alpha: Tensor, bias: Tensor, dtype: tile.DType
) -> Tensor:
    check_array("a", a, HALVES if scale_a is None else None, ("M", "K"))
    check_array("b", b, None, ("K", "N"), beside=a)
    own = a.shape[1] if scale_a is None else check_operand("a", a, scale_a, *a.shape)
    if own != (other := check_operand("b", b, scale_b, *b.shape[::-1])):
        raise shape_error(f"`a` and `b` must have as many values along K, found {own} and {other}")
    if alpha is not None:
        check_single("alpha", alpha, a)
    if bias is not None:
        check_array("bias", bias, dtype, (b.shape[1],), beside=a)
    return block_scaled_product(a, b, scale_a, scale_b, alpha, bias, dtype.name)


@operation
def scaled_matmul(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor = None,
    *,
    out_dtype: Any = "bfloat16",
    use_fast_accum: bool = False,
    alpha: Tensor = None,
) -> Tensor:
    """`(a * scale_a) @ (b * scale_b) + bias`, for fp8 or int8 `a` of shape (M, K) and `b` of shape (K, N).

    Each float32 scale is one element, or has the shape (M, 1) or (1, N). Or both are by blocks, with the shapes
    (M, K / 128) and (K / 128, N / 128), rounded up. An `a` that is not row-major, or a `b` that is not column-major,
    is copied first. `use_fast_accum` leaves the sums in the tensor cores, which keep fewer bits than float32.

    With `float8_e8m0fnu` or `float8_e4m3fn` scales, as `block_quantize` gives them, the operands are MXFP8, MXFP4 or
    NVFP4, and 4-bit values are packed along K. `a` may then have 16-bit floats and no scales. `alpha`, a float32 of one
    element, multiplies the product, as NVFP4's global scales must.
    """
    for name, value in {"a": a, "b": b, "scale_a": scale_a, "scale_b": scale_b, "bias": bias, "alpha": alpha}.items():
        if needs_gradient(value):
            raise no_gradient(name)
    check_choice("use_fast_accum", use_fast_accum, (False, True))
    dtype = check_dtype("out_dtype", out_dtype, (*HALVES, tile.float32))
    if check_array("scale_b", scale_b, (tile.float32, *SCALES)) in SCALES:
        return _block_scaled(a, b, scale_a, scale_b, alpha, bias, dtype)
    if alpha is not None:
        raise argument_error("`alpha` is for block-scaled operands; multiply a float32 scale by it instead")
    is_integer = check_array("a", a, (*FP8, tile.int8), ("M", "K")) == tile.int8
    check_array("b", b, tile.int8 if is_integer else FP8, (a.shape[1], "N"), beside=a)
    check_array("scale_a", scale_a, tile.float32, beside=a)
    check_array("scale_b", scale_b, tile.float32, beside=a)
    (M, K), N = a.shape, b.shape[1]
    if bias is not None:
        check_array("bias", bias, dtype, (N,), beside=a)
    blocks = (M, groups := (K + BLOCK - 1) // BLOCK), (groups, (N + BLOCK - 1) // BLOCK)
    by_line = all(x.shape == shape or _is_single(x) for x, shape in ((scale_a, (M, 1)), (scale_b, (1, N))))
    if is_integer and K > MAX_INT8_K:
        raise shape_error(f"`a` of int8 must have at most {MAX_INT8_K} columns, found {K}")
    if not by_line and (scale_a.shape, scale_b.shape) != blocks:
        message = (
            f"`scale_a` and `scale_b` must have one element or the shapes {(M, 1)} and {(1, N)}, or else the shapes "
            f"{blocks[0]} and {blocks[1]}, found {tuple(scale_a.shape)} and {tuple(scale_b.shape)}"
        )
        raise shape_error(message)
    return _fp8_gemm(a, b, scale_a, scale_b, bias, dtype.name, use_fast_accum, not by_line)
