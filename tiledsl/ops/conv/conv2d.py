"""`conv2d`: its arguments, and which kernels serve each direction."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from typing import Any

import tiledsl as tile
from tiledsl.integrations import autocast
from tiledsl.integrations.arrays import (
    Tensor,
    as_rows,
    dtype_of,
    empty,
    empty_permuted,
    has_aligned_rows,
    permuted,
    reshape,
    sliced,
    strides_of,
    swapaxes,
)
from tiledsl.integrations.autograd import Differentiable
from tiledsl.integrations.checks import HALVES, argument_error, check_array, check_choice, check_integer, shape_error
from tiledsl.integrations.hardware import count_sms, has_wgmma
from tiledsl.integrations.launching import launch, launch_formula
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import Launches, Split, Wanted, primitive
from tiledsl.ops.conv.direct import conv_direct, conv_direct_wgrad
from tiledsl.ops.conv.geometry import Axis
from tiledsl.ops.conv.implicit_gemm import conv_gemm, conv_gemm_wgrad, conv_unfold
from tiledsl.ops.gemm.alignment import padded
from tiledsl.ops.gemm.dispatch import run_gemm
from tiledsl.ops.gemm.sums import sum_columns
from tiledsl.ops.rows.tiling import next_power_of_2

Axes = tuple[Axis, Axis]
_CHANNELS_LAST = 0, 2, 3, 1
_WGRAD_PATCH = 8, 4, 32
_POINT = Axis(1, 1, 0, 1)
_DOT_DEPTH, _PART_STEPS = 16, 8
_MAX_IM2COL_STRIDE = 8


@tile.kernel
def copy_filled(x: tile.Array, out: tile.Array, BM: tile.Const[int], BN: tile.Const[int]) -> None:
    """`out = x`, with zeros where its rows are longer."""
    *batch, M, N = out.shape
    for *i, m, n in tile.grid(*batch, tile.tiles(M, BM), tile.tiles(N, BN)):
        out[*i, m, n] = x[*i, m, n]


def _copy(x: Tensor, out: Tensor) -> Tensor:
    width = min(max(next_power_of_2(out.shape[-1]), 8), 64)
    launch(copy_filled, x, out, min(max(next_power_of_2(out.shape[-2]), 8), 4096 // width), width)
    return out


def _empty_like(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return empty_permuted(x, shape, *_CHANNELS_LAST) if strides_of(x)[1] == 1 != strides_of(x)[3] else empty(x, shape)


def _is_dense(x: Tensor) -> bool:
    """Whether its axes before the last merge, and that one is contiguous."""
    axes = [(size, stride) for size, stride in zip(x.shape[:-1], strides_of(x), strict=False) if size != 1]
    merges = all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(axes))
    return merges and bool(x.shape[-1] == 1 or strides_of(x)[-1] == 1)


def _dense(x: Tensor) -> Tensor:
    return x if _is_dense(x) else _copy(x, empty(x))


def _for_tma(x: Tensor, groups: int) -> tuple[Tensor, int]:
    """With the distance between its groups, which is whole dots so that none reads another group. 0 stands for any."""
    *pixels, channels = x.shape
    pitch = 0 if groups == 1 else tile.cdiv(int(channels // groups), _DOT_DEPTH) * _DOT_DEPTH
    if pitch and pitch * groups != channels:
        out = _copy(
            reshape(_dense(x), math.prod(pixels), groups, channels // groups),
            empty(x, (math.prod(pixels), groups, pitch)),
        )
        return reshape(out, *pixels, groups * pitch), pitch
    return x if has_aligned_rows(x) else _copy(x, padded(x, x.shape)), pitch


def _by_group(w: Tensor, groups: int) -> Tensor:
    return reshape(w, groups, w.shape[0] // groups, *w.shape[1:])


def _is_direct(w: Tensor, groups: int) -> bool:
    return groups > 1 and w.shape[0] == groups * w.shape[3] and w.shape[3] in (1, 2, 4, 8)


def _is_matrix(axes: Axes, groups: int) -> bool:
    return groups == 1 and all((axis.taps, axis.stride, axis.padding) == (1, 1, 0) for axis in axes)


def _unfolded(x: Tensor, y: Tensor, axes: Axes, groups: int) -> tuple[Tensor, Axes]:
    """`x` with the taps of some axes among its channels, and the axes of the convolution that is left.

    That fills a dot where there are few channels, and serves strides that TMA cannot take.
    """
    is_far = max(axis.stride for axis in axes) > _MAX_IM2COL_STRIDE
    if groups > 1 or axes[0].is_transposed or _is_matrix(axes, 1) or not (is_far or x.shape[3] < _DOT_DEPTH):
        return x, axes
    (down, left), across = (axes[0], _POINT) if is_far else (_POINT, axes[0]), axes[1]
    pixels = x.shape[0], (y if is_far else x).shape[1], y.shape[2]
    rows = padded(x, (math.prod(pixels), down.taps * across.taps * x.shape[3]), line_bytes=16)
    launch(conv_unfold, x, *pixels[1:], rows, down, across)
    return reshape(rows, *pixels, rows.shape[1]), (left, _POINT)


def _for_axes(w: Tensor, axes: Axes) -> Tensor:
    taps = axes[0].taps, axes[1].taps
    return (
        w if w.shape[1:3] == taps else reshape(_dense(w), w.shape[0], *taps, math.prod(w.shape[1:]) // math.prod(taps))
    )


def _convolve(x: Tensor, w: Tensor, bias: Tensor, result: Tensor, axes: Axes, groups: int) -> None:
    """Here and below, channels are the last axis, and a weight is (outputs, taps down, taps across, inputs)."""
    out, is_transposed = result if _is_dense(result) else empty(result), axes[0].is_transposed
    x, axes = _unfolded(x, out, axes, groups)
    w = _for_axes(w, axes)
    if _is_direct(w, groups):
        # Each tap's weights must be contiguous along the channels of the result.
        source = permuted(_by_group(w, groups), 2, 3, *((1, 0, 4) if is_transposed else (4, 0, 1)))
        taps = reshape(_copy(source, empty(source)), *source.shape[:3], w.shape[0])
        launch(conv_direct, _dense(x), taps, bias, out, *axes)
    elif _is_matrix(axes, groups):
        matrix = reshape(w, w.shape[0], w.shape[3])
        run_gemm(as_rows(_dense(x)), matrix if is_transposed else swapaxes(matrix), as_rows(out), bias)
    else:
        (x, pitch), w = _for_tma(x, groups), _by_group(_for_tma(w, 1)[0], groups)
        w = swapaxes(w, 1, 4) if is_transposed else w
        shift, rows = (
            None if bias is None else reshape(bias, *w.shape[:2]),
            reshape(out, math.prod(out.shape[:3]), *w.shape[:2]),
        )
        launch(conv_gemm, x, w, shift, *out.shape[1:3], rows, *axes, pitch)
    if out is not result:
        _copy(out, result)


def _split_wgrad(x: Tensor, dy: Tensor, image: tuple[int, ...], dw: Tensor, axes: Axes, pitch: int) -> None:
    """The tiles are large, because the loader takes as long over each as a 128x128x128 dot does."""
    groups, outputs, height, width, inputs = map(int, dw.shape)
    BM, BN, BK = 32, 32, 32
    if dtype_of(x) in HALVES:
        widths = (16, 32, 64, 128, 192, 256) if has_wgmma(x) else (16, 32, 64)
        BM, BN = 64 if outputs <= 64 else 128, min(widths, key=lambda size: tile.cdiv(inputs, size) * (size + 64))
        BK = 64 if BM * BN > 2**14 or not has_wgmma(x) else 256 if BM + BN <= 128 else 128
    tiles, steps = groups * height * width * tile.cdiv(outputs, BM) * tile.cdiv(inputs, BN), tile.cdiv(dy.shape[0], BK)
    parts = _parts(tiles, int(steps), count_sms(x))
    partials = sliced(dw, None) if parts == 1 else empty(dw, (parts, *dw.shape), tile.float32)
    launch(conv_gemm_wgrad, x, dy, *image, partials, *axes, pitch, BM, BN, BK)
    if parts > 1:
        launch_formula(sum_parts, [reshape(dw, math.prod(dw.shape))], as_rows(partials, 5), dtype_of(dw))


@functools.lru_cache(1024)
def _parts(tiles: int, steps: int, sm_count: int) -> int:
    """The split-K that finishes soonest. A part's epilogue and its sum cost about `_PART_STEPS` steps."""
    return min(
        range(1, sm_count + 1), key=lambda n: tile.cdiv(tiles * n, sm_count) * (steps / n + _PART_STEPS * (n > 1))
    )


@tile.formula
def sum_parts(partials: Tensor, dtype: tile.DType) -> Tensor:
    return partials.sum(axis=0).astype(dtype)


def _weight_gradient(x: Tensor, dy: Tensor, result: Tensor, axes: Axes, groups: int) -> None:
    if _is_direct(result, groups):
        (channels, height, width, size), (TH, TW, BC) = result.shape, _WGRAD_PATCH
        patches = dy.shape[0] * tile.cdiv(dy.shape[1], TH) * tile.cdiv(dy.shape[2], TW)
        taps = next(n for n in range(max(12 // int(size), 1), 0, -1) if width % n == 0)
        parts = min(tile.cdiv(16 * count_sms(x), tile.cdiv(channels, BC) * height * (width // taps)), patches)
        partials, sums = (empty(x, (count, height, width, size, channels), tile.float32) for count in (parts, 1))
        launch(conv_direct_wgrad, _dense(x), dy, partials, *axes, taps, TH, TW, BC)
        sum_columns(as_rows(partials, 4), reshape(sums, math.prod(sums.shape)))
        _copy(sliced(sums, 0), permuted(result, 1, 2, 3, 0))
        return
    dw = result if _is_dense(result) else empty(result)
    x, axes = _unfolded(x, dy, axes, groups)
    if _is_matrix(axes, groups):
        run_gemm(swapaxes(as_rows(dy)), as_rows(_dense(x)), as_rows(dw, 3))
    else:
        (x, pitch), rows = _for_tma(x, groups), reshape(dy, math.prod(dy.shape[:3]), groups, dy.shape[3] // groups)
        _split_wgrad(x, _for_tma(rows, 1)[0], dy.shape[1:3], _by_group(_for_axes(dw, axes), groups), axes, pitch)
    if dw is not result:
        _copy(dw, result)


def _axes(weight: Tensor, geometry: tuple[int, ...]) -> Axes:
    down, across = ([int(x) for x in (weight.shape[2 + n], *geometry[4 * n : 4 * n + 3])] for n in (0, 1))
    return Axis(down[0], down[1], down[2], down[3]), Axis(across[0], across[1], across[2], across[3])


def _length(size: int, taps: int, stride: int, before: int, dilation: int, after: int) -> int:
    return (size + before + after - dilation * (taps - 1) - 1) // stride + 1


@primitive("out")
def conv2d_forward(
    wanted: Wanted, x: Tensor, weight: Tensor, bias: Tensor, groups: int, geometry: tuple[int, ...]
) -> Launches:
    """For each axis, `geometry` has the stride, the padding before, the dilation and the padding after."""
    sizes = (_length(x.shape[2 + n], weight.shape[2 + n], *geometry[4 * n : 4 * n + 4]) for n in (0, 1))
    (out,) = yield (_empty_like(x, (x.shape[0], weight.shape[0], *sizes)),)
    x, w, y = (permuted(each, *_CHANNELS_LAST) for each in (x, weight, out))
    _convolve(x, w, bias, y, _axes(weight, geometry), int(groups))


@primitive("dx", "dweight", "dbias")
def conv2d_backward(
    wanted: Wanted, dout: Tensor, x: Tensor, weight: Tensor, groups: int, geometry: tuple[int, ...]
) -> Launches:
    dx, dweight, dbias = yield (
        _empty_like(x, x.shape) if wanted[0] else None,
        _empty_like(weight, weight.shape) if wanted[1] else None,
        empty(dout, dout.shape[1:2]) if wanted[2] else None,
    )
    axes, groups, dy = _axes(weight, geometry), int(groups), _dense(permuted(dout, *_CHANNELS_LAST))
    if dx is not None:
        down, across = (dataclasses.replace(axis, is_transposed=True) for axis in axes)
        _convolve(dy, permuted(weight, *_CHANNELS_LAST), None, permuted(dx, *_CHANNELS_LAST), (down, across), groups)
    if dweight is not None:
        _weight_gradient(permuted(x, *_CHANNELS_LAST), dy, permuted(dweight, *_CHANNELS_LAST), axes, groups)
    if dbias is not None:
        sum_columns(as_rows(dy), dbias)


def _splits(groups: int) -> list[Split]:
    return [{"x": 0, "out": 0}, *[{"weight": 0, "bias": 0, "out": 1}] * bool(groups == 1)]


_conv2d = Differentiable(conv2d_forward, conv2d_backward, splits=_splits)


def _pair(name: str, value: Any, least: int) -> list[int]:
    numbers = [check_integer(name, n) for n in (value if isinstance(value, tuple | list) else [value])]
    if len(numbers) not in (1, 2) or any(n < least for n in numbers):
        raise argument_error(f"`{name}` must be one or two integers of at least {least}, found {value!r}")
    return (numbers * 2)[:2]


@operation
def conv2d(
    input: Tensor, weight: Tensor, bias: Tensor = None, stride: Any = 1, padding: Any = 0,
    dilation: Any = 1, groups: int = 1,
) -> Tensor:  # fmt: skip
    """The cross-correlation of `input`, ([N,] C, H, W), with `weight`, (outputs, C / groups, height, width).

    `padding` may also be "valid", or with a stride of 1, "same". The result is channels last if `input` is. Any other
    layout costs a copy each way.
    """
    input, weight, bias = autocast.lowered(input, weight, bias)
    is_batched = getattr(input, "ndim", 4) != 3
    dtype = check_array("input", input, (*HALVES, tile.float32), ("N", "C", "H", "W")[not is_batched :])
    if (groups := check_integer("groups", groups)) < 1 or input.shape[-3] % groups or not input.shape[-3]:
        raise shape_error(f"`groups` must divide the {input.shape[-3]} channels of `input` into parts, found {groups}")
    check_array("weight", weight, dtype, ("outputs", input.shape[-3] // groups, "height", "width"), beside=input)
    if weight.shape[0] % groups or 0 in weight.shape:
        raise shape_error(f"`weight` must have outputs for each of {groups} groups, found shape {tuple(weight.shape)}")
    if bias is not None:
        check_array("bias", bias, dtype, weight.shape[:1], beside=input)
    strides, dilations = _pair("stride", stride, 1), _pair("dilation", dilation, 1)
    if isinstance(padding, str):
        check_choice("padding", padding, ("valid", "same") if strides == [1, 1] else ("valid",))
        totals = [
            step * (taps - 1) * (padding == "same") for step, taps in zip(dilations, weight.shape[2:], strict=True)
        ]
    else:
        totals = [2 * each for each in _pair("padding", padding, 0)]
    geometry = [(strides[n], totals[n] // 2, dilations[n], totals[n] - totals[n] // 2) for n in (0, 1)]
    if any(_length(input.shape[n], weight.shape[n], *geometry[n]) < 1 for n in (-2, -1)):
        raise shape_error(f"`input` must be as large as the taps of `weight` reach, found shape {tuple(input.shape)}")
    out = _conv2d(input if is_batched else sliced(input, None), weight, bias, groups, (*geometry[0], *geometry[1]))
    return out if is_batched else sliced(out, 0)
