"""The attention example in bfloat16, against cuDNN through torch."""

import math

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.harness import Case, measure_all, normal
from examples.attention import attention

ROWS = 262_144
HEADS = 16
HEAD_SIZE = 128
LENGTHS = [1024, 4096, 16384]
VARIANTS = []
"""Options and constants to time beside the defaults, such as `{"overlap": False, "BN": 64}`."""


def reference(q, k, v, causal):
    """A head at a time, because the scores of all heads at once would not fit in memory."""
    out = torch.empty(q.shape, device=q.device)
    future = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1)
    for queries, keys, values, result in zip(*(x.flatten(0, 1) for x in (q, k, v, out)), strict=True):
        scores = (queries.float() * q.shape[-1] ** -0.5) @ keys.float().T
        if causal:
            scores.masked_fill_(future, -math.inf)
        result.copy_(scores.softmax(-1) @ values.float())
    return out


def cudnn(q, k, v, causal):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(q, k, v, is_causal=causal)


def forward(length, causal):
    shape = (ROWS // length // HEADS, HEADS, length, HEAD_SIZE)
    return Case(
        title=f"attention length={length} causal={causal}",
        flop=4 * ROWS * length * HEAD_SIZE / (2 if causal else 1),
        make_arrays=lambda: tuple(normal(*shape) for _ in range(4)),
        reference=lambda q, k, v: reference(q, k, v, causal),
        peer_name="cuDNN",
        peer=lambda q, k, v, out: cudnn(q, k, v, causal),
        kernel=attention,
        constants={"causal": causal},
    )


def run(variants, only):
    cases = [forward(length, causal) for length in LENGTHS for causal in (False, True)]
    return measure_all(cases, variants + VARIANTS, only)
