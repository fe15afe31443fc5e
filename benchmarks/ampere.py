"""The examples compiled for sm_80, against FlashAttention-2, which uses the same instructions, and against cuBLAS.

On a later GPU the driver assembles their PTX, and cuBLAS is free to use that GPU's own instructions.
"""

from dataclasses import replace

from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.attention import forward
from benchmarks.harness import Baseline
from benchmarks.matmul import plain
from examples.attention import attention
from examples.matmul import matmul

ARCH = "sm_80"
ATTENTION_SETTINGS = [
    {"BN": 64},
    {"BN": 64, "warps": 4},
    {"BN": 64, "warps": 4, "stages": 1},
    {"BM": 256, "BN": 64, "warps": 8},
    {"BM": 64, "BN": 64, "warps": 4},
    {"stages": 1},
]
MATMUL_SETTINGS = [
    {"stages": 2},
    {"BK": 32},
    {"BM": 256, "BN": 128},
    {"BN": 128, "warps": 4, "stages": 3},
    {"BN": 128, "BK": 32, "warps": 4},
]


def flash_attention(q, k, v, causal):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return scaled_dot_product_attention(q, k, v, is_causal=causal)


def kernels(kernel, alternatives):
    kernel = kernel.with_options(arch=ARCH)
    named = {" ".join(f"{name}={value}" for name, value in settings.items()): settings for settings in alternatives}
    return {"tiledsl": kernel} | {f"tiledsl {name}": (kernel, settings) for name, settings in named.items()}


def attention_case(length, causal):
    case = forward(length, 128, causal, kernels(attention, ATTENTION_SETTINGS))
    baseline = Baseline("FlashAttention-2", lambda q, k, v, out: flash_attention(q, k, v, causal))
    return replace(case, title=f"{ARCH} {case.title}", baseline=baseline)


def matmul_case(size, stored):
    case = plain(size, size, size, stored, kernels(matmul, MATMUL_SETTINGS))
    return replace(case, title=f"{ARCH} {case.title}")


def cases():
    return [attention_case(4096, False), attention_case(4096, True), matmul_case(8192, "KN"), matmul_case(8192, "NK")]
