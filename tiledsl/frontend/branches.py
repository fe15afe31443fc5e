"""Run-time branches: trace both arms, and merge the variables in which they differ, as SSA phi nodes do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tiledsl.diagnostics import Code
from tiledsl.frontend.arrays import PICK_HELP, Array
from tiledsl.frontend.carrying import Form, common_form, escaping_forms, label
from tiledsl.frontend.context import Scope, Unassigned, Variable, current, emit, is_scalar_arithmetic, unreadable
from tiledsl.frontend.mutation import forbid_mutation
from tiledsl.frontend.operands import describe
from tiledsl.frontend.pytrees import leaves, same_leaf, same_structure, with_leaves
from tiledsl.frontend.tiles import Symbol, Tile
from tiledsl.ir.nodes import Value
from tiledsl.ir.types import BOOL

_NOTHING: Any = object()


def truth(thing: object) -> bool | Tile:
    """A Python bool if tracing can decide the condition, and otherwise a bool scalar."""
    if not isinstance(thing, Tile):
        return bool(thing)
    condition = thing if thing.ir.type == BOOL else thing.truth()
    known = current().known(condition.ir)
    return condition if known is None else bool(known)


@dataclass(eq=False)
class _Joined:
    """One result of the branch. A path on which it will not be read has `_NOTHING` for its leaf."""

    form: Form
    leaves: tuple[Any, Any]
    result: Symbol | None = None


class Branch:
    """Traces two arms. Then `join` says how each variable is to be merged, and `finish` emits the branch."""

    def __init__(
        self,
        condition: Tile,
        arms: Sequence[Callable[[], object]],
        variables: Sequence[Variable],
        code: Sequence[Callable[..., object]],
    ) -> None:
        self._condition = condition.ir
        self._scopes = [Scope("branch", condition=(condition.ir, outcome)) for outcome in (True, False)]
        self._joined: dict[tuple[int, int, Form], _Joined] = {}
        self._plans: list[tuple[Variable, Any, list[Any]]] = []
        self.outcomes: dict[Variable, list[Any]] = {variable: [] for variable in variables}
        """What each variable holds at the end of each arm."""
        before = [variable.get() for variable in variables]
        with forbid_mutation(code, variables):
            for scope, arm in zip(self._scopes, arms, strict=True):
                with current().inside(scope):
                    arm()
                for variable, value in zip(variables, before, strict=True):
                    self.outcomes[variable].append(variable.get())
                    variable.set(value)

    def join(self, variable: Variable, promote: bool = False) -> bool:
        """Merge what the two arms leave in a variable, if their structures and types are compatible."""
        a, b = self.outcomes[variable]
        if a is b:
            variable.set(a)
            return True
        if isinstance(a, Unassigned) or isinstance(b, Unassigned) or not same_structure(a, b):
            return False
        pairs = list(zip(leaves(a), leaves(b), strict=True))
        forms: list[Any] = [_NOTHING if same_leaf(x, y) else common_form(x, y, promote) for x, y in pairs]
        if None in forms:
            return False
        merged = [
            x if form is _NOTHING else self._result(form, x, y) for form, (x, y) in zip(forms, pairs, strict=True)
        ]
        self._plans.append((variable, a, merged))
        return True

    def join_all(self) -> None:
        """Join every variable, unbind those that cannot be joined, and finish."""
        for variable in self.outcomes:
            if not self.join(variable):
                variable.set(self.conflict(variable, f"`{variable.name}`"))
        self.finish()

    def keep(self, variable: Variable, arm: int) -> bool:
        """Take a variable from one arm alone, because nothing reads it after the other."""
        tree = self.outcomes[variable][arm]
        if (forms := escaping_forms(tree)) is None:
            return False
        merged = []
        for form, leaf in zip(forms, leaves(tree), strict=True):
            merged.append(self._result(form, *((_NOTHING, leaf) if arm else (leaf, _NOTHING))) if form else leaf)
        self._plans.append((variable, tree, merged))
        return True

    def conflict(self, variable: Variable, subject: str) -> Unassigned:
        """Why a variable could not be joined."""
        a, b = self.outcomes[variable]
        if absent := [value for value in (a, b) if isinstance(value, Unassigned)]:
            explained = [value for value in absent if value.reason]
            if explained or len(absent) == 2:
                return (explained or absent)[0]
            message = f"{subject} may be unassigned: only one side of a run-time branch assigns it"
            return unreadable(Code.UNASSIGNED, message, "give it a value before the branch")
        if same_structure(a, b):
            a, b = next(p for p in zip(leaves(a), leaves(b), strict=True) if not (same_leaf(*p) or common_form(*p)))
        message = f"{subject} is {describe(a)} on one side of a run-time branch, and {describe(b)} on the other"
        if isinstance(a, Array) and isinstance(b, Array):
            return unreadable(Code.CARRIED_TYPE, message, PICK_HELP)
        return unreadable(Code.CARRIED_TYPE, message, "only numbers and tiles can differ, and their types must match")

    def _result(self, form: Form, a: object, b: object) -> _Joined:
        return self._joined.setdefault((id(a), id(b), form), _Joined(form, (a, b)))

    def finish(self) -> None:
        trace, joined = current(), list(self._joined.values())
        for arm, scope in enumerate(self._scopes):
            with trace.inside(scope) as block:
                pairs = ((entry.form, entry.leaves[arm]) for entry in joined)
                block.yields = [form.placeholder() if x is _NOTHING else form.value_of(x) for form, x in pairs]
        then, otherwise = blocks = [scope.block for scope in self._scopes]
        results: list[Value]
        simple = all(is_scalar_arithmetic(op.name, op.operands, op.attrs) for block in blocks for op in block.ops)
        if simple and all(value.is_scalar for value in then.yields):
            # If-conversion keeps a condition on sizes a launch-time value, and lets one on indices be analysed.
            for scope in self._scopes:
                trace.inline(scope)
            results = [self._select(a, b) for a, b in zip(then.yields, otherwise.yields, strict=True)]
        else:
            op = trace.op("if", [self._condition], {}, blocks)
            results = [
                self._select(a, b) if a.type == BOOL and trace.sees(a) and trace.sees(b) else result
                for a, b, result in zip(then.yields, otherwise.yields, op.results, strict=True)
            ]
        for entry, result in zip(joined, results, strict=True):
            entry.result = entry.form.wrap(result)
        for variable, tree, merged in self._plans:
            variable.set(with_leaves(tree, [x.result if isinstance(x, _Joined) else x for x in merged]))
            label(variable)

    def _select(self, a: Value, b: Value) -> Value:
        condition = self._condition
        if a.type != BOOL or (a.constant is None and b.constant is None):
            return emit("where", condition, a, b)
        if b.constant is False:
            return condition if a.constant else emit("and", condition, a)
        if a.constant is True:
            return emit("or", condition, b)
        inverse = emit("not", condition)
        if a.constant is False:
            return inverse if b.constant else emit("and", inverse, b)
        return emit("or", inverse, a)
