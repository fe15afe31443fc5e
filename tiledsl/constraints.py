"""Constraints that a user puts on a plan."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Constraints:
    """None leaves a choice to the compiler."""

    stages: int | None = None
    """The depth of every pipeline that an innermost loop fills."""
    warps: int | None = None
    """Consumer warps; those of producers are extra."""
    cluster: int | tuple[int, int] | None = None
    """Blocks that multicast what they share: along the axis that moves fastest, or along the grid's last two axes."""
    split: int | None = None
    """Blocks that share each grid iteration: a loop that accumulates (split-K), or else a long axis."""
    persistent: bool | None = None
    roles: int | None = None
    """1 for one role; 2 for a loader beside the compute warps, where there is anything for it to load."""
    replicas: int | None = None
    """2 for two groups of `warps` that take a persistent block's iterations in turn, where a loader can feed both."""
    overlap: bool | None = None
    """False keeps the computation of one iteration from overlapping the next one's."""
    launches: str | None = None
    """For a kernel of several grids: "separate" for a launch each, or "one" for a single persistent launch."""
    plan: Any = None
    """A `Plan` to follow instead of searching."""
    jitter: bool = False
    """Make each role sleep at random at its pipeline steps, so that repeated runs try other interleavings."""
    fast_math: bool = False
    """Allow approximate float32 maths and division, and the merging and moving of constant factors."""
    tcgen05: bool = False
    """Where the target has tensor memory, dots accumulate there. This has run only in the emulator."""

    @property
    def cluster_size(self) -> int:
        return self.cluster[0] * self.cluster[1] if isinstance(self.cluster, tuple) else self.cluster or 1
