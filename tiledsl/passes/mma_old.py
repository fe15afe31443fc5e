"""How warps share a dot with `mma.sync`, the tensor-core instruction of every GPU but Hopper.

A warp multiplies 16 rows by 8 columns over 32 bytes of K, from its own registers. So each warp reads its rows of `a`
and its columns of `b` from shared memory, and a square share reads the least.
"""

from __future__ import annotations

from tiledsl.ir.nodes import Block, Op, Value
from tiledsl.ir.table import is_elementwise
from tiledsl.passes import wgmma
from tiledsl.passes.wgmma import WARP_ROWS, Split, round_up
from tiledsl.targets import WARPGROUP

COLUMNS = 8


def splits(dot: Op, warps: int, whole_rows: bool) -> list[Split]:
    """The ways to share a dot: the least work for each warp first, then `whole_rows`, then the least to read."""
    (m, n), found = dot.result.shape, []
    for by_rows in range(min(warps, -(-m // WARP_ROWS)), 0, -1):
        for by_columns in range(1, warps // by_rows + 1):
            repeats, left = divmod(warps, by_rows * by_columns)
            if not left and (by_columns == 1 or n % (2 * COLUMNS * by_columns) == 0):
                blocks, columns = -(-m // (WARP_ROWS * by_rows)), round_up(n // by_columns, COLUMNS)
                # Warps take turns along both axes, so a slice of the result is some registers of every thread.
                found.append(Split(by_rows, by_columns, repeats, blocks, columns, 1, 2 * COLUMNS * (by_columns > 1)))
    found.sort(
        key=lambda s: (s.row_blocks * s.columns, s.by_columns * whole_rows, s.row_blocks * WARP_ROWS + s.columns)
    )
    # An author may have written down the layouts of wgmma, which pad more.
    padded = wgmma.splits(dot, warps) if warps % WARPGROUP == 0 else []
    return found + [Split(s.by_rows * s.team, s.by_columns, s.repeats, s.row_blocks, s.columns, team=1) for s in padded]


def wants_whole_rows(body: Block) -> bool:
    """Whether a dot's result is reduced or multiplied again, which stays in registers if a warp holds whole rows."""
    products: set[Value] = set()
    for op in body.walk():
        is_dot = op.name in ("dot", "dot_async")
        if (is_dot or op.name in ("reduce", "fold", "scan")) and products.intersection(op.operands[:2]):
            return True
        passes_on = op.name in is_elementwise or op.name in ("await", "transpose")
        if is_dot or (passes_on and products.intersection(op.operands)):
            products.update(op.results)
        elif op.name == "for" and any(inner.name in ("dot", "dot_async") for inner in op.walk()):
            products.update(op.results, op.regions[0].args[1:])
    return False
