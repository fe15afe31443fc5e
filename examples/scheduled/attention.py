"""Flash attention, warp-specialized by hand: a tile's softmax overlaps the dot with the previous tile's values."""

import math

import tiledsl as tile

BM = BN = 128
SLACK = 8.0
"""The row max moves only when a score passes it by this much, in base 2, so most tiles need no rescaling."""


def load(pipeline, source):
    tile.copy_async(source, pipeline.acquire().rows)
    pipeline.commit()


def scaling(row_max, scale):
    """Each row's factor and shift. A huge max cancels only if its product is exact, and no lesser score counts."""
    factor = tile.where(abs(row_max) < 2.0**28 / scale, scale, 1.0)
    return factor, tile.fma(row_max, factor, 0.0)  # a plain multiplication could fuse into a later subtraction


@tile.kernel
def attention(q, k, v, out, causal: tile.Const[bool] = False, replicas: tile.Const[int] = 1):
    """With `replicas=2`, the two warpgroups take turns to start their dots: FlashAttention-3's ping-pong."""
    B, H, S, D = q.shape
    assert v.shape == k.shape and k.shape[2] > 0 and (not causal or k.shape[2] == S)
    scale, height = math.log2(math.e) / math.sqrt(D), BM // replicas
    if causal:  # Uneven work: a dynamic tile scheduler, longest first, among a few heads that stay in L2.
        tile.traversal(band=8, reverse=(2,), resident=1, dynamic=True)
    else:
        tile.traversal(resident=1)
    qs = tile.pipeline(2, rows=((BM, D), q.dtype))
    ks = tile.pipeline(2, rows=((BN, D), k.dtype))
    vs = tile.pipeline(2, rows=((BN, D), v.dtype))

    def last_keys(m):
        """Only the last tile of keys needs a mask. It goes first, so that the loop over the others has none."""
        return tile.span(m.start if causal else (k.shape[2] - 1) // BN * BN, BN, k.shape[2])

    with tile.role("loader", warps=1):
        for b, h, m in tile.grid(B, H, tile.tiles(S, BM)):
            last = last_keys(m)
            load(ks, k.at[b, h, last, :])
            load(qs, q.at[b, h, m, :])
            for start in range(last.start, 0, -BN):
                load(ks, k.at[b, h, tile.span(start - BN, BN), :])
                load(vs, v.at[b, h, tile.span(start, BN), :])
            load(vs, v.at[b, h, :BN, :])

    with tile.role("math", warps=8 // replicas, replicas=replicas) as replica:
        staging, stored = tile.shared((height, D), out.dtype), tile.ready()
        for b, h, m in tile.grid(B, H, tile.tiles(S, BM)):
            last, rows = last_keys(m), tile.span(m.start + replica * height, height, S)
            queries = qs.wait().rows[tile.span(replica * height, height)]
            scores = tile.dot_async(queries, ks.wait().rows.T).result()
            ks.release()
            keep = last.index[None, :] <= rows.index[:, None] if causal else last.valid[None, :]
            scores = tile.where(keep, scores, -math.inf)
            row_max = tile.max(scores, axis=1, keepdims=True)
            factor, shift = scaling(row_max, scale)
            weights = tile.exp2(tile.fma(scores, factor, -shift))
            row_sum = tile.sum(weights, axis=1, keepdims=True)
            narrow, acc = weights.astype(v.dtype), tile.zeros((height, D), tile.float32)

            for _ in range(last.start, 0, -BN):
                keys = ks.wait().rows
                if replicas > 1:
                    tile.take_turn()
                next_scores = tile.dot_async(queries, keys.T)
                next_acc = tile.dot_async(narrow, vs.wait().rows, acc)
                if replicas > 1:
                    tile.pass_turn()
                scores = next_scores.result()
                ks.release()
                tile_max = tile.max(scores, axis=1, keepdims=True)
                new_max = tile.where(tile_max - row_max > SLACK / scale, tile_max, row_max)
                factor, shift = scaling(new_max, scale)
                weights = tile.exp2(tile.fma(scores, factor, -shift))
                rescale = tile.exp2(tile.fma(row_max, factor, 0.0) - shift)
                row_sum, row_max = row_sum * rescale + tile.sum(weights, axis=1, keepdims=True), new_max
                acc = next_acc.result()
                vs.release()
                narrow, acc = weights.astype(v.dtype), tile.multiply(acc, rescale, skip_ones=True)

            qs.release()
            acc = tile.dot_async(narrow, vs.wait().rows, acc).result()
            vs.release()
            stored.result()
            staging[...] = acc / row_sum
            stored = tile.copy_async(staging, out.at[b, h, rows, :])
        stored.result()
