"""A kernel's shapes as functions of its tile sizes."""

import tiledsl as tile
from tiledsl.ir.text import parse_kernel
from tiledsl.passes.scheduler.autotile import Family
from tiledsl.targets.hopper import SM_90


@tile.kernel
def gram(x, out, BM: tile.Const, BN: tile.Const):
    for m, n in tile.grid(tile.tiles(x.shape[0], BM), tile.tiles(x.shape[0], BN)):
        out[m, n] = x[m, :64] @ x[n, :64].T


def test_sizes_that_tile_one_length_vary_apart():
    def trace(sizes):
        return parse_kernel(gram.trace("bf16[M,K]", "f32[M,M]", **sizes))

    base = {"BM": 128, "BN": 128}
    assert Family(trace(base), SM_90, base, trace).free == ["BM", "BN"]
