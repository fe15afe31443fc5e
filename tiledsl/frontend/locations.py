"""Source locations in the user's code, read from the Python stack while tracing."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from types import CodeType, FrameType, TracebackType

from tiledsl.diagnostics import Location

BLOCK = "<block>"
"""The name of a function that rewriting made from part of another."""
THUNK = "<thunk>"
"""The parameter that marks a lambda which rewriting made from part of an expression."""

_INLINE = frozenset({BLOCK, "<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"})
_FRONTEND = os.path.dirname(__file__) + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_OURS = (
    _FRONTEND,
    os.path.join(_PACKAGE, "__init__.py"),
    *(os.path.join(_PACKAGE, part) + os.sep for part in ("ir", "semantics", "diagnostics", "fusion")),
)
_CALLING = os.path.join(_PACKAGE, "jit") + os.sep
"""Its frames lie between a kernel and one that it calls."""
_THEIRS = tuple(os.sep + name + os.sep for name in ("numpy", "ml_dtypes", "torch", "cupy"))

_Position = tuple[int | None, int | None, int | None, int | None]


@functools.cache
def is_library(file: str) -> bool:
    """Whether code in `file` belongs to Python, an array library or the tracer, and so not to the kernel."""
    if file.startswith((*_OURS, "<frozen ")):
        return True
    _, packaged, rest = file.rpartition("-packages")
    return rest.startswith(_THEIRS) if packaged else file.startswith(sysconfig.get_path("stdlib") + os.sep)


def is_installed(file: str) -> bool:
    return "-packages" + os.sep in file


def span_of(file: str, line: int, column: int | None, end_column: int | None, caller: Location | None) -> Location:
    """Python counts columns in bytes from 0; a `Location` counts characters from 1."""
    text = linecache.getline(file, line)

    def characters(offset: int) -> int:
        return 1 + (offset if text.isascii() else len(text.encode()[:offset].decode(errors="ignore")))

    return Location(file, line, characters(column or 0), characters(end_column) if end_column else None, caller)


def location_of(code: CodeType) -> Location:
    """The `def` line of a function."""
    lines = linecache.getlines(code.co_filename)
    for number, text in enumerate(lines[code.co_firstlineno - 1 :], code.co_firstlineno):
        if (column := text.find(f"def {code.co_name}")) >= 0:
            return Location(code.co_filename, number, column + 1, column + len(code.co_name) + 5)
    return Location(code.co_filename, code.co_firstlineno)


class Locator:
    """Makes locations from the frames that `root` has called, or gives `fallback` where none is the user's."""

    def __init__(self, root: FrameType | None = None, fallback: Location | None = None) -> None:
        # The frame holds this object. Such a cycle would keep every caller's arrays until the next garbage collection.
        self._root, self._fallback = id(root), fallback
        self._positions: dict[int, tuple[CodeType, list[_Position]]] = {}
        self._locations: dict[tuple[int, int, int], Location] = {}

    def here(self) -> Location | None:
        stack = []
        frame: FrameType | None = sys._getframe(1)
        while frame and id(frame) != self._root:
            stack.append((frame.f_code, frame.f_lasti))
            frame = frame.f_back
        return self._chain(stack)

    def raised_at(self, trail: TracebackType | None) -> Location | None:
        stack = []
        while trail:
            stack.append((trail.tb_frame.f_code, trail.tb_lasti))
            trail = trail.tb_next
        return self._chain(reversed(stack))

    def _chain(self, innermost_first: Iterable[tuple[CodeType, int]]) -> Location | None:
        calls, within = [], False
        for code, offset in innermost_first:
            if not (is_library(code.co_filename) or code.co_filename.startswith(_CALLING)):
                if not within:
                    calls.append((code, offset))
                within = code.co_name in _INLINE or (code.co_name == "<lambda>" and THUNK in code.co_varnames)
        location = None
        # Endless recursion would otherwise give a chain of a thousand callers.
        for code, offset in reversed(calls if len(calls) <= 16 else calls[:12] + calls[-4:]):
            key = (id(code), offset, id(location))
            if key not in self._locations:
                self._locations[key] = self._locate(code, offset, location)
            location = self._locations[key]
        return location or self._fallback

    def _locate(self, code: CodeType, offset: int, caller: Location | None) -> Location:
        if id(code) not in self._positions:
            self._positions[id(code)] = code, list(code.co_positions())
        line, end_line, column, end_column = self._positions[id(code)][1][offset // 2]
        end_column = end_column if line == end_line else None
        return span_of(code.co_filename, line or code.co_firstlineno, column, end_column, caller)


def here() -> Location | None:
    """The innermost line of the user's code, for errors raised while nothing is being traced."""
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        if not is_library(frame.f_code.co_filename):
            return Location(frame.f_code.co_filename, line)
    return None
