"""TMA-store epilogue: store accumulators through shared memory and TMA, in pieces if a whole one would not fit.

                                    staging = shared(); stored = ready()
    for i, j in grid:               for i, j in grid, carrying stored:
        store(c[i, j], acc)   =>        await(stored); write(staging, acc)
                                        stored = copy_async(staging, c[i, j])
                                    await(stored)

A thread holds only two neighbouring elements of an accumulator, so storing it directly wastes most of each transaction.
A copy is awaited only before its buffer is next written, so it overlaps the next grid iteration. Pieces alternate
between two buffers, and a narrower last one has its own. They are cut so that their rows fill cache lines, since L2 is
slow to merge parts of sectors. An atomic addition whose result is unused goes the same way,
with `add=true`.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from tiledsl.ir.layouts import Layout, Mode
from tiledsl.ir.nodes import Block, KernelIR, Op, Value, splat
from tiledsl.ir.table import is_control_flow, is_loop
from tiledsl.ir.types import Shape, TokenType, as_rows
from tiledsl.passes.analysis import tma
from tiledsl.passes.analysis.alias import unordered_writes
from tiledsl.passes.analysis.chains import chain_numbers
from tiledsl.passes.analysis.references import Reference
from tiledsl.passes.rewrite import Rewriter
from tiledsl.targets import LINE_BYTES, VECTOR_BYTES
from tiledsl.targets.records import CopyAtom


def tma_epilogue(kernel: KernelIR, budget: int, atom: CopyAtom, roles: int = 1) -> KernelIR:
    """Each of the compute `roles` that the kernel will have gets its own buffers."""
    rewriter = _TmaEpilogue(kernel, budget, atom, roles)
    return rewriter.run() if rewriter.pieces else kernel


@dataclass(frozen=True)
class _Staging:
    """A staging buffer. Stores whose pieces have the same dtype, shape and orientation share it."""

    like: Value
    shape: Shape
    number: int


class _Piece(NamedTuple):
    starts: Shape
    shape: Shape


class _TmaEpilogue(Rewriter):
    def __init__(self, kernel: KernelIR, budget: int, atom: CopyAtom, roles: int) -> None:
        super().__init__(kernel)
        self.pieces: dict[Op, list[tuple[Shape, _Staging]]] = {}
        unordered = unordered_writes(kernel, self.ranges, self.uses)
        alike, chains = dict[object, Value](), chain_numbers(kernel, roles)
        for op in kernel.body.walk():
            if op in unordered and op.name in ("store", "atomic") and (cut := _pieces_of(op, budget, atom)):
                tile, dim, turns = op.operands[1], _contiguous_dim(op.operands[0]), itertools.cycle((0, 1))
                self.pieces[op] = []
                for starts, shape in cut:
                    first = alike.setdefault((tile.dtype, shape, dim, chains[op]), tile)
                    self.pieces[op].append(
                        (starts, _Staging(first, shape, next(turns) if shape == cut[0].shape else 0))
                    )
        self.buffers: dict[_Staging, Value] = {}
        self.tokens: dict[_Staging, Value] = {}

    def _used_in(self, op: Op) -> list[_Staging]:
        return list(dict.fromkeys(staging for inner in op.walk() for _, staging in self.pieces.get(inner, ())))

    def visit(self, op: Op) -> None:
        if op in self.pieces:
            self._store(op)
        elif op.name == "role":
            self._role(op)
        elif is_control_flow(op) and (used := self._used_in(op)):
            self._thread_tokens(op, used)
        else:
            self.copy(op)

    def _role(self, op: Op) -> None:
        with self.builder.inside(Block()) as body:
            for staging in self._used_in(op):
                self.buffers[staging] = self.builder.emit("shared", dtype=staging.like.dtype, shape=staging.shape)
                self.buffers[staging].name, self.tokens[staging] = "staging", self.builder.emit("ready")
            self.inline(op.regions[0])
            for token in self.tokens.values():
                self.builder.op("await", [token])
        self.copy(op, regions=[body])

    def _thread_tokens(self, op: Op, used: list[_Staging]) -> None:
        before, regions = [self.tokens[staging] for staging in used], []
        for region in op.regions:
            tokens = [Value(TokenType(), "stored") for _ in used] if is_loop(op) else before
            self.tokens.update(zip(used, tokens, strict=True))
            with self.new_region(region.args, tokens if is_loop(op) else []) as new:
                new.yields = self.inline(region)
            if op.name != "while" or region is op.regions[1]:
                new.yields += [self.tokens[staging] for staging in used]
            regions.append(new)
        operands = [self.get(value) for value in op.operands] + (before if is_loop(op) else [])
        self.tokens.update(zip(used, self.copy(op, operands, regions).results[len(op.results) :], strict=True))

    def _store(self, op: Op) -> None:
        builder, reference, tile = self.builder, Reference.of(self.get(op.operands[0])), self.get(op.operands[1])
        if len(tile.shape) > 2:
            matrix = _matrix_behind(tile) or builder.emit("reshape", tile, shape=as_rows(tile.shape))
            tile, matrix.layout = matrix, _matrix_layout(tile)
        dims = (_first_row_dim(reference.shape), len(reference.shape) - 1)
        scales = (tile.shape[0] // reference.shape[dims[0]], 1)
        for starts, staging in self.pieces[op]:
            buffer, whole = self.buffers[staging], staging.shape == tile.shape
            piece = tile if whole else builder.emit("slice", tile, starts=starts, steps=(1, 1), shape=staging.shape)
            indices = [index.value for index in reference.indices]
            for dim, scale, first, size in zip(dims, scales, starts, staging.shape, strict=True):
                axis, index = next(each for each in enumerate(reference.indices) if each[1].dims == (dim,))
                if size // scale < reference.shape[dim]:
                    start = builder.emit("add", index.start, builder.constant(first // scale)) if first else index.start
                    indices[axis] = builder.emit("span", start, *filter(None, [index.stop]), size=size // scale)
            target = builder.emit("at", reference.array, *indices)
            builder.op("await", [self.tokens[staging]])
            builder.op("write", [buffer, piece])
            self.tokens[staging] = builder.emit("copy_async", buffer, target, add=op.name == "atomic")
            self.tokens[staging].name = "stored"


def _first_row_dim(shape: Shape) -> int:
    """Where the rows of a piece are cut from a tile whose leading axes are merged."""
    return max(range(len(shape) - 1), key=lambda dim: shape[dim] > 1)


def _matrix_behind(tile: Value) -> Value | None:
    reshape = tile.made_by("reshape")
    return reshape.operands[0] if reshape and reshape.operands[0].shape == as_rows(tile.shape) else None


def _matrix_layout(tile: Value) -> Layout | None:
    if len(tile.shape) > 2 and (matrix := _matrix_behind(tile)):
        return matrix.layout
    return tile.layout and tile.layout.reshape(tile.shape, as_rows(tile.shape))


def _contiguous_dim(ref: Value) -> int | None:
    """As a matrix."""
    dim, rank = Reference.of(ref).contiguous_dim, len(ref.shape)
    return dim if rank == 2 else 1 if dim == rank - 1 > 0 else None


def _pieces_of(op: Op, budget: int, atom: CopyAtom) -> list[_Piece] | None:
    target, tile, mask = op.operands
    if splat(mask) is not True or tile.shape != target.shape or tma.array_obstacle(Reference.of(target), atom):
        return None
    dim, itemsize, layout, shape = (
        _contiguous_dim(target),
        tile.dtype.itemsize,
        _matrix_layout(tile),
        as_rows(tile.shape),
    )
    if not layout or dim is None or layout.lanes not in [(Mode(4, d, 2), Mode(8, 1 - d, 1)) for d in (0, 1)]:
        return None
    if (op.name == "atomic" and tile.dtype.name not in atom.adds) or shape[1 - dim] % 8:
        return None
    if math.prod(shape) * itemsize <= budget:
        return [_Piece((0, 0), shape)]
    # A piece must be whole registers of every thread.
    modes = (*layout.lanes, *layout.warps)
    across, down = (max((d.size * d.stride for d in modes if d.dim == each), default=1) for each in (dim, 1 - dim))
    width, height, room = shape[dim], shape[1 - dim], budget // itemsize
    step = math.lcm(across, 2 * VECTOR_BYTES // itemsize)
    down = math.lcm(down, 8, shape[0] // tile.shape[_first_row_dim(tile.shape)])
    bands = [rows for rows in (height, *range(height // 2 // down * down, 0, -down)) if height % rows == 0]
    cuts = [(_sizes(width, room // rows, step, math.lcm(across, 8)), [rows] * (height // rows)) for rows in bands]
    cuts.insert(1, ([width], _sizes(height, room // width, down, down)))
    if not (cuts := [cut for cut in cuts if all(cut)]):
        return None
    widths, heights = max(cuts, key=lambda cut: min(cut[0][0] * itemsize, LINE_BYTES))
    order = 1 if dim else -1
    return [
        _Piece((sum(heights[:i]), sum(widths[:j]))[::order], (rows, columns)[::order])
        for i, rows in enumerate(heights)
        for j, columns in enumerate(widths)
    ]


def _sizes(total: int, room: int, step: int, grain: int) -> list[int]:
    """The largest multiples of `step` of which two fit `room`, beside a last one that is a multiple of `grain`."""
    for size in range(total // 2 // step * step, 0, -step):
        count, rest = divmod(total, size)
        if (not rest or (rest % grain == 0 and size.bit_count() == 1)) and 2 * size + rest <= room:
            return [size] * count + [rest] * (rest > 0)
    return []
