"""Watching the user's code while it is traced, for what `guards.Search` cannot find by reading it.

For the length of a trace, each plain helper that the kernel can reach runs an instrumented copy of its code. That
covers a helper however it is called: as a property, an operator, a constructor or a library's callback.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

from tiledsl.diagnostics import Code, Error, Location, error
from tiledsl.frontend.context import current
from tiledsl.frontend.guards import Guards, Search, answer, is_ours, is_same
from tiledsl.frontend.instrument import instrumented, is_instrumented
from tiledsl.frontend.source import definition_of, is_remembered

T = TypeVar("T")
PASS_IT = "compute it outside the kernel, and pass it as an argument"


class Watch:
    def __init__(self, roots: Iterable[object], hooks: ModuleType) -> None:
        self.search = Search([(value, ("", None)) for value in roots])
        self.refusal: Error | None = None
        """Raised when the trace ends, so that no `except` in the kernel can swallow it."""
        self.advanced: list[object] = []
        """The iterators and random generators that calls have used, in order."""
        self._hooks = hooks
        self._originals: dict[FunctionType, CodeType] = {}
        self._considered = 0
        self._queries: dict[object, tuple[Callable[[], object], Location | None]] = {}

    def reach(self, *values: object) -> None:
        """Guard more values, and instrument the helpers that they lead to."""
        with watching(None):
            self.search.add(values)
        fresh, self._considered = self.search.functions[self._considered :], len(self.search.functions)
        for function in fresh:
            # A kernel or a `tile.function` is rewritten instead. An installed package may be large, so only those of
            # its functions that are called are instrumented.
            if not (is_remembered(function) or self.search.is_third_party(function.__code__.co_filename)):
                self.instrument(function)

    def instrument(self, function: FunctionType) -> bool:
        """Whether calls of a function can be watched."""
        code = function.__code__
        # Our own `isinstance` calls these two, so hooks within them would recurse.
        if is_ours(function) or is_instrumented(code) or code.co_name in ("__getattribute__", "__class__"):
            return True
        if self.search.is_third_party(code.co_filename) and function not in self.search.functions:
            return False
        if replacement := instrumented(function, code, self._hooks):
            self._originals[function], function.__code__ = code, replacement
        return replacement is not None

    def restore(self) -> None:
        for function, code in self._originals.items():
            function.__code__ = code

    def _is_third_party(self, place: Location | None) -> bool:
        return place is not None and self.search.is_third_party(place.file)

    def refuse(self, message: str, help: str = PASS_IT, anywhere: bool = False) -> None:
        """By default only the user's code is refused, since packages use clocks and random names internally."""
        location = current().locator.here()
        if not self.refusal and (anywhere or not self._is_third_party(location)):
            self.refusal = error(Code.MUTATION, message, location, help)

    def follow(self, key: object, query: Callable[[], object]) -> None:
        """Guard the result of `query`, which is called again before each launch."""
        if key not in self._queries:
            self._queries[key] = query, current().locator.here()

    def guards(self) -> Guards:
        guards = self.search.finish()
        if self.refusal:
            raise self.refusal
        for query, location in self._queries.values():
            value = answer(query)
            if is_same(value, answer(query)):
                guards.expect(query, value)
            elif isinstance(value, int | float | str | bytes | tuple) and not self._is_third_party(location):
                raise error(Code.MUTATION, "this gives a new value each time it is read", location, PASS_IT)
        return guards


WATCH: ContextVar[Watch | None] = ContextVar("watch", default=None)


@contextmanager
def watching(watch: Watch | None) -> Iterator[None]:
    token = WATCH.set(watch)
    try:
        yield
    finally:
        WATCH.reset(token)


def followed(
    run: Callable[[], T], roots: Sequence[object], hooks: ModuleType, spell: Callable[[T], str], definition: Location
) -> tuple[T, Guards]:
    """What `run` traces, and the guards under which it would trace the same again. `spell` tells two traces apart."""

    def attempt() -> tuple[T, Watch, list[tuple[str, Location | None]]]:
        watch = Watch(roots, hooks)
        try:
            watch.reach()
            with watching(watch):
                kernel = run()
        finally:
            watch.restore()
        if changes := watch.search.changes():
            watch.search = watch.search.again()
        return kernel, watch, changes

    kernel, watch, changes = attempt()
    # Filling a cache is harmless, but reading and advancing a counter is not. A second trace tells them apart.
    if changes and (watch.refusal or _is_any_read([name for name, _ in changes], watch.search.functions)):
        first, (kernel, watch, later) = kernel, attempt()
        if not watch.refusal and spell(first) != spell(kernel):
            name, location = (later or changes)[0]
            message = f"tracing changes {f'`{name}`' if name else 'something'}, so each call would need another kernel"
            raise error(Code.MUTATION, message, location or definition, PASS_IT)
    return kernel, watch.guards()


def _is_any_read(paths: list[str], functions: list[FunctionType]) -> bool:
    """Whether any of the changed names is read, and not only updated as in `count += 1` or `log.append(...)`."""
    names = {path.rpartition(".")[2] for path in paths}
    try:
        nodes = [node for function in functions for node in ast.walk(definition_of(function))]
    except Error:
        return True
    updated: set[ast.AST] = set()
    for node in nodes:
        match node:
            case ast.AugAssign(target=part) | ast.Assign(targets=[part]) | ast.Expr(ast.Call(func=part)):
                updated.add(part)
                while isinstance(part, ast.Attribute | ast.Subscript):
                    updated.add(part := part.value)
    mentions: list[Any] = [node for node in nodes if isinstance(node, ast.Name | ast.Attribute) and node not in updated]
    return "" in names or any((getattr(node, "id", None) or node.attr) in names for node in mentions)
