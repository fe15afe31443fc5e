"""Selection and sampling beside torch, the losses' options beside the plain loss, and AdamW."""

import functools

import torch
from torch.nn.functional import cross_entropy

from benchmarks import draws
from benchmarks.harness import Baseline
from benchmarks.models._drawing import drawn, typical_norms
from benchmarks.operations.definitions import Row, gradients
from tiledsl import ops


def topk(bench, sampler):
    """Over a vocabulary, a router's experts, and the keys of DeepSeek's sparse attention."""
    vocabulary = (
        sampler.log_uniform(1, 256),
        sampler.choice(draws.DECODERS).vocabulary,
        sampler.choice([5, 20, 50, 100]),
    )
    router = sampler.log_uniform(256, 16384), sampler.choice([32, 64, 128, 256]), sampler.choice([4, 8])
    indexer = sampler.log_uniform(16, 512), sampler.log_uniform(8192, 131072), 2048
    rows, length, k = bench.size(sampler.choice([vocabulary, vocabulary, router, indexer]), (2, 600, 5))
    dtype = sampler.choice([torch.bfloat16, torch.float32])

    def error(results, x):
        return not (results[0].equal(x.topk(k).values) and results[0].equal(x.gather(1, results[1])))

    return Row(
        title=f"{k} of {rows}x{length}, {str(dtype)[6:]}",
        group="topk",
        make_arrays=lambda: (bench.normal(rows, length, dtype=dtype),),
        call=lambda x: ops.topk(x, k),
        error=error,
        baseline=Baseline("torch", lambda x: tuple(x.topk(k))),
        bytes=rows * length * dtype.itemsize,
    )


def knn(bench, sampler):
    """The peer ranks rounded bfloat16 scores, which is the cheapest way in torch, and so is not checked."""
    full = sampler.log_uniform(16, 2048), sampler.log_uniform(20_000, 500_000), sampler.choice([128, 384, 768, 1024])
    (queries, count, width), k = bench.size(full, (3, 200, 16)), sampler.choice([1, 10, 32, 100])

    def theirs(x, points):
        return tuple(
            torch.addmm(torch.linalg.vector_norm(points, dim=1).square(), x, points.T, alpha=-2).topk(k, largest=False)
        )

    def error(results, x, points):
        own = (points[results[1]].float() - x[:, None]).norm(dim=-1)
        best = torch.cdist(x.float(), points.float()).topk(k, largest=False).values
        return max((found / best - 1).abs().max() for found in (results[0], own))

    return Row(
        title=f"{k} of {count} points of {width}, for {queries} queries",
        group="Nearest neighbours",
        make_arrays=lambda: (bench.normal(queries, width), bench.normal(count, width)),
        call=lambda *arrays: ops.knn(*arrays, k),
        error=error,
        tolerance=1e-5,
        baseline=Baseline("torch", theirs, is_unchecked=True),
        flop=2 * queries * count * width,
        bytes=2 * count * width,
    )


def sampling(bench, sampler):
    rows, length = bench.size((sampler.log_uniform(1, 256), sampler.choice(draws.DECODERS).vocabulary), (2, 300))
    top_k, top_p = sampler.choice([None, 20, 50]), sampler.choice([0.8, 0.9, 0.95])

    def theirs(x):
        best, order = x.topk(top_k) if top_k else x.sort(descending=True)
        probs = (best / 0.7).softmax(1)
        probs = probs * (probs.cumsum(1) - probs < top_p)
        return order.gather(1, (probs / torch.empty_like(probs).exponential_()).argmax(1, keepdim=True))[:, 0]

    def error(results, x):
        """By how much the tokens above the drawn one exceed `top_p`."""
        best = x.topk(top_k).values if top_k else x
        return (((best / 0.7).softmax(1) * (best > x.gather(1, results[0][:, None]))).sum(1) - top_p).max().clamp(min=0)

    return Row(
        title=f"{rows}x{length}, top-k {top_k}, top-p {top_p}",
        group="Sampling",
        make_arrays=lambda: (bench.normal(rows, length, scale=2, dtype=torch.float32),),
        call=functools.partial(ops.sample, temperature=0.7, top_k=top_k, top_p=top_p),
        error=error,
        tolerance=1e-4,
        baseline=Baseline("torch", theirs),
        bytes=4 * rows * length,
    )


def losses(bench, sampler):
    rows, length = bench.size((sampler.log_uniform(1024, 4096), sampler.choice(draws.DECODERS).vocabulary), (3, 50))

    def passes(loss, wide=False, **options):
        return lambda x, target: gradients(lambda x: loss(x, target, **options), [x.float() if wide else x])

    def plain(x, target, softcap=None, **options):
        return cross_entropy(softcap * (x / softcap).tanh() if softcap else x, target, **options)

    return [
        Row(
            title=f"{rows}x{length}, with gradients",
            group=group,
            make_arrays=lambda: (
                bench.normal(rows, length, scale=3),
                torch.randint(length, (rows,), device=bench.device),
            ),
            call=passes(ops.cross_entropy, **options),
            reference=passes(plain, wide=True, **options),
            baseline=Baseline("the plain loss", passes(ops.cross_entropy), reference=passes(plain, wide=True)),
            bytes=6 * rows * length,
            row_norms=typical_norms,
        )
        for group, options in {"Label smoothing": {"label_smoothing": 0.1}, "Soft-capping": {"softcap": 30.0}}.items()
    ]


def adamw(bench, sampler):
    """The layers of a decoder, up to about 300 million elements. The measure is a copy's bandwidth."""
    hidden, mlp, heads, kv_heads, head_dim, _ = sampler.choice([x for x in draws.DECODERS if x.hidden <= 2560])
    layer = [hidden] * 2 + [hidden * mlp] * 3 + [hidden * head_dim * n for n in (heads, heads, kv_heads, kv_heads)]
    sizes = bench.size(layer * max(3 * 10**8 // sum(layer), 1), [5, 4100])
    dtype = sampler.choice([torch.bfloat16, torch.float32])

    def call(*arrays):
        ops.adamw(*(arrays[at::4] for at in range(4)), 10)
        return arrays[-1][:1].clone()

    def error(results, *arrays):
        """Of one more step, since the timing has taken many."""
        ours, theirs = ([x.to(each, copy=True) for x in arrays] for each in (dtype, torch.float32))
        call(*ours)
        steps = [torch.full((), 10.0, device=bench.device) for _ in sizes]
        settings = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "weight_decay": 1e-2, "eps": 1e-8}
        torch._fused_adamw_(*(theirs[at::4] for at in range(4)), [], steps, **settings, amsgrad=False, maximize=False)
        return max((x - y).abs().max() / y.abs().max() for x, y in zip(ours, theirs, strict=True))

    return Row(
        title=f"{len(sizes)} tensors, {sum(sizes) // 10**6} million elements, {str(dtype)[6:]}",
        group="AdamW",
        make_arrays=lambda: tuple(bench.normal(size, dtype=dtype).abs_() for size in sizes for _ in range(4)),
        call=call,
        error=error,
        tolerance=torch.finfo(dtype).eps * 4,
        bytes=7 * sum(sizes) * dtype.itemsize,
    )


def drawn_rows(bench):
    return drawn(bench, topk, knn, sampling, losses, adamw)
