"""The one error that the emulator raises, and the positions that it points at."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["deadlock", "race", "unwritten", "bounds", "alignment", "trap", "unsupported", "invalid"]


@dataclass(frozen=True)
class Position:
    """A place in the kernel's source, from `.file` and `.loc`."""

    file: str | None
    line: int
    column: int


class EmulationError(Exception):
    """A fault in the kernel or its launch. `file`, `line` and `column` are None without line information."""

    def __init__(self, kind: Kind, message: str) -> None:
        super().__init__(kind, message)
        self.kind: Kind = kind
        self.message = message
        self.file: str | None = None
        self.line: int | None = None
        self.column: int | None = None
        self.ptx_line: int | None = None

    def at(self, ptx_line: int, position: Position | None = None) -> "EmulationError":
        """Places the error, unless it has been placed more exactly already."""
        if self.ptx_line is None:
            self.ptx_line = ptx_line
            if position:
                self.file, self.line, self.column = position.file, position.line, position.column
        return self

    def __str__(self) -> str:
        source = "" if self.line is None else f"{self.file}:{self.line}:{self.column}: "
        ptx = "" if self.ptx_line is None else f" (PTX line {self.ptx_line})"
        return f"{source}{self.kind}: {self.message}{ptx}"
