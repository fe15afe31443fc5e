"""Making a `PackedWeight`: by a lookup table such as NF4, or from the arrays of a GPTQ or an AWQ checkpoint."""

from __future__ import annotations

import math
from typing import Any

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, detached, empty, layout_of
from tiledsl.integrations.autograd import Differentiable
from tiledsl.integrations.checks import (
    HALVES,
    INDICES,
    argument_error,
    check_array,
    check_choice,
    check_integer,
    shape_error,
)
from tiledsl.integrations.launching import launch
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import Launches, Wanted, primitive
from tiledsl.ops.gemm.bitplanes import GROUP, THREADS, store_levels
from tiledsl.ops.gemm.lookup import NF4, store_positions
from tiledsl.ops.gemm.quantized import PackedWeight
from tiledsl.ops.rows.segments import sorted_keys

_PART_SIZES = 16, 32, 64, GROUP


@tile.kernel
def quantize_by_table(
    weight: tile.Array, given: Any, words: tile.Array, scales: tile.Array, table: tile.Array, parts: tile.Const[int],
    BN: tile.Const[int] = 32,
) -> None:  # fmt: skip
    """Each part's largest size is scaled to that of the table, and each element takes the nearest entry."""
    N, K = weight.shape
    for n, k in tile.grid(tile.tiles(tile.maximum(N, 1), BN), tile.tiles(tile.maximum(K, 1), GROUP)):
        table[:16] = entries = (tile.asarray(NF4) if given is None else given[:16]).astype(table.dtype)
        values, entries = weight[n, k].astype(tile.float32).reshape(BN, parts, -1), entries.astype(tile.float32)
        size = abs(values).max(axis=2, keepdims=True)
        scale = (size / abs(entries).max()).astype(scales.dtype)
        scale = tile.where(tile.isfinite(scale), scale, math.nan)
        scales[tile.span(k.number * parts, parts), n] = scale[:, :, 0].T
        values = values / tile.where(scale == 0, 1, scale).astype(tile.float32)
        nearest, least = tile.zeros(values.shape, tile.int32), tile.full(values.shape, math.inf)
        for at in tile.unroll(range(16)):
            distance = abs(values - entries[at])
            nearest, least = tile.where(distance < least, at, nearest), tile.fmin(distance, least)
        store_positions(words, k.number, n, nearest.reshape(BN, GROUP))


def _bit_fields(words: tile.Array, row: Any, position: Any, bits: int) -> Any:
    """From rows of words, in which a field may straddle two."""
    first, shift = position * bits >> 5, (position * bits & 31).astype(tile.uint64)
    low, high = (tile.gather(words, (row, word)).view(tile.uint32).astype(tile.uint64) for word in (first, first + 1))
    return ((low | high << 32) >> shift).astype(tile.int32) & 2**bits - 1


@tile.kernel
def repack_checkpoint(
    qweight: Any, qzeros: Any, given: Any, keys: Any, shift: int, K: int, group_size: int, words: Any, scales: Any,
    zeros: Any, order: Any, format: tile.Const[str], parts: tile.Const[int], BN: tile.Const[int] = 32,
) -> None:  # fmt: skip
    """`keys` has the sorted groups of the columns, above `shift` bits of their positions."""
    N, bits = words.shape[1], int(words.shape[2]) // THREADS
    for n, k in tile.grid(tile.tiles(N, BN), tile.tiles(K, GROUP)):
        row, column, is_even = n.index[:, None], k.index[None, :], True
        if keys is not None:
            column, is_even = (
                (keys[k] & (1 << shift) - 1)[None, :],
                ((keys[k] >> shift == k.index // group_size) | ~k.valid).all(),
            )
            assert is_even, "`g_idx` must give each group `group_size` columns"
            order[k] = column[0]
        if format == "awq":  # A word holds the rows 0, 2, 4, 6, 1, 3, 5 and 7.
            field = row & ~7 | (row & 1) << 2 | row >> 1 & 3
            levels = _bit_fields(qweight, column, field, bits)
        else:
            field, levels = row, _bit_fields(qweight.T, row, column, bits)
        store_levels(words, k.number, n, bits, levels)
        own = tile.span(k.number * parts, parts)
        group = (own.index * (GROUP // parts) // group_size)[:, None]
        zero = _bit_fields(qzeros, group, field.T, bits)
        zeros[own, n] = zero + (format == "gptq") & 2**bits - 1
        scales[own, n] = tile.where(is_even, tile.gather(given, (group, row.T)), math.nan)


def _empty_fields(like: Tensor, rows: int, columns: int, bits: int, parts: int) -> tuple[Tensor, Tensor]:
    groups = (columns + GROUP - 1) // GROUP
    return empty(like, (groups, rows, THREADS * bits), tile.int32), empty(like, (groups * parts, rows))


@primitive("words", "scales", "table")
def quantize_lookup_forward(wanted: Wanted, weight: Tensor, given: Tensor, parts: int) -> Launches:
    fields = yield *_empty_fields(weight, weight.shape[0], weight.shape[1], 4, parts), empty(weight, (16,))
    launch(quantize_by_table, weight, given, *fields, int(parts))


@primitive("words", "scales", "zeros", "order")
def repack_forward(
    wanted: Wanted, given: Tensor, qweight: Tensor, qzeros: Tensor, g_idx: Tensor, columns: int, bits: int,
    group_size: int, format: str,
) -> Launches:  # fmt: skip
    words, scales = _empty_fields(given, given.shape[1], columns, bits, parts := max(GROUP // group_size, 1))
    fields = yield words, scales, empty(scales), None if g_idx is None else empty(g_idx, dtype=tile.int32)
    keys = (None, 0) if g_idx is None else sorted_keys(g_idx, given.shape[0])
    launch(repack_checkpoint, qweight, qzeros, given, *keys, columns, group_size, *fields, format, int(parts))


_by_table, _repacked = Differentiable(quantize_lookup_forward), Differentiable(repack_forward)


def _shape(x: Tensor) -> tuple[int, ...]:
    return tuple((x if hasattr(x, "shape") else layout_of(x)).shape)


@operation
def quantize_lookup_to_fields(weight: Tensor, table: Tensor | None, group_size: int) -> tuple[Tensor, Tensor, Tensor]:
    check_array("weight", weight, HALVES, ("N", "K"))
    if table is not None:
        check_array("table", table, (*HALVES, tile.float32), (16,), beside=weight)
    check_choice("group_size", size := int(check_integer("group_size", group_size)), _PART_SIZES)
    return _by_table(detached(weight), detached(table), GROUP // size)  # type: ignore[no-any-return]


def quantize_lookup(weight: Tensor, table: Tensor = None, *, group_size: int = 64) -> PackedWeight:
    """Packs a 16-bit weight of shape (N, K) as 4-bit positions in `table`, which has 16 values and defaults to NF4.

    Every `group_size` elements of a row, which is 16, 32, 64 or 128, are scaled so that the largest has the size of the
    table's largest value. The table and the scales are rounded to the weight's dtype; a scale that overflows is NaN.
    """
    words, scales, entries = quantize_lookup_to_fields(weight, table, group_size)
    return PackedWeight(words, scales, None, entries, None, _shape(weight)[1])


@operation
def checkpoint_to_fields(
    qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: Tensor | None, bits: int, group_size: int, is_awq: bool,
    checkpoint_format: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:  # fmt: skip
    check_array("qweight", qweight, tile.int32, ("K", "N / 8") if is_awq else ("K * bits / 32", "N"))
    check_choice("bits", bits := int(check_integer("bits", bits)), (2, 3, 4, 8))
    check_choice("checkpoint_format", checkpoint_format, ("gptq", "gptq_v2"))
    first, second = qweight.shape
    columns, rows = (first, 8 * second) if is_awq else (first * 32 // bits, second)
    if not is_awq and first * 32 % bits:
        raise shape_error(f"`qweight` must have a multiple of {bits} rows, found {first}")
    if (size := int(check_integer("group_size", group_size))) == -1:
        size = max(columns + GROUP - 1, GROUP) // GROUP * GROUP
    elif size not in _PART_SIZES and (size < 1 or size % GROUP):
        raise argument_error(f"`group_size` must be 16, 32, 64, a multiple of 128, or -1, found {size}")
    groups = (columns + size - 1) // size
    check_array("qzeros", qzeros, tile.int32, (groups, (rows * bits + 31) // 32), beside=qweight)
    check_array("scales", scales, HALVES, (groups, rows), beside=qweight)
    if g_idx is not None:
        check_array("g_idx", g_idx, INDICES, (columns,), beside=qweight)
    format = "awq" if is_awq else checkpoint_format
    fields = _repacked(detached(scales), qweight, qzeros, g_idx, columns, bits, size, format)
    return fields[0], fields[1], fields[2], None if g_idx is None else fields[3]


def from_gptq(
    qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: Tensor = None, *, bits: int = 4, group_size: int = 128,
    checkpoint_format: str = "gptq",
) -> PackedWeight:  # fmt: skip
    """A layer of a GPTQ checkpoint, for `quantized_linear`. The keywords are those of its quantization config.

    `bits` is 2, 3, 4 or 8. Pass `g_idx` if the config has `desc_act`; each call then first reorders its input.
    """
    *fields, order = checkpoint_to_fields(qweight, qzeros, scales, g_idx, bits, group_size, False, checkpoint_format)
    return PackedWeight(fields[0], fields[1], fields[2], None, order, _shape(qweight)[0] * 32 // bits)


def from_awq(qweight: Tensor, qzeros: Tensor, scales: Tensor, *, group_size: int = 128) -> PackedWeight:
    """A layer of a 4-bit AWQ checkpoint of the version "gemm", for `quantized_linear`."""
    words, scales, zeros, _ = checkpoint_to_fields(qweight, qzeros, scales, None, 4, group_size, True, "gptq")
    return PackedWeight(words, scales, zeros, None, None, _shape(qweight)[0])
