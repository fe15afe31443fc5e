"""`c = a @ b` for 16-bit floats, warp-specialized by hand in two ways: cooperative and ping-pong."""

import tiledsl as tile

BM, BK, PIECE = 128, 64, 64


def store_in_pieces(result, c, m, n, staging, stores):
    """The epilogue: store a tile by TMA through two small buffers, leaving the other shared memory to the pipeline.

    `stores` are the copies that last read each buffer; so is what this returns.
    """
    older, newer = stores
    for number, piece in enumerate(tile.split(result.astype(c.dtype), n.size // PIECE, axis=1)):
        buffer, columns = staging[number % 2], tile.span(n.start + number * PIECE, PIECE, c.shape[1])
        older.result()
        buffer[...] = piece
        older, newer = newer, tile.copy_async(buffer, c.at[m, columns])
    return older, newer


@tile.function
def main_loop(ab, K):
    """Start a dot for each step of `k`, and give the last one, whose slot is still held."""
    slot = ab.wait()
    acc = tile.dot_async(slot.a, slot.b)
    for _ in tile.tiles(BK, K, BK):
        slot = ab.wait()
        # This dot is queued before the last is waited for, so the tensor cores never run dry.
        previous, acc = acc, tile.dot_async(slot.a, slot.b, acc)
        previous.retire()
        ab.release()
    return acc


@tile.kernel
def matmul(a, b, c, cluster: tile.Const[int] = 1):
    """Two warpgroups share each tile of `c`. The blocks of a cluster work on the same columns, so `b` is multicast."""
    (M, K), N, BN = a.shape, b.shape[1], 256
    assert K > 0 and b.shape[0] == K and c.shape == (M, N)
    tile.traversal(band=16, resident=1, cluster=cluster)
    ab = tile.pipeline(4, a=((BM, BK), a.dtype), b=((BK, BN), b.dtype))

    with tile.role("loader", warps=1):
        for m, n in tile.grid(tile.tiles(M, BM), tile.tiles(N, BN)):
            for k in tile.tiles(K, BK):
                slot = ab.acquire()
                tile.copy_async(a.at[m, k], slot.a)
                tile.copy_async(b.at[k, n], slot.b, multicast=True)
                ab.commit()

    with tile.role("math", warps=8):
        staging, stores = [tile.shared((BM, PIECE), c.dtype) for _ in range(2)], (tile.ready(), tile.ready())
        for m, n in tile.grid(tile.tiles(M, BM), tile.tiles(N, BN)):
            result = main_loop(ab, K).result()
            ab.release()
            stores = store_in_pieces(result, c, m, n, staging, stores)
        for store in stores:
            store.result()


@tile.kernel
def ping_pong(a, b, c):
    """Each warpgroup has a tile of its own, and stores it while the other has its turn on the tensor cores."""
    (M, K), N, BN = a.shape, b.shape[1], 128
    assert K > 0 and b.shape[0] == K and c.shape == (M, N)
    tile.traversal(band=16, resident=1)
    ab = tile.pipeline(5, a=((BM, BK), a.dtype), b=((BK, BN), b.dtype))
    steps = tile.cdiv(K, BK)

    with tile.role("loader", warps=1):
        for m, pair in tile.grid(tile.tiles(M, BM), tile.tiles(N, 2 * BN)):
            for replica in range(2):
                n = tile.span(pair.start + replica * BN, BN, N)
                for k in tile.tiles(K, BK):
                    slot = ab.acquire()
                    tile.copy_async(a.at[m, k], slot.a)
                    tile.copy_async(b.at[k, n], slot.b)
                    ab.commit()

    with tile.role("math", warps=4, replicas=2) as replica:
        staging, stores = [tile.shared((BM, PIECE), c.dtype) for _ in range(2)], (tile.ready(), tile.ready())
        ab.skip(replica * steps)
        for m, pair in tile.grid(tile.tiles(M, BM), tile.tiles(N, 2 * BN)):
            tile.take_turn()
            acc = main_loop(ab, K)
            tile.pass_turn()
            result = acc.result()
            ab.release()
            ab.skip(steps)
            stores = store_in_pieces(result, c, m, tile.span(pair.start + replica * BN, BN, N), staging, stores)
        for store in stores:
            store.result()
