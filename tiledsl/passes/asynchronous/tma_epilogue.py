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

from tiledsl.ir.layouts import Mode
from tiledsl.ir.nodes import Block, KernelIR, Op, Value, splat
from tiledsl.ir.table import is_control_flow, is_loop
from tiledsl.ir.types import Shape, TokenType
from tiledsl.passes.analysis import tma
from tiledsl.passes.analysis.alias import unordered_writes
from tiledsl.passes.analysis.references import Reference
from tiledsl.passes.rewrite import Rewriter
from tiledsl.targets import LINE_BYTES, VECTOR_BYTES
from tiledsl.targets.records import CopyAtom


def tma_epilogue(kernel: KernelIR, budget: int, atom: CopyAtom) -> KernelIR:
    rewriter = _TmaEpilogue(kernel, budget, atom)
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
    def __init__(self, kernel: KernelIR, budget: int, atom: CopyAtom) -> None:
        super().__init__(kernel)
        self.pieces: dict[Op, list[tuple[Shape, _Staging]]] = {}
        unordered = unordered_writes(kernel, self.ranges, self.uses)
        alike: dict[object, Value] = {}
        for op in kernel.body.walk():
            if op in unordered and op.name in ("store", "atomic") and (cut := _pieces_of(op, budget, atom)):
                tile, dim, turns = op.operands[1], Reference.of(op.operands[0]).contiguous_dim, itertools.cycle((0, 1))
                self.pieces[op] = []
                for starts, shape in cut:
                    first = alike.setdefault((tile.dtype, shape, dim), tile)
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
        for starts, staging in self.pieces[op]:
            buffer, whole = self.buffers[staging], staging.shape == tile.shape
            piece = tile if whole else builder.emit("slice", tile, starts=starts, steps=(1, 1), shape=staging.shape)
            indices = []
            for index in reference.indices:
                if not index.dims or staging.shape[dim := index.dims[0]] == tile.shape[dim]:
                    indices.append(index.value)
                    continue
                start = builder.emit("add", index.start, builder.constant(starts[dim])) if starts[dim] else index.start
                indices.append(builder.emit("span", start, *filter(None, [index.stop]), size=staging.shape[dim]))
            target = builder.emit("at", reference.array, *indices)
            builder.op("await", [self.tokens[staging]])
            builder.op("write", [buffer, piece])
            self.tokens[staging] = builder.emit("copy_async", buffer, target, add=op.name == "atomic")
            self.tokens[staging].name = "stored"


def _pieces_of(op: Op, budget: int, atom: CopyAtom) -> list[_Piece] | None:
    target, tile, mask = op.operands
    reference, layout = Reference.of(target), tile.layout
    if (
        splat(mask) is not True
        or tile.shape != target.shape
        or len(tile.shape) != 2
        or tma.array_obstacle(reference, atom)
    ):
        return None
    dim, itemsize = reference.contiguous_dim, tile.dtype.itemsize
    if not layout or dim is None or layout.lanes not in [(Mode(4, d, 2), Mode(8, 1 - d, 1)) for d in (0, 1)]:
        return None
    if (op.name == "atomic" and tile.dtype.name not in atom.adds) or tile.shape[1 - dim] % 8:
        return None
    if math.prod(tile.shape) * itemsize <= budget:
        return [_Piece((0, 0), tile.shape)]
    # A piece must be whole registers of every thread.
    modes = (*layout.lanes, *layout.warps)
    across, down = (max((d.size * d.stride for d in modes if d.dim == each), default=1) for each in (dim, 1 - dim))
    width, height, room = tile.shape[dim], tile.shape[1 - dim], budget // itemsize
    step, down = math.lcm(across, 2 * VECTOR_BYTES // itemsize), math.lcm(down, 8)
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
