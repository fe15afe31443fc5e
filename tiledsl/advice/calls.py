"""Advice that holds only at a call's sizes: run-time fallbacks from TMA, padded tiles, idle SMs and second passes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tiledsl.advice.findings import advice_at, once
from tiledsl.diagnostics import Code, Diagnostic
from tiledsl.integers import cdiv
from tiledsl.ir.control_flow import controls, loop_indices
from tiledsl.ir.launch import Expressions
from tiledsl.ir.nodes import KernelIR, Op, Value, root_array, tile_bytes
from tiledsl.ir.table import is_control_flow, is_elementwise, is_mma
from tiledsl.passes.analysis.alias import last_passes
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.analysis.instruction_selection import InstructionSelection
from tiledsl.passes.analysis.obstacle import Obstacle
from tiledsl.passes.analysis.ranges import FAR, Range, RangeAnalysis
from tiledsl.passes.analysis.references import Reference, access_target, array_facts
from tiledsl.passes.analysis.tma import MISALIGNED_START, Boxes, im2col_reach
from tiledsl.passes.scheduler.cost_model import Estimate
from tiledsl.passes.scheduler.cost_model.formula import COMPUTE_BOUND
from tiledsl.runtime.arrays import Arguments, Array
from tiledsl.runtime.expressions import evaluate
from tiledsl.targets import VECTOR_BYTES, Target

_VERY_FEW_WARPS = 6
_BUSY_ENOUGH = 0.82
_MUCH_PADDING = 0.1
_MUCH_REREAD = 0.3
_LEAST_SECONDS = 20e-6
"""A shorter launch is mostly latency, whatever its grid."""


@dataclass(frozen=True)
class Called:
    written: KernelIR
    scheduled: KernelIR
    target: Target
    warps: int
    arguments: Arguments
    expected: Estimate
    auto_sizes: frozenset[int]
    """The tile sizes that the compiler chose."""

    @cached_property
    def uses(self) -> Uses:
        return Uses(self.written)

    @cached_property
    def dots(self) -> list[Op]:
        return [*filter(is_mma, self.written.body.walk())]

    def ranges(self, kernel: KernelIR) -> RangeAnalysis:
        """Each integer that the launcher can compute has its value in this call."""
        expressions = Expressions(kernel)
        values = *kernel.params, *kernel.sizes.values(), *(value for op in kernel.body.walk() for value in op.results)
        known = (value for value in values if value.is_scalar and value.dtype.is_integer and expressions.knows(value))
        return RangeAnalysis(kernel, {value: evaluate(expressions.of(value), self.arguments) for value in known})


def advise_on_call(call: Called) -> list[Diagnostic]:
    finders = tma_fallbacks, padded_tiles, idle_sms, second_passes
    return once(found for finder in finders for found in finder(call))


def tma_fallbacks(call: Called) -> Iterator[Diagnostic]:
    """A copy that TMA can make for some arguments has a slow path for the others, which the kernel picks as it runs."""
    if any(isinstance(each, Array) and each.is_empty for each in call.arguments.values()):
        return
    kernel, uses, ranges = call.scheduled, Uses(call.scheduled), call.ranges(call.scheduled)
    for op, way in InstructionSelection(kernel, RangeAnalysis(kernel), uses, call.target).boxes.items():
        if isinstance(way, Boxes) and (ref := access_target(op)):
            for obstacle in _fallback_causes(Reference.of(ref), ranges, uses):
                yield advice_at(op.location, Code.SLOW_COPY, "at these sizes, this copy does not use TMA", obstacle)
                break


def _fallback_causes(reference: Reference, ranges: RangeAnalysis, uses: Uses) -> Iterator[Obstacle]:
    """Nothing is said of positions that come from memory, since they may all be good."""
    name, itemsize = root_array(reference.array).name, reference.type.dtype.itemsize
    sizes, strides = reference.restrided or ((), ())
    for size, stride in zip(sizes, strides, strict=True):
        pitch = ranges.of(stride).low * itemsize
        if stride in reference.pitches and ranges.of(size).low > 1 and pitch % VECTOR_BYTES:
            remedy = f"pad its rows to a multiple of {VECTOR_BYTES} bytes"
            yield Obstacle(f"this view of `{name}` has a stride of {pitch} bytes", remedy)
    assert reference.unit
    start, vector = _computed(reference.unit.start, ranges, uses), VECTOR_BYTES // itemsize
    is_shifted = reference.windowed(reference.indices.index(reference.unit))
    if (
        start
        and not is_shifted
        and start.divisor % vector
        and (start.low % vector or start.low + start.divisor <= start.high)
    ):
        yield MISALIGNED_START
    if (im2col := reference.array.made_by("im2col")) and (subsample := reference.subsample):
        counts, remedy = im2col.operands[1:], "load patches of shifted spans instead"
        reach, lower = im2col_reach(len(counts))
        extents = [ranges.of(size).low for size in sizes] or [
            ranges.of(ranges.sizes[size]).low if isinstance(size, str) else size or 0
            for size in array_facts(subsample.operands[0]).shape
        ]
        for count, extent, step, tap in zip(
            counts, extents[1:], subsample.attrs["steps"][1:], subsample.operands[2:], strict=False
        ):
            if (taps := _computed(tap, ranges, uses)) and not taps.inside(lower, lower + 2 * reach - 1):
                cause = f"its taps lie beyond the {lower} to {lower + 2 * reach - 1} pixels that im2col mode can reach"
                yield Obstacle(cause, remedy)
            if not -reach <= (ranges.of(count).low - 1) * step - (extent - 1) + lower < reach:
                yield Obstacle(f"the output's pixels cover a region much smaller or larger than `{name}`", remedy)


def _computed(position: Value, ranges: RangeAnalysis, uses: Uses) -> Range | None:
    """Its range, if it follows from sizes, scalars and loop indices alone. Any other may be far too wide."""
    made = (value.op for value in uses.sources([position]) if value.op)
    is_known = all(op.name in ("constant", "stride") or is_elementwise(op) for op in made)
    return found if is_known and (found := ranges.of(position)).inside(-FAR, FAR) else None


def padded_tiles(call: Called) -> Iterator[Diagnostic]:
    """A partial tile costs the dots as much as a whole one. This finds a loop over tiles that every dot moves with."""
    if not call.dots or call.expected.bottleneck not in COMPUTE_BOUND or call.expected.seconds < _LEAST_SECONDS:
        return
    ops, uses, ranges = list(call.written.body.walk()), call.uses, call.ranges(call.written)
    loops = {index: op for op in ops if op.name in ("grid", "for") for index in loop_indices(op)}
    indices = loops.keys() - uses.sources(value for op in ops if is_control_flow(op) for value in controls(op))
    indices = indices.intersection(*(uses.sources(dot.operands[:2], stop=lambda v: not v.op) for dot in call.dots))
    for span in (op for op in ops if op.name == "span" and len(op.operands) == 2):
        (start, stop), size, form = map(ranges.of, span.operands), span.attrs["size"], ranges.affine(span.operands[0])
        tiles_an_axis = start.low == 0 and start.divisor % size == 0 and start.high < stop.low == stop.high
        if not (tiles_an_axis and form and form.terms and indices.issuperset(form.terms)) or size in call.auto_sizes:
            continue
        if (share := 1 - stop.low / (cdiv(stop.low, size) * size)) >= _MUCH_PADDING:
            cause = f"tiles of {size} do not divide {stop.low}"
            obstacle = Obstacle(cause, "use a size that does, or merge this axis with another and tile their product")
            effect = f"at these sizes, {share:.0%} of the dots' work is padding"
            yield advice_at(loops[next(iter(form.terms))].location, Code.PADDED_TILES, effect, obstacle)


def idle_sms(call: Called) -> Iterator[Diagnostic]:
    grid = next((op for op in call.written.body.walk() if op.name == "grid"), None)
    if not grid or call.expected.seconds <= _LEAST_SECONDS:
        return
    busy, warps = call.expected.work["busy"], call.expected.work["waves"] * call.warps
    if 0 < warps < _VERY_FEW_WARPS and not call.dots:
        obstacle = Obstacle("the grid has few iterations", "share each among more `warps`, or use smaller tiles")
        effect = f"at these sizes, an SM has only {warps:.2g} warps to hide its latencies"
        yield advice_at(grid.location, Code.IDLE_SMS, effect, obstacle)
    elif 0 < busy < _BUSY_ENOUGH:
        remedy = "use smaller tiles, `tile.auto` or `split`"
        effect = f"at these sizes, SMs are idle {1 - busy:.0%} of the time"
        yield advice_at(
            grid.location, Code.IDLE_SMS, effect, Obstacle("the grid has too few iterations to share evenly", remedy)
        )


def second_passes(call: Called) -> Iterator[Diagnostic]:
    loads, work = [op for op in last_passes(call.written, call.uses) if op.name == "load"], call.expected.work
    if loads and work["reread"] > _MUCH_REREAD * work["memory_byte"] and not call.dots:
        load = max(loads, key=lambda op: tile_bytes(op.result))
        cause = f"the blocks that run together read more of `{root_array(load.operands[0]).name}` than it holds"
        obstacle = Obstacle(cause, "hold the data in one tile, or use larger tiles")
        yield advice_at(load.location, Code.SECOND_PASS, "at these sizes, this second pass misses L2", obstacle)
