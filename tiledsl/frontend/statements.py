"""The statements of a rewritten function: `if`, `for`, `while`, `break`, `continue` and `return`.

The IR has no jumps, so a jump sets flags, which are merged like any variable. Each is False, True or a bool scalar:

- `skipping`: some jump has been taken, and statements are skipped until its target;
- `broken`, one for each loop: the loop makes no further iteration;
- `returned`: the function has its result.

What follows a jump that may have been taken is traced inside a branch on `skipping`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import CellType, FunctionType
from typing import Any

from tiledsl.diagnostics import Code, Error
from tiledsl.frontend.branches import Branch, truth
from tiledsl.frontend.carrying import Form, label
from tiledsl.frontend.context import ACTIVE, Unassigned, Variable, constant, current, emit, fail, with_hidden
from tiledsl.frontend.loops import LoopBody
from tiledsl.frontend.ranges import Grid, Progression, Range
from tiledsl.frontend.source import closure_of
from tiledsl.frontend.tiles import Tile
from tiledsl.ir.dtypes import int64
from tiledsl.ir.nodes import Value
from tiledsl.ir.types import BOOL

Runs = Sequence[Callable[..., Any]]
"""A block, as the functions that `rewrite` made from its runs of statements."""

# Past this depth, each run of statements gets its own branch on `skipping`, so that many early exits do not nest.
_NESTED_GUARDS = 12
_FLAG = Form(BOOL)


def _flag(name: str) -> Variable:
    return Variable(f"<{name}>", CellType(False))


@dataclass
class _Loop:
    is_grid: bool = False
    broken: Variable = field(default_factory=lambda: _flag("broken"))
    has_break: bool = False
    stale: dict[Variable, Unassigned] = field(default_factory=dict)
    """The variables that have no valid value on some path that jumped to the end of this iteration."""


class Frame:
    """One call of a rewritten function. `cells` is a lambda that closes over all the variables that it assigns."""

    def __init__(self, cells: FunctionType, hidden: Sequence[str]) -> None:
        self._variables = {name: Variable(name, cell) for name, cell in closure_of(cells).items()}
        self._hidden = [self._variables[name] for name in hidden]
        self._skipping, self._returned = _flag("skipping"), _flag("returned")
        self._result = Variable("<result>", CellType())
        self._loops: list[_Loop] = []
        self._is_kernel = False

    def call(self, runs: Runs) -> Any:
        trace = ACTIVE.get()
        calls = trace.calls if trace else []
        self._is_kernel = trace is not None and not calls
        calls.append(self._hidden)
        try:
            self.run([*runs, lambda: self.return_(None)])
        finally:
            calls.pop()
        return self._result.get()

    def label(self, names: Sequence[str]) -> None:
        for name in names:
            label(self._variables[name])

    def assign(self, name: str, value: object) -> object:
        self._variables[name].set(value)
        self.label([name])
        return value

    # Blocks and branches

    def run(self, runs: Runs) -> None:
        for position, run in enumerate(runs):
            skipping = self._skipping.get()
            if skipping is False:
                run()
            elif skipping is True:
                return
            elif len(current().scopes) < _NESTED_GUARDS:
                return self._unless(skipping, functools.partial(self.run, runs[position:]), runs[position:])
            else:
                self._unless(skipping, run, [run])

    def _unless(self, flag: Tile, action: Callable[[], object], code: Runs) -> None:
        """Trace `action`, which runs `code`, for the paths on which `flag` is false and so no jump is under way."""

        def passed() -> None:
            self._clear_jumps()
            action()

        def taken() -> None:
            for variable in self._flags():
                if variable.get() is flag:
                    variable.set(True)

        self._branch(Tile(emit("not", flag.ir)), [passed, taken], self._assigned_by(code), code)

    def _clear_jumps(self) -> None:
        for flag in self._flags():
            flag.set(False)
        self._result.set(Unassigned())

    def if_(self, test: object, then: Runs, otherwise: Runs, names: Sequence[str]) -> None:
        condition = truth(test)
        if isinstance(condition, bool):
            self.run(then if condition else otherwise)
        else:
            arms = [lambda: self.run(then), lambda: self.run(otherwise)]
            self._branch(condition, arms, self._tracked(names), [*then, *otherwise])

    def _flags(self) -> list[Variable]:
        return [self._skipping, self._returned, *(loop.broken for loop in self._loops)]

    def _tracked(self, names: Iterable[str]) -> list[Variable]:
        return with_hidden(self._variables[name] for name in names)

    def _assigned_by(self, runs: Runs) -> list[Variable]:
        """Every variable that `runs` mention, which includes those that they assign."""
        return self._tracked(name for run in runs for name in run.__code__.co_freevars if name in self._variables)

    def _branch(
        self, condition: Tile, arms: Sequence[Callable[[], None]], variables: list[Variable], code: Runs
    ) -> None:
        flags = self._flags()
        branch = Branch(condition, arms, [*variables, *flags, self._result], code)
        jumped, returned = ([value is True for value in branch.outcomes[flag]] for flag in flags[:2])
        for flag in flags:
            branch.join(flag)
        for variable in variables:
            if branch.join(variable):
                continue
            conflict = branch.conflict(variable, f"`{variable.name}`")
            outlives_call = variable.name not in self._variables or self._variables[variable.name] is not variable
            if jumped.count(True) == 1 and not outlives_call and branch.keep(variable, jumped.index(False)):
                if self._loops and not returned[jumped.index(True)]:
                    self._loops[-1].stale[variable] = conflict
            else:
                variable.set(conflict)
        has_result = [not isinstance(value, Unassigned) for value in branch.outcomes[self._result]]
        if any(has_result) and not (
            branch.join(self._result, promote=True) if all(has_result) else branch.keep(self._result, has_result[1])
        ):
            reason = branch.conflict(self._result, "the function's result").reason
            raise Error([reason]) if all(has_result) and reason else self._unreturnable()
        branch.finish()

    def _unreturnable(self) -> Error:
        return fail(Code.CARRIED_TYPE, "only numbers, tiles and spans can be returned from a run-time loop or branch")

    # Jumps

    def continue_(self) -> None:
        self._skipping.set(True)

    def break_(self) -> None:
        loop = self._loops[-1]
        if loop.is_grid:
            raise fail(
                Code.STRUCTURE, "`break` cannot leave the grid, whose iterations are unordered", "use `continue`"
            )
        loop.has_break = True
        loop.broken.set(True)
        self._skipping.set(True)

    def return_(self, value: object) -> None:
        if self._is_kernel and value is not None:
            raise fail(Code.STRUCTURE, "a kernel returns nothing", "write the result to an array argument")
        if (self._is_kernel or any(loop.is_grid for loop in self._loops)) and current().within("branch", "loop"):
            help = "use `continue` to end an iteration of the grid, or put the rest under an `if`"
            raise fail(Code.STRUCTURE, "a kernel cannot `return` under a condition known only at run time", help)
        self._result.set(value)
        for flag in self._flags():
            flag.set(True)

    # Loops

    def for_(self, items: Any, bind: Runs, body: Runs, orelse: Runs, names: Sequence[str]) -> None:
        if isinstance(items, range) and ACTIVE.get():
            items = Range(items.start, items.stop, items.step)
        loop = _Loop(is_grid=isinstance(items, Grid))
        self._loops.append(loop)
        try:
            if isinstance(items, Grid):
                self._grid(items, bind[0], body, self._tracked(names))
            elif isinstance(items, Progression):
                self._counted(items, bind[0], body, self._tracked(names))
            else:
                self._unrolled(items, bind[0], body)
        finally:
            self._loops.pop()
        self._leave(loop, orelse)

    def while_(self, test: Callable[[], object], body: Runs, orelse: Runs, names: Sequence[str]) -> None:
        loop = _Loop()
        self._loops.append(loop)
        try:
            # Iterations are unrolled for as long as tracing can tell that they happen.
            while loop.broken.get() is False and (condition := truth(test())) is True:
                self._count_iteration()
                self._iteration(body)
            variables = self._tracked(names) if ACTIVE.get() else []
            if loop.broken.get() is False:
                self._conditional(condition, test, body, variables)
            elif loop.broken.get() is not True:
                rest = lambda: self._conditional(truth(test()), test, body, variables)  # noqa: E731
                self._unless(loop.broken.get(), rest, [test, *body])
        finally:
            self._loops.pop()
        self._leave(loop, orelse)

    def _iteration(self, body: Runs) -> None:
        """Trace a loop's body, up to the place that `continue` jumps to."""
        loop = self._loops[-1]
        self.run(body)
        for variable, conflict in loop.stale.items():
            variable.set(conflict)
        loop.stale.clear()
        self._skipping.set(loop.broken.get())

    def _leave(self, loop: _Loop, orelse: Runs) -> None:
        broken = loop.broken.get()
        self._skipping.set(self._returned.get())
        if broken is False:
            self.run(orelse)
        elif broken is not True and orelse:
            arms = [lambda: None, lambda: self.run(orelse)]
            self._branch(broken, arms, self._assigned_by(orelse), orelse)

    def _count_iteration(self) -> None:
        if trace := ACTIVE.get():
            trace.count_iteration()

    def _unrolled(self, items: Iterable[object], bind: Callable[[object], None], body: Runs) -> None:
        broken = self._loops[-1].broken

        def iteration() -> None:
            bind(item)
            self._iteration(body)

        for item in items:  # noqa: B007
            self._count_iteration()
            if broken.get() is False:
                iteration()
            else:
                self._unless(broken.get(), iteration, [bind, *body])
                self._iteration(())
            if broken.get() is True:
                break

    def _traced_body(
        self, indices: int, iteration: Callable[..., None], variables: list[Variable], code: Runs, **facts: Any
    ) -> LoopBody:
        def body(counters: list[Tile]) -> None:
            self._clear_jumps()
            iteration(*counters)

        return LoopBody("grid" if self._loops[-1].is_grid else "loop", indices, body, variables, code, **facts)

    def _grid(self, grid: Grid, bind: Callable[[object], None], body: Runs, variables: list[Variable]) -> None:
        def iteration(*indices: Tile) -> None:
            bind(grid.item(indices))
            self._iteration(body)

        grid.check_place()
        once = all(current().known(count) == 1 for count in grid.counts)
        traced = self._traced_body(len(grid.counts), iteration, variables, [bind, *body], once=once)
        traced.finish(current().op("grid", [*grid.counts, *traced.initial], {}, [traced.block]).results)

    def _counted(self, items: Progression, bind: Callable[..., None], body: Runs, variables: list[Variable]) -> None:
        def iteration(index: Tile) -> None:
            bind(items.item(index))
            self._iteration(body)

        trip_count = items.known_count()
        if trip_count == 0:
            return
        runs = None if current().within("grid", "role") else emit("gt", items.count(), constant(0, int64))
        traced = self._traced_body(1, iteration, variables, [bind, *body], runs=runs)
        if trip_count:
            for variable in variables:
                if not traced.carries(variable):
                    traced.export(variable)
        jumps = self._export_jumps(traced)
        broken = jumps.get(self._loops[-1].broken)
        self._import_jumps(
            traced, jumps, traced.as_for(*items.bounds) if broken is None else traced.as_while(*items.bounds, broken)
        )

    def _conditional(
        self, first: bool | Tile, test: Callable[[], object], body: Runs, variables: list[Variable]
    ) -> None:
        """The test is traced before the loop and at the end of its body, where it can assign variables."""
        if first is False:
            return
        loop, again = self._loops[-1], _flag("again")
        outcomes: list[bool | Tile] = []

        def retest() -> None:
            outcomes.append(truth(test()))
            again.set(outcomes[-1])

        def iteration() -> None:
            outcomes.clear()
            again.set(False)
            self._iteration(body)
            if loop.broken.get() is False:
                retest()
            elif loop.broken.get() is not True:
                branch = Branch(loop.broken.get(), [lambda: None, retest], with_hidden([again]), [test])
                branch.join_all()

        traced = self._traced_body(0, iteration, variables, [test, *body])
        jumps = self._export_jumps(traced)
        self._import_jumps(traced, jumps, traced.as_repeated(traced.output(again.get(), _FLAG, first)))
        if first is True and all(outcome is True for outcome in outcomes):
            # Only a jump ends such a loop.
            for flag in [loop.broken] if loop.has_break else self._flags():
                flag.set(True)

    def _export_jumps(self, traced: LoopBody) -> dict[Variable, int]:
        """A jump ends the loop, so the last iteration's flags and result are the loop's own."""
        if not isinstance(self._result.get(), Unassigned) and not traced.export(self._result):
            raise self._unreturnable()
        return {flag: traced.output(flag.get(), _FLAG) for flag in self._flags()[1:] if flag.get() is not False}

    def _import_jumps(self, traced: LoopBody, jumps: dict[Variable, int], results: Sequence[Value]) -> None:
        traced.finish(results)
        flags = {position: Tile(results[position]) for position in jumps.values()}
        for flag, position in jumps.items():
            flag.set(flags[position])
        self._skipping.set(self._loops[-1].broken.get())
