"""The gradients of attention in bfloat16, with the small kernels before and after, against cuDNN through torch."""

import functools
import math

import torch

from benchmarks import attention
from benchmarks.attention import cudnn, heads, hidden_keys, scores_of, shape_for
from benchmarks.harness import Baseline, Case, gradients, normal
from benchmarks.report import print_means
from examples.attention_backward import backward, postprocess, preprocess, redo_large
from examples.scheduled import attention_backward as scheduled

LENGTHS = [4096, 16384]
TOLERANCE = 0.04
"""A query with few keys magnifies the rounding of `out`, to about 0.01."""


def make_arrays(length, causal):
    q, k, v, out, d_out, dq, dk, dv = (normal(*shape_for(length)) for _ in range(8))
    lse, hidden = torch.empty(q.shape[:3], device=q.device), hidden_keys(q, causal)
    for queries, keys, values, result, sums in heads(q, k, v, out, lse):
        scores = scores_of(queries, keys, hidden)
        result.copy_(scores.softmax(-1) @ values.float())
        sums.copy_(scores.logsumexp(-1) / math.log(2))
    return q, k, v, out, d_out, lse, torch.full_like(lse, math.nan), q.float(), dq, dk, dv


def launches(causal, kernel, q, k, v, out, d_out, lse, delta, dq_sum, dq, dk, dv):
    return [
        (preprocess, (out, d_out, delta, dq_sum)),
        (kernel, (q, k, v, d_out, lse, delta, dq_sum, dk, dv)),
        (postprocess, (dq_sum, dq)),
        (redo_large, (q, k, v, d_out, lse, dq, dk, dv, causal)),
    ]


def reference(q, k, v, d_out, causal):
    results, hidden = tuple(torch.empty(q.shape, device=q.device) for _ in range(3)), hidden_keys(q, causal)
    for head in heads(q, k, v, d_out, *results):
        wide = [x.float() for x in head[:4]]
        found = gradients(lambda q, k, v: scores_of(q, k, hidden).softmax(-1) @ v, wide[:3], wide[3])
        for result, gradient in zip(head[4:], found, strict=True):
            result.copy_(gradient)
    return results


def row_norms(expected):
    """A row of a gradient can cancel to nothing, so it counts as no smaller than that row is in most heads."""
    norms = expected.norm(dim=-1)
    return norms.maximum(norms.mean(dim=(0, 1))).clamp(min=0.01 * norms.mean().item())


def case(length, causal):
    return Case(
        title=f"backward length={length} causal={causal}",
        flop=10 * attention.ELEMENTS * length / (2 if causal else 1),
        make_arrays=lambda: make_arrays(length, causal),
        reference=lambda q, k, v, out, d_out, *_: reference(q, k, v, d_out, causal),
        baseline=Baseline(
            "cuDNN",
            lambda q, k, v, out, d_out, *_: gradients(lambda *x: cudnn(*x, causal), (q, k, v), d_out),
            less=lambda q, k, v, *_: cudnn(q, k, v, causal),
        ),
        kernels={"tiledsl": backward, "by hand": scheduled.backward},
        constants={"causal": causal},
        outputs=3,
        launches=functools.partial(launches, causal),
        tolerance=TOLERANCE,
        row_norms=row_norms,
    )


def cases():
    return [case(length, causal) for length in LENGTHS for causal in (False, True)]


def summarise(records):
    print_means("backward", records)
