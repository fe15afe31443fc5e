"""Offsets and masks, written as for Triton, mean what they say and reach the copy engine."""

import numpy as np
import pytest

import tiledsl as tile
from tests.faults.views import assert_holds, blank, integers, place
from tiledsl.diagnostics import Code


@tile.kernel
def by_offsets(a, b, out, rows: int, depth: int, gathers: tile.Const[bool]):
    """The first `rows` of `a[:, :depth] @ b.T`."""
    for i, j in tile.grid(tile.cdiv(out.shape[0], 64), tile.cdiv(out.shape[1], 64)):
        m, n, acc = 64 * i + tile.arange(64), tile.arange(64) + j * 64, tile.zeros((64, 64), tile.float32)
        for step in range(tile.cdiv(a.shape[1], 32)):
            k = step * 32 + tile.arange(32)
            if gathers:
                left = tile.gather(a, (m[:, None], k[None, :]))
                acc += left @ tile.gather(b, (n[None, :], k[:, None]), mask=k[:, None] < depth)
            else:
                acc += tile.load(a.at[m, k], mask=((k >= 0) & (k < depth))[None, :]) @ b[n, k].T
        if gathers:
            tile.scatter(out, (m[:, None], n[None, :]), acc, mask=m[:, None] < rows)
        else:
            tile.store(out.at[m, n], acc, mask=(m[:, None] < rows) & (n[None, :] < out.shape[1]))


@pytest.mark.parametrize("gathers", [False, True])
def test_a_product_by_offsets(backend, gathers):
    a, b = place(integers((70, 72), np.float16)), place(integers((40, 72), np.float16))
    for rows, depth in (67, 43), (-1, 72), (99, 0):
        backend.run(by_offsets, a, b, out := blank((70, 40), np.float32), rows, depth, gathers)
        product = a[:, :depth].astype(float) @ b[:, :depth].astype(float).T
        assert_holds(out, np.where(np.arange(70)[:, None] < rows, product, 77))


@pytest.mark.parametrize("gathers", [False, True])
def test_every_copy_uses_tma(gathers):
    compiled = by_offsets.compile("f16[M,K]", "f16[N,K]", "f32[M,N]", "i64", "i64", gathers)
    names = [op.name for op in compiled._scheduled.body.walk()]
    assert "copy_async" in names and {"load", "store", "read"}.isdisjoint(names)
    assert Code.SLOW_COPY not in [each.code for each in compiled.advice]


INDICES = {
    "rising": lambda i, at: i + at - 3,
    "falling": lambda i, at: at + 20 - i,
    "stepped": lambda i, at: 2 * i + at,
    "wrapping": lambda i, at: (i + 250).astype(np.uint8),
}


@tile.kernel
def picked(x, at: int, out, rule: tile.Const[str]):
    for _ in tile.grid(1):
        index = INDICES[rule](tile.arange(32), at)
        out[0:32] = tile.load(x.at[index], fill=-1, mask=index < 17)


@pytest.mark.parametrize("rule", INDICES)
def test_only_an_index_that_rises_by_one_is_a_span(rule):
    x, out = np.arange(300, dtype=np.int32), np.zeros(32, np.int32)
    picked.with_options(backend="scheduled")(x, 1, out, rule)
    index = INDICES[rule](np.arange(32), 1).astype(int)
    np.testing.assert_array_equal(out, np.where((index >= 0) & (index < 17), index, -1))
