"""Whether TMA can make a copy, and in which boxes."""

from __future__ import annotations

import itertools
import math
import operator
from dataclasses import dataclass, replace

from tiledsl.ir.layouts import SharedLayout
from tiledsl.ir.nodes import root_array
from tiledsl.ir.types import Shape
from tiledsl.passes.analysis.coalescing import may_start_aligned
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.analysis.obstacle import Obstacle
from tiledsl.passes.analysis.ranges import RangeAnalysis
from tiledsl.passes.analysis.references import Reference, View
from tiledsl.targets import VECTOR_BYTES
from tiledsl.targets.records import CopyAtom

BOX_ALIGNMENT = 128
_CORNER_BITS = 16
"""An im2col map shares these among its spatial axes, for each corner. An instruction does so for its offsets."""
MISALIGNED_START = Obstacle(
    f"the tile does not start at a multiple of {VECTOR_BYTES} bytes in its row",
    "load from an aligned start and slice the tile, or shift the array in memory",
)


@dataclass(frozen=True)
class Boxes:
    axes: tuple[int, ...]
    """The array's axes, innermost first."""
    shape: Shape
    """Of one box, by the tile's dimensions."""
    origins: tuple[Shape, ...]


def start_obstacle(reference: Reference, ranges: RangeAnalysis, uses: Uses) -> Obstacle | None:
    return None if reference.contiguous_dim is None or may_start_aligned(reference, ranges, uses) else MISALIGNED_START


def array_obstacle(reference: Reference, atom: CopyAtom) -> Obstacle | None:
    """Why TMA cannot reach this memory, whatever the buffer's layout."""
    array, name = reference.type, root_array(reference.array).name
    if reference.gathers:
        return Obstacle(
            "it is indexed by a tile",
            "index with spans where the rows are neighbours, or as in a convolution",
        )
    if not array.aligned:
        return Obstacle(
            f"`{name}` has no contiguous axis with its address and other strides aligned to {VECTOR_BYTES} bytes",
            f"pad its rows to a multiple of {VECTOR_BYTES} bytes",
        )
    if not array.mappable:
        return Obstacle(
            f"`{name}` is a workspace, is too large, or has a stride that is not positive",
            "pass an array with positive strides, and sizes below 2^31",
        )
    if reference.subsample and not (atom.samples and all(index.stop is None for index in reference.indices[:-1])):
        return Obstacle(f"`{name}` is subsampled, and a span of it has a stop", "leave the stop out")
    if reference.array.made_by("im2col") and len(reference.shape) < 2:
        return Obstacle("it is one row of an `im2col`", "index the rows with a span")
    if array.rank > atom.max_rank:
        return Obstacle(f"`{name}` has more than {atom.max_rank} axes", "merge some with `reshape`")
    if reference.contiguous_dim is None:
        return Obstacle(
            f"the tile does not run along the contiguous axis of `{name}`",
            "index that axis with a span, or store the array transposed",
        )
    if reference.shape[reference.contiguous_dim] * array.dtype.itemsize % VECTOR_BYTES:
        return Obstacle(
            f"a row of the tile is not a multiple of {VECTOR_BYTES} bytes",
            "widen the tile; what lies outside the array reads as zero",
        )
    return None


def plan_boxes(
    reference: Reference, view: View, layout: SharedLayout, atom: CopyAtom, max_rows: int = 0
) -> Boxes | Obstacle:
    """The boxes that make up a copy, or the reason why there are none.

    They are as few as possible, since an H100's TMA unit issues one only about every 70 cycles.
    """
    if obstacle := array_obstacle(reference, atom):
        return obstacle
    if layout.halved >= 0 and reference.shape != view.shape:
        return Obstacle("a pair cannot halve rows that come from several axes", "leave `pair` out")
    if layout.halved >= 0:  # These are the boxes of the first half.
        half = tuple(layout.held(view.storage_shape)[axis] for axis in view.axes)
        view = replace(view, shape=half, storage_shape=layout.held(view.storage_shape))
        reference, layout = replace(reference, shape=half), replace(layout, halved=-1)
    inner, unit_axis, itemsize = reference.contiguous_dim, reference.type.unit_axis, view.dtype.itemsize
    assert inner is not None and unit_axis is not None
    shape, is_folded = reference.shape, reference.shape != view.shape
    if view.axis_of(inner, reference) != layout.axis or (is_folded and inner != len(shape) - 1):
        return Obstacle(
            "the buffer's contiguous axis is not the array's, and TMA cannot transpose",
            "store the array transposed; operands of 8 bits or tf32 must be contiguous along K",
        )
    row_bytes = layout.panel * itemsize
    # A box may reach into the buffer's padding if it is then outside the array, where TMA loads zeros.
    is_clipped = reference.ends_with_row and shape[inner] == view.storage_shape[layout.axis]
    if (
        (shape[inner] % layout.panel and not is_clipped)
        or view.grain(layout.axis) % layout.panel
        or row_bytes % VECTOR_BYTES
    ):
        return Obstacle(
            "the tile's rows do not fill the buffer's panels", "make the rows of the tile a multiple of 32 bytes"
        )
    outer = [dim for dim in range(len(shape)) if dim != inner]
    box = list(shape)
    box[inner] = layout.panel
    steps = reference.subsample.attrs["steps"] if reference.array.made_by("subsample") and reference.subsample else ()
    longest = [atom.max_box] * len(shape)
    for index, step in zip(reference.indices, steps, strict=False):
        for dim in index.dims:
            longest[dim] //= step
    alignment = 8 * layout.swizzle or BOX_ALIGNMENT
    offsets = [layout.rows(view.storage_shape) * row_bytes] if layout.panels(view.storage_shape) > 1 else []
    if len(view.shape) == 2:
        dim = max(outer, key=lambda dim: shape[dim] > 1)
        each = math.prod(shape[other] for other in outer) // shape[dim]
        most = min(max(max_rows // each, 1) if max_rows else atom.max_box, longest[dim])
        box[dim] = max(side for side in range(1, most + 1) if shape[dim] % side == 0)
        offsets += [view.grain(1 - layout.axis) * row_bytes, box[dim] * each * row_bytes * (box[dim] < shape[dim])]
    elif any(shape[dim] != view.storage_shape[view.axes[dim]] for dim in outer):
        return Obstacle("the buffer is a view that is not one block of rows", "copy into a whole buffer")
    if any(map(operator.gt, box, longest)) or any(offset % alignment for offset in offsets):
        return Obstacle(
            "the tile cannot be cut into aligned boxes",
            "give the tile a multiple of 8 rows, and at most 256 along an axis",
        )
    by_dim = {index.dims[0]: axis for axis, index in enumerate(reference.indices) if index.dims}
    spans = [by_dim[dim] for dim in sorted(outer, key=lambda dim: (view.axis_of(dim, reference), dim), reverse=True)]
    points = [axis for axis in reversed(range(reference.type.rank)) if axis not in by_dim.values()]
    origins = itertools.product(*(range(0, size, step) for size, step in zip(shape, box, strict=True)))
    return Boxes((unit_axis, *spans, *points), tuple(box), tuple(origins))


def share_boxes(
    reference: Reference, view: View, layout: SharedLayout, atom: CopyAtom, blocks: int, ranges: RangeAnalysis
) -> Boxes | None:
    """Boxes for a multicast: an equal number for each block of a cluster, or else whole ones, loaded in turn."""
    whole = plan_boxes(reference, view, layout, atom)
    if isinstance(whole, Obstacle) or not fits_every_tile(reference, atom, ranges):
        return None
    rows = math.prod(whole.shape) // layout.panel
    options = (whole, plan_boxes(reference, view, layout, atom, max(rows // blocks, 1)))
    return next((boxes for boxes in options if isinstance(boxes, Boxes) and len(boxes.origins) % blocks == 0), whole)


def _is_ragged(reference: Reference, axis: int, ranges: RangeAnalysis) -> bool:
    stop = reference.indices[axis].stop
    return reference.windowed(axis) or (stop is not None and not ranges.is_uniform(stop))


def ragged_axis(reference: Reference, atom: CopyAtom, ranges: RangeAnalysis) -> int | None:
    """The axis whose stop varies within a launch, if a tensor map with two more dimensions can follow it.

    The map's extent along it is just the `n` rows of a box. A box that starts at `n - valid` then has all but its first
    `valid` rows outside the map. The other two dimensions add an offset in bytes, which brings it to its real place.
    """
    axes = (axis for axis, index in enumerate(reference.indices) if index.span and index is not reference.unit)
    found = next((axis for axis in axes if _is_ragged(reference, axis, ranges)), None)
    return found if len(reference.shape) + 2 <= atom.max_rank else None


def im2col_reach(spatial_axes: int) -> tuple[int, int]:
    """A corner is at least `-reach` and below `reach`, and an offset below `2 * reach`. Then the lower corner."""
    bits = _CORNER_BITS // spatial_axes
    return 1 << bits - 1, -(1 << bits - 2)


def always_applies(reference: Reference, atom: CopyAtom, ranges: RangeAnalysis) -> bool:
    """Whether a load needs no other path. A `restride` or `im2col` has one for launches that no map can describe."""
    return not (reference.restrided or reference.array.made_by("im2col")) and fits_every_tile(reference, atom, ranges)


def fits_every_tile(reference: Reference, atom: CopyAtom, ranges: RangeAnalysis) -> bool:
    """Whether a tensor map describes what a load must read for every value of its indices.

    Otherwise the kernel decides for each tile, and copies those that a map cannot describe by another path.
    """
    assert reference.unit
    if any(ranges.of(reference.indices[axis].start).low < 0 for axis in reference.sampled_axes):
        return False
    followed = ragged_axis(reference, atom, ranges)
    if followed is not None and (reference.windowed(followed) or ranges.of(reference.indices[followed].start).low < 0):
        return False
    return ranges.divides(VECTOR_BYTES // reference.type.dtype.itemsize, reference.unit.start) and not any(
        _is_ragged(reference, axis, ranges) for axis in range(reference.type.rank) if axis != followed
    )
