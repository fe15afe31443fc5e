"""The grouped GEMM of a mixture of experts (MoE)."""

import itertools

import numpy as np
import torch

from benchmarks.harness import Baseline
from benchmarks.operations.definitions import Row
from benchmarks.operations.gemm import weights
from tiledsl import ops

EXPERTS_PER_TOKEN = 4


def by_groups(a, b, offs):
    bounds = itertools.pairwise([0, *offs.tolist()])
    return torch.cat([a[start:stop].float() @ w.float() for w, (start, stop) in zip(b, bounds, strict=True)])


def grouped(bench, routed):
    """The baseline neither gathers nor scatters, even where we do."""
    experts, m, n, k = bench.size((64, 16384, 1536, 2048), (4, 200, 72, 64))

    def make_arrays():
        rng = np.random.default_rng(0)
        counts = rng.multinomial(m, rng.dirichlet(np.full(experts, 2.0)))
        offs = torch.tensor(counts.cumsum(), dtype=torch.int32, device=bench.device)
        scatter = torch.randperm(m, dtype=torch.int32, device=bench.device)
        return bench.normal(m, k), weights(bench, experts, k, n), offs, scatter // EXPERTS_PER_TOKEN, scatter

    def call(a, b, offs, gather, scatter):
        return ops.grouped_matmul(a, b, offs, **({"gather": gather, "scatter": scatter} if routed else {}))

    def plain(a, b, offs, *_):
        return by_groups(a, b, offs)

    def reference(a, b, offs, gather, scatter):
        return by_groups(a[gather], b, offs)[scatter.argsort()]

    return Row(
        title="64 uneven experts, 16384x1536x2048" + ", with gather and scatter" * routed,
        group="Grouped GEMM",
        make_arrays=make_arrays,
        call=call,
        reference=reference if routed else plain,
        baseline=Baseline("torch._grouped_mm", lambda a, b, offs, *_: torch._grouped_mm(a, b, offs), reference=plain),
        flop=2 * m * n * k,
        bytes=2 * (m * k // (EXPERTS_PER_TOKEN if routed else 1) + experts * k * n + m * n),
    )


def rows(bench):
    return [grouped(bench, routed) for routed in (False, True)]
