"""Tile sizes, warps, multicast and split-K for a call's sizes: what `tile.auto` leaves to the compiler.

There are tens of thousands of such variants, and lowering one takes a tenth of a second, so they are ranked on the
serial kernel, all at once:

    family      a few traces give each shape and constant as a function of the sizes
    space       lists the variants that fit the target, by the registers and shared memory that `resources` estimates
    ranking     runs the cost model on arrays, with an element for each variant
    menu        picks a few variants that between them serve every number of rows

The winner is then compiled as any kernel is, with its warps, cluster and split as constraints.
"""

from tiledsl.passes.scheduler.autotile.family import Family
from tiledsl.passes.scheduler.autotile.menu import Menus
from tiledsl.passes.scheduler.autotile.space import Variant

__all__ = ["Family", "Menus", "Variant"]
