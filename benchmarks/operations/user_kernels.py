"""Kernels as a user would write them with `tile.auto`, at drawn sizes: a gated GEMM and a grouped GEMM."""

import numpy as np
import torch
from torch.nn import functional

import tiledsl as tile
from benchmarks import draws
from benchmarks.harness import Baseline
from benchmarks.operations.definitions import Row
from benchmarks.operations.gemm import weights
from benchmarks.operations.gemm_grouped import by_groups
from examples import fused_matmul
from tiledsl.integrations.launching import launch

AUTO = {"BM": tile.auto, "BN": tile.auto, "BK": tile.auto}


@tile.kernel
def grouped_gemm(a, b, offsets, longest, c, BM: tile.Const, BN: tile.Const, BK: tile.Const):
    """Rows `offsets[e] : offsets[e + 1]` of `a`, at most `longest` of them, times `b[e]`."""
    E, K, N = b.shape
    for e, m, n in tile.grid(E, tile.tiles(longest, BM), tile.tiles(N, BN)):
        rows, results = (x.window(offsets[e], offsets[e + 1]) for x in (a, c))
        if m.start < rows.shape[0]:
            acc = tile.zeros((BM, BN), tile.float32)
            for k in tile.tiles(K, BK):
                acc += rows[m, k] @ b[e, k, n]
            results[m, n] = acc


def gated(bench, sizes):
    m, n, k = bench.size(sizes, (20, 72, 64))

    def call(a, gate, up):
        launch(fused_matmul.gated, a, gate, up, c := a.new_empty(m, n), **AUTO)
        return c

    def plain(a, gate, up):
        return functional.silu(a @ gate) * (a @ up)

    return Row(
        title="x".join(map(str, sizes)),
        group="A user's gated GEMM",
        make_arrays=lambda: (bench.normal(m, k), weights(bench, k, n), weights(bench, k, n)),
        call=call,
        reference=lambda *arrays: plain(*(x.float() for x in arrays)),
        baseline=Baseline("torch", plain),
        flop=4 * m * n * k,
        bytes=2 * (m * k + 2 * k * n + m * n),
    )


def grouped(bench, sizes):
    experts, m, n, k = bench.size(sizes, (4, 200, 72, 64))
    rng = np.random.default_rng(0)
    counts = rng.multinomial(m, rng.dirichlet(np.full(experts, 8.0)))

    def make_arrays():
        offsets = torch.tensor([0, *counts.cumsum()], dtype=torch.int32, device=bench.device)
        return bench.normal(m, k), weights(bench, experts, k, n), offsets, offsets[1:].clone()

    def call(a, b, offsets, _):
        launch(grouped_gemm, a, b, offsets, int(counts.max()), c := a.new_empty(m, n), **AUTO)
        return c

    return Row(
        title="{} experts, {}x{}x{}".format(*sizes),
        group="A user's grouped GEMM",
        make_arrays=make_arrays,
        call=call,
        reference=lambda a, b, _, stops: by_groups(a, b, stops),
        baseline=Baseline("torch._grouped_mm", lambda a, b, _, stops: torch._grouped_mm(a, b, stops)),
        flop=2 * m * n * k,
        bytes=2 * (m * k + experts * k * n + m * n),
    )


def drawn_rows(bench):
    return [
        *(gated(bench, sizes) for sizes in draws.gated_gemms(bench.seed)),
        *(grouped(bench, sizes) for sizes in draws.grouped_gemms(bench.seed)),
    ]
