"""Advice on how data moves: copies without TMA, accesses that are not coalesced, and layout conversions."""

from __future__ import annotations

from collections.abc import Iterator

from tiledsl.advice.findings import Compiled, advice_at, described, is_short_gather
from tiledsl.diagnostics import Code, Diagnostic
from tiledsl.ir.nodes import Op, root_array, tile_bytes
from tiledsl.ir.table import is_atomic, is_global_access, is_rearrangement, is_serial_loop, writes_global
from tiledsl.passes.allocation.shared_memory import scratch_bytes
from tiledsl.passes.analysis.coalescing import likely_strides, likely_vector, requests
from tiledsl.passes.analysis.obstacle import Obstacle
from tiledsl.passes.analysis.privatization import private_tables
from tiledsl.passes.analysis.references import Reference, View, access_target
from tiledsl.passes.analysis.tma import array_obstacle, start_obstacle
from tiledsl.targets import SECTOR_BYTES, VECTOR_BYTES, WARP

_MINOR = 8
"""An access with this many times fewer elements than the largest is not worth a word."""
_SMALL_BYTES = 1024
_NARROW_BYTES = 4


def slow_copies(compiled: Compiled) -> Iterator[Diagnostic]:
    for op, way in compiled.selected.boxes.items():
        ref = access_target(op)
        if not isinstance(way, Obstacle) or not ref:
            continue
        if compiled.target.copy.is_bulk:
            yield advice_at(op.location, Code.SLOW_COPY, "this copy does not use TMA", way)
        elif obstacle := _narrow_copy(compiled, op, Reference.of(ref, compiled.ranges)):
            effect = f"this copy moves less than {VECTOR_BYTES} bytes at a time"
            yield advice_at(op.location, Code.SLOW_COPY, effect, obstacle)


def _narrow_copy(compiled: Compiled, op: Op, reference: Reference) -> Obstacle | None:
    view, dim = View.of(op.operands[not writes_global(op)]), reference.contiguous_dim
    if op.attrs["add"]:
        return Obstacle("it adds", "add from registers, with `atomic`")
    if dim is None or reference.vector * reference.type.dtype.itemsize < VECTOR_BYTES:
        return array_obstacle(reference, compiled.target.copy)
    if view.axis_of(dim, reference) != compiled.selected.shared_layouts[view.storage].axis:
        return Obstacle("the buffer's contiguous axis is not the array's", "store the array transposed")
    return start_obstacle(reference, compiled.ranges, compiled.uses)


def uncoalesced(compiled: Compiled) -> Iterator[Diagnostic]:
    refs = {op: ref for op in compiled.ops if (ref := access_target(op))}
    most = max((compiled.elements(op, ref) for op, ref in refs.items()), default=0)
    private = private_tables(compiled.kernel)
    for op, ref in refs.items():
        tile = op.results[0] if op.results else op.operands[1]
        if (
            not is_global_access(op)
            or op in private
            or (op.name == "load" and is_short_gather(ref, compiled))
            or compiled.elements(op, ref) * _MINOR < most
            or tile.shape != ref.shape
            or not tile.layout
        ):
            continue
        reference, itemsize = Reference.of(ref, compiled.ranges), ref.dtype.itemsize
        length = likely_vector(op, tile.layout, compiled.ranges, compiled.uses)
        found = requests(tile.layout.lanes, likely_strides(reference, compiled.uses), itemsize, length)
        # The rest of a sector that a load has fetched stays in L1, so only the lines count.
        is_scattered = found.lines >= WARP // 2 if op.name == "load" else found.sectors * SECTOR_BYTES > 2 * found.bytes
        verb = "atomic" if is_atomic(op) else op.name
        if is_scattered and length * itemsize < VECTOR_BYTES:
            yield advice_at(op.location, Code.UNCOALESCED, f"this {verb} is not coalesced", _scattering(op, reference))
        elif length * itemsize < _NARROW_BYTES and tile.layout.register_count >= _NARROW_BYTES:
            effect = f"this {verb} moves {length * itemsize} byte{'s' * (length * itemsize > 1)} a thread at a time"
            if obstacle := _narrowing(compiled, op, reference):
                yield advice_at(op.location, Code.UNCOALESCED, effect, obstacle)


def _scattering(op: Op, reference: Reference) -> Obstacle:
    name, unit = root_array(reference.array).name, reference.unit
    if not unit:
        return Obstacle(f"`{name}` has no contiguous axis", "pass a contiguous array")
    if not unit.dims:
        remedy = "load whole rows and slice the tile, or store the array transposed"
        return Obstacle(f"the tile does not run along the contiguous axis of `{name}`", remedy)
    if reference.contiguous_dim is None:
        remedy = (
            "combine the updates within the tile first"
            if is_atomic(op)
            else "order the data so that neighbours are used together"
        )
        return Obstacle(f"its positions along the contiguous axis of `{name}` are not known to be neighbours", remedy)
    remedy = f"make the tile longer along that axis, and pad the rows to {VECTOR_BYTES} bytes"
    return Obstacle(f"a warp holds few neighbours along the contiguous axis of `{name}`", remedy)


def _narrowing(compiled: Compiled, op: Op, reference: Reference) -> Obstacle | None:
    """None if the compiler chose so, since a wider layout would cost the kernel's other work more."""
    name, dim = root_array(reference.array).name, reference.contiguous_dim
    mask = op.operands[1 if op.name == "load" else -1]
    if dim is None:
        return Obstacle(
            f"the contiguous axis of `{name}` is not indexed by a span", "view neighbouring elements as one wider dtype"
        )
    if (size := reference.shape[dim] * reference.type.dtype.itemsize) < VECTOR_BYTES:
        return Obstacle(f"its rows of `{name}` have only {size} bytes", "merge that axis with the one before it")
    if not reference.type.aligned:
        return Obstacle(f"the rows of `{name}` are not aligned", f"pad them to a multiple of {VECTOR_BYTES} bytes")
    if mask.shape and mask.shape[dim] > 1:
        return Obstacle(
            "its mask varies along the contiguous axis", "bound the span with a stop, or select with `where`"
        )
    return start_obstacle(reference, compiled.ranges, compiled.uses)


def conversions(compiled: Compiled) -> Iterator[Diagnostic]:
    for role in compiled.kernel.roles:
        for op in (op for op in role.walk() if is_rearrangement(op) or op.name == "take"):
            tile, in_loop = op.operands[0], any(map(is_serial_loop, compiled.uses.ancestors(op)))
            is_large = tile.is_tile and tile_bytes(tile) >= _SMALL_BYTES
            if not (in_loop and tile.is_tile and (is_large or compiled.is_by_hand)) or not scratch_bytes(
                op, role.attrs["warps"], compiled.uses
            ):
                continue
            if op.name == "convert":
                obstacle = Obstacle("two operations need it in different layouts", "move that work out of the loop")
            elif op.name == "take":
                obstacle = Obstacle(
                    "it is indexed by a run-time value", "index the array instead, or use `tile.unroll`"
                )
            elif tile.made_by("load"):
                obstacle = Obstacle(f"the {op.name} moves elements between warps", "apply it to the array's indices")
            elif op.name == "transpose" and compiled.has_dots and not compiled.is_by_hand:
                continue  # `swap_ab` has found that cheaper than the dot as it was written.
            else:
                obstacle = Obstacle(f"the {op.name} moves elements between warps", "give the tile fewer `warps`")
            effect = f"{described(tile)} passes through shared memory in every iteration"
            yield advice_at(op.location, Code.CONVERSION, effect, obstacle)
