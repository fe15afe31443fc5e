"""`quantized_linear`: weights of 1 to 8 bits, scaled by groups of 128, and dequantized in registers."""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple

import tiledsl as tile
from tiledsl.integrations import autocast
from tiledsl.integrations.arrays import (
    Tensor,
    as_rows,
    detached,
    dtype_of,
    empty,
    layout_of,
    swapaxes,
)
from tiledsl.integrations.autograd import Differentiable, no_gradient
from tiledsl.integrations.checks import HALVES, argument_error, check_array, check_choice, check_integer, version_error
from tiledsl.integrations.launching import launch
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import Launches, Wanted, leading, primitive
from tiledsl.ops.gemm.alignment import contiguous_along, padded
from tiledsl.ops.gemm.bitplanes import GROUP, THREADS, load_levels, store_levels
from tiledsl.ops.gemm.dispatch import run_gemm
from tiledsl.ops.gemm.lookup import load_entries, table_bytes
from tiledsl.ops.gemm.sums import sum_columns

VERSION = 1


class QuantizedWeight(NamedTuple):
    """A weight of shape (N, `columns`), as `quantize` packs it. To store it, store its fields."""

    words: Tensor
    """int32, of shape (groups, N, 4 * bits)."""
    scales: Tensor
    """Of shape (groups, N), in the dtype of the weight."""
    columns: int
    version: int = VERSION


# Pickles name the class by this path, and `torch.load(weights_only=True)` compares it with that of each safe global.
# So it is part of the stored format. `ops/__init__.py` makes it importable, and `inspect` needs it to lead here.
QuantizedWeight.__module__ = "tiledsl.ops.products.quantized"
sys.modules[QuantizedWeight.__module__] = sys.modules[__name__]


class PackedWeight(NamedTuple):
    """A weight of shape (N, `columns`) with zero points or a lookup table. To store it, store its fields."""

    words: Tensor
    """int32, of shape (groups, N, 4 * bits), for groups of 128 columns."""
    scales: Tensor
    """Of shape (parts * groups, N). A group has 1, 2, 4 or 8 parts."""
    zeros: Tensor | None
    """Like `scales`: the level that stands for zero."""
    table: Tensor | None
    """In place of `zeros`: the 16 values that levels stand for."""
    order: Tensor | None
    """int32: for each packed column, its place in the weight."""
    columns: int
    version: int = VERSION


# As for `QuantizedWeight`, the path is part of the stored format, so it is the public one.
PackedWeight.__module__ = "tiledsl.ops"


def _zero_point(bits: int) -> float:
    """The level that stands for zero. One bit has none to spare, and gives only a sign."""
    return 2 ** (bits - 1) if bits > 1 else 0.5


def _weights(words: tile.Array, scales: tile.Array, zeros: Any, planes: Any, parts: int, k: Any, n: Any) -> Any:
    """A group of 128 has so many `parts`, each with its own scale."""

    def by_column(x: tile.Array) -> Any:
        spread = x[k.number * parts, n][:, None]
        for part in range(1, parts):
            spread = tile.where(
                tile.arange(GROUP) < GROUP // parts * part, spread, x[k.number * parts + part, n][:, None]
            )
        return spread

    if planes is not None:
        return load_entries(words, k.number, n, planes, scales.dtype) * by_column(scales)
    bits = int(words.shape[2]) // THREADS
    zero = tile.full((), _zero_point(bits), scales.dtype) if zeros is None else by_column(zeros)
    return (load_levels(words, k.number, n, bits).astype(scales.dtype) - zero) * by_column(scales)


@tile.kernel
def quantized_gemm(
    x: tile.Array,
    words: tile.Array,
    scales: tile.Array,
    bias: tile.Array | None,
    out: tile.Array,
    BM: tile.Const[int] = tile.auto,
    BN: tile.Const[int] = tile.auto,
    zeros: Any = None,
    table: Any = None,
    parts: tile.Const[int] = 1,
) -> None:
    """`out = x @ weight.T + bias`"""
    (M, K), N = x.shape, words.shape[1]
    assert words.shape[0] == tile.cdiv(K, GROUP) and scales.shape == (words.shape[0] * parts, N)
    assert out.shape == (M, N) and (bias is None or bias.shape == (N,))
    for m, n in tile.grid(tile.tiles(M, BM), tile.tiles(N, BN)):
        acc, planes = tile.zeros((BM, BN), tile.float32), None if table is None else table_bytes(table)
        for k in tile.tiles(K, GROUP):
            acc += x[m, k] @ _weights(words, scales, zeros, planes, parts, k, n).T
        out[m, n] = acc if bias is None else acc + bias[n][None, :]


@tile.kernel
def dequantize_weight(
    words: tile.Array, scales: tile.Array, out: tile.Array, BN: tile.Const[int] = 64, zeros: Any = None,
    table: Any = None, parts: tile.Const[int] = 1, order: Any = None,
) -> None:  # fmt: skip
    N, K = out.shape
    assert words.shape[:2] == (tile.cdiv(K, GROUP), N) and scales.shape == (words.shape[0] * parts, N)
    for n, k in tile.grid(tile.tiles(N, BN), tile.tiles(K, GROUP)):
        planes = None if table is None else table_bytes(table)
        out[n, k if order is None else order[k]] = _weights(words, scales, zeros, planes, parts, k, n)


@tile.kernel
def gather_columns(x: tile.Array, order: tile.Array, out: tile.Array, BK: tile.Const[int] = 256) -> None:
    for m, k in tile.grid(tile.tiles(x.shape[0], 4), tile.tiles(x.shape[1], BK)):
        out[m, k] = x[m, order[k]]


def _covering(scale: Any, zero_point: float, dtype: tile.DType) -> Any:
    """The nearest scale of `dtype`, or the next if that would clip by over half a step, as a subnormal one can."""
    nearest = scale.astype(dtype)
    is_short = scale * zero_point > nearest.astype(scale.dtype) * (zero_point + 0.5)
    return (nearest.view(tile.int16) + is_short.astype(tile.int16)).view(dtype)


@tile.kernel
def quantize_weight(
    weight: tile.Array, given: tile.Array | None, words: tile.Array, scales: tile.Array, BN: tile.Const[int] = 32
) -> None:
    """Rounds each element to the nearest level."""
    (N, K), bits = weight.shape, int(words.shape[2]) // THREADS
    assert words.shape[:2] == (tile.cdiv(K, GROUP), N) and scales.shape == words.shape[:2]
    assert given is None or given.shape == scales.shape
    zero_point, largest = _zero_point(bits), float(tile.finfo(scales.dtype).max)
    for n, k in tile.grid(tile.tiles(N, BN), tile.tiles(K, GROUP)):
        values = weight[n, k].astype(tile.float32)
        if given is not None:
            scale = given[k.number, n]
        elif bits == 1:
            scale = tile.minimum((abs(values) / (k.stop - k.start)).sum(axis=1) * 2, largest)
        else:
            # There is one more level below the middle than above it. The scale's sign gives that to the longer side.
            high, low = values.max(axis=1), values.min(axis=1)
            scale = tile.maximum(tile.maximum(high, -low) / zero_point, tile.minimum(high, -low) / (zero_point - 1))
            scale = _covering(scale, zero_point, scales.dtype)
            scale = tile.where(high > -low, -scale, scale)
        # No level stands for an infinity or a NaN, so the scale must show it.
        scale = tile.where(tile.isfinite(values).all(axis=1), scale, math.nan).astype(scales.dtype)
        scales[k.number, n] = scale
        step = tile.where(scale == 0, 1, scale).astype(tile.float32)[:, None]
        levels = tile.clip(tile.rint(values / step + zero_point), 0, 2**bits - 1)
        overflows = tile.isinf(((levels - zero_point) * step).astype(scales.dtype))
        levels = tile.where(overflows, levels - tile.sign(levels - zero_point), levels)
        store_levels(words, k.number, n, bits, levels.astype(tile.int32))


def _fields(weight: QuantizedWeight | PackedWeight, beside: Tensor = None) -> tuple[Any, ...]:
    """Checks a weight, and gives the fields of a `PackedWeight` before its version."""
    if not isinstance(weight, QuantizedWeight | PackedWeight):
        message = f"`weight` must be a result of `ops.quantize`, or a `PackedWeight`, found {type(weight).__name__}"
        raise argument_error(message)
    if weight.version != VERSION:
        message = f"`weight` is packed in version {weight.version!r} of the format, and this tiledsl reads {VERSION}"
        raise version_error(message, help="upgrade tiledsl, or quantize the weight again")
    groups = (check_integer("weight.columns", weight.columns) + GROUP - 1) // GROUP
    is_packed = isinstance(weight, PackedWeight)
    dtype = check_array("weight.scales", weight.scales, HALVES, ("groups" if is_packed else groups, "N"), beside)
    check_array("weight.words", weight.words, tile.int32, (groups, weight.scales.shape[1], "4 * bits"), weight.scales)
    check_choice("weight.words.shape[2]", int(weight.words.shape[2]), range(THREADS, 9 * THREADS, THREADS))
    if not isinstance(weight, PackedWeight):
        return weight.words, weight.scales, None, None, None, weight.columns
    check_choice("weight.scales.shape[0]", int(weight.scales.shape[0]), [int(groups) * n for n in (1, 2, 4, 8)])
    if weight.table is None:
        check_array("weight.zeros", weight.zeros, dtype, weight.scales.shape, weight.scales)
    else:
        check_array("weight.table", weight.table, dtype, (16,), weight.scales)
        check_choice("weight.words.shape[2]", int(weight.words.shape[2]), [4 * THREADS])
        check_choice("weight.zeros", weight.zeros, [None])
    if weight.order is not None:
        check_array("weight.order", weight.order, tile.int32, (weight.columns,), weight.scales)
    return weight[:-1]


@primitive("words", "scales")
def quantize_forward(wanted: Wanted, weight: Tensor, given: Tensor, bits: int) -> Launches:
    shape = ((weight.shape[1] + GROUP - 1) // GROUP, weight.shape[0])
    words, scales = yield empty(weight, (*shape, THREADS * bits), tile.int32), empty(weight, shape)
    launch(quantize_weight, weight, None if given is None else swapaxes(given), words, scales)


def _parts(words: Tensor, scales: Tensor) -> int:
    return int(scales.shape[0] // words.shape[0]) if words.shape[0] else 1


@primitive("out")
def dequantize_forward(
    wanted: Wanted, words: Tensor, scales: Tensor, zeros: Tensor, table: Tensor, order: Tensor, columns: int
) -> Launches:
    (out,) = yield (empty(scales, (scales.shape[1], columns)),)
    launch(dequantize_weight, words, scales, out, zeros=zeros, table=table, parts=_parts(words, scales), order=order)


@primitive("out")
def quantized_linear_forward(
    wanted: Wanted, x: Tensor, bias: Tensor, words: Tensor, scales: Tensor, zeros: Tensor, table: Tensor, order: Tensor,
    columns: int,
) -> Launches:  # fmt: skip
    (out,) = yield (empty(x, (*x.shape[:-1], scales.shape[1])),)
    x = as_rows(x)
    if order is not None:
        launch(gather_columns, x, order, x := padded(x, x.shape))
    given = contiguous_along(x, -1), words, scales, bias, as_rows(out)
    launch(quantized_gemm, *given, zeros=zeros, table=table, parts=_parts(words, scales))


@primitive("dx", "dbias")
def quantized_linear_backward(
    wanted: Wanted,
    dout: Tensor,
    words: Tensor,
    scales: Tensor,
    zeros: Tensor,
    table: Tensor,
    order: Tensor,
    columns: int,
) -> Launches:
    dx, dbias = yield (
        empty(dout, (*dout.shape[:-1], columns)) if wanted[0] else None,
        empty(dout, dout.shape[-1:]) if wanted[1] else None,
    )
    if dx is not None:
        run_gemm(as_rows(dout), dequantize_forward.run((), words, scales, zeros, table, order, columns)[0], as_rows(dx))
    if dbias is not None:
        sum_columns(as_rows(dout), dbias)


def _refusal(name: str) -> tile.Error:
    return no_gradient(f"weight.{name}")


_PACKED = {"words": 1, "scales": 1, "zeros": 1}
_quantize = Differentiable(quantize_forward, splits=lambda: [{"weight": 0, "given": 0, **_PACKED}])
_dequantized = Differentiable(dequantize_forward, splits=lambda: [{"out": 0, **_PACKED}], refusal=_refusal)
_quantized = Differentiable(
    quantized_linear_forward,
    quantized_linear_backward,
    splits=lambda rank: [*leading(rank - 1, "x", "out"), {"bias": 0, "out": -1, **_PACKED}],
    refusal=_refusal,
)


@operation
def quantize_to_fields(weight: Tensor, bits: int, scales: Tensor = None) -> tuple[Tensor, Tensor]:
    dtype = check_array("weight", weight, HALVES, ("N", "K"))
    check_choice("bits", bits := int(check_integer("bits", bits)), range(1, 9))
    rows, columns = weight.shape
    if scales is not None:
        check_array("scales", scales, dtype, (rows, (columns + GROUP - 1) // GROUP), beside=weight)
    fields: tuple[Tensor, Tensor] = _quantize(detached(weight), detached(scales), bits)
    return fields


def quantize(weight: Tensor, bits: int = 4, *, scales: Tensor = None) -> QuantizedWeight:
    """Packs a 16-bit weight of shape (N, K), with one scale for every 128 elements of a row.

    An element becomes a multiple of its scale, from `-2 ** (bits - 1)` to `2 ** (bits - 1) - 1`; with one bit, plus or
    minus a half of it. `scales`, of shape (N, K / 128) rounded up, keeps those that another tool has chosen.
    """
    fields = quantize_to_fields(weight, bits, scales)  # An op of torch returns only tensors.
    return QuantizedWeight(*fields, (weight if hasattr(weight, "shape") else layout_of(weight)).shape[1])


@operation
def dequantize(weight: QuantizedWeight | PackedWeight) -> Tensor:
    """The (N, K) matrix that `quantized_linear` multiplies by."""
    return _dequantized(*_fields(weight))


@operation
def quantized_linear(input: Tensor, weight: QuantizedWeight | PackedWeight, bias: Tensor = None) -> Tensor:
    """`input @ dequantize(weight).T + bias`. The input and the bias have gradients."""
    check_array("input", input, min_ndim=1)
    fields = _fields(weight, beside=input)
    dtype = dtype_of(weight.scales)
    if autocast.is_on(input):
        input, bias = autocast.cast(weight.scales.dtype, input, bias)
    check_array("input", input, dtype, (*input.shape[:-1], weight.columns))
    rows = weight.scales.shape[1]
    if bias is not None:
        check_array("bias", bias, dtype, (rows,), beside=input)
    return _quantized(input, bias, *fields)
