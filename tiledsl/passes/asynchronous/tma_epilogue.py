"""TMA-store epilogue: store accumulators through shared memory and TMA, in pieces if a whole one would not fit.

                                    staging = shared(); stored = ready()
    for i, j in grid:               for i, j in grid, carrying stored:
        store(c[i, j], acc)   =>        await(stored); write(staging, acc)
                                        stored = copy_async(staging, c[i, j])
                                    await(stored)

A thread holds only two neighbouring elements of an accumulator, so storing it directly wastes most of each transaction.
A copy is awaited only before its buffer is next written, so it overlaps the next grid iteration. Pieces alternate
between two buffers, and a narrower last one has its own. An atomic addition whose result is unused goes the same way,
with `add=true`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tiledsl.ir.layouts import Mode
from tiledsl.ir.nodes import Block, KernelIR, Op, Value, splat
from tiledsl.ir.table import is_control_flow, is_loop
from tiledsl.ir.types import Shape, TokenType
from tiledsl.passes.analysis import tma
from tiledsl.passes.analysis.alias import unordered_writes
from tiledsl.passes.analysis.references import Reference
from tiledsl.passes.rewrite import Rewriter
from tiledsl.targets import VECTOR_BYTES
from tiledsl.targets.records import CopyAtom


def tma_epilogue(kernel: KernelIR, budget: int, atom: CopyAtom) -> KernelIR:
    rewriter = _TmaEpilogue(kernel, budget, atom)
    return rewriter.run() if rewriter.pieces else kernel


@dataclass(frozen=True)
class _Staging:
    """A staging buffer. Stores whose pieces have the same dtype, shape and orientation share it."""

    like: Value
    shape: Shape
    dim: int
    number: int


class _TmaEpilogue(Rewriter):
    def __init__(self, kernel: KernelIR, budget: int, atom: CopyAtom) -> None:
        super().__init__(kernel)
        self.pieces: dict[Op, list[_Staging]] = {}
        unordered = unordered_writes(kernel, self.ranges, self.uses)
        alike: dict[object, Value] = {}
        for op in kernel.body.walk():
            if op in unordered and op.name in ("store", "atomic") and (cut := _pieces_of(op, budget, atom)):
                (dim, widths), tile = cut, op.operands[1]
                self.pieces[op] = []
                for number, width in enumerate(widths):
                    shape = (tile.shape[0], width) if dim else (width, tile.shape[1])
                    first = alike.setdefault(
                        (tile.dtype, shape, dim, Reference.of(op.operands[0]).contiguous_dim), tile
                    )
                    self.pieces[op].append(_Staging(first, shape, dim, number % 2 * (width == widths[0])))
        self.buffers: dict[_Staging, Value] = {}
        self.tokens: dict[_Staging, Value] = {}

    def _used_in(self, op: Op) -> list[_Staging]:
        return list(dict.fromkeys(staging for inner in op.walk() for staging in self.pieces.get(inner, ())))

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
        for number, staging in enumerate(self.pieces[op]):
            width, buffer = staging.shape[staging.dim], self.buffers[staging]
            unit = next(index for index in reference.indices if index.dims == (staging.dim,))
            offset = number * self.pieces[op][0].shape[staging.dim]
            starts = tuple(offset * (dim == staging.dim) for dim in range(2))
            whole = staging.shape == tile.shape
            piece = tile if whole else builder.emit("slice", tile, starts=starts, steps=(1, 1), shape=staging.shape)
            start = builder.emit("add", unit.start, builder.constant(offset)) if number else unit.start
            span = builder.emit("span", start, *filter(None, [unit.stop]), size=width)
            target = builder.emit("at", reference.array, *(span if i is unit else i.value for i in reference.indices))
            builder.op("await", [self.tokens[staging]])
            builder.op("write", [buffer, piece])
            self.tokens[staging] = builder.emit("copy_async", buffer, target, add=op.name == "atomic")
            self.tokens[staging].name = "stored"


def _pieces_of(op: Op, budget: int, atom: CopyAtom) -> tuple[int, list[int]] | None:
    """The dimension that a store's pieces lie along, and their widths."""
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
    total = math.prod(tile.shape) * itemsize
    if total <= budget:
        return dim, [tile.shape[dim]]
    for along, multiple in (dim, 2 * VECTOR_BYTES // itemsize), (1 - dim, 8):
        # A piece must be whole registers of every thread.
        least = max((d.size * d.stride for d in (*layout.lanes, *layout.warps) if d.dim == along), default=1)
        size, step = tile.shape[along], math.lcm(least, multiple)
        for width in range(size // 2 // step * step, 0, -step):
            count, rest = divmod(size, width)
            is_whole = not rest or (rest % math.lcm(least, 8) == 0 and width.bit_count() == 1)
            if is_whole and (2 * width + rest) * total <= budget * size:
                return along, [width] * count + [rest] * (rest > 0)
    return None
