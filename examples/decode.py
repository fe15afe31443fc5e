"""One decode step of a Llama-family model, from a token to the next, as one launch. `examples/llama.py` runs it.

It is plain serial source. The compiler finds which phase must wait for which, and since no phase writes the weights,
one loader on each SM streams them through all the phases and layers without a pause.
"""

import math
from typing import NamedTuple

import tiledsl as tile

TILE_BYTES = 32768
"""Of weights: one slot of the ring that the phases share."""


class Weights(NamedTuple):
    """All but the first two have an axis of layers, of size 1 in `norm` and `head`. Matrices are (out, in)."""

    table: tile.Array
    cos_sin: tile.Array
    """For each position, a row of each. The first half of the sines is negated."""
    norm_1: tile.Array
    qkv: tile.Array
    out: tile.Array
    norm_2: tile.Array
    gate: tile.Array
    up: tile.Array
    down: tile.Array
    norm: tile.Array
    head: tile.Array


def dense(w, layer, n, vector):
    return (w[layer, n, :] * vector).sum(axis=1)


def normalized(x, gain, eps):
    values = x[:]
    return values * gain[:] * tile.rsqrt((values * values).mean() + eps)


def rows_of(out, vector, bits, most=8):
    """Few rows at a time, so that every SM has some of a small matrix."""
    fitting = 8 * TILE_BYTES // (vector.shape[0] * bits)
    return tile.tiles(out.shape[0], min(1 << max(fitting.bit_length() - 1, 0), most * max(8 // bits, 1)))


@tile.kernel
def attend(qkv, cos_sin, cache, position, mixed, lse, HEADS: tile.Const[int], BT: tile.Const[int]):
    """`HEADS` queries that share their keys, on `BT` cached tokens. The first part also takes the new token."""
    batch, heads, parts, _ = mixed.shape
    groups, dim = cache.shape[2], int(qkv.shape[2])
    other_half = (tile.arange(dim) + dim // 2) % dim
    cos, sin = cos_sin[position, 0, :], cos_sin[position, 1, :]
    for b, first, part in tile.grid(batch, heads // HEADS, parts):
        g, t = first * HEADS // (heads // groups), tile.span(part * BT, BT, position)
        keys, values, v = cache[b, 0, g, t, :], cache[b, 1, g, t, :], qkv[b, heads + groups + g, :]
        numbers = heads + g, *(first * HEADS + h for h in range(HEADS))
        k, *queries = [qkv[b, h, :] * cos + qkv[b, h, other_half] * sin for h in numbers]
        for h, q in zip(numbers[1:], queries, strict=True):
            scores = tile.where(t.valid, (keys * q).sum(axis=1) * dim**-0.5, -math.inf)
            own = tile.where(part == 0, (k * q).sum() * dim**-0.5, -math.inf)
            best = tile.maximum(scores.max(), own)
            weights, own = tile.exp(scores - best, approx=True), tile.exp(own - best, approx=True)
            total = weights.sum() + own
            mixed[b, h, part, :] = ((weights[:, None] * values).sum(axis=0) + own * v) * (1 / total)
            if lse is not None:
                lse[b, h, part] = best + tile.log(total)
        if part == 0 and first * HEADS % (heads // groups) == 0:
            cache[b, 0, g, position, :], cache[b, 1, g, position, :] = k, v


@tile.kernel
def merge(parts, lse, mixed, BP: tile.Const[int] = 32):
    for h in tile.grid(mixed.shape[0]):
        best, total, acc = -math.inf, 0.0, tile.zeros(int(mixed.shape[1]), tile.float32)
        for p in tile.tiles(lse.shape[1], BP):
            values, logs = parts[h, p, :], tile.load(lse, (h, p), fill=-math.inf)
            old, best = best, tile.maximum(best, logs.max())
            weights, rescale = tile.exp(logs - best), tile.exp(old - best)
            total, acc = total * rescale + weights.sum(), acc * rescale + (weights[:, None] * values).sum(axis=0)
        mixed[h, :] = acc / total


@tile.kernel
def greedy(logits, token, BV: tile.Const[int] = 2048):
    count = tile.cdiv(logits.shape[0], BV)
    bests, places = tile.scratch(count, logits.dtype), tile.scratch(count, tile.int64)
    for i in tile.grid(count):
        values = tile.load(logits, tile.span(i * BV, BV), fill=-math.inf)
        bests[i], places[i] = values.max(), i * BV + values.argmax()
    for _ in tile.grid(1):
        values, found = bests[:], places[:]
        token[()] = tile.where(tile.arange(len(bests)) == values.argmax(), found, 0).sum()


@tile.kernel
def step(
    tokens,
    position: int,
    w: Weights,
    cache,
    logits,
    eps: float,
    product: tile.Const = dense,
    bits: tile.Const[int] = 16,
    BT: tile.Const[int] = 256,
):
    """Reads `tokens[position]`, adds it to `cache`, and writes the next token.

    The cache is (layers, 1, 2, heads, tokens, dim): one sequence's keys and values.
    """
    assert 0 <= position < tile.minimum(tile.minimum(cache.shape[4], w.cos_sin.shape[0]), tokens.shape[0] - 1)
    width, groups, dim = int(w.table.shape[1]), int(cache.shape[3]), int(cache.shape[5])
    heads, inner, count = int(w.qkv.shape[1]) // dim - 2 * groups, int(w.up.shape[1]), tile.cdiv(position, BT // 2)
    x, hidden, qkv, mixed = (
        tile.scratch(size, tile.float32) for size in (width, inner, (heads + 2 * groups) * dim, heads * dim)
    )
    parts, lse = tile.scratch((1, heads, count, dim), tile.float32), tile.scratch((1, heads, count), tile.float32)
    for _ in tile.grid(1):
        x[:] = w.table[tokens[position], :]
    for layer in range(cache.shape[0]):
        vector = normalized(x, w.norm_1.sub[layer], eps)
        for n in tile.grid(rows_of(qkv, vector, bits)):
            qkv[n] = product(w.qkv, layer, n, vector)
        given = qkv.reshape(1, -1, dim), w.cos_sin, cache.sub[layer], position
        if position <= BT:
            attend(*given, mixed.reshape(1, heads, 1, dim), None, 1, BT)
        else:
            attend(*given, parts, lse, heads // groups, BT // 2)
            merge(parts.sub[0], lse.sub[0], mixed.reshape(heads, dim))
        vector = mixed[:]
        for n in tile.grid(rows_of(x, vector, bits)):
            tile.atomic_add(x, n, product(w.out, layer, n, vector))  # Unlike `+=`, it does not wait for a load.
        vector = normalized(x, w.norm_2.sub[layer], eps)
        for n in tile.grid(rows_of(hidden, vector, bits)):
            gate = product(w.gate, layer, n, vector)
            hidden[n] = gate * tile.sigmoid(gate) * product(w.up, layer, n, vector)
        vector = hidden[:]
        for n in tile.grid(rows_of(x, vector, bits)):
            tile.atomic_add(x, n, product(w.down, layer, n, vector))
    vector = normalized(x, w.norm.sub[0], eps)
    for n in tile.grid(rows_of(logits, vector, bits, 32)):
        logits[n] = product(w.head, 0, n, vector)
    greedy(logits, tokens.sub[position + 1])
