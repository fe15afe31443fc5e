"""Ten formulas with a large intermediate, beside Inductor. No rule or cost was written with one of them in mind.

Each function takes `xp`, which is `tile` or torch with the few names that differ.
"""

import functools
import types

import torch

import tiledsl as tile
from benchmarks.harness import Baseline
from benchmarks.operations.definitions import Row, gradients


def mixture_likelihood(xp, x, means, log_weights):
    scores = x @ means.T - 0.5 * (means * means).sum(-1) + log_weights
    return xp.logsumexp(scores, -1) - 0.5 * (x * x).sum(-1)


def cauchy_repulsion(xp, y):
    norms = (y * y).sum(-1)
    affinities = 1 / (1 + norms[:, None] + norms - 2 * (y @ y.T))
    weights = affinities * affinities
    return weights.sum(-1)[:, None] * y - weights @ y


def graph_attention(xp, sources, targets, features):
    scores = sources[:, :, None] + targets[:, None, :]
    return xp.softmax(xp.where(scores > 0, scores, 0.2 * scores), -1) @ features


def additive_attention(xp, q, k, gains, v):
    return xp.softmax((xp.tanh(q[:, :, None] + k[:, None]) * gains).sum(-1), -1) @ v


def contrastive_loss(xp, anchors, positives):
    return (xp.logsumexp(anchors @ positives.T * 10, -1) - (anchors * positives).sum(-1) * 10).mean()


def distillation(xp, teacher, teacher_head, student, student_head):
    theirs, ours = xp.log_softmax(teacher @ teacher_head.T * 8, -1), xp.log_softmax(student @ student_head.T * 8, -1)
    return (xp.exp(theirs) * (theirs - ours)).sum(-1)


def ranking_loss(xp, users, items, liked):
    margins = 1 - (users * liked).sum(-1)[:, None] + users @ items.T * 8
    return xp.where(margins > 0, margins, 0).mean(-1)


def fourier_features(xp, x, frequencies, phases, coefficients):
    return xp.cos(x @ frequencies.T * 4 + phases) @ coefficients


def polynomial_attention(xp, q, k, v):
    scores = 1 + q @ k.mT
    weights = xp.where(xp.positions(q)[:, None] >= xp.positions(k), scores * scores, 0)
    return weights @ v / weights.sum(-1)[..., None]


def hopfield_retrieval(xp, probes, patterns):
    once = xp.softmax(probes @ patterns.T * 16, -1) @ patterns
    return xp.softmax(once @ patterns.T * 16, -1) @ patterns


SHAPES = {
    mixture_likelihood: [(100000, 40), (8000, 40), (8000,)],
    cauchy_repulsion: [(24000, 16)],
    graph_attention: [(8, 8000), (8, 8000), (8, 8000, 64)],
    additive_attention: [(16, 500, 64), (16, 700, 64), (64,), (16, 700, 128)],
    contrastive_loss: [(20000, 256)] * 2,
    distillation: [(8192, 256), (50000, 256), (8192, 128), (50000, 128)],
    ranking_loss: [(12000, 96), (40000, 96), (12000, 96)],
    fourier_features: [(60000, 32), (6000, 32), (6000,), (6000, 16)],
    polynomial_attention: [(48, 3000, 64)] * 3,
    hopfield_retrieval: [(10000, 128), (30000, 128)],
}
WITH_GRADIENTS = (contrastive_loss,)
_NAMES = ("exp", "cos", "tanh", "softmax", "log_softmax", "logsumexp", "where")
TILE = types.SimpleNamespace(
    **{name: getattr(tile, name) for name in _NAMES}, positions=lambda x: tile.arange(x.shape[-2])
)
TORCH = types.SimpleNamespace(
    **{name: getattr(torch, name) for name in _NAMES}, positions=lambda x: torch.arange(x.shape[-2], device=x.device)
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
