"""State-space, recurrent, speech and diffusion models, and an optimizer."""

import math

import torch
from torch.nn import functional

import tiledsl as tile
from benchmarks.batches import twins_of
from benchmarks.harness import Baseline
from benchmarks.operations.definitions import Row
from tiledsl.integrations.launching import launch

GROUP = "Batch 3"
twin = twins_of(__name__)


@tile.kernel
def chunk_scan(x, dt, decay, cb, c, states, skip, out, BM: tile.Const = 64, BK: tile.Const = 64):
    """Mamba-2's outputs: the state that enters a chunk, the chunk's own tokens, and the skip connection."""
    batch, chunks, length, heads, _ = x.shape
    for b, z, h, m in tile.grid(batch, chunks, heads, tile.tiles(length, BM)):
        here = decay[b, z, h, m][:, None]
        acc = (c[b, z, m, :] @ states[b, z, h].T) * tile.exp(here)
        for k in tile.tiles(m.stop, BK):
            gap = tile.minimum(here - decay[b, z, h, k][None, :], 0)
            weights = cb[b, z, m, k] * tile.exp(gap) * dt[b, z, h, k][None, :]
            weights = tile.where(m.index[:, None] >= k.index[None, :], weights, 0)
            acc += weights.astype(x.dtype) @ x[b, z, k, h, :]
        out[b, z, m, h, :] = acc + skip[h] * x[b, z, m, h, :]


def mamba(bench):
    batch, chunks, length, heads, dim, state = bench.size((2, 16, 256, 48, 64, 128), (1, 2, 80, 2, 16, 32))
    dtype = bench.size(torch.bfloat16, torch.float16)

    def make_arrays():
        dt = torch.rand(batch, chunks, heads, length, device=bench.device) * 0.1
        return (
            bench.normal(batch, chunks, length, heads, dim, dtype=dtype),
            dt,
            -0.3 * dt.cumsum(-1),
            bench.normal(batch, chunks, length, length, dtype=torch.float32),
            bench.normal(batch, chunks, length, state, dtype=dtype),
            bench.normal(batch, chunks, heads, dim, state, scale=0.1, dtype=dtype),
            bench.normal(heads, dtype=torch.float32),
        )

    def call(x, *rest):
        launch(chunk_scan, x, *rest, out := torch.empty_like(x))
        return out

    def reference(x, dt, decay, cb, c, states, skip):
        weights = (decay[..., None] - decay[..., None, :]).exp().tril() * cb[:, :, None] * dt[..., None, :]
        carried = c.float()[:, :, None] @ states.float().mT * decay.exp()[..., None]
        return (weights @ x.float().transpose(2, 3) + carried).transpose(2, 3) + skip[:, None] * x

    tokens = batch * chunks * length
    return Row(
        title="Mamba-2 chunk scan",
        group=GROUP,
        make_arrays=make_arrays,
        call=call,
        reference=reference,
        baseline=twin("chunk_scan"),
        flop=tokens * heads * dim * (2 * state + length),
        bytes=tokens * (4 * heads * dim + 8 * heads + 2 * length + 2 * state + 2 * heads * dim * state / length),
    )


@tile.kernel
def gru_step(
    h, inputs, w, bias, out, BM: tile.Const = tile.auto, BN: tile.Const = tile.auto, BK: tile.Const = tile.auto
):
    """One step of a GRU, given the three projections of its input."""
    batch, hidden = h.shape
    for m, n in tile.grid(tile.tiles(batch, BM), tile.tiles(hidden, BN)):
        r = z = c = tile.zeros((BM, BN))
        for k in tile.tiles(hidden, BK):
            state = h[m, k]
            r = tile.dot(state, w[0, n, k].T, r)
            z = tile.dot(state, w[1, n, k].T, z)
            c = tile.dot(state, w[2, n, k].T, c)
        reset = tile.sigmoid(r + bias[0, n] + inputs[m, 0, n])
        update = tile.sigmoid(z + bias[1, n] + inputs[m, 1, n])
        candidate = tile.tanh(reset * (c + bias[2, n]) + inputs[m, 2, n])
        out[m, n] = (1 - update) * candidate + update * h[m, n]


def gru(bench):
    batch, hidden = bench.size((2000, 1536), (37, 72))
    dtype = bench.size(torch.bfloat16, torch.float16)

    def call(h, *rest):
        launch(gru_step, h, *rest, out := torch.empty_like(h))
        return out

    def reference(*arrays):
        h, inputs, w, bias = (x.float() for x in arrays)
        r, z, c = h @ w.mT + bias[:, None]
        candidate = ((r + inputs[:, 0]).sigmoid() * c + inputs[:, 2]).tanh()
        return candidate.lerp(h, (z + inputs[:, 1]).sigmoid())

    return Row(
        title="GRU step",
        group=GROUP,
        make_arrays=lambda: (
            bench.normal(batch, hidden, dtype=dtype),
            bench.normal(batch, 3, hidden, dtype=dtype),
            bench.normal(3, hidden, hidden, scale=hidden**-0.5, dtype=dtype),
            bench.normal(3, hidden, dtype=dtype),
        ),
        call=call,
        reference=reference,
        baseline=twin("gru_step"),
        flop=6 * batch * hidden**2,
        bytes=10 * batch * hidden + 6 * hidden**2,
    )


@tile.kernel
def ctc_loss(log_probs, targets, frames, lengths, loss):
    """CTC's forward recursion over each target's labels and the blanks, class 0, between them."""
    never = -1e30
    for b in tile.grid(log_probs.shape[0]):
        s = tile.arange(2 * targets.shape[1] + 1)
        labels = tile.where(s % 2 == 1, targets[b, s // 2], 0)
        may_skip = (s >= 2) & (labels != tile.roll(labels, 2))
        alpha = tile.where(s < 2, log_probs[b, 0, labels], never)
        for t in range(1, frames[b]):
            step = tile.where(s >= 1, tile.roll(alpha, 1), never)
            skip = tile.where(may_skip, tile.roll(alpha, 2), never)
            top = tile.maximum(alpha, tile.maximum(step, skip))
            total = tile.exp(alpha - top) + tile.exp(step - top) + tile.exp(skip - top)
            alpha = top + tile.log(total) + log_probs[b, t, labels]
        blank, label = alpha[2 * lengths[b]], alpha[2 * lengths[b] - 1]
        best = max(blank, label)
        loss[b] = -best - tile.log(tile.exp(blank - best) + tile.exp(label - best))


def ctc(bench):
    batch, time, classes, longest = bench.size((256, 400, 128, 100), (3, 21, 11, 6))

    def make_arrays():
        def integers(low, high, *shape):
            return torch.randint(low, high, shape, device=bench.device, dtype=torch.int32)

        return (
            bench.normal(batch, time, classes, dtype=torch.float32).log_softmax(-1),
            integers(1, classes, batch, longest),
            integers(time * 3 // 4, time + 1, batch),
            integers(longest // 2, longest + 1, batch),
        )

    def call(log_probs, *rest):
        launch(ctc_loss, log_probs, *rest, loss := log_probs.new_empty(batch))
        return loss

    def reference(log_probs, *rest):
        return functional.ctc_loss(log_probs.double().transpose(0, 1), *(x.long() for x in rest), reduction="none")

    return Row(
        title="CTC loss",
        group=GROUP,
        make_arrays=make_arrays,
        call=call,
        reference=reference,
        tolerance=1e-4,
        baseline=twin("ctc_loss"),
        bytes=3 * batch * time * classes,
    )


@tile.kernel
def text_attention(q, k, v, out, BM: tile.Const = 128):
    """Attention from a latent image to a prompt that fits in one tile."""
    batch, pixels, heads, dim = q.shape
    for b, h, m in tile.grid(batch, heads, tile.tiles(pixels, BM)):
        text = tile.span(0, 80, stop=k.shape[1])
        scores = q[b, m, h, :] @ k[b, text, h, :].T / math.sqrt(dim)
        scores = tile.where(text.valid[None, :], scores, -math.inf)
        p = tile.exp(scores - scores.max(axis=1, keepdims=True))
        out[b, m, h, :] = p.astype(v.dtype) @ v[b, text, h, :] / p.sum(axis=1, keepdims=True)


def cross_attention(bench):
    batch, pixels, heads, dim, words = bench.size((12, 3952, 10, 64, 77), (2, 150, 2, 32, 77))

    def call(q, k, v):
        launch(text_attention, q, k, v, out := torch.empty_like(q))
        return out

    def sdpa(*arrays):
        return functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in arrays)).transpose(1, 2)

    return Row(
        title="SDXL cross-attention",
        group=GROUP,
        make_arrays=lambda: tuple(bench.normal(batch, n, heads, dim) for n in (pixels, words, words)),
        call=call,
        reference=lambda *arrays: sdpa(*(x.float() for x in arrays)),
        baseline=Baseline("SDPA", sdpa),
        flop=4 * batch * heads * pixels * words * dim,
        bytes=4 * batch * heads * dim * (pixels + words),
    )


def quantize(x, levels):
    scale = tile.abs(x).max(axis=1) / levels + 1e-30
    return tile.floor(x * (1 / scale)[:, None] + 0.5), scale


@tile.kernel
def adamw_8bit(p, grad, m, m_scale, root, root_scale, results, lr, beta1, beta2, eps, decay, ROWS: tile.Const = 8):
    """AdamW with its momentum and the root of its variance in 8 bits, with one scale for each row."""
    new_p, new_m, new_m_scale, new_root, new_root_scale = results
    for i in tile.grid(tile.tiles(p.shape[0], ROWS)):
        g = grad[i, :].astype(tile.float32)
        momentum = beta1 * (m[i, :] * m_scale[i][:, None]) + (1 - beta1) * g
        deviation = tile.sqrt(beta2 * (root[i, :] * root_scale[i][:, None]) ** 2 + (1 - beta2) * g * g)
        new_p[i, :] = p[i, :] * (1 - lr * decay) - lr * momentum / (deviation + eps)
        codes, new_m_scale[i] = quantize(momentum, 127)
        new_m[i, :] = codes.astype(tile.int8)
        codes, new_root_scale[i] = quantize(deviation, 255)
        new_root[i, :] = codes.astype(tile.uint8)


def adamw(bench):
    blocks, width = bench.size(90_001, 21), 256
    settings = lr, beta1, beta2, eps, decay = 0.01, 0.9, 0.99, 1e-8, 0.1

    def make_arrays():
        return (
            bench.normal(blocks, width, scale=0.02, dtype=torch.float32),
            bench.normal(blocks, width),
            torch.randint(-127, 128, (blocks, width), device=bench.device, dtype=torch.int8),
            torch.rand(blocks, device=bench.device) * 0.01 + 0.005,
            torch.randint(1, 256, (blocks, width), device=bench.device, dtype=torch.uint8),
            torch.rand(blocks, device=bench.device) * 0.01 + 0.005,
        )

    def call(p, grad, *state):
        results = tuple(map(torch.empty_like, (p, *state)))
        launch(adamw_8bit, p, grad, *state, results, *settings)
        return results

    def reference(p, grad, m, m_scale, root, root_scale):
        g = grad.float()
        momentum = beta1 * m * m_scale[:, None] + (1 - beta1) * g
        deviation = (beta2 * (root * root_scale[:, None]) ** 2 + (1 - beta2) * g * g).sqrt()
        results = [p * (1 - lr * decay) - lr * momentum / (deviation + eps)]
        for x, levels in (momentum, 127), (deviation, 255):
            scale = x.abs().amax(1) / levels
            results += [(x / scale[:, None]).round(), scale]
        return tuple(results)

    return Row(
        title="8-bit AdamW",
        group=GROUP,
        make_arrays=make_arrays,
        call=call,
        reference=reference,
        tolerance=5e-3,
        baseline=twin("adamw_8bit", *settings),
        bytes=blocks * (14 * width + 16),
    )


def rows(bench):
    return [row(bench) for row in (mamba, gru, ctc, cross_attention, adamw)]
