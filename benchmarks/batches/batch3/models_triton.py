"""Triton twins of the kernels in `models`."""

import torch
import triton
import triton.language as tl

from .maths_triton import INTERPRETED, exp, tanh, tuned


@tuned("BM BK", (64, 64, 4, 3), (64, 32, 4, 3), (64, 64, 4, 1), (128, 64, 4, 3), (128, 64, 8, 3), (128, 32, 8, 4))
@triton.jit
def _chunk_scan(
    x, dt, decay, cb, c, states, skip, out,
    L: tl.constexpr, H: tl.constexpr, P: tl.constexpr, N: tl.constexpr, BM: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    start, h, z = tl.program_id(0) * BM, tl.program_id(1), tl.program_id(2)
    m, p, n = start + tl.arange(0, BM), tl.arange(0, P), tl.arange(0, N)
    inside = (m < L) | (L % BM == 0)
    head = z * H + h
    here = tl.load(decay + head * L + m, inside, 0.0)[:, None]
    queries = tl.load(c + (z * L + m[:, None]) * N + n, inside[:, None], 0.0)
    acc = tl.dot(queries, tl.load(states + (head * P + p[None, :]) * N + n[:, None])) * exp(here)
    for first in range(0, L if INTERPRETED else tl.minimum(start + BM, L), BK):
        k = first + tl.arange(0, BK)
        valid = (k < L) | (L % BK == 0)
        gap = tl.minimum(here - tl.load(decay + head * L + k, valid, 0.0)[None, :], 0.0)
        weights = tl.load(cb + (z * L + m[:, None]) * L + k, inside[:, None] & valid[None, :], 0.0)
        weights = weights * exp(gap) * tl.load(dt + head * L + k, valid, 0.0)[None, :]
        values = tl.load(x + ((z * L + k[:, None]) * H + h) * P + p, valid[:, None], 0.0)
        acc = tl.dot(tl.where(m[:, None] >= k[None, :], weights, 0.0).to(values.dtype), values, acc)
    at = ((z * L + m[:, None]) * H + h) * P + p
    tl.store(out + at, acc + tl.load(skip + h) * tl.load(x + at, inside[:, None]), inside[:, None])


def chunk_scan(x, dt, decay, cb, c, states, skip):
    batch, chunks, length, heads, dim = x.shape
    out = torch.empty_like(x)
    _chunk_scan[lambda t: (triton.cdiv(length, t["BM"]), heads, batch * chunks)](
        x, dt, decay, cb, c, states, skip, out, length, heads, dim, c.shape[-1]
    )
    return out


@triton.jit
def _sigmoid(x):
    return 1 / (1 + exp(-x))


@tuned(
    "BM BN BK",
    *((128, 64, 64, 8, 4), (128, 64, 64, 8, 3), (128, 64, 32, 8, 5)),
    *((64, 64, 64, 4, 3), (128, 32, 64, 4, 3), (256, 32, 64, 8, 4)),
)
@triton.jit
def _gru_step(h, inputs, w, bias, out, B, H: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    r, z, c = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    columns = (n < H) | (H % BN == 0)
    for first in range(0, H, BK):
        k = first + tl.arange(0, BK)
        valid = (k < H) | (H % BK == 0)
        state = tl.load(h + m * H + k[None, :], (m < B) & valid[None, :], 0.0)
        at, mask = w + n * H + k[:, None], columns & valid[:, None]
        r = tl.dot(state, tl.load(at, mask, 0.0), r)
        z = tl.dot(state, tl.load(at + H * H, mask, 0.0), z)
        c = tl.dot(state, tl.load(at + 2 * H * H, mask, 0.0), c)
    inside = (m < B) & columns
    given = inputs + m * 3 * H + n
    reset = _sigmoid(r + tl.load(bias + n, columns) + tl.load(given, inside))
    update = _sigmoid(z + tl.load(bias + H + n, columns) + tl.load(given + H, inside))
    candidate = tanh(reset * (c + tl.load(bias + 2 * H + n, columns)) + tl.load(given + 2 * H, inside))
    tl.store(out + m * H + n, (1 - update) * candidate + update * tl.load(h + m * H + n, inside), inside)


def gru_step(h, inputs, w, bias):
    (batch, hidden), out = h.shape, torch.empty_like(h)
    _gru_step[lambda t: (triton.cdiv(batch, t["BM"]), triton.cdiv(hidden, t["BN"]))](
        h, inputs, w, bias, out, batch, hidden
    )
    return out


@tuned("", (1, 1), (2, 1), (4, 1), (8, 1))
@triton.jit
def _ctc_loss(log_probs, targets, frames, lengths, loss, T, V, S, STATES: tl.constexpr):
    b, s = tl.program_id(0), tl.arange(0, STATES)
    labels = tl.load(targets + b * S + s // 2, (s % 2 == 1) & (s < 2 * S), 0)
    one, two = tl.maximum(s - 1, 0), tl.maximum(s - 2, 0)
    may_skip = (s >= 2) & (labels != tl.gather(labels, two, 0))
    emissions = log_probs + b * T * V + labels
    alpha = tl.where(s < 2, tl.load(emissions), -1e30)
    t, stop, ahead = 1, tl.load(frames + b), tl.load(emissions + V)
    while t < stop:
        t += 1
        emitted, ahead = ahead, tl.load(emissions + tl.minimum(t, T - 1) * V)
        step = tl.where(s >= 1, tl.gather(alpha, one, 0), -1e30)
        skip = tl.where(may_skip, tl.gather(alpha, two, 0), -1e30)
        top = tl.maximum(alpha, tl.maximum(step, skip))
        alpha = top + tl.log(exp(alpha - top) + exp(step - top) + exp(skip - top)) + emitted
    last = 2 * tl.load(lengths + b)
    ends = tl.where((s == last) | (s == last - 1), alpha, -1e30)
    best = tl.max(ends)
    tl.store(loss + b, -best - tl.log(tl.sum(exp(ends - best))))


def ctc_loss(log_probs, targets, frames, lengths):
    (batch, time, classes), longest = log_probs.shape, targets.shape[1]
    loss, states = log_probs.new_empty(batch), triton.next_power_of_2(2 * longest + 1)
    _ctc_loss[(batch,)](log_probs, targets, frames, lengths, loss, time, classes, longest, states)
    return loss


@triton.jit
def _quantize(x, levels):
    scale = tl.div_rn(tl.max(tl.abs(x), 1), levels) + 1e-30
    return tl.floor(x * tl.div_rn(1.0, scale)[:, None] + 0.5), scale


@tuned("ROWS", (1, 1, 1), (4, 4, 1), (8, 4, 1), (8, 8, 1), (16, 4, 1), (16, 8, 1))
@triton.jit
def _adamw_8bit(
    p, grad, m, m_scale, root, root_scale, new_p, new_m, new_m_scale, new_root, new_root_scale,
    blocks, lr, beta1, beta2, eps, decay, WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    i = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    at, inside = i[:, None] * WIDTH + tl.arange(0, WIDTH), i[:, None] < blocks
    g, weights = tl.load(grad + at, inside).to(tl.float32), tl.load(p + at, inside)
    momentum = tl.load(m + at, inside).to(tl.float32) * tl.load(m_scale + i, i < blocks)[:, None]
    deviation = tl.load(root + at, inside).to(tl.float32) * tl.load(root_scale + i, i < blocks)[:, None]
    momentum = beta1 * momentum + (1 - beta1) * g
    deviation = tl.sqrt_rn(beta2 * deviation * deviation + (1 - beta2) * g * g)
    tl.store(new_p + at, weights * (1 - lr * decay) - tl.div_rn(lr * momentum, deviation + eps), inside)
    codes, scale = _quantize(momentum, 127.0)
    tl.store(new_m + at, codes.to(tl.int8), inside)
    tl.store(new_m_scale + i, scale, i < blocks)
    codes, scale = _quantize(deviation, 255.0)
    tl.store(new_root + at, codes.to(tl.uint8), inside)
    tl.store(new_root_scale + i, scale, i < blocks)


def adamw_8bit(p, grad, m, m_scale, root, root_scale, *settings):
    (blocks, width), state = p.shape, (m, m_scale, root, root_scale)
    results = tuple(map(torch.empty_like, (p, *state)))
    _adamw_8bit[lambda t: (triton.cdiv(blocks, t["ROWS"]),)](p, grad, *state, *results, blocks, *settings, width)
    return results
