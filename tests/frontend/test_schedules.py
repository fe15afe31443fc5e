import numpy as np

import tiledsl as tile
from tests.frontend.described import array, ops, traced
from tiledsl.ir.nodes import carried
from tiledsl.ir.text import parse_kernel, print_kernel
from tiledsl.sim.interpreter import run


def matmul(a, b, c, BM=64, BN=64, BK=32):
    (M, K), N = a.shape, b.shape[0]
    ab = tile.pipeline(3, key=((BM, BK), a.dtype), value=((BN, BK), b.dtype))
    with tile.role("loader", warps=1):
        for m, n in tile.grid(tile.tiles(M, BM), tile.tiles(N, BN)):
            for k in tile.tiles(K, BK):
                slot = ab.acquire()
                tile.copy_async(a.at[m, k], slot.key)
                tile.copy_async(b, (n, k), slot.value)
                ab.commit()
    with tile.role("math", warps=4):
        staging, stored = tile.shared((BM, BN), c.dtype), tile.ready()
        for m, n in tile.grid(tile.tiles(M, BM), tile.tiles(N, BN)):
            acc = tile.ready(tile.zeros((BM, BN), tile.float32))
            for _ in tile.tiles(K, BK):
                slot = ab.wait()
                acc = tile.dot_async(slot.key[:, :16], slot.value[:, :16].T, acc)
                acc = tile.dot_async(slot.key[:, 16:][...], slot.value.T[16:], acc)
                acc.retire()
                ab.release()
            stored.result()
            staging[:32], staging[32:] = tile.split(acc.result(), 2)
            stored = tile.copy_async(staging, c.at[m, n])
        stored.result()


def scheduled():
    a, b = array("M", "K", dtype=tile.float16), array("N", "K", dtype=tile.float16)
    return traced(matmul, a=a, b=b, c=array("M", "N"), BM=64, BN=64, BK=32).kernel


def test_an_explicit_schedule_computes_the_matmul():
    a, b = (np.random.default_rng(n).integers(-3, 4, (70 + n, 200)).astype(np.float16) for n in range(2))
    c = np.zeros((70, 71), np.float32)
    run(scheduled(), {"a": a, "b": b, "c": c})
    np.testing.assert_array_equal(c, np.float32(a) @ np.float32(b).T)


def test_an_explicit_schedule_keeps_its_names_and_parses_back():
    kernel = scheduled()
    assert ops(kernel, "pipeline")[0].attrs["name"] == "ab"
    assert [[str(value.type) for value in carried(grid)] for grid in ops(kernel, "grid")] == [[], ["token"]]
    text = print_kernel(kernel)
    assert print_kernel(parse_kernel(text, "matmul.tile")) == text
