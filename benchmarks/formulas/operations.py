"""Other operations of `tiledsl.ops` as formulas, at the shapes of `benchmarks.operations`."""

from dataclasses import replace

import tiledsl as tile
from benchmarks import draws
from benchmarks.harness import Baseline
from benchmarks.operations import gemm
from benchmarks.operations.rows import WIDTHS, along_rows


@tile.formula
def gated_mlp(x, gate, up):
    gates = x @ gate
    return gates * tile.sigmoid(gates) * (x @ up)


@tile.formula
def kmeans_assign(points, centers):
    wide = centers.astype(tile.float32)
    return ((wide * wide).sum(-1) - 2 * (points @ centers.T)).argmin(-1)


@tile.formula
def linear_cross_entropy(x, weight, target):
    return tile.cross_entropy(x @ weight.T, target)


@tile.formula
def softmax(x):
    return tile.softmax(x)


@tile.formula
def rms_norm(x, weight):
    return tile.rms_norm(x, weight, 1e-5)


@tile.formula
def layer_norm(x, weight, bias):
    return tile.layer_norm(x, weight, bias)


def _beside_ops(ours, theirs):
    return replace(ours, baseline=Baseline("ops", theirs.call, less=theirs.less))


def _at_sizes(bench, widths, gated):
    formulas = {"Softmax": softmax, "RMSNorm": rms_norm, "LayerNorm": layer_norm}
    for width in dict.fromkeys(widths):
        for ours, theirs in zip(along_rows(bench, width, formulas), along_rows(bench, width), strict=True):
            if ours.group in formulas:
                yield _beside_ops(ours, theirs)
    for sizes in gated:
        yield _beside_ops(replace(theirs := gemm.gated(bench, sizes), call=gated_mlp), theirs)


def drawn_rows(bench):
    return _at_sizes(bench, draws.row_widths(bench.seed), draws.gated_gemms(bench.seed))


def rows(bench):
    yield from _at_sizes(bench, WIDTHS, gemm.GATED)
    yield _beside_ops(replace(theirs := gemm.kmeans(bench), call=kmeans_assign), theirs)
    yield gemm.fused_loss(bench, linear_cross_entropy)
