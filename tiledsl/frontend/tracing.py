"""Running a kernel's function on symbolic arguments."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

import tiledsl.frontend.cleanup as cleanup
import tiledsl.frontend.hooks as hooks
from tiledsl.diagnostics import Code, Diagnostic, Error, Location, Related, error
from tiledsl.frontend.arguments import ArrayArgument, ScalarArgument, element_name
from tiledsl.frontend.arrays import Array
from tiledsl.frontend.checks import failure, readable
from tiledsl.frontend.collectives import check_tuples, insert_barriers
from tiledsl.frontend.context import ACTIVE, Trace, constant
from tiledsl.frontend.guards import Guards
from tiledsl.frontend.hints import help_for
from tiledsl.frontend.locations import Locator, is_library, location_of
from tiledsl.frontend.rewrite import rewritten
from tiledsl.frontend.source import remember_source
from tiledsl.frontend.stacks import expand_stacks
from tiledsl.frontend.tiles import Tile
from tiledsl.frontend.watching import followed
from tiledsl.ir.dtypes import float64, int64
from tiledsl.ir.nodes import Block, KernelIR, Value
from tiledsl.ir.text import print_kernel
from tiledsl.ir.types import INDEX, TileType


@dataclass(frozen=True)
class Traced:
    kernel: KernelIR
    """Sizes that tracing needed as numbers are literals in the types of its parameters."""
    guards: Guards


def trace(function: Callable[..., Any], arguments: Mapping[str, object], name: str | None = None) -> Traced:
    """Trace a kernel. Each argument is an `ArrayArgument`, a `ScalarArgument`, a tuple of those, or a constant."""
    function = inspect.unwrap(
        function, stop=lambda f: not (isinstance(f, FunctionType) and is_library(f.__code__.co_filename))
    )
    if not isinstance(function, FunctionType):
        raise error(Code.ARGUMENTS, f"a kernel must be a function, found {type(function).__name__}")
    constants = [value for value in arguments.values() if not _is_symbolic(value)]
    remember_source(function)
    run, location = functools.partial(_run, function, arguments, name), location_of(function.__code__)
    return Traced(*followed(run, [function, *constants], hooks, print_kernel, location))


def _run(function: FunctionType, arguments: Mapping[str, object], name: str | None) -> KernelIR:
    location = location_of(function.__code__)
    state = Trace(Locator(sys._getframe(), location))
    kernel = KernelIR(name or re.sub(r"\W", "", function.__name__), [], state.sizes, Block(), location=location)
    parameters, token = _Parameters(state, kernel), ACTIVE.set(state)
    try:
        call = _call(function, {key: parameters.symbol(key, given) for key, given in arguments.items()})
        rewritten(function)(*call.args, **call.kwargs)
        if not any(op.name in ("grid", "role") for op in state.scope.block.walk()):
            state.op("grid", [constant(0, int64)], {}, [Block([Value(INDEX)])])
    except Exception as fault:
        found = _failed_requirement(state) or as_error(state, fault, location)
        raise found from (None if isinstance(fault, Error | NameError | RecursionError) else fault)
    finally:
        ACTIVE.reset(token)
    kernel.body.ops = state.prologue.block.ops + state.scope.block.ops
    cleanup.fix_sizes(kernel, state.fixed_sizes)
    expand_stacks(kernel)
    insert_barriers(kernel)
    cleanup.eliminate_dead_code(kernel)
    check_tuples(kernel, call.arguments)
    cleanup.widen_parameters(kernel, parameters.doubles)
    cleanup.name_pipelines(kernel)
    if state.traversal:
        cleanup.set_traversal(kernel, *state.traversal)
    return kernel


def _is_symbolic(argument: object) -> bool:
    return isinstance(argument, ArrayArgument | ScalarArgument) or (
        isinstance(argument, tuple) and any(map(_is_symbolic, argument))
    )


def _call(function: FunctionType, symbols: dict[str, Any]) -> inspect.BoundArguments:
    signature = inspect.signature(function)
    if missing := [name for name in signature.parameters if name not in symbols]:
        raise error(Code.ARGUMENTS, f"the argument `{missing[0]}` is missing", location_of(function.__code__))
    call = signature.bind_partial()
    call.arguments.update((name, symbols[name]) for name in signature.parameters)
    return call


class _Parameters:
    """Adds the kernel's parameters and sizes."""

    def __init__(self, state: Trace, kernel: KernelIR) -> None:
        self._state, self._kernel = state, kernel
        self.doubles: dict[Value, Value] = {}

    def symbol(self, name: str, argument: object) -> object:
        if isinstance(argument, tuple) and _is_symbolic(argument):
            parts = [self.symbol(element_name(name, at), part) for at, part in enumerate(argument)]
            return getattr(argument, "_make", tuple)(parts)
        if not isinstance(argument, ArrayArgument | ScalarArgument):
            return argument
        if any(param.name == name for param in self._kernel.params):
            message = f"`{name}` names both a parameter and an element of a tuple"
            raise error(Code.ARGUMENTS, message, self._kernel.location, "rename the parameter")
        value = Value(argument.type if isinstance(argument, ArrayArgument) else TileType(argument.dtype), name)
        self._kernel.params.append(self._state.parameter(value))
        if isinstance(argument, ScalarArgument):
            if argument.double:
                self.doubles[value] = self._state.parameter(Value(TileType(float64), name))
            return Tile(value, double=self.doubles.get(value))
        return Array(value, [self._size(argument, axis) for axis in range(argument.type.rank)])

    def _size(self, argument: ArrayArgument, axis: int) -> Value:
        size, state = argument.type.shape[axis], self._state
        if not isinstance(size, str):
            assert size is not None
            return constant(size, int64)
        if size not in state.sizes:
            state.sizes[size] = state.parameter(Value(INDEX, size))
        if argument.sizes is not None:
            state.actual_sizes[state.sizes[size]] = argument.sizes[axis]
        return state.sizes[size]


def _failed_requirement(state: Trace) -> Error | None:
    """An earlier assert that this call's arrays fail. It is the likely cause of an error, so it is reported instead."""
    for op in state.prologue.block.ops:
        if op.name == "require" and state.in_this_call(op.operands[0]) is False:
            return error(Code.ASSERTION, failure(op.attrs["message"]), op.location)
    return None


def as_error(state: Trace, fault: Exception, definition: Location) -> Error:
    location = state.locator.raised_at(fault.__traceback__) or definition
    if isinstance(fault, Error):
        return Error(
            replace(found, message=readable(found.message), location=found.location or location)
            for found in fault.diagnostics
        )
    if isinstance(fault, RecursionError):
        message = "calls or blocks are nested deeper than Python's recursion limit"
        help = "recursion is unrolled while tracing, so a constant must end it"
        calls = [location]
        while caller := calls[-1].caller:
            calls.append(caller)
        lines = [each.line for each in calls]  # The limit may have struck anywhere in a cycle of calls.
        return error(Code.LIMIT, message, max(calls, key=lambda each: lines.count(each.line)), help)
    if isinstance(fault, NameError) and (quoted := re.search(r"'(\w+)'", str(fault))):
        return Error([_unreadable(state, quoted[1], "variable" in str(fault), location)])
    if isinstance(fault, AssertionError):
        return error(Code.ASSERTION, failure(readable(str(fault))).removesuffix(": "), location)
    # Rewriting nests functions in others, whose names would mean nothing to the user.
    message = re.sub(r"<enclosing>\.(<\w+>\.)+", "", f"{type(fault).__name__}: {fault}")
    return error(Code.PYTHON_EXCEPTION, readable(message), location, help_for(fault))


def _unreadable(state: Trace, name: str, is_local: bool, read: Location) -> Diagnostic:
    if not is_local:
        return Diagnostic(Code.UNKNOWN_NAME, f"`{name}` is not defined", read)
    reason = state.unassigned.get(name)
    if reason is None:
        return Diagnostic(Code.UNASSIGNED, f"`{name}` is read before it is assigned", read)
    if reason.location is None:
        return replace(reason, location=read)
    if reason.code == Code.UNASSIGNED:
        return replace(reason, location=read, related=(Related(reason.location, "it may be left unassigned here"),))
    return replace(reason, related=(Related(read, f"`{name}` is read here"),))
