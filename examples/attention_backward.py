"""Flash attention's backward pass, over arrays of shape (batch, heads, sequence, head dim).

    forward(q, k, v, out, lse)
    preprocess(out, d_out, delta, dq_sum)
    backward(q, k, v, d_out, lse, delta, dq_sum, dk, dv)
    postprocess(dq_sum, dq)
    redo_large(q, k, v, d_out, lse, dq, dk, dv)

`lse` and `delta` hold a float32 for each query, and `dq_sum` is a float32 array shaped like `q`.
"""

import math

import tiledsl as tile


@tile.kernel
def forward(q, k, v, out, lse, causal: tile.Const[bool] = False, BM: tile.Const[int] = 128, BN: tile.Const[int] = 128):
    """`attention.py`, which also saves each row's log-sum-exp, in base 2, from which `backward` rebuilds weights."""
    B, H, S, D = q.shape
    assert v.shape == k.shape and (not causal or k.shape[2] == S)
    scale = math.log2(math.e) / math.sqrt(D)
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
            factor = tile.where(abs(new_max) < 2.0**28 / scale, scale, 1.0)
            shift = tile.fma(new_max, factor, 0.0)
            weights = tile.exp2(tile.fma(scores, factor, -shift))
            rescale = tile.exp2(tile.fma(row_max, factor, 0.0) - shift)
            row_sum = row_sum * rescale + tile.sum(weights, axis=1, keepdims=True)
            acc = acc * rescale + weights.astype(v.dtype) @ v[b, h, n, :]
            row_max = new_max
        out[b, h, m, :] = acc / row_sum
        lse[b, h, m] = (tile.fma(row_max, scale, 0.0) + tile.log2(row_sum)).reshape(BM)


@tile.kernel
def preprocess(out, d_out, delta, dq_sum, BM: tile.Const[int] = 32):
    """Take the dot product of each row of `out` with its gradient, and clear `dq_sum`."""
    B, H, S, _ = out.shape
    assert d_out.shape == out.shape and dq_sum.shape == out.shape and delta.shape == (B, H, S)
    for b, h, m in tile.grid(B, H, tile.tiles(S, BM)):
        delta[b, h, m] = tile.sum(out[b, h, m, :].astype(tile.float32) * d_out[b, h, m, :], axis=1)
        dq_sum[b, h, m, :] = 0.0


@tile.kernel
def backward(
    q,
    k,
    v,
    d_out,
    lse,
    delta,
    dq_sum,
    dk,
    dv,
    causal: tile.Const[bool] = False,
    BM: tile.Const[int] = 64,
    BN: tile.Const[int] = 128,
):
    """A grid iteration owns a tile of keys with its `dk` and `dv`, and adds to `dq_sum` atomically."""
    B, H, S, D = q.shape
    assert v.shape == k.shape and d_out.shape == q.shape and (not causal or k.shape[2] == S)
    scale = math.log2(math.e) / math.sqrt(D)
    for b, h, n in tile.grid(B, H, tile.tiles(k.shape[2], BN)):
        keys, values = k[b, h, n, :], v[b, h, n, :]
        d_keys = tile.zeros((BN, D), tile.float32)
        d_values = tile.zeros((BN, D), tile.float32)
        # Queries past the end need no mask: their gradients read as zero, so they add nothing.
        for m in tile.tiles(n.start if causal else 0, S, BM):
            queries, upstream = q[b, h, m, :], d_out[b, h, m, :]
            keep = n.index[None, :] <= m.index[:, None] if causal else n.valid[None, :]
            scores = queries @ keys.T
            weights = tile.where(keep, tile.exp2(scores * scale - lse[b, h, m][:, None]), 0.0)
            d_weights = upstream @ values.T
            d_scores = (weights * (d_weights - delta[b, h, m][:, None])).astype(q.dtype)
            d_values += weights.astype(q.dtype).T @ upstream
            tile.atomic_add(dq_sum.at[b, h, m, :], d_scores @ keys)
            d_keys += d_scores.T @ queries
        dk[b, h, n, :] = d_keys * (1 / math.sqrt(D))
        dv[b, h, n, :] = d_values


@tile.kernel
def postprocess(dq_sum, dq, BM: tile.Const[int] = 32):
    """Scale the sums, and round them to the type of `dq`."""
    B, H, S, D = dq.shape
    assert dq_sum.shape == dq.shape
    for b, h, m in tile.grid(B, H, tile.tiles(S, BM)):
        dq[b, h, m, :] = dq_sum[b, h, m, :] * (1 / math.sqrt(D))


@tile.kernel(overlap=False)
def redo_large(q, k, v, d_out, lse, dq, dk, dv, causal: tile.Const[bool] = False, BT: tile.Const[int] = 64):
    """Replace the gradients of the few heads, if any, whose scores are too large for `backward`.

    Beside a large row max, `lse` loses the logarithm of the row's sum, and large keys magnify the rounding of `out` in
    `delta`. So this finds each row's max, sum and `delta` from the very scores that it then weighs.
    """
    B, H, S, D = q.shape
    assert v.shape == k.shape and d_out.shape == q.shape and (not causal or k.shape[2] == S)
    scale = math.log2(math.e) / math.sqrt(D)
    stats = tile.scratch((3, B, H, S), tile.float32)

    def dots(b, h, m, n):
        keep = n.index[None, :] <= m.index[:, None] if causal else n.valid[None, :]
        scores = tile.where(keep & m.valid[:, None], q[b, h, m, :] @ k[b, h, n, :].T, -math.inf)
        return scores, d_out[b, h, m, :] @ v[b, h, n, :].T

    for b, h in tile.grid(B, H):
        is_large = tile.zeros(4096, tile.bool_)
        for m in tile.tiles(S, 4096):
            is_large = is_large | (m.valid & (abs(lse[b, h, m]) > 256))
        if not is_large.any():
            continue
        for m in tile.tiles(S, BT):
            row_max = tile.full((BT, 1), tile.finfo(tile.float32).min)
            row_sum = delta = tile.zeros((BT, 1))
            for n in tile.tiles(m.stop if causal else k.shape[2], BT):
                scores, d_weights = dots(b, h, m, n)
                old_max, row_max = row_max, tile.maximum(row_max, tile.max(scores, axis=1, keepdims=True))
                weights, rescale = tile.exp2((scores - row_max) * scale), tile.exp2((old_max - row_max) * scale)
                row_sum = row_sum * rescale + tile.sum(weights, axis=1, keepdims=True)
                delta = delta * rescale + tile.sum(weights * d_weights, axis=1, keepdims=True)
            inv_sum, delta, d_queries = 1 / row_sum, delta / row_sum, tile.zeros((BT, D))
            stats[0, b, h, m], stats[1, b, h, m], stats[2, b, h, m] = row_max[:, 0], inv_sum[:, 0], delta[:, 0]
            for n in tile.tiles(m.stop if causal else k.shape[2], BT):
                scores, d_weights = dots(b, h, m, n)
                d_scores = tile.exp2((scores - row_max) * scale) * inv_sum * (d_weights - delta)
                # In two parts, since a row sums to zero, and must cancel what the keys have in common.
                high, keys = d_scores.astype(q.dtype), k[b, h, n, :]
                d_queries += high @ keys
                d_queries += (d_scores - high).astype(q.dtype) @ keys
            dq[b, h, m, :] = d_queries * (1 / math.sqrt(D))
        for n in tile.tiles(k.shape[2], BT):
            d_keys, d_values = tile.zeros((BT, D)), tile.zeros((BT, D))
            for m in tile.tiles(n.start if causal else 0, S, BT):
                scores, d_weights = dots(b, h, m, n)
                weights = tile.exp2((scores - stats[0, b, h, m][:, None]) * scale) * stats[1, b, h, m][:, None]
                d_scores = weights * (d_weights - stats[2, b, h, m][:, None])
                d_values += weights.astype(q.dtype).T @ d_out[b, h, m, :]
                d_keys += d_scores.astype(q.dtype).T @ q[b, h, m, :]
            dk[b, h, n, :], dv[b, h, n, :] = d_keys * (1 / math.sqrt(D)), d_values
