"""`tile.dot`: `np.matmul` on tiles, lowered to the two-dimensional `dot` of the IR."""

from __future__ import annotations

import itertools
from typing import Any

from tiledsl.diagnostics import Code
from tiledsl.frontend.context import emit, fail
from tiledsl.frontend.library.arithmetic import isfinite, where
from tiledsl.frontend.library.conversions import astype, pack
from tiledsl.frontend.library.shapes import reshape, stack
from tiledsl.frontend.operands import as_operand, as_tile, common_shape, converted, expanded, is_weak
from tiledsl.frontend.tiles import Tile
from tiledsl.ir import block_scales, dtypes


def dot(
    a: Any,
    b: Any,
    acc: Any = None,
    precision: str | None = None,
    *,
    a_scales: Any = None,
    b_scales: Any = None,
    a_metadata: Any = None,
) -> Tile:
    """`acc + a @ b`, accumulated in at least 32 bits. `precision` may be "tf32" for float32, or "fast" for fp8.

    With scales, a matrix is MXFP8, MXFP4 or NVFP4, and a `uint8` holds two `float4_e2m1fn` along K. Scales are
    (M, groups) and (N, groups), or in the blocked layout. If only one matrix has scales, the other has 16-bit floats.

    With `a_metadata`, `a` is (M, K / 2) and has 2:4 sparsity. The metadata is (M, K / 16) integers of 16 bits. Each
    nibble, low ones first, places two neighbouring values among four columns, by two bits each. If those are equal, the
    second goes to the other column of that pair.
    """
    x, y = as_tile(a), as_tile(b)
    if a_metadata is not None:
        if a_scales is not None or b_scales is not None:
            raise fail(Code.OPERANDS, "a matmul takes scales or metadata, and not both")
        if not ((fields := as_tile(a_metadata)).dtype.is_integer and fields.dtype.bits == 16):
            raise fail(Code.DTYPE, f"`a_metadata` must be int16 or uint16, found {fields.dtype}")
        if x.ndim != 2 or fields.shape != (x.shape[0], x.shape[1] / 8):
            message = f"a sparse `a` is (M, K / 2), and `a_metadata` (M, K / 16), found {x.shape} and {fields.shape}"
            raise fail(Code.SHAPE, message)
        x = Tile(emit("decompress", x.ir, fields.ir))
    if a_scales is not None or b_scales is not None:
        plain, scales = (x, b_scales) if a_scales is None else (y, a_scales)
        if plain.dtype == dtypes.float16 and as_tile(scales).dtype == dtypes.float8_e8m0fnu:
            for part in _in_bfloat16(plain):  # These scales reach far beyond the range of float16.
                acc = dot(*(part, y) if plain is x else (x, part), acc, a_scales=a_scales, b_scales=b_scales)
            return as_tile(acc)
        x, y = _dequantized(x, y, a_scales, b_scales)
    if not (x.shape and y.shape):
        raise fail(Code.SHAPE, "a scalar cannot be an operand of a matmul", "use `*`")
    if x.dtype != y.dtype and not (x.dtype.is_fp8 and y.dtype.is_fp8):
        message = f"the dtypes of a matmul must match, found {x.dtype} and {y.dtype}"
        raise fail(Code.DTYPE, message, "convert one of them with `.astype`")
    if x.shape[-1] != y.shape[-2:][0]:
        raise fail(Code.SHAPE, f"cannot multiply shapes {x.shape} and {y.shape}: the inner sizes differ")
    if precision not in (None, "full", "tf32", "fast"):
        raise fail(Code.OPERANDS, f'`precision` must be None, "tf32" or "fast", found {precision!r}')
    # A precision only permits less accuracy, so it is ignored for other dtypes and one kernel can serve them all.
    applies = x.dtype == dtypes.float32 if precision == "tf32" else x.dtype.is_fp8
    precision = precision if precision and applies else "full"
    batch = common_shape([x.shape[:-2], y.shape[:-2]])
    shape = (*batch, *x.shape[-2:-1], *y.shape[1:][-1:])
    x, y = x if x.ndim > 1 else x[None, :], y if y.ndim > 1 else y[:, None]
    accs = []
    if acc is not None:
        start = as_operand(acc)
        value = converted(start, dtypes.accumulator(x.dtype)) if is_weak(start) else as_tile(start).ir
        accs.append(reshape(Tile(expanded(value, shape, "the accumulator")), (*batch, x.shape[-2], y.shape[-1])))
    if y.ndim == 2:
        # Every matrix in the batch is multiplied by the same `b`, so the batch folds into the rows of one dot.
        rows = [reshape(tile, (-1, tile.shape[-1])) for tile in (x, *accs)]
        return reshape(_dot_2d([rows[0], y, *rows[1:]], precision), shape)
    places = itertools.product(*map(range, batch))
    results = [_dot_2d([_matrix(tile, place) for tile in (x, y, *accs)], precision) for place in places]
    return reshape(stack(results), shape)


def _in_bfloat16(x: Tile) -> list[Tile]:
    """Two tiles whose sum is exactly that of float16."""
    wide = astype(x, dtypes.float32)
    high = astype(wide, dtypes.bfloat16)
    return [high, astype(where(isfinite(wide), wide - high, 0), dtypes.bfloat16)]


def _dequantized(x: Tile, y: Tile, *scales: Any) -> tuple[Tile, Tile]:
    if x.ndim != 2 or y.ndim != 2:
        raise fail(Code.SHAPE, f"a matmul with scales takes matrices, found shapes {x.shape} and {y.shape}")
    dtype = next((tile.dtype for tile, own in zip((x, y), scales, strict=True) if own is None), dtypes.bfloat16)
    if dtype not in (dtypes.bfloat16, dtypes.float16):
        raise fail(Code.DTYPE, f"an operand without scales must be bfloat16 or float16, found {dtype}")

    def scaled(values: Tile, given: Any) -> Tile:
        values, own = pack(values, 4) if values.dtype == dtypes.float4_e2m1fn else values, as_tile(given)
        if own.ndim == 3 and own.shape[1] % 2 == 0 and own.shape[2] == block_scales.ATOM_BYTES // 2:
            atoms = reshape(own, block_scales.by_atoms(own.shape)).transpose(block_scales.SWAPS_ATOMS)
            own = reshape(atoms, block_scales.unblocked_shape(own.shape))
        return Tile(emit("dequantize", values.ir, own.ir, dtype=dtype))

    return x if scales[0] is None else scaled(x, scales[0]), y if scales[1] is None else scaled(y.T, scales[1]).T


def _matrix(tile: Tile, place: tuple[int, ...]) -> Tile:
    own = place[len(place) + 2 - tile.ndim :]
    matrix: Tile = tile[tuple(at % size for at, size in zip(own, tile.shape, strict=False))]
    return matrix


def _dot_2d(operands: list[Tile], precision: str) -> Tile:
    return Tile(emit("dot", *(operand.ir for operand in operands), precision=precision))
