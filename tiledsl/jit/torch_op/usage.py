"""How a kernel's source uses each parameter: as an array or a number, and whether it is written.

torch wants an operation's schema before any call, but tracing needs the types of the arguments. Without them, this
reading of the source stands in for the IR. It follows assignments, views and helpers, and takes every branch. It can
be misled, so whoever relies on it compares it with the IR of each real call.
"""

from __future__ import annotations

import ast
import inspect
from collections import defaultdict
from collections.abc import Iterable
from enum import Flag, auto
from types import FunctionType
from typing import Any

from tiledsl.diagnostics import Error
from tiledsl.frontend import library
from tiledsl.frontend.locations import is_library
from tiledsl.frontend.source import definition_of


class Usage(Flag):
    ARRAY = auto()
    WRITTEN = auto()
    TUPLE = auto()
    OPTIONAL = auto()


_STORED = Usage.ARRAY | Usage.WRITTEN
_VIEWS = ("at", "T", "mT", "window", "reshape", "view", "transpose")
_ARRAY_ATTRIBUTES = ("at", "shape", "ndim", "window")
_ITERATORS = ("zip", "enumerate", "reversed", "tuple", "list")


def parameter_usage(function: FunctionType, callers: tuple[FunctionType, ...] = ()) -> dict[str, Usage]:
    reading = _Reading(function, (*callers, function))
    return {name: reading.found[name] for name in inspect.signature(function).parameters}


class _Reading:
    def __init__(self, function: FunctionType, callers: tuple[FunctionType, ...]) -> None:
        parameters = inspect.signature(function).parameters
        self.found: dict[str, Usage] = defaultdict(lambda: Usage(0))
        self._callers, self._nodes = callers, list(ast.walk(definition_of(function)))
        self._aliases = defaultdict(set, {name: {name} for name in parameters})
        """The parameters that each variable may be, be a view of, or be an element of."""
        self._inner = {node.name: node for node in self._nodes if isinstance(node, ast.FunctionDef)}
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        self._scope = function.__globals__ | {name: parameter.default for name, parameter in parameters.items()}
        self._scope |= {name: cell.cell_contents for name, cell in cells if cell != type(cell)()}
        known = -1
        while known != (known := sum(map(len, self._aliases.values()))):
            for node in self._nodes:
                self._follow(node)
        for node in self._nodes:
            self._note(node)

    def _roots(self, node: ast.AST) -> set[str]:
        match node:
            case ast.Name(name):
                return set(self._aliases[name])
            case ast.Attribute(inner, name) | ast.Call(ast.Attribute(inner, name)) if name in _VIEWS:
                return self._roots(inner)
            case ast.Subscript(ast.Attribute(inner, "at")) | ast.Starred(inner):
                return self._roots(inner)
            case ast.IfExp(_, first, second):
                return self._roots(first) | self._roots(second)
            case ast.Tuple(items) | ast.List(items):
                return set().union(*map(self._roots, items))
        return set()

    def _mark(self, node: ast.AST, usage: Usage) -> None:
        for name in self._roots(node):
            self.found[name] |= usage

    def _follow(self, node: ast.AST) -> None:
        match node:
            case ast.Assign(targets, value):
                for target in targets:
                    self._assign(target, value)
            case ast.NamedExpr(target, value) | ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, value)
            case ast.For(target, values) | ast.comprehension(target, values):
                self._iterate(target, values)
            case ast.Call(ast.Name(name), arguments) if name in self._inner:
                for parameter, value in zip(self._inner[name].args.args, arguments, strict=False):
                    self._assign(ast.Name(parameter.arg), value)

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        match target, value:
            case ast.Name(name), _:
                self._aliases[name] |= self._roots(value)
            case ast.Tuple(targets), ast.Tuple(values) if len(targets) == len(values):
                for pair in zip(targets, values, strict=True):
                    self._assign(*pair)
            case ast.Tuple(targets), _:
                for each in targets:
                    self._iterate(each, value)

    def _iterate(self, target: ast.expr, values: ast.expr) -> None:
        match target, values:
            case ast.Tuple(targets), ast.Call(ast.Name("zip" | "enumerate" as how), arguments):
                for pair in zip(targets[how == "enumerate" :], arguments, strict=False):
                    self._iterate(*pair)
            case _, ast.Call(ast.Name(how), [first, *_]) if how in _ITERATORS:
                self._iterate(target, first)
            case _, ast.Tuple(items) | ast.List(items):
                for item in items:
                    self._assign(target, item)
            case _:
                if isinstance(values, ast.Name) and values.id in self._aliases[values.id]:
                    self.found[values.id] |= Usage.TUPLE
                for name in (part.id for part in ast.walk(target) if isinstance(part, ast.Name)):
                    self._aliases[name] |= self._roots(values)

    def _note(self, node: ast.AST) -> None:
        match node:
            case ast.Subscript(ast.Subscript(inner), _, ast.Store()):
                self._mark(inner, _STORED | Usage.TUPLE)
            case ast.Subscript(inner, _, context):
                self._mark(inner, _STORED if isinstance(context, ast.Store) else Usage.ARRAY)
            case ast.Attribute(inner, name) if name in _ARRAY_ATTRIBUTES:
                self._mark(inner, Usage.ARRAY)
            case ast.Compare(inner, [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
                self._mark(inner, Usage.OPTIONAL)
            case ast.Call(callee, arguments, keywords):
                self._note_call(self._resolve(callee), arguments, keywords)

    def _resolve(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            return getattr(self._resolve(node.value), node.attr, None)
        return self._scope.get(node.id) if isinstance(node, ast.Name) else None

    def _note_call(self, callee: Any, arguments: list[ast.expr], keywords: Iterable[ast.keyword]) -> None:
        if not isinstance(callee, FunctionType):
            return
        name = callee.__name__
        if getattr(library, name, None) is callee:
            if name in ("load", "gather") and arguments:
                self._mark(arguments[0], Usage.ARRAY)
            elif (name in ("store", "scatter") or name.startswith("atomic_")) and arguments:
                self._mark(arguments[0], _STORED)
            elif name == "copy_async" and len(arguments) > 1:
                # With three arguments, one array is followed by its index, and it may be the source or the target.
                self._mark(arguments[0], Usage.ARRAY)
                if len(arguments) == 2 or not self._roots(arguments[0]):
                    self._mark(arguments[1], _STORED)
            return
        helper = inspect.unwrap(callee)
        if not isinstance(helper, FunctionType) or helper in self._callers or is_library(helper.__code__.co_filename):
            return
        try:
            usage = parameter_usage(helper, self._callers)
        except Error:
            return
        for parameter, value in [*zip(usage, arguments, strict=False), *((k.arg, k.value) for k in keywords)]:
            wanted = usage.get(parameter or "", Usage(0))
            self._mark(value, wanted if isinstance(value, ast.Name) else wanted & _STORED)
