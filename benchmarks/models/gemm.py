"""A whole MoE layer, batched LoRA, and quantized layers."""

import torch
from torch.nn.functional import silu

from benchmarks import draws
from benchmarks.harness import Baseline
from benchmarks.models._drawing import drawn
from benchmarks.operations.definitions import Row
from benchmarks.operations.gemm_grouped import by_groups
from tiledsl import ops

TOP_K = {8: 2, 16: 2, 32: 4, 60: 4, 64: 8, 128: 8}


def _torch_moe(x, w1, w2, logits, top_k, multiply=torch._grouped_mm):
    best, chosen = logits.topk(top_k)
    experts, order = chosen.flatten().sort()
    offs = torch.searchsorted(experts, torch.arange(len(w1), device=x.device), right=True, out_int32=True)
    gate, up = multiply(x[order // top_k], w1.mT, offs).chunk(2, 1)
    rows = multiply(silu(gate) * up, w2.mT, offs)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return (rows[places].unflatten(0, (-1, top_k)) * best.softmax(1)[..., None]).sum(1).to(rows.dtype)


def moe(bench, sampler):
    full = *sampler.choice(draws.MOE), sampler.log_uniform(16, 8192)
    experts, inner, hidden, tokens = bench.size(full, (8, 16, 32, 20))
    top_k, compiled = TOP_K[experts], bench.compile(_torch_moe)

    def make_arrays():
        w1, w2 = (bench.normal(experts, n, k, scale=k**-0.5) for n, k in ((2 * inner, hidden), (hidden, inner)))
        return bench.normal(tokens, hidden), w1, w2, bench.normal(tokens, experts, dtype=torch.float32)

    return Row(
        title=f"{tokens} tokens, {top_k} of {experts} experts of {hidden} by {inner}",
        group="MoE layer",
        make_arrays=make_arrays,
        call=lambda *arrays: ops.moe(*arrays, top_k),
        reference=lambda *arrays: _torch_moe(*arrays, top_k, by_groups),
        baseline=Baseline("torch.compile with torch._grouped_mm", lambda *arrays: compiled(*arrays, top_k)),
        flop=6 * tokens * top_k * hidden * inner,
        bytes=6 * min(experts, tokens * top_k) * hidden * inner + 4 * tokens * hidden,
    )


def _layer(sampler, least_bytes=0):
    while True:
        model = sampler.choice(draws.DECODERS)
        hidden, qkv = model.hidden, (model.heads + 2 * model.kv_heads) * model.head_dim
        N, K = sampler.choice(
            [(qkv, hidden), (hidden, model.heads * model.head_dim), (2 * model.mlp, hidden), (hidden, model.mlp)]
        )
        if least_bytes < 2 * N * K:
            return N, K


def _base(reference):
    return Baseline("the base layer in bfloat16 cuBLAS", lambda x, w, *_: x @ w.T, reference=reference)


def lora(bench, sampler):
    """Eight adapters of rank 16. Up to 256 rows are one token of each request, and more are 16 requests' prompts."""
    M, N, K = bench.size((sampler.log_uniform(8, 8192), *_layer(sampler)), (20, 40, 32))

    def make_arrays():
        ids = torch.randint(8, (M if M <= 256 else 16,), dtype=torch.int32, device=bench.device)
        weights = (bench.normal(*shape, scale=shape[-1] ** -0.5) for shape in ((N, K), (8, 16, K), (8, N, 16)))
        return bench.normal(M, K), *weights, ids[torch.arange(M, device=bench.device) * len(ids) // M]

    def reference(x, w, a, b, ids):
        x, w, a, b = (each.float() for each in (x, w, a, b))
        return x @ w.T + sum(x @ a[e].T @ b[e].T * (ids == e)[:, None] for e in range(8))

    return Row(
        title=f"{M}x{N}x{K}",
        group="Batched LoRA",
        make_arrays=make_arrays,
        call=ops.lora_linear,
        reference=reference,
        baseline=_base(lambda x, w, *_: x.float() @ w.float().T),
        flop=2 * M * N * K,
        bytes=2 * (N * K + M * K + M * N),
    )


def _four_bits(bench, sampler, group, pack):
    N, K = bench.size(_layer(sampler, 100e6), (32, 256))

    def make_arrays():
        packed = pack(N, K)
        return bench.normal(16, K), ops.dequantize(packed), *packed

    return Row(
        title=f"16x{N}x{K}",
        group=group,
        make_arrays=make_arrays,
        call=lambda x, _, *fields: ops.quantized_linear(x, ops.PackedWeight(*fields)),
        reference=lambda x, w, *_: x.float() @ w.float().T,
        baseline=_base(None),
        flop=32 * N * K,
        bytes=N * K * 17 // 32,
    )


def nf4(bench, sampler):
    return _four_bits(bench, sampler, "NF4 weights", lambda N, K: ops.quantize_lookup(bench.normal(N, K)))


def gptq(bench, sampler):
    """An AWQ checkpoint gives the same packed weight."""

    def pack(N, K):
        shapes = (K // 8, N), (groups := -(-K // 128), N // 8)
        words = (torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=bench.device) for shape in shapes)
        return ops.from_gptq(*words, bench.normal(groups, N))

    return _four_bits(bench, sampler, "GPTQ and AWQ weights", pack)


def int8(bench, sampler):
    M, N, K = bench.size((sampler.log_uniform(16, 4096), *_layer(sampler, 100e6)), (20, 40, 32))

    def make_arrays():
        a, b = (torch.randint(-128, 128, (rows, K), dtype=torch.int8, device=bench.device) for rows in (M, N))
        return (
            a.bfloat16(),
            b.bfloat16(),
            a,
            b.T,
            *(torch.ones(shape, device=bench.device) for shape in ((M, 1), (1, N))),
        )

    return Row(
        title=f"{M}x{N}x{K}",
        group="int8 by int8",
        make_arrays=make_arrays,
        call=lambda x, w, *arrays: ops.scaled_matmul(*arrays),
        reference=lambda x, w, *_: x.float() @ w.float().T,
        baseline=_base(None),
        flop=2 * M * N * K,
        bytes=N * K + M * K + 2 * M * N,
        dtype="int8",
    )


def sparse(bench, sampler):
    M, N, K = bench.size((sampler.log_uniform(16, 8192), *_layer(sampler, 30e6)), (20, 40, 64))

    def make_arrays():
        fours = bench.normal(N, K // 4, 4)
        weight = fours.scatter(2, torch.rand_like(fours).topk(2).indices, 0).flatten(1)
        return bench.normal(M, K), weight, *ops.sparsify(weight)

    return Row(
        title=f"{M}x{N}x{K}",
        group="2:4 sparse weights",
        make_arrays=make_arrays,
        call=lambda x, _, *fields: ops.sparse_linear(x, ops.SparseWeight(*fields)),
        reference=lambda x, w, *_: x.float() @ w.float().T,
        baseline=_base(None),
        flop=M * N * K,
        bytes=N * K * 9 // 8 + 2 * M * (N + K),
    )


def drawn_rows(bench):
    return drawn(bench, moe, lora, nf4, gptq, int8, sparse)
