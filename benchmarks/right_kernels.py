"""Does `tiledsl test` pass every example, and how near does each come to its tolerance?

    python -m benchmarks.right_kernels [TEXT]

It runs on a GPU if there is one. With TEXT, only the kernels whose titles hold it are tested.
"""

import functools
import sys
from pathlib import Path

import numpy as np

import tiledsl as tile
from examples import attention, attention_backward, attention_variants, fused_matmul, matmul
from examples.scheduled import attention as scheduled_attention
from examples.scheduled import attention_backward as scheduled_backward
from examples.scheduled import matmul as scheduled_matmul
from tiledsl.testing import compare

GEMM = ["bf16[M,K]", "bf16[K,N]", "bf16[M,N]"]
ROWS, SUMS, KEYS, STATISTICS = "bf16[B,H,S,64]", "f32[B,H,S,64]", "bf16[B,H,T,64]", "f32[B,H,S]"
BACKWARD = [ROWS] * 4 + [STATISTICS] * 2 + [SUMS] + [ROWS] * 2
CAUSAL = {"constants": {"causal": True}}


def _scores(q, k, causal, window=np.inf, cap=None):
    scores, behind = q @ k.mT / q.shape[-1] ** 0.5, np.arange(q.shape[-2])[:, None] - np.arange(k.shape[-2])
    scores = cap * np.tanh(scores / cap) if cap else scores
    return np.where((behind >= 0) & (behind < window), scores, -np.inf) if causal else scores


def attend(q, k, v, causal=True, window=np.inf, cap=None):
    k, v = (x.repeat(q.shape[-3] // x.shape[-3], axis=-3) for x in (k, v))
    scores = _scores(q, k, causal, window, cap)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def attend_and_sum(q, k, v, causal):
    return attend(q, k, v, causal), np.logaddexp.reduce(_scores(q, k, causal), axis=-1) * np.log2(np.e)


def attend_in_segments(q, k, v, offsets, out):
    for rows in map(slice, offsets, offsets[1:]):
        if rows.stop > rows.start:
            out[rows] = attend(*(x[rows].swapaxes(0, 1) for x in (q, k, v))).swapaxes(0, 1)


def gradients(q, k, v, d_out, lse, delta, causal):
    weights = np.exp2(_scores(q, k, causal) * np.log2(np.e) - lse[..., None])
    d_scores = weights * (d_out @ v.mT - delta[..., None])
    return d_scores @ k, d_scores.mT @ q / q.shape[-1] ** 0.5, weights.mT @ d_out


def gated(a, gate, up):
    return a @ gate / (1 + np.exp(-(a @ gate))) * (a @ up)


def dequantised(a, packed, scales, group):
    levels = np.stack([packed.view(np.int8) << 4, packed.view(np.int8)], axis=-1).reshape(len(packed), a.shape[1]) >> 4
    return a @ (levels * scales.repeat(group, axis=0)[: a.shape[1]].T).T


def checks():
    """A title, and the arguments of `compare`."""
    case = functools.partial(functools.partial, compare)
    yield "matmul", case(matmul.matmul, np.matmul, GEMM)
    yield "matmul.tile", case(tile.parse(Path(matmul.__file__).with_suffix(".tile").read_text()), matmul.matmul)
    yield "scheduled matmul", case(scheduled_matmul.matmul, np.matmul, GEMM)
    yield "ping_pong", case(scheduled_matmul.ping_pong, np.matmul, GEMM)
    linear = "bf16[M,K], bf16[K,N], bf16[N], bf16[M,N]"
    yield "linear", case(fused_matmul.linear, lambda a, b, bias: np.maximum(a @ b + bias, 0), linear)
    yield "gated", case(fused_matmul.gated, gated, "bf16[M,K], bf16[K,N], bf16[K,N], bf16[M,N]")
    yield "gathered", case(fused_matmul.gathered, lambda a, ids, b: a[ids] @ b, ["bf16[R,K]", "i32[M]", *GEMM[1:]])
    yield "dequantised", case(fused_matmul.dequantised, dequantised, "bf16[M,K], u8[N,P], bf16[G,N], bf16[M,N]")
    yield "attention", case(attention.attention, attend, [ROWS, KEYS, KEYS, ROWS])
    yield "scheduled attention", case(scheduled_attention.attention, attend, [ROWS] * 4, **CAUSAL)
    yield "sliding_window", case(attention_variants.sliding_window, attend, [ROWS] * 4, constants={"window": 200})
    yield "soft_capped", case(attention_variants.soft_capped, attend, [ROWS] * 4)
    yield "grouped_query", case(attention_variants.grouped_query, attend, [ROWS, *["bf16[B,G,S,64]"] * 2, ROWS])
    yield "any_tiles", case(attention_variants.any_tiles, attend, [ROWS] * 4, **CAUSAL)
    tokens, longest = "bf16[T,H,64]", {"longest": lambda rng, sizes: sizes["T"]}
    signature = [tokens] * 3 + ["i32[B]", "i64", tokens]
    yield "variable_length", case(attention_variants.variable_length, attend_in_segments, signature, inputs=longest)
    yield "forward", case(attention_backward.forward, attend_and_sum, [ROWS] * 4 + [STATISTICS], **CAUSAL)
    signature = [ROWS, ROWS, STATISTICS, SUMS]
    yield (
        "preprocess",
        case(attention_backward.preprocess, lambda out, d_out: ((out * d_out).sum(-1), 0 * out), signature),
    )
    yield "backward", case(attention_backward.backward, gradients, BACKWARD, precision="bf16", **CAUSAL)
    signature = [each.replace("64", "128") for each in BACKWARD]
    yield "scheduled backward", case(scheduled_backward.backward, attention_backward.backward, signature, **CAUSAL)
    yield "postprocess", case(attention_backward.postprocess, lambda dq_sum: dq_sum / 8, [SUMS, ROWS])


def main():
    failed = 0
    for title, run in checks():
        if " ".join(sys.argv[1:]) in title:
            result = run()
            failed += not result
            print(
                f"{title:20} {f'{result.cases} cases, {result.share:.0%} of the tolerance' if result else result}",
                flush=True,
            )
    sys.exit(f"{failed} failed." if failed else 0)


if __name__ == "__main__":
    main()
