"""The layouts that operations prefer."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence

from tiledsl.integers import cdiv, round_up
from tiledsl.ir.layouts import Layout, Mode
from tiledsl.ir.nodes import Op
from tiledsl.ir.types import Shape
from tiledsl.passes.analysis.references import Index, Reference
from tiledsl.targets import VECTOR_BYTES, WARP

_TOLERATED_PADDING = 1.15
_SHORT_ROW = 512
_MOST_UNSLICED = 128


def prime_factors(number: int) -> Iterator[int]:
    for factor in range(2, number + 1):
        while number % factor == 0:
            yield factor
            number //= factor


class _Cover:
    """Lays modes over a tile, each beyond those before it. `strides` holds what each dimension has so far."""

    def __init__(self, shape: Shape, runs: Mapping[int, int]) -> None:
        self.shape, self.runs, self.strides = shape, runs, [runs.get(dim, 1) for dim in range(len(shape))]
        self.order = [*runs, *(dim for dim in reversed(range(len(shape))) if dim not in runs)]

    def left(self, dim: int) -> int:
        return cdiv(self.shape[dim], self.strides[dim])

    def place(self, factor: int, order: Sequence[int]) -> Mode:
        waste = {dim: round_up(self.left(dim), factor) / self.left(dim) for dim in order if self.left(dim) > 1}
        if not waste:
            return Mode(factor)
        dim = min(waste, key=lambda dim: max(waste[dim], _TOLERATED_PADDING))
        self.strides[dim] *= factor
        return Mode(factor, dim, self.strides[dim] // factor)

    def finished(self, lanes: Sequence[Mode], warps: int, order: Sequence[int]) -> Layout:
        across = tuple(self.place(factor, order) for factor in prime_factors(warps))
        rest = [Mode(self.left(dim), dim, self.strides[dim]) for dim in self.order]
        return Layout((*(Mode(run, dim, 1) for dim, run in self.runs.items()), *rest), tuple(lanes), across)


def blocked(shape: Shape, warps: int, fastest: int = -1, vector: int = 1, by_rows: bool = False) -> Layout:
    """Up to `vector` neighbours along `fastest` for each thread, and neighbouring threads beside each other.

    With `by_rows`, warps take whole rows along `fastest` where there are enough of them.
    """
    if not shape:
        return Layout.replicated(warps)
    fastest %= len(shape)
    while vector > 1 and (shape[fastest] % vector or math.prod(shape) < vector * WARP * warps):
        vector //= 2
    order = (cover := _Cover(shape, {fastest: vector})).order
    lanes = [cover.place(factor, order) for factor in prime_factors(WARP)]
    return cover.finished(lanes, warps, order[1:] + order[:1] if by_rows else order)


def crossed(shape: Shape, warps: int, vectors: Mapping[int, int]) -> Layout:
    """For a tile that is accessed along two dimensions, with up to so many elements at once along each.

    Each thread holds a rectangle, and a warp's lanes lie along both, so a transpose only renames registers.
    """
    runs = {dim: math.gcd(vector, shape[dim]) for dim, vector in vectors.items()}
    while math.prod(runs.values()) > max(math.prod(shape) // (WARP * warps), 1):
        runs[max(runs, key=runs.__getitem__)] //= 2
    cover, lanes = _Cover(shape, runs), []
    for factor in prime_factors(WARP):
        lanes.append(cover.place(factor, [*sorted(runs, key=cover.strides.__getitem__), *cover.order[2:]]))
    return cover.finished(sorted(lanes, key=lambda mode: (mode.dim or 0, mode.stride)), warps, cover.order)


def coalesced(reference: Reference, warps: int, is_reduced: bool = False) -> Layout:
    """If its rows are reduced, a short one stays within a warp, whose shuffles need no barrier."""
    dim = reference.likely_contiguous_dim
    by_rows = is_reduced and reference.shape[dim] <= _SHORT_ROW
    return blocked(reference.shape, warps, dim, reference.vector, by_rows)


@functools.lru_cache(maxsize=4096)
def for_broadcast(layout: Layout, shape: Shape, operand: Shape) -> Layout:
    """The layout in which an operand can be broadcast to `shape` without moving between threads."""
    dims = [dim for dim, size in enumerate(operand) if size != shape[dim]]
    return layout.collapse(dims) if dims else layout


def for_index(layout: Layout, shape: Shape, index: Index) -> Layout:
    """The layout in which each thread has the indices of the elements that it has in `layout`."""
    own = layout.collapse(dim for dim in range(len(shape)) if dim not in index.dims)
    own = own.map(lambda mode: [mode._replace(dim=index.dims.index(mode.dim or 0))])
    return for_broadcast(own, tuple(shape[dim] for dim in index.dims), index.value.shape)


def sliced(layout: Layout, whole: Shape, part: Shape, steps: Shape = ()) -> Layout | None:
    """A layout in which a slice is some of its operand's registers, or a reversal keeps every mode."""
    cuts = zip(whole, steps or (1,) * len(whole), part, strict=True)
    for dim, (old, step, new) in enumerate(cuts):
        if new == old:
            continue
        step = abs(step) if new > 1 else 1
        modes = sorted((d for d in layout.modes() if d.dim == dim), key=lambda d: d.stride)
        kept: dict[Mode, list[Mode]] = {}
        for mode in modes:
            low, high = max(mode.stride, step), min(mode.stride * mode.size, step * new)
            if high > low and (high % low or low % step or low % mode.stride):
                return None
            size = high // low if high > low else 1
            if size != mode.size and mode not in layout.registers:
                return None
            kept[mode] = [Mode(size, dim, low // step)]
        layout = layout.map(lambda mode, kept=kept: kept.get(mode, [mode]))  # type: ignore[misc]
    return None if layout.fault(part, layout.warp_count) else layout


def joined(layout: Layout, shapes: Sequence[Shape], axis: int) -> Layout | None:
    """A layout in which a concatenation is its operands' registers, one after another."""
    size = shapes[0][axis]
    if len(set(shapes)) > 1 or layout.extent(axis) != size:
        return None
    return Layout((*layout.registers, Mode(len(shapes), axis, size)), layout.lanes, layout.warps)


def unsliced(layout: Layout, op: Op) -> Layout | None:
    """A layout for a slice's operand, in which the dimensions that it cuts lie within each thread."""
    shape = op.operands[0].shape
    cut = [dim for dim, size in enumerate(shape) if size != op.result.shape[dim]]
    if any(mode.dim in cut for mode in (*layout.lanes, *layout.warps)):
        return None
    kept = [mode for mode in layout.registers if mode.dim not in cut]
    found = Layout((*(Mode(shape[dim], dim, 1) for dim in reversed(cut)), *kept), layout.lanes, layout.warps)
    return found if found.register_count <= _MOST_UNSLICED else None


def for_fma(shape: Shape, itemsize: int, warps: int) -> Layout:
    """For a dot without tensor cores. Each thread takes a near square, which reads the least of the operands.

    It lies in vectors along the columns. Its rows interleave with its neighbours', and so fall in different banks.
    """

    def cost(threads: tuple[int, int]) -> float:
        run = length(threads[1])
        rows, columns = cdiv(shape[0], threads[0]), cdiv(shape[1], threads[1] * run) * run
        return rows * columns + 1.5 * (rows + columns * math.sqrt(vector / run)) * itemsize / 4

    def length(across: int) -> int:
        return min(math.gcd(vector, shape[1]), 1 << (cdiv(shape[1], across) - 1).bit_length())

    vector, total = VECTOR_BYTES // itemsize, WARP * warps
    down, across = min(((total // n, n) for n in range(1, total + 1) if total % n == 0), key=cost)
    run, lanes = length(across), max(math.gcd(across, 8), WARP // math.gcd(down, WARP))
    return Layout(
        (Mode(run, 1, 1), Mode(cdiv(shape[1], run * across), 1, run * across), Mode(cdiv(shape[0], down), 0, down)),
        (Mode(lanes, 1, run), Mode(WARP // lanes, 0, 1)),
        (Mode(across // lanes, 1, run * lanes), Mode(down * lanes // WARP, 0, WARP // lanes)),
    )
