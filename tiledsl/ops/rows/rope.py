"""Rotary position embedding (RoPE). Its backward is the same rotation, the other way."""

from __future__ import annotations

import tiledsl as tile
from tiledsl.integrations.arrays import (
    Tensor,
    as_rows,
    broadcast_to,
    empty,
    reshape,
    sliced,
)
from tiledsl.integrations.autograd import Differentiable, needs_gradient
from tiledsl.integrations.checks import FLOATS, argument_error, check_array, check_choice, check_integer, shape_error
from tiledsl.integrations.launching import launch
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import STACK, Launches, Split, Wanted, primitive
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


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, inverse: bool, out: Tensor) -> None:
    shape = batch, tokens, heads, size = (1, *x.shape)[-4:]
    if size:
        # The heads of a tile share their angles, so it takes as many as divide them evenly.
        rows = tiling.rows_in_tile(size)
        together = min(heads & -heads, rows) or 1
        tiles = rows // together, together
        tables = [broadcast_to(table, batch, tokens, size // 2) for table in (cos, sin)]
        launch(rope_rotate, reshape(x, *shape), *tables, reshape(out, *shape), interleaved, inverse, *tiles)


@primitive("out")
def rope_forward(wanted: Wanted, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Launches:
    (out,) = yield (empty(x),)
    _rotate(x, cos, sin, interleaved, False, out)


@primitive("dx")
def rope_backward(wanted: Wanted, dout: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Launches:
    (dx,) = yield (empty(dout),)
    _rotate(dout, cos, sin, interleaved, True, dx)


def _token_splits(rank: int, cos: Tensor, *names: str) -> list[Split]:
    batch = [dict.fromkeys(names, 0 if rank == 4 else STACK) | ({"cos": 0, "sin": 0} if len(cos.shape) == 3 else {})]
    return [*batch, {**dict.fromkeys(names, -3), "cos": -2, "sin": -2}]


_rope = Differentiable(
    rope_forward, rope_backward, splits=lambda rank, cos: [*_token_splits(rank, cos, "x", "out"), {"x": -2, "out": -2}]
)


def _parts(qkv: Tensor, kv_heads: int) -> list[Tensor]:
    heads, tokens = qkv.shape[-2] - 2 * kv_heads, [slice(None)] * (len(qkv.shape) - 2)
    return [sliced(qkv, *tokens, part) for part in (slice(heads), slice(heads, -kv_heads), slice(-kv_heads, None))]


def _copy_heads(x: Tensor, out: Tensor) -> None:
    elementwise.copy(as_rows(x, 2), as_rows(out, 2))


@primitive("q", "k", "v")
def rope_qkv_forward(
    wanted: Wanted, qkv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, kv_heads: int
) -> Launches:
    queries, keys, values = _parts(qkv, kv_heads)
    # A `DeviceArray` may be handed to JAX, which takes no array with gaps.
    q, k, v = yield empty(queries), empty(keys), empty(values) if isinstance(qkv, tile.DeviceArray) else values
    _rotate(queries, cos, sin, interleaved, False, q)
    _rotate(keys, cos, sin, interleaved, False, k)
    if v is not values:
        _copy_heads(values, v)


@primitive("dqkv")
def rope_qkv_backward(
    wanted: Wanted, dq: Tensor, dk: Tensor, dv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> Launches:
    (dqkv,) = yield (empty(dq, (*dq.shape[:-2], dq.shape[-2] + 2 * dk.shape[-2], dq.shape[-1])),)
    queries, keys, values = _parts(dqkv, dk.shape[-2])
    _rotate(dq, cos, sin, interleaved, True, queries)
    _rotate(dk, cos, sin, interleaved, True, keys)
    _copy_heads(dv, values)


_split = Differentiable(
    rope_qkv_forward, rope_qkv_backward, splits=lambda rank, cos: _token_splits(rank, cos, "qkv", "q", "k", "v")
)


def _check(input: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> None:
    check_array("input", input, FLOATS, ("S", "H", "D") if getattr(input, "ndim", 4) == 3 else ("B", "S", "H", "D"))
    *tokens, _, size = input.shape
    if size % 2:
        raise shape_error(f"the last size of `input` must be even, found shape {tuple(input.shape)}")
    shape = (*tokens, size // 2)
    check_array("cos", cos, FLOATS, shape if getattr(cos, "ndim", 2) == 3 else shape[-2:], input)
    check_array("sin", sin, FLOATS, cos.shape, input)
    check_choice("interleaved", interleaved, (False, True))
    if needs_gradient(cos) or needs_gradient(sin):
        raise argument_error("`cos` and `sin` must not require a gradient", help="pass `cos.detach()`")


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
    parts: tuple[Tensor, Tensor, Tensor] = _split(input, cos, sin, interleaved, kv_heads)
    return parts
