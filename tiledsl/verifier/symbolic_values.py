"""Symbolic values: each IR value as a `Term` over the kernel's inputs and the iteration numbers of its loops.

Each role recomputes its bounds and conditions, so different operations must get the same term, as in value numbering.
They do when the value comes from the arguments and from arrays that nothing writes. A value read from anywhere else
equals no other, not even itself in another role or replica.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from tiledsl.ir.control_flow import controls, joins
from tiledsl.ir.dtypes import bool_, int64
from tiledsl.ir.launch import written_arrays
from tiledsl.ir.nodes import KernelIR, Number, Op, Value, root_array
from tiledsl.ir.table import COMPARISONS, OPERATIONS, Effect, is_control_flow, is_loop
from tiledsl.ir.types import ArrayType, TileType
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.analysis.ranges import RangeAnalysis
from tiledsl.verifier.terms import MOST_ATOMS, ONE, UNBOUNDED, ZERO, Algebra, Atom, Bounds, Term, term_of

LARGEST = 1 << 48
"""Proofs assume that numbers stay below it. So the clamps with which the compiler prevents overflow do nothing."""
_DEEPEST = 24
"""Substitution recurses into atoms, so a deeper computation becomes one opaque atom."""


def is_integer_scalar(value: Value) -> bool:
    return value.is_scalar and not value.dtype.is_float


def _is_small(term: Term) -> bool:
    numbers = (term.constant, *(factor for _, factor in term.form))
    return term.depth <= _DEEPEST and len(term.form) <= MOST_ATOMS and max(map(abs, numbers)) < 1 << 64


def memory_of(reference: Value, kernel: KernelIR) -> Value:
    """The parameter or scratch array behind a reference. Of identical parameters, the first stands for all."""
    array = root_array(reference)
    while isinstance(array.type, ArrayType) and (name := array.type.same_as):
        array = next(param for param in kernel.params if param.name == name)
    return array


class SymbolicValues:
    def __init__(self, kernel: KernelIR, given: Mapping[str, Number] | None = None) -> None:
        self.algebra, self.uses, self.ranges = Algebra(), Uses(kernel), RangeAnalysis(kernel)
        self.replica = self.algebra.variable("replica", (0, math.inf))
        self.agent = self.algebra.variable("agent")
        self.origins: dict[Op, Term] = {}
        """For a later part of a split loop, the start of the first part. The parts count their iterations as one."""
        self.joined: dict[Atom, Value] = {}
        """The variables that stand for loop-carried values."""
        self.feeds: dict[Value, tuple[Op, list[Value]]] = {}
        """For a result or argument of a loop or branch: that operation, and the values that flow into it."""
        self.kernel, self._written = kernel, {memory_of(array, kernel) for array in written_arrays(kernel)}
        inputs, given = filter(is_integer_scalar, (*kernel.params, *kernel.sizes.values())), given or {}
        self._terms = {value: Term(int(given[value.name])) for value in inputs if value.name and value.name in given}
        self._names: dict[Hashable, int] = {}
        self._clamps: dict[Value, set[Op | None]] = defaultdict(set)
        for op in kernel.body.walk():
            if op.name == "load":
                self._clamps[memory_of(op.operands[0], kernel)].add(self._clamp_of(op.result))
            for sources, targets in joins(op) if is_control_flow(op) else ():
                self.feeds.update(dict.fromkeys(targets, (op, sources)))

    def iteration(self, loop: Op) -> Atom:
        return self.algebra.variable(loop, (0, math.inf))

    def loops_around(self, item: Op | Value) -> list[Op]:
        """Outermost first."""
        loop = self.uses.loop_of(item)
        return [*self.loops_around(loop), loop] if loop else []

    def of(self, value: Value) -> Term:
        pending = [value]
        while pending:
            if missing := [source for source in self._sources(pending[-1]) if source not in self._terms]:
                pending += missing
            elif (ready := pending.pop()) not in self._terms:
                term = self._define(ready)
                self._terms[ready] = term if _is_small(term) else self.named(ready)
        return self._terms[value]

    def index(self, loop: Op) -> Term:
        """The index of a `for`."""
        start, _, step = map(self.of, loop.operands[:3])
        return self.origins.get(loop, start) + self.algebra.product(step, term_of(self.iteration(loop)))

    def start_from(self, loop: Op, origin: Term) -> None:
        self.origins[loop] = origin
        self._terms = {value: term for value, term in self._terms.items() if not self.uses.within(value, loop)}

    def definition(self, value: Value) -> Term | None:
        """The closed form of an induction variable, which grows by a constant in each iteration. Otherwise None."""
        loop, (first, following) = self.feeds[value]
        if value.op or value.dtype is not int64 or loop in self.origins:
            return None
        growth = self.of(following) - self.of(value)
        return None if growth.form else self.of(first) + term_of(self.iteration(loop)) * growth.constant

    def is_unshared(self, value: Value) -> bool:
        """Whether two roles may get different values from the same computation."""
        op = value.op
        if op and op.name == "load":
            return memory_of(op.operands[0], self.kernel) in self._written
        return op is not None and op.name != "replica" and OPERATIONS[op.name].effect is not Effect.NONE

    def named(self, value: Value) -> Term:
        """An atom for the value, shared only with values whose whole computation is the same."""
        loops = self.loops_around(value)
        args = [self.index(loop) if loop.name == "for" else term_of(self.iteration(loop)) for loop in loops]
        args += [term_of(self.iteration(op)) for op in loops if op.name == "for" and not op.operands[2].constant]
        nodes: list[Value | Op] = [value]
        places: dict[Value | Op, int] = {value: 0}
        description: list[Hashable] = []
        for node in nodes:
            if isinstance(node, Value) and self.is_unshared(node):
                return self.algebra.opaque(value, [*args, term_of(self.agent)], _bounds(value))
            self.algebra.spend(1)
            label, children = self._describe(node)
            description.append(label)
            args += [term_of(self.replica)] * (isinstance(node, Value) and bool(node.made_by("replica")))
            for child in children:
                while isinstance(child, Value) and (convert := child.made_by("convert")):
                    child = convert.operands[0]
                if isinstance(child, Value) and child.constant is not None:
                    description.append((child.type, repr(child.constant)))
                    continue
                if child not in places:
                    places[child] = len(nodes)
                    nodes.append(child)
                description.append(places[child])
        return self.algebra.opaque(self._names.setdefault(tuple(description), len(self._names)), args, _bounds(value))

    def _describe(self, node: Value | Op) -> tuple[Hashable, Sequence[Value | Op]]:
        if isinstance(node, Op):
            if is_control_flow(node):
                outer = self.uses.loop_of(node)
                return (node.name, bool(outer)), [*controls(node), *([outer] if outer else [])]
            return _label(node), [*node.operands, *(value for region in node.regions for value in region.yields)]
        if node in self.feeds:
            owner, sources = self.feeds[node]
            return ("joined", node.type, node.op is None), [owner, *sources]
        if node.op:
            return ("result", node.op.results.index(node)), [node.op]
        if node not in self.uses.block:
            return node, []
        block = self.uses.block[node]
        holder = self.uses.owner[block]
        assert holder
        return ("argument", block.args.index(node)), [holder]

    def _sources(self, value: Value) -> Sequence[Value]:
        op = value.op
        if not op or value in self._terms or self.is_unshared(value):
            return ()
        if op.name == "if":
            return [*op.operands, *self.feeds[value][1]]
        return () if op.regions else op.operands

    def _define(self, value: Value) -> Term:
        algebra, op = self.algebra, value.op
        if value not in self.uses.block:
            if not is_integer_scalar(value):
                return algebra.opaque(value)
            known = self.ranges.of(value)
            return Term(known.low) if known.low == known.high else algebra.opaque(value, (), (known.low, known.high))
        if value in self.feeds and is_loop(self.feeds[value][0]) and is_integer_scalar(value):
            loop, regions = self.feeds[value][0], self.feeds[value][0].regions
            if not op and loop.name == "while":  # Its two regions see one value.
                value = regions[0].args[self.uses.block[value].args.index(value)]
            variable = algebra.variable(value, _bounds(value))
            self.joined[variable] = value
            return term_of(variable)
        if not op:
            owner = self.uses.owner[self.uses.block[value]]
            if value in self.feeds or not owner or not is_loop(owner):
                return self.named(value)
            if owner.name == "for":
                return self.index(owner)
            axis = owner.regions[0].args.index(value)
            return algebra.opaque(("axis", axis), [term_of(self.iteration(owner))], (0, math.inf))
        if op.name == "if":
            condition, then, otherwise = (self._terms[source] for source in self._sources(value))
            return algebra.choice(condition - 1, then, otherwise)
        if op.regions or self.is_unshared(value):
            return self.named(value)
        args = [self._terms[operand] for operand in op.operands]
        if op.name == "convert":
            return args[0]
        exact = self._exact(op, args) if is_integer_scalar(value) and all(map(is_integer_scalar, op.operands)) else None
        return exact or algebra.opaque(_label(op), args, _bounds(value))

    def _clamp_of(self, value: Value) -> Op | None:
        """The `minimum` or `maximum` with a constant that is a value's one use, after any conversions."""
        if len(users := self.uses.users[value]) != 1:
            return None
        if users[0].name in ("cast", "convert"):
            return self._clamp_of(users[0].result)
        is_clamp = users[0].name in ("minimum", "maximum") and any(x.constant is not None for x in users[0].operands)
        return users[0] if is_clamp else None

    def _only_clamps_loads(self, op: Op) -> bool:
        """Whether it clamps an array that is only ever read clamped, as in `max(offsets[b], 0)`.

        Such a clamp stays opaque, since its two cases would fork every path for nothing.
        """
        return any(op in clamps and None not in clamps for clamps in self._clamps.values())

    def _exact(self, op: Op, args: list[Term]) -> Term | None:
        algebra, name, dtype = self.algebra, op.name, op.result.dtype
        if name in ("constant", "replica"):
            return Term(int(op.attrs["value"])) if name == "constant" else term_of(self.replica)
        if not args:
            return None
        x, y = args[0], args[-1]
        if name in COMPARISONS:
            if name in ("eq", "ne"):
                equal = algebra.choice(x - y, algebra.choice(y - x))
                return equal if name == "eq" else ONE - equal
            return algebra.choice((x - y if name[0] == "g" else y - x) - int(name[1] == "t"))
        if name == "where":
            return algebra.choice(x - 1, args[1], y)
        if name in ("minimum", "maximum"):
            for kept, limit in (x, y), (y, x):
                if kept.form and not limit.form and limit.constant * (1 if name == "minimum" else -1) >= LARGEST:
                    return kept
            term = algebra.minimum(x, y) if name == "minimum" else algebra.maximum(x, y)
            return algebra.opaque(_label(op), args, term.bounds()) if self._only_clamps_loads(op) else term
        if name == "cast":
            (low, high), (least, most) = op.operands[0].dtype.limits, dtype.limits
            return x if least <= low and high <= most else None
        if dtype is bool_ or (name == "xor" and y == ONE and dtype is int64):
            if dtype is int64:
                return x + 1 - algebra.remainder(x, 2) * 2
            then, otherwise = {"and": (y, ZERO), "or": (ONE, y), "xor": (ONE - y, y)}.get(name, (ZERO, ONE))
            return algebra.choice(x - 1, then, otherwise) if name in ("and", "or", "xor", "not") else None
        if dtype is not int64:
            return None
        if name in ("add", "sub", "neg", "mul"):
            return (
                x + y if name == "add" else x - y if name == "sub" else -x if name == "neg" else algebra.product(x, y)
            )
        if y.form:
            return None
        if name in ("floordiv", "mod"):
            return algebra.quotient(x, y.constant) if name == "floordiv" else algebra.remainder(x, y.constant)
        if name == "cdiv":
            return rounded_up(algebra, x, y.constant)
        if name == "and" and y.constant >= 0 and not y.constant & (y.constant + 1):
            return algebra.remainder(x, y.constant + 1)
        return None


def rounded_up(algebra: Algebra, x: Term, divisor: int) -> Term:
    return algebra.quotient(x + (divisor - 1 if divisor > 0 else divisor + 1), divisor)


def _label(op: Op) -> Hashable:
    attrs = tuple((name, repr(value)) for name, value in op.attrs.items())
    return op.name, attrs, tuple(value.type for value in (*op.operands, *op.results))


def _bounds(value: Value) -> Bounds:
    if isinstance(value.type, TileType) and is_integer_scalar(value) and value.dtype is not int64:
        return value.dtype.limits
    return UNBOUNDED
