"""Whether and how a role's dots use the tensor cores, by whichever instruction the target has."""

from __future__ import annotations

from tiledsl.ir.layouts import SharedLayout
from tiledsl.ir.nodes import Block, Op
from tiledsl.passes import mma_old, wgmma
from tiledsl.passes.analysis.references import Storage, View
from tiledsl.passes.wgmma import Split
from tiledsl.targets import WARPGROUP, Target


class TensorCores:
    def __init__(self, body: Block, warps: int, target: Target) -> None:
        self.warps, self.target = warps, target
        self.team = WARPGROUP if target.features.wgmma else 1
        """Warps that issue an instruction together."""
        self._whole_rows = self.team == 1 and mma_old.wants_whole_rows(body)

    @staticmethod
    def of(role: Op, target: Target) -> TensorCores:
        return TensorCores(role.regions[0], role.attrs["warps"], target)

    def obstacle(self, dot: Op) -> str | None:
        """Why a dot cannot use them, whatever its layouts."""
        if dot.operands[0].dtype.is_fp8 and not self.target.features.fp8:
            return f"those of {self.target.name} do not multiply {dot.operands[0].dtype}"
        return wgmma.kind_obstacle(dot, self.warps, self.team)

    def splits(self, dot: Op) -> list[Split]:
        """The ways to share a dot, the best first."""
        return mma_old.splits(dot, self.warps, self._whole_rows) if self.team == 1 else wgmma.splits(dot, self.warps)

    def runs_asynchronously(self, dot: Op) -> bool:
        return self.target.features.wgmma and not self.obstacle(dot) and not wgmma.promotes(dot)

    def plan(self, dot: Op, layouts: dict[Storage, SharedLayout]) -> Split | str:
        """How a `dot_async` whose layouts are known runs on them, or the reason why it cannot."""
        if obstacle := self.obstacle(dot):
            return obstacle
        split = next((s for s in self.splits(dot) if s.accumulator == dot.result.layout), None)
        if split is None:
            return "its result does not have the layout of an accumulator"
        for operand, k_dim, extent in zip(dot.operands[:2], (1, 0), split.padded_shape, strict=True):
            if operand.is_tile:
                if operand.dtype.bits != 16 or operand.layout != split.first_operand(operand.shape[1]):
                    return "its first operand is in registers, in a layout that they cannot read"
                continue
            view = View.of(operand)
            if obstacle := wgmma.buffer_obstacle(view, layouts[view.storage], k_dim, extent):
                return obstacle
        return split
