"""The activations that a GEMM can apply in its epilogue, and their gradients."""

from __future__ import annotations

import math
from typing import Any

import tiledsl as tile
from tiledsl.ops.rows.tiling import upcast

NAMES = ("relu", "gelu", "gelu_tanh", "silu")
_GELU_LINEAR = math.sqrt(8 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def activate(name: str | None, x: Any, dtype: tile.DType) -> tuple[Any, Any]:
    """The value and the slope at `x`, accurate enough to be rounded to `dtype`. Whichever is unused costs nothing."""
    if name is None:
        return x, 1.0
    if name == "relu":
        return tile.maximum(x, 0.0), (x > 0).astype(x.dtype)
    # The others weigh `x` by a step that rises smoothly from 0 to 1.
    if name == "gelu":
        step = 0.5 + 0.5 * tile.erf(x * math.sqrt(0.5))
        rise = tile.exp(-0.5 * x * x) * (2 * math.pi) ** -0.5
    elif name == "gelu_tanh":
        step = tile.sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * x * x), approx=dtype == tile.bfloat16)
        rise = step * (1 - step) * (_GELU_LINEAR + 3 * _GELU_CUBIC * x * x)
    else:
        step = tile.sigmoid(x, approx=dtype == tile.bfloat16)
        rise = step * (1 - step)
    return x * step, step + x * rise


@tile.kernel
def activation_bwd(
    x: tile.Array,
    factor: tile.Array | None,
    dout: tile.Array,
    dx: tile.Array,
    dfactor: tile.Array | None,
    activation: tile.Const[str],
    BM: tile.Const[int] = 8,
    BN: tile.Const[int] = 256,
) -> None:
    """The gradients of `out = activation(x) * factor`, where there need not be a factor."""
    M, N = x.shape
    assert dout.shape == x.shape and dx.shape == x.shape
    assert factor is None or (dfactor is not None and factor.shape == x.shape and dfactor.shape == x.shape)
    for m, n in tile.grid(tile.tiles(M, BM), tile.tiles(N, BN)):
        value, slope = activate(activation, upcast(x[m, n]), x.dtype)
        incoming = dout[m, n].astype(value.dtype)
        if factor is not None and dfactor is not None:
            dfactor[m, n] = incoming * value
            slope *= factor[m, n]
        # Where ReLU is flat it stops even an infinite gradient, such as that of a square root.
        dx[m, n] = tile.where(value == 0, 0, incoming * slope) if activation == "relu" else incoming * slope
