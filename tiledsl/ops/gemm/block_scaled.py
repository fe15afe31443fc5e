"""MXFP8, MXFP4 and NVFP4: their GEMM, and `block_quantize`.

Scales are in cuBLAS's blocked layout. For every 128 rows and every four groups along K, 512 bytes hold the scale of row
`32 * q + r` and group `g` at `16 * r + 4 * q + g`. The kernels see them as `(rows / 128, 2 * atoms, 256)`.
"""

from __future__ import annotations

import math
from typing import Any

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, as_rows, detached, dtype_of, empty, find_dtype, reshape, swapaxes
from tiledsl.integrations.autograd import Differentiable
from tiledsl.integrations.checks import HALVES, argument_error, check_array, check_choice, shape_error
from tiledsl.integrations.hardware import count_sms, has_wgmma, shared_bytes
from tiledsl.integrations.launching import constrained, launch
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import Launches, Wanted, primitive
from tiledsl.ops.gemm.alignment import contiguous_along

ROWS, GROUPS, HALF_ATOM = 128, 4, 256
_FEWEST_ROWS, _FEWEST_TRIPS, _SPLITS = 16, 2, (8, 4, 2)
_DEEP_BYTES = 160 << 10
"""The shared memory that two unpacked operands may need, at 256 values along K."""
SCALES = (tile.float8_e8m0fnu, tile.float8_e4m3fn)
FORMATS = {
    "mxfp8": (tile.float8_e4m3fn, tile.float8_e8m0fnu),
    "mxfp4": (tile.uint8, tile.float8_e8m0fnu),
    "nvfp4": (tile.uint8, tile.float8_e4m3fn),
}
"""The dtypes of the values and of the scales."""


def _group(scales: tile.DType) -> int:
    return 32 if scales == tile.float8_e8m0fnu else 16


def _packing(values: tile.DType) -> int:
    return 2 if values == tile.uint8 else 1


def _blocked_shape(rows: Any, columns: Any, scales: tile.DType) -> tuple[Any, ...]:
    atom = GROUPS * _group(scales)
    return (rows + ROWS - 1) // ROWS, (columns + atom - 1) // atom * 2, HALF_ATOM


def _operand(values: tile.Array, scales: tile.Array | None, rows: Any, k: Any) -> tuple[Any, Any]:
    """A tile of a row-major operand, and its scales."""
    each = _packing(values.dtype)
    own = values[rows, tile.span(k.number * (k.size // each), k.size // each)]
    if scales is None:
        return own, None
    blocks, halves = rows.size // ROWS, k.size // _group(scales.dtype) // 2
    return own, scales[tile.span(rows.number * blocks, blocks), tile.span(k.number * halves, halves), :]


@tile.kernel
def block_scaled_gemm(
    a: tile.Array,
    b: tile.Array,
    scale_a: tile.Array | None,
    scale_b: tile.Array,
    alpha: tile.Array | None,
    bias: tile.Array | None,
    out: tile.Array,
    BM: tile.Const[int] = ROWS,
    BN: tile.Const[int] = ROWS,
    BK: tile.Const[int] = 256,
) -> None:
    """`out = alpha * (a * scale_a) @ (b * scale_b).T + bias`"""
    (M, N), K = out.shape, b.shape[1] * _packing(b.dtype)
    assert a.shape[0] == M and b.shape[0] == N and a.shape[1] * _packing(a.dtype) == K
    assert scale_b.shape[2] == HALF_ATOM and (scale_a is None or scale_a.shape[2] == HALF_ATOM)
    assert bias is None or bias.shape == (N,)
    for m, n in tile.grid(tile.tiles(M, BM), tile.tiles(N, BN)):
        acc = tile.zeros((BM, BN), tile.float32)
        for k in tile.tiles(K, BK):
            (x, x_scales), (y, y_scales) = _operand(a, scale_a, m, k), _operand(b, scale_b, n, k)
            acc += tile.dot(x, y.T, a_scales=x_scales, b_scales=y_scales)
        acc = acc if alpha is None else acc * alpha[()]
        out[m, n] = acc if bias is None else acc + bias[n][None, :]


def _power_above(x: Any) -> Any:
    """The least e8m0 that is at least a float32. NaN and infinity give NaN."""
    bits = x.view(tile.uint32)
    exponent = tile.where(bits > 1 << 22, tile.minimum((bits + 0x7FFFFF) >> 23, 255), 0)
    return exponent.astype(tile.uint8).view(tile.float8_e8m0fnu)


@tile.kernel
def quantize_blocks(x: tile.Array, global_scale: tile.Array | None, values: tile.Array, scales: tile.Array) -> None:
    """Each iteration makes an atom of scales. What pads one is zero."""
    (M, K), group, each = x.shape, _group(scales.dtype), _packing(values.dtype)
    assert values.shape[0] == M and values.shape[1] * each == K and scales.shape[2] == HALF_ATOM
    dtype = tile.float4_e2m1fn if each == 2 else values.dtype
    for m, k in tile.grid(tile.tiles(M, ROWS), tile.tiles(K, GROUPS * group)):
        blocks = x[m, k].astype(tile.float32).reshape(ROWS, GROUPS, group)
        wanted = abs(blocks).max(axis=2, keepdims=True) / tile.finfo(dtype).max
        if scales.dtype == tile.float8_e8m0fnu:
            scale = _power_above(abs(wanted))
            inverse = (254 - scale.view(tile.uint8)).view(scale.dtype).astype(tile.float32)
        else:
            assert global_scale is not None
            outer = global_scale[()]
            scale = tile.where(wanted == 0, 0, tile.where(tile.isfinite(wanted), wanted / outer, math.nan))
            scale = scale.astype(scales.dtype, saturate=True)
            step = scale.astype(tile.float32) * outer
            inverse = tile.where(step == 0, 0, 1 / step)
        levels = (blocks * inverse).astype(dtype, saturate=True).reshape(ROWS, -1)
        values[m, tile.span(k.number * (k.size // each), k.size // each)] = (
            tile.pack(levels, 4) if each == 2 else levels
        )
        atom = scale.reshape(ROWS // 32, 32, GROUPS).transpose(1, 0, 2)
        scales[m.number, tile.span(2 * k.number, 2), :] = atom.reshape(2, HALF_ATOM)


@primitive("values", "scales")
def block_quantize_forward(wanted: Wanted, x: Tensor, global_scale: Tensor, format: str) -> Launches:
    (kept, scaled), (*leading, columns) = FORMATS[format], x.shape
    blocked = _blocked_shape(math.prod(leading), columns, scaled)
    values, scales = yield (
        empty(x, (*leading, columns // _packing(kept)), kept),
        empty(x, (math.prod(blocked),), scaled),
    )
    outer = None if global_scale is None else reshape(global_scale)
    launch(quantize_blocks, as_rows(x), outer, as_rows(values), reshape(scales, *blocked))


def _rows_of_tile(rows: Any, is_scaled: bool) -> int:
    """Few rows without scales become the narrow side of the dot."""
    return ROWS if is_scaled else next((size for size in (_FEWEST_ROWS, 32, 64) if rows <= size), ROWS)


@primitive("out")
def block_scaled_gemm_forward(
    wanted: Wanted, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, alpha: Tensor, bias: Tensor, dtype: str
) -> Launches:
    (out,) = yield (empty(a, (a.shape[0], b.shape[1]), find_dtype(dtype)),)
    columns = b.shape[0] * _packing(dtype_of(b))
    scale_a, scale_b = (
        None
        if scales is None
        else contiguous_along(reshape(scales, *_blocked_shape(rows, columns, dtype_of(scales))), -1)
        for scales, rows in zip((scale_a, scale_b), out.shape, strict=True)
    )
    operands = contiguous_along(a, -1), swapaxes(contiguous_along(b, -2)), scale_a, scale_b
    rows, kernel = _rows_of_tile(a.shape[0], scale_a is not None), block_scaled_gemm
    is_deep = (rows < ROWS or _packing(dtype_of(a)) == 2) and shared_bytes(a) >= _DEEP_BYTES
    sizes = {"BM": rows, "BK": 256 if is_deep else 128}
    is_one_dot = (dtype_of(a), dtype_of(scale_b)) != (tile.float16, tile.float8_e8m0fnu)
    if rows == _FEWEST_ROWS and has_wgmma(a) and _packing(dtype_of(b)) == 2 and is_one_dot:
        # Unpacking sets the pace, and four warpgroups on an SM hide each other's dots better than two do.
        sizes["BN"] = 2 * ROWS
        tiles, trips = (b.shape[1] + 2 * ROWS - 1) // (2 * ROWS), columns // sizes["BK"]
        split = next((n for n in _SPLITS if tiles * n <= count_sms(a) and trips >= _FEWEST_TRIPS * n), 1)
        kernel = constrained(kernel, warps=16, split=split)
    launch(kernel, *operands, None if alpha is None else reshape(alpha), bias, out, **sizes)


_block_quantize = Differentiable(block_quantize_forward)
block_scaled_product = Differentiable(block_scaled_gemm_forward)


def check_operand(name: str, values: Tensor, scales: Tensor, rows: Any, width: Any) -> Any:
    """Of a matrix with `rows` rows of `width` elements along K. Give the values in a row."""
    dtype = check_array(f"scale_{name}", scales, SCALES, beside=values)
    check_array(name, values, (tile.uint8, *(tile.float8_e4m3fn, tile.float8_e5m2) * (dtype == tile.float8_e8m0fnu)))
    if (columns := width * _packing(dtype_of(values))) % _group(dtype):
        raise shape_error(f"`{name}` must have a multiple of {_group(dtype)} values along K, found {columns}")
    if math.prod(scales.shape) != (count := math.prod(_blocked_shape(rows, columns, dtype))):
        layout = f"the blocked layout of {rows} rows of {columns // _group(dtype)} scales"
        raise shape_error(f"`scale_{name}` must have {count} elements, {layout}, found the shape {tuple(scales.shape)}")
    return columns


def check_single(name: str, value: Tensor, beside: Tensor) -> None:
    check_array(name, value, tile.float32, beside=beside)
    if math.prod(value.shape) != 1:
        raise shape_error(f"`{name}` must have one element, found the shape {tuple(value.shape)}")


@operation
def block_quantize(input: Tensor, format: str = "mxfp4", *, global_scale: Tensor = None) -> tuple[Tensor, Tensor]:
    """The values and scales of `input` in "mxfp8", "mxfp4" or "nvfp4", in groups along its last axis.

    Two 4-bit values make a `uint8`, the first in the low bits. The scales are flat, in the blocked layout that
    `scaled_matmul` and torch take. An MX scale is the least power of two that clips nothing. An NVFP4 scale is the e4m3
    nearest to the group's largest size over `6 * global_scale`. That format needs `global_scale`, a float32 of one
    element, and clips at 2688 times it. The last axis must hold whole groups.
    A group with NaN or an infinity gets the scale NaN.
    """
    check_array("input", input, (*HALVES, tile.float32), min_ndim=1)
    check_choice("format", format, tuple(FORMATS))
    if input.shape[-1] % (group := _group(FORMATS[format][1])):
        raise shape_error(f"the last axis of `input` must be a multiple of {group}, found {input.shape[-1]}")
    if (global_scale is None) == (format == "nvfp4"):
        needs = '`global_scale` is for "nvfp4", which needs one, such as the largest size in `input` over 6 * 448'
        raise argument_error(f'{needs}; the format is "{format}"')
    if global_scale is not None:
        check_single("global_scale", global_scale, input)
    fields: tuple[Tensor, Tensor] = _block_quantize(detached(input), detached(global_scale), format)
    return fields
