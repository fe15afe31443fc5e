"""Flash attention's forward pass, over arrays of shape (batch, heads, sequence, head dim)."""

from __future__ import annotations

import functools
from typing import Any

import tiledsl as tile
from tiledsl.ops.attention.block_masks import visit
from tiledsl.ops.attention.masking import MaskAndScoreMod
from tiledsl.ops.attention.offsets import sequence
from tiledsl.ops.attention.online_softmax import OnlineSoftmax


@tile.kernel
def flash_fwd(
    q: tile.Array,
    k: tile.Array,
    v: tile.Array,
    mask: Any,
    extras: Any,
    q_offsets: Any,
    k_offsets: Any,
    max_len: Any,
    out: tile.Array,
    lse: Any,
    mods: tile.Const[MaskAndScoreMod],
    group: tile.Const[int] = 1,
    BM: tile.Const[int] = tile.auto,
    BN: tile.Const[int] = tile.auto,
    sinks: Any = None,
    words: Any = None,
    blocks: Any = None,
    natural_lse: Any = None,
) -> None:
    """Each KV head serves `group` query heads. `lse`, if given, gets each row's log-sum-exp in base 2."""
    B, H, L, _ = q.shape
    packed = q_offsets is not None
    for b, h, m in tile.grid(q_offsets.shape[0] - 1 if packed else B, H, tile.tiles(max_len if packed else L, BM)):
        qs, outs, lses, natural_lses = sequence(q_offsets, b, q, out, lse, natural_lse)
        ks, vs = sequence(k_offsets, b, k, v)
        row, shift = (0, ks.shape[2] - qs.shape[2]) if packed else (b, 0)
        start, stop, dense = mods.visited_keys(mask, b, h, m, shift, qs.shape[2] if packed else None, ks.shape[2], BN)
        queries, softmax = qs[row, h, m, :], OnlineSoftmax.start(BM, v.shape[3], mods.sink(sinks, h, mask))
        steps, at = visit(blocks, tile.tiles(start, stop, BN), mods.block, b, h, m, BN, ks.shape[2])
        for step in steps:
            n, is_whole = at(step)
            scores, factor = mods.scores(queries @ ks[row, h // group, n, :].T, mask, extras, b, h, m, n, dense)
            keep = is_whole | mods.exists(n, ks.shape[2], dense)[None, :] & mods.sees(m, n, shift)
            drop = functools.partial(mods.dropped, words, b, h, m, n)
            softmax = softmax.add(scores, factor, keep, vs[row, h // group, n, :], drop)
        outs[row, h, m, :] = softmax.result() if words is None else softmax.result() * mods.boost
        if natural_lse is not None:
            natural_lses[row, h, m] = softmax.natural_log_sum_exp(mods.factor(mask))
        if lse is not None:
            lses[row, h, m] = softmax.log_sum_exp()
