"""How many blocks share an SM, and how many share a grid."""

import numpy as np

import tiledsl as tile
from tiledsl.compiler import Compilation


@tile.kernel
def decayed(a, b, decay, out, IS_GEMM: tile.Const[bool] = False):
    for m in tile.grid(tile.tiles(a.shape[0], 64)):
        acc = tile.zeros((64, 64))
        for k in tile.tiles(a.shape[1], 64):
            acc += (a[m, k] if IS_GEMM else (a[m, k] * tile.exp(decay[k])).astype(a.dtype)) @ b[k, :64]
        out[m, :64] = acc


DECAYED = "f16[M,K]", "f16[K,64]", "f32[K]", "f16[M,64]"


def test_small_dots_among_arithmetic_get_three_blocks_on_an_sm():
    assert decayed.compile(*DECAYED).plan.traversal.resident == 3
    assert decayed.compile(*DECAYED, IS_GEMM=True).plan.traversal.resident < 3


def test_a_spill_gives_up_a_block(monkeypatch):
    monkeypatch.setattr(Compilation, "slowdown", property(lambda self: 3 if self.plan.traversal.resident == 3 else 1))
    assert tile.kernel(decayed._source.function).compile(*DECAYED).plan.traversal.resident < 3


def test_three_blocks_on_an_sm_give_the_result(backend):
    a, b = (np.random.default_rng(0).integers(-2, 3, shape).astype(np.float16) for shape in [(900, 136), (136, 64)])
    out = np.zeros((900, 64), np.float16)
    backend.run(decayed, a, b, np.zeros(136, np.float32), out)
    np.testing.assert_array_equal(out, a.astype(np.float32) @ b)


@tile.kernel
def copy(x, ids, y, SIZE: tile.Const, FORM: tile.Const = "plain"):
    for m in tile.grid(y.shape[0]):
        while FORM == "spin" and tile.atomic_add(ids.at[0], 0, order="acquire") < 0:
            pass
        y[m, :SIZE] = x[ids[m] if FORM == "gather" else m, :SIZE]


def most_blocks(kernel, *constants):
    return kernel.compile("f32[M,N]", "i32[M]", "f32[M,N]", *constants)._description.launches[0].resident


def test_short_iterations_and_gathers_share_a_few_waves_of_blocks():
    assert most_blocks(copy, 64) == 128 and most_blocks(copy, 4096, "gather") > 0
    assert most_blocks(copy, 4096) == most_blocks(copy, 64, "spin") == 0
    assert most_blocks(copy.with_options(persistent=False), 64) == 0


def test_every_iteration_runs_when_blocks_take_several(backend):
    rows = 40_000 if backend.name == "gpu" else 300
    x, ids = np.random.default_rng(0).random((rows, 8), np.float32), np.arange(rows, dtype=np.int32)[::-1].copy()
    backend.run(copy, x, ids, y := np.zeros_like(x), 8, "gather")
    np.testing.assert_array_equal(y, x[::-1])
