"""The gradients of an additive mask and of sinks, which follow the other kernels of the backward pass."""

from __future__ import annotations

from typing import Any

import tiledsl as tile
from tiledsl.ops.attention.flash_bwd_exact import exact_weights
from tiledsl.ops.attention.masking import MaskAndScoreMod
from tiledsl.ops.attention.online_softmax import LOG2_E


@tile.kernel
def flash_bwd_dmask(
    q: tile.Array,
    k: tile.Array,
    v: tile.Array,
    mask: tile.Array,
    extras: Any,
    d_out: tile.Array,
    lse: tile.Array,
    redo: Any,
    stats: Any,
    words: Any,
    block_mask: Any,
    dmask: tile.Array,
    mods: tile.Const[MaskAndScoreMod],
    group: tile.Const[int],
    summed: tile.Const[tuple[bool, bool]],
    BM: tile.Const[int] = tile.auto,
    BN: tile.Const[int] = tile.auto,
) -> None:
    """A grid iteration owns a tile of `dmask`, and sums the scores' gradients over all that it is broadcast to.

    `summed` says whether that includes the queries, and the keys. A head that was redone has its weights in `stats`.
    """
    (B, H, L, _), S, sizes = q.shape, k.shape[2], dmask.shape
    counts = B // tile.maximum(sizes[0], 1), H // sizes[1], tile.cdiv(L, BM), tile.cdiv(S, BN)
    rows, columns = (count if is_summed else 1 for count, is_summed in zip(counts[2:], summed, strict=True))
    assert mods.block % BM == 0 and mods.block % BN == 0
    for b0, h0, m0, n0 in tile.grid(*sizes[:2], tile.tiles(sizes[2], BM), tile.tiles(sizes[3], BN)):
        count, total = counts[0] * counts[1] * rows * columns, tile.zeros((BM, BN))
        given = mask[b0, h0, m0, n0]
        given = given[:1] if summed[0] else given
        given = given[:, :1] if summed[1] else given
        if not any(summed):
            start, stop = mods.key_range(m0, 0, S, BN)
            count = tile.where((start < n0.stop) & (n0.start < stop), count, 0)
        for i in range(count):
            b, h = b0 + i // (rows * columns) // counts[1], h0 + i // (rows * columns) % counts[1]
            m = tile.span(i // columns % rows * BM if summed[0] else m0.start, BM, L)
            n = tile.span(i % columns * BN if summed[1] else n0.start, BN, S)
            scores, factor = mods.scores(q[b, h, m, :] @ k[b, h // group, n, :].T, given, extras, b, h, m, n)
            is_redone = True if redo is None else redo[1 + (b * H + h) // group] != 0
            row_max = tile.where(is_redone, stats[0][b, h, m], lse[b, h, m] * (1 / factor))[:, None]
            weights = exact_weights(scores, row_max, factor) * tile.where(is_redone, stats[1][b, h, m], 1.0)[:, None]
            d_weights = mods.undropped(words, b, h, m, n, d_out[b, h, m, :] @ v[b, h // group, n, :].T)
            keep = mods.sees(m, n, 0) & (m.valid[:, None] if summed[0] else True) & (n.valid if summed[1] else True)
            if block_mask is not None:
                keep = keep & block_mask[b, h, m.start // mods.block, n.start // mods.block]
            total += tile.where(keep, weights * (d_weights - stats[2][b, h, m][:, None]), 0.0)
        dmask[b0, h0, m0, n0] = total.sum(axis=tuple(a for a in (0, 1) if summed[a]), keepdims=True)


@tile.kernel
def flash_bwd_dsinks(
    sinks: tile.Array, lse: tile.Array, delta: tile.Array, rows: int, dsinks: tile.Array, BM: tile.Const[int] = 2048
) -> None:
    for h in tile.grid(sinks.shape[0]):
        total, sink = tile.zeros(BM), sinks[h].astype(tile.float32) * LOG2_E
        for b in range(lse.shape[0]):
            for m in tile.tiles(rows, BM):
                total += tile.exp2(tile.minimum(sink - lse[b, h, m], 0.0)) * delta[b, h, m]
        dsinks[h] = -total.sum()
