"""Refusing in-place changes to Python objects inside a run-time loop or branch.

Such a change would happen once, while tracing, and not each time that the body runs.
"""

from __future__ import annotations

import array
import contextvars
import dis
import enum
import functools
import gc
import io
import itertools
import logging
import operator
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np

from tiledsl.diagnostics import Code, Error
from tiledsl.frontend.context import Variable, fail
from tiledsl.frontend.guards import held_by, is_kernel, is_own, special_methods
from tiledsl.frontend.locations import is_library
from tiledsl.frontend.purity import CACHED_FUNCTION
from tiledsl.frontend.pytrees import same_leaf
from tiledsl.frontend.source import closure_of, nested_code
from tiledsl.frontend.tiles import Symbol
from tiledsl.frontend.watching import WATCH
from tiledsl.ir.dtypes import DType

_WEAK = (weakref.WeakSet, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
"""These change whenever garbage is collected."""
_OUTPUT = (logging.Logger, io.IOBase)
_INERT = (Symbol, int, float, str, bytes, type(None), DType, CodeType, enum.Enum, *_WEAK, *_OUTPUT)
_HOLDERS = (Iterator, BuiltinFunctionType, MethodWrapperType, functools.partial, property, staticmethod, classmethod)
"""These show what they hold, such as a `map`'s source or a method's list, only to the garbage collector."""


@contextmanager
def forbid_mutation(
    functions: Iterable[Callable[..., object]], tracked: Iterable[Variable], advanced: list[Error] | None = None
) -> Iterator[None]:
    """Refuse changes to whatever `functions` can reach, other than the assignment of `tracked` variables.

    If `advanced` is given, the error for using an iterator or a random generator is added to it, and not raised.
    """
    snapshot, watch = _Snapshot(functions, tracked), WATCH.get()
    start = len(watch.advanced) if watch else 0
    try:
        yield
    except Exception as fault:
        if watch and not isinstance(fault, Error):
            message = f"a {type(fault).__name__} that is raised in a run-time loop or branch is caught outside it"
            watch.refuse(message, "an exception cannot depend on a run-time value; use `if`", anywhere=True)
        raise
    for name, read, before in snapshot.watched:
        after = read()
        if len(after) != len(before) or not all(map(same_leaf, before, after)):
            raise _changed(name)
    for thing in watch.advanced[start:] if watch else ():
        if id(thing) in snapshot.names:
            if advanced is None:
                raise _changed(snapshot.names[id(thing)][0])
            advanced.append(_changed(snapshot.names[id(thing)][0]))


def _changed(name: str) -> Error:
    message = f"`{name}` is changed in place inside a run-time loop or branch"
    return fail(Code.MUTATION, message, f"assign a new value to `{name}`, or loop with `tile.unroll`")


class _Snapshot:
    def __init__(self, functions: Iterable[Callable[..., object]], tracked: Iterable[Variable]) -> None:
        self.watched: list[tuple[str, Callable[[], list[Any]], list[Any]]] = []
        self.names: dict[int, tuple[str, object]] = {}
        """Each object that was reached, by its id, with the name that led to it."""
        self._rebindable = {id(variable.cell) for variable in tracked}
        self._pending: list[tuple[str, Any]] = [("", function) for function in functions]
        self._attributes: set[str] = set()
        self._owners: list[tuple[str, type | ModuleType, set[str]]] = []
        while self._pending:
            while self._pending:
                name, thing = self._pending.pop()
                if id(thing) not in self.names:
                    self.names[id(thing)] = name, thing
                    self._visit(name, thing)
            for name, owner, done in self._owners:
                for key in sorted((special_methods(owner) | self._attributes) - done):
                    done.add(key)
                    self._watch(f"{name}.{key}", functools.partial(_bound, vars(owner), key))

    def _watch(self, name: str, read: Callable[[], list[Any]], fixed: bool = True) -> None:
        contents = read()
        if fixed:
            self.watched.append((name, read, contents))
        self._pending += [(name, item) for item in contents if not isinstance(item, _INERT)]

    def _visit(self, name: str, thing: Any) -> None:
        if isinstance(thing, type | ModuleType):
            if is_own(thing):
                self._owners.append((name, thing, set()))
                self._pending += [(name, base) for base in getattr(thing, "__bases__", ())]
        elif isinstance(thing, MethodType):
            self._pending += [(name, thing.__self__), (name, thing.__func__)]
        elif (
            isinstance(thing, CACHED_FUNCTION)
            or is_kernel(thing)
            or (isinstance(thing, FunctionType) and is_library(thing.__code__.co_filename))
        ):
            self._pending.append((name, getattr(thing, "__wrapped__", None)))
        elif isinstance(thing, FunctionType):
            self._visit_function(name, thing)
        else:
            self._watch(name, functools.partial(_contents, thing), fixed=not isinstance(thing, tuple))
            self._pending.append((name, type(thing)))

    def _visit_function(self, name: str, function: FunctionType) -> None:
        for free, cell in closure_of(function).items():
            if free.isidentifier():
                self._watch(free, functools.partial(_held, cell), fixed=id(cell) not in self._rebindable)
        used, attributes = _names(function.__code__)
        self._attributes |= attributes
        for key in used:
            self._watch(key, functools.partial(_bound, function.__globals__, key))
        if name:
            self._watch(name, functools.partial(_contents, vars(function)))
            self._pending += [(name, function.__defaults__), (name, function.__kwdefaults__)]


@functools.lru_cache(maxsize=4096)
def _names(code: CodeType) -> tuple[list[str], set[str]]:
    """The globals that it uses, and what may be the names of attributes."""
    steps = [step for inner in nested_code(code) for step in dis.get_instructions(inner)]
    words = {step.argval for step in steps if isinstance(step.argval, str) and step.opname.endswith(("ATTR", "CONST"))}
    words.update(step.argval for step in steps if step.opname == "LOAD_METHOD")
    used = sorted({step.argval for step in steps if step.opname.endswith(("_GLOBAL", "_NAME"))})
    return used, {word for word in words if word.isidentifier() and word[:2] != "__"}


def _held(cell: CellType) -> list[Any]:
    return [held_by(cell)]


def _bound(namespace: Any, name: str) -> list[Any]:
    return [namespace.get(name)]


def _contents(thing: Any) -> list[Any]:
    kind = type(thing)
    # Filling a cached property changes nothing that could be seen.
    own = [
        value
        for name, value in getattr(thing, "__dict__", {}).items()
        if not isinstance(getattr(kind, name, None), functools.cached_property)
    ]
    if isinstance(thing, list | tuple | set | deque | bytearray):
        return [*thing, *own]
    if isinstance(thing, dict):
        return [*thing, *thing.values(), *own]
    if isinstance(thing, np.ndarray | array.array | memoryview):
        return [thing.tobytes()]
    if isinstance(thing, contextvars.ContextVar):
        return [thing.get(None)]
    if isinstance(thing, GeneratorType):
        frame = thing.gi_frame
        return [frame.f_lasti, *frame.f_locals.values()] if frame else []
    if isinstance(thing, itertools.count):
        return [repr(thing)]
    if isinstance(thing, Iterator):
        own.append(operator.length_hint(thing))
    if hasattr(kind, "_version"):
        own.append(getattr(thing, "_version", None))  # A tensor counts the changes that are made to it.
    if isinstance(thing, _HOLDERS):
        own += [part for part in gc.get_referents(thing) if not isinstance(part, ModuleType)]
    slots = (slot for base in kind.__mro__ if "__slots__" in vars(base) for slot in vars(base).values())
    return [*own, *(getattr(thing, slot.__name__, None) for slot in slots if isinstance(slot, MemberDescriptorType))]
