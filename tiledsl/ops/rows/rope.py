"""Rotary position embedding. Its backward is the same rotation, the other way."""

from __future__ import annotations

import math
from typing import Any

import tiledsl as tile
from tiledsl.diagnostics import Code, error
from tiledsl.integrations.arrays import Tensor, as_rows, broadcast_to, empty, reshape, sliced
from tiledsl.integrations.autograd import differentiable
from tiledsl.integrations.checks import FLOATS, check_array, check_choice, check_integer
from tiledsl.integrations.launching import launch
from tiledsl.integrations.operation import operation
from tiledsl.ops.rows import elementwise, tiling
from tiledsl.ops.rows.tiling import wide
from tiledsl.runtime.device_array import DeviceArray


@tile.kernel
def rotate(
    x: Tensor, cos: Tensor, sin: Tensor, out: Tensor,
    INTERLEAVED: tile.Const[bool], BACK: tile.Const[bool], TOKENS: tile.Const[int], HEADS: tile.Const[int],
) -> None:  # fmt: skip
    B, S, H, D = x.shape
    half = int(D) // 2
    assert out.shape == x.shape and cos.shape == sin.shape == (B, S, half) and 2 * half == D
    for b, s, h in tile.grid(B, tile.tiles(S, TOKENS), tile.tiles(H, HEADS)):
        if INTERLEAVED:
            pairs = wide(x[b, s, h, :])
            real, imaginary = pairs[..., 0::2], pairs[..., 1::2]
        else:
            real, imaginary = wide(x[b, s, h, :half]), wide(x[b, s, h, half : 2 * half])
        cosine, sine = cos[b, s, None, :].astype(real.dtype), sin[b, s, None, :].astype(real.dtype)
        sine = -sine if BACK else sine
        turned = real * cosine - imaginary * sine, imaginary * cosine + real * sine
        if INTERLEAVED:
            out[b, s, h, :] = tile.stack(turned, axis=-1).reshape(pairs.shape)
        else:
            out[b, s, h, :half], out[b, s, h, half : 2 * half] = turned


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, back: bool, out: Tensor = None) -> Tensor:
    out = empty(x) if out is None else out
    shape = batch, tokens, heads, size = (1, *x.shape)[-4:]
    if size:
        # The heads of a tile share their angles, so it takes as many as divide them evenly.
        rows = tiling.rows_in_tile(size)
        together = min(heads & -heads, rows) or 1
        tables = [broadcast_to(table, batch, tokens, size // 2) for table in (cos, sin)]
        tiles = {"TOKENS": rows // together, "HEADS": together}
        launch(rotate, reshape(x, *shape), *tables, reshape(out, *shape), INTERLEAVED=interleaved, BACK=back, **tiles)
    return out


def _forward(training: bool, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> tuple[Tensor, tuple[Any, ...]]:
    if training and (cos.requires_grad or sin.requires_grad):
        raise error(Code.ARGUMENTS, "`cos` and `sin` must not require a gradient", help="pass `cos.detach()`")
    return _rotated(x, cos, sin, interleaved, False), (cos, sin, interleaved)


def _backward(wanted: tuple[bool, ...], saved: tuple[Any, ...], dy: Tensor) -> tuple[Any, ...]:
    cos, sin, interleaved = saved
    return _rotated(dy, cos, sin, interleaved, True), None, None, None


_rope = differentiable(_forward, _backward)


def _parts(qkv: Tensor, shared: int) -> list[Tensor]:
    heads, tokens = qkv.shape[-2] - 2 * shared, [slice(None)] * (len(qkv.shape) - 2)
    return [sliced(qkv, *tokens, part) for part in (slice(heads), slice(heads, -shared), slice(-shared, None))]


def _split_forward(training: bool, qkv: Tensor, shared: int, *turn: Any) -> tuple[Any, tuple[Any, ...]]:
    q, k, v = _parts(qkv, shared)
    (q, _), (k, saved) = _forward(training, q, *turn), _forward(training, k, *turn)
    if isinstance(v, DeviceArray):  # It may be handed to JAX, which takes no array with gaps.
        v = reshape(reshape(v, math.prod(v.shape)), *v.shape)
    return (q, k, v), saved


def _split_backward(wanted: tuple[bool, ...], saved: tuple[Any, ...], *gradients: Tensor) -> tuple[Any, ...]:
    (cos, sin, interleaved), (dq, dk, dv) = saved, gradients
    dqkv = empty(dq, (*dq.shape[:-2], dq.shape[-2] + 2 * dk.shape[-2], dq.shape[-1]))
    *turned, values = _parts(dqkv, dk.shape[-2])
    for gradient, out in zip((dq, dk), turned, strict=True):
        _rotated(gradient, cos, sin, interleaved, True, out)
    elementwise.apply(elementwise.same, (as_rows(dv, 2),), (as_rows(values, 2),))
    return dqkv, None, None, None, None


_split = differentiable(_split_forward, _split_backward)


def _check(input: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> None:
    check_array("input", input, FLOATS, ("S", "H", "D") if getattr(input, "ndim", 4) == 3 else ("B", "S", "H", "D"))
    *tokens, _, size = input.shape
    if size % 2:
        raise error(Code.SHAPE, f"the last size of `input` must be even, found shape {tuple(input.shape)}")
    shape = (*tokens, size // 2)
    check_array("cos", cos, FLOATS, shape if getattr(cos, "ndim", 2) == 3 else shape[-2:], input)
    check_array("sin", sin, FLOATS, cos.shape, input)
    check_choice("interleaved", interleaved, (False, True))


@operation
def rope(input: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotate pairs of each head of `input`, ([B,] S, H, D), by the angles in `cos` and `sin`, ([B,] S, D / 2).

    Element `i` pairs with `i + D / 2`, or if `interleaved`, `2 * i` with `2 * i + 1`.
    """
    _check(input, cos, sin, interleaved)
    return _rope(input, cos, sin, interleaved)


@operation
def rope_qkv(
    input: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, *, kv_heads: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Split the heads of `input` into queries, keys and values, and apply `rope` to the first two.

    Keys and values each have `kv_heads` heads, by default a third of all. The values may be a view of `input`. The
    gradient is written in one piece, which saves the copy that joins those of a separate split.
    """
    _check(input, cos, sin, interleaved)
    total = input.shape[-2]
    if kv_heads is None and (total % 3 or not total):
        raise error(Code.SHAPE, f"without `kv_heads`, `input` must have a positive multiple of 3 heads, found {total}")
    shared = total // 3 if kv_heads is None else check_integer("kv_heads", kv_heads)
    if not 0 < 2 * shared < total:
        raise error(Code.SHAPE, f"`kv_heads` must be positive and under half of the {total} heads, found {shared}")
    parts: tuple[Tensor, Tensor, Tensor] = _split(input, shared, cos, sin, interleaved)
    return parts
