"""Each role as a flat list of steps for the model checker, sliced to what affects the protocol.

Every loop takes this shape, in which `iteration` is the step where the model checker compares states:

    move, enter;  head: [the condition of a `while`], test;  iteration, body, move, next (to head);  leave, move
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tiledsl.ir.control_flow import joins
from tiledsl.ir.nodes import Block, Op, Value, carried, carried_args
from tiledsl.ir.table import is_await, is_buffer_view, is_control_flow, is_shared_access, is_turn, written_buffer
from tiledsl.ir.types import FutureType, SharedType, SlotType, TokenType
from tiledsl.passes.analysis.producers import pipeline_of
from tiledsl.verifier.split_loops import parts_of_range
from tiledsl.verifier.symbolic_values import SymbolicValues
from tiledsl.verifier.terms import ZERO, Atom, Term, term_of

QUEUE_OPERATIONS = ("acquire", "commit", "wait", "release", "skip")
ACTIONS = (*QUEUE_OPERATIONS, *is_turn, *is_shared_access, *is_await, "ready")


@dataclass(eq=False)
class Step:
    kind: Literal["act", "move", "test", "jump", "enter", "iteration", "next", "leave", "end"]
    op: Op
    loops: tuple[Op, ...]
    """The enclosing loops, whose iterations are counted. A `skip` is a loop over its count."""
    test: Term = ZERO
    """The role jumps to `target` unless `test >= 0`."""
    target: int = 0
    moves: Sequence[tuple[Value, Value]] = ()
    """From a value to the argument or result that it becomes."""
    skips: Sequence[Op] = ()
    """The neighbouring `skip`s that share one loop. `target` is then that loop's end."""
    overwrites: bool = False
    """Of a `dot_into`, which has a step for each value of its flag."""
    live: frozenset[Value] = frozenset()
    """The slots, futures, tokens, carried numbers and buffers' contents that may yet be used."""
    ahead: frozenset[Term] = frozenset()
    """The tests that can follow."""


@dataclass(eq=False)
class Agent:
    """One replica of one role."""

    number: int
    name: str
    role: Op
    replica: int
    steps: list[Step] = field(repr=False)
    ops: list[Op] = field(repr=False)


def is_handle(value: Value) -> bool:
    return isinstance(value.type, SlotType | FutureType | TokenType)


def buffer_chain(buffer: Value) -> Iterator[Op]:
    """The views and transposes that lead to a buffer, last first, and then its `field` or `shared`."""
    op = buffer.op
    while op:
        yield op
        op = op.operands[0].op if is_buffer_view(op) else None


def agents_of(symbolic: SymbolicValues) -> list[Agent]:
    agents, kernel = list[Agent](), symbolic.kernel
    whole = Op("role", [], {"name": kernel.name, "replicas": 1}, [kernel.body], location=kernel.location)
    for role in kernel.roles or [whole]:
        steps, count = _Flattener(symbolic).run(role), role.attrs["replicas"]
        ops = [*dict.fromkeys(op for step in steps if step.kind == "act" for op in (step.op, *step.skips))]
        for replica in range(count):
            name = role.attrs["name"] + (f"[{replica}]" if count > 1 else "")
            agents.append(Agent(len(agents), name, role, replica, steps, ops))
    return agents


class _Flattener:
    def __init__(self, symbolic: SymbolicValues) -> None:
        self._symbolic, self._algebra = symbolic, symbolic.algebra
        self._steps: list[Step] = []
        self._loops: tuple[Op, ...] = ()

    def run(self, role: Op) -> list[Step]:
        self._block(role.regions[0])
        self._emit("end", role)
        self._find_what_follows()
        return self._steps

    def _emit(self, kind: str, op: Op, test: Term = ZERO, target: int = 0) -> Step:
        self._steps.append(Step(kind, op, self._loops, test, target))  # type: ignore[arg-type]
        return self._steps[-1]

    def _move(self, op: Op, sources: Sequence[Value], targets: Sequence[Value]) -> None:
        self._emit("move", op).moves = list(zip(sources, targets, strict=True))

    def _block(self, block: Block) -> None:
        ops = _with_skips_outside_turns([op for op in block.ops if _matters(op)])
        while ops:
            skips = [*itertools.takewhile(lambda op: op.name == "skip", ops)]
            parts = skips or parts_of_range(ops[:3], self._symbolic)
            if skips:
                self._skips(skips)
            elif ops[0].name == "if":
                self._branch(ops[0])
            elif ops[0].name == "dot_into":
                self._dot(ops[0])
            elif is_control_flow(ops[0]):
                self._loop(parts)
            else:
                self._emit("act", ops[0])
            del ops[: len(parts)]

    def _skips(self, skips: Sequence[Op]) -> None:
        """One loop that skips a slot of each pipeline per iteration, in step with the replica that reads them."""
        algebra, outer = self._algebra, self._loops
        leader = max(
            skips, key=lambda skip: math.inf if skip.operands[1].constant is None else skip.operands[1].constant
        )
        left: dict[str, Term] = {}
        for skip in skips:
            before = left.get(pipeline_of(skip), -term_of(self._symbolic.iteration(leader)) - 1)
            left[pipeline_of(skip)] = before + algebra.maximum(self._symbolic.of(skip.operands[1]), ZERO)
        self._emit("enter", leader)
        self._loops, head = (*outer, leader), len(self._steps)
        test = self._emit("test", leader, functools.reduce(lambda a, b: algebra.choice(a, ZERO, b), left.values()))
        self._emit("iteration", leader)
        acts = []
        for name, more in left.items():
            skip = leader if pipeline_of(leader) == name else next(op for op in skips if pipeline_of(op) == name)
            self._emit("test", skip, more, target=len(self._steps) + 2)
            acts.append(self._emit("act", skip))
        self._emit("next", leader, target=head)
        for step in test, *acts:
            step.target, step.skips = len(self._steps), skips
        self._emit("leave", leader)
        self._loops = outer

    def _dot(self, op: Op) -> None:
        first = len(self._steps)
        self._emit("test", op, self._symbolic.of(op.operands[3]) - 1, first + 3)
        self._emit("act", op)
        self._emit("jump", op, target=first + 4)
        self._emit("act", op).overwrites = True

    def _branch(self, op: Op) -> None:
        test = self._emit("test", op, self._symbolic.of(op.operands[0]) - 1)
        for region in op.regions:
            self._block(region)
            self._move(op, region.yields, op.results)
            if region is op.regions[0]:
                jump = self._emit("jump", op)
                test.target = len(self._steps)
        jump.target = len(self._steps)

    def _loop(self, parts: Sequence[Op]) -> None:
        outer = self._loops
        for op in parts[1:]:
            self._symbolic.start_from(op, self._symbolic.of(parts[0].operands[0]))
        for op in parts:
            args = carried_args(op, op.regions[0])
            self._move(op, carried(op), args)
            if op is parts[0]:
                self._emit("enter", op)
            self._loops, head = (*outer, op), len(self._steps)
            if op.name == "while":
                self._block(op.regions[0])
            test = self._emit("test", op, self._goes_on(op, parts[-1]))
            self._emit("iteration", op)
            if op.name == "while":
                self._move(op, args, op.regions[1].args)
            self._block(op.regions[-1])
            self._move(op, op.regions[-1].yields, args)
            self._emit("next", op, target=head)
            test.target = len(self._steps)
            if op is parts[-1]:
                self._emit("leave", op)
                self._loops = outer
            self._move(op, args, op.results)

    def _goes_on(self, loop: Op, last: Op) -> Term:
        symbolic, algebra = self._symbolic, self._algebra
        iteration = term_of(symbolic.iteration(loop))
        if loop.name == "while":
            return symbolic.of(loop.regions[0].yields[0]) - 1
        if loop.name == "grid":
            return algebra.opaque("iterations of the block") - iteration - 1
        step, left = symbolic.of(loop.operands[2]), symbolic.of(last.operands[1]) - symbolic.index(loop)
        test = algebra.choice(step - 1, left - 1, algebra.choice(-step - 1, -left - 1, Term(-1)))
        if loop is last:
            return test
        iterations = [term_of(symbolic.iteration(each)) for each in self._loops]
        return algebra.choice(
            test, algebra.opaque(("before the cut", loop), [*iterations, term_of(symbolic.agent)]), Term(-1)
        )

    def _find_what_follows(self) -> None:
        steps, symbolic = self._steps, self._symbolic
        terms = [step.test for step in steps]
        terms += [symbolic.of(part) for step in steps for part in _parts(step)]
        followed = _carried_numbers(terms, symbolic)
        reads: dict[Step, set[Value]] = {}
        for step in steps:
            step.moves = [move for move in step.moves if is_handle(move[1]) or move[1] in followed]
            reads[step] = {source for source, _ in step.moves}
            for operand in step.op.operands if step.kind == "act" else ():
                shared = isinstance(operand.type, SharedType)
                reads[step].update([*buffer_chain(operand)][-1].operands if shared else [operand])
            for term in step.test, *(symbolic.of(v) for v in (*_parts(step), *reads[step]) if v.is_scalar):
                reads[step] |= _carried_numbers([term], symbolic)
            reads[step] = {value for value in reads[step] if is_handle(value) or value in followed}
            reads[step].update(
                [*buffer_chain(value)][-1].result for value in _buffers(step) if value not in _written(step)
            )
        changed = True
        while changed:
            changed = False
            for place, step in reversed(list(enumerate(steps[:-1]))):
                places = {"jump": [step.target], "next": [step.target], "test": [place + 1, step.target]}
                following = [steps[each] for each in places.get(step.kind, [place + 1])]
                defined = (
                    step.op.results + _written(step) if step.kind == "act" else [target for _, target in step.moves]
                )
                live = frozenset[Value]().union(*(each.live for each in following)).difference(defined) | reads[step]
                ahead = frozenset([step.test] * (step.kind == "test")).union(*(each.ahead for each in following))
                changed |= (live, ahead) != (step.live, step.ahead)
                step.live, step.ahead = live, ahead


def _with_skips_outside_turns(ops: list[Op]) -> list[Op]:
    """Move `skip`s out of turns. They block in the model but not on the GPU, so must not hold or await the turn."""
    for skip in [op for op in ops if op.name == "skip"]:
        ordered = [op for op in ops if op.regions or op.name in (*QUEUE_OPERATIONS, *is_turn)]
        place = ordered.index(skip)
        before = [op for op in ordered[:place][-1:] if op.name == "take_turn"]
        after = [op for op in ordered[place + 1 :][:1] if op.name == "pass_turn"]
        if before or after:
            ops.remove(skip)
            ops.insert(ops.index(before[0]) if before else ops.index(after[0]) + 1, skip)
    return ops


def _matters(op: Op) -> bool:
    handles = (result for inner in op.walk() if is_control_flow(inner) for result in inner.results)
    return any(inner.name in ACTIONS for inner in op.walk()) or any(map(is_handle, handles))


def _buffers(step: Step) -> list[Value]:
    return [value for value in step.op.operands if step.kind == "act" and isinstance(value.type, SharedType)]


def _written(step: Step) -> list[Value]:
    return [value for value in _buffers(step) if value is written_buffer(step.op)]


def _parts(step: Step) -> list[Value]:
    views = (op for buffer in _buffers(step) for op in buffer_chain(buffer) if op.name == "view")
    return [part for view in views for part in view.operands[1:]]


def _carried_numbers(terms: Sequence[Term], symbolic: SymbolicValues) -> set[Value]:
    """The loop-carried integers that the terms depend on, apart from induction variables."""
    pending: list[Atom] = [variable for term in terms for variable in term.variables]
    seen: set[Value] = set()
    while pending:
        value = symbolic.joined.get(pending.pop())
        if value and value not in seen:
            seen.add(value)
            loop, sources = symbolic.feeds[value]
            args = [arg for _, targets in joins(loop) if value in targets for arg in targets[1:]]
            pending += [variable for source in (*sources, *args) for variable in symbolic.of(source).variables]
    return {value for value in seen if not symbolic.definition(value)}
