"""Showing diagnostics on the terminal, and the exit status that each kind of failure gets."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import typer

from tiledsl.diagnostics import Diagnostic, Error
from tiledsl.diagnostics.render import render

KERNEL_ERROR, USAGE_ERROR = 1, 2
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


@contextmanager
def exits_with(status: int) -> Iterator[None]:
    """End the command with `status`, and no traceback, if the body raises an `Error`."""
    try:
        yield
    except Error as fault:
        show(fault.diagnostics)
        raise typer.Exit(status) from None
