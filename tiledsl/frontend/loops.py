"""Run-time loops: finding the loop-carried variables and their types.

The body is traced on the guess that it changes every number and tile that it assigns, and keeps their types. Where the
guess proves wrong, it is corrected and the body is traced again. So in

    total = 0
    for k in tile.tiles(K, 64):
        total = total + x[k]

the first trace shows that `total` becomes a tile of 64 floats, and the second carries it as one. A variable that cannot
be carried is unbound instead, so it is an error only if something reads it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tiledsl.diagnostics import Code, Diagnostic, Error
from tiledsl.frontend.arrays import PICK_HELP, Array
from tiledsl.frontend.carrying import Form, common_form, escaping_forms, form_of, label
from tiledsl.frontend.context import Kind, Scope, Unassigned, Variable, constant, current, emit, unreadable
from tiledsl.frontend.mutation import forbid_mutation
from tiledsl.frontend.operands import describe
from tiledsl.frontend.pytrees import leaves, same_leaf, same_structure, with_leaves
from tiledsl.frontend.tiles import Symbol, Tile
from tiledsl.ir.nodes import Block, Value
from tiledsl.ir.types import INDEX, TileType

_DIRECTIONS = (("gt", "lt"), ("lt", "gt"))


@dataclass
class _Leaf:
    initial: Any
    form: Form | None
    """None while it is assumed to be loop-invariant."""
    changes: bool = False
    """Whether the body changed it in a trace that assumed it invariant."""
    retypings: int = 0
    entering: Any = None
    """Its value at the top of the body."""


class LoopBody:
    """Traces `body`, which takes the loop's indices. `export` adds results, and `finish` gives them their values."""

    def __init__(
        self,
        kind: Kind,
        indices: int,
        body: Callable[[list[Tile]], None],
        variables: Sequence[Variable],
        code: Sequence[Callable[..., object]],
        once: bool = False,
        runs: Value | None = None,
    ) -> None:
        """`once`: the trip count is 1, so the body may advance an iterator. `runs`: whether it is above 0."""
        self._condition = (runs, True) if runs else None
        self._advanced: list[Error] | None = [] if once else None
        self._kind, self._unordered = kind, kind == "grid" and not current().within("role")
        self._before = {variable: variable.get() for variable in variables}
        self._leaves = {
            variable: [_Leaf(leaf, self._allowed(form_of(leaf))) for leaf in leaves(tree)]
            for variable, tree in self._before.items()
            if not isinstance(tree, Unassigned)
        }
        self._exports: list[tuple[Variable, Any, list[tuple[Form, int] | None]]] = []
        self._outputs: dict[tuple[int, int], int] = {}
        operations = current().operations
        while not self._attempt(indices, body, code):
            current().operations = operations
            if self._advanced:
                raise self._advanced[0]
        self.block: Block = self._scope.block
        self.initial: list[Value] = [leaf.form.value_of(leaf.initial) for leaf in self._carried() if leaf.form]

    def _allowed(self, form: Form | None) -> Form | None:
        """The iterations of a grid are unordered, so outside a role it carries only tokens and futures."""
        return None if form and self._unordered and isinstance(form.type, TileType) else form

    def _carried(self) -> list[_Leaf]:
        return [leaf for group in self._leaves.values() for leaf in group if leaf.form]

    def _attempt(self, indices: int, body: Callable[[list[Tile]], None], code: Sequence[Callable[..., object]]) -> bool:
        trace, self._scope = current(), Scope(self._kind, condition=self._condition)
        with trace.inside(self._scope) as block:
            counters = [Tile(trace.argument(Value(INDEX))) for _ in range(indices)]
            for variable, tree in self._before.items():
                for leaf in self._leaves.get(variable, ()):
                    leaf.entering = leaf.form.wrap(trace.argument(Value(leaf.form.type))) if leaf.form else leaf.initial
                if variable in self._leaves:
                    tree = with_leaves(tree, [leaf.entering for leaf in self._leaves[variable]])
                variable.set(tree)
                label(variable)
            try:
                with forbid_mutation(code, self._before, self._advanced):
                    body(counters)
            except Error as failure:
                if failure.diagnostics[0].code == Code.NOT_CONSTANT and self._assume_constants():
                    return False
                raise
            self._after = {variable: variable.get() for variable in self._before}
            settled = [self._settle(variable) for variable in list(self._leaves)]
            if all(settled):
                for variable, group in self._leaves.items():
                    pairs = zip(group, leaves(self._after[variable]), strict=True)
                    block.yields += [leaf.form.value_of(after) for leaf, after in pairs if leaf.form]
            return all(settled)

    def _assume_constants(self) -> bool:
        """After a NOT_CONSTANT error, assume that numbers are invariant: their assignments may never be reached."""
        guessed = [leaf for leaf in self._carried() if not leaf.changes and _could_be_constant(leaf.initial)]
        for leaf in guessed:
            leaf.form = None
        return bool(guessed)

    def _settle(self, variable: Variable) -> bool:
        """Whether the guess about a variable was right. If not, correct it."""
        before, after = self._before[variable], self._after[variable]
        if isinstance(after, Unassigned) or not same_structure(before, after):
            return self._drop(variable, before, after)
        settled = True
        for leaf, last in zip(self._leaves[variable], leaves(after), strict=True):
            if same_leaf(leaf.entering, last):
                form = leaf.form if leaf.changes else None
            else:
                form = self._allowed(common_form(leaf.entering, last))
                if form is None and leaf.retypings < 4:
                    # A Python number may have taken its type from another whose own type was not yet settled.
                    form = self._allowed(common_form(leaf.initial, last))
                    leaf.retypings += 1
                if form is None:
                    return self._drop(variable, leaf.entering, last)
                leaf.changes |= leaf.form is None
            settled &= form == leaf.form
            leaf.form = form
        return settled

    def _drop(self, variable: Variable, first: object, last: object) -> bool:
        name = f"`{variable.name}`"
        maker = last.ir.op if isinstance(last, Symbol) else None
        made = maker.location if maker and maker in self._scope.block.ops else None
        if isinstance(last, Unassigned):
            reason = last if last.reason else unreadable(Code.UNASSIGNED, f"{name} is deleted in a run-time loop")
        elif self._unordered:
            message = f"{name} cannot be carried from one iteration of the grid to another, since they are unordered"
            help = "assign it first inside the grid, or use an atomic"
            reason = Unassigned(Diagnostic(Code.STRUCTURE, message, made, help))
        else:
            message = f"{name} is {describe(first)} before a run-time loop, but {describe(last)} after an iteration"
            reason = Unassigned(Diagnostic(Code.CARRIED_TYPE, message, made, _how_to_carry(first, last)))
        self._before[variable] = reason
        del self._leaves[variable]
        return False

    def carries(self, variable: Variable) -> bool:
        return variable in self._leaves

    def output(self, leaf: object, form: Form, initial: object = None) -> int:
        """Carry what `leaf` is at the end of each iteration, and give its place among the results."""
        key = (id(leaf), id(initial))
        if key not in self._outputs:
            self._outputs[key] = len(self.initial)
            self.initial.append(form.placeholder() if initial is None else form.value_of(initial))
            with current().inside(self._scope) as block:
                block.args.append(Value(form.type))
                block.yields.append(form.value_of(leaf))
        return self._outputs[key]

    def export(self, variable: Variable) -> bool:
        """Make a variable's last value a result of the loop. The caller knows that it is read only if the body ran."""
        tree = variable.get()
        if (forms := escaping_forms(tree)) is None:
            return False
        places = [(form, self.output(x, form)) if form else None for form, x in zip(forms, leaves(tree), strict=True)]
        self._exports.append((variable, tree, places))
        return True

    def as_for(self, start: Value, stop: Value, step: Value) -> list[Value]:
        return current().op("for", [start, stop, step, *self.initial], {}, [self.block]).results

    def as_while(self, start: Value, stop: Value, step: Value, broken: int) -> list[Value]:
        """A counted loop that also ends once the carried value at `broken` is true."""
        trace, zero = current(), constant(0, INDEX.dtype)
        with trace.inside(self._scope) as block:
            block.yields.insert(0, emit("add", block.args[0], step))
        with trace.inside(Scope("loop")) as test:
            index, *carried = (trace.argument(Value(value.type, value.name)) for value in self.block.args)
            if (direction := trace.known(step)) is None:
                up, down = (emit("and", emit(a, step, zero), emit(b, index, stop)) for a, b in _DIRECTIONS)
                inside = emit("or", up, down)
            else:
                inside = emit("lt" if direction > 0 else "gt", index, stop)
            test.yields = [emit("and", inside, emit("not", carried[broken]))]
        return trace.op("while", [start, *self.initial], {}, [test, self.block]).results[1:]

    def as_repeated(self, again: int) -> list[Value]:
        """A loop that continues while the carried value at `again` is true."""
        carried = [Value(value.type, value.name) for value in self.block.args]
        return current().op("while", self.initial, {}, [Block(carried, [], [carried[again]]), self.block]).results

    def finish(self, results: Sequence[Value]) -> None:
        remaining = iter(results)
        for variable, tree in self._before.items():
            if variable in self._leaves:
                group = self._leaves[variable]
                tree = with_leaves(tree, [x.form.wrap(next(remaining)) if x.form else x.initial for x in group])
            elif not tree.reason and not isinstance(self._after[variable], Unassigned):
                loop = "the grid" if self._kind == "grid" else "a run-time loop, which may run zero times"
                message = f"`{variable.name}` may be unassigned: it is assigned only inside {loop}"
                tree = unreadable(Code.UNASSIGNED, message, "give it a value before the loop")
            elif not tree.reason:
                tree = self._after[variable]
            variable.set(tree)
        for variable, tree, places in self._exports:
            pairs = zip(places, leaves(tree), strict=True)
            variable.set(with_leaves(tree, [at[0].wrap(results[at[1]]) if at else leaf for at, leaf in pairs]))
        for variable in self._before:
            label(variable)


def _how_to_carry(first: object, last: object) -> str:
    if isinstance(first, Tile) and isinstance(last, Tile) and first.shape == last.shape:
        why = "; loop indices and sizes are int64" if last.dtype == INDEX.dtype else ""
        return f'start it as {last.dtype}, or end each iteration with `.astype("{first.dtype}")`{why}'
    if isinstance(first, Array) and isinstance(last, Array):
        return PICK_HELP
    return "a loop can change only numbers and tiles, and must keep their dtype and shape"


def _could_be_constant(leaf: object) -> bool:
    return not isinstance(leaf, Symbol) or current().at_launch(leaf.ir)
