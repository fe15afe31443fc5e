"""What a formula shows of itself: `source`, `explain` and `compile`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tiledsl.fusion.emission.programs import module_text
from tiledsl.fusion.explanation import explained
from tiledsl.fusion.graph.scalars import Values
from tiledsl.fusion.passes import Prepared
from tiledsl.fusion.planning.setting import Machine
from tiledsl.fusion.specialization import Specialization
from tiledsl.fusion.tracing.trace import values_of
from tiledsl.jit.call_site import errors_at_call_site
from tiledsl.jit.compiled import CompiledKernel
from tiledsl.runtime.arrays import HOST
from tiledsl.runtime.device_array import DeviceArray


class Bound(NamedTuple):
    """A call that is not run."""

    specialization: Specialization
    arrays: list[DeviceArray]
    numbers: list[Any]
    tracked: list[bool]
    """For each array, whether it needs a gradient."""

    @property
    def values(self) -> Values:
        return values_of(self.arrays, self.specialization.graph.scalars, self.numbers)

    def prepare(self, compiles: bool, machine: Machine | None = None) -> list[Prepared]:
        found, inputs = self.specialization, self.specialization.graph.inputs
        wanted = [flag for flag, each in zip(self.tracked, inputs, strict=True) if each.dtype.is_float]
        given, machine = dict(zip(inputs, self.arrays, strict=True)), machine or found.machine(self.arrays[0])
        return [each.prepare(self.values, machine, given, compiles) for each in found.passes(wanted, self.values)]


class Inspection:
    def __init__(self, bind: Callable[[tuple[Any, ...], Mapping[str, Any]], Bound], has_gradients: bool) -> None:
        self._binder, self._has_gradients = bind, has_gradients

    def _bound(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Bound:
        bound = self._binder(args, kwargs)
        is_implied = self._has_gradients and not any(bound.tracked)
        return bound._replace(tracked=[True] * len(bound.tracked)) if is_implied else bound

    def _prepared(self, bound: Bound) -> list[Prepared]:
        """Only the compiler knows whether a fusion fits a GPU."""
        return bound.prepare(compiles=bound.arrays[0]._array.device != HOST)

    @errors_at_call_site
    def source(self, /, *args: Any, **kwargs: Any) -> str:
        """The Python module that such a call runs. It takes arrays, or descriptions such as `"bf16[8,128]"`."""
        return module_text([each.program for each in self._prepared(self._bound(args, kwargs))])

    @errors_at_call_site
    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """The rewrites and the kernels of such a call, and the reason for each cut between them."""
        bound = self._bound(args, kwargs)
        return "\n\n".join(explained(each, bound.values) for each in self._prepared(bound))

    @errors_at_call_site
    def compile(self, /, *args: Any, **kwargs: Any) -> list[CompiledKernel]:
        """Its kernels, in the order of their launches. It needs no GPU, and launches nothing."""
        return [kernel for each in self._bound(args, kwargs).prepare(compiles=True) for kernel in each.compiled]
