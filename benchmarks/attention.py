"""Attention in bfloat16, against cuDNN through torch."""

import math

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.harness import Baseline, Case, normal
from benchmarks.report import print_means
from examples.attention import attention
from examples.attention_variants import any_tiles
from examples.scheduled import attention as scheduled

ELEMENTS = 262_144 * 128
"""In each array, whatever its length and head dim."""
HEADS = 8
LENGTHS = [1024, 4096, 16384]
HEAD_DIMS = [64, 128, 256]


def shape_for(length, head_dim=128):
    return ELEMENTS // (HEADS * length * head_dim), HEADS, length, head_dim


def heads(*arrays):
    """A head at a time, because the scores of all heads at once would not fit in memory."""
    return zip(*(x.flatten(0, 1) for x in arrays), strict=True)


def hidden_keys(q, causal, window=None):
    """Where a query does not see a key, or None."""
    everything = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device)
    return None if not causal else everything.triu(1) | everything.tril(-window) if window else everything.triu(1)


def scores_of(queries, keys, hidden, cap=None):
    scores = (queries.float() * queries.shape[-1] ** -0.5) @ keys.float().T
    scores = cap * torch.tanh(scores / cap) if cap else scores
    return scores if hidden is None else scores.masked_fill_(hidden, -math.inf)


def reference(q, k, v, causal, window=None, cap=None):
    out, hidden = torch.empty(q.shape, device=q.device), hidden_keys(q, causal, window)
    for queries, keys, values, result in heads(q, k, v, out):
        result.copy_(scores_of(queries, keys, hidden, cap).softmax(-1) @ values.float())
    return out


def cudnn(q, k, v, causal):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(q, k, v, is_causal=causal)


def forward(length, head_dim, causal, kernels):
    return Case(
        title=f"attention d={head_dim} length={length} causal={causal}",
        flop=4 * ELEMENTS * length / (2 if causal else 1),
        make_arrays=lambda: tuple(normal(*shape_for(length, head_dim)) for _ in range(4)),
        reference=lambda q, k, v: reference(q, k, v, causal),
        baseline=Baseline("cuDNN", lambda q, k, v, out: cudnn(q, k, v, causal)),
        kernels=kernels,
        constants={"causal": causal},
    )


def cases():
    fixed = {
        "tiledsl": attention,
        "by hand": scheduled.attention,
        "by hand, ping-pong": (scheduled.attention, {"replicas": 2}),
    }
    return [
        forward(length, head_dim, causal, (fixed if head_dim == 128 else {}) | {"tiledsl, chosen tiles": any_tiles})
        for head_dim in HEAD_DIMS
        for length in LENGTHS
        for causal in (False, True)
    ]


def summarise(records):
    long = tuple(f"attention d=128 length={length} " for length in LENGTHS[1:])
    print_means("attention, d=128, 4k and 16k", [record for record in records if record["case"].startswith(long)])
    print_means("attention, all cases", records)
