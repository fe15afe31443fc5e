"""The SMT encoding of one element of any value in one grid iteration, as an integer.

Integer arithmetic on indices is exact, wrapping included. Anything else, such as a load or a float's sum, is an
uninterpreted function of what it is computed from. So in two iterations `i` and `j`, element `c` of `x[m // 2] + 1.0`
is `add(x(i // 2, c), 1.0)` and `add(x(j // 2, c), 1.0)`, and z3 can tell that they are equal if `i // 2 == j // 2`.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tiledsl import semantics
from tiledsl.ir import dtypes
from tiledsl.ir.control_flow import controls
from tiledsl.ir.nodes import Op, Value
from tiledsl.ir.table import is_elementwise, is_mma, metadata_of, scales_of, written_buffer
from tiledsl.ir.types import ArrayType, RefType, Shape, Shaped, SharedType
from tiledsl.passes.analysis.ranges import Range, exactly
from tiledsl.passes.analysis.references import Reference, View
from tiledsl.verifier.smt import ANY, ARITHMETIC, ONE, ZERO, Expression, Problem, literal
from tiledsl.verifier.symbolic_values import memory_of
from tiledsl.verifier.terms import TooLong

Position = tuple[Expression, ...]
_MOST_TERMS = 20_000


class Place(NamedTuple):
    exists: Expression
    """The element is valid, and inside its array."""
    array: Value
    """The array, with any `window`s stripped."""
    position: Position


class Iteration:
    """An arbitrary grid iteration, in an arbitrary iteration of each loop around an access."""

    def __init__(self, problem: Problem, access: Op, side: int) -> None:
        self._problem, self._uses, self._side = problem, problem.symbolic.uses, side
        self._access, self._around = access, list(self._uses.ancestors(access))
        self._known: dict[tuple[Value, Position], Expression | None] = {}
        grid = next(op for op in (*self._around, *problem.kernel.body.walk()) if op.name == "grid")
        self.counts = [self.element(count) for count in controls(grid)]
        self.axes = [self._below((side, axis), count) for axis, count in enumerate(self.counts)]
        self.in_grid = grid in self._around

    def _below(self, key: Hashable, stop: Expression) -> Expression:
        return self._problem.variable(key, Range(0, max(stop.known.high - 1, 0)))

    def any_position(self, key: Hashable, shape: Shape) -> Position:
        return tuple(self._below((key, dim), literal(n)) if n > 1 else ZERO for dim, n in enumerate(shape))

    def reaches(self) -> Expression:
        """Whether the access runs."""
        problem = self._problem
        conditions = [problem.within(axis, count) for axis, count in zip(self.axes, self.counts, strict=True)]
        for op in self._around:
            if op.name == "if":
                taken = literal(self._uses.lift(self._access, op.regions[0]) is not None)
                conditions.append(problem.apply(ARITHMETIC["eq"], self.element(op.operands[0]), taken))
            elif op.name == "for":
                index, stop, step = map(self.element, (op.regions[0].args[0], *op.operands[1:3]))
                ahead = "(flag (or (and (> {2} 0) (< {0} {1})) (and (< {2} 0) (> {0} {1}))))"
                conditions.append(problem.apply(ahead, index, stop, step))
            elif op.name == "while":
                conditions.append(self.element(controls(op)[0])._replace(exact=False))
        return problem.all(conditions)

    def place(self, ref: Value, at: Position) -> Place:
        problem, reference, index, conditions = self._problem, Reference.of(ref), [], []
        for each in reference.indices:
            own = tuple(at[dim] for dim in each.dims)
            if each.span:
                index.append(problem.total([(self.element(each.start), ONE), (own[0], ONE)]))
                conditions += [problem.apply(ARITHMETIC["lt"], index[-1], self.element(each.stop))] if each.stop else []
            else:
                index.append(self.spread(each.value, own))
        array = reference.array
        while window := array.made_by("window"):
            start, stop = map(self.element, window.operands[1:])
            axis, array = window.attrs["axis"], window.operands[0]
            conditions.append(problem.within(index[axis], problem.apply("(- {} {})", stop, start)))
            index[axis] = problem.total([(start, ONE), (index[axis], ONE)])
        conditions += map(problem.within, index, self._sizes(array))
        return Place(problem.all(conditions), array, tuple(index))

    def first_byte(self, place: Place) -> Expression:
        """The element's byte offset from the start of the underlying array."""
        offset = self._problem.total(zip(place.position, self._strides(place.array), strict=True))
        return self._problem.total([(offset, literal(place.array.dtype.itemsize))])

    def _sizes(self, array: Value) -> list[Expression]:
        assert isinstance(array.type, ArrayType)
        if not array.op:
            return self._problem.sizes(array)
        if array.op.name == "stack" and array.op.attrs["chunk"]:
            return [literal(2**62), literal(array.op.attrs["chunk"])]
        if array.op.name == "stack":
            return [literal(len(array.op.operands)), *self._sizes(array.op.operands[0])]
        return [self.element(size) for size in array.op.operands[array.op.name == "restride" :][: array.type.rank]]

    def _strides(self, array: Value) -> list[Expression]:
        assert isinstance(array.type, ArrayType)
        if not array.op:
            return [self._problem.input((array, axis)) for axis in range(array.type.rank)]
        if array.op.name == "window":
            return self._strides(array.op.operands[0])
        if array.op.name == "scratch":
            return self._problem.row_major(self._sizes(array))
        return [self.element(stride) for stride in array.op.operands[1 + array.type.rank :]]

    def spread(self, value: Value, at: Position) -> Expression:
        """The element that broadcasts to a position."""
        return self.element(value, tuple(c if n > 1 else ZERO for c, n in zip(at, value.shape, strict=False)))

    def element(self, value: Value, at: Position = ()) -> Expression:
        key = value, at
        if key not in self._known:
            if len(self._known) > _MOST_TERMS:
                raise TooLong
            self._known[key] = None
            self._known[key] = self._element(value, at)
        if found := self._known[key]:
            return found
        # A loop-carried value from the loop iteration before. By induction it is equal on both sides if all else is.
        self._problem.is_sound = False
        return ZERO._replace(exact=False, number=None)

    def _loop_iteration(self, loop: Op) -> Expression:
        """A variable for the loop's iteration number.

        The results of a finished loop differ between the two sides only if they do in some iteration, so both sides
        share the variable of such a loop.
        """
        most = ANY
        if loop.name == "for":
            start, stop, step = (self.element(value).known for value in loop.operands[:3])
            length = max(stop.high - start.low, start.high - stop.low, 0)
            most = exactly(length // max(step.low, -step.high, 1) + 1)
        return self._below((self._side if loop in self._around else None, loop), Expression("", most))

    def _element(self, value: Value, at: Position) -> Expression:
        problem, op = self._problem, value.op
        if value not in self._uses.block:
            return problem.input(value)
        if value in problem.symbolic.feeds:
            return self._joined(value, at)
        if isinstance(value.type, SharedType):
            return self._buffer(value, at)
        if not op:
            block = self._uses.block[value]
            loop = self._uses.owner[block]
            assert loop
            if loop.name == "grid":
                return self.axes[block.args.index(value)]
            start, stop, step = map(self.element, loop.operands[:3])
            index = problem.total([(start, ONE), (step, self._loop_iteration(loop))])
            return index._replace(known=replace(start.known | stop.known, divisor=1))
        if is_elementwise(op):
            return problem.elementwise(op, [self.spread(operand, at) for operand in op.operands])
        if isinstance(value.type, RefType):
            return self._stored(value, at)
        return self._moved(op, at) or self._opaque(op, value, at)

    def _moved(self, op: Op, at: Position) -> Expression | None:
        """The element of an operation that only makes constants or indices, or moves data. Otherwise None."""
        problem, attrs, x = self._problem, op.attrs, next(iter(op.operands), op.results[0])
        match op.name:
            case "constant":
                rounded = semantics.as_array(attrs["value"], x.dtype)
                return literal(float(rounded) if x.dtype.is_float else rounded.item())
            case "after_flag":
                return ZERO
            case "iota":
                return at[0]
            case "replica":
                role = next(outer for outer in self._uses.ancestors(op) if outer.name == "role")
                return self._below((self._side, role), literal(role.attrs["replicas"]))
            case "stride":
                return self._strides(x)[int(attrs["axis"])]
            case "broadcast" | "convert" | "await" | "ready" | "read":
                return self.spread(x, at)
            case "transpose":
                return self.element(x, tuple(at[attrs["axes"].index(dim)] for dim in range(len(at))))
            case "slice":
                moves = zip(at, map(literal, attrs["starts"]), map(literal, attrs["steps"]), strict=True)
                return self.element(x, tuple(problem.total([(first, ONE), (c, step)]) for c, first, step in moves))
            case "reshape":
                return self.element(x, self._unreshaped(at, op.result.shape, x.shape))
            case "concatenate":
                return self._concatenated(op.operands, attrs["axis"], at)
            case "load":
                present = problem.all([self.place(x, at).exists, self.spread(op.operands[1], at)])
                return problem.choose(present, self.element(x, at), self.spread(op.operands[2], at))
        return None

    def _concatenated(self, tiles: Sequence[Value], axis: int, at: Position) -> Expression:
        problem, found, start = self._problem, ZERO, 0
        for tile in tiles:
            own = problem.total([(at[axis], ONE), (literal(-start), ONE)])
            element = self.spread(tile, (*at[:axis], own, *at[axis + 1 :]))
            found = problem.choose(problem.within(own, literal(tile.shape[axis])), element, found)
            start += tile.shape[axis]
        return found

    def _unreshaped(self, at: Position, new: Shape, old: Shape) -> Position:
        problem = self._problem
        if [n for n in new if n > 1] == [n for n in old if n > 1]:
            kept = (c for c, n in zip(at, new, strict=True) if n > 1)
            return tuple(next(kept) if n > 1 else ZERO for n in old)
        flat = problem.total(zip(at, problem.row_major([*map(literal, new)]), strict=True))
        digits = ((math.prod(old[dim + 1 :]), n) for dim, n in enumerate(old))
        return tuple(problem.apply(f"(mod (div {{}} {unit}) {n})", flat, known=Range(0, n - 1)) for unit, n in digits)

    def _stored(self, ref: Value, at: Position) -> Expression:
        problem, place = self._problem, self.place(ref, at)
        array = memory_of(ref, problem.kernel)
        moment = [literal(self._side)] * any(memory_of(a, problem.kernel) is array for a in problem.written)
        source = array if place.array.op is None else place.array
        return problem.choose(place.exists, problem.uninterpreted(source, [*place.position, *moment]), ZERO)

    def _buffer(self, buffer: Value, at: Position) -> Expression:
        """A buffer's element is a function of all that is written to it, in a loop iteration that is not known."""
        self._problem.is_sound, view = False, View.of(buffer)
        ops = self._problem.kernel.body.walk()
        writers = (op for op in ops if (target := written_buffer(op)) and View.of(target).storage == view.storage)
        sources = [op.operands[op.name == "write"] for op in writers]
        parts = [*at, *(self.element(part) for part, _ in view.parts)]
        parts += [self.element(source, self.any_position(source, source.shape)) for source in sources]
        return self._problem.uninterpreted(buffer, parts)

    def _joined(self, value: Value, at: Position) -> Expression:
        problem, (owner, sources) = self._problem, self._problem.symbolic.feeds[value]
        if owner.name == "if":
            return problem.choose(self.element(owner.operands[0]), *(self.element(source, at) for source in sources))
        first, growth = self.element(sources[0], at), sources[1].made_by("add", "sub")
        if growth and growth.operands[0] is value and owner.name == "for" and value.dtype is dtypes.int64:
            step = growth.operands[1]
            if not any(v in owner.regions[0].args for v in self._uses.sources([step])):
                times = problem.total([(self._loop_iteration(owner), literal(1 if growth.name == "add" else -1))])
                return problem.total([(first, ONE), (self.spread(step, at), times)])
        parts = [first, self.element(sources[1], at), *map(self.element, controls(owner)), self._loop_iteration(owner)]
        return problem.uninterpreted(value, parts)

    def _opaque(self, op: Op, value: Value, at: Position) -> Expression:
        """An uninterpreted function of the operands.

        Two reductions differ only if their operands do at some position on the axis, so both sides share that position.
        """
        problem = self._problem
        if op.name == "cluster_reduce":
            problem.is_sound = False
            return problem.uninterpreted(value, at)
        if problem.symbolic.is_unshared(value) and op.name != "dot_async":
            return problem.variable((self._side, value, at), exact=False)
        operands = [v for v in op.uses() if isinstance(v.type, Shaped) and not self._uses.within(v, op)]
        positions = [self.any_position((op, v.shape), v.shape) for v in operands]
        if is_mma(op):
            depth = positions[1][0] if metadata_of(op) else positions[0][1]
            positions[:3] = [(at[0], positions[0][1]), (depth, at[1]), at][: len(operands)]
            at = at if scales_of(op) or metadata_of(op) else ()
        elif (axis := op.attrs.get("axis")) is not None:
            for n, operand in enumerate(op.operands):
                positions[n] = (*at[:axis], positions[n][axis], *at[axis + 1 :]) if operand.shape else ()
            at = at[axis : axis + 1]
        return problem.uninterpreted(value, [*at, *map(self.element, operands, positions)])
