"""Peer arrays, and the flags that order one rank's accesses to them before another's."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from tiledsl.diagnostics import Code, error
from tiledsl.frontend.arrays import Array, at_launch
from tiledsl.frontend.checks import require
from tiledsl.frontend.context import constant, current, effect, emit, fail
from tiledsl.frontend.operands import as_index, describe
from tiledsl.frontend.ranges import Span
from tiledsl.frontend.tiles import Symbol, Tile
from tiledsl.ir.builder import Builder
from tiledsl.ir.dtypes import int64
from tiledsl.ir.nodes import Block, KernelIR, Op, Value
from tiledsl.ir.ranks import peer_arrays
from tiledsl.ir.types import INDEX, ArrayType


class Flags(Symbol):
    """Every rank's flags. `flags[rank]` are those of one."""

    __slots__ = ("ranks",)
    AS_TILE = "give it to `tile.signal` or `tile.wait_for`"

    def __init__(self, value: Value, ranks: Sequence[Value] = ()) -> None:
        self.ir, self.ranks = value, tuple(ranks)

    def _is_same(self, other: Symbol) -> bool:
        return isinstance(other, Flags) and self.ir is other.ir and self.ranks == other.ranks

    def __getitem__(self, rank: Any) -> Flags:
        if self.ranks or isinstance(rank, tuple):
            raise fail(Code.SHAPE, "flags are indexed by a rank alone", "write `tile.signal(flags[rank], i, j)`")
        return Flags(self.ir, [as_index(rank, "the rank")])


def _check_first(what: str) -> None:
    if current().scope.kind != "kernel" or any(op.name == "grid" for op in current().scope.block.walk()):
        raise fail(Code.STRUCTURE, f"`tile.{what}` belongs at the top of the kernel, before any grid")


def peers(arrays: Any, scratch: bool = False) -> Array:
    """A tuple of like arrays, one on each rank, as an array whose first axis is the rank. Only a scalar can index that.

    With `scratch`, only collective kernels may use the arrays, and nothing in them outlasts a call.
    """
    _check_first("peers")
    if not (isinstance(arrays, tuple | list) and arrays and all(isinstance(x, Array) and not x.fixed for x in arrays)):
        raise fail(Code.OPERANDS, f"a peer array needs a tuple with an array for each rank, found {describe(arrays)}")
    first, *others = arrays
    array = emit("stack", *(each.ir for each in arrays), peers=True, scratch=bool(scratch))
    for ours, theirs in (pair for each in others for pair in zip(first.shape, each.shape, strict=True)):
        require((ours == theirs).ir, "the arrays of a peer array have one shape")
    return Array(array, [constant(len(arrays), int64), *(size.ir for size in first.shape)])


def flags(rank: Any, pads: Any, shape: Any = (), timeout: float = 600.0) -> Flags:
    """Flags of this shape on every rank, all lowered. It makes the kernel collective: each rank must call it.

    `pads` has an `int64` array for each rank, which starts as zeros and serves only for flags. It needs more words than
    there are flags and ranks together. A wait fails after `timeout` seconds.
    """
    _check_first("flags")
    if type(timeout) not in (int, float):
        raise fail(Code.OPERANDS, f"`timeout` must be a constant number of seconds, found {describe(timeout)}")
    memory, own = peers(pads, scratch=True), as_index(rank, "the rank")
    if own.op:
        raise fail(Code.OPERANDS, "the rank must be a parameter of the kernel", "declare it as `rank: int`")
    sizes = [at_launch(x, "a size of `tile.flags`") for x in (shape if isinstance(shape, tuple | list) else [shape])]
    made = emit("flags", memory.ir, own, *(size.ir for size in sizes), timeout=timeout)
    require(((Tile(own) >= 0) & (Tile(own) < len(pads))).ir, "the rank is at least 0, and below the number of pads")
    for size in sizes:
        require((size >= 0).ir, "the sizes of `tile.flags` are not negative")
    require(
        (memory.shape[1] > math.prod(sizes) + len(pads)).ir,
        "a pad has more words than the flags and the ranks together",
    )
    return Flags(made)


def _checked(given: Any, index: Sequence[Any]) -> list[Value]:
    if not isinstance(given, Flags):
        raise fail(Code.OPERANDS, f"it needs the result of `tile.flags`, found {describe(given)}")
    for each in (each for each in index if isinstance(each, Span)):
        raise fail(
            Code.OPERANDS, f"the position of a flag must be a scalar, found {describe(each)}", "use its `number`"
        )
    return [as_index(each, "the position of a flag") for each in index]


def signal(flags: Any, *index: Any) -> None:
    """Raise the flag at `index` of `flags[rank]`, or on every rank. It releases this iteration's earlier accesses."""
    position = _checked(flags, index)
    if len(position) != (rank := flags.ir.type.rank):
        raise fail(Code.SHAPE, f"the flags have {rank} axes, and it gives {len(position)} positions")
    effect("signal_flag", flags.ir, *flags.ranks, *position)


def wait_for(flags: Any, *index: Any) -> None:
    """Wait until all of this rank's flags whose positions start with `index` are raised, by earlier grids."""
    position = _checked(flags, index)
    if flags.ranks:
        raise fail(Code.OPERANDS, "a rank waits only for its own flags", "leave out the rank")
    effect("wait_for_flag", flags.ir, *position)


def check_tuples(kernel: KernelIR, arguments: Mapping[str, Any]) -> None:
    """Indexed as it is, a tuple with an array for each rank would reach their memory unseen by the verifier."""
    shared, pending = peer_arrays(kernel), list(arguments.items())
    members = {each for op in shared for each in op.operands}
    users = {
        each: op for op in kernel.body.walk() if op.name != "stride" for each in op.operands if each not in members
    }
    for name, given in pending if shared else ():
        if isinstance(given, tuple | list):
            pending += [(name, each) for each in given]
            is_one_each = len(given) == len(shared[0].operands) > 1 and all(isinstance(x, Array) for x in given)
            for op in (users[each.ir] for each in given if is_one_each and each.ir in users):
                message = f"`{name}` has an array for each rank, but is no peer array"
                help = f"index `tile.peers({name})` instead; if all are this rank's own, pass them one by one"
                raise error(Code.RACE, message, op.location, help)


def insert_barriers(kernel: KernelIR) -> None:
    """A grid for each: before all others, and also after them if code outside may use a peer array."""
    if not (declared := next((op for op in kernel.body.ops if op.name == "flags"), None)):
        return
    traced = (op for op in kernel.body.walk() if op.name != "require")
    text = str([(op.name, op.attrs.get("value"), op.attrs.get("size")) for op in traced])
    text += str([each.dtype.name for each in kernel.params])
    shapes = (size for each in kernel.params if isinstance(each.type, ArrayType) for size in each.type.shape)
    integers = [x for x in kernel.params if x.is_scalar and not x.dtype.is_float and x is not declared.operands[1]]
    numbers = [
        zlib.crc32(text.encode()),
        *(kernel.sizes[x] if isinstance(x, str) else x or 0 for x in shapes),
        *integers,
    ]

    def grid() -> list[Op]:
        builder = Builder(Block(), declared.location)
        with builder.inside(Block([Value(INDEX)])) as body:
            values = (
                builder.constant(x) if isinstance(x, int) else builder.emit("cast", x, dtype=int64) for x in numbers
            )
            builder.op("barrier", [declared.result, *values])
        builder.op("grid", [builder.constant(1)], {}, [body])
        return builder.block.ops

    place = kernel.body.ops.index(declared) + 1
    kernel.body.ops[place:place] = grid()
    kernel.body.ops += [] if all(op.attrs["scratch"] for op in peer_arrays(kernel)) else grid()
