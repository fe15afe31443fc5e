"""Every operation, with its backward pass, compiles for every target at a model's sizes. Nothing is run.

The whole matrix takes minutes, so each case takes the default target, the one with the least shared memory, and one
other in turn.
`EVERY_TARGET=1` in the environment gives each all of them.
"""

import itertools
import os
import re

import pytest

from tiledsl import ops
from tiledsl.integrations.launching import intercepted
from tiledsl.targets import DEFAULT_ARCH, TARGETS

torch = pytest.importorskip("torch", reason="torch is not installed")


def f(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def p(*shape, dtype=torch.bfloat16):
    return f(*shape, dtype=dtype).requires_grad_()


def i(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def attention(head_dim, queries=2048, dtype=torch.bfloat16, make=p, **options):
    q, k, v = (make(2, *sizes, head_dim, dtype=dtype) for sizes in [(8, queries), (2, 2048), (2, 2048)])
    return ops.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)


def fp8_gemm(scale_a, scale_b):
    a, b = f(2, 4096, 4096, dtype=torch.float8_e4m3fn)
    return ops.scaled_matmul(a, b.T, f(*scale_a, dtype=torch.float32), f(*scale_b, dtype=torch.float32))


def block_scaled(format):
    outer = f(1, dtype=torch.float32) if format == "nvfp4" else None
    (a, scale_a), (b, scale_b) = (ops.block_quantize(f(4096, 4096), format, global_scale=outer) for _ in range(2))
    return [
        ops.scaled_matmul(*left[:1], b.T, left[1], scale_b)
        for left in [(a, scale_a), (f(16, 4096), None), (f(64, 4096, dtype=torch.float16), None), (f(512, 4096), None)]
    ]


def paged(head_dim):
    return ops.paged_attention(f(4, 32, head_dim), *f(2, 256, 16, 8, head_dim), i(4, 64), i(4))


ONE = f(1, dtype=torch.float32)
CASES = {
    "gated_delta_rule": lambda: ops.gated_delta_rule(*p(3, 1, 2048, 8, 128), *p(2, 1, 2048, 8, dtype=torch.float32)),
    "kda": lambda: ops.kda(*p(3, 1, 2048, 8, 128), p(1, 2048, 8, 128, dtype=torch.float32), p(1, 2048, 8)),
    "mamba2": lambda: ops.mamba2(p(1, 2048, 8, 64), p(1, 2048, 8), p(8), *p(2, 1, 2048, 1, 128), p(8)),
    "mlstm": lambda: ops.mlstm(*p(2, 1, 8, 2048, 256), p(1, 8, 2048, 512), *p(2, 1, 8, 2048)),
    "paged_attention": lambda: (paged(128), paged(256)),
    "paged_attention fp8": lambda: ops.paged_attention(
        f(4, 3, 32, 128), *f(2, 256, 16, 8, 128, dtype=torch.float8_e4m3fn), i(4, 64), i(4), k_scale=ONE, v_scale=ONE
    ),
    "mla_decode": lambda: [ops.mla_decode(f(4, n, 576), f(256, 64, 1, 576), i(4, 64), i(4)) for n in (16, 128)],
    "scaled_dot_product_attention extras": lambda: attention(
        128, attn_mask=p(2048, 2048), dropout_p=0.1, sinks=p(8), block_mask=f(16, 16, dtype=torch.bool)
    ),
    "conv2d": lambda: [ops.conv2d(p(8, 128, 28, 28), p(128, 128 // groups, 3, 3), groups=groups) for groups in (1, 32)],
    "causal_conv1d": lambda: ops.causal_conv1d(p(2, 2048, 4096).mT, p(4096, 4), activation="silu"),
    "moe": lambda: ops.moe(p(2048, 2048), p(16, 1536, 2048), p(16, 2048, 768), p(2048, 16), 4),
    "moe_experts": lambda: ops.moe_experts(f(4, 2048), f(16, 1536, 2048), f(16, 2048, 768), f(4, 2), i(4, 2)),
    "lora_linear": lambda: [
        ops.lora_linear(f(n, 4096), f(4096, 4096), f(8, rank, 4096), f(8, 4096, rank), i(n))
        for n, rank in [(16, 256), (4096, 16)]
    ],
    "quantize_lookup": lambda: ops.quantized_linear(f(16, 4096), ops.quantize_lookup(f(4096, 4096))),
    "from_gptq": lambda: ops.quantized_linear(
        f(16, 4096), ops.from_gptq(i(512, 4096), i(32, 512), f(32, 4096), i(4096))
    ),
    "from_awq": lambda: ops.from_awq(i(4096, 512), i(32, 512), f(32, 4096)),
    "adamw": lambda: ops.adamw(*([f(n), f(3, n)] for n in [5000] * 4), 1),
    "sparsify": lambda: ops.sparsify(f(4096, 4096)),
    "sparse_linear": lambda: [ops.sparse_linear(f(n, 4096), ops.sparsify(f(4096, 4096))) for n in (16, 4096)],
    "topk": lambda: [ops.topk(p(8, n), k) for n, k in [(128, 8), (128256, 50)]],
    "knn": lambda: ops.knn(f(512, 384), f(200000, 384), 10),
    "sample": lambda: ops.sample(f(8, 128256), top_p=0.9),
    "scaled_dot_product_attention 64": lambda: attention(64, attn_mask=f(2, 1, 1, 2048, dtype=torch.bool)),
    "scaled_dot_product_attention 128": lambda: attention(128, is_causal=True),
    "scaled_dot_product_attention 256": lambda: attention(256, attn_mask=f(2048, 2048)),
    "scaled_dot_product_attention float32": lambda: attention(128, dtype=torch.float32),
    "scaled_dot_product_attention decode": lambda: (attention(128, 1, make=f), attention(256, 4, make=f)),
    "varlen_attn": lambda: ops.varlen_attn(*p(3, 4096, 8, 128), i(5), i(5), 2048, 2048, is_causal=True),
    "linear": lambda: [ops.linear(p(rows, 4096), p(4096, 4096), p(4096), activation="gelu") for rows in (3, 4096)],
    "matmul": lambda: [ops.matmul(*p(2, 4, 1024, 1024, dtype=dtype)) for dtype in (torch.float32, torch.float64)],
    "scaled_matmul": lambda: (fp8_gemm((4096, 1), (1, 4096)), fp8_gemm((4096, 32), (32, 32))),
    "scaled_matmul mxfp8": lambda: block_scaled("mxfp8"),
    "scaled_matmul nvfp4": lambda: block_scaled("nvfp4"),
    "block_quantize": lambda: ops.block_quantize(f(4096, 4096)),
    "gated_mlp": lambda: ops.gated_mlp(p(4096, 2048), p(8192, 2048).T, p(8192, 2048).T),
    "grouped_matmul": lambda: ops.grouped_matmul(p(4096, 2048), p(8, 2048, 1024), i(8)),
    "grouped_matmul gather": lambda: ops.grouped_matmul(p(512, 2048), p(8, 2048, 1024), i(8), gather=i(4096)),
    "kmeans_assign": lambda: [ops.kmeans_assign(f(65536, size), f(1024, size)) for size in (128, 1024)],
    "linear_cross_entropy": lambda: ops.linear_cross_entropy(p(2048, 2048), p(32000, 2048), i(2048)),
    "dequantize": lambda: ops.dequantize(ops.quantize(f(4096, 4096), 3)),
    "quantize": lambda: ops.quantize(f(4096, 4096), 8),
    "quantized_linear": lambda: [ops.quantized_linear(p(n, 4096), ops.quantize(f(4096, 4096))) for n in (1, 64, 2048)],
    "argmax": lambda: ops.argmax(f(8, 128256), -1),
    "cross_entropy": lambda: ops.cross_entropy(p(512, 128256), i(512)),
    "add": lambda: ops.add(*p(2, 4096, 4096)),
    "swiglu": lambda: ops.swiglu(*p(2, 4096, 4096)),
    "embedding": lambda: ops.embedding(i(4096), p(32000, 2048)),
    "layer_norm": lambda: [ops.layer_norm(p(256, n), n, p(n), p(n)) for n in (4096, 30000, 200000)],
    "rms_norm": lambda: [ops.rms_norm(p(256, n), n, p(n)) for n in (4096, 30000, 200000)],
    "rope": lambda: ops.rope(p(2, 2048, 8, 128), *f(2, 2048, 64)),
    "rope_qkv": lambda: ops.rope_qkv(p(2, 2048, 12, 128), *f(2, 2048, 64), kv_heads=2),
    "log_softmax": lambda: ops.log_softmax(p(256, 200000)),
    "softmax": lambda: [ops.softmax(p(256, n)) for n in (197, 30000)],
}

SOME_WITH_DOTS = ("scaled_dot_product_attention 128", "gated_mlp", "scaled_matmul nvfp4")


def pairs():
    tightest, *others = sorted(TARGETS, key=lambda arch: TARGETS[arch].shared.bytes)
    for case, other in zip(CASES, itertools.cycle(others)):
        some = dict.fromkeys([DEFAULT_ARCH, tightest, other])
        yield from ((case, arch) for arch in (TARGETS if os.environ.get("EVERY_TARGET") else some))


def test_each_operation_has_a_case():
    assert {case.split()[0] for case in CASES} == set(ops.__all__) - {
        "options",
        "patch",
        "PackedWeight",
        "QuantizedWeight",
        "SparseWeight",
    }


def compile_case(case, **options):
    compiled = []
    with ops.options(**options), intercepted(lambda kernel, /, *a, **k: compiled.append(kernel.compile(*a, **k))):
        for result in torch.utils._pytree.tree_leaves(CASES[case]()):
            if getattr(result, "requires_grad", False):
                result.backward(torch.empty_like(result), retain_graph=True)
    return compiled


@pytest.mark.parametrize(("case", "arch"), list(pairs()))
def test_it_compiles(case, arch):
    compiled = compile_case(case, arch=arch)
    assert compiled and all(each.resources.shared_bytes <= TARGETS[arch].shared.bytes for each in compiled)


@pytest.mark.parametrize("case", CASES if os.environ.get("EVERY_TARGET") else SOME_WITH_DOTS)
def test_no_dot_spills_with_tcgen05(case):
    dots = [each for each in compile_case(case, arch="sm_100", tcgen05=True) if re.search(r"[. \t]mma\.", each.ptx)]
    assert {each.name: spilled for each in dots if (spilled := each.resources.spill_bytes)} == {}
    assert case not in SOME_WITH_DOTS or any("tcgen05.mma" in each.ptx for each in dots)
