"""Attention and its gradients as formulas, in bfloat16. There is a row for each peer that has the case."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import tiledsl as tile
from benchmarks import backward
from benchmarks.attention import cudnn, shape_for
from benchmarks.harness import Baseline
from benchmarks.operations.definitions import Row, gradients
from benchmarks.variants import CAP, HEAD_DIM, LENGTH, WINDOW
from tiledsl import ops

DOCUMENTS = [700, 1250, 300, 1100, 746]


def scores(q, k):
    return q @ k.mT * q.shape[-1] ** -0.5


def distances(q, k):
    return tile.arange(q.shape[-2])[:, None] - tile.arange(k.shape[-2])


@tile.formula
def plain(q, k, v):
    return tile.softmax(scores(q, k)) @ v


@tile.formula
def causal(q, k, v):
    return tile.softmax(tile.where(distances(q, k) >= 0, scores(q, k), -math.inf)) @ v


@tile.formula
def windowed(q, k, v):
    back = distances(q, k)
    return tile.softmax(tile.where((back >= 0) & (back < WINDOW), scores(q, k), -math.inf)) @ v


@tile.formula
def soft_capped(q, k, v):
    return tile.softmax(tile.where(distances(q, k) >= 0, CAP * tile.tanh(scores(q, k) / CAP), -math.inf)) @ v


@tile.formula
def biased(q, k, v, bias):
    return tile.softmax(scores(q, k) + bias) @ v


@tile.formula
def documents(q, k, v, owner):
    is_seen = (owner[:, None] == owner) & (distances(q, k) >= 0)
    return tile.softmax(tile.where(is_seen, scores(q, k), -math.inf)) @ v


class Variant(NamedTuple):
    formula: tile.Formula
    peers: dict
    is_seen: Callable | None = None
    """From the positions of a query and a key, and any further array, as FlexAttention takes it."""
    modified: Callable | None = None
    """Likewise from a score, its head and those."""
    make_extra: Callable = tuple


def _capped(score, b, h, query, key):
    return CAP * tile.tanh(score * (1 / CAP), approx=True)


def _variants(bench, heads, length):
    sdpa, lengths = ops.scaled_dot_product_attention, bench.size(DOCUMENTS, [30, 9, 31])
    starts = functools.cache(lambda n: torch.tensor([0, *lengths * n], device=bench.device).cumsum(0).int())

    def packed(q, k, v, _):
        tokens, offsets = [x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)], starts(len(q))
        out = ops.varlen_attn(*tokens, offsets, offsets, max(lengths), max(lengths), is_causal=True)
        return out.unflatten(0, (len(q), length)).transpose(1, 2)

    def dense(is_causal):
        return {
            "ops": functools.partial(sdpa, is_causal=is_causal),
            "cuDNN": functools.partial(cudnn, causal=is_causal),
            "torch's default": functools.partial(scaled_dot_product_attention, is_causal=is_causal),
        }

    return [
        Variant(plain, dense(False)),
        Variant(causal, dense(True), lambda i, j: j <= i),
        Variant(
            windowed,
            {"ops": functools.partial(sdpa, is_causal=True, window=WINDOW)},
            lambda i, j: (j <= i) & (i - j < WINDOW),
        ),
        Variant(
            soft_capped,
            {"ops": functools.partial(sdpa, is_causal=True, score_mod=_capped)},
            lambda i, j: j <= i,
            lambda score, *_: CAP * torch.tanh(score / CAP),
        ),
        Variant(
            biased,
            {"ops": sdpa, "torch's default": scaled_dot_product_attention},
            modified=lambda score, h, i, j, bias: score + bias[h, i, j],
            make_extra=lambda: (bench.normal(heads, length, length),),
        ),
        Variant(
            documents,
            {"ops": packed},
            lambda i, j, owner: (owner[i] == owner[j]) & (j <= i),
            make_extra=lambda: (torch.repeat_interleave(torch.tensor(lengths)).int().to(bench.device),),
        ),
    ]


def _flex(bench, variant, length):
    """Its block mask is made once, outside the timing. A formula finds its own in every call."""
    compiled = bench.compile(flex_attention)

    @functools.cache
    def blocks():
        extra = variant.make_extra()
        return create_block_mask(
            lambda b, h, i, j: variant.is_seen(i, j, *extra), *[None] * 2, length, length, bench.device
        )

    def call(q, k, v, *extra):
        modified = variant.modified and (lambda score, b, h, i, j: variant.modified(score, h, i, j, *extra))
        return compiled(q, k, v, modified, variant.is_seen and blocks())

    return call


def _one_head(variant, head, q, k, v, *extra):
    j = torch.arange(len(k), device=k.device)
    found = q @ k.T * q.shape[-1] ** -0.5
    found = variant.modified(found, head, j[:, None], j, *extra) if variant.modified else found
    return (found.where(variant.is_seen(j[:, None], j, *extra), -math.inf) if variant.is_seen else found).softmax(
        -1
    ) @ v


def _reference(variant, *arrays, upstream=None):
    """A head at a time, since all the scores would not fit in memory. With `upstream`, the gradients."""
    wide = [x.float().requires_grad_(upstream is not None) if x.is_floating_point() else x for x in arrays]
    out = torch.empty(arrays[0].shape, device=arrays[0].device)
    for batch, head in torch.cartesian_prod(*map(torch.arange, out.shape[:2])).tolist():
        found = _one_head(variant, head, *(x[batch, head] for x in wide[:3]), *wide[3:])
        out[batch, head] = found.detach()
        if upstream is not None:
            found.backward(upstream[batch, head].float())
    return out if upstream is None else tuple(x.grad for x in wide if x.is_floating_point())


def _passes(attend):
    def call(upstream, *arrays):
        count = sum(x.is_floating_point() for x in arrays)
        return gradients(lambda *leaves: attend(*leaves, *arrays[count:]), arrays[:count], upstream)

    def less(_, *arrays):
        return attend(*(x.detach().requires_grad_(x.is_floating_point()) for x in arrays))

    return {"call": call, "less": less}


def _row_norms(expected):
    return backward.row_norms(expected if expected.ndim == 4 else expected[None]).reshape(expected.shape[:-1])


def _rows(bench, variant, shape):
    name, peers = variant.formula.name.replace("_", "-"), dict(variant.peers)
    if bench.device == "cuda":
        peers["FlexAttention"] = _flex(bench, variant, shape[2])
    else:
        peers = {"ops": peers["ops"]}

    def make_arrays(count=3):
        """Packed sequences are stored token by token."""
        order = (0, 2, 1, 3) if variant.formula is documents else range(4)
        return *(
            bench.normal(*(shape[at] for at in order)).permute(*order) for _ in range(count)
        ), *variant.make_extra()

    for peer, attend in peers.items():
        if peer in ("ops", "FlexAttention"):
            yield Row(
                title=f"{name} attention, to {peer}",
                group=f"Attention, to {peer}",
                make_arrays=make_arrays,
                call=variant.formula,
                reference=functools.partial(_reference, variant),
                baseline=Baseline(peer, attend),
            )
        if peer != "ops" or bench.device != "cuda":
            yield Row(
                title=f"{name} attention backward, to {peer}",
                group=f"Attention's backward pass, to {peer}",
                make_arrays=functools.partial(make_arrays, 4),
                **_passes(variant.formula),
                reference=lambda upstream, *arrays: _reference(variant, *arrays, upstream=upstream),
                baseline=Baseline(peer, **_passes(attend)) if peer != "ops" else None,
                tolerance=backward.TOLERANCE,
                row_norms=_row_norms,
            )


def rows(bench):
    shape = bench.size(shape_for(LENGTH), (2, 2, 70, HEAD_DIM))
    return [row for variant in _variants(bench, *shape[1:3]) for row in _rows(bench, variant, shape)]
