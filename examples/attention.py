"""Flash attention, with an online softmax, over arrays of shape (batch, heads, sequence, head dim)."""

import math

import tiledsl as tile


@tile.kernel
def attention(q, k, v, out, causal: tile.Const[bool] = False, BM: tile.Const[int] = 128, BN: tile.Const[int] = 128):
    B, H, S, D = q.shape
    assert v.shape == k.shape and (not causal or k.shape[2] == S)
    scale = math.log2(math.e) / math.sqrt(D)  # D is needed as a constant, so the kernel specializes on it
    for b, h, m in tile.grid(B, H, tile.tiles(S, BM)):
        queries = q[b, h, m, :]
        row_max = tile.full((BM, 1), -math.inf, tile.float32)
        row_sum = tile.zeros((BM, 1), tile.float32)
        acc = tile.zeros((BM, D), tile.float32)
        for n in tile.tiles(m.stop if causal else k.shape[2], BN):
            keep = n.valid[None, :]
            if causal:
                keep = keep & (n.index[None, :] <= m.index[:, None])
            scores = tile.where(keep, queries @ k[b, h, n, :].T, -math.inf)
            new_max = tile.maximum(row_max, tile.max(scores, axis=1, keepdims=True))
            # A huge row max cancels only if it is scaled exactly. No lesser score counts then, whatever the factor.
            factor = tile.where(abs(new_max) < 2.0**28 / scale, scale, 1.0)
            shift = tile.fma(new_max, factor, 0.0)  # a plain multiplication could fuse into the subtraction below
            weights = tile.exp2(tile.fma(scores, factor, -shift))
            rescale = tile.exp2(tile.fma(row_max, factor, 0.0) - shift)
            row_sum = row_sum * rescale + tile.sum(weights, axis=1, keepdims=True)
            acc = acc * rescale + weights.astype(v.dtype) @ v[b, h, n, :]
            row_max = new_max
        out[b, h, m, :] = acc / row_sum
