"""`grouped_matmul`: the grouped GEMM of an MoE layer, where only the GPU knows how many rows each expert has.

A small kernel cuts the groups into tiles of rows. The GEMM then runs over as many tiles as there could be, and those
that are left over are empty.

Offsets that decrease or leave the rows, and a `scatter` that is no permutation, fail an `assert`. Where those are not
checked, they give NaN.
"""

from __future__ import annotations

import math
from typing import Any

import tiledsl as tile
from tiledsl.integrations import autocast
from tiledsl.integrations.arrays import (
    Tensor,
    as_rows,
    dtype_of,
    empty,
    has_aligned_rows,
    swapaxes,
    zeros,
)
from tiledsl.integrations.autograd import Differentiable, is_deterministic
from tiledsl.integrations.checks import FLOATS, INDICES, check_array
from tiledsl.integrations.hardware import has_wgmma
from tiledsl.integrations.launching import launch
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import SUM, Launches, Wanted, primitive
from tiledsl.ops.gemm.alignment import for_tma, is_column_major, strided_copy
from tiledsl.ops.gemm.dispatch import empty_gradient
from tiledsl.ops.rows.segments import sum_by_index
from tiledsl.ops.rows.tiling import acc_dtype, next_power_of_2


def _bounds(offs: tile.Array, rows: Any) -> tuple[Any, Any, Any]:
    """The groups' starts and stops, and whether they are valid. The rows after the last group make one more."""
    E = int(offs.shape[0])
    group = tile.arange(E + 1)
    starts, stops = offs[group - 1].astype(tile.int64), tile.where(group < E, offs[group], rows)
    return starts, stops, (starts <= stops).all()


@tile.function
def _fill_with_nan(out: tile.Array, part: Any, parts: Any) -> None:
    for row in range(part, out.shape[0], parts):
        for n in tile.tiles(out.shape[1], 128):
            out[row, n] = math.nan


@tile.kernel
def grouped_gemm_tile_table(
    offs: tile.Array,
    rows: int,
    table: tile.Array,
    scatter: tile.Array | None,
    sources: tile.Array | None,
    out: tile.Array,
    BM: tile.Const[int],
    B: tile.Const[int] = 1,
) -> None:
    """A row of `table` is a tile's group, first row and stop. Invalid offsets give no tiles, and fill `out`.

    `sources` gets the inverse of `scatter`, to save `grouped_gemm_check_scatter` a launch.
    """
    assert table.shape[1] == 3
    for t in tile.grid(tile.tiles(table.shape[0], B)):
        m = tile.span(t.start * BM, B * BM)
        places = _rows(scatter, m)
        starts, stops, is_valid = _bounds(offs, rows)
        assert is_valid, "`offs` must not decrease, and must lie between 0 and the number of rows"
        counts = tile.cdiv(stops - starts, BM)
        number = t.index[:, None] - (counts.cumsum() - counts)[None, :]
        mine = (number >= 0) & (number < counts[None, :]) & is_valid
        for column, value in enumerate((tile.arange(starts.size), starts + number * BM, stops)):
            table[t, column] = tile.where(mine, value, 0).sum(axis=1)
        if scatter is not None:
            tile.atomic_exchange(sources, places, m.index.astype(tile.int32))
        if not is_valid:
            _fill_with_nan(out, t.number, tile.cdiv(table.shape[0], B))


@tile.kernel
def grouped_gemm_check_offsets(offs: tile.Array, rows: int, out: tile.Array, parts: tile.Const[int] = 128) -> None:
    for part in tile.grid(parts):
        if not _bounds(offs, rows)[2]:
            _fill_with_nan(out, part, parts)


@tile.kernel(warps=4)
def grouped_gemm_check_scatter(
    scatter: tile.Array, sources: tile.Array, places: tile.Array, out: tile.Array, BM: tile.Const[int] = 128
) -> None:
    """`places` is `scatter` without duplicates, and the rows of `out` that it does not name get NaN.

    `sources` is never cleared: whatever index it holds for such a row, `scatter` does not map that index to the row.
    """
    assert scatter.shape == sources.shape == places.shape == out.shape[:1]
    for m in tile.grid(tile.tiles(scatter.shape[0], BM)):
        is_named = (_rows(scatter, sources[m]) == m.index) | ~m.valid
        places[m] = tile.where(_rows(sources, scatter[m]) == m.index, scatter[m], -1)
        assert is_named, "`scatter` must be a permutation of the rows"
        if not is_named.all():
            for n in tile.tiles(out.shape[1], 16):
                tile.store(out, (m, n), math.nan, mask=~is_named[:, None])


def _rows(ids: tile.Array | None, m: Any) -> Any:
    """The rows that a span stands for. Those past its stop lie outside every array."""
    return m if ids is None else tile.load(ids, m, fill=-1)


@tile.kernel
def grouped_gemm(
    a: tile.Array,
    b: tile.Array,
    table: tile.Array,
    gather: tile.Array | None,
    scatter: tile.Array | None,
    out: tile.Array,
    add: tile.Const[bool],
    BM: tile.Const[int],
    BN: tile.Const[int] = tile.auto,
    BK: tile.Const[int] = tile.auto,
) -> None:
    """`out[scatter[i]] = a[gather[i]] @ b[group of i]`, or `+=`."""
    E, K, N = b.shape
    assert a.shape[1] == K and out.shape[1] == N and table.shape[1] == 3
    for t, n in tile.grid(table.shape[0], tile.tiles(N, BN)):
        group, start, stop = table[t, 0], table[t, 1], table[t, 2]
        if start < stop:
            m = tile.span(start, BM, stop)
            source = _rows(gather, m)
            acc = tile.zeros((BM, BN), acc_dtype(a.dtype))
            for k in tile.tiles(K if group < E else 0, BK):
                acc += a[source, k] @ b[group, k, n]
            if add:
                tile.atomic_add(out, (_rows(scatter, m), n), acc)
            else:
                out[_rows(scatter, m), n] = acc


@tile.kernel
def grouped_gemm_wgrad(
    a: tile.Array,
    dout: tile.Array,
    offs: tile.Array,
    gather: tile.Array | None,
    scatter: tile.Array | None,
    db: tile.Array,
    BM: tile.Const[int] = tile.auto,
    BN: tile.Const[int] = tile.auto,
    BK: tile.Const[int] = tile.auto,
) -> None:
    """`db[e] = a[gather[rows]].T @ dout[scatter[rows]]`, over the rows of group `e`."""
    E, K, N = db.shape
    assert a.shape[1] == K and dout.shape[1] == N and offs.shape == (E,)
    rows = a.shape[0] if gather is None else gather.shape[0]
    for e, k, n in tile.grid(E, tile.tiles(K, BK), tile.tiles(N, BN)):
        acc = tile.zeros((BK, BN), acc_dtype(a.dtype))
        for m in tile.tiles(tile.clip(offs[e - 1], 0, rows), tile.clip(offs[e], 0, rows), BM):
            acc += a[_rows(gather, m), k].T @ dout[_rows(scatter, m), n]
        db[e, k, n] = acc


def tile_height(a: Tensor, rows: int, groups: int) -> int:
    """The table needs it before the GEMM is compiled. Some groups are well above the mean."""
    return min(max(next_power_of_2(2 * rows // max(groups, 1)), 8), 128 if dtype_of(a).bits <= 16 else 64)


def empty_table(offs: Tensor, rows: int, height: int) -> Tensor:
    return empty(offs, (rows // height + min(offs.shape[0], rows) + 1, 3), tile.int32)


def run_grouped_gemm(
    a: Tensor, b: Tensor, offs: Tensor, gather: Tensor, scatter: Tensor, out: Tensor, add: bool = False
) -> None:
    rows, (groups, _, columns) = (a if gather is None else gather).shape[0], b.shape
    a, b, height = for_tma(a, columns), for_tma(b, rows // max(groups, 1)), tile_height(a, rows, groups)
    if height == 128 and gather is None and scatter is None and has_wgmma(a) and not is_column_major(a):
        height += 16 * has_aligned_rows(out)  # Sizes vary around a power of two, so this often saves a group one tile.
    table = empty_table(offs, rows, height)
    if scatter is None or add:
        launch(grouped_gemm_tile_table, offs, rows, table, None, None, out, height)
    else:
        given, sources, scatter = scatter, empty(scatter, dtype=tile.int32), empty(scatter)
        launch(grouped_gemm_tile_table, offs, rows, table, given, sources, out, height)
        launch(grouped_gemm_check_scatter, given, sources, scatter, out)
    launch(grouped_gemm, a, b, table, gather, scatter, out, add, height)


def run_grouped_wgrad(a: Tensor, dout: Tensor, offs: Tensor, gather: Tensor, scatter: Tensor, db: Tensor) -> None:
    """For a `db` of either layout, or None if it is not wanted."""
    if db is not None:
        sides = [(for_tma(a, db.shape[2]), gather), (for_tma(dout, db.shape[1]), scatter)]
        ((left, left_ids), (right, right_ids)), db = (sides[::-1], swapaxes(db)) if is_column_major(db) else (sides, db)
        launch(grouped_gemm_wgrad, left, right, offs, left_ids, right_ids, db)


@primitive("out")
def grouped_gemm_forward(
    wanted: Wanted, a: Tensor, b: Tensor, offs: Tensor, gather: Tensor, scatter: Tensor
) -> Launches:
    (out,) = yield (empty(a, ((a if gather is None else gather).shape[0], b.shape[2])),)
    run_grouped_gemm(a, b, offs, gather, scatter, out)


def _rows_gradient(da: Tensor, b: Tensor, offs: Tensor, gather: Tensor, scatter: Tensor, dout: Tensor) -> None:
    """A row that was gathered several times takes the sum of their gradients."""
    sum_dtype = acc_dtype(dtype_of(da))
    if gather is None:
        run_grouped_gemm(dout, swapaxes(b), offs, scatter, None, da)
    elif is_deterministic():
        terms = empty(da, (dout.shape[0], da.shape[1]), sum_dtype)
        run_grouped_gemm(dout, swapaxes(b), offs, scatter, None, terms)
        sum_by_index(gather, terms, da)
    else:
        run_grouped_gemm(dout, swapaxes(b), offs, scatter, gather, total := zeros(da, dtype=sum_dtype), add=True)
        launch(strided_copy, total, da)


@primitive("da", "db")
def grouped_gemm_backward(
    wanted: Wanted, dout: Tensor, a: Tensor, b: Tensor, offs: Tensor, gather: Tensor, scatter: Tensor
) -> Launches:
    da, db = yield empty(a) if wanted[0] else None, empty_gradient(b) if wanted[1] else None
    if da is not None:
        _rows_gradient(da, b, offs, gather, scatter, dout)
    if db is not None:
        run_grouped_wgrad(a, dout, offs, gather, scatter, db)
        launch(grouped_gemm_check_offsets, offs, dout.shape[0], as_rows(swapaxes(db) if is_column_major(db) else db))


_grouped = Differentiable(
    grouped_gemm_forward, grouped_gemm_backward, splits=lambda: [{"b": 2, "out": 1}, {"a": 1, "b": 1, "out": SUM}]
)


@operation
def grouped_matmul(a: Tensor, b: Tensor, offs: Tensor, *, gather: Tensor = None, scatter: Tensor = None) -> Tensor:
    """Rows `offs[e - 1] : offs[e]` of `a`, times `b[e]`, for each group `e`. Rows after the last group give zeros.

    `offs` holds the running sums of the groups' sizes, which never decrease. With `gather`, the rows are those of
    `a[gather]`. `scatter` must be a permutation of the rows, and sends row `i` to row `scatter[i]` of the result.
    """
    a, b = autocast.lowered(a, b)
    dtype = check_array("a", a, FLOATS, ("M", "K"))
    check_array("b", b, dtype, ("groups", a.shape[1], "N"), beside=a)
    check_array("offs", offs, INDICES, b.shape[:1], beside=a)
    if gather is not None:
        check_array("gather", gather, INDICES, ("rows",), beside=a)
    if scatter is not None:
        check_array("scatter", scatter, INDICES, (a if gather is None else gather).shape[:1], beside=a)
    return _grouped(a, b, offs, gather, scatter)
