"""Operands that are made of pages, or of several loads, arrive by TMA and hold the right rows."""

import re

import numpy as np
import pytest

import tiledsl as tile
from tests.faults.views import assert_holds, blank, integers, place
from tiledsl.ir.text import parse_kernel


def uses_only_tma(kernel, *arguments):
    """Whether no thread holds or copies any part of an operand."""
    compiled = kernel.compile(*arguments)
    ops = parse_kernel(compiled.scheduled_ir).body.walk()
    held = any(op.name in ("load", "read") and op.result.is_tile for op in ops)
    return not held and "cp.async.bulk.tensor" in compiled.ptx and not re.search(r"cp\.async\.c[ag]", compiled.ptx)


@tile.kernel
def scores(q, pool, table, counts, out, fill: tile.Const[int]):
    pages = 32 // int(pool.shape[1])
    for b in tile.grid(table.shape[0]):
        for n in tile.tiles(counts[b], pages):
            keys = pool[tile.load(table, (b, n), fill=fill), :, 0:32].reshape(32, 32)
            out[b, n.number, 0:64, 0:32] = q[0:64, 0:32] @ keys.T


@pytest.mark.parametrize(("page", "fill", "by_tma"), [(8, 0, True), (16, 3, True), (32, -1, True), (4, 0, False)])
def test_pages_that_a_table_names(backend, page, fill, by_tma):
    """A page's number may lie outside the pool, and a table may end within a tile."""
    pages = 32 // page
    q, pool = place(integers((64, 32), np.float16)), place(integers((5, page, 32), np.float16))
    table = place(np.resize(np.array([4, 0, 7, 2, -1, 1, 3], np.int32), (3, 3 * pages)))
    counts, out = place(np.array([3 * pages, pages + 1, 0], np.int32)), blank((3, 3, 64, 32), np.float32)
    expected = out.copy()
    for b, count in enumerate(counts):
        numbers = np.where(np.arange(3 * pages) < count, table[b], fill)
        keys = np.where(((numbers >= 0) & (numbers < 5))[:, None, None], pool[numbers % 5], 0).reshape(3, 32, 32)
        expected[b, : -(-count // pages)] = (q.astype(float) @ keys.astype(float).mT)[: -(-count // pages)]
    backend.run(scores, q, pool, table, counts, out, fill)
    assert_holds(out, expected)
    assert uses_only_tma(scores, q, pool, table, counts, out, fill) == by_tma


def test_a_table_that_the_kernel_writes_is_read_where_it_stands(backend):
    @tile.kernel
    def renumber(q, pool, table, out):
        for _ in tile.grid(1):
            numbers = table[0:2]
            table[0:2] = numbers + 1
            out[0:64, 0:32] = q[0:64, 0:32] @ pool[numbers, 0:16, 0:32].reshape(32, 32)

    q, pool = place(integers((64, 32), np.float16)), place(integers((4, 16, 32), np.float16))
    table, out = place(np.array([2, 0], np.int32)), blank((64, 32), np.float32)
    backend.run(renumber, q, pool, table, out)
    assert_holds(out, q.astype(float) @ pool[[2, 0]].reshape(32, 32).astype(float))
    assert_holds(table, [3, 1])


@pytest.mark.parametrize("first", [8, 40, 12])
def test_loads_that_are_concatenated(backend, first):
    @tile.kernel
    def stacked(a, b, w, out):
        for _ in tile.grid(1):
            acc = tile.zeros((64, 32), tile.float32)
            for k in tile.tiles(w.shape[0], 64):
                acc += tile.concatenate((a[0:first, k], b[0 : 64 - first, k]), axis=0) @ w[k, 0:32]
            out[0:64, 0:32] = acc

    a, b, w = (place(integers(shape, np.float16)) for shape in [(first, 136), (64 - first, 136), (136, 32)])
    backend.run(stacked, a, b, w, out := blank((64, 32), np.float32))
    assert_holds(out, np.concatenate([a, b]).astype(float) @ w.astype(float))
    # Rows that do not start a period of the swizzle go through registers.
    assert uses_only_tma(stacked, a, b, w, out) == (first % 8 == 0)
