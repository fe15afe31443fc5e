"""Attention and its gradients against cuDNN, and its variants against FlexAttention and the plain causal kernel."""

import functools
import itertools

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import tiledsl as tile
from benchmarks import backward, variants
from benchmarks.attention import HEAD_DIMS, LENGTHS, cudnn, reference, shape_for
from benchmarks.harness import Baseline
from benchmarks.operations.definitions import Row, gradients
from benchmarks.operations.table import PLAIN
from benchmarks.variants import CAP, GROUP, WINDOW, visited_flop
from tiledsl import ops


def _work(shape, causal, gemms):
    batch, heads, length, head_dim = shape
    return 2 * gemms * batch * heads * length * length * head_dim / (2 if causal else 1)


def _title(what, length, head_dim, causal):
    return f"{what}, head dim {head_dim}, {length // 1024}k" + (", causal" if causal else "")


def forward(bench, length, head_dim, causal):
    shape = bench.size(shape_for(length, head_dim), (1, 2, 70, head_dim))
    return Row(
        title=_title("attention", length, head_dim, causal),
        group="Attention",
        make_arrays=lambda: tuple(bench.normal(*shape) for _ in range(3)),
        call=functools.partial(ops.scaled_dot_product_attention, is_causal=causal),
        reference=functools.partial(reference, causal=causal),
        baseline=Baseline("cuDNN", functools.partial(cudnn, causal=causal)),
        flop=_work(shape, causal, gemms=2),
    )


def _passes(attend):
    return {"call": lambda q, k, v, d_out: gradients(attend, (q, k, v), d_out), "less": _training(attend)}


def _training(attend):
    return lambda *arrays: attend(*(x.detach().requires_grad_() for x in arrays[:3]))


def gradient(bench, length, head_dim, causal):
    shape = bench.size(shape_for(length, head_dim), (1, 2, 70, head_dim))
    return Row(
        title=_title("attention backward", length, head_dim, causal),
        group="Attention's backward pass",
        make_arrays=lambda: tuple(bench.normal(*shape) for _ in range(4)),
        **_passes(functools.partial(ops.scaled_dot_product_attention, is_causal=causal)),
        reference=functools.partial(backward.reference, causal=causal),
        baseline=Baseline("cuDNN", **_passes(functools.partial(cudnn, causal=causal))),
        flop=_work(shape, causal, gemms=5),
        tolerance=backward.TOLERANCE,
        row_norms=backward.row_norms,
    )


def _flex(bench, make_mask, length, **options):
    blocks = functools.cache(lambda: create_block_mask(make_mask(), None, None, length, length, bench.device))
    compiled = bench.compile(flex_attention)
    return lambda q, k, v: compiled(q, k, v, block_mask=blocks(), **options)


def _variant(bench, title, flex, make_arrays, call, reference_of, flop):
    """Two rows. The second compares rates on the blocks that are visited, so its plain arrays come last."""
    shape = bench.size(shape_for(variants.LENGTH), (1, GROUP, 70, variants.HEAD_DIM))
    plain = Baseline(
        PLAIN,
        lambda *arrays: ops.scaled_dot_product_attention(*arrays[-3:], is_causal=True),
        flop=shape[0] * shape[1] * visited_flop(shape[2]),
        reference=lambda *arrays: reference(*arrays[-3:], causal=True),
    )
    row = functools.partial(Row, group="Variants of causal attention", flop=flop)
    return [
        row(
            title=title,
            make_arrays=make_arrays,
            call=call,
            reference=reference_of,
            baseline=Baseline("FlexAttention", flex),
        ),
        row(
            title=f"{title}, to the plain kernel",
            make_arrays=lambda: (*make_arrays(), *(bench.normal(*shape) for _ in range(3))),
            call=lambda *arrays: call(*arrays[:-3]),
            reference=lambda *arrays: reference_of(*arrays[:-3]),
            baseline=plain,
        ),
    ]


def _capped(score, b, h, query, key):
    return CAP * tile.tanh(score * (1 / CAP), approx=True)


def batched(bench, title, group=1, window=None, cap=None):
    batch, heads, length, head_dim = bench.size(shape_for(variants.LENGTH), (1, GROUP, 70, variants.HEAD_DIM))
    mask, shared = variants.recent if window else variants.causal, {"enable_gqa": group > 1}
    options = {"is_causal": True, "window": window, "score_mod": cap and _capped, **shared}
    return _variant(
        bench,
        title,
        _flex(bench, lambda: mask, length, score_mod=cap and variants.capped, **shared),
        lambda: tuple(bench.normal(batch, heads // share, length, head_dim) for share in (1, group, group)),
        functools.partial(ops.scaled_dot_product_attention, **options),
        lambda q, k, v: reference(q, *(x.repeat_interleave(group, 1) for x in (k, v)), True, window, cap),
        batch * heads * visited_flop(length, window),
    )


def packed(bench):
    lengths, heads = bench.size((variants.SEQUENCES, shape_for(variants.LENGTH)[1]), ([70, 9, 33], 2))
    offsets = [0, *itertools.accumulate(lengths)]
    flex = _flex(bench, lambda: variants.within(lengths, bench.device), offsets[-1])

    def make_arrays():
        arrays = (bench.normal(offsets[-1], heads, variants.HEAD_DIM) for _ in range(3))
        return *arrays, torch.tensor(offsets, dtype=torch.int32, device=bench.device)

    return _variant(
        bench,
        f"variable length, {len(variants.SEQUENCES)} sequences",
        lambda q, k, v, _: variants.by_head(flex, q, k, v),
        make_arrays,
        lambda q, k, v, starts: ops.varlen_attn(q, k, v, starts, starts, max(lengths), max(lengths), is_causal=True),
        lambda q, k, v, _: variants.each_alone(lengths, q, k, v),
        heads * sum(map(visited_flop, lengths)),
    )


def rows(bench):
    both = (False, True)
    return [
        *(forward(bench, length, head_dim, causal) for head_dim in HEAD_DIMS for length in LENGTHS for causal in both),
        *(gradient(bench, length, 128, causal) for length in backward.LENGTHS for causal in both),
        gradient(bench, 1024, 64, True),
        *batched(bench, f"sliding window of {WINDOW}", window=WINDOW),
        *batched(bench, "soft-capped by a score function", cap=CAP),
        *batched(bench, f"grouped-query, {GROUP} heads to a group", group=GROUP),
        *packed(bench),
    ]
