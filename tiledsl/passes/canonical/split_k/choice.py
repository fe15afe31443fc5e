"""What to split in a kernel, and among how many blocks."""

from __future__ import annotations

import math
from dataclasses import replace

from tiledsl.diagnostics import Code, error
from tiledsl.integers import cdiv
from tiledsl.ir.control_flow import controls
from tiledsl.ir.limits import MAX_CLUSTER
from tiledsl.ir.nodes import KernelIR, Op, Traversal
from tiledsl.ir.types import Shape
from tiledsl.passes.canonical.canonicalize import clean_up
from tiledsl.passes.canonical.split_k.accumulation import accumulating_loop
from tiledsl.passes.canonical.split_k.partitioner import Partitioner
from tiledsl.passes.canonical.split_k.sharding import Obstacle, ShardDim, Sharding
from tiledsl.passes.canonical.split_k.slices import Slicer

_ELEMENTS_IN_A_BLOCK = 8192
"""With tiles this small, several blocks fit on an SM, so that one loads while another reduces."""


def blocks_for_rows(kernel: KernelIR, most: int) -> int:
    """How many blocks should share each grid iteration, if its tiles are too large for one and can be sharded."""
    largest = _largest(kernel)
    blocks = min(1 << (cdiv(math.prod(largest), _ELEMENTS_IN_A_BLOCK) - 1).bit_length(), most)
    grid = _grid(kernel)
    if blocks == 1 or not grid or any(op.name == "dot" for op in grid.walk()) or accumulating_loop(kernel):
        return 1
    try:
        return blocks if _shard_rows(kernel, grid, blocks).largest() < math.prod(largest) else 1
    except Obstacle:
        return 1


def split_k(kernel: KernelIR, blocks: int, slices: int = 1) -> KernelIR:
    """The kernel with a new last grid axis, along which clusters of `blocks` lie, and a new first one of `slices`."""
    split = f"split={blocks * slices}"
    if not (grid := _grid(kernel)):
        raise error(Code.CONSTRAINTS, f"{split} needs a kernel with a grid", kernel.location)
    try:
        if found := accumulating_loop(kernel):
            kernel = _split_loop(kernel, grid, *found, blocks, slices)
        elif dot := next((op for op in grid.walk() if op.name == "dot"), None):
            raise Obstacle("this dot is not in a loop that only accumulates, directly in the grid", dot)
        elif slices > 1:
            raise Obstacle(f"without a loop that only accumulates, it takes a cluster of at most {MAX_CLUSTER}", grid)
        else:
            kernel = Partitioner(_shard_rows(kernel, grid, blocks)).run()
    except Obstacle as obstacle:
        raise error(Code.CONSTRAINTS, f"{split} cannot be met: {obstacle}", obstacle.op.location) from None
    axes = len(controls(grid)) + (blocks > 1) + (slices > 1)
    return replace(clean_up(kernel), traversal=Traversal(tuple(range(axes)), cluster=blocks))


def _split_loop(kernel: KernelIR, grid: Op, loop: Op, kinds: list[str], blocks: int, slices: int) -> KernelIR:
    if blocks > 1:
        kernel = Partitioner(_shard_loop(kernel, grid, blocks, loop), kinds).run()
    return Slicer(kernel, slices).run() if slices > 1 else kernel


def _grid(kernel: KernelIR) -> Op | None:
    return next((op for op in kernel.body.ops if op.name == "grid"), None)


def _largest(kernel: KernelIR) -> Shape:
    shapes = (value.shape for op in kernel.body.walk() for value in op.results if value.is_tile)
    return max(shapes, key=math.prod, default=(1,))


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
