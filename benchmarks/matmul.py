"""The matmul examples in bfloat16, against cuBLAS through torch."""

from pathlib import Path

import torch
from torch.nn.functional import silu

import tiledsl as tile
from benchmarks.harness import Baseline, Case, normal
from examples.fused_matmul import dequantised, gated, gathered, linear
from examples.matmul import matmul
from examples.scheduled import matmul as scheduled

SHAPES = [(4096, 4096, 4096), (8192, 8192, 8192), (8192, 8192, 1024)]
FUSED_SHAPE = (8192, 8192, 8192)
GROUP = 128
TEXT = Path(__file__).parent.parent / "examples/matmul.tile"


def weights(k, n, stored="KN"):
    """Scaled so that results are near 1, where an activation is not linear and a bias matters."""
    return normal(k, n, scale=k**-0.5) if stored == "KN" else normal(n, k, scale=k**-0.5).T


def dense(m, n, k):
    """The plain GEMM of a case's first two arrays, as the rate to compare a fused one with."""
    return Baseline(
        "cuBLAS, dense",
        lambda a, b, *others: torch.matmul(a, b, out=others[-1]),
        flop=2 * m * n * k,
        reference=lambda a, b, *_: a.float() @ b.float(),
    )


def plain(m, n, k, stored, kernels):
    return Case(
        title=f"matmul {m}x{n}x{k} B={stored}",
        flop=2 * m * n * k,
        make_arrays=lambda: (normal(m, k), weights(k, n, stored), normal(m, n)),
        reference=lambda a, b: a.float() @ b.float(),
        baseline=Baseline("cuBLAS", lambda a, b, c: torch.matmul(a, b, out=c)),
        kernels=kernels,
    )


def with_bias(m, n, k):
    return Case(
        title=f"fused bias and relu {m}x{n}x{k}",
        flop=2 * m * n * k,
        make_arrays=lambda: (normal(m, k), weights(k, n), normal(n), normal(m, n)),
        reference=lambda a, b, bias: torch.relu(a.float() @ b.float() + bias.float()),
        baseline=Baseline("cuBLASLt, fused", lambda a, b, bias, c: torch._addmm_activation(bias, a, b)),
        kernels={"tiledsl": linear},
    )


def dual_gemm(m, n, k):
    return Case(
        title=f"fused gated {m}x{n}x{k}",
        flop=4 * m * n * k,
        make_arrays=lambda: (normal(m, k), weights(k, n), weights(k, n), normal(m, n)),
        reference=lambda a, gate, up: silu(a.float() @ gate.float()) * (a.float() @ up.float()),
        baseline=dense(m, n, k),
        kernels={"tiledsl": gated},
    )


def gathered_rows(m, n, k):
    def make_arrays():
        a = normal(m, k)
        return a, weights(k, n), torch.randperm(m, dtype=torch.int32, device=a.device), normal(m, n)

    return Case(
        title=f"fused gather {m}x{n}x{k}",
        flop=2 * m * n * k,
        make_arrays=make_arrays,
        reference=lambda a, b, ids: a[ids.long()].float() @ b.float(),
        baseline=dense(m, n, k),
        kernels={"tiledsl": gathered},
        launches=lambda kernel, a, b, ids, c: [(kernel, (a, ids, b, c))],
    )


def int4_weights(m, n, k):
    def make_arrays():
        a = normal(m, k)
        packed = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=a.device)
        return a, weights(k, n, "NK"), packed, normal(k // GROUP, n, scale=k**-0.5 / 4), normal(m, n)

    def reference(a, b, packed, scales):
        levels = (torch.stack([packed & 15, packed >> 4], -1).flatten(1) ^ 8).float() - 8
        return a.float() @ (levels.T * scales.float().repeat_interleave(GROUP, 0))

    return Case(
        title=f"fused int4 {m}x{n}x{k}",
        flop=2 * m * n * k,
        make_arrays=make_arrays,
        reference=reference,
        baseline=dense(m, n, k),
        kernels={"tiledsl": dequantised},
        constants={"group": GROUP},
        launches=lambda kernel, a, b, packed, scales, c: [(kernel, (a, packed, scales, c))],
    )


def cases():
    kernels = {
        "tiledsl": matmul,
        "by hand": scheduled.matmul,
        "by hand, ping-pong": scheduled.ping_pong,
        "by hand, in IR text": tile.parse(TEXT.read_text(encoding="utf-8"), str(TEXT)),
    }
    fused = [make(*FUSED_SHAPE) for make in (with_bias, dual_gemm, gathered_rows, int4_weights)]
    return [plain(*shape, stored, kernels) for shape in SHAPES for stored in ("KN", "NK")] + fused
