"""Coalescing: the cache lines and sectors that one warp's instruction touches, for an access in a layout."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from tiledsl.ir.control_flow import joins, loop_indices
from tiledsl.ir.layouts import Layout, Mode, position
from tiledsl.ir.nodes import Op, Value, splat
from tiledsl.ir.table import is_atomic, is_elementwise, is_loop
from tiledsl.passes.analysis.contiguity import Groups
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.analysis.ranges import RangeAnalysis
from tiledsl.passes.analysis.references import Reference
from tiledsl.targets import LINE_BYTES, SECTOR_BYTES, WARP

FAR_APART = 1 << 20
"""Stands for a step that is unknown, or is a row's pitch."""
_RESAMPLING = 2
"""Positions that are computed in floats are taken to be scaled by about this."""
_MAX_DEPTH = 12


class Requests(NamedTuple):
    lines: int
    sectors: int
    bytes: int


def likely_steps(index: Value, uses: Uses, depth: int = 0) -> tuple[int, ...]:
    """For each dimension of an integer tile, how far most neighbours differ. Wrapping is taken to be rare."""
    op, shape = index.op, index.shape
    unknown = tuple(FAR_APART * (size > 1) for size in shape)
    if not shape or depth > _MAX_DEPTH:
        return unknown
    if op is None:
        loop = uses.owner[uses.block[index]]
        first = (
            next((sources[0] for sources, targets in joins(loop) if index in targets), None)
            if loop and is_loop(loop)
            else None
        )
        return likely_steps(first, uses, depth + 1) if first else unknown
    if op.name == "iota":
        return (1,)
    if not (is_elementwise(op) or op.name in ("broadcast", "reshape", "transpose", "convert")):
        return unknown
    operands = [likely_steps(each, uses, depth + 1) or (0,) * len(shape) for each in op.operands[op.name == "where" :]]
    if op.name == "transpose":
        return tuple(operands[0][axis] for axis in op.attrs["axes"])
    if op.name == "reshape":
        old = [(size, step) for size, step in zip(op.operands[0].shape, operands[0], strict=False) if size > 1]
        steps = (step for _, step in old)
        is_plain = [size for size, _ in old] == [size for size in shape if size > 1]
        return tuple(next(steps) if size > 1 else 0 for size in shape) if is_plain else unknown
    factor = abs(next((int(n) for each in op.operands if (n := splat(each)) and each.dtype.is_integer), 0))
    combined = [sum(steps) if op.name in ("add", "sub") else max(steps) for steps in zip(*operands, strict=True)]
    unknown_factor = _RESAMPLING if op.result.dtype.is_float else FAR_APART
    scale = {"mul": factor or unknown_factor, "shl": 1 << min(factor or 20, 20)}.get(op.name, 1)
    return tuple(min(step * scale, FAR_APART) for step in combined)


def likely_strides(reference: Reference, uses: Uses) -> tuple[int, ...]:
    """In elements, between neighbours along each dimension of the tile. Rows of a constant length count as dense."""
    sizes, unit = reference.type.shape, reference.type.unit_axis
    if reference.restrided and not reference.subsample:
        sizes = tuple(None if size.constant is None else int(size.constant) for size in reference.restrided[0])
    pitches = [FAR_APART] * len(sizes)
    if unit is not None:
        pitches[unit] = 1
        if unit and isinstance(length := sizes[unit], int):
            pitches[unit - 1] = length
    strides = [0] * len(reference.shape)
    for index, pitch in zip(reference.indices, pitches, strict=True):
        for dim, step in zip(index.dims, (1,) if index.span else likely_steps(index.value, uses), strict=True):
            strides[dim] = min(strides[dim] + step * pitch, FAR_APART)
    return tuple(strides)


@functools.lru_cache(maxsize=4096)
def requests(lanes: tuple[Mode, ...], strides: tuple[int, ...], itemsize: int, count: int) -> Requests:
    """When each lane accesses `count` neighbouring elements."""
    places = set()
    for lane in range(WARP):
        pairs = list(zip(position(lanes, lane, len(strides)), strides, strict=True))
        row = tuple(at for at, stride in pairs if stride == FAR_APART)
        places.add((row, itemsize * sum(at * stride for at, stride in pairs if stride < FAR_APART)))
    lines, sectors = (len({(row, at // size) for row, at in places}) for size in (LINE_BYTES, SECTOR_BYTES))
    return Requests(lines, sectors, math.prod((len(places), count, itemsize)))


def may_start_aligned(reference: Reference, ranges: RangeAnalysis, uses: Uses) -> bool:
    """One with an odd constant, or that moves in small steps, seldom is. One from memory or an argument may be."""
    assert reference.unit
    if reference.run > 1:
        return True
    form, vector = ranges.affine(reference.unit.start), reference.alignment
    if not form or reference.windowed(reference.type.unit_axis or 0):
        return True
    steps = {value: factor * ranges.of(value).divisor for value, factor in form.terms.items()}
    odd = [value for value, step in steps.items() if step % vector]
    return not any(_counts_from_a_constant(value, uses) for value in odd) if odd else form.constant % vector == 0


def _counts_from_a_constant(value: Value, uses: Uses) -> bool:
    loop = uses.owner[uses.block[value]] if value.op is None and value in uses.block else None
    if not loop or value not in loop_indices(loop):
        return False
    return loop.name == "grid" or None not in (loop.operands[0].constant, loop.operands[2].constant)


def likely_vector(op: Op, layout: Layout, ranges: RangeAnalysis, uses: Uses) -> int:
    """The elements that one instruction of a load, store or atomic is expected to move."""
    reference, mask = Reference.of(op.operands[0], ranges), op.operands[1 if op.name == "load" else -1]
    dim = reference.contiguous_dim
    has_vectors = not is_atomic(op) or (op.attrs.get("kind") == "add" and reference.type.dtype.is_float)
    if dim is None or not has_vectors or not may_start_aligned(reference, ranges, uses):
        return 1
    return masked_vector(reference, layout, mask, ranges)


def masked_vector(reference: Reference, layout: Layout, mask: Value | None, ranges: RangeAnalysis) -> int:
    """The most neighbours in memory that a thread holds and that the mask, if any, treats alike."""
    if (dim := reference.contiguous_dim) is None:
        return 1
    count = math.gcd(reference.vector, layout.run_length(dim))
    while count > 1 and mask and not Groups(count, ranges).are_constant(mask, dim):
        count //= 2
    return count
