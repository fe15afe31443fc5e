"""Triton twins of the kernels in `vision`."""

import torch
import triton
import triton.language as tl

from .maths_triton import exp, tuned


@tuned("HEADS", (1, 2, 1), (1, 4, 1), (1, 8, 1), (2, 4, 1), (2, 4, 2), (2, 2, 2))
@triton.jit
def _swin_attention(qkv, bias, out, scale, SIDE: tl.constexpr, H: tl.constexpr, D: tl.constexpr, HEADS: tl.constexpr):
    window, b = tl.program_id(1), tl.program_id(2)
    t, d = tl.arange(0, 64), tl.arange(0, D)
    y, x = window // (SIDE // 7) * 7 + t // 7 + 3, window % (SIDE // 7) * 7 + t % 7 + 3
    real = t < 49
    tokens = ((b * SIDE + y % SIDE) * SIDE + x % SIDE)[:, None]
    region = tl.where(y >= SIDE, 2, 0) + tl.where(x >= SIDE, 1, 0)
    visible = (region[:, None] == region[None, :]) & real[None, :]
    for i in range(HEADS):
        h = tl.program_id(0) * HEADS + i
        at = qkv + (tokens * 3 * H + h) * D + d
        q = tl.load(at, real[:, None], 0.0)
        k = tl.load(at + H * D, real[:, None], 0.0)
        v = tl.load(at + 2 * H * D, real[:, None], 0.0)
        relative = tl.load(bias + (h * 49 + t[:, None]) * 49 + t, real[:, None] & real[None, :], 0.0)
        scores = tl.where(visible, tl.dot(q, tl.trans(k)) * scale + relative, -1e30)
        p = exp(scores - tl.max(scores, 1)[:, None])
        p = p * (1 / tl.sum(p, 1))[:, None]
        tl.store(out + (tokens * H + h) * D + d, tl.dot(p.to(v.dtype), v), real[:, None])


def swin_attention(qkv, bias, side):
    batch, tokens, _, heads, dim = qkv.shape
    assert heads % 2 == 0
    out = qkv.new_empty(batch, tokens, heads, dim)
    _swin_attention[lambda t: (heads // t["HEADS"], tokens // 49, batch)](qkv, bias, out, dim**-0.5, side, heads, dim)
    return out


@tuned(
    "BM BN BK",
    *((128, 128, 64, 4, 3), (128, 128, 64, 8, 4), (128, 256, 64, 8, 3)),
    *((128, 256, 64, 8, 4), (64, 256, 64, 4, 4), (256, 128, 64, 8, 3)),
)
@triton.jit
def _tubelet_embedding(
    video, w, position, out, TOKENS: tl.constexpr, N: tl.constexpr, T: tl.constexpr, SIDE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    n = tl.program_id(0) * BN + tl.arange(0, BN)[None, :]
    m, b = tl.program_id(1) * BM + tl.arange(0, BM)[:, None], tl.program_id(2)
    count = SIDE // 16
    corner = ((b * 3 * T + m // (count * count) * 2) * SIDE + m // count % count * 16) * SIDE + m % count * 16
    k = tl.arange(0, BK)
    within = tl.max_contiguous(tl.multiple_of(k // 16 * SIDE + k % 16, 16), 16)
    acc = tl.zeros((BM, BN), tl.float32)
    for j in range(0, 1536, BK):
        line = ((j // 512 * T + j // 256 % 2) * SIDE + j // 16 % 16) * SIDE
        pixels = tl.load(video + corner + line + within[None, :], m < TOKENS, 0.0)
        acc = tl.dot(pixels, tl.load(w + n * 1536 + j + k[:, None], n < N, 0.0), acc)
    inside = (m < TOKENS) & (n < N)
    tl.store(out + (b * TOKENS + m) * N + n, acc + tl.load(position + m * N + n, inside), inside)


def tubelet_embedding(video, w, position):
    (batch, _, frames, side, _), (tokens, width) = video.shape, position.shape
    out = video.new_empty(batch, tokens, width)
    _tubelet_embedding[lambda t: (triton.cdiv(width, t["BN"]), triton.cdiv(tokens, t["BM"]), batch)](
        video, w, position, out, tokens, width, frames, side
    )
    return out


@tuned("BQ", (16, 2, 1), (32, 4, 1), (32, 2, 1), (64, 4, 1), (64, 8, 1), (128, 8, 1))
@triton.jit
def _deformable_attention(
    value, levels, points, weights, out, Q,
    H: tl.constexpr, D: tl.constexpr, L: tl.constexpr, P: tl.constexpr, BQ: tl.constexpr,
):  # fmt: skip
    h, q, b = tl.program_id(0), tl.program_id(1) * BQ + tl.arange(0, BQ)[:, None], tl.program_id(2)
    d, query = tl.arange(0, D)[None, :], (b * Q + q) * H + h
    acc = tl.zeros((BQ, D), tl.float32)
    for level in range(L):
        height, width = tl.load(levels + 3 * level), tl.load(levels + 3 * level + 1)
        first = b * Q + tl.load(levels + 3 * level + 2)
        for p in tl.static_range(P):
            at = (query * L + level) * P + p
            x = tl.load(points + 2 * at, q < Q, 0.0) * width - 0.5
            y = tl.load(points + 2 * at + 1, q < Q, 0.0) * height - 0.5
            weight = tl.load(weights + at, q < Q, 0.0)
            left, top = tl.floor(x), tl.floor(y)
            for dy in tl.static_range(2):
                for dx in tl.static_range(2):
                    row, column = top.to(tl.int32) + dy, left.to(tl.int32) + dx
                    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
                    corner = tl.load(value + ((first + row * width + column) * H + h) * D + d, inside, 0.0)
                    wy = y - top if dy else 1 - (y - top)
                    wx = x - left if dx else 1 - (x - left)
                    acc += weight * wy * wx * corner.to(tl.float32)
    tl.store(out + query * D + d, acc, q < Q)


def deformable_attention(value, levels, points, weights):
    (batch, queries, heads, dim), out = value.shape, torch.empty_like(value)
    _deformable_attention[lambda t: (heads, triton.cdiv(queries, t["BQ"]), batch)](
        value, levels, points, weights, out, queries, heads, dim, *weights.shape[3:]
    )
    return out


@triton.jit
def _box(at, mask):
    return tl.load(at, mask, 0.0), tl.load(at + 1, mask, 0.0), tl.load(at + 2, mask, 0.0), tl.load(at + 3, mask, 0.0)


@tuned("BM WORDS", (128, 4, 4, 1), (128, 8, 4, 1), (256, 4, 4, 1), (64, 8, 4, 1), (64, 16, 4, 1), (256, 2, 2, 1))
@triton.jit
def _overlap_bits(boxes, bits, threshold, count, words, BM: tl.constexpr, WORDS: tl.constexpr):
    w = tl.program_id(0) * WORDS + tl.arange(0, WORDS)[None, :]
    m, b = tl.program_id(1) * BM + tl.arange(0, BM)[:, None], tl.program_id(2)
    boxes += b * count * 4
    packed = tl.zeros((BM, WORDS), tl.int32)
    if (tl.program_id(0) + 1) * WORDS * 32 > tl.program_id(1) * BM:
        x0, y0, x1, y1 = _box(boxes + 4 * m, m < count)
        area = (x1 - x0) * (y1 - y0)
        for bit in tl.range(32, loop_unroll_factor=4):
            n = w * 32 + bit
            u0, v0, u1, v1 = _box(boxes + 4 * n, n < count)
            width, height = tl.minimum(x1, u1) - tl.maximum(x0, u0), tl.minimum(y1, v1) - tl.maximum(y0, v0)
            shared = tl.maximum(width, 0.0) * tl.maximum(height, 0.0)
            hit = (shared > threshold * (area + (u1 - u0) * (v1 - v0) - shared)) & (n > m)
            packed |= hit.to(tl.int32) << bit
    tl.store(bits + (b * count + m) * words + w, packed, (m < count) & (w < words))


def overlap_bits(boxes, threshold):
    batch, count, _ = boxes.shape
    words = triton.cdiv(count, 32)
    bits = boxes.new_empty(batch, count, words, dtype=torch.int32)
    _overlap_bits[lambda t: (triton.cdiv(words, t["WORDS"]), triton.cdiv(count, t["BM"]), batch)](
        boxes, bits, threshold, count, words
    )
    return bits


@tuned("CHUNK", (4, 2, 1), (8, 2, 1), (8, 4, 1), (8, 8, 1), (16, 4, 1), (16, 8, 1), (32, 8, 1))
@triton.jit
def _splat(means, conics, opacities, colors, ids, starts, image, height, width, CHUNK: tl.constexpr):
    patch = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    pixel = tl.arange(0, 256)
    x, y = tl.program_id(0) * 16 + pixel % 16, tl.program_id(1) * 16 + pixel // 16
    light = tl.full((256,), 1.0, tl.float32)
    red, green, blue = tl.zeros_like(light), tl.zeros_like(light), tl.zeros_like(light)
    first, stop = tl.load(starts + patch), tl.load(starts + patch + 1)
    while (first < stop) & (tl.max(light) >= 1e-4):
        i = first + tl.arange(0, CHUNK)[:, None]
        g = tl.load(ids + i, i < stop, 0)
        dx, dy = (x + 0.5)[None, :] - tl.load(means + 2 * g), (y + 0.5)[None, :] - tl.load(means + 2 * g + 1)
        a, b, c = tl.load(conics + 3 * g), tl.load(conics + 3 * g + 1), tl.load(conics + 3 * g + 2)
        opacity = tl.load(opacities + g, i < stop, 0.0)
        alpha = tl.minimum(opacity * exp(-0.5 * (a * dx * dx + c * dy * dy) - b * dx * dy), 0.99)
        through = tl.cumprod(1 - alpha, 0)
        weight = tl.div_rn(light[None, :] * alpha * through, 1 - alpha)
        red += tl.sum(weight * tl.load(colors + 3 * g), 0)
        green += tl.sum(weight * tl.load(colors + 3 * g + 1), 0)
        blue += tl.sum(weight * tl.load(colors + 3 * g + 2), 0)
        light *= tl.min(through, 0)
        first += CHUNK
    at, inside = image + y * width + x, (y < height) & (x < width)
    tl.store(at, red + light, inside)
    tl.store(at + height * width, green + light, inside)
    tl.store(at + 2 * height * width, blue + light, inside)


def splat(means, conics, opacities, colors, ids, starts, height, width):
    image = means.new_empty(3, height, width)
    grid = triton.cdiv(width, 16), triton.cdiv(height, 16)
    _splat[grid](means, conics, opacities, colors, ids, starts, image, height, width)
    return image
