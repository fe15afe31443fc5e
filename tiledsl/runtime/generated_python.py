"""Generating Python functions for the warm path, which run several times faster than general code would."""

from __future__ import annotations

import builtins
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any


@functools.lru_cache(maxsize=1024)
def _code(text: str) -> CodeType:
    return next(code for code in compile(text, "<launch>", "exec").co_consts if isinstance(code, CodeType))


def function_from(header: str, lines: Iterable[str], scope: dict[str, Any]) -> Callable[..., Any]:
    """A function whose globals are `scope`. Keep values there and out of the text, which is compiled only once."""
    scope.update(__name__=__name__, __builtins__=builtins)  # C code that warns or imports looks for these.
    # Python adapts code to the globals that it runs with, so each function gets a copy of its own.
    return FunctionType(_code("\n    ".join([f"def {header}:", *lines])).replace(), scope)


def tuple_of(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


class FunctionWriter:
    """Collects the body of a function. `refuse` adds a guard, on which the function returns None."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._scope: dict[str, Any] = {}
        self._numbers = itertools.count()
        self._kept: list[str] = []
        self._unpacked: dict[tuple[str, ...], str] = {}

    def constant(self, value: object) -> str:
        name = f"k{len(self._scope)}"
        self._scope[name] = value
        return name

    def known(self, expressions: Mapping[str, str]) -> dict[str, Any] | None:
        """Their values, if all are constants."""
        are_constant = all(each in self._scope and each not in self._kept for each in expressions.values())
        return {key: self._scope[each] for key, each in expressions.items()} if are_constant else None

    def variable(self) -> str:
        """A global that keeps its value from call to call, and is None at first."""
        self._kept.append(name := self.constant(None))
        return name

    @contextlib.contextmanager
    def captured(self) -> Iterator[list[str]]:
        """Takes the lines that are written within, to be placed elsewhere."""
        outer, self.lines = self.lines, []
        yield self.lines
        self.lines = outer

    def local(self) -> str:
        return f"v{next(self._numbers)}"

    def assign(self, expression: str) -> str:
        name = self.local()
        self.lines.append(f"{name} = {expression}")
        return name

    def unpack(self, sequence: str, count: int) -> list[str]:
        """A sequence of another length is refused."""
        names = [self.local() for _ in range(count)]
        self.lines += [f"try: {tuple_of(names)} = {sequence}", "except ValueError: return"]
        self._unpacked[tuple(names)] = sequence
        return names

    def call(self, function: object, variables: Iterable[str]) -> str:
        """If the variables are all of a tuple, it is passed on whole, which saves building another."""
        names = tuple(variables)
        return self.constant(function) + (f"(*{self._unpacked[names]})" if names in self._unpacked else tuple_of(names))

    def refuse(self, condition: str) -> None:
        self.lines.append(f"if {condition}: return")

    def function(self, header: str) -> Callable[..., Any]:
        return function_from(header, [*(f"global {name}" for name in self._kept), *self.lines], self._scope)
