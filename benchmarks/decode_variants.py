"""`examples/decode.py` with int4 weights, and for a batch of sequences of one length."""

import torch

import tiledsl as tile
from examples import decode

GROUP = 128
"""Weights that share a scale."""


def quantized(w):
    """Each row as words of eight weights, which its float32 scales follow, and the values that those stand for."""
    packed, values = [], []
    for layer in w:
        groups = layer.float().unflatten(1, (-1, GROUP))
        scales = groups.abs().amax(2, keepdim=True) / 7
        levels = (groups / scales).round()
        nibbles = (levels + 8).int().view(len(layer), -1, 8) << torch.arange(
            0, 32, 4, device=w.device, dtype=torch.int32
        )
        packed.append(torch.cat([nibbles.sum(2, dtype=torch.int32), scales[..., 0].view(torch.int32)], 1))
        values.append((levels * scales).flatten(1))
    return torch.stack(packed), torch.stack(values)


def int4_product(w, layer, n, vector):
    """A nibble under the exponent of 2**23 is that much more than its own value, which spares a conversion."""
    words, groups = vector.shape[0] // 8, vector.shape[0] // GROUP
    nibbles = w[layer, n, :words][:, :, None] >> tile.arange(8).astype(tile.int32) * 4 & 15
    levels = (nibbles | 0x4B000000).view(tile.float32) - (2**23 + 8)
    sums = (levels * vector.reshape(words, 8)).sum(axis=2).reshape(-1, groups, GROUP // 8).sum(axis=2)
    return (sums * w[layer, n, words : words + groups].view(tile.float32)).sum(axis=1)


@tile.kernel
def add_product(x, w, out, SPAN: tile.Const[int], BN: tile.Const[int] = 128, BK: tile.Const[int] = 128):
    """`out += x @ w.T`, with K in spans of `SPAN`, so that every SM has some of a small matrix."""
    for n, span in tile.grid(tile.tiles(w.shape[0], BN), tile.tiles(w.shape[1], SPAN)):
        acc = tile.zeros((BN, max(len(x), 8)), tile.float32)
        for k in tile.tiles(span.start, span.start + SPAN, BK):
            acc += w[n, k] @ x[: acc.shape[1], k].T
        tile.atomic_add(out, (slice(0, acc.shape[1]), n), acc.T)


@tile.kernel
def normalize(x, gain, out, eps, cleared):
    """It also zeroes the sums of the products that follow."""
    for b in tile.grid(x.shape[0]):
        out[b, :] = decode.normalized(x.sub[b], gain, eps)
        for each in cleared:
            each[b, :] = 0


@tile.kernel
def batched_step(tokens, position: int, w: decode.Weights, cache, logits, eps: float, BT: tile.Const[int] = 128):
    """`tokens` is (positions, batch), and `cache` is (layers, batch, 2, heads, tokens, dim)."""
    assert 0 <= position <= BT
    batch, width, dim = len(logits), int(w.table.shape[1]), int(cache.shape[5])
    heads, inner = int(w.out.shape[2]) // dim, int(w.up.shape[1])
    x, qkv, gate, up = (tile.scratch((batch, n), tile.float32) for n in (width, int(w.qkv.shape[1]), inner, inner))
    normed, mixed, hidden = (tile.scratch((batch, n), cache.dtype) for n in (width, heads * dim, inner))
    for b in tile.grid(batch):
        x[b, :] = w.table[tokens[position, b], :]
    for layer in range(cache.shape[0]):
        normalize(x, w.norm_1.sub[layer], normed, eps, (qkv,))
        add_product(normed, w.qkv.sub[layer], qkv, width // 4)
        given = qkv.reshape(batch, -1, dim), w.cos_sin, cache.sub[layer], position, mixed.reshape(batch, heads, 1, dim)
        decode.attend(*given, None, heads // int(cache.shape[3]) if batch > 4 else 1, BT)
        add_product(mixed, w.out.sub[layer], x, width // 8)
        normalize(x, w.norm_2.sub[layer], normed, eps, (gate, up))
        add_product(normed, w.gate.sub[layer], gate, width // 2)
        add_product(normed, w.up.sub[layer], up, width // 2)
        for b, n in tile.grid(batch, tile.tiles(inner, 1024)):
            hidden[b, n] = gate[b, n] * tile.sigmoid(gate[b, n]) * up[b, n]
        add_product(hidden, w.down.sub[layer], x, inner // 8)
    normalize(x, w.norm.sub[0], normed, eps, ())
    for b, n in tile.grid(batch, tile.tiles(logits.shape[1], 8192)):
        logits[b, n] = 0
    add_product(normed, w.head.sub[0], logits, width)
    count = tile.cdiv(logits.shape[1], 8192)
    bests, places = tile.scratch((batch, count), tile.float32), tile.scratch((batch, count), tile.int64)
    for b, i in tile.grid(batch, count):
        values = tile.load(logits, (b, tile.span(i * 8192, 8192)), fill=-float("inf"))
        bests[b, i], places[b, i] = values.max(), i * 8192 + values.argmax()
    for b in tile.grid(batch):
        tokens[position + 1, b] = places[b, bests[b, :].argmax()]
