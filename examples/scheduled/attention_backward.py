"""The main kernel of `examples/attention_backward.py`, warp-specialized by hand. It runs among that file's others.

Scores are computed transposed, a row for each key. The weights and their gradients are then left operands of the
dots for `dv` and `dk`, and stay in registers. Only the dot for `dq` sums over both warpgroups' keys, so only its
operand goes through shared memory.
"""

import math

import tiledsl as tile

BM, BN = 64, 128


@tile.kernel
def backward(q, k, v, d_out, lse, delta, dq_sum, dk, dv, causal: tile.Const[bool] = False):
    B, H, S, D = q.shape
    assert v.shape == k.shape and d_out.shape == q.shape and (not causal or k.shape[2] == S)
    scale = math.log2(math.e) / math.sqrt(D)
    tile.traversal()
    owned = tile.pipeline(1, keys=((BN, D), k.dtype), values=((BN, D), v.dtype))
    inputs = tile.pipeline(2, rows=((BM, D), q.dtype), sums=((BM,), tile.float32))
    upstream = tile.pipeline(2, rows=((BM, D), d_out.dtype), sums=((BM,), tile.float32))
    exchange = tile.pipeline(2, d_scores=((BN, BM), q.dtype))

    with tile.role("loader", warps=1):
        for b, h, n in tile.grid(B, H, tile.tiles(k.shape[2], BN)):
            slot = owned.acquire()
            tile.copy_async(k.at[b, h, n, :], slot.keys)
            tile.copy_async(v.at[b, h, n, :], slot.values)
            owned.commit()
            for m in tile.tiles(n.start if causal else 0, S, BM):
                for pipeline, rows, sums in (inputs, q, lse), (upstream, d_out, delta):
                    slot = pipeline.acquire()
                    tile.copy_async(rows.at[b, h, m, :], slot.rows)
                    tile.copy_async(sums.at[b, h, m], slot.sums)
                    pipeline.commit()

    with tile.role("math", warps=8):
        dq_staging, added = tile.shared((BM, D), tile.float32), tile.ready()
        staging = tile.shared((BN, D), dk.dtype)
        for b, h, n in tile.grid(B, H, tile.tiles(k.shape[2], BN)):
            mine = owned.wait()
            d_keys = d_values = tile.zeros((BN, D), tile.float32)
            for m in tile.tiles(n.start if causal else 0, S, BM):
                queries = inputs.wait()
                scores = tile.dot_async(mine.keys, queries.rows.T)
                gradient = upstream.wait()
                d_weights = tile.dot_async(mine.values, gradient.rows.T)

                keep = n.index[:, None] <= m.index[None, :] if causal else n.valid[:, None]
                shift = queries.sums[...][None, :]
                weights = tile.where(keep, tile.exp2(scores.result() * scale - shift), 0.0)
                shift = gradient.sums[...][None, :]
                d_scores = (weights * (d_weights.result() - shift)).astype(q.dtype)
                exchange.acquire().d_scores[...] = d_scores
                exchange.commit()

                next_values = tile.dot_async(weights.astype(q.dtype), gradient.rows, d_values)
                d_queries = tile.dot_async(exchange.wait().d_scores.T, mine.keys)
                d_values = next_values.result()
                upstream.release()

                # The dot for `dk` goes last, to keep the tensor cores busy while `d_queries` is sent out.
                next_keys = tile.dot_async(d_scores, queries.rows, d_keys)
                added.result()
                dq_staging[...] = d_queries.result()
                exchange.release()
                added = tile.copy_async(dq_staging, dq_sum.at[b, h, m, :], add=True)
                d_keys = next_keys.result()
                inputs.release()

            owned.release()
            for result, target in (d_values, dv), (d_keys * (1 / math.sqrt(D)), dk):
                staging[...] = result
                tile.copy_async(staging, target.at[b, h, n, :]).result()
        added.result()
