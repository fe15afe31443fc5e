"""Diagnostics as text for people, and as JSON for programs.

error[E0401]: slot of `ab` is released while a dot still reads it
  --> matmul.tile:19:3
17 |   pending = dot_async(slot.a, slot.b, acc)
   |             ------------------------------ reads the slot until it is awaited
19 |   release(ab)
   |   ^^^^^^^^^^^
   = help: move `release(ab)` below `await(pending)`
"""

from __future__ import annotations

import linecache
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from tiledsl.diagnostics.records import Diagnostic, Location

_SHOWN_CHARACTERS = 160


class _Mark(NamedTuple):
    location: Location
    underline: str
    label: str


def remember_source(file: str, lines: Sequence[str]) -> None:
    """Make `lines` the source that is shown for `file`, which need not exist."""
    # linecache never checks an entry that has no modification time against the disk.
    linecache.cache[file] = (sum(map(len, lines)), None, [line + "\n" for line in lines], file)


def render(diagnostic: Diagnostic) -> str:
    marks = [_Mark(diagnostic.location, "^", "")] if diagnostic.location else []
    marks += [_Mark(related.location, "-", related.message) for related in diagnostic.related]
    callers = [_Mark(caller, "-", "called from here") for caller in _callers(diagnostic.location)]
    margin = max([2, *(len(str(mark.location.line)) for mark in marks + callers)])
    by_file: dict[str, list[_Mark]] = {}
    for mark in marks:
        by_file.setdefault(mark.location.file, []).append(mark)
    lines = [f"{diagnostic.severity}[{diagnostic.code}]: {diagnostic.message}"]
    for number, group in enumerate([*by_file.values(), *([caller] for caller in callers)]):
        lines.append(f"{' ' * margin}{':::' if number or not diagnostic.location else '-->'} {group[0].location}")
        lines += _excerpt(group, margin)
    if diagnostic.help:
        lines.append(f"{' ' * margin} = help: {diagnostic.help}")
    return "\n".join(_visible(part) for line in lines for part in line.split("\n"))


def as_json(diagnostic: Diagnostic) -> dict[str, Any]:
    """`callers` go from the innermost outward. Without a location, `file`, `line` and the columns are None."""
    return {
        "code": str(diagnostic.code),
        "severity": diagnostic.severity,
        "message": diagnostic.message,
        **_span(diagnostic.location),
        "callers": [_span(caller) for caller in _callers(diagnostic.location)],
        "related": [{"message": related.message, **_span(related.location)} for related in diagnostic.related],
        "help": diagnostic.help,
        "edits": [asdict(edit) for edit in diagnostic.edits],
    }


def _span(location: Location | None) -> dict[str, Any]:
    return {key: getattr(location, key, None) for key in ("file", "line", "column", "end_column")}


def _callers(location: Location | None) -> Iterator[Location]:
    while location and (location := location.caller):
        yield location


def _visible(text: str) -> str:
    """Without the control characters that a terminal would obey."""
    shown = (c if c.isprintable() else " " if c.isspace() else "\ufffd" for c in text.replace("\t", "    "))
    return "".join(shown)


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in _visible(text))


def _excerpt(marks: list[_Mark], margin: int) -> Iterator[str]:
    shown = None
    for location, underline, label in sorted(marks, key=lambda mark: mark.location.line):
        source = linecache.getline(location.file, location.line).rstrip()
        if not source:
            if label:
                yield f"{' ' * margin} = note: {location}: {label}"
            continue
        start = min(max(location.column - 1, 0), len(source))
        if location.end_column is None:
            start = max(start, len(source) - len(source.lstrip()))
        stop = len(source) if location.end_column is None else location.end_column - 1
        left = 0 if start < _SHOWN_CHARACTERS else start - _SHOWN_CHARACTERS // 2
        right = left + _SHOWN_CHARACTERS
        before, after = "..." * (left > 0), "..." * (right < len(source))
        if shown != (shown := (location.line, left)):
            yield f"{location.line:>{margin}} | {before}{source[left:right]}{after}"
        indent, length = _width(before + source[left:start]), max(_width(source[start : min(stop, right)]), 1)
        yield f"{' ' * margin} | {' ' * indent}{underline * length} {label}".rstrip()
