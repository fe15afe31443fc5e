"""The time of a kernel of several grids: that of each phase, and of a boundary, as often as the phase runs."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from tiledsl import semantics
from tiledsl.ir.nodes import KernelIR, Value
from tiledsl.ir.phases import index_names, placed_phases
from tiledsl.ir.table import is_elementwise
from tiledsl.passes.analysis.def_use import ASSUMED_TRIP_COUNT
from tiledsl.passes.scheduler.cost_model import formula
from tiledsl.passes.scheduler.cost_model.counting import Call, Counts
from tiledsl.passes.scheduler.cost_model.lowered import CostModel, Estimate
from tiledsl.targets import Target

_BOUNDARY = {True: 1.6e-6, False: 2.6e-6}
"""By whether it lies within a launch: from the last store of one phase to the first load of the next, on an H100."""
_COOPERATIVE = 2e-6
"""Such a launch cannot overlap its neighbours in the stream."""


@dataclass(frozen=True)
class PhasedModel:
    kernel: KernelIR
    target: Target
    phases: tuple[CostModel, ...]
    is_one_launch: bool

    @np.errstate(all="ignore")
    def predict(self, call: Call) -> Estimate:
        seconds, boundary = Counter[str](), _BOUNDARY[self.is_one_launch]
        work, flop, moved = Counter[str](), 0.0, 0.0
        for model, (runs, indices) in zip(self.phases, self._runs(call), strict=True):
            found = model.predict(replace(call, sizes={**call.sizes, **indices}))
            launch = 1e-9 * float(formula.limits(found.work, self.target.coefficients)["the launch"])
            seconds.update({found.bottleneck: runs * (found.seconds - launch)})
            seconds.update({"the boundaries between phases": runs * boundary})
            work.update({name: runs * amount for name, amount in found.work.items()})
            flop, moved = flop + runs * found.flop, moved + runs * found.bytes
        total = sum(seconds.values()) + _COOPERATIVE * self.is_one_launch
        return Estimate(total, seconds.most_common(1)[0][0], flop, moved, dict(work), total, 0, 0)

    def _runs(self, call: Call) -> list[tuple[float, dict[str, int]]]:
        """How often each phase runs, and the indices of a middle trip."""
        kernel, names = self.kernel, index_names(self.kernel)
        named = {**kernel.sizes, **{str(param.name): param for param in kernel.params if param.is_scalar}}
        known: dict[Value, Counts] = {
            value: semantics.as_array(call.sizes[name], value.dtype)
            for name, value in named.items()
            if name in call.sizes
        }

        def number(value: Value) -> Counts | None:
            if value not in known and (op := value.op) and (op.name == "constant" or is_elementwise(op)):
                operands = [each for each in map(number, op.operands) if each is not None]
                if op.name == "constant":
                    known[value] = semantics.as_array(op.attrs["value"], value.dtype)
                elif len(operands) == len(op.operands):
                    known[value] = semantics.evaluate(op.name, operands, op.attrs, value.dtype)
            return known.get(value)

        found = []
        for phase, outer in placed_phases(kernel.body):
            runs, indices = 1.0, {}
            for op in outer:
                bounds = list(map(number, op.operands))
                if op.name == "if":
                    is_then = phase in op.regions[0].walk()
                    runs *= 0.5 if bounds[0] is None else bool(bounds[0]) == is_then
                elif any(each is None for each in bounds):
                    runs *= ASSUMED_TRIP_COUNT
                else:
                    start, stop, step = map(int, bounds)  # type: ignore[arg-type]
                    trips = max(-((start - stop) // step), 0) if step else 0
                    runs, middle = runs * trips, start + trips // 2 * step
                    indices[names[op.regions[0].args[0]]] = middle
                    known[op.regions[0].args[0]] = np.asarray(middle)
            found.append((runs, indices))
        return found
