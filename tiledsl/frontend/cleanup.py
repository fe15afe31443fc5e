"""Cleanup after tracing: specialized sizes become constants, and DCE drops what was emitted speculatively."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from tiledsl.diagnostics import Code, Location, error
from tiledsl.ir.builder import Builder
from tiledsl.ir.control_flow import controls, joins
from tiledsl.ir.nodes import Block, KernelIR, Op, Traversal, Value
from tiledsl.ir.table import has_effect, is_control_flow, is_scheduled
from tiledsl.ir.types import ArrayType, PipelineType, SlotType, TileType, Type


def fix_sizes(kernel: KernelIR, sizes: Mapping[Value, int]) -> None:
    literals = {name: sizes[size] for name, size in kernel.sizes.items() if size in sizes}
    constants = Block()
    replacements = {
        kernel.sizes.pop(name): Builder(constants, kernel.location).constant(n) for name, n in literals.items()
    }
    for param in kernel.params:
        if isinstance(param.type, ArrayType):
            shape = tuple(literals.get(size, size) if isinstance(size, str) else size for size in param.type.shape)
            param.type = replace(param.type, shape=shape)
    for op in kernel.body.walk():
        for values in (op.operands, *(region.yields for region in op.regions)):
            values[:] = [replacements.get(value, value) for value in values]
    kernel.body.ops[:0] = constants.ops


def widen_parameters(kernel: KernelIR, doubles: Mapping[Value, Value]) -> None:
    """A float parameter whose float64 value is used is passed as that, and the kernel rounds it to float32."""
    used = {value for op in kernel.body.ops for value in op.uses()} if doubles else set()
    for single, double in doubles.items():
        if double in used:
            kernel.params[kernel.params.index(single)] = double
        if double in used and single in used:
            attrs = {"dtype": single.dtype, "saturate": False}
            single.op, single.name = Op("cast", [double], attrs, [], [single], kernel.location), None
            kernel.body.ops.insert(0, single.op)


def name_pipelines(kernel: KernelIR) -> None:
    """Give each pipeline the name of the variable that held it."""
    pipelines = [op for op in kernel.body.ops if op.name == "pipeline"]
    taken = {op.attrs["name"] for op in pipelines}
    renamed: dict[Type, Type] = {}
    for op in pipelines:
        old, name = op.result.type, op.result.name
        if name and name not in taken and isinstance(old, PipelineType):
            taken.add(name)
            op.attrs["name"] = name
            new = replace(old, name=name)
            renamed |= {old: new, SlotType(old): SlotType(new)}
    for op in kernel.body.walk() if renamed else ():
        for value in (*op.results, *(arg for region in op.regions for arg in region.args)):
            value.type = renamed.get(value.type, value.type)


def set_traversal(kernel: KernelIR, traversal: Traversal, location: Location | None) -> None:
    if not any(is_scheduled(op) for op in kernel.body.walk()):
        help = "constrain a serial kernel with the options `persistent` and `cluster`"
        raise error(Code.STRUCTURE, "`tile.traversal` belongs to an explicit schedule", location, help)
    axes = next((len(controls(op)) for op in kernel.body.walk() if op.name == "grid"), 0)
    kernel.traversal = replace(traversal, order=traversal.order or tuple(range(axes)))


def eliminate_dead_code(kernel: KernelIR) -> None:
    """Drop pure operations, and the tiles that loops and branches carry, whose values nothing uses.

    Unlike the pass `dce`, this keeps carried tokens, futures and slots, and also cleans the combiner of a fold or scan.
    """
    needs: defaultdict[Value | Op, list[Value | Op]] = defaultdict(list)
    pending: list[Value | Op] = []
    for op in kernel.body.walk():
        needs.update((inner, [op]) for region in op.regions for inner in region.ops)
        if is_control_flow(op):
            needs[op] += controls(op)
            for sources, targets in joins(op):
                needs.update((target, [op, *sources, *targets]) for target in targets)
            pending += [result for result in op.results if not isinstance(result.type, TileType)]
        else:
            needs[op] += [*op.operands, *(value for region in op.regions for value in region.yields)]
            needs.update((result, [op]) for result in op.results)
        if has_effect(op) or op.name in ("grid", "while", "pipeline", "load"):
            pending.append(op)
    live: set[Value | Op] = set()
    while pending:
        if (top := pending.pop()) not in live:
            live.add(top)
            pending += needs[top]
    _sweep(kernel.body, live)


def _sweep(block: Block, live: set[Value | Op]) -> None:
    block.ops = [op for op in block.ops if op in live]
    for op in block.ops:
        if is_control_flow(op) and op.results:
            kept = [result in live for result in op.results]
            lists = [op.results, *(region.yields for region in op.regions[op.name == "while" :])]
            if op.name != "if":
                lists += [op.operands, *(region.args for region in op.regions)]
            for values in lists:
                values[-len(kept) :] = [value for value, keep in zip(values[-len(kept) :], kept, strict=True) if keep]
        for region in op.regions:
            _sweep(region, live)
