"""The launch cost model: how long a whole launch takes, for given sizes.

The solver sees one loop on one SM. `counting` finds how often each operation runs in an iteration of the grid, `waves`
deals the iterations to the SMs, and `formula` weighs the work of the busiest with rates that `benchmarks/cost_model.py`
measures. L2 and global memory give further limits.

`lowered` applies that to a kernel with roles and layouts. Every amount may also be a NumPy array, which is how
`scheduler/autotile` ranks thousands of tile sizes at once, on the serial kernel.
"""

from tiledsl.passes.scheduler.cost_model.counting import Call, LoopTiming
from tiledsl.passes.scheduler.cost_model.lowered import CostModel, Estimate

__all__ = ["Call", "CostModel", "Estimate", "LoopTiming"]
