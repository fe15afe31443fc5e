"""Pointing errors that have no place in a kernel at the line that called into the package."""

from __future__ import annotations

import functools
import inspect
import linecache
from collections.abc import Callable
from dataclasses import replace
from typing import ParamSpec, TypeVar

from tiledsl.diagnostics import Code, Error, Location, Related

P = ParamSpec("P")
R = TypeVar("R")
_NOT_CALLERS = ("tiledsl", "functools", "contextlib", "jax")


def call_site() -> Location | None:
    """The innermost call made from outside the package, or None when the command line made it."""
    frame = inspect.currentframe()
    while frame and (module := str(frame.f_globals.get("__name__"))).partition(".")[0] in _NOT_CALLERS:
        if module.startswith("tiledsl.cli"):
            return None
        frame = frame.f_back
    if frame is None:
        return None
    file, span = frame.f_code.co_filename, inspect.getframeinfo(frame, context=0).positions
    if not span or span.lineno is None or span.col_offset is None:
        return Location(file, frame.f_lineno)
    line = linecache.getline(file, span.lineno).encode()

    def column(offset: int) -> int:
        """Python counts bytes, and a location counts characters."""
        return (len(line[:offset].decode(errors="ignore")) if line else offset) + 1

    end = column(span.end_col_offset) if span.end_lineno == span.lineno and span.end_col_offset else None
    return Location(file, span.lineno, column(span.col_offset), end)


def at_call_site(fault: Error) -> Error:
    """The same diagnostics, each of which has a location. A failed assertion also points at the call."""
    site = call_site()
    diagnostics = []
    for diagnostic in fault.diagnostics:
        if diagnostic.location is None:
            diagnostic = replace(diagnostic, location=site)
        elif site and diagnostic.code == Code.ASSERTION:
            diagnostic = replace(diagnostic, related=(*diagnostic.related, Related(site, "in this call")))
        diagnostics.append(diagnostic)
    return Error(diagnostics)


def errors_at_call_site(function: Callable[P, R]) -> Callable[P, R]:
    """Decorates a public function. A context manager would leave the error in a cycle with every caller's frame."""

    @functools.wraps(function)
    def located(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except Error as fault:
            raise at_call_site(fault) from fault.__cause__

    return located
