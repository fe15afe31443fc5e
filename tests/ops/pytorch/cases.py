"""A small call of every operation. `n` is a size that a compiler should leave symbolic."""

import functools
import math
from typing import NamedTuple

import torch

import tiledsl as tile
from tiledsl import ops

CAP = 3.0


def capped(score, batch, head, query, key, slopes, cap):
    return cap * tile.tanh(score / cap) * CAP + slopes[head]


def capped_slope(score, batch, head, query, key, slopes, cap):
    return CAP * (1 - tile.tanh(score / cap) ** 2)


class Case(NamedTuple):
    function: object
    make: object
    """From `n` to the arguments."""
    varying: int
    """So many of them, at the front, have gradients."""

    def arguments(self, n=6, device="cpu", seed=0, trains=True):
        torch.manual_seed(seed)
        return tuple(x.to(device).requires_grad_(trains and at < self.varying) for at, x in enumerate(self.make(n)))


def f(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def ids(limit, *shape):
    return torch.randint(limit, shape)


def quantized(function):
    return lambda *arrays: function(*arrays[:-2], ops.QuantizedWeight(*arrays[-2:], 16))


def packed():
    return ops.quantize(f(8, 16, dtype=torch.float16))[:2]


def offsets(n):
    return torch.tensor([0, 2, n], dtype=torch.int32)


def fp8(*shape):
    return f(*shape, dtype=torch.float8_e4m3fn)


attention = functools.partial(ops.scaled_dot_product_attention, enable_gqa=True)
CASES = {
    "add": Case(ops.add, lambda n: (f(n, 8), f(n, 8)), 2),
    "argmax": Case(lambda x: ops.argmax(x, 1), lambda n: (f(n, 8, 2),), 0),
    "cross_entropy": Case(ops.cross_entropy, lambda n: (f(n, 8), ids(8, n)), 1),
    "cross_entropy sum": Case(lambda *x: ops.cross_entropy(*x, reduction="sum"), lambda n: (f(n, 8), ids(8, n)), 1),
    "dequantize": Case(quantized(ops.dequantize), lambda n: packed(), 0),
    "embedding": Case(lambda table, at: ops.embedding(at, table, 1), lambda n: (f(4, 8), ids(4, n, 2)), 1),
    "gated_delta_rule": Case(
        lambda *x: ops.gated_delta_rule(*x)[0],
        lambda n: (f(2, n, 2, 16), f(2, n, 2, 16) / 8, f(2, n, 2, 16), -f(2, n, 2).abs(), f(2, n, 2).sigmoid()),
        5,
    ),
    "kda": Case(
        lambda *x: ops.kda(*x, output_final_state=True),
        lambda n: (f(2, n, 2, 8), f(2, n, 2, 8) / 8, f(2, n, 2, 8), -f(2, n, 2, 8).abs(), f(2, n, 2).sigmoid()),
        5,
    ),
    "mamba2": Case(
        lambda *x: ops.mamba2(*x, dt_softplus=True),
        lambda n: (f(2, n, 2, 8), f(2, n, 2), -f(2).abs(), f(2, n, 1, 8), f(2, n, 1, 8), f(2)),
        6,
    ),
    "mlstm": Case(
        lambda *x: ops.mlstm(*x, return_last_states=True),
        lambda n: (f(2, 2, n, 8), f(2, 2, n, 8), f(2, 2, n, 8), f(2, 2, n), f(2, 2, n)),
        5,
    ),
    "causal_conv1d": Case(ops.causal_conv1d, lambda n: (f(2, 8, n), f(8, 4), f(8)), 3),
    "conv2d": Case(lambda *x: ops.conv2d(*x, stride=[1, 2]), lambda n: (f(n, 4, 4, 4), f(8, 4, 2, 2), f(8)), 3),
    "lora_linear": Case(ops.lora_linear, lambda n: (f(n, 8), f(4, 8), f(2, 4, 8), f(2, 4, 4), ids(2, n)), 4),
    "moe": Case(lambda *x: ops.moe(*x, 2), lambda n: (f(n, 8), f(4, 8, 8) / 4, f(4, 8, 4), f(n, 4)), 4),
    "moe_experts": Case(ops.moe_experts, lambda n: (f(n, 8), f(4, 8, 8) / 4, f(4, 8, 4), f(n, 2), ids(4, n, 2)), 4),
    "mla_decode": Case(
        lambda *x: ops.mla_decode(*x, 16),
        lambda n: (f(n, 2, 4, 32, dtype=torch.float16), f(4, 8, 1, 32, dtype=torch.float16), ids(4, n, 2), ids(16, n)),
        0,
    ),
    "quantize_lookup": Case(
        lambda x: ops.dequantize(ops.quantize_lookup(x)), lambda n: (f(n, 16, dtype=torch.float16),), 0
    ),
    "from_awq": Case(
        lambda x, *fields: ops.quantized_linear(x, ops.from_awq(*fields)),
        lambda n: (f(n, 16, dtype=torch.float16), ids(999, 16, 2).int(), ids(999, 1, 2).int(), f(1, 16).half() / 8),
        1,
    ),
    "from_gptq": Case(
        lambda x, *fields: ops.quantized_linear(x, ops.from_gptq(*fields)),
        lambda n: (f(n, 16, dtype=torch.float16), ids(999, 2, 16).int(), ids(999, 1, 2).int(), f(1, 16).half() / 8),
        1,
    ),
    "sparsify": Case(lambda x, w: x * ops.sparsify(w).values.sum(0)[:2], lambda n: (f(n, 2, 32), f(4, 16).half()), 0),
    "sparse_linear": Case(
        lambda x, w: ops.sparse_linear(x, ops.sparsify(w)), lambda n: (f(n, 16).half(), f(8, 16).half()), 1
    ),
    "topk": Case(lambda x: ops.topk(x, 2).values, lambda n: (f(n, 8),), 1),
    "knn": Case(lambda *x: ops.knn(*x, 2), lambda n: (f(n, 8), f(4, 8)), 0),
    "sample": Case(lambda x, seed: ops.sample(x, top_k=4, seed=seed), lambda n: (f(n, 8), ids(99, 1)), 0),
    "scaled_dot_product_attention extras": Case(
        lambda *x: attention(*x[:4], 0.5, sinks=x[4], seed=x[5], return_lse=True),
        lambda n: (f(2, n, 16), f(1, n, 16), f(1, n, 16), f(n, n), f(2), ids(99, 1)),
        5,
    ),
    "gated_mlp": Case(lambda x, gate, up: ops.gated_mlp(x, gate.T, up), lambda n: (f(n, 2, 8), f(4, 8), f(8, 4)), 3),
    "grouped_matmul": Case(ops.grouped_matmul, lambda n: (f(n, 8), f(2, 8, 4), offsets(n)[1:].clone()), 2),
    "kmeans_assign": Case(ops.kmeans_assign, lambda n: (f(n, 8), f(4, 8)), 0),
    "layer_norm": Case(lambda x, *rest: ops.layer_norm(x, 8, *rest), lambda n: (f(n, 2, 8), f(8), f(8)), 3),
    "linear": Case(lambda *x: ops.linear(*x, activation="gelu"), lambda n: (f(n, 2, 8), f(4, 8), f(4)), 3),
    "linear row": Case(ops.linear, lambda n: (f(n, 8), f(4, 8), f(4)), 3),
    "linear residual": Case(ops.linear, lambda n: (f(n, 8), f(4, 8), f(n, 4)), 3),
    "linear_cross_entropy": Case(ops.linear_cross_entropy, lambda n: (f(n, 2, 8), f(4, 8), ids(4, n, 2)), 2),
    "linear_cross_entropy sum": Case(
        lambda *x: ops.linear_cross_entropy(*x, reduction="sum"), lambda n: (f(n, 8), f(4, 8), ids(4, n)), 2
    ),
    "linear_cross_entropy none": Case(
        lambda *x: ops.linear_cross_entropy(*x, reduction="none"), lambda n: (f(n, 2, 8), f(4, 8), ids(4, n, 2)), 2
    ),
    "log_softmax": Case(lambda x: ops.log_softmax(x, 1), lambda n: (f(n, 8, 2),), 1),
    "matmul": Case(lambda *x: ops.matmul(*x, activation="relu"), lambda n: (f(2, n, 8), f(1, 8, 4)), 2),
    "paged_attention": Case(
        ops.paged_attention, lambda n: (f(n, 4, 16), f(4, 8, 2, 16), f(4, 8, 2, 16), ids(4, n, 2), 1 + ids(16, n)), 0
    ),
    "block_quantize": Case(
        lambda x, w: ops.scaled_matmul(x, (packed := ops.block_quantize(w))[0].T, None, packed[1]),
        lambda n: (f(n, 64, dtype=torch.bfloat16), f(12, 64)),
        0,
    ),
    "quantize": Case(lambda x: ops.dequantize(ops.quantize(x, 3)), lambda n: (f(n, 16, dtype=torch.float16),), 0),
    "quantized_linear": Case(quantized(ops.quantized_linear), lambda n: (f(n, 16, dtype=torch.float16), *packed()), 1),
    "rms_norm": Case(lambda x, weight: ops.rms_norm(x, [8], weight), lambda n: (f(n, 8), f(8)), 2),
    "rope": Case(ops.rope, lambda n: (f(2, n, 2, 8), f(n, 4), f(n, 4)), 1),
    "rope_qkv": Case(ops.rope_qkv, lambda n: (f(2, n, 3, 8), f(2, n, 4), f(2, n, 4)), 1),
    "scaled_dot_product_attention": Case(
        lambda q, k, v: attention(q.swapaxes(1, 2), k, v, is_causal=True, window=5),
        lambda n: (f(2, n, 4, 16), f(2, 2, n, 16), f(2, 2, n, 16)),
        3,
    ),
    "scaled_dot_product_attention masked": Case(
        attention, lambda n: (f(2, 2, n, 16), f(2, 1, n, 16), f(2, 1, n, 16), f(2, 1, 1, n).clamp(-math.inf, 0)), 3
    ),
    "scaled_dot_product_attention score_mod": Case(
        lambda *x: attention(*x[:3], score_mod=capped, score_grad=capped_slope, score_args=(x[3], 2.0)),
        lambda n: (f(2, n, 16), f(2, n, 16), f(2, n, 16), f(2)),
        3,
    ),
    "scaled_matmul": Case(
        lambda a, b, *scales: ops.scaled_matmul(a, b.T, *scales, out_dtype=torch.float32),
        lambda n: (fp8(n, 16), fp8(16, 16), f(n, 1), f(1)),
        0,
    ),
    "softmax": Case(ops.softmax, lambda n: (f(n, 8),), 1),
    "swiglu": Case(ops.swiglu, lambda n: (f(n, 8), f(n, 8)), 2),
    "varlen_attn": Case(
        lambda q, k, v, at: ops.varlen_attn(q, k, v, at, at, q.shape[0], q.shape[0], is_causal=True),
        lambda n: (f(n, 2, 16), f(n, 2, 16), f(n, 2, 16), offsets(n)),
        3,
    ),
}


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def loss_of(results):
    return sum(x.float().sin().sum() for x in as_tuple(results))


def outcome(function, arguments):
    """The results, and then the gradients."""
    results, leaves = as_tuple(function(*arguments)), [x for x in arguments if x.requires_grad]
    return *results, *(torch.autograd.grad(loss_of(results), leaves) if leaves else ())


def assert_same(found, expected):
    tolerance = 1e-2 if any(x.dtype == torch.float16 for x in expected) else 1e-4
    torch.testing.assert_close(tuple(found), tuple(expected), rtol=tolerance, atol=tolerance)
