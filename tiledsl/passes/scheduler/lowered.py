"""A kernel lowered to one structure: a single role in serial order, with its async copies and layouts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from tiledsl.ir.nodes import KernelIR, Op
from tiledsl.ir.table import Effect, effect_of, is_issuer
from tiledsl.passes import pipeline
from tiledsl.passes.analysis.chains import roles_of_effects
from tiledsl.passes.analysis.producers import possible_producers
from tiledsl.passes.plan import Structure
from tiledsl.targets import Target


@dataclass(frozen=True)
class Lowered:
    kernel: KernelIR
    structure: Structure
    producers: Mapping[str, str]
    """For each pipeline that the consumers do not fill themselves, the role that does."""
    helpable: bool
    """Whether a structure with a helper is worth trying."""

    @property
    def can_replicate(self) -> bool:
        """Replicas can share the grid if the loader fills every pipeline, and no effect precedes the grid."""
        before = (op for op in self.kernel.roles[0].regions[0].ops if op.name not in ("grid", "await"))
        return (
            not self.structure.issuer
            and {self.producers.get(name) for name in self.pipelines} == {"loader"}
            and all(effect_of(op) is not Effect.WRITES for op in before)
        )

    @cached_property
    def roles_of_effects(self) -> dict[Op, str]:
        return roles_of_effects(self.kernel, self.structure.compute_roles, self.producers)

    @property
    def pipelines(self) -> dict[str, Op]:
        return {op.attrs["name"]: op for op in self.kernel.body.ops if op.name == "pipeline"}

    @property
    def loops(self) -> list[Op]:
        return [op for op in self.kernel.body.walk() if op.name == "for"]


def lower(kernel: KernelIR, structure: Structure, target: Target) -> Lowered:
    """Roles and replicas for which there is no work are left out of the result's structure."""
    kernel = pipeline.run(pipeline.LOWER, kernel, pipeline.Decisions(target, structure))
    possible = possible_producers(kernel)
    producers = {name: role for name, role in possible.items() if getattr(structure, role)}
    structure = replace(structure, loader="loader" in producers.values(), helper="helper" in producers.values())
    structure = replace(structure, issuer=is_issuer(kernel.roles[0]))
    reads_swapped = bool(structure.flips) and any(op.name == "read" for op in kernel.body.walk())
    lowered = Lowered(kernel, structure, producers, "helper" in possible.values() or reads_swapped)
    return lowered if lowered.can_replicate else replace(lowered, structure=replace(structure, replicas=1))
