"""Source locations, diagnostic records, and the exception that carries them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from tiledsl.diagnostics.codes import Code


@dataclass(frozen=True)
class Location:
    """A span of one source line. Lines and columns count characters from 1, and `end_column` is exclusive."""

    file: str
    line: int
    column: int = 1
    end_column: int | None = None
    caller: Location | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


@dataclass(frozen=True)
class Related:
    """Another place that explains a diagnostic."""

    location: Location
    message: str


@dataclass(frozen=True)
class Edit:
    """Replace the lines from `line` up to `end_line`, which is exclusive, with `text`. Equal numbers insert."""

    file: str
    line: int
    end_line: int
    text: str


@dataclass(frozen=True)
class Diagnostic:
    code: Code
    message: str
    location: Location | None = None
    help: str | None = None
    related: tuple[Related, ...] = ()
    severity: Literal["error", "warning", "advice"] = "error"
    edits: tuple[Edit, ...] = ()
    """A repair, where it is certain. All of them count lines in the file as it is, so apply the last line first."""

    @property
    def file(self) -> str | None:
        return self.location.file if self.location else None

    @property
    def line(self) -> int | None:
        return self.location.line if self.location else None

    @property
    def column(self) -> int | None:
        return self.location.column if self.location else None


class Error(Exception):
    """Every failure that tiledsl reports. `diagnostics` holds the records."""

    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.diagnostics = list(diagnostics)
        super().__init__(self.diagnostics)

    def __str__(self) -> str:
        from tiledsl.diagnostics.render import render

        return "\n\n".join(map(render, self.diagnostics))


def error(code: Code, message: str, location: Location | None = None, help: str | None = None) -> Error:
    """An `Error` that holds one diagnostic."""
    return Error([Diagnostic(code, message, location, help)])
