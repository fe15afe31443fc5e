"""Collective kernels, which several ranks run at once on each other's memory.

A *peer array* is a `stack` with `peers`: one parameter for each rank. Flags lie in one of their own, the *pads*:

    word 0          the epoch, which counts this rank's barriers
    words 1 to R    the gates: where each rank writes its epoch and a digest of its sizes, at a barrier
    the rest        the flags, in row-major order. One is raised if it holds the epoch, so none is ever cleared
"""

from __future__ import annotations

from tiledsl.ir.nodes import KernelIR, Op, Value

MAX_RANKS = 32
"""A warp has a lane for each."""
DIGEST_BITS, DIGEST_FACTOR = 24, 0x1E3779B97F4A7C15
MISMATCH = "the ranks are not in the same kernel, with the same shapes, dtypes, integers and tile sizes"
TIMEOUT = "a rank did not arrive within the time limit"


def is_peers(array: Value) -> bool:
    return bool((op := array.made_by("stack")) and op.attrs["peers"])


def peer_arrays(kernel: KernelIR) -> list[Op]:
    return [op for op in kernel.body.walk() if op.name == "stack" and op.attrs["peers"]]


def pads_of(flags: Op) -> list[Value]:
    stack = flags.operands[0].op
    assert stack
    return stack.operands


def declaration_of(op: Op) -> Op:
    """The `flags` that a signal, a wait or a barrier uses."""
    flags = op.operands[0].op
    assert flags
    return flags


def names_a_rank(signal: Op) -> bool:
    """Otherwise it raises its flag on every rank."""
    return len(signal.operands) == len(declaration_of(signal).operands)
