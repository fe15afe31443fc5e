"""The matmul examples in bfloat16, against cuBLAS through torch."""

import torch
from torch.nn.functional import silu

from benchmarks.harness import Case, measure_all, normal
from examples.fused_matmul import gated, linear
from examples.matmul import matmul

SHAPES = [(4096, 4096, 4096), (8192, 8192, 8192), (8192, 8192, 1024)]
FUSED_SHAPE = (4096, 4096, 4096)
VARIANTS = []
"""Options and constants to time beside the defaults, such as `{"stages": 3, "BN": 128}`."""


def weights(k, n, stored="KN"):
    """Scaled so that products are near 1, where an activation is not linear and a bias matters."""
    return normal(k, n, scale=k**-0.5) if stored == "KN" else normal(n, k, scale=k**-0.5).T


def plain(m, n, k, stored):
    return Case(
        title=f"matmul {m}x{n}x{k} B={stored}",
        flop=2 * m * n * k,
        make_arrays=lambda: (normal(m, k), weights(k, n, stored), normal(m, n)),
        reference=lambda a, b: a.float() @ b.float(),
        peer_name="cuBLAS",
        peer=lambda a, b, c: torch.matmul(a, b, out=c),
        kernel=matmul,
        constants={},
    )


def with_bias(m, n, k):
    return Case(
        title=f"bias and relu {m}x{n}x{k}",
        flop=2 * m * n * k,
        make_arrays=lambda: (normal(m, k), weights(k, n), normal(n), normal(m, n)),
        reference=lambda a, b, bias: torch.relu(a.float() @ b.float() + bias.float()),
        peer_name="cuBLASLt, fused",
        peer=lambda a, b, bias, c: torch._addmm_activation(bias, a, b),
        kernel=linear,
        constants={},
    )


def two_products(m, n, k):
    return Case(
        title=f"gated {m}x{n}x{k}",
        flop=4 * m * n * k,
        make_arrays=lambda: (normal(m, k), weights(k, n), weights(k, n), normal(m, n)),
        reference=lambda a, gate, up: silu(a.float() @ gate.float()) * (a.float() @ up.float()),
        peer_name="cuBLAS twice, then silu and mul",
        peer=lambda a, gate, up, c: torch.mul(silu(a @ gate, inplace=True), a @ up, out=c),
        kernel=gated,
        constants={},
    )


def run(variants, only):
    cases = [plain(*shape, stored) for shape in SHAPES for stored in ("KN", "NK")]
    return measure_all([*cases, with_bias(*FUSED_SHAPE), two_products(*FUSED_SHAPE)], variants + VARIANTS, only)
