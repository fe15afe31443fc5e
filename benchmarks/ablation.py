"""What each part of a schedule is worth: one source, compiled under looser and looser constraints."""

import dataclasses

from benchmarks.attention import forward
from benchmarks.matmul import plain
from examples.attention import attention
from examples.matmul import matmul

SIZE = 4096
CONSTRAINTS = {
    "joint plan": {},
    "roles only": {"roles": 2, "overlap": False},
    "pipelining only": {"roles": 1},
    "no pipelining": {"roles": 1, "stages": 1, "overlap": False},
}


def constrained(kernel):
    return {name: kernel.with_options(**options) for name, options in CONSTRAINTS.items()}


def cases():
    attentions = [forward(SIZE, 128, causal, constrained(attention)) for causal in (False, True)]
    gemm = plain(SIZE, SIZE, SIZE, "KN", constrained(matmul.with_options(cluster=1)))
    found = [dataclasses.replace(gemm, constants={"BM": 128, "BN": 256, "BK": 64}), *attentions]
    return [dataclasses.replace(case, title=f"ablation of {case.title}") for case in found]
