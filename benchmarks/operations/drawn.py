"""Rows at the shapes of a random draw, which show the speed on shapes that nobody tuned for."""

import dataclasses
import functools

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks import backward, draws, harness
from benchmarks.harness import Baseline
from benchmarks.operations import gemm
from benchmarks.operations.definitions import Row, gradients
from benchmarks.operations.rows import along_rows
from tiledsl import ops


def fastest(*calls):
    """A call that races `calls` on its first arguments, and from then on is the winner. One may refuse a shape."""
    winner = []

    def call(*arrays):
        if not winner:
            ways = dict(enumerate(calls))
            failures = harness.try_each(ways, arrays)
            ways = {name: way for name, way in ways.items() if name not in failures} or ways
            times = harness.race(ways, [arrays], 3)[1] if arrays[0].is_cuda else dict.fromkeys(ways, 0)
            winner.append(ways[min(times, key=times.get)])
        return winner[0](*arrays)

    return call


def cudnn(*arrays, **options):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(*arrays, **options)


def attention(bench, drawn):
    group = drawn.heads // drawn.kv_heads
    tiny = drawn._replace(batch=2, heads=group, kv_heads=1, queries=min(drawn.queries, 70), keys=70)
    batch, heads, kv_heads, queries, keys, head_dim, mask, trains = bench.size(drawn, tiny)

    def make_arrays():
        sizes = [(queries, heads), (keys, kv_heads), (keys, kv_heads), (queries, heads)]
        q, k, v, d_out = (bench.normal(batch, *size, head_dim).transpose(1, 2) for size in sizes)
        lengths = torch.randint(keys // 2, keys + 1, (batch, 1, 1, 1), device=bench.device)
        return q, k, v, d_out, torch.arange(keys, device=bench.device) < lengths

    def passes(attend):
        def call(q, k, v, d_out, kept):
            options = {"attn_mask": kept if mask == "padded" else None, "is_causal": mask == "causal"}
            forward = functools.partial(attend, **options, enable_gqa=q.shape[1] > k.shape[1])
            return gradients(forward, (q, k, v), d_out) if trains else (forward(q, k, v),)

        return call

    def reference(q, k, v, d_out, kept):
        """A head at a time, since the scores of all heads may not fit in memory."""

        def head(h):
            arrays = (
                x[:, at, None].float() for x, at in zip((q, k, v, d_out), (h, h // group, h // group, h), strict=True)
            )
            with sdpa_kernel(SDPBackend.MATH):
                return passes(scaled_dot_product_attention)(*arrays, kept)

        first, *of_kv = (torch.cat(parts, 1) for parts in zip(*map(head, range(heads)), strict=True))
        return first, *(x.unflatten(1, (kv_heads, group)).sum(2) for x in of_kv)

    peers = passes(scaled_dot_product_attention), passes(cudnn)
    checks = {"tolerance": backward.TOLERANCE, "row_norms": backward.row_norms} if trains else {}
    return Row(
        title=f"{drawn}" + ", with gradients" * trains,
        group="Attention forward" + " and backward" * trains,
        make_arrays=make_arrays,
        call=passes(ops.scaled_dot_product_attention),
        reference=reference,
        baseline=Baseline("cuDNN or torch's default", fastest(*peers)),
        flop=2 * (7 if trains else 2) * batch * heads * queries * keys * head_dim / (2 if mask == "causal" else 1),
        bytes=2 * (4 if trains else 2) * batch * (heads * queries + kv_heads * keys) * head_dim,
        **checks,
    )


def _rows(bench):
    for batch, *sizes, stored in draws.gemms(bench.seed):
        yield gemm.matmul(bench, sizes, stored, (batch,) * (batch > 1))
    for shape in draws.attentions(bench.seed):
        yield attention(bench, shape)
    for width in draws.row_widths(bench.seed):
        yield from (row for row in along_rows(bench, width) if row.group in ("Softmax", "RMSNorm", "LayerNorm"))


def drawn_rows(bench):
    """A shape that is drawn twice counts twice."""
    return [dataclasses.replace(row, title=f"{number}: {row.title}") for number, row in enumerate(_rows(bench), 1)]
