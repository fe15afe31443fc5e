"""Variations on attention. Each changes which keys a query sees, or its scores; the online softmax is shared.

Arrays have the shape (batch, heads, sequence, head dim), and all kernels but the last are causal.
"""

import math
from typing import NamedTuple

import tiledsl as tile

LOG2_E = math.log2(math.e)
SLACK = 8.0
"""The row max moves only when a score passes it by this much, in base 2, so most tiles need no rescaling."""


class Softmax(NamedTuple):
    """The online softmax of a tile of queries. `row_max` may lag the true maximum by up to `SLACK`."""

    row_max: object
    row_sum: object
    acc: object

    @staticmethod
    def start(rows, head_dim):
        # The row max is finite, since a row's first tile may hold none of its keys, and `-inf - -inf` is NaN.
        row_max = tile.full((rows, 1), tile.finfo(tile.float32).min, tile.float32)
        return Softmax(row_max, tile.zeros((rows, 1), tile.float32), tile.zeros((rows, head_dim), tile.float32))

    def add(self, scores, scale, keep, values):
        """Take in `values` with the weights `2 ** (scores * scale)`, where `keep` holds."""
        scores = tile.where(keep, scores, -math.inf)
        tile_max = tile.max(scores, axis=1, keepdims=True)
        row_max = tile.where(tile_max >= self.row_max + SLACK / scale, tile_max, self.row_max)
        # A huge row max cancels only if it is scaled exactly. No lesser score counts then, whatever the factor.
        factor = tile.where(abs(row_max) < 2.0**28 / scale, scale, 1.0)
        shift = tile.fma(row_max, factor, 0.0)  # a plain multiplication could fuse into the subtraction below
        weights = tile.exp2(tile.fma(scores, factor, -shift))
        rescale = tile.exp2(tile.fma(self.row_max, factor, 0.0) - shift)
        row_sum = self.row_sum * rescale + tile.sum(weights, axis=1, keepdims=True)
        return Softmax(row_max, row_sum, self.acc * rescale + weights.astype(values.dtype) @ values)

    def result(self):
        return self.acc / self.row_sum


def causal_mask(n, m):
    """The causal mask of keys `n` for queries `m`."""
    return n.index[None, :] <= m.index[:, None]


@tile.kernel
def sliding_window(q, k, v, out, window: tile.Const[int] = 1024, BM: tile.Const[int] = 128, BN: tile.Const[int] = 128):
    """Each query sees the last `window` keys, its own among them."""
    B, H, S, D = q.shape
    assert k.shape == q.shape and v.shape == q.shape
    for b, h, m in tile.grid(B, H, tile.tiles(S, BM)):
        queries, softmax = q[b, h, m, :], Softmax.start(BM, D)
        for n in tile.tiles(max(m.start - window + 1, 0) // BN * BN, m.stop, BN):
            keep = causal_mask(n, m) & (n.index[None, :] > m.index[:, None] - window)
            softmax = softmax.add(queries @ k[b, h, n, :].T, LOG2_E / math.sqrt(D), keep, v[b, h, n, :])
        out[b, h, m, :] = softmax.result()


@tile.kernel
def soft_capped(q, k, v, out, cap: tile.Const[float] = 50.0, BM: tile.Const[int] = 128, BN: tile.Const[int] = 128):
    """A score `s` becomes `cap * tanh(s / cap)`. Beside `exp2`, the tanh doubles the special-function unit's work."""
    B, H, S, D = q.shape
    assert k.shape == q.shape and v.shape == q.shape
    for b, h, m in tile.grid(B, H, tile.tiles(S, BM)):
        queries, softmax = q[b, h, m, :], Softmax.start(BM, D)
        for n in tile.tiles(m.stop, BN):
            scores = tile.tanh(queries @ k[b, h, n, :].T * (1 / math.sqrt(D) / cap), approx=True)
            scores, scale = (scores, LOG2_E * cap) if 0 < cap < 2**24 else (scores * cap, LOG2_E)
            softmax = softmax.add(scores, scale, causal_mask(n, m), v[b, h, n, :])
        out[b, h, m, :] = softmax.result()


@tile.kernel
def grouped_query(q, k, v, out, BM: tile.Const[int] = 128, BN: tile.Const[int] = 128):
    """`k` and `v` have fewer heads than `q`, and each serves a group of neighbouring heads."""
    B, H, S, D = q.shape
    assert v.shape == k.shape and k.shape[2] == S and H % k.shape[1] == 0
    for b, h, m in tile.grid(B, H, tile.tiles(S, BM)):
        queries, softmax = q[b, h, m, :], Softmax.start(BM, D)
        g = h // (H // k.shape[1])
        for n in tile.tiles(m.stop, BN):
            softmax = softmax.add(queries @ k[b, g, n, :].T, LOG2_E / math.sqrt(D), causal_mask(n, m), v[b, g, n, :])
        out[b, h, m, :] = softmax.result()


@tile.kernel
def variable_length(q, k, v, offsets, longest, out, BM: tile.Const[int] = 128, BN: tile.Const[int] = 128):
    """Arrays are (tokens, heads, head dim). Sequence `b` is `offsets[b] : offsets[b + 1]`, up to `longest` long."""
    _, H, D = q.shape
    assert k.shape == q.shape and v.shape == q.shape
    for b, h, m in tile.grid(offsets.shape[0] - 1, H, tile.tiles(longest, BM)):
        qs, ks, vs, outs = (x.window(offsets[b], offsets[b + 1]) for x in (q, k, v, out))
        queries, softmax = qs[m, h, :], Softmax.start(BM, D)
        for n in tile.tiles(m.stop if m.start < qs.shape[0] else 0, BN):
            softmax = softmax.add(queries @ ks[n, h, :].T, LOG2_E / math.sqrt(D), causal_mask(n, m), vs[n, h, :])
        outs[m, h, :] = softmax.result()


@tile.kernel
def any_tiles(
    q,
    k,
    v,
    out,
    causal: tile.Const[bool] = False,
    BM: tile.Const[int] = tile.choice(128, 64, 192),
    BN: tile.Const[int] = tile.choice(128, 64, 176, 192),
):
    """Plain attention, with the sizes of its tiles left to the compiler."""
    B, H, S, D = q.shape
    assert v.shape == k.shape and (not causal or k.shape[2] == S)
    for b, h, m in tile.grid(B, H, tile.tiles(S, BM)):
        queries, softmax = q[b, h, m, :], Softmax.start(BM, D)
        for n in tile.tiles(m.stop if causal else k.shape[2], BN):
            keep = causal_mask(n, m) if causal else n.valid[None, :]
            softmax = softmax.add(queries @ k[b, h, n, :].T, LOG2_E / math.sqrt(D), keep, v[b, h, n, :])
        out[b, h, m, :] = softmax.result()
