"""What `timestamp` leaves in its log.

The log is cut into equal tracks: for each of `blocks` evenly spaced blocks of the launch, one for each replica of each
role. A track starts with two marks, which sites `START` and `END` write, and goes on with a record for each time that
another site was passed. A record has the low 32 bits of the SM's cycle counter in its low half, and the site in its
high half. Once a track is full, records are only counted.
"""

from __future__ import annotations

from typing import NamedTuple

from tiledsl.ir.nodes import KernelIR, Op
from tiledsl.ir.types import ArrayType

START, END, FIRST_SITE = range(3)


class Mark(NamedTuple):
    cycles: int
    """By the counter of this SM, which need not agree with another's."""
    nanoseconds: int
    """By a timer that all SMs share, and that may move in steps of a microsecond."""
    records: int
    """So far, with those that found no room."""
    block: int


MARK_WORDS = len(Mark._fields)
HEADER_WORDS = FIRST_SITE * MARK_WORDS


def tracks_in_block(kernel: KernelIR) -> int:
    return max(sum(role.attrs["replicas"] for role in kernel.roles), 1)


def track_words(timestamp: Op, tracks: int) -> int:
    """A log that cannot hold the marks of every track is left alone, and this is 0."""
    log = timestamp.operands[0].type
    assert isinstance(log, ArrayType) and isinstance(log.shape[0], int)
    words: int = log.shape[0] // (timestamp.attrs["blocks"] * tracks)
    return words if words >= HEADER_WORDS else 0
