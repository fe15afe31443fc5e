"""Which vectors a thread loads for a tile, where that is known while compiling.

Shifted loads of one array, as in a stencil, then share the vectors that they have in common. A load that starts at a
known distance from an aligned position takes the aligned vectors around its elements:

    x[i : i + 4]        vector at i
    x[i + 1 : i + 5]    vectors at i and i + 4
    x[i - 1 : i + 3]    vectors at i - 4 and i
"""

from __future__ import annotations

import math
from collections.abc import Container, Hashable
from typing import NamedTuple

from tiledsl.ir.layouts import Layout
from tiledsl.ir.nodes import KernelIR, Op, Value, root_array, splat
from tiledsl.ir.types import Shape
from tiledsl.passes.analysis.ranges import RangeAnalysis
from tiledsl.passes.analysis.references import Reference

MOST_SHIFT = 1 << 24


class Vectors(NamedTuple):
    length: int
    """Elements in each."""
    shifts: Shape
    """The constant in the start of each axis of the array."""
    positions: dict[Hashable, Shape]
    """Of each vector, from a thread's corner without the shifts. Equal keys name the same memory in the same thread."""
    elements: list[tuple[Hashable, int]]
    """For each register, its vector and its place there."""


def vectors_of(
    load: Op, layout: Layout, kernel: KernelIR, ranges: RangeAnalysis, written: Container[Value]
) -> Vectors | None:
    """None for a load with a tile for a mask, a gather or padding, or whose alignment shows only at run time."""
    (ref, mask, fill), rank = load.operands, len(load.result.shape)
    reference = Reference.of(ref)
    forms = [ranges.affine(index.start) for index in reference.indices]
    if not rank or reference.gathers or reference.subsample or mask.is_tile or splat(fill) is None or None in forms:
        return None
    if root_array(ref) in written or any(layout.extent(dim) != size for dim, size in enumerate(ref.shape)):
        return None
    dim, unit_axis, count, skew = reference.contiguous_dim, reference.type.unit_axis, 1, 0
    if dim is not None and unit_axis is not None and (form := forms[unit_axis]):
        count = math.gcd(reference.vector, layout.run_length(dim))
        is_known = all(ranges.of(value).divisor * factor % count == 0 for value, factor in form.terms.items())
        if count > 1 and not (is_known and reference.has_whole_vectors(count, ranges)):
            return None
        skew = form.constant % count
    sizes = (kernel.sizes.get(size) if isinstance(size, str) else None for size in reference.type.shape)
    axes = tuple(
        (frozenset(form.terms.items()), None if index.stop is size else index.stop, index.dims)
        for form, index, size in zip(forms, reference.indices, sizes, strict=True)
        if form
    )
    common = frozenset(
        enumerate((reference.array, axes, mask.constant or mask, repr(splat(fill)), layout.lanes, layout.warps, count))
    )
    starts = [(form.constant, index.dims) for form, index in zip(forms, reference.indices, strict=True) if form]
    found = Vectors(count, tuple(start for start, _ in starts), {}, [])
    if max(map(abs, found.shifts)) > MOST_SHIFT:
        return None
    for offset in layout.offsets(rank):
        place = (offset[dim] + skew) % count if dim is not None else 0
        position = tuple(start + sum(offset[d] - place * (d == dim) for d in dims) for start, dims in starts)
        found.positions[key := (common, position)] = position
        found.elements.append((key, place))
    return found
