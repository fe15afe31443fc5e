"""Kernels of several grids. Each grid is a phase, and sees all that earlier phases wrote.

In a scheduled kernel, a `phase` operation holds what a kernel of one grid would: pipelines, and roles with their grids.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from tiledsl.ir.nodes import Block, KernelIR, Op, Traversal, Value

LOWERINGS = ("separate", "one")


def holds_phases(op: Op) -> bool:
    """Whether it is a phase, or a loop or branch around some."""
    is_around = op.name in ("for", "while", "if")
    return op.name in ("grid", "phase") or (is_around and any(holds_phases(x) for r in op.regions for x in r.ops))


def placed_phases(block: Block, outer: tuple[Op, ...] = ()) -> Iterator[tuple[Op, tuple[Op, ...]]]:
    """Each phase in source order, with the loops and branches around it, outermost first."""
    for op in block.ops:
        if op.name in ("grid", "phase"):
            yield op, outer
        elif op.name in ("for", "while", "if"):
            for region in op.regions:
                yield from placed_phases(region, (*outer, op))


def is_phased(kernel: KernelIR) -> bool:
    """Whether it is anything but a kernel of one grid that runs once."""
    found = [] if kernel.roles else list(placed_phases(kernel.body))
    return len(found) > 1 or any(outer or op.name == "phase" for op, outer in found)


def is_one_launch(kernel: KernelIR) -> bool:
    return any(op.attrs.get("launches") == "one" for op, _ in placed_phases(kernel.body))


def index_names(kernel: KernelIR) -> dict[Value, str]:
    """A name, unlike any parameter's or size's, for the index of each loop around phases."""
    taken, names = {*(param.name for param in kernel.params), *kernel.sizes}, dict[Value, str]()
    for loop in (op for _, outer in placed_phases(kernel.body) for op in outer if op.name == "for"):
        if (index := loop.regions[0].args[0]) not in names:
            name = index.name or "index"
            while name in taken:
                name += "_"
            taken.add(names.setdefault(index, name))
    return names


def traversal_of(phase: Op) -> Traversal | None:
    attrs = {field.name: phase.attrs[field.name] for field in dataclasses.fields(Traversal)}
    return Traversal(**attrs) if attrs["order"] else None
