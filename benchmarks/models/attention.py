"""Attention with dropout, a mask's gradient, sinks, the log-sum-exp or a block mask, and decoding from paged caches."""

import dataclasses
import functools
import math

import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from benchmarks import backward, draws
from benchmarks.harness import Baseline
from benchmarks.models._drawing import drawn
from benchmarks.models._passes import with_passes
from benchmarks.operations.definitions import Row
from benchmarks.operations.drawn import cudnn, fastest
from tiledsl import ops
from tiledsl.ops.attention.dropout import drawn as dropout_words

BLOCK, P = 128, 0.1


def _shape(bench, sampler, shortest=512, longest=8192):
    """Batch, heads, KV heads, tokens and head dim, for about 16,384 tokens."""
    model, tokens = sampler.choice(draws.DECODERS), BLOCK * sampler.log_uniform(shortest // BLOCK, longest // BLOCK)
    full = max(sampler.log_uniform(4096, 16384) // tokens, 1), model.heads, model.kv_heads, tokens, model.head_dim
    return bench.size(full, (1, 2, 1, 2 * BLOCK, 16))


def _plain(q, k, v, bias=None, sinks=None, seen=None, kept=None):
    """Causal. It goes a head at a time and recomputes each, since the scores of all may not fit in memory."""

    def head(h):
        scores = q[:, h] @ k[:, h * k.shape[1] // q.shape[1]].mT * q.shape[3] ** -0.5
        scores = scores if bias is None else scores + bias[:, h]
        mask = torch.ones(scores.shape[1:], dtype=torch.bool, device=q.device).tril()
        scores = (
            scores if bias is not None else scores.masked_fill(~mask if seen is None else ~(mask & seen(h)), -math.inf)
        )
        lse = scores.logsumexp(-1, keepdim=True)
        weights = (scores - (lse if sinks is None else lse.logaddexp(sinks[h]))).exp()
        return (weights if kept is None else weights * kept(h)) @ v[:, h * k.shape[1] // q.shape[1]]

    return torch.stack([torch.utils.checkpoint.checkpoint(head, h, use_reentrant=False) for h in range(q.shape[1])], 1)


def _row_norms(expected):
    """The gradient of the sinks is one row."""
    return expected.norm(dim=-1) if expected.ndim < 4 else backward.row_norms(expected)


def _both_ways(bench, group, shape, ours, plain, name, peer, extra=lambda: (), share=0.5, note="", peer_plain=None):
    """A forward row and one with gradients. `extra` makes further arrays that have gradients."""
    batch, heads, kv_heads, tokens, head_dim = shape

    def make_arrays():
        d_out, *arrays = (
            bench.normal(batch, tokens, n, head_dim).transpose(1, 2) for n in (heads, heads, *[kv_heads] * 2)
        )
        return d_out, *arrays, *extra()

    def row(trains):
        passes = functools.partial(with_passes, trains)
        return Row(
            title=f"{batch} x {heads}/{kv_heads} heads x {tokens}, head dim {head_dim}{note}",
            group=group + (", with gradients" if trains else ", forward"),
            make_arrays=make_arrays,
            call=passes(ours),
            reference=passes(plain, wide=True),
            baseline=Baseline(
                name, fastest(*map(passes, peer)), reference=peer_plain and passes(peer_plain, wide=True)
            ),
            flop=2 * (7 if trains else 2) * batch * heads * tokens**2 * head_dim * share,
            bytes=2 * (4 if trains else 2) * batch * (heads + kv_heads) * tokens * head_dim,
            tolerance=backward.TOLERANCE,
            row_norms=_row_norms,
        )

    return [row(False), row(True)]


CAUSAL = {"is_causal": True, "enable_gqa": True}


def dropout(bench, sampler):
    """The peer draws its own mask, so its result is not checked."""
    shape, seed = _shape(bench, sampler), functools.cache(lambda: torch.tensor([1], device=bench.device))

    def plain(q, k, v):
        queries, keys = (x[..., : q.shape[2]] for x in dropout_words(seed(), q, k))
        least = round(P * 2**32) - 2**31
        return _plain(
            q, k, v, kept=lambda h: (((own := queries[:, h, :, None]) ^ keys[:, h, None]) * own >= least) / (1 - P)
        )

    def ours(*arrays):
        return ops.scaled_dot_product_attention(*arrays, dropout_p=P, seed=seed(), **CAUSAL)

    peers = [functools.partial(each, dropout_p=P, **CAUSAL) for each in (cudnn, scaled_dot_product_attention)]
    rows = _both_ways(bench, "Attention with dropout", shape, ours, plain, "cuDNN or torch's default", peers)
    return [dataclasses.replace(row, baseline=dataclasses.replace(row.baseline, is_unchecked=True)) for row in rows]


def mask_gradient(bench, sampler):
    """A bias for each head, as in T5, Swin and AlphaFold."""
    model, tokens = sampler.choice(draws.ENCODERS), 8 * sampler.log_uniform(32, 256)
    full = max(sampler.log_uniform(4096, 16384) // tokens, 1), model.heads, model.heads, tokens, model.head_dim
    shape = _, heads, _, tokens, _ = bench.size(full, (2, 2, 2, 70, 16))
    peers = "cuDNN or torch's default", [cudnn, scaled_dot_product_attention]
    group, ours = "Attention with a learned bias", ops.scaled_dot_product_attention
    return _both_ways(bench, group, shape, ours, _plain, *peers, lambda: [bench.normal(1, heads, tokens, tokens)], 1)


def sinks(bench, sampler):
    """torch's cuDNN has no sinks, so the peer is the same attention without them, which also computes a log-sum-exp."""
    shape = _shape(bench, sampler)
    given = functools.cache(lambda: bench.normal(shape[1], dtype=torch.float32).requires_grad_())

    def ours(q, k, v, sinks):
        return ops.scaled_dot_product_attention(q, k, v, sinks=sinks, return_lse=True, **CAUSAL)[0]

    def without(attend):
        return lambda q, k, v, sinks: attend(q, k, v)

    peer = (
        "cuDNN, without sinks",
        [without(functools.partial(bench.size(cudnn, scaled_dot_product_attention), **CAUSAL))],
    )
    plain, extra = (lambda q, k, v, sinks: _plain(q, k, v, sinks=sinks)), lambda: [given().detach()]
    group = "Attention with sinks and the log-sum-exp"
    return _both_ways(bench, group, shape, ours, plain, *peer, extra, peer_plain=without(_plain))


def block_sparse(bench, sampler):
    """Causal, with the diagonal, the first column and a random share of the rest. The peer's lists are ready."""
    shape = _, heads, _, tokens, _ = _shape(bench, sampler, 4096, 12288)
    density, count = sampler.uniform(0.1, 0.5), tokens // BLOCK

    @functools.cache
    def blocks():
        mask = torch.rand(heads, count, count, device=bench.device) < density
        mask[..., 0] = True
        return mask.tril(-1) | torch.eye(count, dtype=torch.bool, device=bench.device)

    @functools.cache
    def lists():
        parts = (x[None].int() for x in (blocks().triu(), blocks().tril(-1)))
        fields = [y.int() for x in parts for y in (x.sum(-1), x.argsort(dim=-1, descending=True, stable=True))]
        return BlockMask.from_kv_blocks(*fields, BLOCK_SIZE=BLOCK, mask_mod=lambda b, h, query, key: query >= key)

    def plain(*arrays):
        return _plain(*arrays, seen=lambda h: blocks()[h].repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1))

    def ours(*arrays):
        return ops.scaled_dot_product_attention(*arrays, block_mask=blocks(), **CAUSAL)

    flex = bench.compile(flex_attention)
    peer = (
        "FlexAttention",
        [
            bench.size(
                lambda *x: flex(*x, block_mask=lists(), enable_gqa=True), lambda *x: plain(*(y.float() for y in x))
            )
        ],
    )
    share, note = density / 2 + 1.5 * (1 - density) / count, f", density {density:.2f}"
    return _both_ways(bench, "Block-sparse attention", shape, ours, plain, *peer, share=share, note=note)


def _paged(bench, sampler, group, heads, kv_heads, head_dim, tokens, page, dtype=torch.bfloat16, latent=None):
    """Caches of 0.25 to 2 GB, for sequences of half to all of the longest length. The measure is a copy's bandwidth."""
    row_bytes = kv_heads * head_dim * dtype.itemsize * (1 if latent else 2)
    batch = sampler.log_uniform(16, 256)
    pages = max(sampler.log_uniform(2**28, 2**31) // (row_bytes * batch * page), 2)
    batch, pages = bench.size((batch, pages), (2, 3))
    lengths = [sampler.randint(pages * page // 2, pages * page) for _ in range(batch)]

    def make_arrays():
        caches = [bench.normal(batch * pages, page, kv_heads, head_dim, dtype=dtype) for _ in range(1 if latent else 2)]
        table = torch.randperm(batch * pages, dtype=torch.int32, device=bench.device).reshape(batch, pages)
        counts, one = torch.tensor(lengths, dtype=torch.int32, device=bench.device), torch.ones((), device=bench.device)
        return bench.normal(batch, tokens, heads, head_dim), *caches, table, counts, one

    def call(*arrays):
        scales = dict.fromkeys(("k_scale", "v_scale")[: 2 * (dtype.itemsize == 1)], arrays[-1])
        return ops.mla_decode(*arrays[:-1], latent) if latent else ops.paged_attention(*arrays[:-1], **scales)

    def reference(q, *rest):
        def one(b, length):
            k, v = (x[rest[-3][b]].flatten(0, 1)[:length].float() for x in (rest[0], rest[-4]))
            scores = torch.einsum("tgrd,sgd->grts", q[b].float().unflatten(1, (kv_heads, -1)), k) * head_dim**-0.5
            seen = torch.ones(tokens, length, dtype=torch.bool, device=q.device).tril(length - tokens)
            return torch.einsum("grts,sgd->tgrd", scores.masked_fill(~seen, -math.inf).softmax(-1), v[..., :latent])

        return torch.stack([one(*each) for each in enumerate(lengths)]).flatten(2, 3)

    return Row(
        title=f"{batch} x {tokens} queries, {heads}/{kv_heads} heads of {head_dim}, {pages} pages of {page}",
        group=group,
        make_arrays=make_arrays,
        call=call,
        reference=reference,
        flop=2 * sum(lengths) * tokens * heads * (head_dim + (latent or head_dim)),
        bytes=sum(lengths) * row_bytes + 2 * batch * tokens * heads * (head_dim + (latent or head_dim)),
    )


def latent(bench, sampler):
    """DeepSeek's and Kimi's heads, whole or under tensor parallelism."""
    few = _paged(bench, sampler, "MLA decode, few heads", sampler.choice([8, 16, 32]), 1, 576, 1, 64, latent=512)
    heads, tokens = sampler.choice([(128, 1), (128, 2), (64, 2)])
    return [few, _paged(bench, sampler, "MLA decode, many heads", heads, 1, 576, tokens, 64, latent=512)]


def several_queries(bench, sampler):
    *_, heads, kv_heads, head_dim, _ = sampler.choice(draws.DECODERS)
    sizes = heads, kv_heads, head_dim, sampler.randint(2, 8), sampler.choice([16, 64, 128])
    return _paged(bench, sampler, "Paged attention, several queries", *sizes)


def fp8_cache(bench, sampler):
    *_, heads, kv_heads, head_dim, _ = sampler.choice(draws.DECODERS)
    sizes = heads, kv_heads, head_dim, 1, sampler.choice([16, 64, 128])
    return _paged(bench, sampler, "Paged attention, fp8 cache", *sizes, torch.float8_e4m3fn)


def drawn_rows(bench):
    return drawn(bench, dropout, mask_gradient, sinks, block_sparse, latent, several_queries, fp8_cache)
