"""Variations on causal attention in bfloat16, against torch's compiled FlexAttention.

Work is counted as the blocks of 128 queries by 128 keys that hold a score which is not masked, so the rates of
different masks can be compared with that of the plain causal kernel.
"""

import dataclasses
import functools
import itertools

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.attention import forward, reference, shape_for
from benchmarks.harness import Baseline, Case, normal
from examples.attention import attention
from examples.attention_variants import grouped_query, sliding_window, soft_capped, variable_length

LENGTH, HEAD_DIM, BLOCK = 4096, 128, 128
WINDOW, CAP, GROUP = 1024, 50.0, 4
SEQUENCES = [5210, 1377, 7001, 3333, 4096, 2500, 6150, 3101]
PLAIN = "plain causal, on its blocks"


def visited_flop(length, window=None):
    """Of one head."""
    rows = range(0, length, BLOCK)
    blocks = sum(row // BLOCK + 1 - max(row - (window or length) + 1, 0) // BLOCK for row in rows)
    return 4 * blocks * BLOCK * BLOCK * HEAD_DIM


def flex(make_mask, length, **options):
    """`make_mask` gives the function that says which keys a query sees. It runs once, and outside the timing."""
    blocks = functools.cache(lambda device: create_block_mask(make_mask(device), None, None, length, length, device))
    compiled = torch.compile(flex_attention, dynamic=False)
    return lambda q, k, v: compiled(q, k, v, block_mask=blocks(q.device), **options)


def causal(b, h, query, key):
    return key <= query


def recent(b, h, query, key):
    return (key <= query) & (query - key < WINDOW)


def capped(score, b, h, query, key):
    return CAP * torch.tanh(score / CAP)


def batched(title, kernel, mask=causal, group=1, window=None, cap=None, **options):
    batch, heads, *rows = shape_for(LENGTH)
    baseline = flex(lambda device: mask, LENGTH, **options)
    return Case(
        title=title,
        flop=batch * heads * visited_flop(LENGTH, window),
        make_arrays=lambda: tuple(normal(batch, heads // share, *rows) for share in (1, group, group, 1)),
        reference=lambda q, k, v: reference(q, *(x.repeat_interleave(group, 1) for x in (k, v)), True, window, cap),
        baseline=Baseline("FlexAttention", lambda q, k, v, out: baseline(q, k, v)),
        kernels={"tiledsl": kernel},
        constants={name: value for name, value in {"window": window, "cap": cap}.items() if value},
    )


def by_head(attend, *arrays):
    return attend(*(x.transpose(0, 1)[None] for x in arrays))[0].transpose(0, 1)


def within(lengths, device):
    """The causal mask of sequences that lie end to end."""
    owner = torch.repeat_interleave(torch.tensor(lengths)).to(device)
    return lambda b, h, query, key: (owner[query] == owner[key]) & (key <= query)


def each_alone(lengths, q, k, v):
    sequences = zip(*(x.split(lengths) for x in (q, k, v)), strict=True)
    return torch.cat([by_head(functools.partial(reference, causal=True), *arrays) for arrays in sequences])


def packed():
    offsets, heads = [0, *itertools.accumulate(SEQUENCES)], shape_for(LENGTH)[1]

    def make_arrays():
        q, k, v, out = (normal(offsets[-1], heads, HEAD_DIM) for _ in range(4))
        return q, k, v, torch.tensor(offsets, dtype=torch.int32, device=q.device), max(SEQUENCES), out

    baseline = flex(functools.partial(within, SEQUENCES), offsets[-1])
    return Case(
        title=f"variable length, {len(SEQUENCES)} sequences of {min(SEQUENCES)} to {max(SEQUENCES)}",
        flop=heads * sum(map(visited_flop, SEQUENCES)),
        make_arrays=make_arrays,
        reference=lambda q, k, v, *_: each_alone(SEQUENCES, q, k, v),
        baseline=Baseline("FlexAttention", lambda q, k, v, *_: by_head(baseline, q, k, v)),
        kernels={"tiledsl": variable_length},
    )


def cases():
    batch, heads, *_ = shape_for(LENGTH)
    plain = forward(LENGTH, HEAD_DIM, True, {"tiledsl": attention})
    return [
        dataclasses.replace(plain, title=PLAIN, flop=batch * heads * visited_flop(LENGTH), is_control=True),
        batched(f"sliding window of {WINDOW}", sliding_window, recent, window=WINDOW),
        batched("soft-capped", soft_capped, cap=CAP, score_mod=capped),
        batched(f"grouped-query, {GROUP} heads to a group", grouped_query, group=GROUP, enable_gqa=True),
        packed(),
    ]


def summarise(records):
    ours = [record for record in records if record["name"] != record["baseline"]]
    plain = next((record for record in ours if (record["case"], record["name"]) == (PLAIN, "tiledsl")), None)
    if plain:
        print("variants, as a ratio to the plain causal kernel's rate")
        for record in ours:
            if record is not plain:
                print(
                    f"  {record['case']:46} {record['name']:24} x{record['tflops'] / plain['tflops']:.3f}", flush=True
                )
