"""`c = a @ b` for Blackwell, warp-specialized by hand around tensor memory. It has run only in the emulator."""

import tiledsl as tile

BM, BN, BK = 128, 256, 64


@tile.kernel
def matmul(a, b, c, pair: tile.Const[bool] = False):
    """One tile's epilogue overlaps the next tile's dots. The blocks of a `pair` each load half of `b`."""
    (M, K), N = a.shape, b.shape[1]
    assert K > 0 and b.shape[0] == K and c.shape == (M, N)
    tile.traversal(band=16, resident=1, cluster=1 + pair, pair=pair)
    ab = tile.pipeline(6 if pair else 4, a=((BM, BK), a.dtype), b=((BK, BN), b.dtype))
    sums = tile.pipeline(2, c=((BM, BN), tile.float32, "tensor"))

    with tile.role("loader", warps=1):
        for m, n in tile.grid(tile.tiles(M, BM), tile.tiles(N, BN)):
            for k in tile.tiles(K, BK):
                slot = ab.acquire()
                tile.copy_async(a.at[m, k], slot.a)
                tile.copy_async(b.at[k, n], slot.b, multicast=pair)
                ab.commit()

    with tile.role("issuer", warps=1):
        for _ in tile.grid(tile.tiles(M, BM), tile.tiles(N, BN)):
            acc = sums.acquire()
            for k in tile.tiles(K, BK):
                slot = ab.wait()
                tile.dot_into(slot.a, slot.b, acc.c, accumulate=k.start > 0)
                ab.release()  # takes effect once the dot has finished
            sums.commit()

    with tile.role("epilogue", warps=4):
        for m, n in tile.grid(tile.tiles(M, BM), tile.tiles(N, BN)):
            acc = sums.wait()
            for piece in range(BN // 64):
                c[m, tile.span(n.start + 64 * piece, 64, N)] = acc.c[:, tile.span(64 * piece, 64)][...]
            sums.release()
