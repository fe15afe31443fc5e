"""The warps of a kernel without dots."""

import numpy as np
import pytest

import tiledsl as tile


@tile.kernel
def eliminate(matrices):
    for b in tile.grid(matrices.shape[0]):
        a = matrices[b]
        for j in range(8):
            a -= a[:, j][:, None] * a[j][None, :]
        matrices[b] = a


def test_a_tile_whose_elements_keep_changing_threads_gets_one_warp():
    compiled = eliminate.compile("f32[B,32,32]")
    assert compiled.plan.structure.warps == 1 and "bar.sync" not in compiled.ptx
    assert eliminate.with_options(warps=4).compile("f32[B,32,32]").plan.structure.warps == 4


@tile.kernel
def center(x, y, TWICE: tile.Const[bool]):
    for m in tile.grid(x.shape[0]):
        total = 0.0
        for n in tile.tiles(x.shape[1], 4096) if TWICE else ():
            total += x[m, n].sum()
        for n in tile.tiles(x.shape[1], 4096):
            y[m, n] = x[m, n] - total


def test_rows_that_are_read_twice_get_larger_blocks():
    once, twice = (center.compile("bf16[M,N]", "bf16[M,N]", TWICE=flag).plan.structure.warps for flag in (False, True))
    assert (once, twice) == (4, 16)


@tile.kernel
def waves(x, y):
    for n in tile.grid(tile.tiles(x.shape[0], 512)):
        y[n] = sum(z * tile.exp(x[n] * z) for i in (0, 1) for z in tile.random.normal4(i, n.index))


def test_arithmetic_that_takes_many_registers_is_shared_among_more_warps():
    assert waves.with_options(warps=2).compile("f32[N]", "f32[N]").resources.registers > 96
    assert waves.compile("f32[N]", "f32[N]").resources.registers <= 72


def test_a_scan_takes_scratch_only_for_the_totals_that_its_warps_exchange():
    @tile.kernel
    def running(x, y):
        for m in tile.grid(x.shape[0]):
            y[m, :] = tile.cumsum(x[m, :])

    assert running.with_options(warps=4).compile("f32[M,1024]", "f32[M,1024]").resources.shared_bytes <= 1024


@tile.kernel
def diffuse(x, y):
    for b in tile.grid(x.shape[0]):
        state = tile.zeros(256)
        for t in range(x.shape[1]):
            state = tile.tanh(tile.roll(state, 1) + x[b, t, :])
        y[b, :] = state


def test_only_a_few_long_iterations_get_more_warps():
    def warps(batch, steps, kernel=diffuse):
        x = np.broadcast_to(np.zeros(256, np.float32), (batch, steps, 256))
        return kernel.compile(x, np.zeros((batch, 256), np.float32)).plan.structure.warps

    assert warps(100, 4000) > warps(20_000, 4000) == warps(100, 4)
    assert warps(100, 4000, diffuse.with_options(warps=1)) == 1


@tile.kernel
def attract(points, pairs, out, GATHERS: tile.Const[bool]):
    for i in tile.grid(tile.tiles(points.shape[0], 256)):
        own = points[i, :]
        total = tile.zeros_like(own)
        for k in range(pairs.shape[0]):
            d = own - points[pairs[k, i] if GATHERS else i.index + k, :]
            total += d / (d * d).sum(axis=1, keepdims=True)
        out[i, :] = total


def test_a_loop_of_gathers_wants_more_warps_on_an_sm():
    def warps(count, gathers):
        points, pairs = np.zeros((count, 3), np.float32), np.broadcast_to(np.zeros(count, np.int32), (80, count))
        return attract.compile(points, pairs, points.copy(), gathers).plan.structure.warps

    assert warps(300_000, True) > warps(3_000_000, True)
    assert warps(300_000, False) == warps(3_000_000, False)


@tile.kernel
def count_up(x, y, start, stop):
    for m in tile.grid(tile.tiles(x.shape[0], 32)):
        total = tile.zeros(32)
        for n in tile.tiles(start, min(stop, x.shape[0]), 32):
            total += x[n]
        y[m] = total


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("start", [-(2**63), 2**63 - 1])
def test_scalars_of_any_size_can_be_weighed(start):
    x = np.zeros(100, np.float32)
    assert count_up.compile(x, x.copy(), start, 2**63 - 1).predict().seconds > 0
