"""A serial kernel as one role with a given structure: operands staged, layouts chosen, and nothing reordered yet."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tiledsl.ir.builder import Builder
from tiledsl.ir.nodes import Block, KernelIR, Op, Value
from tiledsl.ir.table import OPERATIONS, Effect, effect_of
from tiledsl.passes.asynchronous.accumulator_chain import chain_accumulators
from tiledsl.passes.asynchronous.async_copy import lower_async_copies
from tiledsl.passes.asynchronous.prefetch import prefetch
from tiledsl.passes.asynchronous.skip_rescale import skip_rescales
from tiledsl.passes.asynchronous.swap_ab import swap_ab
from tiledsl.passes.asynchronous.tma_epilogue import tma_epilogue
from tiledsl.passes.layout import infer_layouts
from tiledsl.passes.layout.hoist_conversions import hoist_index_conversions
from tiledsl.passes.layout.registers import infer_register_layouts
from tiledsl.passes.plan import Structure
from tiledsl.targets import Target


@dataclass(frozen=True)
class Staged:
    kernel: KernelIR
    structure: Structure
    writers: Mapping[str, str]
    """For each pipeline that the computing warps do not fill themselves, the role that does."""
    helpable: bool

    @property
    def can_alternate(self) -> bool:
        """Replicas can share the grid if the loader fills every pipeline, and no effect precedes the grid."""
        before = (op for op in self.kernel.roles[0].regions[0].ops if op.name not in ("grid", "await"))
        return {self.writers.get(name) for name in self.pipelines} == {"loader"} and all(
            effect_of(op) is not Effect.WRITES for op in before
        )

    @property
    def pipelines(self) -> dict[str, Op]:
        return {op.attrs["name"]: op for op in self.kernel.body.ops if op.name == "pipeline"}

    @property
    def loops(self) -> list[Op]:
        return [op for op in self.kernel.body.walk() if op.name == "for"]


def build_structure(kernel: KernelIR, structure: Structure, target: Target) -> Staged:
    """Roles for which there is no work are left out of the result's structure."""
    kernel, pipelines = lower_async_copies(
        as_one_role(swap_ab(kernel, structure.flips), structure.warps), structure, target
    )
    if any(op.name == "dot_async" for op in kernel.body.walk()):
        kernel = infer_register_layouts(chain_accumulators(kernel, target), target)
        kernel = tma_epilogue(skip_rescales(kernel), structure.store_bytes)
    elif not structure.prefetch:
        kernel = prefetch(kernel, structure.warps, target)
    loader, helper = structure.loader and bool(pipelines.loadable), structure.helper and bool(pipelines.helpable)
    writers = dict.fromkeys(pipelines.loadable if loader else (), "loader")
    writers |= dict.fromkeys(pipelines.helpable if helper else (), "helper")
    from_loads = any(op.name == "read" for op in kernel.body.walk())
    kernel = infer_layouts(kernel, target)
    staged = Staged(
        kernel if loader else hoist_index_conversions(kernel),  # A loader's layouts are inferred afresh.
        replace(structure, loader=loader, helper=helper),
        writers,
        bool(pipelines.helpable) or (from_loads and bool(structure.flips)),
    )
    return (
        staged
        if structure.replicas == 1 or staged.can_alternate
        else replace(staged, structure=replace(staged.structure, replicas=1))
    )


def as_one_role(kernel: KernelIR, warps: int) -> KernelIR:
    """Move all but the declarations and the scalars of the launch into a role."""
    top, inner = Block(), Block()
    hidden: set[Value] = set()
    for op in kernel.body.ops:
        pure = OPERATIONS[op.name].effect is Effect.NONE and not op.regions and op.name != "ready"
        shared = pure and hidden.isdisjoint(op.operands) and not any(result.is_tile for result in op.results)
        if shared or op.name in ("require", "scratch", "pipeline"):
            top.ops.append(op)
        else:
            inner.ops.append(op)
            hidden.update(op.results)
    Builder(top, kernel.location).op("role", attrs={"name": "compute", "warps": warps}, regions=[inner])
    return replace(kernel, body=top)
