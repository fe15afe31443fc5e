"""Ten formulas with a large intermediate, beside Inductor. No rule or cost was written with one of them in mind.

Each function takes `xp`, which is `tile` or torch with the few names that differ.
"""

import functools
import types

import torch

import tiledsl as tile
from benchmarks.harness import Baseline
from benchmarks.operations.definitions import Row, gradients


def kernel_regression(xp, x, y, values):
    squares = (x * x).sum(-1)[:, None] + (y * y).sum(-1) - 2 * (x @ y.T)
    return xp.exp(squares * -0.5) @ values


def sinkhorn_step(xp, x, y, potential):
    return -0.25 * xp.logsumexp((x @ y.T + potential) * 4, -1)


def nearest_distances(xp, x, y):
    return xp.min(abs(x[:, None] - y).sum(-1), -1)


def late_interaction(xp, queries, passages):
    return xp.max(xp.einsum("aqd,bpd->abqp", queries, passages), -1).sum(-1)


def sigmoid_attention(xp, q, k, v):
    return xp.sigmoid(q @ k.mT - 4) @ v


def retention(xp, q, k, v, rates):
    back = xp.positions(q)[:, None] - xp.positions(k)
    decay = xp.exp(-abs(rates)[:, None, None] * 0.01 * abs(back))
    return xp.where(back >= 0, q @ k.mT * decay, 0) @ v


def sigmoid_loss(xp, images, texts):
    logits = images @ texts.T * 4 - 2
    is_pair = xp.positions(images)[:, None] == xp.positions(texts)
    return xp.log1p(xp.exp(xp.where(is_pair, -logits, logits))).sum() / images.shape[0]


def narrow_mlp(xp, x, up, down):
    hidden = x @ up
    return x + (hidden * xp.sigmoid(hidden)) @ down


def policy_entropy(xp, x, weight):
    logits = x @ weight.T * 8
    return xp.logsumexp(logits, -1) - (xp.softmax(logits, -1) * logits).sum(-1)


def differential_attention(xp, q1, k1, q2, k2, v):
    return (xp.softmax(q1 @ k1.mT, -1) - 0.5 * xp.softmax(q2 @ k2.mT, -1)) @ v


HEADS = 32, 4096, 64
SHAPES = {
    kernel_regression: [(16384, 64), (32768, 64), (32768, 32)],
    sinkhorn_step: [(16384, 128), (32768, 128), (32768,)],
    nearest_distances: [(8192, 16), (8192, 16)],
    late_interaction: [(128, 32, 128), (512, 192, 128)],
    sigmoid_attention: [HEADS] * 3,
    retention: [HEADS, HEADS, HEADS, HEADS[:1]],
    sigmoid_loss: [(16384, 128)] * 2,
    narrow_mlp: [(2**19, 128), (128, 512), (512, 128)],
    policy_entropy: [(16384, 256), (32000, 256)],
    differential_attention: [(16, 4096, 64)] * 4 + [(16, 4096, 128)],
}
WITH_GRADIENTS = (sigmoid_loss,)
_NAMES = ("exp", "log1p", "sigmoid", "softmax", "logsumexp", "einsum", "where")
TILE = types.SimpleNamespace(
    **{name: getattr(tile, name) for name in (*_NAMES, "min", "max")}, positions=lambda x: tile.arange(x.shape[-2])
)
TORCH = types.SimpleNamespace(
    **{name: getattr(torch, name) for name in _NAMES},
    min=torch.amin,
    max=torch.amax,
    positions=lambda x: torch.arange(x.shape[-2], device=x.device),
)


def _row(bench, function, shapes):
    def make_arrays():
        sizes = bench.size(shapes, [[min(size, 24) for size in shape] for shape in shapes])
        return [bench.normal(*shape, scale=shape[-1] ** -0.5 if len(shape) > 1 else 1) for shape in sizes]

    def called(defined):
        return (lambda *arrays: gradients(defined, arrays)) if function in WITH_GRADIENTS else defined

    plain = functools.partial(function, TORCH)
    return Row(
        title=function.__name__.replace("_", " ") + " with gradients" * (function in WITH_GRADIENTS),
        group="Fresh formulas",
        make_arrays=make_arrays,
        call=called(tile.formula(lambda *arrays: function(TILE, *arrays))),
        reference=lambda *arrays: called(plain)(*(x.float() for x in arrays)),
        baseline=Baseline("torch.compile", called(bench.compile(lambda *arrays: plain(*arrays)))),
    )


def rows(bench):
    return [_row(bench, *each) for each in SHAPES.items()]
