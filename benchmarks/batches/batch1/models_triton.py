"""Triton twins of the kernels in `models`."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


def _sms(x):
    return torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2


def _linear_blocks(args):
    args["x"].block_shape = [args["BM"], args["BK"]]
    args["w"].block_shape = [args["BN"], args["BK"]]
    args["z"].block_shape = args["y"].block_shape = [args["BM"], args["BN"] // 2]


@triton.jit
def _store_gelu(acc, bias, z, y, m, n, N):
    columns = n + tl.arange(0, acc.shape[1])
    acc += tl.load(bias + columns, columns < N, 0).to(tl.float32)[None, :]
    z.store([m, n], acc.to(z.dtype))
    y.store([m, n], (0.5 * acc * (1 + tl.erf(acc * 0.7071067811865476))).to(y.dtype))


@triton.autotune(
    [
        triton.Config(
            {"BM": m, "BN": n, "BK": 64, "PER_SM": per_sm}, num_warps=w, num_stages=s, pre_hook=_linear_blocks
        )
        for m, n, per_sm, w, s in [
            (128, 128, 1, 8, 4),
            (128, 256, 1, 8, 3),
            (128, 256, 0, 8, 4),
            (256, 128, 0, 8, 4),
            (128, 128, 0, 4, 3),
            (128, 128, 0, 8, 3),
        ]
    ],
    key=["M", "N", "K"],
)
@triton.jit
def _linear_gelu(x, w, bias, z, y, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PER_SM: tl.constexpr):
    rows, columns = tl.cdiv(M, BM), tl.cdiv(N, BN)
    for i in tl.range(tl.program_id(0), rows * columns, tl.num_programs(0), flatten=PER_SM > 0):
        first = i // (8 * columns) * 8
        height = min(rows - first, 8)
        m, n = (first + i % (8 * columns) % height) * BM, i % (8 * columns) // height * BN
        acc = tl.zeros((BM, BN), tl.float32)
        for k in range(tl.cdiv(K, BK)):
            acc = tl.dot(x.load([m, k * BK]), w.load([n, k * BK]).T, acc)
        left, right = acc.reshape(BM, 2, BN // 2).permute(0, 2, 1).split()
        _store_gelu(left, bias, z, y, m, n, N)
        _store_gelu(right, bias, z, y, m, n + BN // 2, N)


def linear_gelu(x, w, bias):
    (M, K), N = x.shape, len(w)
    z, y = x.new_empty(M, N), x.new_empty(M, N)

    def grid(meta):
        tiles = triton.cdiv(M, meta["BM"]) * triton.cdiv(N, meta["BN"])
        return (min(tiles, meta["PER_SM"] * _sms(x) or tiles),)

    xd, wd, zd, yd = (TensorDescriptor.from_tensor(t, [128, 64]) for t in (x, w, z, y))
    _linear_gelu[grid](xd, wd, bias, zd, yd, M, N, K)
    return z, y


def _wgrad_blocks(args):
    args["dy"].block_shape = [args["BT"], args["BN"]]
    args["x"].block_shape = [args["BT"], args["BK"]]


@triton.autotune(
    [
        triton.Config({"BN": n, "BK": k, "BT": 64}, num_warps=w, num_stages=s, pre_hook=_wgrad_blocks)
        for n, k, w, s in [
            (128, 128, 4, 3),
            (128, 128, 8, 3),
            (128, 128, 8, 5),
            (128, 256, 8, 3),
            (128, 256, 8, 4),
            (256, 128, 8, 4),
        ]
    ],
    key=["T", "N", "K"],
)
@triton.jit
def _linear_wgrad(dy, x, dw, db, T: tl.constexpr, N, K, BN: tl.constexpr, BK: tl.constexpr, BT: tl.constexpr):
    k, n = tl.program_id(0) * BK, tl.program_id(1) * BN
    rows, columns = n + tl.arange(0, BN), k + tl.arange(0, BK)
    acc = tl.zeros((BN, BK), tl.float32)
    if k == 0:
        # A product with ones sums the columns without taking the tile out of shared memory.
        ones = tl.full((BT, 16), 1, dy.dtype)
        total = tl.zeros((BN, 16), tl.float32)
        for t in range(0, T, BT):
            grad = dy.load([t, n]).T
            acc = tl.dot(grad, x.load([t, k]), acc)
            total = tl.dot(grad, ones, total)
        tl.store(db + rows, tl.max(total, 1), rows < N)
    else:
        for t in range(0, T, BT):
            acc = tl.dot(dy.load([t, n]).T, x.load([t, k]), acc)
    tl.store(dw + rows[:, None] * K + columns, acc, (rows[:, None] < N) & (columns < K))


def linear_wgrad(dy, x):
    (T, N), K = dy.shape, x.shape[1]
    dw, db = x.new_empty(N, K, dtype=torch.float32), x.new_empty(N, dtype=torch.float32)
    inputs = (TensorDescriptor.from_tensor(t, [64, 128]) for t in (dy, x))
    _linear_wgrad[lambda meta: (triton.cdiv(K, meta["BK"]), triton.cdiv(N, meta["BN"]))](*inputs, dw, db, T, N, K)
    return dw, db


def _attention_blocks(args):
    args["q"].block_shape = args["out"].block_shape = [1, args["BM"], args["D"]]
    args["k"].block_shape = args["v"].block_shape = [1, args["BN"], args["D"]]


@triton.jit
def _attend(
    acc, top, total, queries, k, v, b, column, m, start, stop, slope, window, BN: tl.constexpr, MASK: tl.constexpr
):
    D: tl.constexpr = queries.shape[1]
    rows = m + tl.arange(0, queries.shape[0])
    for n in range(start, stop, BN):
        keys = n + tl.arange(0, BN)
        scores = tl.dot(queries, k.load([b, n, column]).reshape(BN, D).T) * (1.4426950408889634 * D**-0.5)
        scores += (slope * (keys - m))[None, :]  # The query's share of the bias cancels in the softmax.
        if MASK:
            distance = rows[:, None] - keys[None, :]
            scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        p = tl.exp2(scores - new_top[:, None])
        alpha = tl.exp2(top - new_top)
        total = total * alpha + tl.sum(p, 1)
        acc = tl.dot(p.to(v.dtype), v.load([b, n, column]).reshape(BN, D), acc * alpha[:, None])
        top = new_top
    return acc, top, total


@triton.autotune(
    [
        triton.Config({"BM": m, "BN": n}, num_warps=w, num_stages=s, pre_hook=_attention_blocks)
        for m, n, w, s in [
            (128, 64, 8, 3),
            (128, 64, 8, 2),
            (128, 128, 8, 2),
            (128, 128, 8, 3),
            (64, 64, 4, 2),
            (64, 64, 4, 3),
        ]
    ],
    key=["S"],
)
@triton.jit
def _window_attention(
    q, k, v, slopes, out, lse, S, window, GROUP: tl.constexpr, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr
):
    m, h, b = tl.program_id(0) * BM, tl.program_id(1), tl.program_id(2)
    queries = q.load([b, m, h * D]).reshape(BM, D)
    slope = tl.load(slopes + h) * 1.4426950408889634
    acc, top, total = tl.zeros((BM, D), tl.float32), tl.full((BM,), -1e30, tl.float32), tl.zeros((BM,), tl.float32)
    column = h // GROUP * D
    start = max(m - window + 1, 0) // BN * BN
    whole = min(tl.cdiv(max(m + BM - window, 0), BN) * BN, m)
    acc, top, total = _attend(acc, top, total, queries, k, v, b, column, m, start, whole, slope, window, BN, True)
    acc, top, total = _attend(acc, top, total, queries, k, v, b, column, m, whole, m, slope, window, BN, False)
    acc, top, total = _attend(acc, top, total, queries, k, v, b, column, m, m, m + BM, slope, window, BN, True)
    out.store([b, m, h * D], (acc / total[:, None]).to(out.dtype).reshape(1, BM, D))
    i = tl.arange(0, BM)
    logs = (top + tl.log2(total) - slope * i) * 0.6931471805599453
    tl.store(lse + (b * tl.num_programs(1) + h) * S + m + i, logs, m + i < S)


def window_attention(q, k, v, slopes, window):
    B, S, H, D = q.shape
    out, lse = torch.empty_like(q), slopes.new_empty(B, H, S)
    qd, od = (TensorDescriptor.from_tensor(t.flatten(2), [1, 128, D]) for t in (q, out))
    kd, vd = (TensorDescriptor.from_tensor(t.flatten(2), [1, 64, D]) for t in (k, v))
    _window_attention[lambda meta: (triton.cdiv(S, meta["BM"]), H, B)](
        qd, kd, vd, slopes, od, lse, S, window, H // k.shape[2], D
    )
    return out, lse


@triton.autotune(
    [
        triton.Config({"ROWS": rows, "STAGES": s}, num_warps=w)
        for rows, w, s in [(32, 8, 1), (16, 8, 1), (32, 16, 1), (32, 4, 1), (32, 8, 3), (64, 8, 3), (64, 16, 3)]
    ],
    key=["M", "N"],
    reset_to_zero=["dw"],
)
@triton.jit
def _rms_norm_backward(
    dy, dresidual, x, w, rstd, dx, dw, M, N, BLOCK: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr
):
    n = tl.arange(0, BLOCK)
    inside = n < N
    weight = tl.load(w + n, inside, 0).to(tl.float32)
    partial = tl.zeros((BLOCK,), tl.float32)
    first = tl.program_id(0) * ROWS
    for row in tl.range(first, min(first + ROWS, M), num_stages=STAGES):
        at = row * N + n
        scale = tl.load(rstd + row)
        grad = tl.load(dy + at, inside, 0).to(tl.float32)
        normed = tl.load(x + at, inside, 0).to(tl.float32) * scale
        residual = tl.load(dresidual + at, inside, 0)
        weighted = grad * weight
        tl.store(dx + at, (weighted - normed * (tl.sum(weighted * normed) / N)) * scale + residual, inside)
        partial += grad * normed
    tl.atomic_add(dw + n, partial, inside, sem="relaxed")


def rms_norm_backward(dy, dresidual, x, w, rstd):
    M, N = x.shape
    dx, dw = torch.empty_like(x), rstd.new_zeros(N)
    _rms_norm_backward[lambda meta: (triton.cdiv(M, meta["ROWS"]),)](
        dy, dresidual, x, w, rstd, dx, dw, M, N, triton.next_power_of_2(N)
    )
    return dx, dw


@triton.autotune(
    [
        triton.Config({"BLOCK": block}, num_warps=w)
        for block, w in [(4096, 8), (4096, 16), (8192, 16), (8192, 32), (16384, 16), (16384, 32), (32768, 32)]
    ],
    key=["V"],
)
@triton.jit
def _cross_entropy(logits, labels, losses, grads, z_weight, V: tl.constexpr, BLOCK: tl.constexpr):
    t = tl.program_id(0)
    logits += t * V
    label = tl.load(labels + t).to(tl.int32)
    top, total = float("-inf"), 0.0
    for start in range(0, V, BLOCK):
        n = start + tl.arange(0, BLOCK)
        x = tl.load(logits + n, n < V, float("-inf"), eviction_policy="evict_last").to(tl.float32)
        new_top = tl.maximum(top, tl.max(x))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top))
        top = new_top
    lse = top + tl.log(total)
    tl.store(losses + t, lse - tl.load(logits + label) + z_weight * lse * lse)
    for start in range(0, V, BLOCK):
        n = start + tl.arange(0, BLOCK)
        x = tl.load(logits + n, n < V, 0, eviction_policy="evict_first").to(tl.float32)
        p = tl.exp(x - lse) * (1 + 2 * z_weight * lse)
        tl.store(grads + t * V + n, tl.where(n == label, p - 1, p), n < V)


def cross_entropy(logits, labels, z_weight):
    tokens, vocab = logits.shape
    losses, grads = logits.new_empty(tokens, dtype=torch.float32), torch.empty_like(logits)
    _cross_entropy[(tokens,)](logits, labels, losses, grads, z_weight, vocab)
    return losses, grads
