"""Operations from tiles to tiles that are not elementwise. A tile is an array that nobody writes to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tiledsl.ir.nodes import Op
from tiledsl.ir.table import product_of
from tiledsl.semantics import Array, convert, evaluate, numpy_dtype
from tiledsl.semantics.block_scales import dequantized, unblocked
from tiledsl.semantics.sparsity import decompressed

Combine = Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]
"""From the earlier values and the later ones to their combination, element by element."""


def dot(op: Op, a: Array, b: Array, acc: Array | None = None, *scales: Array) -> Array:
    dtype = numpy_dtype(product_of(op).dtype)
    if op.attrs["precision"] == "tf32":
        a, b = ((x.view(np.uint32) & 0xFFFF_E000).view(np.float32) for x in (a, b))
    product: Array
    if len(scales) == 1:
        product = decompressed(a, scales[0]).astype(dtype) @ b.astype(dtype)
    elif scales:
        product = (dequantized(a, unblocked(scales[0])) @ dequantized(b.T, unblocked(scales[1])).T).astype(dtype)
    elif dtype.kind in "iu" and a.itemsize <= 2:
        # NumPy multiplies floats far faster than integers, and these sums are exact in float64.
        product = (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64).astype(dtype)
    else:
        product = a.astype(dtype) @ b.astype(dtype)
    return product if acc is None else acc + product


def fold(combine: Combine, tiles: Sequence[Array], axis: int) -> list[Array]:
    """Combine neighbours in pairs until one is left, which keeps the order."""
    rows = [tile.swapaxes(0, axis) for tile in tiles]
    while (count := len(rows[0])) > 1:
        pairs = combine([row[: count - 1 : 2] for row in rows], [row[1::2] for row in rows])
        rows = [np.concatenate([p, row[-1:]]) if count % 2 else p for p, row in zip(pairs, rows, strict=True)]
    return [row.swapaxes(0, axis) for row in rows]


def scan(combine: Combine, tiles: Sequence[Array], axis: int) -> list[Array]:
    """A Hillis-Steele scan: after each step, every element has combined twice as many of those before it."""
    rows = [tile.swapaxes(0, axis) for tile in tiles]
    reach = 1
    while reach < len(rows[0]):
        later = combine([row[:-reach] for row in rows], [row[reach:] for row in rows])
        rows = [np.concatenate([row[:reach], rest]) for row, rest in zip(rows, later, strict=True)]
        reach *= 2
    return [row.swapaxes(0, axis) for row in rows]


def _reduce(op: Op, x: Array) -> Array:
    def combine(earlier: Sequence[Array], later: Sequence[Array]) -> list[Array]:
        return [evaluate(op.attrs["kind"], [*earlier, *later], {}, op.result.dtype)]

    return fold(combine, [x], op.attrs["axis"])[0]


def _slice(op: Op, x: Array) -> Array:
    strided = x[
        tuple(slice(start, None, step) for start, step in zip(op.attrs["starts"], op.attrs["steps"], strict=True))
    ]
    return strided[tuple(map(slice, op.attrs["shape"]))]


def _take(op: Op, x: Array, indices: Array) -> Array:
    size = x.shape[op.attrs["axis"]]
    inside = (indices >= -size) & (indices < size)
    taken = np.take_along_axis(x, np.where(inside, indices, 0).astype(np.int64), op.attrs["axis"])
    return np.where(inside, taken, np.zeros((), x.dtype))


def spell(x: Array) -> str:
    """A tile as `print` shows it."""
    if x.ndim:
        return f"[{', '.join(map(spell, x))}]"
    return str(x.item()) if x.dtype.kind in "biu" else f"{float(x):g}"


RULES: dict[str, Callable[..., Any]] = {
    "iota": lambda op: np.arange(op.attrs["size"]).astype(numpy_dtype(op.result.dtype)),
    "broadcast": lambda op, x: np.broadcast_to(x, op.attrs["shape"]),
    "reshape": lambda op, x: x.reshape(op.attrs["shape"]),
    "transpose": lambda op, x: x.transpose(op.attrs["axes"]),
    "slice": _slice,
    "concatenate": lambda op, *tiles: np.concatenate(tiles, op.attrs["axis"]),
    "take": _take,
    "dot": dot,
    "decompress": lambda op, values, metadata: decompressed(values, metadata),
    "dequantize": lambda op, values, scales: convert(dequantized(values, scales), op.result.dtype),
    "reduce": _reduce,
    "convert": lambda op, x: x,
}
