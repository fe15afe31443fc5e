"""Showing diagnostics on the terminal, and the exit status that each kind of failure gets."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from tiledsl.diagnostics import Code, Diagnostic, Error
from tiledsl.diagnostics.render import as_json, render

KERNEL_ERROR, USAGE_ERROR = 1, 2
BAD_REQUEST = (Code.ARGUMENTS, Code.SIGNATURE, Code.OPTION, Code.NO_DRIVER)
"""The codes that mean wrong usage, from a call that can also fail because of the kernel."""
_STYLES = {"error": "bold red", "warning": "bold yellow", "advice": "bold cyan"}


def show(diagnostics: Iterable[Diagnostic]) -> None:
    for diagnostic in diagnostics:
        if not sys.stderr.isatty():
            print(render(diagnostic), file=sys.stderr)
            continue
        from rich.console import Console
        from rich.text import Text

        text = Text(render(diagnostic))
        text.highlight_regex(r"\A\w+\[\w+\]|(?<= )\^+(?=\n|\Z)", _STYLES[diagnostic.severity])
        text.highlight_regex(r"(?m)^ *(\d* \||-->|:::|= \w+:)", "blue")
        Console(stderr=True).print(text, soft_wrap=True)


def print_json(diagnostics: Iterable[Diagnostic], /, **fields: Any) -> None:
    print(json.dumps({"diagnostics": list(map(as_json, diagnostics)), **fields}, indent=2, allow_nan=False))


class Misuse(Exception):
    """An `Error` that is the fault of the command line. It is not one itself, so that no handler blames the kernel."""

    def __init__(self, fault: Error) -> None:
        self.diagnostics = fault.diagnostics


@contextmanager
def as_misuse(codes: Iterable[Code] = Code) -> Iterator[None]:
    """Within `working`, treat an `Error` that has one of `codes` as wrong usage."""
    try:
        yield
    except Error as fault:
        if fault.diagnostics[0].code in codes:
            raise Misuse(fault) from None
        raise


@contextmanager
def working(in_json: bool = False, /, **on_failure: Any) -> Iterator[None]:
    """The part of a command before its answer. An `Error` ends the command with its diagnostics, and no traceback.

    Whatever a kernel or its file prints goes to standard error, to stay out of the answer.
    """
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Error, Misuse) as failure:
        if in_json:
            print_json(failure.diagnostics, **on_failure)
        else:
            show(failure.diagnostics)
        raise SystemExit(USAGE_ERROR if isinstance(failure, Misuse) else KERNEL_ERROR) from None
