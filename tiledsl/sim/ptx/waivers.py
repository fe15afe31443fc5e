"""Strict rules that another compiler's PTX breaks, although it runs on real GPUs. tiledsl's own code gets no waiver."""

from enum import Flag, auto


class Waiver(Flag):
    NONE = 0
    TCGEN05_FENCES = auto()
    """Threads hand tensor memory over with no `tcgen05.fence`."""
    SCALES_IN_USE = auto()
    """A `tcgen05.cp` overwrites what its warp's running products and copies access."""
    UNAWAITED_COMMITS = auto()
    """A block exits while a `tcgen05.commit` has yet to arrive on one of its mbarriers."""
    PROXY_FENCE_AFTER_READS = auto()
    """The async proxy overwrites what warps have read, with no proxy fence between."""
    DIVERGENT_SETMAXNREG = auto()
    """The warps of a warpgroup run different `setmaxnreg` instructions. Register budgets then go unchecked."""
