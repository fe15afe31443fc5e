"""A plan that needs no compiler: two warpgroups take turns on the tensor cores."""

from tiledsl.ir.nodes import Traversal
from tiledsl.passes.plan import LoopPlan, PipelinePlan, Plan, RolePlan, StepPlan, Structure
from tiledsl.passes.scheduler.op_costs import COPY


def sample(name="weights"):
    steps = (
        StepPlan("load k", "loader", -900, 16, ""),
        StepPlan("k", "", -884, 300, COPY),
        StepPlan("scores", "", 800, 500, "tensor cores"),
        StepPlan(name, "compute", 1350, 400, "ALU"),
    )
    loop = LoopPlan(0, 7, 1000, 1000, "tensor cores", "optimal at the bound", 2, steps)
    roles = RolePlan("loader", 1, 24), RolePlan(name, 8, 240)
    return Plan(Structure(8, loader=True), roles, (PipelinePlan(name, 2, 32768),), (loop,), Traversal((1, 0), band=8))
