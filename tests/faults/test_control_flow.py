"""Loops and returns mean what they mean in Python, and kernels that cannot be compiled say why."""

import numpy as np
import pytest

import tiledsl as tile
from tests.faults.views import assert_holds, blank
from tiledsl.diagnostics import Code


def digest(numbers):
    """A number that depends on each of `numbers` and on their order."""
    total = 0
    for number in numbers:
        total = total * 31 + number + 100
    return total


@pytest.mark.parametrize("n", [-1, 0, 1, 6])
def test_counting_down(backend, n):
    @tile.kernel
    def down(out, n):
        for _ in tile.grid(1):
            ranged, spanned = 0, 0
            for i in range(n, 0, -1):
                ranged = ranged * 31 + i + 100
            for span in reversed(tile.tiles(n, 4)):
                spanned = spanned * 31 + span.stop + 100
            out[0], out[1] = ranged, spanned

    out = blank((2,), np.int64)
    backend.run(down, out, n)
    assert_holds(out, [digest(range(n, 0, -1)), digest(min(i + 4, n) for i in reversed(range(0, n, 4)))])


def test_a_step_whose_sign_is_known_only_at_run_time(backend):
    @tile.kernel
    def walk(bounds, out):
        for row in tile.grid(out.shape[0]):
            total = 0
            for i in range(bounds[row, 0], bounds[row, 1], bounds[row, 2]):
                total = total * 31 + (i - bounds[row, 0]) + 100
            out[row] = total

    top = 2**63 - 1
    bounds = [(0, 7, 2), (7, 0, -2), (0, 7, -1), (7, 0, 3), (3, 3, 1), (-4, 5, 9), (2, -5, -7)]
    bounds += [(top - 5, top, 4), (5 - top, -top - 1, -4), (2**31 - 2, 2**31 + 2, 1)]
    out = blank((len(bounds),), np.int64)
    backend.run(walk, np.array(bounds), out)
    assert_holds(out, [digest(i - row[0] for i in range(*row)) for row in bounds])


def test_code_after_a_return_taken_while_tracing_is_never_traced(backend):
    @tile.function
    def biased(values, bias, m):
        if bias is None:
            return values
        return values + bias[m]

    @tile.kernel
    def fill(out, bias, early: tile.Const[bool]):
        for m in tile.grid(tile.tiles(out.shape[0], 8)):
            out[m] = biased(m.index, bias, m)
        if early:
            return
        raise RuntimeError("traced past a return")

    out = blank((11,), np.int64)
    backend.run(fill, out, None, early=True)
    assert_holds(out, np.arange(11))


def test_a_tile_too_large_for_a_warpgroup_is_refused_with_its_size():
    @tile.kernel(warps=4)
    def huge(x):
        for m in tile.grid(tile.tiles(x.shape[0], 8)):
            x[m, 0:65536] += 1

    with pytest.raises(tile.Error, match="8x65536") as raised:
        huge.compile("f32[M,N]")
    assert raised.value.diagnostics[0].code == Code.LIMIT


SOURCE = """
import tiledsl as tile

@tile.kernel
def count(out):
    for m in tile.grid(tile.tiles(out.shape[0], 8)):
        out[m] = m.index
"""


def test_a_kernel_defined_by_exec_points_to_from_source(backend):
    out, namespace = blank((11,), np.int64), {}
    with pytest.raises(tile.Error, match=r"tile\.from_source"):
        exec(SOURCE, namespace)
        backend.run(namespace["count"], out)
    backend.run(tile.from_source(SOURCE), out)
    assert_holds(out, np.arange(11))
