"""Small changes to a schedule, of the kinds that people make by mistake. Every statement keeps its line."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tiledsl.ir.builder import Builder
from tiledsl.ir.dtypes import int32
from tiledsl.ir.nodes import Block, KernelIR, Op, Value, root_array
from tiledsl.ir.table import is_await, is_control_flow, writes_global
from tiledsl.ir.text import parse_kernel
from tiledsl.ir.types import FutureType, PipelineType, SharedType, SlotType, TokenType
from tiledsl.ir.verify import verify
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.analysis.references import access_target
from tiledsl.passes.rewrite import Rewriter

_QUEUED = ("acquire", "commit", "wait", "release", "skip", "take_turn", "pass_turn")
_STATEMENTS = (*_QUEUED, "read", "write", "copy_async", "dot_async", "await", "retire")
_NAMES = (SlotType, FutureType, TokenType, SharedType, PipelineType)
Change = Callable[["_Mutation", Op], None]


@dataclass(frozen=True)
class Mutant:
    original: KernelIR
    kind: str
    description: str
    lines: frozenset[int]
    """The changed lines. A dropped statement has none, so its neighbours in its block stand for it."""
    changes: dict[Op, Change]

    def build(self) -> KernelIR | None:
        """None if the change leaves a name undefined or a type wrong, which the parser would report."""
        kernel = _Mutation(self.original, self.changes).run()
        return None if verify(kernel) else kernel


def originals() -> list[KernelIR]:
    return [parse_kernel(path.read_text(), str(path)) for path in sorted(Path(__file__).parent.glob("kernels/*.tile"))]


class _Mutation(Rewriter):
    def __init__(self, kernel: KernelIR, changes: dict[Op, Change]) -> None:
        super().__init__(kernel)
        self.changes = changes
        self.flags: Value | None = None

    def visit(self, op: Op) -> None:
        self.changes.get(op, Rewriter.copy)(self, op)


def _line(op: Op) -> int:
    return op.location.line if op.location else 0


def mutants_of(kernel: KernelIR) -> Iterator[Mutant]:
    uses = Uses(kernel)
    for op in kernel.body.walk():
        for kind, detail, changed, changes in (*_changes(op, uses), *_additions(op, uses, kernel)):
            description = f"{kernel.name}:{_line(op)}: {op.name} {detail}"
            yield Mutant(kernel, kind, description, frozenset(map(_line, changed)), changes)


def _changes(op: Op, uses: Uses) -> Iterator[tuple[str, str, list[Op], dict[Op, Change]]]:
    if op.name == "pipeline":
        for depth in {1, 2, 3, 4, 6} - {op.attrs["depth"]}:
            yield "depth", f"has depth {depth}", [op], {op: partial(Rewriter.copy, depth=depth)}
    for place in {"for": range(3), "skip": [1], "lt": range(2), "gt": range(2)}.get(op.name, ()):
        for amount in (1, 2, 4) if place == 2 else (-2, -1, 1, 2):
            yield "bound", f"has {amount} added to operand {place}", [op], {op: partial(_shifted, place, amount)}
    for place, operand in enumerate(op.operands if op.name in (*_STATEMENTS, "field") else ()):
        others = [value for value in uses.block if isinstance(value, Value) and value is not operand]
        for other in others if isinstance(operand.type, _NAMES) and op.name not in ("acquire", "wait") else ():
            queues = isinstance(operand.type, PipelineType) and isinstance(other.type, PipelineType)
            if (queues or other.type == operand.type) and _is_visible(other, op, uses):
                name = other.name or f"the buffer of line {_line(other.op) if other.op else '?'}"
                yield "slot", f"takes {name} as operand {place}", [op], {op: partial(_replaced, place, other)}
    if op.name not in _STATEMENTS:
        return
    yield "doubled", "is doubled", [op], {op: _doubled}
    unused = not any(uses.users[result] for result in op.results)
    if unused or op.name == "await":
        ops = [each for each in uses.block[op].ops if _line(each) != _line(op)]
        before = [uses.parent[op] or op, *(each for each in ops if uses.position[each] < uses.position[op])]
        neighbours = [before[-1], *ops[len(before) - 1 :][:1]]
        yield "missing await" if is_await(op) else "dropped", "is dropped", neighbours, {op: _dropped}
    if unused:
        indices = [outer.regions[0].args[0] for outer in uses.ancestors(op) if outer.name in ("for", "grid")]
        for level, index in enumerate(indices):
            for test in _TESTS:
                detail = f"runs only if index {level} {test}"
                yield "conditional", detail, [op], {op: partial(_guarded, index, test)}
    yield from _moves(op, uses)


def _additions(op: Op, uses: Uses, kernel: KernelIR) -> Iterator[tuple[str, str, list[Op], dict[Op, Change]]]:
    """A new access to global memory, or a spin, below a statement of the grid."""
    grid = next((outer for outer in uses.ancestors(op) if outer.name == "grid"), None)
    if op.name not in _STATEMENTS or not grid:
        return
    for store in (each for each in uses.block[op].ops if each.name == "copy_async" and writes_global(each)):
        for add in False, True:
            detail = f"is followed by {'an addition' if add else 'a store'} like that of line {_line(store)}"
            yield "overlapping store", detail, [op], {op: partial(_stored_again, store, add)}
    foreign = (each for role in kernel.roles if not uses.within(op, role) for each in role.walk())
    arrays = {root_array(ref): writes_global(each) for each in foreign if (ref := access_target(each))}
    for array, is_written in arrays.items():
        if array.type.shape[0] == "M":
            detail = f"is followed by a {'load from' if is_written else 'store to'} {array.name}"
            yield "global race", detail, [op], {op: partial(_touched, array, not is_written, grid)}
    for distance in (-1, 0, 1) if uses.parent[op] is grid else ():
        detail = f"is followed by a wait for the iteration at {distance}"
        yield "spin", detail, [op], {kernel.body.ops[0]: _with_flags, op: partial(_spinning, distance, grid)}


def _moves(op: Op, uses: Uses) -> Iterator[tuple[str, str, list[Op], dict[Op, Change]]]:
    """To the far side of any other statement, loop or branch of its role; or changing places with one in its block."""
    (role,) = (outer for outer in uses.ancestors(op) if outer.name == "role")
    for other in role.regions[0].walk():
        if other is op or other.name not in (*_STATEMENTS, *is_control_flow):
            continue
        later = uses.position[other] > uses.position[op]
        for after in (later,) if uses.block[other] is uses.block[op] else (False, True):
            detail = f"moves {'below' if after else 'above'} line {_line(other)}"
            yield "moved", detail, [op], {op: lambda *_: None, other: partial(_beside, op, after)}
        apart = [each for each in uses.block[op].ops if each.name in _STATEMENTS]
        if later and other in apart[apart.index(op) + 2 :]:
            changes: dict[Op, Change] = {op: partial(_instead, other), other: partial(_instead, op)}
            yield "swapped", f"changes places with line {_line(other)}", [op, other], changes


def _is_visible(value: Value, op: Op, uses: Uses) -> bool:
    user = uses.lift(op, uses.block[value])
    return user is not None and (not value.op or uses.position[value.op] < uses.position[user])


def _instead(op: Op, mutation: _Mutation, _: Op) -> None:
    """A statement takes along the fields, references and constants that its line spells out."""
    for operand in op.operands:
        if operand.op and _line(operand.op) == _line(op):
            _instead(operand.op, mutation, op)
    mutation.copy(op)


def _beside(moved: Op, after: bool, mutation: _Mutation, op: Op) -> None:
    for each in (op, moved) if after else (moved, op):
        if each is op:
            mutation.copy(op)
        else:
            _instead(moved, mutation, op)


def _shifted(place: int, amount: int, mutation: _Mutation, op: Op) -> None:
    operands, builder = [mutation.get(value) for value in op.operands], mutation.builder
    constant = operands[place].constant
    shifted = (
        builder.emit("add", operands[place], builder.constant(amount))
        if constant is None
        else builder.constant(constant + amount)
    )
    mutation.copy(op, [*operands[:place], shifted, *operands[place + 1 :]])


def _replaced(place: int, value: Value, mutation: _Mutation, op: Op) -> None:
    mutation.copy(op, [mutation.get(value if n == place else operand) for n, operand in enumerate(op.operands)])


def _doubled(mutation: _Mutation, op: Op) -> None:
    mutation.copy(op)
    mutation.copy(op)


def _stored_again(store: Op, add: bool, mutation: _Mutation, op: Op) -> None:
    mutation.copy(op)
    for operand in store.operands:
        if operand.op and _line(operand.op) == _line(store):
            _instead(operand.op, mutation, op)
    builder = mutation.builder
    builder.location = op.location
    builder.op("await", [builder.emit("copy_async", *map(mutation.get, store.operands), add=add)])


def _touched(array: Value, stores: bool, grid: Op, mutation: _Mutation, op: Op) -> None:
    """The first element of the iteration's rows."""
    mutation.copy(op)
    builder, (rows,) = mutation.builder, grid.operands[0].op.operands[1:]
    row = builder.emit("mul", mutation.get(grid.regions[0].args[0]), builder.constant(rows.constant))
    element = builder.emit("at", array, row, *[builder.constant(0)] * (array.type.rank - 1))
    builder.op("store" if stores else "load", [element, *[builder.constant(1, array.dtype)] * stores])


def _with_flags(mutation: _Mutation, op: Op) -> None:
    mutation.flags = mutation.builder.emit("scratch", mutation.kernel.sizes["M"], dtype=int32, zero=True)
    mutation.copy(op)


def _spinning(distance: int, grid: Op, mutation: _Mutation, op: Op) -> None:
    """Each iteration sets its flag, and waits for that of a neighbour, if there is one."""
    mutation.copy(op)
    builder, index, count = mutation.builder, *map(mutation.get, (grid.regions[0].args[0], grid.operands[0]))
    emit, zero = builder.emit, builder.constant(0, int32)
    emit("atomic", emit("at", mutation.flags, index), builder.constant(1, int32), kind="or", order="release")
    other = emit("maximum", emit("add", index, builder.constant(distance)), builder.constant(0))
    flag = emit("at", mutation.flags, emit("minimum", other, emit("sub", count, builder.constant(1))))
    with builder.inside(Block()) as test:
        test.yields = [emit("eq", emit("atomic", flag, zero, kind="or", order="acquire"), zero)]
    builder.op("while", regions=[test, Block()])


def _dropped(mutation: _Mutation, op: Op) -> None:
    for result in op.results if op.name == "await" else ():
        zero = mutation.builder.constant(0.0, result.dtype)
        mutation.values[result] = mutation.builder.emit("broadcast", zero, shape=result.shape)


_TESTS: dict[str, Callable[[Builder, Value], Value]] = {
    "> 0": lambda b, index: b.emit("gt", index, b.constant(0)),
    ">= 0": lambda b, index: b.emit("ge", index, b.constant(0)),
    "< 4": lambda b, index: b.emit("lt", index, b.constant(4)),
    "!= 2": lambda b, index: b.emit("ne", index, b.constant(2)),
    "% 4 == 0": lambda b, index: b.emit("eq", b.emit("mod", index, b.constant(4)), b.constant(0)),
}


def _guarded(index: Value, test: str, mutation: _Mutation, op: Op) -> None:
    condition = _TESTS[test](mutation.builder, mutation.get(index))
    with mutation.builder.inside(Block()) as body:
        mutation.copy(op)
    mutation.builder.op("if", [condition], regions=[body, Block()])
