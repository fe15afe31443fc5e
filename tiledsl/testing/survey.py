"""What a test needs to know of a kernel's IR: where its tiles end, what it reads and writes, and how long it runs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from tiledsl.ir.launch import interface_of
from tiledsl.ir.nodes import Block, KernelIR, Op, Value, carried, carried_args, root_array
from tiledsl.ir.table import COMPARISONS, is_loop, is_reference, is_serial_loop
from tiledsl.ir.types import ArrayType, Shaped, SpanType
from tiledsl.jit.sizes import size_names
from tiledsl.runtime.expressions import INTEGER_STEPS

_ELEMENTS_FOR_AN_OPERATION = 4096
"""The interpreter takes about as long to start an operation as to do it on this many elements."""
_WHILE_TRIP_COUNT = 4


@dataclass
class Positions:
    """How the integers of an array are used to address memory."""

    limits: set[int | str] = field(default_factory=set)
    """The sizes of the axes that they index."""
    bounds: bool = False
    """They bound ranges, as offsets and lengths do."""
    scatter: bool = False
    """They say where to store, so equal ones would race."""


class Survey:
    def __init__(self, kernel: KernelIR) -> None:
        self.kernel = kernel
        interface = interface_of(kernel)
        self.checks = interface.checks
        self.written = [argument.name for argument in interface.arguments if argument.written]
        self.read: set[str] = set()
        self.accumulated: set[str] = set()
        """Updated atomically."""
        self.output_tiles: dict[str, tuple[int, ...]] = {}
        self.positions: dict[str, Positions] = defaultdict(Positions)
        self._values = {param.name: param for param in kernel.params} | kernel.sizes
        self._tiles: dict[int | str, set[int]] = defaultdict(set)
        self._origins: dict[Value, set[str]] = defaultdict(set)
        """The integer arrays that each value was computed from."""
        self.looped: set[int | str] = set()
        """The sizes that a loop walks along, as opposed to the grid."""
        self._looping: set[Value] = set()
        self._iotas: dict[Value, set[int]] = defaultdict(set)
        """The sizes of the `iota`s that each value was computed from."""
        # The second visit follows what loops carry back to their start.
        for op in [*kernel.body.walk()] * 2:
            self._visit(op)
        self.tiles = {name: self._tiles_along(name) for name in size_names(kernel)}
        """For each size, the sizes of the tiles that it is cut into, in rising order."""

    def _tiles_along(self, name: str) -> list[int]:
        value, ops = self._values[name], list(self.kernel.body.walk())
        found = {op.attrs["size"] for op in ops if op.name == "span" and value in op.operands[1:]} | self._tiles[name]
        if found or name in self.kernel.sizes or any(op.regions and value in op.operands for op in ops):
            return sorted(found) or [1]
        return [max((op.attrs["size"] for op in ops if op.name == "span"), default=1)]

    def _visit(self, op: Op) -> None:
        origins = set().union(*(self._origins[value] for value in op.operands))
        if is_reference(op):
            self._indexed(op)
            return
        iotas = {op.attrs["size"]} if op.name == "iota" else set().union(*map(self._iotas.__getitem__, op.operands))
        self._iotas |= dict.fromkeys(op.results, iotas)
        if is_serial_loop(op):
            self._looping.update(op.regions[-1].args)
        if self._looping.intersection(op.operands):
            self._looping.update(op.results)
        if op.name in COMPARISONS and op.operands[0].dtype.is_integer:
            # A label or a length is compared with the positions of a span.
            for name in origins if iotas else ():
                self.positions[name].limits |= {size for size, tiles in self._tiles.items() if tiles & iotas}
        if op.name in ("span", "window", "for"):
            bounds = op.operands[:2] if op.name == "for" else op.operands[1:]
            for name in set().union(*(self._origins[value] for value in bounds)):
                self.positions[name].bounds = True
                self.positions[name].limits |= (
                    _sizes(op.operands[0], op.attrs["axis"]) if op.name == "window" else set()
                )
        for position, reference in enumerate(op.operands):
            array = root_array(reference)
            arrays = stack.operands if (stack := array.made_by("stack")) else [array] * (not array.op)
            if names := {str(each.name) for each in arrays if reference.made_by(*is_reference)}:
                for name in sorted(names):
                    self._accessed(op, position, name)
                origins = names if op.name == "load" and array.dtype.is_integer else set()
        if is_loop(op):
            body = op.regions[-1]
            for index in body.args[: op.name == "for"]:
                self._origins[index] |= self._origins[op.operands[0]] | self._origins[op.operands[1]]
            for initial, arg, following in zip(carried(op), carried_args(op, body), body.yields, strict=True):
                self._origins[arg] |= self._origins[initial] | self._origins[following]
        origins = origins.union(*(self._origins[value] for region in op.regions for value in region.yields))
        for result in op.results:
            if not (isinstance(result.type, Shaped) and not result.dtype.is_integer):
                self._origins[result] |= origins

    def _indexed(self, op: Op) -> None:
        for axis, index in enumerate(op.operands[1:]):
            for size in _sizes(op.operands[0], axis):
                if isinstance(index.type, SpanType):
                    self._tiles[size].add(index.type.size)
                elif index.is_tile:
                    self._tiles[size].add(max(index.shape))
                if index in self._looping:
                    self.looped.add(size)
                for name in self._origins[index]:
                    self.positions[name].limits.add(size)

    def _accessed(self, op: Op, position: int, name: str) -> None:
        reference = op.operands[position].op
        assert reference
        if op.name == "load" or (op.name == "copy_async" and position == 0):
            self.read.add(name)
            return
        indices = reference.operands[1:]
        if op.name.startswith("atomic") or op.attrs.get("add"):
            self.read.add(name)
            self.accumulated.add(name)
        else:
            for origin in set().union(*(self._origins[index] for index in indices)):
                self.positions[origin].scatter = True
        if len(indices) == len(self._values[name].type.shape):  # type: ignore[union-attr]
            self.output_tiles.setdefault(
                name, tuple(i.type.size if isinstance(i.type, SpanType) else 1 for i in indices)
            )

    def work(self, sizes: Mapping[str, int]) -> float:
        """About how many small operations the interpreter would run. A loop is costed at its middle iteration."""
        known = {self._values[name]: size for name, size in sizes.items()}
        return self._work(self.kernel.body, known, max(sizes.values(), default=1))

    def _work(self, block: Block, known: dict[Value, int], unknown: int) -> float:
        total = 0.0
        for op in block.ops:
            numbers, trip_count = [known.get(value, unknown) for value in op.operands], 1
            if op.name == "constant" and op.result.dtype.is_integer:
                known[op.result] = op.attrs["value"]
            elif op.name in INTEGER_STEPS and op.result.is_scalar and all(value in known for value in op.operands):
                known[op.result] = int(INTEGER_STEPS[op.name](*numbers))
            elif op.name == "grid":
                counts = [max(count, 0) for count in numbers[: len(numbers) - len(carried(op))]]
                known |= {index: count // 2 for index, count in zip(op.regions[0].args, counts, strict=False)}
                trip_count = math.prod(counts)
            elif op.name == "for":
                start, stop, step = known.get(op.operands[0], 0), numbers[1], known.get(op.operands[2], 1)
                known[op.regions[0].args[0]] = (start + stop) // 2
                trip_count = max((stop - start) // step + 1, 1) if step else 0
            elif op.name == "while":
                trip_count = _WHILE_TRIP_COUNT
            elements = sum(result.type.size for result in op.results if isinstance(result.type, Shaped))
            total += 1 + elements / _ELEMENTS_FOR_AN_OPERATION
            total += trip_count * sum(self._work(region, known, unknown) for region in op.regions)
        return total


def _sizes(array: Value, axis: int) -> set[int | str]:
    """The size of an axis of the parameter behind `array`, or nothing if it has been reshaped."""
    while window := array.made_by("window"):
        array = window.operands[0]
    size = array.type.shape[axis] if isinstance(array.type, ArrayType) else None
    return set() if size is None else {size}
