"""LLM inference: quantized weights, MLA decode, LoRA, expert routing and sampling."""

import math

import numpy as np
import torch

import tiledsl as tile
from benchmarks.batches import twins_of
from benchmarks.operations.definitions import Row
from tiledsl.integrations.launching import launch

twin = twins_of(__name__)


@tile.kernel
def gptq_gemm(x, packed, scales, zeros, y, BM: tile.Const = tile.auto, BN: tile.Const = tile.auto):
    """`x` times 4-bit weights, packed eight to a word along K, with a scale and a zero point for each 128."""
    (M, K), N = x.shape, y.shape[1]
    for m, n in tile.grid(tile.tiles(M, BM), tile.tiles(N, BN)):
        acc = tile.zeros((BM, BN), tile.float32)
        for k in tile.tiles(K, 128):
            codes = tile.unpack(packed[tile.span(k.number * 16, 16), n], 4, axis=0)
            w = (codes.astype(x.dtype) - zeros[k.number, n]) * scales[k.number, n]
            acc += x[m, k] @ w
        y[m, n] = acc


def gptq(bench):
    m, n, k = bench.size((48, 28672, 8192), (20, 72, 256))

    def make_arrays():
        packed = torch.randint(-(2**31), 2**31, (k // 8, n), dtype=torch.int32, device=bench.device)
        scales = (0.005 + 0.01 * torch.rand(k // 128, n, device=bench.device)).half()
        zeros = torch.randint(6, 10, (k // 128, n), device=bench.device).half()
        return bench.normal(m, k, dtype=torch.float16), packed, scales, zeros

    def call(x, *weights):
        launch(gptq_gemm, x, *weights, y := x.new_empty(m, n))
        return y

    def reference(x, packed, scales, zeros):
        codes = torch.stack([(packed >> shift & 15).byte() for shift in range(0, 32, 4)], 1).view(-1, 128, n)
        return x.float() @ codes.float().sub_(zeros[:, None]).mul_(scales[:, None]).view(k, n)

    return Row(
        title="GPTQ W4A16 GEMM",
        group="Batch 2",
        make_arrays=make_arrays,
        call=call,
        reference=reference,
        baseline=twin("gptq"),
        flop=2 * m * n * k,
        bytes=k * n // 2 + k * n // 32 + 2 * m * (k + n),
    )


@tile.kernel
def mla_decode(q, cache, table, lengths, out, scale):
    """One token's attention over a paged cache whose entries are a latent vector and a rotary key."""
    batch, heads, latent = out.shape
    page_size, latent = int(cache.shape[1]), int(latent)
    for b in tile.grid(batch):
        q_latent, q_rope = q[b, :, :latent], q[b, :, latent:]
        top, total = tile.full((heads,), -math.inf), tile.zeros((heads,))
        acc = tile.zeros((heads, latent))
        for n in tile.tiles(lengths[b], page_size):
            page = table[b, n.number]
            kv, k_rope = cache[page, :, :latent], cache[page, :, latent:]
            scores = (q_latent @ kv.T + q_rope @ k_rope.T) * scale
            scores = tile.where(n.valid[None, :], scores, -math.inf)
            new_top = tile.maximum(top, scores.max(axis=1))
            p, alpha = tile.exp2(scores - new_top[:, None]), tile.exp2(top - new_top)
            total = total * alpha + p.sum(axis=1)
            acc = acc * alpha[:, None] + p.astype(kv.dtype) @ kv
            top = new_top
        out[b] = acc / total[:, None]


def mla(bench):
    batch, heads, latent, rope, pages = bench.size((256, 16, 512, 64, 18), (3, 16, 64, 16, 3))
    dtype = bench.size(torch.bfloat16, torch.float16)
    counts = np.random.default_rng(0).integers(pages * 16, pages * 64, batch)
    scale = math.log2(math.e) / math.sqrt(latent + rope)

    def make_arrays():
        q = bench.normal(batch, heads, latent + rope, dtype=dtype)
        cache = bench.normal(batch * pages, 64, latent + rope, dtype=dtype)
        table = torch.randperm(batch * pages, device=bench.device).int().view(batch, pages)
        return q, cache, table, torch.tensor(counts, dtype=torch.int32, device=bench.device)

    def call(q, *arrays):
        launch(mla_decode, q, *arrays, out := q.new_empty(batch, heads, latent), scale)
        return out

    def reference(q, cache, table, lengths):
        keys = cache[table.long()].flatten(1, 2).float()
        hidden = torch.arange(pages * 64, device=q.device) >= lengths[:, None, None]
        scores = (q.float() @ keys.mT * (scale * math.log(2))).masked_fill(hidden, -math.inf)
        return scores.softmax(-1) @ keys[..., :latent]

    return Row(
        title="Paged MLA decode",
        group="Batch 2",
        make_arrays=make_arrays,
        call=call,
        reference=reference,
        baseline=twin("mla", latent, scale),
        flop=2 * int(counts.sum()) * heads * (2 * latent + rope),
        bytes=2 * int(counts.sum()) * (latent + rope) + 2 * batch * heads * (2 * latent + rope),
    )


@tile.kernel
def lora_expand(y, low, up, starts, adapters, out, longest, scale, BM: tile.Const = 64, BN: tile.Const = 128):
    """`y` plus each request's low-rank rows times its adapter's up projection. Adapter -1 adds nothing."""
    for r, i, n in tile.grid(adapters.shape[0], tile.cdiv(longest, BM), tile.tiles(y.shape[1], BN)):
        first, stop = starts[r] + i * BM, starts[r + 1]
        if first >= stop:
            continue
        m = tile.span(first, BM, stop)
        result = y[m, n].astype(tile.float32)
        if adapters[r] >= 0:
            result += scale * (low[m, :] @ up[adapters[r], n, :].T)
        out[m, n] = result


def lora(bench):
    requests, tokens, n, rank, loaded = bench.size((40, 9000, 5120, 32, 12), (4, 190, 136, 16, 3))
    dtype = bench.size(torch.bfloat16, torch.float16)
    rng = np.random.default_rng(0)
    counts = rng.multinomial(tokens, rng.dirichlet(np.full(requests, 6.0)))
    bounds, longest = [0, *counts.cumsum().tolist()], int(counts.max())
    chosen = [r % (loaded + 1) - 1 for r in range(requests)]

    def make_arrays():
        shapes = (tokens, n), (tokens, rank), (loaded, n, rank)
        tables = (torch.tensor(each, dtype=torch.int32, device=bench.device) for each in (bounds, chosen))
        return *(bench.normal(*shape, dtype=dtype) for shape in shapes), *tables

    def call(y, *arrays):
        launch(lora_expand, y, *arrays, out := torch.empty_like(y), longest, 0.25)
        return out

    def reference(y, low, up, *_):
        out = y.float()
        for r, adapter in enumerate(chosen):
            if adapter >= 0:
                m = slice(bounds[r], bounds[r + 1])
                out[m] += 0.25 * low[m].float() @ up[adapter].float().T
        return out

    return Row(
        title="Multi-LoRA expand (SGMV)",
        group="Batch 2",
        make_arrays=make_arrays,
        call=call,
        reference=reference,
        baseline=twin("lora", longest, 0.25),
        flop=2 * int(counts[np.array(chosen) >= 0].sum()) * n * rank,
        bytes=4 * tokens * n + 2 * rank * (tokens + loaded * n),
    )


@tile.kernel
def route_by_groups(scores, bias, weights, experts, GROUPS: tile.Const = 8, KEPT: tile.Const = 4, BT: tile.Const = 8):
    """DeepSeek-V3's routing: the top experts of the groups whose two best biased scores sum highest."""
    for t in tile.grid(tile.tiles(scores.shape[0], BT)):
        affinity = scores[t, :]
        grouped = (affinity + bias[:]).reshape(BT, GROUPS, -1)
        best_two, _ = tile.topk(grouped, 2)
        _, groups = tile.topk(best_two.sum(axis=2), KEPT)
        kept = (groups[:, None, :] == tile.arange(GROUPS)[None, :, None]).any(axis=2)
        _, ids = tile.topk(tile.where(kept[:, :, None], grouped, -math.inf).reshape(BT, -1), int(experts.shape[1]))
        picked = tile.take_along_axis(affinity, ids, axis=1)
        weights[t, :] = picked / picked.sum(axis=1, keepdims=True)
        experts[t, :] = ids


def routing(bench):
    tokens, experts = bench.size((30000, 256), (21, 64))

    def make_arrays():
        scores = bench.normal(tokens, experts, dtype=torch.float32).sigmoid()
        return scores, bench.normal(experts, scale=0.05, dtype=torch.float32)

    def call(scores, bias):
        results = scores.new_empty(tokens, 8), scores.new_empty(tokens, 8, dtype=torch.int32)
        launch(route_by_groups, scores, bias, *results)
        return results

    def reference(scores, bias):
        grouped = (scores + bias).view(tokens, 8, -1)
        dropped = grouped.topk(2).values.sum(2).argsort(dim=1, descending=True, stable=True)[:, 4:]
        grouped.scatter_(1, dropped[..., None].expand(-1, -1, experts // 8), -math.inf)
        ids = grouped.flatten(1).argsort(dim=1, descending=True, stable=True)[:, :8]
        picked = scores.gather(1, ids)
        return picked / picked.sum(1, keepdim=True), ids.float()

    return Row(
        title="Group-limited top-8 MoE routing",
        group="Batch 2",
        make_arrays=make_arrays,
        call=call,
        reference=reference,
        tolerance=1e-5,
        baseline=twin("routing"),
        bytes=4 * tokens * (experts + 16),
    )


@tile.kernel
def sample_min_p(logits, uniform, tokens, cutoff, scale, BLOCK: tile.Const = 4096):
    """A token by inverse CDF, among those whose logit is at least the greatest plus `cutoff`."""
    batch, vocabulary = logits.shape
    for b in tile.grid(batch):
        top = -math.inf
        for v in tile.tiles(vocabulary, BLOCK):
            top = tile.maximum(top, tile.load(logits.at[b, v], fill=-math.inf).astype(tile.float32).max())

        def weights(v, b=b, top=top):
            gap = logits[b, v].astype(tile.float32) - top
            return tile.where(v.valid & (gap >= cutoff), tile.exp2(gap * scale), 0.0)

        total = 0.0
        for v in tile.tiles(vocabulary, BLOCK):
            total += weights(v).sum()
        left, token = uniform[b] * total, vocabulary - 1
        for v in tile.tiles(vocabulary, BLOCK):
            p = weights(v)
            mass = p.sum()
            if mass > left:
                token = v.start + (tile.cumsum(p) <= left).sum()
                break
            left -= mass
        tokens[b] = token


def sampling(bench):
    batch, vocabulary = bench.size((256, 151936), (5, 9001))
    dtype = bench.size(torch.bfloat16, torch.float16)
    temperature = 0.8
    cutoff, scale = temperature * math.log(0.02), math.log2(math.e) / temperature

    def make_arrays():
        return bench.normal(batch, vocabulary, scale=2.0, dtype=dtype), 0.999 * torch.rand(batch, device=bench.device)

    def call(logits, uniform):
        launch(sample_min_p, logits, uniform, tokens := logits.new_empty(batch, dtype=torch.int32), cutoff, scale)
        return tokens

    def error(results, logits, uniform):
        """How far a draw lies outside its token's step of the CDF."""
        gap = logits.double() - logits.amax(1, keepdim=True)
        p = (gap / temperature).masked_fill(gap < cutoff, -math.inf).softmax(1)
        tokens = results[0].long().clamp(0, vocabulary - 1)[:, None]
        above = p.cumsum(1).gather(1, tokens)[:, 0] - uniform
        return torch.maximum(-above, above - p.gather(1, tokens)[:, 0]).clamp(min=0).max().item()

    return Row(
        title="Min-p sampling",
        group="Batch 2",
        make_arrays=make_arrays,
        call=call,
        error=error,
        tolerance=1e-5,
        baseline=twin("sampling", cutoff, scale),
        bytes=2 * batch * vocabulary,
    )


def rows(bench):
    return [make(bench) for make in (gptq, mla, lora, routing, sampling)]
