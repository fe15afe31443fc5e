"""Rotary position embedding (RoPE). Its backward is the same rotation, the other way."""

from __future__ import annotations

import math
from typing import Any

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, as_rows, broadcast_to, empty, reshape, sliced
from tiledsl.integrations.autograd import differentiable
from tiledsl.integrations.checks import FLOATS, argument_error, check_array, check_choice, check_integer, shape_error
from tiledsl.integrations.launching import launch
from tiledsl.integrations.operation import operation
from tiledsl.ops.rows import elementwise, tiling
from tiledsl.ops.rows.tiling import upcast


@tile.kernel
def rope_rotate(
    x: Tensor, cos: Tensor, sin: Tensor, out: Tensor,
    INTERLEAVED: tile.Const[bool], INVERSE: tile.Const[bool], TOKENS: tile.Const[int], HEADS: tile.Const[int],
) -> None:  # fmt: skip
    B, S, H, D = x.shape
    half = int(D) // 2
    assert out.shape == x.shape and cos.shape == sin.shape == (B, S, half) and 2 * half == D
    for b, s, h in tile.grid(B, tile.tiles(S, TOKENS), tile.tiles(H, HEADS)):
        if INTERLEAVED:
            pairs = upcast(x[b, s, h, :])
            real, imaginary = pairs[..., 0::2], pairs[..., 1::2]
        else:
            real, imaginary = upcast(x[b, s, h, :half]), upcast(x[b, s, h, half : 2 * half])
        cosine, sine = cos[b, s, None, :].astype(real.dtype), sin[b, s, None, :].astype(real.dtype)
        sine = -sine if INVERSE else sine
        rotated = real * cosine - imaginary * sine, imaginary * cosine + real * sine
        if INTERLEAVED:
            out[b, s, h, :] = tile.stack(rotated, axis=-1).reshape(pairs.shape)
        else:
            out[b, s, h, :half], out[b, s, h, half : 2 * half] = rotated


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, inverse: bool, out: Tensor = None) -> Tensor:
    out = empty(x) if out is None else out
    shape = batch, tokens, heads, size = (1, *x.shape)[-4:]
    if size:
        # The heads of a tile share their angles, so it takes as many as divide them evenly.
        rows = tiling.rows_in_tile(size)
        together = min(heads & -heads, rows) or 1
        tiles = rows // together, together
        tables = [broadcast_to(table, batch, tokens, size // 2) for table in (cos, sin)]
        launch(rope_rotate, reshape(x, *shape), *tables, reshape(out, *shape), interleaved, inverse, *tiles)
    return out


def _forward(training: bool, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> tuple[Tensor, tuple[Any, ...]]:
    if training and (cos.requires_grad or sin.requires_grad):
        raise argument_error("`cos` and `sin` must not require a gradient", help="pass `cos.detach()`")
    return _rotated(x, cos, sin, interleaved, False), (cos, sin, interleaved)


def _backward(wanted: tuple[bool, ...], saved: tuple[Any, ...], dy: Tensor) -> tuple[Any, ...]:
    cos, sin, interleaved = saved
    return _rotated(dy, cos, sin, interleaved, True), None, None, None


_rope = differentiable("rope", _forward, _backward)


def _parts(qkv: Tensor, kv_heads: int) -> list[Tensor]:
    heads, tokens = qkv.shape[-2] - 2 * kv_heads, [slice(None)] * (len(qkv.shape) - 2)
    return [sliced(qkv, *tokens, part) for part in (slice(heads), slice(heads, -kv_heads), slice(-kv_heads, None))]


def _split_forward(training: bool, qkv: Tensor, kv_heads: int, *angles: Any) -> tuple[Any, tuple[Any, ...]]:
    q, k, v = _parts(qkv, kv_heads)
    (q, _), (k, saved) = _forward(training, q, *angles), _forward(training, k, *angles)
    if isinstance(v, tile.DeviceArray):  # It may be handed to JAX, which takes no array with gaps.
        v = reshape(reshape(v, math.prod(v.shape)), *v.shape)
    return (q, k, v), saved


def _split_backward(wanted: tuple[bool, ...], saved: tuple[Any, ...], *gradients: Tensor) -> tuple[Any, ...]:
    (cos, sin, interleaved), (dq, dk, dv) = saved, gradients
    dqkv = empty(dq, (*dq.shape[:-2], dq.shape[-2] + 2 * dk.shape[-2], dq.shape[-1]))
    *rotated, values = _parts(dqkv, dk.shape[-2])
    for gradient, out in zip((dq, dk), rotated, strict=True):
        _rotated(gradient, cos, sin, interleaved, True, out)
    elementwise.apply(elementwise.same, (as_rows(dv, 2),), (as_rows(values, 2),))
    return dqkv, None, None, None, None


_split = differentiable("rope_qkv", _split_forward, _split_backward)


def _check(input: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> None:
    check_array("input", input, FLOATS, ("S", "H", "D") if getattr(input, "ndim", 4) == 3 else ("B", "S", "H", "D"))
    *tokens, _, size = input.shape
    if size % 2:
        raise shape_error(f"the last size of `input` must be even, found shape {tuple(input.shape)}")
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
        raise shape_error(f"without `kv_heads`, `input` must have a positive multiple of 3 heads, found {total}")
    kv_heads = total // 3 if kv_heads is None else check_integer("kv_heads", kv_heads)
    if not 0 < 2 * kv_heads < total:
        raise shape_error(f"`kv_heads` must be positive and under half of the {total} heads, found {kv_heads}")
    parts: tuple[Tensor, Tensor, Tensor] = _split(input, kv_heads, cos, sin, interleaved)
    return parts
