"""`causal_conv1d`: the short depthwise convolution along a sequence that Mamba and the delta rule's layers have."""

from __future__ import annotations

from typing import Any

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, as_rows, empty, reshape, sliced, swapaxes
from tiledsl.integrations.autograd import Differentiable
from tiledsl.integrations.checks import HALVES, check_array, check_choice, shape_error
from tiledsl.integrations.hardware import count_sms
from tiledsl.integrations.launching import launch
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import Launches, Wanted, primitive
from tiledsl.ops.gemm.activations import activate
from tiledsl.ops.gemm.alignment import is_column_major, strided_copy
from tiledsl.ops.gemm.dispatch import empty_gradient
from tiledsl.ops.gemm.sums import sum_columns

_DTYPES = (*HALVES, tile.float32)
_MAX_WIDTH = 16


def _convolved(
    x: Any, weight: Any, bias: Any, b: Any, c: tile.Span, t: tile.Span, way: int = 1
) -> tuple[Any, list[Any]]:
    """With the tile that each tap reads. A `way` of -1 looks ahead, as the gradient does."""
    width = int(weight.shape[1])
    taps = [x[b, c, tile.span(t.start + way * (tap + 1 - width), t.size)].astype(tile.float32) for tap in range(width)]
    total = sum(shifted * weight[c, tap][:, None] for tap, shifted in enumerate(taps))
    return total if bias is None else total + bias[c][:, None], taps


@tile.kernel
def causal_conv(
    x: Any, weight: Any, bias: Any, out: Any, activation: tile.Const[str | None], way: tile.Const[int],
    BC: tile.Const[int], BT: tile.Const[int],
) -> None:  # fmt: skip
    B, C, T = x.shape
    for b, t, c in tile.grid(B, tile.tiles(T, BT), tile.tiles(C, BC)):
        out[b, c, t] = activate(activation, _convolved(x, weight, bias, b, c, t, way)[0], out.dtype)[0]


@tile.kernel
def causal_conv_wgrad(
    x: Any, weight: Any, bias: Any, dout: Any, dpreact: Any, partials: Any, activation: tile.Const[str | None],
    BC: tile.Const[int], BT: tile.Const[int],
) -> None:  # fmt: skip
    """`partials` is (parts, taps and then the bias, channels)."""
    (B, C, T), parts = x.shape, partials.shape[0]
    for part, c in tile.grid(parts, tile.tiles(C, BC)):
        sums, count = [tile.zeros((BC, BT))] * int(partials.shape[1]), tile.cdiv(T, BT)
        for number in range(part, B * count, parts):
            b, t = number // count, tile.span(number % count * BT, BT, T)
            preact, taps = _convolved(x, weight, bias, b, c, t)
            slope = dout[b, c, t].astype(tile.float32) * activate(activation, preact, x.dtype)[1]
            if dpreact is not None:
                dpreact[b, c, t] = slope
            sums = [total + slope * tap for total, tap in zip(sums, [*taps, 1.0], strict=True)]
        for tap, total in enumerate(sums):
            partials[part, tap, c] = total.sum(axis=1)


def _tiles(x: Tensor, elements: int) -> tuple[int, int]:
    return (128, elements // 128) if is_column_major(x) else (elements // 256, 256)


@primitive("out")
def causal_conv1d_forward(wanted: Wanted, x: Tensor, weight: Tensor, bias: Tensor, activation: str | None) -> Launches:
    (out,) = yield (empty_gradient(x),)
    launch(causal_conv, x, weight, bias, out, activation, 1, *_tiles(x, 4096))


@primitive("dx", "dweight", "dbias")
def causal_conv1d_backward(
    wanted: Wanted, dout: Tensor, x: Tensor, weight: Tensor, bias: Tensor, activation: str | None
) -> Launches:
    dx, dweight, dbias = yield empty_gradient(x), empty(weight), None if bias is None else empty(bias)
    (batch, channels, tokens), (BC, BT), dpreact = x.shape, _tiles(x, 1024), empty_gradient(x) if activation else None
    parts = max(min(16 * count_sms(x) // max(tile.cdiv(channels, BC), 1), batch * tile.cdiv(tokens, BT)), 1)
    partials, sums = (empty(x, (count, weight.shape[1] + 1, channels), tile.float32) for count in (parts, 1))
    launch(causal_conv_wgrad, x, weight, bias, dout, dpreact, partials, activation, BC, BT)
    launch(causal_conv, dout if dpreact is None else dpreact, weight, None, dx, None, -1, *_tiles(x, 4096))
    sum_columns(as_rows(partials, 2), reshape(sums, sums.shape[1] * channels))
    launch(strided_copy, sliced(sums, 0, slice(-1)), swapaxes(dweight))
    if dbias is not None:
        launch(strided_copy, sliced(sums, 0, slice(-1, None)), sliced(dbias, None))


_causal = Differentiable(
    causal_conv1d_forward,
    causal_conv1d_backward,
    splits=lambda: [{"x": 0, "out": 0}, {"x": 1, "weight": 0, "bias": 0, "out": 1}],
)


@operation
def causal_conv1d(x: Tensor, weight: Tensor, bias: Tensor = None, *, activation: str | None = None) -> Tensor:
    """A depthwise convolution of `x`, (batch, channels, tokens), in which no token sees a later one.

    `weight` is (channels, width), with a width of up to 16, and its last tap is the token's own. `activation` may be
    "silu". The result has the layout of `x`, and channels last is faster.
    """
    check_array("x", x, _DTYPES, ("batch", "channels", "tokens"))
    check_array("weight", weight, _DTYPES, (x.shape[1], "width"), beside=x)
    if not 1 <= weight.shape[1] <= _MAX_WIDTH:
        raise shape_error(f"`weight` must have a width of 1 to {_MAX_WIDTH}, found {weight.shape[1]}")
    if bias is not None:
        check_array("bias", bias, _DTYPES, x.shape[1:2], beside=x)
    check_choice("activation", activation, (None, "silu"))
    return _causal(x, weight, bias, activation)
