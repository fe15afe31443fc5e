"""Constraints that a user puts on a plan."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Constraints:
    """None leaves a choice to the compiler."""

    stages: int | None = None
    """The depth of every pipeline that an innermost loop fills."""
    warps: int | None = None
    """Warps that compute; a loader's are extra."""
    cluster: int | None = None
    persistent: bool | None = None
    roles: int | None = None
    """1 for one role; 2 for a loader beside the compute warps, where there is anything for it to load."""
    overlap: bool | None = None
    """False keeps the computation of one iteration from overlapping the next one's."""
