"""Dense GEMMs in bfloat16: `matmul`, the gated MLP, the fused loss and k-means assignment."""

import torch
from torch.nn import functional

from benchmarks.harness import Baseline
from benchmarks.operations.definitions import Row
from tiledsl import ops

HEIGHTS = (1, 16, 128, 512, 2048, 8192)
LAYERS = ((4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336))
GATED = ((8192, 14336, 4096), (8192, 1536, 2048))


def matrix(bench, *shape, transposed=False, scale=1.0):
    if transposed:
        return bench.normal(*shape[:-2], shape[-1], shape[-2], scale=scale).mT
    return bench.normal(*shape, scale=scale)


def weights(bench, *shape, transposed=True):
    """(K, N), stored as a linear layer's. Results come out near 1, where an activation is not linear."""
    return matrix(bench, *shape, transposed=transposed, scale=shape[-2] ** -0.5)


def matmul(bench, sizes, stored="MK NK", batch=(), group="Matmul"):
    batch, m, n, k = bench.size((batch, *sizes), ((2,) * len(batch), min(sizes[0], 70), 72, 65))
    first, second = stored.split()
    copies = torch.Size(batch).numel()
    return Row(
        title="x".join(map(str, sizes)) + f", stored {stored}" + ", batched" * len(batch),
        group=group,
        make_arrays=lambda: (
            matrix(bench, *batch, m, k, transposed=first == "KM"),
            weights(bench, *batch, k, n, transposed=second == "NK"),
        ),
        call=ops.matmul,
        reference=lambda a, b: a.float() @ b.float(),
        baseline=Baseline("cuBLAS", torch.matmul),
        flop=2 * copies * m * n * k,
        bytes=2 * copies * (m * k + k * n + m * n),
    )


def with_epilogue(bench, activation, group):
    m, n, k = bench.size((8192, 4096, 4096), (20, 72, 64))
    gelu = activation == "gelu_tanh"

    def reference(a, b, bias):
        sums = a.float() @ b.float() + bias.float()
        return functional.gelu(sums, approximate="tanh") if gelu else sums.relu()

    return Row(
        title=f"8192x4096x4096, bias and {activation}",
        group=group,
        make_arrays=lambda: (bench.normal(m, k), weights(bench, k, n), bench.normal(n)),
        call=lambda a, b, bias: ops.matmul(a, b, bias=bias, activation=activation),
        reference=reference,
        baseline=Baseline("cuBLASLt, fused", lambda a, b, bias: torch._addmm_activation(bias, a, b, use_gelu=gelu)),
        flop=2 * m * n * k,
        bytes=2 * (m * k + k * n + m * n + n),
    )


def gated(bench, sizes):
    m, n, k = bench.size(sizes, (20, 72, 64))

    def plain(x, gate, up):
        return functional.silu(x @ gate) * (x @ up)

    return Row(
        title="gated MLP, " + "x".join(map(str, sizes)),
        group="Gated MLP",
        make_arrays=lambda: (bench.normal(m, k), weights(bench, k, n), weights(bench, k, n)),
        call=ops.gated_mlp,
        reference=lambda *arrays: plain(*(x.float() for x in arrays)),
        baseline=Baseline("torch.compile", bench.compile(plain)),
        flop=4 * m * n * k,
        bytes=2 * (m * k + 2 * k * n + m * n),
    )


def fused_loss(bench, ours=ops.linear_cross_entropy):
    m, n, k = bench.size((8192, 128256, 4096), (20, 200, 64))

    def plain(x, weight, target):
        return functional.cross_entropy(functional.linear(x, weight).float(), target)

    def with_gradients(function):
        def call(x, weight, target):
            leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
            loss = function(*leaves, target)
            return loss.detach().reshape(1), *torch.autograd.grad(loss, leaves)

        return call

    return Row(
        title="linear and cross-entropy with its backward, 8192x128256x4096",
        group="Linear and cross-entropy",
        make_arrays=lambda: (bench.normal(m, k), weights(bench, k, n).T, torch.randint(n, (m,), device=bench.device)),
        call=with_gradients(ours),
        reference=lambda x, weight, target: with_gradients(plain)(x.float(), weight.float(), target),
        baseline=Baseline("torch.compile", with_gradients(bench.compile(plain))),
        flop=6 * m * n * k,
        bytes=4 * (m * k + n * k),
    )


def kmeans(bench):
    m, n, k = bench.size((2**20, 4096, 128), (200, 150, 128))

    def excess(results, points, centers):
        """The most by which a chosen centre's squared distance exceeds the least, as a share of that."""
        (labels,) = results
        if labels.min() < 0 or labels.max() >= n:
            return float("inf")
        shares = []
        for some, chosen in zip(points.split(2**16), labels.split(2**16), strict=True):
            squares = torch.cdist(some.double(), centers.double()).square_()
            shares.append((squares.gather(1, chosen[:, None])[:, 0] / squares.amin(1)).max() - 1)
        return torch.stack(shares).max().item()

    return Row(
        title="k-means assignment, 1048576 points of 128, 4096 centres",
        group="k-means",
        make_arrays=lambda: (bench.normal(m, k), bench.normal(n, k)),
        call=ops.kmeans_assign,
        error=excess,
        tolerance=1e-5,
        flop=2 * m * n * k,
        bytes=2 * (m + n) * k + 8 * m,
    )


def rows(bench):
    forms, cube = "Matmul, other forms", (4096, 4096, 4096)
    return [
        *(matmul(bench, (m, n, k)) for m in HEIGHTS for n, k in LAYERS),
        matmul(bench, (1024, 1024, 1024)),
        matmul(bench, (256, 256, 65536)),
        *(matmul(bench, cube, stored, group=forms) for stored in ("MK KN", "KM KN", "KM NK")),
        matmul(bench, (1024, 1024, 1024), batch=(32,), group=forms),
        *(with_epilogue(bench, activation, forms) for activation in ("relu", "gelu_tanh")),
        matmul(bench, (4097, 4097, 4097), "MK KN", group="Matmul, misaligned"),
        *(gated(bench, sizes) for sizes in GATED),
        fused_loss(bench),
        kmeans(bench),
    ]
