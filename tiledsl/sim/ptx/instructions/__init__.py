"""What each instruction does, one family to a module. Importing a module enters its rules in the table."""

from . import (  # noqa: F401
    access,
    atomic,
    bulk,
    convert,
    floating,
    integer,
    launch_control,
    mbarrier,
    mma,
    move,
    remote,
    runtime,
    synchronise,
    tcgen05,
    tcgen05_mma,
    warp,
    wgmma,
)
from .table import rule_for

__all__ = ["rule_for"]
