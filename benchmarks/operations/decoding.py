"""Decoding from a paged KV cache. The baseline is cuDNN on the same keys unpaged, since torch has no paged form."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.harness import Baseline
from benchmarks.operations.definitions import Row
from tiledsl import ops

HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128


def _cudnn(q, k, v, *_):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(q[:, :, None], k, v, enable_gqa=True)[:, :, 0]


def _reference(q, k, v, *_):
    scores = q.float().unflatten(1, (KV_HEADS, -1)) @ k.float().mT * HEAD_DIM**-0.5
    return (scores.softmax(-1) @ v.float()).flatten(1, 2)


def _unpaged(q, k, v):
    return ops.scaled_dot_product_attention(q[:, :, None], k, v, enable_gqa=True)[:, :, 0]


def decode(bench, batch, length, page):
    title = f"decode, {batch} x {length}, " + (f"pages of {page}" if page else "no pages")
    batch, length = bench.size((batch, length), (min(batch, 2), 192))

    def make_arrays():
        dense = (
            bench.normal(batch, HEADS, HEAD_DIM),
            *(bench.normal(batch, KV_HEADS, length, HEAD_DIM) for _ in range(2)),
        )
        if not page:
            return dense
        table = torch.randperm(batch * length // page, device=bench.device)
        caches = (
            x.transpose(1, 2).reshape(-1, page, KV_HEADS, HEAD_DIM).contiguous()[table.argsort()] for x in dense[1:]
        )
        lengths = torch.full((batch,), length, dtype=torch.int32, device=bench.device)
        return *dense, *caches, table.reshape(batch, -1).int(), lengths

    return Row(
        title=title,
        group="Decode attention, 32 heads on 8",
        make_arrays=make_arrays,
        call=(lambda q, k, v, *paged: ops.paged_attention(q, *paged)) if page else _unpaged,
        reference=_reference,
        baseline=Baseline("cuDNN, no pages", _cudnn),
        flop=4 * batch * HEADS * length * HEAD_DIM,
        bytes=4 * batch * KV_HEADS * length * HEAD_DIM,
    )


def rows(bench):
    return [decode(bench, *size, page) for size in ((1, 131072), (64, 4096)) for page in (16, 64, None)]
