"""Transformer training: fused linear layers, attention, a norm's gradient and a loss."""

import math

import torch
from torch.nn import functional

import tiledsl as tile
from benchmarks.batches import twins_of
from benchmarks.operations.definitions import Row
from tiledsl.integrations.launching import launch

GROUP = "Batch 1"
twin = twins_of(__name__)


@tile.kernel
def linear_gelu(x, w, bias, z, y, BM: tile.Const = tile.auto, BN: tile.Const = tile.auto, BK: tile.Const = tile.auto):
    """`z = x @ w.T + bias`, kept for the backward pass, and `y = gelu(z)`."""
    (M, K), N = x.shape, w.shape[0]
    for m, n in tile.grid(tile.tiles(M, BM), tile.tiles(N, BN)):
        acc = tile.zeros((BM, BN), tile.float32)
        for k in tile.tiles(K, BK):
            acc += x[m, k] @ w[n, k].T
        acc += bias[n][None, :]
        z[m, n] = acc
        y[m, n] = 0.5 * acc * (1 + tile.erf(acc * math.sqrt(0.5)))


def linear_gelu_row(bench, dtype):
    m, n, k = bench.size((8192, 6400, 1600), (150, 136, 72))

    def call(x, w, bias):
        launch(linear_gelu, x, w, bias, z := x.new_empty(m, n), y := x.new_empty(m, n))
        return z, y

    def reference(x, w, bias):
        z = functional.linear(x.float(), w.float(), bias.float())
        return z, functional.gelu(z)

    return Row(
        title="Linear, bias and GELU, with the pre-activation",
        group=GROUP,
        make_arrays=lambda: (
            bench.normal(m, k, dtype=dtype),
            bench.normal(n, k, scale=k**-0.5, dtype=dtype),
            bench.normal(n, dtype=dtype),
        ),
        call=call,
        reference=reference,
        baseline=twin("linear_gelu"),
        flop=2 * m * n * k,
        bytes=2 * (m * k + n * k + 2 * m * n),
    )


@tile.kernel
def linear_wgrad(dy, x, dw, db, BN: tile.Const = 128, BK: tile.Const = 128, BT: tile.Const = 64):
    """The gradients of a linear layer's weight and bias."""
    tokens, N = dy.shape
    for n, k in tile.grid(tile.tiles(N, BN), tile.tiles(x.shape[1], BK)):
        acc = tile.zeros((BN, BK))
        total = tile.zeros((BN,))
        for t in tile.tiles(tokens, BT):
            grad = dy[t, n]
            acc = tile.dot(grad.T, x[t, k], acc)
            if k.number == 0:
                total += grad.sum(axis=0)
        dw[n, k] = acc
        if k.number == 0:
            db[n] = total


def linear_wgrad_row(bench, dtype):
    tokens, n, k = bench.size((8192, 4800, 1600), (150, 136, 200))

    def call(dy, x):
        dw, db = x.new_empty(n, k, dtype=torch.float32), x.new_empty(n, dtype=torch.float32)
        launch(linear_wgrad, dy, x, dw, db)
        return dw, db

    return Row(
        title="Weight and bias gradients of a linear layer",
        group=GROUP,
        make_arrays=lambda: (bench.normal(tokens, n, dtype=dtype), bench.normal(tokens, k, dtype=dtype)),
        call=call,
        reference=lambda dy, x: (dy.float().T @ x.float(), dy.float().sum(0)),
        tolerance=2e-3,
        baseline=twin("linear_wgrad"),
        flop=2 * tokens * n * k,
        bytes=2 * tokens * (n + k) + 4 * n * k,
    )


@tile.kernel
def window_attention(q, k, v, slopes, out, lse, window, BM: tile.Const = 128, BN: tile.Const = 64):
    """Causal grouped-query attention over the last `window` keys, with ALiBi, and its log-sum-exp."""
    B, S, H, D = q.shape
    group = H // k.shape[2]
    for b, h, m in tile.grid(B, H, tile.tiles(S, BM)):
        queries, slope = q[b, m, h, :], slopes[h]
        top = tile.full((BM,), -1e30)
        total = tile.zeros((BM,))
        acc = tile.zeros((BM, D))
        for n in tile.tiles(max(m.start - window, 0), m.stop, BN):
            distance = m.index[:, None] - n.index[None, :]
            scores = queries @ k[b, n, h // group, :].T * (1 / math.sqrt(D)) - slope * distance
            scores = tile.where((distance >= 0) & (distance < window), scores, -math.inf)
            new_top = tile.maximum(top, scores.max(axis=1))
            p = tile.exp(scores - new_top[:, None])
            alpha = tile.exp(top - new_top)
            total = total * alpha + p.sum(axis=1)
            acc = acc * alpha[:, None] + p.astype(v.dtype) @ v[b, n, h // group, :]
            top = new_top
        out[b, m, h, :] = acc / total[:, None]
        lse[b, h, m] = top + tile.log(total)


def window_attention_row(bench, dtype):
    b, s, h, kv_heads, d, window = bench.size((2, 4096, 16, 4, 128, 1024), (1, 460, 4, 2, 32, 270))

    def make_arrays():
        slopes = torch.exp2(-8 / h * torch.arange(1, h + 1, device=bench.device))
        return *(bench.normal(b, s, heads, d, dtype=dtype) for heads in (h, kv_heads, kv_heads)), slopes

    def call(q, k, v, slopes):
        launch(window_attention, q, k, v, slopes, out := torch.empty_like(q), lse := slopes.new_empty(b, h, s), window)
        return out, lse

    def reference(q, k, v, slopes):
        distance = torch.arange(s, device=q.device)[:, None] - torch.arange(s, device=q.device)
        hidden = (distance < 0) | (distance >= window)
        outs, lses = [], []
        for head in range(h):
            keys, values = (x[:, :, head // (h // kv_heads)].float() for x in (k, v))
            scores = q[:, :, head].float() @ keys.mT * d**-0.5 - slopes[head] * distance
            scores.masked_fill_(hidden, -math.inf)
            outs.append(scores.softmax(-1) @ values)
            lses.append(scores.logsumexp(-1))
        return torch.stack(outs, 2), torch.stack(lses, 1)

    return Row(
        title="Sliding-window GQA with ALiBi",
        group=GROUP,
        make_arrays=make_arrays,
        call=call,
        reference=reference,
        baseline=twin("window_attention", window),
        flop=4 * b * h * d * window * (s - window / 2),
        bytes=4 * b * s * d * (h + kv_heads),
    )


@tile.kernel
def rms_norm_backward(dy, dresidual, x, w, rstd, dx, dw, ROWS: tile.Const = 32):
    """RMSNorm's gradients, with that of the residual stream added to `dx`."""
    M, N = x.shape
    for block in tile.grid(tile.cdiv(M, ROWS)):
        weight = w[:].astype(tile.float32)
        partial = tile.zeros((N,))
        for row in range(block * ROWS, min((block + 1) * ROWS, M)):
            grad = dy[row, :].astype(tile.float32)
            normed = x[row, :].astype(tile.float32) * rstd[row]
            weighted = grad * weight
            dx[row, :] = (weighted - normed * (weighted * normed).mean()) * rstd[row] + dresidual[row, :]
            partial += grad * normed
        tile.atomic_add(dw.at[:], partial)


def rms_norm_backward_row(bench, dtype):
    m, n = bench.size((16384, 3584), (70, 200))

    def make_arrays():
        dy, dresidual, x = (bench.normal(m, n, dtype=dtype) for _ in range(3))
        return dy, dresidual, x, bench.normal(n, dtype=dtype), (x.float().square().mean(1) + 1e-6).rsqrt()

    def call(dy, dresidual, x, w, rstd):
        launch(rms_norm_backward, dy, dresidual, x, w, rstd, dx := torch.empty_like(x), dw := rstd.new_zeros(n))
        return dx, dw

    def reference(dy, dresidual, x, w, rstd):
        normed, weighted = x * rstd[:, None], dy.float() * w
        dx = (weighted - normed * (weighted * normed).mean(1, keepdim=True)) * rstd[:, None]
        return dx + dresidual, (dy * normed).sum(0)

    return Row(
        title="RMSNorm backward with a residual",
        group=GROUP,
        make_arrays=make_arrays,
        call=call,
        reference=reference,
        baseline=twin("rms_norm_backward"),
        bytes=8 * m * n,
    )


@tile.kernel
def cross_entropy(logits, labels, losses, grads, z_weight, BLOCK: tile.Const = 4096):
    """Each token's cross entropy plus z-loss, and the gradient of that."""
    tokens, vocab = logits.shape
    for t in tile.grid(tokens):
        label = labels[t]
        top, total = -math.inf, 0.0
        for n in tile.tiles(vocab, BLOCK):
            x = tile.where(n.valid, logits[t, n].astype(tile.float32), -math.inf)
            new_top = max(top, x.max())
            total = total * tile.exp(top - new_top) + tile.exp(x - new_top).sum()
            top = new_top
        lse = top + tile.log(total)
        losses[t] = lse - logits[t, label] + z_weight * lse**2
        for n in tile.tiles(vocab, BLOCK):
            p = tile.exp(logits[t, n] - lse) * (1 + 2 * z_weight * lse)
            grads[t, n] = tile.where(n.index == label, p - 1, p)


def cross_entropy_row(bench, dtype):
    tokens, vocab = bench.size((2048, 50304), (7, 5000))
    z_weight = 1e-4

    def call(logits, labels):
        losses, grads = logits.new_empty(tokens, dtype=torch.float32), torch.empty_like(logits)
        launch(cross_entropy, logits, labels, losses, grads, z_weight)
        return losses, grads

    def reference(logits, labels):
        x = logits.float()
        lse = x.logsumexp(1)
        grads = x.softmax(1) * (1 + 2 * z_weight * lse[:, None])
        grads -= labels[:, None].eq(torch.arange(vocab, device=x.device)).float()
        return functional.cross_entropy(x, labels, reduction="none") + z_weight * lse**2, grads

    return Row(
        title="Cross entropy with z-loss and gradient",
        group=GROUP,
        make_arrays=lambda: (
            bench.normal(tokens, vocab, scale=3, dtype=dtype),
            torch.randint(vocab, (tokens,), device=bench.device),
        ),
        call=call,
        reference=reference,
        baseline=twin("cross_entropy", z_weight),
        bytes=4 * tokens * vocab,
    )


def rows(bench):
    dtype = bench.size(torch.bfloat16, torch.float16)
    makers = linear_gelu_row, linear_wgrad_row, window_attention_row, rms_norm_backward_row, cross_entropy_row
    return [make(bench, dtype) for make in makers]
