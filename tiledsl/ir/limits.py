"""Sizes past which a kernel is refused at once, because compiling it would take too long to be of use."""

import math

from tiledsl.diagnostics import Code, Location, error

MAX_TILE_ELEMENTS = 1 << 18
MAX_TILE_RANK = 24
MAX_OPERATIONS = 50_000
MAX_NESTING = 32
MAX_CLUSTER = 16
"""Blocks. Only up to 8 are sure to fit on every GPU with clusters, or on a MIG slice of one."""
MAX_WARPS = 256
"""In all roles together. No block holds so many; a smaller excess is reported later, with the target's own limit."""
MAX_SLOTS = 256
MAX_TILED_ARRAYS = 768
"""Arrays accessed by tiles. The time in LLVM and ptxas grows with the square of this; 1,000 take over a minute."""
MAX_PARAMETER_BYTES = 32_764
"""What a launch can pass, from PTX 8.1 on."""
MAX_LAYOUT_REGISTERS = 2 * MAX_TILE_ELEMENTS
"""A layout's registers in each thread, times its warps."""


def check_tile_size(shape: tuple[int, ...], location: Location | None) -> None:
    if len(shape) > MAX_TILE_RANK:
        raise error(Code.LIMIT, f"a tile has {len(shape)} axes, and the limit is {MAX_TILE_RANK}", location)
    if (size := math.prod(shape)) > MAX_TILE_ELEMENTS:
        message = f"a {'x'.join(map(str, shape))} tile has {size} elements, and the limit is {MAX_TILE_ELEMENTS}"
        raise error(Code.LIMIT, message, location, "loop over smaller tiles with `tile.tiles`")


MAX_STEP, MAX_IM2COL_RANK = 8, 5
"""Of a `subsample`, and of the array under an `im2col`: the most that TMA takes."""
MAX_PHASES = 128
"""Grids in a kernel's source. Each is compiled by itself, in about a second."""
