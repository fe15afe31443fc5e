"""`topk`. A long row's candidates are narrowed in order, so that ties go to the first. Only `k` are sorted."""

from __future__ import annotations

from typing import Any, NamedTuple

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, clear, dtype_of, empty, swapaxes
from tiledsl.integrations.autograd import Differentiable
from tiledsl.integrations.checks import HALVES, check_array, check_axis, check_choice, check_integer, shape_error
from tiledsl.integrations.launching import constrained, launch
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import Launches, Wanted, leading, primitive
from tiledsl.ops.rows.tiling import around, next_power_of_2

DTYPES = (*HALVES, tile.float32)
MAX_K = 4096
_SHORT_ROW, _SHORT_PIECE, _PIECE = 512, 4096, 8192
_WORDS = {16: tile.uint16, 32: tile.uint32}
_MAX_LENGTH = 2**31 - 2**16


def _keys(x: Any, is_valid: Any, largest: bool) -> Any:
    """Unsigned integers that are greater for better elements, and 0 past the end. Such keys stay as they are."""
    if not x.dtype.is_float:
        return tile.where(is_valid, x, 0)
    bits, sign = x.view(_WORDS[x.dtype.bits]), 1 << x.dtype.bits - 1
    keys = tile.where(tile.isnan(x), 2 * sign - 1, tile.where(x < 0, ~bits, bits | sign))
    return tile.where(is_valid, keys if largest else ~keys, 0)


@tile.kernel
def topk_short(
    x: tile.Array, values: tile.Array, indices: tile.Array, largest: tile.Const[bool], ROWS: tile.Const[int],
    BN: tile.Const[int],
) -> None:  # fmt: skip
    """Here and below, arrays are (batch, rows, elements)."""
    B, R, N = x.shape
    assert N <= BN
    for b, r in tile.grid(B, tile.tiles(R, ROWS)):
        n = tile.span(0, BN, N)
        indices[b, r, :] = places = tile.topk(_keys(x[b, r, n], n.valid, largest), int(values.shape[2]))[1]
        values[b, r, :] = tile.gather(x, (b, r.index[:, None], places))


@tile.kernel
def topk_run_maxima(
    x: tile.Array, maxima: tile.Array, largest: tile.Const[bool], RUN: tile.Const[int], BN: tile.Const[int] = 4096
) -> None:
    B, R, N = x.shape
    for b, r, n in tile.grid(B, R, tile.tiles(N, BN)):
        best = _keys(x[b, r, n], n.valid, largest).reshape(-1, RUN).max(axis=1)
        maxima[b, r, tile.span(n.number * best.size, best.size)] = best


@tile.kernel
def topk_select(
    x: tile.Array, runs: Any, k: int, values: Any, indices: tile.Array, largest: tile.Const[bool],
    RUN: tile.Const[int], BN: tile.Const[int], SORTED: tile.Const[int],
) -> None:  # fmt: skip
    """Each piece of the candidates gives the positions of its `k` best, in order. Bisection finds the `k`th key.

    The candidates are all of `x`, or its `runs` of `RUN` elements. With `values` there is one piece, which is sorted.
    """
    B, R, N = x.shape
    for b, r, n in tile.grid(B, R, tile.tiles(N if runs is None else runs.shape[2] * RUN, BN)):
        own, count = tile.arange(BN, dtype=tile.int32), tile.astype(k, tile.int32)
        if runs is None:
            positions, given = n.start.astype(tile.int32) + own, x[b, r, n]
        else:
            firsts = runs[b, r, tile.span(n.number * (BN // RUN), BN // RUN)][:, None] * RUN
            positions = (firsts + tile.arange(RUN, dtype=tile.int32)).reshape(BN)
            given = x[b, r, positions]
        is_own = own < (n.stop - n.start).astype(tile.int32)
        keys, least = (
            _keys(given, is_own & (positions < N.astype(tile.int32)), largest).astype(tile.uint32),
            tile.astype(0, tile.uint32),
        )
        for step in range(x.dtype.bits):
            trial = least | tile.astype(1 << x.dtype.bits - 1, tile.uint32) >> tile.astype(step, tile.uint32)
            least = tile.where((keys >= trial).astype(tile.int32).sum() >= count, trial, least)
        # One scan counts both the better elements, in the low half, and the ties.
        marks = (keys > least).astype(tile.int32) | ((keys == least) & is_own).astype(tile.int32) << 16
        counts = marks.cumsum()
        room, ties = count - (marks.sum() & 0xFFFF), counts >> 16
        places = (counts & 0xFFFF) + tile.minimum(ties, room) - 1
        piece = indices.sub[b, r].window(n.number * k, (n.number + 1) * k)
        tile.store(piece, places, positions, mask=(marks == 1) | (marks > 1) & (ties <= room))
        if values is not None:
            best = tile.span(0, SORTED, k)
            found = indices[b, r, best]
            found = found[tile.argsort(_keys(x[b, r, found], best.valid, largest), descending=True)]
            values[b, r, best], indices[b, r, best] = x[b, r, found], found


@tile.kernel
def topk_bwd(
    dvalues: tile.Array, indices: tile.Array, dx: tile.Array, ROWS: tile.Const[int], BK: tile.Const[int]
) -> None:
    B, R, K = indices.shape
    for b, r, k in tile.grid(B, tile.tiles(R, ROWS), tile.tiles(K, BK)):
        tile.scatter(dx, (b, r.index[:, None], indices[b, r, k]), dvalues[b, r, k], mask=k.valid)


def _select(x: Tensor, values: Tensor | None, indices: Tensor, largest: bool) -> None:
    (*rows, length), k, runs = x.shape, int(indices.shape[2]), None
    # The best elements lie in the runs with the best maxima, which a plain reduction finds.
    run = next((size for size in (128, 64, 32, 16, 8) if size * size * k <= 2 * length and length > _SHORT_PIECE), 1)
    if run > 1:
        maxima, runs = (
            empty(x, (*rows, tile.cdiv(length, run)), _WORDS[dtype_of(x).bits]),
            empty(x, (*rows, k), tile.int32),
        )
        launch(topk_run_maxima, x, maxima, largest, run)
        _select(maxima, None, runs, largest)
        length = k * run
    piece = max(_PIECE, 4 * next_power_of_2(k))
    while length > piece:
        given, runs = runs, empty(x, (*rows, length := length // piece * k + min(length % piece, k)), tile.int32)
        launch(constrained(topk_select, warps=piece // 512), x, given, k, None, runs, largest, run, piece, 0)
        run = 1
    piece = max(next_power_of_2(length), 128)
    kernel, width = constrained(topk_select, warps=max(piece // 512, 1)), 0 if values is None else next_power_of_2(k)
    launch(kernel, x, runs, k, values, indices, largest, run, piece, width)


def run_topk(x: Tensor, values: Tensor, indices: Tensor, largest: bool = True) -> None:
    if values.shape[2] and x.shape[2] <= _SHORT_ROW:
        width = max(next_power_of_2(x.shape[2]), 8)
        launch(topk_short, x, values, indices, largest, max(1024 // width, 4), width)
    elif values.shape[2]:
        _select(x, values, indices, largest)


def _rows(x: Tensor, axis: int) -> Tensor:
    stack = around(x, axis)
    return swapaxes(stack, 1, 2) if stack.shape[2] != 1 else swapaxes(swapaxes(stack, 1, 2), 0, 1)


@primitive("values", "indices")
def topk_forward(wanted: Wanted, x: Tensor, k: int, axis: int, largest: bool) -> Launches:
    shape = (*x.shape[:axis], k, *x.shape[axis:][1:])
    results = yield empty(x, shape), empty(x, shape, tile.int64)
    run_topk(_rows(x, axis), _rows(results[0], axis), _rows(results[1], axis), largest)


@primitive("dx")
def topk_backward(wanted: Wanted, dvalues: Tensor, dindices: Tensor, x: Tensor, indices: Tensor, axis: int) -> Launches:
    (dx,) = yield (empty(x),)
    width = min(next_power_of_2(indices.shape[axis]), 512)
    launch(topk_bwd, *(_rows(each, axis) for each in (dvalues, indices, clear(dx))), 512 // width, width)


_topk = Differentiable(
    topk_forward, topk_backward, splits=lambda rank, axis: leading(rank + axis, "x", "values", "indices")
)


def check_count(name: str, k: Any, length: int, most: int = MAX_K, least: int = 0) -> int:
    if length > _MAX_LENGTH:
        raise shape_error(f"`{name}` must pick among at most {_MAX_LENGTH} elements, found {length}")
    if not (least <= (k := check_integer(name, k)) <= most and k <= length):
        raise shape_error(f"`{name}` must be from {least} to {min(length, most)}, found {k}")
    return k  # type: ignore[no-any-return]


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


@operation
def topk_to_fields(input: Tensor, k: int, dim: int, largest: bool, sorted: bool) -> tuple[Tensor, Tensor]:
    check_array("input", input, DTYPES, min_ndim=1)
    axis = check_axis("dim", dim, input.ndim) - input.ndim
    check_choice("largest", largest, (False, True))
    check_choice("sorted", sorted, (False, True))
    return _topk(input, check_count("k", k, input.shape[axis]), axis, largest)  # type: ignore[no-any-return]


def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> TopK:
    """The `values` of the `k` greatest or least elements along `dim`, best first, and their int64 `indices`.

    `k` is at most 4096. NaN counts as greatest, and ties go to the first. The result is always sorted.
    """
    return TopK(*topk_to_fields(input, k, dim, largest, sorted))
