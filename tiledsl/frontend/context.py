"""The trace in progress: the IR so far, the open regions, what is known about the sizes, and Python's variables.

A scalar that depends only on arguments and sizes is a *launch-time* value. Such values are made once, in a prologue at
the top of the kernel, wherever the source computes them. So the grid's counts and every `require` can be evaluated by
the launcher, and any of them can become a constant by fixing the sizes that it depends on.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CellType
from typing import Any, Literal, TypeVar, cast

from tiledsl import semantics
from tiledsl.diagnostics import Code, Diagnostic, Error, Location, error
from tiledsl.frontend.locations import Locator, here
from tiledsl.ir.builder import Builder
from tiledsl.ir.dtypes import DType
from tiledsl.ir.limits import MAX_NESTING, MAX_OPERATIONS
from tiledsl.ir.nodes import Block, Number, Op, Traversal, Value
from tiledsl.ir.table import OPERATIONS, is_elementwise

MAX_UNROLLED_ITERATIONS = 2 * MAX_OPERATIONS
MAX_ATTEMPTED_OPERATIONS = 4 * MAX_OPERATIONS
"""This also counts operations that CSE merged, and those of a loop body that was traced again."""

F = TypeVar("F", bound=Callable[..., Any])
Kind = Literal["kernel", "role", "grid", "loop", "branch", "combiner"]


@dataclass(eq=False)
class Scope:
    """A block that is being traced, or has been. Its values can be used only while it is open."""

    kind: Kind
    block: Block = field(default_factory=Block)
    condition: tuple[Value, bool] | None = None
    """For an arm of a branch: the condition, and the outcome that selects this arm. A loop around grids has one too."""
    open: bool = False


def is_scalar_arithmetic(name: str, operands: Sequence[Value], attrs: Mapping[str, Any]) -> bool:
    """Whether the launcher could compute an operation. None of these can fail, so they may also be speculated."""
    declaration = OPERATIONS[name]
    return (
        declaration.name in is_elementwise
        and all(operand.is_scalar for operand in operands)
        and all(a.name == "dtype" or attrs.get(a.name, a.default) == a.default for a in declaration.attributes)
    )


class Trace:
    def __init__(self, locator: Locator) -> None:
        self.locator = locator
        self.prologue = Scope("kernel", open=True)
        self.scopes = [Scope("kernel", open=True)]
        self.calls: list[list[Variable]] = []
        """For each rewritten function that is running, the variables that it contributes to `with_hidden`."""
        self.sizes: dict[str, Value] = {}
        self.actual_sizes: dict[Value, int] = {}
        """The sizes of the real arrays of the call that caused this trace."""
        self.fixed_sizes: dict[Value, int] = {}
        """Those among them that the kernel is specialized on."""
        self.unassigned: dict[str, Diagnostic | None] = {}
        """Why each variable that tracing has unbound cannot be read."""
        self.formatted: list[Value] = []
        """The values that have been put into strings, on their way to `print`."""
        self.padded: dict[Value, Mapping[int, Sequence[Value]]] = {}
        """For each index tile, the partial spans that pad it. It is the memo of `padding.py`."""
        self.traversal: tuple[Traversal, Location | None] | None = None
        self.entered = 0
        """How many scopes were open when the innermost called kernel began."""
        self.operations = 0
        self._homes: dict[Value, Scope] = {}
        self._inputs: dict[Value, frozenset[Value]] = {}
        self._made: dict[tuple[object, ...], Op] = {}
        self._numbers: dict[Value, Any] = {}
        self._attempts = 0
        self._iterations = 0

    # Regions

    @property
    def scope(self) -> Scope:
        return self.scopes[-1]

    def within(self, *kinds: Kind) -> bool:
        return any(scope.kind in kinds for scope in self.scopes)

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[Block]:
        if len(self.scopes) > MAX_NESTING:
            raise fail(Code.LIMIT, f"run-time loops and branches are nested more than {MAX_NESTING} deep, the limit")
        self.scopes.append(scope)
        scope.open = True
        try:
            yield scope.block
        finally:
            self.scopes.pop().open = False

    def argument(self, value: Value) -> Value:
        """Add an argument to the innermost block."""
        self.scope.block.args.append(value)
        self._homes[value] = self.scope
        return value

    def parameter(self, value: Value) -> Value:
        """Register a parameter or a size of the kernel as a launch-time value."""
        self._homes[value] = self.prologue
        self._inputs[value] = frozenset({value})
        return value

    def inline(self, scope: Scope) -> None:
        """Move the operations of a closed scope into the innermost one."""
        self.scope.block.ops += scope.block.ops
        self._homes.update((result, self.scope) for op in scope.block.ops for result in op.results)

    def sees(self, value: Value) -> bool:
        return value in self._homes and self._homes[value].open

    def check_visible(self, value: Value) -> Value:
        if not self.sees(value):
            subject = f"`{value.name}`" if value.name else "a value"
            place = self._homes[value].kind if value in self._homes else "kernel"
            help = "pass values between roles through a pipeline" if place == "role" else "pass it out in a variable"
            raise fail(Code.STRUCTURE, f"{subject} is used outside the {place} that made it", help)
        return value

    def count_iteration(self) -> None:
        self._iterations += 1
        if self._iterations > MAX_UNROLLED_ITERATIONS:
            message = f"loops have been unrolled for {MAX_UNROLLED_ITERATIONS} iterations, which is the limit"
            raise fail(Code.LIMIT, message, "a loop whose condition is a Python value is unrolled; does this one end?")

    # Operations

    def op(self, name: str, operands: Sequence[Value], attrs: Mapping[str, Any], regions: Sequence[Block] = ()) -> Op:
        self._attempts += 1
        if self.operations >= MAX_OPERATIONS or self._attempts > MAX_ATTEMPTED_OPERATIONS:
            message = f"the kernel has more than {MAX_OPERATIONS} operations, which is the limit"
            raise fail(Code.LIMIT, message, "loop with `range` or `tile.tiles` instead of unrolling")
        for operand in operands:
            self.check_visible(operand)
        at_launch = all(operand in self._inputs for operand in operands) and (
            name in ("constant", "stride", "require") or is_scalar_arithmetic(name, operands, attrs)
        )
        if not (at_launch or name == "span"):
            return self._append(self.prologue if name == "scratch" else self.scope, name, operands, attrs, regions)
        key = (name, *operands, repr(attrs))
        op = self._made.get(key)
        if op is None or not all(map(self.sees, op.results)):
            op = self._made[key] = self._append(self.prologue if at_launch else self.scope, name, operands, attrs, ())
            if at_launch and op.results:
                self._inputs[op.result] = frozenset().union(*(self._inputs[operand] for operand in operands))
        return op

    def _append(
        self, scope: Scope, name: str, operands: Sequence[Value], attrs: Mapping[str, Any], regions: Sequence[Block]
    ) -> Op:
        self.operations += 1
        op = Builder(scope.block, self.locator.here()).op(name, operands, attrs, regions)
        for result in op.results:
            self._homes[result] = scope
        return op

    # Launch-time values

    def at_launch(self, value: Value) -> bool:
        return value in self._inputs

    def known(self, value: Value) -> Number | None:
        """A scalar's value, if that follows from constants and the sizes that are fixed so far."""
        return self._evaluate(value, self.fixed_sizes)

    def in_this_call(self, value: Value) -> Number | None:
        """A scalar's value for this call's arrays, if it depends on nothing but their sizes."""
        return self._evaluate(value, self.actual_sizes)

    def specialize(self, value: Value, help: str | None = None) -> Number:
        """A scalar's value. The kernel is specialized on the sizes that it depends on, which become constants."""
        inputs = self._inputs.get(self.check_visible(value))
        if inputs is None:
            subject = f"`{value.name}`" if value.name else "this value"
            raise fail(Code.NOT_CONSTANT, f"{subject} is known only at run time, but is needed as a constant", help)
        for source in sorted(inputs - self.actual_sizes.keys(), key=lambda source: source.name or ""):
            if self.sizes.get(source.name or "") is source:
                message = f"the size `{source.name}` is needed as a constant"
                raise fail(Code.NOT_CONSTANT, message, f"write a literal in place of `{source.name}` in the signature")
            message = f"the argument `{source.name}` is known only at run time, but is needed as a constant"
            kind = {"float": "float", "bool": "bool"}.get(source.dtype.kind, "int")
            raise fail(Code.NOT_CONSTANT, message, f"annotate the parameter as `{source.name}: tile.Const[{kind}]`")
        self.fixed_sizes.update((size, self.actual_sizes[size]) for size in inputs)
        number = self.known(value)
        assert number is not None
        return number

    def _evaluate(self, value: Value, sizes: Mapping[Value, int]) -> Number | None:
        if value.constant is not None:
            return value.constant
        if value not in self._inputs or not all(source in sizes for source in self._inputs[value]):
            return None
        numbers, pending = self._numbers, [value]
        while pending:
            top = pending.pop()
            if top in numbers:
                continue
            if top.op is None or top.op.name == "constant":
                numbers[top] = semantics.as_array(top.op.attrs["value"] if top.op else sizes[top], top.dtype)
            elif missing := [operand for operand in top.op.operands if operand not in numbers]:
                pending += [top, *missing]
            else:
                operands = [numbers[operand] for operand in top.op.operands]
                numbers[top] = semantics.evaluate(top.op.name, operands, top.op.attrs, top.dtype)
        number: Number = numbers[value].item()
        return number


ACTIVE: ContextVar[Trace | None] = ContextVar("trace", default=None)


FORMULA: ContextVar[Callable[..., Any] | None] = ContextVar("formula", default=None)
"""While a formula is traced, what takes the calls of `tile.*` functions, with their names."""


def shared_with_formulas(function: F, name: str | None = None) -> F:
    @functools.wraps(function)
    def dispatch(*args: Any, **options: Any) -> Any:
        call = FORMULA.get()
        return call(name or function.__name__, *args, **options) if call else function(*args, **options)

    return cast(F, dispatch)


def current() -> Trace:
    if trace := ACTIVE.get():
        return trace
    help = "call it from a function decorated with `@tile.kernel`"
    raise fail(Code.STRUCTURE, "this works only inside a kernel", help)


def fail(code: Code, message: str, help: str | None = None) -> Error:
    """An error at the line of the kernel that is being traced."""
    trace = ACTIVE.get()
    return error(code, message, trace.locator.here() if trace else here(), help)


def emit(name: str, /, *operands: Value, **attrs: Any) -> Value:
    """Append an operation that has one result, and give that."""
    return current().op(name, operands, attrs).result


def effect(name: str, /, *operands: Value, **attrs: Any) -> None:
    """Append an operation that has no result."""
    current().op(name, operands, attrs)


def constant(number: Number, dtype: DType) -> Value:
    """A scalar that holds `number`, rounded once if `dtype` is a float."""
    if dtype.is_float:
        return emit("constant", value=float(semantics.as_array(number, dtype)), dtype=dtype)
    return emit("constant", value=bool(number) if dtype.kind == "bool" else int(number), dtype=dtype)


# Variables


@dataclass(frozen=True)
class Unassigned:
    """The value of an unbound variable. If tracing unbound it, `reason` is the error for reading it."""

    reason: Diagnostic | None = None


def unreadable(code: Code, message: str, help: str | None = None) -> Unassigned:
    return Unassigned(Diagnostic(code, message, current().locator.here(), help))


class Variable:
    """A Python variable, reached through its cell. The flags that stand for jumps are variables too."""

    __slots__ = ("_absent", "cell", "name")

    def __init__(self, name: str, cell: CellType) -> None:
        self.name = name
        self.cell = cell
        self._absent = Unassigned()

    def get(self) -> Any:
        try:
            return self.cell.cell_contents
        except ValueError:
            return self._absent

    def set(self, value: object) -> None:
        if not isinstance(value, Unassigned):
            self.cell.cell_contents = value
            return
        del self.cell.cell_contents
        self._absent = value
        current().unassigned[self.name] = value.reason


def with_hidden(variables: Iterable[Variable]) -> list[Variable]:
    """`variables`, then those of all functions being traced that a nested function or `:=` may assign."""
    found = {id(variable.cell): variable for group in [variables, *current().calls] for variable in group}
    return list(found.values())
