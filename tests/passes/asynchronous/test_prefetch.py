"""Loops without dots load an iteration ahead, and give what they would have given."""

import numpy as np
import pytest

import tiledsl as tile
from tests.faults.views import assert_holds, blank, integers, place
from tiledsl.ir.text import parse_kernel


def loads(kernel, *arguments):
    """How many loads precede the loop, how many it makes for the next iteration, and how many for the same."""
    body = parse_kernel(kernel.compile(*arguments).scheduled_ir).body
    (loop,) = (op for op in body.walk() if op.name == "for")
    inside = [op for op in loop.regions[0].walk() if op.name == "load"]
    ahead = sum(op.result in loop.regions[0].yields for op in inside)
    return sum(op.name == "load" for op in body.walk()) - len(inside), ahead, len(inside) - ahead


@tile.kernel
def horner(x, weight, out, start, stop, step):
    for _ in tile.grid(1):
        total = tile.zeros((256,), tile.int32)
        for r in range(start, stop, step):
            total = total * 3 + x[r, 0:256] * weight[0:256]
        out[0:256] = total


@pytest.mark.parametrize(
    "bounds", [(0, 7, 1), (1, 7, 3), (6, -1, -1), (6, 0, -4), (2, 3, 1), (3, 3, 1), (5, 2, 1), (2, 5, -1), (-2, 9, 2)]
)
def test_any_range(backend, bounds):
    x, weight, out = place(integers((7, 256), np.int32)), place(integers((256,), np.int32)), blank((256,), np.int32)
    backend.run(horner, x, weight, out, *bounds)
    total = 0
    for r in range(*bounds):
        total = total * 3 + x[r] * weight if 0 <= r < 7 else total * 3
    assert_holds(out, total)
    assert loads(horner, x, weight, out, *bounds) == (2, 1, 0)


@tile.kernel
def masked(x, columns, out):
    for _ in tile.grid(1):
        places, total = columns[0:64], tile.zeros((64,), tile.int32)
        for r in range(x.shape[0]):
            kept = tile.load(x.at[r, 0:64], mask=tile.arange(64) % 3 != r % 3, fill=r.astype(tile.int32))
            total = total * 3 + kept - x[r, places + r]
        out[0:64] = total


@pytest.mark.parametrize("rows", [0, 1, 5])
def test_masks_fills_and_gathers_follow_the_iteration(backend, rows):
    x, out = place(integers((rows, 64), np.int32), "pitched"), blank((64,), np.int32)
    columns = place(np.arange(64, dtype=np.int32)[::-1])
    backend.run(masked, x, columns, out)
    total = 0
    for r, row in enumerate(x):
        total = total * 3 + np.where(np.arange(64) % 3 != r % 3, row, r) - np.pad(row, (0, rows))[columns + r]
    assert_holds(out, total)
    assert loads(masked, x, columns, out) == (3, 2, 0)


@tile.kernel
def running(x, y):
    for _ in tile.grid(1):
        for r in range(1, x.shape[0]):
            y[r, 0:64] = x[r - 1, 0:64] * 2 + 1


@pytest.mark.parametrize("in_place", [False, True])
def test_an_array_that_is_written_is_loaded_in_its_own_iteration(backend, in_place):
    x = place(integers((5, 64), np.int32))
    y = x if in_place else place(x)
    expected = y.copy()
    for r in range(1, 5):
        expected[r] = (expected if in_place else x)[r - 1] * 2 + 1
    backend.run(running, x, y)
    assert_holds(y, expected)
    assert loads(running, x, y) == ((0, 0, 1) if in_place else (1, 1, 0))


def test_a_place_that_the_loop_carries_is_not_guessed(backend):
    @tile.kernel
    def chase(links, x, out):
        for _ in tile.grid(1):
            row, total = links[0], tile.zeros((64,), tile.int32)
            for _ in range(links.shape[0]):
                total = total * 3 + x[row, 0:64]
                row = links[row] % 4
            out[0:64] = total

    links, x = place(np.array([2, 0, 3, 1], np.int32)), place(integers((4, 64), np.int32))
    backend.run(chase, links, x, out := blank((64,), np.int32))
    assert_holds(out, 27 * x[2] + 9 * x[3] + 3 * x[1] + x[0])
    assert loads(chase, links, x, out) == (1, 0, 2)


def test_only_what_the_registers_can_hold_is_loaded_ahead():
    @tile.kernel(warps=4)
    def scaled(x, factors, y):
        for _ in tile.grid(1):
            for r in range(x.shape[0]):
                y[r, :] = x[r, :] * factors[r]

    assert loads(scaled, "f32[R,1024]", "f32[R]", "f32[R,1024]") == (2, 2, 0)
    assert loads(scaled, "f32[R,8192]", "f32[R]", "f32[R,8192]") == (1, 1, 1)
