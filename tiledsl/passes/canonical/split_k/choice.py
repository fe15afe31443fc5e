"""What to split in a kernel, and among how many blocks."""

from __future__ import annotations

import math
from dataclasses import replace

from tiledsl.diagnostics import Code, error
from tiledsl.integers import cdiv
from tiledsl.ir.control_flow import controls
from tiledsl.ir.nodes import KernelIR, Op, Traversal
from tiledsl.ir.table import is_serial_loop
from tiledsl.ir.types import Shape
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.canonical.canonicalize import clean_up
from tiledsl.passes.canonical.split_k.accumulation import accumulations
from tiledsl.passes.canonical.split_k.partitioner import Partitioner
from tiledsl.passes.canonical.split_k.sharding import Obstacle, ShardDim, Sharding

_ELEMENTS_IN_A_BLOCK = 8192
"""With tiles this small, several blocks fit on an SM, so that one loads while another reduces."""


def blocks_for_rows(kernel: KernelIR, most: int) -> int:
    """How many blocks should share each grid iteration, if its tiles are too large for one and can be sharded."""
    largest = _largest(kernel)
    blocks = min(1 << (cdiv(math.prod(largest), _ELEMENTS_IN_A_BLOCK) - 1).bit_length(), most)
    grid = _grid(kernel)
    if blocks == 1 or not grid or any(op.name == "dot" for op in grid.walk()) or _accumulating_loop(kernel, grid):
        return 1
    try:
        return blocks if _shard_rows(kernel, grid, blocks).largest() < math.prod(largest) else 1
    except Obstacle:
        return 1


def split_k(kernel: KernelIR, blocks: int) -> KernelIR:
    """The kernel with a new last grid axis, along which clusters of `blocks` lie."""
    if not (grid := _grid(kernel)):
        raise error(Code.CONSTRAINTS, f"split={blocks} needs a kernel with a grid", kernel.location)
    try:
        if found := _accumulating_loop(kernel, grid):
            loop, kinds = found
            kernel = Partitioner(_shard_loop(kernel, grid, blocks, loop), kinds).run()
        elif dot := next((op for op in grid.walk() if op.name == "dot"), None):
            raise Obstacle("this dot is not in a loop that only accumulates, directly in the grid", dot)
        else:
            kernel = Partitioner(_shard_rows(kernel, grid, blocks)).run()
    except Obstacle as obstacle:
        raise error(Code.CONSTRAINTS, f"split={blocks} cannot be met: {obstacle}", obstacle.op.location) from None
    return replace(clean_up(kernel), traversal=Traversal(tuple(range(len(controls(grid)) + 1)), cluster=blocks))


def _grid(kernel: KernelIR) -> Op | None:
    return next((op for op in kernel.body.ops if op.name == "grid"), None)


def _largest(kernel: KernelIR) -> Shape:
    shapes = (value.shape for op in kernel.body.walk() for value in op.results if value.is_tile)
    return max(shapes, key=math.prod, default=(1,))


def _accumulating_loop(kernel: KernelIR, grid: Op) -> tuple[Op, list[str]] | None:
    """The grid's only loop, if it only accumulates. With a second loop, every block would repeat all of that one."""
    loops = [op for op in grid.regions[0].ops if any(is_serial_loop(inner) for inner in op.walk())]
    kinds = accumulations(loops[0], kernel, Uses(kernel)) if len(loops) == 1 else None
    return (loops[0], kinds) if kinds else None


def _shard_loop(kernel: KernelIR, grid: Op, blocks: int, loop: Op) -> Sharding:
    """Reduce-scatter if each block can run the epilogue on a shard. Otherwise all-reduce, and the first stores."""

    def first_even_axis(shape: Shape) -> ShardDim:
        return next((axis for axis, size in enumerate(shape) if size % blocks == 0), None)

    try:
        return Sharding(kernel, grid, blocks, first_even_axis, loop=loop)
    except Obstacle:
        return Sharding(kernel, grid, blocks, lambda _: None, loop=loop)


def _shard_rows(kernel: KernelIR, grid: Op, blocks: int) -> Sharding:
    row = max(_largest(kernel))
    if row < blocks:
        raise Obstacle("no tile has an axis that long", grid)

    def along_the_row(shape: Shape) -> ShardDim:
        return next((axis for axis in reversed(range(len(shape))) if shape[axis] == row), None)

    return Sharding(kernel, grid, blocks, along_the_row, row)
