"""Triton twins of the LLM inference kernels."""

import torch
import triton
import triton.language as tl


@triton.autotune(
    [
        triton.Config({"BN": bn, "SWAP": swap}, num_warps=warps, num_stages=stages)
        for bn, warps, stages in ((128, 4, 3), (64, 4, 4), (128, 8, 4), (256, 8, 3))
        for swap in (True, False)
    ],
    key=["M", "N", "K"],
)
@triton.jit
def _gptq(x, packed, scales, zeros, y, M, N, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, SWAP: tl.constexpr):
    m, n = tl.program_id(1) * BM + tl.arange(0, BM), tl.program_id(0) * BN + tl.arange(0, BN)
    k, words, shifts = tl.arange(0, 128), tl.arange(0, 16), tl.arange(0, 8) * 4
    acc = tl.zeros((BN, BM), tl.float32) if SWAP else tl.zeros((BM, BN), tl.float32)
    for g in range(K // 128):
        a = tl.load(x + m[:, None] * K + g * 128 + k, mask=m[:, None] < M, other=0.0)
        q = tl.load(packed + (g * 16 + words[:, None]) * N + n, mask=n[None, :] < N, other=0)
        scale, zero = tl.load(scales + g * N + n, mask=n < N), tl.load(zeros + g * N + n, mask=n < N)
        if SWAP:
            codes = ((q.T[:, :, None] >> shifts[None, None, :]) & 15).reshape(BN, 128)
            acc = tl.dot((codes.to(tl.float16) - zero[:, None]) * scale[:, None], a.T, acc)
        else:
            codes = ((q[:, None, :] >> shifts[None, :, None]) & 15).reshape(128, BN)
            acc = tl.dot(a, (codes.to(tl.float16) - zero[None, :]) * scale[None, :], acc)
    result = acc.T if SWAP else acc
    tl.store(y + m[:, None] * N + n, result, mask=(m[:, None] < M) & (n[None, :] < N))


def gptq(x, packed, scales, zeros):
    (M, K), N = x.shape, packed.shape[1]
    y = x.new_empty(M, N)
    _gptq[lambda c: (triton.cdiv(N, c["BN"]), triton.cdiv(M, 64))](x, packed, scales, zeros, y, M, N, K, 64)
    return y


@triton.autotune(
    [
        triton.Config({"BN": bn}, num_warps=warps, num_stages=stages)
        for bn, stages in ((64, 5), (64, 3), (32, 3), (32, 5))
        for warps in (4, 8)
    ],
    key=["pages"],
)
@triton.jit
def _mla(
    q, cache, table, lengths, out, scale, pages, H: tl.constexpr, L: tl.constexpr, R: tl.constexpr, BN: tl.constexpr
):
    b, h, d, r, n = tl.program_id(0), tl.arange(0, H), tl.arange(0, L), L + tl.arange(0, R), tl.arange(0, BN)
    queries = q + (b * H + h[:, None]) * (L + R)
    q_latent, q_rope = tl.load(queries + d), tl.load(queries + r)
    top, total = tl.full((H,), float("-inf"), tl.float32), tl.zeros((H,), tl.float32)
    acc = tl.zeros((H, L), tl.float32)
    length = tl.load(lengths + b)
    for start in range(0, length, BN):
        page = tl.load(table + b * pages + start // 64)
        keys = cache + (page * 64 + start % 64 + n[:, None]) * (L + R)
        kv, k_rope = tl.load(keys + d), tl.load(keys + r)
        scores = tl.dot(q_rope, k_rope.T, tl.dot(q_latent, kv.T)) * scale
        scores = tl.where(start + n[None, :] < length, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        p, alpha = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = total * alpha + tl.sum(p, 1)
        acc = tl.dot(p.to(kv.dtype), kv, acc * alpha[:, None])
        top = new_top
    tl.store(out + (b * H + h[:, None]) * L + d, acc / total[:, None])


def mla(q, cache, table, lengths, latent, scale):
    batch, heads, width = q.shape
    out = q.new_empty(batch, heads, latent)
    _mla[(batch,)](q, cache, table, lengths, out, scale, table.shape[1], heads, latent, width - latent)
    return out


@triton.autotune(
    [
        triton.Config({"BM": bm, "BN": bn}, num_warps=warps)
        for bm, bn, warps in ((64, 128, 4), (64, 128, 8), (32, 128, 4), (32, 256, 4), (64, 256, 8), (64, 64, 4))
    ],
    key=["N"],
)
@triton.jit
def _lora(y, low, up, starts, adapters, out, scale, N, R: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    request = tl.program_id(2)
    first, stop = tl.load(starts + request) + tl.program_id(1) * BM, tl.load(starts + request + 1)
    if first >= stop:
        return
    m, n, r = first + tl.arange(0, BM), tl.program_id(0) * BN + tl.arange(0, BN), tl.arange(0, R)
    inside = (m[:, None] < stop) & (n[None, :] < N)
    result = tl.load(y + m[:, None] * N + n, mask=inside).to(tl.float32)
    adapter = tl.load(adapters + request)
    if adapter >= 0:
        a = tl.load(low + m[:, None] * R + r, mask=m[:, None] < stop, other=0.0)
        b = tl.load(up + (adapter * N + n[:, None]) * R + r, mask=n[:, None] < N, other=0.0)
        result += scale * tl.dot(a, b.T)
    tl.store(out + m[:, None] * N + n, result, mask=inside)


def lora(y, low, up, starts, adapters, longest, scale):
    out, (_, N, rank) = torch.empty_like(y), up.shape
    _lora[lambda c: (triton.cdiv(N, c["BN"]), triton.cdiv(longest, c["BM"]), len(adapters))](
        y, low, up, starts, adapters, out, scale, N, rank
    )
    return out


@triton.autotune(
    [triton.Config({"BT": bt}, num_warps=warps) for bt, warps in ((4, 4), (1, 1), (2, 1), (2, 2), (8, 4), (16, 4))],
    key=["T"],
)
@triton.jit
def _routing(scores, bias, weights, experts, T, E: tl.constexpr, BT: tl.constexpr):
    t, e, eight = tl.program_id(0) * BT + tl.arange(0, BT)[:, None], tl.arange(0, E)[None, :], tl.arange(0, 8)[None, :]
    grouped = (tl.load(scores + t * E + e, mask=t < T, other=0.0) + tl.load(bias + e)).reshape(BT, 8, E // 8)
    best, place = tl.max(grouped, 2, return_indices=True)
    others = tl.where(tl.arange(0, E // 8)[None, None, :] == place[:, :, None], float("-inf"), grouped)
    merit = best + tl.max(others, 2)
    mine, theirs = merit[:, :, None], merit[:, None, :]
    ahead = (theirs > mine) | ((theirs == mine) & (eight[:, None, :] < eight[:, :, None]))
    left = tl.where((tl.sum(ahead.to(tl.int32), 2) < 4)[:, :, None], grouped, float("-inf")).reshape(BT, E)
    ids = tl.zeros((BT, 8), tl.int32)
    for i in tl.static_range(8):
        pick = tl.min(tl.where(left == tl.max(left, 1)[:, None], e, E), 1)[:, None]
        ids = tl.where(eight == i, pick, ids)
        left = tl.where(e == pick, float("-inf"), left)
    picked = tl.load(scores + t * E + ids, mask=t < T, other=1.0)
    tl.store(weights + t * 8 + eight, picked / tl.sum(picked, 1)[:, None], mask=t < T)
    tl.store(experts + t * 8 + eight, ids, mask=t < T)


def routing(scores, bias):
    T, E = scores.shape
    results = scores.new_empty(T, 8), scores.new_empty(T, 8, dtype=torch.int32)
    _routing[lambda c: (triton.cdiv(T, c["BT"]),)](scores, bias, *results, T, E)
    return results


@triton.jit
def _weights(row, v, V, top, cutoff, scale):
    gap = tl.load(row + v, mask=v < V, other=float("-inf")).to(tl.float32) - top
    return tl.where(gap >= cutoff, tl.exp2(gap * scale), 0.0)


@triton.autotune(
    [
        triton.Config({"BLOCK": block}, num_warps=warps)
        for block, warps in ((4096, 8), (4096, 16), (8192, 8), (8192, 16), (16384, 16), (16384, 32))
    ],
    key=["V"],
)
@triton.jit
def _sampling(logits, uniform, tokens, cutoff, scale, V: tl.constexpr, BLOCK: tl.constexpr):
    b, v = tl.program_id(0), tl.arange(0, BLOCK)
    row = logits + b * V
    tops = tl.full((BLOCK,), float("-inf"), tl.float32)
    for i in range(0, V, BLOCK):
        tops = tl.maximum(tops, tl.load(row + i + v, mask=i + v < V, other=float("-inf")).to(tl.float32))
    top, sums = tl.max(tops), tl.zeros((BLOCK,), tl.float32)
    for i in range(0, V, BLOCK):
        sums += _weights(row, i + v, V, top, cutoff, scale)
    left, start = tl.load(uniform + b) * tl.sum(sums), 0
    mass = tl.sum(_weights(row, v, V, top, cutoff, scale))
    while (mass <= left) & (start + BLOCK < V):
        left -= mass
        start += BLOCK
        mass = tl.sum(_weights(row, tl.multiple_of(start, BLOCK) + v, V, top, cutoff, scale))
    cdf = tl.cumsum(_weights(row, start + v, V, top, cutoff, scale), 0)
    tl.store(tokens + b, start + tl.sum((cdf <= left).to(tl.int32)))


def sampling(logits, uniform, cutoff, scale):
    tokens = logits.new_empty(len(logits), dtype=torch.int32)
    _sampling[(len(logits),)](logits, uniform, tokens, cutoff, scale, logits.shape[1])
    return tokens
