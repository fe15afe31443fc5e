"""Matrix multiplication, `c = a @ b`, for any sizes and strides."""

import tiledsl as tile


@tile.kernel
def matmul(a, b, c, BM: tile.Const = tile.auto, BN: tile.Const = tile.auto, BK: tile.Const = tile.auto):
    (M, K), N = a.shape, b.shape[1]
    assert b.shape[0] == K and c.shape == (M, N)
    for m, n in tile.grid(tile.tiles(M, BM), tile.tiles(N, BN)):
        acc = tile.zeros((BM, BN), tile.float32)
        for k in tile.tiles(K, BK):
            acc += a[m, k] @ b[k, n]
        c[m, n] = acc
